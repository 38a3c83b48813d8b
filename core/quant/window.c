#include "quant/window.h"

#include "base/code_books.h"
#include "base/error.h"
#include "base/numeric.h"
#include "quant/dtype.h"

#include <inttypes.h>
#include <stdlib.h>

/* Up to a region's worth of the window's rows from `first_row` on, and short of `end_row`. None is padding. */
static moe_region region_from(const moe_window *window, uint32_t first_row, uint32_t end_row)
{
    moe_region region = {.num_rows = MOE_MIN(end_row - first_row, MOE_REGION_ROWS),
                         .first_col = window->stored_cols.first,
                         .cols = window->stored_cols.count};
    for (uint32_t r = 0; r < region.num_rows; r++) {
        const uint32_t row = window->stored_rows.first + first_row + r;
        region.rows[r] = window->row_order ? (uint32_t)window->row_order[row] : row;
    }
    return region;
}

static moe_status read_region(const moe_stored *stored, const moe_region *region, moe_canonical to, moe_error *error)
{
    return stored->quantizes ? moe_quantize(stored, region, to, error) : moe_unpack(stored, region, to, error);
}

/* For a window that cuts groups or pads them: reads the stored groups' scales, and repeats them for its own. */
static moe_status read_regrouped(const moe_window *window, const moe_region *region, moe_canonical to, moe_error *error)
{
    const moe_format *stored_format = &window->stored->format;
    const moe_slice touched = moe_groups_touched(stored_format, region->first_col, region->cols);
    const size_t count = (size_t)MOE_REGION_ROWS * touched.count;
    float *scales = calloc(count, sizeof(float) + 1);
    if (!scales)
        return moe_out_of_memory(error, "a band of scales");
    uint8_t *zeros = (uint8_t *)(scales + count);
    const moe_status status =
        read_region(window->stored, region, (moe_canonical){to.codes, scales, to.zeros ? zeros : NULL}, error);

    const size_t groups = moe_format_groups(window->format, window->cols);
    for (uint32_t g = 0; status == MOE_OK && g < moe_format_groups(window->format, region->cols); g++) {
        const size_t from =
            (region->first_col + g * window->format->block_cols) / stored_format->block_cols - touched.first;
        for (size_t r = 0; to.scales && r < region->num_rows; r++)
            to.scales[r * groups + g] = scales[r * touched.count + from];
        for (size_t r = 0; to.zeros && r < region->num_rows; r++)
            to.zeros[r * groups + g] = zeros[r * touched.count + from];
    }
    free(scales);
    return status;
}

static int keeps_groups(const moe_window *window)
{
    const moe_format *stored_format = &window->stored->format;
    const moe_slice cols = window->stored_cols;
    const uint32_t groups = moe_format_groups(window->format, window->cols);
    return groups == moe_groups_touched(stored_format, cols.first, cols.count).count &&
           (groups <= 1 || window->format->block_cols == stored_format->block_cols);
}

/* Fills a row from column `from` on with the code of zero. In the rest of a stored group that has a zero point this is
 * not a weight of 0, which does no harm: a padded column meets the output of a padded row, and that is 0. */
static void pad_row(const moe_window *window, moe_canonical row, uint32_t from)
{
    const moe_dtype element = window->format->element;
    const uint8_t zero = moe_zero_code(element);
    const uint32_t bits = moe_integer_bits(element);
    uint8_t *codes = row.codes.data;
    if (codes) {
        const size_t first_byte = moe_row_bytes(element, from);
        memset(codes + first_byte, 0, moe_row_bytes(element, window->cols) - first_byte);
        /* An integer's zero is its top bit. */
        for (size_t top = (size_t)(from + 1) * bits; bits && top <= (size_t)window->cols * bits; top += bits)
            codes[(top - 1) / 8] |= (uint8_t)(1U << (top - 1) % 8);
    }
    const uint32_t groups = moe_format_groups(window->format, window->cols);
    for (uint32_t g = moe_format_groups(window->format, from); g < groups; g++) {
        if (row.scales)
            row.scales[g] = 1;
        if (row.zeros)
            row.zeros[g] = zero;
    }
}

/* The band's buffers from its row `index` on, without those that the format does not have. */
static moe_canonical band_from(const moe_window *window, const moe_band *band, size_t index)
{
    const size_t groups = moe_format_groups(window->format, window->cols);
    uint8_t *codes = band->codes;
    return (moe_canonical){{codes ? codes + index * band->codes_stride_bytes : NULL, band->codes_stride_bytes},
                           band->scales && groups ? band->scales + index * groups : NULL,
                           band->zeros && moe_integer_bits(window->format->element) ? band->zeros + index * groups
                                                                                    : NULL};
}

static moe_status check_rows(const moe_window *window, uint32_t first_row, uint32_t rows, moe_error *error)
{
    if ((uint64_t)first_row + rows <= window->rows)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin asked for %u rows from row %u of a matrix of %u", rows,
                    first_row, window->rows);
}

moe_status moe_window_band(const moe_window *window, moe_band *band, moe_error *error)
{
    const moe_stored *stored = window->stored;
    const size_t row_bytes = moe_row_bytes(window->format->element, window->cols);
    MOE_TRY(check_rows(window, band->first_row, band->rows, error));
    if (band->codes && band->rows > 1 && band->codes_stride_bytes < row_bytes)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin's codes_stride_bytes is %" PRIu64 ", but a row has %zu",
                        band->codes_stride_bytes, row_bytes);
    moe_window_scalars(window, &band->global_scale, &band->input_scale);
    if (band->bias)
        moe_window_bias(window, band->first_row, band->rows, band->bias);

    const uint32_t end = band->first_row + band->rows;
    const uint32_t stored_end = MOE_MIN(end, window->stored_rows.count);
    for (uint32_t row = band->first_row; stored && row < stored_end; row += MOE_REGION_ROWS) {
        const moe_region region = region_from(window, row, stored_end);
        const moe_canonical to = band_from(window, band, row - band->first_row);
        MOE_TRY(keeps_groups(window) ? read_region(stored, &region, to, error)
                                     : read_regrouped(window, &region, to, error));
    }
    for (uint32_t row = band->first_row; row < end; row++) {
        const uint32_t filled = row < stored_end ? window->stored_cols.count : 0;
        if (filled < window->cols)
            pad_row(window, band_from(window, band, row - band->first_row), filled);
    }
    return MOE_OK;
}

static void decode_row(const moe_window *window, moe_canonical row, float global_scale, float *values)
{
    const moe_format *format = window->format;
    const uint32_t bits = moe_integer_bits(format->element);
    if (moe_is_block_type(format->element)) {
        moe_block_values(format->element, row.codes.data, window->cols, values);
        for (uint32_t col = 0; col < window->cols; col++)
            values[col] *= global_scale;
        return;
    }
    if (!row.scales) {
        moe_decode_floats(values, format->element, row.codes.data, window->cols);
        return;
    }
    for (uint32_t first = 0, g = 0; first < window->cols; first += format->block_cols, g++) {
        const float zero = row.zeros ? (float)row.zeros[g] : 0;
        const uint32_t end = MOE_MIN(first + format->block_cols, window->cols);
        for (uint32_t col = first; col < end; col++) {
            const float code = bits ? (float)moe_code_at(row.codes.data, bits, col)
                                    : moe_decode_code(format->element, row.codes.data, col);
            values[window->col_order ? (uint32_t)window->col_order[col] : col] =
                (code - zero) * row.scales[g] * global_scale;
        }
    }
}

moe_status moe_window_values(const moe_window *window, uint32_t first_row, uint32_t rows, float *values,
                             moe_error *error)
{
    MOE_TRY(check_rows(window, first_row, rows, error));
    const size_t stride = moe_row_bytes(window->format->element, window->cols);
    if (!rows || !stride)
        return MOE_OK;
    const size_t step = MOE_MIN(rows, MOE_REGION_ROWS);
    const size_t blocks = step * moe_format_groups(window->format, window->cols);
    float *scales = calloc(blocks * (sizeof(float) + 1) + step * stride, 1);
    if (!scales)
        return moe_out_of_memory(error, "a band of values");
    uint8_t *zeros = (uint8_t *)(scales + blocks);
    moe_band band =
        MOE_INIT(moe_band, .codes = zeros + blocks, .codes_stride_bytes = stride, .scales = scales, .zeros = zeros);

    moe_status status = MOE_OK;
    for (uint32_t done = 0; done < rows && status == MOE_OK; done += band.rows) {
        band.first_row = first_row + done;
        band.rows = MOE_MIN(rows - done, MOE_REGION_ROWS);
        status = moe_window_band(window, &band, error);
        for (size_t r = 0; status == MOE_OK && r < band.rows; r++)
            decode_row(window, band_from(window, &band, r), band.global_scale, values + (done + r) * window->cols);
    }
    free(scales);
    return status;
}

void moe_window_bias(const moe_window *window, uint32_t first_row, uint32_t rows, float *bias)
{
    memset(bias, 0, rows * sizeof *bias);
    if (!window->stored || !window->stored->view.bias.data || !window->adds_bias)
        return;
    const moe_array *array = &window->stored->view.bias;
    const uint32_t end = MOE_MIN(first_row + rows, window->stored_rows.count);
    for (uint32_t row = first_row; row < end; row += MOE_REGION_ROWS) {
        moe_region region = region_from(window, row, end);
        region.first_col = 0;
        region.cols = 1;
        region = moe_stored_locate(window->stored, &region);
        uint8_t fields[MOE_REGION_ROWS * sizeof(float)];
        moe_array_copy(array, &region, 0, (moe_rows){fields, moe_row_bytes(array->type, 1)});
        moe_decode_floats(bias + (row - first_row), array->type, fields, region.num_rows);
    }
}

int moe_window_shares_scales(const moe_window *window, uint32_t rows)
{
    const moe_stored *stored = window->stored;
    if (!stored || !stored->format.block_rows)
        return 1;
    /* Blocks that are made at load count the view's own rows. */
    const uint64_t offset = stored->quantizes ? 0 : stored->view.first_row;
    const uint64_t step = stored->quantizes ? 1 : stored->view.row_step;
    const moe_slice all = window->row_order ? (moe_slice){0, stored->view.rows} : window->stored_rows;
    const uint32_t run = window->row_order ? all.count : rows;
    for (uint32_t first = 0; first < all.count; first += run) {
        const uint32_t last = MOE_MIN(first + run, all.count) - 1;
        if ((offset + (all.first + first) * step) / stored->format.block_rows !=
            (offset + (all.first + last) * step) / stored->format.block_rows)
            return 0;
    }
    return 1;
}

void moe_window_scalars(const moe_window *window, float *global_scale, float *input_scale)
{
    const moe_stored *stored = window->stored;
    *global_scale = stored ? stored->global_scale : 1;
    *input_scale = stored && stored->format.flags & MOE_FORMAT_STATIC_INPUT ? stored->view.input_scale : 1;
}
