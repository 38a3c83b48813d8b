/* SiLU, the tanh GELU, and gpt-oss's and Step's activations as one formula, so that an epilogue needs no branch for
 * them:
 *
 *     g = min(gate, gate_limit)   g * sigmoid(g * (alpha + cubic * g * g)) * (clamp(up, -limit, limit) + up_offset)
 *
 * SiTU has a formula of its own. */
#ifndef MOE_CUDA_GLU_H
#define MOE_CUDA_GLU_H

#include <math.h>

#include "common/soft_cap.h"
#include "moe/config.h"

typedef struct glu_args {
    float alpha, cubic, gate_limit, limit, up_offset;
    /* SiTU's limits are where its caps become flat. These are the caps' reciprocals, or 0 where there is none. */
    float per_gate_cap, per_up_cap;
    int is_situ;
} glu_args;

static inline int has_glu_form(moe_function function)
{
    return function == MOE_SILU || function == MOE_GELU_TANH || function == MOE_SITU;
}

/* The gate at which SiLU reaches a positive limit. It rises wherever it is positive, so to clamp the gate there is to
 * clamp its result. This is Newton's method for g = limit * (1 + exp(-alpha * g)), which closes in from below. */
static inline float silu_reaches(double alpha, double limit)
{
    double gate = limit;
    for (int step = 0; step < 4; step++) { /* the error starts under 0.3 / alpha, and each step squares it */
        const double excess = limit * exp(-alpha * gate);
        gate += (limit + excess - gate) / (1 + alpha * excess);
    }
    return (float)gate;
}

static inline glu_args glu_of(const moe_activation *a)
{
    const float tanh_alpha = 1.59576912F; /* twice the square root of 2 / pi */
    const float limit = a->limit > 0 ? a->limit : INFINITY;
    glu_args glu = {a->alpha, 0, limit, limit, a->up_offset, 0, 0, a->function == MOE_SITU};
    if (a->flags & MOE_ACTIVATION_LIMIT_AFTER)
        glu.gate_limit = silu_reaches(a->alpha, limit);
    if (a->gate_cap > 0) {
        glu.gate_limit = TANH_REACH * a->gate_cap;
        glu.per_gate_cap = 1 / a->gate_cap;
    }
    if (a->up_cap > 0) {
        glu.limit = TANH_REACH * a->up_cap;
        glu.per_up_cap = 1 / a->up_cap;
    }
    if (a->function == MOE_GELU_TANH) {
        glu.alpha = tanh_alpha;
        glu.cubic = 0.044715F * tanh_alpha;
    }
    return glu;
}

#ifdef __CUDACC__
#include "common/cuda/ptx.cuh"

/* v * sigmoid(z). It stays finite for any finite v: an exponential that overflows gives 0. */
MOE_DEVICE float times_sigmoid(float v, float z)
{
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -1.44269504F));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return v * inverse;
}

/* Unlike fminf and fmaxf, these two pass a NaN on. */
MOE_DEVICE float at_most(float v, float limit)
{
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
    return v;
}

MOE_DEVICE float at_least(float v, float limit)
{
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(v) : "f"(limit));
    return v;
}

MOE_DEVICE float glu_gate(const glu_args &a, float gate)
{
    const float g = at_most(gate, a.gate_limit);
    return times_sigmoid(g, g * (a.alpha + a.cubic * g * g));
}

MOE_DEVICE float glu_up(const glu_args &a, float up)
{
    return at_least(at_most(up, a.limit), -a.limit) + a.up_offset;
}

/* soft_cap(v) / divisor, with one reciprocal. */
MOE_DEVICE float capped_over(float v, float limit, float per_cap, float divisor)
{
    v = at_least(at_most(v, limit), -limit);
    const float x = v * per_cap, q = x * x;
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor * TANH_DENOMINATOR(q)));
    return v * TANH_NUMERATOR(q) * inverse;
}

MOE_DEVICE float situ_gate(const glu_args &a, float gate)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(gate * -1.44269504F));
    return capped_over(gate, a.gate_limit, a.per_gate_cap, 1 + power);
}

MOE_DEVICE float situ_up(const glu_args &a, float up)
{
    return capped_over(up, a.limit, a.per_up_cap, 1);
}

MOE_DEVICE float situ(const glu_args &a, float gate, float up)
{
    return situ_gate(a, gate) * situ_up(a, up);
}

/* Any gated activation that has_glu_form. A loop that is unrolled should test is_situ outside. */
MOE_DEVICE float gated_activation(const glu_args &a, float gate, float up)
{
    return a.is_situ ? situ(a, gate, up) : glu_gate(a, gate) * glu_up(a, up);
}

MOE_DEVICE float square_relu(const glu_args &a, float v)
{
    const float positive = at_least(at_most(v, a.limit), 0);
    return positive * positive;
}
#endif

#endif
