// From a warp's sums to memory: as partial sums, as quantized activations or as 16-bit products.
#pragma once

#include "common/cuda/partials.cuh"
#include "cuda_fp8/quantize.cuh"

#if MOE_HOPPER
#include "cuda_fp8/mainloop_wgmma.cuh"
#else
#include "cuda_fp8/mainloop_mma.cuh"
#endif

constexpr int half_sums = own_tokens * own_outputs, token_fours = own_outputs / 4;

// Of two lanes `distance` apart, the lower gets the larger of their v[0], and the higher that of their v[1].
MOE_DEVICE float larger_of_neighbours(const float (&v)[2], uint32_t distance)
{
    const bool higher = threadIdx.x & distance;
    return fmaxf(higher ? v[1] : v[0], __shfl_xor_sync(all_lanes, higher ? v[0] : v[1], distance));
}

struct tile_results : tile_place {
    const fp8_gemm_args &args;
    const fp8_operands &operands;
    float (&sums)[2][own_tokens][own_outputs];

    // ---- Split items ----

    MOE_DEVICE void publish(const job &j) const
    {
        float4 *to = partials_of(args.pipeline, j, j.split, lane) + first_partial();
#pragma unroll
        for (int i = 0; i < 2 * own_tokens * token_fours; i++) {
            const int half = i / token_fours / own_tokens, which = i / token_fours % own_tokens, four = i % token_fours;
            const float *from = sums[half][which] + 4 * four;
            if (token(which) < j.rows)
                __stcg(to + partial_step(half, which, four), {from[0], from[1], from[2], from[3]});
        }
        announce_partials(args.pipeline, j, warp, lane);
    }

    MOE_DEVICE void add_partials(const job &j)
    {
        wait_for_partials(args.pipeline, j, warp, lane);
#pragma unroll 1
        for (uint32_t other = 0; other < j.split; other++) {
            const float4 *from = partials_of(args.pipeline, j, other, lane) + first_partial();
#pragma unroll
            for (int i = 0; i < 2 * own_tokens * token_fours; i++) {
                const int half = i / token_fours / own_tokens, which = i / token_fours % own_tokens,
                          four = i % token_fours;
                float *to = sums[half][which] + 4 * four;
                const float4 v =
                    token(which) < j.rows ? __ldcg(from + partial_step(half, which, four)) : float4{0, 0, 0, 0};
                to[0] += v.x;
                to[1] += v.y;
                to[2] += v.z;
                to[3] += v.w;
            }
        }
    }

    // ---- Epilogues ----

    MOE_DEVICE void weigh(const job &j)
    {
        if (!operands.row_weight)
            return;
#pragma unroll
        for (int which = 0; which < own_tokens; which++) {
            const float weight = operands.row_weight[j.first_row + min(token(which), j.rows - 1)];
#pragma unroll
            for (int i = 0; i < 2 * own_outputs; i++)
                sums[i / own_outputs][which][i % own_outputs] *= weight;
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
        for (int i = 0; i < 2 * own_outputs; i += 4) {
            const int half = i / own_outputs, at = i % own_outputs;
            const float4 v =
                __ldg(reinterpret_cast<const float4 *>(values + half * FP8_HALF_ROWS + output(at / 8) + at % 8));
            const float four[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
            for (int k = 0; k < 4 * own_tokens; k++) {
                float &sum = sums[half][k / 4][at + k % 4];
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
        for (int which = 0; which < own_tokens; which++) {
            if (token(which) >= j.rows)
                break;
            uint16_t *to = args.products + ((j.first_row + token(which)) * args.product_stride +
                                            j.tile * PIPELINE_TILE_ROWS + output(0));
#pragma unroll
            for (int i = 0; i < 2 * own_outputs; i += 8) {
                const int half = i / own_outputs, at = i % own_outputs;
                const float *v = sums[half][which] + at;
                *reinterpret_cast<uint4 *>(to + half * FP8_HALF_ROWS + 4 * at) = {
                    T::pack(v[0], v[1]), T::pack(v[2], v[3]), T::pack(v[4], v[5]), T::pack(v[6], v[7])};
            }
        }
    }

    // The next functions deal with 128 activations of each token, from column `first` on, which are the first half's
    // sums.
    MOE_DEVICE void store_unrounded(const job &j, uint32_t first) const
    {
#pragma unroll
        for (int which = 0; which < own_tokens; which++) {
            if (token(which) >= j.rows)
                break;
            float *to = args.unrounded + ((j.first_row + token(which)) * args.activated.stride + first + output(0));
            const float *v = sums[0][which];
#pragma unroll
            for (int i = 0; i < own_outputs; i += 4)
                *reinterpret_cast<float4 *>(to + i / 8 * 32 + i % 8) = {v[i], v[i + 1], v[i + 2], v[i + 3]};
        }
    }

#if MOE_HOPPER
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
#else
    // Lane 4g + which settles the scale of that token's 64 columns that include the warp's, and returns it. A group's
    // columns lie in two or four warps of the warpgroup, which exchange their largest values in the first stage's tail.
    MOE_DEVICE float store_scale(const job &j, uint32_t first) const
    {
        const fp8_rows &out = args.activated;
        const uint32_t which = lane % 4, exchange = fp8_ring(args.pipeline).weights + exchange_at + 16 * token(which);
        float largest[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            largest[i] = larger_of_neighbours({largest_of_8(sums[0][i], 0), largest_of_8(sums[0][2 + i], 0)}, 2);
        store_shared_4(exchange + 4 * (warp % 4), __float_as_uint(larger_of_neighbours(largest, 1)));
        wait_for_warpgroup();
        uint32_t of_warps[4];
        load_shared_16(of_warps, exchange);
        wait_for_warpgroup();
        const uint32_t early = max(of_warps[0], of_warps[1]), late = max(of_warps[2], of_warps[3]);
        const uint32_t of_group = out.group_shift != 6 ? max(early, late) : warp % 4 < 2 ? early : late;
        const float scale = out.stored_scale ? out.stored_scale[j.expert] : scale_for(out, __uint_as_float(of_group));
        const uint32_t col = first + 32 * (warp % 4);
        if (token(which) < j.rows && col >> out.group_shift << out.group_shift == col)
            out.scales[(j.first_row + token(which)) * out.groups + (col >> out.group_shift)] = scale;
        return scale;
    }

    MOE_DEVICE void wait_for_warpgroup() const
    {
        if (warp < 4)
            asm volatile("bar.sync 1, 128;" ::: "memory");
        else
            asm volatile("bar.sync 2, 128;" ::: "memory");
    }
#endif

    MOE_DEVICE void store_codes(const job &j, uint32_t first) const
    {
        const float own = 1 / store_scale(j, first);
        float inverses[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            inverses[i] = __shfl_sync(all_lanes, own, i, 4);
#pragma unroll
        for (int which = 0; which < own_tokens; which++) {
            if (token(which) >= j.rows)
                break;
            uint8_t *to =
                args.activated.codes + ((j.first_row + token(which)) * args.activated.stride + first + output(0));
#pragma unroll
            for (int q = 0; q < own_outputs / 8; q++)
                *reinterpret_cast<uint2 *>(to + 32 * q) =
                    encode_8(sums[0][which] + 8 * q, inverses[4 / own_tokens * which + q / 2]);
        }
    }

    // Unrolled whole, this spills registers. They cannot be indexed, so the sums move through the loop's body instead.
    MOE_DEVICE void activate_situ()
    {
        constexpr int step = 8;
#pragma unroll 1
        for (int done = 0; done < half_sums; done += step) {
            float results[step];
#pragma unroll
            for (int i = 0; i < step; i++)
                results[i] = situ(args.glu, sums[0][0][i], sums[1][0][i]);
#pragma unroll
            for (int i = 0; i < half_sums; i++) {
                const int next = (i + step) % half_sums, token = next / own_outputs, at = next % own_outputs;
                sums[0][i / own_outputs][i % own_outputs] = next > i ? sums[0][token][at] : results[next % step];
                if (next > i)
                    sums[1][i / own_outputs][i % own_outputs] = sums[1][token][at];
            }
        }
    }

    MOE_DEVICE void activate(const job &j)
    {
        const bool gated = operands.epilogue == FP8_GATED;
        if (gated && args.plain_silu) {
#pragma unroll
            for (int i = 0; i < half_sums; i++) {
                float &gate = sums[0][i / own_outputs][i % own_outputs];
                gate = times_sigmoid(gate, gate) * sums[1][i / own_outputs][i % own_outputs];
            }
        } else if (args.glu.is_situ) {
            activate_situ();
        } else if (gated) {
#pragma unroll
            for (int i = 0; i < half_sums; i++)
                sums[0][i / own_outputs][i % own_outputs] =
                    glu_gate(args.glu, sums[0][i / own_outputs][i % own_outputs]) *
                    glu_up(args.glu, sums[1][i / own_outputs][i % own_outputs]);
        }
        uint32_t first = j.tile * (gated ? FP8_HALF_ROWS : PIPELINE_TILE_ROWS);
        const uint32_t end = min(first + PIPELINE_TILE_ROWS, args.activated.stride);
#pragma unroll 1
        for (; first < end; first += FP8_HALF_ROWS) {
            if (!gated) {
#pragma unroll
                for (int i = 0; i < half_sums; i++) {
                    float &v = sums[0][i / own_outputs][i % own_outputs];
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
            for (int i = 0; i < half_sums; i++)
                sums[0][i / own_outputs][i % own_outputs] = sums[1][i / own_outputs][i % own_outputs];
        }
    }

    MOE_DEVICE void finish(const job &j)
    {
        if (first_token() >= j.rows)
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
