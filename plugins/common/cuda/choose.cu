// From logits to ids and weights, as moe/config.h defines them, with a warp for each token.
#include "common/cuda/ptx.cuh"
#include "common/cuda/route_kernels.h"

namespace
{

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

template <typename Combine>
MOE_DEVICE float across_warp(float value, Combine combine)
{
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
    return value;
}

MOE_DEVICE float warp_sum(float value)
{
    return across_warp(value, [](float a, float b) { return a + b; });
}

// The index of the greatest key, and of equals the first. A lane reads only the keys that are its own, modulo 32.
MOE_DEVICE uint32_t best_of(const uint32_t *keys, uint32_t count)
{
    uint32_t key = excluded, index = 0;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += 32)
        if (keys[i] > key) {
            key = keys[i];
            index = i;
        }
    return __reduce_min_sync(all_lanes, key == __reduce_max_sync(all_lanes, key) ? index : UINT32_MAX);
}

struct chooser {
    const choose_args &args;
    const moe_router &router;
    float *logits;  // [experts], as are the two below
    uint32_t *keys; // of the groups, and then of the experts
    uint16_t *kept; // for each group
    float largest = -INFINITY, sum = 0;

    MOE_DEVICE float summed(uint32_t row) const
    {
        float total = 0;
#pragma unroll 4
        for (uint64_t part = 0; part < args.parts; part++)
            total += args.sums[(part * gridDim.x + blockIdx.x) * args.sums_stride + row];
        return total;
    }

    MOE_DEVICE void read_logits()
    {
#pragma unroll 4
        for (uint32_t e = threadIdx.x; e < args.experts; e += 32) {
            const float logit = args.logits ? args.logits[static_cast<uint64_t>(blockIdx.x) * args.experts + e]
                                            : summed(e) + __ldg(args.biases + e);
            logits[e] = logit;
            largest = fmaxf(largest, logit);
        }
        __syncwarp();
        if (router.scoring == MOE_SCORE_SIGMOID)
            return;
        largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
        for (uint32_t e = threadIdx.x; e < args.experts; e += 32)
            sum += expf(logits[e] - largest);
        sum = warp_sum(sum);
    }

    MOE_DEVICE float score(uint32_t e) const
    {
        return router.scoring == MOE_SCORE_SIGMOID ? sigmoid(logits[e]) : expf(logits[e] - largest) / sum;
    }

    MOE_DEVICE float biased_score(uint32_t e) const
    {
        return rankable(score(e) + __ldg(args.biases + args.experts + e));
    }

    MOE_DEVICE void keep_groups(uint32_t size) const
    {
        for (uint32_t group = 0; group < router.num_groups; group++) {
            float first = -INFINITY, second = -INFINITY;
            for (uint32_t e = group * size + threadIdx.x; e < (group + 1) * size; e += 32) {
                const float biased = biased_score(e);
                second = fmaxf(second, fminf(first, biased));
                first = fmaxf(first, biased);
            }
            const uint32_t best = __reduce_max_sync(all_lanes, key_of(first));
            const uint32_t holder = __ffs(__ballot_sync(all_lanes, key_of(first) == best)) - 1;
            const float top = __shfl_sync(all_lanes, first, holder);
            const float next =
                across_warp(threadIdx.x == holder ? second : first, [](float a, float b) { return fmaxf(a, b); });
            if (threadIdx.x == group % 32) {
                keys[group] = key_of(router.group_top == 2 ? top + next : top);
                kept[group] = 0;
            }
        }
        for (uint32_t i = 0; i < router.top_groups; i++) {
            const uint32_t group = best_of(keys, router.num_groups);
            if (threadIdx.x == group % 32) {
                keys[group] = excluded;
                kept[group] = 1;
            }
        }
        __syncwarp();
    }

    MOE_DEVICE void rank_experts() const
    {
        const uint32_t size = args.experts / router.num_groups;
        if (router.num_groups > 1)
            keep_groups(size);
        for (uint32_t e = threadIdx.x; e < args.experts; e += 32)
            keys[e] = router.num_groups > 1 && !kept[e / size]
                          ? excluded
                          : key_of(router.flags & MOE_ROUTER_CHOICE_BIAS ? biased_score(e) : logits[e]);
    }

    MOE_DEVICE float sparsemixer_weight(uint32_t chosen) const
    {
        const float m = logits[chosen];
        float total = 0;
        for (uint32_t e = threadIdx.x; e < args.experts; e += 32)
            if (keys[e] != excluded && !((m - logits[e]) / fmaxf(fabsf(logits[e]), m) > 2 * router.jitter))
                total += expf(logits[e] - m);
        return 1 / warp_sum(total);
    }

    // Lane l keeps slots l and l + 32.
    MOE_DEVICE void choose() const
    {
        static_assert(MOE_MAX_TOP_K <= 64, "two slots for each lane");
        const bool mixes = router.scoring == MOE_SCORE_SPARSEMIXER;
        uint32_t ids[2] = {};
        float weights[2] = {};
        for (uint32_t slot = 0; slot < args.top_k; slot++) {
            const uint32_t e = best_of(keys, args.experts);
            const float weight = mixes ? sparsemixer_weight(e) : 0;
            if (threadIdx.x == e % 32)
                keys[e] = excluded;
#pragma unroll
            for (uint32_t i = 0; i < 2; i++)
                if (slot == threadIdx.x + 32 * i) {
                    ids[i] = e;
                    weights[i] = weight;
                }
        }
#pragma unroll
        for (uint32_t i = 0; i < 2; i++)
            if (!mixes && threadIdx.x + 32 * i < args.top_k)
                weights[i] = score(ids[i]);
        const float total = warp_sum(weights[0] + weights[1]);
        const float divisor =
            router.flags & MOE_ROUTER_NORMALIZE ? fmaxf(total + router.norm_epsilon, router.norm_min) : 1;
#pragma unroll
        for (uint32_t i = 0; i < 2; i++)
            if (threadIdx.x + 32 * i < args.top_k) {
                const uint64_t at = static_cast<uint64_t>(blockIdx.x) * args.top_k + threadIdx.x + 32 * i;
                args.ids[at] = static_cast<int32_t>(ids[i]);
                args.weights[at] = weights[i] / divisor * router.scaling;
            }
    }
};

__global__ __launch_bounds__(32) void choose_experts(const __grid_constant__ choose_args args)
{
    extern __shared__ uint32_t shared[];
    chooser c = {args, args.router, reinterpret_cast<float *>(shared), shared + args.experts,
                 reinterpret_cast<uint16_t *>(shared + 2 * args.experts)};
    join_chain();
    if (args.shared_weights && threadIdx.x == 0)
        args.shared_weights[blockIdx.x] = sigmoid(c.summed(args.experts));
    if (!args.ids)
        return;
    c.read_logits();
    c.rank_experts();
    c.choose();
}

} // namespace

const void *choose_kernel(void)
{
    return reinterpret_cast<const void *>(choose_experts);
}
