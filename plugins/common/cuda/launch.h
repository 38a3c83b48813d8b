/* Calling the CUDA runtime from plugin host code. The runtime is linked statically, and opens the driver on first use.
 */
#ifndef MOE_CUDA_LAUNCH_H
#define MOE_CUDA_LAUNCH_H

#include <cuda_runtime_api.h>
#include <stdbool.h>

#include "base/try.h"
#include "moe/plugin.h"

/* Set by the plugin's entry point. */
extern const moe_host *cuda_host;

extern const moe_device_table cuda_devices;

/* Turns a result into a status; the message starts with `doing`. */
moe_status cuda_check(cudaError_t result, const char *doing, moe_error *error);

/* 90 for "sm_90"; 0 if the device is no CUDA device. */
uint32_t cuda_arch(const moe_device_info *device);

/* Probes that give NULL or a reason: the device is sm_80 or later; the activations are bf16 or fp16. */
const char *cuda_probe_ampere(const moe_op_config *config, moe_error *reason);
const char *cuda_probe_halves(const moe_op_config *config, moe_error *reason);

enum {
    CUDA_ALIGNMENT = 256
};

/* Takes an aligned buffer from a workspace. `next` is a number so that it can start from 0, to find the size. */
void *cuda_take(uintptr_t *next, uint64_t bytes);

/* A run of launches on one stream. After a failure the later steps do nothing, and cuda_end reports it. */
typedef struct cuda_queue {
    cudaStream_t stream;
    bool pdl; /* programmatic dependent launch: each kernel may start before the last has ended */
    cudaError_t result;
    int caller_device; /* to restore; -1 if there is nothing to restore */
} cuda_queue;

/* Makes the device current on this thread, until cuda_end. */
cuda_queue cuda_begin(int device, void *stream, bool pdl);
moe_status cuda_end(cuda_queue *queue, const char *doing, moe_error *error);

/* Runs a runtime call unless an earlier step failed. */
#define CUDA_TRY(queue, call) ((queue)->result = (queue)->result == cudaSuccess ? (call) : (queue)->result)

typedef struct cuda_shape {
    uint32_t blocks[3]; /* 0 means 1 */
    uint32_t threads;
    uint32_t shared_bytes;
} cuda_shape;

/* Every kernel takes one struct, by value. */
void cuda_launch(cuda_queue *queue, const void *kernel, cuda_shape shape, const void *argument);

/* The same with one more attribute, or NULL. */
void cuda_launch_with(cuda_queue *queue, const void *kernel, cuda_shape shape, const cudaLaunchAttribute *attribute,
                      const void *argument);

/* For pack_on_device: launches `across` x `down` blocks for each slot. `argument` is the start of the kernel's. */
moe_status cuda_pack(const moe_op_config *config, const void *kernel, uint32_t across, uint32_t down, uint32_t threads,
                     const moe_device_tiles *argument, moe_error *error);

static inline cudaLaunchAttribute cuda_clusters_of(uint32_t blocks)
{
    return (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension, .val.clusterDim = {blocks, 1, 1}};
}

/* Loads a kernel now, so that no run has to, and lets it have `shared_bytes` of dynamic shared memory if that is not 0.
 * Returns whether the driver chose a build with bulk copies and programmatic dependent launch: Hopper's or later. */
bool cuda_load(cuda_queue *queue, const void *kernel, uint32_t shared_bytes);

/* The multiprocessors that the queue's kernels can have: fewer than the device's if its stream is a green context's. */
uint32_t cuda_stream_multiprocessors(cuda_queue *queue, const moe_device_info *device);

/* A function of the driver, as of a CUDA version such as 12040; NULL if the driver lacks it. */
void *cuda_driver_function(cuda_queue *queue, const char *name, unsigned version);

/* Whether the driver chooses the kernels that were built for sm_90a. */
bool cuda_has_wgmma(cuda_queue *queue);

#endif
