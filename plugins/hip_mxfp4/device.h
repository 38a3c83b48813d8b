/* The ROCm device table. It serves any AMD GPU, including those that the kernels do not. */
#ifndef MOE_HIP_DEVICE_H
#define MOE_HIP_DEVICE_H

#include "moe/plugin.h"

extern const moe_device_table rocm_devices;

#endif
