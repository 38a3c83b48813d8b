/* The linker puts these between a copy of a plugin and the CUDA runtime, so that the GPU acts as a smaller one:
 *
 *     MOE_TEST_SHARED_KIB         the shared memory that it reports, and the most that a kernel may have
 *     MOE_TEST_PARTITION          the multiprocessors that the device's stream has, through a green context
 *     MOE_TEST_MULTIPROCESSORS    those that it reports */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "common/cuda/launch.h"

#define PASTE(prefix, name) prefix##name
#define WRAP(name) PASTE(__wrap_, name) /* CUDA 12 makes some names macros */
#define REAL(name) PASTE(__real_, name)
#define DRIVER(name) ((__typeof__(name) *)cuda_driver_function(&queue, #name, CUDA_VERSION))

__typeof__(cudaGetDeviceProperties) WRAP(cudaGetDeviceProperties), REAL(cudaGetDeviceProperties);
__typeof__(cudaFuncSetAttribute) WRAP(cudaFuncSetAttribute), REAL(cudaFuncSetAttribute);
__typeof__(cudaStreamCreateWithFlags) WRAP(cudaStreamCreateWithFlags), REAL(cudaStreamCreateWithFlags);

static size_t setting(const char *name, size_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoul(text, NULL, 10) : otherwise;
}

static size_t shared_bytes(size_t otherwise)
{
    return setting("MOE_TEST_SHARED_KIB", otherwise >> 10) << 10;
}

cudaError_t WRAP(cudaGetDeviceProperties)(struct cudaDeviceProp *properties, int device)
{
    const cudaError_t result = REAL(cudaGetDeviceProperties)(properties, device);
    properties->sharedMemPerBlockOptin = shared_bytes(properties->sharedMemPerBlockOptin);
    properties->multiProcessorCount = (int)setting("MOE_TEST_MULTIPROCESSORS", (size_t)properties->multiProcessorCount);
    return result;
}

/* The driver itself then refuses a launch that wants more than this has allowed. */
cudaError_t WRAP(cudaFuncSetAttribute)(const void *kernel, enum cudaFuncAttribute attribute, int value)
{
    struct cudaFuncAttributes own;
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
        cudaFuncGetAttributes(&own, kernel) == cudaSuccess &&
        own.sharedSizeBytes + (size_t)value > shared_bytes(SIZE_MAX))
        return cudaErrorInvalidValue;
    return REAL(cudaFuncSetAttribute)(kernel, attribute, value);
}

cudaError_t WRAP(cudaStreamCreateWithFlags)(cudaStream_t *stream, unsigned flags)
{
    static CUgreenCtx partition; /* kept until the process ends */
    const unsigned wanted = (unsigned)setting("MOE_TEST_PARTITION", 0);
    if (!wanted)
        return REAL(cudaStreamCreateWithFlags)(stream, flags);
    cuda_queue queue = {.result = cudaFree(NULL)};
    int device = 0;
    if (CUDA_TRY(&queue, cudaGetDevice(&device)) != cudaSuccess)
        return queue.result;
    CUdevResource all = {0}, part = {0};
    CUdevResourceDesc description = NULL;
    unsigned parts = 1;
    if (!partition && (DRIVER(cuDeviceGetDevResource)(device, &all, CU_DEV_RESOURCE_TYPE_SM) ||
                       DRIVER(cuDevSmResourceSplitByCount)(&part, &parts, &all, NULL, 0, wanted) ||
                       part.sm.smCount != wanted || DRIVER(cuDevResourceGenerateDesc)(&description, &part, 1) ||
                       DRIVER(cuGreenCtxCreate)(&partition, description, device, CU_GREEN_CTX_DEFAULT_STREAM)))
        return cudaErrorNotSupported;
    return DRIVER(cuGreenCtxStreamCreate)(stream, partition, CU_STREAM_NON_BLOCKING, 0) ? cudaErrorNotSupported
                                                                                        : cudaSuccess;
}
