#include "runtime/staging.h"

#include "base/numeric.h"
#include "quant/dtype.h"
#include "runtime/device.h"

/* An H200 gathers and packs this much in 0.17 ms, and larger batches are no faster. */
#define BATCH_BYTES (UINT64_C(96) << 20)

#define PADDED_COLS 128
#define ARRAY_ALIGNMENT 64

static uint64_t place(int present, uint64_t bytes, uint64_t *end)
{
    if (!present)
        return MOE_STAGED_NONE;
    const uint64_t start = *end;
    *end += moe_round_up(bytes, ARRAY_ALIGNMENT);
    return start;
}

moe_staged_band moe_stage_band(const moe_format *format, uint32_t rows, uint32_t cols, int bias, uint64_t *end)
{
    moe_staged_band band = {.codes_stride_bytes = moe_round_up(
                                moe_row_bytes(format->element, moe_round_up(cols, PADDED_COLS)), ARRAY_ALIGNMENT),
                            .rows = rows,
                            .groups = moe_format_groups(format, cols)};
    const uint64_t blocks = (uint64_t)rows * band.groups;
    band.scalars = place(1, 2 * sizeof(float), end);
    band.bias = place(bias, rows * sizeof(float), end);
    band.order = place((format->flags & MOE_FORMAT_GROUP_MAP) != 0, cols * sizeof(int32_t), end);
    band.scales = place(band.groups != 0, blocks * sizeof(float), end);
    band.zeros = place((format->flags & MOE_FORMAT_ZERO_POINTS) != 0, blocks, end);
    band.codes = place(1, rows * band.codes_stride_bytes, end);
    return band;
}

static const void *locate(const uint8_t *record, uint64_t offset)
{
    return offset == MOE_STAGED_NONE ? NULL : record + offset;
}

moe_device_band moe_staged_view(const moe_staged_band *band, const uint8_t *record)
{
    return (moe_device_band){.codes = locate(record, band->codes),
                             .scales = locate(record, band->scales),
                             .zeros = locate(record, band->zeros),
                             .bias = locate(record, band->bias),
                             .order = locate(record, band->order),
                             .scalars = locate(record, band->scalars),
                             .codes_stride_bytes = band->codes_stride_bytes,
                             .rows = band->rows,
                             .groups = band->groups};
}

moe_status moe_stage_rows(const moe_window *window, uint32_t first_row, moe_device_band to, moe_error *error)
{
    moe_band band = MOE_INIT(moe_band, .first_row = first_row, .rows = to.rows, .codes = (void *)to.codes,
                             .codes_stride_bytes = to.codes_stride_bytes, .scales = (float *)to.scales,
                             .zeros = (uint8_t *)to.zeros, .bias = (float *)to.bias);
    float *scalars = (float *)to.scalars;
    moe_window_scalars(window, &scalars[0], &scalars[1]);
    for (uint32_t col = 0; to.order && col < window->cols; col++)
        ((int32_t *)to.order)[col] = window->col_order ? window->col_order[col] : (int32_t)col;
    const size_t row_bytes = moe_row_bytes(window->format->element, window->cols);
    for (size_t row = 0; row < to.rows && row_bytes < to.codes_stride_bytes; row++)
        memset((uint8_t *)to.codes + row * to.codes_stride_bytes + row_bytes, 0, to.codes_stride_bytes - row_bytes);
    return to.rows ? moe_window_band(window, &band, error) : MOE_OK;
}

uint64_t moe_gather_bytes(const moe_op *op)
{
    const moe_expert_format *f = &op->stored;
    const uint64_t sides = (uint64_t)op->experts.hidden_size + op->experts.intermediate_size + op->linear.input_size;
    const uint64_t orders = (f->gate.flags | f->up.flags | f->down.flags) & MOE_FORMAT_GROUP_MAP ? sides : 0;
    return moe_round_up(2 * (MOE_BAND_GATHERS * sizeof(moe_gather) + 2 * sizeof(float) + orders * sizeof(int32_t)),
                        MOE_MEMORY_ALIGNMENT);
}

uint64_t moe_staging_bytes(const moe_op *op, uint32_t slots)
{
    const moe_experts_config *bank = &op->experts;
    const struct {
        const moe_format *format;
        uint32_t rows, cols;
    } matrices[] = {{&bank->format.gate, bank->intermediate_size, bank->hidden_size},
                    {&bank->format.up, bank->intermediate_size, bank->hidden_size},
                    {&bank->format.down, bank->hidden_size, bank->intermediate_size},
                    {&op->linear.format, op->linear.output_size, op->linear.input_size}};
    uint64_t tile_bytes = 0;
    uint64_t slot_bytes = moe_gather_bytes(op);
    for (size_t i = 0; i < MOE_COUNT_OF(matrices); i++) {
        /* Two halves, as a tile may be of two roles. */
        uint64_t half = 0;
        moe_stage_band(matrices[i].format, MOE_MIN(matrices[i].rows, MOE_MAX_TILE_ROWS / 2), matrices[i].cols, 1,
                       &half);
        tile_bytes = MOE_MAX(tile_bytes, 2 * half);
        moe_stage_band(matrices[i].format, matrices[i].rows, matrices[i].cols, 1, &slot_bytes);
    }
    const uint64_t batch_bytes = MOE_MIN(slots * slot_bytes, BATCH_BYTES);
    return MOE_MEMORY_ALIGNMENT + MOE_MAX(batch_bytes, tile_bytes + moe_gather_bytes(op));
}
