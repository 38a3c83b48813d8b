/* A kernel that is never launched. The driver reports sm_90a as plain sm_90, so its launch bounds tell them apart. */
#ifndef MOE_CUDA_MARKER_H
#define MOE_CUDA_MARKER_H

#include "moe/base.h"

MOE_BEGIN_DECLS

enum {
    MARKER_PLAIN_THREADS = 32,
    MARKER_WGMMA_THREADS = 64
};

const void *marker_kernel(void);

MOE_END_DECLS

#endif
