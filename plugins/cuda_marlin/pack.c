/* From canonical bands to the layout of layout.h, a tile at a time. The device never holds anything but the result. */
#include <stdlib.h>

#include "base/numeric.h"
#include "cuda_marlin/bank.h"

enum {
    UPLOAD_BYTES = 1 << 20 /* a task packs about this much, or one tile, and uploads it in one copy */
};

typedef struct packer {
    const projection *p;
    moe_dtype dtype;
    moe_source *source;
    uint8_t *device;
    uint32_t task_tiles, expert_tasks;
    uint32_t source_groups;
    uint64_t row_bytes; /* of a canonical row, padded to whole chunks */
} packer;

/* One tile's rows in canonical form. If interleaved, gate fills the first half and up the second. */
typedef struct tile_rows {
    uint8_t *codes;
    float *scales;
    uint8_t *zeros;
    float global_scale[2];
    float *biases[2];      /* of the whole matrix */
    uint16_t *scale_codes; /* of one strip, by place */
} tile_rows;

static uint32_t source_count(const projection *p)
{
    return p->interleaved ? 2 : 1;
}

static uint32_t row_at(const projection *p, uint32_t strip, uint32_t place)
{
    return p->interleaved ? place % 2 * (TILE_ROWS / 2) + strip * (STRIP_ROWS / 2) + place / 2
                          : strip * STRIP_ROWS + place;
}

static moe_status read_tile(const packer *k, uint32_t expert, uint32_t tile, tile_rows *t, moe_error *error)
{
    const projection *p = k->p;
    const uint32_t height = TILE_ROWS / source_count(p), rows = MOE_MIN(height, p->rows - tile * height);
    if (rows < height || p->cols % CHUNK_COLS != 0) {
        memset(t->codes, 0, TILE_ROWS * k->row_bytes);
        memset(t->scales, 0, sizeof(float) * TILE_ROWS * k->source_groups);
        memset(t->zeros, 0, (size_t)TILE_ROWS * k->source_groups);
    }
    for (uint32_t i = 0; i < source_count(p); i++) {
        const uint64_t top = (uint64_t)i * height;
        moe_band band =
            MOE_INIT(moe_band, .first_row = tile * height, .rows = rows, .codes = t->codes + top * k->row_bytes,
                     .codes_stride_bytes = k->row_bytes, .scales = t->scales + top * k->source_groups,
                     .zeros = zero_bytes(p->coding) ? t->zeros + top * k->source_groups : NULL);
        const moe_status status = cuda_host->read_band(k->source, i ? MOE_ROLE_UP : p->role, expert, &band, error);
        if (status != MOE_OK)
            return status;
        for (uint32_t half = i; half < 2; half++)
            t->global_scale[half] = band.global_scale;
    }
    return MOE_OK;
}

/* ---- Scales ---- */

/* The power of two by which decode.cuh's unscaled code exceeds the code's value. */
static int decoded_exponent(coding c, bool is_bf16, uint32_t half)
{
    switch (c) {
    case CODING_FP8:
    case CODING_MXFP8:
        return is_bf16 ? -120 : -8;
    case CODING_FP4:
        return is_bf16 ? -126 : -14;
    default:
        return (is_bf16 ? -133 : 0) + (c != CODING_INT8 && half ? 4 : 0);
    }
}

/* The exponent that the largest scale is given: the most with which no decoded weight overflows. */
static int top_exponent(coding c, bool is_bf16)
{
    return is_bf16 ? 126 : scale_bytes(c) == 1 ? 15 : c == CODING_FP8 ? 14 : 7;
}

/* For a scale below 2, relative to the top exponent. One that is more than 2^29 times smaller becomes 0. */
static uint16_t small_scale(float relative)
{
    const int32_t bits = (int32_t)(moe_f32_bits(fabsf(relative)) >> 20) - (127 - SMALL_SCALE_TOP) * 8;
    return (uint16_t)(bits < 8 ? 0 : bits);
}

/* An 8-bit scale has no sign, so its codes take it. */
static void negate_codes(const packer *k, uint8_t *row, uint32_t group)
{
    const uint32_t bits = code_bits(k->p->coding), block = k->p->format.block_cols;
    for (uint64_t col = (uint64_t)group * block; col < MOE_MIN((group + 1ULL) * block, k->p->cols); col++)
        row[col * bits / 8] ^= (uint8_t)(1U << (col * bits % 8 + bits - 1));
}

/* Returns the size of a row's largest scale. The sizes of floats are in the order of their bits. */
static float settle_scales(const packer *k, tile_rows *t, uint64_t row)
{
    const float *scales = t->scales + row * k->source_groups;
    int32_t largest = 0, signs = 0;
    for (size_t g = 0; g < k->source_groups; g++) {
        const int32_t bits = (int32_t)moe_f32_bits(scales[g]);
        largest = MOE_MAX(largest, bits & INT32_MAX);
        signs |= bits;
    }
    for (uint32_t g = 0; g < k->source_groups && signs < 0 && scale_bytes(k->p->coding) == 1; g++)
        if (scales[g] < 0)
            negate_codes(k, t->codes + row * k->row_bytes, g);
    return moe_f32_from_bits((uint32_t)largest);
}

/* Fills in scale_codes for one half of a strip, and returns its factor. */
static double encode_scales(const packer *k, tile_rows *t, uint32_t strip, uint32_t half)
{
    const projection *p = k->p;
    const coding c = p->coding;
    const moe_dtype dtype = k->dtype;
    const bool is_bf16 = dtype == MOE_BF16;
    const size_t groups = k->source_groups;
    float largest = 0;
    for (uint32_t place = half; place < STRIP_ROWS; place += 2)
        largest = fmaxf(largest, settle_scales(k, t, row_at(p, strip, place)));

    /* A power of two keeps narrow scales exact. Wider ones must be rounded, and then the largest at least is exact. */
    const bool exact = scale_bytes(c) == 1 || p->format.scale_type == dtype || p->format.scale_type == MOE_BF16;
    const double inverse = largest == 0 ? 0 : exact ? ldexp(1, -ilogbf(largest)) : 1.0 / largest;
    const double top = ldexp(1, top_exponent(c, is_bf16));
    for (uint32_t place = half; place < STRIP_ROWS; place += 2) {
        const float *from = t->scales + row_at(p, strip, place) * groups;
        uint16_t *to = t->scale_codes + place * groups;
        for (size_t g = 0; g < groups && scale_bytes(c) == 1; g++)
            to[g] = small_scale((float)(from[g] * inverse));
        for (size_t g = 0; g < groups && scale_bytes(c) == 2; g++)
            to[g] = moe_half_encode(dtype, (float)(from[g] * inverse * top));
    }
    return largest == 0 ? 0 : ldexp(t->global_scale[half] / (inverse * top), -decoded_exponent(c, is_bf16, half));
}

/* Writes a strip's group records, which are `stride` apart. */
static void pack_groups(const packer *k, const tile_rows *t, uint32_t strip, uint8_t *restrict to, uint64_t stride)
{
    const projection *p = k->p;
    const coding c = p->coding;
    const size_t groups = k->source_groups;
    for (uint32_t g = 0; g < p->groups; g++, to += stride) {
        const size_t from = MOE_MIN((uint64_t)g * p->group_cols / p->format.block_cols, groups - 1);
        const uint16_t *codes = t->scale_codes + from;
        for (size_t place = 0; place < STRIP_ROWS && scale_bytes(c) == 1; place++)
            to[place] = (uint8_t)codes[place * groups];
        for (size_t place = 0; place < STRIP_ROWS && scale_bytes(c) == 2; place++)
            memcpy(to + 2 * place, codes + place * groups, 2);
        for (uint32_t place = 0; place < STRIP_ROWS && zero_bytes(c); place++)
            to[2 * STRIP_ROWS + place] = (uint8_t)(t->zeros[row_at(p, strip, place) * groups + from]
                                                   << (c == CODING_INT4_ZEROS ? place % 2 * 4 : 0));
    }
}

/* Converts one half of a strip of float weights to the activations' type, in place, and returns its factor. */
static double convert_floats(const packer *k, tile_rows *t, uint32_t strip, uint32_t half)
{
    const projection *p = k->p;
    const moe_dtype from = p->format.element;
    if (from == k->dtype)
        return t->global_scale[half];
    float largest = 0;
    for (uint32_t place = half; place < STRIP_ROWS && k->dtype == MOE_F16; place += 2)
        for (uint32_t col = 0; col < p->cols; col++) {
            const float size = fabsf(moe_load_float(from, t->codes + row_at(p, strip, place) * k->row_bytes, col));
            largest = MOE_MAX(largest, size);
        }
    const double gain = isnormal(largest) ? ldexp(1, 14 - ilogbf(largest)) : 1;
    for (uint32_t place = half; place < STRIP_ROWS; place += 2) {
        uint8_t *row = t->codes + row_at(p, strip, place) * k->row_bytes;
        for (uint32_t col = 0; col < p->packed.chunks * CHUNK_COLS; col++)
            moe_store_float(k->dtype, row, col, (float)(moe_load_float(from, row, col) * gain));
    }
    return t->global_scale[half] / gain;
}

/* ---- Codes ---- */

/* A word for each step of a chunk. */
typedef uint32_t step_words __attribute__((vector_size(4 * CHUNK_STEPS)));

static inline step_words move_bits(step_words words, int from, int to, uint32_t mask)
{
    return (to >= from ? words << (to - from) : words >> (from - to)) & mask * 0x10001 << to;
}

/* Moves the bits of four FP4 codes from their nibbles to where layout.h wants them. */
static inline step_words interlock(step_words nibbles, bool is_bf16)
{
    step_words placed = {0};
    for (int reg = 0; reg < 4; reg++)
        placed |= move_bits(nibbles, 4 * reg, fp4_magnitude_bit(is_bf16, reg), 7) |
                  move_bits(nibbles, 4 * reg + 3, fp4_sign_bit(reg), 1);
    return placed;
}

/* These two write one chunk of lanes 4g to 4g + 3 of a fragment, from its two rows. `to` is lane 4g's first piece. */
static void pack_nibbles(const packer *k, const uint8_t *low, const uint8_t *high, uint8_t *to)
{
    /* Byte t of even[w] has lane t's even column for A registers 2w and 2w + 1. */
    step_words even[2], odd[2];
    uint32_t rows[2][2 * CHUNK_STEPS];
    memcpy(rows[0], low, sizeof rows[0]);
    memcpy(rows[1], high, sizeof rows[1]);
    for (size_t w = 0; w < 2; w++) {
        const step_words of_low = {rows[0][w], rows[0][2 + w], rows[0][4 + w], rows[0][6 + w]};
        const step_words of_high = {rows[1][w], rows[1][2 + w], rows[1][4 + w], rows[1][6 + w]};
        even[w] = (of_low & 0x0f0f0f0f) | (of_high << 4 & 0xf0f0f0f0);
        odd[w] = (of_low >> 4 & 0x0f0f0f0f) | (of_high & 0xf0f0f0f0);
    }
    for (uint32_t t = 0; t < 4; t++) {
        step_words words = (even[0] >> 8 * t & 0xff) | (even[1] >> 8 * t & 0xff) << 8 | (odd[0] >> 8 * t & 0xff) << 16 |
                           odd[1] >> 8 * t << 24;
        if (k->p->coding == CODING_FP4)
            words = k->dtype == MOE_BF16 ? interlock(words, true) : interlock(words, false);
        memcpy(to + t * sizeof words, &words, sizeof words);
    }
}

static void pack_lanes(uint32_t bits, const uint8_t *low, const uint8_t *high, uint32_t *to)
{
    const size_t piece = PIECE_BYTES / 4;
    for (size_t t = 0; t < 4; t++, to += 4)
        for (size_t step = 0; step < CHUNK_STEPS; step++)
            for (size_t w = 0; w < 2; w++) {
                const size_t pair = step * 8 + 4 * w + t; /* of columns */
                if (bits == 8) {
                    to[step / 2 * piece + step % 2 * 2 + w] = low[2 * pair] | (uint32_t)high[2 * pair] << 8 |
                                                              (uint32_t)low[2 * pair + 1] << 16 |
                                                              (uint32_t)high[2 * pair + 1] << 24;
                } else {
                    memcpy(to + step * piece + 2 * w, low + 4 * pair, 4);
                    memcpy(to + step * piece + 2 * w + 1, high + 4 * pair, 4);
                }
            }
}

static void pack_codes(const packer *k, const tile_rows *t, uint32_t strip, uint8_t *to, uint64_t stride)
{
    const coding c = k->p->coding;
    const size_t chunk_bytes = CHUNK_COLS * code_bits(c) / 8;
    for (uint32_t place = 0; place < STRIP_ROWS; place += 2) {
        const uint8_t *low = t->codes + row_at(k->p, strip, place) * k->row_bytes;
        const uint8_t *high = t->codes + row_at(k->p, strip, place + 1) * k->row_bytes;
        uint8_t *lanes = to + (place / 2 % 2 * (strip_code_bytes(c) / 2) + place / 4 * 64);
        for (size_t chunk = 0; chunk < k->p->packed.chunks; chunk++, low += chunk_bytes, high += chunk_bytes) {
            if (code_bits(c) == 4)
                pack_nibbles(k, low, high, lanes + chunk * stride);
            else
                pack_lanes(code_bits(c), low, high, (uint32_t *)(lanes + chunk * stride));
        }
    }
}

/* ---- Tiles ---- */

static void pack_tile(const packer *k, tile_rows *t, uint32_t tile, uint8_t *to)
{
    const projection *p = k->p;
    const packed_matrix *m = &p->packed;
    const uint64_t strips = tile_strips(m, tile), codes = strip_code_bytes(p->coding),
                   record = strip_group_bytes(p->coding);
    const uint32_t height = TILE_ROWS / source_count(p);
    for (uint32_t strip = 0; strip < strips; strip++) {
        float factors[FACTOR_BYTES / sizeof(float)] = {0};
        for (uint32_t half = 0; half < 2; half++)
            factors[half] = (float)(p->coding == CODING_HALF ? convert_floats : encode_scales)(k, t, strip, half);
        memcpy(to + strips * m->factors_at + (uint64_t)strip * FACTOR_BYTES, factors, FACTOR_BYTES);
        if (p->coding != CODING_HALF)
            pack_groups(k, t, strip, to + strips * m->groups_at + strip * record, strips * record);
        pack_codes(k, t, strip, to + strip * codes, strips * codes);

        float *biases = (float *)(to + strips * m->biases_at + (uint64_t)strip * BIAS_BYTES);
        for (uint32_t place = 0; place < STRIP_ROWS && p->biased; place++) {
            const uint32_t at = row_at(p, strip, place), row = tile * height + at % height;
            biases[place] = row < p->rows ? t->biases[at / height][row] : 0;
        }
    }
}

static moe_status pack_task(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    (void)worker;
    const packer *k = context;
    const projection *p = k->p;
    const packed_matrix *m = &p->packed;
    const uint32_t expert = (uint32_t)(index / k->expert_tasks);
    const uint32_t first = (uint32_t)(index % k->expert_tasks) * k->task_tiles,
                   end = MOE_MIN(first + k->task_tiles, tile_count(m));
    const uint64_t bytes = (uint64_t)(MOE_MIN(end * TILE_STRIPS, m->strips) - first * TILE_STRIPS) * m->strip_bytes;
    const uint64_t groups = (uint64_t)TILE_ROWS * k->source_groups, floats = groups + 2ULL * p->rows;

    const uint64_t codes_at = bytes + floats * sizeof(float), zeros_at = codes_at + TILE_ROWS * k->row_bytes;
    uint8_t *packed = malloc(zeros_at + groups + sizeof(uint16_t) * STRIP_ROWS * k->source_groups);
    if (!packed)
        return cuda_host->fail(error, MOE_ERROR_MEMORY, "repacking %llu bytes: out of host memory",
                               (unsigned long long)bytes);
    tile_rows t = {.scales = (float *)(packed + bytes),
                   .codes = packed + codes_at,
                   .zeros = packed + zeros_at,
                   .scale_codes = (uint16_t *)(packed + zeros_at + groups)};

    moe_status status = MOE_OK;
    for (uint32_t i = 0; i < source_count(p) && p->biased && status == MOE_OK; i++) {
        t.biases[i] = t.scales + groups + (uint64_t)i * p->rows;
        status = cuda_host->read_bias(k->source, i ? MOE_ROLE_UP : p->role, expert, t.biases[i], error);
    }
    for (uint32_t tile = first; tile < end && status == MOE_OK; tile++) {
        status = read_tile(k, expert, tile, &t, error);
        if (status == MOE_OK)
            pack_tile(k, &t, tile, packed + tile_offset(m, 0, tile - first));
    }
    if (status == MOE_OK)
        status = cuda_host->upload(k->source, k->device + tile_offset(m, expert, first), packed, bytes, error);
    free(packed);
    return status;
}

moe_status pack_projection(const projection *p, moe_dtype dtype, uint32_t experts, moe_source *source, uint8_t *to,
                           moe_error *error)
{
    packer k = {.p = p, .dtype = dtype, .source = source};
    k.device = to;
    k.task_tiles = MOE_MAX(UPLOAD_BYTES / (TILE_STRIPS * p->packed.strip_bytes), 1);
    k.expert_tasks = (uint32_t)moe_ceil_div(tile_count(&p->packed), k.task_tiles);
    k.source_groups = moe_format_groups(&p->format, p->cols);
    k.row_bytes = (uint64_t)p->packed.chunks * CHUNK_COLS * cuda_host->dtype_bits(p->format.element) / 8;
    return cuda_host->parallel_for(source, (uint64_t)experts * k.expert_tasks, pack_task, &k, error);
}
