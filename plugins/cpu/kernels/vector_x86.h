/* vector.h on AVX2 and AVX-512. */
#ifndef MOE_CPU_VECTOR_X86_H
#define MOE_CPU_VECTOR_X86_H

#include <immintrin.h>

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define WIDE_DOT 1
#else
#define WIDE_DOT 0
#endif
#define SIGNED_DOT 0

#if LANES == 16

#define MM(operation) _mm512_##operation
typedef __m512i whole;
typedef __m256i half;
typedef __m128i quarter;

INLINE quarter load_quarter(const void *from)
{
    return _mm_loadu_si128(from);
}

INLINE half load_half(const void *from)
{
    return _mm256_loadu_si256(from);
}

INLINE vf load_fp8(const void *from)
{
    const half shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_quarter(from)), 7);
    return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(~0x4000));
}

INLINE void store_8(void *to, vi values)
{
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((whole)values));
}

INLINE void store_16(void *to, vi values)
{
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((whole)values));
}

INLINE void store_f16(void *to, vf values)
{
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE int32_t largest_lane(vi values)
{
    return _mm512_reduce_max_epi32((whole)values);
}

INLINE int32_t sum_lanes(vi values)
{
    return _mm512_reduce_add_epi32((whole)values);
}

INLINE vi repeat_table(const uint8_t *table)
{
    return (vi)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
}

#else

#define MM(operation) _mm256_##operation
typedef __m256i whole;
typedef __m128i half;
typedef __m128i quarter;

INLINE quarter load_quarter(const void *from)
{
    return _mm_loadl_epi64(from);
}

INLINE half load_half(const void *from)
{
    return _mm_loadu_si128(from);
}

INLINE vf load_fp8(const void *from)
{
    const half shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_quarter(from)), 7);
    return _mm256_cvtph_ps(shifted & _mm_set1_epi16(~0x4000));
}

INLINE half low_half(vi values)
{
    return _mm256_castsi256_si128((whole)values);
}

INLINE half high_half(vi values)
{
    return _mm256_extracti128_si256((whole)values, 1);
}

INLINE void store_8(void *to, vi values)
{
    const vi bytes = (vi)_mm256_shuffle_epi8((whole)values, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(to, _mm_unpacklo_epi32(low_half(bytes), high_half(bytes)));
}

INLINE void store_16(void *to, vi values)
{
    _mm_storeu_si128(to, _mm_packus_epi32(low_half(values & 0xffff), high_half(values & 0xffff)));
}

INLINE void store_f16(void *to, vf values)
{
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE int32_t largest_lane(vi values)
{
    const half four = _mm_max_epi32(low_half(values), high_half(values));
    const half two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

INLINE int32_t sum_lanes(vi values)
{
    const half four = _mm_add_epi32(low_half(values), high_half(values));
    const half two = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

INLINE vi repeat_table(const uint8_t *table)
{
    return (vi)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
}

#endif

INLINE vf fused(vf a, vf b, vf c)
{
    return MM(fmadd_ps)(a, b, c);
}

INLINE vi round_to_int(vf values)
{
    return (vi)MM(cvtps_epi32)(values);
}

INLINE vi larger(vi a, vi b)
{
    return (vi)MM(max_epi32)((whole)a, (whole)b);
}

INLINE vi load_u8(const void *from)
{
    return (vi)MM(cvtepu8_epi32)(load_quarter(from));
}

INLINE vi load_u16(const void *from)
{
    return (vi)MM(cvtepu16_epi32)(load_half(from));
}

INLINE vf load_f16(const void *from)
{
    return MM(cvtph_ps)(load_half(from));
}

#if LANES == 16
#define WORD_PERMUTES 1

/* A permute searches 64 entries. */
INLINE vi look_up_words(const uint16_t *table, uint32_t bits, vi indices)
{
    const whole sixty_fours = (whole)((vu16)indices >> 6);
    whole found = (whole)indices; /* a lane keeps its index until its turn comes */
    for (size_t i = 0; i < 1U << (bits - 6); i++, table += 64) {
        const __mmask32 is_here = _mm512_cmpeq_epi16_mask(sixty_fours, _mm512_set1_epi16((short)i));
        found = _mm512_mask2_permutex2var_epi16((whole)load(table), found, is_here, (whole)load(table + 32));
    }
    return (vi)found;
}
#else
#define WORD_PERMUTES 0
#endif

#if defined(__AVX512VBMI__)
#define BYTE_PERMUTES 1

INLINE vi permute_bytes(vi values, vi indices)
{
    return (vi)_mm512_permutexvar_epi8((whole)indices, (whole)values);
}

INLINE vi look_up(vi table, vi indices)
{
    return permute_bytes(table, indices);
}

/* A permute searches 128 bytes, and each further bit of the index chooses between two searches. */
INLINE vi look_up_far(const uint8_t *table, uint32_t bits, vi low, vi high)
{
    whole found[CPU_MOST_PLANE_ENTRIES / 128];
    size_t count = (size_t)1 << (bits - 7);
    UNROLL
    for (size_t i = 0; i < count; i++)
        found[i] =
            _mm512_permutex2var_epi8((whole)load(table + 128 * i), (whole)low, (whole)load(table + 128 * i + 64));
    UNROLL
    for (uint32_t bit = 7; bit < bits; bit++) {
        const __mmask64 is_set = bit == 7
                                     ? _mm512_movepi8_mask((whole)low)
                                     : _mm512_test_epi8_mask((whole)high, _mm512_set1_epi8((char)(1 << (bit - 8))));
        count /= 2;
        UNROLL
        for (size_t i = 0; i < count; i++)
            found[i] = _mm512_mask_blend_epi8(is_set, found[2 * i], found[2 * i + 1]);
    }
    return (vi)found[0];
}

#else
#define BYTE_PERMUTES 0

INLINE vi look_up(vi table, vi indices)
{
    return (vi)MM(shuffle_epi8)((whole)table, (whole)(indices & 0x0f0f0f0f));
}

#endif

INLINE vi dot_bytes(vi sums, vi weights, const int8_t *inputs, size_t index)
{
    const whole four = (whole)splat_word(inputs + index * 4);
#if defined(__AVX512VNNI__)
    return (vi)_mm512_dpbusd_epi32((whole)sums, (whole)weights, four);
#elif defined(__AVXVNNI__)
    return (vi)_mm256_dpbusd_avx_epi32((whole)sums, (whole)weights, four);
#else
    return (vi)MM(add_epi16)((whole)sums, MM(maddubs_epi16)((whole)weights, four));
#endif
}

INLINE vi dot_words(vi a, vi b)
{
    return (vi)MM(madd_epi16)((whole)a, (whole)b);
}

/* GCC would form all of a block's products before it adds any, and spill the weights to make room. */
INLINE vi in_order(vi sum)
{
    __asm__("" : "+v"(sum));
    return sum;
}

#if defined(__AVX512BF16__)
#define BF16_DOT 1

INLINE vf dot_bf16(vf a, vf b, vf c)
{
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
#else
#define BF16_DOT 0
#endif

#endif
