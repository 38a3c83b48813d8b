#include "common/cuda/route.h"

#include "base/numeric.h"

enum {
    MAX_SPLITS = 16,      /* of router_logits: with more, adding them up costs what they gain */
    INVARIANT_SPLITS = 4, /* for every batch alike, a compromise between one token and thousands */
    ONE_WARP_EXPERTS =
        32 * 32,         /* one warp can choose among this many: a bucket for each lane, which it reads at once */
    FUSED_TOKENS = 32,   /* up to here, one launch does both steps */
    FUSED_ROWS = 1536,   /* whose shared memory this bounds */
    BATCH_TOKENS = 16384 /* bounds the workspace */
};

static uint32_t router_rows(const moe_route_config *route)
{
    return route->router ? route->num_experts : 0;
}

static bool is_extended(const moe_op_config *config)
{
    return config->needs & ROUTE_EXTRA_NEEDS;
}

/* A bf16 weight times a bf16 input scale has 16 significant bits, which two planes hold exactly. */
static uint32_t count_planes(const moe_op_config *config)
{
    const moe_router *router = config->route->router;
    if (!router || router->format.element == config->dtype)
        return 1;
    return config->dtype == MOE_F16 || router->flags & MOE_ROUTER_INPUT_SCALES ? 2 : 3;
}

/* It has no rows if the op only normalizes. */
static router_matrix describe_matrix(const moe_op_config *config)
{
    const moe_route_config *route = config->route;
    return (router_matrix){.planes = count_planes(config),
                           .rows = (uint32_t)moe_round_up(router_rows(route) + route->shared_gate, LOGITS_TILE_ROWS),
                           .stride = (uint32_t)moe_round_up(route->hidden_size, FUSED_STEP_COLS)};
}

enum {
    PLANES,
    BIASES
};

/* A tile is LOGITS_TILE_ROWS rows of one plane. Each plane holds what the ones before it rounded away. */
static moe_status pack_tile(const void *context, const moe_tile *tile, moe_error *error)
{
    const cuda_route *self = context;
    const moe_route_config *route = self->config->route;
    const moe_dtype dtype = self->config->dtype;
    const uint32_t experts = router_rows(route), cols = route->hidden_size;
    const uint32_t top = tile->index * LOGITS_TILE_ROWS % self->matrix.rows;
    const uint32_t plane = tile->index * LOGITS_TILE_ROWS / self->matrix.rows;
    float *values = tile->scratch, *biases = tile->to[BIASES];
    for (uint32_t row = top; row < MOE_MIN(top + LOGITS_TILE_ROWS, experts + route->shared_gate); row++) {
        MOE_TRY(cuda_host->read_values(tile->source, row < experts ? MOE_ROLE_ROUTER : MOE_ROLE_SHARED_WEIGHT, 0,
                                       row < experts ? row : 0, 1, values, error));
        uint16_t *to = (uint16_t *)tile->to[PLANES] + (size_t)(row - top) * self->matrix.stride;
        for (uint32_t earlier = 0; earlier < plane; earlier++)
            for (uint32_t col = 0; col < cols; col++)
                values[col] -= moe_round_to(dtype, values[col]);
        MOE_TRY(cuda_host->convert(dtype, to, MOE_F32, values, cols, error));
    }
    if (!biases || !route->router)
        return MOE_OK;
    if (route->router->flags & MOE_ROUTER_CHOICE_BIAS)
        MOE_TRY(cuda_host->read_values(tile->source, MOE_ROLE_CHOICE_BIAS, 0, 0, 1, biases + experts, error));
    return cuda_host->read_bias(tile->source, MOE_ROLE_ROUTER, 0, biases, error);
}

static moe_packer describe_packer(const cuda_route *route)
{
    const router_matrix *m = &route->matrix;
    const uint32_t tiles = m->planes * m->rows / LOGITS_TILE_ROWS;
    const uint64_t tile_bytes = sizeof(uint16_t) * LOGITS_TILE_ROWS * m->stride;
    /* One more than is needed, so that a shared gate alone still has some. */
    const uint64_t bias_bytes = sizeof(float) * (2 * router_rows(route->config->route) + 1);
    return MOE_INIT(moe_packer, .tiles = tiles,
                    .arrays = {[PLANES] = {tiles * tile_bytes, tile_bytes}, [BIASES] = {bias_bytes, bias_bytes}},
                    .context = route, .pack = pack_tile, .scratch_bytes = sizeof(float) * m->stride);
}

const char *cuda_route_probe(const moe_op_config *config, moe_error *reason)
{
    const moe_router *router = config->route->router;
    if (router && router->scoring > MOE_SCORE_SQRT_SOFTPLUS)
        return cuda_host->refuse(reason, "router scoring %d is unknown to it", (int)router->scoring);
    return NULL;
}

/* Enough that each multiprocessor has a block, if each split then has two chunks. */
static uint32_t count_splits(const moe_op_config *config, const router_matrix *m, uint32_t tokens)
{
    const uint32_t most = MOE_MIN(m->planes * m->stride / (2 * LOGITS_CHUNK_COLS), MAX_SPLITS);
    const uint32_t tiles = m->rows / LOGITS_TILE_ROWS * (uint32_t)moe_ceil_div(tokens, LOGITS_TILE_TOKENS);
    const uint32_t wanted =
        config->needs & MOE_NEEDS_BATCH_INVARIANCE ? INVARIANT_SPLITS : config->device->compute_units / tiles;
    return MOE_MAX(MOE_MIN(wanted, most), 1);
}

/* The most that splits x tokens comes to in a batch of up to so many. */
static uint64_t most_sums(const moe_op_config *config, const router_matrix *m, uint32_t tokens)
{
    const uint64_t filling = (uint64_t)config->device->compute_units * LOGITS_TILE_TOKENS * LOGITS_TILE_ROWS / m->rows;
    const uint64_t all_split = (uint64_t)tokens * count_splits(config, m, 1);
    return config->needs & MOE_NEEDS_BATCH_INVARIANCE ? all_split : MOE_MAX(MOE_MIN(all_split, filling), tokens);
}

static uint32_t choice_bytes(uint32_t experts)
{
    return (uint32_t)moe_round_up(CHOOSE_FIXED_BYTES + CHOOSE_BYTES_PER_EXPERT * experts, 16);
}

static uint32_t choose_shared_bytes(const cuda_route *route)
{
    return choice_bytes(router_rows(route->config->route)) + (uint32_t)sizeof(float) * route->matrix.rows;
}

void cuda_route_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const router_matrix m = describe_matrix(config);
    const moe_packer packer = describe_packer(&(cuda_route){.config = config, .matrix = m});
    sizes->slot_bytes = (m.rows ? moe_packer_bytes(&packer) : 0) + route_extras_bytes(config);
    const uint64_t packet_bytes = PACKET_BYTES_PER_ROW * FUSED_MAX_SPLITS * MOE_MIN(num_tokens, FUSED_TOKENS);
    const uint64_t sums = m.rows ? most_sums(config, &m, MOE_MIN(num_tokens, BATCH_TOKENS)) : 0;
    sizes->workspace_bytes = m.rows * MOE_MAX(sizeof(float) * sums, packet_bytes);
}

static moe_status load_kernels(cuda_route *route, moe_error *error)
{
    cuda_queue queue = cuda_begin(route->config->device->index, NULL, false);
    cuda_load(&queue, identity_kernel(route->config->dtype), 0);
    cuda_load(&queue, logits_kernel(route->config->dtype), LOGITS_SHARED_BYTES);
    cuda_load(&queue, fused_route_kernel(route->config->dtype, is_extended(route->config)), 0);
    route->pdl = cuda_load(&queue, choose_kernel(route->config->dtype, is_extended(route->config)), CHOOSE_MAX_BYTES);
    return cuda_end(&queue, "loading the routing kernels", error);
}

moe_status cuda_route_prepare(const moe_op_config *config, moe_source *source, cuda_route *route, moe_error *error)
{
    *route = (cuda_route){.config = config, .matrix = describe_matrix(config)};
    const moe_packer packer = describe_packer(route);
    void *arrays[MOE_PACKER_ARRAYS] = {0};
    if (route->matrix.rows)
        MOE_TRY(cuda_host->load_slots(source, &packer, arrays, error));
    MOE_TRY(route_extras_load(cuda_host, config, source, &route->extras, error));
    route->matrix.data = arrays[PLANES];
    route->biases = arrays[BIASES];
    return load_kernels(route, error);
}

/* The columns are cut so that each multiprocessor has about one block, and each warp two steps at least. */
static void launch_fused(const cuda_route *route, fused_route_args args, cuda_queue *queue)
{
    const router_matrix *m = &route->matrix;
    const uint32_t whole = (uint32_t)moe_ceil_div(args.logits.tokens, FUSED_BLOCK_TOKENS) * args.row_blocks;
    const uint32_t most_splits = MOE_MIN(m->stride / (2 * FUSED_WARPS * FUSED_STEP_COLS), FUSED_MAX_SPLITS);
    args.splits = MOE_MAX(MOE_MIN(route->config->device->compute_units / whole, most_splits), 1);
    const cuda_shape shape = {{whole * args.splits + args.logits.tokens},
                              32 * FUSED_WARPS,
                              CHOOSE_FIXED_BYTES + FUSED_BYTES_PER_ROW * m->rows};
    cuda_launch(queue, fused_route_kernel(route->config->dtype, is_extended(route->config)), shape, &args);
}

static void launch_choose(const cuda_route *route, choose_args args, uint32_t tokens, cuda_queue *queue)
{
    const moe_op_config *config = route->config;
    /* Several warps are quicker for a token, as long as the device has nothing else for them to do. */
    const bool idle = tokens <= 2 * config->device->compute_units && !(config->needs & MOE_NEEDS_BATCH_INVARIANCE);
    const bool wide = idle || config->needs & MOE_NEEDS_INPUT_NORM || args.experts > ONE_WARP_EXPERTS;
    args.sums_at = choice_bytes(args.experts);
    const cuda_shape shape = {{tokens}, wide ? CHOOSE_MAX_THREADS : 32, choose_shared_bytes(route)};
    cuda_launch(queue, choose_kernel(config->dtype, is_extended(config)), shape, &args);
}

static void launch_batch(const cuda_route *route, const moe_op_args *args, uint64_t first, uint32_t tokens,
                         choose_args choose, cuda_queue *queue)
{
    const moe_op_config *config = route->config;
    const moe_route_config *r = config->route;
    const uint32_t begin = args->expert_ids && !args->logits ? 0 : router_rows(r);
    const uint32_t end = router_rows(r) + r->shared_gate;
    /* A block for each token waits for the others, which need room beside them, also on a partition of the GPU. */
    const bool fuses = tokens <= FUSED_TOKENS && route->matrix.rows <= FUSED_ROWS &&
                       !(config->needs & MOE_NEEDS_BATCH_INVARIANCE) &&
                       tokens <= cuda_stream_multiprocessors(queue, config->device) / 2;
    const uint32_t block_rows = fuses ? FUSED_BLOCK_ROWS : LOGITS_TILE_ROWS;
    const logits_args logits = {.matrix = route->matrix,
                                .input = (const uint16_t *)args->input + first * r->hidden_size,
                                .sums = args->workspace,
                                .tokens = tokens,
                                .cols = r->hidden_size,
                                .first_row = begin / block_rows * block_rows};
    const uint32_t row_blocks = (uint32_t)moe_ceil_div(end - logits.first_row, block_rows);
    if (begin != end && fuses) {
        launch_fused(route, (fused_route_args){logits, choose, args->workspace, .row_blocks = row_blocks}, queue);
        return;
    }
    if (begin != end) {
        choose.splits = count_splits(config, &route->matrix, tokens);
        choose.first_row = logits.first_row;
        choose.end_row = end;
        const cuda_shape shape = {{row_blocks, (uint32_t)moe_ceil_div(tokens, LOGITS_TILE_TOKENS), choose.splits},
                                  LOGITS_THREADS,
                                  LOGITS_SHARED_BYTES};
        cuda_launch(queue, logits_kernel(config->dtype), shape, &logits);
    }
    launch_choose(route, choose, tokens, queue);
}

static norm_args describe_norm(const cuda_route *route, const moe_op_args *args, uint64_t first)
{
    const moe_route_config *r = route->config->route;
    if (!route->extras.norm_weight || (!args->output && args->logits))
        return (norm_args){0};
    return (norm_args){.input = (const uint16_t *)args->input + first * r->hidden_size,
                       .output = args->output ? (uint16_t *)args->output + first * r->hidden_size : NULL,
                       .weight = route->extras.norm_weight,
                       .cols = r->hidden_size,
                       .epsilon = r->input_norm_epsilon};
}

static moe_status run_identity_experts(const cuda_route *route, const moe_op_args *args, moe_error *error)
{
    const moe_route_config *r = route->config->route;
    const identity_args identity = {.input = args->input,
                                    .output = args->output,
                                    .ids = args->expert_ids,
                                    .weights = args->expert_weights,
                                    .cols = r->hidden_size,
                                    .top_k = r->top_k,
                                    .first_id = r->num_experts - r->num_identity_experts,
                                    .num_ids = r->num_identity_experts};
    const uint32_t blocks = (uint32_t)moe_ceil_div(r->hidden_size, (uint64_t)IDENTITY_THREADS * IDENTITY_COLS);
    cuda_queue queue = cuda_begin(route->config->device->index, args->stream, route->pdl);
    cuda_launch(&queue, identity_kernel(route->config->dtype),
                (cuda_shape){{args->num_tokens, blocks}, IDENTITY_THREADS, 0}, &identity);
    return cuda_end(&queue, "launching the identity experts", error);
}

moe_status cuda_route_run(const cuda_route *route, const moe_op_args *args, moe_error *error)
{
    const moe_route_config *r = route->config->route;
    if (r->num_identity_experts)
        return run_identity_experts(route, args, error);
    cuda_queue queue = cuda_begin(route->config->device->index, args->stream, route->pdl);
    for (uint64_t first = 0; first < args->num_tokens; first += BATCH_TOKENS) {
        const uint32_t tokens = (uint32_t)MOE_MIN(args->num_tokens - first, BATCH_TOKENS);
        choose_args choose = {.sums = args->workspace,
                              .logits = args->logits ? args->logits + first * r->num_experts : NULL,
                              .biases = route->biases,
                              .shared_weights = r->shared_gate ? args->shared_weights + first : NULL,
                              .sums_stride = route->matrix.rows,
                              .experts = router_rows(r),
                              .top_k = r->top_k,
                              .norm = describe_norm(route, args, first)};
        if (args->expert_ids) {
            choose.ids = args->expert_ids + first * r->top_k;
            choose.weights = args->expert_weights + first * r->top_k;
            choose.router = *r->router;
            choose.expert_scales = route->extras.expert_scales;
            choose.token_table = route->extras.token_table;
            choose.image_bias = route->extras.image_bias;
            choose.token_ids = args->token_ids ? args->token_ids + first : NULL;
        }
        launch_batch(route, args, first, tokens, choose, &queue);
    }
    return cuda_end(&queue, "launching the routing kernels", error);
}
