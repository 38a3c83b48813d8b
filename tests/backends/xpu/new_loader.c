/* A Level Zero loader of version 1.10 or later, with one driver and no devices. Every call that this does not need
 * fails, zeInit and zeDriverGet among them. */
#include "xpu_wna16/loader.h"

static char driver;

static ze_result_t answer(const char *name, uint32_t *device_count)
{
    if (strcmp(name, "DeviceGet") != 0)
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    *device_count = 0;
    return ZE_RESULT_SUCCESS;
}

/* Under other names in C, since the header declares the real ones with their own parameters. */
#define DEFINE(name)                                                                                                   \
    MOE_API ze_result_t fake_##name(void *first, uint32_t *second) __asm__("ze" #name);                                \
    ze_result_t fake_##name(void *first __attribute__((unused)), uint32_t *second)                                     \
    {                                                                                                                  \
        return answer(#name, second);                                                                                  \
    }
XPU_ZE_FUNCTIONS(DEFINE)

MOE_API ze_result_t fake_init_drivers(uint32_t *count, void **drivers, const uint32_t *stype) __asm__("zeInitDrivers");

ze_result_t fake_init_drivers(uint32_t *count, void **drivers, const uint32_t *stype)
{
    if (*stype != 0x00020021)
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    if (drivers && *count > 0)
        drivers[0] = &driver;
    *count = 1;
    return ZE_RESULT_SUCCESS;
}
