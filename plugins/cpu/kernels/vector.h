/* The vocabulary of the kernels. Arithmetic is the compiler's own, on vectors of LANES 32-bit lanes. What it cannot
 * express comes from one header for each architecture, which defines:
 *
 *     vf fused(a, b, c)                  a * b + c
 *     vi round_to_int(vf)                to the nearest; any value for a NaN
 *     vi larger(a, b)
 *     int32_t largest_lane(vi), sum_lanes(vi)
 *     vi load_u8(p), load_u16(p)         one element to a lane
 *     vf load_f16(p), load_fp8(p)        the same; FP8 comes out divided by FP8_FACTOR
 *     store_8(p, vi), store_16(p, vi)    the low bits of each lane
 *     store_f16(p, vf)
 *     vi look_up(vi table, vi)           each byte's low half, through a table that repeat_table(p) made of 16 bytes
 *     vi dot_bytes(sums, weights, inputs, i)
 *                                        adds each lane's 4 unsigned bytes times inputs[4 i] to inputs[4 i + 3]
 *
 * Without WIDE_DOT, a lane of `sums` is two 16-bit sums of two products each, and there is also
 *
 *     vi dot_words(a, b)                 the two signed 16-bit products of each lane, added
 *     vi in_order(sum)                   the same sum, which the compiler may not regroup with later terms
 *
 * With SIGNED_DOT, dot_bytes reads the weights as signed. With BF16_DOT there is
 *
 *     vf dot_bf16(a, b, c)               c plus the two bf16 products of each lane
 *
 * With WORD_PERMUTES there is
 *
 *     vi look_up_words(p, bits, vi)      each 16 bits through a table of 2^bits
 *
 * With BYTE_PERMUTES there are
 *
 *     vi permute_bytes(values, indices)  any byte of the vector for each byte
 *     vi look_up_far(p, bits, low, high) each byte through a table of 2^bits, where the index is low + 256 * high */
#ifndef MOE_CPU_VECTOR_H
#define MOE_CPU_VECTOR_H

#include "base/numeric.h"
#include "cpu/isa.h"

#if defined(CPU_PORTABLE)
#define LANES 4
#define REGISTERS 16
#elif defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#else
#define LANES 4
#define REGISTERS 32
#endif

#if defined(CPU_AMX)
#define TILES 1
#else
#define TILES 0
#endif

/* Kernels are templates: their constant arguments fold away, and their arrays of vectors become registers. */
#define ROLLED _Pragma("GCC unroll 1")
#if defined(__SANITIZE_ADDRESS__) /* with a check on every access of every copy, they would take minutes to compile */
#define INLINE static inline
#define UNROLL ROLLED
#define UNROLL_BY_4 ROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#endif

enum {
    VECTOR_BYTES = LANES * 4,
    PANEL_VECTORS = CPU_PANEL_ROWS / LANES,
    LINE_BYTES = CPU_LINE_BYTES,
    WORD_BYTES = CPU_PANEL_ROWS * 4, /* a word of each of a panel's rows */
    PREFETCH_BYTES = 2048, /* how far ahead weights are asked for: hardware prefetchers stop at each page's end */
    FP8_FACTOR = 256       /* moving E4M3's fields into an f16 changes the exponent's bias from 7 to 15 */
};

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vu8 __attribute__((vector_size(VECTOR_BYTES)));

typedef float unaligned_vf __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef int32_t unaligned_i32 __attribute__((aligned(1), may_alias));

/* Adds one panel times a batch's records to sums[tokens][32]. */
typedef void panel_kernel(const cpu_layout *layout, const cpu_panel *panel, const cpu_records *records, float *sums);

INLINE vf load(const void *from)
{
    return *(const unaligned_vf *)from;
}

INLINE void store(void *to, vf values)
{
    *(unaligned_vf *)to = values;
}

INLINE vf splat(float value)
{
    return value - (vf){0}; /* unlike adding it, subtracting 0 changes nothing and so costs nothing */
}

INLINE vi splat_int(int32_t value)
{
    return value + (vi){0};
}

INLINE vi splat_word(const void *from)
{
    return splat_int(*(const unaligned_i32 *)from);
}

INLINE vf to_float(vi values)
{
    return __builtin_convertvector(values, vf);
}

INLINE vf choose(vi mask, vf if_set, vf if_clear)
{
    return (vf)((mask & (vi)if_set) | (~mask & (vi)if_clear));
}

#if defined(CPU_PORTABLE)
#include "vector_portable.h"
#elif defined(__x86_64__)
#include "vector_x86.h"
#else
#include "vector_neon.h"
#endif

/* Exchanges the odd bytes of `pair[0]` with the even ones of `pair[1]`. That turns a plane of low bytes and one of high
 * bytes into two vectors of 16-bit values, and back. */
INLINE void cross_bytes(vi pair[2])
{
    const vu16 first = (vu16)pair[0], second = (vu16)pair[1];
    pair[0] = (vi)((first & 0xff) | second << 8);
    pair[1] = (vi)(first >> 8 | (second & 0xff00));
}

/* LANES values of any floating-point type, from element `index` of an array on. E8M0's 2^-127 reads as 0. */
INLINE vf load_as_float(moe_dtype type, const uint8_t *array, size_t index)
{
    if (type == MOE_BF16)
        return (vf)((vu)load_u16(array + index * 2) << 16);
    if (type == MOE_E8M0)
        return (vf)(load_u8(array + index) << 23);
    if (type == MOE_F16)
        return load_f16(array + index * 2);
    if (type == MOE_F32)
        return load(array + index * 4);
    return load_fp8(array + index) * (float)FP8_FACTOR;
}

INLINE void prefetch_bytes(const uint8_t *from, uint32_t bytes)
{
    UNROLL
    for (uint32_t offset = 0; offset < bytes; offset += LINE_BYTES)
        __builtin_prefetch(from + offset);
}

INLINE void prefetch_ahead(const uint8_t *position, uint32_t bytes)
{
    prefetch_bytes(position + PREFETCH_BYTES, bytes);
}

INLINE const uint8_t *load_typed_scales(moe_dtype type, uint32_t bytes, const uint8_t *from, vf *scales)
{
    prefetch_bytes(from + PREFETCH_BYTES / 2, CPU_PANEL_ROWS * bytes);
    UNROLL
    for (size_t v = 0; v < PANEL_VECTORS; v++)
        scales[v] = load_as_float(type, from, v * LANES);
    return from + CPU_PANEL_ROWS * bytes;
}

/* Reads one group's scales, and returns where the next group's are. */
INLINE const uint8_t *load_scales(moe_dtype type, const uint8_t *from, vf scales[PANEL_VECTORS])
{
    if (type == MOE_BF16)
        return load_typed_scales(MOE_BF16, 2, from, scales);
    if (type == MOE_E8M0)
        return load_typed_scales(MOE_E8M0, 1, from, scales);
    if (type == MOE_F16)
        return load_typed_scales(MOE_F16, 2, from, scales);
    if (type == MOE_F32)
        return load_typed_scales(MOE_F32, 4, from, scales);
    return load_typed_scales(MOE_FP8_E4M3, 1, from, scales);
}

#endif
