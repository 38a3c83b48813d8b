// fp8_gemm: FP8 tokens times FP8 weights on wgmma, for sorted rows. Hopper only.
//
// Tile:       128 tokens x 256 weight rows x 128 columns. The tokens are the A operand, 64 to a warpgroup, so a thread
//             has two tokens and needs only their two scales, and four lanes have all of a group to requantize.
// Sums:       the tensor cores add FP8 products with fewer bits than fp32 has. So each group of columns is summed
//             apart, then scaled and added in fp32, while the other warpgroup has the tensor cores.
#include "common/cuda/mma.cuh"
#include "common/cuda/pipeline.cuh"
#include "cuda_fp8/quantize.cuh"

namespace
{

#if MOE_HOPPER
using fp8_ring = ring<FP8_CODE_BYTES + FP8_MAX_SCALE_BYTES>;

MOE_DEVICE void load_weights(fp8_ring r, const fp8_gemm_args &args)
{
    job j;
    for (job_list jobs; jobs.next(r.args, j);) {
        const uint64_t first = static_cast<uint64_t>(j.expert * r.args.weight_tiles + j.tile) * r.args.chunks;
#pragma unroll 1
        for (uint32_t chunk = j.first_chunk; chunk < j.end_chunk; chunk++, r.advance()) {
            barrier_wait(r.empty(), r.parity ^ 1);
            if (threadIdx.x % 32 == 0) {
                barrier_arrive_expecting(r.full(), args.chunk_bytes);
                copy_bulk(r.weights, args.weights + (first + chunk) * args.chunk_bytes, args.chunk_bytes, r.full(),
                          cache_policy(j.read_once));
            }
            __syncwarp();
        }
    }
}

// One warp's 16 tokens of a job. Lane 4g + t has tokens g and g + 8, and of each half of the tile, outputs 32q + 8t to
// 32q + 8t + 7 for q up to 3.
struct tile_sums {
    const fp8_gemm_args &args;
    uint32_t warp, lane;
    float sums[2][2][32] = {}; // [half][token][8q + i]

    MOE_DEVICE uint32_t token(int which) const
    {
        return 16 * warp + lane / 4 + 8 * which;
    }

    MOE_DEVICE uint32_t output(int q) const
    {
        return 32 * q + 8 * (lane % 4);
    }

    // ---- Multiplying ----

    // Waits for a group's products and adds them. `both` is the scale of each token, times the half's unless ByRow.
    template <bool ByRow>
    MOE_DEVICE void promote(int half, float (&part)[64], uint32_t scales, const float *both)
    {
        uint32_t of_rows[4];
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 32; i++) {
            if (ByRow && i % 4 == 0)
                load_shared_16(of_rows, scales + 4 * (half * FP8_HALF_ROWS + output(i / 8) + i % 8));
#pragma unroll
            for (int which = 0; which < 2; which++) {
                float &product = part[i / 2 * 4 + 2 * which + i % 2];
                pin(product);
                sums[half][which][i] += (ByRow ? product * __uint_as_float(of_rows[i % 4]) : product) * both[which];
            }
        }
    }

    template <int Groups>
    MOE_DEVICE void begin_chunk(const fp8_ring &r, float (&scales)[Groups][2], const uint32_t *offsets,
                                uint32_t chunk) const
    {
        barrier_wait(r.full(), r.parity);
        fence_async_proxy(); // the tokens came by cp.async
#pragma unroll
        for (int i = 0; i < 2 * Groups; i++) {
            const uint32_t col = chunk * FP8_CHUNK_COLS + i / 2 * (FP8_CHUNK_COLS / Groups);
            scales[i / 2][i % 2] = args.input.scales[offsets[i % 2] + (col >> args.input.group_shift)];
        }
    }

    template <int Groups, bool ByRow>
    MOE_DEVICE void multiply(fp8_ring &r, const job &j)
    {
        uint32_t offsets[2];
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const uint32_t row = j.first_row + min(token(which), j.rows - 1);
            offsets[which] = (r.args.input_row ? __ldcg(r.args.input_row + row) : row) * args.input.groups;
        }
        uint32_t chunk = j.first_chunk;
        float token_scales[Groups][2];
        begin_chunk<Groups>(r, token_scales, offsets, chunk);
        uint32_t next = uniform(r.weights);
#pragma unroll 1
        do {
            const uint32_t weights = next, empty = r.empty();
            const uint32_t tokens =
                weights - (PIPELINE_MAX_TOKENS - warp / 4 * FP8_WARPGROUP_TOKENS) * PIPELINE_TOKEN_BYTES;
#pragma unroll
            for (int i = 0; i < 2 * Groups; i++) {
                const int half = i % 2, group = i / 2, steps = 4 / Groups;
                float part[64];
                wgmma_fence();
#pragma unroll
                for (int step = group * steps; step < (group + 1) * steps; step++)
                    wgmma_fp8(part, wgmma_descriptor(tokens, step),
                              wgmma_descriptor(weights, step + half * FP8_CODE_BYTES / 64), step % steps != 0);
                wgmma_commit();

                const uint32_t scales = weights + FP8_CODE_BYTES + 4 * group * (ByRow ? PIPELINE_TILE_ROWS : 2);
                const float of_half = ByRow ? 1 : __uint_as_float(load_shared_4(scales + 4 * half));
                const float both[2] = {token_scales[group][0] * of_half, token_scales[group][1] * of_half};
                if (i == 2 * Groups - 1) { // the wait for these products hides the next chunk's latencies
                    r.advance();
                    next = uniform(r.weights);
                    if (++chunk < j.end_chunk)
                        begin_chunk<Groups>(r, token_scales, offsets, chunk);
                }
                promote<ByRow>(half, part, scales, both);
#pragma unroll
                for (int k = 0; k < 64; k++)
                    pin(sums[half][k / 32]
                            [k % 32]); // or the next products would start first, in registers of their own
            }
            barrier_arrive(empty);
        } while (chunk < j.end_chunk);
    }

    // ---- Split items ----

    MOE_DEVICE void publish(const job &j) const
    {
        float4 *to = partials_of(args.pipeline, blockIdx.x, warp, lane);
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const float *from = sums[i / 16][i / 8 % 2] + i % 8 * 4;
            if (token(i / 8 % 2) < j.rows)
                __stcg(to + 32 * i, {from[0], from[1], from[2], from[3]});
        }
        announce_partials(args.pipeline, warp, lane);
    }

    MOE_DEVICE void add_partials(const job &j)
    {
        wait_for_partials(args.pipeline, j, warp, lane);
#pragma unroll 1
        for (uint32_t block = j.first_contributor; block < blockIdx.x; block++) {
            const float4 *from = partials_of(args.pipeline, block, warp, lane);
#pragma unroll
            for (int i = 0; i < 32; i++) {
                float *to = sums[i / 16][i / 8 % 2] + i % 8 * 4;
                const float4 part = token(i / 8 % 2) < j.rows ? __ldcg(from + 32 * i) : float4{0, 0, 0, 0};
                to[0] += part.x;
                to[1] += part.y;
                to[2] += part.z;
                to[3] += part.w;
            }
        }
    }

    // ---- Epilogues ----

    MOE_DEVICE void weigh(const job &j)
    {
        if (!args.row_weight)
            return;
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const float weight = args.row_weight[j.first_row + min(token(which), j.rows - 1)];
#pragma unroll
            for (int i = 0; i < 64; i++)
                sums[i / 32][which][i % 32] *= weight;
        }
    }

    MOE_DEVICE void add_biases(const job &j)
    {
        if (!args.biases)
            return;
        const float *biases = args.biases + (j.expert * args.pipeline.weight_tiles + j.tile) * PIPELINE_TILE_ROWS;
#pragma unroll
        for (int i = 0; i < 64; i++) {
            const float bias = __ldg(biases + i / 32 * FP8_HALF_ROWS + output(i % 32 / 8) + i % 8);
            sums[i / 32][0][i % 32] += bias;
            sums[i / 32][1][i % 32] += bias;
        }
    }

    template <typename T>
    MOE_DEVICE void store_products(const job &j) const
    {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int which = i / 8, half = i / 4 % 2, q = i % 4;
            const float *v = sums[half][which] + 8 * q;
            uint16_t *row = static_cast<uint16_t *>(args.output) + (j.first_row + token(which)) * args.output_stride;
            if (token(which) < j.rows)
                *reinterpret_cast<uint4 *>(row + j.tile * PIPELINE_TILE_ROWS + half * FP8_HALF_ROWS + output(q)) = {
                    T::pack(v[0], v[1]), T::pack(v[2], v[3]), T::pack(v[4], v[5]), T::pack(v[6], v[7])};
        }
    }

    // One token's 128 activations, from column `first` on.
    MOE_DEVICE void store_activations(const job &j, const float *v, int which, uint32_t first) const
    {
        const fp8_rows &out = args.activated;
        const uint32_t row = j.first_row + token(which), at = row * out.stride + first;
        const bool real = token(which) < j.rows;
        if (args.output) {
#pragma unroll
            for (int i = 0; i < 32; i += 4)
                if (real)
                    *reinterpret_cast<float4 *>(static_cast<float *>(args.output) + at + output(i / 8) +
                                                i % 8) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
            return;
        }
        float largest[2];
#pragma unroll
        for (int part = 0; part < 2; part++)
            largest[part] = largest_across(largest_of_8(v + 16 * part, largest_of_8(v + 16 * part + 8, 0)), 4);
#pragma unroll
        for (int part = 0; part < 2; part++) {
            const float of_group = out.group_shift == 6 ? largest[part] : fmaxf(largest[0], largest[1]);
            const float scale = out.stored_scale ? out.stored_scale[j.expert] : scale_for(out, of_group);
            const float inverse = 1 / scale;
            const uint32_t col = first + 64 * part;
            if (real && lane % 4 == 0 && col >> out.group_shift << out.group_shift == col)
                out.scales[row * out.groups + (col >> out.group_shift)] = scale;
#pragma unroll
            for (int q = 2 * part; q < 2 * part + 2; q++)
                if (real)
                    *reinterpret_cast<uint2 *>(out.codes + at + output(q)) = encode_8(v + 8 * q, inverse);
        }
    }

    MOE_DEVICE void activate(const job &j)
    {
        const bool gated = args.epilogue == FP8_GATED;
        if (gated) {
#pragma unroll
            for (int i = 0; i < 64; i++)
                sums[0][i / 32][i % 32] =
                    glu_gate(args.glu, sums[0][i / 32][i % 32]) * glu_up(args.glu, sums[1][i / 32][i % 32]);
        }
        uint32_t first = j.tile * (gated ? FP8_HALF_ROWS : PIPELINE_TILE_ROWS);
        const uint32_t end = min(first + (gated ? FP8_HALF_ROWS : PIPELINE_TILE_ROWS), args.activated.stride);
#pragma unroll 1
        for (; first < end; first += FP8_HALF_ROWS) {
            if (!gated) {
#pragma unroll
                for (int i = 0; i < 64; i++) {
                    float &v = sums[0][i / 32][i % 32];
                    v = args.epilogue == FP8_RELU2 ? square_relu(args.glu, v) : glu_gate(args.glu, v);
                }
            }
            store_activations(j, sums[0][0], 0, first);
            store_activations(j, sums[0][1], 1, first);
#pragma unroll
            for (int i = 0; i < 64; i++)
                sums[0][i / 32][i % 32] = sums[1][i / 32][i % 32];
        }
    }

    MOE_DEVICE void finish(const job &j)
    {
        if (16 * warp >= j.rows)
            return;
        if (j.end_chunk != args.pipeline.chunks)
            return publish(j);
        if (j.first_chunk != 0)
            add_partials(j);
        if (args.epilogue < FP8_TO_BF16) {
            weigh(j);
            add_biases(j);
            return activate(j);
        }
        add_biases(j);
        weigh(j);
        if (args.epilogue == FP8_TO_BF16)
            store_products<bf16>(j);
        else
            store_products<fp16>(j);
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
#endif

template <int Groups, bool ByRow>
__global__ __launch_bounds__(PIPELINE_THREADS, 1) void fp8_gemm(const __grid_constant__ fp8_gemm_args args)
{
#if MOE_HOPPER
    extern __shared__ __align__(1024) uint8_t stages[];
    fp8_ring r(args.pipeline, stages);
    r.start();

    const uint32_t warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    if (warp < PIPELINE_WARPS) {
        take_registers<232>();
        job j;
        for (job_list jobs; jobs.next(args.pipeline, j);) {
            wait_for_previous_kernel();
            if (warp / 4 * FP8_WARPGROUP_TOKENS >= j.rows) {
                pass_job(r, j);
                continue;
            }
            tile_sums sums = {args, warp, threadIdx.x % 32};
            sums.multiply<Groups, ByRow>(r, j);
            sums.finish(jobs.current());
            __syncwarp();
        }
    } else {
        give_up_registers<40>();
        if (warp < PIPELINE_WARPS + token_loader_warps)
            load_tokens<PIPELINE_MAX_TOKENS>(r);
        else if (warp == PIPELINE_WARPS + token_loader_warps)
            load_weights(r, args);
        wait_for_previous_kernel();
    }
#endif
}

} // namespace

const void *fp8_gemm_kernel(uint32_t groups, int scales_by_row)
{
    void (*const kernels[2][2])(fp8_gemm_args) = {{fp8_gemm<1, false>, fp8_gemm<1, true>},
                                                  {fp8_gemm<2, false>, fp8_gemm<2, true>}};
    return reinterpret_cast<const void *>(kernels[groups - 1][scales_by_row != 0]);
}
