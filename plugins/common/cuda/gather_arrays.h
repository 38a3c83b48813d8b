/* The kernel behind moe_device_table.gather. */
#ifndef MOE_CUDA_GATHER_ARRAYS_H
#define MOE_CUDA_GATHER_ARRAYS_H

#include "moe/plugin.h"

MOE_BEGIN_DECLS

enum {
    GATHER_THREADS = 256,
    GATHER_PIECE_BYTES = 32, /* of codes, for each thread: a sector, so that a transpose writes whole ones */
    GATHER_PIECE_VALUES = 8  /* of any other kind */
};

/* Launch with blocks x gathers. Any number of blocks does all the work. */
typedef struct gather_arrays_args {
    const moe_gather *list;
    uint32_t *flawed;
} gather_arrays_args;

/* Along a row of the result: a piece for each thread. */
MOE_INLINE uint32_t gather_row_items(const moe_gather *gather)
{
    return gather->kind == MOE_GATHER_CODES ? (uint32_t)(gather->to_stride_bytes / GATHER_PIECE_BYTES)
                                            : (gather->cols.padded + GATHER_PIECE_VALUES - 1) / GATHER_PIECE_VALUES;
}

const void *gather_arrays_kernel(void);

MOE_END_DECLS

#endif
