/* From canonical bands to the layout of kernels.h, a tile's rows at a time. */
#include <stdlib.h>

#include "base/try.h"
#include "cutlass_fp4/experts.h"

typedef struct packer {
    const fp4_matrix *m;
    const moe_expert_format *formats;
    moe_source *source;
    uint8_t *codes, *scales; /* on the device */
    float *biases;           /* this and the next: on the host, for all experts; NULL if there are none */
    moe_band *first_bands;   /* [experts][3], by role: for their global scales */
} packer;

/* Each has FP4_PADDING rows. */
typedef struct band_buffers {
    float *stored_scales;
    uint8_t *codes, *linear, *swizzled;
} band_buffers;

static moe_status out_of_memory(moe_error *error)
{
    return cuda_host->fail(error, MOE_ERROR_MEMORY, "repacking FP4 weights: out of host memory");
}

/* Tensor cores take unsigned scales, so a negative one hands its sign to the codes. */
static void encode_scales(const fp4_matrix *m, const moe_format *format, uint32_t rows, const band_buffers *band)
{
    const moe_block_kind kind = m->weights.kind;
    const size_t groups = moe_format_groups(format, m->cols), block_cols = moe_block_cols(kind);
    for (size_t row = 0; row < rows; row++) {
        for (size_t col = 0; col < m->cols; col += block_cols) {
            const float scale = band->stored_scales[row * groups + col / format->block_cols];
            const size_t at = row * m->weights.cols + col;
            band->linear[at / block_cols] =
                kind == MOE_BLOCKS_NVFP4 ? moe_fp8_e4m3_encode(fabsf(scale)) : moe_e8m0_encode(scale);
            for (size_t i = 0; scale < 0 && i < block_cols / 2; i++)
                band->codes[at / 2 + i] ^= 0x88;
        }
    }
}

/* Tasks are numbered as bands are stored. */
static moe_status pack_band(void *context, uint64_t task, uint32_t worker, moe_error *error)
{
    (void)worker;
    const packer *k = context;
    const fp4_matrix *m = k->m;
    const uint32_t bands = m->weights.rows / FP4_PADDING, role_bands = bands / m->num_roles;
    const uint32_t expert = (uint32_t)(task / bands), top = (uint32_t)(task % role_bands) * FP4_PADDING;
    const moe_role role = (moe_role)(m->first_role + task % bands / role_bands);
    const moe_format *format = role == MOE_ROLE_GATE ? &k->formats->gate
                               : role == MOE_ROLE_UP ? &k->formats->up
                                                     : &k->formats->down;
    const uint32_t blocks = moe_block_count(m->weights.kind, m->weights.cols);
    const size_t code_bytes = (size_t)FP4_PADDING * m->weights.cols / 2, scale_bytes = (size_t)FP4_PADDING * blocks;

    band_buffers buffers = {.stored_scales = calloc(1, scale_bytes * (sizeof(float) + 2) + code_bytes)};
    if (!buffers.stored_scales)
        return out_of_memory(error);
    buffers.codes = (uint8_t *)(buffers.stored_scales + scale_bytes);
    buffers.linear = buffers.codes + code_bytes;
    buffers.swizzled = buffers.linear + scale_bytes;
    moe_band band =
        MOE_INIT(moe_band, .first_row = top, .rows = MOE_MIN(m->rows - top, FP4_PADDING), .codes = buffers.codes,
                 .codes_stride_bytes = m->weights.cols / 2, .scales = buffers.stored_scales);
    moe_status status = cuda_host->read_band(k->source, role, expert, &band, error);
    if (status == MOE_OK) {
        encode_scales(m, format, band.rows, &buffers);
        moe_scale_convert(MOE_SCALES_128X4, buffers.swizzled, MOE_SCALES_BY_ROW, buffers.linear, FP4_PADDING, blocks);
        status = cuda_host->upload(k->source, k->codes + task * code_bytes, buffers.codes, code_bytes, error);
    }
    if (status == MOE_OK)
        status = cuda_host->upload(k->source, k->scales + task * scale_bytes, buffers.swizzled, scale_bytes, error);
    if (status == MOE_OK && top == 0 && k->biases)
        status = cuda_host->read_bias(k->source, role, expert, k->biases + task * FP4_PADDING, error);
    if (top == 0)
        k->first_bands[3 * expert + role] = band;
    free(buffers.stored_scales);
    return status;
}

static moe_status pack_matrix(const fp4_experts *e, fp4_matrix *m, moe_band *first_bands, moe_source *source,
                              moe_error *error)
{
    const uint64_t experts = routing_experts(&e->routing), rows = experts * m->weights.rows;
    packer k = {.m = m, .formats = &e->config->experts->format, .source = source, .first_bands = first_bands};
    MOE_TRY(cuda_host->allocate(source, MOE_MEMORY_DEVICE, experts * fp4_code_bytes(&m->weights), (void **)&k.codes,
                                error));
    MOE_TRY(cuda_host->allocate(source, MOE_MEMORY_DEVICE, experts * fp4_scale_bytes(&m->weights), (void **)&k.scales,
                                error));
    m->weights.codes = k.codes;
    m->weights.scales = k.scales;
    if (e->config->needs & MOE_NEEDS_BIAS) {
        k.biases = calloc(rows, sizeof *k.biases);
        if (!k.biases)
            return out_of_memory(error);
    }
    moe_status status = cuda_host->parallel_for(source, rows / FP4_PADDING, pack_band, &k, error);
    if (status == MOE_OK && k.biases)
        status = cuda_keep(source, k.biases, rows * sizeof *k.biases, (const void **)&m->biases, error);
    free(k.biases);
    return status;
}

/* Gate and up keep their own global scales. Their input is one, and takes the larger of their stored scales. */
static fp4_factors factors_of(const fp4_matrix *first, const moe_band *by_role)
{
    const moe_band *gate = &by_role[first->first_role], *up = &by_role[MOE_ROLE_UP], *down = &by_role[MOE_ROLE_DOWN];
    return (fp4_factors){.gate = gate->global_scale,
                         .up = up->global_scale,
                         .down = down->global_scale,
                         .input = fmaxf(gate->input_scale, up->input_scale),
                         .activation = down->input_scale};
}

moe_status fp4_pack(fp4_experts *e, moe_source *source, moe_error *error)
{
    const size_t experts = routing_experts(&e->routing);
    moe_band *first_bands = calloc(experts, 3 * sizeof *first_bands + sizeof(fp4_factors));
    if (!first_bands)
        return out_of_memory(error);
    fp4_factors *factors = (fp4_factors *)(first_bands + 3 * experts);
    moe_status status = pack_matrix(e, &e->first, first_bands, source, error);
    if (status == MOE_OK)
        status = pack_matrix(e, &e->down, first_bands, source, error);
    for (size_t expert = 0; expert < experts; expert++)
        factors[expert] = factors_of(&e->first, first_bands + 3 * expert);
    if (status == MOE_OK)
        status = cuda_keep(source, factors, experts * sizeof *factors, (const void **)&e->factors, error);
    free(first_bands);
    return status;
}
