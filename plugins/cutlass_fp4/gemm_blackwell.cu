// The build compiles this file for FP4_ARCH 120, and for FP4_ARCH 100 with each FP4_TILE (few or many). The GEMMs of
// one such build share many of their template instances, which are what takes the time.
#include "cutlass_fp4/gemm_blackwell.cuh"

#define FP4_EACH_KIND(arch, tile)                                                                                      \
    FP4_INSTANCE(arch, nvfp4, tile) FP4_INSTANCE(arch, mxfp4, tile) FP4_INSTANCE(arch, mxfp8, tile)

#if FP4_ARCH == 100
FP4_EACH_KIND(sm100, FP4_TILE)
#else
FP4_EACH_KIND(sm120, few)
#endif
