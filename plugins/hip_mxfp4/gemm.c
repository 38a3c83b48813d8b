#include "gemm.h"

#include "base/numeric.h"

/* None of these thresholds has been tuned on hardware. Each follows from the arithmetic beside it. */
enum {
    /* An expert's count of rows scatters about the mean, so a tile should have room above it. */
    MOST_ROWS_FOR_DECODE = 10,
    MOST_ROWS_FOR_32 = 24,
    MOST_ROWS_FOR_64 = 96,
    /* Up to here reading the weights takes longer than 16-bit MFMAs, so FP4 inputs would lose accuracy for nothing. */
    MOST_ROWS_UNQUANTIZED = 32,
    /* With four waves on every SIMD, each with two steps in flight, memory's latency is covered. */
    WAVES_WANTED_PER_UNIT = 16,
    LEAST_STEPS_PER_WAVE = 2
};

static bool declares_mxfp4_input(const moe_format *format)
{
    return format->input_element == MOE_FP4_E2M1 && format->input_scale_type == MOE_E8M0 &&
           format->input_block_cols == ROCM_BLOCK_COLS && format->input_block_rows == 1 &&
           !(format->flags & MOE_FORMAT_STATIC_INPUT);
}

static bool needs_padding(const rocm_gemm *gemm)
{
    return gemm->input_type == MOE_F32 || (!gemm->input_padded && gemm->cols % ROCM_BLOCK_COLS != 0);
}

/* Other FP4 matrices are slivers from a cut through a block. They are decoded to 16 bits, which hold them exactly. */
static bool stays_fp4(const moe_format *format)
{
    return format->element == MOE_FP4_E2M1 && format->block_cols % ROCM_BLOCK_COLS == 0;
}

rocm_gemm rocm_gemm_describe(rocm_gemm gemm, const moe_op_config *config, const moe_format *first,
                             const moe_format *second)
{
    gemm.mxfp4 = stays_fp4(first) && stays_fp4(second);
    gemm.block_cols[0] = first->block_cols;
    gemm.block_cols[1] = second->block_cols;
    gemm.fixed_order = config->needs & MOE_NEEDS_BATCH_INVARIANCE;
    gemm.may_quantize = gemm.mxfp4 && declares_mxfp4_input(first) && declares_mxfp4_input(second) &&
                        rocm_find_arch(config->device->arch)->cdna4 && !gemm.fixed_order && !needs_padding(&gemm) &&
                        !(config->flags & MOE_OP_KEEP_INPUTS);
    gemm.compute_units = config->device->compute_units;
    gemm.matrix.panels = rocm_gemm_output_cols(&gemm) / (gemm.gated ? ROCM_FRAGMENT_ROWS : ROCM_PANEL_ROWS);
    gemm.matrix.steps = moe_ceil_div(gemm.cols, ROCM_STEP_COLS);
    return gemm;
}

moe_dtype rocm_gemm_operand(const rocm_gemm *gemm)
{
    return gemm->input_type == MOE_F16 ? MOE_F16 : MOE_BF16;
}

uint32_t rocm_gemm_output_cols(const rocm_gemm *gemm)
{
    return moe_round_up(gemm->rows, ROCM_BLOCK_COLS);
}

static uint32_t input_terms(const rocm_gemm *gemm)
{
    return gemm->input_type == MOE_F32 ? ROCM_F32_TERMS : 1;
}

static uint32_t staged_cols(const rocm_gemm *gemm)
{
    return gemm->matrix.steps * ROCM_STEP_COLS * input_terms(gemm);
}

uint64_t rocm_gemm_staging_bytes(const rocm_gemm *gemm)
{
    if (needs_padding(gemm))
        return staged_cols(gemm) * sizeof(uint16_t);
    return gemm->may_quantize ? staged_cols(gemm) / 2 + staged_cols(gemm) / ROCM_BLOCK_COLS : 0;
}

/* ---- Choosing ---- */

static uint32_t mean_rows(const rocm_picks *picks)
{
    return picks->top_k ? moe_ceil_div((uint64_t)picks->tokens * picks->top_k, picks->num_ids) : picks->tokens;
}

static uint32_t prefill_groups(const rocm_gemm *gemm)
{
    return moe_ceil_div(gemm->matrix.panels,
                        ROCM_WAVES * (gemm->mxfp4 ? ROCM_PREFILL_MXFP4_PANELS : ROCM_PREFILL_DENSE_PANELS));
}

uint32_t rocm_gemm_choose_tile(const rocm_gemm *gemm, const rocm_picks *picks)
{
    const uint32_t rows = mean_rows(picks);
    if (picks->tokens <= ROCM_DECODE_TILE || rows <= MOST_ROWS_FOR_DECODE)
        return ROCM_DECODE_TILE;
    /* A small matrix, such as a router's, would leave most of the chip idle in large tiles. */
    const uint64_t tiles = moe_ceil_div((uint64_t)picks->tokens * picks->slots, 32);
    if (!picks->top_k && tiles * prefill_groups(gemm) < gemm->compute_units / 2)
        return ROCM_DECODE_TILE;
    if (rows <= MOST_ROWS_FOR_32)
        return 32;
    return gemm->may_quantize && rows > MOST_ROWS_FOR_64 ? 128 : 64;
}

uint32_t rocm_max_tiles(const rocm_schedule *schedule)
{
    const rocm_picks *picks = &schedule->picks;
    const uint32_t pairs = picks->tokens * picks->slots;
    if (schedule->kind == ROCM_SCHEDULE_DIRECT)
        return moe_ceil_div(picks->tokens, schedule->tile_pairs) * picks->slots;
    if (schedule->kind == ROCM_SCHEDULE_BALLOT)
        return pairs;
    /* Every expert may end in a tile with a single pair. */
    const uint32_t experts = MOE_MIN(picks->num_experts + picks->slots - picks->top_k, pairs);
    return experts + (pairs - experts) / schedule->tile_pairs;
}

static uint32_t choose_split_log2(const rocm_gemm *gemm, const rocm_gemm_params *params)
{
    const uint64_t waves = (uint64_t)rocm_max_tiles(&params->schedule) * gemm->matrix.panels;
    uint32_t split_log2 = 0;
    while (!gemm->fixed_order && 1U << split_log2 < ROCM_WAVES &&
           params->steps >> (split_log2 + 1) >= LEAST_STEPS_PER_WAVE &&
           waves << split_log2 < (uint64_t)gemm->compute_units * WAVES_WANTED_PER_UNIT)
        split_log2++;
    return split_log2;
}

static rocm_kernel choose_kernel(const rocm_gemm *gemm, const rocm_gemm_params *params)
{
    static const rocm_kernel by_weights_operand_tile[2][2][3] = {
        {{rocm_decode_dense_bf16_n16, rocm_prefill_dense_bf16_n32, rocm_prefill_dense_bf16_n64},
         {rocm_decode_dense_f16_n16, rocm_prefill_dense_f16_n32, rocm_prefill_dense_f16_n64}},
        {{rocm_decode_mxfp4_bf16_n16, rocm_prefill_mxfp4_bf16_n32, rocm_prefill_mxfp4_bf16_n64},
         {rocm_decode_mxfp4_f16_n16, rocm_prefill_mxfp4_f16_n32, rocm_prefill_mxfp4_f16_n64}}};
    const uint32_t tile = params->schedule.tile_pairs;
    if (params->input.type == MOE_FP4_E2M1)
        return tile == 128 ? rocm_prefill_mxfp4_mxfp4_n128 : rocm_prefill_mxfp4_mxfp4_n64;
    return by_weights_operand_tile[gemm->mxfp4][params->input.type == MOE_F16][tile / 32];
}

/* ---- Launching ---- */

/* Puts the input into a form that the kernel reads, if it has none. */
static moe_status stage_input(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params *params, void *staging,
                              moe_error *error)
{
    const rocm_picks *picks = &params->schedule.picks;
    const bool quantize =
        gemm->may_quantize && params->schedule.tile_pairs >= 64 && mean_rows(picks) > MOST_ROWS_UNQUANTIZED;
    if (!quantize && !needs_padding(gemm))
        return MOE_OK;

    const uint32_t rows = picks->tokens * picks->slots / params->pairs_per_row;
    rocm_copy_params copy = {params->input, {staging, NULL, staged_cols(gemm), rocm_gemm_operand(gemm)}};
    if (quantize) {
        copy.to.type = MOE_FP4_E2M1;
        copy.to.scales = (uint8_t *)staging + (uint64_t)rows * copy.to.cols / 2;
    }
    params->input = copy.to;
    const rocm_grid grid = {rows, moe_ceil_div(copy.to.cols, ROCM_THREADS * ROCM_COPY_COLS), 0};
    return rocm_launch(queue, quantize ? rocm_quantize_rows : rocm_pad_rows, grid, &copy, error);
}

moe_status rocm_gemm_run(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params params, void *staging,
                         moe_error *error)
{
    MOE_TRY(stage_input(queue, gemm, &params, staging, error));
    params.matrix = gemm->matrix;
    params.steps = gemm->matrix.steps * input_terms(gemm);
    params.step_ratio = moe_ceil_div(65536, input_terms(gemm));
    if (params.schedule.tile_pairs == ROCM_DECODE_TILE) {
        params.split_log2 = choose_split_log2(gemm, &params);
        params.groups_x = moe_ceil_div(gemm->matrix.panels << params.split_log2, ROCM_WAVES);
    } else {
        params.groups_x = prefill_groups(gemm);
    }
    const rocm_grid grid = {params.groups_x, rocm_max_tiles(&params.schedule), 0};
    return rocm_launch(queue, choose_kernel(gemm, &params), grid, &params, error);
}
