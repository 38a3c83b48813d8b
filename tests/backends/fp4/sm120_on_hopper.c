/* The linker puts these in place of the plugin's own, so that on Hopper every batch takes the GEMMs of
 * sm120_on_hopper.cu. */
#include "cutlass_fp4/few_tokens.h"

#include <cuda.h>

extern const fp4_gemm fp4_gemm_hopper_nvfp4_few, fp4_gemm_hopper_mxfp4_few, fp4_gemm_hopper_mxfp8_few;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(fp4_hopper_gemm) __wrap_fp4_hopper_gemm;
__typeof__(fp4_prefers_gemv) __wrap_fp4_prefers_gemv;
__typeof__(cuTensorMapEncodeTiled) __wrap_fp4_encode_tensor_map, __real_fp4_encode_tensor_map;

fp4_gemm __wrap_fp4_hopper_gemm(moe_block_kind kind)
{
    if (kind == MOE_BLOCKS_NVFP4)
        return fp4_gemm_hopper_nvfp4_few;
    return kind == MOE_BLOCKS_MXFP4 ? fp4_gemm_hopper_mxfp4_few : fp4_gemm_hopper_mxfp8_few;
}

bool __wrap_fp4_prefers_gemv(const fp4_experts *e, uint32_t tokens)
{
    (void)e, (void)tokens;
    return false;
}

/* 4-bit elements become bytes. Those that Blackwell would spread out stay packed, and so cannot be swizzled. */
CUresult __wrap_fp4_encode_tensor_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                      const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                      const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                      CUtensorMapFloatOOBfill fill)
{
    const bool spread = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
    if (!spread && type != CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B)
        return __real_fp4_encode_tensor_map(map, type, rank, address, sizes, strides, box, steps, interleave, swizzle,
                                            promotion, fill);
    const cuuint64_t byte_sizes[] = {sizes[0] / 2, sizes[1]};
    const cuuint32_t byte_box[] = {box[0] / 2, box[1]};
    /* load_bytes knows codes by their two dimensions, so the driver is made to refuse any others. */
    return __real_fp4_encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, rank == 2 ? rank : 0, address, byte_sizes,
                                        strides, byte_box, steps, interleave,
                                        spread ? CU_TENSOR_MAP_SWIZZLE_NONE : swizzle, promotion, fill);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
