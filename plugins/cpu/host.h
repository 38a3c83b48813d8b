/* The core's services. The entry point sets this before anything else runs. */
#ifndef MOE_CPU_HOST_H
#define MOE_CPU_HOST_H

#include "moe/plugin.h"

extern const moe_host *cpu_host;

#endif
