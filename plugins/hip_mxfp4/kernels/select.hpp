// From a token's logits to its experts and their weights, by one wave. Lanes take the experts in turn, and also the
// choices that they end up holding. LDS: two words for each expert, and one for each group.
#pragma once

#include "common/soft_cap.h"
#include "kernels/rows.hpp"

#define ROUTE_FUNCTION DEVICE
#include "common/route/softplus.h"

constexpr float minus_infinity = -__builtin_inff();

// Keys are integers that order as their values do, with NaN as minus infinity. No value has the key `removed`.
constexpr u32 removed = 0;

DEVICE float nan_as_least(float value)
{
    return __builtin_isnan(value) ? minus_infinity : value;
}

DEVICE u32 key_of(float value)
{
    const u32 bits = bit_cast<u32>(nan_as_least(value) + 0.0F); // the sum makes the two zeros equal
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float value_of(u32 key)
{
    return bit_cast<float>(key >> 31 ? key & 0x7fffffff : ~key);
}

// Removes the best key and returns its index; among equals, the lowest.
DEVICE u32 take_best(u32 *keys, u32 count)
{
    u32 best = removed;
    u32 index = 0;
    for (u32 i = lane_index(); i < count; i += ROCM_LANES) {
        index = keys[i] > best ? i : index;
        best = greater(best, keys[i]);
    }
    const u32 overall = wave_max(best);
    const u32 winner = ~wave_max(best == overall ? ~index : 0U);
    if (winner % ROCM_LANES == lane_index())
        keys[winner] = removed;
    return winner;
}

DEVICE float read_logit(const rocm_logits &logits, u32 index)
{
    const float *first = logits.data + u64{group_x()} * logits.token_stride + index * logits.terms;
    float sum = 0;
    for (u32 term = logits.terms; term-- > 0;) // the smallest first
        sum += load(first + term);
    return sum;
}

DEVICE void store_columns(const rocm_rows &rows, u32 col, f32x4 values)
{
    if (rows.cols % ROCM_COPY_COLS == 0)
        return store4(rows, group_x(), col, values);
    UNROLL
    for (u32 i = 0; i < 4; i++) {
        if (col + i < rows.cols && rows.type == MOE_F32)
            store(element_at<float>(rows, group_x(), col + i), values[i]);
        else if (col + i < rows.cols)
            store(element_at<u16>(rows, group_x(), col + i), narrow(rows.type, values[i]));
    }
}

// Writes the token's row if that is wanted, and returns the reciprocal of its root mean square.
DEVICE float normalize(const rocm_select_params &params)
{
    constexpr u32 step = ROCM_LANES * ROCM_COPY_COLS;
    const u32 cols = params.input.cols;
    f32x4 squares = {};
    for (u32 col = lane_index() * ROCM_COPY_COLS; col < cols; col += step) {
        const Eight x = load8(params.input, col);
        squares += x.low * x.low + x.high * x.high;
    }
    const float mean = wave_sum(squares[0] + squares[1] + (squares[2] + squares[3])) / static_cast<float>(cols);
    const float factor = 1.0F / __builtin_sqrtf(mean + params.norm_epsilon);
    for (u32 col = lane_index() * ROCM_COPY_COLS; params.output.data && col < cols; col += step) {
        const Eight x = load8(params.input, col);
        const auto *weights = reinterpret_cast<const f32x4 *>(params.norm_weight + col);
        store_columns(params.output, col, x.low * factor * load(weights));
        store_columns(params.output, col + 4, x.high * factor * load(weights + 1));
    }
    return factor;
}

DEVICE void add_identity_experts(const rocm_select_params &params)
{
    float own = 0;
    for (u32 pair = group_x() * params.top_k + lane_index(); pair < (group_x() + 1) * params.top_k;
         pair += ROCM_LANES) {
        if (params.num_experts - 1 - static_cast<u32>(load(params.ids + pair)) < params.num_identity_experts)
            own += load(params.weights + pair);
    }
    const float weight = wave_sum(own);
    for (u32 col = lane_index() * ROCM_COPY_COLS; weight != 0 && col < params.input.cols;
         col += ROCM_LANES * ROCM_COPY_COLS) {
        const Eight x = load8(params.input, col), y = load8(params.output, col);
        store_columns(params.output, col, y.low + x.low * weight);
        store_columns(params.output, col + 4, y.high + x.high * weight);
    }
}

class Selector
{
  public:
    DEVICE explicit Selector(const rocm_select_params &params)
        : params_(params), router_(params.router), count_(params.num_experts),
          logits_(dynamic_lds(2 * count_ + router_.num_groups)), keys_(logits_ + count_), group_keys_(keys_ + count_)
    {
    }

    DEVICE void run(float norm_factor)
    {
        read_logits(params_.has_host_logits ? 1.0F : norm_factor * router_.logit_scaling);
        const u32 token_id = params_.token_ids ? load(params_.token_ids + group_x()) : ~0U;
        const bool is_image = token_id - router_.first_image_token < router_.num_image_tokens;
        choice_bias_ = is_image ? params_.image_bias : params_.choice_bias;
        const Pairs own = params_.token_table && !is_image ? look_up(token_id) : choose();
        const float total = wave_sum(held > 1 ? own.of[0].weight + own.of[held - 1].weight : own.of[0].weight);
        UNROLL
        for (u32 i = 0; i < held; i++)
            write(i * ROCM_LANES + lane_index(), own.of[i], total);
    }

  private:
    static constexpr u32 held = MOE_MAX_TOP_K / ROCM_LANES; // by one lane

    struct Pair {
        int32_t id = -1;
        float weight = 0;
    };

    struct Pairs {
        Pair of[held];
    };

    DEVICE void write(u32 choice, Pair pair, float total) const
    {
        if (choice >= params_.top_k)
            return;
        if (router_.flags & MOE_ROUTER_NORMALIZE)
            pair.weight /= greater(total + router_.norm_epsilon, router_.norm_min);
        if (params_.expert_scales && pair.id >= 0)
            pair.weight *= load(params_.expert_scales + pair.id);
        const u32 at = group_x() * params_.top_k + choice;
        store(params_.ids + at, pair.id);
        store(params_.weights + at, pair.id < 0 ? 0.0F : pair.weight * router_.scaling);
    }

    DEVICE Pairs look_up(u32 token_id) const
    {
        Pairs own;
        UNROLL
        for (u32 i = 0; i < held; i++) {
            const u32 choice = i * ROCM_LANES + lane_index();
            if (token_id >= router_.vocab_size || choice >= params_.top_k)
                continue;
            const auto id = static_cast<int32_t>(load(params_.token_table + u64{token_id} * params_.top_k + choice));
            own.of[i] = {id, score_of(id)};
        }
        return own;
    }

    DEVICE Pairs choose()
    {
        if (router_.num_groups > 1)
            choose_groups();
        rank_experts();
        Pairs own;
        for (u32 choice = 0; choice < params_.top_k; choice++) {
            const u32 expert = take_best(keys_, count_);
            const float score = router_.scoring == MOE_SCORE_SPARSEMIXER ? sparse_share(expert) : score_of(expert);
            UNROLL
            for (u32 i = 0; i < held; i++) {
                const bool holds = choice == i * ROCM_LANES + lane_index();
                own.of[i].id = holds ? static_cast<int32_t>(expert) : own.of[i].id;
                own.of[i].weight = holds ? score : own.of[i].weight;
            }
        }
        return own;
    }

    DEVICE float logit(u32 expert) const
    {
        return bit_cast<float>(logits_[expert]);
    }

    DEVICE void read_logits(float factor)
    {
        u32 best = removed;
        for (u32 expert = lane_index(); expert < count_; expert += ROCM_LANES) {
            const float bias = params_.logit_bias ? load(params_.logit_bias + expert) : 0.0F;
            const float z = read_logit(params_.experts, expert) * factor + bias;
            logits_[expert] = bit_cast<u32>(params_.has_host_logits ? z : soft_cap(z, router_.logit_cap));
            best = greater(best, key_of(logit(expert)));
        }
        barrier();
        if (router_.scoring == MOE_SCORE_SIGMOID || router_.scoring == MOE_SCORE_SQRT_SOFTPLUS)
            return;
        largest_ = value_of(wave_max(best));
        float sum = 0;
        for (u32 expert = lane_index(); expert < count_; expert += ROCM_LANES)
            sum += exponential(logit(expert) - largest_);
        total_ = wave_sum(sum);
    }

    DEVICE float score_of(u32 expert) const
    {
        if (router_.scoring == MOE_SCORE_SIGMOID)
            return sigmoid(logit(expert));
        if (router_.scoring == MOE_SCORE_SQRT_SOFTPLUS)
            return __builtin_sqrtf(softplus(logit(expert), exponential(-__builtin_fabsf(logit(expert)))));
        return exponential(logit(expert) - largest_) / total_;
    }

    DEVICE float biased_score(u32 expert) const
    {
        const float unbiased = router_.flags & MOE_ROUTER_CHOOSE_BY_LOGIT ? logit(expert) : score_of(expert);
        return nan_as_least(unbiased + (choice_bias_ ? load(choice_bias_ + expert) : 0.0F));
    }

    // Leaves `removed` as the key of the groups that are kept.
    DEVICE void choose_groups()
    {
        for (u32 expert = lane_index(); expert < count_; expert += ROCM_LANES)
            keys_[expert] = key_of(biased_score(expert));
        barrier();
        const u32 size = count_ / router_.num_groups;
        for (u32 group = lane_index(); group < router_.num_groups; group += ROCM_LANES) {
            u32 best = key_of(minus_infinity);
            u32 second = best;
            for (u32 expert = group * size; expert < (group + 1) * size; expert++) {
                second = greater(second, lesser(best, keys_[expert]));
                best = greater(best, keys_[expert]);
            }
            group_keys_[group] = router_.group_top > 1 ? key_of(value_of(best) + value_of(second)) : best;
        }
        for (u32 kept = 0; kept < router_.top_groups; kept++)
            take_best(group_keys_, router_.num_groups);
        barrier();
    }

    DEVICE void rank_experts()
    {
        const u32 size = count_ / router_.num_groups;
        for (u32 expert = lane_index(); expert < count_; expert += ROCM_LANES) {
            const bool dropped = router_.num_groups > 1 && group_keys_[expert / size] != removed;
            keys_[expert] = dropped ? removed : key_of(choice_bias_ ? biased_score(expert) : logit(expert));
        }
    }

    // Phi-MoE: the softmax share of the expert just taken, among those left that are close to it.
    DEVICE float sparse_share(u32 taken) const
    {
        const float best = logit(taken);
        float sum = 0;
        for (u32 expert = lane_index(); expert < count_; expert += ROCM_LANES) {
            const float z = logit(expert);
            const bool far = (best - z) / greater(__builtin_fabsf(z), best) > 2 * router_.jitter;
            sum += keys_[expert] == removed || far ? 0.0F : exponential(z - best);
        }
        return 1.0F / (1.0F + wave_sum(sum));
    }

    const rocm_select_params &params_;
    const moe_router &router_;
    u32 count_;
    u32 *logits_; // their bits
    u32 *keys_;   // what experts are ranked by
    u32 *group_keys_;
    const float *choice_bias_ = nullptr; // this token's
    float largest_ = 0;                  // these two for the softmax
    float total_ = 1;
};

DEVICE void select_for_token(const rocm_select_params &params)
{
    if (params.num_identity_experts)
        return add_identity_experts(params);
    if (params.shared.data && lane_index() == 0)
        store(params.shared_weights + group_x(), sigmoid(read_logit(params.shared, 0)));
    const float norm_factor = params.norm_weight ? normalize(params) : 1.0F;
    if (params.experts.data)
        Selector(params).run(norm_factor);
}
