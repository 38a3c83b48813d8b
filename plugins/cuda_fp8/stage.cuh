// What a stage of grouped_gemm_w8a8_sm90 holds beside its tokens, and how that is filled.
#pragma once

#include "common/cuda/mma.cuh"
#include "common/cuda/pipeline.cuh"
#include "cuda_fp8/kernels.h"

#if MOE_HOPPER
// After its tokens, a stage has the weights' codes and scales, and then the tokens' scales: [groups][tokens].
constexpr uint32_t token_scales_at = FP8_CODE_BYTES + FP8_MAX_SCALE_BYTES;
using fp8_ring = ring<token_scales_at + FP8_TOKEN_SCALE_BYTES>;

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
        if (threadIdx.x % 32 != 0)
            return;
        const uint8_t *from = tile + chunk * chunk_bytes;
        const uint32_t scale_bytes = chunk_bytes - FP8_CODE_BYTES;
        const bool whole = code_bytes == FP8_CODE_BYTES;
        barrier_arrive_expecting(r.full(), code_bytes + scale_bytes);
        copy_bulk(r.weights, from, whole ? chunk_bytes : code_bytes, r.full(), cache_policy(read_once));
        if (!whole)
            copy_bulk(r.weights + FP8_CODE_BYTES, from + FP8_CODE_BYTES, scale_bytes, r.full(),
                      cache_policy(read_once));
    }
};

// A thread copies the scales of one token for each warpgroup.
template <int Groups>
struct scale_loader {
    static constexpr uint32_t absent = UINT32_MAX;
    const fp8_rows &input;
    uint32_t offsets[2];

    MOE_DEVICE scale_loader(const fp8_gemm_args &args, const job &j) : input(args.operands[j.gemm].input)
    {
        const uint32_t *input_row = args.pipeline.gemms[j.gemm].input_row;
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            const uint32_t token = threadIdx.x % token_loader_threads + i * FP8_WARPGROUP_TOKENS,
                           row = j.first_row + token;
            offsets[i] = token >= j.rows ? absent : (input_row ? __ldcg(input_row + row) : row) * input.groups;
        }
    }

    MOE_DEVICE void fill(const fp8_ring &r, uint32_t chunk) const
    {
        const uint32_t to = r.weights + token_scales_at + threadIdx.x % token_loader_threads * 4;
#pragma unroll
        for (uint32_t i = 0; i < 2 * Groups; i++) {
            const uint32_t col = chunk * FP8_CHUNK_COLS + i / 2 * (FP8_CHUNK_COLS / Groups);
            if (offsets[i % 2] != absent)
                copy_4(to + i * FP8_WARPGROUP_TOKENS * 4, input.scales + (offsets[i % 2] + (col >> input.group_shift)));
        }
    }
};
#endif
