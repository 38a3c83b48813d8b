// The GEMM for many tokens, where the matrix cores are the limit.
//
// Tile:       four waves with their own weights (64 rows of codes each, or 32 of 16 bits) share 32 to 128 pairs, so a
//             weight is decoded once for all of them. Grid: rows by tiles.
// Main loop:  while one LDS stage is multiplied, the next step's weights and gathered activations are in flight; the
//             activations then go to the other stage. One barrier a step.
// A `Feed` holds what differs between 16-bit and FP4 activations: gathering, the stage's layout, and the instruction.
#pragma once

#include "kernels/epilogue.hpp"
#include "kernels/schedule.hpp"
#include "kernels/weights_fp4.hpp"

template <class WeightsType, u32 Pairs>
class Feed16
{
  public:
    using Weights = WeightsType;
    static constexpr u32 panels = Weights::prefill_panels;
    static constexpr u32 groups = Pairs / ROCM_FRAGMENT_ROWS; // of 16 pairs

    struct Stage {
        u32x4 chunks[Pairs][16];
    };

    // Sixteen neighbouring threads read the 256 bytes that one pair has in a step.
    DEVICE Feed16(const rocm_gemm_params &params, const rocm_tile &tile) : input_(params.input)
    {
        UNROLL
        for (u32 group = 0; group < groups; group++) {
            const u32 pair = pair_at(params.schedule, tile, group * 16 + thread_index() / 16);
            rows_[group] = element_at<u16>(input_, pair / params.pairs_per_row, thread_index() % 16 / 4 * 8);
        }
    }

    DEVICE void fetch(u32 step)
    {
        const u32 col = block_start(input_, step, thread_index() % 4);
        UNROLL
        for (u32 group = 0; group < groups; group++)
            fetched_[group] = load(reinterpret_cast<const u32x4 *>(rows_[group] + col));
    }

    DEVICE void commit(Stage &stage) const
    {
        UNROLL
        for (u32 group = 0; group < groups; group++)
            chunk(stage, group, thread_index() / 16, thread_index() % 16) = fetched_[group];
    }

    DEVICE static void multiply(Stage &stage, const Weights (&weights)[panels], f32x4 (&sums)[panels][groups][2])
    {
        UNROLL
        for (u32 piece = 0; piece < 4; piece++) {
            u32x4 activations[groups];
            UNROLL
            for (u32 group = 0; group < groups; group++)
                activations[group] = chunk(stage, group, lane_column(), piece * 4 + lane_quarter());
            UNROLL
            for (u32 i = 0; i < panels * 2; i++) {
                const u32x4 operand = weights[i / 2].operand(i % 2, piece);
                UNROLL
                for (u32 group = 0; group < groups; group++) {
                    f32x4 &sum = sums[i / 2][group][i % 2];
                    sum = multiply_add<Weights::type>(operand, activations[group], sum);
                }
            }
        }
    }

  private:
    // `index` is 4 * piece + block. The exclusive or spreads the 16 pairs that an MFMA reads over all banks. Padding
    // would do that too, but two workgroups would no longer fit in 64 KiB.
    DEVICE static u32x4 &chunk(Stage &stage, u32 group, u32 column, u32 index)
    {
        return stage.chunks[group * 16 + column][index ^ column];
    }

    const rocm_rows &input_;
    const u16 *rows_[groups];
    u32x4 fetched_[groups];
};

#if GCN_CDNA4

// Codes and scales of both sides go into the block-scaled MFMA as they are: nothing is decoded.
// The input's rows are padded to whole steps.
template <u32 Pairs>
class Fp4Feed
{
  public:
    using Weights = Mxfp4Weights<MOE_FP4_E2M1>;
    static constexpr u32 panels = Weights::prefill_panels;
    static constexpr u32 groups = Pairs / ROCM_FRAGMENT_ROWS;

    struct Stage {
        u32x4 blocks[Pairs][4];
        u32 scales[Pairs];
    };

    // Four neighbouring threads read the 64 bytes that one pair has in a step.
    DEVICE Fp4Feed(const rocm_gemm_params &params, const rocm_tile &tile)
    {
        UNROLL
        for (u32 i = 0; i < loads; i++) {
            const u32 row = pair_at(params.schedule, tile, own_column(i)) / params.pairs_per_row;
            const u64 first_block = u64{row} * (params.input.cols / ROCM_BLOCK_COLS);
            codes_[i] = static_cast<const u32x4 *>(params.input.data) + first_block + thread_index() % 4;
            scales_[i] = reinterpret_cast<const u32 *>(params.input.scales + first_block);
        }
    }

    DEVICE void fetch(u32 step)
    {
        UNROLL
        for (u32 i = 0; i < loads; i++) {
            fetched_codes_[i] = load(codes_[i] + step * 4);
            fetched_scales_[i] = load(scales_[i] + step);
        }
    }

    DEVICE void commit(Stage &stage) const
    {
        UNROLL
        for (u32 i = 0; i < loads; i++) {
            block(stage, own_column(i), thread_index() % 4) = fetched_codes_[i];
            stage.scales[own_column(i)] = fetched_scales_[i]; // four threads write the same word
        }
    }

    DEVICE static void multiply(Stage &stage, const Weights (&weights)[panels], f32x4 (&sums)[panels][groups][2])
    {
        UNROLL
        for (u32 group = 0; group < groups; group++) {
            const u32 column = group * 16 + lane_column();
            const u32x4 codes = block(stage, column, lane_quarter());
            const u32 scale = reinterpret_cast<const u8 *>(stage.scales + column)[lane_quarter()];
            UNROLL
            for (u32 panel = 0; panel < panels; panel++) {
                const Weights &w = weights[panel];
                f32x4(&sum)[2] = sums[panel][group];
                sum[0] = mfma_16x16x128_fp4(w.codes[0][0], w.scales, codes, scale, sum[0]);
                sum[1] = mfma_16x16x128_fp4(w.codes[1][0], w.scales >> 8, codes, scale, sum[1]);
            }
        }
    }

  private:
    static constexpr u32 loads = Pairs * 4 / ROCM_THREADS;

    DEVICE static u32 own_column(u32 load)
    {
        return load * (ROCM_THREADS / 4) + thread_index() / 4;
    }

    // Four pairs span the banks, so each run of four gets another order of its blocks.
    DEVICE static u32x4 &block(Stage &stage, u32 column, u32 index)
    {
        return stage.blocks[column][index ^ (0U - column % 16 / 4) % 4];
    }

    const u32x4 *codes_[loads];
    const u32 *scales_[loads];
    u32x4 fetched_codes_[loads];
    u32 fetched_scales_[loads];
};

#endif

// Workgroups are dealt out in turn to the eight chiplets of an MI300 or MI350, each with its own L2. This gives every
// chiplet a run of consecutive work items instead, so that the tiles of one expert find its weights in one cache.
DEVICE u32 gather_on_chiplets(u32 group, u32 count)
{
    constexpr u32 chiplets = 8;
    const u32 chiplet = group % chiplets;
    return chiplet * (count / chiplets) + lesser(chiplet, count % chiplets) + group / chiplets;
}

template <class Feed>
struct Stages {
    typename Feed::Stage of[2];
};

template <class Feed>
DEVICE void stream_tile(const rocm_gemm_params &params, const rocm_tile &tile, u32 first_panel,
                        f32x4 (&sums)[Feed::panels][Feed::groups][2])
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

template <class Feed>
DEVICE void gemm_prefill(const rocm_gemm_params &params)
{
    const u32 tiles = count_tiles(params.schedule);
    if (group_y() >= tiles)
        return;
    const u32 item = gather_on_chiplets(group_y() * params.groups_x + group_x(), tiles * params.groups_x);
    const rocm_tile tile = find_tile(params.schedule, item / params.groups_x);
    const u32 first_panel = (item % params.groups_x * ROCM_WAVES + wave_index()) * Feed::panels;

    f32x4 sums[Feed::panels][Feed::groups][2] = {};
    stream_tile<Feed>(params, tile, first_panel, sums);

    u32 pairs[Feed::groups];
    UNROLL
    for (u32 group = 0; group < Feed::groups; group++)
        pairs[group] = pair_at(params.schedule, tile, group * 16 + lane_column());
    UNROLL
    for (u32 i = 0; i < Feed::panels; i++) {
        if (first_panel + i >= params.matrix.panels)
            return;
        const Epilogue epilogue(params, tile.expert, first_panel + i);
        UNROLL
        for (u32 group = 0; group < Feed::groups; group++) {
            if (group * 16 + lane_column() < tile.count)
                epilogue.write(pairs[group], sums[i][group][0], sums[i][group][1]);
        }
    }
}
