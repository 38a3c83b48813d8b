/* What happens to activations between the matrices: conversion, the activation function, the weighted sum. */
#ifndef MOE_CPU_VALUES_H
#define MOE_CPU_VALUES_H

#include "common/soft_cap.h"
#include "vector.h"

INLINE void widen_type(moe_dtype type, const void *from, float *to, uint32_t count)
{
    for (size_t i = 0; i < count; i += CPU_PANEL_ROWS) {
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            store(to + i + v * LANES, load_as_float(type, from, i + v * LANES));
    }
}

static void widen(moe_dtype type, const void *from, float *to, uint32_t count)
{
    if (type == MOE_BF16)
        widen_type(MOE_BF16, from, to, count);
    else if (type == MOE_F16)
        widen_type(MOE_F16, from, to, count);
    else
        widen_type(MOE_F32, from, to, count);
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

INLINE vf cap_softly(vf values, float cap)
{
    if (cap == 0)
        return values;
    values = at_least(at_most(values, TANH_REACH * cap), -TANH_REACH * cap);
    const vf x = values * (1 / cap), q = x * x;
    return values * TANH_NUMERATOR(q) / TANH_DENOMINATOR(q);
}

static void activate_situ(float gate_cap, float up_cap, const float *gate, float *up, uint32_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        const vf g = load(gate + i);
        store(up + i, cap_softly(g, gate_cap) / (1.0F + exponential(-g)) * cap_softly(load(up + i), up_cap));
    }
}

static void activate(const moe_activation *activation, const float *gate, float *up, uint32_t count)
{
    const moe_activation kind = *activation;
    if (kind.function == MOE_SITU) {
        activate_situ(kind.gate_cap, kind.up_cap, gate, up, count);
        return;
    }
    const float limit = kind.limit != 0 ? kind.limit : INFINITY;
    const int limits_after = (kind.flags & MOE_ACTIVATION_LIMIT_AFTER) != 0;
    const float first_limit = limits_after ? INFINITY : limit;
    for (size_t i = 0; i < count; i += LANES) {
        vf result = apply_function(kind.function, kind.alpha, at_most(load((gate ? gate : up) + i), first_limit));
        if (limits_after)
            result = at_most(result, limit);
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
