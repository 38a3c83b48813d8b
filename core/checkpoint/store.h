/* A model's tensors by name, whether in one file or in shards. A shard is mapped when it is first needed, and must
 * then still be the file that it was when the store was opened. */
#ifndef MOE_CHECKPOINT_STORE_H
#define MOE_CHECKPOINT_STORE_H

#include "checkpoint/safetensors.h"

typedef struct moe_store moe_store;

/* Which of a folder's files hold the weights. With neither field, they are found by their usual names. */
typedef struct moe_weights_choice {
    const char *file;    /* a safetensors file or an index, which config.json names; it wins over `variant` */
    const char *variant; /* as in moe_checkpoint_options */
} moe_weights_choice;

/* Reads the index, if there is one, and maps nothing. NULL with a fault, which is MOE_ERROR_IO if the weights have not
 * been downloaded. `folder` must outlive the store. Closing accepts NULL. */
moe_store *moe_store_open(const char *folder, moe_weights_choice choice, moe_fault *fault);
void moe_store_close(moe_store *store);

/* Learns the tensors' names, which without an index maps every file. The functions below need this to have worked. */
void moe_store_read_names(moe_store *store, moe_fault *fault);

/* A name with a layer's number in it, such as "model.layers.3.mlp.gate.weight". */
typedef struct moe_layer_name {
    const char *name;
    uint32_t layer;
    uint16_t number; /* where that begins in the name */
    uint16_t rest;   /* and what follows its dot */
} moe_layer_name;

/* All such names of one layer, in whichever part of the model. */
const moe_layer_name *moe_store_layer_names(const moe_store *store, uint32_t layer, size_t *count);

/* Maps nothing. */
bool moe_store_has(const moe_store *store, const char *name);

/* NULL if the model has no such tensor. It is a fault if the index promises one that cannot be had. */
const moe_file_tensor *moe_store_find(moe_store *store, const char *name, moe_fault *fault);

/* The same, but a missing tensor is a fault too. */
const moe_file_tensor *moe_store_require(moe_store *store, const char *name, moe_fault *fault);

/* The file that lists the tensors or else the folder, for messages. */
const char *moe_store_place(const moe_store *store);

/* Does moe_confirm_file for each file in which a tensor was found since the last call. */
void moe_store_confirm(moe_store *store, moe_fault *fault);

#endif
