/* gemm: output[row] = epilogue(matrix[tile's expert] * staged[row]), on the XMX engines, with f32 sums.
 *
 * Built for:  WEIGHTS, a type of codes; LANES = 8 or 16, the device's XMX width; TILE_ROWS = 16 or 32.
 * Grid:       panels x tiles, a sub-group for each. Those of a work-group share their activations through the L1
 *             cache: there is no local memory and no barrier.
 * Operands:   activations are A and weights are B, so a lane dequantizes its own rows and shuffles nothing. Both are
 *             f16 whatever the layer's type, since an int8 code fits its mantissa. XMX multiplies the codes themselves,
 *             and zero points and scales are applied in f32 to the sums over a span of up to 128 columns. Only FP4,
 *             whose scales change too often for that, is multiplied by them first.
 * Invariants: rows past a tile's end may hold anything, and are never stored. A row's bits depend neither on its place
 *             nor on TILE_ROWS. */
#include "panel.h"

#if LANES == 16
typedef short8 a_operand; /* a lane has one column of 8 rows */
#define READ_A(from) as_short8(intel_sub_group_block_read_us8(from))
#else
typedef int8 a_operand; /* a lane has two columns of 8 rows */
#define READ_A(from) as_int8(intel_sub_group_block_read8((global const uint *)(from)))
#endif

/* cl_intel_subgroup_matrix_multiply_accumulate. In `b` a lane has the 16 weights of one row, two to a word. */
float8 __attribute__((overloadable, convergent))
intel_sub_group_f16_f16_matrix_mad_k16(a_operand a, int8 b, float8 acc);

enum {
    GROUP_SIZE = XPU_GEMM_SUB_GROUPS * LANES,
    BLOCKS = TILE_ROWS / XPU_BLOCK_ROWS,
    FRAGMENTS = XPU_STEP_COLS / XPU_FRAGMENT_COLS,
    FRAGMENT_SIZE = XPU_BLOCK_ROWS * XPU_FRAGMENT_COLS,
    READS = BITS / 4 /* block reads for a step */
};

/* clang-format off */
/* Unrolls over the first `blocks` blocks, a constant once it is inlined. */
#define FOR_BLOCKS(block, blocks) UNROLL for (uint block = 0; block < BLOCKS; block++) if (block < (blocks))
/* clang-format on */

INLINE void read_codes(uint8 codes[READS], global const uint *panel, xpu_layout layout, uint step)
{
    UNROLL
    for (uint i = 0; i < READS; i++)
        codes[i] = intel_sub_group_block_read8(panel + layout.codes_at + step * STEP_WORDS + i * 8 * LANES);
}

/* A code at the top of the mantissa of the f16 2^BITS makes it 2^BITS + code. That is a shift and one three-input logic
 * instruction for two weights, all on the integer pipe. FP8 gets its gain here, so that XMX meets no subnormal. */
INLINE int8 dequantize(const uint8 codes[READS], uint scales, uint fragment, uint side)
{
    const uint place = IS_INTEGER ? 10 - BITS : 0, both_halves = 0x10001;
    const half gain = IS_FP4 ? fp4_scales(scales, fragment)[side] : IS_FP8 ? XPU_FP8_GAIN : 1;
    int8 b;
    UNROLL
    for (uint pair = 0; pair < 8; pair++) {
        const uint col = fragment * XPU_FRAGMENT_COLS + 2 * pair, index = col / WORD_COLS * 2 + side;
        const uint word = codes[index / 8][index % 8], shift = xpu_code_shift(BITS, col);
        const uint moved = shift < place ? word << (place - shift) : word >> (shift - place);
        b[pair] = IS_INTEGER ? (moved & (CODE_MASK << place) * both_halves) | ((15 + BITS) << 10) * both_halves
                             : as_uint(widen_pair(word, col) * gain);
    }
    return b;
}

/* Adds steps `begin` to `end - 1` into the sums. `codes` holds those of `begin`, and is left with those of `end`: they
 * travel from memory while the step before them multiplies. */
INLINE void multiply_steps(float8 sums[2][BLOCKS], uint blocks, uint8 codes[READS], global const ushort *staged,
                           global const uint *panel, xpu_layout layout, uint begin, uint end)
{
    const uint block_stride = xpu_staged_index(XPU_BLOCK_ROWS, 0, layout.steps);
    uint step = begin, scales = read_fp4_scales(panel, begin);
    staged += xpu_staged_index(0, begin * XPU_STEP_COLS, layout.steps);
    do {
        uint8 next[READS];
        read_codes(next, panel, layout, min(step + 1, layout.steps - 1));
        const uint next_scales = read_fp4_scales(panel, min(step + 1, layout.steps - 1));
        UNROLL
        for (uint fragment = 0; fragment < FRAGMENTS; fragment++) {
            a_operand a[BLOCKS];
            FOR_BLOCKS (block, blocks)
                a[block] = READ_A(staged + (block * block_stride + fragment * FRAGMENT_SIZE));
            UNROLL
            for (uint side = 0; side < 2; side++) {
                /* Instructions in a row with the same B issue as one macro, which reads it once. */
                const int8 b = dequantize(codes, scales, fragment, side);
                FOR_BLOCKS (block, blocks)
                    sums[side][block] = intel_sub_group_f16_f16_matrix_mad_k16(a[block], b, sums[side][block]);
            }
        }
        UNROLL
        for (uint i = 0; i < READS; i++)
            codes[i] = next[i];
        scales = next_scales;
        staged += FRAGMENTS * FRAGMENT_SIZE;
    } while (++step < end);
}

/* sums += scale * ((2^BITS + codes) . a - (2^BITS + zero) * sum of a), a span at a time. FP8 has no offset. */
INLINE void multiply(float8 sums[2][BLOCKS], uint blocks, global const ushort *staged, global const float8 *span_sums,
                     global const uint *panel, xpu_layout layout)
{
    uint8 codes[READS];
    read_codes(codes, panel, layout, 0);
    if (!HAS_GROUPS) {
        multiply_steps(sums, blocks, codes, staged, panel, layout, 0, layout.steps);
        return;
    }
    uint3 group = read_group(panel, layout, 0);
    for (uint span = 0; span < layout.spans; span++) {
        const uint begin = span * layout.span_steps, end = min(begin + layout.span_steps, layout.steps);
        const float2 scales = group_scales(layout, group), offsets = -(CODE_MASK + 1) - group_zeros(layout, group);
        group = read_group(panel, layout, min(end, layout.steps - 1));

        float8 partial[2][BLOCKS];
        FOR_BLOCKS (block, blocks) {
            const float8 row_sums = span_sums[block * layout.spans + span];
            partial[0][block] = IS_INTEGER ? row_sums * offsets.x : 0;
            partial[1][block] = IS_INTEGER ? row_sums * offsets.y : 0;
        }
        multiply_steps(partial, blocks, codes, staged, panel, layout, begin, end);
        FOR_BLOCKS (block, blocks) {
            sums[0][block] = fma(partial[0][block], scales.x, sums[0][block]);
            sums[1][block] = fma(partial[1][block], scales.y, sums[1][block]);
        }
    }
}

/* The activation is long, so the loops stay rolled, and the sums move down through the registers to meet it. */
INLINE void finish(float8 sums[2][BLOCKS], uint rows, global const float8 *row_factors, global const uint *panel,
                   xpu_epilogue epilogue, global float *to)
{
    const float2 factors = read_floats(panel, XPU_FACTORS_PLANE), biases = read_floats(panel, XPU_BIASES_PLANE);
    for (uint first = 0; first < rows; first += XPU_BLOCK_ROWS, row_factors++) {
        float8 low = fma(sums[0][0] * factors.x, *row_factors, biases.x);
        float8 high = fma(sums[1][0] * factors.y, *row_factors, biases.y);
        for (uint row = first; row < min(rows, first + XPU_BLOCK_ROWS); row++) {
            finish_pair(epilogue, (float2)(low.s0, high.s0), to + row * epilogue.stride + get_sub_group_local_id());
            low = low.s12345670;
            high = high.s12345670;
        }
        FOR_BLOCKS (block, BLOCKS - 1) {
            sums[0][block] = sums[0][block + 1];
            sums[1][block] = sums[1][block + 1];
        }
    }
}

KERNEL(GROUP_SIZE, LANES)
void NAME(global const uint *matrix, global const ushort *staged, global const float8 *row_factors,
          global const float8 *span_sums, global const xpu_tile *tiles, global float *output, xpu_layout layout,
          xpu_epilogue epilogue)
{
    const xpu_tile tile = tiles[get_group_id(1)];
    const uint index = get_group_id(0) * XPU_GEMM_SUB_GROUPS + get_sub_group_id();
    if (tile.rows == 0 || index >= layout.panels)
        return;
    global const uint *panel = find_panel(matrix, layout, tile.expert, index);
    staged += xpu_staged_index(tile.first_row, 0, layout.steps);
    span_sums += xpu_span_sum_index(tile.first_row, 0, layout.spans) / XPU_BLOCK_ROWS;

    float8 sums[2][BLOCKS];
    FOR_BLOCKS (block, BLOCKS)
        sums[0][block] = sums[1][block] = 0;
    /* An expert's last tile is half empty as often as not. */
    if (tile.rows <= TILE_ROWS / 2)
        multiply(sums, BLOCKS / 2, staged, span_sums, panel, layout);
    else
        multiply(sums, BLOCKS, staged, span_sums, panel, layout);
    finish(sums, tile.rows, row_factors + tile.first_row / XPU_BLOCK_ROWS, panel, epilogue,
           find_output(output, epilogue, tile.first_row, index));
}
