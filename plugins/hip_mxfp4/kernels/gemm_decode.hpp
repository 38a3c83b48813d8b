// The GEMM for few tokens, where reading the weights is all that counts.
//
// Tile:       a wave takes 32 rows of weights (the A operand) by 16 pairs (B). One, two or four waves share a panel's
//             columns, so that one token's experts still cover the chip. Grid: panels by tiles.
// Main loop:  no LDS and no barrier. Two steps are in flight in registers; the activations come from the cache.
// Invariants: waves that share a panel add their sums in a fixed order. Unsplit, the order is the prefill kernel's.
#pragma once

#include "kernels/epilogue.hpp"
#include "kernels/schedule.hpp"
#include "kernels/weights.hpp"

template <class Weights>
struct DecodeStep {
    Weights weights;
    u32x4 activations[4];

    DEVICE void fetch(const rocm_gemm_params &params, u64 start, const u16 *row, u32 step)
    {
        weights.template fetch<true>(params.matrix, start + weight_step(params, step));
        const u32x4 *block = reinterpret_cast<const u32x4 *>(row + block_start(params.input, step, lane_quarter()));
        UNROLL
        for (u32 piece = 0; piece < 4; piece++)
            activations[piece] = load(block + piece);
        schedule_fence();
    }

    DEVICE void multiply(f32x4 (&sums)[2]) const
    {
        UNROLL
        for (u32 piece = 0; piece < 4; piece++) {
            UNROLL
            for (u32 fragment = 0; fragment < 2; fragment++)
                sums[fragment] =
                    multiply_add<Weights::type>(weights.operand(fragment, piece), activations[piece], sums[fragment]);
        }
        // Otherwise the next fetch starts while these registers are in use, and is then waited for and copied.
        finish_here(sums[0]);
        finish_here(sums[1]);
        schedule_fence();
    }
};

// Steps `step` to `end` - 1, of which there is at least one. The loop has no conditional load, since after one the
// compiler could only wait for all that are in flight.
template <class Weights>
DEVICE void stream_panel(const rocm_gemm_params &params, u64 start, const u16 *row, u32 step, u32 end, f32x4 (&sums)[2])
{
    DecodeStep<Weights> even, odd;
    even.fetch(params, start, row, step);
    for (; step + 2 < end; step += 2) {
        odd.fetch(params, start, row, step + 1);
        even.multiply(sums);
        even.fetch(params, start, row, step + 2);
        odd.multiply(sums);
    }
    if (step + 1 < end) {
        odd.fetch(params, start, row, step + 1);
        even.multiply(sums);
        odd.multiply(sums);
    } else {
        even.multiply(sums);
    }
}

struct SplitSums {
    f32x4 of[ROCM_WAVES][2][ROCM_LANES];
};

// Leaves the total in the first of each `split` waves.
DEVICE void join_split(u32 wave, u32 split, f32x4 (&sums)[2])
{
    SplitSums &shared = fixed_lds<SplitSums>();
    const bool leads = (wave & (split - 1)) == 0;
    if (!leads) {
        shared.of[wave][0][lane_index()] = sums[0];
        shared.of[wave][1][lane_index()] = sums[1];
    }
    barrier();
    for (u32 other = wave + 1; leads && other < wave + split; other++) {
        sums[0] += shared.of[other][0][lane_index()];
        sums[1] += shared.of[other][1][lane_index()];
    }
}

template <class Weights>
DEVICE void gemm_decode(const rocm_gemm_params &params)
{
    const Assignment work = assign(params.schedule, group_y());
    if (work.count == 0)
        return;

    const rocm_matrix &matrix = params.matrix;
    const u32 wave = wave_index();
    const u32 split = 1U << params.split_log2; // at most params.steps
    const u32 part = wave & (split - 1);
    const u32 panel = (group_x() * ROCM_WAVES + wave) >> params.split_log2;

    // Made first, so that its loads do not add a trip to memory at the end.
    const PanelWriter writer(params, work.expert, lesser(panel, matrix.panels - 1));
    f32x4 sums[2] = {};
    if (panel < matrix.panels) {
        const u16 *row = element_at<u16>(params.input, work.pair / params.pairs_per_row, 0);
        stream_panel<Weights>(params, panel_start(matrix, work.expert, panel), row,
                              params.steps * part >> params.split_log2, params.steps * (part + 1) >> params.split_log2,
                              sums);
    }
    if (split > 1)
        join_split(wave, split, sums);
    if (part == 0 && panel < matrix.panels && lane_column() < work.count)
        writer.write(work.pair, sums[0], sums[1]);
}
