/* One layer over several NVIDIA GPUs, on the host's NCCL communicator. It is a library of its own, libmoe_nccl, which
 * calls the NCCL that the host links and brings none. docs/scaling.md compares the two exchanges.
 *
 * Each rank has a process or a thread to itself, and all ranks run their layers in the same order. A run uses the
 * communicator, so no other thread may do so meanwhile, and the run must not lie between the host's ncclGroupStart and
 * ncclGroupEnd, which would hold back what it waits for. If a rank fails the others wait for it, until the host aborts
 * the communicator. Errors of the network come later, through the host's ncclCommGetAsyncError. */
#ifndef MOE_NCCL_H
#define MOE_NCCL_H

#include "moe/moe.h"

MOE_BEGIN_DECLS

struct ncclComm; /* what an ncclComm_t points to */

typedef struct moe_nccl_layer moe_nccl_layer;

typedef enum moe_nccl_exchange {
    /* Every rank passes the same tokens and receives the whole output. A run only queues work, so it can be captured
     * in a graph. */
    MOE_NCCL_ALL_REDUCE = 0,
    /* Each rank passes its own tokens, perhaps none, and receives their output. A token goes once to each rank that has
     * one of its experts; every rank holds the router and the shared expert whole. A run waits once for the stream, to
     * learn how many tokens will arrive, so it cannot be captured. config->max_tokens must be set, alike on all ranks.
     */
    MOE_NCCL_ALL_TO_ALL = 1
} moe_nccl_exchange;

typedef struct moe_nccl_options {
    uint32_t struct_size;
    moe_nccl_exchange exchange;
    /* A blocking communicator of tp_size x ep_size ranks, in which this is rank ep_rank * tp_size + tp_rank, on the
     * layer's device. It must outlive the layer. */
    struct ncclComm *communicator;
    const char *backend;                /* as for moe_plan_create */
    const moe_prepare_options *prepare; /* as for moe_layer_prepare */
} moe_nccl_options;

/* Plans and prepares the shard that the config's ranks name. It reads no other, and does not communicate. */
MOE_API moe_status moe_nccl_layer_prepare(moe_device *device, const moe_layer_config *config,
                                          const moe_weights *weights, const moe_nccl_options *options,
                                          moe_nccl_layer **layer, moe_error *error);

/* Accepts NULL. No queued run may still use the layer. */
MOE_API void moe_nccl_layer_free(moe_nccl_layer *layer);

/* The workspace that serves every run in which this rank passes up to `num_tokens` tokens. With MOE_NCCL_ALL_TO_ALL it
 * has room for all that the other ranks may send, so it is not 0 even for no tokens. */
MOE_API uint64_t moe_nccl_layer_workspace_bytes(const moe_nccl_layer *layer, uint32_t num_tokens);

/* As moe_layer_run, with the ranks' shares added up. */
MOE_API moe_status moe_nccl_layer_run(const moe_nccl_layer *layer, const moe_run_args *args, moe_error *error);

MOE_END_DECLS

#endif
