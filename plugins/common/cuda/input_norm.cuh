// The RMS norm that some layers start with, by a block for each token.
#pragma once

#include "common/cuda/choose.cuh"
#include "common/cuda/halves.cuh"

template <typename T>
MOE_DEVICE float add_squares(float sum, uint32_t pair)
{
    const float2 x = T::unpack(pair);
    return fmaf(x.y, x.y, fmaf(x.x, x.x, sum));
}

template <typename T>
MOE_DEVICE uint32_t scale_pair(uint32_t pair, float factor, float low_weight, float high_weight)
{
    const float2 x = T::unpack(pair);
    return T::pack(x.x * factor * low_weight, x.y * factor * high_weight);
}

// For every thread of a block of whole warps. A kernel may call it once.
MOE_DEVICE float block_sum(float own)
{
    __shared__ float of_warps[32];
    const uint32_t lane = threadIdx.x % 32;
    own = warp_sum(own);
    if (lane == 0)
        of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    return warp_sum(lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

// Writes the token's row if there is an output, and returns the reciprocal of its root mean square.
template <typename T>
MOE_DEVICE float normalize_token(const norm_args &args, uint64_t token)
{
    // Rows are aligned to 16 bytes only if they are whole octets of columns. Others go a column at a time.
    const uint32_t octets = args.cols % 8 == 0 ? args.cols / 8 : 0;
    const uint16_t *from = args.input + token * args.cols;
    float sum = 0;
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < octets; i += blockDim.x) {
        const uint4 x = reinterpret_cast<const uint4 *>(from)[i];
        sum = add_squares<T>(add_squares<T>(add_squares<T>(add_squares<T>(sum, x.x), x.y), x.z), x.w);
    }
#pragma unroll 1
    for (uint32_t col = 8 * octets + threadIdx.x; col < args.cols; col += blockDim.x)
        sum = add_squares<T>(sum, from[col]);
    const float factor = rsqrtf(block_sum(sum) / static_cast<float>(args.cols) + args.epsilon);
    if (!args.output)
        return factor;

    uint16_t *to = args.output + token * args.cols;
    const float4 *weights = reinterpret_cast<const float4 *>(args.weight);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < octets; i += blockDim.x) {
        const uint4 x = reinterpret_cast<const uint4 *>(from)[i];
        const float4 low = __ldg(weights + 2 * i), high = __ldg(weights + 2 * i + 1);
        reinterpret_cast<uint4 *>(to)[i] = {
            scale_pair<T>(x.x, factor, low.x, low.y), scale_pair<T>(x.y, factor, low.z, low.w),
            scale_pair<T>(x.z, factor, high.x, high.y), scale_pair<T>(x.w, factor, high.z, high.w)};
    }
#pragma unroll 1
    for (uint32_t col = 8 * octets + threadIdx.x; col < args.cols; col += blockDim.x)
        to[col] = to_half<T>(from_half<T>(from[col]) * factor * __ldg(args.weight + col));
    return factor;
}
