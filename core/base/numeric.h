/* Scalar arithmetic that the core and the plugins share: sizes, and the small floating-point types.
 * For host code and kernels, with no state. Every encoder rounds to the nearest, ties to even. */
#ifndef MOE_BASE_NUMERIC_H
#define MOE_BASE_NUMERIC_H

#include "moe/matrix.h"

#include <math.h>
#include <string.h>

#define MOE_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MOE_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MOE_MAX(a, b) ((a) > (b) ? (a) : (b))

#define MOE_FP8_E4M3_MAX 448.0F
#define MOE_FP4_E2M1_MAX 6.0F

MOE_INLINE uint64_t moe_ceil_div(uint64_t count, uint64_t step)
{
    return (count + step - 1) / step;
}

MOE_INLINE uint64_t moe_round_up(uint64_t count, uint64_t step)
{
    return moe_ceil_div(count, step) * step;
}

/* The scales in a row of `cols` columns: 0 if the format has none. */
MOE_INLINE uint32_t moe_format_groups(const moe_format *format, uint32_t cols)
{
    return format->block_cols ? (uint32_t)moe_ceil_div(cols, format->block_cols) : 0;
}

MOE_INLINE int moe_is_float(moe_dtype type)
{
    return type == MOE_F32 || type == MOE_F16 || type == MOE_BF16;
}

MOE_INLINE int moe_is_integer(moe_dtype element)
{
    return element == MOE_INT4 || element == MOE_INT8;
}

/* Code `index` of a canonical row of 4-bit codes. */
MOE_INLINE uint8_t moe_nibble(const uint8_t *codes, uint64_t index)
{
    return (uint8_t)(codes[index / 2] >> (index % 2 * 4) & 0xf);
}

MOE_INLINE uint32_t moe_f32_bits(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MOE_INLINE float moe_f32_from_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The exponent and mantissa fields of a non-negative finite value in a narrower type, as one integer. The caller
 * handles values past the type's largest. */
MOE_INLINE uint32_t moe_narrow_magnitude(float magnitude, uint32_t mantissa_bits, uint32_t bias)
{
    const uint32_t dropped = 23 - mantissa_bits;
    const uint32_t bits = moe_f32_bits(magnitude);
    const uint32_t least_normal = (128 - bias) << 23;
    /* Adding a number whose last place is the subnormal step makes the hardware do the rounding. */
    const uint32_t aligner = least_normal + (dropped << 23);
    const uint32_t subnormal = moe_f32_bits(magnitude + moe_f32_from_bits(aligner)) - aligner;
    const uint32_t half = (1U << (dropped - 1)) - 1 + (bits >> dropped & 1);
    const uint32_t normal = (bits - ((127 - bias) << 23) + half) >> dropped;
    const uint32_t is_subnormal = 0U - (uint32_t)(bits < least_normal); /* a mask, so that loops vectorize */
    return (subnormal & is_subnormal) | (normal & ~is_subnormal);
}

/* The inverse, for finite values. It makes no subnormal f32, which a host may have set the CPU to flush. */
MOE_INLINE float moe_widen_magnitude(uint32_t fields, uint32_t mantissa_bits, uint32_t bias)
{
    const float step = moe_f32_from_bits((128 - bias - mantissa_bits) << 23);
    const uint32_t subnormal = moe_f32_bits((float)(int32_t)fields * step);
    const uint32_t normal = (fields << (23 - mantissa_bits)) + ((127 - bias) << 23);
    const uint32_t is_subnormal = 0U - (uint32_t)(fields >> mantissa_bits == 0);
    return moe_f32_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal));
}

MOE_INLINE float moe_bf16_decode(uint16_t code)
{
    return moe_f32_from_bits((uint32_t)code << 16);
}

MOE_INLINE uint16_t moe_bf16_encode(float value)
{
    const uint32_t bits = moe_f32_bits(value);
    const int is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)(is_nan ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

MOE_INLINE float moe_f16_decode(uint16_t code)
{
    const uint32_t fields = code & 0x7fffU;
    const uint32_t not_finite = (0U - (uint32_t)(fields >= 0x7c00)) & 0x7f800000;
    return moe_f32_from_bits(moe_f32_bits(moe_widen_magnitude(fields, 10, 15)) | not_finite | (code & 0x8000U) << 16);
}

/* Overflows to infinity. */
MOE_INLINE uint16_t moe_f16_encode(float value)
{
    const uint32_t magnitude = moe_f32_bits(value) & 0x7fffffff;
    const uint32_t finite = moe_narrow_magnitude(moe_f32_from_bits(magnitude), 10, 15);
    const uint32_t fields = magnitude > 0x7f800000 ? 0x7e00 : MOE_MIN(finite, 0x7c00U);
    return (uint16_t)(fields | (moe_f32_bits(value) >> 16 & 0x8000));
}

MOE_INLINE float moe_fp8_e4m3_decode(uint8_t code)
{
    const uint32_t fields = code & 0x7fU;
    const uint32_t nan = (0U - (uint32_t)(fields == 0x7f)) & 0x7fc00000;
    return moe_f32_from_bits(moe_f32_bits(moe_widen_magnitude(fields, 3, 7)) | nan | (code & 0x80U) << 24);
}

/* Saturates at 448. */
MOE_INLINE uint8_t moe_fp8_e4m3_encode(float value)
{
    const uint32_t magnitude = moe_f32_bits(value) & 0x7fffffff;
    const uint32_t finite = moe_narrow_magnitude(moe_f32_from_bits(magnitude), 3, 7);
    const uint32_t fields = MOE_MIN(finite, 0x7eU) | (uint32_t)(magnitude > 0x7f800000);
    return (uint8_t)(fields | (moe_f32_bits(value) >> 24 & 0x80));
}

/* Reads the low four bits. */
MOE_INLINE float moe_fp4_e2m1_decode(uint8_t code)
{
    return moe_f32_from_bits(moe_f32_bits(moe_widen_magnitude(code & 7U, 1, 1)) | (code & 8U) << 28);
}

/* Saturates at 6. The type has no NaN, which saturates too. */
MOE_INLINE uint8_t moe_fp4_e2m1_encode(float value)
{
    const uint32_t fields = moe_narrow_magnitude(fabsf(value), 1, 1);
    return (uint8_t)(MOE_MIN(fields, 7U) | (moe_f32_bits(value) >> 28 & 8));
}

/* 255 is NaN. */
MOE_INLINE float moe_e8m0_decode(uint8_t code)
{
    return moe_f32_from_bits((uint32_t)code << 23 | (uint32_t)(code == 0 || code == 255) << 22);
}

/* For a power of two that the type holds. Zero gives the least, 2^-127. */
MOE_INLINE uint8_t moe_e8m0_encode(float power_of_two)
{
    return (uint8_t)(moe_f32_bits(power_of_two) >> 23);
}

/* The nearest value of a scale type. For MOE_E8M0, the power of two at or below the magnitude. */
MOE_INLINE float moe_round_to(moe_dtype type, float value)
{
    switch (type) {
    case MOE_BF16:
        return moe_bf16_decode(moe_bf16_encode(value));
    case MOE_F16:
        return moe_f16_decode(moe_f16_encode(value));
    case MOE_FP8_E4M3:
        return moe_fp8_e4m3_decode(moe_fp8_e4m3_encode(value));
    case MOE_E8M0:
        return moe_e8m0_decode(moe_e8m0_encode(value));
    default:
        return value;
    }
}

/* For MOE_F16 or MOE_BF16. */
MOE_INLINE float moe_half_decode(moe_dtype type, uint16_t code)
{
    return type == MOE_F16 ? moe_f16_decode(code) : moe_bf16_decode(code);
}

MOE_INLINE uint16_t moe_half_encode(moe_dtype type, float value)
{
    return type == MOE_F16 ? moe_f16_encode(value) : moe_bf16_encode(value);
}

/* Element `index` of an array of MOE_F32, MOE_F16 or MOE_BF16, at any alignment. */
MOE_INLINE float moe_load_float(moe_dtype type, const void *array, uint64_t index)
{
    if (type == MOE_F32) {
        float value = 0;
        memcpy(&value, (const char *)array + index * sizeof value, sizeof value);
        return value;
    }
    uint16_t code = 0;
    memcpy(&code, (const char *)array + index * sizeof code, sizeof code);
    return moe_half_decode(type, code);
}

MOE_INLINE void moe_store_float(moe_dtype type, void *array, uint64_t index, float value)
{
    if (type == MOE_F32) {
        memcpy((char *)array + index * sizeof value, &value, sizeof value);
        return;
    }
    const uint16_t code = moe_half_encode(type, value);
    memcpy((char *)array + index * sizeof code, &code, sizeof code);
}

/* decode(code) for column `col` of a canonical row. An integer comes with its offset, as does its zero point. */
MOE_INLINE float moe_decode_code(moe_dtype element, const void *row, uint64_t col)
{
    const uint8_t *bytes = (const uint8_t *)row;
    switch (element) {
    case MOE_INT4:
        return (float)moe_nibble(bytes, col);
    case MOE_INT8:
        return (float)bytes[col];
    case MOE_FP8_E4M3:
        return moe_fp8_e4m3_decode(bytes[col]);
    case MOE_FP4_E2M1:
        return moe_fp4_e2m1_decode(moe_nibble(bytes, col));
    default:
        return moe_load_float(element, row, col);
    }
}

#endif
