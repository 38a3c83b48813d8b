/* A[i][k] and B[k][j] are in lane 16 * slice + i or j, where they are one of the values that fill its registers from
 * the low bits. The depth is dealt out to the slices in runs, as often as it takes:
 *
 *     CDNA      four slices, in runs of depth / 4; but of 16 for FP8 at depth 128
 *     RDNA 3    one run of 16, which both slices hold
 *     RDNA 4    two slices, in runs of 4, or of 8 for FP8
 *
 * C[i][j] and D[i][j] are in lane 16 * slice + j:
 *
 *     CDNA      register i % 4 of slice i / 4
 *     RDNA 3    register i / 2 of slice i % 2
 *     RDNA 4    register i % 8 of slice i / 8
 *
 * In the block-scaled instruction, a slice's scale applies to the values with k / 32 = slice. */
#include "matrix_cores.h"

#include "base/numeric.h"

enum {
    SIDE = 16,
    MAX_DEPTH = 128
};

/* Indexed by k, and then by i or j. */
typedef float operand[MAX_DEPTH][SIDE];

float matrix_fp8_value(matrix_family family, uint8_t code)
{
    if (family != MATRIX_CDNA3)
        return moe_fp8_e4m3_decode(code);
    /* An exponent bias of 8, no -0, and the only NaN in its place. */
    const float magnitude = moe_widen_magnitude(code & 0x7f, 3, 8);
    return code == 0x80 ? NAN : code >> 7 ? -magnitude : magnitude;
}

static uint32_t run_length(matrix_instruction instruction, moe_dtype type)
{
    if (instruction.family == MATRIX_RDNA3)
        return 16;
    if (instruction.family == MATRIX_RDNA4)
        return type == MOE_FP8_E4M3 ? 8 : 4;
    return type == MOE_FP8_E4M3 && instruction.depth == 128 ? 16 : instruction.depth / 4;
}

/* One value from each of a slice's lanes. */
static void decode(float *values, uint32_t (*lanes)[8], uint32_t value, matrix_family family, moe_dtype type)
{
    const uint16_t exponent = type == MOE_F16 ? 0x7c00 : 0x7f80;
    for (uint32_t i = 0; i < SIDE && type == MOE_FP4_E2M1; i++)
        values[i] = moe_fp4_e2m1_decode(lanes[i][value / 8] >> 4 * (value % 8));
    for (uint32_t i = 0; i < SIDE && type == MOE_FP8_E4M3; i++)
        values[i] = matrix_fp8_value(family, lanes[i][value / 4] >> 8 * (value % 4));
    for (uint32_t i = 0; i < SIDE && moe_is_float(type); i++) {
        const uint16_t code = lanes[i][value / 2] >> 16 * (value % 2);
        values[i] = moe_half_decode(type, family == MATRIX_CDNA2 && !(code & exponent) ? 0 : code);
    }
}

static void unpack(operand matrix, matrix_instruction instruction, moe_dtype type, uint32_t lanes[64][8],
                   const uint8_t scales[64])
{
    const uint32_t run = run_length(instruction, type);
    const uint32_t slices = instruction.family >= MATRIX_RDNA3 ? 2 : 4;
    for (uint32_t k = 0; k < instruction.depth; k++) {
        decode(matrix[k], lanes + SIDE * (k / run % slices), k / run / slices * run + k % run, instruction.family,
               type);
        for (uint32_t i = 0; i < SIDE && instruction.scaled; i++)
            matrix[k][i] *= moe_e8m0_decode(scales[SIDE * (k / 32) + i]);
    }
}

/* Where row i of column 0 is, among all sums. */
static uint32_t sum_index(matrix_family family, uint32_t i)
{
    if (family == MATRIX_RDNA3)
        return i % 2 * SIDE * 8 + i / 2;
    return family == MATRIX_RDNA4 ? i / 8 * SIDE * 8 + i % 8 : i / 4 * SIDE * 8 + i % 4;
}

static void multiply(matrix_instruction instruction, matrix_registers *registers, operand a, operand b)
{
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    for (uint32_t i = 0; i < SIDE; i++) {
        const float *c = (const float *)registers->c + sum_index(instruction.family, i);
        float *d = (float *)registers->d + sum_index(instruction.family, i);
        quad sums[4];
#pragma GCC unroll 4
        for (uint32_t j = 0; j < SIDE; j += 4)
            sums[j / 4] = (quad){c[8 * j], c[8 * j + 8], c[8 * j + 16], c[8 * j + 24]};
        for (uint32_t k = 0; k < instruction.depth; k++) {
#pragma GCC unroll 4
            for (uint32_t j = 0; j < SIDE; j += 4)
                sums[j / 4] += *(quad *)&b[k][j] * a[k][i];
        }
#pragma GCC unroll 16
        for (uint32_t j = 0; j < SIDE; j++)
            d[8 * j] = sums[j / 4][j % 4];
    }
}

static bool halves_agree(uint32_t lanes[64][8])
{
    return memcmp(lanes, lanes + SIDE, SIDE * sizeof *lanes) == 0;
}

bool matrix_execute(matrix_instruction instruction, matrix_registers *registers)
{
    operand a, b;
    unpack(a, instruction, instruction.a, registers->a, registers->a_scale);
    unpack(b, instruction, instruction.b, registers->b, registers->b_scale);
    multiply(instruction, registers, a, b);
    return instruction.family != MATRIX_RDNA3 || (halves_agree(registers->a) && halves_agree(registers->b));
}
