#include "session.h"

static const moe_platform preference[] = {MOE_PLATFORM_CUDA, MOE_PLATFORM_ROCM, MOE_PLATFORM_XPU, MOE_PLATFORM_CPU};

static moe_status find_forced(session *self, moe_error *error)
{
    const options *parsed = self->options;
    MOE_TRY(moe_runtime_find_backend(self->runtime, parsed->backend, &self->forced, error));
    const moe_backend_info *forced = self->forced;
    if (forced && forced->platform < 0)
        return report(error, MOE_ERROR_UNSUPPORTED, "backend %s cannot be used: %s", forced->name, forced->refusal);
    if (forced && given(self, WITH(PLATFORM)) && forced->platform != (int32_t)parsed->platform)
        return report(error, MOE_ERROR_ARGUMENT, "%s names %s, a backend for %s, but --platform is %s",
                      parsed->backend ? "--backend" : "MOE_BACKEND", forced->name,
                      moe_platform_name((moe_platform)forced->platform), moe_platform_name(parsed->platform));
    return MOE_OK;
}

/* The target stands in for its platform's device, and rules out the other platforms. */
static moe_status open_target(session *self, moe_error *error)
{
    const options *parsed = self->options;
    moe_device *target = NULL;
    MOE_TRY(moe_device_open_target(self->runtime, parsed->target, &target, error));
    moe_platform platform = moe_device_get_info(target)->platform;
    self->platforms[platform].device = target;
    for (size_t i = 0; i < NUM_PLATFORMS; i++) {
        self->platforms[i].tried = true;
        report(&self->platforms[i].absence, MOE_OK, "the target %s is a %s device", parsed->target,
               moe_platform_name(platform));
    }
    if (given(self, WITH(PLATFORM)) && platform != parsed->platform)
        return report(error, MOE_ERROR_ARGUMENT, "%s, but --platform is %s", self->platforms[0].absence.message,
                      moe_platform_name(parsed->platform));
    return MOE_OK;
}

moe_status session_open(session *self, const command *which, const options *parsed, moe_error *error)
{
    *self = (session){.options = parsed, .json = json_object_new_object()};
    moe_runtime_options wanted =
        MOE_INIT(moe_runtime_options, .flags = which->runtime_flags, .num_threads = parsed->threads);
    MOE_TRY(moe_runtime_open(&wanted, &self->runtime, error));
    if (parsed->backend || !which->ignores_backend_variable)
        MOE_TRY(find_forced(self, error));
    if (parsed->target)
        MOE_TRY(open_target(self, error));
    return parsed->model ? moe_checkpoint_open(parsed->model, &self->checkpoint, error) : MOE_OK;
}

void session_close(session *self)
{
    for (size_t i = 0; i < NUM_PLATFORMS; i++)
        moe_device_close(self->platforms[i].device);
    moe_checkpoint_close(self->checkpoint);
    moe_runtime_close(self->runtime);
    json_object_put(self->json);
}

moe_device *session_device(session *self, moe_platform platform)
{
    if (!self->platforms[platform].tried) {
        self->platforms[platform].tried = true;
        moe_device_open(self->runtime, platform, platform == MOE_PLATFORM_CPU ? 0 : self->options->device,
                        &self->platforms[platform].device, &self->platforms[platform].absence);
    }
    return self->platforms[platform].device;
}

static bool includes_platform(const session *self, int32_t platform)
{
    if (self->forced)
        return platform == self->forced->platform;
    if (self->options->target)
        return platform >= 0 && self->platforms[platform].device;
    return !given(self, WITH(PLATFORM)) || platform == (int32_t)self->options->platform;
}

bool session_includes(const session *self, const moe_backend_info *backend)
{
    return self->forced ? strcmp(backend->name, self->forced->name) == 0 : includes_platform(self, backend->platform);
}

const char *session_obstacle(session *self, const moe_backend_info *backend)
{
    if (backend->refusal)
        return backend->refusal;
    return session_device(self, (moe_platform)backend->platform) ? NULL
                                                                 : self->platforms[backend->platform].absence.message;
}

/* ---- Choosing ---- */

static void add_verdict(choice *chosen, const char *backend, const char *reason)
{
    json_object *verdict = append_object(chosen->verdicts);
    put_text(verdict, "backend", backend);
    put_text(verdict, "reason", reason);
}

static void add_obstacles(session *self, int32_t platform, choice *chosen)
{
    const moe_backend_info *backend = NULL;
    for (uint32_t i = 0; (backend = moe_runtime_backend(self->runtime, i)); i++) {
        if (backend->platform == platform && session_includes(self, backend))
            add_verdict(chosen, backend->name, session_obstacle(self, backend));
    }
}

/* A plan names the alternatives on its own platform. Where there was no device to plan for, this does. */
static void suggest_backends(session *self, const moe_layer_config *config, moe_error *error)
{
    const char *lead = "; these would work: ";
    const moe_backend_info *backend = NULL;
    for (uint32_t i = 0; (backend = moe_runtime_backend(self->runtime, i)); i++) {
        moe_plan *plan = NULL;
        if (!session_obstacle(self, backend) &&
            moe_plan_create(self->platforms[backend->platform].device, config, backend->name, &plan, NULL) == MOE_OK &&
            !moe_plan_get_info(plan)->refusal) {
            report(error, MOE_OK, "%s%s%s", error->message, lead, backend->name);
            lead = ", ";
        }
        moe_plan_free(plan);
    }
}

/* Leaves a plan in `chosen` if the device accepts the layer, and otherwise the reason in `error`. */
static moe_status try_device(session *self, moe_device *device, const moe_layer_config *config, choice *chosen,
                             moe_error *error)
{
    moe_plan *plan = NULL;
    MOE_TRY(moe_plan_create(device, config, forced_name(self), &plan, error));
    const char *refusal = moe_plan_get_info(plan)->refusal;
    const moe_verdict *verdict = NULL;
    for (uint32_t i = 0; (verdict = moe_plan_verdict(plan, 0, i)); i++) {
        /* A backend that takes the routed experts is of no use if another part has none. */
        bool stranded = refusal && !verdict->refusal && moe_plan_part(plan, 0)->backend;
        add_verdict(chosen, verdict->backend, stranded ? refusal : verdict->refusal);
    }
    if (refusal) {
        report(error, MOE_OK, "%s", refusal);
        moe_plan_free(plan);
        return MOE_OK;
    }
    chosen->device = device;
    chosen->plan = plan;
    chosen->backend = moe_plan_part(plan, 0)->backend;
    return MOE_OK;
}

moe_status choose_backend(session *self, const moe_layer_config *config, choice *chosen, moe_error *error)
{
    *chosen = (choice){.verdicts = json_object_new_array()};
    add_obstacles(self, -1, chosen);
    bool planned = false;
    for (size_t i = 0; i < MOE_COUNT_OF(preference) && !chosen->plan; i++) {
        moe_platform platform = preference[i];
        if (!includes_platform(self, platform))
            continue;
        moe_device *device = session_device(self, platform);
        if (device) {
            MOE_TRY(try_device(self, device, config, chosen, error));
            planned = true;
            continue;
        }
        add_obstacles(self, platform, chosen);
        if (self->forced)
            report(error, MOE_OK, "backend %s cannot be used: %s", self->forced->name,
                   session_obstacle(self, self->forced));
        else if (!planned)
            report(error, MOE_OK, "platform %s cannot be used: %s", moe_platform_name(platform),
                   self->platforms[platform].absence.message);
    }
    if (!planned)
        suggest_backends(self, config, error);
    return chosen->plan ? MOE_OK : MOE_ERROR_UNSUPPORTED;
}

void choice_free(choice *chosen)
{
    moe_plan_free(chosen->plan);
    json_object_put(chosen->verdicts);
    *chosen = (choice){0};
}

static bool is_installed(const session *self, const char *name)
{
    const moe_backend_info *backend = NULL;
    return moe_runtime_find_backend(self->runtime, name, &backend, NULL) != MOE_OK || backend->path;
}

void say_choice(const session *self, const choice *chosen)
{
    moe_error absent = {""};
    if (chosen->plan) {
        const moe_device_info *info = moe_device_get_info(chosen->device);
        say("Backend: %s, on %s (%s)", chosen->backend, info->name, info->arch);
    } else {
        say("Backend: none");
    }
    for (size_t i = 0; i < json_object_array_length(chosen->verdicts); i++) {
        json_object *verdict = json_object_array_get_idx(chosen->verdicts, i);
        const char *backend = json_object_get_string(json_object_object_get(verdict, "backend"));
        const char *reason = json_object_get_string(json_object_object_get(verdict, "reason"));
        if (!is_installed(self, backend))
            report(&absent, MOE_OK, "%s%s%s", absent.message, *absent.message ? ", " : "", backend);
        else if (reason)
            say("  %-12s no: %s", backend, reason);
        else
            say("  %-12s %s", backend, chosen->plan && strcmp(backend, chosen->backend) == 0 ? "chosen" : "would work");
    }
    if (*absent.message)
        say("  not installed: %s", absent.message);
}
