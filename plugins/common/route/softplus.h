/* The softplus of MOE_SCORE_SQRT_SOFTPLUS, in what C, CUDA, HIP and OpenCL C have in common. It calls nothing, since
 * ROCm's kernels have no math library. Define ROUTE_FUNCTION first, as what declares an inline function. */
#ifndef MOE_ROUTE_SOFTPLUS_H
#define MOE_ROUTE_SOFTPLUS_H

/* log(1 + exp(z)), given `decay`, which is exp(-|z|). It is max(z, 0) + 2 * atanh(s), where s = decay / (2 + decay) is
 * at most a third. So eight terms of atanh's series leave a relative error of 2e-9, however small the result. */
ROUTE_FUNCTION float softplus(float z, float decay)
{
    const float s = decay / (2 + decay), q = s * s;
    const float tail = 1.0F / 9 + q * (1.0F / 11 + q * (1.0F / 13 + q * (1.0F / 15)));
    return (z > 0 ? z : 0) + 2 * s * (1 + q * (1.0F / 3 + q * (1.0F / 5 + q * (1.0F / 7 + q * tail))));
}

#endif
