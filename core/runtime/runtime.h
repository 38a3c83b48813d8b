/* The runtime: the backends that were found, in order of priority. */
#ifndef MOE_RUNTIME_RUNTIME_H
#define MOE_RUNTIME_RUNTIME_H

#include "base/fork_gate.h"
#include "moe/moe.h"
#include "moe/plugin.h"

typedef struct moe_backend {
    moe_backend_info info; /* owns its strings */
    void *library;         /* NULL if it did not load, or is shadowed */
    moe_plugin plugin;     /* of full size */
    moe_device_table devices;
    int has_devices;
    int rank;       /* within its platform; the least goes first */
    uint32_t found; /* breaks ties */
} moe_backend;

struct moe_op;

/* Decides whether to trust a backend whose probe accepts an op. `reason` is left empty if it passes, or if no check is
 * due. Only a lack of memory is a failure. */
typedef moe_status moe_backend_check(const struct moe_op *op, moe_device *device, const moe_backend *backend,
                                     moe_error *reason, moe_error *error);

struct moe_runtime {
    uint32_t flags;
    uint32_t num_threads;
    void (*log)(void *context, moe_log_level level, const char *message);
    void *log_context;
    moe_backend_check *check;
    char *forced; /* MOE_BACKEND; NULL if it is not set */
    moe_backend *backends;
    uint32_t num_backends;
    /* All that changes after opening: the self-checks made so far, each one block of memory. */
    moe_gated_lock checks_lock;
    void **checks;
    size_t num_checks;
};

/* The priority lists, best first. The last entry has no name. */
typedef struct moe_listed {
    moe_platform platform;
    const char *name;
    const char *alias;
} moe_listed;

extern const moe_listed moe_listed_backends[];

/* Tells the host, if it listens. The text is escaped as an error's is. */
void moe_log(const moe_runtime *runtime, moe_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Frees its strings. */
void moe_backend_free(moe_backend *backend);

/* NULL if there is none. Of a plugin and a file that is listed with a refusal under the same name, it gives the plugin.
 */
const moe_backend *moe_backend_named(const moe_runtime *runtime, const char *name);

/* As moe_runtime_find_backend. */
moe_status moe_backend_find(const moe_runtime *runtime, const char *name, const moe_backend **backend,
                            moe_error *error);

/* The backend that defines what is right; NULL if it did not load. */
const moe_backend *moe_backend_reference(const moe_runtime *runtime);

#endif
