// The GEMM for few tokens, where reading the weights is all that counts.
//
// Tile:       a wave takes 32 rows of weights (the A operand) by 16 pairs (B). Split-K is over one, two or four
//             waves, so that one token's experts still cover the chip. Grid: panels by tiles.
// Main loop:  no LDS and no barrier. Two steps are in flight in registers; the activations come from the cache.
// Invariants: waves that share a panel add their sums in a fixed order. Unsplit, the order is the prefill kernel's.
// A `Step` holds what differs between 16-bit and FP4 activations: its operands in registers, and the instruction.
#pragma once

#include "kernels/epilogue.hpp"
#include "kernels/quantize.hpp"
#include "kernels/schedule.hpp"
#include "kernels/weights_fp4.hpp"

// A lane's share of a step: its weights, and one block of its pair's activations.
template <class Weights, class ElementType>
struct StepOperands {
    using Element = ElementType;
    static constexpr u32 loads = ROCM_BLOCK_COLS * sizeof(Element) / sizeof(u32x4);

    Weights weights;
    u32x4 activations[loads];

    DEVICE void fetch(const rocm_gemm_params &params, u64 panel, const Element *row, u32 step)
    {
        weights.template fetch<true>(params.matrix, panel, weight_step(params, step));
        const u32x4 *block = reinterpret_cast<const u32x4 *>(row + block_start(params.input, step, lane_quarter()));
        UNROLL
        for (u32 i = 0; i < loads; i++)
            activations[i] = load(block + i);
        schedule_fence();
    }
};

template <class Weights>
struct Step16 : StepOperands<Weights, u16> {
    DEVICE void multiply(f32x4 (&sums)[2]) const
    {
        UNROLL
        for (u32 piece = 0; piece < 4; piece++) {
            UNROLL
            for (u32 fragment = 0; fragment < 2; fragment++)
                sums[fragment] = multiply_add<Weights::type>(this->weights.operand(fragment, piece),
                                                             this->activations[piece], sums[fragment]);
        }
    }
};

#if GCN_CDNA4

template <moe_dtype Type>
struct Stored {
    using Element = u16;
};

template <>
struct Stored<MOE_F32> {
    using Element = float;
};

// A lane holds a whole block of activations, so it quantizes them by itself. Every wave repeats that work, which
// hides behind the loads of the weights, and saves the two launches that would do it once.
template <moe_dtype From>
struct Fp4Step : StepOperands<Mxfp4Weights<MOE_FP4_E2M1>, typename Stored<From>::Element> {
    DEVICE void multiply(f32x4 (&sums)[2]) const
    {
        Eight values[4];
        float largest = 0;
        UNROLL
        for (u32 piece = 0; piece < 4; piece++) {
            if constexpr (From == MOE_F32)
                values[piece] = {bit_cast<f32x4>(this->activations[2 * piece]),
                                 bit_cast<f32x4>(this->activations[2 * piece + 1])};
            else
                values[piece] = widen8(From, this->activations[piece]);
            largest = largest_magnitude(values[piece], largest);
        }
        const u32 scale = block_scale(largest);
        const u32x4 codes = {quantize_fp4(values[0], scale), quantize_fp4(values[1], scale),
                             quantize_fp4(values[2], scale), quantize_fp4(values[3], scale)};
        sums[0] = mfma_16x16x128_fp4(this->weights.codes[0][0], this->weights.scales, codes, scale, sums[0]);
        sums[1] = mfma_16x16x128_fp4(this->weights.codes[1][0], this->weights.scales >> 8, codes, scale, sums[1]);
    }
};

#endif

// Steps `step` to `end` - 1, of which there is at least one. The loop has no conditional load, since after one the
// compiler could only wait for all that are in flight.
template <class Step>
DEVICE void stream_panel(const rocm_gemm_params &params, u64 panel, const typename Step::Element *row, u32 step,
                         u32 end, f32x4 (&sums)[2])
{
    const auto multiply = [&](const Step &operands) {
        operands.multiply(sums);
        // Otherwise the next fetch starts while these registers are in use, and is then waited for and copied.
        finish_here(sums[0]);
        finish_here(sums[1]);
        schedule_fence();
    };
    Step even, odd;
    even.fetch(params, panel, row, step);
    for (; step + 2 < end; step += 2) {
        odd.fetch(params, panel, row, step + 1);
        multiply(even);
        even.fetch(params, panel, row, step + 2);
        multiply(odd);
    }
    if (step + 1 < end) {
        odd.fetch(params, panel, row, step + 1);
        multiply(even);
        multiply(odd);
    } else {
        multiply(even);
    }
}

struct SplitSums {
    f32x4 of[ROCM_WAVES][2][ROCM_LANES];
};

// Leaves the total in the first of each `split` waves.
DEVICE void reduce_split_k(u32 wave, u32 split, f32x4 (&sums)[2])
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
    f32x4 sums[2] = {};
    if (panel < matrix.panels) {
        const auto *row = element_at<typename Step::Element>(params.input, work.pair / params.pairs_per_row, 0);
        stream_panel<Step>(params, find_panel(matrix, work.expert, panel), row,
                           params.steps * part >> params.split_k_log2, params.steps * (part + 1) >> params.split_k_log2,
                           sums);
    }
    if (split > 1)
        reduce_split_k(wave, split, sums);
    if (part == 0 && panel < matrix.panels && lane_column() < work.count)
        epilogue.write(work.pair, sums[0], sums[1]);
}
