// From expert ids to tiles. Counts never leave the device: grids are sized for the worst case, and the workgroups that
// find no tile end at once.
#pragma once

#include "kernels/wave.hpp"

constexpr u32 no_expert = ~0U;

DEVICE u32 expert_of(const rocm_routing &routing, u32 token, u32 choice)
{
    if (choice >= routing.top_k)
        return routing.num_experts + choice - routing.top_k;
    const u32 id = load(routing.ids + token * routing.top_k + choice);
    if (id >= routing.num_ids)
        return no_expert;
    return routing.map ? load(routing.map + id) : id;
}

DEVICE u32 expert_of(const rocm_routing &routing, u32 pair)
{
    return pair < routing.tokens * routing.per_token
               ? expert_of(routing, pair / routing.per_token, pair % routing.per_token)
               : no_expert;
}

DEVICE u32 count_tiles(const rocm_schedule &schedule)
{
    if (schedule.kind == ROCM_SCHEDULE_SORTED)
        return load(schedule.num_tiles);
    return (schedule.routing.tokens + schedule.tile_pairs - 1) / schedule.tile_pairs * schedule.routing.per_token;
}

// For direct and sorted schedules.
DEVICE rocm_tile find_tile(const rocm_schedule &schedule, u32 index)
{
    if (schedule.kind == ROCM_SCHEDULE_SORTED)
        return load(schedule.tiles + index);
    const u32 first = index / schedule.routing.per_token * schedule.tile_pairs;
    return {index % schedule.routing.per_token, first, lesser(schedule.routing.tokens - first, schedule.tile_pairs)};
}

// Columns past a tile's end repeat its last pair. The matrix cores keep columns apart, so loads need no mask: only
// stores do.
DEVICE u32 pair_at(const rocm_schedule &schedule, const rocm_tile &tile, u32 column)
{
    const u32 position = tile.first + lesser(column, tile.count - 1);
    if (schedule.kind == ROCM_SCHEDULE_SORTED)
        return load(schedule.order + position);
    return position * schedule.routing.per_token + tile.expert;
}

// What one lane of a decode kernel works on. `count` is 0 if there is nothing.
struct Assignment {
    u32 expert;
    u32 count;
    u32 pair;
};

// Lane l looks at pair l, and in a wave of 32 also at the pair 32 further on. Of an expert's pairs, the first and every
// sixteenth after it leads a tile.
DEVICE Assignment assign_by_ballot(const rocm_routing &routing, u32 leader)
{
    constexpr u32 rounds = ROCM_BALLOT_PAIRS / ROCM_LANES;
    u32 own[rounds];
    UNROLL
    for (u32 round = 0; round < rounds; round++)
        own[round] = expert_of(routing, round * ROCM_LANES + lane_index());
    const u32 expert = read_lane(leader < ROCM_LANES ? own[0] : own[rounds - 1], leader % ROCM_LANES);
    u64 alike = 0;
    UNROLL
    for (u32 round = 0; round < rounds; round++)
        alike |= ballot(own[round] == expert) << round * ROCM_LANES;
    u64 rest = alike >> leader << leader;
    if (expert == no_expert || __builtin_popcountll(alike ^ rest) % ROCM_DECODE_TILE != 0)
        return {};
    Assignment result = {expert, lesser<u32>(__builtin_popcountll(rest), ROCM_DECODE_TILE), leader};
    for (u32 column = 1; column < result.count; column++) {
        rest &= rest - 1;
        result.pair = lane_column() >= column ? __builtin_ctzll(rest) : result.pair;
    }
    return result;
}

DEVICE Assignment assign(const rocm_schedule &schedule, u32 index)
{
    if (schedule.kind == ROCM_SCHEDULE_BALLOT)
        return assign_by_ballot(schedule.routing, index);
    if (index >= count_tiles(schedule))
        return {};
    const rocm_tile tile = find_tile(schedule, index);
    return {tile.expert, tile.count, pair_at(schedule, tile, lane_column())};
}

// Calls visit(pair, expert) for each pair that has an expert, with several loads in flight for each thread.
template <class Visit>
DEVICE void for_each_pair(const rocm_routing &routing, Visit visit)
{
    constexpr u32 batch = 4;
    for (u32 first = thread_index(); first < routing.tokens * routing.per_token; first += batch * ROCM_SORT_THREADS) {
        u32 experts[batch];
        UNROLL
        for (u32 i = 0; i < batch; i++)
            experts[i] = expert_of(routing, first + i * ROCM_SORT_THREADS);
        UNROLL
        for (u32 i = 0; i < batch; i++) {
            if (experts[i] != no_expert)
                visit(first + i * ROCM_SORT_THREADS, experts[i]);
        }
    }
}

// A counting sort by one workgroup. Atomics hand out the places, so their order varies from run to run. No result
// depends on it: a pair's sums are the same in any column of any tile, and are stored under the pair's own number.
// LDS: a word for each expert, and two more.
DEVICE void sort_by_expert(const rocm_schedule &schedule)
{
    const rocm_routing &routing = schedule.routing;
    const u32 experts = routing.num_experts + routing.per_token - routing.top_k;
    u32 *const cursors = dynamic_lds(experts + 2);
    u32 *const pairs_placed = cursors + experts;
    u32 *const tiles_placed = pairs_placed + 1;

    for (u32 i = thread_index(); i < experts + 2; i += ROCM_SORT_THREADS)
        cursors[i] = 0;
    barrier();
    for_each_pair(routing, [&](u32, u32 expert) { lds_fetch_add(cursors + expert, 1); });
    barrier();

    for (u32 expert = thread_index(); expert < experts; expert += ROCM_SORT_THREADS) {
        const u32 count = cursors[expert];
        const u32 first = lds_fetch_add(pairs_placed, count);
        u32 tile = lds_fetch_add(tiles_placed, (count + schedule.tile_pairs - 1) / schedule.tile_pairs);
        for (u32 done = 0; done < count; done += schedule.tile_pairs)
            store(schedule.tiles + tile++, {expert, first + done, lesser(count - done, schedule.tile_pairs)});
        cursors[expert] = first;
    }
    barrier();

    for_each_pair(routing,
                  [&](u32 pair, u32 expert) { store(schedule.order + lds_fetch_add(cursors + expert, 1), pair); });
    if (thread_index() == 0)
        store(schedule.num_tiles, *tiles_placed);
}
