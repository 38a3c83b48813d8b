// The grouped GEMMs for bf16 activations. Each type has its own file so that they compile side by side.
#include "cuda_marlin/gemm.cuh"

const void *gemm_kernel_bf16(variant v, int prefill)
{
    return gemm_kernel_of<bf16>(v, prefill);
}
