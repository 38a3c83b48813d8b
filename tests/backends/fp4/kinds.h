/* The inputs that cutlass_fp4 takes, for tests that call its own functions. */
#ifndef MOE_TESTS_FP4_KINDS_H
#define MOE_TESTS_FP4_KINDS_H

#include "base/block_inputs.h"

static const moe_block_kind kinds[] = {MOE_BLOCKS_NVFP4, MOE_BLOCKS_MXFP4, MOE_BLOCKS_MXFP8};

static inline moe_format format_of(moe_block_kind kind)
{
    const bool nv = kind == MOE_BLOCKS_NVFP4;
    return (moe_format){.input_element = kind == MOE_BLOCKS_MXFP8 ? MOE_FP8_E4M3 : MOE_FP4_E2M1,
                        .input_scale_type = nv ? MOE_FP8_E4M3 : MOE_E8M0,
                        .input_block_cols = moe_block_cols(kind)};
}

#endif
