/* What every subcommand works with: the runtime, its devices, and the choice of a backend. */
#ifndef MOE_CLI_SESSION_H
#define MOE_CLI_SESSION_H

#include "moe/checkpoint.h"
#include "options.h"
#include "output.h"

enum {
    NUM_PLATFORMS = MOE_PLATFORM_XPU + 1
};

typedef struct session {
    const options *options;
    json_object *json; /* printed at the end, with --json, if it has any members */
    moe_runtime *runtime;
    moe_checkpoint *checkpoint;     /* NULL without a MODEL */
    const moe_backend_info *forced; /* by --backend or MOE_BACKEND */
    struct {
        bool tried;
        moe_device *device;
        moe_error absence;
    } platforms[NUM_PLATFORMS];
} session;

/* Close the session even if this fails. */
moe_status session_open(session *self, const command *which, const options *parsed, moe_error *error);
void session_close(session *self);

static inline bool given(const session *self, uint64_t option)
{
    return self->options->given & option;
}

/* The name to plan with. */
static inline const char *forced_name(const session *self)
{
    return self->forced ? self->forced->name : NULL;
}

/* A platform's device, or the --target; opened on first use. NULL if there is none. */
moe_device *session_device(session *self, moe_platform platform);

/* Whether --platform and a forced backend leave this backend in. */
bool session_includes(const session *self, const moe_backend_info *backend);

/* Why a backend cannot be used on this machine; NULL if it can. */
const char *session_obstacle(session *self, const moe_backend_info *backend);

typedef struct choice {
    moe_device *device;
    moe_plan *plan;
    const char *backend;   /* of the routed experts */
    json_object *verdicts; /* `backend` and `reason` for each that was considered, in order */
} choice;

/* Plans on the first platform that has a device and accepts the layer. If none does, it fails with
 * MOE_ERROR_UNSUPPORTED and leaves the verdicts. Free the choice in any case. */
moe_status choose_backend(session *self, const moe_layer_config *config, choice *chosen, moe_error *error);
void choice_free(choice *chosen);

/* Says which backend was chosen, and why the others were not. */
void say_choice(const session *self, const choice *chosen);

#endif
