/* A cached layer computes what a resident one does, wherever its experts run. */
#include "rig.h"

#include "base/blocks.h"
#include "verify/compare.h"

#include <stdio.h>
#include <stdlib.h>

/* A machine that is busy may keep the worker from answering a step, or even several. */
static void check_until_the_cpu_helps(routing kind)
{
    const uint64_t before = rig_info().computed_misses;
    for (uint32_t step = 0; rig_info().computed_misses == before; step++) {
        assert_true(step < 200);
        rig_check(step % rig.layers, 1 + step % 2, kind, step % 2 == 0);
    }
}

/* Decode, a small batch and prefill, until hits and both kinds of miss have been seen. */
static void check_every_path(routing kind)
{
    static const uint32_t sizes[] = {1, 7, PREFILL_TOKENS, 40, 2, 1};
    for (uint32_t i = 0; i < 2 * MOE_COUNT_OF(sizes); i++)
        rig_check(i % rig.layers, sizes[i / 2], kind, i % 3 == 0);
    if (rig_cpu_helps())
        check_until_the_cpu_helps(kind);
    const moe_cache_info info = rig_info();
    assert_in_range(info.resident_experts, 1, info.experts - 1);
    assert_true(info.hits > 0 && info.fetched_misses > 0);
}

static bool check_format(const char *name, uint32_t hidden, uint32_t width)
{
    rig_start(name);
    rig.layers = 1;
    rig.config.num_experts = 6;
    rig.config.top_k = 2;
    rig.config.hidden_size = hidden;
    rig.config.intermediate_size = width;
    rig.config.flags |= MOE_LAYER_BIAS;
    if (!rig_plan())
        return false;
    rig_load("0");
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    assert_int_equal(rig_info().fetched_misses, 6);

    if (rig_cpu_helps()) {
        check_until_the_cpu_helps(ROUTING_UNIFORM);
    } else {
        rig_check(0, 1, ROUTING_UNIFORM, true);
        assert_int_equal(rig_info().fetched_misses, 8);
    }
    return true;
}

TEST(every_format_crosses_the_link_and_runs_on_the_cpu)
{
    size_t checked = 0;
    if (emulator)
        emulator->expert_ns = 10000000;
    for (size_t i = 0; i < num_case_formats; i += subject.small ? 7 : 1) {
        checked += check_format(case_formats[i].name, 203, 141);
        if (!emulator)
            checked += check_format(case_formats[i].name, 1152, 384);
    }
    assert_true(checked >= (emulator && !subject.small ? num_case_formats : 2));
}

TEST(so_do_block_types_and_narrow_integers)
{
    static const char *const names[] = {"q4_k",        "int3-g64-asym-ordered",
                                        "q4_0",        "q4_1",
                                        "q5_0",        "q5_1",
                                        "q8_0",        "q2_k",
                                        "q3_k",        "q5_k",
                                        "q6_k",        "iq1_s",
                                        "iq1_m",       "iq2_xxs",
                                        "iq2_xs",      "iq2_s",
                                        "iq3_xxs",     "iq3_s",
                                        "iq4_nl",      "iq4_xs",
                                        "tq1_0",       "tq2_0",
                                        "gguf-mxfp4",  "gguf-nvfp4",
                                        "int2-g32",    "int5-g16-asym",
                                        "int6-channel"};
    size_t checked = 0;
    if (emulator)
        emulator->expert_ns = 10000000;
    for (size_t i = 0; i < (subject.small ? 3 : MOE_COUNT_OF(names)); i++) {
        const uint32_t block = moe_block_describe(find_format(names[i]).element).cols;
        checked += check_format(names[i], block ? 256 + block : 299, block ? block : 70);
    }
    if (!checked && !emulator)
        subject_skip("the backend takes none of them");
    assert_true(!emulator || checked == (subject.small ? 3 : MOE_COUNT_OF(names)));
}

TEST(the_host_holds_one_copy)
{
    static const char *const formats[] = {"int4-g32",  "int4-g128-asym", "nvfp4", "w4a4-nv", "mxfp4",
                                          "fp8-block", "bf16",           "q4_k",  "iq2_xs"};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        rig_start(formats[i]);
        rig.config.hidden_size = 2048;
        rig.config.intermediate_size = 768;
        if (!rig_plan())
            continue;
        const moe_cache_config config = rig_cache_config("25%");
        moe_cache_info info = {.struct_size = sizeof info};
        assert_ok(moe_cache_estimate(subject.device, &config, &info, &error));
        const uint64_t stored = rig.layers * moe_plan_get_info(rig.plan)->stored_bytes;
        assert_in_range(info.host_bytes, stored, stored + stored / 10);
    }
}

TEST(hits_and_misses_add_up)
{
    rig_start(usual_format());
    rig_open("60%");
    check_every_path(ROUTING_SKEWED);
    const moe_cache_info before = rig_info();
    rig_check(0, 9, ROUTING_LAST_EXPERTS, false);
    const moe_cache_info after = rig_info();
    const uint64_t expert_bytes = after.fetched_bytes / after.fetched_misses;
    assert_int_equal(after.hits + after.computed_misses + after.fetched_misses,
                     before.hits + before.computed_misses + before.fetched_misses + rig.config.top_k);
    assert_int_equal(after.computed_bytes, after.computed_misses * expert_bytes);
    assert_in_range(after.host_bytes - after.experts * expert_bytes, 0, 1 << 16);
    assert_true(after.device_bytes <= after.expert_bytes * 6 / 10);
}

TEST(experts_that_are_in_use_come_to_stay)
{
    rig_start(usual_format());
    if (emulator)
        emulator->expert_ns = 1000; /* so that a fetch repays itself, however fast the CPU is */
    rig_open("60%");
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    for (int step = 0;; step++) {
        assert_true(step < 200);
        const uint64_t before = rig_info().hits;
        rig_check(1, 1, ROUTING_LAST_EXPERTS, false);
        if (rig_info().hits == before + rig.config.top_k)
            break;
    }
}

TEST(odd_routing)
{
    rig_start(usual_format());
    rig.config.dtype = MOE_F16;
    rig_open("60%");
    check_every_path(ROUTING_SOME_SKIPPED);
    check_every_path(ROUTING_REPEATED);
    rig_check(0, 3, ROUTING_ALL_SKIPPED, true);
    rig_check(0, PREFILL_TOKENS, ROUTING_ALL_SKIPPED, true);
}

TEST(a_whole_block_whose_shared_expert_would_fuse)
{
    rig_start(usual_format());
    rig.router = ROUTER(.flags = MOE_ROUTER_NORMALIZE);
    rig.shared = SHARED(128, usual_format(), .flags = MOE_SHARED_GATED);
    rig.config.router = &rig.router;
    rig.config.shared = &rig.shared;
    rig_open("60%");
    assert_true(moe_plan_get_info(rig.plan)->shared_expert_fused);
    check_every_path(ROUTING_HIDDEN_STATES);
}

TEST(a_latent_width_and_weights_on_the_input)
{
    rig_start(usual_format());
    rig.latent = MOE_INIT(moe_latent, .size = 128, .in.element = MOE_BF16, .out.element = MOE_BF16);
    rig.config.hidden_size = 64;
    rig.config.latent = &rig.latent;
    rig.config.activation = (moe_activation){.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED};
    rig.config.flags |= MOE_LAYER_WEIGHT_ON_INPUT;
    rig_open("60%");
    check_every_path(ROUTING_UNIFORM);
}

TEST(two_formats_in_a_layer)
{
    rig_start("int4-g32");
    for (uint32_t i = 0; i < RIG_EXPERTS; i++)
        rig.formats[i] = same_formats(i % 2 ? "int8-channel" : "int4-g32");
    rig.config.num_formats = RIG_EXPERTS;
    rig.layers = 3;
    rig_open("60%");
    check_every_path(ROUTING_UNIFORM);
}

TEST(one_rank_of_several)
{
    rig_start(usual_format());
    rig.layers = 3;
    rig.config.intermediate_size = 256;
    rig.config = rank_config(&rig.config, 2, 2, 3);
    rig_open("70%");
    check_every_path(ROUTING_UNIFORM);
}

TEST(input_codes_cross_the_link)
{
    rig_start("w8a8-block");
    rig.config.flags |= MOE_LAYER_INPUT_CODES;
    rig_open("60%");
    for (uint32_t count = 1; count < 30; count += 9) {
        batch tokens = rig_draw(count, ROUTING_UNIFORM);
        tokens.fp8_scales = MOE_F32;
        rig_compare(count % 2, &tokens);
        batch_free(&tokens);
    }
    assert_true(rig_info().fetched_misses > 0 && rig_info().computed_misses == 0);
}

/* rig_compare holds such a layer to the resident one's bits. */
TEST(with_batch_invariance_every_miss_crosses_the_link)
{
    rig_start(usual_format());
    rig.layers = 3;
    rig.config.flags |= MOE_LAYER_BATCH_INVARIANT;
    rig_open("70%");
    for (uint32_t step = 0; step < 24; step++)
        rig_check(step % 3, step % 8 == 7 ? PREFILL_TOKENS : 1 + step % 5, ROUTING_SKEWED, step % 2);
    const moe_cache_info info = rig_info();
    assert_true(info.hits > 0 && info.fetched_misses > 0 && info.computed_misses == 0);
}

TEST(a_graph_follows_new_routing)
{
    rig_start(usual_format());
    rig_open("60%");
    static const uint32_t sizes[] = {PREFILL_TOKENS, 1, 12};
    for (size_t i = 0; i < MOE_COUNT_OF(sizes); i++) {
        batch tokens = rig_draw(sizes[i], ROUTING_UNIFORM);
        float *actual = allocate((size_t)sizes[i] * tokens.hidden_size, sizeof(float));
        call recorded;
        moe_recording *graph = NULL;
        assert_ok(call_open(&recorded, subject.device, rig.cached[i % 2], &tokens, &error));
        assert_ok(moe_device_record(subject.device, call_enqueue, &recorded, &graph, &error));
        for (int replay = 0; replay < (i ? 12 : 2); replay++) {
            batch_free(&tokens);
            tokens = rig_draw(sizes[i], ROUTING_UNIFORM);
            assert_ok(call_load(&recorded, 0, &tokens, &error));
            assert_ok(call_poison(&recorded, POISON_HUGE, &error));
            assert_ok(moe_recording_replay(graph, NULL, &error));
            assert_ok(call_read(&recorded, 0, sizes[i], actual, &error));
            float *expected = subject_run(rig.resident[i % 2], &tokens);
            assert_ok(judge_output(actual, expected, &tokens, rig.tolerance, &(double){0}, &error));
            free(expected);
        }
        moe_recording_free(graph);
        call_close(&recorded);
        batch_free(&tokens);
        free(actual);
    }
    const moe_cache_info info = rig_info();
    assert_true(info.hits > 0 && info.fetched_misses > 0 && (info.computed_misses > 0) == rig_cpu_helps());
}

TEST(a_mutable_layer_changes_on_both_sides_of_the_link)
{
    rig_start(usual_format());
    rig.config.flags |= MOE_LAYER_MUTABLE;
    rig.config.num_ids = RIG_EXPERTS + 2;
    rig_open("90%");
    assert_null(moe_layer_slot_array(rig.cached[0], 0, 0));
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    int32_t map[RIG_EXPERTS + 2];
    for (int32_t id = 0; id < RIG_EXPERTS + 2; id++)
        map[id] = id == 4 ? -1 : id * 5 % RIG_EXPERTS;
    moe_layer *const twins[] = {rig.cached[0], rig.resident[0]};
    for (int i = 0; i < 2; i++) {
        assert_ok(moe_layer_set_expert_map(twins[i], map, RIG_EXPERTS + 2, NULL, &error));
        assert_ok(moe_layer_set_expert(twins[i], 5, &rig.weights[1], NULL, &error));
    }
    check_every_path(ROUTING_UNIFORM);
    for (int i = 0; i < 2; i++)
        assert_ok(moe_layer_set_weights(twins[i], &rig.weights[1], NULL, &error));
    check_every_path(ROUTING_UNIFORM);
}

TEST(a_cache_that_holds_everything_gives_ordinary_layers)
{
    rig_start(usual_format());
    rig.config.flags |= MOE_LAYER_MUTABLE;
    rig_open("auto");
    rig_check(0, 3, ROUTING_UNIFORM, false);
    const moe_cache_info info = rig_info();
    assert_int_equal(info.resident_experts, 2 * RIG_EXPERTS);
    assert_int_equal(info.host_bytes + info.hits, 0);
    assert_non_null(moe_layer_slot_array(rig.cached[0], 0, 0));
    assert_int_equal(moe_layer_workspace_bytes(rig.cached[0], 9), moe_layer_workspace_bytes(rig.resident[0], 9));
}

TEST(a_freed_layer_leaves_its_place_and_none_of_its_experts)
{
    rig_start(usual_format());
    rig.flags = MOE_CACHE_GRADUAL;
    rig_open("90%");
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    moe_layer *extra = NULL;
    assert_status(moe_cache_prepare(rig.cache, rig.plan, &rig.weights[1], NULL, &extra, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "fewer layers");

    moe_layer_free(rig.cached[0]);
    moe_layer_free(rig.resident[0]);
    assert_ok(moe_cache_prepare(rig.cache, rig.plan, &rig.weights[1], NULL, &rig.cached[0], &error));
    assert_ok(moe_layer_prepare(rig.plan, &rig.weights[1], NULL, &rig.resident[0], &error));
    check_every_path(ROUTING_UNIFORM);
}

TEST(a_cache_of_size_0_takes_layers_as_they_come)
{
    rig_start(usual_format());
    assert_true(rig_plan());
    assert_ok(moe_cache_create(subject.device, &MOE_INIT(moe_cache_config, .size = "0"), &rig.cache, &error));
    for (uint32_t i = 0; i < rig.layers; i++) {
        assert_ok(moe_cache_prepare(rig.cache, rig.plan, &rig.weights[i], NULL, &rig.cached[i], &error));
        assert_ok(moe_layer_prepare(rig.plan, &rig.weights[i], NULL, &rig.resident[i], &error));
        rig_check(i, PREFILL_TOKENS, ROUTING_UNIFORM, true);
        rig_check(0, 2, ROUTING_UNIFORM, true);
    }
    const moe_cache_info info = rig_info();
    assert_int_equal(info.experts, 2 * RIG_EXPERTS);
    assert_int_equal(info.hits + info.resident_experts, 0);
}

TEST(the_cpu_can_run_the_hosts_copy_by_itself)
{
    rig_start(usual_format());
    rig_open("0");
    moe_layer_config config = rig.config;
    config.dtype = MOE_F32;
    config.flags = 0;
    moe_plan *plan = NULL;
    moe_layer *shared = NULL, *own = NULL;
    assert_ok(moe_plan_create(subject.cpu, &config, "cpu", &plan, &error));
    assert_ok(moe_cache_share(rig.cached[1], plan, &shared, &error));
    assert_ok(moe_layer_prepare(plan, &rig.weights[1], NULL, &own, &error));
    batch tokens = rig_draw(3, ROUTING_UNIFORM);
    float actual[3 * 128], expected[3 * 128];
    tokens.dtype = MOE_F32;
    assert_ok(call_once(subject.cpu, shared, &tokens, POISON_NAN, actual, &error));
    assert_ok(call_once(subject.cpu, own, &tokens, POISON_NAN, expected, &error));
    assert_ok(judge_bits(actual, expected, &tokens, "from the cache's copy", &error));
    batch_free(&tokens);
    moe_layer_free(shared);
    moe_layer_free(own);

    assert_status(moe_cache_share(rig.resident[1], plan, &shared, &error), MOE_ERROR_UNSUPPORTED);
    moe_plan_free(plan);
    config.num_experts--;
    assert_ok(moe_plan_create(subject.cpu, &config, "cpu", &plan, &error));
    assert_status(moe_cache_share(rig.cached[1], plan, &shared, &error), MOE_ERROR_ARGUMENT);
    moe_plan_free(plan);
}

TEST(more_slots_than_an_op_may_have_make_several_pools)
{
    rig_start(usual_format());
    rig.layers = 3;
    rig.config.num_experts = emulator ? 3000 : 2048;
    rig.config.hidden_size = rig.config.intermediate_size = emulator ? 32 : 128;
    rig_open("95%");
    assert_true(rig_info().resident_experts > MOE_MAX_EXPERTS);
    for (uint32_t step = 0; step < 6; step++)
        rig_check(step % 3, 5, ROUTING_SKEWED, false);
    assert_true(rig_info().hits > 0);
}

int test_results(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(every_format_crosses_the_link_and_runs_on_the_cpu),
        RIG_TEST(so_do_block_types_and_narrow_integers),
        RIG_TEST(the_host_holds_one_copy),
        RIG_TEST(hits_and_misses_add_up),
        RIG_TEST(experts_that_are_in_use_come_to_stay),
        RIG_TEST(odd_routing),
        RIG_TEST(a_whole_block_whose_shared_expert_would_fuse),
        RIG_TEST(a_latent_width_and_weights_on_the_input),
        RIG_TEST(two_formats_in_a_layer),
        RIG_TEST(one_rank_of_several),
        RIG_TEST(input_codes_cross_the_link),
        RIG_TEST(with_batch_invariance_every_miss_crosses_the_link),
        RIG_TEST(a_graph_follows_new_routing),
        RIG_TEST(a_mutable_layer_changes_on_both_sides_of_the_link),
        RIG_TEST(a_cache_that_holds_everything_gives_ordinary_layers),
        RIG_TEST(a_freed_layer_leaves_its_place_and_none_of_its_experts),
        RIG_TEST(a_cache_of_size_0_takes_layers_as_they_come),
        RIG_TEST(the_cpu_can_run_the_hosts_copy_by_itself),
        RIG_TEST(more_slots_than_an_op_may_have_make_several_pools),
    };
    return cmocka_run_group_tests_name("results", tests, NULL, NULL);
}
