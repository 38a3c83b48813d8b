// The grouped GEMMs of block types for bf16 activations.
#include "cuda_marlin/block_gemm.cuh"

const void *block_gemm_kernel_bf16(variant v, int prefill)
{
    return block_gemm_kernel_of<bf16>(v, prefill);
}
