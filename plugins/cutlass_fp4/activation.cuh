// Every activation function but SiTU, on a thread's values of `gate`, or of `up` if there is no gate.
#pragma once

#include "cutlass_fp4/kernels.h"

MOE_DEVICE float gelu(const glu_args &a, float v)
{
    const float g = at_most(v, a.limit);
    return g / 2 * erfcf(-g * static_cast<float>(M_SQRT1_2));
}

template <int Count>
MOE_DEVICE void apply_function(float (&v)[Count], moe_function function, const glu_args &glu)
{
    const auto each = [&](auto apply) {
#pragma unroll
        for (int i = 0; i < Count; i++)
            v[i] = apply(v[i]);
    };
    if (function == MOE_RELU2)
        each([&](float x) { return square_relu(glu, x); });
    else if (function == MOE_GELU)
        each([&](float x) { return gelu(glu, x); });
    else
        each([&](float x) { return glu_gate(glu, x); });
}
