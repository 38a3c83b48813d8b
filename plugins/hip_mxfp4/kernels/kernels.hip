// One code object: every kernel that abi.h lists for the architecture.
#include "kernels/gemm_decode.hpp"
#include "kernels/gemm_prefill.hpp"
#include "kernels/rates.hpp"
#include "kernels/rows.hpp"
#include "kernels/select.hpp"
#include "kernels/weights_fp4.hpp"
#include "kernels/weights_grouped.hpp"

ROCM_KERNELS_COMMON(GCN_KERNEL)
#if GCN_FP8
ROCM_KERNELS_FP8(GCN_KERNEL)
#endif
#if GCN_CDNA4
ROCM_KERNELS_CDNA4(GCN_KERNEL)
#endif
