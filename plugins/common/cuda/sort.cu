// A stable counting sort of slots by expert, in one launch. Every block counts all the slots for itself, which costs
// less than a second launch would, and then places its own.
#include "common/cuda/routing.cuh"

namespace
{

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

// Counts each expert's slots before this block's into `next`, and the rest into `later`.
MOE_DEVICE void count_slots(const routing &r, uint32_t *next, uint32_t *later)
{
    constexpr uint32_t batch = 8;
    const uint32_t total = r.tokens * r.top_k, own = blockIdx.x * blockDim.x;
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

// Turns `next` into the row that this block's first slot of each expert gets. Block 0 writes the tiles.
MOE_DEVICE void lay_out_experts(const sort_args &args, uint32_t experts, uint32_t *next, const uint32_t *later)
{
    const uint32_t share = (experts + blockDim.x - 1) / blockDim.x;
    const uint32_t begin = threadIdx.x * share, end = min(begin + share, experts);
    uint2 own = {0, 0}; // tiles, rows
    for (uint32_t e = begin; e < end; e++) {
        const uint32_t rows = next[e] + later[e];
        own = {own.x + (rows + args.tile_rows - 1) / args.tile_rows, own.y + rows};
    }
    uint2 at = block_prefix(own);
    for (uint32_t e = begin; e < end; e++) {
        const row_tile tile = {e, at.y, next[e] + later[e], at.x};
        next[e] += at.y;
        at.y += tile.rows;
        for (uint32_t row = 0; row < tile.rows && blockIdx.x == 0; row += args.tile_rows)
            args.sorted.tiles[at.x++] = tile;
    }
    if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1)
        *args.sorted.totals = {at.x, at.y};
}

MOE_DEVICE void write_row(const sort_args &args, uint32_t token, uint32_t slot, const choice &c, uint32_t row)
{
    const sorted_rows &out = args.sorted;
    out.row_of_slot[token * (args.routing.top_k + args.routing.num_shared) + slot] =
        c.expert < 0 ? -1 : static_cast<int32_t>(row);
    if (c.expert < 0)
        return;
    out.token[row] = token;
    out.expert[row] = c.expert;
    out.input_weight[row] = c.input_weight;
    out.output_weight[row] = c.output_weight;
}

// The warps take rows in turn, and within a warp the lanes take them in order.
MOE_DEVICE uint32_t take_row(int32_t expert, uint32_t *next, uint32_t slots_left)
{
    const uint32_t lane = threadIdx.x % 32, turns = (min(slots_left, blockDim.x) + 31) / 32;
    const uint32_t peers = __match_any_sync(all_lanes, expert), leader = __ffs(peers) - 1;
    uint32_t first = 0;
    for (uint32_t turn = 0; turn < turns; turn++) {
        if (turn == threadIdx.x / 32 && lane == leader && expert >= 0)
            first = atomicAdd(next + expert, __popc(peers));
        __syncthreads();
    }
    return __shfl_sync(all_lanes, first, leader) + __popc(peers & ((1U << lane) - 1));
}

__global__ __launch_bounds__(1024) void sort_slots(const __grid_constant__ sort_args args)
{
    extern __shared__ uint32_t counters[];
    const routing &r = args.routing;
    const uint32_t experts = r.num_experts + r.num_shared, total = r.tokens * r.top_k;
    const uint32_t own = blockIdx.x * blockDim.x, index = own + threadIdx.x, threads = gridDim.x * blockDim.x;
    uint32_t *next = counters, *later = counters + experts;
    for (uint32_t e = threadIdx.x; e < experts; e += blockDim.x) {
        next[e] = 0;
        later[e] = e < r.num_experts ? 0 : r.tokens;
    }
    __syncthreads();
    join_chain();

    const uint32_t token = index < total ? index / r.top_k : 0, slot = index - token * r.top_k;
    const choice c = index < total ? read_slot(r, token, slot) : choice{-1, 0, 0};
    count_slots(r, next, later);
    for (uint32_t i = index; i < args.num_flags; i += threads)
        args.flags[i] = 0;
    __syncthreads();
    lay_out_experts(args, experts, next, later);
    __syncthreads();

    const uint32_t row = take_row(c.expert, next, total - own);
    if (index < total)
        write_row(args, token, slot, c, row);
    for (uint32_t i = index; i < r.tokens * r.num_shared; i += threads) {
        const uint32_t t = i / r.num_shared, s = r.top_k + i % r.num_shared;
        const choice shared = read_slot(r, t, s);
        write_row(args, t, s, shared, next[shared.expert] + t);
    }
}

} // namespace

const void *sort_kernel(void)
{
    return reinterpret_cast<const void *>(sort_slots);
}
