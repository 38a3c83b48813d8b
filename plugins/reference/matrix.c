/* Matrices in slots, and their products. */
#include "reference.h"

const moe_host *reference_host;

enum {
    CODES,
    SCALES,
    ZEROS,
    BIAS,
    ORDER,
    SCALARS /* the global scale, and the input scale */
};

/* Few enough that a single matrix has tiles for every thread. */
#define TILE_ROWS 128

/* Below this many weights, starting threads costs more than it saves. */
#define THREADED_WEIGHTS (1 << 20)

static uint64_t row_bytes(const moe_format *format, uint32_t cols)
{
    return moe_ceil_div((uint64_t)cols * reference_host->dtype_bits(format->element), 8);
}

static moe_status pack_tile(const void *context, const moe_tile *tile, moe_error *error)
{
    const matrix_slots *slots = context;
    const uint32_t first_row = tile->index * TILE_ROWS;
    moe_band band = MOE_INIT(moe_band, .first_row = first_row, .rows = MOE_MIN(slots->rows - first_row, TILE_ROWS),
                             .codes = tile->to[CODES], .codes_stride_bytes = row_bytes(slots->format, slots->cols),
                             .scales = tile->to[SCALES], .zeros = tile->to[ZEROS], .bias = tile->to[BIAS]);
    const moe_status status = reference_host->read_band(tile->source, slots->role, tile->expert, &band, error);
    if (tile->to[SCALARS])
        memcpy(tile->to[SCALARS], (float[]){band.global_scale, band.input_scale}, sizeof(float[2]));
    const int32_t *order = reference_host->column_order(tile->source, slots->role, tile->expert);
    for (uint32_t col = 0; tile->to[ORDER] && col < slots->cols; col++)
        ((int32_t *)tile->to[ORDER])[col] = order ? order[col] : (int32_t)col;
    return status;
}

static moe_packed_array by_rows(uint32_t rows, uint64_t bytes_each)
{
    return (moe_packed_array){rows * bytes_each, TILE_ROWS * bytes_each};
}

matrix_slots matrix_plan(moe_role role, const moe_format *format, uint32_t rows, uint32_t cols)
{
    const uint64_t groups = moe_format_groups(format, cols);
    const uint64_t order_bytes = format->flags & MOE_FORMAT_GROUP_MAP ? cols * sizeof(int32_t) : 0;
    const moe_packer packer = MOE_INIT(moe_packer, .tiles = (uint32_t)moe_ceil_div(rows, TILE_ROWS), .pack = pack_tile,
                                       .arrays = {[CODES] = by_rows(rows, row_bytes(format, cols)),
                                                  [SCALES] = by_rows(rows, groups * sizeof(float)),
                                                  [ZEROS] = by_rows(rows, moe_is_integer(format->element) ? groups : 0),
                                                  [BIAS] = by_rows(rows, sizeof(float)),
                                                  [ORDER] = {order_bytes, order_bytes},
                                                  [SCALARS] = {sizeof(float[2]), sizeof(float[2])}});
    return (matrix_slots){.role = role, .format = format, .rows = rows, .cols = cols, .packer = packer};
}

moe_status matrix_load(matrix_slots *slots, moe_source *source, moe_error *error)
{
    slots->packer.context = slots;
    return reference_host->load_slots(source, &slots->packer, slots->arrays, error);
}

static const void *in_slot(const matrix_slots *slots, int array, uint32_t expert)
{
    const uint8_t *first = slots->arrays[array];
    return first ? first + expert * slots->packer.arrays[array].slot_bytes : NULL;
}

matrix matrix_in_slot(const matrix_slots *slots, uint32_t expert)
{
    const float *scalars = in_slot(slots, SCALARS, expert);
    return (matrix){.format = slots->format,
                    .rows = slots->rows,
                    .cols = slots->cols,
                    .global_scale = scalars[0],
                    .input_scale = scalars[1],
                    .bias = in_slot(slots, BIAS, expert),
                    .scales = in_slot(slots, SCALES, expert),
                    .order = in_slot(slots, ORDER, expert),
                    .zeros = in_slot(slots, ZEROS, expert),
                    .codes = in_slot(slots, CODES, expert)};
}

static void multiply_row(const matrix *m, uint64_t row, const double *inputs, uint32_t count, double *outputs)
{
    const moe_dtype element = m->format->element;
    const uint8_t *codes = m->codes + row * row_bytes(m->format, m->cols);
    const uint32_t groups = moe_format_groups(m->format, m->cols);
    const uint32_t group_cols = groups ? m->format->block_cols : m->cols;
    lanes sums = {0};

    for (uint32_t first = 0, group = 0; first < m->cols; first += group_cols, group++) {
        const double scale = groups ? (double)m->scales[row * groups + group] * m->global_scale : 1;
        const double zero = moe_is_integer(element) ? m->zeros[row * groups + group] : 0;
        for (uint32_t col = first; col < MOE_MIN(first + group_cols, m->cols); col++) {
            const double weight = (moe_decode_code(element, codes, col) - zero) * scale;
            const double *input = inputs + (uint64_t)(m->order ? (uint32_t)m->order[col] : col) * LANES;
            for (uint32_t lane = 0; lane < count; lane++)
                sums[lane] += weight * input[lane];
        }
    }
    for (uint32_t lane = 0; lane < count; lane++)
        outputs[lane] = sums[lane] + (m->bias ? m->bias[row] : 0);
}

void matrix_multiply(const matrix *m, const double *inputs, uint32_t count, double *outputs, uint32_t threads)
{
    (void)threads;
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) if ((uint64_t)m->rows * m->cols >= THREADED_WEIGHTS)
#endif
    for (uint64_t row = 0; row < m->rows; row++)
        multiply_row(m, row, inputs, count, outputs + row * LANES);
}
