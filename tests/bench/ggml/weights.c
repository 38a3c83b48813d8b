#include "bench.h"
#include "verify/random_blocks.h"

enum {
    WINDOW_STEP_BLOCKS = 7 /* from one matrix's start in the pool to the next one's */
};

static const float DEVIATION = 0.02F;

bool weights_create(shape dimensions, moe_format format, weights *pool)
{
    const bool is_bf16 = format.element == MOE_BF16;
    *pool = (weights){.shape = dimensions,
                      .format = format,
                      .block_cols = is_bf16 ? 1 : moe_dtype_block_cols(format.element),
                      .block_bytes = is_bf16 ? 2 : moe_dtype_block_bytes(format.element)};
    require(pool->block_cols, "a format must be bf16 or one of GGUF's block types");
    if (dimensions.hidden % pool->block_cols || dimensions.width % pool->block_cols)
        return false;
    const uint64_t matrix_blocks = (uint64_t)dimensions.hidden * dimensions.width / pool->block_cols;
    const uint64_t blocks = matrix_blocks + (uint64_t)dimensions.experts * MATRICES * WINDOW_STEP_BLOCKS;
    pool->matrix_bytes = matrix_blocks * pool->block_bytes;
    pool->blocks = zeroed(blocks * pool->block_bytes);
    for (uint64_t i = 0; is_bf16 && i < blocks; i++)
        moe_store_float(MOE_BF16, pool->blocks, i, DEVIATION * random_normal());
    for (uint64_t i = 0; !is_bf16 && i < blocks * pool->block_bytes; i++)
        pool->blocks[i] = (uint8_t)next_random();
    if (!is_bf16)
        moe_shape_random_blocks(format.element, pool->blocks, blocks, DEVIATION);
    return true;
}

const uint8_t *weights_matrix(const weights *pool, moe_role role, uint32_t expert)
{
    return pool->blocks + ((uint64_t)expert * MATRICES + role) * WINDOW_STEP_BLOCKS * pool->block_bytes;
}
