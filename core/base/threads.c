#include "base/threads.h"

#include "base/affinity.h"
#include "base/error.h"
#include "base/numeric.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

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

/* More threads than a container's quota pays for are throttled, all together. */
static uint64_t within_cgroup(uint64_t threads)
{
    char line[PATH_MAX];
    char folder[PATH_MAX + sizeof CGROUP_ROOT];
    (void)snprintf(folder, sizeof folder, CGROUP_ROOT "%s/", read_line("/proc/self", "cgroup", "0::", line));
    while (strlen(folder) > strlen(CGROUP_ROOT)) {
        *strrchr(folder, '/') = '\0';
        char *period = NULL;
        const long long quota = strtoll(read_line(folder, "cpu.max", "", line), &period, 10);
        threads = within_quota(threads, quota, strtoll(period, NULL, 10));
    }
    const long long v1_quota = strtoll(read_line(CGROUP_ROOT "/cpu", "cpu.cfs_quota_us", "", line), NULL, 10);
    const long long v1_period = strtoll(read_line(CGROUP_ROOT "/cpu", "cpu.cfs_period_us", "", line), NULL, 10);
    return within_quota(threads, v1_quota, v1_period);
}

uint32_t moe_available_threads(void)
{
    moe_cpus cpus;
    moe_allowed_cpus(&cpus);
    return (uint32_t)within_cgroup(MOE_MIN(cpus.count, MOE_MAX_THREADS));
}

typedef struct job {
    moe_task *task;
    void *context;
    uint64_t count;
    _Atomic uint64_t next_index;
    atomic_uint next_worker;
    atomic_int failed;
    pthread_mutex_t lock; /* for the rest */
    uint64_t failed_index;
    moe_status status;
    moe_error *error;
} job;

static void work(job *shared, uint32_t worker)
{
    moe_error error;
    while (!atomic_load(&shared->failed)) {
        const uint64_t index = atomic_fetch_add(&shared->next_index, 1);
        if (index >= shared->count)
            return;
        error.message[0] = '\0';
        const moe_status status = shared->task(shared->context, index, worker, &error);
        if (status == MOE_OK)
            continue;
        atomic_store(&shared->failed, 1);
        pthread_mutex_lock(&shared->lock);
        if (index < shared->failed_index) {
            shared->failed_index = index;
            shared->status = moe_fail(shared->error, status, "%s", error.message);
        }
        pthread_mutex_unlock(&shared->lock);
    }
}

static void *start_worker(void *context)
{
    job *shared = context;
    work(shared, atomic_fetch_add(&shared->next_worker, 1));
    return NULL;
}

moe_status moe_parallel_for(uint32_t num_threads, uint64_t count, moe_task *task, void *context, moe_error *error)
{
    job shared = {.task = task,
                  .context = context,
                  .count = count,
                  .next_worker = 1,
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .failed_index = UINT64_MAX,
                  .error = error};
    /* If the system refuses a thread, the others take its share. */
    pthread_t threads[MOE_MAX_THREADS];
    uint32_t started = 0;
    moe_cpus cpus;
    if (MOE_MIN(num_threads, count) > 1)
        moe_allowed_cpus(&cpus);
    while (started + 1 < MOE_MIN(num_threads, count) &&
           moe_start_thread(&threads[started], &cpus, start_worker, &shared))
        started++;
    work(&shared, 0);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    pthread_mutex_destroy(&shared.lock);
    return shared.status;
}
