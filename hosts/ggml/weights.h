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

/* Who computes with a tensor. Its first use decides, so that it is repacked once. */
typedef enum weight_owner {
    OWNER_NONE,
    OWNER_RUNTIME,
    OWNER_GGML
} weight_owner;

typedef struct weight {
    struct weight *next;
    ggml_tensor *tensor;
    _Atomic weight_owner owner;
    _Atomic(repacked *) layer; /* ours, kept with its down projection */
    _Atomic(repacked *) twin;  /* ggml's */
    atomic_bool is_rewritten;  /* since it got an owner, so that only its stored bytes are right */
    atomic_bool is_left;       /* ggml has had to compute with it */
    bool is_tried;             /* for a layer, with or without success */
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

/* Gives up the memory of the stored bytes, which stay readable. Call it with the lock held. */
void weight_release(ggml_tensor *tensor);

/* False if the mapped experts are too large to repack, and can only be paged in from their file. */
bool weights_fit_in_memory(const ggml_tensor *one_of_them);

#endif
