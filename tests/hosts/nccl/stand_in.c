/* NCCL for threads that share one device. Bytes travel through host memory.
 *
 * It fails where NCCL would hang or corrupt memory: a send and its receive must be of one size and in the same group
 * of their ranks, and on the stream that the layer runs on. */
#include "network.h"
#include "verify/basics.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    MAX_TRANSFERS = 8 * MAX_RANKS,
    PATIENCE_SECONDS = 60
};

typedef struct transfer {
    bool sends;
    int peer;
    void *memory;
    size_t bytes;
    void *copy; /* of what is sent; NULL once it has been received */
} transfer;

typedef struct world world;

struct ncclComm {
    world *world;
    int rank;
    moe_device *device;
    transfer transfers[MAX_TRANSFERS];
    size_t num_transfers;
    uint64_t bytes_sent;
};

struct world {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int ranks;
    int open;
    uint64_t arrivals;
    bool aborted;
    struct ncclComm members[MAX_RANKS];
};

static _Thread_local bool in_group;
static _Thread_local ncclComm_t grouped;

const bool network_is_real = false;

void network_open(uint32_t ranks, moe_device *const *devices, ncclComm_t *communicators)
{
    world *w = allocate(1, sizeof *w);
    pthread_mutex_init(&w->lock, NULL);
    pthread_cond_init(&w->changed, NULL);
    w->ranks = w->open = (int)ranks;
    for (int rank = 0; rank < w->ranks; rank++) {
        w->members[rank] = (struct ncclComm){.world = w, .rank = rank, .device = devices[rank]};
        communicators[rank] = &w->members[rank];
    }
}

uint64_t network_bytes_sent(ncclComm_t communicator)
{
    return communicator->bytes_sent;
}

static void forget_transfers(ncclComm_t comm)
{
    for (; comm->num_transfers; comm->num_transfers--)
        free(comm->transfers[comm->num_transfers - 1].copy);
}

static ncclResult_t leave(ncclComm_t comm, bool aborts)
{
    world *w = comm->world;
    pthread_mutex_lock(&w->lock);
    w->aborted |= aborts;
    const bool is_last = --w->open == 0;
    pthread_cond_broadcast(&w->changed);
    pthread_mutex_unlock(&w->lock);
    for (int rank = 0; is_last && rank < w->ranks; rank++)
        forget_transfers(&w->members[rank]);
    if (is_last)
        free(w);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return leave(comm, false);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    return leave(comm, true);
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclRemoteError ? "another rank is gone" : "the ranks' calls do not match";
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
    *count = comm->world->ranks;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    *device = moe_device_get_info(comm->device)->index;
    return ncclSuccess;
}

/* A barrier that gives up. */
static bool meet(world *w)
{
    const struct timespec deadline = {.tv_sec = time(NULL) + PATIENCE_SECONDS};
    pthread_mutex_lock(&w->lock);
    const uint64_t all_here = moe_round_up(++w->arrivals, (uint64_t)w->ranks);
    pthread_cond_broadcast(&w->changed);
    while (w->arrivals < all_here && !w->aborted)
        w->aborted |= pthread_cond_timedwait(&w->changed, &w->lock, &deadline) != 0;
    const bool met = w->arrivals >= all_here;
    pthread_mutex_unlock(&w->lock);
    return met;
}

static ncclResult_t add_transfer(ncclComm_t comm, ncclDataType_t type, cudaStream_t stream, transfer added)
{
    if (!in_group || type != ncclUint8 || stream != moe_device_stream(comm->device) || added.peer < 0 ||
        added.peer >= comm->world->ranks || comm->num_transfers == MAX_TRANSFERS)
        return ncclInvalidUsage;
    grouped = comm;
    comm->transfers[comm->num_transfers++] = added;
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_transfer(comm, datatype, stream, (transfer){true, peer, (void *)sendbuff, count, NULL});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return add_transfer(comm, datatype, stream, (transfer){false, peer, recvbuff, count, NULL});
}

/* The earliest of a peer's sends to this rank that is still to be received. */
static transfer *next_from(ncclComm_t comm, int peer)
{
    ncclComm_t sender = &comm->world->members[peer];
    for (transfer *t = sender->transfers; t < sender->transfers + sender->num_transfers; t++) {
        if (t->peer == comm->rank && t->copy)
            return t;
    }
    return NULL;
}

static bool receive(ncclComm_t comm, const transfer *wanted)
{
    transfer *sent = next_from(comm, wanted->peer);
    if (!sent || sent->bytes != wanted->bytes ||
        moe_device_upload(comm->device, wanted->memory, sent->copy, sent->bytes, NULL) != MOE_OK)
        return false;
    free(sent->copy);
    sent->copy = NULL;
    return true;
}

static ncclResult_t complete(ncclComm_t comm)
{
    transfer *const end = comm->transfers + comm->num_transfers;
    bool matches = true;
    for (transfer *t = comm->transfers; t < end; t++) {
        if (t->sends) {
            t->copy = allocate(t->bytes, 1);
            matches &= moe_device_download(comm->device, t->copy, t->memory, t->bytes, NULL) == MOE_OK;
            comm->bytes_sent += t->peer == comm->rank ? 0 : t->bytes;
        }
    }
    if (!meet(comm->world))
        return ncclRemoteError;
    for (transfer *t = comm->transfers; t < end; t++)
        matches &= t->sends || receive(comm, t);
    if (!meet(comm->world))
        return ncclRemoteError;
    for (transfer *t = comm->transfers; t < end; t++)
        matches &= !t->copy;
    forget_transfers(comm);
    return matches ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupStart(void)
{
    in_group = true;
    return ncclSuccess;
}

/* A group with nothing in it names no communicator, and meets the others on the last one of this thread. */
ncclResult_t ncclGroupEnd(void)
{
    in_group = false;
    return grouped ? complete(grouped) : ncclInvalidUsage;
}

/* Every rank sends its values to all, and adds them up in the order of the ranks. */
ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream)
{
    const int bf16 = 9; /* not every nccl.h names it in C */
    const moe_dtype type = (int)datatype == bf16 ? MOE_BF16 : datatype == ncclFloat16 ? MOE_F16 : MOE_F32;
    const size_t bytes = count * moe_dtype_bits(type) / 8, ranks = (size_t)comm->world->ranks;
    void *gathered = NULL;
    if (op != ncclSum || moe_device_allocate(comm->device, ranks * bytes, &gathered, NULL) != MOE_OK)
        return ncclInvalidUsage;
    ncclGroupStart();
    for (size_t peer = 0; peer < ranks; peer++) {
        ncclSend(sendbuff, bytes, ncclUint8, (int)peer, comm, stream);
        ncclRecv((char *)gathered + peer * bytes, bytes, ncclUint8, (int)peer, comm, stream);
    }
    const ncclResult_t result = ncclGroupEnd();

    void *values = allocate(ranks, bytes);
    moe_device_download(comm->device, values, gathered, ranks * bytes, NULL);
    for (size_t i = count; i < ranks * count; i++)
        moe_store_float(type, values, i % count,
                        moe_load_float(type, values, i % count) + moe_load_float(type, values, i));
    moe_device_upload(comm->device, recvbuff, values, bytes, NULL);
    moe_device_free(comm->device, gathered);
    free(values);
    return result;
}
