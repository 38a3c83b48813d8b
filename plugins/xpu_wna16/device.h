/* The XPU device table, on Level Zero. */
#ifndef XPU_DEVICE_H
#define XPU_DEVICE_H

#include "moe/plugin.h"

extern const moe_device_table xpu_device_table;

#endif
