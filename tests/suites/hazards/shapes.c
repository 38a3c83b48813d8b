/* The awkward shapes of real models, through the conformance harness. */
#include "hazards.h"

static void conform(test_case entry)
{
    entry.format = format;
    entry.dtype = MOE_BF16;
    entry.tp = MOE_MAX(entry.tp, 1);
    entry.ep = MOE_MAX(entry.ep, 1);
    subject_conform(&entry);
}

#define CONFORM(count, k, h, i, ...)                                                                                   \
    conform((test_case){.experts = (count), .top_k = (k), .hidden = (h), .intermediate = (i), __VA_ARGS__})

static void five_groups_over_two_ranks(void)
{
    CONFORM(4, 2, 256, 640, .tp = 2, .tokens = {1, 40});
}

static void twelve_blocks_over_eight_ranks(void)
{
    CONFORM(2, 2, 128, 1536, .tp = 8, .tokens = {1, 24});
}

/* The harness has guard bytes right after the last row of 2880. */
static void rows_that_backends_pad(void)
{
    CONFORM(4, 2, 2880, 64, .ep = 2, .tokens = {1, 24});
}

static void eight_ranks_of_320_columns(void)
{
    CONFORM(8, 8, 64, 2560, .tp = 8, .tokens = {1, 9});
}

static void one_such_rank_at_full_size(void)
{
    CONFORM(160, 8, 6144, 320, .routing = ROUTING_LAST_EXPERTS, .tokens = {1, 3});
}

/* The input ends where its allocation does, so ASan, compute-sanitizer or an emulator sees a read past it. */
static void a_short_last_tile_ends_the_input(void)
{
    CONFORM(4, 1, 128, 128, .routing = ROUTING_LAST_EXPERTS, .tokens = {1, 37, 127, 129});
}

static void tiny_scales_beside_ordinary_ones(void)
{
    CONFORM(6, 2, 256, 128, .weights.flags = SYNTHETIC_TINY_SCALES, .tokens = {3, 70});
}

/* Synthetic f32 scales are no powers of two. */
static void one_f32_scale_for_each_expert(void)
{
    CONFORM(4, 2, 256, 128, .tokens = {3, 70});
}

static void activation_order_over_two_ranks(void)
{
    CONFORM(4, 2, 256, 384, .tp = 2, .tokens = {1, 40});
}

/* Without CASE_FUSED, the harness fails a plan that fuses. */
static void a_bf16_shared_expert_keeps_its_format(void)
{
    CONFORM(4, 2, 128, 64, .tokens = {1, 40},
            .shared = MOE_INIT(moe_shared_expert, .intermediate_size = 64, .format = format_named("bf16")));
}

/* The weighting vector is bf16, and the expert still joins the quantized bank. */
static void a_bf16_gate_leaves_the_shared_expert_quantized(void)
{
    CONFORM(4, 2, 128, 128, .tokens = {1, 40}, .flags = CASE_FUSED,
            .shared =
                MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED, .intermediate_size = 128, .format = format));
}

const hazard shape_hazards[] = {HAZARD(five_groups_over_two_ranks, "int4-g128 int8-g128"),
                                HAZARD(twelve_blocks_over_eight_ranks, "fp8-block w8a8-block"),
                                HAZARD(rows_that_backends_pad, "mxfp4"),
                                HAZARD(eight_ranks_of_320_columns, "int4-g32 int8-channel mxfp4 bf16"),
                                LARGE_HAZARD(one_such_rank_at_full_size, "int4-g32"),
                                HAZARD(a_short_last_tile_ends_the_input, MANY_FORMATS),
                                HAZARD(tiny_scales_beside_ordinary_ones, "fp8-block w8a8-block"),
                                HAZARD(one_f32_scale_for_each_expert, "fp8-tensor w8a8-tensor w8a8-static"),
                                HAZARD(activation_order_over_two_ranks, "int4-g128-asym-ordered"),
                                HAZARD(a_bf16_shared_expert_keeps_its_format, "mxfp4 int4-g32"),
                                HAZARD(a_bf16_gate_leaves_the_shared_expert_quantized, SOME_FORMATS),
                                {0}};
