/* route: one sub-group chooses a token's experts from its logits, weighs its shared expert and normalizes it.
 *
 * Ranks are unsigned keys in local memory that order as the floats do, with 0 for an expert that cannot be chosen, or
 * has been. So minus infinity can still be chosen, and a token's ids are distinct whatever its logits hold. */
#include "common.h"
#include "common/soft_cap.h"

#define ROUTE_FUNCTION INLINE
#include "common/route/softplus.h"

/* A token's logits, and what turns one into a score. */
typedef struct scorer {
    global const float *products;
    float factor;
    float cap;
    global const float *logit_bias; /* may be NULL, as may the next */
    global const float *choice_bias;
    uint scoring;
    uint chooses_by_logit;
    float largest; /* for softmax */
    float total;
} scorer;

/* Minus infinity for a NaN. */
INLINE float or_lowest(float value)
{
    return fmax(value, -INFINITY);
}

INLINE uint key_of(float rank)
{
    const uint bits = as_uint(or_lowest(rank) + 0.0f); /* the sum makes -0 equal 0 */
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE float logit_of(scorer token, uint expert)
{
    return soft_cap(token.products[expert] * token.factor + (token.logit_bias ? token.logit_bias[expert] : 0),
                    token.cap);
}

INLINE float score(scorer token, uint expert)
{
    const float logit = logit_of(token, expert);
    if (token.scoring == XPU_SCORE_SQRT_SOFTPLUS)
        return sqrt(softplus(logit, exp(-fabs(logit))));
    return token.scoring == XPU_SCORE_SIGMOID ? sigmoid(logit) : exp(logit - token.largest) / token.total;
}

INLINE float biased_score(scorer token, uint expert)
{
    const float unbiased = token.chooses_by_logit ? logit_of(token, expert) : score(token, expert);
    return unbiased + (token.choice_bias ? token.choice_bias[expert] : 0);
}

INLINE scorer with_softmax_sums(xpu_router router, scorer token)
{
    float largest = -INFINITY, total = 0;
    for (uint expert = get_local_id(0); expert < router.num_experts; expert += XPU_LANES)
        largest = fmax(largest, logit_of(token, expert));
    largest = sub_group_reduce_max(largest);
    for (uint expert = get_local_id(0); expert < router.num_experts; expert += XPU_LANES)
        total += exp(logit_of(token, expert) - largest);
    token.largest = largest;
    token.total = sub_group_reduce_add(total);
    return token;
}

/* The lowest index of the largest key. A lane reads only the keys whose index is its own, modulo the lanes. */
INLINE uint find_best(local const uint *keys, uint count)
{
    uint best = 0, index = 0;
    for (uint i = get_local_id(0); i < count; i += XPU_LANES) {
        index = keys[i] > best ? i : index;
        best = max(best, keys[i]);
    }
    return sub_group_reduce_min(best == sub_group_reduce_max(best) ? index : UINT_MAX);
}

INLINE void strike_out(local uint *keys, uint index)
{
    if (index % XPU_LANES == get_local_id(0))
        keys[index] = 0;
}

/* Strikes out the groups that are kept. */
INLINE void choose_groups(xpu_router router, scorer token, uint size, local uint *group_keys)
{
    for (uint group = get_local_id(0); group < router.num_groups; group += XPU_LANES) {
        float first = -INFINITY, second = -INFINITY;
        for (uint expert = group * size; expert < (group + 1) * size; expert++) {
            const float value = or_lowest(biased_score(token, expert));
            second = fmax(second, fmin(first, value));
            first = fmax(first, value);
        }
        group_keys[group] = key_of(router.group_top > 1 ? first + second : first);
    }
    for (uint kept = 0; kept < router.top_groups; kept++)
        strike_out(group_keys, find_best(group_keys, router.num_groups));
    barrier(CLK_LOCAL_MEM_FENCE);
}

/* A lane's part of the softmax denominator, over the experts that are left and near enough to the chosen one. */
INLINE float sparsemixer_total(xpu_router router, scorer token, local const uint *keys, float chosen)
{
    float total = 0;
    for (uint expert = get_local_id(0); expert < router.num_experts; expert += XPU_LANES) {
        const float logit = logit_of(token, expert);
        if (keys[expert] && !((chosen - logit) / fmax(fabs(logit), chosen) > 2 * router.jitter))
            total += exp(logit - chosen);
    }
    return total;
}

/* This and the next leave each pair with the lane of its number, and return the sum of the weights. */
INLINE float choose_experts(xpu_router router, scorer token, local uint *keys, global int *ids, global float *weights)
{
    local uint *group_keys = keys + router.num_experts;
    const uint group_size = router.num_experts / router.num_groups;
    choose_groups(router, token, group_size, group_keys);
    for (uint expert = get_local_id(0); expert < router.num_experts; expert += XPU_LANES) {
        const uint key = key_of(token.choice_bias ? biased_score(token, expert) : logit_of(token, expert));
        keys[expert] = router.top_groups && group_keys[expert / group_size] ? 0 : key;
    }

    float sum = 0;
    for (uint choice = 0; choice < router.top_k; choice++) {
        const uint expert = find_best(keys, router.num_experts);
        float weight = score(token, expert);
        if (router.scoring == XPU_SCORE_SPARSEMIXER)
            weight = 1 / sub_group_reduce_add(sparsemixer_total(router, token, keys, logit_of(token, expert)));
        strike_out(keys, expert);
        sum += weight;
        if (choice % XPU_LANES == get_local_id(0)) {
            ids[choice] = expert;
            weights[choice] = weight;
        }
    }
    return sum;
}

INLINE float look_up_experts(xpu_router router, scorer token, global const float *table, uint token_id, global int *ids,
                             global float *weights)
{
    float sum = 0;
    for (uint choice = get_local_id(0); choice < router.top_k; choice += XPU_LANES) {
        const int id = token_id < router.vocab_size ? (int)table[(ulong)token_id * router.top_k + choice] : -1;
        const float weight = id < 0 ? 0 : score(token, id);
        ids[choice] = id;
        weights[choice] = weight;
        sum += weight;
    }
    return sub_group_reduce_add(sum);
}

INLINE void finish_weights(xpu_router router, float sum, global const float *scales, global const int *ids,
                           global float *weights)
{
    const float divisor = router.normalize ? fmax(sum + router.norm_epsilon, router.norm_min) : 1;
    for (uint choice = get_local_id(0); choice < router.top_k; choice += XPU_LANES) {
        if (ids[choice] >= 0)
            weights[choice] = weights[choice] / divisor * (scales ? scales[ids[choice]] : 1) * router.scaling;
    }
}

/* Writes the token's row if there is an output, and returns the reciprocal of its root mean square. */
INLINE float normalize_token(global const float8 *weight, float epsilon, global const void *values, global void *output,
                             xpu_input input, uint token)
{
    const uint first = get_local_id(0) * XPU_ITEM_COLS, step = XPU_LANES * XPU_ITEM_COLS;
    float8 squares = 0;
    for (uint col = first; col < input.cols; col += step) {
        const float8 x = load_columns(values, input, token, 0, col);
        squares = fma(x, x, squares);
    }
    const float factor = rsqrt(sub_group_reduce_add(sum_of(squares)) / input.cols + epsilon);
    for (uint col = first; output && col < input.cols; col += step)
        store_columns(output, input, token, col,
                      load_columns(values, input, token, 0, col) * factor * weight[col / XPU_ITEM_COLS]);
    return factor;
}

/* `gate` is padded with zeros to a multiple of 8 columns. */
INLINE float weigh_shared(global const float8 *gate, global const void *values, xpu_input input, uint token)
{
    float8 sums = 0;
    for (uint col = get_local_id(0) * XPU_ITEM_COLS; col < input.cols; col += XPU_LANES * XPU_ITEM_COLS)
        sums = fma(gate[col / XPU_ITEM_COLS], load_columns(values, input, token, 0, col), sums);
    return sigmoid(sub_group_reduce_add(sum_of(sums)));
}

INLINE void add_identity_experts(xpu_router router, global const int *ids, global const float *weights,
                                 global const void *values, global void *output, xpu_input input, uint token)
{
    float own = 0;
    for (uint pair = token * router.top_k + get_local_id(0); pair < (token + 1) * router.top_k; pair += XPU_LANES)
        own += router.num_experts - 1 - (uint)ids[pair] < router.num_identity_experts ? weights[pair] : 0;
    const float weight = sub_group_reduce_add(own);
    for (uint col = get_local_id(0) * XPU_ITEM_COLS; weight != 0 && col < input.cols; col += XPU_LANES * XPU_ITEM_COLS)
        store_columns(
            output, input, token, col,
            fma(load_columns(values, input, token, 0, col), weight, load_columns(output, input, token, 0, col)));
}

/* `keys` has a word for each expert and each group. `ids` or `gate` is NULL if that work is not wanted. The last
 * seven pointers are those of route_extras and moe_op_args, and each may be NULL. */
KERNEL(XPU_LANES, XPU_LANES)
void route(global const float *logits, global const float *choice_bias, global const float8 *gate,
           global const void *values, global int *ids, global float *weights, global float *shared_weights,
           local uint *keys, xpu_router router, xpu_input input, uint logit_stride, global const float *expert_scales,
           global const float8 *norm_weight, global const float *token_table, global const float *image_bias,
           global const float *logit_bias, global const int *token_ids, global void *output)
{
    const uint token = get_group_id(0);
    if (router.num_identity_experts) {
        add_identity_experts(router, ids, weights, values, output, input, token);
        return;
    }
    const float norm_factor =
        norm_weight ? normalize_token(norm_weight, router.input_norm_epsilon, values, output, input, token) : 1;
    if (ids) {
        const uint token_id = token_ids ? token_ids[token] : UINT_MAX;
        const bool is_image = token_id - router.first_image_token < router.num_image_tokens;
        const scorer scores = with_softmax_sums(
            router, (scorer){.products = logits + (ulong)token * logit_stride,
                             .factor = router.logit_scaling != 0 ? norm_factor * router.logit_scaling : 1,
                             .cap = router.logit_cap,
                             .logit_bias = logit_bias,
                             .choice_bias = is_image ? image_bias : choice_bias,
                             .scoring = router.scoring,
                             .chooses_by_logit = router.chooses_by_logit});
        ids += token * router.top_k;
        weights += token * router.top_k;
        const float sum = token_table && !is_image
                              ? look_up_experts(router, scores, token_table, token_id, ids, weights)
                              : choose_experts(router, scores, keys, ids, weights);
        finish_weights(router, sum, expert_scales, ids, weights);
    }
    if (gate) {
        const float weight = weigh_shared(gate, values, input, token);
        if (get_local_id(0) == 0)
            shared_weights[token] = weight;
    }
}
