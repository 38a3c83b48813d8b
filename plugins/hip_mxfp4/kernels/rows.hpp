// The kernels that stream over rows of activations. Grid: rows by runs of columns.
#pragma once

#include "kernels/schedule.hpp"

DEVICE u32 own_first_col(u32 cols_per_thread)
{
    return (group_y() * ROCM_THREADS + thread_index()) * cols_per_thread;
}

// Term `term` of an f32 as a sum of bf16 values, largest first.
DEVICE u16 bf16_term(float value, u32 term)
{
    for (u32 done = 0; done < term; done++)
        value -= widen(MOE_BF16, narrow_bf16(value));
    return narrow_bf16(value);
}

// Copies rows into the form that the GEMMs read: 16 bits, and filled up with zeros. Each step of an f32 row becomes
// three steps of bf16, which all meet the same weights.
DEVICE void pad(const rocm_copy_params &params)
{
    const rocm_rows &from = params.from;
    const u32 col = own_first_col(ROCM_COPY_COLS);
    if (col >= params.to.cols)
        return;
    const u32 step = col / ROCM_STEP_COLS;
    const u32 first = from.type == MOE_F32 ? step / ROCM_F32_TERMS * ROCM_STEP_COLS + col % ROCM_STEP_COLS : col;
    u32x4 codes = {};
    UNROLL
    for (u32 i = 0; i < ROCM_COPY_COLS; i++) {
        if (first + i >= from.cols)
            break;
        const u32 code = from.type == MOE_F32
                             ? bf16_term(load(element_at<float>(from, group_x(), first + i)), step % ROCM_F32_TERMS)
                             : load(element_at<u16>(from, group_x(), first + i));
        codes[i / 2] |= code << i % 2 * 16;
    }
    store(element_at<u16, u32x4>(params.to, group_x(), col), codes);
}

#if GCN_CDNA4

// The E8M0 scale of a block, by the rule that Quark calls "even": the largest magnitude is rounded to one bit of
// mantissa, and then lands on 4 or 6. A block with an infinity or a NaN gets the NaN scale.
DEVICE u32 block_scale(u32 largest_bits)
{
    return largest_bits >= 0x7f800000 ? 0xff : greater((largest_bits + 0x200000) >> 23, 3U) - 2;
}

// From 16-bit rows to MXFP4 rows of whole steps. Four neighbouring lanes share a block.
DEVICE void quantize(const rocm_copy_params &params)
{
    const u32 col = own_first_col(ROCM_COPY_COLS);
    const u32x4 raw = col < params.from.cols ? load(element_at<u16, u32x4>(params.from, group_x(), col)) : u32x4{};
    const f32x4 low = widen4(params.from.type, u32x2{raw[0], raw[1]});
    const f32x4 high = widen4(params.from.type, u32x2{raw[2], raw[3]});

    u32 largest = 0; // as bits, which order magnitudes and put NaN on top
    UNROLL
    for (u32 i = 0; i < 4; i++)
        largest = greater(largest, greater(bit_cast<u32x4>(low)[i] << 1, bit_cast<u32x4>(high)[i] << 1) >> 1);
    const u32 exponent = block_scale(reduce_quad(largest, [](u32 a, u32 b) { return greater(a, b); }));
    if (col >= params.to.cols)
        return;

    const float scale = bit_cast<float>(exponent << 23);
    u32 codes = pair_to_fp4<0>(0, low[0], low[1], scale);
    codes = pair_to_fp4<1>(codes, low[2], low[3], scale);
    codes = pair_to_fp4<2>(codes, high[0], high[1], scale);
    codes = pair_to_fp4<3>(codes, high[2], high[3], scale);
    const u64 position = u64{group_x()} * params.to.cols + col;
    store(static_cast<u32 *>(params.to.data) + position / ROCM_COPY_COLS, codes);
    if (col % ROCM_BLOCK_COLS == 0)
        store<u8>(params.to.scales + position / ROCM_BLOCK_COLS, exponent);
}

#endif

DEVICE float output_weight(const rocm_picks &picks, u32 token, u32 slot)
{
    if (slot >= picks.top_k)
        return picks.shared_weights ? load(picks.shared_weights + token) : 1.0F;
    return picks.weight_on_input ? 1.0F : load(picks.weights + token * picks.top_k + slot);
}

// Adds up to 64 of a token's slots, in order. Lane l looks up slot `first` + l. Rows are loaded in batches without
// waiting to learn which slots were skipped; what such a row holds is arbitrary, and is dropped.
template <moe_dtype Type>
DEVICE f32x4 add_slots(const rocm_sum_params &params, u32 first, u32 col, f32x4 total)
{
    constexpr u32 batch = 8;
    const rocm_picks &picks = params.picks;
    const u32 token = group_x();
    const u32 count = lesser<u32>(picks.slots - first, ROCM_LANES);
    const u32 slot = first + lesser(lane_index(), count - 1);
    const u32 weight = bit_cast<u32>(output_weight(picks, token, slot));
    const u32 expert = expert_of(picks, token, slot);

    for (u32 done = 0; done < count; done += batch) {
        f32x4 values[batch];
        UNROLL
        for (u32 i = 0; i < batch; i++) {
            const u32 pair = token * picks.slots + first + lesser(done + i, count - 1);
            values[i] = load4(Type, params.partials, pair, col);
        }
        schedule_fence();
        const u64 live = ballot(lane_index() < count && expert != no_expert) >> done;
        UNROLL
        for (u32 i = 0; i < batch; i++) {
            const f32x4 term = values[i] * bit_cast<float>(read_lane(weight, done + i));
            total += live >> i & 1 ? term : f32x4{};
        }
    }
    return total;
}

DEVICE void write_element(const rocm_sum_params &params, u32 col, float value)
{
    const rocm_rows &output = params.output;
    if (output.type == MOE_F32) {
        float *element = element_at<float>(output, group_x(), col);
        store(element, value + (params.accumulate ? load(element) : 0.0F));
    } else {
        u16 *element = element_at<u16>(output, group_x(), col);
        store(element, narrow(output.type, value + (params.accumulate ? widen(output.type, load(element)) : 0.0F)));
    }
}

DEVICE void weighted_sum(const rocm_sum_params &params)
{
    const rocm_rows &output = params.output;
    const u32 col = own_first_col(ROCM_SUM_COLS);
    const u32 readable = lesser<u32>(col, params.partials.cols - ROCM_SUM_COLS); // idle lanes stay for the ballots
    f32x4 total = {};
    for (u32 first = 0; first < params.picks.slots; first += ROCM_LANES)
        total = params.partials.type == MOE_F32 ? add_slots<MOE_F32>(params, first, readable, total)
                                                : add_slots<MOE_BF16>(params, first, readable, total);

    if (output.cols % ROCM_SUM_COLS == 0 && col < output.cols) {
        if (params.accumulate)
            total += load4(output.type, output, group_x(), col);
        store4(output, group_x(), col, total);
        return;
    }
    UNROLL
    for (u32 i = 0; i < ROCM_SUM_COLS; i++) {
        if (col + i < output.cols)
            write_element(params, col + i, total[i]);
    }
}
