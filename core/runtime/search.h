/* Finds the plugins and puts them in order. */
#ifndef MOE_RUNTIME_SEARCH_H
#define MOE_RUNTIME_SEARCH_H

#include "runtime/runtime.h"

/* Fills in a runtime's backends, and the one that MOE_BACKEND forces. `host` is what the plugins are given. */
moe_status moe_search_backends(moe_runtime *runtime, const char *plugin_path, const moe_host *host, moe_error *error);

#endif
