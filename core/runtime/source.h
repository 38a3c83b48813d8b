/* The weights of an op, fetched from the host and checked, as a plugin reads them while it prepares. */
#ifndef MOE_RUNTIME_SOURCE_H
#define MOE_RUNTIME_SOURCE_H

#include "quant/window.h"
#include "runtime/memory.h"
#include "runtime/op.h"

/* Counts stored bytes for moe_prepare_options.progress. */
typedef struct moe_progress {
    const moe_prepare_options *options;
    pthread_mutex_t lock;
    uint64_t total;
    uint64_t done;
    uint64_t reported;
    uint64_t limit; /* the end of the current op, which a plugin that reads twice or pads must not pass */
} moe_progress;

void moe_progress_add(moe_progress *progress, uint64_t bytes);

typedef struct moe_fetched {
    moe_role role; /* the host's, as is the expert */
    uint32_t expert;
    moe_matrix view;
    moe_stored stored;
    void *downloads[2]; /* host copies of the group map and of the arrays, for a view of device memory */
    float *derived;     /* what `stored` reads, if router_weights.c has worked it out from the view */
} moe_fetched;

struct moe_source {
    const moe_op *op;
    uint32_t num_threads;
    moe_progress *progress;  /* may be NULL */
    moe_arena *arena;        /* while a plugin prepares, and while slots are filled */
    struct moe_slots *slots; /* remembers what the plugin loads; may be NULL */
    /* If it is set, the op's slots are these, in the order that the plugin asks for them, and are not filled. */
    const struct moe_packed *lent;
    moe_slice routed; /* the slots whose routed experts are fetched */
    int whole;        /* so is all else that the op reads */
    int on_device;    /* every matrix is still in device memory, where the host's functions cannot read it */
    int dry_run;      /* read and check all, but write no slot */
    moe_arena temporaries;
    void *staging; /* in `temporaries`, for a backend that packs on the device; NULL until it does */
    /* Gate, up and down of each slot in `routed`, and then the other roles in their order. Unused ones are zero.
     * A pool's source has none, and its slots start empty. */
    moe_fetched *matrices;
    size_t num_matrices;
};

/* Whether or not it succeeds, moe_source_close is to follow. */
moe_status moe_source_open(moe_source *source, const moe_op *op, const moe_weights *weights, uint32_t num_threads,
                           moe_error *error);

/* The same in two steps, for views that may be of device memory, after the work on `stream`. The first takes one routed
 * expert's slot, or MOE_ALL_SLOTS. */
#define MOE_ALL_SLOTS UINT32_MAX
moe_status moe_source_fetch(moe_source *source, const moe_op *op, const moe_weights *weights, uint32_t slot,
                            uint32_t num_threads, moe_error *error);
moe_status moe_source_check(moe_source *source, moe_device *device, void *stream, moe_error *error);

/* Copies arrays that are on the device to the host: those of one matrix, or with NULL those of all. */
moe_status moe_source_download(moe_source *source, moe_device *device, const moe_stored *only, moe_error *error);

/* For when all has been read, or reading has ended with `status`. A mapped file that changed meanwhile is the error. */
moe_status moe_source_finish(const moe_source *source, moe_status status, moe_error *error);

void moe_source_close(moe_source *source);

void moe_source_drop_staging(moe_source *source);

/* The slots whose weights it has. */
moe_slice moe_source_slots(const moe_source *source);

/* A matrix by the plugin's role and expert. */
moe_status moe_source_window(const moe_source *source, moe_role role, uint32_t expert, moe_window *window,
                             moe_error *error);

/* Has a backend prepare the op into an arena. `config` is the op's, or a copy for another device. */
moe_status moe_source_prepare(moe_source *source, const moe_backend *backend, const moe_op_config *config,
                              moe_arena *arena, void **prepared, moe_error *error);

#endif
