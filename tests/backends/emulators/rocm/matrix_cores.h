/* The MFMA and WMMA instructions on a whole wave's registers, in AMD's register layouts. This shares no index
 * arithmetic with the kernels. */
#ifndef MOE_EMULATOR_MATRIX_CORES_H
#define MOE_EMULATOR_MATRIX_CORES_H

#include "moe/matrix.h"

#include <stdbool.h>

MOE_BEGIN_DECLS

typedef enum matrix_family {
    MATRIX_CDNA2, /* subnormal 16-bit operands count as zero */
    MATRIX_CDNA3, /* FP8 is the "FNUZ" kind */
    MATRIX_CDNA4,
    MATRIX_RDNA3,
    MATRIX_RDNA4
} matrix_family;

/* Any instruction with 16 x 16 sums in f32. The types are MOE_BF16, MOE_F16, MOE_FP8_E4M3 or MOE_FP4_E2M1. */
typedef struct matrix_instruction {
    matrix_family family;
    uint32_t depth;
    moe_dtype a;
    moe_dtype b;
    bool scaled;
} matrix_instruction;

typedef struct matrix_registers {
    uint32_t a[64][8];
    uint32_t b[64][8];
    uint8_t a_scale[64]; /* the low byte of the register */
    uint8_t b_scale[64];
    float c[64][8];
    float d[64][8];
} matrix_registers;

/* False if RDNA 3 was given operands that differ between the halves of the wave. */
bool matrix_execute(matrix_instruction instruction, matrix_registers *registers);

/* The value of an E4M3 code in a family's own kind. */
float matrix_fp8_value(matrix_family family, uint8_t code);

MOE_END_DECLS

#endif
