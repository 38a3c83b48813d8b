/* sort: one work-group gives each pair a row, and cuts each expert's rows into tiles.
 * Routed pairs take their rows in the order of an atomic counter. That varies, but no result depends on a row's place.
 * In a shared expert, token t has the t-th row. */
#include "common.h"

INLINE uint round_to_blocks(uint rows)
{
    return (rows + XPU_BLOCK_ROWS - 1) & -XPU_BLOCK_ROWS;
}

/* Turns counts into first rows, and writes the tiles. Each work-item takes a run of experts. */
INLINE void lay_out_experts(local uint *counts, uint experts, global xpu_tile *tiles, uint tile_rows, uint max_tiles)
{
    const uint run = (experts + XPU_SORT_GROUP_SIZE - 1) / XPU_SORT_GROUP_SIZE;
    const uint begin = get_local_id(0) * run, end = min(begin + run, experts);
    uint my_rows = 0, my_tiles = 0;
    for (uint expert = begin; expert < end; expert++) {
        my_rows += round_to_blocks(counts[expert]);
        my_tiles += (counts[expert] + tile_rows - 1) / tile_rows;
    }
    uint row = work_group_scan_exclusive_add(my_rows);
    uint tile = work_group_scan_exclusive_add(my_tiles);
    const uint used_tiles = work_group_reduce_add(my_tiles);

    for (uint expert = begin; expert < end; expert++) {
        const uint count = counts[expert];
        for (uint done = 0; done < count; done += tile_rows)
            tiles[tile++] = (xpu_tile){expert, row + done, min(count - done, tile_rows), 0};
        counts[expert] = row;
        row += round_to_blocks(count);
    }
    for (tile = used_tiles + get_local_id(0); tile < max_tiles; tile += XPU_SORT_GROUP_SIZE)
        tiles[tile].rows = 0;
}

KERNEL(XPU_SORT_GROUP_SIZE, XPU_LANES)
void sort(global const int *ids, global const int *map, global uint *pair_rows, global xpu_tile *tiles,
          xpu_routing routing, uint tile_rows, uint max_tiles)
{
    local uint counts[XPU_MAX_BANK_EXPERTS];
    const uint shared = routing.per_token - routing.top_k, experts = routing.num_experts + shared;
    const uint routed = routing.tokens * routing.top_k;

    for (uint expert = get_local_id(0); expert < experts; expert += XPU_SORT_GROUP_SIZE)
        counts[expert] = expert < routing.num_experts ? 0 : routing.tokens;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint i = get_local_id(0); i < routed; i += XPU_SORT_GROUP_SIZE) {
        const int expert = routed_expert(routing, map, ids[i]);
        if (expert >= 0)
            atomic_inc(&counts[expert]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    lay_out_experts(counts, experts, tiles, tile_rows, max_tiles);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint i = get_local_id(0); i < routed; i += XPU_SORT_GROUP_SIZE) {
        const int expert = routed_expert(routing, map, ids[i]);
        if (expert >= 0)
            pair_rows[i + i / routing.top_k * shared] = atomic_inc(&counts[expert]);
    }
    for (uint token = get_local_id(0); token < routing.tokens; token += XPU_SORT_GROUP_SIZE)
        for (uint i = 0; i < shared; i++)
            pair_rows[token * routing.per_token + routing.top_k + i] = counts[routing.num_experts + i] + token;
}
