#include "pack.h"

#include "base/numeric.h"
#include "base/try.h"
#include "host.h"
#include "memory.h"

/* A slot's arrays. A tile is a panel, and the first tile also fills the last two arrays. */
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

/* Normal values have a spread of 1.6, and the activations of a gated expert about 3.6. With all three matrices at
 * these limits, a layer's error is still within 1e-4 with 16-bit inputs, and about 2e-2 with 8-bit ones. */
static const float MOST_INPUT_SPREAD = 3;
static const float MOST_ACTIVATION_SPREAD = 6;
/* An output of 16 bits hides this much more error in its own rounding. */
static const float HALF_OUTPUT_SLACK = 8;

static cpu_encoding plan_inputs(moe_role role, const moe_op_config *config, const cpu_kernels *kernels,
                                const cpu_layout *layout)
{
    /* FP8 inputs must not be rounded again. */
    const bool is_exact = config->needs & MOE_NEEDS_QUANTIZED_INPUTS;
    const bool allows_int8 = (config->flags & MOE_OP_ALLOW_INT8_INPUTS) && !(config->flags & MOE_OP_KEEP_INPUTS);
    cpu_encoding input = {.type = CPU_INPUT_F32, .block_cols = 16};
    if (layout->element == MOE_BF16 && config->dtype == MOE_BF16 && kernels->bf16_dot && !is_exact) {
        input = (cpu_encoding){.type = CPU_INPUT_BF16, .block_cols = 32};
    } else if (layout->element == MOE_INT8 && !kernels->wide_dot) {
        input.type = CPU_INPUT_INT16;
        input.code_offset = cpu_code_offset(layout->element);
    } else if (moe_is_integer(layout->element) || layout->element == MOE_FP4_E2M1) {
        input.type = allows_int8 && !is_exact ? CPU_INPUT_INT8 : CPU_INPUT_SPLIT16;
        input.block_cols = layout->group_cols % 32 == 0 ? 32 : 16;
        input.code_offset = cpu_code_offset(layout->element);
    }
    input.most_spread = role == MOE_ROLE_DOWN ? MOST_ACTIVATION_SPREAD : MOST_INPUT_SPREAD;
    if (config->dtype != MOE_F32 && input.type != CPU_INPUT_INT8)
        input.most_spread *= HALF_OUTPUT_SLACK;
    input.record_bytes = cpu_record_bytes(input.type, input.block_cols);
    return input;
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

/* As `transpose` for units of 4 bytes, 4 x 4 of them at a time. Two swaps put nibbles in the order 04 15 26 37. */
static inline void transpose_words(const panel_rows *band, size_t row_bytes, bool nibbles, words *restrict panel)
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
                const words column =
                    interleave(interleave(*rows[0], *rows[2], i / 2), interleave(*rows[1], *rows[3], i / 2), i % 2);
                panel[i * column_words + quad] =
                    nibbles ? swap_bits(swap_bits(column, 0x0000ff00, 8), 0x00f000f0, 4) : column;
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
        transpose_words(band, row_bytes, true, (words *)codes);
    else
        transpose_words(band, row_bytes, false, (words *)codes);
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
    const uint64_t lines = moe_ceil_div(layout->codes_bytes / CPU_PANEL_ROWS, CPU_LINE_BYTES) | 1;
    panel_rows band = {.stride = lines * CPU_LINE_BYTES, .groups = moe_format_groups(&spec->format, spec->cols)};
    band.codes = arena->base;
    arena->used = CPU_PANEL_ROWS * band.stride;
    band.scales = cpu_take(arena, sizeof(float) * CPU_PANEL_ROWS * layout->groups);
    band.zeros = cpu_take(arena, layout->zeros_bytes);
    band.values = cpu_take(arena, is_decoded(spec) ? sizeof(float) * spec->cols : 0);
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
    if (order)
        memcpy(tile->to[ORDER], order, sizeof *order * spec->cols);
    *(matrix_header *)tile->to[HEADER] =
        (matrix_header){is_decoded(spec) ? 1 : read->global_scale, read->input_scale, order != NULL};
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
        MOE_INIT(moe_band, .first_row = first_row, .rows = band.rows, .codes = is_decoded(spec) ? NULL : band.codes,
                 .codes_stride_bytes = band.stride, .scales = band.scales, .zeros = band.zeros, .bias = tile->to[BIAS]);
    MOE_TRY(cpu_host->read_band(tile->source, spec->role, tile->expert, &read, error));
    if (is_decoded(spec))
        MOE_TRY(read_decoded(projection, tile, &band, error));

    pack_codes(layout, &band, tile->to[CODES]);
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
    const bool has_order = (spec->format.flags & MOE_FORMAT_GROUP_MAP) && !is_decoded(spec);
    const uint64_t tile_bytes[MOE_PACKER_ARRAYS] = {[CODES] = layout->codes_bytes,
                                                    [SCALES] = layout->scales_bytes,
                                                    [ZEROS] = layout->zeros_bytes,
                                                    [BIAS] = spec->bias ? sizeof(float) * CPU_PANEL_ROWS : 0,
                                                    [ORDER] = has_order ? sizeof(int32_t) * layout->cols : 0,
                                                    [HEADER] = sizeof(matrix_header)};
    cpu_arena scratch = {0};
    place_band(spec, layout, &scratch);
    moe_packer packer =
        MOE_INIT(moe_packer, .tiles = layout->panels, .pack = pack_panel, .scratch_bytes = scratch.used);
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++)
        packer.arrays[i] = (moe_packed_array){tile_bytes[i] * (i < ORDER ? layout->panels : 1), tile_bytes[i]};
    return packer;
}

uint64_t cpu_slot_bytes(const cpu_pack_spec *spec)
{
    const cpu_layout layout = plan_storage(spec);
    const moe_packer packer = plan_packer(spec, &layout);
    return moe_packer_bytes(&packer);
}

moe_status cpu_load(const moe_op_config *config, const cpu_kernels *kernels, const cpu_pack_spec *spec,
                    moe_source *source, cpu_projection *projection, moe_error *error)
{
    *projection = (cpu_projection){.spec = *spec, .layout = plan_storage(spec), .kernels = kernels};
    projection->layout.input = plan_inputs(spec->role, config, kernels, &projection->layout);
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
