/* What the conformance suite cannot know: that each kernel is reached, and right at its own edges. */
#include "rig.h"

#include <stdio.h>
#include <stdlib.h>

/* 416 columns end in a quarter of a step, and their 13 panels leave a prefill workgroup with idle waves. */
static void every_gemm_kernel_is_right(void **state)
{
    (void)state;
    static const struct {
        uint32_t tile, tokens;
    } sizes[] = {{16, 19}, {32, 45}, {64, 131}};
    static const char *const formats[][2] = {{NULL, NULL},         {"mxfp4", "mxfp4"},       {"nvfp4", "nvfp4"},
                                             {"int4-g32", "int4"}, {"int8-channel", "int8"}, {"fp8-block", "fp8"}};
    for (size_t variant = 0; variant < 2 * MOE_COUNT_OF(formats); variant++) {
        const moe_dtype dtype = variant % 2 ? MOE_F16 : MOE_BF16;
        const char *const *names = formats[variant / 2];
        const moe_expert_format format = expert_format(names[0] ? names[0] : moe_dtype_name(dtype));
        const moe_layer_config config = layer_config(dtype, &format, 4, 2, 416, 96);
        for (size_t i = 0; i < MOE_COUNT_OF(sizes); i++) {
            char name[64];
            snprintf(name, sizeof name, "gemm_%s_%s_m%u ", names[1] ? names[1] : moe_dtype_name(dtype),
                     moe_dtype_name(dtype), sizes[i].tile);
            assert_contains(check_layer(&config, sizes[i].tokens, ROUTING_SKEWED), name);
        }
    }
}

/* Each expert gathers its own columns, for gate and for up, and the codes stay codes. */
static void activation_order_parts_gate_from_up(void **state)
{
    (void)state;
    moe_expert_format format = expert_format("int4-g32");
    format.gate.flags = format.up.flags = format.down.flags = MOE_FORMAT_GROUP_MAP | MOE_FORMAT_ZERO_POINTS;
    moe_layer_config config = layer_config(MOE_BF16, &format, 4, 2, 200, 96);
    config.flags = MOE_LAYER_WEIGHT_ON_INPUT | MOE_LAYER_BIAS;
    assert_string_equal(check_layer(&config, 5, ROUTING_SOME_SKIPPED),
                        "pad_rows grouped_gemm_int4_bf16_m16 pad_rows grouped_gemm_int4_bf16_m16 "
                        "grouped_gemm_int4_bf16_m16 combine_pairs ");
    config.dtype = MOE_F16;
    assert_contains(check_layer(&config, 70, ROUTING_SOME_SKIPPED), "m64 pad_rows grouped_gemm_int4_");
}

/* Groups of 3 and 6 blocks, a group of several steps, and groups that are too fine for a decoder. */
static void groups_of_any_size(void **state)
{
    (void)state;
    static const uint32_t sizes[] = {8, 48, 64, 96, 192, 256};
    for (size_t i = 0; i < MOE_COUNT_OF(sizes); i++) {
        moe_expert_format format = expert_format("int4-g32");
        format.up.block_cols = sizes[i];
        format.up.flags = MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GLOBAL_SCALE;
        format.gate = format.down = format.up;
        const moe_layer_config config = layer_config(MOE_BF16, &format, 2, 1, 544, 300);
        assert_contains(check_layer(&config, 3, ROUTING_UNIFORM), sizes[i] % 32 ? "gemm_bf16_bf16" : "gemm_int4_bf16");
    }
}

static void codes_take_little_more_room_than_in_a_checkpoint(void **state)
{
    (void)state;
    static const char *const names[] = {"int4-g32", "int4-g128", "int8-channel", "fp8-block",
                                        "mxfp8",    "mxfp4",     "nvfp4"};
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++) {
        const moe_expert_format format = expert_format(names[i]);
        const moe_layer_config config = layer_config(MOE_BF16, &format, 1, 1, 2048, 2048);
        moe_plan *plan = NULL;
        assert_ok(plan_or_fail(gpu, &config, "hip_mxfp4", &plan, &error));
        assert_true(moe_plan_get_info(plan)->resident_bytes < 3 * moe_format_bytes(&format.up, 2048, 2048) * 21 / 20);
        moe_plan_free(plan);
    }
}

static void up_to_64_pairs_take_three_launches(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("mxfp4");
    const moe_layer_config config = layer_config(MOE_BF16, &format, 16, 8, 64, 64);
    assert_string_equal(check_layer(&config, 8, ROUTING_UNIFORM),
                        "grouped_gemm_mxfp4_bf16_m16 grouped_gemm_mxfp4_bf16_m16 combine_pairs ");
    assert_string_equal(check_layer(&config, 9, ROUTING_UNIFORM),
                        "sort_pairs grouped_gemm_mxfp4_bf16_m16 grouped_gemm_mxfp4_bf16_m16 combine_pairs ");
}

static void a_ballot_cuts_a_crowded_expert_into_tiles(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("mxfp4");
    const moe_layer_config config = layer_config(MOE_BF16, &format, 16, 1, 64, 64);
    static const uint32_t counts[] = {16, 17, 33, 64};
    for (size_t i = 0; i < MOE_COUNT_OF(counts); i++)
        assert_lacks(check_layer(&config, counts[i], ROUTING_LAST_EXPERTS), "sort_pairs");
}

/* One token and a narrow matrix call for split-K. The waves get even, odd and unequal numbers of steps. */
static void split_k_covers_every_step(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("mxfp4");
    for (uint32_t steps = 1; steps <= 21; steps++) {
        const moe_layer_config config = layer_config(MOE_BF16, &format, 2, 1, steps * 128, 32);
        assert_contains(check_layer(&config, 1, ROUTING_UNIFORM), "grouped_gemm_mxfp4_bf16_m16");
    }
}

static void only_odd_widths_and_f32_are_padded(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("mxfp4");
    const moe_layer_config odd_inside = layer_config(MOE_BF16, &format, 2, 1, 96, 50);
    const moe_layer_config odd_outside = layer_config(MOE_BF16, &format, 2, 1, 99, 64);
    const moe_layer_config wide = layer_config(MOE_F32, &format, 2, 1, 288, 160);
    assert_lacks(check_layer(&odd_inside, 3, ROUTING_UNIFORM), "pad_rows");
    assert_contains(check_layer(&odd_outside, 3, ROUTING_UNIFORM), "pad_rows grouped_gemm");
    assert_contains(check_layer(&wide, 70, ROUTING_UNIFORM),
                    "pad_rows grouped_gemm_mxfp4_bf16_m64 pad_rows grouped_gemm");
}

static void the_router_runs_on_both_gemms(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("mxfp4");
    const moe_router router = MOE_INIT(moe_router, .flags = MOE_ROUTER_NORMALIZE, .format = expert_format("f32").up);
    moe_layer_config config = layer_config(MOE_F16, &format, 70, 2, 64, 32);
    config.router = &router;
    assert_contains(check_layer(&config, 5, ROUTING_HIDDEN_STATES), "grouped_gemm_f16_f16_m16 select_experts");
    assert_contains(check_layer(&config, 130, ROUTING_HIDDEN_STATES), "grouped_gemm_f16_f16_m64 select_experts");
    assert_lacks(check_layer(&config, 5, ROUTING_LOGITS), "gemm_f16");
}

/* 65 pairs a token make a pass 2016 tokens long, and need two rounds of the sum. Most routed pairs are skipped, for
 * speed. */
static void a_long_run_goes_in_passes(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("mxfp4");
    const moe_shared_expert shared =
        MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED, .intermediate_size = 32, .format = format);
    moe_layer_config config = layer_config(MOE_BF16, &format, 64, 64, 32, 32);
    config.shared = &shared;
    moe_weights weights = synthetic_open(&config, (synthetic_options){.seed = 2});
    batch tokens = draw_batch(&config, 2020, ROUTING_UNIFORM);
    for (uint32_t i = 0; i < tokens.tokens * tokens.top_k; i++)
        tokens.ids[i] = i % 63 ? -1 : tokens.ids[i];

    float *output = run_on_gpu(&config, &weights, &tokens);
    assert_contains(emulator_take_log(), "combine_pairs sort_pairs");
    assert_right(&config, &weights, &tokens, output);
    free(output);
    batch_free(&tokens);
    synthetic_close(&weights);
}

/* The core uploads in pieces of 4 MiB, and each of these matrices has two. */
static void a_large_expert_is_packed_in_pieces(void **state)
{
    (void)state;
    const moe_expert_format format = expert_format("bf16");
    moe_layer_config config = layer_config(MOE_BF16, &format, 2, 1, 2048, 1056);
    config.flags = MOE_LAYER_BIAS;
    assert_contains(check_layer(&config, 1, ROUTING_LAST_EXPERTS), "grouped_gemm_bf16_bf16_m16");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_gemm_kernel_is_right),
        cmocka_unit_test(activation_order_parts_gate_from_up),
        cmocka_unit_test(groups_of_any_size),
        cmocka_unit_test(codes_take_little_more_room_than_in_a_checkpoint),
        cmocka_unit_test(up_to_64_pairs_take_three_launches),
        cmocka_unit_test(a_ballot_cuts_a_crowded_expert_into_tiles),
        cmocka_unit_test(split_k_covers_every_step),
        cmocka_unit_test(only_odd_widths_and_f32_are_padded),
        cmocka_unit_test(the_router_runs_on_both_gemms),
        cmocka_unit_test(a_long_run_goes_in_passes),
        cmocka_unit_test(a_large_expert_is_packed_in_pieces),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
