/* The arrays that only some families' route ops have. Every backend keeps them alike, as f32 in device memory. */
#ifndef MOE_ROUTE_EXTRAS_H
#define MOE_ROUTE_EXTRAS_H

#include "base/numeric.h"
#include "base/try.h"
#include "moe/plugin.h"

/* For moe_plugin.implements. */
#define ROUTE_EXTRA_NEEDS                                                                                              \
    (MOE_NEEDS_SQRT_SOFTPLUS | MOE_NEEDS_TOKEN_TABLE | MOE_NEEDS_ROUTER_SCALING | MOE_NEEDS_INPUT_NORM |               \
     MOE_NEEDS_IMAGE_BIAS | MOE_NEEDS_LOGIT_CAP | MOE_NEEDS_CHOICE_BY_LOGIT | MOE_NEEDS_IDENTITY_EXPERTS)

/* Each is NULL if the op has none. */
typedef struct route_extras {
    const float *expert_scales;
    const float *norm_weight; /* padded with zeros to a multiple of ROUTE_NORM_PADDING */
    const float *token_table; /* [vocab_size][top_k] */
    const float *image_bias;
} route_extras;

enum {
    ROUTE_NORM_PADDING = 8 /* the columns that a GPU's lane loads at once */
};

enum {
    ROUTE_EXPERT_SCALES,
    ROUTE_NORM_WEIGHT,
    ROUTE_TOKEN_TABLE,
    ROUTE_IMAGE_BIAS
};

typedef struct route_extras_reader {
    const moe_host *host;
    uint32_t vocab_size;
} route_extras_reader;

static inline moe_status route_extras_pack(const void *context, const moe_tile *tile, moe_error *error)
{
    static const moe_role roles[] = {[ROUTE_EXPERT_SCALES] = MOE_ROLE_EXPERT_SCALES,
                                     [ROUTE_NORM_WEIGHT] = MOE_ROLE_INPUT_NORM,
                                     [ROUTE_TOKEN_TABLE] = MOE_ROLE_TOKEN_TABLE,
                                     [ROUTE_IMAGE_BIAS] = MOE_ROLE_IMAGE_BIAS};
    const route_extras_reader *reader = context;
    for (size_t i = 0; i < MOE_COUNT_OF(roles); i++) {
        if (tile->to[i])
            MOE_TRY(reader->host->read_values(tile->source, roles[i], 0, 0,
                                              i == ROUTE_TOKEN_TABLE ? reader->vocab_size : 1, tile->to[i], error));
    }
    return MOE_OK;
}

static inline moe_packer route_extras_packer(const moe_op_config *config)
{
    const moe_route_config *route = config->route;
    const moe_router router = route->router ? *route->router : (moe_router){0};
    const uint64_t counts[] = {[ROUTE_EXPERT_SCALES] = router.flags & MOE_ROUTER_EXPERT_SCALES ? route->num_experts : 0,
                               [ROUTE_NORM_WEIGHT] = config->needs & MOE_NEEDS_INPUT_NORM
                                                         ? moe_round_up(route->hidden_size, ROUTE_NORM_PADDING)
                                                         : 0,
                               [ROUTE_TOKEN_TABLE] = (uint64_t)router.vocab_size * route->top_k,
                               [ROUTE_IMAGE_BIAS] = router.num_image_tokens ? route->num_experts : 0};
    moe_packer packer = MOE_INIT(moe_packer, .tiles = 1, .pack = route_extras_pack);
    for (size_t i = 0; i < MOE_COUNT_OF(counts); i++)
        packer.arrays[i] = (moe_packed_array){counts[i] * sizeof(float), counts[i] * sizeof(float)};
    return packer;
}

/* Their share of moe_op_sizes.slot_bytes. */
static inline uint64_t route_extras_bytes(const moe_op_config *config)
{
    const moe_packer packer = route_extras_packer(config);
    return moe_packer_bytes(&packer);
}

static inline moe_status route_extras_load(const moe_host *host, const moe_op_config *config, moe_source *source,
                                           route_extras *extras, moe_error *error)
{
    *extras = (route_extras){0};
    moe_packer packer = route_extras_packer(config);
    if (!moe_packer_bytes(&packer))
        return MOE_OK;
    void *reader = NULL, *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(host->allocate(source, MOE_MEMORY_HOST, sizeof(route_extras_reader), &reader, error));
    const moe_router *router = config->route->router;
    *(route_extras_reader *)reader = (route_extras_reader){host, router ? router->vocab_size : 0};
    packer.context = reader;
    MOE_TRY(host->load_slots(source, &packer, arrays, error));
    *extras = (route_extras){arrays[ROUTE_EXPERT_SCALES], arrays[ROUTE_NORM_WEIGHT], arrays[ROUTE_TOKEN_TABLE],
                             arrays[ROUTE_IMAGE_BIAS]};
    return MOE_OK;
}

#endif
