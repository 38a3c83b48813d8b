/* The CPUs that our threads may use, in a process that may have an OpenMP runtime of its own.
 * The core and the CPU plugins each compile this, so it needs nothing but the C library. */
#ifndef MOE_BASE_AFFINITY_H
#define MOE_BASE_AFFINITY_H

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct moe_cpus {
    cpu_set_t sets[8]; /* one holds 1024 CPUs, and the kernel refuses a mask with less room than the machine may need */
    uint32_t count;    /* at least 1 */
    bool widened;      /* they are more than a new thread would inherit */
} moe_cpus;

/* The calling thread's mask. But where OpenMP has bound the thread to one of its places, all of those places. */
void moe_allowed_cpus(moe_cpus *cpus);

/* Starts a joinable thread on those CPUs. False if the system refuses. */
bool moe_start_thread(pthread_t *thread, const moe_cpus *cpus, void *(*start)(void *), void *context);

/* A handle for dlsym and dlclose on the OpenMP runtime that the process loaded first; NULL if it has none. */
void *moe_open_loaded_openmp(void);

#endif
