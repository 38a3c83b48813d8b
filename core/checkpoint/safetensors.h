/* One mapped safetensors file. Opening checks every offset and size, so a tensor's bytes are always there. */
#ifndef MOE_CHECKPOINT_SAFETENSORS_H
#define MOE_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/bounds.h"
#include "checkpoint/files.h"
#include "moe/matrix.h"

/* The one key of a header that is no tensor's name. */
#define MOE_METADATA_KEY "__metadata__"

typedef struct moe_tensor_type {
    const char *name; /* as in the header */
    uint32_t bits;
    moe_dtype dtype; /* MOE_DTYPE_NONE if we have no such type */
} moe_tensor_type;

typedef struct moe_file_tensor {
    char *name;
    const moe_mapping *file;
    const moe_tensor_type *type;
    const char *data;
    uint64_t bytes;
    uint32_t rank;
    uint64_t shape[MOE_MAX_RANK];
} moe_file_tensor;

typedef struct moe_safetensors {
    char *path;
    moe_mapping mapping;
    moe_bytes header;         /* its JSON text, which the data follows */
    moe_file_tensor *tensors; /* sorted by name */
    size_t count;
} moe_safetensors;

/* NULL with a fault. Closing accepts NULL. */
moe_safetensors *moe_safetensors_open(const char *path, moe_fault *fault);
void moe_safetensors_close(moe_safetensors *file);

/* NULL if there is none. */
const moe_file_tensor *moe_safetensors_find(const moe_safetensors *file, const char *name);

/* The header's name for f32, f16 or bf16. */
const char *moe_safetensors_type_name(moe_dtype dtype);

/* A fault that reads "FILE: tensor NAME (TYPE [SHAPE]) ...". */
void moe_tensor_fault(const moe_file_tensor *tensor, moe_fault *fault, moe_status status, const char *format, ...)
    MOE_PRINTF(4);

#endif
