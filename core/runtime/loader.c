#include "runtime/loader.h"

#include "base/error.h"
#include "base/fork_gate.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "moe/cache_plugin.h"
#include "runtime/library.h"

#include <dlfcn.h>

#define MAX_NAME_LENGTH 63

static int is_valid_name(const char *name)
{
    const size_t length = name ? strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_") : 0;
    return length >= 1 && length <= MAX_NAME_LENGTH && name[length] == '\0';
}

typedef struct table_entry {
    const char *name;
    int missing;
} table_entry;

static moe_status check_entries(const table_entry *entries, size_t count, const char *table, moe_error *reason)
{
    for (size_t i = 0; i < count; i++) {
        if (entries[i].missing)
            return moe_fail(reason, MOE_ERROR_FORMAT, "is not a usable plugin: %s.%s is NULL", table, entries[i].name);
    }
    return MOE_OK;
}

static moe_status read_devices(moe_backend *backend, moe_error *reason)
{
    const moe_device_table *table = &backend->devices;
    if (MOE_STRUCT_READ(moe_device_table, &backend->devices, backend->plugin.devices, reason) != MOE_OK ||
        moe_check_flags("moe_device_table", 0, 0, table->reserved, reason) != MOE_OK)
        return moe_fail(reason, MOE_ERROR_UNSUPPORTED, "speaks another ABI: %s", reason->message);
    if (table->cache && table->cache->struct_size < sizeof(moe_cache_table))
        backend->devices.cache = NULL;
    backend->has_devices = 1;
    if (backend->plugin.platform == MOE_PLATFORM_CPU)
        return MOE_OK;

    const int graphs = table->record || table->replay || table->free_graph;
    const table_entry entries[] = {{"open", !table->open},
                                   {"close", !table->close},
                                   {"allocate", !table->allocate},
                                   {"free", !table->free},
                                   {"stream", !table->stream},
                                   {"upload", !table->upload},
                                   {"download", !table->download},
                                   {"wait", !table->wait},
                                   {"record", graphs && !table->record},
                                   {"replay", graphs && !table->replay},
                                   {"free_graph", graphs && !table->free_graph}};
    return check_entries(entries, MOE_COUNT_OF(entries), "moe_device_table", reason);
}

/* The reasons read on from the file's path. */
static moe_status read_plugin(moe_backend *backend, const moe_host *host, moe_error *reason)
{
    const moe_plugin *(*entry)(const moe_host *) = NULL;
    void *symbol = dlsym(backend->library, MOE_ENTRY_POINT);
    if (!symbol)
        return moe_fail(reason, MOE_ERROR_FORMAT, "is not a plugin: " MOE_NO_ENTRY_POINT);
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);

    /* An entry point keeps the table in a global, and threads may open runtimes at once. */
    static moe_gated_lock entry_lock;
    moe_lock_around_foreign_code(&entry_lock);
    const moe_plugin *theirs = entry(host);
    moe_unlock(&entry_lock);
    const moe_plugin *plugin = &backend->plugin;
    if (!theirs)
        return moe_fail(reason, MOE_ERROR_UNSUPPORTED, "is not a usable plugin: moe_plugin_v1 returned NULL");
    if (theirs->struct_size < offsetof(moe_plugin, release))
        return moe_fail(reason, MOE_ERROR_UNSUPPORTED,
                        "speaks another ABI: its moe_plugin.struct_size is %u, and the least is %zu",
                        theirs->struct_size, offsetof(moe_plugin, release));
    if (MOE_STRUCT_READ(moe_plugin, &backend->plugin, theirs, reason) != MOE_OK ||
        moe_check_flags("moe_plugin", plugin->flags, MOE_PLUGIN_AFTER_LISTED, plugin->reserved, reason) != MOE_OK)
        return moe_fail(reason, MOE_ERROR_UNSUPPORTED, "speaks another ABI: %s", reason->message);
    if (!moe_platform_name(plugin->platform))
        return moe_fail(reason, MOE_ERROR_UNSUPPORTED, "is for platform %d, which moe-runtime %s does not know",
                        (int)plugin->platform, moe_version());
    if (!is_valid_name(plugin->name))
        return moe_fail(reason, MOE_ERROR_FORMAT,
                        "is not a usable plugin: its name \"%.100s\" is not 1 to %d of a-z, 0-9 and _",
                        plugin->name ? plugin->name : "", MAX_NAME_LENGTH);

    const table_entry entries[] = {
        {"probe", !plugin->probe}, {"measure", !plugin->measure}, {"prepare", !plugin->prepare}, {"run", !plugin->run}};
    MOE_TRY(check_entries(entries, MOE_COUNT_OF(entries), "moe_plugin", reason));
    return plugin->devices ? read_devices(backend, reason) : MOE_OK;
}

int moe_backend_load(moe_backend *backend, const char *path, const moe_host *host, moe_error *reason)
{
    backend->library = moe_library_open(path, reason);
    if (!backend->library)
        return 0;
    if (read_plugin(backend, host, reason) == MOE_OK)
        return 1;
    moe_set_message(reason, "%s %s", path, reason->message);
    *backend = (moe_backend){0};
    return 0;
}
