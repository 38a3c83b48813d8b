#include "gemm.h"

#include "base/block_inputs.h"

/* None of these thresholds has been tuned on hardware. Each follows from the arithmetic beside it. */
enum {
    /* An expert's count of rows scatters about the mean, so a tile should have room above it. */
    MOST_ROWS_FOR_DECODE = 10,
    MOST_ROWS_FOR_SHORT = 24,
    MOST_ROWS_FOR_MEDIUM = 96,
    /* With four waves on every SIMD, each with two steps in flight, memory's latency is covered. */
    WAVES_WANTED_PER_UNIT = 16,
    LEAST_STEPS_PER_WAVE = 2
};

/* Other FP4 matrices are slivers from a cut through a block. They are dequantized to 16 bits, which hold them exactly.
 */
static bool stays_fp4(const moe_format *format)
{
    return format->element == MOE_FP4_E2M1 && format->block_cols % ROCM_BLOCK_COLS == 0;
}

static bool is_w4a4(const moe_format *format)
{
    return stays_fp4(format) && moe_block_inputs(format) == MOE_BLOCKS_MXFP4;
}

bool rocm_quantizes_inputs(const moe_op_config *config)
{
    if (!rocm_find_arch(config->device->arch)->cdna4 || config->dtype == MOE_F32 || config->flags & MOE_OP_KEEP_INPUTS)
        return false;
    /* A projection is a small part of a layer's work, and its error would reach every expert. */
    if (config->kind != MOE_OP_EXPERTS)
        return config->kind == MOE_OP_LINEAR && config->needs & MOE_NEEDS_QUANTIZED_INPUTS &&
               is_w4a4(&config->linear->format);
    const moe_expert_format *format = &config->experts->format;
    const bool first = is_w4a4(&format->gate) && is_w4a4(&format->up);
    const bool second = is_w4a4(&format->down);
    return (first || second) && (first || (!format->gate.input_element && !format->up.input_element)) &&
           (second || !format->down.input_element);
}

rocm_gemm rocm_gemm_describe(rocm_gemm gemm, const moe_op_config *config, const moe_format *first,
                             const moe_format *second)
{
    gemm.arch = rocm_find_arch(config->device->arch);
    gemm.mxfp4 = stays_fp4(first) && stays_fp4(second);
    gemm.block_cols[0] = first->block_cols;
    gemm.block_cols[1] = second->block_cols;
    gemm.operand = gemm.input_type;
    gemm.terms = 1;
    if (first->input_element && rocm_quantizes_inputs(config)) {
        gemm.operand = MOE_FP4_E2M1;
    } else if (gemm.input_type == MOE_F32 || (gemm.input_type == MOE_F16 && gemm.arch->flushes_f16)) {
        gemm.operand = MOE_BF16;
        gemm.terms = gemm.input_type == MOE_F32 ? ROCM_F32_TERMS : ROCM_F16_TERMS;
    }
    gemm.fixed_order = config->needs & MOE_NEEDS_BATCH_INVARIANCE;
    gemm.compute_units = config->device->compute_units;
    gemm.matrix.panels = rocm_gemm_output_cols(&gemm) / (gemm.gated ? ROCM_FRAGMENT_ROWS : ROCM_PANEL_ROWS);
    gemm.matrix.steps = moe_ceil_div(gemm.cols, ROCM_STEP_COLS);
    return gemm;
}

uint32_t rocm_gemm_output_cols(const rocm_gemm *gemm)
{
    return moe_round_up(gemm->rows, ROCM_BLOCK_COLS);
}

static bool quantizes(const rocm_gemm *gemm)
{
    return gemm->operand == MOE_FP4_E2M1;
}

static bool needs_padding(const rocm_gemm *gemm)
{
    return gemm->terms > 1 || (!gemm->input_padded && gemm->cols % ROCM_BLOCK_COLS != 0);
}

static uint32_t staged_cols(const rocm_gemm *gemm)
{
    return gemm->matrix.steps * ROCM_STEP_COLS * gemm->terms;
}

uint64_t rocm_gemm_staging_bytes(const rocm_gemm *gemm)
{
    if (needs_padding(gemm))
        return staged_cols(gemm) * sizeof(uint16_t);
    return quantizes(gemm) ? staged_cols(gemm) / 2 + staged_cols(gemm) / ROCM_BLOCK_COLS : 0;
}

/* ---- Choosing ---- */

static uint32_t mean_rows(const rocm_routing *routing)
{
    return routing->top_k ? moe_ceil_div((uint64_t)routing->tokens * routing->top_k, routing->num_ids)
                          : routing->tokens;
}

static uint32_t prefill_groups(const rocm_gemm *gemm)
{
    return moe_ceil_div(gemm->matrix.panels,
                        ROCM_WAVES * (gemm->mxfp4 ? ROCM_PREFILL_MXFP4_PANELS : ROCM_PREFILL_DENSE_PANELS));
}

uint32_t rocm_gemm_choose_tile(const rocm_gemm *gemm, const rocm_routing *routing)
{
    const uint32_t rows = mean_rows(routing);
    if (routing->tokens <= ROCM_DECODE_TILE || rows <= MOST_ROWS_FOR_DECODE)
        return ROCM_DECODE_TILE;
    /* A small matrix, such as a router's, would leave most of the chip idle in large tiles. */
    const uint64_t tiles = moe_ceil_div((uint64_t)routing->tokens * routing->per_token, ROCM_SHORT_TILE);
    if (!routing->top_k && tiles * prefill_groups(gemm) < gemm->compute_units / 2)
        return ROCM_DECODE_TILE;
    if (quantizes(gemm)) /* at four times the rate of 16 bits, a half-empty tile costs little */
        return rows <= MOST_ROWS_FOR_MEDIUM ? ROCM_MEDIUM_TILE : ROCM_TALL_TILE;
    return rows <= MOST_ROWS_FOR_SHORT ? ROCM_SHORT_TILE : ROCM_MEDIUM_TILE;
}

uint32_t rocm_gemm_share_tile(const rocm_gemm *first, const rocm_gemm *second, const rocm_routing *routing)
{
    const uint32_t tile = MOE_MIN(rocm_gemm_choose_tile(first, routing), rocm_gemm_choose_tile(second, routing));
    return tile == ROCM_SHORT_TILE && (quantizes(first) || quantizes(second)) ? ROCM_MEDIUM_TILE : tile;
}

uint32_t rocm_max_tiles(const rocm_schedule *schedule)
{
    const rocm_routing *routing = &schedule->routing;
    const uint32_t pairs = routing->tokens * routing->per_token;
    if (schedule->kind == ROCM_SCHEDULE_DIRECT)
        return moe_ceil_div(routing->tokens, schedule->tile_pairs) * routing->per_token;
    if (schedule->kind == ROCM_SCHEDULE_BALLOT)
        return pairs;
    /* Every expert may end in a tile with a single pair. */
    const uint32_t experts = MOE_MIN(routing->num_experts + routing->per_token - routing->top_k, pairs);
    return experts + (pairs - experts) / schedule->tile_pairs;
}

static uint32_t choose_split_k_log2(const rocm_gemm *gemm, const rocm_gemm_params *params)
{
    const uint64_t waves = (uint64_t)rocm_max_tiles(&params->schedule) * gemm->matrix.panels;
    uint32_t split_k_log2 = 0;
    while (!gemm->fixed_order && 1U << split_k_log2 < ROCM_WAVES &&
           params->steps >> (split_k_log2 + 1) >= LEAST_STEPS_PER_WAVE &&
           waves << split_k_log2 < (uint64_t)gemm->compute_units * WAVES_WANTED_PER_UNIT)
        split_k_log2++;
    return split_k_log2;
}

static rocm_kernel choose_kernel(const rocm_gemm *gemm, const rocm_gemm_params *params)
{
    static const rocm_kernel decode[][2] = {{rocm_grouped_gemm_bf16_bf16_m16, rocm_grouped_gemm_f16_f16_m16},
                                            {rocm_grouped_gemm_mxfp4_bf16_m16, rocm_grouped_gemm_mxfp4_f16_m16}};
    static const rocm_kernel quantizing[] = {[MOE_F32] = rocm_grouped_gemm_mxfp4_mxfp4_from_f32_m16,
                                             [MOE_F16] = rocm_grouped_gemm_mxfp4_mxfp4_from_f16_m16,
                                             [MOE_BF16] = rocm_grouped_gemm_mxfp4_mxfp4_from_bf16_m16};
    const uint32_t tile = params->schedule.tile_pairs;
    if (!quantizes(gemm))
        return decode[gemm->mxfp4][gemm->operand == MOE_F16] + tile / ROCM_SHORT_TILE;
    if (tile == ROCM_DECODE_TILE)
        return quantizing[gemm->input_type];
    return tile == ROCM_TALL_TILE ? rocm_grouped_gemm_mxfp4_mxfp4_m128 : rocm_grouped_gemm_mxfp4_mxfp4_m64;
}

/* ---- Launching ---- */

/* Puts the input into a form that the kernel reads, if it has none. The decode kernels quantize for themselves. */
static moe_status stage_input(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params *params, void *staging,
                              moe_error *error)
{
    const rocm_routing *routing = &params->schedule.routing;
    const bool quantize = quantizes(gemm) && params->schedule.tile_pairs != ROCM_DECODE_TILE;
    if (!quantize && !needs_padding(gemm))
        return MOE_OK;

    const uint32_t rows = routing->tokens * routing->per_token / params->pairs_per_row;
    rocm_copy_params copy = {params->input, {staging, NULL, staged_cols(gemm), gemm->operand}, gemm->terms, 0};
    if (quantize)
        copy.to.scales = (uint8_t *)staging + (uint64_t)rows * copy.to.cols / 2;
    else if (quantizes(gemm))
        copy.to.type = gemm->input_type;
    params->input = copy.to;
    const rocm_grid grid = {rows, moe_ceil_div(copy.to.cols, ROCM_THREADS * ROCM_COPY_COLS), 0};
    return rocm_launch(queue, quantize ? rocm_quantize_rows_mxfp4 : rocm_pad_rows, grid, &copy, error);
}

moe_status rocm_gemm_run(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params params, void *staging,
                         moe_error *error)
{
    MOE_TRY(stage_input(queue, gemm, &params, staging, error));
    params.matrix = gemm->matrix;
    params.rounds_sums = params.activate && quantizes(gemm);
    params.steps = gemm->matrix.steps * gemm->terms;
    params.step_ratio = moe_ceil_div(65536, gemm->terms);
    if (params.schedule.tile_pairs == ROCM_DECODE_TILE) {
        params.split_k_log2 = choose_split_k_log2(gemm, &params);
        params.groups_x = moe_ceil_div(gemm->matrix.panels << params.split_k_log2, ROCM_WAVES);
    } else {
        params.groups_x = prefill_groups(gemm);
    }
    const rocm_grid grid = {params.groups_x, rocm_max_tiles(&params.schedule), 0};
    return rocm_launch(queue, choose_kernel(gemm, &params), grid, &params, error);
}
