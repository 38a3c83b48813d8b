/* A case's layer on every rank, with its runs recorded, and what it should hold as it is changed. */
#ifndef MOE_VERIFY_LIVE_H
#define MOE_VERIFY_LIVE_H

#include "call.h"
#include "planned.h"
#include "recipe.h"

enum {
    MAX_RUNS = 3,
    MAX_IDS = 16,
    MAX_BLOCKS = 256
};

/* One token count on one rank. It is recorded before the first update. */
typedef struct recorded {
    call call;
    moe_recording *graph;
    float *output; /* of the last replay */
} recorded;

typedef struct live_layer {
    const planned_case *planned;
    pantry pantry;
    recipe held; /* what the layers should hold now, as they should this map */
    int32_t map[MAX_IDS];
    moe_layer *layers[CASE_MAX_RANKS];
    recorded runs[CASE_MAX_RANKS][MAX_RUNS];
    batch tokens;
    size_t values;
    float *expected, *expected_before, *sum, *other;
    struct {
        void *memory;
        uint64_t bytes;
    } blocks[MAX_BLOCKS]; /* the layers' device memory */
} live_layer;

typedef enum setter {
    PREPARE,
    SET_EXPERT,
    SET_ROUTER,
    SET_WEIGHTS
} setter;

extern const char *const setter_names[];

/* Prepares, records and checks. Close it even if this fails. */
moe_status live_open(live_layer *self, const planned_case *planned, moe_error *error);
void live_close(live_layer *self);

/* Offers weights as the case stores them. PREPARE fills in `layer`, and the others change it. Only SET_EXPERT reads
 * `expert`. */
moe_status live_give(live_layer *self, setter how, uint32_t rank, moe_layer **layer, const recipe *wanted,
                     uint32_t expert, moe_error *error);
moe_status live_give_map(const live_layer *self, moe_layer *layer, const int32_t *map, uint32_t count,
                         moe_error *error);

moe_status live_replay(recorded *run, float *output, moe_error *error);

/* Replays every run. Each must be right for `held` and `map`, which must have changed what is right. */
moe_status live_check(live_layer *self, const char *after, moe_error *error);

#endif
