/* Which kernels run when, and the edges that are this backend's own. The conformance suite has the rest. */
#include "layers.h"
#include "xpu_wna16/kernels/interface.h"

#include <stdio.h>
#include <stdlib.h>

#define VECTOR "gemv gemv combine "
#define SHORT_TILES "sort stage gemm stage gemm combine "
#define TALL_TILES "sort stage gemm+ stage gemm+ combine "

/* Runs a batch, and gives its launches with grouped_gemm_int4_f16_m32_xmx16 and the like cut down to "gemm". */
static const char *families(const sample *layer, uint32_t tokens, routing kind)
{
    static char cut[4096];
    char *to = cut;
    for (const char *from = sample_check(layer, tokens, kind); *from;) {
        if (strncmp(from, "grouped_", strlen("grouped_")) == 0) {
            to = mempcpy(to, from + strlen("grouped_"), strlen("gemm"));
            from += strcspn(from, "+ ");
        }
        *to++ = *from++;
    }
    *to = '\0';
    return cut;
}

static void layouts_match_hand_worked_places(void **state)
{
    (void)state;
    static const unsigned int4_shifts[] = {0, 16, 4, 20, 8, 24, 12, 28};
    static const unsigned int8_shifts[] = {0, 16, 8, 24};
    for (unsigned col = 0; col < 16; col++) {
        assert_int_equal(xpu_code_shift(4, col), int4_shifts[col % 8]);
        assert_int_equal(xpu_code_shift(8, col), int8_shifts[col % 4]);
        assert_int_equal(xpu_code_shift(16, col), col % 2 * 16);
    }
    /* With 64 columns a block is 512 values. Row 11 is row 3 of block 1, and column 37 is column 5 of fragment 2. */
    assert_int_equal(xpu_staged_index(11, 37, 2), 512 + 2 * 128 + 3 * 16 + 5);
    assert_int_equal(xpu_staged_index(32768, 0, 8192), UINT64_C(1) << 33);
    assert_int_equal(xpu_span_sum_index(11, 2, 3), 24 + 2 * 8 + 3);
    assert_int_equal(xpu_row_exponent(moe_f32_bits(1.5F)), 127 - 14);
    assert_int_equal(xpu_row_exponent(0), 1);
}

static void tokens_choose_the_kernels(void **state)
{
    (void)state;
    for (int gpu = PVC; gpu <= BMG; gpu++) {
        sample layer;
        sample_open(&layer, gpus[gpu], small_config());
        assert_string_equal(families(&layer, 4, ROUTING_UNIFORM), VECTOR);
        assert_string_equal(families(&layer, 5, ROUTING_UNIFORM), SHORT_TILES);
        assert_string_equal(families(&layer, 48, ROUTING_UNIFORM), SHORT_TILES);
        assert_string_equal(families(&layer, 49, ROUTING_UNIFORM), TALL_TILES);
        sample_close(&layer);
    }
}

static void expect_kernels(int gpu, moe_layer_config config, uint32_t tokens, routing kind, const char *kernels)
{
    sample layer;
    sample_open(&layer, gpus[gpu], config);
    assert_string_equal(families(&layer, tokens, kind), kernels);
    sample_close(&layer);
}

static void pairs_that_seldom_meet_are_not_sorted(void **state)
{
    (void)state;
    moe_layer_config config = small_config();
    config.num_experts = 64;
    expect_kernels(PVC, config, 16, ROUTING_UNIFORM, VECTOR);
    expect_kernels(PVC, config, 17, ROUTING_UNIFORM, SHORT_TILES);
}

static void f32_and_gpus_without_xmx_keep_to_the_vector_kernel(void **state)
{
    (void)state;
    moe_layer_config config = small_config();
    expect_kernels(MTL, config, 100, ROUTING_UNIFORM, VECTOR);
    config.dtype = MOE_F32;
    expect_kernels(PVC, config, 100, ROUTING_UNIFORM, VECTOR);
}

static void the_driver_says_that_an_unlisted_gpu_has_xmx(void **state)
{
    (void)state;
    sample layer;
    sample_open(&layer, gpus[UNLISTED], small_config());
    assert_contains(sample_check(&layer, 9, ROUTING_UNIFORM), "grouped_gemm_int4_f16_m16_xmx16 ");
    sample_close(&layer);
}

static void batch_invariance_keeps_to_xmx(void **state)
{
    (void)state;
    moe_layer_config config = small_config();
    config.flags = MOE_LAYER_BATCH_INVARIANT;
    expect_kernels(PVC, config, 1, ROUTING_UNIFORM, SHORT_TILES);
}

static moe_layer_config with_format(moe_layer_config config, moe_expert_format *storage, moe_format format)
{
    *storage = (moe_expert_format){format, format, format};
    config.formats = storage;
    return config;
}

static void activation_order_parts_gate_from_up(void **state)
{
    (void)state;
    moe_expert_format storage;
    moe_format ordered = small_config().formats->up;
    ordered.flags |= MOE_FORMAT_GROUP_MAP;
    const moe_layer_config config = with_format(small_config(), &storage, ordered);
    expect_kernels(PVC, config, 1, ROUTING_UNIFORM, "gemv " VECTOR);
    expect_kernels(DG2, config, 9, ROUTING_UNIFORM, "sort stage gemm stage gemm stage gemm combine ");
}

/* 272 columns end in half a step. Packed, a layer is little larger than its checkpoint. */
static void fp8_and_fp4_keep_their_codes_in_every_kernel(void **state)
{
    (void)state;
    static const char *const names[] = {"fp8-block", "mxfp8", "mxfp4", "nvfp4"};
    static const struct {
        uint32_t tokens;
        const char *kernel;
    } sizes[] = {{2, "grouped_gemv_%s_f32"}, {9, "grouped_gemm_%s_f16_m16"}, {70, "grouped_gemm_%s_f16_m32"}};
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(names); i++) {
        moe_expert_format storage;
        moe_format format;
        assert_ok(moe_format_from_name(names[i / 2], &format, &error));
        moe_layer_config config = with_format(small_config(), &storage, format);
        config.hidden_size = 272;
        sample layer;
        sample_open(&layer, gpus[i % 2 ? DG2 : PVC], config);
        for (size_t size = 0; size < MOE_COUNT_OF(sizes); size++) {
            char kernel[64];
            snprintf(kernel, sizeof kernel, sizes[size].kernel, moe_dtype_name(format.element));
            assert_contains(sample_check(&layer, sizes[size].tokens, ROUTING_UNIFORM), kernel);
        }
        sample_close(&layer);

        moe_plan *plan = NULL;
        config.hidden_size = config.intermediate_size = 2048;
        assert_ok(plan_or_fail(gpus[PVC], &config, "xpu_wna16", &plan, &error));
        assert_true(moe_plan_get_info(plan)->resident_bytes < moe_format_bytes(&format, 2048, 2048) * 3 * 8 * 11 / 10);
        moe_plan_free(plan);
    }
}

/* Groups that are padded, and groups of 3, 5 and 6 steps, which spans of 4 do not divide. */
static void groups_of_any_size(void **state)
{
    (void)state;
    static const uint32_t sizes[] = {1, 8, 24, 48, 96, 160, 192};
    for (size_t i = 0; i < MOE_COUNT_OF(sizes); i++) {
        moe_expert_format storage;
        moe_format format = small_config().formats->up;
        format.block_cols = sizes[i];
        format.flags = MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GLOBAL_SCALE;
        moe_layer_config config = with_format(small_config(), &storage, format);
        config.hidden_size = 500;
        expect_kernels(PVC, config, 2, ROUTING_UNIFORM, VECTOR);
        expect_kernels(PVC, config, 9, ROUTING_UNIFORM, SHORT_TILES);
    }
}

/* An expert of 8 MiB is uploaded in pieces, and nine of them need the relaxed limit on an allocation. */
static void large_matrices(void **state)
{
    (void)state;
    moe_expert_format storage;
    moe_layer_config config = with_format(small_config(), &storage, (moe_format){.element = MOE_BF16});
    config.flags = MOE_LAYER_BIAS;
    config.hidden_size = 2048;
    config.intermediate_size = 1040;
    config.num_experts = 9;
    expect_kernels(PVC, config, 1, ROUTING_LAST_EXPERTS, VECTOR);
}

/* With 8 routed pairs and a shared one, a pass of the experts is 3648 tokens. */
static void long_batches_go_in_passes(void **state)
{
    (void)state;
    moe_layer_config config = small_config();
    const moe_router router = MOE_INIT(moe_router, .format.element = MOE_BF16);
    const moe_shared_expert shared =
        MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED, .intermediate_size = 32, .format = *config.formats);
    config.hidden_size = 33;
    config.top_k = 8;
    config.router = &router;
    config.shared = &shared;
    sample layer;
    sample_open(&layer, gpus[PVC], config);
    assert_string_equal(families(&layer, 3651, ROUTING_LOGITS), "route " TALL_TILES VECTOR);
    sample_close(&layer);
}

/* A pass of the router and of a latent projection is 32768 tokens. */
static void the_router_and_projections_go_in_passes(void **state)
{
    (void)state;
    moe_layer_config config = small_config();
    const moe_router router = MOE_INIT(moe_router, .format.element = MOE_BF16);
    const moe_latent latent = MOE_INIT(moe_latent, .size = 6, .in.element = MOE_BF16, .out.element = MOE_BF16);
    config.dtype = MOE_F16; /* in bf16, the worst of so many short rows is lost in rounding */
    config.hidden_size = 10;
    config.intermediate_size = 8;
    config.num_experts = config.top_k = 2;
    config.router = &router;
    config.latent = &latent;
    sample layer;
    sample_open(&layer, gpus[MTL], config);
    assert_contains(families(&layer, 32770, ROUTING_HIDDEN_STATES), "gemv route gemv route ");
    assert_contains(families(&layer, 32770, ROUTING_LOGITS), "route route gemv combine gemv combine ");
    sample_close(&layer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(layouts_match_hand_worked_places),
                                       cmocka_unit_test(tokens_choose_the_kernels),
                                       cmocka_unit_test(pairs_that_seldom_meet_are_not_sorted),
                                       cmocka_unit_test(f32_and_gpus_without_xmx_keep_to_the_vector_kernel),
                                       cmocka_unit_test(the_driver_says_that_an_unlisted_gpu_has_xmx),
                                       cmocka_unit_test(batch_invariance_keeps_to_xmx),
                                       cmocka_unit_test(activation_order_parts_gate_from_up),
                                       cmocka_unit_test(fp8_and_fp4_keep_their_codes_in_every_kernel),
                                       cmocka_unit_test(groups_of_any_size),
                                       cmocka_unit_test(large_matrices),
                                       cmocka_unit_test(long_batches_go_in_passes),
                                       cmocka_unit_test(the_router_and_projections_go_in_passes)};
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
