/* A layer config that has been checked and copied, with every default settled. */
#ifndef MOE_RUNTIME_CONFIG_H
#define MOE_RUNTIME_CONFIG_H

#include "moe/config.h"

/* `layer` points at the other members, so it stays where it was filled in. Without a gate, the gate's format is a copy
 * of up's. */
typedef struct moe_settled {
    moe_layer_config layer;
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
    moe_expert_format *formats;
} moe_settled;

/* `settled` starts zeroed. Whether or not this succeeds, moe_settled_free is to follow. */
moe_status moe_settle(moe_settled *settled, const moe_layer_config *config, moe_error *error);
void moe_settled_free(moe_settled *settled);

/* The share of that which single ops have too: the flags for inputs, the dtype and max_tokens. */
moe_status moe_settle_calls(moe_layer_config *layer, moe_error *error);

moe_status moe_check_range(const char *field, uint32_t value, uint32_t least, uint32_t most, moe_error *error);

/* What routing chooses among, apart from identity experts. */
static inline uint32_t moe_count_ids(const moe_layer_config *layer)
{
    return layer->num_ids ? layer->num_ids : layer->num_experts;
}

/* Of what the routed experts read and write. */
static inline uint32_t moe_routed_size(const moe_layer_config *layer)
{
    return layer->latent ? layer->latent->size : layer->hidden_size;
}

static inline int moe_is_gated(const moe_activation *activation)
{
    return !(activation->flags & MOE_ACTIVATION_UNGATED);
}

#endif
