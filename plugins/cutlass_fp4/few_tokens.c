#include "cutlass_fp4/few_tokens.h"

enum {
    MOST_PAIRS = 128,   /* up to here, per_pair divides every row exactly */
    DECODE_TOKENS = 16, /* so many never take the GEMMs */
    FEW_EXPERT_ROWS = 4 /* with more, many experts would need a second group of rows */
};

/* These were fitted to a sweep of every split, over the shapes of `moe bench` at 1 to 16 tokens on Hopper. */
enum {
    BLOCK_WARPS = 16,     /* two such blocks share a multiprocessor, and one loads while the other starts or ends */
    UNGROUPED_TOKENS = 2, /* so few share too little to repay the search for an expert's pairs */
    SMALL_TEAM = 4,       /* the least that quantizes a stage of every row of a group in one round */
    LARGE_TEAM = 8,
    SPLIT_STAGES = 4,     /* a warp with fewer spends much of its time on starting and on adding up */
    LONG_ROW_STAGES = 16, /* from here on, that is worth it to occupy the device */
    BUSY_EXPERT_ROWS = 3  /* from here on, quantizing is so much of the work that teams must be large */
};

bool fp4_prefers_gemv(const fp4_experts *e, uint32_t tokens)
{
    const uint32_t pairs = routing_pairs(&e->routing);
    return !(e->config->needs & MOE_NEEDS_BATCH_INVARIANCE) && e->first.cols % 8 == 0 && pairs <= MOST_PAIRS &&
           tokens <= GEMV_MAX_TOKENS && tokens * pairs <= FP4_GEMV_MAX_ROWS &&
           (tokens <= DECODE_TOKENS || routing_expert_rows(&e->routing, tokens) <= FEW_EXPERT_ROWS);
}

void fp4_load_gemv(const fp4_experts *e, cuda_queue *queue)
{
    const uint32_t shared_bytes = (uint32_t)e->config->device->shared_memory_bytes - GEMV_STATIC_BYTES;
    for (int grouped = 0; grouped < 2; grouped++) {
        cuda_load(queue, fp4_gemv_kernel(e->first.weights.kind, false, grouped), shared_bytes);
        cuda_load(queue, fp4_gemv_kernel(e->down.weights.kind, true, grouped), shared_bytes);
    }
}

/* That a block can have, and a multiprocessor too. */
static uint32_t most_warps(const batch *b)
{
    const uint64_t fitting = (b->config->device->shared_memory_bytes - GEMV_STATIC_BYTES) / FP4_GEMV_WARP_BYTES;
    return (uint32_t)MOE_MIN(fitting, GEMV_MAX_WARPS);
}

static uint32_t tile_fragments(const fp4_gemv_args *args)
{
    return (FP4_PADDING << args->gated) / FP4_GEMV_FRAGMENT_ROWS;
}

static uint32_t stages_of(const fp4_gemv_args *args)
{
    return (uint32_t)moe_ceil_div(args->weights.cols / FP4_GEMV_CHUNK_COLS, FP4_GEMV_STAGE_CHUNKS);
}

/* A launch's work, and the warps that the device holds at once. */
typedef struct load {
    uint32_t fragments, stages, device_warps, block_warps;
} load;

static load load_of(const batch *b, const fp4_gemv_args *args, uint32_t matrices)
{
    return (load){matrices * (args->weights.rows / FP4_GEMV_FRAGMENT_ROWS), stages_of(args),
                  most_warps(b) * b->config->device->compute_units, MOE_MIN(most_warps(b), BLOCK_WARPS)};
}

static uint32_t within(uint64_t wanted, uint64_t most)
{
    return (uint32_t)MOE_MAX(MOE_MIN(wanted, most), 1);
}

static uint32_t power_of_two_within(uint32_t wanted, uint32_t most)
{
    return 1U << (31 - __builtin_clz(within(wanted, most)));
}

static fp4_gemv_split split_by_pair(const batch *b, const fp4_gemv_args *args)
{
    const load l = load_of(b, args, b->rows);
    uint32_t splits = within(moe_ceil_div(l.stages, SPLIT_STAGES), 2 * l.device_warps / l.fragments);
    if (l.stages >= LONG_ROW_STAGES && 2 * splits * l.fragments <= l.device_warps)
        splits *= 2;
    splits = within(splits, l.block_warps);
    const uint32_t team = 2 * splits * l.fragments > l.device_warps ? SMALL_TEAM : LARGE_TEAM;
    return (fp4_gemv_split){FP4_BY_PAIR, power_of_two_within(team, l.block_warps / splits), splits};
}

static fp4_gemv_split split_by_expert(const batch *b, const fp4_gemv_args *args)
{
    const routing *r = &b->routing;
    const double expert_rows = routing_expert_rows(r, r->tokens);
    const double picked = MOE_MIN(r->num_experts, r->num_ids) * (1 - exp(-expert_rows)) + r->num_shared;
    const load l = load_of(b, args, within((uint64_t)ceil(picked), b->rows));
    const uint32_t filling = (l.device_warps + l.fragments / 2) / l.fragments;
    const uint32_t splits = within(MOE_MIN(filling, l.stages / (SPLIT_STAGES - 1)), l.block_warps / SMALL_TEAM);
    const bool large = (splits == 1 && l.stages > 2) || expert_rows >= BUSY_EXPERT_ROWS;
    return (fp4_gemv_split){routing_experts(r) < b->rows ? FP4_BY_EXPERT : FP4_BY_FIRST_PAIR,
                            power_of_two_within(large ? LARGE_TEAM : SMALL_TEAM, l.block_warps / splits), splits};
}

/* Teams grow as long as most multiprocessors have a block. Where blocks take turns, short rows want small ones. */
static fp4_gemv_split split_by_token(const batch *b, const fp4_gemv_args *args)
{
    const load l = load_of(b, args, b->rows);
    const uint32_t pairs = routing_pairs(&b->routing), pair_warps = most_warps(b) / pairs;
    const uint64_t useful = moe_ceil_div(l.stages, l.stages <= SPLIT_STAGES ? SPLIT_STAGES / 2 : SPLIT_STAGES);
    const uint32_t splits = within(MOE_MIN(useful, l.device_warps / l.fragments), pair_warps);
    const uint32_t least_blocks = within(b->config->device->compute_units * 2 / 3, UINT32_MAX);
    uint32_t team = MOE_MIN(l.fragments / pairs / least_blocks, LARGE_TEAM);
    if (l.fragments > l.device_warps)
        team = MOE_MIN(team, l.stages - 1);
    return (fp4_gemv_split){FP4_BY_TOKEN, power_of_two_within(team, pair_warps / splits), splits};
}

static void launch(batch *b, fp4_gemv_args args, fp4_gemv_split split, bool down)
{
    args.split = split;
    const uint32_t pairs = routing_pairs(&b->routing), block_pairs = split.by == FP4_BY_TOKEN ? pairs : 1;
    args.split_chunks = (uint32_t)moe_ceil_div(stages_of(&args), split.splits) * FP4_GEMV_STAGE_CHUNKS;
    args.team_shift = (uint32_t)__builtin_ctz(split.team_warps);
    args.per_split = (uint32_t)moe_ceil_div(1 << 16, split.splits);
    args.per_pair = (uint32_t)moe_ceil_div(1 << 16, pairs);
    const uint32_t warps = block_pairs * split.splits * split.team_warps;
    const cuda_shape shape = {{tile_fragments(&args) / split.team_warps,
                               split.by == FP4_BY_EXPERT ? routing_experts(&b->routing) : b->rows / block_pairs,
                               args.weights.rows / FP4_PADDING >> args.gated},
                              32 * warps,
                              warps * FP4_GEMV_WARP_BYTES};
    const bool grouped = split.by == FP4_BY_EXPERT || split.by == FP4_BY_FIRST_PAIR;
    cuda_launch(&b->queue, fp4_gemv_kernel(args.weights.kind, down, grouped), shape, &args);
}

static fp4_gemv_args args_of(const fp4_experts *e, const batch *b, const fp4_matrix *m)
{
    const moe_activation *activation = &e->config->experts->activation;
    return (fp4_gemv_args){.routing = b->routing,
                           .weights = m->weights,
                           .biases = m->biases,
                           .hidden_size = e->first.cols,
                           .is_bf16 = e->config->dtype == MOE_BF16,
                           .gated = m->num_roles == 2,
                           .accumulate = (e->config->needs & MOE_NEEDS_ACCUMULATE) != 0,
                           .function = activation->function,
                           .glu = glu_of(activation),
                           .shifts = {2, 16, 256}};
}

/* A block that sums a token's pairs reads an expert again for each of its tokens, but saves the launch of `combine`. */
static bool sums_pairs(const fp4_experts *e, const batch *b)
{
    const double slowness = 0.92;
    const fp4_weights *w = &e->down.weights;
    const uint64_t expert_bytes = (uint64_t)w->rows * (w->cols / 2 + moe_block_count(w->kind, w->cols));
    return batch_prefers_gemv(e->config, b->routing.tokens, 3 * expert_bytes, FP4_GEMV_WARP_BYTES, slowness);
}

void fp4_run_few_tokens(const fp4_experts *e, batch *b, float *activations, uint16_t *products)
{
    const bool combines = !sums_pairs(e, b);
    const bool by_pair = b->routing.tokens == 1 || (b->routing.tokens <= UNGROUPED_TOKENS && !combines);
    b->queue.pdl = true; /* every GPU of this plugin has it, but CUTLASS's kernels are built without */
    fp4_gemv_args first = args_of(e, b, &e->first), down = args_of(e, b, &e->down);
    first.input = b->input;
    first.output = activations;
    first.row_of_pair = combines ? b->sorted.row_of_pair : NULL;
    launch(b, first, by_pair ? split_by_pair(b, &first) : split_by_expert(b, &first), false);
    down.input = activations;
    down.output = combines ? products : b->output;
    launch(b, down, combines ? split_by_expert(b, &down) : split_by_token(b, &down), true);
    if (combines)
        batch_combine_with(b, combine_bf16_kernel(e->config->dtype, false),
                           (combine_args){.rows = products, .row_stride = down.weights.rows});
    b->queue.pdl = false;
}
