/* A parallel loop for code that lives in other people's processes.
 *
 * The calling thread starts on a job at once and can finish it alone. Workers join in as they find a core, and it waits
 * only for items that they have claimed. So a worker that is asleep, descheduled, lost in a fork or never started costs
 * nothing but its help. Where waiting for workers costs more than they save, the caller does without them for a while.
 *
 * Any number of threads may call it at once. */
#ifndef MOE_BASE_TEAM_H
#define MOE_BASE_TEAM_H

#include <stdbool.h>
#include <stdint.h>

typedef struct cpu_job {
    void (*task)(const void *context, uint64_t first, uint64_t end); /* does these items */
    const void *context;
    uint64_t count;        /* of items, which should cost about the same */
    double nanoseconds;    /* roughly what one fast core takes for them all */
    bool flush_subnormals; /* count them as 0, where some CPUs would take a hundred cycles over each */
} cpu_job;

/* A job of at least this length is always shared, since it outlasts any wait for a descheduled worker. */
#define CPU_LONG_JOB_NS 20e6

/* Does every item once, on at most `threads` threads, and blocks. It cannot fail. A thread that has done an item most
 * often goes on to the next. */
void cpu_parallel_for(uint32_t threads, const cpu_job *job);

/* Calls `jobs`, which calls cpu_parallel_for several times with the same `threads`. If they run on the host's OpenMP
 * threads, this makes them one parallel region, which saves about 5 us for each. `nanoseconds` is as for a job. */
void cpu_job_series(uint32_t threads, double nanoseconds, void (*jobs)(const void *context), const void *context);

int64_t cpu_now_ns(void);

#endif
