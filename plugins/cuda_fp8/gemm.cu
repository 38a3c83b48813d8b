// fp8_gemm: FP8 tokens times FP8 weights on wgmma, for sorted rows. Hopper only.
//
// Tile:       128 tokens x 256 weight rows x 128 columns. The tokens are the A operand, 64 to a warpgroup, so a thread
//             has two tokens and needs only their two scales, and four lanes have all of a group to requantize.
// Sums:       the tensor cores add FP8 products with fewer bits than fp32 has. So each group of columns is summed
//             apart, then scaled and added in fp32, while the other warpgroup has the tensor cores.
#include "common/cuda/mma.cuh"
#include "common/cuda/partials.cuh"
#include "common/cuda/pipeline.cuh"
#include "cuda_fp8/quantize.cuh"

namespace
{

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
        const fp8_product &product = args.products[j.gemm];
        chunk_bytes = product.chunk_bytes;
        code_bytes = j.tile + 1 == gemm.weight_tiles ? product.last_code_bytes : FP8_CODE_BYTES;
        tile =
            product.weights + static_cast<uint64_t>(j.expert * gemm.weight_tiles + j.tile) * gemm.chunks * chunk_bytes;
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

    MOE_DEVICE scale_loader(const fp8_gemm_args &args, const job &j) : input(args.products[j.gemm].input)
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

// One warp's 16 tokens of a job. Lane 4g + t has tokens g and g + 8, and of each half of the tile, outputs 32q + 8t to
// 32q + 8t + 7 for q up to 3.
struct tile_place {
    uint32_t warp, lane;

    MOE_DEVICE uint32_t token(int which) const
    {
        return 16 * warp + lane / 4 + 8 * which;
    }

    MOE_DEVICE uint32_t output(int q) const
    {
        return 32 * q + 8 * (lane % 4);
    }
};

struct tile_sums : tile_place {
    float sums[2][2][32] = {}; // [half][token][8q + i]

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

    template <int Groups, bool ByRow>
    MOE_DEVICE void multiply(fp8_ring &r, const job &j)
    {
        const uint32_t tokens_before = (FP8_TILE_TOKENS - warp / 4 * FP8_WARPGROUP_TOKENS) * PIPELINE_TOKEN_BYTES;
        uint32_t chunk = j.first_chunk;
        fence_async_proxy(); // the tokens came by cp.async
        uint32_t next = uniform(r.weights);
#pragma unroll 1
        do {
            const uint32_t weights = next, empty = r.empty();
            const uint32_t tokens = weights - tokens_before;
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
                const uint32_t of_tokens = weights + token_scales_at + 4 * (group * FP8_TILE_TOKENS + token(0));
                const float both[2] = {__uint_as_float(load_shared_4(of_tokens)) * of_half,
                                       __uint_as_float(load_shared_4(of_tokens + 4 * 8)) * of_half};
                if (i == 2 * Groups - 1) { // the wait for these products hides the next chunk's latencies
                    r.advance();
                    next = uniform(r.weights);
                    if (++chunk < j.end_chunk) {
                        barrier_wait(r.full(), r.parity);
                        fence_async_proxy();
                    }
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
};

// What becomes of those sums.
struct tile_results : tile_place {
    const pipeline_args &pipeline;
    const fp8_product &args;
    float (&sums)[2][2][32];

    // ---- Split items ----

    MOE_DEVICE float4 *partials(const job &j, uint32_t part) const
    {
        return partials_of(pipeline, j, part, lane) + warp * 16 * (PIPELINE_TILE_ROWS / 4);
    }

    MOE_DEVICE void publish(const job &j) const
    {
        float4 *to = partials(j, j.part);
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const float *from = sums[i / 16][i / 8 % 2] + i % 8 * 4;
            if (token(i / 8 % 2) < j.rows)
                __stcg(to + 32 * i, {from[0], from[1], from[2], from[3]});
        }
        announce_partials(pipeline, j, warp, lane);
    }

    MOE_DEVICE void add_partials(const job &j)
    {
        wait_for_partials(pipeline, j, warp, lane);
#pragma unroll 1
        for (uint32_t other = 0; other < j.part; other++) {
            const float4 *from = partials(j, other);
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

    // sum = combine(sum, the value of its row of weights), unless there are no values.
    template <typename Combine>
    MOE_DEVICE void apply_to_outputs(const job &j, const float *values, Combine combine)
    {
        if (!values)
            return;
        values += (j.expert * pipeline.gemms[j.gemm].weight_tiles + j.tile) * PIPELINE_TILE_ROWS;
#pragma unroll
        for (int i = 0; i < 64; i += 4) {
            const float4 v =
                __ldg(reinterpret_cast<const float4 *>(values + i / 32 * FP8_HALF_ROWS + output(i % 32 / 8) + i % 8));
            const float four[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
            for (int k = 0; k < 8; k++) {
                float &sum = sums[i / 32][k / 4][i % 32 + k % 4];
                sum = combine(sum, four[k % 4]);
            }
        }
    }

    MOE_DEVICE void add_biases(const job &j)
    {
        apply_to_outputs(j, args.biases, [](float sum, float bias) { return sum + bias; });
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
        if (gated && args.plain_silu) {
#pragma unroll
            for (int i = 0; i < 64; i++) {
                float &gate = sums[0][i / 32][i % 32];
                gate = times_sigmoid(gate, gate) * sums[1][i / 32][i % 32];
            }
        } else if (gated) {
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
        if (!j.finishes)
            return publish(j);
        if (j.first_chunk != 0)
            add_partials(j);
        apply_to_outputs(j, args.row_scales, [](float sum, float scale) { return sum * scale; });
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
    fp8_ring r(args.pipeline);
    r.start();

    const uint32_t warp = uniform(threadIdx.x / 32);
    if (warp < PIPELINE_WARPS) {
        take_registers<232>();
        job j;
        for (job_list jobs; r.next_job(jobs, j);) {
            if (warp / 4 * FP8_WARPGROUP_TOKENS >= j.rows) {
                pass_job(r, j);
                jobs.mark_stored();
                continue;
            }
            uint32_t thread = threadIdx.x;
            pin(thread); // what is derived from it must not hold registers between jobs
            tile_sums sums = {{thread / 32, thread % 32}};
            sums.multiply<Groups, ByRow>(r, j);
            j = jobs.current();
            tile_results{sums, args.pipeline, args.products[j.gemm], sums.sums}.finish(j);
            __syncwarp();
            jobs.mark_stored();
        }
    } else {
        give_up_registers<40>();
        feed_ring<FP8_TILE_TOKENS, weight_loader, scale_loader<Groups>>(r, args, warp);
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
