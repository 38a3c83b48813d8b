/* The input norm, the router, the shared expert's gate and identity experts, a token at a time, as moe/config.h
 * defines them. */
#include "reference.h"

/* One token's figures, each [experts]. */
typedef struct ranking {
    double *logits;
    double *scores;
    double *keys;             /* what experts, or groups, are ranked by */
    uint8_t *dropped;         /* in a group that was not kept, or already chosen */
    uint8_t *taken;           /* scratch for choosing groups */
    const float *choice_bias; /* or NULL */
} ranking;

/* The op's matrices. */
enum {
    ROUTER,
    CHOICE_BIAS,
    SHARED_GATE,
    EXPERT_SCALES,
    TOKEN_TABLE,
    INPUT_NORM,
    IMAGE_BIAS
};

static uint64_t plan_route(const moe_op_config *config, matrix_slots matrices[OP_MATRICES])
{
    const moe_route_config *route = config->route;
    const uint32_t experts = route->router ? route->num_experts : 0;
    const moe_router router = route->router ? *route->router : (moe_router){0};
    const uint32_t has_choice_bias = (router.flags & MOE_ROUTER_CHOICE_BIAS) != 0;
    const uint32_t has_scales = (router.flags & MOE_ROUTER_EXPERT_SCALES) != 0;
    const uint32_t has_norm = (config->needs & MOE_NEEDS_INPUT_NORM) != 0;
    matrices[ROUTER] = (matrix_slots){MOE_ROLE_ROUTER, NULL, experts, route->hidden_size, {0}};
    matrices[CHOICE_BIAS] = (matrix_slots){MOE_ROLE_CHOICE_BIAS, NULL, has_choice_bias, experts, {0}};
    matrices[SHARED_GATE] = (matrix_slots){MOE_ROLE_SHARED_WEIGHT, NULL, route->shared_gate, route->hidden_size, {0}};
    matrices[EXPERT_SCALES] = (matrix_slots){MOE_ROLE_EXPERT_SCALES, NULL, has_scales, experts, {0}};
    matrices[TOKEN_TABLE] = (matrix_slots){MOE_ROLE_TOKEN_TABLE, NULL, router.vocab_size, route->top_k, {0}};
    matrices[INPUT_NORM] = (matrix_slots){MOE_ROLE_INPUT_NORM, NULL, has_norm, route->hidden_size, {0}};
    matrices[IMAGE_BIAS] = (matrix_slots){MOE_ROLE_IMAGE_BIAS, NULL, router.num_image_tokens != 0, experts, {0}};
    return experts * (3 * sizeof(double) + 2);
}

/* NULL if the op has no such matrix. */
static const float *values_of(const reference_op *op, int index)
{
    return (const float *)matrix_in_slot(&op->matrices[index], 0).codes;
}

static double dot_with_token(const reference_op *op, const float *row, const moe_op_args *args, uint64_t token)
{
    const uint32_t hidden = op->config->route->hidden_size;
    double sum = 0;
    for (uint32_t i = 0; i < hidden; i++)
        sum += (double)row[i] * moe_load_float(op->config->dtype, args->input, token * hidden + i);
    return sum;
}

static double sigmoid(double value)
{
    return 1 / (1 + exp(-value));
}

static double sqrt_softplus(double value)
{
    return sqrt(value > 0 ? value + log1p(exp(-value)) : log1p(exp(value)));
}

static double rankable(double value)
{
    return isnan(value) ? -INFINITY : value;
}

/* The greatest key that is not excluded, and of equals the first. One is always left. */
static uint32_t best_of(const double *keys, const uint8_t *excluded, uint32_t count)
{
    uint32_t best = count;
    for (uint32_t i = 0; i < count; i++) {
        if (!excluded[i] && (best == count || rankable(keys[i]) > rankable(keys[best])))
            best = i;
    }
    return best;
}

static void score(moe_scoring scoring, const ranking *r, uint32_t experts)
{
    double largest = -INFINITY;
    double sum = 0;
    for (uint32_t e = 0; e < experts; e++)
        largest = fmax(largest, r->logits[e]);
    for (uint32_t e = 0; e < experts; e++)
        sum += exp(r->logits[e] - largest);
    for (uint32_t e = 0; e < experts; e++)
        r->scores[e] = scoring == MOE_SCORE_SIGMOID         ? sigmoid(r->logits[e])
                       : scoring == MOE_SCORE_SQRT_SOFTPLUS ? sqrt_softplus(r->logits[e])
                                                            : exp(r->logits[e] - largest) / sum;
}

static void drop_groups(const reference_op *op, const ranking *r)
{
    const moe_router *router = op->config->route->router;
    const uint32_t experts = op->config->route->num_experts;
    const uint32_t size = experts / router->num_groups;

    for (uint32_t group = 0; group < router->num_groups; group++) {
        double first = -INFINITY;
        double second = -INFINITY;
        for (uint32_t e = group * size; e < (group + 1) * size; e++) {
            const double biased = rankable(r->scores[e] + (r->choice_bias ? r->choice_bias[e] : 0));
            second = fmax(second, fmin(first, biased));
            first = fmax(first, biased);
        }
        r->keys[group] = router->group_top == 2 ? first + second : first;
    }
    memset(r->taken, 0, router->num_groups);
    memset(r->dropped, 1, experts);
    for (uint32_t kept = 0; kept < router->top_groups; kept++) {
        const uint32_t group = best_of(r->keys, r->taken, router->num_groups);
        r->taken[group] = 1;
        memset(r->dropped + (size_t)group * size, 0, size);
    }
}

static double sparsemixer_weight(const ranking *r, uint32_t experts, uint32_t chosen, double jitter)
{
    const double largest = r->logits[chosen];
    double sum = 0;
    for (uint32_t e = 0; e < experts; e++) {
        const double z = r->logits[e];
        if (!r->dropped[e] && !((largest - z) / fmax(fabs(z), largest) > 2 * jitter))
            sum += exp(z - largest);
    }
    return 1 / sum;
}

static void choose(const reference_op *op, const ranking *r, int32_t *ids, double *chosen)
{
    const moe_route_config *route = op->config->route;
    const moe_router *router = route->router;
    drop_groups(op, r);
    const double *unbiased = router->flags & MOE_ROUTER_CHOOSE_BY_LOGIT ? r->logits : r->scores;
    for (uint32_t e = 0; e < route->num_experts; e++)
        r->keys[e] = r->choice_bias ? unbiased[e] + r->choice_bias[e] : r->logits[e];
    for (uint32_t k = 0; k < route->top_k; k++) {
        const uint32_t e = best_of(r->keys, r->dropped, route->num_experts);
        chosen[k] = router->scoring == MOE_SCORE_SPARSEMIXER
                        ? sparsemixer_weight(r, route->num_experts, e, router->jitter)
                        : r->scores[e];
        ids[k] = (int32_t)e;
        r->dropped[e] = 1;
    }
}

static void look_up(const reference_op *op, const ranking *r, uint32_t token_id, int32_t *ids, double *chosen)
{
    const moe_route_config *route = op->config->route;
    const float *table = values_of(op, TOKEN_TABLE);
    for (uint32_t k = 0; k < route->top_k; k++) {
        ids[k] = token_id < route->router->vocab_size ? (int32_t)table[(uint64_t)token_id * route->top_k + k] : -1;
        chosen[k] = ids[k] < 0 ? 0 : r->scores[ids[k]];
    }
}

static void weigh(const reference_op *op, const int32_t *ids, const double *chosen, float *weights)
{
    const moe_route_config *route = op->config->route;
    const moe_router *router = route->router;
    const float *scales = values_of(op, EXPERT_SCALES);
    double sum = 0;
    for (uint32_t k = 0; k < route->top_k; k++)
        sum += chosen[k];
    const double divisor =
        router->flags & MOE_ROUTER_NORMALIZE ? fmax(sum + router->norm_epsilon, router->norm_min) : 1;
    for (uint32_t k = 0; k < route->top_k; k++)
        weights[k] = ids[k] < 0 ? 0 : (float)(chosen[k] / divisor * (scales ? scales[ids[k]] : 1) * router->scaling);
}

/* Returns what the input norm multiplies the token by, which is 1 if there is none. */
static double normalize(const reference_op *op, const moe_op_args *args, uint64_t token)
{
    const float *weight = values_of(op, INPUT_NORM);
    if (!weight)
        return 1;
    const moe_dtype dtype = op->config->dtype;
    const uint32_t hidden = op->config->route->hidden_size;
    double squares = 0;
    for (uint32_t i = 0; i < hidden; i++) {
        const double value = moe_load_float(dtype, args->input, token * hidden + i);
        squares += value * value;
    }
    const double factor = 1 / sqrt(squares / hidden + op->config->route->input_norm_epsilon);
    for (uint64_t i = 0, at = token * hidden; args->output && i < hidden; i++, at++)
        moe_store_float(dtype, args->output, at, (float)(moe_load_float(dtype, args->input, at) * factor * weight[i]));
    return factor;
}

static void route_token(const reference_op *op, const moe_op_args *args, uint64_t token, double norm_factor)
{
    const moe_route_config *route = op->config->route;
    const uint64_t experts = route->num_experts;
    double *doubles = args->workspace;
    uint8_t *flags = (uint8_t *)(doubles + 3 * experts);
    const uint32_t token_id = args->token_ids ? (uint32_t)args->token_ids[token] : UINT32_MAX;
    const int is_image = token_id - route->router->first_image_token < route->router->num_image_tokens;
    const ranking r = {doubles, doubles + experts, doubles + 2 * experts,
                       flags,   flags + experts,   values_of(op, is_image ? IMAGE_BIAS : CHOICE_BIAS)};
    const matrix router = matrix_in_slot(&op->matrices[ROUTER], 0);
    const float *rows = (const float *)router.codes;
    const double factor = norm_factor * route->router->logit_scaling;
    for (uint64_t e = 0; e < experts; e++)
        r.logits[e] = args->logits
                          ? args->logits[token * experts + e]
                          : dot_with_token(op, rows + e * route->hidden_size, args, token) * factor + router.bias[e];
    const double cap = route->router->logit_cap;
    for (uint64_t e = 0; !args->logits && cap != 0 && e < experts; e++)
        r.logits[e] = cap * tanh(r.logits[e] / cap);
    score(route->router->scoring, &r, route->num_experts);

    int32_t *ids = args->expert_ids + token * route->top_k;
    double chosen[MOE_MAX_TOP_K] = {0};
    if (route->router->vocab_size && !is_image)
        look_up(op, &r, token_id, ids, chosen);
    else
        choose(op, &r, ids, chosen);
    weigh(op, ids, chosen, args->expert_weights + token * route->top_k);
}

static void pass_input_on(const reference_op *op, const moe_op_args *args, uint64_t token)
{
    const moe_route_config *route = op->config->route;
    const moe_dtype dtype = op->config->dtype;
    const int64_t first = route->num_experts - route->num_identity_experts;
    for (uint64_t at = token * route->hidden_size; at < (token + 1) * route->hidden_size; at++) {
        double sum = op->config->needs & MOE_NEEDS_ACCUMULATE ? moe_load_float(dtype, args->output, at) : 0;
        for (uint64_t pair = token * route->top_k; pair < (token + 1) * route->top_k; pair++) {
            if (args->expert_ids[pair] >= first && args->expert_ids[pair] < (int64_t)route->num_experts)
                sum += (double)args->expert_weights[pair] * moe_load_float(dtype, args->input, at);
        }
        moe_store_float(dtype, args->output, at, (float)sum);
    }
}

static void run_route(const reference_op *op, const moe_op_args *args)
{
    for (uint64_t token = 0; token < args->num_tokens; token++) {
        if (op->config->route->num_identity_experts) {
            pass_input_on(op, args, token);
            continue;
        }
        if (op->config->route->shared_gate)
            args->shared_weights[token] = (float)sigmoid(dot_with_token(op, values_of(op, SHARED_GATE), args, token));
        const double norm_factor = normalize(op, args, token);
        if (args->expert_ids)
            route_token(op, args, token, norm_factor);
    }
}

const op_kind route_kind = {plan_route, run_route};
