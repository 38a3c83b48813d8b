#include "network.h"
#include "support/test.h"

const bool network_is_real = true;

void network_open(uint32_t ranks, moe_device *const *devices, ncclComm_t *communicators)
{
    int indices[MAX_RANKS];
    for (uint32_t rank = 0; rank < ranks; rank++)
        indices[rank] = moe_device_get_info(devices[rank])->index;
    assert_int_equal(ncclCommInitAll(communicators, (int)ranks, indices), ncclSuccess);
}

uint64_t network_bytes_sent(ncclComm_t communicator)
{
    (void)communicator;
    return 0;
}
