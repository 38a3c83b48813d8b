#include "batches.h"

#include "base/fp8_inputs.h"

#include <omp.h>

enum {
    /* Reading a panel from memory takes about as long as multiplying it by this many tokens. */
    READ_COST_TOKENS = 3,
    /* Work, in weights times tokens, that one thread finishes before a team would have woken. */
    LEAST_TEAM_WORK = 1 << 19
};

void cpu_add_batches(cpu_batches *batches, uint32_t expert, uint32_t tokens)
{
    for (uint32_t left = (uint32_t)moe_ceil_div(tokens, CPU_BATCH_TOKENS); left > 0; left--) {
        const uint32_t size = (uint32_t)moe_ceil_div(tokens, left);
        batches->list[batches->count++] = (cpu_batch){.expert = expert, .first_pair = batches->pairs, .tokens = size};
        batches->pairs += size;
        tokens -= size;
    }
}

uint64_t cpu_pair_bytes(uint32_t cols)
{
    return moe_round_up(cols, CPU_PANEL_ROWS) * sizeof(float);
}

int cpu_team_size(const cpu_op *op, const cpu_batches *batches, uint64_t matrix_values)
{
    /* All or one: a team of another size makes the OpenMP runtime end threads, and start them again next time. */
    const uint64_t work = (batches->pairs + (uint64_t)batches->count * READ_COST_TOKENS) * matrix_values;
    return work < LEAST_TEAM_WORK ? 1 : (int)MOE_MAX(op->config->device->compute_units, 1);
}

/* Claims are long at first, so that weights stream, and shrink to one panel, so that threads finish together. */
bool cpu_claim_panels(cpu_queue *queue, cpu_claim *claim)
{
    const cpu_batches *batches = queue->batches;
    const uint64_t panels = queue->panels;
    uint64_t next = atomic_load_explicit(&queue->next, memory_order_relaxed);
    while (next < batches->count * panels) {
        const uint64_t index = next / panels;
        const uint64_t first = next % panels;
        const cpu_batch *batch = &batches->list[index];
        const uint64_t panel_cost = batch->tokens + READ_COST_TOKENS;
        const uint64_t cost_left =
            (batches->pairs - batch->first_pair + (batches->count - index) * READ_COST_TOKENS) * panels -
            first * panel_cost;
        const uint64_t share = cost_left / (panel_cost * 2 * (uint64_t)omp_get_num_threads());
        const uint64_t count = MOE_MIN(MOE_MAX(share, 1), panels - first);
        if (atomic_compare_exchange_weak_explicit(&queue->next, &next, next + count, memory_order_relaxed,
                                                  memory_order_relaxed)) {
            *claim = (cpu_claim){batch, (uint32_t)first, (uint32_t)(first + count)};
            return true;
        }
    }
    return false;
}

static size_t value_bytes(moe_dtype type)
{
    return type == MOE_F32 ? 4 : 2;
}

void cpu_load_values(const cpu_op *op, moe_dtype type, const void *array, uint64_t index, uint32_t count, float *to)
{
    const uint32_t whole = count - count % CPU_PANEL_ROWS;
    op->kernels->widen(type, (const uint8_t *)array + index * value_bytes(type), to, whole);
    for (uint32_t i = whole; i < moe_round_up(count, CPU_PANEL_ROWS); i++)
        to[i] = i < count ? moe_load_float(type, array, index + i) : 0;
}

void cpu_store_values(const cpu_op *op, moe_dtype type, void *array, uint64_t index, uint32_t count, const float *from)
{
    const uint32_t whole = count - count % CPU_PANEL_ROWS;
    op->kernels->narrow(type, from, (uint8_t *)array + index * value_bytes(type), whole);
    for (uint32_t i = whole; i < count; i++)
        moe_store_float(type, array, index + i, from[i]);
}

static float decode_input(const cpu_inputs *inputs, uint32_t token, uint32_t col)
{
    const moe_op_args *args = inputs->args;
    const float scale = moe_fp8_code_scale(args->input_scales, args->input_scale_layout, args->num_tokens,
                                           (uint32_t)inputs->stride, token, col / MOE_FP8_CODE_GROUP);
    return moe_fp8_e4m3_decode(((const uint8_t *)inputs->rows)[token * inputs->stride + col]) *
           (scale * args->input_global_scale);
}

static void encode_piece(const cpu_op *op, const cpu_projection *projection, const cpu_batch *batch, uint32_t col,
                         const cpu_inputs *inputs, uint8_t *records)
{
    const cpu_layout *layout = &projection->layout;
    const int32_t *order = cpu_matrix_of(projection, batch->expert).order;
    const uint32_t count = MOE_MIN(layout->cols - col, (uint32_t)CPU_PIECE_COLS);
    const uint32_t padded = (uint32_t)moe_round_up(count, CPU_PANEL_ROWS);
    const uint64_t stride = (uint64_t)batch->tokens * layout->input.record_bytes;
    records +=
        batch->first_pair * cpu_pair_bytes(layout->cols) + cpu_records_offset(&layout->input, col, batch->tokens);

    for (uint32_t pair = batch->first_pair; pair < batch->first_pair + batch->tokens; pair++) {
        const uint64_t row = cpu_row_start(inputs, pair);
        _Alignas(64) float values[CPU_PIECE_COLS];
        if (inputs->type == MOE_FP8_E4M3) {
            for (uint32_t i = 0; i < padded; i++)
                values[i] = i < count
                                ? decode_input(inputs, inputs->tokens[pair], order ? (uint32_t)order[col + i] : col + i)
                                : 0;
        } else if (order) {
            for (uint32_t i = 0; i < padded; i++)
                values[i] = i < count ? moe_load_float(inputs->type, inputs->rows, row + order[col + i]) : 0;
        } else {
            cpu_load_values(op, inputs->type, inputs->rows, row + col, count, values);
        }
        if (inputs->multipliers) {
            const float multiplier = inputs->multipliers[pair];
            for (uint32_t i = 0; i < padded; i++)
                values[i] *= multiplier;
        }
        op->kernels->encode(&layout->input, values, padded, records, stride);
        records += layout->input.record_bytes;
    }
}

void cpu_encode_inputs(const cpu_op *op, const cpu_projection *projection, const cpu_batches *batches,
                       const cpu_inputs *inputs, uint8_t *records)
{
    const cpu_inputs source = cpu_rounds_inputs(op->config, &projection->spec.format) && inputs->type != MOE_FP8_E4M3
                                  ? cpu_round_inputs(op, projection, batches, inputs)
                                  : *inputs;
    const uint64_t pieces = moe_ceil_div(projection->layout.cols, CPU_PIECE_COLS);
#pragma omp for schedule(static)
    for (uint64_t i = 0; i < batches->count * pieces; i++)
        encode_piece(op, projection, &batches->list[i / pieces], (uint32_t)(i % pieces) * CPU_PIECE_COLS, &source,
                     records);
}
