#include "common/cuda/launch.h"

#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/numeric.h"
#include "common/cuda/marker.h"

const moe_host *cuda_host;

moe_status cuda_check(cudaError_t result, const char *doing, moe_error *error)
{
    if (result == cudaSuccess)
        return MOE_OK;
    (void)cudaGetLastError(); /* reported here, so it must not come up again */
    return cuda_host->fail(error, result == cudaErrorMemoryAllocation ? MOE_ERROR_MEMORY : MOE_ERROR_DEVICE,
                           "%s: %s (%s)", doing, cudaGetErrorString(result), cudaGetErrorName(result));
}

uint32_t cuda_arch(const moe_device_info *device)
{
    if (device->platform != MOE_PLATFORM_CUDA || strncmp(device->arch, "sm_", 3) != 0)
        return 0;
    return (uint32_t)strtoul(device->arch + 3, NULL, 10);
}

const char *cuda_probe_ampere(const moe_op_config *config, moe_error *reason)
{
    if (cuda_arch(config->device) >= 80)
        return NULL;
    return cuda_host->refuse(reason, "the device is %s; it needs CUDA sm_80 (Ampere) or later", config->device->arch);
}

const char *cuda_probe_halves(const moe_op_config *config, moe_error *reason)
{
    if (config->dtype == MOE_BF16 || config->dtype == MOE_F16)
        return NULL;
    return cuda_host->refuse(reason, "the activations are %s; it takes bf16 or f16",
                             cuda_host->dtype_name(config->dtype));
}

void *cuda_take(uintptr_t *next, uint64_t bytes)
{
    const uintptr_t start = *next;
    *next += moe_round_up(bytes, CUDA_ALIGNMENT);
    return (void *)start; /* NOLINT(performance-no-int-to-ptr) */
}

/* The runtime says that a thread without a context is on device 0. Going "back" there would make a context on a GPU
 * that the host may not be using at all. */
static bool thread_has_context(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *context = NULL;
    if (!driver)
        return false;
    int (*get_current)(void **) = (int (*)(void **))dlsym(driver, "cuCtxGetCurrent");
    const bool has_one = get_current && get_current(&context) == 0 && context;
    (void)dlclose(driver);
    return has_one;
}

cuda_queue cuda_begin(int device, void *stream, bool pdl)
{
    cuda_queue queue = {.stream = stream, .pdl = pdl, .caller_device = -1};
    int current = device;
    CUDA_TRY(&queue, cudaGetDevice(&current));
    if (current != device) {
        queue.caller_device = thread_has_context() ? current : -1;
        CUDA_TRY(&queue, cudaSetDevice(device));
    }
    return queue;
}

moe_status cuda_end(cuda_queue *queue, const char *doing, moe_error *error)
{
    if (queue->caller_device >= 0) {
        cudaError_t restored = cudaSetDevice(queue->caller_device);
        CUDA_TRY(queue, restored);
    }
    return cuda_check(queue->result, doing, error);
}

static cudaLaunchConfig_t config_of(const cuda_queue *queue, cuda_shape shape)
{
    return (cudaLaunchConfig_t){
        .gridDim = {shape.blocks[0], shape.blocks[1] ? shape.blocks[1] : 1, shape.blocks[2] ? shape.blocks[2] : 1},
        .blockDim = {shape.threads, 1, 1},
        .dynamicSmemBytes = shape.shared_bytes,
        .stream = queue->stream,
    };
}

void cuda_launch_with(cuda_queue *queue, const void *kernel, cuda_shape shape, const cudaLaunchAttribute *attribute,
                      const void *argument)
{
    cudaLaunchAttribute attributes[2] = {
        {.id = cudaLaunchAttributeProgrammaticStreamSerialization, .val.programmaticStreamSerializationAllowed = 1}};
    cudaLaunchConfig_t config = config_of(queue, shape);
    config.attrs = attributes;
    config.numAttrs = queue->pdl;
    if (attribute)
        attributes[config.numAttrs++] = *attribute;
    void *arguments[] = {(void *)argument};
    CUDA_TRY(queue, cudaLaunchKernelExC(&config, kernel, arguments));
}

void cuda_launch(cuda_queue *queue, const void *kernel, cuda_shape shape, const void *argument)
{
    cuda_launch_with(queue, kernel, shape, NULL, argument);
}

static bool has_pdl(cuda_queue *queue, const void *kernel)
{
    struct cudaFuncAttributes attributes = {0};
    CUDA_TRY(queue, cudaFuncGetAttributes(&attributes, kernel));
    return attributes.ptxVersion >= 90;
}

moe_status cuda_pack(const moe_op_config *config, const void *kernel, uint32_t across, uint32_t down, uint32_t threads,
                     const moe_device_tiles *argument, moe_error *error)
{
    /* A step of an expert cache launches packers that mostly have nothing to do, and should not wait for each. */
    const bool pdl = argument->slots && cuda_arch(config->device) >= 90;
    cuda_queue queue = cuda_begin(config->device->index, argument->stream, false);
    queue.pdl = pdl && has_pdl(&queue, kernel);
    cuda_launch(&queue, kernel, (cuda_shape){{across, down, argument->num_slots}, threads, 0}, argument);
    return cuda_end(&queue, "packing weights on the GPU", error);
}

bool cuda_load(cuda_queue *queue, const void *kernel, uint32_t shared_bytes)
{
    const bool pdl = has_pdl(queue, kernel);
    if (shared_bytes)
        CUDA_TRY(queue, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes));
    /* Kernels that overlap can share a multiprocessor only if they divide its cache alike. */
    CUDA_TRY(queue, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                         cudaSharedmemCarveoutMaxShared));
    return pdl;
}

void *cuda_driver_function(cuda_queue *queue, const char *name, unsigned version)
{
    void *function = NULL;
#if CUDART_VERSION >= 12050
    CUDA_TRY(queue, cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, NULL));
#else
    (void)version; /* it is the runtime's own */
    CUDA_TRY(queue, cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, NULL));
#endif
    return function;
}

uint32_t cuda_stream_multiprocessors(cuda_queue *queue, const moe_device_info *device)
{
    const unsigned version = 12040; /* the first with green contexts */
    __typeof__(cuStreamGetGreenCtx) *partition_of = cuda_driver_function(queue, "cuStreamGetGreenCtx", version);
    __typeof__(cuGreenCtxGetDevResource) *resource_of =
        cuda_driver_function(queue, "cuGreenCtxGetDevResource", version);
    CUgreenCtx partition = NULL;
    CUdevResource resource = {0};
    if (!partition_of || !resource_of || partition_of(queue->stream, &partition) != CUDA_SUCCESS || !partition ||
        resource_of(partition, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS)
        return device->compute_units;
    return MOE_MIN(resource.sm.smCount, device->compute_units);
}

bool cuda_has_wgmma(cuda_queue *queue)
{
    struct cudaFuncAttributes attributes = {0};
    CUDA_TRY(queue, cudaFuncGetAttributes(&attributes, marker_kernel()));
    return attributes.maxThreadsPerBlock == MARKER_WGMMA_THREADS;
}
