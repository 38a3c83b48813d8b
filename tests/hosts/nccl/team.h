/* The ranks of one layer, each with a device, a communicator and, while it runs, a thread. */
#ifndef MOE_TESTS_NCCL_TEAM_H
#define MOE_TESTS_NCCL_TEAM_H

#include "moe/nccl.h"
#include "network.h"
#include "support/subject.h"

typedef struct member {
    moe_device *device;
    ncclComm_t communicator; /* NULL once a failure has aborted it */
    moe_nccl_layer *layer;
    call buffers;
    moe_run_args args;
    /* Of the latest run. */
    batch tokens;
    float *output;
    moe_status status;
    moe_error error;
} member;

typedef struct team {
    uint32_t ranks;
    member members[MAX_RANKS];
} team;

/* False, with nothing to close, if there are too few GPUs. */
bool team_open(team *self, uint32_t ranks);
void team_close(team *self);

/* Replaces the member's layer. The cause of a failure is in `error`. */
moe_status member_prepare(member *self, const moe_layer_config *config, const moe_weights *weights,
                          moe_nccl_exchange exchange);

/* Puts tokens on the device, and fills the output and a workspace of the least size with NaN. */
void member_load(member *self, batch tokens);

/* A moe_work whose context is a member. */
moe_status member_enqueue(void *context, moe_error *cause);

/* Runs every member on what it has loaded, and reads the outputs. */
void team_run(team *self);

#endif
