#include "pack.h"

#include "common/low_bits.h"

enum {
    CHUNK_BYTES = 16, /* what a lane loads at once */
    /* The powers of two to which a row's largest scale is brought, so that its largest weight just fits f16. */
    MXFP4_TOP = 13,
    NVFP4_TOP = 12,
    GROUPED_TOP = 6,
    /* The least scale with which every weight of an FP4 block is a normal number. */
    F16_BOTTOM = -13,
    BF16_BOTTOM = -125
};

/* The arrays of a slot. */
enum {
    CODES,
    SCALES,
    TAILS,
    FACTORS,
    BIAS,
    VECTOR, /* the activation order, or a router's choice bias */
    INPUT_SCALE
};

/* ---- Rows. `row` counts within the panel, and each function returns the row's factor. ---- */

/* Which of 16 lanes holds a row. */
static size_t column_of(const rocm_gemm *gemm, uint32_t row)
{
    row %= ROCM_FRAGMENT_ROWS;
    return gemm->family->interleaves_rows ? row % 8 * 2 + row / 8 : row;
}

/* The lane that holds a block of a row. */
static size_t lane_of(const rocm_gemm *gemm, uint32_t row, uint32_t block)
{
    return block * ROCM_FRAGMENT_ROWS % gemm->family->lanes + column_of(gemm, row);
}

static uint32_t pieces_of(const rocm_gemm *gemm)
{
    return gemm->weights == ROCM_DENSE ? 4 : gemm->weights >= ROCM_INT8 ? 2 : 1;
}

/* The bytes of a lane's scales for one block; 0 if its scales are by group. */
static uint32_t block_scale_bytes(const rocm_gemm *gemm)
{
    return gemm->weights == ROCM_NVFP4 ? 2 : gemm->weights == ROCM_MXFP4 || gemm->weights == ROCM_MXFP8;
}

static uint32_t padded_cols(const rocm_gemm *gemm)
{
    return gemm->matrix.steps * gemm->step_cols;
}

static void *chunk_of(const rocm_gemm *gemm, const moe_tile *tile, uint32_t row, uint32_t block, uint32_t piece)
{
    const size_t step = block * ROCM_BLOCK_COLS / gemm->step_cols;
    if (gemm->weights == ROCM_MXFP8) { /* the step's chunks are dealt out to its four slices in turn */
        const uint32_t chunk = block % 4 * 2 + piece;
        block = chunk % 4;
        piece = chunk / 4;
    }
    return (char *)tile->to[CODES] + ROCM_CODES_INDEX(gemm->family->lanes, pieces_of(gemm), step,
                                                      row / ROCM_FRAGMENT_ROWS, piece, lane_of(gemm, row, block)) *
                                         CHUNK_BYTES;
}

/* Moves the four low nibbles to bits 0, 8, 16 and 24. */
static uint32_t spread_nibbles(uint32_t codes)
{
    const uint32_t pairs = (codes & 0xff) | (codes & 0xff00) << 8;
    return (pairs | pairs << 4) & 0x0f0f0f0f;
}

/* Eight codes in the order that look_up_eight wants. The first four have their
 * magnitudes in the low bits of each byte and their signs in the top bit; the others do after a rotation right by four.
 */
static uint32_t arrange_for_tables(uint32_t codes)
{
    uint32_t halves[2];
    for (int i = 0; i < 2; i++) {
        const uint32_t nibbles = spread_nibbles(codes >> 16 * i);
        halves[i] = (nibbles & 0x07070707) | (nibbles & 0x08080808) << 4;
    }
    return halves[0] | halves[1] << 4 | halves[1] >> 28;
}

/* A row of a band. Its codes have room for whole steps. */
typedef struct coded_row {
    uint8_t *codes;
    const float *scales;
    const uint8_t *zeros;
} coded_row;

/* The columns of a row that a lane has under one scale. */
typedef struct span {
    uint32_t *words;
    uint32_t count;
    float scale; /* 0 if every weight is: then the stored one means nothing, and may be far from the others */
    uint8_t zero;
} span;

static span span_at(const rocm_gemm *gemm, coded_row from, uint32_t col, uint32_t cols)
{
    const uint32_t group = MOE_MIN(col, gemm->cols - 1) / gemm->format->block_cols;
    const bool integer = moe_integer_bits(gemm->format->element) != 0;
    const uint32_t word_cols = 8 / pieces_of(gemm);
    const uint32_t ones = word_cols == 8 ? 0x11111111 : 0x01010101;
    const uint32_t signs = integer ? 0 : ones << (32 / word_cols - 1);
    span found = {(uint32_t *)from.codes + col / word_cols, cols / word_cols, 0, integer ? from.zeros[group] : 0};
    for (uint32_t i = 0; i < found.count; i++, col += word_cols) {
        if (col + word_cols > gemm->cols) { /* padding must weigh nothing */
            const uint32_t padding = col < gemm->cols ? ~0U << (gemm->cols - col) * 32 / word_cols : ~0U;
            found.words[i] = (found.words[i] & ~padding) | (found.zero * ones & padding);
        }
        found.scale = (found.words[i] & ~signs) != found.zero * ones ? from.scales[group] : found.scale;
    }
    return found;
}

/* A negative scale gives its sign to the codes. A block that is too small for a normal number of the operand's type
 * becomes zero: in f16 it is over 2^25 times smaller than the largest, which is below the precision of the sums. */
static void pack_block_scale(const rocm_gemm *gemm, const moe_tile *tile, uint32_t row, uint32_t col, span part)
{
    const bool nv = gemm->weights == ROCM_NVFP4;
    const bool normal = fabsf(part.scale) >= ldexpf(1, nv || gemm->operand == MOE_F16 ? F16_BOTTOM : BF16_BOTTOM);
    const uint32_t signs = gemm->weights == ROCM_MXFP8 ? 0x80808080 : 0x88888888;
    for (uint32_t i = 0; i < part.count; i++) {
        const uint32_t codes = !normal ? 0 : part.scale < 0 ? part.words[i] ^ signs : part.words[i];
        part.words[i] = nv || !gemm->family->cdna4 ? arrange_for_tables(codes) : codes;
    }
    const size_t lane = col / gemm->step_cols * gemm->family->lanes + lane_of(gemm, row, col / ROCM_BLOCK_COLS);
    const size_t index = 2 * lane + row / ROCM_FRAGMENT_ROWS;
    const float scale = normal ? fabsf(part.scale) : 1;
    if (nv)
        ((uint8_t *)tile->to[SCALES])[2 * index + col / (ROCM_BLOCK_COLS / 2) % 2] = moe_f16_encode(scale) >> 7;
    else
        ((uint8_t *)tile->to[SCALES])[index] = moe_e8m0_encode(scale);
}

static size_t group_start(rocm_groups groups, uint32_t col)
{
    return (size_t)(col / ROCM_BLOCK_COLS >> groups.blocks_log2) * ROCM_PANEL_ROWS;
}

static void pack_group_scale(const rocm_gemm *gemm, const moe_tile *tile, uint32_t row, uint32_t col, span part)
{
    if (gemm->weights == ROCM_FP8_BY_STEP) {
        ((float *)tile->to[SCALES])[group_start(gemm->matrix.scales, col) + row] = part.scale;
        return;
    }
    const uint32_t bits = moe_f32_bits(part.scale) + 0x80; /* rounds it to the 24 bits that are kept */
    const size_t index = 2 * column_of(gemm, row) + row / ROCM_FRAGMENT_ROWS;
    ((uint16_t *)tile->to[SCALES])[group_start(gemm->matrix.scales, col) + index] = bits >> 16;
    ((uint16_t *)tile->to[TAILS])[group_start(gemm->matrix.tails, col) + index] = (bits & 0xff00) | part.zero;
}

/* The power of two to which a row's largest scale is brought. */
static int top_of(const rocm_gemm *gemm)
{
    if (!moe_is_float(gemm->operand))
        return 0;
    if (gemm->weights == ROCM_MXFP4)
        return gemm->operand == MOE_F16 ? MXFP4_TOP : 0;
    return gemm->weights == ROCM_NVFP4 ? NVFP4_TOP : GROUPED_TOP;
}

/* Scales are stored relative to the row's largest, so that the weights fit the operand's type. */
static float pack_coded_row(const rocm_gemm *gemm, const moe_tile *tile, uint32_t row, coded_row from)
{
    const uint32_t cols = padded_cols(gemm);
    const uint32_t span_cols = gemm->weights == ROCM_NVFP4 ? ROCM_BLOCK_COLS / 2 : ROCM_BLOCK_COLS;
    low_bits_widen(gemm->format->element, from.codes, gemm->cols);
    bool has_nan = false;
    for (uint32_t col = 0; col < gemm->cols && gemm->weights >= ROCM_FP8; col++) {
        has_nan |= (from.codes[col] & 0x7f) == 0x7f;
        from.codes[col] = from.codes[col] == 0x80 ? 0 : from.codes[col]; /* CDNA 3 has its NaN there */
    }
    float largest = 0;
    for (uint32_t col = 0; col < cols; col += span_cols)
        largest = fmaxf(largest, fabsf(span_at(gemm, from, col, span_cols).scale));
    const double multiplier = ldexp(1, largest > 0 ? top_of(gemm) - ilogbf(largest) : 0);

    for (uint32_t col = 0; col < cols; col += span_cols) {
        span part = span_at(gemm, from, col, span_cols);
        part.scale = (float)(part.scale * multiplier);
        if (block_scale_bytes(gemm))
            pack_block_scale(gemm, tile, row, col, part);
        else if (part.scale != 0)
            pack_group_scale(gemm, tile, row, col, part);
    }
    for (uint32_t block = 0; block < cols / ROCM_BLOCK_COLS; block++) {
        for (uint32_t piece = 0; piece < pieces_of(gemm); piece++, from.codes += CHUNK_BYTES)
            memcpy(chunk_of(gemm, tile, row, block, piece), from.codes, CHUNK_BYTES);
    }
    return has_nan ? NAN : (float)(1 / multiplier);
}

/* The power of two that brings a row's largest finite value to the top of f16's range, where bf16 values fit too. */
static int f16_shift(const float *values, uint32_t cols)
{
    float largest = 0;
    for (uint32_t col = 0; col < cols; col++)
        largest = isfinite(values[col]) ? MOE_MAX(largest, fabsf(values[col])) : largest;
    return largest > 0 ? MOE_MIN(14 - ilogbf(largest), 126) : 0;
}

static float pack_dense_row(const rocm_gemm *gemm, const moe_tile *tile, uint32_t row, const float *values)
{
    const float multiplier = ldexpf(1, gemm->operand == MOE_F16 ? f16_shift(values, gemm->cols) : 0);
    for (uint32_t first = 0; first < gemm->cols; first += 8) {
        void *chunk = chunk_of(gemm, tile, row, first / ROCM_BLOCK_COLS, first % ROCM_BLOCK_COLS / 8);
        for (uint32_t i = 0; i < 8 && first + i < gemm->cols; i++)
            moe_store_float(gemm->operand, chunk, i, values[first + i] * multiplier);
    }
    return 1 / multiplier;
}

/* ---- Panels ---- */

/* The scratch holds a fragment's values, or else its codes in rows of whole steps, its scales and its zero points. */
static moe_status pack_fragment(const rocm_gemm *gemm, const moe_tile *tile, uint32_t fragment, moe_error *error)
{
    const uint32_t first = (gemm->gated ? tile->index : 2 * tile->index + fragment) * ROCM_FRAGMENT_ROWS;
    if (first >= gemm->rows)
        return MOE_OK;
    const moe_role role = gemm->gated && fragment == 0 ? MOE_ROLE_GATE : gemm->role;
    const uint32_t start = fragment * ROCM_FRAGMENT_ROWS;
    const bool dense = gemm->weights == ROCM_DENSE;
    const size_t stride = padded_cols(gemm);
    const size_t groups = moe_format_groups(gemm->format, gemm->cols);
    uint8_t *codes = tile->scratch;
    float *values = tile->scratch;
    moe_band band = MOE_INIT(moe_band, .first_row = first, .rows = MOE_MIN(gemm->rows - first, ROCM_FRAGMENT_ROWS),
                             .bias = gemm->has_bias ? (float *)tile->to[BIAS] + start : NULL);
    if (!dense) {
        band.codes = codes;
        band.codes_stride_bytes = stride;
        band.zeros = codes + ROCM_FRAGMENT_ROWS * stride;
        band.scales = (float *)(band.zeros + ROCM_FRAGMENT_ROWS * stride);
    }
    if (!dense || gemm->has_bias)
        MOE_TRY(rocm_host->read_band(tile->source, role, tile->expert, &band, error));
    if (dense)
        MOE_TRY(rocm_host->read_values(tile->source, role, tile->expert, first, band.rows, values, error));
    float *factors = (float *)tile->to[FACTORS] + start;
    for (size_t i = 0; i < band.rows; i++) {
        if (dense)
            factors[i] = pack_dense_row(gemm, tile, start + i, values + i * gemm->cols);
        else
            factors[i] = band.global_scale * pack_coded_row(gemm, tile, start + i,
                                                            (coded_row){codes + i * stride, band.scales + i * groups,
                                                                        band.zeros + i * groups});
    }
    return MOE_OK;
}

/* Gate and up have one input, and share the larger of their scales. */
static moe_status pack_input_scale(const rocm_gemm *gemm, const moe_tile *tile, moe_error *error)
{
    const moe_experts_config *bank = gemm->config->experts;
    const bool shared = bank && gemm->role != MOE_ROLE_DOWN && !(bank->activation.flags & MOE_ACTIVATION_UNGATED) &&
                        bank->format.gate.flags & bank->format.up.flags & MOE_FORMAT_STATIC_INPUT;
    const moe_role partner = !shared ? gemm->role : gemm->role == MOE_ROLE_UP ? MOE_ROLE_GATE : MOE_ROLE_UP;
    moe_band own = MOE_INIT(moe_band, .rows = 1), other = own;
    MOE_TRY(rocm_host->read_band(tile->source, gemm->role, tile->expert, &own, error));
    MOE_TRY(rocm_host->read_band(tile->source, partner, tile->expert, &other, error));
    *(float *)tile->to[INPUT_SCALE] = fmaxf(own.input_scale, other.input_scale);
    return MOE_OK;
}

static moe_status pack_panel(const void *context, const moe_tile *tile, moe_error *error)
{
    const rocm_gemm *gemm = context;
    uint32_t *columns = tile->to[VECTOR];
    const int32_t *order = columns ? rocm_host->column_order(tile->source, gemm->role, tile->expert) : NULL;
    for (uint32_t col = 0; columns && col < padded_cols(gemm); col++)
        columns[col] = order && col < gemm->cols ? (uint32_t)order[col] : col;
    if (tile->to[INPUT_SCALE])
        MOE_TRY(pack_input_scale(gemm, tile, error));
    MOE_TRY(pack_fragment(gemm, tile, 0, error));
    return pack_fragment(gemm, tile, 1, error);
}

/* route.c says how a router's rows become terms. The scratch holds what is left of a row, and then its next term. */
static moe_status pack_router_panel(const void *context, const moe_tile *tile, moe_error *error)
{
    const rocm_gemm *gemm = context;
    const uint32_t first = tile->index * ROCM_PANEL_ROWS;
    float *rest = tile->scratch;
    float *term = rest + gemm->cols;
    for (uint32_t row = first; row < MOE_MIN(first + ROCM_PANEL_ROWS, gemm->rows);) {
        const bool shared = row >= gemm->router_rows;
        const uint32_t terms = shared ? ROCM_F32_TERMS : gemm->router_terms;
        const uint32_t stored = shared ? 0 : row / terms;
        const uint32_t start = shared ? gemm->router_rows : stored * terms;
        const moe_role role = shared ? MOE_ROLE_SHARED_WEIGHT : MOE_ROLE_ROUTER;
        MOE_TRY(rocm_host->read_values(tile->source, role, 0, stored, 1, rest, error));
        if (gemm->has_bias && !shared && start == row) {
            float *bias = (float *)tile->to[BIAS] + (row - first);
            MOE_TRY(rocm_host->read_band(tile->source, role, 0,
                                         &MOE_INIT(moe_band, .first_row = stored, .rows = 1, .bias = bias), error));
        }
        for (row = start; row < MOE_MIN(start + terms, first + ROCM_PANEL_ROWS); row++) {
            for (uint32_t col = 0; col < gemm->cols; col++) {
                term[col] = terms == 1 ? rest[col] : moe_f32_from_bits(moe_f32_bits(rest[col]) & 0xffff0000);
                rest[col] = isfinite(rest[col]) ? rest[col] - term[col] : 0;
            }
            if (row >= first)
                ((float *)tile->to[FACTORS])[row - first] = pack_dense_row(gemm, tile, row - first, term);
        }
    }
    if (!tile->to[VECTOR])
        return MOE_OK;
    return rocm_host->read_values(tile->source, MOE_ROLE_CHOICE_BIAS, 0, 0, 1, tile->to[VECTOR], error);
}

moe_packer rocm_packer(const rocm_gemm *gemm)
{
    const uint64_t lanes = (uint64_t)gemm->matrix.steps * 2 * gemm->family->lanes;
    const uint64_t group_bytes =
        ROCM_PANEL_ROWS * (gemm->weights == ROCM_FP8_BY_STEP ? sizeof(float) : sizeof(uint16_t));
    const uint64_t order = gemm->ordered ? sizeof(uint32_t) * padded_cols(gemm) : 0;
    const uint64_t tile_bytes[] = {[CODES] = lanes * CHUNK_BYTES * pieces_of(gemm),
                                   [SCALES] = lanes * block_scale_bytes(gemm) + group_bytes * gemm->matrix.scales.count,
                                   [TAILS] = group_bytes * gemm->matrix.tails.count,
                                   [FACTORS] = ROCM_PANEL_ROWS * sizeof(float),
                                   [BIAS] = gemm->has_bias ? ROCM_PANEL_ROWS * sizeof(float) : 0};
    moe_packer packer = MOE_INIT(moe_packer, .tiles = gemm->matrix.panels, .context = gemm,
                                 .pack = gemm->role == MOE_ROLE_ROUTER ? pack_router_panel : pack_panel,
                                 .scratch_bytes = sizeof(float) * ROCM_FRAGMENT_ROWS * padded_cols(gemm));
    for (size_t i = 0; i < MOE_COUNT_OF(tile_bytes); i++)
        packer.arrays[i] = (moe_packed_array){packer.tiles * tile_bytes[i], tile_bytes[i]};
    packer.arrays[VECTOR] = (moe_packed_array){order + gemm->choice_bias_bytes, order + gemm->choice_bias_bytes};
    if (rocm_has_stored_input_scale(gemm))
        packer.arrays[INPUT_SCALE] = (moe_packed_array){sizeof(float), sizeof(float)};
    return packer;
}

moe_status rocm_load(rocm_gemm *gemm, moe_source *source, moe_error *error)
{
    const moe_packer packer = rocm_packer(gemm);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(rocm_host->load_slots(source, &packer, arrays, error));
    gemm->matrix.codes = arrays[CODES];
    gemm->matrix.scales.data = arrays[SCALES];
    gemm->matrix.tails.data = arrays[TAILS];
    gemm->matrix.row_factors = arrays[FACTORS];
    gemm->matrix.bias = arrays[BIAS];
    gemm->fp8.stored_scales = arrays[INPUT_SCALE];
    gemm->choice_bias = arrays[VECTOR];
    gemm->columns = gemm->ordered ? arrays[VECTOR] : NULL;
    return MOE_OK;
}
