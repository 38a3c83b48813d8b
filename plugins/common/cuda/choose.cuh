// From logits to ids and weights, as moe/config.h defines them, by a block for each token.
#pragma once

#include <cfloat>

#include "common/cuda/ptx.cuh"
#include "common/cuda/route_kernels.h"
#include "common/soft_cap.h"

#define ROUTE_FUNCTION MOE_DEVICE
#include "common/route/softplus.h"

// Keys are unsigned integers in the order of the floats that they stand for, so that a warp finds the greatest in one
// instruction. No float has this key.
constexpr uint32_t excluded = 0;

MOE_DEVICE float rankable(float value)
{
    return isnan(value) ? -INFINITY : value;
}

MOE_DEVICE uint32_t key_of(float value)
{
    const uint32_t bits = value == 0 ? 0 : __float_as_uint(rankable(value));
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

MOE_DEVICE float sigmoid(float value)
{
    return 1 / (1 + expf(-value));
}

MOE_DEVICE float warp_sum(float value)
{
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(all_lanes, value, distance);
    return value;
}

MOE_DEVICE float value_of(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

MOE_DEVICE uint32_t first_lane_with(bool condition)
{
    return __ffs(__ballot_sync(all_lanes, condition)) - 1;
}

// The start of the block's shared memory. The arrays with an entry for each expert follow.
struct choice_notes {
    uint64_t bucket_best[MOE_MAX_TOP_K];
    uint64_t threshold;
    float2 of_warps[32]; // the largest logit, and the sum of the exponentials relative to it
    uint32_t num_candidates;
    uint16_t chosen[MOE_MAX_TOP_K];
};

static_assert(sizeof(choice_notes) <= CHOOSE_FIXED_BYTES, "the host makes room for them");

// What choice_notes.chosen has for a token that lies outside the token table.
constexpr uint16_t no_expert = 0xffff;

// What an extended kernel has found out about a token before its sums arrive.
struct token_traits {
    float factor; // for the router's sums
    bool is_image;
};

// Latency is what counts, so no step takes the experts one at a time.
template <bool Extended>
struct chooser {
    const choose_args &args;
    const moe_router &router;
    uint64_t token;
    const float *biases;
    token_traits traits;
    choice_notes &notes;
    float *logits;  // [experts], as are the two below
    uint32_t *keys; // of the groups, and then of the experts
    uint16_t *list; // whether each group is kept, and then the candidates
    uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    float largest = -FLT_MAX, sum = 0;

    MOE_DEVICE void share_largest()
    {
        largest = value_of(__reduce_max_sync(all_lanes, key_of(largest)));
    }

    MOE_DEVICE bool scores_by_softplus() const
    {
        return Extended && router.scoring == MOE_SCORE_SQRT_SOFTPLUS;
    }

    MOE_DEVICE void read_logits(const float *sums)
    {
#pragma unroll 1
        for (uint32_t e = threadIdx.x; e < args.experts; e += blockDim.x) {
            logits[e] = args.logits ? args.logits[token * args.experts + e]
                        : Extended  ? soft_cap(sums[e] * traits.factor + biases[e], router.logit_cap)
                                    : sums[e] + biases[e];
            largest = fmaxf(largest, logits[e]);
        }
        if (router.scoring == MOE_SCORE_SIGMOID || scores_by_softplus())
            return __syncthreads();
        share_largest();
#pragma unroll 1
        for (uint32_t e = threadIdx.x; e < args.experts; e += blockDim.x)
            sum += expf(logits[e] - largest);
        sum = warp_sum(sum);
        if (lane == 0)
            notes.of_warps[warp] = {largest, sum};
        __syncthreads();
        const float2 of_warp = lane < warps ? notes.of_warps[lane] : float2{-FLT_MAX, 0};
        largest = of_warp.x;
        share_largest();
        sum = warp_sum(of_warp.y * expf(of_warp.x - largest));
    }

    MOE_DEVICE float score(uint32_t e) const
    {
        if (scores_by_softplus())
            return sqrtf(softplus(logits[e], expf(-fabsf(logits[e]))));
        return router.scoring == MOE_SCORE_SIGMOID ? sigmoid(logits[e]) : expf(logits[e] - largest) / sum;
    }

    MOE_DEVICE uint32_t biased_key(uint32_t e) const
    {
        const float unbiased = Extended && router.flags & MOE_ROUTER_CHOOSE_BY_LOGIT ? logits[e] : score(e);
        return key_of(unbiased + (Extended && traits.is_image ? __ldg(args.image_bias + e) : biases[args.experts + e]));
    }

    // Of equal keys, the first is the greatest.
    MOE_DEVICE uint64_t order(uint32_t index) const
    {
        return uint64_t{keys[index]} << 32 | ~index;
    }

    // A whole warp counts, for one value.
    template <typename Values>
    MOE_DEVICE uint32_t count_greater(uint64_t value, uint32_t count, Values value_at) const
    {
        uint32_t greater = 0;
#pragma unroll 1
        for (uint32_t i = lane; i - lane < count; i += 32)
            greater += __popc(__ballot_sync(all_lanes, i < count && value_at(i) > value));
        return greater;
    }

    MOE_DEVICE void keep_groups(uint32_t size) const
    {
        for (uint32_t group = warp; group < router.num_groups; group += warps) {
            uint32_t first = key_of(-INFINITY), second = first;
            for (uint32_t e = group * size + lane; e < (group + 1) * size; e += 32) {
                const uint32_t key = biased_key(e);
                second = max(second, min(first, key));
                first = max(first, key);
            }
            const uint32_t top = __reduce_max_sync(all_lanes, first);
            const uint32_t next = __reduce_max_sync(all_lanes, lane == first_lane_with(first == top) ? second : first);
            if (lane == 0)
                keys[group] = router.group_top == 2 ? key_of(value_of(top) + value_of(next)) : top;
        }
        __syncthreads();
        for (uint32_t group = warp; group < router.num_groups; group += warps) {
            const uint32_t better =
                count_greater(order(group), router.num_groups, [&](uint32_t i) { return order(i); });
            if (lane == 0)
                list[group] = better < router.top_groups;
        }
        __syncthreads();
    }

    MOE_DEVICE void find_keys() const
    {
        const uint32_t size = router.num_groups > 1 ? args.experts / router.num_groups : 0;
        if (size)
            keep_groups(size);
#pragma unroll 1
        for (uint32_t e = threadIdx.x; e < args.experts; e += blockDim.x)
            keys[e] = size && !list[e / size]                                                  ? excluded
                      : router.flags & MOE_ROUTER_CHOICE_BIAS || (Extended && traits.is_image) ? biased_key(e)
                                                                                               : key_of(logits[e]);
        __syncthreads();
    }

    // The experts are dealt into at least top_k buckets. None that is below the best of top_k buckets can be chosen,
    // which mostly leaves only a few more than top_k.
    MOE_DEVICE void list_candidates() const
    {
        const uint32_t buckets = min(args.top_k <= 16 ? 32 : MOE_MAX_TOP_K, args.experts);
        for (uint32_t bucket = threadIdx.x; bucket < buckets; bucket += blockDim.x) {
            uint64_t best = 0;
#pragma unroll 4
            for (uint32_t e = bucket; e < args.experts; e += buckets)
                best = max(best, order(e));
            notes.bucket_best[bucket] = best;
        }
        if (threadIdx.x == 0)
            notes.num_candidates = 0;
        __syncthreads();
#pragma unroll 1
        for (uint32_t bucket = warp; bucket < buckets; bucket += warps) {
            const uint64_t best = notes.bucket_best[bucket];
            if (count_greater(best, buckets, [&](uint32_t i) { return notes.bucket_best[i]; }) == args.top_k - 1 &&
                lane == 0)
                notes.threshold = best;
        }
        __syncthreads();
#pragma unroll 1
        for (uint32_t e = threadIdx.x; e < args.experts; e += blockDim.x)
            if (order(e) >= notes.threshold)
                list[atomicAdd(&notes.num_candidates, 1)] = e;
        __syncthreads();
    }

    MOE_DEVICE void rank_candidates() const
    {
        const uint32_t count = notes.num_candidates;
#pragma unroll 1
        for (uint32_t candidate = warp; candidate < count; candidate += warps) {
            const uint32_t e = list[candidate];
            const uint32_t pair = count_greater(order(e), count, [&](uint32_t i) { return order(list[i]); });
            if (pair < args.top_k && lane == 0)
                notes.chosen[pair] = e;
        }
        __syncthreads();
    }

    static MOE_DEVICE uint64_t warp_greatest(uint64_t own)
    {
        const uint32_t high = __reduce_max_sync(all_lanes, static_cast<uint32_t>(own >> 32));
        return uint64_t{high} << 32 | __reduce_max_sync(all_lanes, own >> 32 == high ? static_cast<uint32_t>(own) : 0);
    }

    // For a block of one warp, in place of the two steps above: it takes longer, but far fewer instructions. Each lane
    // holds the best of a bucket, and the whole warp looks for the next in the bucket that has just won.
    MOE_DEVICE void pick_in_turn() const
    {
        uint64_t best = 0;
#pragma unroll 4
        for (uint32_t e = lane; e < args.experts; e += 32)
            best = max(best, order(e));
#pragma unroll 1
        for (uint32_t pair = 0; pair < args.top_k; pair++) {
            const uint64_t top = warp_greatest(best);
            const uint32_t winner = ~static_cast<uint32_t>(top), e = winner % 32 + 32 * lane;
            const uint64_t next = warp_greatest(e < args.experts && order(e) < top ? order(e) : 0);
            if (lane == winner % 32) {
                best = next;
                notes.chosen[pair] = winner;
            }
        }
        __syncwarp();
    }

    MOE_DEVICE float sparsemixer_weight(uint32_t chosen) const
    {
        const float m = logits[chosen];
        float total = 0;
        for (uint32_t e = lane; e < args.experts; e += 32)
            if (keys[e] != excluded && order(e) <= order(chosen) &&
                !((m - logits[e]) / fmaxf(fabsf(logits[e]), m) > 2 * router.jitter))
                total += expf(logits[e] - m);
        return 1 / warp_sum(total);
    }

    MOE_DEVICE void skip_pairs() const
    {
#pragma unroll 1
        for (uint32_t pair = lane; pair < args.top_k; pair += 32) {
            args.ids[token * args.top_k + pair] = -1;
            args.weights[token * args.top_k + pair] = 0;
        }
    }

    // For the first warp. Lane l has pairs l and l + 32.
    MOE_DEVICE void write_pairs() const
    {
        static_assert(MOE_MAX_TOP_K <= 64, "two pairs for each lane");
        if (Extended && notes.chosen[0] == no_expert)
            return skip_pairs();
        const bool mixes = router.scoring == MOE_SCORE_SPARSEMIXER;
        float weights[2] = {};
#pragma unroll 1
        for (uint32_t pair = 0; pair < args.top_k && mixes; pair++) {
            const float weight = sparsemixer_weight(notes.chosen[pair]);
#pragma unroll
            for (uint32_t i = 0; i < 2; i++)
                if (pair == lane + 32 * i)
                    weights[i] = weight;
        }
#pragma unroll
        for (uint32_t i = 0; i < 2; i++)
            if (!mixes && lane + 32 * i < args.top_k)
                weights[i] = score(notes.chosen[lane + 32 * i]);
        const float total = warp_sum(weights[0] + weights[1]);
        const float divisor =
            router.flags & MOE_ROUTER_NORMALIZE ? fmaxf(total + router.norm_epsilon, router.norm_min) : 1;
#pragma unroll
        for (uint32_t i = 0; i < 2; i++)
            if (lane + 32 * i < args.top_k) {
                const uint64_t at = token * args.top_k + lane + 32 * i;
                const uint32_t id = notes.chosen[lane + 32 * i];
                const float scale = Extended && args.expert_scales ? __ldg(args.expert_scales + id) : 1;
                args.ids[at] = id;
                args.weights[at] = weights[i] / divisor * scale * router.scaling;
            }
    }
};

// The block's dynamic shared memory. ptxas would work out its address anew, and slowly, at each use.
MOE_DEVICE uint8_t *dynamic_shared_memory()
{
    extern __shared__ __align__(16) uint8_t shared[];
    return static_cast<uint8_t *>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}

// Takes the place of the choice. The barrier in read_logits is what passes the ids on.
MOE_DEVICE void look_up_token(const choose_args &args, uint32_t token, uint8_t *scratch)
{
    const uint64_t row = static_cast<uint32_t>(args.token_ids[token]);
#pragma unroll 1
    for (uint32_t pair = threadIdx.x; pair < args.top_k; pair += blockDim.x)
        reinterpret_cast<choice_notes *>(scratch)->chosen[pair] =
            row < args.router.vocab_size ? static_cast<uint16_t>(__ldg(args.token_table + row * args.top_k + pair))
                                         : no_expert;
}

// `sums` are those of the router's rows and then the shared gate's. `scratch` is shared memory: CHOOSE_FIXED_BYTES, and
// CHOOSE_BYTES_PER_EXPERT for each expert. An extended kernel has looked the token up already, if there is a table.
template <bool Extended, bool MayBeOneWarp = false>
MOE_DEVICE void choose_for_token(const choose_args &args, uint32_t token, const float *sums, token_traits traits,
                                 const float *biases, uint8_t *scratch)
{
    if (args.shared_weights && threadIdx.x == blockDim.x - 1)
        args.shared_weights[token] = sigmoid(sums[args.experts]);
    if (!args.ids)
        return;
    uint32_t *arrays = reinterpret_cast<uint32_t *>(scratch + CHOOSE_FIXED_BYTES);
    chooser<Extended> c = {args,
                           args.router,
                           token,
                           biases,
                           traits,
                           *reinterpret_cast<choice_notes *>(scratch),
                           reinterpret_cast<float *>(arrays),
                           arrays + args.experts,
                           reinterpret_cast<uint16_t *>(arrays + 2 * args.experts)};
    c.read_logits(sums);
    if (!Extended || !args.token_table || traits.is_image) {
        c.find_keys();
        if (MayBeOneWarp && blockDim.x == 32) {
            c.pick_in_turn();
        } else {
            c.list_candidates();
            c.rank_candidates();
        }
    }
    if (threadIdx.x < 32)
        c.write_pairs();
}
