/* The container: a GGUF file or a split set, with its keys and tensors. It knows nothing of models. */
#ifndef MOE_CHECKPOINT_GGUF_FILE_H
#define MOE_CHECKPOINT_GGUF_FILE_H

#include "checkpoint/gguf/keys.h"

enum {
    MOE_GGUF_RANK = 4
};

typedef struct moe_gguf_tensor {
    char name[MOE_GGUF_NAME_BYTES];
    uint32_t type_number;
    moe_dtype type;                /* MOE_DTYPE_NONE if we do not read it */
    uint64_t shape[MOE_GGUF_RANK]; /* columns first; 1 past its rank */
    uint64_t offset;
    uint64_t bytes; /* 0 without a type */
    const moe_mapping *file;
} moe_gguf_tensor;

typedef struct moe_gguf {
    moe_mapping *parts;
    uint32_t num_parts;
    moe_gguf_keys keys;       /* of the first part */
    moe_gguf_tensor *tensors; /* sorted by name */
    size_t num_tensors;
} moe_gguf;

/* Whether a path is a file that is named like a GGUF file, or starts like one. */
bool moe_is_gguf(const char *path);

/* A fault if the folder has GGUF files. It may have several models, and files that are none, so one must be named. */
void moe_refuse_gguf_folder(const char *folder, moe_fault *fault);

/* Maps every part, and checks that each tensor lies within its file and apart from the others. NULL with a fault. */
moe_gguf *moe_gguf_open(const char *path, moe_fault *fault);

/* Accepts NULL. */
void moe_gguf_close(moe_gguf *gguf);

/* The index of the first tensor whose name is not less than `name`. */
size_t moe_gguf_search(const moe_gguf *gguf, const char *name);

#endif
