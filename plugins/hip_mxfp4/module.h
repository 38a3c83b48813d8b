/* The architectures, their embedded code objects, and launches. */
#ifndef MOE_HIP_MODULE_H
#define MOE_HIP_MODULE_H

#include "kernels/abi.h"
#include "runtime.h"

#include <stdbool.h>

/* GPUs that run one code object. */
typedef struct rocm_family {
    const char *name;
    const unsigned char *code_object;
    uint32_t lanes;
    bool fp8;              /* it multiplies FP8 */
    bool cdna4;            /* it has FP4 conversions and the block-scaled MFMA */
    bool flushes_f16;      /* its MFMA takes an f16 below 2^-14 for zero */
    bool interleaves_rows; /* as kernels/abi.h says of RDNA 3 */
} rocm_family;

typedef struct rocm_arch {
    const char *name;
    const rocm_family *family;
    uint64_t infinity_cache_bytes; /* behind L2, and not reported by HIP */
} rocm_arch;

/* NULL if there are no kernels for it. */
const rocm_arch *rocm_find_arch(const char *name);

typedef enum rocm_kernel {
#define ROCM_ENUMERATE(name, ...) rocm_##name,
    ROCM_KERNELS_COMMON(ROCM_ENUMERATE)
    ROCM_KERNELS_FP8(ROCM_ENUMERATE) ROCM_KERNELS_CDNA4(ROCM_ENUMERATE)
#undef ROCM_ENUMERATE
        ROCM_NUM_KERNELS
} rocm_kernel;

/* A code object loaded on one device. All ops on the device share it. */
typedef struct rocm_module rocm_module;

moe_status rocm_module_acquire(int device, const rocm_family *family, rocm_module **module, moe_error *error);
void rocm_module_release(rocm_module *module);

/* Where launches go. The module's device must be current. */
typedef struct rocm_queue {
    const rocm_module *module;
    hipStream_t stream;
} rocm_queue;

typedef struct rocm_grid {
    uint32_t x;
    uint32_t y;
    uint32_t lds_bytes; /* beyond what the kernel declares */
} rocm_grid;

/* `params` has the type that the list of kernels gives. */
moe_status rocm_launch(const rocm_queue *queue, rocm_kernel kernel, rocm_grid grid, const void *params,
                       moe_error *error);

#endif
