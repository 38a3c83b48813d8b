/* The buffer type that llama.cpp puts experts in, and what is known of each tensor there. To ggml it is plain host
 * memory, so any of its backends can compute what we do not. */
#ifndef MOE_GGML_WEIGHTS_H
#define MOE_GGML_WEIGHTS_H

#include "ggml_api.h"

#include <stdatomic.h>

/* A repacked form of some weights, which is freed with their buffer. */
typedef struct repacked {
    void (*free)(struct repacked *self);
} repacked;

/* Whose repacked form of a tensor there is. Its first use decides. We take it from ggml once we can compute with it, as
 * when an adapter is switched off, and never give it back: ggml then reads the stored bytes. */
typedef enum weight_owner {
    OWNER_NONE,
    OWNER_RUNTIME,
    OWNER_GGML
} weight_owner;

typedef struct weight {
    struct weight *next;
    ggml_tensor *tensor;
    _Atomic weight_owner owner;
    _Atomic(repacked *) layer;   /* ours, kept with its down projection */
    _Atomic(repacked *) twin;    /* ggml's */
    _Atomic uint32_t twin_holds; /* one for ggml's ownership, and one for each product that reads it */
    atomic_bool is_rewritten;    /* since it got an owner, so that only its stored bytes are right */
    atomic_bool is_left;         /* the latest graph needs ggml to compute with it */
    atomic_bool is_watched;   /* it did so in the latest run though the graph suits us, as when a program stops at it */
    atomic_bool is_announced; /* the log has said that ggml does */
    atomic_bool is_tried;     /* for a layer, with or without success */
    bool is_released;
} weight;

extern const struct ggml_backend_buffer_type_i weights_buffer_type;

/* `memory` is a part of a model that llama.cpp has mapped. */
ggml_backend_buffer_t weights_wrap(ggml_backend_buffer_type_t type, void *memory, size_t bytes);

/* NULL for a tensor in another's buffer, or in none that has memory. */
weight *weight_of(const ggml_tensor *tensor);

/* Held while a weight's owner is decided and it is repacked. Contexts on several threads may share a model. */
void weights_lock(void);
void weights_unlock(void);

/* The twin, which then lasts until it is let go; or NULL. */
repacked *weight_hold_twin(weight *w);
void weight_let_go_twin(weight *w);

/* Ends ggml's hold on any twin. Call it once, with the lock held. */
void weight_forget_twin(weight *w);

/* Gives up the memory of the stored bytes, which stay readable. Call it with the lock held. */
void weight_release(ggml_tensor *tensor);

/* False if the mapped experts are too large to repack, and can only be paged in from their file. */
bool weights_fit_in_memory(const ggml_tensor *one_of_them);

#endif
