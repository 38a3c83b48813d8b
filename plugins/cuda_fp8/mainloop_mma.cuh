// The mainloop of grouped_gemm_w8a8 on mma.sync, for Ada and Blackwell. As on wgmma, each group of columns is summed
// apart, then scaled and added in fp32.
//
// The tokens are the A operand, in fragments of 16 that the two warpgroups take in turn. A warp has 32 rows of each
// half of the tile, so even one token keeps a warp on each of a multiprocessor's four schedulers busy.
#pragma once

#include "cuda_fp8/stage.cuh"

constexpr int own_tokens = 4, own_outputs = 8;

// Lane 4g + t has tokens g and g + 8 of two fragments, and of each half of the tile, 8 neighbouring outputs.
struct tile_place {
    uint32_t warp, lane;

    static MOE_DEVICE uint32_t warpgroup_first_token(uint32_t warp)
    {
        return 16 * (warp / 4);
    }

    MOE_DEVICE uint32_t first_token() const
    {
        return warpgroup_first_token(warp);
    }

    MOE_DEVICE uint32_t token(int which) const
    {
        return first_token() + lane / 4 + 8 * (which % 2) + 32 * (which / 2);
    }

    MOE_DEVICE uint32_t output(int) const
    {
        return 32 * (warp % 4) + 8 * (lane % 4);
    }

    // Where the warp's partial sums start in a tile's, and how far from there each four of a lane's lie. Both count in
    // float4.
    MOE_DEVICE uint32_t first_partial() const
    {
        return first_token() * (PIPELINE_TILE_ROWS / 4) + warp % 4 * 128;
    }

    static MOE_DEVICE int partial_step(int half, int which, int four)
    {
        return (8 * (which % 2) + 32 * (which / 2)) * (PIPELINE_TILE_ROWS / 4) + 32 * (2 * half + four);
    }
};

struct tile_sums : tile_place {
    float sums[2][own_tokens][own_outputs] = {}; // [half][token][output]

    // The scales of a half's outputs 2n and 2n + 1.
    template <bool ByRow>
    MOE_DEVICE float2 weight_scales(uint32_t weights, int group, int half, int n) const
    {
        const uint32_t scales = weights + FP8_CODE_BYTES;
        if constexpr (ByRow)
            return bit_cast<float2>(
                load_shared_8(scales + 4 * ((2 * group + half) * FP8_HALF_ROWS + output(0) + 2 * n)));
        const float2 of_halves = bit_cast<float2>(load_shared_8(scales + 8 * group));
        return half ? float2{of_halves.y, of_halves.y} : float2{of_halves.x, of_halves.x};
    }

    template <int Groups, bool ByRow, int Fragments>
    MOE_DEVICE void multiply_group(const fp8_ring &r, int group)
    {
        constexpr int steps = 4 / Groups; // of 32 columns
        const uint32_t tokens = r.tokens() + (first_token() + lane % 16) * PIPELINE_TOKEN_BYTES;
        const uint32_t rows = r.weights + (32 * (warp % 4) + lane % 8) * FP8_CHUNK_COLS;
        uint32_t a[Fragments][steps][4];
        float of_tokens[2 * Fragments];
#pragma unroll
        for (int i = 0; i < Fragments * steps; i++) {
            const uint32_t piece = 2 * (group * steps + i % steps) + lane / 16;
            load_matrices(a[i / steps][i % steps],
                          tokens + i / steps * 32 * PIPELINE_TOKEN_BYTES + (piece ^ lane % 8) * 16);
        }
#pragma unroll
        for (int which = 0; which < 2 * Fragments; which++)
            of_tokens[which] =
                __uint_as_float(load_shared_4(r.weights + token_scales_at + 4 * (group * tile_tokens + token(which))));
        float2 of_rows;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int half = i / 4, n = i % 4;
            uint32_t b[2 * steps];
#pragma unroll
            for (int step = 0; step < steps; step += 2) {
                const uint32_t piece = 2 * (group * steps + step) + lane / 8;
                load_matrices(b + 2 * step,
                              rows + (half * FP8_HALF_ROWS + 8 * n) * FP8_CHUNK_COLS + (piece ^ lane % 8) * 16);
            }
            if (ByRow || n == 0)
                of_rows = weight_scales<ByRow>(r.weights, group, half, n);
#pragma unroll
            for (int f = 0; f < Fragments; f++) {
                float part[4] = {};
#pragma unroll
                for (int step = 0; step < steps; step++)
                    mma_fp8(part, a[f][step], b + 2 * step);
#pragma unroll
                for (int k = 0; k < 4; k++)
                    sums[half][2 * f + k / 2][2 * n + k % 2] +=
                        part[k] * (of_tokens[2 * f + k / 2] * (k % 2 ? of_rows.y : of_rows.x));
            }
        }
    }

    template <int Groups, bool ByRow, int Fragments>
    MOE_DEVICE void multiply_chunks(fp8_ring &r, const job &j)
    {
#pragma unroll 1
        for (uint32_t left = j.end_chunk - j.first_chunk; left > 0; left--, r.advance()) {
            barrier_wait(r.full(), r.parity);
#pragma unroll 1
            for (int group = 0; group < Groups; group++)
                multiply_group<Groups, ByRow, Fragments>(r, group);
            barrier_arrive(r.empty());
        }
    }

    template <int Groups, bool ByRow>
    MOE_DEVICE void multiply(fp8_ring &r, const job &j)
    {
        if (first_token() + 32 < j.rows)
            multiply_chunks<Groups, ByRow, 2>(r, j);
        else
            multiply_chunks<Groups, ByRow, 1>(r, j);
    }
};
