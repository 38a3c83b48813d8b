#include "runtime/router_weights.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "quant/dtype.h"
#include "quant/window.h"
#include "runtime/download.h"

#include <inttypes.h>
#include <stdlib.h>

static moe_array array_of(const float *values, uint32_t cols)
{
    return (moe_array){values, (int64_t)(cols * sizeof *values), sizeof *values, MOE_F32, MOE_PACK_NONE};
}

/* `bias` may be NULL. */
static moe_status open_floats(moe_stored *stored, const char *name, const float *values, const float *bias,
                              uint32_t rows, uint32_t cols, moe_error *error)
{
    const moe_matrix view = MOE_INIT(moe_matrix, .rows = rows, .cols = cols, .format = {.element = MOE_F32},
                                     .codes = array_of(values, cols), .bias = array_of(bias, 1));
    return moe_stored_open(stored, &view, &(moe_expected){.rows = rows, .cols = cols, .bias = bias != NULL}, name,
                           error);
}

moe_status moe_fold_router_scales(moe_stored *router, const moe_stored *scales, float **values, moe_error *error)
{
    const uint32_t rows = router->view.rows, cols = router->view.cols;
    const size_t count = (size_t)rows * cols;
    float *matrix = *values = malloc((count + cols + rows) * sizeof *matrix);
    if (!matrix)
        return moe_out_of_memory(error, "the router's matrix");
    float *factors = matrix + count, *bias = router->view.bias.data ? factors + cols : NULL;
    const moe_window of_router = moe_window_whole(router), of_scales = moe_window_whole(scales);
    MOE_TRY(moe_window_values(&of_router, 0, rows, matrix, error));
    MOE_TRY(moe_window_values(&of_scales, 0, 1, factors, error));
    if (bias)
        moe_window_bias(&of_router, 0, rows, bias);
    for (size_t first = 0; first < count; first += cols) {
        for (uint32_t col = 0; col < cols; col++)
            matrix[first + col] *= factors[col];
    }

    moe_stored folded;
    const moe_status status = open_floats(&folded, router->name, matrix, bias, rows, cols, error);
    moe_stored_close(router);
    *router = folded;
    return status;
}

static moe_status check_table(const moe_matrix *view, const moe_route_config *route, moe_error *error)
{
    const moe_array *ids = &view->codes;
    MOE_TRY(moe_check_flags(view->name, view->flags, MOE_MATRIX_ON_DEVICE, 0, error));
    if (view->rows != route->router->vocab_size || view->cols != route->top_k)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: has %u rows and %u columns, but the config says %u and %u",
                        view->name, view->rows, view->cols, route->router->vocab_size, route->top_k);
    if (!ids->data || (ids->type != MOE_INT32 && ids->type != MOE_INT64) || ids->packing != MOE_PACK_NONE)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: its codes are %s; they must be int32 or int64, and not packed",
                        view->name, ids->data ? moe_dtype_label(ids->type) : "missing");
    if (memcmp(&view->format, &(moe_format){0}, sizeof view->format) != 0 || view->scales.data || view->zeros.data ||
        view->bias.data || view->group_map)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: a table of ids has codes alone, and no format", view->name);
    if (view->first_row + (uint64_t)(view->rows - 1) * view->row_step >= MOE_WHOLE)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: first_row %u and row_step %u reach past row %u", view->name,
                        view->first_row, view->row_step, MOE_WHOLE - 1);
    return MOE_OK;
}

static int64_t id_at(const moe_matrix *view, uint32_t row, uint32_t col)
{
    const moe_array *ids = &view->codes;
    const char *from = (const char *)ids->data + (view->first_row + row * view->row_step) * ids->row_stride_bytes +
                       col * ids->col_stride_bytes;
    int32_t narrow = 0;
    int64_t wide = 0;
    if (ids->type == MOE_INT32)
        memcpy(&narrow, from, sizeof narrow);
    else
        memcpy(&wide, from, sizeof wide);
    return narrow + wide;
}

static moe_status read_ids(const moe_matrix *view, uint32_t num_ids, float *values, moe_error *error)
{
    for (uint32_t row = 0; row < view->rows; row++) {
        for (uint32_t col = 0; col < view->cols; col++) {
            const int64_t id = id_at(view, row, col);
            if (id < 0 || id >= num_ids)
                return moe_fail(error, MOE_ERROR_FORMAT,
                                "%s: sends token %u to expert %" PRId64 "; it must be from 0 to %u", view->name, row,
                                id, num_ids - 1);
            *values++ = (float)id;
        }
    }
    return MOE_OK;
}

moe_status moe_open_token_table(moe_stored *table, const moe_matrix *view, const moe_route_config *route,
                                moe_device *device, float **values, moe_error *error)
{
    moe_matrix on_host = *view;
    on_host.row_step = MOE_MAX(view->row_step, 1);
    MOE_TRY(check_table(&on_host, route, error));
    *values = malloc((size_t)view->rows * view->cols * sizeof **values);
    if (!*values)
        return moe_out_of_memory(error, "the router's token table");

    void *copy = NULL;
    moe_status status =
        view->flags & MOE_MATRIX_ON_DEVICE ? moe_download_arrays(device, &on_host, &copy, error) : MOE_OK;
    if (status == MOE_OK)
        status = read_ids(&on_host, route->num_experts, *values, error);
    free(copy);
    return status == MOE_OK ? open_floats(table, view->name, *values, NULL, view->rows, view->cols, error) : status;
}
