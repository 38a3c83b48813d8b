#include "matrix.h"

#include <stdlib.h>

enum {
    TASK_BYTES = 4 << 20 /* large enough that the wait after each upload does not count */
};

static uint32_t panel_results(const xpu_matrix *matrix)
{
    return matrix->with_gate ? matrix->lanes : 2 * matrix->lanes;
}

static uint32_t num_groups(const xpu_matrix *matrix)
{
    return moe_ceil_div(matrix->cols, matrix->group_cols);
}

static uint32_t packed_cols(const xpu_matrix *matrix)
{
    return matrix->layout.steps * XPU_STEP_COLS;
}

/* The column of a band that a packed column holds, or -1 for padding. */
static int32_t source_col(const xpu_matrix *matrix, uint32_t packed)
{
    const uint32_t padded = matrix->group_steps * XPU_STEP_COLS;
    const uint32_t in_group = packed % padded / matrix->parts;
    const uint32_t col = packed / padded * matrix->group_cols + in_group;
    return in_group < matrix->group_cols && col < matrix->cols ? (int32_t)col : -1;
}

void xpu_matrix_plan(xpu_matrix *matrix)
{
    const moe_format *format = &matrix->format;
    const bool integer = moe_is_integer(format->element);
    matrix->bits = integer ? xpu_host->dtype_bits(format->element) : 16;
    matrix->parts = format->element == MOE_F32 ? 2 : 1;
    matrix->group_cols = integer ? MOE_MIN(format->block_cols, matrix->cols) : matrix->cols;
    matrix->group_steps = moe_ceil_div(matrix->group_cols * matrix->parts, XPU_STEP_COLS);
    const uint32_t groups = num_groups(matrix);
    matrix->has_columns = (format->flags & MOE_FORMAT_GROUP_MAP) || matrix->parts > 1 ||
                          (groups > 1 && matrix->group_cols % XPU_STEP_COLS);

    xpu_layout *layout = &matrix->layout;
    const uint32_t last_group_cols = matrix->cols - (groups - 1) * matrix->group_cols;
    layout->panels = moe_ceil_div(matrix->rows, panel_results(matrix));
    layout->steps = (groups - 1) * matrix->group_steps + moe_ceil_div(last_group_cols * matrix->parts, XPU_STEP_COLS);
    layout->group_reciprocal = groups > 1 ? (UINT32_C(1) << 31) / matrix->group_steps + 1 : 0;
    layout->span_steps = XPU_MAX_SPAN_STEPS;
    while (groups > 1 && matrix->group_steps % layout->span_steps)
        layout->span_steps /= 2;
    layout->spans = moe_ceil_div(layout->steps, layout->span_steps);
    if (integer) {
        layout->scale_type = moe_is_float(format->scale_type) ? format->scale_type : MOE_F32;
        layout->group_words = (layout->scale_type == MOE_F32 ? 2 : 1) * matrix->lanes;
        if (format->flags & MOE_FORMAT_ZERO_POINTS) {
            layout->zeros_at = layout->group_words;
            layout->group_words += matrix->lanes;
        }
    }
    layout->codes_at = XPU_SCALES_PLANE * matrix->lanes + groups * layout->group_words;
    layout->panel_words = layout->codes_at + layout->steps * matrix->bits * 2 * matrix->lanes;
}

uint32_t xpu_matrix_output_stride(const xpu_matrix *matrix)
{
    return matrix->layout.panels * panel_results(matrix);
}

static uint64_t words_bytes(const xpu_matrix *matrix)
{
    return (uint64_t)matrix->experts * matrix->layout.panels * matrix->layout.panel_words * sizeof(uint32_t);
}

static uint64_t columns_bytes(const xpu_matrix *matrix)
{
    return matrix->has_columns ? (uint64_t)matrix->experts * packed_cols(matrix) * sizeof(int32_t) : 0;
}

uint64_t xpu_matrix_resident_bytes(const xpu_matrix *matrix)
{
    return words_bytes(matrix) + columns_bytes(matrix);
}

/* ---- Packing ---- */

/* What the tasks of one matrix share. A task packs a run of one expert's panels. */
typedef struct packing {
    const xpu_matrix *matrix;
    moe_source *source;
    uint32_t task_panels;
    uint32_t expert_tasks;
    int32_t *source_cols; /* source_col of every packed column */
} packing;

/* A task's buffers. Those from the source hold one side of a panel: `lanes` rows. */
typedef struct buffers {
    uint32_t *panels;
    void *rows; /* codes, or values */
    float *scales;
    uint8_t *zeros;
    float *bias; /* [2][matrix rows] */
} buffers;

/* `row` points at the lane's word of the panel's first plane. */
static void put_code(const xpu_matrix *matrix, uint32_t *row, uint32_t side, uint32_t packed, uint32_t code,
                     uint32_t bits)
{
    const uint32_t plane = packed / (32 / bits) * 2 + side;
    row[matrix->layout.codes_at + plane * matrix->lanes] |= code << xpu_code_shift(bits, packed);
}

static void pack_groups(const xpu_matrix *matrix, uint32_t *row, uint32_t side, const float *scales,
                        const uint8_t *zeros)
{
    const xpu_layout *layout = &matrix->layout;
    uint32_t *planes = row + XPU_SCALES_PLANE * matrix->lanes;
    for (uint32_t group = 0; group < num_groups(matrix); group++, planes += layout->group_words) {
        if (layout->scale_type == MOE_F32)
            planes[side * matrix->lanes] = moe_f32_bits(scales[group]);
        else
            moe_store_float(layout->scale_type, planes, side, scales[group]);
        if (layout->zeros_at)
            planes[layout->zeros_at] |= (uint32_t)zeros[group] << side * 16;
    }
}

/* Padding may hold any code, since it meets an input of 0. */
static void pack_codes(const packing *job, uint32_t *row, uint32_t side, const uint8_t *codes)
{
    const xpu_matrix *matrix = job->matrix;
    for (uint32_t packed = 0; packed < packed_cols(matrix); packed++) {
        const int32_t col = job->source_cols[packed];
        if (col >= 0 && matrix->bits == 4)
            put_code(matrix, row, side, packed, moe_nibble(codes, col), 4);
        else if (col >= 0)
            put_code(matrix, row, side, packed, codes[col], 8);
    }
}

/* Scales the row by a power of two, as the stage kernel does, and returns the factor that undoes it. Of two parts, the
 * second is what the first left over. */
static float pack_values(const packing *job, uint32_t *row, uint32_t side, const float *values)
{
    const xpu_matrix *matrix = job->matrix;
    uint32_t largest = 0;
    for (uint32_t col = 0; col < matrix->cols; col++)
        largest = MOE_MAX(largest, moe_f32_bits(fabsf(values[col])));
    const uint32_t exponent = xpu_row_exponent(largest);
    const float inverse = moe_f32_from_bits((254 - exponent) << 23);
    for (uint32_t col = 0; col < matrix->cols; col++) {
        float rest = values[col] * inverse;
        for (uint32_t part = 0; part < matrix->parts; part++) {
            const uint16_t code = moe_f16_encode(rest);
            put_code(matrix, row, side, col * matrix->parts + part, code, 16);
            rest -= moe_f16_decode(code);
        }
    }
    return moe_f32_from_bits(exponent << 23);
}

static moe_role side_role(const xpu_matrix *matrix, uint32_t side)
{
    return matrix->with_gate && side == 0 ? MOE_ROLE_GATE : matrix->role;
}

static moe_status pack_side(const packing *job, const buffers *scratch, uint32_t expert, uint32_t index, uint32_t side,
                            uint32_t *panel, moe_error *error)
{
    const xpu_matrix *matrix = job->matrix;
    const moe_role role = side_role(matrix, side);
    const uint32_t first = (matrix->with_gate ? index : 2 * index + side) * matrix->lanes;
    if (first >= matrix->rows)
        return MOE_OK;
    const bool integer = moe_is_integer(matrix->format.element);
    moe_band band = MOE_INIT(moe_band, .first_row = first, .rows = MOE_MIN(matrix->lanes, matrix->rows - first),
                             .codes = scratch->rows, .codes_stride_bytes = matrix->cols, .scales = scratch->scales,
                             .zeros = scratch->zeros);
    MOE_TRY(integer ? xpu_host->read_band(job->source, role, expert, &band, error)
                    : xpu_host->read_values(job->source, role, expert, first, band.rows, scratch->rows, error));

    for (size_t lane = 0; lane < band.rows; lane++) {
        uint32_t *row = panel + lane;
        float factor = band.global_scale;
        if (integer) {
            const size_t groups = lane * num_groups(matrix);
            pack_groups(matrix, row, side, scratch->scales + groups, scratch->zeros + groups);
            pack_codes(job, row, side, (const uint8_t *)scratch->rows + lane * matrix->cols);
        } else {
            factor = pack_values(job, row, side, (const float *)scratch->rows + lane * matrix->cols);
        }
        row[(XPU_FACTORS_PLANE + side) * matrix->lanes] = moe_f32_bits(factor);
        row[(XPU_BIASES_PLANE + side) * matrix->lanes] =
            moe_f32_bits(scratch->bias[side * matrix->rows + first + lane]);
    }
    return MOE_OK;
}

static moe_status pack_panels(const packing *job, const buffers *scratch, uint64_t task, moe_error *error)
{
    const xpu_matrix *matrix = job->matrix;
    const xpu_layout *layout = &matrix->layout;
    const uint32_t expert = task / job->expert_tasks;
    const uint32_t first = task % job->expert_tasks * job->task_panels;
    const size_t count = MOE_MIN(job->task_panels, layout->panels - first);
    for (uint32_t side = 0; side < 2; side++) {
        if (matrix->has_bias)
            MOE_TRY(xpu_host->read_bias(job->source, side_role(matrix, side), expert,
                                        scratch->bias + side * matrix->rows, error));
        for (size_t i = 0; i < count; i++)
            MOE_TRY(pack_side(job, scratch, expert, first + i, side, scratch->panels + i * layout->panel_words, error));
    }
    uint32_t *to = matrix->words + ((size_t)expert * layout->panels + first) * layout->panel_words;
    return xpu_host->upload(job->source, to, scratch->panels, count * layout->panel_words * sizeof *to, error);
}

static moe_status pack_task(void *context, uint64_t task, uint32_t worker, moe_error *error)
{
    (void)worker;
    const packing *job = context;
    const xpu_matrix *matrix = job->matrix;
    const size_t panel_words = (size_t)job->task_panels * matrix->layout.panel_words;
    const size_t values = (size_t)matrix->lanes * matrix->cols;
    const size_t groups = (size_t)matrix->lanes * num_groups(matrix);
    const size_t bytes = (panel_words + values + groups + 2 * matrix->rows) * sizeof(float) + groups;
    buffers scratch = {.panels = calloc(1, bytes)};
    if (!scratch.panels)
        return xpu_out_of_memory(error, bytes);
    scratch.rows = scratch.panels + panel_words;
    scratch.scales = (float *)scratch.rows + values;
    scratch.bias = scratch.scales + groups;
    scratch.zeros = (uint8_t *)(scratch.bias + 2 * matrix->rows);
    const moe_status status = pack_panels(job, &scratch, task, error);
    free(scratch.panels);
    return status;
}

/* `table` has room for one expert's. */
static moe_status upload_columns(const packing *job, int32_t *table, moe_error *error)
{
    const xpu_matrix *matrix = job->matrix;
    const size_t count = packed_cols(matrix);
    const bool mapped = matrix->format.flags & MOE_FORMAT_GROUP_MAP;
    for (uint32_t expert = 0; expert < matrix->experts; expert++) {
        const int32_t *order = mapped ? xpu_host->column_order(job->source, matrix->role, expert) : NULL;
        for (size_t packed = 0; packed < count; packed++) {
            const int32_t col = job->source_cols[packed];
            table[packed] = order && col >= 0 ? order[col] : col;
        }
        MOE_TRY(xpu_host->upload(job->source, matrix->columns + expert * count, table, count * sizeof *table, error));
    }
    return MOE_OK;
}

moe_status xpu_matrix_upload(xpu_matrix *matrix, moe_source *source, moe_error *error)
{
    MOE_TRY(xpu_host->allocate(source, MOE_MEMORY_DEVICE, words_bytes(matrix), (void **)&matrix->words, error));
    if (matrix->has_columns)
        MOE_TRY(xpu_host->allocate(source, MOE_MEMORY_DEVICE, columns_bytes(matrix), (void **)&matrix->columns, error));

    const size_t count = packed_cols(matrix);
    packing job = {.matrix = matrix, .source = source, .source_cols = calloc(2 * count, sizeof(int32_t))};
    if (!job.source_cols)
        return xpu_out_of_memory(error, 2 * count * sizeof(int32_t));
    for (size_t packed = 0; packed < count; packed++)
        job.source_cols[packed] = source_col(matrix, packed);
    job.task_panels = moe_ceil_div(TASK_BYTES, matrix->layout.panel_words * sizeof(uint32_t));
    job.task_panels = MOE_MIN(job.task_panels, matrix->layout.panels);
    job.expert_tasks = moe_ceil_div(matrix->layout.panels, job.task_panels);

    moe_status status =
        xpu_host->parallel_for(source, (uint64_t)matrix->experts * job.expert_tasks, pack_task, &job, error);
    if (status == MOE_OK && matrix->has_columns)
        status = upload_columns(&job, job.source_cols + count, error);
    free(job.source_cols);
    return status;
}
