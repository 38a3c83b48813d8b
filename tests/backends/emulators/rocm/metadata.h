/* What an AMDGPU code object says of itself, in its ELF note. */
#ifndef MOE_EMULATOR_METADATA_H
#define MOE_EMULATOR_METADATA_H

#include "moe/base.h"

#include <stdbool.h>

MOE_BEGIN_DECLS

enum {
    MAX_KERNELS = 96
};

typedef struct kernel_metadata {
    char name[64];
    uint32_t argument_bytes; /* those that the host passes */
    uint32_t hidden_arguments;
    uint32_t lds_bytes;
    uint32_t scratch_bytes;
    uint32_t vector_registers; /* accumulation registers included */
    uint32_t spills;
    uint32_t max_threads;
    uint32_t wave_lanes;
} kernel_metadata;

typedef struct code_metadata {
    char target[64];  /* "amdgcn-amd-amdhsa--gfx942" */
    uint32_t version; /* of the code object format */
    uint32_t num_kernels;
    kernel_metadata kernels[MAX_KERNELS];
} code_metadata;

/* False if `image` is no code object. Like hipModuleLoadData, it trusts the image's own sizes. */
bool read_code_metadata(const void *image, code_metadata *metadata);

MOE_END_DECLS

#endif
