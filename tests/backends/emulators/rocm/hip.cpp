// The part of the HIP API that the plugin uses, on two small emulated GPUs. It is stricter than the real runtime, and
// says on standard error which rule a call broke. Work on a null stream is done at once. On any other it stays
// queued until the host waits for that stream, so a missing wait shows as wrong numbers.
#include "emulator.h"
#include "machine.hpp"
#include "memory.hpp"
#include "metadata.h"

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace
{

using Node = std::function<hipError_t()>;
using Graph = std::vector<Node>;

struct Stream {
    int device;
    Graph *capture;
    Graph queued;
};

struct Function {
    int device;
    const emulator::Kernel *kernel;
    const kernel_metadata *metadata;
};

struct Module {
    int device;
    code_metadata metadata;
    std::list<Function> functions;
};

using Event = std::chrono::steady_clock::time_point;
using Lock = std::lock_guard<std::mutex>;

constexpr int num_devices = 2;
constexpr int compute_units = 8;
constexpr size_t max_log_bytes = 1 << 20;

std::mutex mutex;
std::string executed;
uint64_t live_handles;
uint32_t calls_until_failure;
thread_local int current_device;
thread_local bool capturing;

bool arch_starts_with(const char *prefix)
{
    return strncmp(emulator_arch(), prefix, strlen(prefix)) == 0;
}

matrix_family family()
{
    return arch_starts_with("gfx12")    ? MATRIX_RDNA4
           : arch_starts_with("gfx11")  ? MATRIX_RDNA3
           : arch_starts_with("gfx950") ? MATRIX_CDNA4
           : arch_starts_with("gfx90a") ? MATRIX_CDNA2
                                        : MATRIX_CDNA3;
}

uint32_t lds_limit()
{
    return family() == MATRIX_CDNA4 ? emulator::max_lds_bytes : 64 << 10;
}

// The device's own target, or the generic one of its generation.
bool can_load(const std::string &target)
{
    const std::string own = std::string("amdgcn-amd-amdhsa--") + emulator_arch();
    return target == own || (emulator_loads_generic_code() && target == own.substr(0, own.size() - 2) + "-generic");
}

hipError_t reject(hipError_t error, const std::string &why)
{
    fprintf(stderr, "ROCm emulator: %s\n", why.c_str());
    return error;
}

bool injected_failure()
{
    return calls_until_failure && --calls_until_failure == 0;
}

template <class Handle, class Object>
hipError_t create(Handle *handle, Object object)
{
    if (injected_failure())
        return hipErrorOutOfMemory;
    *handle = reinterpret_cast<Handle>(new Object(std::move(object)));
    live_handles++;
    return hipSuccess;
}

template <class Object>
hipError_t destroy(void *handle)
{
    const Lock lock(mutex);
    delete static_cast<Object *>(handle);
    live_handles--;
    return hipSuccess;
}

// The null stream is the current device's.
Stream &stream_of(hipStream_t handle)
{
    static Stream defaults[num_devices] = {{0, nullptr, {}}, {1, nullptr, {}}};
    return handle ? *reinterpret_cast<Stream *>(handle) : defaults[current_device];
}

hipError_t reject_in_capture(const char *what)
{
    return reject(hipErrorStreamCaptureUnsupported, std::string(what) + " while a graph is being captured");
}

hipError_t enqueue(hipStream_t handle, Node node)
{
    Stream &stream = stream_of(handle);
    if (capturing && !stream.capture)
        return reject_in_capture("work on another stream");
    if (!handle)
        return node();
    (stream.capture ? *stream.capture : stream.queued).push_back(std::move(node));
    return hipSuccess;
}

hipError_t drain(hipStream_t handle)
{
    for (const Node &node : std::exchange(stream_of(handle).queued, {})) {
        if (const hipError_t result = node(); result != hipSuccess)
            return result;
    }
    return hipSuccess;
}

hipError_t copy_on_device(void *to, const void *from, size_t bytes, int device)
{
    char *to_bytes = emulator::translate(to, bytes, device);
    const char *from_bytes = emulator::translate(from, bytes, device);
    if (!to_bytes || !from_bytes)
        return reject(hipErrorInvalidValue, "a copy on the device must be between allocations of the stream's device");
    memcpy(to_bytes, from_bytes, bytes);
    return hipSuccess;
}

hipError_t run(emulator::Launch launch, const std::vector<char> &params)
{
    launch.params = params.data();
    if (executed.size() < max_log_bytes)
        executed.append(launch.kernel->name).append(" ");
    const char *failure = emulator::execute(launch);
    return failure ? reject(hipErrorIllegalAddress, failure) : hipSuccess;
}

// Null if the real code object could be launched like this.
const char *launch_problem(const Function &function, const emulator::Launch &launch, size_t params_bytes)
{
    if (params_bytes != function.metadata->argument_bytes || params_bytes != function.kernel->params_bytes)
        return "the size of the arguments differs from the code object's";
    if (launch.threads != function.metadata->max_threads)
        return "the workgroup's size differs from the code object's";
    if (function.kernel->lanes != function.metadata->wave_lanes)
        return "the wave's size differs from the code object's";
    if (launch.fixed_lds_bytes + uint64_t{launch.dynamic_lds_bytes} > lds_limit())
        return "more LDS than a workgroup can have";
    if (launch.groups_x == 0 || launch.groups_y == 0 || uint64_t{launch.groups_x} * launch.threads > UINT32_MAX ||
        launch.groups_y > UINT16_MAX)
        return "the grid is empty or too large";
    if (function.device != current_device || function.device != launch.device)
        return "the module, the stream and the current device do not belong together";
    return nullptr;
}

} // namespace

// ---- For tests ----

const char *emulator_arch()
{
    const char *arch = getenv("MOE_EMULATE_ARCH");
    return arch && *arch ? arch : "gfx942";
}

const char *emulator_take_log()
{
    static std::string taken;
    const Lock lock(mutex);
    taken = std::exchange(executed, {});
    return taken.c_str();
}

uint64_t emulator_live_objects()
{
    const Lock lock(mutex);
    return live_handles + emulator::count_allocations();
}

uint32_t emulator_fail_call(uint32_t nth)
{
    const Lock lock(mutex);
    return std::exchange(calls_until_failure, nth);
}

// ---- Errors and devices ----

const char *hipGetErrorName(hipError_t hip_error)
{
#define NAME(error)                                                                                                    \
    if (hip_error == (error))                                                                                          \
    return #error
    NAME(hipErrorInvalidValue);
    NAME(hipErrorOutOfMemory);
    NAME(hipErrorInvalidDevice);
    NAME(hipErrorNoBinaryForGpu);
    NAME(hipErrorNotFound);
    NAME(hipErrorIllegalAddress);
    NAME(hipErrorStreamCaptureUnsupported);
#undef NAME
    return "hipErrorUnknown";
}

hipError_t hipGetLastError()
{
    return hipSuccess;
}

hipError_t hipGetDeviceCount(int *count)
{
    *count = strcmp(emulator_arch(), "none") == 0 ? 0 : num_devices;
    return *count ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDevice(int *deviceId)
{
    *deviceId = current_device;
    return hipSuccess;
}

hipError_t hipSetDevice(int deviceId)
{
    if (deviceId < 0 || deviceId >= num_devices)
        return hipErrorInvalidDevice;
    current_device = deviceId;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *pi, hipDeviceAttribute_t attr, int /*deviceId*/)
{
    if (attr == hipDeviceAttributeMultiprocessorCount)
        *pi = compute_units;
    else if (attr == hipDeviceAttributeL2CacheSize)
        *pi = 4 << 20;
    else if (attr == hipDeviceAttributeMaxSharedMemoryPerBlock)
        *pi = lds_limit();
    else
        return reject(hipErrorInvalidValue, "this attribute is not emulated");
    return hipSuccess;
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t /*device*/)
{
    snprintf(name, len, "emulated %s", emulator_arch());
    return hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t /*device*/)
{
    *bytes = size_t{8} << 30;
    return hipSuccess;
}

// ---- Memory ----

hipError_t hipMalloc(void **ptr, size_t size)
{
    const Lock lock(mutex);
    if (capturing)
        return reject_in_capture("an allocation");
    *ptr = size && !injected_failure() ? emulator::allocate(size, current_device) : nullptr;
    return *ptr || !size ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipFree(void *ptr)
{
    const Lock lock(mutex);
    return !ptr || emulator::release(ptr) ? hipSuccess : reject(hipErrorInvalidValue, "freeing what was not allocated");
}

hipError_t hipMemcpyAsync(void *dst, const void *src, size_t sizeBytes, hipMemcpyKind kind, hipStream_t stream)
{
    const Lock lock(mutex);
    if (capturing && kind != hipMemcpyDeviceToDevice)
        return reject_in_capture("a copy to or from the host");
    if (sizeBytes == 0)
        return hipSuccess;
    if (injected_failure())
        return hipErrorUnknown;
    if (kind == hipMemcpyDeviceToDevice)
        return enqueue(stream,
                       [=, device = stream_of(stream).device] { return copy_on_device(dst, src, sizeBytes, device); });
    // Pageable memory makes a copy wait for its stream.
    if (const hipError_t result = drain(stream); result != hipSuccess)
        return result;
    const bool upload = kind == hipMemcpyHostToDevice;
    char *device_bytes = emulator::translate(upload ? dst : src, sizeBytes, stream_of(stream).device);
    if (!device_bytes || (!upload && kind != hipMemcpyDeviceToHost))
        return reject(hipErrorInvalidValue,
                      "a copy must be between the host and one allocation of the stream's device");
    memcpy(upload ? device_bytes : dst, upload ? src : device_bytes, sizeBytes);
    return hipSuccess;
}

// ---- Streams, events and graphs ----

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned int /*flags*/)
{
    const Lock lock(mutex);
    return create(stream, Stream{current_device, nullptr, {}});
}

hipError_t hipStreamDestroy(hipStream_t stream)
{
    const hipError_t waited = hipStreamSynchronize(stream);
    const hipError_t destroyed = destroy<Stream>(stream);
    return waited != hipSuccess ? waited : destroyed;
}

hipError_t hipStreamSynchronize(hipStream_t stream)
{
    const Lock lock(mutex);
    return capturing ? reject_in_capture("a wait") : drain(stream);
}

hipError_t hipEventCreate(hipEvent_t *event)
{
    const Lock lock(mutex);
    return create(event, Event{});
}

hipError_t hipEventDestroy(hipEvent_t event)
{
    return destroy<Event>(event);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream)
{
    const Lock lock(mutex);
    const hipError_t result = drain(stream);
    *reinterpret_cast<Event *>(event) = std::chrono::steady_clock::now();
    return result;
}

hipError_t hipEventElapsedTime(float *ms, hipEvent_t start, hipEvent_t stop)
{
    const auto elapsed = *reinterpret_cast<Event *>(stop) - *reinterpret_cast<Event *>(start);
    *ms = std::chrono::duration<float, std::milli>(elapsed).count();
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/)
{
    const Lock lock(mutex);
    if (!stream || capturing)
        return reject(hipErrorStreamCaptureUnsupported, "capture needs a stream of its own, and does not nest");
    const hipError_t result = create(&stream_of(stream).capture, Graph{});
    capturing = result == hipSuccess;
    return result;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *pGraph)
{
    const Lock lock(mutex);
    capturing = false;
    *pGraph = reinterpret_cast<hipGraph_t>(std::exchange(stream_of(stream).capture, nullptr));
    return *pGraph ? hipSuccess : reject(hipErrorInvalidValue, "the stream is not being captured");
}

hipError_t hipGraphInstantiate(hipGraphExec_t *pGraphExec, hipGraph_t graph, hipGraphNode_t * /*pErrorNode*/,
                               char * /*pLogBuffer*/, size_t /*bufferSize*/)
{
    const Lock lock(mutex);
    return create(pGraphExec, *reinterpret_cast<Graph *>(graph));
}

hipError_t hipGraphLaunch(hipGraphExec_t graphExec, hipStream_t stream)
{
    const Lock lock(mutex);
    for (const Node &node : *reinterpret_cast<Graph *>(graphExec)) {
        if (const hipError_t result = enqueue(stream, node); result != hipSuccess)
            return result;
    }
    return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph)
{
    return destroy<Graph>(graph);
}

hipError_t hipGraphExecDestroy(hipGraphExec_t graphExec)
{
    return destroy<Graph>(graphExec);
}

// ---- Modules ----

hipError_t hipModuleLoadData(hipModule_t *module, const void *image)
{
    const Lock lock(mutex);
    Module loaded = {current_device, {}, {}};
    if (!read_code_metadata(image, &loaded.metadata))
        return reject(hipErrorInvalidValue, "the image is no AMDGPU code object");
    if (!can_load(loaded.metadata.target))
        return reject(hipErrorNoBinaryForGpu, std::string("the code object is for ") + loaded.metadata.target);
    return create(module, std::move(loaded));
}

hipError_t hipModuleUnload(hipModule_t module)
{
    return destroy<Module>(module);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *kname)
{
    const Lock lock(mutex);
    Module &loaded = *reinterpret_cast<Module *>(module);
    const std::string symbol = kname; // the source's name, and then the family
    const emulator::Kernel *kernel = emulator::find_kernel(family(), symbol.substr(0, symbol.rfind('_')).c_str());
    for (uint32_t i = 0; kernel && i < loaded.metadata.num_kernels; i++) {
        if (strcmp(loaded.metadata.kernels[i].name, kname) == 0) {
            loaded.functions.push_back({loaded.device, kernel, &loaded.metadata.kernels[i]});
            *function = reinterpret_cast<hipFunction_t>(&loaded.functions.back());
            return hipSuccess;
        }
    }
    return reject(hipErrorNotFound, std::string("the code object has no kernel ") + kname);
}

hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned int gridDimX, unsigned int gridDimY, unsigned int gridDimZ,
                                 unsigned int blockDimX, unsigned int blockDimY, unsigned int blockDimZ,
                                 unsigned int sharedMemBytes, hipStream_t stream, void **kernelParams, void **extra)
{
    const Lock lock(mutex);
    if (!f || kernelParams || !extra || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
        extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END)
        return reject(hipErrorInvalidValue, "a launch needs a function, and its arguments in one buffer");
    if (gridDimZ != 1 || blockDimY != 1 || blockDimZ != 1)
        return reject(hipErrorInvalidValue, "only flat workgroups in grids of two dimensions are emulated");

    const Function &function = *reinterpret_cast<Function *>(f);
    const Stream &queue = stream_of(stream);
    const size_t params_bytes = *static_cast<size_t *>(extra[3]);
    const emulator::Launch launch = {
        function.kernel, nullptr, queue.device, gridDimX, gridDimY, blockDimX, function.metadata->lds_bytes,
        sharedMemBytes};
    if (const char *problem = launch_problem(function, launch, params_bytes))
        return reject(hipErrorInvalidValue, std::string(function.kernel->name) + ": " + problem);
    if (injected_failure())
        return hipErrorUnknown;

    const char *params = static_cast<const char *>(extra[1]);
    return enqueue(stream,
                   [launch, copy = std::vector<char>(params, params + params_bytes)] { return run(launch, copy); });
}
