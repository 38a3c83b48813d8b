// The row kernels that kernels.h describes.
#include "cuda_marlin/epilogue.cuh"

namespace
{

__global__ __launch_bounds__(ROW_MAX_THREADS) void gather_rows(const __grid_constant__ gather_args args)
{
    wait_and_let_next_start();
    const uint32_t row = blockIdx.x;
    if (row >= args.sorted.totals->rows)
        return;
    const uint16_t *from = args.input + static_cast<uint64_t>(args.sorted.token[row]) * args.cols;
    const int32_t *order =
        args.order ? args.order + static_cast<uint64_t>(args.sorted.expert[row]) * args.cols : nullptr;
    uint16_t *to = args.output + static_cast<uint64_t>(row) * args.stride;
#pragma unroll 8
    for (uint32_t col = threadIdx.x; col < args.stride; col += blockDim.x)
        to[col] = col < args.cols ? from[order ? __ldg(order + col) : col] : 0;
}

MOE_DEVICE float apply_function(const activate_args &args, float v)
{
    if (args.function == MOE_GELU)
        return at_most(v, args.glu.limit) * normcdff(at_most(v, args.glu.limit));
    return args.function == MOE_RELU2 ? square_relu(args.glu, v) : glu_gate(args.glu, v);
}

MOE_DEVICE float activate(const activate_args &args, float gate, float up)
{
    if (args.glu.is_situ)
        return situ(args.glu, gate, up);
    return args.gate ? apply_function(args, gate) * glu_up(args.glu, up) : apply_function(args, up);
}

MOE_DEVICE float4 activated(const activate_args &args, uint32_t index)
{
    const float4 up = *reinterpret_cast<const float4 *>(args.up + index);
    if (!args.apply)
        return up;
    const float4 gate = args.gate ? *reinterpret_cast<const float4 *>(args.gate + index) : up;
    return {activate(args, gate.x, up.x), activate(args, gate.y, up.y), activate(args, gate.z, up.z),
            activate(args, gate.w, up.w)};
}

// The least power of two that brings the row under 2^15.
MOE_DEVICE float overflow_scale(const activate_args &args, uint32_t first)
{
    float largest = 0;
#pragma unroll 2
    for (uint32_t col = 4 * threadIdx.x; col < args.cols; col += 4 * blockDim.x) {
        const float4 v = activated(args, first + col);
        largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
    }
    const uint32_t exponent = __float_as_uint(block_largest(largest)) >> 23;
    return __uint_as_float((max(exponent, 127U + 14) - 14) << 23);
}

// Rows that no pair fills hold anything, and nothing reads what is made of them.
template <typename T>
__global__ __launch_bounds__(ROW_MAX_THREADS) void activate_rows(const __grid_constant__ activate_args args)
{
    wait_and_let_next_start();
    const uint32_t first = blockIdx.x * args.stride;
    float inverse = 1;
    if constexpr (!T::is_bf16) {
        const float scale = overflow_scale(args, first);
        inverse = 1 / scale;
        if (threadIdx.x == 0)
            args.row_scale[blockIdx.x] = scale;
    }
#pragma unroll 2
    for (uint32_t col = 4 * threadIdx.x; col < args.cols; col += 4 * blockDim.x) {
        const float4 v = activated(args, first + col);
        *reinterpret_cast<uint2 *>(args.output + first + col) = {T::pack(v.x * inverse, v.y * inverse),
                                                                 T::pack(v.z * inverse, v.w * inverse)};
    }
}

} // namespace

const void *gather_kernel(void)
{
    return reinterpret_cast<const void *>(gather_rows);
}

const void *activate_kernel(moe_dtype type)
{
    return reinterpret_cast<const void *>(type == MOE_BF16 ? activate_rows<bf16> : activate_rows<fp16>);
}
