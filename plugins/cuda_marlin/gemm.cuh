// The grouped GEMM: output[row] = epilogue(weights[expert of row] * input[row]), for sorted rows.
//
// The weights are the A operand and the tokens are N, so an expert with 3 tokens pads to 8, and each job has its own N.
// A tile is 256 weight rows, a strip for each warp, with fp32 sums. There are two kernels:
//
//     prefill    up to 144 tokens on Hopper's wgmma; elsewhere, up to 64 on mma.sync
//     decode     on mma.sync: up to 32 tokens on Hopper, and 24 on Blackwell. With so few, the latency of dequantizing
//     is
//                the limit, and this kernel is small enough for two blocks, and so twice the warps, on a
//                multiprocessor.
#pragma once

#include "common/cuda/partials.cuh"
#include "cuda_marlin/epilogue.cuh"
#include "cuda_marlin/mainloop.cuh"

// What becomes of a warp's sums. A thread has tokens 8n and 8n + 1, counted from its first.
template <typename T, int N, int SureTokens>
struct job_sums {
    const gemm_args &args;
    const job &j;
    uint32_t warp, lane;
    float (&sums)[2][N / 2];
    float2 factors;
    const packed_matrix &weights = args.weights[j.gemm];
    const epilogue &e = args.epilogues[j.gemm];

    MOE_DEVICE bool has_token(int token) const
    {
        return token < SureTokens || token < static_cast<int>(j.rows - 2 * (lane % 4));
    }

    // The sums of the thread's four places for token 8n + i.
    MOE_DEVICE float4 places(int n, int i) const
    {
        return {sums[0][4 * n + i], sums[0][4 * n + 2 + i], sums[1][4 * n + i], sums[1][4 * n + 2 + i]};
    }

    MOE_DEVICE float4 *partials(uint32_t split) const
    {
        return partials_of(args.pipeline, j, split, lane) + warp * args.pipeline.partial_tokens * (STRIP_ROWS / 4);
    }

    MOE_DEVICE void publish() const
    {
        float4 *to = partials(j.split);
#pragma unroll
        for (int i = 0; i < N / 4; i++)
            if (has_token(i / 2 * 8 + i % 2))
                __stcg(to + 32 * i, places(i / 2, i % 2));
        announce_partials(args.pipeline, j, warp, lane);
    }

    MOE_DEVICE void add_partials()
    {
        wait_for_partials(args.pipeline, j, warp, lane);
#pragma unroll(N <= 8 ? 4 : 1)
        for (uint32_t other = 0; other < j.split; other++) {
            const float4 *from = partials(other);
#pragma unroll
            for (int i = 0; i < N / 4; i++) {
                const int at = i / 2 * 4 + i % 2;
                const float4 partial = has_token(i / 2 * 8 + i % 2) ? __ldcg(from + 32 * i) : float4{0, 0, 0, 0};
                sums[0][at] += partial.x;
                sums[0][at + 2] += partial.y;
                sums[1][at] += partial.z;
                sums[1][at + 2] += partial.w;
            }
        }
    }

    // Eight lanes write 32 or 64 bytes in a row, whole sectors, so the results need not pass through shared memory.
    template <typename Stored, typename Make>
    MOE_DEVICE void store_each(uint32_t row, uint32_t col, uint32_t element_bytes, Make make) const
    {
        uint32_t stride = e.stride * element_bytes;
        pin(stride); // or its multiples would be worked out once, and hold registers for ever
        uint8_t *output = static_cast<uint8_t *>(e.output) + (row * stride + col * element_bytes);
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            const int token = i / 2 * 8 + i % 2;
            const float4 v = places(i / 2, i % 2);
            if (has_token(token))
                *reinterpret_cast<Stored *>(output + token * stride) =
                    make(float4{v.x * factors.x, v.y * factors.y, v.z * factors.x, v.w * factors.y});
        }
    }

    MOE_DEVICE void store_swiglu(uint32_t row, uint32_t place) const
    {
        const auto swiglu = [](float4 v) {
            return float2{times_sigmoid(v.x, v.x) * v.y, times_sigmoid(v.z, v.z) * v.w};
        };
        if constexpr (T::is_bf16)
            store_each<uint32_t>(row, place / 2, 2, [&](float4 v) { return T::pack(swiglu(v).x, swiglu(v).y); });
        else
            store_each<float2>(row, place / 2, 4, swiglu);
    }

    MOE_DEVICE void store_sums(uint32_t row, uint32_t place) const
    {
        // Lane 4g + t fetches the factors of the tokens of its t in every eighth n, since one trip to memory is enough.
        float own[6] = {1, 1, 1, 1, 1, 1};
#pragma unroll
        for (int i = 0; i < (N + 63) / 64 * 2 && !T::is_bf16; i++) {
            const uint32_t at = row + i / 2 * 64 + lane / 4 * 8 + i % 2;
            if (at < j.first_row + j.rows)
                own[i] = e.row_scale[at] * e.row_weight[at];
        }
#pragma unroll
        for (int i = 0; i < N / 4 && !T::is_bf16; i++) {
            const float scale = __shfl_sync(all_lanes, own[i / 16 * 2 + i % 2], i / 2 % 8 * 4 + lane % 4);
#pragma unroll
            for (int k = 0; k < 4; k++)
                sums[k / 2][i / 2 * 4 + k % 2 * 2 + i % 2] *= scale;
        }
        store_each<uint2>(row, place, 2, [](float4 v) { return uint2{T::pack(v.x, v.y), T::pack(v.z, v.w)}; });
    }

    // Registers cannot be indexed, hence the search.
    template <int Begin, int End>
    MOE_DEVICE void pick_places(float4 *v, uint32_t n) const
    {
        if constexpr (Begin + 1 == End) {
            v[0] = places(Begin, 0);
            v[1] = places(Begin, 1);
        } else if (n < (Begin + End) / 2) {
            pick_places<Begin, (Begin + End) / 2>(v, n);
        } else {
            pick_places<(Begin + End) / 2, End>(v, n);
        }
    }

    MOE_DEVICE void store_any(uint32_t row, uint32_t place) const
    {
        const float4 biases = load_biases(weights, j.expert, place / STRIP_ROWS, lane / 4);
#pragma unroll 1 // unrolled, this would be most of the binary
        for (uint32_t n = 0; 8 * n < j.rows; n++) {
            float4 v[2];
            pick_places<0, N / 8>(v, n);
#pragma unroll
            for (uint32_t i = 0; i < 2; i++) {
                const uint32_t at = row + 8 * n + i;
                if (at < j.first_row + j.rows)
                    finish_places<T>(e, at, place,
                                     scale_places(v[i], factors, e.row_scale ? e.row_scale[at] : 1, biases),
                                     e.row_weight ? e.row_weight[at] : 1);
            }
        }
    }

    MOE_DEVICE void finish()
    {
        const uint32_t strip = j.tile * TILE_STRIPS + warp;
        if (strip >= weights.strips)
            return;
        if (!j.finishes)
            return publish();
        if (j.first_chunk != 0)
            add_partials();
        const uint32_t row = j.first_row + 2 * (lane % 4), place = strip * STRIP_ROWS + lane / 4 * 4;
        if (!e.simple)
            store_any(row, place);
        else if (e.kind != EPILOGUE_GLU)
            store_sums(row, place);
        else
            store_swiglu(row, place);
    }
};

// Runs a job with the least N that holds it. Only Hopper has an epilogue for each N, which is most of the time to
// compile.
template <typename T, coding C, int Groups, bool Prefill, int N>
MOE_DEVICE void run_job(const gemm_args &args, ring_of<C> &r, const job_list &jobs, const job &j)
{
    constexpr int step = gemm_token_step(C, MOE_HOPPER, Prefill);
    if constexpr (N < gemm_max_tokens(MOE_HOPPER, Prefill)) {
        if (j.rows > N)
            return run_job<T, C, Groups, Prefill, N + step>(args, r, jobs, j);
    }
    uint32_t thread = threadIdx.x;
    pin(thread); // what is derived from it for one N must not hold registers during another
    const uint32_t warp = thread / 32, lane = thread % 32;
    mainloop<T, C, Groups, N> loop(r, args.weights[j.gemm], j, warp, lane);
#if MOE_HOPPER
    if constexpr (Prefill)
        loop.run_by_warpgroup();
    else
        loop.template run_by_warp<N>();
#else
    loop.template run_least<step, step>();
#endif
    job_sums<T, N, MOE_HOPPER ? N - step : 0>{args, jobs.current(), warp, lane, loop.sums, loop.factors}.finish();
}

template <typename T, coding C, int Groups, bool Prefill>
MOE_DEVICE void run_block(const gemm_args &args)
{
    constexpr int max_tokens = gemm_max_tokens(MOE_HOPPER, Prefill);
    ring_of<C> r(args.pipeline);
    r.start();

    const uint32_t warp = uniform(threadIdx.x / 32);
    if (warp < PIPELINE_WARPS) {
        take_registers<Prefill ? 224 : 96>();
        job j;
        for (job_list jobs; r.next_job(jobs, j);) {
            run_job<T, C, Groups, Prefill, MOE_HOPPER ? gemm_token_step(C, true, Prefill) : max_tokens>(args, r, jobs,
                                                                                                        j);
            __syncwarp();
            jobs.mark_stored();
        }
    } else {
        give_up_registers<Prefill ? 56 : 48>();
        feed_ring<max_tokens, weight_loader<C>>(r, args, warp);
    }
}

template <typename T, coding C, int Groups>
__global__ __launch_bounds__(PIPELINE_THREADS,
                             1) void grouped_gemm_wna16_prefill_sm80(const __grid_constant__ gemm_args args)
{
    run_block<T, C, Groups, true>(args);
}

template <typename T, coding C, int Groups>
__global__ __launch_bounds__(PIPELINE_THREADS,
                             2) void grouped_gemm_wna16_decode_sm90(const __grid_constant__ gemm_args args)
{
    if constexpr (MOE_TMA)
        run_block<T, C, Groups, false>(args);
}

template <typename T>
const void *gemm_kernel_of(variant v, bool prefill)
{
    void (*const kernels[2][VARIANT_COUNT])(gemm_args) = {{FOR_EACH_VARIANT(grouped_gemm_wna16_decode_sm90, T)},
                                                          {FOR_EACH_VARIANT(grouped_gemm_wna16_prefill_sm80, T)}};
    return reinterpret_cast<const void *>(kernels[prefill][v]);
}
