/* A bank of FP8 experts: sort -> quantize -> gemm (gate and up, activated and quantized; then down) -> combine. */
#ifndef MOE_FP8_EXPERTS_H
#define MOE_FP8_EXPERTS_H

#include "common/cuda/batch.h"
#include "cuda_fp8/kernels.h"

typedef struct fp8_matrix {
    const moe_op_config *config;
    moe_role roles[2]; /* of a tile's halves */
    const moe_format *formats[2];
    uint32_t rows, cols; /* of each source matrix */
    uint32_t tiles, chunks;
    uint32_t groups; /* scales along a chunk, of the weights or of the input */
    bool whole_rows; /* no row has more than one scale, so the scales can wait for the epilogue */
    bool scales_by_row;
    const uint8_t *weights; /* this and the rest: on the device */
    const float *row_scales;
    const float *biases;
    const float *input_scales; /* for each expert, if they are stored */
} fp8_matrix;

typedef struct fp8_experts {
    const moe_op_config *config;
    routing routing;
    fp8_matrix first, down;
    uint32_t batch_limit;
    bool hopper; /* the kernels have wgmma */
    bool pdl;
} fp8_experts;

static inline uint32_t fp8_chunk_bytes(const fp8_matrix *m)
{
    return FP8_CODE_BYTES + (m->scales_by_row ? 4 * PIPELINE_TILE_ROWS * m->groups : 128);
}

const char *fp8_experts_probe(const moe_op_config *config, moe_error *reason);
void fp8_experts_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes);
moe_status fp8_experts_prepare(const moe_op_config *config, moe_source *source, fp8_experts *e, moe_error *error);
moe_status fp8_experts_run(const fp8_experts *e, const moe_op_args *args, moe_error *error);

#endif
