/* What the kernels need to know of a GPU, from its name alone, so that probing touches no hardware. */
#ifndef XPU_ARCH_H
#define XPU_ARCH_H

#include <stdint.h>

/* The name for a version of Intel's graphics IP, as ze_device_ip_version_ext_t gives it; "xe" if it is not known. */
const char *xpu_arch_name(uint32_t ip_version);

/* The sub-group size that the XMX engines take: 8 or 16, or 0 if there are none or the name is not known. */
uint32_t xpu_arch_xmx_lanes(const char *name);

#endif
