/* Reads one plugin's tables. Whatever is wrong with the file becomes a reason, never a failure or a crash. */
#ifndef MOE_RUNTIME_LOADER_H
#define MOE_RUNTIME_LOADER_H

#include "runtime/runtime.h"

/* Fills in the library, the plugin and its devices. Returns 0, with a reason, if it is no plugin that we can use. */
int moe_backend_load(moe_backend *backend, const char *path, const moe_host *host, moe_error *reason);

#endif
