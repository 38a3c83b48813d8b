// The grouped GEMMs for fp16 activations. Each type has its own file so that they compile side by side.
#include "cuda_marlin/gemm.cuh"

const void *gemm_kernel_fp16(variant v, int prefill)
{
    return gemm_kernel_of<fp16>(v, prefill);
}
