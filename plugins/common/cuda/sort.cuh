// The steps of a counting sort of pairs by expert, for sort.cu and for kernels that sort on their way.
#pragma once

#include "common/cuda/routing.cuh"

// The sum of `value` over the threads before this one.
MOE_DEVICE uint2 block_prefix(uint2 value)
{
    __shared__ uint2 warp_sums[32];
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    uint2 sum = value;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
        const uint2 other = {__shfl_up_sync(all_lanes, sum.x, distance), __shfl_up_sync(all_lanes, sum.y, distance)};
        if (lane >= distance)
            sum = {sum.x + other.x, sum.y + other.y};
    }
    if (lane == 31)
        warp_sums[warp] = sum;
    __syncthreads();
    const uint2 earlier = lane < warp ? warp_sums[lane] : uint2{0, 0};
    return {sum.x - value.x + __reduce_add_sync(all_lanes, earlier.x),
            sum.y - value.y + __reduce_add_sync(all_lanes, earlier.y)};
}

// Counts each expert's pairs before pair `own`, the block's first, into `next`, and the rest into `later`.
MOE_DEVICE void count_pairs(const routing &r, uint32_t own, uint32_t *next, uint32_t *later)
{
    constexpr uint32_t batch = 8;
    const uint32_t total = r.tokens * r.top_k;
    for (uint32_t first = threadIdx.x; first < total; first += batch * blockDim.x) {
        int32_t ids[batch];
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            ids[i] = first + i * blockDim.x < total ? __ldcg(r.ids + first + i * blockDim.x) : -1;
#pragma unroll
        for (int32_t &id : ids)
            id = expert_of_id(r, id);
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            if (ids[i] >= 0)
                atomicAdd((first + i * blockDim.x < own ? next : later) + ids[i], 1);
    }
}

MOE_DEVICE void write_row(const routing &r, const sorted_rows &out, uint32_t token, uint32_t pair, const choice &c,
                          uint32_t row)
{
    out.row_of_pair[token * (r.top_k + r.num_shared) + pair] = c.expert < 0 ? -1 : static_cast<int32_t>(row);
    if (c.expert < 0)
        return;
    out.token[row] = token;
    out.expert[row] = c.expert;
    out.input_weight[row] = c.input_weight;
    out.output_weight[row] = c.output_weight;
}

// The lanes with the same expert as this one. The instruction for that takes far longer when most of them differ.
MOE_DEVICE uint32_t lanes_of_expert(int32_t expert)
{
    uint32_t peers = all_lanes;
#pragma unroll
    for (int32_t bit = 1; bit <= SORT_MAX_EXPERTS; bit *= 2) {
        const uint32_t with_bit = __ballot_sync(all_lanes, expert & bit);
        peers &= expert & bit ? with_bit : ~with_bit;
    }
    return peers;
}

// The warps take rows in turn, and within a warp the lanes take them in order.
MOE_DEVICE uint32_t take_row(int32_t expert, uint32_t *next, uint32_t pairs_left)
{
    const uint32_t lane = threadIdx.x % 32, turns = (min(pairs_left, blockDim.x) + 31) / 32;
    const uint32_t peers = threadIdx.x / 32 < turns ? lanes_of_expert(expert) : all_lanes, leader = __ffs(peers) - 1;
    uint32_t first = 0;
    for (uint32_t turn = 0; turn < turns; turn++) {
        if (turn == threadIdx.x / 32 && lane == leader && expert >= 0)
            first = atomicAdd(next + expert, __popc(peers));
        __syncthreads();
    }
    return __shfl_sync(all_lanes, first, leader) + __popc(peers & ((1U << lane) - 1));
}
