/* stage: a work-group gathers one pair's row, pads it, scales it into f16's range and writes it as XMX operands. */
#include "common.h"

/* The sum over each run of `items` lanes, a power of two. */
INLINE float sum_runs(float value, uint items)
{
    UNROLL
    for (uint distance = 1; distance < XPU_LANES; distance *= 2) {
        const float other = intel_sub_group_shuffle_xor(value, distance);
        value += distance < items ? other : 0;
    }
    return value;
}

KERNEL(XPU_GROUP_SIZE, XPU_LANES)
void stage(global const int *columns, global const void *values, global const int *ids, global const int *map,
           global const float *weights, global const uint *pair_rows, global half *staged, global float *row_factors,
           global float *span_sums, xpu_layout layout, xpu_input input, xpu_routing routing)
{
    const uint choice = get_group_id(0), token = get_group_id(1);
    const int expert = pair_expert(routing, ids, map, token, choice);
    if (expert < 0)
        return;
    const uint row = pair_rows[token * routing.per_token + choice], from = input.by_token ? token : row;
    const uint cols = layout.steps * XPU_STEP_COLS, start = get_local_id(0) * XPU_ITEM_COLS;
    if (columns)
        columns += (ulong)expert * cols;

    float largest = 0;
    for (uint col = start; col < cols; col += XPU_GROUP_SIZE * XPU_ITEM_COLS) {
        const float8 sizes = fabs(load_columns(values, input, from, columns, col));
        const float4 halves = fmax(sizes.lo, sizes.hi);
        largest = fmax(fmax(largest, fmax(halves.x, halves.y)), fmax(halves.z, halves.w));
    }
    const uint exponent = xpu_row_exponent(as_uint(work_group_reduce_max(largest)));
    const float inverse = as_float((254 - exponent) << 23);

    const uint span_cols = layout.span_steps * XPU_STEP_COLS, span_shift = 31 - clz(span_cols);
    for (uint first = 0; first < cols; first += XPU_GROUP_SIZE * XPU_ITEM_COLS) {
        const uint col = first + start;
        float sum = 0;
        if (col < cols) {
            const half8 rounded = convert_half8(load_columns(values, input, from, columns, col) * inverse);
            *(global half8 *)(staged + xpu_staged_index(row, col, layout.steps)) = rounded;
            sum = sum_of(convert_float8(rounded)); /* of what XMX will see, so that the zero point cancels */
        }
        sum = sum_runs(sum, span_cols / XPU_ITEM_COLS);
        if (col < cols && (col & (span_cols - 1)) == 0)
            span_sums[xpu_span_sum_index(row, col >> span_shift, layout.spans)] = sum;
    }
    if (get_local_id(0) == 0)
        row_factors[row] = as_float(exponent << 23) * pair_input_weight(routing, input, weights, token, choice);
}
