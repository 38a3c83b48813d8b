// From a token's logits to its experts and their weights, by one wave. Lane l owns experts l, l + 64 and so on, and
// ends up holding choice l. LDS: two words for each expert, and one for each group.
#pragma once

#include "kernels/wave.hpp"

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

class Selector
{
  public:
    DEVICE explicit Selector(const rocm_select_params &params)
        : params_(params), router_(params.router), count_(params.num_experts),
          logits_(dynamic_lds(2 * count_ + router_.num_groups)), keys_(logits_ + count_), group_keys_(keys_ + count_)
    {
    }

    DEVICE void run()
    {
        read_logits();
        if (router_.num_groups > 1)
            choose_groups();
        rank_experts();

        u32 id = 0;
        float weight = 0;
        for (u32 choice = 0; choice < params_.top_k; choice++) {
            const u32 expert = take_best(keys_, count_);
            const float score = router_.scoring == MOE_SCORE_SPARSEMIXER ? sparse_share(expert) : score_of(expert);
            id = choice == lane_index() ? expert : id;
            weight = choice == lane_index() ? score : weight;
        }
        if (router_.flags & MOE_ROUTER_NORMALIZE)
            weight /= greater(wave_sum(weight) + router_.norm_epsilon, router_.norm_min);
        if (lane_index() < params_.top_k) {
            store<int32_t>(params_.ids + group_x() * params_.top_k + lane_index(), id);
            store(params_.weights + group_x() * params_.top_k + lane_index(), weight * router_.scaling);
        }
    }

  private:
    DEVICE float logit(u32 expert) const
    {
        return bit_cast<float>(logits_[expert]);
    }

    DEVICE void read_logits()
    {
        u32 best = removed;
        for (u32 expert = lane_index(); expert < count_; expert += ROCM_LANES) {
            logits_[expert] = bit_cast<u32>(read_logit(params_.experts, expert));
            best = greater(best, key_of(logit(expert)));
        }
        barrier();
        if (router_.scoring == MOE_SCORE_SIGMOID)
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
        return exponential(logit(expert) - largest_) / total_;
    }

    DEVICE float biased_score(u32 expert) const
    {
        return nan_as_least(score_of(expert) + (params_.choice_bias ? load(params_.choice_bias + expert) : 0.0F));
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
            keys_[expert] = dropped ? removed : key_of(params_.choice_bias ? biased_score(expert) : logit(expert));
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
    float largest_ = 0; // these two for the softmax
    float total_ = 1;
};

DEVICE void select_for_token(const rocm_select_params &params)
{
    if (params.shared.data && lane_index() == 0)
        store(params.shared_weights + group_x(), sigmoid(read_logit(params.shared, 0)));
    if (params.experts.data)
        Selector(params).run();
}
