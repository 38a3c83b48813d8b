/* A matrix as a plugin sees it: part of a stored one, perhaps with its rows reordered, padded with zeros. */
#ifndef MOE_QUANT_WINDOW_H
#define MOE_QUANT_WINDOW_H

#include "moe/plugin.h"
#include "quant/stored.h"

typedef struct moe_window {
    const moe_stored *stored; /* NULL if all is padding */
    /* The stored format, but for block_cols: each of these groups lies within one stored group. */
    const moe_format *format;
    uint32_t rows; /* with the padding, which comes last */
    uint32_t cols;
    moe_slice stored_rows;
    moe_slice stored_cols;    /* in group order */
    const int32_t *row_order; /* if not NULL, stored_rows indexes this list of rows */
    const int32_t *col_order; /* what the plugin is told: NULL where the core has made up for the stored order */
    int adds_bias;
} moe_window;

/* All of a stored matrix, with its bias. */
static inline moe_window moe_window_whole(const moe_stored *stored)
{
    const uint32_t rows = stored->view.rows, cols = stored->view.cols;
    return (moe_window){stored, &stored->format, rows, cols, {0, rows}, {0, cols}, NULL, stored->order, 1};
}

/* These do what the entries of moe_host promise. `band` is of full size. */
moe_status moe_window_band(const moe_window *window, moe_band *band, moe_error *error);
moe_status moe_window_values(const moe_window *window, uint32_t first_row, uint32_t rows, float *values,
                             moe_error *error);
void moe_window_bias(const moe_window *window, uint32_t first_row, uint32_t rows, float *bias);
int moe_window_shares_scales(const moe_window *window, uint32_t rows);

/* The two numbers that a band is given. */
void moe_window_scalars(const moe_window *window, float *global_scale, float *input_scale);

#endif
