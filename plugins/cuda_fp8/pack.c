/* From canonical bands to the layout of kernels.h, a tile at a time. */
#include <stdatomic.h>
#include <stdlib.h>

#include "base/numeric.h"
#include "cuda_fp8/experts.h"

typedef struct packer {
    const fp8_matrix *m;
    moe_source *source;
    uint8_t *weights;  /* on the device */
    float *row_scales; /* this and the next two: on the host, for all experts; NULL if there are none */
    float *biases;
    float *input_scales; /* [experts][2] */
    atomic_bool scales_differ;
} packer;

/* One half of a tile in canonical form, padded with zero codes. */
typedef struct half_tile {
    moe_band band;
    uint32_t groups;
    uint32_t block_cols;
} half_tile;

static moe_status out_of_memory(moe_error *error)
{
    return cuda_host->fail(error, MOE_ERROR_MEMORY, "repacking FP8 weights: out of host memory");
}

/* Tasks are numbered as tiles are stored. The caller frees band.scales, which holds the codes too. */
static moe_status read_half(const packer *k, uint64_t task, uint32_t half, bool with_codes, half_tile *h,
                            moe_error *error)
{
    const fp8_matrix *m = k->m;
    const uint32_t tile = (uint32_t)(task % m->tiles), stride = m->chunks * FP8_CHUNK_COLS;
    const uint32_t top = (m->roles[0] == m->roles[1] ? 2 * tile + half : tile) * FP8_HALF_ROWS;
    h->groups = moe_format_groups(m->formats[half], m->cols);
    h->block_cols = m->formats[half]->block_cols;
    float *scales = calloc(FP8_HALF_ROWS, sizeof(float) * h->groups + (with_codes ? stride : 0));
    h->band = MOE_INIT(moe_band, .first_row = top, .rows = top < m->rows ? MOE_MIN(m->rows - top, FP8_HALF_ROWS) : 0,
                       .codes_stride_bytes = stride, .scales = scales);
    if (!scales)
        return out_of_memory(error);
    h->band.codes = with_codes ? scales + (size_t)FP8_HALF_ROWS * h->groups : NULL;
    return h->band.rows ? cuda_host->read_band(k->source, m->roles[half], (uint32_t)(task / m->tiles), &h->band, error)
                        : MOE_OK;
}

static moe_status compare_scales(void *context, uint64_t task, uint32_t worker, moe_error *error)
{
    (void)worker;
    packer *k = context;
    moe_status status = MOE_OK;
    for (uint32_t half = 0; half < 2 && status == MOE_OK && !atomic_load(&k->scales_differ); half++) {
        half_tile h;
        status = read_half(k, task, half, false, &h, error);
        for (size_t i = h.groups; status == MOE_OK && i < (size_t)h.band.rows * h.groups; i++)
            if (h.band.scales[i] != h.band.scales[i - h.groups])
                atomic_store(&k->scales_differ, true);
        free(h.band.scales);
    }
    return status;
}

static void pack_half(const fp8_matrix *m, const half_tile *h, size_t half, uint8_t *tile)
{
    const size_t scale_rows = m->scales_by_row ? FP8_HALF_ROWS : 1;
    for (size_t chunk = 0; chunk < m->chunks; chunk++) {
        uint8_t *to = tile + chunk * fp8_chunk_bytes(m);
        for (uint32_t n = 0; n < FP8_HALF_ROWS; n++) {
            const uint8_t *from = (const uint8_t *)h->band.codes + fp8_source_row(n) * h->band.codes_stride_bytes +
                                  chunk * FP8_CHUNK_COLS;
            for (size_t piece = 0; piece < 8; piece++)
                memcpy(to + (half * FP8_HALF_ROWS + n) * FP8_CHUNK_COLS + (piece ^ n % 8) * 16, from + piece * 16, 16);
        }
        for (size_t group = 0; group < m->groups; group++) {
            const size_t col = chunk * FP8_CHUNK_COLS + group * FP8_CHUNK_COLS / m->groups;
            const float *from = h->band.scales + MOE_MIN(col / h->block_cols, h->groups - 1);
            float *scales = (float *)(to + FP8_CODE_BYTES) + (2 * group + half) * scale_rows;
            for (size_t row = 0; row < scale_rows; row++)
                scales[row] = m->whole_rows ? 1 : from[row * h->groups] * h->band.global_scale;
        }
    }
}

static moe_status pack_tile(void *context, uint64_t task, uint32_t worker, moe_error *error)
{
    (void)worker;
    const packer *k = context;
    const fp8_matrix *m = k->m;
    const uint64_t tile_bytes = (uint64_t)m->chunks * fp8_chunk_bytes(m), expert = task / m->tiles;
    uint8_t *tile = calloc(1, tile_bytes + sizeof(float) * m->rows);
    if (!tile)
        return out_of_memory(error);
    float *bias = (float *)(tile + tile_bytes);
    moe_status status = MOE_OK;
    for (uint32_t half = 0; half < 2 && status == MOE_OK; half++) {
        half_tile h;
        status = read_half(k, task, half, true, &h, error);
        if (status == MOE_OK && h.band.rows) {
            pack_half(m, &h, half, tile);
            if (task % m->tiles == 0)
                k->input_scales[2 * expert + half] = h.band.input_scale;
            for (size_t row = 0; k->row_scales && row < h.band.rows; row++)
                k->row_scales[(2 * task + half) * FP8_HALF_ROWS + row] = h.band.scales[row] * h.band.global_scale;
            if (k->biases) {
                status = cuda_host->read_bias(k->source, m->roles[half], (uint32_t)expert, bias, error);
                memcpy(k->biases + (2 * task + half) * FP8_HALF_ROWS, bias + h.band.first_row,
                       sizeof(float) * h.band.rows);
            }
        }
        free(h.band.scales);
    }
    if (status == MOE_OK)
        status = cuda_host->upload(k->source, k->weights + task * tile_bytes, tile, tile_bytes, error);
    free(tile);
    return status;
}

/* Gate and up share their quantized input, which takes the larger of their stored scales. */
static moe_status keep_input_scales(fp8_matrix *m, const packer *k, uint32_t experts, moe_error *error)
{
    for (size_t expert = 0; expert < experts; expert++)
        k->input_scales[expert] = fmaxf(k->input_scales[2 * expert], k->input_scales[2 * expert + 1]);
    return cuda_keep(k->source, k->input_scales, sizeof(float) * experts, (const void **)&m->input_scales, error);
}

moe_status fp8_pack(fp8_matrix *m, uint32_t experts, bool biased, moe_source *source, moe_error *error)
{
    const uint64_t tiles = (uint64_t)experts * m->tiles, rows = tiles * PIPELINE_TILE_ROWS;
    packer k = {.m = m, .source = source, .input_scales = calloc(2ULL * experts + 2 * rows, sizeof(float))};
    if (!k.input_scales)
        return out_of_memory(error);
    k.biases = biased ? k.input_scales + 2ULL * experts : NULL;
    k.row_scales = m->whole_rows ? k.input_scales + 2ULL * experts + rows : NULL;

    /* A format's blocks need not line up with a rank's rows, so only the scales themselves can tell. */
    moe_status status = m->whole_rows ? MOE_OK : cuda_host->parallel_for(source, tiles, compare_scales, &k, error);
    m->scales_by_row = atomic_load(&k.scales_differ);
    if (status == MOE_OK)
        status = cuda_host->allocate(source, MOE_MEMORY_DEVICE, tiles * m->chunks * fp8_chunk_bytes(m),
                                     (void **)&k.weights, error);
    m->weights = k.weights;
    if (status == MOE_OK)
        status = cuda_host->parallel_for(source, tiles, pack_tile, &k, error);
    if (status == MOE_OK && m->whole_rows)
        status = cuda_keep(source, k.row_scales, sizeof(float) * rows, (const void **)&m->row_scales, error);
    if (status == MOE_OK && biased)
        status = cuda_keep(source, k.biases, sizeof(float) * rows, (const void **)&m->biases, error);
    if (status == MOE_OK && m->formats[0]->flags & MOE_FORMAT_STATIC_INPUT)
        status = keep_input_scales(m, &k, experts, error);
    free(k.input_scales);
    return status;
}
