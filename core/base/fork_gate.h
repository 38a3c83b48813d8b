/* Locks that a forked child never inherits from a thread that it does not have.
 *
 * A fork waits at a gate until no other thread holds one, so that the child finds what they guard in order. They may be
 * nested, and their holder may fork. */
#ifndef MOE_BASE_FORK_GATE_H
#define MOE_BASE_FORK_GATE_H

#include <stdbool.h>
#include <stdint.h>

/* It starts as all zero, and needs no freeing. */
typedef struct moe_gated_lock {
    uint32_t held_in; /* the generation of the process in which it is held */
    bool is_foreign;
} moe_gated_lock;

void moe_lock(moe_gated_lock *lock);

/* For a holder that calls a plugin or the dynamic linker. Such code may itself be waiting for the fork: another
 * library's fork handler has taken its locks, or pthread_atfork blocks, as it does before glibc 2.36. So a fork waits
 * only so long, and what the lock guards must be in order during those calls. */
void moe_lock_around_foreign_code(moe_gated_lock *lock);

void moe_unlock(moe_gated_lock *lock);

#endif
