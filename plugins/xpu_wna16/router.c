#include "router.h"

#include <stdlib.h>

static uint64_t vector_bytes(uint32_t count)
{
    return moe_round_up(count, XPU_ITEM_COLS) * sizeof(float);
}

static bool has_choice_bias(const moe_route_config *config)
{
    return config->router && (config->router->flags & MOE_ROUTER_CHOICE_BIAS);
}

uint64_t xpu_route_resident_bytes(const moe_route_config *config)
{
    return (has_choice_bias(config) ? vector_bytes(config->num_experts) : 0) +
           (config->shared_gate ? vector_bytes(config->hidden_size) : 0);
}

/* A matrix of one row, as f32 and padded with zeros. */
static moe_status upload_vector(moe_source *source, moe_role role, uint32_t count, float **vector, moe_error *error)
{
    const uint64_t bytes = vector_bytes(count);
    MOE_TRY(xpu_host->allocate(source, MOE_MEMORY_DEVICE, bytes, (void **)vector, error));
    float *values = calloc(1, bytes);
    if (!values)
        return xpu_out_of_memory(error, bytes);
    moe_status status = xpu_host->read_values(source, role, 0, 0, 1, values, error);
    if (status == MOE_OK)
        status = xpu_host->upload(source, *vector, values, bytes, error);
    free(values);
    return status;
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
                                    .jitter = router->jitter};
    }
    if (has_choice_bias(wanted))
        MOE_TRY(upload_vector(source, MOE_ROLE_CHOICE_BIAS, wanted->num_experts, &route->choice_bias, error));
    if (wanted->shared_gate)
        MOE_TRY(upload_vector(source, MOE_ROLE_SHARED_WEIGHT, wanted->hidden_size, &route->shared_gate, error));
    return xpu_library_kernel(library, "route", XPU_LANES, &route->kernel, error);
}

void xpu_route_run(const xpu_route *route, const xpu_bank *bank, const moe_op_args *args, xpu_stream *stream)
{
    const moe_route_config *config = route->config->route;
    int32_t *ids = config->router ? args->expert_ids : NULL;
    xpu_results logits = {.values = args->logits, .stride = config->num_experts};
    if (ids && !args->logits)
        logits = xpu_bank_multiply(bank, args, stream);

    const xpu_input input = {.type = route->config->dtype, .cols = config->hidden_size, .stride = config->hidden_size};
    const size_t keys = MOE_MAX(route->rules.num_experts + route->rules.num_groups, 1);
    const xpu_argument arguments[] = {XPU_POINTER(logits.values),
                                      XPU_POINTER(route->choice_bias),
                                      XPU_POINTER(route->shared_gate),
                                      XPU_POINTER(args->input),
                                      XPU_POINTER(ids),
                                      XPU_POINTER(args->expert_weights),
                                      XPU_POINTER(args->shared_weights),
                                      {keys * sizeof(uint32_t), NULL},
                                      XPU_VALUE(route->rules),
                                      XPU_VALUE(input),
                                      XPU_VALUE(logits.stride)};
    xpu_launch(stream, route->kernel, (ze_group_count_t){args->num_tokens, 1, 1}, arguments, MOE_COUNT_OF(arguments));
}
