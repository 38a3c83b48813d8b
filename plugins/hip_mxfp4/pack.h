/* From canonical weights to the packed layout of kernels/abi.h. */
#ifndef MOE_HIP_PACK_H
#define MOE_HIP_PACK_H

#include "gemm.h"

/* Where a GEMM's rows come from: the op's matrices, or else the two arrays. */
typedef struct rocm_weights {
    moe_source *source;
    moe_role roles[2];   /* of a panel's two fragments: gate and up, or one role twice */
    const float *values; /* [rows][cols], for one expert with 16-bit weights */
    const float *bias;   /* [rows] */
} rocm_weights;

/* The device memory that rocm_pack takes. */
uint64_t rocm_packed_bytes(const rocm_gemm *gemm);

/* Fills in gemm->matrix. It works in pieces of a few megabytes on the host, and needs no other device memory. */
moe_status rocm_pack(rocm_gemm *gemm, const rocm_arch *arch, const rocm_weights *weights, moe_error *error);

#endif
