/* The part of NCCL's interface that stand_in.c implements, for builds without CUDA. */
#ifndef MOE_TESTS_STAND_IN_NCCL_H
#define MOE_TESTS_STAND_IN_NCCL_H

#include <stddef.h>

typedef struct ncclComm *ncclComm_t;
typedef void *cudaStream_t;

typedef enum {
    ncclSuccess,
    ncclInvalidUsage,
    ncclRemoteError
} ncclResult_t;

/* As NCCL 2.21 has it in C, where bf16 is the number 9 and has no name. */
typedef enum {
    ncclUint8 = 1,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclNumTypes = 9
} ncclDataType_t;

typedef enum {
    ncclSum
} ncclRedOp_t;

const char *ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclCommCount(ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream);

#endif
