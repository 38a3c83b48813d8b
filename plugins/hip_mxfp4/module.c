#include "module.h"

#include "base/numeric.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* The build gives the assembler the folder of the code objects. */
#define EMBED(arch)                                                                                                    \
    __asm__(".pushsection .rodata\n.balign 4096\n" #arch "_code:\n.incbin \"" #arch ".hsaco\"\n.popsection");          \
    extern const unsigned char arch##_code[] __attribute__((visibility("hidden")))

EMBED(gfx90a);
EMBED(gfx942);
EMBED(gfx950);
EMBED(gfx11);
EMBED(gfx12);

static const rocm_family cdna2 = {"gfx90a", gfx90a_code, 64, .flushes_f16 = true};
static const rocm_family cdna3 = {"gfx942", gfx942_code, 64, .fp8 = true};
static const rocm_family cdna4 = {"gfx950", gfx950_code, 64, .fp8 = true, .cdna4 = true};
static const rocm_family rdna3 = {"gfx11", gfx11_code, 32, .interleaves_rows = true};
static const rocm_family rdna4 = {"gfx12", gfx12_code, 32, .fp8 = true};

/* The cache is the largest of a product with that architecture, since a benchmark must drive its weights out of it. */
static const rocm_arch archs[] = {
    {"gfx90a", &cdna2, 0},         {"gfx942", &cdna3, 256 << 20}, {"gfx950", &cdna4, 256 << 20},
    {"gfx1100", &rdna3, 96 << 20}, {"gfx1101", &rdna3, 64 << 20}, {"gfx1102", &rdna3, 32 << 20},
    {"gfx1103", &rdna3, 0},        {"gfx1150", &rdna3, 0},        {"gfx1151", &rdna3, 32 << 20},
    {"gfx1152", &rdna3, 0},        {"gfx1153", &rdna3, 0},        {"gfx1200", &rdna4, 32 << 20},
    {"gfx1201", &rdna4, 64 << 20},
};

static const struct {
    const char *name;
    size_t params_bytes;
    uint32_t threads;
    bool needs_fp8;
    bool needs_cdna4;
} kernels[ROCM_NUM_KERNELS] = {
#define COMMON(name, threads, params, body) {#name, sizeof(params), threads, false, false},
#define FP8(name, threads, params, body) {#name, sizeof(params), threads, true, false},
#define CDNA4(name, threads, params, body) {#name, sizeof(params), threads, false, true},
    ROCM_KERNELS_COMMON(COMMON) ROCM_KERNELS_FP8(FP8) ROCM_KERNELS_CDNA4(CDNA4)
#undef COMMON
#undef FP8
#undef CDNA4
};

struct rocm_module {
    rocm_module *next;
    int device;
    uint32_t users;
    uint32_t lanes;
    hipModule_t handle;
    hipFunction_t functions[ROCM_NUM_KERNELS];
};

static pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;
static rocm_module *modules;

const rocm_arch *rocm_find_arch(const char *name)
{
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        if (strcmp(archs[i].name, name) == 0)
            return &archs[i];
    }
    return NULL;
}

static moe_status load(rocm_module *module, const rocm_family *family, moe_error *error)
{
    moe_status status = ROCM_CALL(error, hipModuleLoadData, &module->handle, family->code_object);
    if (status == MOE_ERROR_DEVICE && family->lanes == 32) {
        const moe_error cause = *error;
        return rocm_host->fail(error, status, "%s; Radeon GPUs need ROCm 6.4 or later", cause.message);
    }
    MOE_TRY(status);
    module->lanes = family->lanes;
    for (size_t i = 0; i < ROCM_NUM_KERNELS && status == MOE_OK; i++) {
        char symbol[64];
        snprintf(symbol, sizeof symbol, "%s_%s", kernels[i].name, family->name);
        if ((family->fp8 || !kernels[i].needs_fp8) && (family->cdna4 || !kernels[i].needs_cdna4))
            status = ROCM_CALL(error, hipModuleGetFunction, &module->functions[i], module->handle, symbol);
    }
    if (status != MOE_OK)
        rocm.hipModuleUnload(module->handle);
    return status;
}

static moe_status find_or_load(int device, const rocm_family *family, rocm_module **found, moe_error *error)
{
    for (*found = modules; *found; *found = (*found)->next) {
        if ((*found)->device == device)
            return MOE_OK;
    }
    rocm_visit visit;
    MOE_TRY(rocm_enter(device, &visit, error));
    rocm_module *module = calloc(1, sizeof *module);
    if (!module)
        return rocm_leave(&visit, rocm_host->fail(error, MOE_ERROR_MEMORY, "no host memory for a HIP module"));
    const moe_status status = rocm_leave(&visit, load(module, family, error));
    if (status != MOE_OK) {
        free(module);
        return status;
    }
    module->device = device;
    module->next = modules;
    *found = modules = module;
    return MOE_OK;
}

moe_status rocm_module_acquire(int device, const rocm_family *family, rocm_module **module, moe_error *error)
{
    MOE_TRY(rocm_runtime_open(error));
    pthread_mutex_lock(&modules_lock);
    const moe_status status = find_or_load(device, family, module, error);
    if (*module)
        (*module)->users++;
    pthread_mutex_unlock(&modules_lock);
    return status;
}

void rocm_module_release(rocm_module *module)
{
    pthread_mutex_lock(&modules_lock);
    if (--module->users == 0) {
        rocm_module **link = &modules;
        while (*link != module)
            link = &(*link)->next;
        *link = module->next;
        rocm.hipModuleUnload(module->handle);
        free(module);
    }
    pthread_mutex_unlock(&modules_lock);
}

moe_status rocm_launch(const rocm_queue *queue, rocm_kernel kernel, rocm_grid grid, const void *params,
                       moe_error *error)
{
    /* HIP copies the buffer before it returns, also while the stream is being captured. */
    size_t bytes = kernels[kernel].params_bytes;
    void *arguments[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, (void *)params, HIP_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                         HIP_LAUNCH_PARAM_END};
    const uint32_t threads = kernels[kernel].threads == ROCM_ONE_WAVE ? queue->module->lanes : kernels[kernel].threads;
    return rocm_check(rocm.hipModuleLaunchKernel(queue->module->functions[kernel], grid.x, grid.y, 1, threads, 1, 1,
                                                 grid.lds_bytes, queue->stream, NULL, arguments),
                      kernels[kernel].name, error);
}
