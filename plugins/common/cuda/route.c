#include "common/cuda/route.h"

#include <stdlib.h>

#include "base/numeric.h"

enum {
    FEW_TOKENS = 256,    /* up to here, small blocks keep more of the GPU busy */
    AT_ONCE_TOKENS = 32, /* and up to here, one launch does both steps */
    AT_ONCE_ROWS = 1536, /* whose shared memory this bounds */
    BATCH_TOKENS = 16384 /* bounds the workspace */
};

static uint32_t router_rows(const moe_route_config *route)
{
    return route->router ? route->num_experts : 0;
}

static router_matrix describe_matrix(const moe_op_config *config)
{
    const moe_route_config *route = config->route;
    const bool exact = !route->router || route->router->format.element == config->dtype;
    return (router_matrix){.planes = exact                      ? 1
                                     : config->dtype == MOE_F16 ? 2
                                                                : 3,
                           .rows = (uint32_t)moe_round_up(router_rows(route) + route->shared_gate, LOGITS_LARGE_ROWS),
                           .stride = (uint32_t)moe_round_up(route->hidden_size, LOGITS_STEP_COLS)};
}

static uint64_t matrix_bytes(const router_matrix *m)
{
    return sizeof(uint16_t) * m->planes * m->rows * m->stride;
}

/* One more than is needed, so that a shared gate alone still has some. */
static uint64_t bias_count(const moe_route_config *route)
{
    return 2ULL * router_rows(route) + 1;
}

const char *cuda_route_probe(const moe_op_config *config, moe_error *reason)
{
    const moe_router *router = config->route->router;
    if (router && router->scoring > MOE_SCORE_SPARSEMIXER)
        return cuda_host->refuse(reason, "router scoring %d is unknown to it", (int)router->scoring);
    return NULL;
}

void cuda_route_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const router_matrix m = describe_matrix(config);
    sizes->resident_bytes = matrix_bytes(&m) + sizeof(float) * bias_count(config->route);
    const uint64_t packet_bytes = PACKET_BYTES_PER_ROW * AT_ONCE_MAX_PARTS * MOE_MIN(num_tokens, AT_ONCE_TOKENS);
    sizes->workspace_bytes = m.rows * MOE_MAX(sizeof(float) * MOE_MIN(num_tokens, BATCH_TOKENS), packet_bytes);
}

static moe_status read_weights(const moe_route_config *route, moe_source *source, float *values, float *biases,
                               moe_error *error)
{
    const uint32_t experts = router_rows(route);
    moe_status status = MOE_OK;
    if (route->shared_gate)
        status = cuda_host->read_values(source, MOE_ROLE_SHARED_WEIGHT, 0, 0, 1,
                                        values + (uint64_t)experts * route->hidden_size, error);
    if (status != MOE_OK || !route->router)
        return status;
    status = cuda_host->read_values(source, MOE_ROLE_ROUTER, 0, 0, experts, values, error);
    if (status == MOE_OK)
        status = cuda_host->read_bias(source, MOE_ROLE_ROUTER, 0, biases, error);
    if (status == MOE_OK && route->router->flags & MOE_ROUTER_CHOICE_BIAS)
        status = cuda_host->read_values(source, MOE_ROLE_CHOICE_BIAS, 0, 0, 1, biases + experts, error);
    return status;
}

/* Each plane holds what the ones before it rounded away. */
static void fill_planes(const moe_op_config *config, const router_matrix *m, const float *values, uint16_t *planes)
{
    const uint32_t rows = router_rows(config->route) + config->route->shared_gate, cols = config->route->hidden_size;
    for (uint64_t row = 0; row < rows; row++)
        for (uint64_t col = 0; col < cols; col++) {
            float left = values[row * cols + col];
            for (uint64_t plane = 0; plane < m->planes; plane++) {
                const uint64_t at = (plane * m->rows + row) * m->stride + col;
                moe_store_float(config->dtype, planes, at, left);
                left -= moe_load_float(config->dtype, planes, at);
            }
        }
}

static moe_status load_kernels(cuda_route *route, moe_error *error)
{
    cuda_queue queue = cuda_begin(route->config->device->index, NULL, false);
    cuda_load(&queue, logits_kernel(route->config->dtype, 0), 0);
    cuda_load(&queue, logits_kernel(route->config->dtype, 1), 0);
    cuda_load(&queue, at_once_kernel(route->config->dtype), 0);
    route->chained = cuda_load(&queue, choose_kernel(), 0);
    return cuda_end(&queue, "loading the routing kernels", error);
}

moe_status cuda_route_prepare(const moe_op_config *config, moe_source *source, cuda_route *route, moe_error *error)
{
    *route = (cuda_route){.config = config, .matrix = describe_matrix(config)};
    const uint64_t bytes = matrix_bytes(&route->matrix), num_biases = bias_count(config->route);
    const uint64_t num_values = (uint64_t)route->matrix.rows * config->route->hidden_size;
    float *values = calloc(1, sizeof(float) * (num_values + num_biases) + bytes);
    if (!values)
        return cuda_host->fail(error, MOE_ERROR_MEMORY, "repacking the router: out of host memory");
    float *biases = values + num_values;
    uint16_t *planes = (uint16_t *)(biases + num_biases);

    moe_status status = read_weights(config->route, source, values, biases, error);
    if (status == MOE_OK) {
        fill_planes(config, &route->matrix, values, planes);
        status = cuda_keep(source, planes, bytes, (const void **)&route->matrix.data, error);
    }
    if (status == MOE_OK)
        status = cuda_keep(source, biases, sizeof(float) * num_biases, (const void **)&route->biases, error);
    free(values);
    return status == MOE_OK ? load_kernels(route, error) : status;
}

/* The columns are cut so that each multiprocessor has about one block, and each warp two steps at least. */
static void launch_at_once(const cuda_route *route, at_once_args args, cuda_queue *queue)
{
    const router_matrix *m = &route->matrix;
    const uint32_t whole = (uint32_t)moe_ceil_div(args.logits.tokens, LOGITS_SMALL_TOKENS) * args.row_blocks;
    const uint32_t most_parts = MOE_MIN(m->stride / (2 * AT_ONCE_WARPS * LOGITS_STEP_COLS), AT_ONCE_MAX_PARTS);
    args.parts = MOE_MAX(MOE_MIN(route->config->device->compute_units / whole, most_parts), 1);
    const cuda_shape shape = {{whole * args.parts + args.logits.tokens},
                              32 * AT_ONCE_WARPS,
                              CHOOSE_FIXED_BYTES + AT_ONCE_BYTES_PER_ROW * m->rows};
    cuda_launch(queue, at_once_kernel(route->config->dtype), shape, &args);
}

static void launch_batch(const cuda_route *route, const moe_op_args *args, uint64_t first, uint32_t tokens,
                         const choose_args *choose, cuda_queue *queue)
{
    const moe_op_config *config = route->config;
    const moe_route_config *r = config->route;
    const bool large = tokens > FEW_TOKENS;
    const uint32_t block_rows = large ? LOGITS_LARGE_ROWS : LOGITS_SMALL_ROWS;
    const uint32_t begin = args->expert_ids && !args->logits ? 0 : router_rows(r),
                   end = router_rows(r) + r->shared_gate;
    const logits_args logits = {.matrix = route->matrix,
                                .input = (const uint16_t *)args->input + first * r->hidden_size,
                                .sums = args->workspace,
                                .tokens = tokens,
                                .cols = r->hidden_size,
                                .first_row = begin / block_rows * block_rows};
    const uint32_t row_blocks = (uint32_t)moe_ceil_div(end - logits.first_row, block_rows);
    if (begin != end && tokens <= MOE_MIN(AT_ONCE_TOKENS, config->device->compute_units / 2) &&
        route->matrix.rows <= AT_ONCE_ROWS && !(config->needs & MOE_NEEDS_BATCH_INVARIANCE)) {
        launch_at_once(route, (at_once_args){logits, *choose, args->workspace, .row_blocks = row_blocks}, queue);
        return;
    }
    const cuda_shape shape = {
        {(uint32_t)moe_ceil_div(tokens, large ? LOGITS_LARGE_TOKENS : LOGITS_SMALL_TOKENS), row_blocks},
        32 * LOGITS_WARPS,
        0};
    if (begin != end)
        cuda_launch(queue, logits_kernel(config->dtype, large), shape, &logits);
    const uint32_t threads = (uint32_t)MOE_MIN(moe_round_up(end, 32), CHOOSE_MAX_THREADS);
    cuda_launch(queue, choose_kernel(),
                (cuda_shape){{tokens}, threads, CHOOSE_FIXED_BYTES + CHOOSE_BYTES_PER_EXPERT * choose->experts},
                choose);
}

moe_status cuda_route_run(const cuda_route *route, const moe_op_args *args, moe_error *error)
{
    const moe_route_config *r = route->config->route;
    cuda_queue queue = cuda_begin(route->config->device->index, args->stream, route->chained);
    for (uint64_t first = 0; first < args->num_tokens; first += BATCH_TOKENS) {
        const uint32_t tokens = (uint32_t)MOE_MIN(args->num_tokens - first, BATCH_TOKENS);
        choose_args choose = {.sums = args->workspace,
                              .logits = args->logits ? args->logits + first * r->num_experts : NULL,
                              .biases = route->biases,
                              .shared_weights = r->shared_gate ? args->shared_weights + first : NULL,
                              .sums_stride = route->matrix.rows,
                              .experts = router_rows(r),
                              .top_k = r->top_k};
        if (args->expert_ids) {
            choose.ids = args->expert_ids + first * r->top_k;
            choose.weights = args->expert_weights + first * r->top_k;
            choose.router = *r->router;
        }
        launch_batch(route, args, first, tokens, &choose, &queue);
    }
    return cuda_end(&queue, "launching the routing kernels", error);
}
