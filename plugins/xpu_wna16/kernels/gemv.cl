/* gemv: output[slot] = epilogue(matrix[slot's expert] * input row), on the vector engines and all in f32.
 * For few tokens, where reading the weights is the whole cost and sorting would only add launches.
 *
 * Built for:  BITS = 4 or 8 (integer codes) or 16 (f16); LANES = 8 or 16.
 * Grid:       panels x slots of a token x tokens. The sub-groups of a work-group take turns at the steps of one panel,
 *             so that even one token puts thousands of threads to work.
 * Invariants: a slot reads each weight once, by block reads; the order of summation is fixed. */
#include "panel.h"

enum {
    GROUP_SIZE = XPU_GEMV_SUB_GROUPS * LANES,
    CHUNK_STEPS = 3 * LANES, /* few enough that local memory does not limit the threads on an Xe core */
    STEP_ITEMS = XPU_STEP_COLS / XPU_ITEM_COLS
};

/* An integer is masked where it lies in its half of the word, which saves a shift and multiplies it by a power of two.
 * The input is divided by the same, once for the whole work-group. */
INLINE float8 place_inputs(float8 values)
{
    UNROLL
    for (uint i = 0; i < XPU_ITEM_COLS; i++)
        values[i] *= 1.0f / (1 << xpu_code_shift(BITS, i) % 16);
    return values;
}

INLINE float decode(uint word, uint col)
{
    const uint shift = xpu_code_shift(BITS, col);
    if (BITS == 16)
        return as_half2(word)[shift / 16];
    return word >> (shift & 16) & CODE_MASK << shift % 16;
}

/* The address of `x` is the same in all lanes, so its values are scalar operands. */
INLINE float2 dot_step(global const uint *codes, local const float *x)
{
    float2 sums[2] = {0, 0}; /* two chains, to hide the latency of an FMA */
    UNROLL
    for (uint first = 0; first < BITS; first += 4) {
        const uint8 words = intel_sub_group_block_read8(codes + first * 2 * LANES);
        UNROLL
        for (uint i = 0; i < 4 * WORD_COLS; i++) {
            const uint word = i / WORD_COLS;
            const float2 weights = (float2)(decode(words[2 * word], i), decode(words[2 * word + 1], i));
            sums[i % 2] = fma(weights, x[first * WORD_COLS + i], sums[i % 2]);
        }
    }
    return sums[0] + sums[1];
}

/* Zero points and scales are applied to a step's sum, not to each weight: scale * (codes . x - zero * sum of x). */
INLINE float2 scale_step(xpu_layout layout, uint3 group, float2 dot, float4 x_sums)
{
    return group_scales(layout, group) *
           fma(-group_zeros(layout, group), x_sums.x + x_sums.y + x_sums.z + x_sums.w, dot);
}

KERNEL(GROUP_SIZE, LANES)
void gemv(global const uint *matrix, global const int *columns, global const void *values, global const int *ids,
          global const int *map, global const float *weights, global float *output, xpu_layout layout, xpu_input input,
          xpu_slots slots, xpu_epilogue epilogue)
{
    local float8 x[CHUNK_STEPS * STEP_ITEMS];
    local float4 x_sums[CHUNK_STEPS];
    local float2 partial[XPU_GEMV_SUB_GROUPS][LANES];

    const uint choice = get_group_id(1), token = get_group_id(2), slot = token * slots.per_token + choice;
    const int expert = slot_expert(slots, ids, map, token, choice);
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
            const float8 v = load_columns(values, input, input.by_token ? token : slot, columns, first);
            x[i] = place_inputs(v);
            if (IS_INTEGER)
                ((local float *)x_sums)[i] = sum_of(v);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (uint i = get_sub_group_id(); i < steps; i += XPU_GEMV_SUB_GROUPS) {
            global const uint *codes = panel + layout.codes_at + (chunk + i) * STEP_WORDS;
            const float2 dot = dot_step(codes, (local const float *)&x[i * STEP_ITEMS]);
            sum += IS_INTEGER ? scale_step(layout, read_group(panel, layout, chunk + i), dot, x_sums[i]) : dot;
        }
    }

    partial[get_sub_group_id()][lane] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_sub_group_id() != 0)
        return;
    UNROLL
    for (uint other = 1; other < XPU_GEMV_SUB_GROUPS; other++)
        sum += partial[other][lane];
    sum *= slot_input_weight(slots, input, weights, token, choice);
    sum = fma(sum, read_floats(panel, XPU_FACTORS_PLANE), read_floats(panel, XPU_BIASES_PLANE));
    finish_pair(epilogue, sum, find_output(output, epilogue, slot, get_group_id(0)) + lane);
}
