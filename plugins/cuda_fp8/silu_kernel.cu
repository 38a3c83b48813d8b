// silu_quantize: codes and scales from gates and ups, in one pass and in the rounding order of moe/ops.h.
// Threads:  each takes a run of 8 values, and 8 or 16 neighbouring lanes share a group.
// Edges:    values past the width read as zeros, and groups in the scales' padding write zero bits.
#include <cuda_fp8.h>

#include "base/silu_quantize.h"
#include "common/cuda/halves.cuh"
#include "cuda_fp8/silu_kernel.h"

namespace
{

constexpr uint32_t run_values = SILU_THREAD_VALUES;
constexpr uint32_t run_pairs = run_values / 2;

// A full multiprocessor. Given no such target, ptxas saves registers by moving the load of the ups down to their first
// use, and a thread waits for memory twice.
constexpr int resident_blocks = (MOE_HOPPER ? 2048 : 1536) / SILU_THREADS;

struct run {
    uint32_t pairs[run_pairs];
};

// `count` values exist, which may be more than a run or none. With `Aligned`, a run is whole or absent.
template <bool Aligned>
MOE_DEVICE run load_run(const uint16_t *from, int count)
{
    run values = {};
    if constexpr (Aligned) {
        if (count > 0)
            values = bit_cast<run>(__ldcs(reinterpret_cast<const uint4 *>(from)));
    } else {
#pragma unroll
        for (int i = 0; i < run_values; i++)
            values.pairs[i / 2] |= i < count ? static_cast<uint32_t>(from[i]) << i % 2 * 16 : 0;
    }
    return values;
}

template <bool Aligned>
MOE_DEVICE void store_run(uint8_t *to, int count, uint2 codes)
{
    if constexpr (Aligned) {
        if (count > 0)
            *reinterpret_cast<uint2 *>(to) = codes;
    } else {
#pragma unroll
        for (int i = 0; i < run_values; i++)
            if (i < count)
                to[i] = static_cast<uint8_t>((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
    }
}

// gate / (1 + exp(-gate)), close enough to the last bit to round to 16 bits as an f32 division would. One correction of
// the quotient does that without the branch that a division has. The bound keeps an overflow from making a NaN.
MOE_DEVICE float silu(float gate)
{
    const float divisor = fminf(1 + expf(-gate), 0x1p127F);
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
    const float quotient = gate * inverse;
    return fmaf(fmaf(-quotient, divisor, gate), inverse, quotient);
}

template <typename T>
MOE_DEVICE typename T::pair activate(uint32_t gates, uint32_t ups)
{
    const float2 gate = T::unpack(gates);
    return __hmul2(bit_cast<typename T::pair>(T::pack(silu(gate.x), silu(gate.y))), bit_cast<typename T::pair>(ups));
}

template <typename T>
MOE_DEVICE uint32_t encode_four(const typename T::pair *values, float inverse)
{
    const float2 low = T::unpack(bit_cast<uint32_t>(values[0]));
    const float2 high = T::unpack(bit_cast<uint32_t>(values[1]));
    return __nv_fp8x4_e4m3(float4{low.x * inverse, low.y * inverse, high.x * inverse, high.y * inverse}).__x;
}

template <typename T, uint32_t Group, bool Aligned>
__global__ __launch_bounds__(SILU_THREADS, resident_blocks) void silu_quantize(const __grid_constant__ silu_args args)
{
    constexpr uint32_t lanes = Group / run_values;
    const moe_silu_quantize_config &config = args.config;
    const uint32_t groups = (config.width + Group - 1) / Group;
    const uint32_t padded_groups = moe_scale_groups(config.scale_layout, groups);
    const uint64_t position = static_cast<uint64_t>(blockIdx.x) * (SILU_THREADS / lanes) + threadIdx.x / lanes;
    const uint32_t token = position / padded_groups;
    const uint32_t group = static_cast<uint32_t>(position) - token * padded_groups;
    const uint32_t col = group * Group + threadIdx.x % lanes * run_values;
    const int count = token < args.tokens ? static_cast<int>(config.width - col) : 0;
    const uint64_t row = static_cast<uint64_t>(token) * config.width;
    wait_and_let_next_start();

    const run gates = load_run<Aligned>(args.input + 2 * row + col, count);
    const run ups = load_run<Aligned>(args.input + 2 * row + col + config.width, count);

    typename T::pair values[run_pairs];
    typename T::pair largest = bit_cast<typename T::pair>(0U);
#pragma unroll
    for (int i = 0; i < run_pairs; i++) {
        values[i] = activate<T>(gates.pairs[i], ups.pairs[i]);
        largest = __hmax2(largest, __habs2(values[i]));
    }
#pragma unroll
    for (int step = 1; step < lanes; step *= 2)
        largest = __hmax2(largest, __shfl_xor_sync(all_lanes, largest, step));
    const float2 both = T::unpack(bit_cast<uint32_t>(largest));
    const float scale = moe_silu_scale(&config, fmaxf(both.x, both.y));

    const float inverse = 1 / scale;
    store_run<Aligned>(args.codes + row + col, count,
                       {encode_four<T>(values, inverse), encode_four<T>(values + 2, inverse)});
    if (threadIdx.x % lanes == 0 && token < moe_scale_tokens(config.scale_layout, args.tokens))
        moe_silu_store_scale(&config, args.scales,
                             moe_scale_index(config.scale_layout, args.tokens, groups, token, group),
                             count > 0 ? scale : 0);
}

template <typename T, uint32_t Group>
const void *kernel_for(uint32_t width)
{
    return reinterpret_cast<const void *>(width % run_values == 0 ? silu_quantize<T, Group, true>
                                                                  : silu_quantize<T, Group, false>);
}

} // namespace

const void *silu_kernel(const moe_silu_quantize_config *config)
{
    if (config->dtype == MOE_BF16)
        return config->group_size == 64 ? kernel_for<bf16, 64>(config->width) : kernel_for<bf16, 128>(config->width);
    return config->group_size == 64 ? kernel_for<fp16, 64>(config->width) : kernel_for<fp16, 128>(config->width);
}
