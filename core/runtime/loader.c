/* Opens one plugin file. Whatever is wrong with it becomes a reason, never a failure or a crash. */
#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "runtime/runtime.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_NAME_LENGTH 63
#define LAST_ABI_SOUGHT 16

/* dlopen maps a library without checking its length, and one that was cut short raises SIGBUS. */
static int is_cut_short(int file, uint64_t size)
{
    ElfW(Ehdr) header;
    if (pread(file, &header, sizeof header, 0) != sizeof header || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
        header.e_phentsize != sizeof(ElfW(Phdr)) || header.e_phoff > size)
        return 0; /* dlopen has its own words for these */
    for (uint64_t i = 0; i < header.e_phnum; i++) {
        ElfW(Phdr) segment;
        if (pread(file, &segment, sizeof segment, (off_t)(header.e_phoff + i * sizeof segment)) != sizeof segment)
            return 1;
        if (segment.p_type == PT_LOAD && (segment.p_offset > size || segment.p_filesz > size - segment.p_offset))
            return 1;
    }
    return 0;
}

static moe_status check_file(const char *path, moe_error *reason)
{
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) {
        char text[128];
        return moe_fail(reason, MOE_ERROR_IO, "%s: %s", path, strerror_r(errno, text, sizeof text));
    }
    struct stat status;
    const char *flaw = NULL;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode))
        flaw = "it is not a regular file";
    else if (is_cut_short(file, (uint64_t)status.st_size))
        flaw = "the file is truncated";
    close(file);
    return flaw ? moe_fail(reason, MOE_ERROR_FORMAT, "%s is not a plugin: %s", path, flaw) : MOE_OK;
}

static moe_status explain_missing_entry(void *library, moe_error *reason)
{
    for (int version = 2; version <= LAST_ABI_SOUGHT; version++) {
        char symbol[32];
        (void)snprintf(symbol, sizeof symbol, "moe_plugin_v%d", version);
        if (dlsym(library, symbol))
            return moe_fail(reason, MOE_ERROR_UNSUPPORTED,
                            "speaks another ABI: it exports %s, and moe-runtime %s needs moe_plugin_v1", symbol,
                            moe_version());
    }
    return moe_fail(reason, MOE_ERROR_FORMAT, "is not a plugin: it does not export moe_plugin_v1");
}

static int is_valid_name(const char *name)
{
    const size_t length = name ? strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_") : 0;
    return length >= 1 && length <= MAX_NAME_LENGTH && name[length] == '\0';
}

typedef struct slot {
    const char *name;
    int missing;
} slot;

static moe_status check_slots(const slot *slots, size_t count, const char *table, moe_error *reason)
{
    for (size_t i = 0; i < count; i++) {
        if (slots[i].missing)
            return moe_fail(reason, MOE_ERROR_FORMAT, "is not a usable plugin: %s.%s is NULL", table, slots[i].name);
    }
    return MOE_OK;
}

static moe_status read_devices(moe_backend *backend, moe_error *reason)
{
    const moe_device_table *table = &backend->devices;
    if (MOE_STRUCT_READ(moe_device_table, &backend->devices, backend->plugin.devices, reason) != MOE_OK ||
        moe_check_flags("moe_device_table", 0, 0, table->reserved, reason) != MOE_OK)
        return moe_fail(reason, MOE_ERROR_UNSUPPORTED, "speaks another ABI: %s", reason->message);
    backend->has_devices = 1;
    if (backend->plugin.platform == MOE_PLATFORM_CPU)
        return MOE_OK;

    const int graphs = table->record || table->replay || table->free_graph;
    const slot slots[] = {{"open", !table->open},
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
    return check_slots(slots, MOE_COUNT_OF(slots), "moe_device_table", reason);
}

/* The reasons read on from the file's path. */
static moe_status read_plugin(moe_backend *backend, moe_error *reason)
{
    const moe_plugin *(*entry)(const moe_host *) = NULL;
    void *symbol = dlsym(backend->library, "moe_plugin_v1");
    if (!symbol)
        return explain_missing_entry(backend->library, reason);
    memcpy((void *)&entry, (const void *)&symbol, sizeof entry);

    /* An entry point keeps the table in a global, and threads may open runtimes at once. */
    static pthread_mutex_t entry_lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&entry_lock);
    const moe_plugin *theirs = entry(&moe_host_table);
    pthread_mutex_unlock(&entry_lock);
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

    const slot slots[] = {
        {"probe", !plugin->probe}, {"measure", !plugin->measure}, {"prepare", !plugin->prepare}, {"run", !plugin->run}};
    MOE_TRY(check_slots(slots, MOE_COUNT_OF(slots), "moe_plugin", reason));
    return plugin->devices ? read_devices(backend, reason) : MOE_OK;
}

int moe_backend_load(moe_backend *backend, const char *path, moe_error *reason)
{
    if (check_file(path, reason) != MOE_OK)
        return 0;
    /* Never unmapped: OpenMP and the GPU runtimes leave threads and exit handlers behind that point into the code. */
    backend->library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!backend->library) {
        const char *cause = dlerror(); /* NOLINT(concurrency-mt-unsafe): its state is per thread */
        const int names_file = cause && strncmp(cause, path, strlen(path)) == 0;
        moe_set_message(reason, "%s does not load%s%s", path, names_file ? "" : ": ",
                        names_file ? cause + strlen(path) : cause);
        return 0;
    }
    if (read_plugin(backend, reason) == MOE_OK)
        return 1;
    moe_set_message(reason, "%s %s", path, reason->message);
    dlclose(backend->library);
    *backend = (moe_backend){0};
    return 0;
}
