#include "quant/stored.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "quant/dtype.h"
#include "quant/format.h"

#include <stdio.h>
#include <stdlib.h>

static int holds_integers(moe_dtype type, moe_dtype element)
{
    return type == MOE_INT8 || type == MOE_UINT8 || type == element || type == moe_unsigned_type(element);
}

static moe_status check_array(const moe_stored *stored, const moe_array *array, const char *field, int wanted,
                              int type_fits, moe_error *error)
{
    if (!wanted && array->data)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: has %s, but the config calls for none", stored->name, field);
    if (!wanted)
        return MOE_OK;
    if (!array->data)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: has no %s, which the config calls for", stored->name, field);
    if (!type_fits)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the %s of a matrix of %s cannot be stored as %s", stored->name,
                        field, moe_dtype_name(stored->view.format.element), moe_dtype_label(array->type));
    const char *flaw = moe_array_flaw(array);
    if (flaw)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the %s are %s with packing %d: %s", stored->name, field,
                        moe_dtype_name(array->type), (int)array->packing, flaw);
    return MOE_OK;
}

static moe_status check_arrays(const moe_stored *stored, int bias, moe_error *error)
{
    const moe_matrix *view = &stored->view;
    const moe_dtype element = view->format.element;
    const int zeros = (view->format.flags & MOE_FORMAT_ZERO_POINTS) != 0;
    const int codes_fit =
        moe_integer_bits(element) ? holds_integers(view->codes.type, element) : view->codes.type == element;
    MOE_TRY(check_array(stored, &view->codes, "codes", 1, codes_fit, error));
    MOE_TRY(check_array(stored, &view->scales, "scales", view->format.scale_type != MOE_DTYPE_NONE,
                        moe_is_scale_type(view->scales.type), error));
    MOE_TRY(check_array(stored, &view->zeros, "zero points", zeros, holds_integers(view->zeros.type, element), error));
    MOE_TRY(check_array(stored, &view->bias, "biases", bias, moe_is_float(view->bias.type), error));

    if (zeros && view->flags & MOE_MATRIX_ZEROS_MINUS_ONE && moe_array_word_bytes(&view->zeros) != 4)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: MOE_MATRIX_ZEROS_MINUS_ONE needs zero points in 32-bit words",
                        stored->name);
    if (view->group_map && !(view->format.flags & MOE_FORMAT_GROUP_MAP))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: has a group map, but the config calls for none", stored->name);
    return MOE_OK;
}

static moe_status check_scalars(const moe_stored *stored, moe_error *error)
{
    const moe_matrix *view = &stored->view;
    MOE_TRY(moe_check_flags(stored->name, view->flags, MOE_MATRIX_ZEROS_MINUS_ONE | MOE_MATRIX_ON_DEVICE, 0, error));
    if (view->first_row + (uint64_t)(view->rows - 1) * view->row_step >= MOE_WHOLE)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: first_row %u and row_step %u reach past row %u", stored->name,
                        view->first_row, view->row_step, MOE_WHOLE - 1);
    if (view->format.flags & MOE_FORMAT_GLOBAL_SCALE && !isfinite(view->global_scale))
        return moe_fail(error, MOE_ERROR_FORMAT, "%s: the global scale is %g; it must be finite", stored->name,
                        view->global_scale);
    if (view->format.flags & MOE_FORMAT_STATIC_INPUT && !isfinite(view->input_scale))
        return moe_fail(error, MOE_ERROR_FORMAT, "%s: the input scale is %g; it must be finite", stored->name,
                        view->input_scale);
    return MOE_OK;
}

/* Settles stored->format: the view's, or the config's if the view is to be quantized. */
static moe_status match_format(moe_stored *stored, const moe_expected *expected, moe_error *error)
{
    const moe_format *has = &stored->view.format;
    const moe_format *wants = expected->format;
    const char *difference = wants ? moe_format_difference(has, wants, expected->rows, expected->cols) : NULL;
    stored->format = *has;
    if (!difference)
        return MOE_OK;

    const int quantizable = moe_is_float(has->element) && has->element != wants->element;
    const int has_quantizer = !moe_is_block_type(wants->element);
    char has_text[MOE_FORMAT_TEXT_BYTES];
    char wants_text[MOE_FORMAT_TEXT_BYTES];
    moe_format_describe(has, has_text, sizeof has_text);
    moe_format_describe(wants, wants_text, sizeof wants_text);
    if (!quantizable || !expected->may_quantize)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: is %s, but the config says %s: they differ in %s%s",
                        stored->name, has_text, wants_text, difference,
                        quantizable && has_quantizer ? "; MOE_LAYER_QUANTIZE converts it at load" : "");
    if (!has_quantizer)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                        "%s: cannot be quantized to %s: block types are only read; llama-quantize writes them",
                        stored->name, wants_text);
    if (wants->flags & MOE_FORMAT_STATIC_INPUT)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                        "%s: cannot be quantized to %s: a static input scale takes calibration data", stored->name,
                        wants_text);
    stored->format = *wants;
    stored->quantizes = 1;
    return MOE_OK;
}

/* A counting sort. No group may outgrow its room, and the rooms add up to the columns, so each ends up full. */
static moe_status sort_columns(moe_stored *stored, uint32_t *filled, moe_error *error)
{
    const uint32_t cols = stored->view.cols;
    const uint32_t size = stored->format.block_cols;
    const uint32_t groups = moe_format_groups(&stored->format, cols);
    int plain = 1;
    for (uint32_t col = 0; col < cols; col++) {
        int32_t group = 0;
        memcpy(&group, (const char *)stored->view.group_map + col * sizeof group, sizeof group);
        if ((uint32_t)group >= groups)
            return moe_fail(error, MOE_ERROR_FORMAT,
                            "%s: the group map puts column %u in group %d; there are %u groups", stored->name, col,
                            group, groups);
        const uint32_t place = (uint32_t)group * size + filled[group];
        if (filled[group] == size || place == cols)
            return moe_fail(error, MOE_ERROR_FORMAT,
                            "%s: the group map is irregular: group %d has more than its %u columns", stored->name,
                            group, filled[group]);
        filled[group]++;
        stored->order[place] = (int32_t)col;
        plain &= place == col;
    }
    if (plain) {
        free(stored->order);
        stored->order = NULL;
    }
    return MOE_OK;
}

static moe_status find_order(moe_stored *stored, moe_error *error)
{
    uint32_t *filled = calloc(moe_ceil_div(stored->view.cols, stored->format.block_cols), sizeof *filled);
    stored->order = calloc(stored->view.cols, sizeof *stored->order);
    const moe_status status =
        filled && stored->order ? sort_columns(stored, filled, error) : moe_out_of_memory(error, "a column order");
    free(filled);
    return status;
}

moe_status moe_stored_open(moe_stored *stored, const moe_matrix *view, const moe_expected *expected,
                           const char *fallback_name, moe_error *error)
{
    *stored = (moe_stored){.view = *view, .global_scale = 1, .global_divisor = 1};
    stored->view.row_step = MOE_MAX(view->row_step, 1);
    const char *name = view->name ? view->name : fallback_name;
    memcpy(stored->name, name, strnlen(name, sizeof stored->name - 1));

    if (view->rows != expected->rows || view->cols != expected->cols)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: has %u rows and %u columns, but the config says %u and %u",
                        stored->name, view->rows, view->cols, expected->rows, expected->cols);
    MOE_TRY(moe_format_check(&view->format, view->cols, stored->name, error));
    MOE_TRY(match_format(stored, expected, error));
    MOE_TRY(check_arrays(stored, expected->bias, error));
    MOE_TRY(check_scalars(stored, error));
    if (view->format.flags & MOE_FORMAT_GLOBAL_SCALE)
        stored->global_scale = view->global_scale;
    return view->group_map ? find_order(stored, error) : MOE_OK;
}

void moe_stored_close(moe_stored *stored)
{
    free(stored->order);
    free(stored->block_ranges);
}

moe_region moe_stored_locate(const moe_stored *stored, const moe_region *region)
{
    moe_region located = *region;
    for (uint32_t r = 0; r < region->num_rows; r++)
        located.rows[r] = stored->view.first_row + region->rows[r] * stored->view.row_step;
    return located;
}
