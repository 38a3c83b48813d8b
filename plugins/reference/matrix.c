/* Matrices in slots, and their products. */
#include "base/code_books.h"
#include "base/team/team.h"
#include "base/try.h"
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

/* Smaller matrices stay on the calling thread, so that the self-check of a GPU starts no workers. */
#define THREADED_WEIGHTS (1 << 20)

/* About what a weight costs: decoding it, and each lane's product. */
#define DECODE_NS 2.0
#define PRODUCT_NS 0.25

static uint64_t row_bytes(const moe_format *format, uint32_t cols)
{
    return moe_row_bytes(format ? format->element : MOE_F32, cols);
}

static moe_status pack_tile(const void *context, const moe_tile *tile, moe_error *error)
{
    const matrix_slots *slots = context;
    const uint32_t first_row = tile->index * TILE_ROWS;
    moe_band band = MOE_INIT(moe_band, .first_row = first_row, .rows = MOE_MIN(slots->rows - first_row, TILE_ROWS),
                             .codes = slots->format ? tile->to[CODES] : NULL,
                             .codes_stride_bytes = row_bytes(slots->format, slots->cols), .scales = tile->to[SCALES],
                             .zeros = tile->to[ZEROS], .bias = tile->to[BIAS]);
    MOE_TRY(reference_host->read_band(tile->source, slots->role, tile->expert, &band, error));
    if (!slots->format)
        return reference_host->read_values(tile->source, slots->role, 0, first_row, band.rows, tile->to[CODES], error);
    if (tile->to[SCALARS])
        memcpy(tile->to[SCALARS], (float[]){band.global_scale, band.input_scale}, sizeof(float[2]));
    const int32_t *order = reference_host->column_order(tile->source, slots->role, tile->expert);
    for (uint32_t col = 0; tile->to[ORDER] && col < slots->cols; col++)
        ((int32_t *)tile->to[ORDER])[col] = order ? order[col] : (int32_t)col;
    return MOE_OK;
}

moe_packer matrix_packer(const matrix_slots *slots)
{
    const moe_format format = slots->format ? *slots->format : (moe_format){.element = MOE_F32};
    const uint64_t groups = moe_format_groups(&format, slots->cols);
    /* For each row; but from ORDER on, for the matrix. */
    const uint64_t bytes[MOE_PACKER_ARRAYS] = {
        [CODES] = row_bytes(&format, slots->cols),
        [SCALES] = groups * sizeof(float),
        [ZEROS] = moe_integer_bits(format.element) ? groups : 0,
        [BIAS] = sizeof(float),
        [ORDER] = format.flags & MOE_FORMAT_GROUP_MAP ? slots->cols * sizeof(int32_t) : 0,
        [SCALARS] = sizeof(float[2])};
    moe_packer packer = MOE_INIT(moe_packer, .tiles = (uint32_t)moe_ceil_div(slots->rows, TILE_ROWS), .context = slots,
                                 .pack = pack_tile);
    for (int i = 0; i < MOE_PACKER_ARRAYS && slots->rows; i++)
        packer.arrays[i] = i < ORDER ? (moe_packed_array){bytes[i] * slots->rows, bytes[i] * TILE_ROWS}
                                     : (moe_packed_array){bytes[i], bytes[i]};
    return packer;
}

matrix matrix_in_slot(const matrix_slots *slots, uint32_t expert)
{
    if (!slots->rows)
        return (matrix){0};
    const moe_packer packer = matrix_packer(slots);
    const void *at[MOE_PACKER_ARRAYS];
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++)
        at[i] = slots->arrays[i] ? (const uint8_t *)slots->arrays[i] + expert * packer.arrays[i].slot_bytes : NULL;
    const float *scalars = at[SCALARS];
    return (matrix){slots->format, slots->rows, slots->cols, scalars[0], scalars[1],
                    at[BIAS],      at[SCALES],  at[ORDER],   at[ZEROS],  at[CODES]};
}

static void add_products(const matrix *m, uint32_t col, double weight, const double *inputs, uint32_t count,
                         double *sums)
{
    const double *input = inputs + (uint64_t)(m->order ? (uint32_t)m->order[col] : col) * LANES;
    for (uint32_t lane = 0; lane < count; lane++)
        sums[lane] += weight * input[lane];
}

static void add_blocks(const matrix *m, uint64_t row, const double *inputs, uint32_t count, double *sums)
{
    const moe_block_info info = moe_block_describe(m->format->element);
    const uint8_t *block = m->codes + row * row_bytes(m->format, m->cols);
    float values[MOE_MAX_BLOCK_COLS] = {0};
    for (uint32_t first = 0; first < m->cols; first += info.cols, block += info.bytes) {
        moe_block_values(m->format->element, block, info.cols, values);
        for (uint32_t c = 0; c < info.cols; c++)
            add_products(m, first + c, (double)values[c] * m->global_scale, inputs, count, sums);
    }
}

static void add_groups(const matrix *m, uint64_t row, const double *inputs, uint32_t count, double *sums)
{
    const moe_dtype element = m->format->element;
    const uint32_t bits = moe_integer_bits(element);
    const uint8_t *codes = m->codes + row * row_bytes(m->format, m->cols);
    const uint32_t groups = moe_format_groups(m->format, m->cols);
    const uint32_t group_cols = groups ? m->format->block_cols : m->cols;
    for (uint32_t first = 0, group = 0; first < m->cols; first += group_cols, group++) {
        const double scale = groups ? (double)m->scales[row * groups + group] * m->global_scale : 1;
        const double zero = bits ? m->zeros[row * groups + group] : 0;
        for (uint32_t col = first; col < MOE_MIN(first + group_cols, m->cols); col++) {
            const double code = bits ? (float)moe_code_at(codes, bits, col) : moe_decode_code(element, codes, col);
            add_products(m, col, (code - zero) * scale, inputs, count, sums);
        }
    }
}

static void multiply_row(const matrix *m, uint64_t row, const double *inputs, uint32_t count, double *outputs)
{
    lanes sums = {0};
    if (moe_is_block_type(m->format->element))
        add_blocks(m, row, inputs, count, sums);
    else
        add_groups(m, row, inputs, count, sums);
    for (uint32_t lane = 0; lane < count; lane++)
        outputs[lane] = sums[lane] + (m->bias ? m->bias[row] : 0);
}

typedef struct product {
    const matrix *m;
    const double *inputs;
    uint32_t count;
    double *outputs;
} product;

static void multiply_rows(const void *context, uint64_t first, uint64_t end)
{
    const product *p = context;
    for (uint64_t row = first; row < end; row++)
        multiply_row(p->m, row, p->inputs, p->count, p->outputs + row * LANES);
}

void matrix_multiply(const matrix *m, const double *inputs, uint32_t count, double *outputs, uint32_t threads)
{
    const uint64_t weights = (uint64_t)m->rows * m->cols;
    cpu_parallel_for(weights < THREADED_WEIGHTS ? 1 : threads,
                     &(cpu_job){.task = multiply_rows,
                                .context = &(product){m, inputs, count, outputs},
                                .count = m->rows,
                                .nanoseconds = (double)weights * (DECODE_NS + PRODUCT_NS * count)});
}
