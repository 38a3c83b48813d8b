/* A prepared layer. layer.c makes one, run.c runs it, and update.c changes it. */
#ifndef MOE_RUNTIME_LAYER_H
#define MOE_RUNTIME_LAYER_H

#include "runtime/plan.h"
#include "runtime/slots.h"

typedef struct moe_step {
    const moe_op *op;
    void *prepared;
    moe_slots slots;
} moe_step;

struct moe_layer {
    moe_plan *plan;
    moe_arena arena;
    int copies_input; /* to the workspace, for a run in place */
    uint32_t num_steps;
    moe_step steps[]; /* in the order that they run */
};

/* Copies and checks the host's struct. */
moe_status moe_weights_read(moe_weights *weights, const moe_weights *their_weights, moe_error *error);

#endif
