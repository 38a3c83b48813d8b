/* Fills slots with a packer that works on the host. */
#ifndef MOE_RUNTIME_PACK_H
#define MOE_RUNTIME_PACK_H

#include "runtime/source.h"

/* A packer and the arrays that it fills. */
typedef struct moe_packed {
    struct moe_packed *next;
    moe_packer packer;
    moe_slot_array arrays[MOE_PACKER_ARRAYS];
} moe_packed;

/* Fills the slots that the source has weights for, and blocks until they are complete. */
moe_status moe_pack_on_host(const moe_packed *packed, moe_source *source, moe_error *error);

#endif
