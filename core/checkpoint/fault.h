/* The first thing that went wrong in a run of steps. After a fault, steps do nothing and return harmless values, so a
 * reader can take twenty fields in a row and check once. */
#ifndef MOE_CHECKPOINT_FAULT_H
#define MOE_CHECKPOINT_FAULT_H

#include "base/error.h"

#include <stdbool.h>

typedef struct moe_fault {
    moe_status status;
    moe_error *error; /* may be NULL */
} moe_fault;

void moe_fault_set(moe_fault *fault, moe_status status, const char *format, ...) MOE_PRINTF(3);

/* Reports errno for `path`. */
void moe_fault_system(moe_fault *fault, const char *path, const char *action);

/* Passes on the result of an allocation, and records a fault if that is NULL. */
static inline void *moe_allocated(moe_fault *fault, void *memory)
{
    if (!memory && !fault->status)
        fault->status = moe_out_of_memory(fault->error, "reading the checkpoint");
    return memory;
}

#endif
