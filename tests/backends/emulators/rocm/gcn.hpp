// The emulator's stand-in for plugins/hip_mxfp4/kernels/device/gcn.hpp, which documents these functions. It is
// compiled once for each family, and offers only the instructions that the family has.
#pragma once

#include "base/numeric.h"
#include "kernels/family.hpp"
#include "machine.hpp"
#include "memory.hpp"

#include <cmath>

#define DEVICE inline
#define UNROLL
#define KEEP_LOOP

// One library holds all families' builds of these functions.
inline namespace GCN_FAMILY
{

constexpr auto family =
    static_cast<matrix_family>(GCN_RDNA ? MATRIX_RDNA3 + GCN_RDNA - 3 : MATRIX_CDNA2 + GCN_CDNA - 2);

template <class Params, void (*Body)(const Params &)>
void enter_kernel(const void *params)
{
    Body(*static_cast<const Params *>(params));
}

#define GCN_KERNEL(name, threads, Params, body)                                                                        \
    const emulator::Registration name(family, {#name, enter_kernel<Params, (body)>, sizeof(Params), ROCM_LANES});

using emulator::machine;

// ---- Position ----

inline u32 thread_index()
{
    return machine.thread;
}

inline u32 group_x()
{
    return machine.group_x;
}

inline u32 group_y()
{
    return machine.group_y;
}

// ---- Memory ----

template <class T>
char *checked_address(const T *address)
{
    char *bytes = emulator::translate(address, sizeof(T), machine.launch.device);
    if (!bytes)
        emulator::fault("an access outside device memory", reinterpret_cast<u64>(address));
    if (reinterpret_cast<u64>(address) % alignof(T))
        emulator::fault("a misaligned access", reinterpret_cast<u64>(address));
    return bytes;
}

template <class T>
T load(const T *address)
{
    T value;
    memcpy(&value, checked_address(address), sizeof value);
    return value;
}

template <class T>
T load_streaming(const T *address)
{
    return load(address);
}

template <class T>
void store(T *address, T value)
{
    memcpy(checked_address(address), &value, sizeof value);
}

template <class T>
T &fixed_lds()
{
    if (sizeof(T) != machine.launch.fixed_lds_bytes)
        emulator::fault("the code object declares another size of LDS", sizeof(T));
    return *reinterpret_cast<T *>(machine.lds);
}

inline u32 *dynamic_lds(u32 words)
{
    if (words * sizeof(u32) > machine.launch.dynamic_lds_bytes)
        emulator::fault("the launch asked for too little LDS", words * sizeof(u32));
    return reinterpret_cast<u32 *>(machine.lds + machine.launch.fixed_lds_bytes);
}

inline u32 lds_fetch_add(u32 *word, u32 value)
{
    *word += value;
    return *word - value;
}

inline void barrier()
{
    emulator::wait_at_barrier();
}

inline void schedule_fence()
{
}

inline void finish_here(Sums & /*sums*/)
{
}

inline u32 opaque(u32 value)
{
    return value;
}

// ---- Across the lanes of a wave ----

// Every lane's value, valid until the wave next converges.
inline const u32 *exchange(u32 value, u32 immediate)
{
    machine.operands[machine.thread % ROCM_LANES] = value;
    emulator::converge([](u32) { memcpy(machine.results, machine.operands, sizeof machine.results); }, immediate);
    return machine.results;
}

inline u32 uniform(u32 value)
{
    return exchange(value, value)[0];
}

inline u32 read_lane(u32 value, u32 lane)
{
    return exchange(value, lane)[lane % ROCM_LANES];
}

inline u64 ballot(bool condition)
{
    machine.operands[machine.thread % ROCM_LANES] = condition;
    emulator::converge([](u32) {
        machine.results[0] = machine.results[1] = 0;
        for (u32 lane = 0; lane < ROCM_LANES; lane++)
            machine.results[lane / 32] |= machine.operands[lane] << lane % 32;
    });
    return machine.results[0] | u64{machine.results[1]} << 32;
}

template <u32 Bits>
u32 swap_lanes(u32 value)
{
    return exchange(value, Bits)[machine.thread % ROCM_LANES ^ Bits];
}

template <u32 Control>
u32 dpp(u32 value)
{
    constexpr u32 last_quad_perm = 0xff, row_mirror = 0x140, row_half_mirror = 0x141;
    static_assert(Control <= last_quad_perm || Control == row_mirror || Control == row_half_mirror);
    constexpr u32 run = Control == row_mirror ? 16 : Control == row_half_mirror ? 8 : 4;
    const u32 lane = machine.thread % ROCM_LANES;
    const u32 source = run == 4 ? Control >> 2 * (lane % 4) & 3 : run - 1 - lane % run;
    return exchange(value, Control)[lane / run * run + source];
}

// ---- Arithmetic ----

// Selectors 8 to 11 copy a sign bit, and those above 12 give 0xff. No kernel means to use them.
inline u32 permute_bytes(u32 high, u32 low, u32 selector)
{
    const u64 source = u64{high} << 32 | low;
    u32 result = 0;
#pragma GCC unroll 4
    for (u32 shift = 0; shift < 32; shift += 8) {
        const u32 choice = selector >> shift & 0xff;
        if (choice < 8)
            result |= (source >> 8 * choice & 0xff) << shift;
        else if (choice != 12)
            emulator::fault("an unexpected selector for v_perm_b32", selector);
    }
    return result;
}

// Both instructions flush subnormal results.
inline float flushed(float value)
{
    return fabsf(value) < 0x1p-126F ? copysignf(0, value) : value;
}

inline float fast_exp2(float value)
{
    return flushed(exp2f(value));
}

inline float fast_reciprocal(float value)
{
    return flushed(1 / value);
}

inline float widen_f16(u16 code)
{
    return moe_f16_decode(code);
}

inline u16 narrow_f16(float value)
{
    return moe_f16_encode(value);
}

inline u16 narrow_bf16(float value)
{
    return moe_bf16_encode(value);
}

template <moe_dtype Type>
u32 convert_pair(f32x2 values)
{
    return moe_half_encode(Type, values[0]) | u32{moe_half_encode(Type, values[1])} << 16;
}

#if GCN_FP8

template <bool High>
f32x2 fp8_to_pair(u32 codes)
{
    return f32x2{matrix_fp8_value(family, codes >> 16 * High), matrix_fp8_value(family, codes >> (16 * High + 8))};
}

// What rounds past the largest code becomes NaN.
inline u32 fp8_code(float value)
{
    constexpr bool fnuz = family == MATRIX_CDNA3;
    if (!(fnuz ? fabsf(value) < 248 : fabsf(value) <= 464))
        return fnuz ? 0x80 : 0x7f;
    const u32 magnitude = moe_narrow_magnitude(fabsf(value), 3, fnuz ? 8 : 7);
    return magnitude | (std::signbit(value) && (magnitude || !fnuz) ? 0x80 : 0);
}

template <bool High>
u32 pair_to_fp8(u32 codes, float first, float second)
{
    return (codes & 0xffff0000 >> 16 * High) | (fp8_code(first) | fp8_code(second) << 8) << 16 * High;
}

inline float clamp(float value, float limit)
{
    return fminf(fmaxf(value, -limit), limit);
}

#endif

// ---- Matrix cores ----

template <u32 Depth, moe_dtype A, moe_dtype B = A, bool Scaled = false, class First, class Second>
Sums issue(const First &a, const Second &b, Sums c)
{
    const u32 lane = machine.thread % ROCM_LANES;
    memcpy(machine.matrices.a[lane], &a, sizeof a);
    memcpy(machine.matrices.b[lane], &b, sizeof b);
    memcpy(machine.matrices.c[lane], &c, sizeof c);
    emulator::converge([](u32) {
        if (!matrix_execute({family, Depth, A, B, Scaled}, &machine.matrices))
            emulator::fault("the halves of a wave have different operands for a WMMA", 0);
    });
    memcpy(&c, machine.matrices.d[lane], sizeof c);
    return c;
}

#if GCN_FP8 && !GCN_CDNA4

inline Sums multiply_add_fp8(u32x2 a, u32x2 b, Sums c)
{
    return issue<8 * ROCM_SLICES, MOE_FP8_E4M3>(a, b, c);
}

#endif

#if GCN_RDNA

template <moe_dtype Type>
Sums wmma_16x16x16(const u32x4 (&a)[operand_slices], const u32x4 (&b)[operand_slices], Sums c)
{
    return issue<16, Type>(a, b, c);
}

#elif GCN_CDNA4

template <moe_dtype Type>
f32x4 mfma_16x16x32(u32x4 a, u32x4 b, f32x4 c)
{
    return issue<32, Type>(a, b, c);
}

inline f32x4 mfma_16x16x128_fp8(const u32x4 (&a)[2], const u32x4 (&b)[2], f32x4 c)
{
    return issue<128, MOE_FP8_E4M3>(a, b, c);
}

template <u32 A, u32 B>
f32x4 mfma_scaled_16x16x128(const u32x4 (&a)[A], u32 a_scale, const u32x4 (&b)[B], u32 b_scale, f32x4 c)
{
    constexpr moe_dtype types[] = {MOE_FP4_E2M1, MOE_FP8_E4M3};
    machine.matrices.a_scale[machine.thread % ROCM_LANES] = a_scale;
    machine.matrices.b_scale[machine.thread % ROCM_LANES] = b_scale;
    return issue<128, types[A - 1], types[B - 1], true>(a, b, c);
}

inline float maximum(float a, float b)
{
    return std::isnan(a) || a > b ? a : b;
}

// The conversions read only the exponent of their scale.
inline float conversion_scale(float scale)
{
    return moe_e8m0_decode(moe_f32_bits(scale) >> 23);
}

template <moe_dtype Type, int Byte>
u32 fp4_to_pair(u32 codes, float scale)
{
    const auto convert = [&](u32 shift) -> u32 {
        const float value = moe_fp4_e2m1_decode(codes >> shift) * conversion_scale(scale);
        return Type == MOE_F16 ? narrow_f16(value) : narrow_bf16(value);
    };
    return convert(8 * Byte) | convert(8 * Byte + 4) << 16;
}

template <int Byte>
u32 pair_to_fp4(u32 codes, float first, float second, float scale)
{
    const u32 pair = moe_fp4_e2m1_encode(first / conversion_scale(scale)) |
                     moe_fp4_e2m1_encode(second / conversion_scale(scale)) << 4;
    return (codes & ~(0xffU << 8 * Byte)) | pair << 8 * Byte;
}

#else

template <moe_dtype Type>
f32x4 mfma_16x16x16(u32x2 a, u32x2 b, f32x4 c)
{
    return issue<16, Type>(a, b, c);
}

#endif

} // namespace GCN_FAMILY
