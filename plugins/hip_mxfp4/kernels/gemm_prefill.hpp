// The GEMM for many tokens, where the matrix cores are the limit.
//
// Tile:       the waves of a workgroup, each with its own one or two panels of weights, share 32 to 128 pairs, so a
//             weight is decoded once for all of them. Grid: rows by tiles.
// Main loop:  while one LDS stage is multiplied, the next step's weights and gathered activations are in flight; the
//             activations then go to the other stage. One barrier a step.
// A `Feed` of feeds.hpp holds what differs between kinds of activations: gathering, the stage's layout, and the
// instruction.
#pragma once

#include "kernels/epilogue.hpp"
#include "kernels/feeds.hpp"

// Workgroups are dealt out in turn to the eight chiplets of an MI300 or MI350, each with its own L2. This gives every
// chiplet a run of consecutive work items instead, so that the tiles of one expert find its weights in one cache.
DEVICE u32 gather_on_chiplets(u32 group, u32 count)
{
    constexpr u32 chiplets = GCN_RDNA ? 1 : 8; // a Radeon has one L2
    const u32 chiplet = group % chiplets;
    return chiplet * (count / chiplets) + lesser(chiplet, count % chiplets) + group / chiplets;
}

template <class Feed>
struct Stages {
    typename Feed::Stage of[2];
};

template <class Feed>
DEVICE void stream_tile(const rocm_gemm_params &params, const rocm_tile &tile, u32 first_panel,
                        Sums (&sums)[Feed::panels][Feed::groups][2])
{
    const rocm_matrix &matrix = params.matrix;
    Stages<Feed> &stages = fixed_lds<Stages<Feed>>();
    Feed feed(params, tile);
    typename Feed::Weights current[Feed::panels], next[Feed::panels];

    const auto fetch = [&](u32 step) {
        feed.fetch(step);
        UNROLL
        for (u32 i = 0; i < Feed::panels; i++) {
            // A wave past the last panel repeats it, since it still has activations to gather.
            const u32 panel = lesser(first_panel + i, matrix.panels - 1);
            next[i].template fetch<false>(matrix, find_panel(matrix, tile.expert, panel), weight_step(params, step));
        }
        schedule_fence();
    };
    const auto advance = [&](u32 step) {
        schedule_fence();
        feed.commit(stages.of[step % 2]);
        barrier();
        UNROLL
        for (u32 i = 0; i < Feed::panels; i++)
            current[i] = next[i];
    };

    fetch(0);
    advance(0);
    for (u32 step = 1; step < params.steps; step++) {
        fetch(step);
        Feed::multiply(stages.of[(step - 1) % 2], current, sums);
        advance(step);
    }
    Feed::multiply(stages.of[(params.steps - 1) % 2], current, sums);
}

// The activation functions are most of a kernel's code, so up to four groups of pairs share one copy of them, in a loop
// that moves their registers up. With more, the moves would cost as much as the functions.
template <u32 Groups>
DEVICE void write_panel(const Epilogue &epilogue, u32 count, const u32 (&all_pairs)[Groups], Sums (&sums)[Groups][2])
{
    constexpr u32 run = Groups < 4 ? Groups : 4;
    UNROLL
    for (u32 first = 0; first < Groups; first += run) {
        u32 pairs[run];
        UNROLL
        for (u32 i = 0; i < run; i++)
            pairs[i] = all_pairs[first + i];
        KEEP_LOOP
        for (u32 column = first * 16; column < lesser(count, (first + run) * 16); column += 16) {
            if (column + lane_column() < count)
                epilogue.write(pairs[0], sums[first]);
            UNROLL
            for (u32 i = 1; i < run; i++) {
                pairs[i - 1] = pairs[i];
                sums[first + i - 1][0] = sums[first + i][0];
                sums[first + i - 1][1] = sums[first + i][1];
            }
        }
    }
}

template <class Feed>
DEVICE void gemm_prefill(const rocm_gemm_params &params)
{
    const u32 tiles = count_tiles(params.schedule);
    if (group_y() >= tiles)
        return;
    const u32 item = gather_on_chiplets(group_y() * params.groups_x + group_x(), tiles * params.groups_x);
    const rocm_tile tile = find_tile(params.schedule, item / params.groups_x);
    const u32 first_panel = (item % params.groups_x * ROCM_WAVES + wave_index()) * Feed::panels;

    Sums sums[Feed::panels][Feed::groups][2] = {};
    stream_tile<Feed>(params, tile, first_panel, sums);
    UNROLL
    for (u32 i = 0; i < Feed::panels; i++) // or the last step's operands stay live through the epilogue, and spill
        finish_all(sums[i]);

    u32 pairs[Feed::groups];
    UNROLL
    for (u32 group = 0; group < Feed::groups; group++)
        pairs[group] = pair_at(params.schedule, tile, group * 16 + lane_column());
    UNROLL
    for (u32 i = 0; i < Feed::panels; i++) {
        if (first_panel + i >= params.matrix.panels)
            return;
        write_panel(Epilogue(params, tile.expert, first_panel + i), tile.count, pairs, sums[i]);
    }
}
