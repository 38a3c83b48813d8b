// What the matrix-vector kernels of gemv.h share. Each warp streams its chunks through stages of its own, with no
// barrier. The second launch fills its stages with weights while the first still runs.
#pragma once

#include "common/cuda/gemv.h"
#include "common/cuda/halves.cuh"
#include "common/cuda/routing.cuh"

// With more, a multiprocessor would hold 32 warps rather than 36, which costs one token up to a quarter more time.
constexpr int gemv_registers = 56;

// A lane's 16 bytes of every chunk of a row of the input, which are zeros past the row's end.
struct input_piece {
    const uint8_t *from;
    uint32_t chunks;

    MOE_DEVICE input_piece(const uint8_t *row, uint32_t row_bytes, uint32_t at, uint32_t chunk_bytes)
        : from(row + (at < row_bytes ? at : 0)), chunks((row_bytes + chunk_bytes - 1 - at) / chunk_bytes)
    {
    }

    MOE_DEVICE void fetch(uint32_t to, uint32_t chunk, uint32_t offset) const
    {
        copy_16_or_zero(to, from + (chunk < chunks ? offset : 0), chunk < chunks ? 16 : 0);
    }
};

// One warp's work. The grid is units x rows x tiles, so that the rows of an expert meet its weights in the L2 cache.
struct gemv_task {
    const gemv_plan &plan;
    uint32_t lane, warp, split, token, row;
    uint32_t begin, end; // chunks; none if the pair is skipped
    uint32_t stages;     // their address
    choice pair;

    MOE_DEVICE gemv_task(const gemv_plan &p, const void *shared)
        : plan(p), lane(threadIdx.x % 32), warp(uniform(threadIdx.x / 32)),
          stages(shared_address(shared) + warp * p.warp_bytes)
    {
        const uint32_t pairs = p.routing.top_k + p.routing.num_shared, block_row = warp * p.per_split >> 16;
        split = warp - block_row * p.splits;
        token = p.sums_pairs ? blockIdx.y : blockIdx.y * p.per_pair >> 16;
        row = p.sums_pairs ? token * pairs + block_row : blockIdx.y;
        begin = split * p.split_chunks;
        end = min(begin + p.split_chunks, p.chunks);
        if (!p.sums_pairs)
            wait_for_previous_kernel();
        if (p.trigger == TRIGGER_AT_START)
            let_next_kernel_start();
        pair = read_pair(p.routing, token, row - token * pairs);
        if (pair.expert < 0)
            end = begin;
    }

    MOE_DEVICE uint32_t expert() const
    {
        return max(pair.expert, 0);
    }

    MOE_DEVICE const uint8_t *input() const
    {
        return static_cast<const uint8_t *>(plan.input.data) +
               (plan.sums_pairs ? row : token) * plan.input.stride_bytes;
    }

    // A Stream has a number of `stages` and their stage_bytes, `fetch` for a chunk's weights or token, and `multiply`.
    template <typename Stream>
    MOE_DEVICE void start(const Stream &s) const
    {
        if (plan.sums_pairs) {
#pragma unroll 1
            for (uint32_t i = 0; i < min(plan.early_stages, end - begin); i++)
                s.fetch(stages + i * s.stage_bytes, begin + i, true, false);
            wait_for_previous_kernel();
        }
#pragma unroll 1
        for (uint32_t i = 0; i < Stream::stages; i++) {
            if (begin + i < end)
                s.fetch(stages + i * s.stage_bytes, begin + i, i >= plan.early_stages, true);
            commit_copies();
        }
    }

    template <typename Stream>
    MOE_DEVICE void finish(Stream &s) const
    {
        const uint32_t last_stage = stages + (Stream::stages - 1) * s.stage_bytes;
        uint32_t stage = stages;
#pragma unroll 1
        for (uint32_t next = begin + Stream::stages; next < end + Stream::stages; next++) {
            wait_for_copies<Stream::stages - 1>();
            __syncwarp();
            s.multiply(stage);
            __syncwarp();
            if (next < end)
                s.fetch(stage, next, true, true);
            else if (plan.trigger == TRIGGER_AFTER_LOADS)
                let_next_kernel_start();
            commit_copies();
            stage = stage == last_stage ? stages : stage + s.stage_bytes;
        }
        let_next_kernel_start();
    }

    // Warp 0 gets the sum of each lane's value over the warps.
    MOE_DEVICE float block_sum(float value, uint8_t *shared) const
    {
        reinterpret_cast<float *>(shared + warp * plan.warp_bytes)[lane] = pair.expert < 0 ? 0 : value;
        __syncthreads();
        float sum = 0;
#pragma unroll 8
        for (uint32_t other = 0; warp == 0 && other < blockDim.x / 32; other++)
            sum += reinterpret_cast<const float *>(shared + other * plan.warp_bytes)[lane];
        return sum;
    }

    template <typename T>
    MOE_DEVICE void store_output(void *output, uint32_t cols, uint32_t col, float sum) const
    {
        uint16_t *to = static_cast<uint16_t *>(output) + token * cols + col;
        if (col < cols)
            *to = to_half<T>(sum + (plan.accumulate ? from_half<T>(__ldcg(to)) : 0));
    }
};
