#include "runtime.h"

#include "base/numeric.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

/* hipDeviceProp_t is the one struct that we need and that changed: ROCm 6 laid it out anew, under a new function name.
 * The layout follows from the function that the library has, whichever headers this was built with. */
enum {
    ARCH_OFFSET_ROCM5 = 396,
    ARCH_OFFSET_ROCM6 = 1160,
    PROPERTIES_ROOM_BYTES = 4096
};

_Static_assert(offsetof(hipDeviceProp_t, gcnArchName) ==
                   (HIP_VERSION_MAJOR >= 6 ? ARCH_OFFSET_ROCM6 : ARCH_OFFSET_ROCM5),
               "gcnArchName has moved");
_Static_assert(sizeof(hipDeviceProp_t) <= PROPERTIES_ROOM_BYTES, "hipDeviceProp_t has grown");
_Static_assert(hipDeviceAttributeL2CacheSize == 19 && hipDeviceAttributeMultiprocessorCount == 63 &&
                   hipDeviceAttributeMaxSharedMemoryPerBlock == 74,
               "device attributes were renumbered");

rocm_functions rocm;
const moe_host *_Atomic rocm_host;

static hipError_t (*get_properties)(void *properties, int device);
static size_t arch_offset;
static char open_failure[512];

static void *open_library(void)
{
    static const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so",
                                        "/opt/rocm/lib/libamdhip64.so"};
    /* A copy that the host has loaded comes first, whatever its version: the host's streams belong to it. */
    static const int modes[] = {RTLD_NOLOAD, 0};
    char cause[400] = "";
    for (size_t mode = 0; mode < MOE_COUNT_OF(modes); mode++) {
        for (size_t i = 0; i < MOE_COUNT_OF(names); i++) {
            void *library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL | modes[mode]);
            if (library)
                return library;
            /* A library that is there but broken names what it lacks, which says more than a missing file. */
            const char *text = dlerror();
            if (modes[mode] == 0 && text && (!cause[0] || strncmp(text, names[i], strlen(names[i])) != 0))
                snprintf(cause, sizeof cause, "%s", text);
        }
    }
    snprintf(open_failure, sizeof open_failure, "cannot load the HIP runtime of ROCm 5, 6 or 7 (%s)", cause);
    return NULL;
}

static void *find(void *library, const char *name)
{
    void *symbol = dlsym(library, name);
    if (!symbol)
        snprintf(open_failure, sizeof open_failure, "libamdhip64 has no %s; ROCm 5 or later is needed", name);
    return symbol;
}

/* The library is never closed: its threads outlive any use that we make of it. */
static void open_once(void)
{
    void *library = open_library();
    if (!library)
        return;
#define ROCM_FIND(name) rocm.name = (__typeof__(rocm.name))find(library, #name);
    ROCM_FUNCTIONS(ROCM_FIND)
#undef ROCM_FIND
    void *current = dlsym(library, "hipGetDevicePropertiesR0600");
    get_properties = (__typeof__(get_properties))(current ? current : find(library, "hipGetDeviceProperties"));
    arch_offset = current ? ARCH_OFFSET_ROCM6 : ARCH_OFFSET_ROCM5;
}

moe_status rocm_runtime_open(moe_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    return open_failure[0] ? rocm_host->fail(error, MOE_ERROR_DEVICE, "%s", open_failure) : MOE_OK;
}

moe_status rocm_check(hipError_t result, const char *name, moe_error *error)
{
    if (result == hipSuccess)
        return MOE_OK;
    rocm.hipGetLastError(); /* clears it, or the host would take it for its own */
    return rocm_host->fail(error, result == hipErrorOutOfMemory ? MOE_ERROR_MEMORY : MOE_ERROR_DEVICE, "%s failed: %s",
                           name, rocm.hipGetErrorName(result));
}

moe_status rocm_read_arch(int device, char *arch, size_t size, moe_error *error)
{
    _Alignas(16) char properties[PROPERTIES_ROOM_BYTES] = {0};
    MOE_TRY(rocm_check(get_properties(properties, device), "hipGetDeviceProperties", error));
    const char *name = properties + arch_offset;
    snprintf(arch, size, "%.*s", (int)strcspn(name, ":"), name);
    return MOE_OK;
}

moe_status rocm_enter(int device, rocm_visit *visit, moe_error *error)
{
    visit->device = device;
    MOE_TRY(ROCM_CALL(error, hipGetDevice, &visit->previous));
    return visit->previous == device ? MOE_OK : ROCM_CALL(error, hipSetDevice, device);
}

moe_status rocm_leave(const rocm_visit *visit, moe_status status)
{
    if (visit->previous != visit->device)
        rocm.hipSetDevice(visit->previous);
    return status;
}
