// The four warps that feed a grouped GEMM: a scheduler, a loader of weights, and two of tokens.
#pragma once

#include "common/cuda/scheduler.cuh"

// What a warp does in place of a bulk copy, where there are none. `bytes` is a multiple of 16.
MOE_DEVICE void copy_by_warp(uint32_t to, const uint8_t *from, uint32_t bytes)
{
    for (uint32_t at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16)
        copy_16(to + at, from + at);
}

// Waits until the later stages of a burst are empty too, and returns how many they are.
template <typename Ring>
MOE_DEVICE uint32_t wait_for_burst(Ring r)
{
    uint32_t later = 0;
    for (; later + 1 < r.args.burst; later++)
        r.advance();
    barrier_wait(r.empty(), r.parity ^ 1);
    return later;
}

// A Loader is made from `source` for each job, and has `fill` for a chunk.
template <typename Loader, typename Ring, typename Source>
MOE_DEVICE void load_weights(Ring r, const Source &source)
{
    uint32_t burst_left = 0;
    for (job_list jobs;;) {
        const job j = jobs.next_once(job_list::known);
        if (j.rows == 0)
            break;
        const Loader loader(source, j);
        const uint32_t nearly_done = j.end_chunk - min(j.end_chunk - j.first_chunk, lead_chunks);
#pragma unroll 1
        for (uint32_t chunk = j.first_chunk; chunk < j.end_chunk; chunk++, r.advance()) {
            if (chunk == nearly_done)
                barrier_arrive(job_list::nearly_done());
            barrier_wait(r.empty(), r.parity ^ 1);
            if (burst_left-- == 0)
                burst_left = wait_for_burst(r);
            loader.fill(r, chunk);
            __syncwarp();
        }
    }
    barrier_wait(r.empty(), r.parity ^ 1);
    if (!MOE_TMA || threadIdx.x % 32 == 0)
        barrier_arrive(r.full());
    wait_for_all_copies();
}

// What a stage holds for each token beside its values. It is made for each job, like a Loader.
struct no_token_scales {
    template <typename Source>
    MOE_DEVICE no_token_scales(const Source &, const job &)
    {
    }
    template <typename Ring>
    MOE_DEVICE void fill(const Ring &, uint32_t) const
    {
    }
};

// Eight threads copy a row's 128 bytes, and the two warps together copy eight rows at a time.
template <int MaxTokens, typename Scales, typename Ring, typename Source>
MOE_DEVICE void load_tokens(Ring r, const Source &source)
{
    constexpr int passes = MaxTokens / 8;
    const uint32_t row = threadIdx.x % token_loader_threads / 8, piece = threadIdx.x % 8;
    const uint32_t place = row * PIPELINE_TOKEN_BYTES + (piece ^ row) * 16;
    for (job_list jobs;;) {
        const job j = jobs.next_once(job_list::input_ready);
        if (j.rows == 0)
            break;
        const input_rows &input = r.args.gemms[j.gemm].input;
        const uint32_t *input_row = r.args.gemms[j.gemm].input_row;
        uint32_t first_row = j.first_row + row;
        pin(first_row); // or the row of each pass would be worked out once, and hold a register for ever
        const int32_t rows_left = static_cast<int32_t>(j.rows - row);
        const int32_t listed = input_row ? rows_left : 0;
        const uint32_t *list = input_row + first_row;
        pin(list);
        uint32_t offsets[passes];
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            offsets[pass] = first_row + 8 * pass;
            if (8 * pass < listed)
                offsets[pass] = __ldcg(list + 8 * pass);
        }
        const Scales scales(source, j);
#pragma unroll
        for (uint32_t &offset : offsets)
            offset *= input.stride_bytes;
        wait_for_previous_kernel();

#pragma unroll 1
        for (uint32_t chunk = j.first_chunk; chunk < j.end_chunk; chunk++, r.advance()) {
            const uint32_t at = chunk * PIPELINE_TOKEN_BYTES + piece * 16, bytes = at < input.bytes ? 16 : 0;
            const uint8_t *from = static_cast<const uint8_t *>(input.data) + (bytes ? at : 0);
            uint32_t to = r.tokens() + place;
            pin(to);
            pin(from);
            barrier_wait(r.empty(), r.parity ^ 1);
#pragma unroll
            for (int pass = 0; pass < passes; pass++)
                copy_16_or_zero_if(8 * pass < rows_left, to + pass * 8 * PIPELINE_TOKEN_BYTES, from + offsets[pass],
                                   bytes);
            scales.fill(r, chunk);
            barrier_arrive_after_copies(r.full());
        }
    }
    barrier_wait(r.empty(), r.parity ^ 1);
    barrier_arrive(r.full());
    wait_for_all_copies();
}

// For the block's last warpgroup. `warp` counts from the first of the block.
template <int MaxTokens, typename Loader, typename Scales = no_token_scales, typename Ring, typename Source>
MOE_DEVICE void feed_ring(const Ring &r, const Source &source, uint32_t warp)
{
    if (warp == PIPELINE_WARPS + 3)
        deal_jobs(r.args);
    else if (warp == PIPELINE_WARPS + 2)
        load_weights<Loader>(r, source);
    else
        load_tokens<MaxTokens, Scales>(r, source);
}
