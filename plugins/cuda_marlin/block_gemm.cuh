// The grouped GEMM of gemm.cuh for the layout of block_layout.h. The weights' part of a stage is
//
//     barriers
//     factors   with an item's last chunk only
//     units     of up to 8 strips
//     records   the same; their size is known only at run time, so they come last
#pragma once

#include "cuda_marlin/block_decode.cuh"
#include "cuda_marlin/gemm.cuh"

struct block_stage {
    static constexpr uint32_t barriers_at = 0, factors_at = GEMM_BARRIER_BYTES;
    static constexpr uint32_t units_at = factors_at + TILE_STRIPS * FACTOR_BYTES, records_at = BLOCK_STAGE_RECORDS_AT;
};

struct block_loader : job_weights {
    using job_weights::job_weights;

    MOE_DEVICE void fill(const ring<block_stage::barriers_at> &r, uint32_t chunk) const
    {
        const uint32_t record_bytes = strips * m.blocks.record_bytes;
        const uint32_t unit_bytes = strips * STRIP_ROWS * m.blocks.unit_bytes;
        const uint32_t units_from = strips * m.groups_at + first_group(&m, chunk) * unit_bytes;
        const uint32_t factor_bytes = chunk + 1 == m.chunks ? strips * FACTOR_BYTES : 0;
        const run_of_bytes runs[3] = {
            {r.weights + block_stage::records_at, tile + chunk * record_bytes, record_bytes},
            {r.weights + block_stage::units_at, tile + units_from, unit_bytes},
            {r.weights + block_stage::factors_at, tile + strips * m.factors_at, factor_bytes}};
        fill_stage(r.full(), runs, read_once);
    }
};

template <typename T, coding C>
struct block_reader : block_decoder<T, C, 2> {
    uint32_t record_at, units_at;

    MOE_DEVICE block_reader(const packed_matrix &m, uint32_t, uint32_t warp, uint32_t lane)
        : block_decoder<T, C, 2>(m.blocks, lane), record_at(block_stage::records_at + warp * m.blocks.record_bytes),
          units_at(block_stage::units_at + warp * STRIP_ROWS * m.blocks.unit_bytes)
    {
        pin(record_at);
        pin(units_at);
    }

    MOE_DEVICE void read(uint32_t weights)
    {
        this->load_scales(weights + record_at, weights + units_at);
        this->load_codes(weights + record_at);
        if constexpr (C == CODING_Q4_K)
            this->share_scalings();
    }
};

#define USE_BLOCK_LAYOUT(C)                                                                                            \
    template <>                                                                                                        \
    struct stage<C> : block_stage {                                                                                    \
    };                                                                                                                 \
    template <>                                                                                                        \
    struct weight_loader<C> : block_loader {                                                                           \
        using block_loader::block_loader;                                                                              \
    };                                                                                                                 \
    template <typename T>                                                                                              \
    struct chunk_reader<T, C, 0> : block_reader<T, C> {                                                                \
        using block_reader<T, C>::block_reader;                                                                        \
    }

USE_BLOCK_LAYOUT(CODING_Q4_K);
USE_BLOCK_LAYOUT(CODING_BLOCKS);

template <typename T>
const void *block_gemm_kernel_of(variant v, bool prefill)
{
    void (*const kernels[2][2])(gemm_args) = {
        {grouped_gemm_wna16_decode_sm90<T, CODING_Q4_K, 0>, grouped_gemm_wna16_decode_sm90<T, CODING_BLOCKS, 0>},
        {grouped_gemm_wna16_prefill_sm80<T, CODING_Q4_K, 0>, grouped_gemm_wna16_prefill_sm80<T, CODING_BLOCKS, 0>}};
    return reinterpret_cast<const void *>(kernels[prefill][v == VARIANT_BLOCKS]);
}
