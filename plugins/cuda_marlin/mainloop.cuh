// The two mainloops of the grouped GEMM. Each makes one warp's sums for one job: a strip times at most N tokens.
#pragma once

#include "common/cuda/mma.cuh"
#include "cuda_marlin/dequantize.cuh"
#include "cuda_marlin/stage.cuh"

// A lane's share of the chunk in a stage.
template <typename T, coding C, int Groups>
struct chunk_reader : dequantizer<T, C, Groups> {
    uint32_t codes_at;
    group_offsets<Groups> groups;

    MOE_DEVICE chunk_reader(const packed_matrix &m, uint32_t tile, uint32_t warp, uint32_t lane)
        : codes_at(warp * strip_code_bytes(C) + lane * 16),
          groups(C, m.chunk_groups, tile_strips(&m, tile) * strip_group_bytes(C))
    {
        pin(codes_at);
#pragma unroll
        for (uint32_t &offset : groups.offset) {
            offset += warp * strip_group_bytes(C);
            if (scale_bytes(C) != 0)
                pin(offset);
        }
    }

    MOE_DEVICE void read(uint32_t weights)
    {
        this->load(weights + codes_at, weights + stage<C>::groups_at, groups);
    }
};

template <typename T, coding C, int Groups, int N>
struct mainloop {
    using half_chunk = uint32_t[2][2][4]; // A operands: [step][fragment]

    ring_of<C> &r;
    const job &j;
    uint32_t warp, lane;
    chunk_reader<T, C, Groups> codes;
    float sums[2][N / 2] = {};
    float2 factors;

    MOE_DEVICE mainloop(ring_of<C> &stages, const packed_matrix &m, const job &work, uint32_t warp_index,
                        uint32_t lane_index)
        : r(stages), j(work), warp(warp_index), lane(lane_index), codes(m, work.tile, warp, lane)
    {
    }

    // `arrived` is what an earlier barrier_test said. That has a latency too, but other work can hide it.
    template <bool ForWgmma>
    MOE_DEVICE void load_chunk(bool arrived)
    {
        if (!arrived)
            barrier_wait(r.full(), r.parity);
        if (ForWgmma)
            fence_async_proxy(); // the tokens came by cp.async
        codes.read(r.weights);
    }

    MOE_DEVICE void decode_half(half_chunk &a, int first_step) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            codes.dequantize(a[i / 2][i % 2], i % 2, first_step + i / 2);
    }

    MOE_DEVICE void read_factors(uint32_t weights)
    {
        factors = bit_cast<float2>(load_shared_8(weights + stage<C>::factors_at + warp * FACTOR_BYTES));
    }

    // ---- mma.sync ----

    template <int Tokens>
    MOE_DEVICE void run_by_warp()
    {
        const uint32_t place = lane % 8 * PIPELINE_TOKEN_BYTES + (lane / 8 ^ lane % 8) * 16;
        uint32_t left = j.end_chunk - j.first_chunk;
        bool arrived = true;
#pragma unroll 1
        do {
            load_chunk<false>(arrived);
            const uint32_t tokens = r.tokens(), empty = r.empty();
            if (--left == 0)
                read_factors(r.weights);
            r.advance();
            arrived = barrier_test(r.full(), r.parity);
#pragma unroll
            for (int first_step = 0; first_step < CHUNK_STEPS; first_step += 2) {
                half_chunk a;
                decode_half(a, first_step);
#pragma unroll
                for (uint32_t n = 0; n < Tokens / 8; n++) {
                    uint32_t b[4];
                    load_matrices(b, tokens + n * 8 * PIPELINE_TOKEN_BYTES + (place ^ 32 * first_step));
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        mma<T>(sums[i % 2] + 4 * n, a[i / 2][i % 2], b + i / 2 * 2);
                }
            }
            barrier_arrive(empty);
        } while (left != 0);
    }

    // A branch within the loop would keep loads and dequantization from being scheduled among the products.
    template <int Tokens, int Step>
    MOE_DEVICE void run_least()
    {
        if constexpr (Tokens < N) {
            if (j.rows > Tokens)
                return run_least<Tokens + Step, Step>();
        }
        run_by_warp<Tokens>();
    }

    // ---- wgmma ----

#if MOE_HOPPER
    MOE_DEVICE void pin_sums()
    {
#pragma unroll
        for (int i = 0; i < N; i++)
            pin(sums[i % 2][i / 2]);
    }

    MOE_DEVICE void decode_pinned(half_chunk &a, int first_step) const
    {
        decode_half(a, first_step);
#pragma unroll
        for (int i = 0; i < 16; i++)
            pin(a[i / 8][i / 4 % 2][i % 4]);
    }

    MOE_DEVICE void start_half(const half_chunk &a, uint32_t tokens, int first_step)
    {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++)
            wgmma<T, N>(sums[i % 2], a[i / 2][i % 2], wgmma_descriptor(tokens, first_step + i / 2));
        wgmma_commit();
    }

    MOE_DEVICE void finish_chunk(const half_chunk &early)
    {
        half_chunk late;
        start_half(early, r.tokens(), 0);
        decode_pinned(late, 2);
        start_half(late, r.tokens(), 2);
        read_factors(r.weights);
        wgmma_wait<0>();
        barrier_arrive(r.empty());
        r.advance();
    }

    // Each half of a chunk is decoded while the half before it is multiplied. Nothing is in flight where the loop
    // turns: ptxas would count such operands as live in the loops of all other N, run out of registers, and serialize
    // every wgmma. The other warpgroup fills the gap.
    MOE_DEVICE void run_by_warpgroup()
    {
        half_chunk early, late;
        pin_sums();
        load_chunk<true>(true);
        decode_pinned(early, 0);
#pragma unroll 1
        for (uint32_t left = j.end_chunk - j.first_chunk - 1; left > 0; left--) {
            if constexpr (C == CODING_HALF) { // its codes are its operands, so they cannot be loaded ahead
                finish_chunk(early);
                load_chunk<true>(false);
                decode_pinned(early, 0);
            } else {
                const uint32_t tokens = r.tokens(), empty = r.empty();
                start_half(early, tokens, 0);
                r.advance();
                const bool arrived = barrier_test(r.full(), r.parity);
                decode_pinned(late, 2);
                load_chunk<true>(arrived);
                start_half(late, tokens, 2);
                wgmma_wait<1>();
                if (r.args.stages != 0) // always; without a branch, ptxas hoists the next wait above the decoding
                    decode_pinned(early, 0);
                wgmma_wait<0>();
                barrier_arrive(empty);
            }
        }
        finish_chunk(early);
        pin_sums();
    }
#endif
};
