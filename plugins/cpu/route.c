/* The route op: logits from the linear op's kernels, in f32, and then a choice for each token. */
#include "base/try.h"
#include "common/soft_cap.h"
#include "inputs.h"
#include "linear.h"
#include "memory.h"

#define ROUTE_FUNCTION static inline
#include "common/route/softplus.h"

enum {
    PASS_TOKENS = 1024 /* bounds the workspace */
};

/* About what a token takes: for each expert that is ranked, and for each column of the shared expert's gate or the
 * input norm. */
static const double RANK_NS = 10;
static const double COLUMN_NS = 0.3;

/* What turns a token's logits into scores. */
typedef struct scorer {
    const float *logits;
    const float *choice_bias; /* may be NULL */
    moe_scoring scoring;
    float largest; /* these two serve the softmax */
    double total;
} scorer;

static scorer start_scoring(moe_scoring scoring, const float *logits, uint32_t experts)
{
    scorer token = {.logits = logits, .scoring = scoring, .largest = -INFINITY};
    if (scoring == MOE_SCORE_SIGMOID || scoring == MOE_SCORE_SQRT_SOFTPLUS)
        return token;
    for (uint32_t e = 0; e < experts; e++)
        token.largest = logits[e] > token.largest ? logits[e] : token.largest;
    for (uint32_t e = 0; e < experts; e++)
        token.total += expf(logits[e] - token.largest);
    return token;
}

/* In double, so that scores far below f32's range can still be normalized. */
static double sigmoid(double value)
{
    return 1 / (1 + exp(-value));
}

static double score_of(const scorer *token, uint32_t expert)
{
    const float logit = token->logits[expert];
    if (token->scoring == MOE_SCORE_SQRT_SOFTPLUS)
        return sqrtf(softplus(logit, expf(-fabsf(logit))));
    return token->scoring == MOE_SCORE_SIGMOID ? sigmoid(logit) : exp((double)logit - token->largest) / token->total;
}

/* Keys hold no NaN of their own, which leaves NaN free to mark those that are out of the running. */
static double as_key(double value)
{
    return isnan(value) ? -INFINITY : value;
}

/* Removes the first of the greatest keys, and returns its index. */
static uint32_t take_best(double *keys, uint32_t count)
{
    uint32_t best = 0;
    double greatest = -INFINITY;
    for (uint32_t i = count; i-- > 0;) {
        if (keys[i] >= greatest) {
            greatest = keys[i];
            best = i;
        }
    }
    keys[best] = NAN;
    return best;
}

/* On return, ranks[group] is NaN for the groups that are kept. */
static void choose_groups(const moe_router *router, const double *biased, uint32_t size, double *ranks)
{
    for (uint32_t group = 0; group < router->num_groups; group++, biased += size) {
        double best = -INFINITY;
        double second = -INFINITY;
        for (uint32_t i = 0; i < size; i++) {
            second = biased[i] > best ? best : MOE_MAX(second, biased[i]);
            best = MOE_MAX(best, biased[i]);
        }
        ranks[group] = as_key(router->group_top == 2 ? best + second : best);
    }
    for (uint32_t kept = 0; kept < router->top_groups; kept++)
        take_best(ranks, router->num_groups);
}

static void rank_experts(const cpu_op *op, const scorer *token, double *keys)
{
    const moe_router *router = op->config->route->router;
    const uint32_t experts = op->config->route->num_experts;
    const uint32_t group_size = experts / router->num_groups;
    const bool has_groups = router->num_groups > 1;
    double ranks[MOE_MAX_EXPERTS];
    if (token->choice_bias || has_groups) {
        const bool by_logit = router->flags & MOE_ROUTER_CHOOSE_BY_LOGIT;
        for (uint32_t e = 0; e < experts; e++)
            keys[e] = as_key((by_logit ? token->logits[e] : score_of(token, e)) +
                             (token->choice_bias ? token->choice_bias[e] : 0));
    }
    if (has_groups)
        choose_groups(router, keys, group_size, ranks);
    for (uint32_t e = 0; e < experts; e++) {
        if (has_groups && !isnan(ranks[e / group_size]))
            keys[e] = NAN;
        else if (!token->choice_bias)
            keys[e] = as_key(token->logits[e]);
    }
}

/* The chosen expert's share of a softmax over itself and those still in the running whose logits are near its own. */
static double sparsemixer_share(const float *logits, const double *keys, uint32_t experts, uint32_t chosen,
                                double jitter)
{
    const double top = logits[chosen];
    double total = 1;
    for (uint32_t e = 0; e < experts; e++) {
        const bool is_far = (top - logits[e]) / fmax(fabsf(logits[e]), top) > 2 * jitter;
        if (!isnan(keys[e]) && !is_far)
            total += exp(logits[e] - top);
    }
    return 1 / total;
}

static void choose_experts(const cpu_op *op, const scorer *token, int32_t *ids, double *scores)
{
    const moe_route_config *route = op->config->route;
    double keys[MOE_MAX_EXPERTS];
    rank_experts(op, token, keys);
    for (uint32_t k = 0; k < route->top_k; k++) {
        const uint32_t expert = take_best(keys, route->num_experts);
        ids[k] = (int32_t)expert;
        scores[k] = token->scoring == MOE_SCORE_SPARSEMIXER
                        ? sparsemixer_share(token->logits, keys, route->num_experts, expert, route->router->jitter)
                        : score_of(token, expert);
    }
}

static void look_up_experts(const cpu_op *op, const scorer *token, uint32_t token_id, int32_t *ids, double *scores)
{
    const moe_route_config *route = op->config->route;
    const bool known = token_id < route->router->vocab_size;
    for (uint32_t k = 0; k < route->top_k; k++) {
        ids[k] = known ? (int32_t)op->extras.token_table[(uint64_t)token_id * route->top_k + k] : -1;
        scores[k] = known ? score_of(token, (uint32_t)ids[k]) : 0;
    }
}

static void route_token(const cpu_op *op, const moe_op_args *args, uint64_t index, const float *logits)
{
    const moe_route_config *route = op->config->route;
    const moe_router *router = route->router;
    const uint32_t token_id = args->token_ids ? (uint32_t)args->token_ids[index] : UINT32_MAX;
    const bool is_image = token_id - router->first_image_token < router->num_image_tokens;
    scorer token = start_scoring(router->scoring, logits, route->num_experts);
    token.choice_bias = is_image ? op->extras.image_bias : op->choice_bias;
    int32_t *ids = args->expert_ids + index * route->top_k;
    float *weights = args->expert_weights + index * route->top_k;
    double scores[MOE_MAX_TOP_K];
    if (router->vocab_size && !is_image)
        look_up_experts(op, &token, token_id, ids, scores);
    else
        choose_experts(op, &token, ids, scores);

    double total = 0;
    for (uint32_t k = 0; k < route->top_k; k++)
        total += scores[k];
    total = router->flags & MOE_ROUTER_NORMALIZE ? fmax(total + router->norm_epsilon, router->norm_min) : 1;
    const float *scales = op->extras.expert_scales;
    for (uint32_t k = 0; k < route->top_k; k++)
        weights[k] = ids[k] < 0 ? 0 : (float)(router->scaling * scores[k] / total * (scales ? scales[ids[k]] : 1));
}

/* Writes the token's row if there is an output, and returns the reciprocal of its root mean square. */
static float normalize(const cpu_op *op, const moe_op_args *args, uint64_t token)
{
    const moe_dtype dtype = op->config->dtype;
    const uint32_t hidden_size = op->config->route->hidden_size;
    float values[CPU_PANEL_ROWS], sums[CPU_PANEL_ROWS] = {0};
    for (uint32_t col = 0; col < hidden_size; col += CPU_PANEL_ROWS) {
        cpu_load_values(op, dtype, args->input, token * hidden_size + col,
                        MOE_MIN(hidden_size - col, (uint32_t)CPU_PANEL_ROWS), values);
        for (size_t i = 0; i < CPU_PANEL_ROWS; i++)
            sums[i] += values[i] * values[i];
    }
    double squares = 0;
    for (size_t i = 0; i < CPU_PANEL_ROWS; i++)
        squares += sums[i];
    const float factor = (float)(1 / sqrt(squares / hidden_size + op->config->route->input_norm_epsilon));
    for (uint32_t col = 0; args->output && col < hidden_size; col += CPU_PANEL_ROWS) {
        const uint32_t count = MOE_MIN(hidden_size - col, (uint32_t)CPU_PANEL_ROWS);
        cpu_load_values(op, dtype, args->input, token * hidden_size + col, count, values);
        for (size_t i = 0; i < count; i++)
            values[i] = values[i] * factor * op->extras.norm_weight[col + i];
        cpu_store_values(op, dtype, args->output, token * hidden_size + col, count, values);
    }
    return factor;
}

static float weigh_shared_expert(const cpu_op *op, const void *input, uint64_t token)
{
    const uint32_t hidden_size = op->config->route->hidden_size;
    float sums[CPU_PANEL_ROWS] = {0};
    for (uint32_t col = 0; col < hidden_size; col += CPU_PANEL_ROWS) {
        float values[CPU_PANEL_ROWS];
        cpu_load_values(op, op->config->dtype, input, token * hidden_size + col,
                        MOE_MIN(hidden_size - col, (uint32_t)CPU_PANEL_ROWS), values);
        for (size_t i = 0; i < CPU_PANEL_ROWS; i++)
            sums[i] += values[i] * op->shared_weight[col + i];
    }
    double logit = 0;
    for (size_t i = 0; i < CPU_PANEL_ROWS; i++)
        logit += sums[i];
    return (float)sigmoid(logit);
}

static void pass_input_on(const cpu_op *op, const moe_op_args *args, uint64_t token)
{
    const moe_route_config *route = op->config->route;
    const moe_dtype dtype = op->config->dtype;
    float weight = 0;
    for (uint64_t pair = token * route->top_k; pair < (token + 1) * route->top_k; pair++) {
        if (route->num_experts - 1 - (uint32_t)args->expert_ids[pair] < route->num_identity_experts)
            weight += args->expert_weights[pair];
    }
    for (uint32_t col = 0; weight != 0 && col < route->hidden_size; col += CPU_PANEL_ROWS) {
        const uint32_t count = MOE_MIN(route->hidden_size - col, (uint32_t)CPU_PANEL_ROWS);
        float values[CPU_PANEL_ROWS], sums[CPU_PANEL_ROWS];
        cpu_load_values(op, dtype, args->input, token * route->hidden_size + col, count, values);
        cpu_load_values(op, dtype, args->output, token * route->hidden_size + col, count, sums);
        for (size_t i = 0; i < CPU_PANEL_ROWS; i++)
            sums[i] += weight * values[i];
        cpu_store_values(op, dtype, args->output, token * route->hidden_size + col, count, sums);
    }
}

typedef struct route_workspace {
    float *logits;
    void *linear;
} route_workspace;

static route_workspace place_workspace(const moe_op_config *config, uint32_t num_tokens, cpu_arena *arena)
{
    const moe_route_config *route = config->route;
    const uint32_t tokens = MOE_MIN(num_tokens, (uint32_t)PASS_TOKENS);
    route_workspace workspace = {.logits = cpu_take(arena, sizeof(float) * tokens * route->num_experts)};
    workspace.linear = cpu_take(arena, cpu_linear_workspace_bytes(config, route->hidden_size, tokens));
    return workspace;
}

static const float *finish_logits(const cpu_op *op, float *products, float norm_factor)
{
    const moe_route_config *route = op->config->route;
    const float factor = norm_factor * route->router->logit_scaling;
    for (uint32_t e = 0; route_scales_logits(op->config) && e < route->num_experts; e++)
        products[e] = products[e] * factor + (op->logit_bias ? op->logit_bias[e] : 0);
    for (uint32_t e = 0; route->router->logit_cap != 0 && e < route->num_experts; e++)
        products[e] = soft_cap(products[e], route->router->logit_cap);
    return products;
}

typedef struct route_pass {
    const cpu_op *op;
    const moe_op_args *args;
    float *products; /* of the router's matrix and the pass's tokens, unless the run has logits */
    uint64_t first_token;
} route_pass;

static void route_tokens(const void *context, uint64_t first, uint64_t end)
{
    const route_pass *run = context;
    const moe_op_args *args = run->args;
    const moe_route_config *route = run->op->config->route;
    for (uint64_t i = first, token = run->first_token + first; i < end; i++, token++) {
        if (route->num_identity_experts)
            pass_input_on(run->op, args, token);
        if (route->shared_gate)
            args->shared_weights[token] = weigh_shared_expert(run->op, args->input, token);
        const float norm_factor = run->op->extras.norm_weight ? normalize(run->op, args, token) : 1;
        if (!route->router || !args->expert_ids)
            continue;
        const float *logits = args->logits
                                  ? args->logits + token * route->num_experts
                                  : finish_logits(run->op, run->products + i * route->num_experts, norm_factor);
        route_token(run->op, args, token, logits);
    }
}

static void run_route(const cpu_op *op, const moe_op_args *args)
{
    const moe_route_config *route = op->config->route;
    const uint64_t row_bytes = (uint64_t)route->hidden_size * cpu_host->dtype_bits(op->config->dtype) / 8;
    const bool chooses = route->router && args->expert_ids;
    const uint32_t column_passes = route->shared_gate + (op->extras.norm_weight || route->num_identity_experts ? 2 : 0);
    const double token_ns = RANK_NS * chooses * route->num_experts + COLUMN_NS * column_passes * route->hidden_size;
    cpu_arena arena = cpu_workspace_arena(args->workspace);
    const route_workspace workspace =
        route->router ? place_workspace(op->config, args->num_tokens, &arena) : (route_workspace){0};

    for (uint64_t first = 0; first < args->num_tokens; first += PASS_TOKENS) {
        const uint32_t tokens = (uint32_t)MOE_MIN(args->num_tokens - first, PASS_TOKENS);
        if (chooses && !args->logits)
            cpu_run_linear(op, (const uint8_t *)args->input + first * row_bytes, tokens, MOE_F32, workspace.logits,
                           workspace.linear);
        cpu_run_job(op, &(cpu_job){.task = route_tokens,
                                   .context = &(route_pass){op, args, workspace.logits, first},
                                   .count = tokens,
                                   .nanoseconds = token_ns * tokens});
    }
}

static cpu_pack_spec router_matrix(const moe_op_config *config)
{
    const moe_route_config *route = config->route;
    return (cpu_pack_spec){.role = MOE_ROLE_ROUTER,
                           .rows = route->num_experts,
                           .cols = route->hidden_size,
                           .format = route->router->format,
                           .bias = route_gemm_has_bias(config),
                           .decoded = true};
}

/* The arrays of the op's vectors, in f32. */
enum {
    CHOICE_BIAS,
    SHARED_WEIGHT /* padded with zeros to whole panels */
};

static moe_status pack_vectors(const void *context, const moe_tile *tile, moe_error *error)
{
    (void)context;
    static const moe_role roles[] = {[CHOICE_BIAS] = MOE_ROLE_CHOICE_BIAS, [SHARED_WEIGHT] = MOE_ROLE_SHARED_WEIGHT};
    for (size_t i = 0; i < MOE_COUNT_OF(roles); i++) {
        if (tile->to[i])
            MOE_TRY(cpu_host->read_values(tile->source, roles[i], 0, 0, 1, tile->to[i], error));
    }
    return MOE_OK;
}

static moe_packer vectors_packer(const moe_op_config *config)
{
    const moe_route_config *route = config->route;
    const uint32_t flags = route->router ? route->router->flags : 0;
    const uint64_t bias = flags & MOE_ROUTER_CHOICE_BIAS ? sizeof(float) * route->num_experts : 0;
    const uint64_t weight = route->shared_gate ? sizeof(float) * moe_round_up(route->hidden_size, CPU_PANEL_ROWS) : 0;
    return MOE_INIT(moe_packer, .tiles = 1, .pack = pack_vectors,
                    .arrays = {[CHOICE_BIAS] = {bias, bias}, [SHARED_WEIGHT] = {weight, weight}});
}

static void measure_route(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const moe_route_config *route = config->route;
    const moe_packer vectors = vectors_packer(config);
    sizes->slot_bytes = moe_packer_bytes(&vectors) + route_extras_bytes(config) + route_bias_bytes(config);
    if (!route->router)
        return;
    const cpu_pack_spec spec = router_matrix(config);
    sizes->slot_bytes += cpu_slot_bytes(&spec);
    cpu_arena arena = cpu_workspace_arena(NULL);
    place_workspace(config, num_tokens, &arena);
    sizes->workspace_bytes = arena.used;
}

static moe_status prepare_route(cpu_op *op, moe_source *source, moe_error *error)
{
    const moe_route_config *route = op->config->route;
    const moe_packer vectors = vectors_packer(op->config);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(cpu_host->load_slots(source, &vectors, arrays, error));
    op->choice_bias = arrays[CHOICE_BIAS];
    op->shared_weight = arrays[SHARED_WEIGHT];
    MOE_TRY(route_extras_load(cpu_host, op->config, source, &op->extras, error));
    MOE_TRY(route_bias_load(cpu_host, op->config, source, &op->logit_bias, error));
    if (!route->router)
        return MOE_OK;
    const cpu_pack_spec spec = router_matrix(op->config);
    return cpu_load(op->config, op->kernels, &spec, source, &op->up, error);
}

const cpu_op_table cpu_route_op = {measure_route, prepare_route, run_route};
