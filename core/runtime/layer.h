/* A prepared layer. layer.c makes one, run.c runs it, and update.c changes it. */
#ifndef MOE_RUNTIME_LAYER_H
#define MOE_RUNTIME_LAYER_H

#include "runtime/plan.h"
#include "runtime/slots.h"

/* Holds and runs a bank in place of its backend. An expert cache has one for each of its banks. */
typedef struct moe_delegate {
    const moe_op *op; /* what the weights are read for */
    moe_arena arena;  /* of the slots that they are packed into */
    moe_status (*load)(struct moe_delegate *self, moe_source *source, moe_error *error);
    uint64_t (*workspace_bytes)(const struct moe_delegate *self, uint32_t num_tokens);
    moe_status (*run)(const struct moe_delegate *self, const moe_op_args *args, moe_error *error);
    /* Comes before some of those slots are filled again. */
    moe_status (*evict)(struct moe_delegate *self, moe_slice slots, moe_error *error);
    void (*release)(struct moe_delegate *self);
} moe_delegate;

typedef struct moe_step {
    const moe_op *op;
    void *prepared;
    moe_slots slots;
    moe_delegate *delegate; /* NULL if the op's backend has prepared it */
} moe_step;

struct moe_layer {
    moe_plan *plan;
    moe_arena arena;
    int copies_input; /* to the workspace, for a run in place */
    uint32_t num_steps;
    moe_step steps[]; /* in the order that they run */
};

/* A layer with room for its plan's steps, and none yet; NULL if memory is short. `options` may be NULL. */
moe_layer *moe_layer_start(const moe_plan *plan, const moe_prepare_options *options);

/* May set a step's delegate, which is then the layer's to release, even after a failure. */
typedef struct moe_adopter {
    moe_status (*adopt)(void *context, moe_layer *layer, moe_step *step, moe_error *error);
    void *context;
} moe_adopter;

/* As moe_layer_prepare, but offers each step to an adopter, unless that is all zero. */
moe_status moe_layer_make(const moe_plan *plan, const moe_weights *weights, const moe_prepare_options *options,
                          moe_adopter adopter, moe_layer **layer, moe_error *error);

/* Copies and checks the host's struct. */
moe_status moe_weights_read(moe_weights *weights, const moe_weights *their_weights, moe_error *error);

#endif
