/* The fused SiLU-mul-quantize kernel, as the host launches it. */
#ifndef MOE_CUDA_FP8_SILU_KERNEL_H
#define MOE_CUDA_FP8_SILU_KERNEL_H

#include "moe/ops.h"

MOE_BEGIN_DECLS

enum {
    SILU_THREADS = 128,
    SILU_THREAD_VALUES = 8
};

typedef struct silu_args {
    const uint16_t *input;
    uint8_t *codes;
    void *scales;
    uint32_t tokens;
    moe_silu_quantize_config config;
} silu_args;

/* The grid needs a thread for every SILU_THREAD_VALUES values of every scale, those of the padding included. */
const void *silu_kernel(const moe_silu_quantize_config *config);

MOE_END_DECLS

#endif
