/* From a family's fields to its layers. */
#ifndef MOE_CHECKPOINT_ARCHITECTURE_H
#define MOE_CHECKPOINT_ARCHITECTURE_H

#include "checkpoint/bounds.h"
#include "checkpoint/families.h"

/* Which layers have experts. */
typedef struct moe_outline {
    uint32_t num_layers;
    bool is_moe[MOE_MAX_LAYERS];
} moe_outline;

/* A model with no MoE layer is a fault. */
void moe_read_outline(const moe_family *family, const moe_fields *fields, moe_outline *outline);

void moe_read_architecture(const moe_family *family, const moe_fields *fields, uint32_t layer,
                           moe_architecture *architecture);

#endif
