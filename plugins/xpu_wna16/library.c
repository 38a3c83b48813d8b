#include "library.h"

#include <stdlib.h>

/* The SPIR-V modules, of one kernel each, which CMakeLists.txt lists. */
#define MODULE(name, options, path)                                                                                    \
    __asm__(".pushsection .rodata\n.balign 4\n" #name "_begin:\n.incbin \"" path "\"\n" #name "_end:\n.popsection");   \
    extern const uint8_t name##_begin[] __attribute__((visibility("hidden")));                                         \
    extern const uint8_t name##_end[] __attribute__((visibility("hidden")));
#include "modules.inc"
#undef MODULE

#define MODULE(name, options, path) {#name, options, name##_begin, name##_end},
static const struct spirv {
    const char *name;
    const char *build_options;
    const uint8_t *begin;
    const uint8_t *end;
} modules[] = {
#include "modules.inc"
};

struct xpu_library {
    xpu_library *next;
    uint32_t references;
    ze_context_handle_t context;
    ze_device_handle_t device;
    pthread_mutex_t building; /* apart from the kernels' locks, so that a build delays no launch */
    xpu_kernel kernels[MOE_COUNT_OF(modules)];
};

static pthread_mutex_t libraries_lock = PTHREAD_MUTEX_INITIALIZER;
static xpu_library *libraries;

static moe_status find_or_add(const moe_device_info *device, xpu_library **found, moe_error *error)
{
    xpu_library *library = libraries;
    while (library && (library->context != device->native_context || library->device != device->native_device))
        library = library->next;
    if (!library) {
        library = calloc(1, sizeof *library);
        if (!library)
            return xpu_out_of_memory(error, sizeof *library);
        library->context = device->native_context;
        library->device = device->native_device;
        pthread_mutex_init(&library->building, NULL);
        for (uint32_t i = 0; i < MOE_COUNT_OF(modules); i++)
            pthread_mutex_init(&library->kernels[i].lock, NULL);
        library->next = libraries;
        libraries = library;
    }
    library->references++;
    *found = library;
    return MOE_OK;
}

moe_status xpu_library_acquire(const moe_device_info *device, xpu_library **library, moe_error *error)
{
    MOE_TRY(xpu_load_level_zero(error));
    pthread_mutex_lock(&libraries_lock);
    const moe_status status = find_or_add(device, library, error);
    pthread_mutex_unlock(&libraries_lock);
    return status;
}

static void destroy_handles(xpu_kernel *kernel)
{
    if (kernel->handle)
        xpu_ze.KernelDestroy(kernel->handle);
    if (kernel->module)
        xpu_ze.ModuleDestroy(kernel->module);
    kernel->handle = NULL;
    kernel->module = NULL;
}

void xpu_library_release(xpu_library *library)
{
    if (!library)
        return;
    pthread_mutex_lock(&libraries_lock);
    if (--library->references == 0) {
        xpu_library **link = &libraries;
        while (*link != library)
            link = &(*link)->next;
        *link = library->next;
        for (uint32_t i = 0; i < MOE_COUNT_OF(modules); i++) {
            destroy_handles(&library->kernels[i]);
            pthread_mutex_destroy(&library->kernels[i].lock);
        }
        pthread_mutex_destroy(&library->building);
        free(library);
    }
    pthread_mutex_unlock(&libraries_lock);
}

static moe_status build(const xpu_library *library, const struct spirv *module, uint32_t group_size, xpu_kernel *kernel,
                        moe_error *error)
{
    const ze_module_desc_t source = {.stype = ZE_STRUCTURE_TYPE_MODULE_DESC,
                                     .format = ZE_MODULE_FORMAT_IL_SPIRV,
                                     .inputSize = (uintptr_t)module->end - (uintptr_t)module->begin,
                                     .pInputModule = module->begin,
                                     .pBuildFlags = module->build_options};
    /* We ask for no log and keep no handle from a failure: with several drivers, as beside an NPU, the loader returns
     * ones that crash when they are used. */
    ze_module_handle_t built = NULL;
    const ze_result_t result = xpu_ze.ModuleCreate(library->context, library->device, &source, &built, NULL);
    if (result == ZE_RESULT_ERROR_MODULE_BUILD_FAILURE)
        return xpu_host->fail(error, MOE_ERROR_DEVICE, "the GPU's driver could not compile the kernel %s",
                              module->name);
    MOE_TRY(xpu_ze_check(result, "zeModuleCreate", error));
    kernel->module = built;

    const ze_kernel_desc_t entry = {.stype = ZE_STRUCTURE_TYPE_KERNEL_DESC, .pKernelName = module->name};
    MOE_TRY(XPU_ZE(error, KernelCreate, kernel->module, &entry, &kernel->handle));
    return XPU_ZE(error, KernelSetGroupSize, kernel->handle, group_size, 1, 1);
}

moe_status xpu_library_kernel(xpu_library *library, const char *name, uint32_t group_size, xpu_kernel **kernel,
                              moe_error *error)
{
    uint32_t index = 0;
    while (index < MOE_COUNT_OF(modules) && strcmp(modules[index].name, name) != 0)
        index++;
    if (index == MOE_COUNT_OF(modules))
        return xpu_host->fail(error, MOE_ERROR_UNSUPPORTED, "xpu_wna16 was built without the kernel %s", name);

    *kernel = &library->kernels[index];
    pthread_mutex_lock(&library->building);
    const moe_status status = (*kernel)->handle ? MOE_OK : build(library, &modules[index], group_size, *kernel, error);
    if (status != MOE_OK)
        destroy_handles(*kernel);
    pthread_mutex_unlock(&library->building);
    return status;
}
