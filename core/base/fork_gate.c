#include "base/fork_gate.h"

#include "base/mapping.h"

#include <pthread.h>
#include <time.h>

/* Ample for loading a plugin or for a self-check on the CPU, and all that a fork loses where waiting is in vain. */
#define PATIENCE_SECONDS 2

static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER; /* for all the rest, and for every lock's fields */
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static uint32_t generation = 1;
static uint32_t forks_waiting;
static uint32_t held, held_by_own_code;
static _Thread_local uint32_t held_here;

static void close_gate(void)
{
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += PATIENCE_SECONDS;
    pthread_mutex_lock(&gate);
    forks_waiting++;
    while (held > held_here && pthread_cond_timedwait(&changed, &gate, &limit) == 0)
        continue;
    while (held_by_own_code && !held_here)
        pthread_cond_wait(&changed, &gate);
}

static void open_gate(void)
{
    forks_waiting--;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&gate);
}

/* A new generation frees every lock. */
static void renew_gate(void)
{
    generation++;
    forks_waiting = held = held_by_own_code = held_here = 0;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pthread_mutex_unlock(&gate);
}

/* A load takes the mappings' lock inside the gate, and so must a fork. Its handlers run in reverse order, and
 * moe_guard_mappings registers the other one. */
__attribute__((constructor)) static void prepare_for_forks(void)
{
    moe_guard_mappings();
    (void)pthread_atfork(close_gate, open_gate, renew_gate);
}

static void take(moe_gated_lock *lock, bool is_foreign)
{
    pthread_mutex_lock(&gate);
    /* A thread that holds a lock already goes on, since the fork is waiting for it. */
    while (lock->held_in == generation || (forks_waiting && !held_here))
        pthread_cond_wait(&changed, &gate);
    *lock = (moe_gated_lock){generation, is_foreign};
    held++;
    held_here++;
    held_by_own_code += !is_foreign;
    pthread_mutex_unlock(&gate);
}

void moe_lock(moe_gated_lock *lock)
{
    take(lock, false);
}

void moe_lock_around_foreign_code(moe_gated_lock *lock)
{
    take(lock, true);
}

void moe_unlock(moe_gated_lock *lock)
{
    pthread_mutex_lock(&gate);
    if (lock->held_in == generation) {
        lock->held_in = 0;
        held--;
        held_here--;
        held_by_own_code -= !lock->is_foreign;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&gate);
}
