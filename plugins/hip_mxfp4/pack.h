/* From one expert's canonical weights to the packed layout of kernels/abi.h. A tile is a panel. */
#ifndef MOE_HIP_PACK_H
#define MOE_HIP_PACK_H

#include "gemm.h"

moe_packer rocm_packer(const rocm_gemm *gemm);

/* Has the core fill the slots, and points gemm->matrix at them. */
moe_status rocm_load(rocm_gemm *gemm, moe_source *source, moe_error *error);

#endif
