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

    MOE_DEVICE float token_scale(uint32_t weights, int group, int which) const
    {
        const uint32_t own = weights + token_scales_at + 4 * token(0);
        return __uint_as_float(load_shared_4(own + 4 * (group * FP8_TILE_TOKENS + 8 * which)));
    }

    // Adds the products of token `which` and output i, times a scale.
    MOE_DEVICE void add(int half, float (&part)[64], int which, int i, float scale)
    {
        float &product = part[i / 2 * 4 + 2 * which + i % 2];
        pin(product);
        sums[half][which][i] += product * scale;
    }

    // These two wait for a group's products and add them. `both` is the scale of each token times that of the half.
    MOE_DEVICE void promote(int half, float (&part)[64], float2 both)
    {
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 32; i++) {
            add(half, part, 0, i, both.x);
            add(half, part, 1, i, both.y);
        }
    }

    template <int Groups>
    MOE_DEVICE void promote_by_row(int half, float (&part)[64], uint32_t weights, int group)
    {
        const float of_tokens[2] = {token_scale(weights, group, 0), token_scale(weights, group, 1)};
        uint32_t of_rows[4], own = weights + FP8_CODE_BYTES + 4 * output(0);
        pin(own); // or each load would have an address register of its own
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const uint32_t at = own + 4 * ((2 * group + half) * FP8_HALF_ROWS + i / 8 * 32 + i % 8);
            if (Groups == 2) // which has no registers for wider loads
                of_rows[i % 4] = load_shared_4(at);
            else if (i % 4 == 0)
                load_shared_16(of_rows, at);
            add(half, part, 0, i, of_tokens[0] * __uint_as_float(of_rows[i % 4]));
            add(half, part, 1, i, of_tokens[1] * __uint_as_float(of_rows[i % 4]));
        }
    }

    // Waits for a stage, and gives promote's `both` for each group and half.
    template <int Groups, bool ByRow>
    MOE_DEVICE void open_stage(const fp8_ring &r, float2 (&both)[2 * Groups]) const
    {
        barrier_wait(r.full(), r.parity);
        fence_async_proxy(); // the tokens came by cp.async
#pragma unroll
        for (int group = 0; group < Groups && !ByRow; group++) {
            const float2 of_halves = bit_cast<float2>(load_shared_8(r.weights + FP8_CODE_BYTES + 8 * group));
            const float of_tokens[2] = {token_scale(r.weights, group, 0), token_scale(r.weights, group, 1)};
            both[2 * group] = {of_tokens[0] * of_halves.x, of_tokens[1] * of_halves.x};
            both[2 * group + 1] = {of_tokens[0] * of_halves.y, of_tokens[1] * of_halves.y};
        }
    }

    // Whatever comes between two wgmma leaves the tensor cores idle. So the next stage is opened, and its scales are
    // read, while the last products of this one are made.
    template <int Groups, bool ByRow>
    MOE_DEVICE void multiply(fp8_ring &r, const job &j)
    {
        const uint32_t tokens_before =
            uniform((FP8_TILE_TOKENS - warp / 4 * FP8_WARPGROUP_TOKENS) * PIPELINE_TOKEN_BYTES);
        uint32_t left = j.end_chunk - j.first_chunk;
        float2 both[2 * Groups] = {};
        open_stage<Groups, ByRow>(r, both);
#pragma unroll 1
        do {
            const uint32_t weights = uniform(r.weights), empty = weights + fp8_ring::empty_at;
#pragma unroll
            for (int i = 0; i < 2 * Groups; i++) {
                const int half = i % 2, group = i / 2, steps = 4 / Groups;
                const float2 own = both[i];
                float part[64];
                wgmma_fence();
#pragma unroll
                for (int step = group * steps; step < (group + 1) * steps; step++)
                    wgmma_fp8(part, wgmma_descriptor(weights - tokens_before, step),
                              wgmma_descriptor(weights, step + half * FP8_CODE_BYTES / 64), step % steps != 0);
                wgmma_commit();
                if (i == 2 * Groups - 1) {
                    r.advance();
                    if (--left != 0)
                        open_stage<Groups, ByRow>(r, both);
                }
                if constexpr (ByRow)
                    promote_by_row<Groups>(half, part, weights, group);
                else
                    promote(half, part, own);
#pragma unroll
                for (int k = 0; k < 64; k++) // or the next products would start first, in registers of their own
                    pin(sums[half][k / 32][k % 32]);
            }
            barrier_arrive(empty);
        } while (left != 0);
    }
};

// Of two lanes `distance` apart, the lower gets the larger of their v[0], and the higher that of their v[1].
MOE_DEVICE float larger_of_neighbours(const float (&v)[2], uint32_t distance)
{
    const bool higher = threadIdx.x & distance;
    return fmaxf(higher ? v[1] : v[0], __shfl_xor_sync(all_lanes, higher ? v[0] : v[1], distance));
}

// What becomes of those sums.
struct tile_results : tile_place {
    const fp8_gemm_args &args;
    const fp8_operands &operands;
    float (&sums)[2][2][32];

    // ---- Split items ----

    MOE_DEVICE float4 *partials(const job &j, uint32_t part) const
    {
        return partials_of(args.pipeline, j, part, lane) + warp * 16 * (PIPELINE_TILE_ROWS / 4);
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
        announce_partials(args.pipeline, j, warp, lane);
    }

    MOE_DEVICE void add_partials(const job &j)
    {
        wait_for_partials(args.pipeline, j, warp, lane);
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
        if (!operands.row_weight)
            return;
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const float weight = operands.row_weight[j.first_row + min(token(which), j.rows - 1)];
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
        values += (j.expert * args.pipeline.gemms[j.gemm].weight_tiles + j.tile) * PIPELINE_TILE_ROWS;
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
        apply_to_outputs(j, operands.biases, [](float sum, float bias) { return sum + bias; });
    }

    template <typename T>
    MOE_DEVICE void store_products(const job &j) const
    {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            if (token(which) >= j.rows)
                break;
            uint16_t *to = args.products + ((j.first_row + token(which)) * args.product_stride +
                                            j.tile * PIPELINE_TILE_ROWS + output(0));
#pragma unroll
            for (int q = 0; q < 8; q++) {
                const float *v = sums[q / 4][which] + q % 4 * 8;
                *reinterpret_cast<uint4 *>(to + 32 * q) = {T::pack(v[0], v[1]), T::pack(v[2], v[3]),
                                                           T::pack(v[4], v[5]), T::pack(v[6], v[7])};
            }
        }
    }

    // The next three deal with 128 activations of both tokens, from column `first` on, which are the first half's sums.
    MOE_DEVICE void store_unrounded(const job &j, uint32_t first) const
    {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            if (token(which) >= j.rows)
                break;
            float *to = args.unrounded + ((j.first_row + token(which)) * args.activated.stride + first + output(0));
            const float *v = sums[0][which];
#pragma unroll
            for (int i = 0; i < 32; i += 4)
                *reinterpret_cast<float4 *>(to + i / 8 * 32 + i % 8) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
        }
    }

    // Lane 4g + 2 x which + part settles the scale of that token's early or late 64 columns, and returns it.
    MOE_DEVICE float store_scale(const job &j, uint32_t first) const
    {
        const fp8_rows &out = args.activated;
        const uint32_t which = lane / 2 % 2, part = lane % 2;
        float largest[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float of_tokens[2] = {largest_of_8(sums[0][0] + 16 * i, largest_of_8(sums[0][0] + 16 * i + 8, 0)),
                                        largest_of_8(sums[0][1] + 16 * i, largest_of_8(sums[0][1] + 16 * i + 8, 0))};
            largest[i] = larger_of_neighbours(of_tokens, 2);
        }
        if (out.group_shift != 6)
            largest[0] = largest[1] = fmaxf(largest[0], largest[1]);
        const float of_group = larger_of_neighbours(largest, 1);
        const float scale = out.stored_scale ? out.stored_scale[j.expert] : scale_for(out, of_group);
        const uint32_t col = first + 64 * part;
        if (token(which) < j.rows && col >> out.group_shift << out.group_shift == col)
            out.scales[(j.first_row + token(which)) * out.groups + (col >> out.group_shift)] = scale;
        return scale;
    }

    MOE_DEVICE void store_codes(const job &j, uint32_t first) const
    {
        const float own = 1 / store_scale(j, first);
        float inverses[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            inverses[i] = __shfl_sync(all_lanes, own, i, 4);
#pragma unroll
        for (int which = 0; which < 2; which++) {
            if (token(which) >= j.rows)
                break;
            uint8_t *to =
                args.activated.codes + ((j.first_row + token(which)) * args.activated.stride + first + output(0));
#pragma unroll
            for (int q = 0; q < 4; q++)
                *reinterpret_cast<uint2 *>(to + 32 * q) = encode_8(sums[0][which] + 8 * q, inverses[2 * which + q / 2]);
        }
    }

    MOE_DEVICE void activate(const job &j)
    {
        const bool gated = operands.epilogue == FP8_GATED;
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
        const uint32_t end = min(first + PIPELINE_TILE_ROWS, args.activated.stride);
#pragma unroll 1
        for (; first < end; first += FP8_HALF_ROWS) {
            if (!gated) {
#pragma unroll
                for (int i = 0; i < 64; i++) {
                    float &v = sums[0][i / 32][i % 32];
                    v = operands.epilogue == FP8_RELU2 ? square_relu(args.glu, v) : glu_gate(args.glu, v);
                }
            }
            if (args.unrounded)
                store_unrounded(j, first);
            else
                store_codes(j, first);
            if (gated)
                break;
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
        apply_to_outputs(j, operands.row_scales, [](float sum, float scale) { return sum * scale; });
        if (operands.epilogue < FP8_TO_BF16) {
            weigh(j);
            add_biases(j);
            return activate(j);
        }
        add_biases(j);
        weigh(j);
        if (operands.epilogue == FP8_TO_BF16)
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
            tile_results{sums, args, args.operands[j.gemm], sums.sums}.finish(j);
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
