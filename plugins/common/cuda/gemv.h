/* A layer in two launches, for so few tokens that hardly any share an expert. There is no sort, since each warp reads
 * its own pair, and no separate sum, since a block of the second launch has all of a token's pairs.
 *
 * Row token * pairs + pair belongs to that pair. A block makes one unit, a few outputs of a tile of weights: of one row
 * in the first launch, and of one token in the second. Its warps divide the columns, and add up in a fixed order. */
#ifndef MOE_CUDA_GEMV_H
#define MOE_CUDA_GEMV_H

#include "common/cuda/pipeline.h"

enum {
    GEMV_MAX_TOKENS = 32,
    GEMV_MAX_WARPS = 32,
    GEMV_STATIC_BYTES = 256 /* of shared memory, which a kernel may have beside its stages */
};

/* When a kernel lets the next one start. Blocks that start early go wherever there is room first, which is uneven. */
typedef enum gemv_trigger {
    TRIGGER_AT_START,
    TRIGGER_AFTER_LOADS,
    TRIGGER_AT_END
} gemv_trigger;

typedef struct gemv_plan {
    routing routing;
    input_rows input;
    uint32_t tiles;
    uint32_t tile_units;
    uint32_t chunks;
    uint32_t stages;
    uint32_t warp_bytes; /* of shared memory */
    uint32_t sums_pairs; /* this is the second launch */
    uint32_t splits;     /* warps that share one row's columns */
    uint32_t split_chunks;
    uint32_t per_split; /* this and the next: 2^16 over the number, rounded up, since divisions are slow */
    uint32_t per_pair;
    uint32_t early_stages; /* that get their weights before the input is ready */
    uint32_t accumulate;
    gemv_trigger trigger;
} gemv_plan;

#endif
