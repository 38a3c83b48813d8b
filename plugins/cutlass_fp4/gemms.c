#include "cutlass_fp4/gemms.h"

#include <cuda.h>
#include <limits.h>

/* From gemm_blackwell.cu. The build defines FP4_SM100 and FP4_SM120 if it has them. */
extern const fp4_gemm fp4_gemm_sm100_nvfp4_few, fp4_gemm_sm100_nvfp4_many, fp4_gemm_sm100_mxfp4_few,
    fp4_gemm_sm100_mxfp4_many, fp4_gemm_sm100_mxfp8_few, fp4_gemm_sm100_mxfp8_many;
extern const fp4_gemm fp4_gemm_sm120_nvfp4_few, fp4_gemm_sm120_mxfp4_few, fp4_gemm_sm120_mxfp8_few;

fp4_gemm fp4_gemm_for(uint32_t arch, moe_block_kind kind, fp4_tile tile)
{
    static const struct {
        uint32_t family;
        moe_block_kind kind;
        const fp4_gemm *tiles[FP4_TILES];
    } built[] = {
#ifdef FP4_SM100
        {100, MOE_BLOCKS_NVFP4, {&fp4_gemm_sm100_nvfp4_few, &fp4_gemm_sm100_nvfp4_many}},
        {100, MOE_BLOCKS_MXFP4, {&fp4_gemm_sm100_mxfp4_few, &fp4_gemm_sm100_mxfp4_many}},
        {100, MOE_BLOCKS_MXFP8, {&fp4_gemm_sm100_mxfp8_few, &fp4_gemm_sm100_mxfp8_many}},
#endif
#ifdef FP4_SM120
        {120, MOE_BLOCKS_NVFP4, {&fp4_gemm_sm120_nvfp4_few, &fp4_gemm_sm120_nvfp4_few}},
        {120, MOE_BLOCKS_MXFP4, {&fp4_gemm_sm120_mxfp4_few, &fp4_gemm_sm120_mxfp4_few}},
        {120, MOE_BLOCKS_MXFP8, {&fp4_gemm_sm120_mxfp8_few, &fp4_gemm_sm120_mxfp8_few}},
#endif
        {0}};

    for (size_t i = 0; built[i].family; i++) {
        if (built[i].family == fp4_family(arch) && built[i].kind == kind)
            return *built[i].tiles[tile];
    }
    return arch == 90 ? fp4_hopper_gemm(kind) : (fp4_gemm){0};
}

/* ---- Launching ---- */

static _Thread_local cuda_queue *planning;

/* gemm_blackwell.cu calls this in place of cuTensorMapEncodeTiled, with the same arguments. */
__typeof__(cuTensorMapEncodeTiled) fp4_encode_tensor_map;

CUresult fp4_encode_tensor_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                               const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                               const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                               CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    __typeof__(cuTensorMapEncodeTiled) *encode = cuda_driver_function(planning, "cuTensorMapEncodeTiled", 12000);
    if (!encode || encode(map, type, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill) !=
                       CUDA_SUCCESS)
        CUDA_TRY(planning, cudaErrorInvalidValue);
    /* Some drivers set this bit, which holds only for a tensor whose first 128 KiB are contiguous. The kernels point
     * these descriptors at groups of any size. */
    map->opaque[1] &= ~(UINT64_C(1) << 21);
    return CUDA_SUCCESS;
}

/* CUTLASS 4.3 would link to the driver to ask whether to clear that bit. The answer is that it need not. */
__typeof__(cuDriverGetVersion) fp4_driver_version;

CUresult fp4_driver_version(int *version)
{
    *version = INT_MAX;
    return CUDA_SUCCESS;
}

void fp4_gemm_launch(cuda_queue *queue, const fp4_gemm *gemm, const fp4_gemm_args *args)
{
    fp4_launch launch;
    planning = queue;
    gemm->plan(args, &launch);
    planning = NULL;

    const cudaLaunchAttribute cluster = cuda_clusters_of(gemm->cluster);
    const cuda_shape shape = {
        {launch.blocks[0], launch.blocks[1], launch.blocks[2]}, gemm->threads, gemm->shared_bytes};
    cuda_launch_with(queue, gemm->kernel, shape, gemm->cluster > 1 ? &cluster : NULL, launch.argument);
}
