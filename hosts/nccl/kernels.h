/* The kernels behind rows.h. Each takes a rows_job, and blocks of ROWS_THREADS. */
#ifndef MOE_NCCL_KERNELS_H
#define MOE_NCCL_KERNELS_H

#include "rows.h"

MOE_BEGIN_DECLS

enum {
    ROWS_THREADS = 256
};

/* A block for each rank. */
const void *rows_place_kernel(void);

/* A block for each token. */
const void *rows_copy_kernel(const rows_shape *shape);
const void *rows_add_kernel(const rows_shape *shape);

MOE_END_DECLS

#endif
