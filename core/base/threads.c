#include "base/threads.h"

#include "base/affinity.h"
#include "base/error.h"
#include "base/numeric.h"
#include "base/quota.h"

#include <stdatomic.h>
#include <stdlib.h>

uint32_t moe_available_threads(void)
{
    moe_cpus cpus;
    moe_allowed_cpus(&cpus);
    return (uint32_t)moe_threads_within_quota(MOE_MIN(cpus.count, MOE_MAX_THREADS));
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
