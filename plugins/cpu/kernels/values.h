/* What happens to activations between the matrices: conversion, encoding, the activation function, the weighted sum. */
#ifndef MOE_CPU_VALUES_H
#define MOE_CPU_VALUES_H

#include "vector.h"

static void widen(moe_dtype type, const void *from, float *to, uint32_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        store(to + i, load_as_float(type, from, i));
}

INLINE vi round_to_bf16(vf values)
{
    const vu bits = (vu)values;
    const vi is_nan = (vi)(bits & 0x7fffffff) > 0x7f800000;
    return (vi)((vu)choose(is_nan, (vf)(bits | 0x400000), (vf)(bits + 0x7fff + (bits >> 16 & 1))) >> 16);
}

static void narrow(moe_dtype type, const float *from, void *to, uint32_t count)
{
    uint8_t *bytes = to;
    for (size_t i = 0; i < count; i += LANES) {
        if (type == MOE_BF16)
            store_16(bytes + i * 2, round_to_bf16(load(from + i)));
        else if (type == MOE_F16)
            store_f16(bytes + i * 2, load(from + i));
        else
            store(bytes + i * 4, load(from + i));
    }
}

/* Magnitudes are compared as integers, where NaN and infinity come out on top. They then spoil the scale, and with it
 * every sum of that token, as they would in floating point. */
INLINE float largest_magnitude(const float *values, uint32_t count)
{
    vi largest = (vi)splat(0x1p-100F); /* keeps the scale normal and its inverse finite */
    UNROLL
    for (size_t i = 0; i < count; i += LANES)
        largest = larger(largest, (vi)load(values + i) & 0x7fffffff);
    return moe_f32_from_bits((uint32_t)largest_lane(largest));
}

INLINE void encode_block(cpu_input_type type, uint32_t block_cols, int32_t code_offset, const float *values,
                         cpu_record *record)
{
    const float limit = type == CPU_INPUT_INT8 ? 127 : 127 * 256 + 127; /* the most that two signed bytes make */
    const float largest = largest_magnitude(values, block_cols);
    const vf inverse = splat(limit / largest);
    vi sum = {0};
    UNROLL
    for (size_t i = 0; i < block_cols; i += LANES) {
        /* Sign extension changes only what a NaN rounded to, which could otherwise overflow the sums. */
        const vi rounded = (vi)((vu)round_to_int(load(values + i) * inverse) << 16) >> 16;
        sum += rounded;
        if (type == CPU_INPUT_INT16)
            store_16(record->values + i * 2, rounded);
        else
            store_8(record->values + i, rounded);
        if (type == CPU_INPUT_SPLIT16)
            store_8(record->values + block_cols + i, (rounded + 128) >> 8);
    }
    for (size_t i = 0; type == CPU_INPUT_INT16 && i < block_cols; i += 4) {
        uint32_t middle = 0;
        memcpy(&middle, record->values + i * 2 + 2, sizeof middle);
        middle = middle << 16 | middle >> 16;
        memcpy(record->values + i * 2 + 2, &middle, sizeof middle);
    }
    record->scale = largest * (1 / limit);
    record->correction = -code_offset * sum_lanes(sum);
}

INLINE void encode_integers(cpu_input_type type, const cpu_encoding *encoding, const float *values, uint32_t count,
                            uint8_t *records, uint64_t stride)
{
    const int32_t code_offset = encoding->code_offset;
    if (encoding->block_cols == 16) {
        for (size_t i = 0; i < count; i += 16, records += stride)
            encode_block(type, 16, code_offset, values + i, (cpu_record *)records);
    } else {
        for (size_t i = 0; i < count; i += 32, records += stride)
            encode_block(type, 32, code_offset, values + i, (cpu_record *)records);
    }
}

static void encode(const cpu_encoding *encoding, const float *values, uint32_t count, uint8_t *records, uint64_t stride)
{
    switch (encoding->type) {
    case CPU_INPUT_F32:
        for (size_t i = 0; i < count; i += 16, records += stride)
            memcpy(records, values + i, CPU_FLOAT_RECORD_BYTES);
        break;
    case CPU_INPUT_BF16:
        for (size_t i = 0; i < count; i += 32, records += stride)
            narrow(MOE_BF16, values + i, records, 32);
        break;
    case CPU_INPUT_INT8:
        encode_integers(CPU_INPUT_INT8, encoding, values, count, records, stride);
        break;
    case CPU_INPUT_SPLIT16:
        encode_integers(CPU_INPUT_SPLIT16, encoding, values, count, records, stride);
        break;
    case CPU_INPUT_INT16:
        encode_integers(CPU_INPUT_INT16, encoding, values, count, records, stride);
        break;
    }
}

/* Both let a NaN through. */
INLINE vf at_most(vf values, float limit)
{
    return choose(values > limit, splat(limit), values);
}

INLINE vf at_least(vf values, float limit)
{
    return choose(values < limit, splat(limit), values);
}

/* e^x to 3e-7, as 2^n e^r with the series of e^r. It overflows to infinity near 88.4, and is 0 below -87.7. */
INLINE vf exponential(vf x)
{
    x = at_least(at_most(x, 88.5F), -88.0F);
    const vi n = round_to_int(x * (float)M_LOG2E);
    /* The first part of ln 2 has so few bits that its product with n is exact. */
    const vf r = fused(to_float(n), splat(-0x1.7f7d1cp-20F), fused(to_float(n), splat(-0x1.62e4p-1F), x));
    static const float inverse_factorials[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
    vf series = splat(1.0F / 720);
    UNROLL
    for (size_t i = 0; i < MOE_COUNT_OF(inverse_factorials); i++)
        series = fused(series, r, splat(inverse_factorials[i]));
    return series * (vf)(((vu)n + 127) << 23);
}

/* The normal distribution's integral, to 1e-7: formula 7.1.26 of Abramowitz and Stegun for erfc. */
INLINE vf normal_integral(vf x)
{
    static const float terms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
    const vf z = (vf)((vi)x & 0x7fffffff) * (float)M_SQRT1_2;
    const vf t = 1.0F / fused(z, splat(0.3275911F), splat(1));
    vf series = splat(1.061405429F);
    UNROLL
    for (size_t i = 0; i < MOE_COUNT_OF(terms); i++)
        series = fused(series, t, splat(terms[i]));
    const vf tail = 0.5F * series * t * exponential(-z * z);
    return choose(x < 0, tail, 1.0F - tail);
}

INLINE vf apply_function(moe_function function, float alpha, vf x)
{
    if (function == MOE_RELU2)
        return at_least(x, 0) * at_least(x, 0);
    if (function == MOE_GELU)
        return x * normal_integral(x);
    /* (1 + tanh(u)) / 2 is sigmoid(2 u). */
    const vf argument = function == MOE_SILU ? alpha * x : (float)(M_2_SQRTPI * M_SQRT2) * (x + 0.044715F * x * x * x);
    return x / (1.0F + exponential(-argument));
}

static void activate(const moe_activation *activation, const float *gate, float *up, uint32_t count)
{
    const moe_activation kind = *activation;
    const float limit = kind.limit != 0 ? kind.limit : INFINITY;
    for (size_t i = 0; i < count; i += LANES) {
        vf result = apply_function(kind.function, kind.alpha, at_most(load((gate ? gate : up) + i), limit));
        if (gate)
            result *= at_least(at_most(load(up + i), limit), -limit) + kind.up_offset;
        store(up + i, result);
    }
}

static void add_scaled(float *totals, float weight, const float *values, uint64_t stride, uint32_t count)
{
    for (size_t i = 0; i < count; i += CPU_PANEL_ROWS, values += stride) {
        UNROLL
        for (size_t row = 0; row < CPU_PANEL_ROWS; row += LANES)
            store(totals + i + row, fused(load(values + row), splat(weight), load(totals + i + row)));
    }
}

#endif
