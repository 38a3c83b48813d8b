// The first half of `gather`: where a block's tokens go. Each block lays out all the experts for itself, and the last
// also writes the groups of both GEMMs. The order of an expert's rows is left to chance, since no sum depends on where
// its row lies.
#pragma once

#include <cooperative_groups.h>

#include "common/cuda/sort.cuh"
#include "cutlass_fp4/kernels.h"

struct place {
    int32_t row; // -1 if the pair is skipped
    uint32_t scale_row;
    float global_scale;
};

// For each expert, in shared memory.
struct counters {
    uint32_t *next;        // the row that its next pair gets
    uint32_t *scale_shift; // from a row to that of its scales
};

struct group {
    uint32_t expert, first_row, rows, first_scale_row;
};

MOE_DEVICE void write_operand(const fp4_operand &to, uint32_t index, const uint8_t *codes, const uint8_t *scales,
                              moe_block_kind kind, uint32_t rows, uint32_t cols)
{
    to.codes[index] = codes;
    to.strides[index] = cols;
    to.scales[index] = scales;
    to.scale_tiles[index] = fp4_scale_tiles_of(kind, rows, cols);
}

MOE_DEVICE void write_group(const fp4_product &p, uint32_t index, const group &g)
{
    const fp4_weights &w = p.weights;
    const uint64_t blocks = moe_block_count(w.kind, w.cols), row_bytes = moe_block_row_bytes(w.kind, w.cols);
    const uint64_t first_weight = static_cast<uint64_t>(g.expert) * w.rows;
    p.groups.shapes[index] = {static_cast<int32_t>(w.rows), static_cast<int32_t>(g.rows), static_cast<int32_t>(w.cols)};
    write_operand(p.groups.weights, index, w.codes + first_weight * w.cols / 2, w.scales + first_weight * blocks,
                  w.kind, w.rows, w.cols);
    write_operand(p.groups.rows, index, p.codes + g.first_row * row_bytes, p.scales + g.first_scale_row * blocks,
                  w.kind, g.rows, w.cols);
    p.groups.sums[index] = p.sums + static_cast<uint64_t>(g.first_row) * w.rows;
    p.groups.sum_strides[index] = w.rows;
}

MOE_DEVICE void write_groups(const fp4_gather_args &args, uint32_t index, const group &g)
{
    write_group(args.first, index, g);
    write_group(args.down, index, g);
}

// One prefix sum serves groups and tiles of scales, as neither count reaches 2^16.
MOE_DEVICE uint32_t group_and_tiles(uint32_t rows)
{
    return (rows ? 1 << 16 : 0) + (rows + FP4_PADDING - 1) / FP4_PADDING;
}

// The counters arrive as count_pairs leaves them. Returns, for the last thread, the groups that have rows.
MOE_DEVICE uint32_t lay_out_experts(const fp4_gather_args &args, uint32_t experts, counters c)
{
    const bool writes = blockIdx.x == gridDim.x - 1;
    const uint32_t share = (experts + blockDim.x - 1) / blockDim.x;
    const uint32_t begin = threadIdx.x * share, end = min(begin + share, experts);
    uint2 own = {0, 0};
    for (uint32_t e = begin; e < end; e++) {
        const uint32_t rows = c.next[e] + c.scale_shift[e];
        own = {own.x + group_and_tiles(rows), own.y + rows};
    }
    uint2 at = block_prefix(own);
    for (uint32_t e = begin; e < end; e++) {
        const group g = {e, at.y, c.next[e] + c.scale_shift[e], (at.x & 0xffff) * FP4_PADDING};
        c.next[e] += g.first_row;
        c.scale_shift[e] = g.first_scale_row - g.first_row;
        if (writes && g.rows)
            write_groups(args, at.x >> 16, g);
        for (uint32_t row = 0; writes && args.staging.scales && row < g.rows; row += FP4_PADDING)
            args.staging.tile_rows[(g.first_scale_row + row) / FP4_PADDING] = g.rows - row;
        at = {at.x + group_and_tiles(g.rows), at.y + g.rows};
    }
    if (writes && threadIdx.x == blockDim.x - 1)
        *args.sorted.totals = {at.x & 0xffff, at.y};
    return at.x >> 16;
}

MOE_DEVICE place settle_pair(const fp4_gather_args &args, counters c, uint32_t token, uint32_t pair,
                             const choice &picked, uint32_t row)
{
    write_row(args.routing, args.sorted, token, pair, picked, row);
    if (picked.expert < 0)
        return {-1, 0, 0};
    const fp4_factors factors = args.first.weights.factors[picked.expert],
                      down = args.down.weights.factors[picked.expert];
    const uint32_t scale_row = row + c.scale_shift[picked.expert];
    const float input = picked.input_weight * (args.given.codes ? args.given.global_scale : factors.input);
    args.rows[row] = {input * factors.weights[0], input * factors.weights[1], down.input, scale_row};
    args.sum_weight[row] = picked.output_weight * down.weights[0] * down.input;
    return {static_cast<int32_t>(row), scale_row, factors.input};
}

// What count_pairs does, but in a cooperative launch: each block counts only its own pairs, and adds up the others'.
MOE_DEVICE void count_together(const fp4_gather_args &args, counters c, const choice &picked)
{
    const uint32_t experts = args.routing.num_experts, blocks = gridDim.x;
    if (picked.expert >= 0)
        atomicAdd(c.next + picked.expert, 1);
    __syncthreads();
    for (uint32_t e = threadIdx.x; e < experts; e += blockDim.x) {
        args.staging.counts[blockIdx.x * experts + e] = c.next[e];
        c.next[e] = 0;
    }
    cooperative_groups::this_grid().sync();

    constexpr uint32_t batch = 17; // loads in flight; eight threads then cover an H100's blocks
    const uint32_t parts = (blocks + batch - 1) / batch;
    for (uint32_t item = threadIdx.x; item < parts * experts; item += blockDim.x) {
        const uint32_t e = item % experts, first = item / experts * batch;
        uint32_t before = 0, all = 0;
#pragma unroll
        for (uint32_t i = 0; i < batch; i++) {
            const uint32_t block = first + i;
            const uint32_t count = block < blocks ? __ldcg(args.staging.counts + block * experts + e) : 0;
            before += block < blockIdx.x ? count : 0;
            all += count;
        }
        atomicAdd(c.next + e, before);
        atomicAdd(c.scale_shift + e, all - before);
    }
}

// Thread i has routed pair i of the block's tokens, which it has read as `picked`, and finds its place.
MOE_DEVICE void find_places(const fp4_gather_args &args, counters c, uint32_t first_token, uint32_t tokens,
                            const choice &picked, place *places)
{
    __shared__ uint32_t full_groups;
    const routing &r = args.routing;
    const uint32_t experts = r.num_experts + r.num_shared;
    for (uint32_t e = threadIdx.x; e < experts; e += blockDim.x) {
        c.next[e] = 0;
        c.scale_shift[e] = e < r.num_experts ? 0 : r.tokens;
    }
    __syncthreads();
    if (args.staging.scales)
        count_together(args, c, picked);
    else
        count_pairs(r, first_token * r.top_k, c.next, c.scale_shift);
    __syncthreads();
    const uint32_t up_to_own = lay_out_experts(args, experts, c);
    if (threadIdx.x == blockDim.x - 1)
        full_groups = up_to_own;
    __syncthreads();

    for (uint32_t i = full_groups + threadIdx.x; i < args.num_groups && blockIdx.x == gridDim.x - 1; i += blockDim.x)
        write_groups(args, i, {});
    if (threadIdx.x < tokens * r.top_k) {
        const uint32_t row = picked.expert < 0 ? 0 : atomicAdd(c.next + picked.expert, 1);
        places[threadIdx.x] =
            settle_pair(args, c, first_token + threadIdx.x / r.top_k, threadIdx.x % r.top_k, picked, row);
    }
    for (uint32_t i = threadIdx.x; i < tokens * r.num_shared; i += blockDim.x) {
        const uint32_t t = first_token + i / r.num_shared, s = r.top_k + i % r.num_shared;
        const choice shared = read_pair(r, t, s);
        settle_pair(args, c, t, s, shared, c.next[shared.expert] + t);
    }
    __syncthreads();
}
