#include "pack.h"

#include "base/numeric.h"
#include "base/try.h"
#include "host.h"
#include "memory.h"
#include "pack_codes.h"

/* A slot's arrays, which moe_panel_array makes public. A tile is a panel, and the first tile also fills the last two
 * arrays. */
enum {
    CODES,
    SCALES,
    ZEROS,
    BIAS,
    ORDER,
    HEADER
};

typedef struct matrix_header {
    float global_scale;
    float input_scale;
    uint32_t has_order;
} matrix_header;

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

/* Most kernels would read FP8's NaN as 480, so its group's scale becomes NaN in its place. */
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
static void pack_groups(const cpu_projection *projection, const panel_rows *band, uint8_t *scales, uint8_t *zeros)
{
    const cpu_layout *layout = &projection->layout;
    const size_t group_bytes = layout->scales_bytes / layout->groups;
    for (size_t group = 0; group < layout->groups; group++) {
        const size_t rows = group < band->groups ? band->rows : 0;
        float column[CPU_PANEL_ROWS] = {0};
        for (size_t row = 0; row < rows; row++)
            column[row] = band->scales[row * band->groups + group];
        store_scales(projection->kernels, layout->scale_type, column, scales + group * group_bytes);
        for (size_t row = 0; zeros && row < rows; row++)
            zeros[group * CPU_PANEL_ROWS + row] = band->zeros[row * band->groups + group];
    }
}

/* The codes come first, at the start of the arena. */
static panel_rows place_band(const cpu_pack_spec *spec, const cpu_layout *layout, cpu_arena *arena)
{
    /* An odd number of cache lines, or the 32 rows of a column could all fall in one set of the cache. */
    const uint64_t lines = moe_ceil_div(moe_row_bytes(layout->element, layout->padded_cols), CPU_LINE_BYTES) | 1;
    panel_rows band = {.stride = lines * CPU_LINE_BYTES, .groups = moe_format_groups(&spec->format, spec->cols)};
    band.codes = arena->base;
    arena->used = CPU_PANEL_ROWS * band.stride;
    if (!moe_is_block_type(layout->element)) {
        band.scales = cpu_take(arena, sizeof(float) * CPU_PANEL_ROWS * layout->groups);
        band.zeros = cpu_take(arena, layout->zeros_bytes);
    }
    band.values = cpu_take(arena, cpu_is_decoded(spec) ? sizeof(float) * spec->cols : 0);
    return band;
}

static moe_status read_decoded(const cpu_projection *projection, const moe_tile *tile, const panel_rows *band,
                               moe_error *error)
{
    for (uint32_t row = 0; row < band->rows; row++) {
        MOE_TRY(cpu_host->read_values(tile->source, projection->spec.role, tile->expert,
                                      tile->index * CPU_PANEL_ROWS + row, 1, band->values, error));
        MOE_TRY(cpu_host->convert(projection->layout.element, band->codes + row * band->stride, MOE_F32, band->values,
                                  projection->spec.cols, error));
    }
    return MOE_OK;
}

static void pack_header(const cpu_pack_spec *spec, const moe_tile *tile, const moe_band *read)
{
    const int32_t *order = tile->to[ORDER] ? cpu_host->column_order(tile->source, spec->role, tile->expert) : NULL;
    for (uint32_t col = 0; tile->to[ORDER] && col < spec->cols; col++)
        ((int32_t *)tile->to[ORDER])[col] = order ? order[col] : (int32_t)col;
    *(matrix_header *)tile->to[HEADER] =
        (matrix_header){cpu_is_decoded(spec) ? 1 : read->global_scale, read->input_scale, order != NULL};
}

/* The columns of padding stay zero in the scratch, since nothing writes them. */
static moe_status pack_panel(const void *context, const moe_tile *tile, moe_error *error)
{
    const cpu_projection *projection = context;
    const cpu_pack_spec *spec = &projection->spec;
    const cpu_layout *layout = &projection->layout;
    const uint32_t first_row = tile->index * CPU_PANEL_ROWS;
    panel_rows band = place_band(spec, layout, &(cpu_arena){.base = tile->scratch});
    band.rows = MOE_MIN(layout->rows - first_row, (uint32_t)CPU_PANEL_ROWS);
    memset(band.codes + band.rows * band.stride, 0, (CPU_PANEL_ROWS - band.rows) * band.stride);

    moe_band read =
        MOE_INIT(moe_band, .first_row = first_row, .rows = band.rows, .codes = cpu_is_decoded(spec) ? NULL : band.codes,
                 .codes_stride_bytes = band.stride, .scales = band.scales, .zeros = band.zeros, .bias = tile->to[BIAS]);
    MOE_TRY(cpu_host->read_band(tile->source, spec->role, tile->expert, &read, error));
    if (cpu_is_decoded(spec))
        MOE_TRY(read_decoded(projection, tile, &band, error));

    cpu_pack_codes(layout, band.codes, band.stride, tile->to[CODES], tile->to[SCALES], tile->to[ZEROS]);
    if (band.scales && layout->element == MOE_FP8_E4M3)
        spoil_scales_of_nans(layout, &band);
    if (band.scales)
        pack_groups(projection, &band, tile->to[SCALES], tile->to[ZEROS]);
    if (tile->to[HEADER])
        pack_header(spec, tile, &read);
    return MOE_OK;
}

static moe_packer plan_packer(const cpu_pack_spec *spec, const cpu_layout *layout)
{
    const bool has_order = (spec->format.flags & MOE_FORMAT_GROUP_MAP) && !cpu_is_decoded(spec);
    const uint64_t tile_bytes[MOE_PACKER_ARRAYS] = {[CODES] = layout->codes_bytes,
                                                    [SCALES] = layout->scales_bytes,
                                                    [ZEROS] = layout->zeros_bytes,
                                                    [BIAS] = spec->bias ? sizeof(float) * CPU_PANEL_ROWS : 0,
                                                    [ORDER] = has_order ? sizeof(int32_t) * layout->cols : 0,
                                                    [HEADER] = sizeof(matrix_header)};
    cpu_arena scratch = {0};
    place_band(spec, layout, &scratch);
    moe_packer packer = MOE_INIT(moe_packer, .tiles = layout->panels, .pack = pack_panel, .roles = {spec->role},
                                 .scratch_bytes = scratch.used);
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++)
        packer.arrays[i] = (moe_packed_array){tile_bytes[i] * (i < ORDER ? layout->panels : 1), tile_bytes[i]};
    return packer;
}

uint64_t cpu_slot_bytes(const cpu_pack_spec *spec)
{
    const cpu_layout layout = cpu_plan_storage(spec);
    const moe_packer packer = plan_packer(spec, &layout);
    return moe_packer_bytes(&packer);
}

moe_status cpu_load(const moe_op_config *config, const cpu_kernels *kernels, const cpu_pack_spec *spec,
                    moe_source *source, cpu_projection *projection, moe_error *error)
{
    *projection = (cpu_projection){.spec = *spec, .layout = cpu_plan_storage(spec), .kernels = kernels};
    void *book; /* apart, since a run may copy the projection */
    MOE_TRY(cpu_host->allocate(source, MOE_MEMORY_HOST, sizeof(cpu_book), &book, error));
    cpu_plan_kernel(config, kernels, spec->role, &projection->layout, memset(book, 0, sizeof(cpu_book)));
    projection->packer = plan_packer(spec, &projection->layout);
    projection->packer.context = projection;
    return cpu_host->load_slots(source, &projection->packer, projection->arrays, error);
}

static const void *in_slot(const cpu_projection *projection, int array, uint32_t expert)
{
    const uint8_t *first = projection->arrays[array];
    return first ? first + expert * projection->packer.arrays[array].slot_bytes : NULL;
}

cpu_matrix cpu_matrix_of(const cpu_projection *projection, uint32_t expert)
{
    const matrix_header *header = (const matrix_header *)projection->arrays[HEADER] + expert;
    return (cpu_matrix){.codes = in_slot(projection, CODES, expert),
                        .scales = in_slot(projection, SCALES, expert),
                        .zeros = in_slot(projection, ZEROS, expert),
                        .bias = in_slot(projection, BIAS, expert),
                        .order = header->has_order ? in_slot(projection, ORDER, expert) : NULL,
                        .global_scale = header->global_scale,
                        .input_scale = header->input_scale};
}

cpu_panel cpu_panel_of(const cpu_projection *projection, uint32_t expert, uint32_t panel)
{
    const cpu_layout *layout = &projection->layout;
    const cpu_matrix matrix = cpu_matrix_of(projection, expert);
    return (cpu_panel){.codes = matrix.codes + panel * layout->codes_bytes,
                       .scales = matrix.scales ? matrix.scales + panel * layout->scales_bytes : NULL,
                       .zeros = matrix.zeros ? matrix.zeros + panel * layout->zeros_bytes : NULL,
                       .bias = matrix.bias ? matrix.bias + (size_t)panel * CPU_PANEL_ROWS : NULL,
                       .global_scale = matrix.global_scale};
}
