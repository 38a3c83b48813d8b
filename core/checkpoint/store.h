/* A model's tensors by name, whether in one file or in shards. A shard is mapped when it is first needed. */
#ifndef MOE_CHECKPOINT_STORE_H
#define MOE_CHECKPOINT_STORE_H

#include "checkpoint/safetensors.h"

typedef struct moe_store moe_store;

/* Which of a folder's files hold the weights. With neither field, they are found by their usual names. */
typedef struct moe_weights_choice {
    const char *file;    /* a safetensors file or an index, which config.json names; it wins over `variant` */
    const char *variant; /* as in moe_checkpoint_options */
} moe_weights_choice;

/* NULL with a fault. `folder` must outlive the store. Closing accepts NULL. */
moe_store *moe_store_open(const char *folder, moe_weights_choice choice, moe_fault *fault);
void moe_store_close(moe_store *store);

/* Maps nothing. */
bool moe_store_has(const moe_store *store, const char *name);

/* NULL if the model has no such tensor. It is a fault if the index promises one that cannot be had. */
const moe_stored *moe_store_find(moe_store *store, const char *name, moe_fault *fault);

/* The same, but a missing tensor is a fault too. */
const moe_stored *moe_store_require(moe_store *store, const char *name, moe_fault *fault);

#endif
