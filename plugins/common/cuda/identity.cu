// Identity experts: output[token] += input[token] * the weights of the token's pairs that pick one.
#include "common/cuda/halves.cuh"
#include "common/cuda/route_kernels.h"

namespace
{

template <typename T>
MOE_DEVICE uint32_t add_scaled(uint32_t sums, uint32_t values, float weight)
{
    const float2 sum = T::unpack(sums), value = T::unpack(values);
    return T::pack(fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y));
}

template <typename T>
__global__ __launch_bounds__(IDENTITY_THREADS) void add_identity_experts(const __grid_constant__ identity_args args)
{
    wait_and_let_next_start();
    const uint64_t token = blockIdx.x;
    float weight = 0;
#pragma unroll 4
    for (uint64_t pair = token * args.top_k; pair < (token + 1) * args.top_k; pair++) {
        const float own = args.weights[pair];
        weight += static_cast<uint32_t>(args.ids[pair]) - args.first_id < args.num_ids ? own : 0;
    }
    const uint32_t col = (blockIdx.y * IDENTITY_THREADS + threadIdx.x) * IDENTITY_COLS;
    if (weight == 0 || col >= args.cols)
        return;
    const uint16_t *from = args.input + token * args.cols + col;
    uint16_t *to = args.output + token * args.cols + col;
    if (args.cols % IDENTITY_COLS == 0) { // only then are the rows aligned
        const uint4 x = *reinterpret_cast<const uint4 *>(from), y = *reinterpret_cast<const uint4 *>(to);
        *reinterpret_cast<uint4 *>(to) = {add_scaled<T>(y.x, x.x, weight), add_scaled<T>(y.y, x.y, weight),
                                          add_scaled<T>(y.z, x.z, weight), add_scaled<T>(y.w, x.w, weight)};
        return;
    }
#pragma unroll 1
    for (uint32_t i = 0; i < min(args.cols - col, uint32_t{IDENTITY_COLS}); i++)
        to[i] = to_half<T>(fmaf(weight, from_half<T>(from[i]), from_half<T>(to[i])));
}

} // namespace

const void *identity_kernel(moe_dtype type)
{
    return reinterpret_cast<const void *>(type == MOE_BF16 ? add_identity_experts<bf16> : add_identity_experts<fp16>);
}
