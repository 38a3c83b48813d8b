/* Canonical rows from f32, f16 or bf16 weights, by round-to-nearest over each block's range.
 *
 * The results are those of the compressed-tensors library, which computes in the weights' own type. So each step here
 * is rounded where PyTorch would round it. A block is always judged whole, even where a rank reads part of it, so
 * shards agree with the whole. */
#include "base/error.h"
#include "base/numeric.h"
#include "quant/dtype.h"
#include "quant/stored.h"

#include <float.h>
#include <stdlib.h>

/* ---- Reading the weights ---- */

/* The rows of a region as stored, and room for one of them in f32 and as bytes. */
typedef struct weights {
    moe_dtype type;
    uint32_t cols;
    moe_rows raw;
    float *values;
    uint8_t *bytes;
} weights;

/* Free the result through its `values`. */
static moe_status fetch_weights(const moe_stored *stored, const moe_region *region, weights *fetched, moe_error *error)
{
    const moe_dtype type = stored->view.codes.type;
    const size_t stride = moe_row_bytes(type, region->cols);
    float *values = malloc(region->cols * (sizeof(float) + 1) + region->num_rows * stride);
    if (!values)
        return moe_out_of_memory(error, "a band of weights");
    const moe_rows raw = {(uint8_t *)(values + region->cols), stride};
    *fetched = (weights){type, region->cols, raw, values, moe_row(raw, region->num_rows)};
    const moe_region source = moe_stored_locate(stored, region);
    moe_array_copy(&stored->view.codes, &source, 0, raw);
    return MOE_OK;
}

static void decode_row(const weights *fetched, uint32_t row)
{
    moe_decode_floats(fetched->values, fetched->type, moe_row(fetched->raw, row), fetched->cols);
}

/* Widens a range to take in some values. It compares bits, which vectorizes and ranks a NaN above infinity. */
static moe_range widen_range(moe_range range, const float *values, size_t count)
{
    int32_t high = (int32_t)moe_f32_bits(range.high);
    int32_t low = (int32_t)moe_f32_bits(fabsf(range.low));
    for (size_t i = 0; i < count; i++) {
        const int32_t bits = (int32_t)moe_f32_bits(values[i]);
        const int32_t negated = bits ^ INT32_MIN;
        high = MOE_MAX(high, bits);
        low = MOE_MAX(low, negated);
    }
    return (moe_range){-moe_f32_from_bits((uint32_t)low), moe_f32_from_bits((uint32_t)high)};
}

static moe_status check_range(const moe_stored *stored, moe_range range, uint32_t row, moe_error *error)
{
    if (isfinite(range.low) && isfinite(range.high))
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_FORMAT, "%s: row %u holds %g; only finite weights can be quantized", stored->name,
                    row, isfinite(range.low) ? range.high : range.low);
}

/* The whole blocks around a slice of an axis of `size`. */
static moe_slice whole_blocks(moe_slice slice, uint32_t block, uint32_t size)
{
    const uint32_t first = slice.first / block * block;
    const uint64_t end = moe_round_up((uint64_t)slice.first + slice.count, block);
    return (moe_slice){first, (uint32_t)MOE_MIN(end, size) - first};
}

/* ---- The survey ---- */

/* Finds the range of each block of `shape` that meets the rows and columns. `ranges` covers the matrix. */
static moe_status find_ranges(const moe_stored *stored, const moe_format *shape, moe_slice rows, moe_slice cols,
                              moe_range *ranges, moe_error *error)
{
    const uint32_t groups = moe_format_groups(shape, stored->view.cols);
    rows = whole_blocks(rows, shape->block_rows, stored->view.rows);
    cols = whole_blocks(cols, shape->block_cols, stored->view.cols);

    moe_status status = MOE_OK;
    for (uint32_t done = 0; done < rows.count && status == MOE_OK; done += MOE_REGION_ROWS) {
        moe_region region = {
            .num_rows = MOE_MIN(rows.count - done, MOE_REGION_ROWS), .first_col = cols.first, .cols = cols.count};
        for (uint32_t r = 0; r < region.num_rows; r++)
            region.rows[r] = rows.first + done + r;
        weights fetched;
        MOE_TRY(fetch_weights(stored, &region, &fetched, error));
        for (uint32_t r = 0; r < region.num_rows && status == MOE_OK; r++) {
            moe_range *range =
                &ranges[(size_t)(region.rows[r] / shape->block_rows) * groups + cols.first / shape->block_cols];
            decode_row(&fetched, r);
            for (uint32_t col = 0; col < cols.count && status == MOE_OK; col += shape->block_cols, range++) {
                *range = widen_range(*range, fetched.values + col, MOE_MIN(cols.count - col, shape->block_cols));
                status = check_range(stored, *range, region.rows[r], error);
            }
        }
        free(fetched.values);
    }
    return status;
}

static float largest_magnitude(moe_range range)
{
    return MOE_MAX(-range.low, range.high);
}

/* Half the span of the codes. */
static float largest_code(moe_dtype element)
{
    if (moe_integer_bits(element))
        return (float)moe_zero_code(element) - 0.5F;
    return element == MOE_FP8_E4M3 ? MOE_FP8_E4M3_MAX : MOE_FP4_E2M1_MAX;
}

/* The global scale brings the largest block scale to the top of FP8's range. */
static moe_status find_global_scale(moe_stored *stored, moe_error *error)
{
    const moe_format tensor = {.block_rows = MOE_WHOLE, .block_cols = MOE_WHOLE};
    const moe_slice any = {0, 1};
    moe_range range = {0, 0};
    MOE_TRY(find_ranges(stored, &tensor, any, any, &range, error));

    /* PyTorch divides a number by a tensor by multiplying with its reciprocal. The product overflows f16 for ordinary
     * weights; the library then settles for 1, which pushes their scales below FP8's normal range. We keep f32. */
    const moe_dtype type = stored->view.codes.type;
    const float top = MOE_FP8_E4M3_MAX * largest_code(stored->format.element);
    float divisor = moe_round_to(type, moe_round_to(type, 1 / largest_magnitude(range)) * top);
    if (!isfinite(divisor))
        divisor = top / largest_magnitude(range);
    stored->global_divisor = isfinite(divisor) ? divisor : 1;
    stored->global_scale = 1 / stored->global_divisor;
    return MOE_OK;
}

moe_status moe_stored_survey(moe_stored *stored, moe_slice rows, moe_slice cols, moe_error *error)
{
    const moe_format *format = &stored->format;
    if (!stored->quantizes)
        return MOE_OK;
    if (format->flags & MOE_FORMAT_GLOBAL_SCALE)
        MOE_TRY(find_global_scale(stored, error));
    if (format->block_rows <= 1)
        return MOE_OK;

    const size_t blocks =
        moe_ceil_div(stored->view.rows, format->block_rows) * moe_ceil_div(stored->view.cols, format->block_cols);
    stored->block_ranges = calloc(blocks, sizeof *stored->block_ranges);
    if (!stored->block_ranges)
        return moe_out_of_memory(error, "the ranges of a matrix's blocks");
    return find_ranges(stored, format, rows, cols, stored->block_ranges, error);
}

/* ---- Scales ---- */

typedef struct block_scale {
    float scale;
    float zero; /* without the offset of canonical codes */
} block_scale;

/* The type that quotients are rounded to: the weights', unless the scales bring a wider one. */
static moe_dtype quotient_type(const moe_stored *stored)
{
    const moe_dtype type = stored->view.codes.type;
    const moe_dtype scales = stored->format.scale_type;
    const int scales_are_alike = scales == type || scales == MOE_F32;
    return scales_are_alike && !(stored->format.flags & MOE_FORMAT_GLOBAL_SCALE) ? type : MOE_F32;
}

/* The MX rule: the largest magnitude's exponent, counting 1.75 and more as 2, less that of the largest code. */
static float power_of_two_scale(float largest, moe_dtype element)
{
    const int32_t exponent = (int32_t)((moe_f32_bits(largest) + 0x200000) >> 23) - ilogbf(largest_code(element));
    return moe_e8m0_decode((uint8_t)MOE_MAX(exponent, 0));
}

/* What stands in for a scale of 0: the type's epsilon. */
static float least_scale(moe_dtype type)
{
    switch (type) {
    case MOE_F16:
        return 0x1p-10F;
    case MOE_BF16:
        return 0x1p-7F;
    case MOE_FP8_E4M3:
        return 0x1p-3F;
    default:
        return FLT_EPSILON;
    }
}

static block_scale choose_scale(const moe_stored *stored, moe_range range)
{
    const moe_format *format = &stored->format;
    const moe_dtype type = stored->view.codes.type;
    const int asymmetric = (format->flags & MOE_FORMAT_ZERO_POINTS) != 0;
    const float half_span = asymmetric ? moe_round_to(type, range.high / 2 - range.low / 2) : largest_magnitude(range);

    block_scale chosen = {0, 0};
    if (format->scale_type == MOE_E8M0) {
        chosen.scale = power_of_two_scale(half_span * stored->global_divisor, format->element);
    } else {
        const float scale = moe_round_to(type, half_span / largest_code(format->element));
        chosen.scale = moe_round_to(format->scale_type, scale * stored->global_divisor);
        if (scale * stored->global_divisor > 1.25F * chosen.scale && chosen.scale >= MOE_FP8_E4M3_MAX)
            chosen.scale = INFINITY; /* FP8 saturates where the other types overflow */
        if (chosen.scale == 0)
            chosen.scale = least_scale(format->scale_type == MOE_F32 ? type : format->scale_type);
    }
    if (asymmetric) {
        const moe_dtype work = quotient_type(stored);
        const float least = -(float)moe_zero_code(format->element);
        const float zero = least - moe_round_to(work, range.low / (chosen.scale / stored->global_divisor));
        chosen.zero = nearbyintf(fminf(moe_round_to(work, zero), -least - 1));
    }
    return chosen;
}

/* ---- Codes ---- */

/* Each step has a loop of its own, without branches, so that the compiler vectorizes it. */
static void round_all(moe_dtype type, float *values, size_t count)
{
    for (size_t i = 0; type == MOE_BF16 && i < count; i++)
        values[i] = moe_bf16_decode(moe_bf16_encode(values[i]));
    for (size_t i = 0; type == MOE_F16 && i < count; i++)
        values[i] = moe_f16_decode(moe_f16_encode(values[i]));
}

static void divide_block(const moe_stored *stored, block_scale chosen, float *values, size_t count)
{
    const float quotient = chosen.scale / stored->global_divisor;
    const float divisor = quotient > 0 ? quotient : 1; /* a host may have the CPU flush 2^-127 to 0 */
    for (size_t i = 0; i < count; i++)
        values[i] /= divisor;
    if (chosen.zero == 0)
        return;
    round_all(quotient_type(stored), values, count);
    for (size_t i = 0; i < count; i++)
        values[i] += chosen.zero;
}

static void encode_integers(uint8_t *restrict codes, const float *restrict values, size_t count, int32_t offset)
{
    /* At this magnitude the last place of an f32 is 1, so adding it rounds, and the low bits are the integer. */
    const float aligner = 0x1.8p23F;
    for (size_t i = 0; i < count; i++) {
        const int32_t code = (int32_t)(moe_f32_bits(values[i] + aligner) - moe_f32_bits(aligner)) + offset;
        const int32_t above = MOE_MAX(code, 0);
        codes[i] = (uint8_t)MOE_MIN(above, 2 * offset - 1);
    }
}

static void encode_fp4(uint8_t *restrict codes, const float *restrict values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        codes[i] = moe_fp4_e2m1_encode(values[i] + 0.0F); /* the sum turns -0 into 0 */
}

static void encode_quotients(moe_dtype element, const float *values, size_t count, uint8_t *scratch, uint8_t *codes)
{
    uint8_t *bytes = moe_dtype_bits(element) < 8 ? scratch : codes;
    if (moe_integer_bits(element))
        encode_integers(bytes, values, count, moe_zero_code(element));
    else if (element == MOE_FP4_E2M1)
        encode_fp4(bytes, values, count);
    else
        moe_encode_floats(element, bytes, values, count);
    if (bytes != codes)
        moe_pack_codes(codes, bytes, count, moe_dtype_bits(element));
}

/* `fetched` holds the whole groups around the region. */
static moe_status quantize_row(const moe_stored *stored, const moe_region *region, uint32_t r, const weights *fetched,
                               moe_canonical to, moe_error *error)
{
    const moe_format *format = &stored->format;
    const moe_slice groups = moe_groups_touched(format, region->first_col, region->cols);
    const size_t first_block =
        (size_t)(region->rows[r] / format->block_rows) * moe_format_groups(format, stored->view.cols) + groups.first;

    for (size_t g = 0; g < groups.count; g++) {
        float *values = fetched->values + g * format->block_cols;
        const size_t count = MOE_MIN(fetched->cols - g * format->block_cols, format->block_cols);
        const moe_range range = stored->block_ranges ? stored->block_ranges[first_block + g]
                                                     : widen_range((moe_range){0, 0}, values, count);
        MOE_TRY(check_range(stored, range, region->rows[r], error));
        const block_scale chosen = choose_scale(stored, range);
        if (!isfinite(chosen.scale))
            return moe_fail(error, MOE_ERROR_FORMAT, "%s: row %u holds %g, whose scale is too large for %s",
                            stored->name, region->rows[r], largest_magnitude(range),
                            moe_dtype_name(format->scale_type));
        if (to.scales)
            to.scales[(size_t)r * groups.count + g] = chosen.scale;
        if (to.zeros)
            to.zeros[(size_t)r * groups.count + g] = (uint8_t)((int)chosen.zero + moe_zero_code(format->element));
        if (to.codes.data)
            divide_block(stored, chosen, values, count);
    }
    if (to.codes.data) {
        float *quotients = fetched->values + region->first_col % format->block_cols;
        round_all(quotient_type(stored), quotients, region->cols);
        encode_quotients(format->element, quotients, region->cols, fetched->bytes, moe_row(to.codes, r));
    }
    return MOE_OK;
}

/* From one floating-point type to another. */
static moe_status convert_row(const moe_stored *stored, uint32_t row, const weights *fetched, uint8_t *codes,
                              moe_error *error)
{
    const moe_dtype element = stored->format.element;
    const moe_range range = widen_range((moe_range){0, 0}, fetched->values, fetched->cols);
    MOE_TRY(check_range(stored, range, row, error));
    if (!isfinite(moe_round_to(element, largest_magnitude(range))))
        return moe_fail(error, MOE_ERROR_FORMAT, "%s: row %u has a weight of magnitude %g, which is too large for %s",
                        stored->name, row, largest_magnitude(range), moe_dtype_name(element));
    moe_encode_floats(element, codes, fetched->values, fetched->cols);
    return MOE_OK;
}

moe_status moe_quantize(const moe_stored *stored, const moe_region *region, moe_canonical to, moe_error *error)
{
    const uint32_t block_cols = stored->format.block_cols;
    const moe_slice cols =
        whole_blocks((moe_slice){region->first_col, region->cols}, MOE_MAX(block_cols, 1), stored->view.cols);
    moe_region around = *region;
    around.first_col = cols.first;
    around.cols = cols.count;
    weights fetched;
    MOE_TRY(fetch_weights(stored, &around, &fetched, error));

    moe_status status = MOE_OK;
    for (uint32_t r = 0; r < region->num_rows && status == MOE_OK; r++) {
        decode_row(&fetched, r);
        if (block_cols)
            status = quantize_row(stored, region, r, &fetched, to, error);
        else if (to.codes.data)
            status = convert_row(stored, region->rows[r], &fetched, moe_row(to.codes, r), error);
    }
    free(fetched.values);
    return status;
}
