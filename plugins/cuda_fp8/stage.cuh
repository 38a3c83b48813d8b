// What a stage of grouped_gemm_w8a8 holds beside its tokens, and how that is filled.
#pragma once

#include "common/cuda/mma.cuh"
#include "common/cuda/pipeline.cuh"
#include "cuda_fp8/kernels.h"

constexpr uint32_t tile_tokens = fp8_tile_tokens(MOE_HOPPER);

// After its tokens, a stage has the weights' codes and scales. Its tail is the tokens' scales, [groups][tokens], the
// barriers, and without wgmma, four floats for each token that the epilogue's warps exchange.
constexpr uint32_t token_scales_at = FP8_CODE_BYTES + FP8_MAX_SCALE_BYTES;
constexpr uint32_t barriers_at = token_scales_at + 2 * tile_tokens * 4, exchange_at = barriers_at + 16;
static_assert(exchange_at + !MOE_HOPPER * 16 * tile_tokens <= token_scales_at + FP8_STAGE_TAIL_BYTES, "the tail");
using fp8_ring = ring<barriers_at>;

struct weight_loader {
    const uint8_t *tile;
    uint32_t chunk_bytes, code_bytes;
    bool read_once;

    MOE_DEVICE weight_loader(const fp8_gemm_args &args, const job &j) : read_once(j.read_once)
    {
        const pipeline_gemm &gemm = args.pipeline.gemms[j.gemm];
        const fp8_operands &operands = args.operands[j.gemm];
        chunk_bytes = operands.chunk_bytes;
        code_bytes = j.tile + 1 == gemm.weight_tiles ? operands.last_code_bytes : FP8_CODE_BYTES;
        tile =
            operands.weights + static_cast<uint64_t>(j.expert * gemm.weight_tiles + j.tile) * gemm.chunks * chunk_bytes;
    }

    MOE_DEVICE void fill(const fp8_ring &r, uint32_t chunk) const
    {
        if (MOE_TMA && threadIdx.x % 32 != 0)
            return;
        const uint8_t *from = tile + chunk * chunk_bytes;
        const uint32_t scale_bytes = chunk_bytes - FP8_CODE_BYTES;
#if MOE_TMA
        const bool whole = code_bytes == FP8_CODE_BYTES;
        barrier_arrive_expecting(r.full(), code_bytes + scale_bytes);
        copy_bulk(r.weights, from, whole ? chunk_bytes : code_bytes, r.full(), cache_policy(read_once));
        if (!whole)
            copy_bulk(r.weights + FP8_CODE_BYTES, from + FP8_CODE_BYTES, scale_bytes, r.full(),
                      cache_policy(read_once));
#else
        copy_by_warp(r.weights, from, code_bytes);
        copy_by_warp(r.weights + FP8_CODE_BYTES, from + FP8_CODE_BYTES, scale_bytes);
        barrier_arrive_after_copies(r.full());
#endif
    }
};

// A thread copies the scales of one token of every 64.
template <int Groups>
struct scale_loader {
    static constexpr uint32_t absent = UINT32_MAX, own = tile_tokens / token_loader_threads;
    const fp8_rows &input;
    uint32_t offsets[own];

    MOE_DEVICE scale_loader(const fp8_gemm_args &args, const job &j) : input(args.operands[j.gemm].input)
    {
        const uint32_t *input_row = args.pipeline.gemms[j.gemm].input_row;
#pragma unroll
        for (uint32_t i = 0; i < own; i++) {
            const uint32_t token = threadIdx.x % token_loader_threads + i * token_loader_threads,
                           row = j.first_row + token;
            offsets[i] = token >= j.rows ? absent : (input_row ? __ldcg(input_row + row) : row) * input.groups;
        }
    }

    MOE_DEVICE void fill(const fp8_ring &r, uint32_t chunk) const
    {
        const uint32_t to = r.weights + token_scales_at + threadIdx.x % token_loader_threads * 4;
#pragma unroll
        for (uint32_t i = 0; i < own * Groups; i++) {
            const uint32_t col = chunk * FP8_CHUNK_COLS + i / own * (FP8_CHUNK_COLS / Groups);
            if (offsets[i % own] != absent)
                copy_4(to + i * token_loader_threads * 4,
                       input.scales + (offsets[i % own] + (col >> input.group_shift)));
        }
    }
};

// A warpgroup without tokens only keeps the ring turning.
MOE_DEVICE void pass_job(fp8_ring &r, const job &j)
{
    for (uint32_t chunk = j.first_chunk; chunk < j.end_chunk; chunk++, r.advance()) {
        barrier_wait(r.full(), r.parity);
        barrier_arrive(r.empty());
    }
}
