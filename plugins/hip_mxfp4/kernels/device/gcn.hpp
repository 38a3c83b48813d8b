// The kernels' only contact with the hardware: one thin wrapper for each instruction or built-in that they use.
// The emulator has a header of the same name, so everything else is the same source on the CPU.
#pragma once

#include "kernels/family.hpp"

#define DEVICE __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define KEEP_LOOP _Pragma("nounroll")

#define GCN_JOIN(name, arch) name##_##arch
#define GCN_SYMBOL(name, arch) GCN_JOIN(name, arch)

#define GCN_THREADS(threads) ((threads) == ROCM_ONE_WAVE ? ROCM_LANES : (threads))

// Asking for two waves a SIMD caps a wave at 256 registers, and keeps CDNA's sums out of the accumulation registers.
#define GCN_KERNEL(name, threads, Params, body)                                                                        \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(GCN_THREADS(threads), GCN_THREADS(threads)),         \
                              amdgpu_waves_per_eu(2))) void                                                            \
    GCN_SYMBOL(name, GCN_FAMILY)(const Params params)                                                                  \
    {                                                                                                                  \
        body(params);                                                                                                  \
    }

// ---- Position ----

DEVICE u32 thread_index()
{
    return __builtin_amdgcn_workitem_id_x();
}

DEVICE u32 group_x()
{
    return __builtin_amdgcn_workgroup_id_x();
}

DEVICE u32 group_y()
{
    return __builtin_amdgcn_workgroup_id_y();
}

// ---- Memory ----

template <class T>
DEVICE T load(const T *address)
{
    return *address;
}

// For data that is read once, and should not push the activations out of the caches.
template <class T>
DEVICE T load_streaming(const T *address)
{
    return __builtin_nontemporal_load(address);
}

template <class T>
DEVICE void store(T *address, T value)
{
    *address = value;
}

// The workgroup's LDS. A kernel has either one fixed object or the bytes that its launch asked for.
template <class T>
DEVICE T &fixed_lds()
{
    __attribute__((shared)) T object;
    return object;
}

DEVICE u32 *dynamic_lds(u32 /*words*/)
{
    extern __attribute__((shared)) u32 dynamic_words[];
    return dynamic_words;
}

DEVICE u32 lds_fetch_add(u32 *word, u32 value)
{
    return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

// Orders LDS alone, so loads from memory stay in flight across it.
DEVICE void barrier()
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// The compiler moves nothing across this. Left alone, it sinks a prefetch to its first use to save registers.
DEVICE void schedule_fence()
{
    __builtin_amdgcn_sched_barrier(0);
}

// Arithmetic floats past a fence, since nothing orders it. This ties the work behind `sums` to its place in the source.
DEVICE void finish_here(Sums &sums)
{
    asm volatile("" : "+v"(sums));
}

// The same value, of which the compiler then knows nothing. Volatile, or it is made early and held in a register.
DEVICE u32 opaque(u32 value)
{
    asm volatile("" : "+v"(value));
    return value;
}

// ---- Across the lanes of a wave, all of which must be active ----

// Moves a value that all lanes share to a scalar register.
DEVICE u32 uniform(u32 value)
{
    return __builtin_amdgcn_readfirstlane(value);
}

// `lane` is the same in all lanes.
DEVICE u32 read_lane(u32 value, u32 lane)
{
    return __builtin_amdgcn_readlane(value, lane);
}

DEVICE u64 ballot(bool condition)
{
#if GCN_RDNA
    return __builtin_amdgcn_ballot_w32(condition);
#else
    return __builtin_amdgcn_ballot_w64(condition);
#endif
}

// The value of the lane whose number differs in these bits.
template <u32 Bits>
DEVICE u32 swap_lanes(u32 value)
{
#if GCN_RDNA
    static_assert(Bits == 16);
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, true); // so no old value is kept
#else
    return __builtin_amdgcn_ds_bpermute((thread_index() % ROCM_LANES ^ Bits) * sizeof(u32), value);
#endif
}

template <u32 Control>
DEVICE u32 dpp(u32 value)
{
    return __builtin_amdgcn_update_dpp(0U, value, Control, 0xf, 0xf, true);
}

// ---- Arithmetic ----

// Each byte of `selector` picks a byte: 0 to 3 from `low`, 4 to 7 from `high`, and 12 gives zero.
DEVICE u32 permute_bytes(u32 high, u32 low, u32 selector)
{
    return __builtin_amdgcn_perm(high, low, selector);
}

DEVICE float fast_exp2(float value)
{
    return __builtin_amdgcn_exp2f(value);
}

DEVICE float fast_reciprocal(float value)
{
    return __builtin_amdgcn_rcpf(value);
}

DEVICE float widen_f16(u16 code)
{
    return bit_cast<_Float16>(code);
}

DEVICE u16 narrow_f16(float value)
{
    return bit_cast<u16>(static_cast<_Float16>(value));
}

DEVICE u16 narrow_bf16(float value)
{
    return bit_cast<u16>(static_cast<__bf16>(value));
}

template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));

// To the nearest. Only CDNA 4 has such an instruction for bf16.
template <moe_dtype Type>
DEVICE u32 convert_pair(f32x2 values)
{
    if constexpr (Type == MOE_BF16)
        return bit_cast<u32>(__builtin_convertvector(values, Vector<__bf16, 2>));
    else
        return bit_cast<u32>(__builtin_convertvector(values, Vector<_Float16, 2>));
}

#if GCN_FP8

// The two codes in one half of a word, in the architecture's own kind of E4M3.
template <bool High>
DEVICE f32x2 fp8_to_pair(u32 codes)
{
    return bit_cast<f32x2>(__builtin_amdgcn_cvt_pk_f32_fp8(codes, High));
}

// Replaces that half by two values, rounded to even. It does not saturate.
template <bool High>
DEVICE u32 pair_to_fp8(u32 codes, float first, float second)
{
    return __builtin_amdgcn_cvt_pk_fp8_f32(first, second, codes, High);
}

// A NaN does not stay one.
DEVICE float clamp(float value, float limit)
{
    return __builtin_amdgcn_fmed3f(value, -limit, limit);
}

#endif

// ---- Matrix cores ----

// One or two chunks as the eight registers of an operand.
template <u32 Count>
DEVICE Vector<int, 8> join(const u32x4 (&chunks)[Count])
{
    const u32x4 low = chunks[0], high = Count > 1 ? chunks[Count - 1] : u32x4{};
    return bit_cast<Vector<int, 8>>(Vector<u32, 8>{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]});
}

#if GCN_RDNA == 3

template <moe_dtype Type>
DEVICE Sums wmma_16x16x16(const u32x4 (&a)[2], const u32x4 (&b)[2], Sums c)
{
    using Bf16 = Vector<short, 16>;
    using F16 = Vector<_Float16, 16>;
    if constexpr (Type == MOE_BF16)
        return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Bf16>(join(a)), bit_cast<Bf16>(join(b)), c);
    else
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<F16>(join(a)), bit_cast<F16>(join(b)), c);
}

#elif GCN_RDNA == 4

template <moe_dtype Type>
DEVICE Sums wmma_16x16x16(const u32x4 (&a)[1], const u32x4 (&b)[1], Sums c)
{
    using Bf16 = Vector<short, 8>;
    using F16 = Vector<_Float16, 8>;
    if constexpr (Type == MOE_BF16)
        return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Bf16>(a[0]), bit_cast<Bf16>(b[0]), c);
    else
        return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<F16>(a[0]), bit_cast<F16>(b[0]), c);
}

// A lane has eight codes of each side.
DEVICE Sums multiply_add_fp8(u32x2 a, u32x2 b, Sums c)
{
    using Codes = Vector<int, 2>;
    return __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(bit_cast<Codes>(a), bit_cast<Codes>(b), c);
}

#elif GCN_CDNA4

template <moe_dtype Type>
DEVICE f32x4 mfma_16x16x32(u32x4 a, u32x4 b, f32x4 c)
{
    using Bf16 = Vector<__bf16, 8>;
    using F16 = Vector<_Float16, 8>;
    if constexpr (Type == MOE_BF16)
        return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Bf16>(a), bit_cast<Bf16>(b), c, 0, 0, 0);
    else
        return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<F16>(a), bit_cast<F16>(b), c, 0, 0, 0);
}

// Without scales. That is what the compiler makes of scales that are the constant 0.
DEVICE f32x4 mfma_16x16x128_fp8(const u32x4 (&a)[2], const u32x4 (&b)[2], f32x4 c)
{
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(join(a), join(b), c, 0, 0, 0, 0, 0, 0);
}

// A side is FP4 if it has one chunk, and FP8 if it has two. The low byte of a lane's scale belongs to the block of its
// slice. The instruction can select another byte, but clang 20 leaves that selector out of the code without a word.
template <u32 A, u32 B>
DEVICE f32x4 mfma_scaled_16x16x128(const u32x4 (&a)[A], u32 a_scale, const u32x4 (&b)[B], u32 b_scale, f32x4 c)
{
    constexpr int e4m3 = 0, e2m1 = 4;
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(join(a), join(b), c, A == 1 ? e2m1 : e4m3,
                                                            B == 1 ? e2m1 : e4m3, 0, a_scale, 0, b_scale);
}

// NaN if either is. Two in a row are one v_maximum3_f32.
DEVICE float maximum(float a, float b)
{
    return __builtin_elementwise_maximum(a, b);
}

// The two codes in one byte, times `scale`, as two 16-bit values.
template <moe_dtype Type, int Byte>
DEVICE u32 fp4_to_pair(u32 codes, float scale)
{
    if constexpr (Type == MOE_BF16)
        return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, Byte));
    else
        return bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale, Byte));
}

// Replaces one byte of `codes` by two values over `scale`, rounded to even and saturated.
template <int Byte>
DEVICE u32 pair_to_fp4(u32 codes, float first, float second, float scale)
{
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, first, second, scale, Byte);
}

#else

template <moe_dtype Type>
DEVICE f32x4 mfma_16x16x16(u32x2 a, u32x2 b, f32x4 c)
{
    using Bf16 = Vector<short, 4>;
    using F16 = Vector<_Float16, 4>;
    if constexpr (Type == MOE_BF16)
        return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Bf16>(a), bit_cast<Bf16>(b), c, 0, 0, 0);
    else
        return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<F16>(a), bit_cast<F16>(b), c, 0, 0, 0);
}

#if GCN_FP8
DEVICE Sums multiply_add_fp8(u32x2 a, u32x2 b, Sums c)
{
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<long>(a), bit_cast<long>(b), c, 0, 0, 0);
}
#endif

#endif
