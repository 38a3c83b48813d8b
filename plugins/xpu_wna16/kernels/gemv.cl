/* gemv: output[pair] = epilogue(matrix[pair's expert] * input row), on the vector engines and all in f32.
 * For few tokens, where reading the weights is the whole cost and sorting would only add launches.
 *
 * Built for:  WEIGHTS, a type of codes; LANES = 8 or 16.
 * Grid:       panels x pairs of a token x tokens. The sub-groups of a work-group take turns at the steps of one panel,
 *             so that even one token puts thousands of threads to work.
 * Invariants: a pair reads each weight once, by block reads; the order of summation is fixed. */
#include "panel.h"

enum {
    GROUP_SIZE = XPU_GEMV_SUB_GROUPS * LANES,
    CHUNK_STEPS = 3 * LANES, /* few enough that local memory does not limit the threads on an Xe core */
    STEP_ITEMS = XPU_STEP_COLS / XPU_ITEM_COLS
};

/* An integer is masked where it lies in its byte, into the mantissa of the power of two that makes it count
 * in ones. Subtracting both that and the zero point costs what a conversion would, and is exact. Applied to the sums
 * instead, the zero point would cancel against a large input, and take the small ones' bits with it. */
INLINE float dequantize(uint word, uint col, float zero)
{
    const uint shift = xpu_code_shift(BITS, col), power = (127 + 23 - shift % 8) << 23;
    if (!IS_INTEGER)
        return widen_pair(word, col & ~1)[col % 2];
    return as_float((word >> (shift & 24) & CODE_MASK << shift % 8) | power) - (as_float(power) + zero);
}

/* The address of `x` is the same in all lanes, so its values are scalar operands. */
INLINE float2 dot_step(global const uint *codes, float2 zeros, uint scales, local const float *x)
{
    float2 sums[2] = {0, 0}; /* two chains, to hide the latency of an FMA; in FP4, one for each scale */
    UNROLL
    for (uint first = 0; first < BITS; first += 4) {
        const uint8 words = intel_sub_group_block_read8(codes + first * 2 * LANES);
        UNROLL
        for (uint i = 0; i < 4 * WORD_COLS; i++) {
            const uint word = i / WORD_COLS, chain = IS_FP4 ? i / XPU_FRAGMENT_COLS : i % 2;
            const float2 weights =
                (float2)(dequantize(words[2 * word], i, zeros.x), dequantize(words[2 * word + 1], i, zeros.y));
            sums[chain] = fma(weights, x[first * WORD_COLS + i], sums[chain]);
        }
    }
    if (IS_FP4)
        return sums[0] * convert_float2(fp4_scales(scales, 0)) + sums[1] * convert_float2(fp4_scales(scales, 1));
    return (sums[0] + sums[1]) * (IS_FP8 ? XPU_FP8_GAIN : 1);
}

KERNEL(GROUP_SIZE, LANES)
void NAME(global const uint *matrix, global const int *columns, global const void *values, global const int *ids,
          global const int *map, global const float *weights, global float *output, xpu_layout layout, xpu_input input,
          xpu_routing routing, xpu_epilogue epilogue)
{
    local float8 x[CHUNK_STEPS * STEP_ITEMS];
    local float2 partial[XPU_GEMV_SUB_GROUPS][LANES];

    const uint choice = get_group_id(1), token = get_group_id(2), pair = token * routing.per_token + choice;
    const int expert = pair_expert(routing, ids, map, token, choice);
    if (expert < 0)
        return;
    global const uint *panel = find_panel(matrix, layout, expert, get_group_id(0));
    if (columns)
        columns += (ulong)expert * layout.steps * XPU_STEP_COLS;

    const uint lane = get_sub_group_local_id();
    float2 sum = 0;
    for (uint chunk = 0; chunk < layout.steps; chunk += CHUNK_STEPS) {
        const uint steps = min(layout.steps - chunk, (uint)CHUNK_STEPS);
        if (chunk)
            barrier(CLK_LOCAL_MEM_FENCE);
        for (uint i = get_local_id(0); i < steps * STEP_ITEMS; i += GROUP_SIZE) {
            const uint first = chunk * XPU_STEP_COLS + i * XPU_ITEM_COLS;
            x[i] = load_columns(values, input, input.by_token ? token : pair, columns, first);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (uint i = get_sub_group_id(); i < steps; i += XPU_GEMV_SUB_GROUPS) {
            global const uint *codes = panel + layout.codes_at + (chunk + i) * STEP_WORDS;
            const uint3 group = HAS_GROUPS ? read_group(panel, layout, chunk + i) : 0;
            const float2 dot = dot_step(codes, group_zeros(layout, group), read_fp4_scales(panel, chunk + i),
                                        (local const float *)&x[i * STEP_ITEMS]);
            sum += HAS_GROUPS ? group_scales(layout, group) * dot : dot;
        }
    }

    partial[get_sub_group_id()][lane] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_sub_group_id() != 0)
        return;
    UNROLL
    for (uint other = 1; other < XPU_GEMV_SUB_GROUPS; other++)
        sum += partial[other][lane];
    sum *= pair_input_weight(routing, input, weights, token, choice);
    sum = fma(sum, read_floats(panel, XPU_FACTORS_PLANE), read_floats(panel, XPU_BIASES_PLANE));
    finish_pair(epilogue, sum, find_output(output, epilogue, pair, get_group_id(0)) + lane);
}
