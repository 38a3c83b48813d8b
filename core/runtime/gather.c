#include "runtime/gather.h"

#include "base/numeric.h"
#include "quant/dtype.h"

static void add(moe_gathers *gathers, moe_gather gather)
{
    ((moe_gather *)gathers->host)[gathers->count++] = gather;
}

/* Returns where it will be on the device. NULL stands for 0, 1, 2 and so on. */
static const void *add_table(moe_gathers *gathers, const void *words, uint32_t count)
{
    int32_t *table = (int32_t *)(gathers->host + gathers->table_end);
    if (words)
        memcpy(table, words, count * sizeof *table);
    for (uint32_t i = 0; !words && i < count; i++)
        table[i] = (int32_t)i;
    gathers->table_end += count * sizeof *table;
    return gathers->device + ((uint8_t *)table - gathers->host);
}

static moe_gather_axis plain_axis(uint32_t count, uint32_t padded)
{
    return (moe_gather_axis){.step = 1, .block = 1, .count = count, .padded = padded};
}

/* As a row of f32 codes, whose bits stay as they are. */
static void copy_table(moe_gathers *gathers, const void *table, uint32_t count, const void *to)
{
    add(gathers, (moe_gather){.from = {.data = table, .col_stride_bytes = sizeof(float), .type = MOE_F32},
                              .rows = plain_axis(1, 1),
                              .cols = plain_axis(count, count),
                              .to = (void *)to,
                              .to_stride_bytes = moe_round_up(count * sizeof(float), 64),
                              .kind = MOE_GATHER_CODES,
                              .type = MOE_F32});
}

static moe_gather_axis rows_of(moe_gathers *gathers, const moe_window *window, const moe_matrix *view,
                               uint32_t first_row, uint32_t rows)
{
    const moe_slice stored = window->stored_rows;
    moe_gather_axis axis = {.first = stored.first + first_row,
                            .offset = view->first_row,
                            .step = view->row_step,
                            .block = 1,
                            .count = first_row < stored.count ? MOE_MIN(stored.count - first_row, rows) : 0,
                            .padded = rows};
    if (window->row_order && axis.count) {
        axis.order = add_table(gathers, window->row_order + axis.first, axis.count);
        axis.first = 0;
    }
    return axis;
}

static void gather_blocks(moe_gathers *gathers, const moe_window *window, const moe_matrix *view, moe_gather gather,
                          const moe_device_band *band)
{
    const moe_format *format = window->format;
    gather.rows.block = MOE_MAX(view->format.block_rows, 1);
    gather.cols = (moe_gather_axis){.offset = window->stored_cols.first,
                                    .step = format->block_cols,
                                    .block = MOE_MAX(view->format.block_cols, 1),
                                    .count = moe_format_groups(format, window->stored_cols.count),
                                    .padded = band->groups};
    if (gather.cols.step == gather.cols.block) { /* the usual case, which needs no division */
        gather.cols.offset /= gather.cols.block;
        gather.cols.step = gather.cols.block = 1;
    }
    moe_gather scales = gather;
    scales.from = view->scales;
    scales.to = (void *)band->scales;
    scales.to_stride_bytes = band->groups * sizeof(float);
    scales.kind = MOE_GATHER_SCALES;
    scales.type = format->scale_type;
    add(gathers, scales);
    if (!band->zeros)
        return;
    gather.from = view->zeros;
    gather.to = (void *)band->zeros;
    gather.to_stride_bytes = band->groups;
    gather.kind = MOE_GATHER_ZEROS;
    if (view->flags & MOE_MATRIX_ZEROS_MINUS_ONE)
        gather.addend = moe_dtype_bits(view->zeros.type) == 4 ? 0x11111111 : 0x01010101;
    add(gathers, gather);
}

/* Blocks travel as FP8 codes, whose bits stay as they are and whose padding is 0. */
static moe_gather as_bytes(moe_gather blocks)
{
    moe_gather bytes = blocks;
    bytes.type = bytes.from.type = MOE_FP8_E4M3;
    bytes.from.col_stride_bytes = 1;
    bytes.cols.first = (uint32_t)moe_row_bytes(blocks.type, blocks.cols.first);
    bytes.cols.count = (uint32_t)moe_row_bytes(blocks.type, blocks.cols.count);
    bytes.cols.padded = (uint32_t)moe_row_bytes(blocks.type, blocks.cols.padded);
    return bytes;
}

void moe_gather_band(moe_gathers *gathers, const moe_window *window, uint32_t first_row, const moe_device_band *band,
                     uint32_t tag)
{
    static const moe_stored padding = {0};
    const moe_stored *stored = window->stored ? window->stored : &padding;
    const moe_matrix *view = &stored->view;
    float scalars[2];
    moe_window_scalars(window, &scalars[0], &scalars[1]);
    copy_table(gathers, add_table(gathers, scalars, 2), 2, band->scalars);

    const moe_slice cols = window->stored_cols;
    moe_gather gather = {.from = view->codes,
                         .rows = rows_of(gathers, window, view, first_row, band->rows),
                         .cols = plain_axis(cols.count, window->cols),
                         .to = (void *)band->codes,
                         .to_stride_bytes = band->codes_stride_bytes,
                         .kind = MOE_GATHER_CODES,
                         .type = window->format->element,
                         .tag = tag};
    if (stored->order)
        gather.cols.order = add_table(gathers, stored->order + cols.first, cols.count);
    else
        gather.cols.first = cols.first;
    if (moe_is_block_type(gather.type))
        gather = as_bytes(gather);
    add(gathers, gather);
    if (band->order)
        copy_table(gathers, gather.cols.order ? gather.cols.order : add_table(gathers, NULL, window->cols),
                   window->cols, band->order);
    if (band->scales)
        gather_blocks(gathers, window, view, gather, band);
    if (band->bias) {
        gather.from = view->bias;
        gather.cols = plain_axis(window->adds_bias != 0, 1);
        gather.to = (void *)band->bias;
        gather.to_stride_bytes = sizeof(float);
        gather.kind = MOE_GATHER_BIAS;
        add(gathers, gather);
    }
}
