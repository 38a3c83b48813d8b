/* Modules and kernels. A module is compiled when one of its kernels first runs. */
#include "opencl.h"

#include <sched.h>

struct _ze_module_handle_t {
    ze_context_handle_t context;
    ze_device_handle_t device;
    bool large_registers;
    atomic_int users; /* kernels, and launches that have not run */
    size_t bytes;
    uint32_t spirv[];
};

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char launches[4096];

const char *xpu_emulator_take_launches(void)
{
    static char taken[sizeof launches];
    pthread_mutex_lock(&log_lock);
    memcpy(taken, launches, sizeof taken);
    launches[0] = '\0';
    pthread_mutex_unlock(&log_lock);
    return taken;
}

void kernel_queued(const struct _ze_kernel_handle_t *kernel, ze_context_handle_t context, ze_device_handle_t device)
{
    ze_module_handle_t module = kernel->module;
    REQUIRE(module->context == context && module->device == device, "the list is of another context or device");
    for (const argument *each = kernel->arguments; each < kernel->arguments + MAX_ARGUMENTS; each++)
        REQUIRE(!each->bytes || pthread_equal(each->set_by, pthread_self()), "another thread set an argument");
    module->users++;
    pthread_mutex_lock(&log_lock);
    const size_t used = strlen(launches);
    snprintf(launches + used, sizeof launches - used, "%s%s ", kernel->name, module->large_registers ? "+" : "");
    pthread_mutex_unlock(&log_lock);
}

void kernel_execute(const struct _ze_kernel_handle_t *kernel, ze_group_count_t groups)
{
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    ze_module_handle_t module = kernel->module;
    pthread_mutex_lock(&turn);
    cl_kernel built = opencl_kernel(module->spirv, module->bytes, module->device->xmx_lanes, kernel->name);
    opencl_run(built, kernel, groups, module->context);
    clReleaseKernel(built);
    pthread_mutex_unlock(&turn);
    module->users--;
}

static ze_result_t module_create(ze_context_handle_t context, ze_device_handle_t device, const ze_module_desc_t *desc,
                                 ze_module_handle_t *created, ze_module_build_log_handle_t *log)
{
    REQUIRE(desc->format == ZE_MODULE_FORMAT_IL_SPIRV, "only SPIR-V is emulated");
    REQUIRE(!log, "build logs are not emulated");
    if (fails_now())
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    ze_module_handle_t module = zeroed(sizeof *module + desc->inputSize);
    module->context = context;
    module->device = device;
    module->large_registers = desc->pBuildFlags && strstr(desc->pBuildFlags, "-ze-opt-large-register-file");
    module->bytes = desc->inputSize;
    memcpy(module->spirv, desc->pInputModule, desc->inputSize);
    context->objects++;
    *created = module;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t module_destroy(ze_module_handle_t module)
{
    REQUIRE(module->users == 0, "the module still has kernels, or launches that have not run");
    module->context->objects--;
    free(module);
    return ZE_RESULT_SUCCESS;
}

/* Level Zero sets pointers and values with one function, OpenCL with two, so the kernel's signature has to be read. */
static uint32_t find_global_pointers(ze_module_handle_t module, const char *name)
{
    enum {
        HEADER_WORDS = 5,
        ID_BOUND_AT = 3,
        OP_ENTRY_POINT = 15,
        OP_TYPE_POINTER = 32,
        OP_FUNCTION = 54,
        OP_FUNCTION_PARAMETER = 55,
        CROSS_WORKGROUP = 5
    };
    bool *is_global_pointer = zeroed(module->spirv[ID_BOUND_AT]);
    uint32_t entry = 0, function = 0, count = 0, found = 0;
    const uint32_t *end = module->spirv + module->bytes / sizeof *end;
    for (const uint32_t *words = module->spirv + HEADER_WORDS; words < end; words += words[0] >> 16) {
        const uint32_t opcode = words[0] & 0xffff;
        if (opcode == OP_ENTRY_POINT && strcmp((const char *)&words[3], name) == 0)
            entry = words[2];
        else if (opcode == OP_TYPE_POINTER)
            is_global_pointer[words[1]] = words[2] == CROSS_WORKGROUP;
        else if (opcode == OP_FUNCTION)
            function = words[2];
        else if (opcode == OP_FUNCTION_PARAMETER && function == entry)
            found |= (uint32_t)is_global_pointer[words[1]] << count++;
    }
    free(is_global_pointer);
    REQUIRE(entry, "the module has no such kernel");
    return found;
}

static ze_result_t kernel_create(ze_module_handle_t module, const ze_kernel_desc_t *desc, ze_kernel_handle_t *kernel)
{
    *kernel = zeroed(sizeof **kernel);
    (*kernel)->module = module;
    snprintf((*kernel)->name, sizeof(*kernel)->name, "%s", desc->pKernelName);
    (*kernel)->global_pointers = find_global_pointers(module, desc->pKernelName);
    module->users++;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t kernel_destroy(ze_kernel_handle_t kernel)
{
    kernel->module->users--;
    free(kernel);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_group_size(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z)
{
    memcpy(kernel->group_size, (size_t[]){x, y, z}, sizeof kernel->group_size);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_argument(ze_kernel_handle_t kernel, uint32_t index, size_t bytes, const void *value)
{
    REQUIRE(index < MAX_ARGUMENTS && bytes && (!value || bytes <= MAX_ARGUMENT_BYTES), "no room for this argument");
    argument *set = &kernel->arguments[index];
    *set = (argument){.bytes = bytes, .is_null = !value, .set_by = pthread_self()};
    if (value)
        memcpy(set->value, value, bytes);
    if (index == 0)
        sched_yield(); /* gives a thread that shares the handle its chance */
    return ZE_RESULT_SUCCESS;
}

TABLE(Module, ze_module_dditable_t, .pfnCreate = module_create, .pfnDestroy = module_destroy)
TABLE(Kernel, ze_kernel_dditable_t, .pfnCreate = kernel_create, .pfnDestroy = kernel_destroy,
      .pfnSetGroupSize = set_group_size, .pfnSetArgumentValue = set_argument)
