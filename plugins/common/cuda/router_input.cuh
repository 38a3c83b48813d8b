// What the router's kernels read of the input.
#pragma once

#include "common/cuda/ptx.cuh"
#include "common/cuda/route_kernels.h"

// Eight columns, which are zeros past the row's end. Rows are aligned if they are whole octets of columns.
template <bool Aligned>
MOE_DEVICE uint4 load_token(const logits_args &args, uint32_t token, uint32_t col)
{
    const uint16_t *from = args.input + static_cast<uint64_t>(min(token, args.tokens - 1)) * args.cols + col;
    if constexpr (Aligned)
        return col < args.cols ? *reinterpret_cast<const uint4 *>(from) : uint4{0, 0, 0, 0};
    uint32_t pairs[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        pairs[i / 2] |= col + i < args.cols ? from[i] << i % 2 * 16 : 0;
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}
