// The emulator's stand-in for plugins/hip_mxfp4/kernels/device/gcn.hpp, which documents these functions. It is
// compiled once for each value of GCN_CDNA, and offers only the instructions that the architecture has.
#pragma once

#include "base/numeric.h"
#include "kernels/abi.h"
#include "kernels/vectors.hpp"
#include "machine.hpp"
#include "memory.hpp"

#include <cmath>

#define GCN_CDNA4 (GCN_CDNA == 4)
#define DEVICE inline
#define UNROLL

template <class Params, void (*Body)(const Params &)>
void enter_kernel(const void *params)
{
    Body(*static_cast<const Params *>(params));
}

#define GCN_KERNEL(name, threads, Params, body)                                                                        \
    const emulator::Registration name(GCN_CDNA, {#name, enter_kernel<Params, (body)>, sizeof(Params)});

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

inline void finish_here(f32x4 & /*sums*/)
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
    machine.operands[machine.thread % 64] = value;
    emulator::converge([](u32) { memcpy(machine.results, machine.operands, sizeof machine.results); }, immediate);
    return machine.results;
}

inline u32 uniform(u32 value)
{
    return exchange(value, value)[0];
}

inline u32 read_lane(u32 value, u32 lane)
{
    return exchange(value, lane)[lane % 64];
}

inline u64 ballot(bool condition)
{
    machine.operands[machine.thread % 64] = condition;
    emulator::converge([](u32) {
        machine.results[0] = machine.results[1] = 0;
        for (u32 lane = 0; lane < 64; lane++)
            machine.results[lane / 32] |= machine.operands[lane] << lane % 32;
    });
    return machine.results[0] | u64{machine.results[1]} << 32;
}

template <u32 Control>
u32 dpp(u32 value)
{
    constexpr u32 last_quad_perm = 0xff, row_mirror = 0x140, row_half_mirror = 0x141;
    static_assert(Control <= last_quad_perm || Control == row_mirror || Control == row_half_mirror);
    constexpr u32 run = Control == row_mirror ? 16 : Control == row_half_mirror ? 8 : 4;
    const u32 lane = machine.thread % 64;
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

#if GCN_CDNA >= 3

// CDNA 3 has the "FNUZ" kind: an exponent bias of 8, no -0, and a NaN in its place. These two are static because they
// differ between the builds, which one library holds.
static inline float fp8_value(u8 code)
{
    if (GCN_CDNA4)
        return moe_fp8_e4m3_decode(code);
    const float magnitude = moe_widen_magnitude(code & 0x7f, 3, 8);
    return code == 0x80 ? NAN : code >> 7 ? -magnitude : magnitude;
}

template <bool High>
static f32x2 fp8_to_pair(u32 codes)
{
    return f32x2{fp8_value(codes >> 16 * High), fp8_value(codes >> (16 * High + 8))};
}

#endif

// ---- Matrix cores ----

template <class Operand>
f32x4 issue_mfma(emulator::Instruction *instruction, Operand a, Operand b, f32x4 c)
{
    const u32 lane = machine.thread % 64;
    memcpy(machine.matrices.a[lane], &a, sizeof a);
    memcpy(machine.matrices.b[lane], &b, sizeof b);
    memcpy(machine.matrices.c[lane], &c, sizeof c);
    emulator::converge(instruction);
    memcpy(&c, machine.matrices.d[lane], sizeof c);
    return c;
}

#if GCN_CDNA4

template <moe_dtype Type>
f32x4 mfma_16x16x32(u32x4 a, u32x4 b, f32x4 c)
{
    return issue_mfma([](u32) { mfma_16bit(&machine.matrices, Type, 32); }, a, b, c);
}

inline f32x4 mfma_16x16x128_fp4(u32x4 a, u32 a_scale, u32x4 b, u32 b_scale, f32x4 c)
{
    machine.matrices.a_scale[machine.thread % 64] = a_scale;
    machine.matrices.b_scale[machine.thread % 64] = b_scale;
    return issue_mfma([](u32) { mfma_scaled_fp4(&machine.matrices); }, a, b, c);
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
    return issue_mfma([](u32) { mfma_16bit(&machine.matrices, Type, 16); }, a, b, c);
}

#endif
