/* Devices. The core links no GPU runtime: it reaches one through the first plugin of the platform that offers to.
 * A host with its own runtime needs only to open one. The rest serves hosts without, such as the command. */
#ifndef MOE_DEVICE_H
#define MOE_DEVICE_H

#include "moe/base.h"

MOE_BEGIN_DECLS

typedef struct moe_runtime moe_runtime;
typedef struct moe_device moe_device;
typedef struct moe_recording moe_recording;

typedef enum moe_platform {
    MOE_PLATFORM_CPU = 0,
    MOE_PLATFORM_CUDA = 1,
    MOE_PLATFORM_ROCM = 2,
    MOE_PLATFORM_XPU = 3
} moe_platform;

/* "cpu", "cuda", "rocm" or "xpu"; NULL for any other value. The text is static. */
MOE_API const char *moe_platform_name(moe_platform platform);

/* All that a probe knows of the hardware. */
typedef struct moe_device_info {
    uint32_t struct_size;
    moe_platform platform;
    int32_t index;                /* as the vendor's runtime counts; -1 for a target that is only described */
    uint32_t compute_units;       /* multiprocessors, compute units, Xe cores, or the CPU threads to use */
    uint64_t memory_bytes;        /* 0 if unknown */
    uint64_t cache_bytes;         /* the last-level cache; 0 if unknown */
    uint64_t shared_memory_bytes; /* the most that one block of threads can have; 0 on a CPU */
    char arch[32];                /* "sm_90", "gfx942", "pvc", "x86_64" */
    char name[96];                /* for people */
    /* On a platform whose runtime has no implicit context, the handles that memory, kernels and streams belong to.
     * XPU: a ze_context_handle_t and a ze_device_handle_t. NULL elsewhere, and for a target. */
    void *native_context;
    void *native_device;
} moe_device_info;

/* Opens device `index` of a platform; the CPU is device 0 of its own. The error says why there is none. The runtime
 * must outlive the device, and the device its plans, layers, memory and recordings. */
MOE_API moe_status moe_device_open(moe_runtime *runtime, moe_platform platform, uint32_t index, moe_device **device,
                                   moe_error *error);

/* Opens a device inside the host's own context, so that layers can use the host's memory and streams. The handles are
 * those of moe_device_info, and must outlive the device. Only MOE_PLATFORM_XPU has any; others are an error. */
MOE_API moe_status moe_device_open_native(moe_runtime *runtime, moe_platform platform, void *native_context,
                                          void *native_device, moe_device **device, moe_error *error);

/* Describes a typical device of an architecture ("sm_90", "gfx950", "pvc", "cpu") without touching hardware. It can
 * be planned for, and nothing else. */
MOE_API moe_status moe_device_open_target(moe_runtime *runtime, const char *arch, moe_device **device,
                                          moe_error *error);

/* Accepts NULL. */
MOE_API void moe_device_close(moe_device *device);

/* Lives as long as the device. */
MOE_API const moe_device_info *moe_device_get_info(const moe_device *device);

/* Device memory, aligned to 256 bytes. Freeing accepts NULL, and no queued work may still use the memory. */
MOE_API moe_status moe_device_allocate(moe_device *device, uint64_t bytes, void **memory, moe_error *error);
MOE_API void moe_device_free(moe_device *device, void *memory);

/* A stream that the device owns, for moe_run_args. NULL on the CPU, where a run is complete when it returns. */
MOE_API void *moe_device_stream(moe_device *device);

/* Each of these three comes after the work queued on the device's own stream, and blocks until it is complete. */
MOE_API moe_status moe_device_upload(moe_device *device, void *to, const void *from, uint64_t bytes, moe_error *error);
MOE_API moe_status moe_device_download(moe_device *device, void *to, const void *from, uint64_t bytes,
                                       moe_error *error);
MOE_API moe_status moe_device_wait(moe_device *device, moe_error *error);

/* Queues work on the device's own stream. */
typedef moe_status moe_work(void *context, moe_error *error);

/* Captures `work` as a graph, without running it. On a platform without graphs each replay calls `work` instead, so
 * `context` must outlive the recording. One thread at a time replays on a device. While one records, no other may
 * use that device: a copy, a plan's self-check or a prepare would be captured too. */
MOE_API moe_status moe_device_record(moe_device *device, moe_work *work, void *context, moe_recording **recording,
                                     moe_error *error);

/* Runs the recording and blocks. `microseconds`, which may be NULL, receives the time that it took on the device. */
MOE_API moe_status moe_recording_replay(moe_recording *recording, double *microseconds, moe_error *error);

/* Accepts NULL. */
MOE_API void moe_recording_free(moe_recording *recording);

/* The ceilings under any timing. */
typedef struct moe_device_rates {
    uint32_t struct_size;
    uint32_t reserved;
    double read_bytes_per_second; /* from main memory, not from a cache */
    double operations_per_second; /* a multiply-add is two; in bf16 on a GPU's matrix units, in f32 on a CPU */
    double link_bytes_per_second; /* since 1.1; from pinned host memory to a GPU */
} moe_device_rates;

/* Measures them, which blocks for up to a second. A rate that the platform cannot measure is 0. */
MOE_API moe_status moe_device_measure(moe_device *device, moe_device_rates *rates, moe_error *error);

MOE_END_DECLS

#endif
