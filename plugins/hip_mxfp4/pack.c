#include "pack.h"

#include "base/numeric.h"

#include <limits.h>

enum {
    CHUNK_BYTES = 16, /* what a lane loads at once */
    BLOCKS_PER_STEP = ROCM_STEP_COLS / ROCM_BLOCK_COLS,
    E8M0_BIAS = 127
};

/* The arrays of a slot. */
enum {
    CODES,
    SCALES,
    FACTORS,
    BIAS,
    CHOICE_BIAS
};

/* ---- Rows. `row` counts within the panel, and each function returns the row's factor. ---- */

/* The lane that holds a block of a row. */
static size_t lane_of(uint32_t row, uint32_t block)
{
    return block % BLOCKS_PER_STEP * ROCM_FRAGMENT_ROWS + row % ROCM_FRAGMENT_ROWS;
}

static void *chunk_of(const moe_tile *tile, uint32_t pieces, uint32_t row, uint32_t block, uint32_t piece)
{
    const size_t step = block / BLOCKS_PER_STEP;
    return (char *)tile->to[CODES] +
           ROCM_CODES_INDEX(pieces, step, row / ROCM_FRAGMENT_ROWS, piece, lane_of(row, block)) * CHUNK_BYTES;
}

/* Moves the four low nibbles to bits 0, 8, 16 and 24. */
static uint32_t spread_nibbles(uint32_t codes)
{
    const uint32_t pairs = (codes & 0xff) | (codes & 0xff00) << 8;
    return (pairs | pairs << 4) & 0x0f0f0f0f;
}

/* Eight codes in the order that dequantize_fp4 wants without conversion instructions. The first four have their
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

/* INT_MIN for a block of zeros, whose scale means nothing. */
static int block_exponent(const uint8_t *codes, const float *scales, uint32_t block, uint32_t block_cols)
{
    uint64_t words[2];
    memcpy(words, codes + (size_t)block * CHUNK_BYTES, sizeof words);
    const bool empty = !((words[0] | words[1]) & 0x7777777777777777);
    return empty ? INT_MIN : moe_e8m0_encode(scales[block * ROCM_BLOCK_COLS / block_cols]) - E8M0_BIAS;
}

/* Scales are stored relative to the row's largest, so that every dequantized weight is a normal number of the operand's
 * type. A block that is too small for that becomes zero: in f16 it is over 2^26 times smaller than the largest, which
 * is below the precision of the sums. */
static float pack_mxfp4_row(const rocm_gemm *gemm, const moe_tile *tile, uint32_t row, const uint8_t *codes,
                            const float *scales)
{
    const int top = gemm->operand == MOE_F16 ? 13 : 0;
    const int bottom = gemm->operand == MOE_F16 ? -13 : -125;
    const uint32_t fragment = row / ROCM_FRAGMENT_ROWS;
    const uint32_t blocks = gemm->matrix.steps * BLOCKS_PER_STEP;
    int largest = -E8M0_BIAS;
    for (uint32_t block = 0; block < blocks; block++) {
        const int exponent = block_exponent(codes, scales, block, gemm->block_cols[fragment]);
        largest = MOE_MAX(largest, exponent);
    }

    for (uint32_t block = 0; block < blocks; block++) {
        const int exponent = block_exponent(codes, scales, block, gemm->block_cols[fragment]);
        if (exponent < largest - top + bottom)
            continue;
        uint32_t *words = memcpy(chunk_of(tile, 1, row, block, 0), codes + (size_t)block * CHUNK_BYTES, CHUNK_BYTES);
        for (size_t i = 0; i < CHUNK_BYTES / sizeof *words && !gemm->arch->cdna4; i++)
            words[i] = arrange_for_tables(words[i]);
        uint8_t(*lanes)[2] = tile->to[SCALES];
        lanes[block / BLOCKS_PER_STEP * ROCM_LANES + lane_of(row, block)][fragment] =
            exponent - largest + top + E8M0_BIAS;
    }
    return ldexpf(1, largest - top);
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
        void *chunk = chunk_of(tile, ROCM_DENSE_PIECES, row, first / ROCM_BLOCK_COLS, first % ROCM_BLOCK_COLS / 8);
        for (uint32_t i = 0; i < 8 && first + i < gemm->cols; i++)
            moe_store_float(gemm->operand, chunk, i, values[first + i] * multiplier);
    }
    return 1 / multiplier;
}

/* ---- Panels ---- */

/* The scratch holds a fragment's values, or else its codes in rows of whole steps and then their scales. */
static moe_status pack_fragment(const rocm_gemm *gemm, const moe_tile *tile, uint32_t fragment, moe_error *error)
{
    const uint32_t first = (gemm->gated ? tile->index : 2 * tile->index + fragment) * ROCM_FRAGMENT_ROWS;
    if (first >= gemm->rows)
        return MOE_OK;
    const moe_role role = gemm->gated && fragment == 0 ? MOE_ROLE_GATE : gemm->role;
    const uint32_t start = fragment * ROCM_FRAGMENT_ROWS;
    const size_t stride = (size_t)gemm->matrix.steps * ROCM_STEP_COLS / 2;
    uint8_t *codes = tile->scratch;
    float *values = tile->scratch;
    moe_band band = MOE_INIT(moe_band, .first_row = first, .rows = MOE_MIN(gemm->rows - first, ROCM_FRAGMENT_ROWS),
                             .codes = gemm->mxfp4 ? codes : NULL, .codes_stride_bytes = stride,
                             .scales = gemm->mxfp4 ? (float *)(codes + ROCM_FRAGMENT_ROWS * stride) : NULL,
                             .bias = gemm->has_bias ? (float *)tile->to[BIAS] + start : NULL);
    if (gemm->mxfp4 || gemm->has_bias)
        MOE_TRY(rocm_host->read_band(tile->source, role, tile->expert, &band, error));
    if (!gemm->mxfp4)
        MOE_TRY(rocm_host->read_values(tile->source, role, tile->expert, first, band.rows, values, error));
    for (size_t i = 0; i < band.rows; i++)
        ((float *)tile->to[FACTORS])[start + i] =
            gemm->mxfp4 ? pack_mxfp4_row(gemm, tile, start + i, codes + i * stride,
                                         band.scales + i * moe_ceil_div(gemm->cols, gemm->block_cols[fragment]))
                        : pack_dense_row(gemm, tile, start + i, values + i * gemm->cols);
    return MOE_OK;
}

/* Zeros are what padding needs, but for its scales: in the tables of CDNA 2 and 3, a scale of 0 makes no zero. */
static moe_status pack_panel(const void *context, const moe_tile *tile, moe_error *error)
{
    const rocm_gemm *gemm = context;
    if (gemm->mxfp4)
        memset(tile->to[SCALES], E8M0_BIAS, (size_t)gemm->matrix.steps * 2 * ROCM_LANES);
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
    if (!tile->to[CHOICE_BIAS])
        return MOE_OK;
    return rocm_host->read_values(tile->source, MOE_ROLE_CHOICE_BIAS, 0, 0, 1, tile->to[CHOICE_BIAS], error);
}

moe_packer rocm_packer(const rocm_gemm *gemm)
{
    const uint64_t lanes = (uint64_t)gemm->matrix.steps * 2 * ROCM_LANES;
    const uint64_t tile_bytes[] = {[CODES] = lanes * CHUNK_BYTES * (gemm->mxfp4 ? 1 : ROCM_DENSE_PIECES),
                                   [SCALES] = gemm->mxfp4 ? lanes : 0,
                                   [FACTORS] = ROCM_PANEL_ROWS * sizeof(float),
                                   [BIAS] = gemm->has_bias ? ROCM_PANEL_ROWS * sizeof(float) : 0};
    moe_packer packer =
        MOE_INIT(moe_packer, .tiles = gemm->matrix.panels, .context = gemm,
                 .pack = gemm->role == MOE_ROLE_ROUTER ? pack_router_panel : pack_panel,
                 .scratch_bytes = sizeof(float) * ROCM_FRAGMENT_ROWS * ROCM_STEP_COLS * gemm->matrix.steps);
    for (size_t i = 0; i < MOE_COUNT_OF(tile_bytes); i++)
        packer.arrays[i] = (moe_packed_array){packer.tiles * tile_bytes[i], tile_bytes[i]};
    packer.arrays[CHOICE_BIAS] = (moe_packed_array){gemm->choice_bias_bytes, gemm->choice_bias_bytes};
    return packer;
}

moe_status rocm_load(rocm_gemm *gemm, moe_source *source, moe_error *error)
{
    const moe_packer packer = rocm_packer(gemm);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(rocm_host->load_slots(source, &packer, arrays, error));
    gemm->matrix.codes = arrays[CODES];
    gemm->matrix.scales = arrays[SCALES];
    gemm->matrix.row_factors = arrays[FACTORS];
    gemm->matrix.bias = arrays[BIAS];
    gemm->choice_bias = arrays[CHOICE_BIAS];
    return MOE_OK;
}
