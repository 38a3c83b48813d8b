#include "checkpoint/names.h"

#include <stdio.h>

static const struct {
    const char *projections[MOE_NUM_PROJECTIONS];
    const char *stack; /* what comes between the block and a stack's name; NULL if experts lie one by one */
} namings[MOE_NUM_NAMINGS] = {
    [MOE_NAMING_USUAL] = {{"gate_proj", "up_proj", "down_proj"}, NULL},
    [MOE_NAMING_NUMBERED] = {{"w1", "w3", "w2"}, NULL},
    [MOE_NAMING_STACKED] = {{"gate_up_proj", "gate_up_proj", "down_proj"}, ".experts."},
    [MOE_NAMING_GRANITE] = {{"input_linear", "input_linear", "output_linear"}, "."},
    [MOE_NAMING_STEP] = {{"gate_proj", "up_proj", "down_proj"}, "."},
    [MOE_NAMING_ARIA] = {{"fc1", "fc1", "fc2"}, ".experts."},
    [MOE_NAMING_DBRX] = {{"w1", "v1", "w2"}, ".experts.mlp."},
    [MOE_NAMING_INKLING] = {{"w13_weight", "w13_weight", "w2_weight"}, ".experts."},
};

moe_place moe_usual_place(const moe_family *family, uint32_t layer, int which)
{
    moe_place place = {.family = family, .layer = layer, .block = family->blocks[which]};
    (void)snprintf(place.prefix, sizeof place.prefix, "%s", family->prefixes[which]);
    return place;
}

bool moe_naming_has_stacks(moe_naming_kind naming)
{
    return namings[naming].stack != NULL;
}

static const char *before_block(const moe_place *place)
{
    return place->block[0] ? "." : "";
}

void moe_name_module(const moe_place *place, const char *module, char *name)
{
    (void)snprintf(name, MOE_NAME_BYTES, "%s%u%s%s.%s", place->prefix, place->layer, before_block(place), place->block,
                   module);
}

void moe_name_expert(const moe_place *place, moe_naming_kind naming, moe_role role, uint32_t expert, char *name)
{
    if (namings[naming].stack)
        (void)snprintf(name, MOE_NAME_BYTES, "%s%u%s%s%s%s", place->prefix, place->layer, before_block(place),
                       place->block, namings[naming].stack, namings[naming].projections[role]);
    else
        (void)snprintf(name, MOE_NAME_BYTES, "%s%u%s%s.experts.%u.%s", place->prefix, place->layer, before_block(place),
                       place->block, expert, namings[naming].projections[role]);
}

static void name_shared(const moe_place *place, moe_role projection, char *name)
{
    const moe_family *family = place->family;
    if (family->naming == MOE_NAMING_INKLING) {
        moe_name_module(
            place, projection == MOE_ROLE_DOWN ? "shared_experts.shared_w2_weight" : "shared_experts.shared_w13_weight",
            name);
        return;
    }
    const bool beside = family->flags & MOE_FAMILY_SHARED_BESIDE || !place->block[0];
    const moe_naming_kind naming =
        family->naming == MOE_NAMING_GRANITE || !place->block[0] ? family->naming : MOE_NAMING_USUAL;
    (void)snprintf(name, MOE_NAME_BYTES, "%s%u.%s%s%s.%s", place->prefix, place->layer, beside ? "" : place->block,
                   beside ? "" : ".", family->shared, namings[naming].projections[projection]);
}

void moe_name_single(const moe_place *place, moe_role role, char *name)
{
    if (role <= MOE_ROLE_SHARED_DOWN)
        name_shared(place, role - MOE_ROLE_SHARED_GATE, name);
    else if (role == MOE_ROLE_SHARED_WEIGHT)
        moe_name_module(place, "shared_expert_gate", name);
    else if (role == MOE_ROLE_ROUTER)
        moe_name_module(place, place->family->router, name);
    else
        moe_name_module(place, place->family->latent[role - MOE_ROLE_LATENT_IN], name);
}
