// A stable counting sort of pairs by expert, in one launch. Every block counts all the pairs for itself, which costs
// less than a second launch would, and then places its own.
#include "common/cuda/sort.cuh"

namespace
{

// Turns `next` into the row that this block's first pair of each expert gets. Block 0 writes the tiles.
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

// Memory would be idle until the GEMM has its first jobs. Any weights that it needs will do.
MOE_DEVICE void prefetch_weights(const sort_args &args)
{
#if MOE_TMA
    const weight_tiles &w = args.weights;
    const uint32_t index = blockIdx.x - args.blocks, pairs = args.routing.top_k + args.routing.num_shared;
    const uint64_t at = min(index % w.tiles * uint64_t{w.tile_bytes}, w.expert_bytes - args.prefetch_bytes);
    const uint32_t token = index / w.tiles / pairs, pair = index / w.tiles % pairs;
    if (threadIdx.x != 0)
        return;
    wait_and_let_next_start();
    const int32_t expert = read_pair(args.routing, token, pair).expert;
    if (expert >= 0)
        prefetch_bulk(w.data + expert * w.expert_bytes + at, args.prefetch_bytes);
#endif
}

__global__ __launch_bounds__(1024) void sort_pairs(const __grid_constant__ sort_args args)
{
    extern __shared__ uint32_t counters[];
    if (blockIdx.x >= args.blocks)
        return prefetch_weights(args);
    const routing &r = args.routing;
    const uint32_t experts = r.num_experts + r.num_shared, total = r.tokens * r.top_k;
    const uint32_t own = blockIdx.x * args.block_pairs, own_pairs = min(total - own, args.block_pairs);
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, threads = args.blocks * blockDim.x;
    uint32_t *next = counters, *later = counters + experts;
    for (uint32_t e = threadIdx.x; e < experts; e += blockDim.x) {
        next[e] = 0;
        later[e] = e < r.num_experts ? 0 : r.tokens;
    }
    __syncthreads();
    wait_and_let_next_start();

    const bool has_pair = threadIdx.x < own_pairs;
    const uint32_t token = has_pair ? (own + threadIdx.x) / r.top_k : 0, pair = own + threadIdx.x - token * r.top_k;
    // Nothing looks at these two before the counting, whose loads would have to wait.
    const int32_t id = has_pair ? __ldcg(r.ids + own + threadIdx.x) : -1;
    const float weight = has_pair ? __ldcg(r.weights + own + threadIdx.x) : 0;
    for (uint32_t i = index; i < args.num_counters / 4; i += threads)
        reinterpret_cast<uint4 *>(args.counters)[i] = {0, 0, 0, 0};
    count_pairs(r, own, next, later);
    const choice c = routed_choice(r, id, weight);
    __syncthreads();
    lay_out_experts(args, experts, next, later);
    __syncthreads();

    const uint32_t row = take_row(c.expert, next, own_pairs);
    if (has_pair)
        write_row(r, args.sorted, token, pair, c, row);
    for (uint32_t i = index; i < r.tokens * r.num_shared; i += threads) {
        const uint32_t t = i / r.num_shared, s = r.top_k + i % r.num_shared;
        const choice shared = read_pair(r, t, s);
        write_row(r, args.sorted, t, s, shared, next[shared.expert] + t);
    }
}

} // namespace

const void *sort_kernel(void)
{
    return reinterpret_cast<const void *>(sort_pairs);
}
