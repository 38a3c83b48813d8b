/* Kernels that do nothing but read, and nothing but multiply: the ceilings that benchmarks are held against. */
#ifndef MOE_CUDA_RATES_H
#define MOE_CUDA_RATES_H

#include "moe/base.h"

MOE_BEGIN_DECLS

enum {
    RATES_THREADS = 256,
    /* Operations in one round of one warp of the multiplying kernel: 8 products of 16 x 128 x 16. */
    RATES_WARP_OPERATIONS = 8 * 2 * 16 * 128 * 16
};

typedef struct rates_args {
    void *memory;
    uint64_t count; /* 16-byte pieces to read, a multiple of 4 x the threads; or rounds to multiply */
} rates_args;

const void *rates_read_kernel(void);
const void *rates_multiply_kernel(void);

MOE_END_DECLS

#endif
