/* Opens a shared library whose file people copy over, so that neither half a copy nor a later one can crash the host.
 */
#ifndef MOE_RUNTIME_LIBRARY_H
#define MOE_RUNTIME_LIBRARY_H

#include "moe/base.h"

#define MOE_ENTRY_POINT "moe_plugin_v1"
#define MOE_NO_ENTRY_POINT "it does not export " MOE_ENTRY_POINT ", the entry point of our ABI"

/* Gives a handle for dlsym, or NULL and a reason that starts with the path. The same handle comes back until the file
 * changes. It is never closed, since plugins leave threads and exit handlers behind that point into their code. */
void *moe_library_open(const char *path, moe_error *reason);

#endif
