/* The route op:  one GEMM for the logits and the shared gate -> the choice of experts.
 *
 * Logits must be as good as f32. Products of 16-bit values are exact and the matrix cores add in f32, so only weights
 * with more bits need care: each such row is cut into two or three rows of bf16 that add up to it. The matrix has
 * [terms][experts] rows for the router, and then three for the shared gate, whose format a plugin is not told. */
#include "op.h"
#include "pack.h"

#include <stdlib.h>

static uint32_t router_terms(const moe_op_config *config)
{
    const moe_router *router = config->route->router;
    if (!router)
        return 0;
    const moe_dtype element = router->format.element;
    if (element != MOE_F16)
        return element == MOE_BF16 ? 1 : ROCM_F32_TERMS;
    return config->dtype == MOE_F16 && !rocm_find_arch(config->device->arch)->flushes_f16 ? 1 : ROCM_F16_TERMS;
}

static uint32_t router_rows(const moe_op_config *config)
{
    return router_terms(config) * config->route->num_experts;
}

static bool router_has(const moe_op_config *config, uint32_t flag)
{
    return config->route->router && config->route->router->flags & flag;
}

static void describe(rocm_op *op)
{
    const moe_op_config *config = op->config;
    const rocm_gemm down = {.experts = 1,
                            .rows = router_rows(config) + config->route->shared_gate * ROCM_F32_TERMS,
                            .cols = config->route->hidden_size,
                            .input_type = config->dtype,
                            .has_bias = router_has(config, MOE_ROUTER_LOGIT_BIAS)};
    op->routing = (rocm_routing){.per_token = 1};
    const moe_format terms = {.element = MOE_BF16};
    op->down = rocm_gemm_describe(down, config, &terms, &terms);
}

/* ---- Memory. The workspace holds the logits, and then the staging. ---- */

static uint64_t logits_bytes(const rocm_op *op, uint32_t tokens)
{
    return tokens * rocm_row_bytes(MOE_F32, rocm_gemm_output_cols(&op->down));
}

static uint64_t choice_bias_bytes(const moe_op_config *config)
{
    return router_has(config, MOE_ROUTER_CHOICE_BIAS) ? config->route->num_experts * sizeof(float) : 0;
}

static void measure(const rocm_op *op, uint32_t tokens, moe_op_sizes *sizes)
{
    sizes->resident_bytes = rocm_packed_bytes(&op->down) + choice_bias_bytes(op->config);
    sizes->workspace_bytes = logits_bytes(op, tokens) + tokens * rocm_gemm_staging_bytes(&op->down);
}

/* Reads a matrix as `terms` matrices, one after the other, that add up to it. */
static moe_status read_terms(moe_source *source, moe_role role, uint32_t rows, uint32_t cols, uint32_t terms,
                             float *values, moe_error *error)
{
    const uint64_t count = (uint64_t)rows * cols;
    MOE_TRY(rocm_host->read_values(source, role, 0, 0, rows, values, error));
    for (uint64_t i = 0; i < (terms - 1) * count; i++) {
        const float leading = moe_f32_from_bits(moe_f32_bits(values[i]) & 0xffff0000);
        values[i + count] = isfinite(values[i]) ? values[i] - leading : 0;
        values[i] = leading;
    }
    return MOE_OK;
}

/* `values` is zeroed, and has room for the matrix and then its bias. */
static moe_status load_through(rocm_op *op, const rocm_arch *arch, moe_source *source, float *values, moe_error *error)
{
    const moe_op_config *config = op->config;
    const moe_route_config *route = config->route;
    float *bias = values + (uint64_t)op->down.rows * route->hidden_size;
    if (route->router)
        MOE_TRY(read_terms(source, MOE_ROLE_ROUTER, route->num_experts, route->hidden_size, router_terms(config),
                           values, error));
    if (route->shared_gate)
        MOE_TRY(read_terms(source, MOE_ROLE_SHARED_WEIGHT, 1, route->hidden_size, ROCM_F32_TERMS,
                           values + (uint64_t)router_rows(config) * route->hidden_size, error));
    if (op->down.has_bias)
        MOE_TRY(rocm_host->read_bias(source, MOE_ROLE_ROUTER, 0, bias, error));
    MOE_TRY(rocm_pack(&op->down, arch, &(rocm_weights){.source = source, .values = values, .bias = bias}, error));

    if (!choice_bias_bytes(config))
        return MOE_OK;
    void *memory = NULL;
    MOE_TRY(rocm_host->read_values(source, MOE_ROLE_CHOICE_BIAS, 0, 0, 1, values, error));
    MOE_TRY(rocm_host->allocate(source, MOE_MEMORY_DEVICE, choice_bias_bytes(config), &memory, error));
    op->choice_bias = memory;
    return rocm_host->upload(source, memory, values, choice_bias_bytes(config), error);
}

static moe_status load(rocm_op *op, const rocm_arch *arch, moe_source *source, moe_error *error)
{
    const uint64_t count = (uint64_t)op->down.rows * (op->down.cols + 1);
    float *values = calloc(count, sizeof *values);
    if (!values)
        return rocm_host->fail(error, MOE_ERROR_MEMORY, "no host memory for the %llu values of the router",
                               (unsigned long long)count);
    const moe_status status = load_through(op, arch, source, values, error);
    free(values);
    return status;
}

/* ---- Running ---- */

static moe_status compute_logits(const rocm_op *op, const rocm_queue *queue, const moe_op_args *args, uint32_t first,
                                 uint32_t tokens, moe_error *error)
{
    rocm_gemm_params params = {.schedule.routing = op->routing,
                               .input = rocm_rows_from(args->input, op->config->dtype, op->down.cols, first),
                               .output = {args->workspace, NULL, rocm_gemm_output_cols(&op->down), MOE_F32},
                               .pairs_per_row = 1};
    params.schedule.routing.tokens = tokens;
    params.schedule.tile_pairs = rocm_gemm_choose_tile(&op->down, &params.schedule.routing);
    return rocm_gemm_run(queue, &op->down, params, (char *)args->workspace + logits_bytes(op, tokens), error);
}

static moe_status run(const rocm_op *op, const moe_op_args *args, uint32_t first, uint32_t tokens, moe_error *error)
{
    const moe_route_config *route = op->config->route;
    const rocm_queue queue = {op->module, args->stream};
    const bool chooses = route->router && args->expert_ids;
    if (!chooses && !route->shared_gate)
        return MOE_OK;
    if (route->shared_gate || !args->logits)
        MOE_TRY(compute_logits(op, &queue, args, first, tokens, error));

    const float *computed = args->workspace;
    const uint32_t stride = rocm_gemm_output_cols(&op->down);
    rocm_select_params select = {.num_experts = route->num_experts, .top_k = route->top_k};
    rocm_grid grid = {tokens, 1, 0};
    if (chooses) {
        select.experts = (rocm_logits){computed, stride, route->num_experts, router_terms(op->config), 0};
        if (args->logits)
            select.experts =
                (rocm_logits){args->logits + (uint64_t)first * route->num_experts, route->num_experts, 0, 1, 0};
        select.router = *route->router;
        select.choice_bias = op->choice_bias;
        select.ids = args->expert_ids + (uint64_t)first * route->top_k;
        select.weights = args->expert_weights + (uint64_t)first * route->top_k;
        grid.lds_bytes = (2 * route->num_experts + route->router->num_groups) * sizeof(uint32_t);
    }
    if (route->shared_gate) {
        select.shared = (rocm_logits){computed + router_rows(op->config), stride, 1, ROCM_F32_TERMS, 0};
        select.shared_weights = args->shared_weights + first;
    }
    return rocm_launch(&queue, rocm_select_experts, grid, &select, error);
}

const rocm_op_kind rocm_route_op = {describe, measure, load, run};
