#include "pack.h"

#include "base/numeric.h"

#include <limits.h>
#include <stdlib.h>

enum {
    TASK_BYTES = 4 << 20,
    CHUNK_BYTES = 16, /* what a lane loads at once */
    BLOCKS_PER_STEP = ROCM_STEP_COLS / ROCM_BLOCK_COLS,
    E8M0_BIAS = 127
};

/* The four arrays of a packed matrix, which lie in one allocation. Each has a fixed number of bytes for a panel. */
enum {
    CODES,
    SCALES,
    FACTORS,
    BIAS,
    NUM_ARRAYS
};

typedef struct job {
    const rocm_gemm *gemm;
    const rocm_weights *weights;
    bool cdna4;
    uint32_t task_panels;
    uint8_t *arrays[NUM_ARRAYS]; /* on the device */
} job;

/* One panel's share of each array, in host memory. */
typedef struct panel_view {
    uint8_t *codes;
    uint8_t *scales;
    float *factors;
    float *bias;
} panel_view;

/* One fragment's rows in canonical form, padded with zeros to whole steps where they are codes. */
typedef struct scratch {
    uint8_t *codes;
    float *scales;
    float *values;
    float *bias[2]; /* of the whole matrices of both roles */
} scratch;

static uint64_t panel_bytes(const rocm_gemm *gemm, int array)
{
    const uint64_t lanes = (uint64_t)gemm->matrix.steps * 2 * ROCM_LANES;
    switch (array) {
    case CODES:
        return lanes * CHUNK_BYTES * (gemm->mxfp4 ? 1 : ROCM_DENSE_PIECES);
    case SCALES:
        return gemm->mxfp4 ? lanes : 0;
    case FACTORS:
        return ROCM_PANEL_ROWS * sizeof(float);
    default:
        return gemm->has_bias ? ROCM_PANEL_ROWS * sizeof(float) : 0;
    }
}

/* Where `array` starts in `panels` panels, if the arrays follow each other. */
static uint64_t array_offset(const rocm_gemm *gemm, int array, uint64_t panels)
{
    uint64_t offset = 0;
    for (int earlier = 0; earlier < array; earlier++)
        offset += panel_bytes(gemm, earlier) * panels;
    return offset;
}

uint64_t rocm_packed_bytes(const rocm_gemm *gemm)
{
    return moe_round_up(array_offset(gemm, NUM_ARRAYS, (uint64_t)gemm->experts * gemm->matrix.panels), 256);
}

/* ---- Rows ---- */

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

/* Scales are stored relative to the row's largest, so that every decoded weight is a normal number of the operand's
 * type. A block that is too small for that becomes zero: in f16 it is over 2^26 times smaller than the largest, which
 * is below the precision of the sums. Returns the factor that undoes the shift. */
static float pack_mxfp4_row(const job *self, const uint8_t *codes, const float *scales, uint32_t fragment, uint32_t row,
                            const panel_view *panel)
{
    const bool f16 = self->gemm->operand == MOE_F16;
    const int top = f16 ? 13 : 0;
    const int bottom = f16 ? -13 : -125;
    const uint32_t blocks = self->gemm->matrix.steps * BLOCKS_PER_STEP;
    int largest = -E8M0_BIAS;
    for (uint32_t block = 0; block < blocks; block++) {
        const int exponent = block_exponent(codes, scales, block, self->gemm->block_cols[fragment]);
        largest = MOE_MAX(largest, exponent);
    }

    for (uint32_t block = 0; block < blocks; block++) {
        const int exponent = block_exponent(codes, scales, block, self->gemm->block_cols[fragment]);
        if (exponent < largest - top + bottom)
            continue;
        uint32_t words[CHUNK_BYTES / sizeof(uint32_t)];
        memcpy(words, codes + (size_t)block * CHUNK_BYTES, sizeof words);
        for (size_t i = 0; i < MOE_COUNT_OF(words) && !self->cdna4; i++)
            words[i] = arrange_for_tables(words[i]);
        const size_t step = block / BLOCKS_PER_STEP;
        const size_t lane = block % BLOCKS_PER_STEP * ROCM_FRAGMENT_ROWS + row;
        memcpy(panel->codes + ROCM_CODES_INDEX(1, step, fragment, 0, lane) * CHUNK_BYTES, words, sizeof words);
        panel->scales[(step * ROCM_LANES + lane) * 2 + fragment] = exponent - largest + top + E8M0_BIAS;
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

static float pack_dense_row(const job *self, const float *values, uint32_t fragment, uint32_t row,
                            const panel_view *panel)
{
    const moe_dtype type = self->gemm->operand;
    const float multiplier = ldexpf(1, type == MOE_F16 ? f16_shift(values, self->gemm->cols) : 0);
    for (uint32_t first = 0; first < self->gemm->cols; first += 8) {
        const size_t step = first / ROCM_STEP_COLS;
        const size_t lane = first / ROCM_BLOCK_COLS % BLOCKS_PER_STEP * ROCM_FRAGMENT_ROWS + row;
        const size_t piece = first % ROCM_BLOCK_COLS / 8;
        uint8_t *chunk = panel->codes + ROCM_CODES_INDEX(ROCM_DENSE_PIECES, step, fragment, piece, lane) * CHUNK_BYTES;
        for (uint32_t i = 0; i < 8 && first + i < self->gemm->cols; i++)
            moe_store_float(type, chunk, i, values[first + i] * multiplier);
    }
    return 1 / multiplier;
}

/* ---- Fragments and panels ---- */

/* Up to 16 rows of one matrix, and the fragment that they become. */
typedef struct fragment_rows {
    uint32_t expert;
    uint32_t fragment;
    uint32_t first;
    uint32_t count;
} fragment_rows;

static uint64_t code_row_bytes(const rocm_gemm *gemm)
{
    return (uint64_t)gemm->matrix.steps * ROCM_STEP_COLS / 2;
}

static moe_status pack_mxfp4_fragment(const job *self, fragment_rows rows, const scratch *room, const panel_view *panel,
                                      moe_error *error)
{
    const uint64_t groups = moe_ceil_div(self->gemm->cols, self->gemm->block_cols[rows.fragment]);
    moe_band band = MOE_INIT(moe_band, .first_row = rows.first, .rows = rows.count, .codes = room->codes,
                             .codes_stride_bytes = code_row_bytes(self->gemm), .scales = room->scales);
    MOE_TRY(
        rocm_host->read_band(self->weights->source, self->weights->roles[rows.fragment], rows.expert, &band, error));
    for (uint32_t row = 0; row < rows.count; row++)
        panel->factors[rows.fragment * ROCM_FRAGMENT_ROWS + row] = pack_mxfp4_row(
            self, room->codes + row * band.codes_stride_bytes, room->scales + row * groups, rows.fragment, row, panel);
    return MOE_OK;
}

static moe_status pack_dense_fragment(const job *self, fragment_rows rows, const scratch *room, const panel_view *panel,
                                      moe_error *error)
{
    const rocm_weights *weights = self->weights;
    const uint64_t cols = self->gemm->cols;
    if (!weights->values)
        MOE_TRY(rocm_host->read_values(weights->source, weights->roles[rows.fragment], rows.expert, rows.first,
                                       rows.count, room->values, error));
    const float *values = weights->values ? weights->values + rows.first * cols : room->values;
    for (uint32_t row = 0; row < rows.count; row++)
        panel->factors[rows.fragment * ROCM_FRAGMENT_ROWS + row] =
            pack_dense_row(self, values + row * cols, rows.fragment, row, panel);
    return MOE_OK;
}

/* `panel` arrives zeroed, which is what padding needs, but for its scales: zero codes must decode to zero. */
static moe_status pack_panel(const job *self, uint32_t expert, uint32_t index, const scratch *room,
                             const panel_view *panel, moe_error *error)
{
    const rocm_gemm *gemm = self->gemm;
    memset(panel->scales, E8M0_BIAS, panel_bytes(gemm, SCALES));
    for (uint32_t fragment = 0; fragment < 2; fragment++) {
        const uint32_t first = (gemm->gated ? index : 2 * index + fragment) * ROCM_FRAGMENT_ROWS;
        if (first >= gemm->rows)
            break;
        const fragment_rows rows = {expert, fragment, first, MOE_MIN(gemm->rows - first, ROCM_FRAGMENT_ROWS)};
        MOE_TRY((gemm->mxfp4 ? pack_mxfp4_fragment : pack_dense_fragment)(self, rows, room, panel, error));
        const float *bias = self->weights->values ? self->weights->bias : room->bias[fragment];
        if (gemm->has_bias)
            memcpy(panel->bias + fragment * ROCM_FRAGMENT_ROWS, bias + first, rows.count * sizeof *bias);
    }
    return MOE_OK;
}

/* Packs a run of one expert's panels into `packed`, and uploads it. */
static moe_status pack_run(const job *self, uint64_t task, const scratch *room, uint8_t *packed, moe_error *error)
{
    const rocm_gemm *gemm = self->gemm;
    const rocm_weights *weights = self->weights;
    const uint64_t tasks_per_expert = moe_ceil_div(gemm->matrix.panels, self->task_panels);
    const uint32_t expert = task / tasks_per_expert;
    const uint32_t first = task % tasks_per_expert * self->task_panels;
    const uint32_t count = MOE_MIN(gemm->matrix.panels - first, self->task_panels);

    for (int i = 0; i < 2 && gemm->has_bias && !weights->values; i++)
        MOE_TRY(rocm_host->read_bias(weights->source, weights->roles[i], expert, room->bias[i], error));
    for (uint32_t i = 0; i < count; i++) {
        void *parts[NUM_ARRAYS];
        for (int array = 0; array < NUM_ARRAYS; array++)
            parts[array] = packed + array_offset(gemm, array, count) + i * panel_bytes(gemm, array);
        const panel_view panel = {parts[CODES], parts[SCALES], parts[FACTORS], parts[BIAS]};
        MOE_TRY(pack_panel(self, expert, first + i, room, &panel, error));
    }
    for (int array = 0; array < NUM_ARRAYS; array++) {
        const uint64_t bytes = panel_bytes(gemm, array);
        if (bytes)
            MOE_TRY(rocm_host->upload(weights->source,
                                      self->arrays[array] + ((uint64_t)expert * gemm->matrix.panels + first) * bytes,
                                      packed + array_offset(gemm, array, count), count * bytes, error));
    }
    return MOE_OK;
}

static moe_status pack_task(void *context, uint64_t task, uint32_t worker, moe_error *error)
{
    (void)worker;
    const job *self = context;
    const rocm_gemm *gemm = self->gemm;
    const uint64_t packed_bytes = array_offset(gemm, NUM_ARRAYS, self->task_panels);
    const uint64_t codes_bytes = gemm->mxfp4 ? ROCM_FRAGMENT_ROWS * code_row_bytes(gemm) : 0;
    const uint64_t floats = ROCM_FRAGMENT_ROWS * moe_ceil_div(gemm->cols, gemm->mxfp4 ? ROCM_BLOCK_COLS : 1);
    const uint64_t bytes = packed_bytes + codes_bytes + (floats + 2 * (uint64_t)gemm->rows) * sizeof(float);
    uint8_t *packed = calloc(bytes, 1);
    if (!packed)
        return rocm_host->fail(error, MOE_ERROR_MEMORY, "packing weights needs %llu more bytes of host memory",
                               (unsigned long long)bytes);
    float *numbers = (float *)(packed + packed_bytes + codes_bytes);
    const scratch room = {.codes = packed + packed_bytes,
                          .scales = numbers,
                          .values = numbers,
                          .bias = {numbers + floats, numbers + floats + gemm->rows}};
    const moe_status status = pack_run(self, task, &room, packed, error);
    free(packed);
    return status;
}

moe_status rocm_pack(rocm_gemm *gemm, const rocm_arch *arch, const rocm_weights *weights, moe_error *error)
{
    rocm_matrix *matrix = &gemm->matrix;
    void *memory = NULL;
    MOE_TRY(rocm_host->allocate(weights->source, MOE_MEMORY_DEVICE, rocm_packed_bytes(gemm), &memory, error));

    job self = {.gemm = gemm, .weights = weights, .cdna4 = arch->cdna4};
    self.task_panels = MOE_MIN(moe_ceil_div(TASK_BYTES, panel_bytes(gemm, CODES)), matrix->panels);
    for (int array = 0; array < NUM_ARRAYS; array++)
        self.arrays[array] = (uint8_t *)memory + array_offset(gemm, array, (uint64_t)gemm->experts * matrix->panels);
    matrix->codes = self.arrays[CODES];
    matrix->scales = self.arrays[SCALES];
    matrix->row_factors = (const float *)self.arrays[FACTORS];
    matrix->bias = gemm->has_bias ? (const float *)self.arrays[BIAS] : NULL;

    const uint64_t tasks = gemm->experts * moe_ceil_div(matrix->panels, self.task_panels);
    return rocm_host->parallel_for(weights->source, tasks, pack_task, &self, error);
}
