/* The soft cap, cap * tanh(v / cap), in what C, CUDA, HIP and OpenCL C have in common.
 *
 * With q = x * x, tanh(x) is x * TANH_NUMERATOR(q) / TANH_DENOMINATOR(q) up to |x| = TANH_REACH, past which it is 1 to
 * within 3e-7. The coefficients minimize the largest relative error, which in f32 is 4e-7. A quotient of exponentials
 * would cancel near 0, and the GPUs' own tanh has only 11 bits, which would decide some codes of a quantized
 * activation. They are macros so that they also take vectors. */
#ifndef MOE_SOFT_CAP_H
#define MOE_SOFT_CAP_H

#define TANH_REACH 8.0F
#define TANH_NUMERATOR(q) (1.0F + (q) * (0.129303574F + (q) * (2.95581056e-3F + 1.14751438e-5F * (q))))
#define TANH_DENOMINATOR(q)                                                                                            \
    (1.0F + (q) * (0.462636116F + (q) * (2.38357971e-2F + (q) * (2.39315326e-4F + 2.47324212e-7F * (q)))))

#ifdef __CUDACC__ /* where the exact quotient is a subroutine, whose call costs registers */
#define SOFT_CAP_DIVIDE __fdividef
#else
#define SOFT_CAP_DIVIDE(a, b) ((a) / (b))
#endif

/* A cap of 0 is none. A NaN stays a NaN. */
#if defined(__HIP__) || defined(__CUDACC__)
__attribute__((device))
#endif
static inline __attribute__((always_inline)) float
soft_cap(float v, float cap)
{
    if (cap == 0)
        return v;
    const float reach = TANH_REACH * cap;
    v = v > reach ? reach : v;
    v = v < -reach ? -reach : v;
    const float x = SOFT_CAP_DIVIDE(v, cap), q = x * x;
    return SOFT_CAP_DIVIDE(v * TANH_NUMERATOR(q), TANH_DENOMINATOR(q));
}

#endif
