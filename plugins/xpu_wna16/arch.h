/* What the kernels need to know of a GPU, from its name alone, so that probing touches no hardware. */
#ifndef XPU_ARCH_H
#define XPU_ARCH_H

#include <stdint.h>

/* The name for a version of Intel's graphics IP, as ze_device_ip_version_ext_t gives it. `xmx_lanes` is the width that
 * the driver reports: 0 for none, or -1 if it does not say. A GPU that we know otherwise, or not at all, is named by
 * it. */
const char *xpu_arch_name(uint32_t ip_version, int xmx_lanes);

/* The sub-group size that the XMX engines take: 8 or 16, or 0 if there are none or the name is not known. */
uint32_t xpu_arch_xmx_lanes(const char *name);

#endif
