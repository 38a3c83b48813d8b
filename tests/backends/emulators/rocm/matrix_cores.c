/* With n = depth / 4 values in a lane, filling its registers from the low bits:
 *
 *     A[i][k]  is value k % n of lane 16 * (k / n) + i
 *     B[k][j]  is value k % n of lane 16 * (k / n) + j
 *     D[i][j]  is register i % 4 of lane 16 * (i / 4) + j, and so is C[i][j]
 *
 * In the block-scaled instruction n is 32, and a lane's scale applies to its own values. */
#include "matrix_cores.h"

#include "base/numeric.h"

enum {
    SIDE = 16,
    MAX_DEPTH = 128
};

/* Indexed by k, and then by i or j. */
typedef float operand[MAX_DEPTH][SIDE];

static void multiply(mfma_registers *registers, operand a, operand b, uint32_t depth)
{
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    for (uint32_t j = 0; j < SIDE; j++) {
        quad sums[4];
#pragma GCC unroll 4
        for (uint32_t i = 0; i < SIDE; i += 4)
            sums[i / 4] = *(quad *)registers->c[16 * (i / 4) + j];
        for (uint32_t k = 0; k < depth; k++) {
#pragma GCC unroll 4
            for (uint32_t i = 0; i < SIDE; i += 4)
                sums[i / 4] += *(quad *)&a[k][i] * b[k][j];
        }
#pragma GCC unroll 4
        for (uint32_t i = 0; i < SIDE; i += 4)
            *(quad *)registers->d[16 * (i / 4) + j] = sums[i / 4];
    }
}

static void unpack_16bit(operand matrix, uint32_t lanes[64][4], moe_dtype type, uint32_t depth, bool flushes)
{
    const uint16_t exponent = type == MOE_F16 ? 0x7c00 : 0x7f80;
    const uint32_t n = depth / 4;
    for (uint32_t k = 0; k < depth; k++) {
        uint32_t(*first)[4] = lanes + 16 * (k / n);
        const uint32_t value = k % n;
        for (uint32_t i = 0; i < SIDE; i++) {
            const uint16_t code = first[i][value / 2] >> 16 * (value % 2);
            matrix[k][i] = moe_half_decode(type, flushes && !(code & exponent) ? 0 : code);
        }
    }
}

void mfma_16bit(mfma_registers *registers, moe_dtype type, uint32_t depth)
{
    operand a, b;
    unpack_16bit(a, registers->a, type, depth, registers->flushes);
    unpack_16bit(b, registers->b, type, depth, registers->flushes);
    multiply(registers, a, b, depth);
}

static void unpack_fp4(operand matrix, uint32_t lanes[64][4], const uint8_t scales[64])
{
    for (uint32_t k = 0; k < MAX_DEPTH; k++) {
        for (uint32_t i = 0; i < SIDE; i++) {
            const uint32_t lane = 16 * (k / 32) + i;
            matrix[k][i] = moe_fp4_e2m1_decode(lanes[lane][k % 32 / 8] >> 4 * (k % 8)) * moe_e8m0_decode(scales[lane]);
        }
    }
}

void mfma_scaled_fp4(mfma_registers *registers)
{
    operand a, b;
    unpack_fp4(a, registers->a, registers->a_scale);
    unpack_fp4(b, registers->b, registers->b_scale);
    multiply(registers, a, b, MAX_DEPTH);
}
