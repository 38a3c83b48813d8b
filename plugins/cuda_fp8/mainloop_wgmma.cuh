// The mainloop of grouped_gemm_w8a8 on wgmma. The tensor cores add FP8 products with fewer bits than fp32 has. So each
// group of columns is summed apart, then scaled and added in fp32, while the other warpgroup has the tensor cores.
#pragma once

#include "cuda_fp8/stage.cuh"

constexpr int own_tokens = 2, own_outputs = 32;

// One warp's 16 tokens of a job. Lane 4g + t has tokens g and g + 8, and of each half of the tile, outputs 32q + 8t to
// 32q + 8t + 7 for q up to 3.
struct tile_place {
    uint32_t warp, lane;

    static MOE_DEVICE uint32_t warpgroup_first_token(uint32_t warp)
    {
        return warp / 4 * FP8_WARPGROUP_TOKENS;
    }

    MOE_DEVICE uint32_t first_token() const
    {
        return 16 * warp;
    }

    MOE_DEVICE uint32_t token(int which) const
    {
        return first_token() + lane / 4 + 8 * which;
    }

    MOE_DEVICE uint32_t output(int q) const
    {
        return 32 * q + 8 * (lane % 4);
    }

    // Where the warp's partial sums start in a tile's, and how far from there each four of a lane's lie. Both count in
    // float4.
    MOE_DEVICE uint32_t first_partial() const
    {
        return warp * 16 * (PIPELINE_TILE_ROWS / 4);
    }

    static MOE_DEVICE int partial_step(int half, int which, int four)
    {
        return 32 * (16 * half + 8 * which + four);
    }
};

struct tile_sums : tile_place {
    float sums[2][own_tokens][own_outputs] = {}; // [half][token][8q + i]

    MOE_DEVICE float token_scale(uint32_t weights, int group, int which) const
    {
        const uint32_t own = weights + token_scales_at + 4 * token(0);
        return __uint_as_float(load_shared_4(own + 4 * (group * tile_tokens + 8 * which)));
    }

    // Adds the products of token `which` and output i, times a scale.
    MOE_DEVICE void add(int half, float (&part)[64], int which, int i, float scale)
    {
        float &product = part[i / 2 * 4 + 2 * which + i % 2];
        pin(product);
        sums[half][which][i] += product * scale;
    }

    // These two wait for a group's products and add them. `both` is the scale of each token times that of the half.
    MOE_DEVICE void promote(int half, float (&part)[64], float2 both)
    {
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 32; i++) {
            add(half, part, 0, i, both.x);
            add(half, part, 1, i, both.y);
        }
    }

    template <int Groups>
    MOE_DEVICE void promote_by_row(int half, float (&part)[64], uint32_t weights, int group)
    {
        const float of_tokens[2] = {token_scale(weights, group, 0), token_scale(weights, group, 1)};
        uint32_t of_rows[4], own = weights + FP8_CODE_BYTES + 4 * output(0);
        pin(own); // or each load would have an address register of its own
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const uint32_t at = own + 4 * ((2 * group + half) * FP8_HALF_ROWS + i / 8 * 32 + i % 8);
            if (Groups == 2) // which has no registers for wider loads
                of_rows[i % 4] = load_shared_4(at);
            else if (i % 4 == 0)
                load_shared_16(of_rows, at);
            add(half, part, 0, i, of_tokens[0] * __uint_as_float(of_rows[i % 4]));
            add(half, part, 1, i, of_tokens[1] * __uint_as_float(of_rows[i % 4]));
        }
    }

    // Waits for a stage, and gives promote's `both` for each group and half.
    template <int Groups, bool ByRow>
    MOE_DEVICE void open_stage(const fp8_ring &r, float2 (&both)[2 * Groups]) const
    {
        barrier_wait(r.full(), r.parity);
        fence_async_proxy(); // the tokens came by cp.async
#pragma unroll
        for (int group = 0; group < Groups && !ByRow; group++) {
            const float2 of_halves = bit_cast<float2>(load_shared_8(r.weights + FP8_CODE_BYTES + 8 * group));
            const float of_tokens[2] = {token_scale(r.weights, group, 0), token_scale(r.weights, group, 1)};
            both[2 * group] = {of_tokens[0] * of_halves.x, of_tokens[1] * of_halves.x};
            both[2 * group + 1] = {of_tokens[0] * of_halves.y, of_tokens[1] * of_halves.y};
        }
    }

    // Whatever comes between two wgmma leaves the tensor cores idle. So the next stage is opened, and its scales are
    // read, while the last products of this one are made.
    template <int Groups, bool ByRow>
    MOE_DEVICE void multiply(fp8_ring &r, const job &j)
    {
        const uint32_t tokens_before = uniform((tile_tokens - warp / 4 * FP8_WARPGROUP_TOKENS) * PIPELINE_TOKEN_BYTES);
        uint32_t left = j.end_chunk - j.first_chunk;
        float2 both[2 * Groups] = {};
        open_stage<Groups, ByRow>(r, both);
#pragma unroll 1
        do {
            const uint32_t weights = uniform(r.weights), empty = weights + fp8_ring::empty_at;
#pragma unroll
            for (int i = 0; i < 2 * Groups; i++) {
                const int half = i % 2, group = i / 2, steps = 4 / Groups;
                const float2 own = both[i];
                float part[64];
                wgmma_fence();
#pragma unroll
                for (int step = group * steps; step < (group + 1) * steps; step++)
                    wgmma_fp8(part, wgmma_descriptor(weights - tokens_before, step),
                              wgmma_descriptor(weights, step + half * FP8_CODE_BYTES / 64), step % steps != 0);
                wgmma_commit();
                if (i == 2 * Groups - 1) {
                    r.advance();
                    if (--left != 0)
                        open_stage<Groups, ByRow>(r, both);
                }
                if constexpr (ByRow)
                    promote_by_row<Groups>(half, part, weights, group);
                else
                    promote(half, part, own);
#pragma unroll
                for (int k = 0; k < 64; k++) // or the next products would start first, in registers of their own
                    pin(sums[half][k / 32][k % 32]);
            }
            barrier_arrive(empty);
        } while (left != 0);
    }
};
