/* The MFMA instructions on a whole wave's registers, in AMD's register layouts. This shares no index
 * arithmetic with the kernels. */
#ifndef MOE_EMULATOR_MATRIX_CORES_H
#define MOE_EMULATOR_MATRIX_CORES_H

#include "moe/matrix.h"

#include <stdbool.h>

MOE_BEGIN_DECLS

typedef struct mfma_registers {
    uint32_t a[64][4];
    uint32_t b[64][4];
    uint8_t a_scale[64]; /* the low byte of the register */
    uint8_t b_scale[64];
    float c[64][4];
    float d[64][4];
    bool flushes; /* subnormal 16-bit operands count as zero, as on gfx90a */
} mfma_registers;

/* v_mfma_f32_16x16x16 and v_mfma_f32_16x16x32, for MOE_BF16 or MOE_F16. */
void mfma_16bit(mfma_registers *registers, moe_dtype type, uint32_t depth);

/* v_mfma_scale_f32_16x16x128_f8f6f4, with E2M1 on both sides. */
void mfma_scaled_fp4(mfma_registers *registers);

MOE_END_DECLS

#endif
