/* The names that a family's modules are published under. search.h finds those that a checkpoint really has. */
#ifndef MOE_CHECKPOINT_NAMES_H
#define MOE_CHECKPOINT_NAMES_H

#include "base/roles.h"
#include "checkpoint/bounds.h"
#include "checkpoint/families.h"

enum {
    MOE_NUM_PROJECTIONS = MOE_ROLE_DOWN + 1
};

/* Numbers a layer's matrices. The roles that have one matrix come first, and then each expert's. */
static inline size_t moe_matrix_index(moe_role role, uint32_t expert)
{
    return role > MOE_ROLE_DOWN ? (size_t)role : MOE_NUM_ROLES + (size_t)expert * MOE_NUM_PROJECTIONS + role;
}

static inline size_t moe_num_matrices(const moe_architecture *architecture)
{
    return moe_matrix_index(MOE_ROLE_GATE, architecture->config.num_experts);
}

static inline uint32_t moe_first_fixed(const moe_architecture *architecture)
{
    return architecture->config.num_experts - architecture->fixed_experts;
}

/* The first projection that experts have: MOE_ROLE_UP if they are not gated. */
static inline moe_role moe_first_projection(const moe_architecture *architecture)
{
    return architecture->config.activation.flags & MOE_ACTIVATION_UNGATED ? MOE_ROLE_UP : MOE_ROLE_GATE;
}

/* Where a layer's modules are. */
typedef struct moe_place {
    const moe_family *family;
    char prefix[MOE_NAME_BYTES * 2 / 3]; /* up to the layer's number */
    uint32_t layer;
    const char *block;
} moe_place;

/* `which` is 0 for the published names, and 1 for those in transformers' memory. */
moe_place moe_usual_place(const moe_family *family, uint32_t layer, int which);

bool moe_naming_has_stacks(moe_naming_kind naming);

/* These write MOE_NAME_BYTES at most. */
void moe_name_module(const moe_place *place, const char *module, char *name);
void moe_name_expert(const moe_place *place, moe_naming_kind naming, moe_role role, uint32_t expert, char *name);

/* For a role that has one matrix. */
void moe_name_single(const moe_place *place, moe_role role, char *name);

#endif
