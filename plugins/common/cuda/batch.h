/* The host's side of a sorted batch: sort -> grouped GEMMs -> combine. A run of many tokens is cut into batches, which
 * bounds its workspace. */
#ifndef MOE_CUDA_BATCH_H
#define MOE_CUDA_BATCH_H

#include "common/cuda/gemv.h"
#include "common/cuda/launch.h"

/* What all the GEMMs of a batch have in common. */
typedef struct tiling {
    uint32_t blocks; /* one or two for each multiprocessor */
    uint32_t tile_tokens;
    uint32_t token_unit;
} tiling;

typedef struct batch {
    const moe_op_config *config;
    cuda_queue queue;
    routing routing;
    uint32_t first_token;
    uint32_t rows;
    const void *input;
    void *output;
    tiling tiling; /* the caller's to set, before batch_sort */
    sorted_rows sorted;
    uint32_t *counters;
    float *partials;
    uint32_t launches; /* of GEMMs, since the sort */
    bool follows_sort; /* the caller's to clear, if it launches a kernel that waits for the sort */
} batch;

static inline uint32_t batch_input_cols(const moe_op_config *config)
{
    return config->kind == MOE_OP_LINEAR ? config->linear->input_size : config->experts->hidden_size;
}

static inline uint32_t batch_output_cols(const moe_op_config *config)
{
    return config->kind == MOE_OP_LINEAR ? config->linear->output_size : config->experts->hidden_size;
}

static inline uint32_t routing_experts(const routing *r)
{
    return r->num_experts + r->num_shared;
}

static inline uint32_t routing_pairs(const routing *r)
{
    return r->top_k + r->num_shared;
}

/* The rows that a routed expert can expect. */
static inline double routing_expert_rows(const routing *r, uint32_t tokens)
{
    return r->num_experts ? (double)tokens * r->top_k / r->num_ids : tokens;
}

/* ---- batch.c ---- */

/* NULL if the sort can take the bank's experts. */
const char *routing_probe(const moe_experts_config *experts, moe_error *reason);

/* Without pointers or tokens. A linear op is one shared expert. */
routing routing_describe(const moe_op_config *config);

/* Finds the expert map, and loads the kernels that this file launches. */
moe_status routing_prepare(const moe_op_config *config, moe_source *source, routing *r, moe_error *error);

/* The most tokens in a batch, if the caller's own buffers take `token_bytes` for each. */
uint32_t batch_limit(const moe_op_config *config, uint64_t token_bytes);

/* The workspace of a batch, short of batch_sort_bytes and the caller's own buffers. */
uint64_t batch_workspace_bytes(const moe_op_config *config, uint32_t tokens);

/* Starts before the first batch. End with cuda_end on the queue. */
batch batch_begin(const moe_op_config *config, const routing *r, const moe_op_args *args, bool pdl);

/* Moves on to the next batch of at most `limit` tokens, if there is one. The caller's buffers start at `*workspace`. */
bool batch_next(batch *b, const moe_op_args *args, uint32_t limit, uintptr_t *workspace);

/* Adds 16-bit rows up into the output. `weighted` says that the routing weights are in them already. */
void batch_combine(batch *b, const void *rows, uint32_t stride, bool weighted);

/* The same with any combining kernel. The caller sets the rows, their stride and weights, and any biases. */
void batch_combine_with(batch *b, const void *kernel, combine_args args);

/* ---- pipeline.c ---- */

uint64_t batch_sort_bytes(const moe_op_config *config, uint32_t tokens);

/* The sort and the GEMMs after it take batch_sort_bytes at `workspace`. Meanwhile some of the weights of the `first`
 * GEMM are fetched into the L2 cache. */
void batch_sort(batch *b, uintptr_t workspace, weight_tiles first);

/* Fills in what `args` lacks: the caller sets the GEMMs and the stages. `args` must be the start of the kernel's
 * argument. */
void batch_multiply(batch *b, const void *kernel, pipeline_args *args);

/* ---- gemv.c ---- */

/* Whether so many tokens take the two launches of gemv.h, given the `warp_bytes` of the second. `slowness` is the time
 * that its kernels take for an expert, even one that another token has just read, over the time that a GEMM takes. */
bool batch_prefers_gemv(const moe_op_config *config, uint32_t tokens, uint64_t expert_bytes, uint32_t warp_bytes,
                        double slowness);

/* Fills in what `plan` lacks: the caller sets its input, tiles, tile_units, chunks, stages, warp_bytes and sums_pairs.
 * `plan` must be the start of the kernel's argument. */
void batch_gemv(batch *b, const void *kernel, gemv_plan *plan);

#endif
