#include "session.h"

static moe_status list_backends(session *self, moe_error *error)
{
    (void)error;
    json_object *list = put_list(self->json, "backends");
    say("%-14s %-9s %s", "backend", "platform", "status");
    const moe_backend_info *backend = NULL;
    for (uint32_t i = 0; (backend = moe_runtime_backend(self->runtime, i)); i++) {
        if (!session_includes(self, backend))
            continue;
        const char *platform = backend->platform < 0 ? NULL : moe_platform_name((moe_platform)backend->platform);
        const char *obstacle = session_obstacle(self, backend);
        const char *device =
            obstacle ? NULL : moe_device_get_info(session_device(self, (moe_platform)backend->platform))->name;
        say("%-14s %-9s %s %s", backend->name, platform ? platform : "?", obstacle ? "unavailable:" : "available, on",
            obstacle ? obstacle : device);

        json_object *entry = append_object(list);
        put_text(entry, "name", backend->name);
        put_text(entry, "platform", platform);
        put_flag(entry, "available", !obstacle);
        put_text(entry, "reason", obstacle);
        put_text(entry, "device", device);
        put_text(entry, "path", backend->path);
    }
    return MOE_OK;
}

const command backends_command = {
    .name = "backends",
    .summary = "list the backends, and say why any cannot be used here",
    .description = "Lists each platform's backends in order of priority. One is available if its plugin loads and\n"
                   "its platform has a device. Plugins are found in $MOE_PLUGIN_PATH, then beside the library.",
    .accepted = WITH(BACKEND) | WITH(PLATFORM) | WITH(DEVICE),
    .ignores_backend_variable = true, /* this is where one looks when MOE_BACKEND is wrong */
    .run = list_backends,
};
