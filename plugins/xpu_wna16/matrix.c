#include "matrix.h"

#include "common/low_bits.h"

/* The arrays of a slot. */
enum {
    WORDS,
    COLUMNS
};

static uint32_t panel_results(const xpu_matrix *matrix)
{
    return matrix->with_gate ? matrix->lanes : 2 * matrix->lanes;
}

static uint32_t num_groups(const xpu_matrix *matrix)
{
    return moe_ceil_div(matrix->cols, matrix->group_cols);
}

void xpu_matrix_plan(xpu_matrix *matrix)
{
    const moe_format *format = &matrix->format;
    const bool fp4 = format->element == MOE_FP4_E2M1;
    const bool grouped = format->scale_type && !fp4;
    matrix->element = format->scale_type ? low_bits_container(format->element) : MOE_F16;
    matrix->bits = xpu_host->dtype_bits(matrix->element);
    matrix->parts = format->element == MOE_F32 ? 2 : 1;
    matrix->group_cols = grouped ? MOE_MIN(format->block_cols, matrix->cols) : matrix->cols;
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
    if (grouped) {
        layout->scale_type = moe_is_float(format->scale_type) ? format->scale_type : MOE_BF16; /* holds a byte's */
        layout->group_words = (layout->scale_type == MOE_F32 ? 2 : 1) * matrix->lanes;
        /* Without zero points the kernels subtract half the range of the container. */
        if (format->flags & MOE_FORMAT_ZERO_POINTS || matrix->element != format->element) {
            layout->zeros_at = layout->group_words;
            layout->group_words += matrix->lanes;
        }
    }
    layout->codes_at = (XPU_SCALES_PLANE + (fp4 ? layout->steps : 0)) * matrix->lanes + groups * layout->group_words;
    layout->panel_words = layout->codes_at + layout->steps * matrix->bits * 2 * matrix->lanes;
}

uint32_t xpu_matrix_output_stride(const xpu_matrix *matrix)
{
    return matrix->layout.panels * panel_results(matrix);
}

/* ---- Packing ---- */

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
static void pack_codes(const xpu_matrix *matrix, uint32_t *row, uint32_t side, const uint8_t *codes)
{
    for (uint32_t col = 0, start = 0; col < matrix->cols; start += matrix->group_steps * XPU_STEP_COLS) {
        const uint32_t end = MOE_MIN(col + matrix->group_cols, matrix->cols);
        for (uint32_t packed = start; col < end; col++, packed++) {
            if (matrix->bits == 4)
                put_code(matrix, row, side, packed, moe_nibble(codes, col), 4);
            else
                put_code(matrix, row, side, packed, codes[col], 8);
        }
    }
}

/* Stores the scales relative to the largest that has a weight, and returns the factor that undoes that. A negative
 * scale gives its sign to the codes. */
static float pack_fp4_scales(const xpu_matrix *matrix, uint32_t *row, uint32_t side, uint8_t *codes,
                             const float *scales)
{
    const uint32_t bytes = moe_ceil_div(matrix->cols, 2);
    const uint32_t block_bytes = matrix->format.block_cols / 2;
    uint32_t largest = 0;
    for (uint32_t first = 0; first < bytes; first += block_bytes) {
        const float scale = scales[first / block_bytes];
        uint8_t seen = 0;
        for (uint32_t i = first; i < MOE_MIN(first + block_bytes, bytes); i++)
            seen |= codes[i] ^= scale < 0 ? 0x88 : 0;
        largest = seen & 0x77 ? MOE_MAX(largest, moe_f32_bits(fabsf(scale))) : largest;
    }
    const float power = moe_f32_from_bits(xpu_row_exponent(largest) << 23);
    for (uint32_t col = 0; col < matrix->cols; col += XPU_FRAGMENT_COLS) {
        const float scale = fminf(fabsf(scales[col / matrix->format.block_cols]), moe_f32_from_bits(largest)) / power;
        row[(XPU_SCALES_PLANE + col / XPU_STEP_COLS) * matrix->lanes] |=
            (uint32_t)moe_f16_encode(scale) >> XPU_FP4_SCALE_PLACE
                                                   << xpu_fp4_scale_shift(col / XPU_FRAGMENT_COLS % 2, side);
    }
    return power * XPU_FP4_GAIN;
}

/* Scales the row by a power of two, as the stage kernel does, and returns the factor that undoes it. Of two parts, the
 * second is what the first left over. */
static float pack_values(const xpu_matrix *matrix, uint32_t *row, uint32_t side, const float *values)
{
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

/* The scratch holds `lanes` rows of values, or of codes with their scales and zero points, each as wide as the matrix.
 */
static moe_status pack_side(const xpu_matrix *matrix, const moe_tile *tile, uint32_t side, moe_error *error)
{
    const moe_role role = matrix->with_gate && side == 0 ? MOE_ROLE_GATE : matrix->role;
    const uint32_t first = (matrix->with_gate ? tile->index : 2 * tile->index + side) * matrix->lanes;
    if (first >= matrix->rows)
        return MOE_OK;
    const bool quantized = matrix->element != MOE_F16;
    const size_t count = (size_t)matrix->lanes * matrix->cols;
    float *values = tile->scratch;
    uint8_t *codes = (uint8_t *)(values + count);
    float *planes = tile->to[WORDS];
    moe_band band = MOE_INIT(moe_band, .first_row = first, .rows = MOE_MIN(matrix->lanes, matrix->rows - first),
                             .codes = quantized ? codes : NULL, .codes_stride_bytes = matrix->cols, .scales = values,
                             .zeros = codes + count,
                             .bias = matrix->has_bias ? planes + (XPU_BIASES_PLANE + side) * matrix->lanes : NULL);
    if (quantized || matrix->has_bias)
        MOE_TRY(xpu_host->read_band(tile->source, role, tile->expert, &band, error));
    if (!quantized)
        MOE_TRY(xpu_host->read_values(tile->source, role, tile->expert, first, band.rows, values, error));

    for (size_t lane = 0; lane < band.rows; lane++) {
        uint32_t *row = (uint32_t *)tile->to[WORDS] + lane;
        float factor = band.global_scale;
        if (quantized) {
            const size_t groups = lane * moe_ceil_div(matrix->cols, matrix->format.block_cols);
            uint8_t *own = codes + lane * matrix->cols;
            low_bits_widen(matrix->format.element, own, matrix->cols);
            if (matrix->element == MOE_FP4_E2M1)
                factor *= pack_fp4_scales(matrix, row, side, own, band.scales + groups);
            else
                pack_groups(matrix, row, side, band.scales + groups, band.zeros + groups);
            if (matrix->element == MOE_FP8_E4M3 && (memchr(own, 0x7f, matrix->cols) || memchr(own, 0xff, matrix->cols)))
                factor = NAN; /* the kernels would take FP8's NaN for 480 */
            pack_codes(matrix, row, side, own);
        } else {
            factor = pack_values(matrix, row, side, values + lane * matrix->cols);
        }
        row[(XPU_FACTORS_PLANE + side) * matrix->lanes] = moe_f32_bits(factor);
    }
    return MOE_OK;
}

/* The input column that each packed one multiplies, or -1 for padding. */
static void pack_columns(const xpu_matrix *matrix, const moe_tile *tile)
{
    const bool mapped = matrix->format.flags & MOE_FORMAT_GROUP_MAP;
    const int32_t *order = mapped ? xpu_host->column_order(tile->source, matrix->role, tile->expert) : NULL;
    const uint32_t padded = matrix->group_steps * XPU_STEP_COLS;
    int32_t *columns = tile->to[COLUMNS];
    for (uint32_t packed = 0; packed < matrix->layout.steps * XPU_STEP_COLS; packed++) {
        const uint32_t in_group = packed % padded / matrix->parts;
        const uint32_t col = packed / padded * matrix->group_cols + in_group;
        columns[packed] = in_group >= matrix->group_cols || col >= matrix->cols ? -1
                          : order                                               ? order[col]
                                                                                : (int32_t)col;
    }
}

static moe_status pack_panel(const void *matrix, const moe_tile *tile, moe_error *error)
{
    if (tile->to[COLUMNS])
        pack_columns(matrix, tile);
    MOE_TRY(pack_side(matrix, tile, 0, error));
    return pack_side(matrix, tile, 1, error);
}

moe_packer xpu_matrix_packer(const xpu_matrix *matrix)
{
    const xpu_layout *layout = &matrix->layout;
    const uint64_t panel_bytes = layout->panel_words * sizeof(uint32_t);
    const uint64_t columns_bytes = matrix->has_columns ? sizeof(int32_t) * layout->steps * XPU_STEP_COLS : 0;
    return MOE_INIT(moe_packer, .tiles = layout->panels, .context = matrix, .pack = pack_panel,
                    .arrays[WORDS] = {layout->panels * panel_bytes, panel_bytes},
                    .arrays[COLUMNS] = {columns_bytes, columns_bytes},
                    .scratch_bytes = (sizeof(float) + 2) * matrix->lanes * matrix->cols);
}

moe_status xpu_matrix_load(xpu_matrix *matrix, moe_source *source, moe_error *error)
{
    const moe_packer packer = xpu_matrix_packer(matrix);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(xpu_host->load_slots(source, &packer, arrays, error));
    matrix->words = arrays[WORDS];
    matrix->columns = arrays[COLUMNS];
    return MOE_OK;
}
