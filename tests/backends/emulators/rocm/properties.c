/* hipGetDeviceProperties, under the name and with the layout of one version of ROCm. Only the architecture is filled
 * in; the rest is rubbish, so that a read at the other version's offset shows. */
#include "emulator.h"

#include <stdio.h>
#include <string.h>

#ifdef EMULATE_ROCM5
#define GET_PROPERTIES hipGetDeviceProperties
enum {
    PROPERTIES_BYTES = 792,
    ARCH_OFFSET = 396,
    LOADS_GENERIC_CODE = 0
};
#else
#define GET_PROPERTIES hipGetDevicePropertiesR0600
enum {
    PROPERTIES_BYTES = 1472,
    ARCH_OFFSET = 1160,
    LOADS_GENERIC_CODE = 1
};
#endif

int emulator_loads_generic_code(void)
{
    return LOADS_GENERIC_CODE;
}

MOE_API int GET_PROPERTIES(char *properties, int device);

int GET_PROPERTIES(char *properties, int device)
{
    (void)device;
    memset(properties, '?', PROPERTIES_BYTES);
    snprintf(properties + ARCH_OFFSET, 256, "%s:sramecc+:xnack-", emulator_arch());
    return 0;
}
