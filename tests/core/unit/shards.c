/* Tensor and expert parallelism: the ranks add up to the layer, and each reads only its own share. */
#include "model.h"

#include <sys/mman.h>
#include <unistd.h>

static const moe_part *first_bank(model *m, uint32_t tp_rank, uint32_t tp_size)
{
    moe_layer_config config = m->config;
    config.tp_rank = tp_rank;
    config.tp_size = tp_size;
    return moe_plan_part(make_plan(&config, "reference"), 0);
}

static moe_format down_format(model *m, uint32_t tp_rank, uint32_t tp_size)
{
    seen_matrix seen;
    moe_layer_config config = m->config;
    config.tp_rank = tp_rank;
    config.tp_size = tp_size;
    assert_ok(spy_on(&config, &m->weights, MOE_ROLE_DOWN, 0, &seen));
    assert_null(seen.order);
    return seen.bank.format.down;
}

TEST(a_width_is_split_on_whole_groups_when_there_are_enough)
{
    model *m = new_model(named("int4-g128"), 16, 640);
    assert_int_equal(first_bank(m, 0, 2)->intermediate_size, 384);
    assert_int_equal(first_bank(m, 1, 2)->intermediate_size, 256);
    assert_int_equal(down_format(m, 1, 2).block_cols, 128);
    assert_int_equal(down_format(m, 4, 5).block_cols, MOE_WHOLE);
    assert_right(m, 2, 1);
    assert_right(m, 5, 1);
}

TEST(cut_groups_become_smaller_blocks)
{
    model *m = new_model(int4(128, MOE_FORMAT_ZERO_POINTS), 16, 768);
    assert_int_equal(first_bank(m, 1, 8)->intermediate_size, 96);
    assert_int_equal(down_format(m, 0, 8).block_cols, MOE_WHOLE);
    assert_int_equal(down_format(m, 1, 8).block_cols, 32);
    assert_int_equal(down_format(m, 2, 8).block_cols, 64);
    assert_right(m, 8, 1);

    for (uint32_t ranks = 7; ranks <= 19; ranks += 4) {
        for (uint32_t rank = 0; rank < ranks; rank++)
            assert_int_equal(down_format(m, rank, ranks).block_cols % 16, 0);
    }
}

TEST(every_format_survives_every_split)
{
    static const char *const names[] = {"int4-g32", "int4-channel", "int8-channel", "fp8-block",
                                        "mxfp8",    "mxfp4",        "nvfp4",        "bf16"};
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++) {
        model *m = new_model(named(names[i]), 35, 273);
        m->config.flags = MOE_LAYER_BIAS;
        const double *expected = expected_output(m);
        for (uint32_t tp = 1; tp <= 13; tp += 3)
            assert_near(relative_error(m, sum_of_ranks(m, tp, 1 + tp % 2), expected), 0, 1e-5);
    }
}

TEST(groups_of_any_size_can_be_cut)
{
    for (uint32_t group = 1; group < 60; group += 7) {
        model *m = new_model(int4(group, MOE_FORMAT_ZERO_POINTS), 9, 101);
        add_shared(m, m->formats[0].up, 155, 0);
        assert_right(m, 1 + group % 6, 1);
    }
}

TEST(activation_order_leaves_down_and_splits_anywhere)
{
    model *m = new_model(int4(32, MOE_FORMAT_GROUP_MAP | MOE_FORMAT_ZERO_POINTS), 70, 112);
    m->config.flags = MOE_LAYER_BIAS;
    add_shared(m, m->formats[0].up, 240, MOE_SHARED_BIAS);
    for (uint32_t tp = 1; tp <= 7; tp += 2)
        assert_right(m, tp, 1);
    assert_int_equal(down_format(m, 0, 1).flags, MOE_FORMAT_ZERO_POINTS);
}

TEST(a_rank_without_experts_or_width_still_runs)
{
    for (int shared = 0; shared < 3; shared++) {
        model *m = new_model(named("int4-g32"), 32, 32);
        m->config.flags = MOE_LAYER_BIAS;
        if (shared)
            add_shared(m, named(shared == 1 ? "int4-g32" : "bf16"), 48, MOE_SHARED_BIAS | MOE_SHARED_GATED);
        assert_int_equal(first_bank(m, 2, 4)->num_experts, 0);
        assert_int_equal(first_bank(m, 3, 4)->intermediate_size, 0);
        assert_right(m, 4, 1);
        assert_right(m, 1, 6);
        assert_right(m, 4, 6);
    }
}

TEST(the_shared_expert_and_the_latent_bias_count_once)
{
    model *m = new_model(named("mxfp4"), 48, 64);
    m->config.activation = (moe_activation){.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED};
    add_latent(m, int4(16, MOE_FORMAT_GROUP_MAP), 40);
    add_shared(m, named("mxfp4"), 96, MOE_SHARED_BIAS);
    assert_right(m, 1, 1);
    assert_right(m, 2, 3);
    assert_right(m, 1, 5);
    assert_int_equal(m->fetched[MOE_ROLE_GATE] | m->fetched[MOE_ROLE_SHARED_GATE], 0);
}

TEST(a_rank_asks_only_for_its_own_experts)
{
    model *m = new_model(named("bf16"), 8, 16);
    add_shared(m, named("bf16"), 16, MOE_SHARED_GATED);
    m->config.num_experts = 7;
    m->config.ep_size = 3;
    m->config.ep_rank = 1;
    const moe_plan *plan = make_plan(&m->config, "reference");
    moe_layer *layer = NULL;
    assert_ok(try_prepare(plan, &m->weights, &layer));
    assert_int_equal(m->fetched[MOE_ROLE_UP], 1 << 3 | 1 << 4);
    assert_int_equal(m->fetched[MOE_ROLE_SHARED_UP] | m->fetched[MOE_ROLE_SHARED_WEIGHT], 0);
    assert_int_equal(moe_plan_get_info(plan)->stored_bytes, 2 * 3 * 8 * 16 * 2);
}

/* Moves an array's rows so that byte `cut` of each is the first of a page, and what comes before it cannot be read. */
static void hide_row_starts(moe_array *array, size_t rows, size_t cut, char *pages, size_t page)
{
    const size_t stride = (size_t)array->row_stride_bytes;
    for (size_t row = 0; row < rows; row++) {
        char *readable = pages + (2 * row + 1) * page;
        assert_int_equal(mprotect(readable, page, PROT_READ | PROT_WRITE), 0);
        memcpy(readable, (const char *)array->data + row * stride + cut, stride - cut);
    }
    array->data = pages + page - cut;
    array->row_stride_bytes = (int64_t)(2 * page);
}

TEST(a_rank_touches_only_its_own_bytes)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t bytes = 64 * page;
    model *m = new_model(named("mxfp4"), 8, 128);
    m->config.num_experts = m->config.top_k = 1;
    m->config.tp_size = 2;
    m->config.tp_rank = 1;
    char *pages = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(pages, MAP_FAILED);

    moe_matrix *down = &matrix_of(m, MOE_ROLE_DOWN, 0)->view;
    moe_array *up = &matrix_of(m, MOE_ROLE_UP, 0)->view.codes;
    hide_row_starts(&down->codes, 8, 32, pages, page);
    hide_row_starts(&down->scales, 8, 2 * sizeof(float), pages + 16 * page, page);
    moe_array up_as_one_row = {.data = up->data, .row_stride_bytes = 128 * up->row_stride_bytes};
    hide_row_starts(&up_as_one_row, 1, 64 * (size_t)up->row_stride_bytes, pages + 32 * page, page);
    up->data = up_as_one_row.data;

    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    assert_int_equal(munmap(pages, bytes), 0);
}

TEST(a_layer_without_routed_experts_keeps_the_shared_one_and_reads_no_other)
{
    model *m = new_model(named("bf16"), 32, 48);
    add_shared(m, named("bf16"), 80, MOE_SHARED_GATED);
    m->config.flags = MOE_LAYER_NO_ROUTED_EXPERTS;
    const double *actual = sum_of_ranks(m, 2, 1);
    assert_int_equal(m->fetched[MOE_ROLE_UP], 0);
    memset(m->ids, 0xff, sizeof *m->ids * MODEL_TOKENS * m->config.top_k);
    assert_near(relative_error(m, actual, expected_output(m)), 0, 1e-5);
}

TEST(the_router_alone_gives_the_routing_that_a_run_uses)
{
    model *m = new_model(named("bf16"), 32, 48);
    moe_layer *layer = NULL;
    moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = MODEL_TOKENS, .input = m->input);
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    assert_fails(moe_layer_route(layer, &args, m->ids, m->routing_weights, &error), MOE_ERROR_ARGUMENT, "no router");

    add_router(m);
    add_shared(m, named("bf16"), 48, MOE_SHARED_GATED);
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    const float *whole = run_layer(layer, &m->config, args);
    args.workspace_bytes = moe_layer_workspace_bytes(layer, MODEL_TOKENS);
    args.workspace = scratch(args.workspace_bytes);
    assert_fails(moe_layer_route(layer, &args, m->ids, NULL, &error), MOE_ERROR_ARGUMENT, "must be set");
    assert_ok(moe_layer_route(layer, &args, m->ids, m->routing_weights, &error));
    args.expert_ids = m->ids;
    args.expert_weights = m->routing_weights;
    assert_memory_equal(run_layer(layer, &m->config, args), whole, sizeof *whole * MODEL_TOKENS * 32);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(a_width_is_split_on_whole_groups_when_there_are_enough),
        UNIT_TEST(cut_groups_become_smaller_blocks),
        UNIT_TEST(every_format_survives_every_split),
        UNIT_TEST(groups_of_any_size_can_be_cut),
        UNIT_TEST(activation_order_leaves_down_and_splits_anywhere),
        UNIT_TEST(a_rank_without_experts_or_width_still_runs),
        UNIT_TEST(the_shared_expert_and_the_latent_bias_count_once),
        UNIT_TEST(a_rank_asks_only_for_its_own_experts),
        UNIT_TEST(a_rank_touches_only_its_own_bytes),
        UNIT_TEST(a_layer_without_routed_experts_keeps_the_shared_one_and_reads_no_other),
        UNIT_TEST(the_router_alone_gives_the_routing_that_a_run_uses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
