// The parameter of the prefill main loop. fetch() gathers one step of a tile's activations into registers, commit()
// moves them to a stage in LDS, and multiply() adds the products of a stage.
#pragma once

#include "kernels/products.hpp"
#include "kernels/schedule.hpp"

// `Chunks` neighbouring threads read the chunks of 16 bytes that one pair has in a step.
template <class WeightsType, u32 Pairs, u32 Chunks>
struct Gather {
    using Weights = WeightsType;
    static constexpr u32 panels = Weights::prefill_panels;
    static constexpr u32 groups = Pairs / ROCM_FRAGMENT_ROWS; // of 16 pairs
    static constexpr u32 loads = Pairs * Chunks / ROCM_THREADS;
    static_assert(loads > 0);

    DEVICE static u32 own_column(u32 load)
    {
        return load * (ROCM_THREADS / Chunks) + thread_index() / Chunks;
    }

    DEVICE static u32 own_chunk()
    {
        return thread_index() % Chunks;
    }

    DEVICE static u32 own_row(const rocm_gemm_params &params, const rocm_tile &tile, u32 load)
    {
        return pair_at(params.schedule, tile, own_column(load)) / params.pairs_per_row;
    }
};

// Completes all products so far.
template <u32 Groups>
DEVICE void finish_all(Sums (&sums)[Groups][2])
{
    UNROLL
    for (u32 i = 0; i < 2 * Groups; i++)
        finish_here(sums[i / 2][i % 2]);
    schedule_fence();
}

template <class Weights, u32 Pairs>
class Feed16 : public Gather<Weights, Pairs, 4 * ROCM_SLICES>
{
    static constexpr u32 chunks = 4 * ROCM_SLICES;
    using Base = Gather<Weights, Pairs, chunks>;

  public:
    using Base::groups, Base::loads, Base::panels;

    struct Stage {
        u32x4 of[Pairs][chunks];
    };

    DEVICE Feed16(const rocm_gemm_params &params, const rocm_tile &tile) : input_(params.input)
    {
        UNROLL
        for (u32 i = 0; i < loads; i++)
            rows_[i] = element_at<u16>(input_, Base::own_row(params, tile, i), Base::own_chunk() / ROCM_SLICES * 8);
    }

    DEVICE void fetch(u32 step)
    {
        const u32 col = block_start(input_, step, Base::own_chunk() % ROCM_SLICES);
        UNROLL
        for (u32 i = 0; i < loads; i++)
            fetched_[i] = load(reinterpret_cast<const u32x4 *>(rows_[i] + col));
    }

    DEVICE void commit(Stage &stage) const
    {
        UNROLL
        for (u32 i = 0; i < loads; i++)
            chunk(stage, Base::own_column(i), Base::own_chunk()) = fetched_[i];
    }

    DEVICE static void multiply(Stage &stage, const Weights (&weights)[panels], Sums (&sums)[panels][groups][2])
    {
        UNROLL
        for (u32 piece = 0; piece < 4; piece++) {
            Operand activations[groups];
            UNROLL
            for (u32 i = 0; i < groups * operand_slices; i++)
                activations[i % groups].of[i / groups] =
                    chunk(stage, i % groups * 16 + lane_column(), piece * ROCM_SLICES + operand_slice(i / groups));
            UNROLL
            for (u32 i = 0; i < panels * 2; i++) {
                const Operand operand = make_operand(weights[i / 2].operand(i % 2, piece));
                UNROLL
                for (u32 group = 0; group < groups; group++) {
                    Sums &sum = sums[i / 2][group][i % 2];
                    sum = multiply_add<Weights::type>(operand, activations[group], sum);
                }
            }
            if constexpr (GCN_RDNA) // or the compiler reads the whole stage into registers first, and spills
                finish_all(sums[0]);
        }
    }

  private:
    // `index` counts blocks first, and then pieces. The exclusive or spreads the 16 pairs that an instruction reads
    // over all banks. Padding would do that too, but two workgroups would no longer fit in 64 KiB.
    DEVICE static u32x4 &chunk(Stage &stage, u32 column, u32 index)
    {
        return stage.of[column][index ^ column % chunks];
    }

    const rocm_rows &input_;
    const u16 *rows_[loads];
    u32x4 fetched_[loads];
};

// Activations that a kernel before this one has quantized, in rows of whole steps.
template <class Product, u32 Pairs>
class CodeFeed : public Gather<Product, Pairs, Product::input_pieces * ROCM_SLICES>
{
    static constexpr u32 chunks = Product::input_pieces * ROCM_SLICES;
    using Base = Gather<Product, Pairs, chunks>;

  public:
    using Base::groups, Base::loads, Base::panels;

    struct Stage {
        u32x4 of[Pairs][chunks];
        u32 scales[Pairs];
    };

    DEVICE CodeFeed(const rocm_gemm_params &params, const rocm_tile &tile)
    {
        UNROLL
        for (u32 i = 0; i < loads; i++) {
            const u64 first_step = u64{Base::own_row(params, tile, i)} * params.steps;
            codes_[i] = static_cast<const u32x4 *>(params.input.data) + first_step * chunks + Base::own_chunk();
            scales_[i] = reinterpret_cast<const u32 *>(params.input.scales) + first_step;
        }
    }

    DEVICE void fetch(u32 step)
    {
        UNROLL
        for (u32 i = 0; i < loads; i++) {
            fetched_codes_[i] = load(codes_[i] + step * chunks);
            fetched_scales_[i] = load(scales_[i] + step);
        }
    }

    DEVICE void commit(Stage &stage) const
    {
        UNROLL
        for (u32 i = 0; i < loads; i++) {
            chunk(stage, Base::own_column(i), Base::own_chunk()) = fetched_codes_[i];
            stage.scales[Base::own_column(i)] = fetched_scales_[i]; // all threads of a pair write the same word
        }
    }

    DEVICE static void multiply(Stage &stage, const Product (&weights)[panels], Sums (&sums)[panels][groups][2])
    {
        UNROLL
        for (u32 group = 0; group < groups; group++) {
            const u32 column = group * 16 + lane_column();
            u32x4 codes[Product::input_pieces];
            UNROLL
            for (u32 piece = 0; piece < Product::input_pieces; piece++)
                codes[piece] = chunk(stage, column, Product::input_chunk(piece));
            const u32 scale = Product::input_scale(stage.scales[column]);
            UNROLL
            for (u32 i = 0; i < panels * 2; i++) {
                Sums &sum = sums[i / 2][group][i % 2];
                sum = weights[i / 2].multiply(i % 2, codes, scale, sum);
            }
        }
    }

  private:
    // Each run of pairs that spans the banks gets another order of its chunks.
    DEVICE static u32x4 &chunk(Stage &stage, u32 column, u32 index)
    {
        constexpr u32 chunks_in_banks = GCN_CDNA4 ? 16 : 8;
        return stage.of[column][index ^ (0U - column % 16 * chunks / chunks_in_banks) % chunks];
    }

    const u32x4 *codes_[loads];
    const u32 *scales_[loads];
    u32x4 fetched_codes_[loads];
    u32 fetched_scales_[loads];
};
