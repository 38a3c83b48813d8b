/* The route op:  one GEMM for the logits and the shared gate -> the choice of experts.
 *
 * Logits must be as good as f32. Products of 16-bit values are exact and the matrix cores add in f32, so only weights
 * with more bits need care: each such row is cut into two or three rows of bf16 that add up to it. The matrix has
 * [experts][terms] rows for the router, and then three for the shared gate, whose format a plugin is not told. */
#include "op.h"

static uint32_t router_terms(const moe_op_config *config)
{
    const moe_router *router = config->route->router;
    if (!router)
        return 0;
    const moe_dtype element = router->format.element;
    if (element != MOE_F16)
        return element == MOE_BF16 ? 1 : ROCM_F32_TERMS;
    return config->dtype == MOE_F16 && !rocm_find_arch(config->device->arch)->family->flushes_f16 ? 1 : ROCM_F16_TERMS;
}

static void describe(rocm_op *op)
{
    const moe_route_config *route = op->config->route;
    const uint32_t flags = route->router ? route->router->flags : 0;
    static const moe_format terms = {.element = MOE_BF16};
    rocm_gemm logits = {.role = MOE_ROLE_ROUTER,
                        .format = &terms,
                        .cols = route->hidden_size,
                        .input_type = op->config->dtype,
                        .has_bias = route_gemm_has_bias(op->config),
                        .router_terms = router_terms(op->config),
                        .choice_bias_bytes = flags & MOE_ROUTER_CHOICE_BIAS ? route->num_experts * sizeof(float) : 0};
    logits.router_rows = logits.router_terms * route->num_experts;
    const uint32_t rows = logits.router_rows + route->shared_gate * ROCM_F32_TERMS;
    logits.rows = MOE_MAX(rows, 1);
    op->routing = (rocm_routing){.per_token = 1};
    op->gemms[0] = rocm_gemm_describe(logits, op->config);
    op->num_gemms = rows != 0; /* an op that only normalizes, or adds identity experts, has none */
}

/* The workspace holds the logits, and then the staging. */
static uint64_t logits_bytes(const rocm_op *op, uint32_t tokens)
{
    return tokens * rocm_row_bytes(MOE_F32, rocm_gemm_output_cols(op->gemms));
}

static uint64_t workspace_bytes(const rocm_op *op, uint32_t tokens)
{
    return logits_bytes(op, tokens) + rocm_gemm_staging_bytes(op->gemms, tokens, 1);
}

static moe_status compute_logits(const rocm_op *op, const rocm_queue *queue, const moe_op_args *args, uint32_t first,
                                 uint32_t tokens, moe_error *error)
{
    rocm_gemm_params params = {.schedule.routing = op->routing,
                               .input = rocm_rows_from(args->input, op->config->dtype, op->gemms->cols, first),
                               .output = {args->workspace, NULL, rocm_gemm_output_cols(op->gemms), MOE_F32}};
    params.schedule.routing.tokens = tokens;
    params.schedule.tile_pairs = rocm_choose_tile(op->gemms, 1, &params.schedule.routing);
    return rocm_gemm_run(queue, op->gemms, params, (char *)args->workspace + logits_bytes(op, tokens), error);
}

static moe_status run(const rocm_op *op, const moe_op_args *args, uint32_t first, uint32_t tokens, moe_error *error)
{
    const moe_route_config *route = op->config->route;
    const rocm_queue queue = {op->module, args->stream};
    const bool chooses = route->router && args->expert_ids;
    if (route->shared_gate || (chooses && !args->logits))
        MOE_TRY(compute_logits(op, &queue, args, first, tokens, error));

    const float *computed = args->workspace;
    const uint32_t stride = rocm_gemm_output_cols(op->gemms);
    rocm_select_params select = {
        .num_experts = route->num_experts, .top_k = route->top_k, .num_identity_experts = route->num_identity_experts};
    rocm_grid grid = {tokens, 1, 0};
    if (chooses) {
        select.experts = (rocm_logits){computed, stride, op->gemms->router_terms};
        if (args->logits)
            select.experts = (rocm_logits){args->logits + (uint64_t)first * route->num_experts, route->num_experts, 1};
        select.router = *route->router;
        select.choice_bias = op->gemms->choice_bias;
        select.expert_scales = op->extras.expert_scales;
        select.token_table = op->extras.token_table;
        select.image_bias = op->extras.image_bias;
        select.logit_bias = args->logits ? NULL : op->logit_bias;
        select.has_host_logits = args->logits != NULL;
        select.token_ids = args->token_ids ? args->token_ids + first : NULL;
        grid.lds_bytes = (2 * route->num_experts + route->router->num_groups) * sizeof(uint32_t);
    }
    if (args->expert_ids) {
        select.ids = args->expert_ids + (uint64_t)first * route->top_k;
        select.weights = args->expert_weights + (uint64_t)first * route->top_k;
    }
    if (route->shared_gate) {
        select.shared = (rocm_logits){computed + op->gemms->router_rows, stride, ROCM_F32_TERMS};
        select.shared_weights = args->shared_weights + first;
    }
    if (op->extras.norm_weight || route->num_identity_experts) {
        select.norm_weight = op->extras.norm_weight;
        select.norm_epsilon = route->input_norm_epsilon;
        select.input = rocm_rows_from(args->input, op->config->dtype, route->hidden_size, first);
        if (args->output)
            select.output = rocm_rows_from(args->output, op->config->dtype, route->hidden_size, first);
    }
    return rocm_launch(&queue, rocm_select_experts, grid, &select, error);
}

const rocm_op_kind rocm_route_op = {describe, workspace_bytes, run};
