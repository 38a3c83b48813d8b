/* Choosing and launching a grouped GEMM. */
#ifndef MOE_FP4_GEMMS_H
#define MOE_FP4_GEMMS_H

#include "common/cuda/launch.h"
#include "cutlass_fp4/kernels.h"

typedef enum fp4_tile {
    FP4_FEW_ROWS,
    FP4_MANY_ROWS,
    FP4_TILES
} fp4_tile;

/* 100 or 120 for a Blackwell whose family has our GEMMs, such as sm_103 or sm_121; otherwise 0. sm_101 is Thor's old
 * name, and a family of its own. */
static inline uint32_t fp4_family(uint32_t arch)
{
    return (arch / 10 == 10 && arch != 101) || arch / 10 == 12 ? arch / 10 * 10 : 0;
}

/* Its kernel is NULL if this build has none for the architecture, which is 100 for sm_100. */
fp4_gemm fp4_gemm_for(uint32_t arch, moe_block_kind kind, fp4_tile tile);

void fp4_gemm_launch(cuda_queue *queue, const fp4_gemm *gemm, const fp4_gemm_args *args);

#endif
