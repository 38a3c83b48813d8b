/* The table of services that plugins are given. */
#ifndef MOE_RUNTIME_HOST_H
#define MOE_RUNTIME_HOST_H

#include "moe/plugin.h"

extern const moe_host moe_host_table;

#endif
