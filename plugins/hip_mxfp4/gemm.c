#include "gemm.h"

#include "base/block_inputs.h"
#include "common/low_bits.h"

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

/* A lane has one scale for its block, or in NVFP4 two. Matrices with finer groups are dequantized as they are packed.
 */
rocm_weights rocm_weights_of(const moe_format *format)
{
    const bool fp4 = format->element == MOE_FP4_E2M1;
    if (fp4 && format->scale_type == MOE_FP8_E4M3 && format->block_cols % (ROCM_BLOCK_COLS / 2) == 0)
        return ROCM_NVFP4;
    if (!format->scale_type || format->block_cols % ROCM_BLOCK_COLS)
        return ROCM_DENSE;
    if (fp4)
        return format->scale_type == MOE_E8M0 ? ROCM_MXFP4 : ROCM_DENSE;
    const moe_dtype element = low_bits_container(format->element);
    return element == MOE_INT4 ? ROCM_INT4 : element == MOE_INT8 ? ROCM_INT8 : ROCM_FP8;
}

static uint32_t step_cols_of(const rocm_family *family)
{
    return ROCM_STEP_COLS_OF(family->lanes);
}

/* The columns that one FP8 scale is found for. A stored scale serves any, and NaNs are looked for in these. */
static uint32_t fp8_group_cols(const moe_format *format)
{
    return format->flags & MOE_FORMAT_STATIC_INPUT ? ROCM_FP8_ROW_COLS : moe_input_group(format);
}

/* How weights are packed to meet the inputs that they declare; ROCM_DENSE if no instruction takes the two. Scales that
 * are no powers of two can only be applied to sums, so each side may then have one in a step. */
static rocm_weights weights_for_codes(const rocm_family *family, const moe_format *format)
{
    const rocm_weights plain = rocm_weights_of(format);
    const uint32_t group = fp8_group_cols(format);
    if (format->flags & MOE_FORMAT_GROUP_MAP || (plain != ROCM_MXFP4 && plain != ROCM_FP8))
        return ROCM_DENSE;
    if (family->cdna4 && plain == ROCM_MXFP4 && moe_block_inputs(format) == MOE_BLOCKS_MXFP4)
        return ROCM_MXFP4;
    const bool known_group = group == MOE_WHOLE || (ROCM_FP8_ROW_COLS % group == 0 && group >= ROCM_BLOCK_COLS);
    if (!family->fp8 || !moe_declares_fp8_inputs(format) || !known_group)
        return ROCM_DENSE;
    if (family->cdna4 && format->scale_type == MOE_E8M0 && format->input_scale_type == MOE_E8M0 &&
        !(format->flags & MOE_FORMAT_STATIC_INPUT))
        return plain == ROCM_FP8 ? ROCM_MXFP8 : ROCM_MXFP4;
    const bool by_step = format->block_cols % step_cols_of(family) == 0 && group % step_cols_of(family) == 0;
    return plain == ROCM_FP8 && by_step ? ROCM_FP8_BY_STEP : ROCM_DENSE;
}

static bool can_follow(const moe_op_config *config, const moe_format *format)
{
    return !format->input_element ||
           weights_for_codes(rocm_find_arch(config->device->arch)->family, format) != ROCM_DENSE;
}

bool rocm_quantizes_inputs(const moe_op_config *config)
{
    if (config->dtype == MOE_F32 || config->flags & MOE_OP_KEEP_INPUTS)
        return false;
    /* A projection is a small part of a layer's work, and its error would reach every expert. */
    if (config->kind != MOE_OP_EXPERTS)
        return config->linear && config->needs & MOE_NEEDS_QUANTIZED_INPUTS &&
               can_follow(config, &config->linear->format);
    const moe_expert_format *format = &config->experts->format;
    return (format->gate.input_element || format->up.input_element || format->down.input_element) &&
           can_follow(config, &format->gate) && can_follow(config, &format->up) && can_follow(config, &format->down);
}

/* Any other size of group is stored as the largest power of two that divides it. */
static rocm_groups describe_groups(const rocm_gemm *gemm, uint32_t group_cols)
{
    const uint32_t blocks_log2 = __builtin_ctz(group_cols / ROCM_BLOCK_COLS);
    return (rocm_groups){NULL, ((gemm->matrix.steps * gemm->step_cols / ROCM_BLOCK_COLS - 1) >> blocks_log2) + 1,
                         blocks_log2};
}

rocm_gemm rocm_gemm_describe(rocm_gemm gemm, const moe_op_config *config)
{
    const moe_format *format = gemm.format;
    gemm.config = config;
    gemm.family = rocm_find_arch(config->device->arch)->family;
    gemm.step_cols = step_cols_of(gemm.family);
    gemm.weights = rocm_weights_of(format);
    gemm.ordered = gemm.weights != ROCM_DENSE && format->flags & MOE_FORMAT_GROUP_MAP;
    gemm.operand = gemm.input_type;
    gemm.terms = 1;
    if (format->input_element && rocm_quantizes_inputs(config)) {
        gemm.operand = format->input_element;
        gemm.weights = weights_for_codes(gemm.family, format);
        gemm.fp8 = (rocm_fp8_rule){.group_cols = fp8_group_cols(format),
                                   .power_of_two = format->input_scale_type == MOE_E8M0,
                                   .by_block = gemm.weights != ROCM_FP8_BY_STEP};
    } else if (gemm.input_type == MOE_F32 || (gemm.input_type == MOE_F16 && gemm.family->flushes_f16)) {
        gemm.operand = MOE_BF16;
        gemm.terms = gemm.input_type == MOE_F32 ? ROCM_F32_TERMS : ROCM_F16_TERMS;
    }
    gemm.matrix.panels = rocm_gemm_output_cols(&gemm) / (gemm.gated ? ROCM_FRAGMENT_ROWS : ROCM_PANEL_ROWS);
    gemm.matrix.steps = moe_ceil_div(gemm.cols, gemm.step_cols);
    if (gemm.weights >= ROCM_INT4 && gemm.weights <= ROCM_FP8_BY_STEP)
        gemm.matrix.scales = describe_groups(&gemm, format->block_cols);
    if (gemm.weights >= ROCM_INT4 && gemm.weights <= ROCM_FP8) {
        const bool has_tails =
            format->flags & MOE_FORMAT_ZERO_POINTS || format->scale_type == MOE_F32 || format->scale_type == MOE_F16;
        gemm.matrix.tails = describe_groups(&gemm, has_tails ? format->block_cols : MOE_WHOLE);
    }
    return gemm;
}

uint32_t rocm_gemm_output_cols(const rocm_gemm *gemm)
{
    return moe_round_up(gemm->rows, ROCM_BLOCK_COLS);
}

static bool quantizes(const rocm_gemm *gemm)
{
    return !moe_is_float(gemm->operand);
}

/* A decode kernel can do it if a scale depends on no more than a step. */
static bool quantizes_in_registers(const rocm_gemm *gemm, uint32_t tile_pairs)
{
    return quantizes(gemm) && tile_pairs == ROCM_DECODE_TILE &&
           (gemm->operand == MOE_FP4_E2M1 || rocm_has_stored_input_scale(gemm) ||
            gemm->fp8.group_cols == gemm->step_cols);
}

static uint64_t code_bytes(const rocm_gemm *gemm, uint64_t values)
{
    return gemm->operand == MOE_FP4_E2M1 ? values / 2 : values;
}

/* Down's input is another GEMM's output, which is padded already. */
static bool needs_padding(const rocm_gemm *gemm)
{
    return gemm->terms > 1 || gemm->ordered || (gemm->role != MOE_ROLE_DOWN && gemm->cols % ROCM_BLOCK_COLS != 0);
}

static uint32_t staged_cols(const rocm_gemm *gemm)
{
    return gemm->matrix.steps * gemm->step_cols * gemm->terms;
}

uint64_t rocm_gemm_staging_bytes(const rocm_gemm *gemm, uint64_t tokens, uint32_t per_token)
{
    const bool by_pair = gemm->role == MOE_ROLE_DOWN || gemm->ordered || rocm_has_stored_input_scale(gemm);
    const uint64_t values = tokens * (by_pair ? per_token : 1) * staged_cols(gemm);
    if (needs_padding(gemm))
        return values * sizeof(uint16_t);
    return quantizes(gemm) ? code_bytes(gemm, values) + values / gemm->step_cols * sizeof(uint32_t) : 0;
}

/* ---- Choosing ---- */

static uint32_t mean_rows(const rocm_routing *routing)
{
    return routing->top_k ? moe_ceil_div((uint64_t)routing->tokens * routing->top_k, routing->num_ids)
                          : routing->tokens;
}

static uint32_t waves_in_group(const rocm_gemm *gemm)
{
    return ROCM_THREADS / gemm->family->lanes;
}

static uint32_t prefill_groups(const rocm_gemm *gemm)
{
    return moe_ceil_div(gemm->matrix.panels,
                        waves_in_group(gemm) * ROCM_PREFILL_PANELS(gemm->family->lanes, gemm->weights == ROCM_DENSE));
}

static uint32_t best_tile(const rocm_gemm *gemm, const rocm_routing *routing)
{
    const uint32_t rows = mean_rows(routing);
    if (routing->tokens <= ROCM_DECODE_TILE || rows <= MOST_ROWS_FOR_DECODE)
        return ROCM_DECODE_TILE;
    /* A small matrix, such as a router's, would leave most of the chip idle in large tiles. */
    const uint64_t tiles = moe_ceil_div((uint64_t)routing->tokens * routing->per_token, ROCM_SHORT_TILE);
    if (!routing->top_k && tiles * prefill_groups(gemm) < gemm->config->device->compute_units / 2)
        return ROCM_DECODE_TILE;
    if (quantizes(gemm)) /* at two or four times the rate of 16 bits, a half-empty tile costs little */
        return rows <= MOST_ROWS_FOR_MEDIUM || gemm->operand != MOE_FP4_E2M1 ? ROCM_MEDIUM_TILE : ROCM_TALL_TILE;
    return rows <= MOST_ROWS_FOR_SHORT ? ROCM_SHORT_TILE : ROCM_MEDIUM_TILE;
}

uint32_t rocm_choose_tile(const rocm_gemm *gemms, uint32_t count, const rocm_routing *routing)
{
    uint32_t tile = ROCM_TALL_TILE;
    bool has_short = true;
    for (uint32_t i = 0; i < count; i++) {
        tile = MOE_MIN(tile, best_tile(&gemms[i], routing));
        has_short &= !quantizes(&gemms[i]);
    }
    return tile == ROCM_SHORT_TILE && !has_short ? ROCM_MEDIUM_TILE : tile;
}

static uint32_t max_tiles(const rocm_schedule *schedule)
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
    const uint64_t waves = (uint64_t)max_tiles(&params->schedule) * gemm->matrix.panels;
    uint32_t split_k_log2 = 0;
    while (!(gemm->config->needs & MOE_NEEDS_BATCH_INVARIANCE) && 1U << split_k_log2 < waves_in_group(gemm) &&
           params->steps >> (split_k_log2 + 1) >= LEAST_STEPS_PER_WAVE &&
           waves << split_k_log2 < (uint64_t)gemm->config->device->compute_units * WAVES_WANTED_PER_UNIT)
        split_k_log2++;
    return split_k_log2;
}

static rocm_kernel choose_kernel(const rocm_gemm *gemm, const rocm_gemm_params *params)
{
    const uint32_t tile = params->schedule.tile_pairs;
    if (!quantizes(gemm))
        return rocm_grouped_gemm_bf16_bf16_m16 +
               (2 * gemm->weights + (gemm->operand == MOE_F16)) * ROCM_DECODER_KERNELS + tile / ROCM_SHORT_TILE;
    const uint32_t from = gemm->input_type - MOE_F32;
    if (gemm->operand == MOE_FP8_E4M3) {
        const rocm_kernel first = gemm->weights == ROCM_MXFP4   ? rocm_grouped_gemm_mxfp4_fp8_from_f32_m16
                                  : gemm->weights == ROCM_MXFP8 ? rocm_grouped_gemm_mxfp8_fp8_from_f32_m16
                                                                : rocm_grouped_gemm_fp8_fp8_from_f32_m16;
        const uint32_t staged = rocm_grouped_gemm_fp8_fp8_m16 - rocm_grouped_gemm_fp8_fp8_from_f32_m16;
        return first + (quantizes_in_registers(gemm, tile) ? from : staged + (tile != ROCM_DECODE_TILE));
    }
    if (tile == ROCM_DECODE_TILE)
        return rocm_grouped_gemm_mxfp4_mxfp4_from_f32_m16 + from;
    return tile == ROCM_TALL_TILE ? rocm_grouped_gemm_mxfp4_mxfp4_m128 : rocm_grouped_gemm_mxfp4_mxfp4_m64;
}

/* ---- Launching ---- */

/* Puts the input into a form that the kernel reads, if it has none. */
static moe_status stage_input(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params *params, void *staging,
                              moe_error *error)
{
    const rocm_routing *routing = &params->schedule.routing;
    const bool quantize = quantizes(gemm) && !quantizes_in_registers(gemm, params->schedule.tile_pairs);
    if (!quantize && !needs_padding(gemm))
        return MOE_OK;

    rocm_copy_params copy = {.from = params->input,
                             .to = {staging, NULL, staged_cols(gemm), gemm->operand},
                             .columns = gemm->columns,
                             .fp8 = gemm->fp8,
                             .routing = *routing,
                             .terms = gemm->terms,
                             .pairs_per_row = 1};
    if (gemm->ordered || (quantize && rocm_has_stored_input_scale(gemm))) { /* each expert has its own */
        copy.pairs_per_row = params->pairs_per_row;
        params->pairs_per_row = 1;
    }
    const uint32_t rows = routing->tokens * routing->per_token / params->pairs_per_row;
    if (quantize)
        copy.to.scales = (uint8_t *)staging + code_bytes(gemm, (uint64_t)rows * copy.to.cols);
    else if (quantizes(gemm))
        copy.to.type = gemm->input_type;
    params->input = copy.to;
    if (copy.to.type == MOE_FP8_E4M3)
        return rocm_launch(queue, rocm_quantize_rows_fp8, (rocm_grid){rows, 1, 0}, &copy, error);
    const rocm_grid grid = {rows, moe_ceil_div(copy.to.cols, ROCM_THREADS * ROCM_COPY_COLS), 0};
    return rocm_launch(queue, quantize ? rocm_quantize_rows_mxfp4 : rocm_pad_rows, grid, &copy, error);
}

moe_status rocm_gemm_run(const rocm_queue *queue, const rocm_gemm *gemm, rocm_gemm_params params, void *staging,
                         moe_error *error)
{
    params.pairs_per_row = gemm->role == MOE_ROLE_DOWN ? 1 : params.schedule.routing.per_token;
    MOE_TRY(stage_input(queue, gemm, &params, staging, error));
    params.matrix = gemm->matrix;
    params.fp8 = gemm->fp8;
    params.epilogue = gemm->epilogue;
    params.rounds_sums = gemm->epilogue != ROCM_EPILOGUE_STORE && quantizes(gemm) && moe_rounds_sums(gemm->format);
    params.steps = gemm->matrix.steps * gemm->terms;
    params.step_ratio = moe_ceil_div(65536, gemm->terms);
    if (params.schedule.tile_pairs == ROCM_DECODE_TILE) {
        params.split_k_log2 = choose_split_k_log2(gemm, &params);
        params.groups_x = moe_ceil_div(gemm->matrix.panels << params.split_k_log2, waves_in_group(gemm));
    } else {
        params.groups_x = prefill_groups(gemm);
    }
    const rocm_grid grid = {params.groups_x, max_tiles(&params.schedule), 0};
    return rocm_launch(queue, choose_kernel(gemm, &params), grid, &params, error);
}
