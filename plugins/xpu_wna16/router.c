#include "router.h"

/* The arrays of the slot: two vectors of f32, padded with zeros. */
enum {
    CHOICE_BIAS,
    SHARED_GATE
};

static moe_status pack_vectors(const void *context, const moe_tile *tile, moe_error *error)
{
    (void)context;
    if (tile->to[CHOICE_BIAS])
        MOE_TRY(xpu_host->read_values(tile->source, MOE_ROLE_CHOICE_BIAS, 0, 0, 1, tile->to[CHOICE_BIAS], error));
    if (tile->to[SHARED_GATE])
        MOE_TRY(xpu_host->read_values(tile->source, MOE_ROLE_SHARED_WEIGHT, 0, 0, 1, tile->to[SHARED_GATE], error));
    return MOE_OK;
}

moe_packer xpu_route_packer(const moe_route_config *config)
{
    const bool biased = config->router && config->router->flags & MOE_ROUTER_CHOICE_BIAS;
    const uint64_t bias = biased ? config->num_experts * sizeof(float) : 0;
    const uint64_t gate = config->shared_gate * moe_round_up(config->hidden_size, XPU_ITEM_COLS) * sizeof(float);
    return MOE_INIT(moe_packer, .tiles = 1, .pack = pack_vectors, .arrays[CHOICE_BIAS] = {bias, bias},
                    .arrays[SHARED_GATE] = {gate, gate});
}

moe_status xpu_route_prepare(xpu_route *route, const moe_op_config *config, xpu_library *library, moe_source *source,
                             moe_error *error)
{
    const moe_route_config *wanted = config->route;
    const moe_router *router = wanted->router;
    route->config = config;
    if (router) {
        route->rules = (xpu_router){.num_experts = wanted->num_experts,
                                    .top_k = wanted->top_k,
                                    .scoring = router->scoring,
                                    .num_groups = router->num_groups,
                                    .top_groups = router->num_groups > 1 ? router->top_groups : 0,
                                    .group_top = router->group_top,
                                    .normalize = (router->flags & MOE_ROUTER_NORMALIZE) != 0,
                                    .norm_epsilon = router->norm_epsilon,
                                    .norm_min = router->norm_min,
                                    .scaling = router->scaling,
                                    .jitter = router->jitter,
                                    .logit_scaling = router->logit_scaling,
                                    .vocab_size = router->vocab_size,
                                    .first_image_token = router->first_image_token,
                                    .num_image_tokens = router->num_image_tokens,
                                    .logit_cap = router->logit_cap,
                                    .chooses_by_logit = (router->flags & MOE_ROUTER_CHOOSE_BY_LOGIT) != 0};
    } else if (wanted->num_identity_experts) {
        route->rules = (xpu_router){.num_experts = wanted->num_experts,
                                    .top_k = wanted->top_k,
                                    .num_identity_experts = wanted->num_identity_experts};
    }
    route->rules.input_norm_epsilon = wanted->input_norm_epsilon;
    MOE_TRY(route_extras_load(xpu_host, config, source, &route->extras, error));
    MOE_TRY(route_bias_load(xpu_host, config, source, &route->logit_bias, error));
    const moe_packer packer = xpu_route_packer(wanted);
    MOE_TRY(xpu_host->load_slots(source, &packer, route->vectors, error));
    return xpu_library_kernel(library, "route", XPU_LANES, &route->kernel, error);
}

void xpu_route_run(const xpu_route *route, const xpu_bank *bank, const moe_op_args *args, xpu_stream *stream)
{
    const moe_route_config *config = route->config->route;
    int32_t *ids = config->router || config->num_identity_experts ? args->expert_ids : NULL;
    xpu_results logits = {.values = args->logits, .stride = config->num_experts};
    if (config->router && ids && !args->logits)
        logits = xpu_bank_multiply(bank, args, stream);

    const xpu_input input = {.type = route->config->dtype, .cols = config->hidden_size, .stride = config->hidden_size};
    const size_t keys = MOE_MAX(route->rules.num_experts + route->rules.num_groups, 1);
    const route_extras *extras = &route->extras;
    xpu_router rules = route->rules;
    rules.logit_scaling = args->logits ? 0 : rules.logit_scaling;
    rules.logit_cap = args->logits ? 0 : rules.logit_cap;
    const xpu_argument arguments[] = {XPU_POINTER(logits.values),
                                      XPU_POINTER(route->vectors[CHOICE_BIAS]),
                                      XPU_POINTER(route->vectors[SHARED_GATE]),
                                      XPU_POINTER(args->input),
                                      XPU_POINTER(ids),
                                      XPU_POINTER(args->expert_weights),
                                      XPU_POINTER(args->shared_weights),
                                      {keys * sizeof(uint32_t), NULL},
                                      XPU_VALUE(rules),
                                      XPU_VALUE(input),
                                      XPU_VALUE(logits.stride),
                                      XPU_POINTER(extras->expert_scales),
                                      XPU_POINTER(extras->norm_weight),
                                      XPU_POINTER(extras->token_table),
                                      XPU_POINTER(extras->image_bias),
                                      XPU_POINTER(args->logits ? NULL : route->logit_bias),
                                      XPU_POINTER(args->token_ids),
                                      XPU_POINTER(args->output)};
    xpu_launch(stream, route->kernel, (ze_group_count_t){args->num_tokens, 1, 1}, arguments, MOE_COUNT_OF(arguments));
}
