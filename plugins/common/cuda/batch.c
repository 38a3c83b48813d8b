#include "common/cuda/batch.h"

#include "base/numeric.h"

enum {
    MAX_BATCH_ROWS = 1 << 17, /* the sort's work grows with the square of this */
    MAX_BATCH_BYTES = 1 << 30 /* of the caller's buffers, and of the input; it keeps their offsets within 32 bits */
};

const char *routing_probe(const moe_experts_config *experts, moe_error *reason)
{
    if (experts->num_experts + experts->num_shared <= SORT_MAX_EXPERTS)
        return NULL;
    return cuda_host->refuse(reason, "the bank has %u routed and %u shared experts; it takes %d in all",
                             experts->num_experts, experts->num_shared, SORT_MAX_EXPERTS);
}

routing routing_describe(const moe_op_config *config)
{
    if (config->kind == MOE_OP_LINEAR)
        return (routing){.num_shared = 1};
    const moe_experts_config *e = config->experts;
    return (routing){.top_k = e->top_k,
                     .num_ids = e->num_ids,
                     .num_experts = e->num_experts,
                     .num_shared = e->num_shared,
                     .weight_on_input = (config->needs & MOE_NEEDS_WEIGHT_ON_INPUT) != 0};
}

moe_status routing_prepare(const moe_op_config *config, moe_source *source, routing *r, moe_error *error)
{
    cuda_queue queue = cuda_begin(config->device->index, NULL, false);
    cuda_load(&queue, sort_kernel(), 0);
    cuda_load(&queue, combine_kernel(config->dtype), 0);
    MOE_TRY(cuda_end(&queue, "loading the sorting kernels", error));
    return cuda_host->expert_map(source, &r->expert_map, error);
}

uint32_t batch_limit(const moe_op_config *config, uint64_t token_bytes)
{
    const routing r = routing_describe(config);
    const uint64_t by_bytes = MAX_BATCH_BYTES / MOE_MAX(token_bytes, 2ULL * batch_input_cols(config));
    return (uint32_t)MOE_MAX(MOE_MIN(by_bytes, MAX_BATCH_ROWS / routing_pairs(&r)), 1);
}

static uintptr_t carve(batch *b, uintptr_t next)
{
    const uint64_t rows = (uint64_t)b->routing.tokens * routing_pairs(&b->routing);
    b->sorted.totals = cuda_take(&next, sizeof(row_totals));
    b->sorted.tiles = cuda_take(&next, (routing_experts(&b->routing) + rows / 8) * sizeof(row_tile));
    b->sorted.row_of_pair = cuda_take(&next, 4 * rows);
    b->sorted.token = cuda_take(&next, 4 * rows);
    b->sorted.expert = cuda_take(&next, 4 * rows);
    b->sorted.input_weight = cuda_take(&next, 4 * rows);
    b->sorted.output_weight = cuda_take(&next, 4 * rows);
    return next;
}

uint64_t batch_workspace_bytes(const moe_op_config *config, uint32_t tokens)
{
    batch b = {.config = config, .routing = routing_describe(config)};
    b.routing.tokens = tokens;
    return carve(&b, CUDA_ALIGNMENT); /* the most that aligning the workspace can cost */
}

batch batch_begin(const moe_op_config *config, const routing *r, const moe_op_args *args, bool pdl)
{
    batch b = {.config = config, .queue = cuda_begin(config->device->index, args->stream, pdl), .routing = *r};
    if (config->needs & MOE_NEEDS_POOL)
        b.routing.expert_map = args->expert_map;
    return b;
}

bool batch_next(batch *b, const moe_op_args *args, uint32_t limit, uintptr_t *workspace)
{
    routing *r = &b->routing;
    b->first_token += r->tokens;
    const uint64_t first = b->first_token, left = args->num_tokens - first;
    if (left == 0)
        return false;
    r->tokens = (uint32_t)moe_ceil_div(left, moe_ceil_div(left, limit));
    if (r->top_k) {
        r->ids = args->expert_ids + first * r->top_k;
        r->weights = args->expert_weights + first * r->top_k;
    }
    if (b->config->kind == MOE_OP_EXPERTS && args->shared_weights)
        r->shared_weights = args->shared_weights + first;
    b->rows = r->tokens * routing_pairs(r);
    b->input = (const uint16_t *)args->input + first * batch_input_cols(b->config);
    b->output = (uint16_t *)args->output + first * batch_output_cols(b->config);
    *workspace = carve(b, moe_round_up((uintptr_t)args->workspace, CUDA_ALIGNMENT));
    return true;
}

void batch_combine_with(batch *b, const void *kernel, combine_args args)
{
    args.row_of_pair = b->sorted.row_of_pair;
    args.output = b->output;
    args.cols = batch_output_cols(b->config);
    args.pairs = routing_pairs(&b->routing);
    args.accumulate = (b->config->needs & MOE_NEEDS_ACCUMULATE) != 0;
    const uint32_t across = (uint32_t)moe_ceil_div(args.cols, (uint64_t)COMBINE_THREADS * COMBINE_COLS);
    const cuda_shape shape = {{b->routing.tokens, across}, COMBINE_THREADS, 0};
    cuda_launch(&b->queue, kernel, shape, &args);
}

void batch_combine(batch *b, const void *rows, uint32_t stride, bool weighted)
{
    const combine_args args = {
        .rows = rows, .row_weight = weighted ? NULL : b->sorted.output_weight, .row_stride = stride};
    batch_combine_with(b, combine_kernel(b->config->dtype), args);
}
