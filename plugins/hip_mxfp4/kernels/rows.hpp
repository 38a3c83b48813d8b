// The kernels that stream over rows of activations. Grid: rows by runs of columns.
#pragma once

#include "kernels/quantize.hpp"
#include "kernels/schedule.hpp"

DEVICE u32 own_first_col(u32 cols_per_thread)
{
    return (group_y() * ROCM_THREADS + thread_index()) * cols_per_thread;
}

// Columns past the row's end are zero.
DEVICE Eight gather8(const rocm_rows &rows, u32 row, u32x4 low, u32x4 high)
{
    const auto one = [&](u32 col) {
        if (col >= rows.cols)
            return 0.0F;
        return rows.type == MOE_F32 ? load(element_at<float>(rows, row, col))
                                    : widen(rows.type, load(element_at<u16>(rows, row, col)));
    };
    return {f32x4{one(low[0]), one(low[1]), one(low[2]), one(low[3])},
            f32x4{one(high[0]), one(high[1]), one(high[2]), one(high[3])}};
}

// The row may have any length.
DEVICE Eight load8(const rocm_rows &rows, u32 col, u32 row = group_x())
{
    if (rows.cols % ROCM_COPY_COLS == 0 && col < rows.cols) {
        if (rows.type != MOE_F32)
            return widen8(rows.type, load(element_at<u16, u32x4>(rows, row, col)));
        return {load4(MOE_F32, rows, row, col), load4(MOE_F32, rows, row, col + 4)};
    }
    return gather8(rows, row, u32x4{0, 1, 2, 3} + col, u32x4{4, 5, 6, 7} + col);
}

// Of this workgroup's pair, in its expert's activation order.
DEVICE Eight load8_in_order(const rocm_copy_params &params, u32 col)
{
    const u32 expert = expert_of(params.routing, group_x());
    if (expert == no_expert)
        return {f32x4{}, f32x4{}};
    const auto *cols =
        reinterpret_cast<const u32x4 *>(params.columns + u64{expert} * (params.to.cols / params.terms) + col);
    return gather8(params.from, group_x() / params.pairs_per_row, load(cols), load(cols + 1));
}

// Copies rows into the form that the GEMMs read: 16 bits, and filled up with zeros. With several terms, largest first,
// each step of a row becomes that many steps, which all meet the same weights.
DEVICE void pad(const rocm_copy_params &params)
{
    const u32 col = own_first_col(ROCM_COPY_COLS);
    if (col >= params.to.cols)
        return;
    const u32 step = col / ROCM_STEP_COLS;
    const u32 first = step / params.terms * ROCM_STEP_COLS + col % ROCM_STEP_COLS;
    Eight rest = params.columns ? load8_in_order(params, first) : load8(params.from, first);
    for (u32 term = 0; term < step % params.terms; term++) {
        rest.low -= widen4(MOE_BF16, narrow4(MOE_BF16, rest.low));
        rest.high -= widen4(MOE_BF16, narrow4(MOE_BF16, rest.high));
    }
    const u32x2 low = narrow4(params.to.type, rest.low);
    const u32x2 high = narrow4(params.to.type, rest.high);
    store(element_at<u16, u32x4>(params.to, group_x(), col), u32x4{low[0], low[1], high[0], high[1]});
}

#if GCN_FP8

struct WaveMaxima {
    u32 of[ROCM_WAVES];
};

DEVICE u32 largest_of_row(const rocm_rows &rows, u32 row)
{
    WaveMaxima &maxima = fixed_lds<WaveMaxima>();
    u32 largest = 0;
    for (u32 col = thread_index() * ROCM_COPY_COLS; col < rows.cols; col += ROCM_THREADS * ROCM_COPY_COLS)
        largest = largest_bits(load8(rows, col, row), largest);
    largest = wave_max(largest);
    if (lane_index() == 0)
        maxima.of[thread_index() / ROCM_LANES] = largest;
    barrier();
    for (const u32 other : maxima.of)
        largest = greater(largest, other);
    return largest;
}

DEVICE u32 largest_of_group(u32 own, u32 group_cols)
{
    own = reduce_quad(own, [](u32 a, u32 b) { return greater(a, b); });
    if (group_cols >= 8 * ROCM_COPY_COLS)
        own = greater(own, dpp<dpp_mirror_8>(own));
    if (group_cols >= 16 * ROCM_COPY_COLS)
        own = greater(own, dpp<dpp_mirror_16>(own));
    return own;
}

// To FP8 rows of whole steps. Grid: rows. A workgroup takes a whole one, since that may have a single scale.
DEVICE void quantize_to_fp8(const rocm_copy_params &params)
{
    const rocm_fp8_rule &rule = params.fp8;
    const u32 row = group_x() / params.pairs_per_row;
    const u32 expert = rule.stored_scales ? expert_of(params.routing, group_x()) : 0;
    if (expert == no_expert)
        return;
    const float stored = rule.stored_scales ? load(rule.stored_scales + expert) : 0;
    const u32 of_row = rule.group_cols > ROCM_FP8_ROW_COLS ? largest_of_row(params.from, row) : 0;
    for (u32 first = 0; first < params.to.cols; first += ROCM_THREADS * ROCM_COPY_COLS) {
        const u32 col = first + thread_index() * ROCM_COPY_COLS;
        const Eight values = load8(params.from, col, row);
        const Fp8Scale scale(rule, stored, largest_of_group(largest_bits(values, of_row), rule.group_cols));
        if (col >= params.to.cols)
            continue;
        const u64 position = u64{group_x()} * params.to.cols + col;
        store(element_at<u8, u32x2>(params.to, group_x(), col), scale.quantize(values));
        if (rule.by_block && col % ROCM_BLOCK_COLS == 0)
            store<u8>(params.to.scales + position / ROCM_BLOCK_COLS, bit_cast<u32>(scale.factor()) >> 23);
        else if (!rule.by_block && col % ROCM_STEP_COLS == 0)
            store(reinterpret_cast<float *>(params.to.scales) + position / ROCM_STEP_COLS, scale.factor());
    }
}

#endif

#if GCN_CDNA4

// To MXFP4 rows of whole steps. Four neighbouring lanes share a block.
DEVICE void quantize_to_fp4(const rocm_copy_params &params)
{
    const u32 col = own_first_col(ROCM_COPY_COLS);
    const Eight values = load8(params.from, col);
    const u32 scale =
        block_scale(reduce_quad(largest_magnitude(values, 0), [](float a, float b) { return maximum(a, b); }));
    if (col >= params.to.cols)
        return;
    const u64 position = u64{group_x()} * params.to.cols + col;
    store(static_cast<u32 *>(params.to.data) + position / ROCM_COPY_COLS, quantize_fp4(values, scale));
    if (col % ROCM_BLOCK_COLS == 0)
        store<u8>(params.to.scales + position / ROCM_BLOCK_COLS, scale);
}

#endif

DEVICE float output_weight(const rocm_routing &routing, u32 token, u32 choice)
{
    if (choice >= routing.top_k)
        return routing.shared_weights ? load(routing.shared_weights + token) : 1.0F;
    return routing.weight_on_input ? 1.0F : load(routing.weights + token * routing.top_k + choice);
}

// Adds as many of a token's pairs as there are lanes, in order. Lane l looks up choice `first` + l. Rows are loaded in
// batches without waiting to learn which pairs were skipped; what such a row holds is arbitrary, and is dropped.
template <moe_dtype Type>
DEVICE f32x4 add_pairs(const rocm_sum_params &params, u32 first, u32 col, f32x4 total)
{
    constexpr u32 batch = 8;
    const rocm_routing &routing = params.routing;
    const u32 token = group_x();
    const u32 count = lesser<u32>(routing.per_token - first, ROCM_LANES);
    const u32 choice = first + lesser(lane_index(), count - 1);
    const u32 weight = bit_cast<u32>(output_weight(routing, token, choice));
    const u32 expert = expert_of(routing, token, choice);

    for (u32 done = 0; done < count; done += batch) {
        f32x4 values[batch];
        UNROLL
        for (u32 i = 0; i < batch; i++) {
            const u32 pair = token * routing.per_token + first + lesser(done + i, count - 1);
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
    for (u32 first = 0; first < params.routing.per_token; first += ROCM_LANES)
        total = params.partials.type == MOE_F32 ? add_pairs<MOE_F32>(params, first, readable, total)
                                                : add_pairs<MOE_BF16>(params, first, readable, total);
    // A NaN's sign depends on where the sort has put its row, which is chance.
    UNROLL
    for (u32 i = 0; i < ROCM_SUM_COLS; i++)
        total[i] = __builtin_isnan(total[i]) ? __builtin_nanf("") : total[i];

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
