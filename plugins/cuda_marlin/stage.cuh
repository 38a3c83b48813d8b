// The weights' part of a stage, and how it is filled:
//
//     codes     of up to 8 strips
//     factors   with an item's last chunk only
//     barriers
//     groups    [chunk_groups][strips]
#pragma once

#include "common/cuda/pipeline.cuh"
#include "cuda_marlin/kernels.h"

static_assert(int{TILE_STRIPS} == PIPELINE_WARPS && CHUNK_COLS * 2 == PIPELINE_TOKEN_BYTES, "the pipeline's shape");

template <coding C>
struct stage {
    static constexpr uint32_t factors_at = TILE_STRIPS * strip_code_bytes(C);
    static constexpr uint32_t barriers_at = factors_at + TILE_STRIPS * FACTOR_BYTES;
    static constexpr uint32_t groups_at = barriers_at + GEMM_BARRIER_BYTES;
};

template <coding C>
using ring_of = ring<stage<C>::barriers_at>;

struct run_of_bytes {
    uint32_t to;
    const uint8_t *from;
    uint32_t bytes;
};

MOE_DEVICE void fill_stage(uint32_t full, const run_of_bytes (&runs)[3], bool read_once)
{
#if MOE_TMA
    if (threadIdx.x % 32 == 0) {
        barrier_arrive_expecting(full, runs[0].bytes + runs[1].bytes + runs[2].bytes);
#pragma unroll
        for (int i = 0; i < 3; i++)
            if (i == 0 || runs[i].bytes)
                copy_bulk(runs[i].to, runs[i].from, runs[i].bytes, full, cache_policy(i == 0 && read_once));
    }
#else
#pragma unroll
    for (const run_of_bytes &run : runs)
        copy_by_warp(run.to, run.from, run.bytes);
    barrier_arrive_after_copies(full);
#endif
}

// The tile of weights that a job reads. A loader adds how a chunk of it fills a stage.
struct job_weights {
    const packed_matrix &m;
    const uint8_t *tile;
    uint32_t strips;
    bool read_once;

    MOE_DEVICE job_weights(const gemm_args &args, const job &j)
        : m(args.weights[j.gemm]), tile(m.data + tile_offset(&m, j.expert, j.tile)), strips(tile_strips(&m, j.tile)),
          read_once(j.read_once)
    {
    }
};

template <coding C>
struct weight_loader : job_weights {
    using job_weights::job_weights;

    MOE_DEVICE void fill(const ring_of<C> &r, uint32_t chunk) const
    {
        const uint32_t code_bytes = strips * strip_code_bytes(C), group_bytes = strips * strip_group_bytes(C);
        const uint32_t groups_from = strips * m.groups_at + first_group(&m, chunk) * group_bytes;
        const uint32_t factor_bytes = chunk + 1 == m.chunks ? strips * FACTOR_BYTES : 0;
        const run_of_bytes runs[3] = {
            {r.weights, tile + chunk * code_bytes, code_bytes},
            {r.weights + stage<C>::groups_at, tile + groups_from, m.chunk_groups * group_bytes},
            {r.weights + stage<C>::factors_at, tile + strips * m.factors_at, factor_bytes}};
        fill_stage(r.full(), runs, read_once);
    }
};
