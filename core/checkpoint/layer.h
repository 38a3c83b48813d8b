/* One MoE layer of a model: first as its JSON files describe it, then as its tensors hold it. */
#ifndef MOE_CHECKPOINT_LAYER_H
#define MOE_CHECKPOINT_LAYER_H

#include "checkpoint/families.h"
#include "checkpoint/quantization.h"

/* What all layers have in common. */
typedef struct moe_model {
    moe_family family;
    moe_dtype dtype;
    moe_quantization quantization;
} moe_model;

enum {
    MOE_NUM_PROJECTIONS = MOE_ROLE_DOWN + 1,
    MOE_NUM_ROLES = MOE_ROLE_LATENT_OUT + 1
};

/* Its config points into it, so it stays where it was allocated. */
typedef struct moe_model_layer {
    uint32_t index;
    moe_architecture architecture;
    moe_expert_format *formats;
    const moe_scheme **schemes; /* by slot; NULL once the layer has matrices */
    moe_matrix *matrices;       /* by slot; NULL before that */
} moe_model_layer;

/* The roles that have one matrix come first, and then each expert's. */
static inline size_t moe_slot(moe_role role, uint32_t expert)
{
    return role > MOE_ROLE_DOWN ? (size_t)role : MOE_NUM_ROLES + (size_t)expert * MOE_NUM_PROJECTIONS + role;
}

static inline size_t moe_num_slots(const moe_architecture *architecture)
{
    return moe_slot(MOE_ROLE_GATE, architecture->config.num_experts);
}

/* The first projection that experts have: MOE_ROLE_UP if they are not gated. */
static inline moe_role moe_first_projection(const moe_architecture *architecture)
{
    return architecture->config.activation.flags & MOE_ACTIVATION_UNGATED ? MOE_ROLE_UP : MOE_ROLE_GATE;
}

/* From the JSON files alone. NULL with a fault. */
moe_model_layer *moe_model_layer_describe(const moe_model *model, moe_json config, uint32_t index);

/* A new layer that has views of the tensors, and the formats that those turn out to have. NULL with a fault. */
moe_model_layer *moe_model_layer_load(const moe_model *model, const moe_model_layer *described, moe_store *store,
                                      moe_fault *fault);

/* Accepts NULL. */
void moe_model_layer_free(moe_model_layer *layer);

/* Completes the config with the formats of the layer's matrices or, if it has none yet, of its schemes. */
void moe_model_layer_finish(moe_model_layer *layer, moe_dtype dtype, moe_fault *fault);

/* Where a layer's modules are. */
typedef struct moe_place {
    const moe_family *family;
    const char *prefix; /* up to the layer's number */
    uint32_t layer;
    const char *block;
} moe_place;

/* These write MOE_NAME_BYTES at most. */
void moe_name_module(const moe_place *place, const char *module, char *name);
void moe_name_expert(const moe_place *place, const moe_naming *naming, moe_role role, uint32_t expert, char *name);
void moe_name_shared(const moe_place *place, const moe_naming *naming, moe_role projection, char *name);

/* The published name, within the block, of the router, the shared expert's weight or a latent projection. */
const char *moe_module_of(const moe_family *family, moe_role role);

#endif
