// The plugin's sm_120 GEMM for FP4_KIND, compiled for Hopper. CUTLASS's scheduler, pipeline, descriptors, layouts and
// epilogue run as they are. What Hopper lacks is replaced, by the descriptions in the PTX manual:
//
//     the block-scaled mma.sync
//     the copy engine's 4-bit elements, which become bytes, half as many: see also sm120_on_hopper.c
//     for MXFP8, spreading such elements out into bytes, which the copy engine begins and ldmatrix ends
#include "cutlass_fp4/cutlass_driver.h"

#include <cutlass/cutlass.h>

#include <cute/arch/copy_sm100.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm120.hpp>

#include <cuda_bf16.h>
#include <cuda_fp8.h>

namespace
{

// ---- The product ----

enum class element {
    fp4,         // eight to a register
    fp4_in_byte, // in bits 2 to 5
    fp8
};

template <element E>
__device__ float value_of(uint32_t word, int index)
{
    if (E == element::fp8)
        return __half2float(__nv_cvt_fp8_to_halfraw(word >> 8 * index & 0xff, __NV_E4M3));
    const uint32_t code = word >> (E == element::fp4 ? 4 * index : 8 * index + 2);
    const float size = static_cast<float>(0xc8643210 >> (code & 7) * 4 & 15) / 2;
    return code & 8 ? -size : size;
}

template <bool Ue4m3>
__device__ float scale_of(uint32_t scales, int byte)
{
    const uint32_t code = scales >> 8 * byte & 0xff;
    if (Ue4m3)
        return __half2float(__nv_cvt_fp8_to_halfraw(code & 0x7f, __NV_E4M3));
    return code == 0xff ? NAN : ldexpf(1, static_cast<int>(code) - 127);
}

// Two neighbouring elements times their scale, which is exact in bf16.
template <element E>
__device__ uint32_t scaled_pair(uint32_t word, int pair, float scale)
{
    const __nv_bfloat162_raw both =
        __floats2bfloat162_rn(value_of<E>(word, 2 * pair) * scale, value_of<E>(word, 2 * pair + 1) * scale);
    return both.x | static_cast<uint32_t>(both.y) << 16;
}

// With lane = 4g + t, and n elements to a register, a[0] has columns nt to nt + n - 1 of row g, a[1] those of row g +
// 8, and a[2] and a[3] the same 4n columns on. b[0] and b[1] have those columns of B's row g. With the selectors that
// CUTLASS gives, all 0, the scales of A's rows g and g + 8 come from lanes 4g and 4g + 1, and those of B's row from
// lane 4g, a byte for each block.
template <element A, element B, int BlockCols>
__device__ __noinline__ float4 block_scaled_mma(float4 d, uint4 a, uint2 b, uint32_t a_scales, uint32_t b_scales)
{
    constexpr int n = A == element::fp4 ? 8 : 4;
    constexpr bool ue4m3 = BlockCols == 16;
    const uint32_t low = __shfl_sync(~0U, a_scales, 0, 4), high = __shfl_sync(~0U, a_scales, 1, 4);
    const uint32_t of_b = __shfl_sync(~0U, b_scales, 0, 4);
    const int t = threadIdx.x % 4, early = n * t / BlockCols, late = (4 * n + n * t) / BlockCols;
#pragma unroll
    for (int pair = 0; pair < n / 2; pair++) // the order of the terms is free, as long as A and B agree
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)
            : "r"(scaled_pair<A>(a.x, pair, scale_of<ue4m3>(low, early))),
              "r"(scaled_pair<A>(a.y, pair, scale_of<ue4m3>(high, early))),
              "r"(scaled_pair<A>(a.z, pair, scale_of<ue4m3>(low, late))),
              "r"(scaled_pair<A>(a.w, pair, scale_of<ue4m3>(high, late))),
              "r"(scaled_pair<B>(b.x, pair, scale_of<ue4m3>(of_b, early))),
              "r"(scaled_pair<B>(b.y, pair, scale_of<ue4m3>(of_b, late))));
    return d;
}

template <element A, element B, int BlockCols, typename Scales>
struct mma_stand_in {
    using DRegisters = float[4];
    using ARegisters = uint32_t[4];
    using BRegisters = uint32_t[2];
    using CRegisters = float[4];
    using SFARegisters = Scales[1];
    using SFBRegisters = Scales[1];

    CUTE_HOST_DEVICE static void fma(float &d0, float &d1, float &d2, float &d3, uint32_t a0, uint32_t a1, uint32_t a2,
                                     uint32_t a3, uint32_t b0, uint32_t b1, float c0, float c1, float c2, float c3,
                                     Scales a_scales, Scales b_scales)
    {
#ifdef __CUDA_ARCH__
        const float4 d =
            block_scaled_mma<A, B, BlockCols>({c0, c1, c2, c3}, {a0, a1, a2, a3}, {b0, b1}, a_scales, b_scales);
        d0 = d.x, d1 = d.y, d2 = d.z, d3 = d.w;
#endif
    }
};

// ---- 4-bit elements ----

constexpr bool spreads = FP4_SPREADS;
constexpr uint32_t spread_stage_bytes = 128 * 128, spread_stages = 2; // of the weights, which come first

CUTE_DEVICE uint8_t *shared_memory()
{
    extern __shared__ char shared[];
    return reinterpret_cast<uint8_t *>(shared);
}

} // namespace

namespace cute
{

namespace SM120::BLOCKSCALED
{
template <>
struct SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>
    : mma_stand_in<element::fp4, element::fp4, 16, uint32_t> {
};
template <>
struct SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t, 32>
    : mma_stand_in<element::fp4, element::fp4, 32, uint16_t> {
};
template <>
struct SM120_16x8x32_TN_VS<float_e2m1_t, float_e4m3_t, float, float_ue8m0_t, 32>
    : mma_stand_in<element::fp4_in_byte, element::fp8, 32, uint8_t> {
};
} // namespace SM120::BLOCKSCALED

// Only codes have two dimensions.
struct load_bytes : SM90_TMA_LOAD {
    template <typename... Rest>
    CUTE_HOST_DEVICE static void copy(const void *map, uint64_t *barrier, uint64_t hint, void *to, int32_t col,
                                      Rest... rest)
    {
#ifdef __CUDA_ARCH__
        const bool is_fp4 =
            sizeof...(rest) == 1 && (!spreads || to < shared_memory() + spread_stages * spread_stage_bytes);
        SM90_TMA_LOAD::copy(map, barrier, hint, to, is_fp4 ? col / 2 : col, rest...);
#endif
    }
};

CUTE_HOST_DEVICE void resize_in_bytes(TmaDescriptor &map, array<uint32_t, 5> sizes, const array<uint64_t, 5> &strides)
{
    if (2 * strides[1] == sizes[0])
        sizes[0] /= 2;
    tma_descriptor_replace_dims_strides_in_shared_mem(map, sizes, strides);
}

// ldmatrix.m8n16.x4.b8x16.b4x16_p64: lane 8m + r names row r of matrix m, and lane 4g + t gets codes 4t to 4t + 3 of
// each row g, in the low halves of bytes. The rows are named where Blackwell would have put them, swizzled and padded
// to 16 bytes. Here they lie packed at the start of their stage.
struct load_spread : SM100_SU4_DU8x16_x4_LDSM_N {
    CUTE_DEVICE static void copy(const uint128_t &row, uint32_t &d0, uint32_t &d1, uint32_t &d2, uint32_t &d3)
    {
        const uint32_t at = reinterpret_cast<const uint8_t *>(&row) - shared_memory();
        const uint32_t within = at % spread_stage_bytes, packed = at - within + (within ^ within / 128 % 8 * 16) / 2;
        uint32_t *const words[] = {&d0, &d1, &d2, &d3};
#pragma unroll
        for (int m = 0; m < 4; m++) {
            const uint32_t from = __shfl_sync(~0U, packed, 8 * m + threadIdx.x % 32 / 4) + 2 * (threadIdx.x % 4);
            const uint32_t four = *reinterpret_cast<const volatile uint16_t *>(shared_memory() + from);
            *words[m] = (four & 0xf) | (four & 0xf0) << 4 | (four & 0xf00) << 8 | (four & 0xf000) << 12;
        }
    }
};

} // namespace cute

#define SM90_TMA_LOAD load_bytes
#define tma_descriptor_replace_dims_strides_in_shared_mem resize_in_bytes
#define SM100_SU4_DU8x16_x4_LDSM_N load_spread

#include "cutlass_fp4/gemm_blackwell.cuh"

#define INSTANCE_OF(kind) FP4_INSTANCE(hopper, kind, few)
INSTANCE_OF(FP4_KIND)

static_assert(!spreads || build<FP4_KIND, few>::Mainloop::DispatchPolicy::Stages == spread_stages);
