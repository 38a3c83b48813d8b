/* SiLU, the tanh GELU and gpt-oss's activation as one formula, so that an epilogue needs no branch for them:
 *
 *     g = min(gate, limit)        g * sigmoid(g * (alpha + cubic * g * g)) * (clamp(up, -limit, limit) + up_offset) */
#ifndef MOE_CUDA_GLU_H
#define MOE_CUDA_GLU_H

#include <math.h>

#include "moe/config.h"

typedef struct glu_args {
    float alpha, cubic, limit, up_offset;
} glu_args;

static inline int has_glu_form(moe_function function)
{
    return function == MOE_SILU || function == MOE_GELU_TANH;
}

static inline glu_args glu_of(const moe_activation *a)
{
    const float tanh_alpha = 1.59576912F; /* twice the square root of 2 / pi */
    glu_args glu = {a->alpha, 0, a->limit > 0 ? a->limit : INFINITY, a->up_offset};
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
    const float g = at_most(gate, a.limit);
    return times_sigmoid(g, g * (a.alpha + a.cubic * g * g));
}

MOE_DEVICE float glu_up(const glu_args &a, float up)
{
    return at_least(at_most(up, a.limit), -a.limit) + a.up_offset;
}

MOE_DEVICE float square_relu(const glu_args &a, float v)
{
    const float positive = at_least(at_most(v, a.limit), 0);
    return positive * positive;
}
#endif

#endif
