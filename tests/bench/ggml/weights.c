#include "base/numeric.h"
#include "bench.h"

#include <stdlib.h>

enum {
    WINDOW_STEP_BLOCKS = 7 /* from one matrix's start in the pool to the next one's */
};

/* Codes are centred on zero, as trained weights are; a common bias would hide the rounding of the inputs. */
static uint8_t random_code_byte(moe_dtype element)
{
    const uint64_t bits = next_random();
    if (element == MOE_INT4)
        return (uint8_t)((1 + (uint32_t)bits % 15) | (1 + (bits >> 32) % 15) << 4);
    return (uint8_t)(element == MOE_INT8 ? 1 + bits % 255 : bits);
}

weights weights_create(shape dimensions, block_format format)
{
    weights pool = {.shape = dimensions,
                    .format = format,
                    .code_bytes = BLOCK_COLS * moe_dtype_bits(format.element) / 8,
                    .scale_bytes = moe_dtype_bits(format.scale_type) / 8,
                    .matrix_blocks = (uint64_t)dimensions.hidden * dimensions.width / BLOCK_COLS};
    const uint64_t blocks = pool.matrix_blocks + weights_first_block(MOE_ROLE_GATE, dimensions.experts);
    pool.codes = zeroed(blocks * pool.code_bytes);
    pool.scales = zeroed(blocks * pool.scale_bytes);
    for (uint64_t i = 0; i < blocks * pool.code_bytes; i++)
        pool.codes[i] = random_code_byte(format.element);
    const float least_scale = format.element == MOE_INT8 ? 0x1p-12F : 0x1p-8F;
    for (uint64_t i = 0; i < blocks; i++) {
        if (format.scale_type == MOE_E8M0)
            pool.scales[i] = moe_e8m0_encode(least_scale * (float)(1 + next_random() % 2));
        else
            moe_store_float(format.scale_type, pool.scales, i, least_scale * (1 + (float)(next_random() % 64) / 64));
    }
    return pool;
}

void weights_free(weights *pool)
{
    free(pool->codes);
    free(pool->scales);
}

uint64_t weights_first_block(moe_role role, uint32_t expert)
{
    return ((uint64_t)expert * MATRICES + role) * WINDOW_STEP_BLOCKS;
}

uint64_t weights_expert_bytes(const weights *pool)
{
    return MATRICES * pool->matrix_blocks * (pool->code_bytes + pool->scale_bytes);
}
