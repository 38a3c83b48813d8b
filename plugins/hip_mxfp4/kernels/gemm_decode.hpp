// The GEMM for few tokens, where reading the weights is all that counts.
//
// Tile:       a wave takes 32 rows of weights (the A operand) by 16 pairs (B). Split-K is over up to all waves of
//             the workgroup, so that one token's experts still cover the chip. Grid: panels by tiles.
// Main loop:  no LDS and no barrier. Two steps are in flight in registers; the activations come from the cache.
// Invariants: waves that share a panel add their sums in a fixed order. Unsplit, the order is the prefill kernel's.
// A `Step` of steps.hpp holds what differs between kinds of activations: its operands in registers, and the
// instruction.
#pragma once

#include "kernels/epilogue.hpp"
#include "kernels/schedule.hpp"
#include "kernels/steps.hpp"

// Steps `step` to `end` - 1, of which there is at least one. The loop has no conditional load, since after one the
// compiler could only wait for all that are in flight.
template <class Step>
DEVICE void stream_panel(const PairInput &input, u64 panel, u32 step, u32 end, Sums (&sums)[2])
{
    const auto fetch = [&](Step &operands, u32 which) {
        operands.fetch(input, panel, which);
        schedule_fence();
    };
    const auto multiply = [&](const Step &operands) {
        operands.multiply(input, sums);
        // Otherwise the next fetch starts while these registers are in use, and is then waited for and copied.
        finish_here(sums[0]);
        finish_here(sums[1]);
        schedule_fence();
    };
    Step even, odd;
    fetch(even, step);
    for (; step + 2 < end; step += 2) {
        fetch(odd, step + 1);
        multiply(even);
        fetch(even, step + 2);
        multiply(odd);
    }
    if (step + 1 < end) {
        fetch(odd, step + 1);
        multiply(even);
        multiply(odd);
    } else {
        multiply(even);
    }
}

struct SplitSums {
    Sums of[ROCM_WAVES][2][ROCM_LANES];
};

// Leaves the total in the first of each `split` waves.
DEVICE void reduce_split_k(u32 wave, u32 split, Sums (&sums)[2])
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

template <class Step>
DEVICE void gemm_decode(const rocm_gemm_params &params)
{
    const Assignment work = assign(params.schedule, group_y());
    if (work.count == 0)
        return;

    const rocm_matrix &matrix = params.matrix;
    const u32 wave = wave_index();
    const u32 split = 1U << params.split_k_log2; // at most params.steps
    const u32 part = wave & (split - 1);
    const u32 panel = (group_x() * ROCM_WAVES + wave) >> params.split_k_log2;

    // Made first, so that its loads do not add a trip to memory at the end.
    const Epilogue epilogue(params, work.expert, lesser(panel, matrix.panels - 1));
    Sums sums[2] = {};
    if (panel < matrix.panels) {
        const float stored_scale = params.fp8.stored_scales ? load(params.fp8.stored_scales + work.expert) : 0;
        const PairInput input = {params, work.pair / params.pairs_per_row, stored_scale};
        stream_panel<Step>(input, find_panel(matrix, work.expert, panel), params.steps * part >> params.split_k_log2,
                           params.steps * (part + 1) >> params.split_k_log2, sums);
    }
    if (split > 1)
        reduce_split_k(wave, split, sums);
    if (part == 0 && panel < matrix.panels && lane_column() < work.count)
        epilogue.write(work.pair, sums);
}
