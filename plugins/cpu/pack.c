#include "pack.h"

#include "base/numeric.h"
#include "memory.h"

#include <stdlib.h>

/* One panel's rows as the core gives them. */
typedef struct panel_rows {
    uint8_t *codes;
    float *scales;
    uint8_t *zeros;
    float *values;
    uint64_t stride;
    uint32_t rows;
    uint32_t groups; /* in a row without padding */
} panel_rows;

typedef struct packer {
    const cpu_pack_spec *spec;
    const cpu_kernels *kernels;
    const cpu_projection *projection;
    moe_source *source;
    panel_rows *bands; /* one for each worker */
    uint32_t workers;
    uint32_t tasks_per_matrix;
    uint64_t tasks_per_worker;
} packer;

enum {
    TASK_PANELS = 16
};

/* A kernel changes scales only between blocks of 16 columns. No published format has groups that cut one. */
static bool is_decoded(const cpu_pack_spec *spec)
{
    return spec->decoded || (spec->format.block_cols < spec->cols && spec->format.block_cols % 16 != 0);
}

/* All but the encoding of the inputs, which depends on the instruction set. */
static cpu_layout plan_storage(const cpu_pack_spec *spec)
{
    const moe_format *format = &spec->format;
    cpu_layout layout = {.element = format->element,
                         .rows = spec->rows,
                         .cols = spec->cols,
                         .panels = (uint32_t)moe_ceil_div(spec->rows, CPU_PANEL_ROWS),
                         .padded_cols = (uint32_t)moe_round_up(spec->cols, CPU_PANEL_ROWS)};
    layout.group_cols = layout.padded_cols;
    if (is_decoded(spec) && !moe_is_float(format->element))
        layout.element = MOE_F32;
    if (!moe_is_float(layout.element)) {
        if (format->block_cols < spec->cols)
            layout.group_cols = format->block_cols;
        layout.scale_type = format->scale_type;
        layout.groups = (uint32_t)moe_ceil_div(layout.padded_cols, layout.group_cols);
        layout.scales_bytes = (uint64_t)CPU_PANEL_ROWS * layout.groups * cpu_host->dtype_bits(layout.scale_type) / 8;
        layout.zeros_bytes = format->flags & MOE_FORMAT_ZERO_POINTS ? (uint64_t)CPU_PANEL_ROWS * layout.groups : 0;
    }
    layout.codes_bytes = (uint64_t)CPU_PANEL_ROWS * layout.padded_cols * cpu_host->dtype_bits(layout.element) / 8;
    return layout;
}

static cpu_encoding plan_inputs(const cpu_op *op, const cpu_layout *layout)
{
    const bool is_exact = op->config->needs & MOE_NEEDS_QUANTIZED_INPUTS; /* FP8 inputs must not be rounded again */
    const bool allows_int8 =
        (op->config->flags & MOE_OP_ALLOW_INT8_INPUTS) && !(op->config->flags & MOE_OP_KEEP_INPUTS);
    cpu_encoding input = {.type = CPU_INPUT_F32, .block_cols = 16};
    if (layout->element == MOE_BF16 && op->config->dtype == MOE_BF16 && op->kernels->bf16_dot && !is_exact) {
        input = (cpu_encoding){.type = CPU_INPUT_BF16, .block_cols = 32};
    } else if (layout->element == MOE_INT8 && !op->kernels->wide_dot) {
        input.type = CPU_INPUT_INT16;
        input.code_offset = cpu_code_offset(layout->element);
    } else if (moe_is_integer(layout->element) || layout->element == MOE_FP4_E2M1) {
        input.type = allows_int8 && !is_exact ? CPU_INPUT_INT8 : CPU_INPUT_SPLIT16;
        input.block_cols = layout->group_cols % 32 == 0 ? 32 : 16;
        input.code_offset = cpu_code_offset(layout->element);
    }
    input.record_bytes = cpu_record_bytes(input.type, input.block_cols);
    return input;
}

static cpu_matrix place_matrix(const cpu_pack_spec *spec, const cpu_layout *layout, cpu_arena *arena)
{
    const bool has_order = (spec->format.flags & MOE_FORMAT_GROUP_MAP) && !is_decoded(spec);
    cpu_matrix matrix = {.global_scale = 1};
    matrix.codes = cpu_take(arena, layout->panels * layout->codes_bytes);
    matrix.scales = cpu_take(arena, layout->panels * layout->scales_bytes);
    matrix.zeros = cpu_take(arena, layout->panels * layout->zeros_bytes);
    matrix.bias = cpu_take(arena, spec->bias ? sizeof(float) * layout->panels * CPU_PANEL_ROWS : 0);
    matrix.order = cpu_take(arena, has_order ? sizeof(int32_t) * layout->cols : 0);
    return matrix;
}

uint64_t cpu_packed_bytes(const cpu_pack_spec *spec)
{
    const cpu_layout layout = plan_storage(spec);
    cpu_arena arena = {0};
    place_matrix(spec, &layout, &arena);
    return arena.used * spec->experts;
}

static inline void transpose(const panel_rows *band, size_t unit_bytes, size_t row_bytes, uint8_t *restrict panel)
{
    const size_t stride = band->stride;
    for (const uint8_t *column = band->codes, *end = column + row_bytes; column < end; column += unit_bytes) {
#pragma GCC unroll 8
        for (size_t row = 0; row < CPU_PANEL_ROWS; row++, panel += unit_bytes)
            memcpy(panel, column + row * stride, unit_bytes);
    }
}

typedef uint32_t words __attribute__((vector_size(16), aligned(1), may_alias));

/* Exchanges the bits of `mask` with those `distance` above them, in each word. */
static inline words swap_bits(words values, uint32_t mask, uint32_t distance)
{
    const words differing = (values ^ values >> distance) & mask;
    return values ^ differing ^ differing << distance;
}

static inline words interleave(words a, words b, size_t half)
{
    return (words){a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
}

/* As `transpose` for units of 4 bytes, 4 x 4 of them at a time. One swap gives bytes 0 2 1 3, and two give nibbles
 * 04 15 26 37. */
static inline void transpose_words(const panel_rows *band, size_t row_bytes, int swaps, words *restrict panel)
{
    const size_t stride = band->stride;
    const size_t column_words = CPU_PANEL_ROWS / 4;
    for (size_t offset = 0; offset < row_bytes; offset += sizeof(words), panel += 4 * column_words) {
        const uint8_t *from = band->codes + offset;
        for (size_t quad = 0; quad < column_words; quad++, from += 4 * stride) {
            const words *const rows[4] = {(const words *)from, (const words *)(from + stride),
                                          (const words *)(from + 2 * stride), (const words *)(from + 3 * stride)};
#pragma GCC unroll 4
            for (size_t i = 0; i < 4; i++) {
                words column =
                    interleave(interleave(*rows[0], *rows[2], i / 2), interleave(*rows[1], *rows[3], i / 2), i % 2);
                column = swaps > 0 ? swap_bits(column, 0x0000ff00, 8) : column;
                panel[i * column_words + quad] = swaps > 1 ? swap_bits(column, 0x00f000f0, 4) : column;
            }
        }
    }
}

static void pack_codes(const cpu_layout *layout, const panel_rows *band, uint8_t *codes)
{
    const size_t row_bytes = layout->codes_bytes / CPU_PANEL_ROWS;
    if (layout->element == MOE_FP8_E4M3)
        transpose(band, 1, row_bytes, codes);
    else if (layout->element == MOE_F16)
        transpose(band, 2, row_bytes, codes);
    else if (layout->element == MOE_INT4 || layout->element == MOE_FP4_E2M1)
        transpose_words(band, row_bytes, 2, (words *)codes);
    else
        transpose_words(band, row_bytes, layout->input.type == CPU_INPUT_INT16, (words *)codes);
}

/* The kernels would read FP8's NaN as 480, so its group's scale becomes NaN in its place. */
static void spoil_scales_of_nans(const cpu_layout *layout, const panel_rows *band)
{
    for (size_t row = 0; row < band->rows; row++) {
        const uint8_t *codes = band->codes + row * band->stride;
        for (int sign = 0; sign <= 0x80; sign += 0x80) {
            const uint8_t *nan = memchr(codes, sign | 0x7f, layout->cols);
            if (nan)
                band->scales[row * band->groups + (size_t)(nan - codes) / layout->group_cols] = NAN;
        }
    }
}

/* The scale type holds each value exactly. */
static void store_scales(const cpu_kernels *kernels, moe_dtype type, const float scales[CPU_PANEL_ROWS],
                         uint8_t *restrict to)
{
    if (type == MOE_E8M0) {
        for (size_t row = 0; row < CPU_PANEL_ROWS; row++)
            to[row] = moe_e8m0_encode(scales[row]);
    } else if (type == MOE_FP8_E4M3) {
        for (size_t row = 0; row < CPU_PANEL_ROWS; row++)
            to[row] = moe_fp8_e4m3_encode(scales[row]);
    } else {
        kernels->narrow(type, scales, to, CPU_PANEL_ROWS);
    }
}

/* Padding, of rows or of groups, has scale 0. */
static void pack_groups(const packer *job, const panel_rows *band, uint8_t *scales, uint8_t *zeros)
{
    const cpu_layout *layout = &job->projection->layout;
    const size_t group_bytes = layout->scales_bytes / layout->groups;
    for (size_t group = 0; group < layout->groups; group++) {
        const size_t rows = group < band->groups ? band->rows : 0;
        float column[CPU_PANEL_ROWS] = {0};
        for (size_t row = 0; row < rows; row++)
            column[row] = band->scales[row * band->groups + group];
        store_scales(job->kernels, layout->scale_type, column, scales + group * group_bytes);
        for (size_t row = 0; zeros && row < CPU_PANEL_ROWS; row++)
            zeros[group * CPU_PANEL_ROWS + row] = row < rows ? band->zeros[row * band->groups + group] : 0;
    }
}

static panel_rows place_band(const cpu_pack_spec *spec, const cpu_layout *layout, cpu_arena *arena)
{
    /* An odd number of cache lines, or the 32 rows of a column could all fall in one set of the cache. */
    const uint64_t lines = moe_ceil_div(layout->codes_bytes / CPU_PANEL_ROWS, CPU_LINE_BYTES) | 1;
    panel_rows band = {.stride = lines * CPU_LINE_BYTES, .groups = moe_format_groups(&spec->format, spec->cols)};
    band.codes = cpu_take(arena, CPU_PANEL_ROWS * band.stride);
    band.scales = cpu_take(arena, sizeof(float) * CPU_PANEL_ROWS * layout->groups);
    band.zeros = cpu_take(arena, layout->zeros_bytes);
    band.values = cpu_take(arena, is_decoded(spec) ? sizeof(float) * spec->cols : 0);
    return band;
}

/* One block, for free(). It is zeroed, because nothing writes the columns of padding. */
static panel_rows *allocate_bands(const cpu_pack_spec *spec, const cpu_layout *layout, uint32_t workers)
{
    cpu_arena one = {0};
    place_band(spec, layout, &one);
    panel_rows *bands = calloc(workers, sizeof *bands + one.used);
    cpu_arena arena = {.base = (uint8_t *)bands, .used = sizeof *bands * workers};
    for (uint32_t worker = 0; bands && worker < workers; worker++)
        bands[worker] = place_band(spec, layout, &arena);
    return bands;
}

static moe_status read_decoded(const packer *job, uint32_t expert, uint32_t first_row, const panel_rows *band,
                               moe_error *error)
{
    moe_status status = MOE_OK;
    for (uint32_t row = 0; row < band->rows && status == MOE_OK; row++) {
        status = cpu_host->read_values(job->source, job->spec->role, expert, first_row + row, 1, band->values, error);
        if (status == MOE_OK)
            status = cpu_host->convert(job->projection->layout.element, band->codes + row * band->stride, MOE_F32,
                                       band->values, job->spec->cols, error);
    }
    return status;
}

static moe_status pack_panel(const packer *job, uint32_t expert, uint32_t panel, uint32_t worker, moe_error *error)
{
    const cpu_layout *layout = &job->projection->layout;
    const cpu_matrix *matrix = &job->projection->matrices[expert];
    panel_rows band = job->bands[worker];
    const uint32_t first_row = panel * CPU_PANEL_ROWS;
    band.rows = MOE_MIN(layout->rows - first_row, (uint32_t)CPU_PANEL_ROWS);
    memset(band.codes + band.rows * band.stride, 0, (CPU_PANEL_ROWS - band.rows) * band.stride);

    moe_band read = MOE_INIT(moe_band, .first_row = first_row, .rows = band.rows, .codes = band.codes,
                             .codes_stride_bytes = band.stride, .scales = band.scales, .zeros = band.zeros);
    const moe_status status = is_decoded(job->spec)
                                  ? read_decoded(job, expert, first_row, &band, error)
                                  : cpu_host->read_band(job->source, job->spec->role, expert, &read, error);
    if (status != MOE_OK)
        return status;

    pack_codes(layout, &band, matrix->codes + panel * layout->codes_bytes);
    if (layout->element == MOE_FP8_E4M3)
        spoil_scales_of_nans(layout, &band);
    if (layout->groups)
        pack_groups(job, &band, matrix->scales + panel * layout->scales_bytes,
                    matrix->zeros ? matrix->zeros + panel * layout->zeros_bytes : NULL);
    return MOE_OK;
}

/* What a matrix has beside its panels. */
static moe_status pack_extras(const packer *job, uint32_t expert, moe_error *error)
{
    cpu_matrix *matrix = &job->projection->matrices[expert];
    if (job->spec->format.flags & (MOE_FORMAT_GLOBAL_SCALE | MOE_FORMAT_STATIC_INPUT)) {
        moe_band scalars = MOE_INIT(moe_band, .rows = 1);
        const moe_status status = cpu_host->read_band(job->source, job->spec->role, expert, &scalars, error);
        if (status != MOE_OK)
            return status;
        matrix->global_scale = is_decoded(job->spec) ? 1 : scalars.global_scale;
        matrix->input_scale = scalars.input_scale;
    }
    if (matrix->order) {
        const int32_t *order = cpu_host->column_order(job->source, job->spec->role, expert);
        matrix->order = order ? memcpy(matrix->order, order, sizeof *order * job->spec->cols) : NULL;
    }
    if (!matrix->bias)
        return MOE_OK;
    memset(matrix->bias, 0, sizeof(float) * job->projection->layout.panels * CPU_PANEL_ROWS);
    return cpu_host->read_bias(job->source, job->spec->role, expert, matrix->bias, error);
}

static moe_status pack_task(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    const packer *job = context;
    /* Tasks that run together write far apart. Threads that fault on the same huge page would each clear one. */
    index = index % job->workers * job->tasks_per_worker + index / job->workers;
    if (index / job->tasks_per_matrix >= job->spec->experts)
        return MOE_OK;
    const uint32_t expert = (uint32_t)(index / job->tasks_per_matrix);
    const uint32_t first = (uint32_t)(index % job->tasks_per_matrix) * TASK_PANELS;
    const uint32_t end = MOE_MIN(first + TASK_PANELS, job->projection->layout.panels);
    moe_status status = first == 0 ? pack_extras(job, expert, error) : MOE_OK;
    for (uint32_t panel = first; panel < end && status == MOE_OK; panel++)
        status = pack_panel(job, expert, panel, worker, error);
    return status;
}

static moe_status allocate_matrices(const cpu_pack_spec *spec, moe_source *source, cpu_projection *projection,
                                    moe_error *error)
{
    void *matrices = NULL;
    void *memory = NULL;
    const uint64_t bytes = cpu_packed_bytes(spec);
    moe_status status =
        cpu_host->allocate(source, MOE_MEMORY_HOST, sizeof(cpu_matrix) * spec->experts, &matrices, error);
    if (status == MOE_OK)
        status = cpu_host->allocate(source, MOE_MEMORY_DEVICE, bytes, &memory, error);
    if (status != MOE_OK)
        return status;
    cpu_arena arena = {.base = memory};
    projection->matrices = matrices;
    for (uint32_t expert = 0; expert < spec->experts; expert++)
        projection->matrices[expert] = place_matrix(spec, &projection->layout, &arena);
    return MOE_OK;
}

moe_status cpu_pack(const cpu_op *op, const cpu_pack_spec *spec, moe_source *source, cpu_projection *projection,
                    moe_error *error)
{
    projection->format = spec->format;
    projection->layout = plan_storage(spec);
    projection->layout.input = plan_inputs(op, &projection->layout);
    moe_status status = allocate_matrices(spec, source, projection, error);
    if (status != MOE_OK)
        return status;

    const uint32_t workers = cpu_host->num_workers(source);
    packer job = {.spec = spec,
                  .kernels = op->kernels,
                  .projection = projection,
                  .source = source,
                  .bands = allocate_bands(spec, &projection->layout, workers),
                  .workers = workers,
                  .tasks_per_matrix = (uint32_t)moe_ceil_div(projection->layout.panels, TASK_PANELS)};
    if (!job.bands)
        return cpu_host->fail(error, MOE_ERROR_MEMORY, "out of host memory to repack rows of %u columns on %u threads",
                              spec->cols, workers);
    job.tasks_per_worker = moe_ceil_div((uint64_t)spec->experts * job.tasks_per_matrix, workers);
    status = cpu_host->parallel_for(source, job.tasks_per_worker * workers, pack_task, &job, error);
    free(job.bands);
    return status;
}
