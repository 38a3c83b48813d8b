/* One rank's share of a layer. */
#ifndef MOE_NCCL_LAYER_H
#define MOE_NCCL_LAYER_H

#include "base/error.h"
#include "moe/nccl.h"
#include "rows.h"

#include <nccl.h>

struct moe_nccl_layer {
    ncclComm_t communicator;
    rows_shape shape;
    moe_layer *shard;  /* with an all-to-all, the routed experts alone */
    uint32_t sum_size; /* of the rows that the ranks add before a norm; 0 if there is none */
    /* The rest is for an all-to-all. */
    moe_layer *home;     /* what runs on a token's own rank; NULL with an all-reduce */
    uint32_t max_tokens; /* of one rank */
    uint32_t pass_rows;  /* the most that `shard` takes at once */
};

static inline moe_status nccl_check(ncclResult_t result, const char *doing, moe_error *error)
{
    if (result == ncclSuccess)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_DEVICE, "%s: %s (NCCL error %d)", doing, ncclGetErrorString(result), (int)result);
}

uint64_t all_to_all_workspace_bytes(const moe_nccl_layer *layer, uint32_t num_tokens);
moe_status all_to_all_run(const moe_nccl_layer *layer, const moe_run_args *args, moe_error *error);

#endif
