/* Where the tests' communicators come from: real.c or stand_in.c. */
#ifndef MOE_TESTS_NCCL_NETWORK_H
#define MOE_TESTS_NCCL_NETWORK_H

#include "moe/device.h"

#include <nccl.h>
#include <stdbool.h>

enum {
    MAX_RANKS = 4
};

/* If so, each rank needs a GPU of its own. Otherwise all share device 0. */
extern const bool network_is_real;

void network_open(uint32_t ranks, moe_device *const *devices, ncclComm_t *communicators);

/* What a rank has sent to the others; 0 if the network is real. */
uint64_t network_bytes_sent(ncclComm_t communicator);

#endif
