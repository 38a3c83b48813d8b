#include "base/quota.h"

#include "base/numeric.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define CGROUP_ROOT "/sys/fs/cgroup"
#define FOLDER_BYTES (PATH_MAX + sizeof CGROUP_ROOT)

/* Finds the first line of a file that starts with `prefix`, and gives the rest of it; "" if there is none. */
static const char *read_line(const char *folder, const char *name, const char *prefix, char line[PATH_MAX])
{
    const int fits = snprintf(line, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
    FILE *file = fits ? fopen(line, "re") : NULL;
    if (!file)
        return "";
    const char *rest = NULL;
    while (!rest && fgets(line, PATH_MAX, file)) {
        line[strcspn(line, "\n")] = '\0';
        if (strncmp(line, prefix, strlen(prefix)) == 0)
            rest = line + strlen(prefix);
    }
    (void)fclose(file);
    return rest ? rest : "";
}

static uint64_t within_quota(uint64_t threads, long long quota, long long period)
{
    return quota > 0 && period > 0 ? MOE_MIN(threads, moe_ceil_div((uint64_t)quota, (uint64_t)period)) : threads;
}

/* Moves from "" to this process's cgroup, and then to each that holds it. False after the last. */
static bool next_cgroup(char folder[FOLDER_BYTES])
{
    char line[PATH_MAX];
    if (!*folder)
        (void)snprintf(folder, FOLDER_BYTES, CGROUP_ROOT "%s/", read_line("/proc/self", "cgroup", "0::", line));
    if (strlen(folder) <= strlen(CGROUP_ROOT))
        return false;
    *strrchr(folder, '/') = '\0';
    return true;
}

uint64_t moe_threads_within_quota(uint64_t threads)
{
    char line[PATH_MAX];
    for (char folder[FOLDER_BYTES] = ""; next_cgroup(folder);) {
        char *period = NULL;
        const long long quota = strtoll(read_line(folder, "cpu.max", "", line), &period, 10);
        threads = within_quota(threads, quota, strtoll(period, NULL, 10));
    }
    const long long v1_quota = strtoll(read_line(CGROUP_ROOT "/cpu", "cpu.cfs_quota_us", "", line), NULL, 10);
    const long long v1_period = strtoll(read_line(CGROUP_ROOT "/cpu", "cpu.cfs_period_us", "", line), NULL, 10);
    return within_quota(threads, v1_quota, v1_period);
}

static uint64_t read_number(const char *folder, const char *name, const char *prefix)
{
    char line[PATH_MAX];
    return strtoull(read_line(folder, name, prefix, line), NULL, 10);
}

/* A limit of 0 stands for none. Cached files count as used, but give way. */
static uint64_t within_limit(uint64_t bytes, uint64_t limit, uint64_t used, uint64_t files)
{
    const uint64_t kept = used - MOE_MIN(files, used);
    return limit ? MOE_MIN(bytes, limit - MOE_MIN(kept, limit)) : bytes;
}

uint64_t moe_available_memory(void)
{
    uint64_t bytes = within_limit(UINT64_MAX, 1024 * read_number("/proc", "meminfo", "MemAvailable:"), 0, 0);
    for (char folder[FOLDER_BYTES] = ""; next_cgroup(folder);)
        bytes = within_limit(bytes, read_number(folder, "memory.max", ""), read_number(folder, "memory.current", ""),
                             read_number(folder, "memory.stat", "active_file ") +
                                 read_number(folder, "memory.stat", "inactive_file "));
    const char *v1 = CGROUP_ROOT "/memory";
    return within_limit(bytes, read_number(v1, "memory.limit_in_bytes", ""),
                        read_number(v1, "memory.usage_in_bytes", ""), read_number(v1, "memory.stat", "total_cache "));
}
