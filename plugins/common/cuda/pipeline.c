/* The host's side of the sort and of the grouped GEMMs that follow it. */
#include "base/numeric.h"
#include "common/cuda/batch.h"

enum {
    /* These two bound the workspace for split-K: tiles of partial sums, and their tokens for each multiprocessor. */
    MAX_PARTIAL_TILES = 512,
    PARTIAL_TOKENS = 192,
    /* The counters are each launch's tickets, a set of flags for each GEMM of a launch, and pipeline_args.finished. */
    FLAGS_AT = 32,
    SET_FLAGS = MAX_PARTIAL_TILES * PIPELINE_WARPS,
    FINISHED_AT = FLAGS_AT + PIPELINE_MAX_GEMMS * SET_FLAGS
};

enum {
    FEW_ROWS = 2048, /* up to here the sort takes small blocks, and leaves the device idle enough to prefetch */
    PREFETCH_BYTES = 64 << 10 /* for each multiprocessor: about what memory delivers while the sort runs */
};

/* The schedule finds no more splits of an item worth their cost. */
static uint64_t most_splits(uint64_t chunks)
{
    return 1 + (uint64_t)sqrt((double)chunks / 2);
}

/* For one GEMM. */
static uint64_t partial_floats(const batch *b)
{
    const uint64_t by_tokens = MAX_PARTIAL_TILES * moe_round_up(b->routing.tokens, 32);
    const uint64_t by_device = PARTIAL_TOKENS * b->config->device->compute_units;
    /* No matrix has more rows or columns than this, so a small layer has few splits of few items. */
    const bool linear = b->config->kind == MOE_OP_LINEAR;
    const uint32_t width = linear ? batch_output_cols(b->config) : b->config->experts->intermediate_size;
    const uint64_t side = MOE_MAX(batch_input_cols(b->config), 2 * width);
    const uint64_t tile_tokens = (uint64_t)b->routing.tokens * routing_pairs(&b->routing) +
                                 (uint64_t)routing_experts(&b->routing) * PIPELINE_MAX_TOKENS;
    const uint64_t by_layer = tile_tokens * moe_ceil_div(side, PIPELINE_TILE_ROWS) * most_splits(side / 64);
    return MOE_MIN(MOE_MIN(by_tokens, by_device), by_layer) * PIPELINE_TILE_ROWS;
}

static uint32_t counter_count(const batch *b)
{
    return (uint32_t)moe_round_up(FINISHED_AT + 1 + routing_experts(&b->routing), 4);
}

static uintptr_t carve(batch *b, uintptr_t next)
{
    b->counters = cuda_take(&next, 4ULL * counter_count(b));
    b->partials = cuda_take(&next, PIPELINE_MAX_GEMMS * sizeof(float) * partial_floats(b));
    return next;
}

uint64_t batch_sort_bytes(const moe_op_config *config, uint32_t tokens)
{
    batch b = {.config = config, .routing = routing_describe(config)};
    b.routing.tokens = tokens;
    return carve(&b, 0);
}

void batch_sort(batch *b, uintptr_t workspace, weight_tiles first)
{
    carve(b, workspace);
    const uint32_t pairs = b->routing.tokens * b->routing.top_k, threads = b->rows <= FEW_ROWS ? 256 : 1024;
    const uint32_t block_pairs = pairs ? MOE_MIN((uint32_t)moe_round_up(pairs / 64 + 1, 128), threads) : 0;
    /* Without routed pairs there is nothing to count, and the blocks only share the writing of the rows. */
    const uint64_t blocks = pairs ? moe_ceil_div(pairs, block_pairs) : moe_ceil_div(b->rows, threads);
    const sort_args args = {.routing = b->routing,
                            .sorted = b->sorted,
                            .tile_rows = b->tiling.tile_tokens,
                            .blocks = MOE_MAX((uint32_t)blocks, 1),
                            .block_pairs = block_pairs,
                            .num_counters = counter_count(b),
                            .counters = b->counters,
                            .weights = first,
                            .prefetch_bytes = MOE_MIN(first.tile_bytes, PREFETCH_BYTES)};
    const bool prefetches = b->queue.pdl && b->rows <= FEW_ROWS;
    const uint32_t extra = prefetches ? MOE_MIN(b->config->device->compute_units, b->rows * first.tiles) : 0;
    cuda_launch(&b->queue, sort_kernel(),
                (cuda_shape){{args.blocks + extra}, threads, 8 * routing_experts(&b->routing)}, &args);
    b->follows_sort = true;
    b->launches = 0;
}

static void assign_memory(batch *b, pipeline_args *args)
{
    args->totals = b->sorted.totals;
    args->tiles = b->sorted.tiles;
    args->tickets = b->counters + b->launches++;
    args->finished = b->counters + FINISHED_AT;
    args->partials = b->partials;
    args->flags = b->counters + FLAGS_AT;
    args->partial_tokens = MOE_MIN((uint32_t)moe_round_up(b->rows, 16), b->tiling.tile_tokens);
    const uint64_t partials = partial_floats(b) / PIPELINE_TILE_ROWS / args->partial_tokens;
    args->partial_tiles = (uint32_t)MOE_MIN(partials, MAX_PARTIAL_TILES);
}

/* Any number of blocks would do the work. This is enough for the most tickets that there can be. */
static uint32_t blocks_to_launch(const batch *b, const pipeline_args *args)
{
    const uint64_t row_tiles = MOE_MIN(routing_experts(&b->routing), b->rows) + b->rows / b->tiling.tile_tokens;
    uint64_t tickets = 0;
    for (uint32_t i = 0; i < args->num_gemms; i++)
        tickets += row_tiles * args->gemms[i].weight_tiles * most_splits(args->gemms[i].chunks);
    return (uint32_t)MOE_MIN(tickets, b->tiling.blocks);
}

void batch_multiply(batch *b, const void *kernel, pipeline_args *args)
{
    assign_memory(b, args);
    args->may_split = !(b->config->needs & MOE_NEEDS_BATCH_INVARIANCE);
    args->blocks = b->tiling.blocks;
    args->tile_tokens = b->tiling.tile_tokens;
    args->token_unit = b->tiling.token_unit;
    args->follows_sort = b->follows_sort;
    args->ring_bytes = args->stages * args->stage_bytes;
    const cuda_shape shape = {{blocks_to_launch(b, args)}, PIPELINE_THREADS, PIPELINE_JOBS_BYTES + args->ring_bytes};
    cuda_launch(&b->queue, kernel, shape, args);
    b->follows_sort = false;
}
