// The grouped GEMMs of block types for fp16 activations.
#include "cuda_marlin/block_gemm.cuh"

const void *block_gemm_kernel_fp16(variant v, int prefill)
{
    return block_gemm_kernel_of<fp16>(v, prefill);
}
