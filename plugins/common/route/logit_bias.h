/* For backends whose GEMM adds the router's bias. Where a factor multiplies the product first, it cannot, and the bias
 * is kept apart, as f32 in device memory. */
#ifndef MOE_ROUTE_LOGIT_BIAS_H
#define MOE_ROUTE_LOGIT_BIAS_H

#include "base/try.h"
#include "moe/plugin.h"

static inline int route_scales_logits(const moe_op_config *config)
{
    return (config->needs & (MOE_NEEDS_INPUT_NORM | MOE_NEEDS_ROUTER_SCALING)) != 0;
}

static inline int route_has_bias(const moe_op_config *config)
{
    return config->route->router && config->route->router->flags & MOE_ROUTER_LOGIT_BIAS;
}

static inline int route_gemm_has_bias(const moe_op_config *config)
{
    return route_has_bias(config) && !route_scales_logits(config);
}

/* Its share of moe_op_sizes.slot_bytes. */
static inline uint64_t route_bias_bytes(const moe_op_config *config)
{
    return route_has_bias(config) && route_scales_logits(config) ? config->route->num_experts * sizeof(float) : 0;
}

static inline moe_status route_bias_pack(const void *context, const moe_tile *tile, moe_error *error)
{
    const moe_host *host = context;
    return host->read_bias(tile->source, MOE_ROLE_ROUTER, 0, tile->to[0], error);
}

/* Gives NULL if no bias is kept apart. */
static inline moe_status route_bias_load(const moe_host *host, const moe_op_config *config, moe_source *source,
                                         const float **bias, moe_error *error)
{
    const uint64_t bytes = route_bias_bytes(config);
    const moe_packer packer =
        MOE_INIT(moe_packer, .tiles = 1, .arrays = {{bytes, bytes}}, .context = host, .pack = route_bias_pack);
    void *arrays[MOE_PACKER_ARRAYS] = {0};
    if (bytes)
        MOE_TRY(host->load_slots(source, &packer, arrays, error));
    *bias = arrays[0];
    return MOE_OK;
}

#endif
