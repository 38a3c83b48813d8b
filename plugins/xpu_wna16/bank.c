#include "bank.h"

#include "common/route/logit_bias.h"

#include "arch.h"

#include <stdio.h>

enum {
    PASS_PAIRS = 32768, /* bounds the workspace, and keeps the kernels' pair and row numbers small */
    /* These three have not been tuned on hardware. */
    GEMV_TOKENS = 4,           /* up to here, reading an expert again from the cache beats three more launches */
    GEMV_EXPERTS_PER_PAIR = 2, /* with so many, about one pair in five finds its expert read already */
    MOST_ROWS_FOR_SHORT = 12,  /* an expert's count of rows scatters about this mean, so a tile needs room above it */
    CACHE_LINE_BYTES = 64
};

/* ---- Planning ---- */

static xpu_projection *add_projection(xpu_bank *bank, moe_role role, const moe_format *format, uint32_t rows,
                                      uint32_t cols, bool with_gate)
{
    const moe_op_config *config = bank->config;
    const uint32_t xmx_lanes = xpu_arch_xmx_lanes(config->device->arch);
    xpu_projection *added = &bank->projections[bank->num_projections++];
    added->matrix = (xpu_matrix){.format = *format,
                                 .role = role,
                                 .with_gate = with_gate,
                                 .has_bias = config->needs & MOE_NEEDS_BIAS,
                                 .rows = rows,
                                 .cols = cols,
                                 .lanes = xmx_lanes ? xmx_lanes : XPU_LANES};
    xpu_matrix_plan(&added->matrix);
    added->input = (xpu_input){.type = config->dtype, .cols = cols, .stride = cols, .by_token = 1};
    added->epilogue = (xpu_epilogue){.kind = XPU_STORE, .stride = xpu_matrix_output_stride(&added->matrix)};
    return added;
}

static void plan_experts(xpu_bank *bank, const moe_experts_config *experts)
{
    bank->experts = experts->num_experts + experts->num_shared;
    bank->routing = (xpu_routing){.top_k = experts->top_k,
                                  .per_token = experts->top_k + experts->num_shared,
                                  .num_ids = experts->num_ids,
                                  .num_experts = experts->num_experts,
                                  .weight_on_input = (bank->config->needs & MOE_NEEDS_WEIGHT_ON_INPUT) != 0};
    const uint32_t hidden = experts->hidden_size;
    const uint32_t width = experts->intermediate_size;
    const moe_expert_format *format = &experts->format;
    const moe_activation *activation = &experts->activation;

    /* Gate and up share panels only if they read the same columns in the same way. */
    const bool gated = !(activation->flags & MOE_ACTIVATION_UNGATED);
    const bool together = gated && !(format->up.flags & MOE_FORMAT_GROUP_MAP) &&
                          memcmp(&format->gate, &format->up, sizeof format->up) == 0;
    if (gated && !together)
        add_projection(bank, MOE_ROLE_GATE, &format->gate, width, hidden, false);
    xpu_epilogue *up = &add_projection(bank, MOE_ROLE_UP, &format->up, width, hidden, together)->epilogue;
    up->kind = together ? XPU_GATE_IN_PANEL : gated ? XPU_GATE_IN_OUTPUT : XPU_ACTIVATE;
    const bool is_situ = activation->function == MOE_SITU;
    up->function = activation->flags & MOE_ACTIVATION_LIMIT_AFTER ? XPU_SILU_THEN_LIMIT : (int)activation->function;
    up->alpha = is_situ ? activation->gate_cap : activation->alpha;
    up->limit = activation->limit != 0 ? activation->limit : INFINITY;
    up->up_offset = is_situ ? activation->up_cap : activation->up_offset;
    add_projection(bank, MOE_ROLE_DOWN, &format->down, hidden, width, false)->input =
        (xpu_input){.type = MOE_F32, .cols = width, .stride = up->stride};
}

/* A router may be stored in any format. What is not 16-bit is decoded, and kept to about f32's precision. */
static void plan_router(xpu_bank *bank, const moe_route_config *route)
{
    const moe_dtype stored = route->router->format.element;
    const moe_format values = {.element = moe_is_float(stored) ? stored : MOE_F32};
    add_projection(bank, MOE_ROLE_ROUTER, &values, route->num_experts, route->hidden_size, false)->matrix.has_bias =
        route_gemm_has_bias(bank->config);
}

void xpu_bank_plan(xpu_bank *bank, const moe_op_config *config)
{
    /* XMX would round f32 activations to 11 bits. */
    const bool has_xmx = xpu_arch_xmx_lanes(config->device->arch) && config->dtype != MOE_F32;
    *bank = (xpu_bank){.config = config, .routing.per_token = 1, .experts = 1, .has_xmx = has_xmx};
    const moe_linear_config *linear = config->linear;
    if (config->kind == MOE_OP_EXPERTS)
        plan_experts(bank, config->experts);
    else if (config->kind == MOE_OP_ROUTE)
        plan_router(bank, config->route);
    else
        add_projection(bank, MOE_ROLE_UP, &linear->format, linear->output_size, linear->input_size, false);
    /* In eights, so that every pass starts as aligned as the caller's arrays do. */
    bank->routing.tokens =
        MOE_MIN(config->max_tokens, moe_round_up(moe_ceil_div(PASS_PAIRS, bank->routing.per_token), 8));
}

/* The rows of an XMX tile for this many tokens, or 0 to use gemv. It never falls as the tokens grow. gemv reads an
 * expert once for each of its pairs, so it serves while pairs seldom meet. */
static uint32_t choose_tile_rows(const xpu_bank *bank, uint32_t tokens)
{
    const uint32_t pairs = tokens * bank->routing.per_token;
    const bool few = tokens <= GEMV_TOKENS || GEMV_EXPERTS_PER_PAIR * pairs <= bank->experts;
    if (!bank->has_xmx || (few && !(bank->config->needs & MOE_NEEDS_BATCH_INVARIANCE)))
        return 0;
    return pairs <= bank->experts * MOST_ROWS_FOR_SHORT ? XPU_SHORT_TILE_ROWS : XPU_TALL_TILE_ROWS;
}

/* ---- The workspace ---- */

typedef struct workspace {
    uintptr_t end;
    float *hidden;  /* [rows][stride]: what the projections before the last give */
    float *results; /* the same for the last */
    /* XMX only. */
    uint32_t *pair_rows;
    xpu_tile *tiles;
    uint16_t *staged;
    float *row_factors;
    float *span_sums;
} workspace;

static void *take(workspace *space, uint64_t count, size_t size)
{
    const uintptr_t start = moe_round_up(space->end, CACHE_LINE_BYTES);
    space->end = start + count * size;
    return (void *)start;
}

/* At most, whatever the routing: each expert in use may end with a tile of one row. */
static uint32_t count_tiles(const xpu_bank *bank, uint32_t pairs, uint32_t tile_rows)
{
    const uint32_t used = MOE_MIN(bank->experts, pairs);
    return used + (pairs - used) / tile_rows;
}

static workspace carve(const xpu_bank *bank, uint32_t tokens, uintptr_t start)
{
    const uint32_t pairs = tokens * bank->routing.per_token;
    uint64_t rows = pairs;
    workspace space = {.end = start};
    if (choose_tile_rows(bank, tokens)) {
        rows = (uint64_t)count_tiles(bank, pairs, XPU_BLOCK_ROWS) * XPU_BLOCK_ROWS;
        const uint64_t rows_read = rows + XPU_TALL_TILE_ROWS; /* the last tile is read whole */
        uint32_t steps = 0;
        uint32_t spans = 0;
        for (uint32_t i = 0; i < bank->num_projections; i++) {
            steps = MOE_MAX(steps, bank->projections[i].matrix.layout.steps);
            spans = MOE_MAX(spans, bank->projections[i].matrix.layout.spans);
        }
        space.pair_rows = take(&space, pairs, sizeof(uint32_t));
        space.tiles = take(&space, count_tiles(bank, pairs, XPU_SHORT_TILE_ROWS), sizeof(xpu_tile));
        space.row_factors = take(&space, rows, sizeof(float));
        space.span_sums = take(&space, rows_read * spans, sizeof(float));
        space.staged = take(&space, rows_read * steps * XPU_STEP_COLS, sizeof(uint16_t));
    }
    if (bank->num_projections > 1)
        space.hidden = take(&space, rows * bank->projections[0].epilogue.stride, sizeof(float));
    space.results = take(&space, rows * bank->projections[bank->num_projections - 1].epilogue.stride, sizeof(float));
    return space;
}

void xpu_bank_measure(const xpu_bank *bank, uint32_t num_tokens, moe_op_sizes *sizes)
{
    for (uint32_t i = 0; i < bank->num_projections; i++) {
        const moe_packer packer = xpu_matrix_packer(&bank->projections[i].matrix);
        sizes->slot_bytes += moe_packer_bytes(&packer);
    }
    /* A start of 1 is the one that loses most to alignment. */
    sizes->workspace_bytes = carve(bank, MOE_MIN(num_tokens, bank->routing.tokens), 1).end;
}

/* ---- Preparing ---- */

static moe_status load_gemm(xpu_library *library, const xpu_matrix *matrix, uint32_t tile_rows, xpu_kernel **kernel,
                            moe_error *error)
{
    char name[64];
    snprintf(name, sizeof name, "grouped_gemm_%s_f16_m%u_xmx%u", xpu_host->dtype_name(matrix->element), tile_rows,
             matrix->lanes);
    return xpu_library_kernel(library, name, XPU_GEMM_SUB_GROUPS * matrix->lanes, kernel, error);
}

/* Only those that some number of tokens can call for: each takes the driver a moment to compile. */
static moe_status load_kernels(xpu_bank *bank, xpu_library *library, moe_error *error)
{
    const uint32_t largest_tile = choose_tile_rows(bank, bank->routing.tokens);
    for (uint32_t i = 0; i < bank->num_projections; i++) {
        xpu_projection *projection = &bank->projections[i];
        const xpu_matrix *matrix = &projection->matrix;
        char name[64];
        snprintf(name, sizeof name, "grouped_gemv_%s_f32_simd%u", xpu_host->dtype_name(matrix->element), matrix->lanes);
        MOE_TRY(xpu_library_kernel(library, name, XPU_GEMV_SUB_GROUPS * matrix->lanes, &projection->gemv, error));
        if (largest_tile >= XPU_SHORT_TILE_ROWS)
            MOE_TRY(load_gemm(library, matrix, XPU_SHORT_TILE_ROWS, &projection->short_gemm, error));
        if (largest_tile >= XPU_TALL_TILE_ROWS)
            MOE_TRY(load_gemm(library, matrix, XPU_TALL_TILE_ROWS, &projection->tall_gemm, error));
    }
    if (largest_tile) {
        MOE_TRY(xpu_library_kernel(library, "sort", XPU_SORT_GROUP_SIZE, &bank->sort, error));
        MOE_TRY(xpu_library_kernel(library, "stage", XPU_GROUP_SIZE, &bank->stage, error));
    }
    return xpu_library_kernel(library, "combine", XPU_GROUP_SIZE, &bank->combine, error);
}

moe_status xpu_bank_prepare(xpu_bank *bank, xpu_library *library, moe_source *source, moe_error *error)
{
    MOE_TRY(load_kernels(bank, library, error));
    for (uint32_t i = 0; i < bank->num_projections; i++)
        MOE_TRY(xpu_matrix_load(&bank->projections[i].matrix, source, error));
    return xpu_host->expert_map(source, &bank->expert_map, error);
}

/* ---- Running ---- */

typedef struct pass {
    const xpu_bank *bank;
    const moe_op_args *args;
    xpu_stream *stream;
    xpu_routing routing;
    workspace space;
    uint32_t tile_rows;
    uint32_t tiles;
} pass;

static void launch_gemv(const pass *p, const xpu_projection *projection, const void *input, float *output)
{
    const xpu_matrix *matrix = &projection->matrix;
    const xpu_argument arguments[] = {XPU_POINTER(matrix->words),
                                      XPU_POINTER(matrix->columns),
                                      XPU_POINTER(input),
                                      XPU_POINTER(p->args->expert_ids),
                                      XPU_POINTER(p->bank->expert_map),
                                      XPU_POINTER(p->args->expert_weights),
                                      XPU_POINTER(output),
                                      XPU_VALUE(matrix->layout),
                                      XPU_VALUE(projection->input),
                                      XPU_VALUE(p->routing),
                                      XPU_VALUE(projection->epilogue)};
    const ze_group_count_t groups = {matrix->layout.panels, p->routing.per_token, p->routing.tokens};
    xpu_launch(p->stream, projection->gemv, groups, arguments, MOE_COUNT_OF(arguments));
}

static void launch_sort(const pass *p)
{
    const xpu_argument arguments[] = {XPU_POINTER(p->args->expert_ids),
                                      XPU_POINTER(p->bank->expert_map),
                                      XPU_POINTER(p->space.pair_rows),
                                      XPU_POINTER(p->space.tiles),
                                      XPU_VALUE(p->routing),
                                      XPU_VALUE(p->tile_rows),
                                      XPU_VALUE(p->tiles)};
    xpu_launch(p->stream, p->bank->sort, (ze_group_count_t){1, 1, 1}, arguments, MOE_COUNT_OF(arguments));
}

static void launch_stage(const pass *p, const xpu_projection *projection, const void *input)
{
    const xpu_argument arguments[] = {XPU_POINTER(projection->matrix.columns),
                                      XPU_POINTER(input),
                                      XPU_POINTER(p->args->expert_ids),
                                      XPU_POINTER(p->bank->expert_map),
                                      XPU_POINTER(p->args->expert_weights),
                                      XPU_POINTER(p->space.pair_rows),
                                      XPU_POINTER(p->space.staged),
                                      XPU_POINTER(p->space.row_factors),
                                      XPU_POINTER(p->space.span_sums),
                                      XPU_VALUE(projection->matrix.layout),
                                      XPU_VALUE(projection->input),
                                      XPU_VALUE(p->routing)};
    const ze_group_count_t groups = {p->routing.per_token, p->routing.tokens, 1};
    xpu_launch(p->stream, p->bank->stage, groups, arguments, MOE_COUNT_OF(arguments));
}

static void launch_gemm(const pass *p, const xpu_projection *projection, float *output)
{
    const xpu_matrix *matrix = &projection->matrix;
    const xpu_argument arguments[] = {XPU_POINTER(matrix->words),        XPU_POINTER(p->space.staged),
                                      XPU_POINTER(p->space.row_factors), XPU_POINTER(p->space.span_sums),
                                      XPU_POINTER(p->space.tiles),       XPU_POINTER(output),
                                      XPU_VALUE(matrix->layout),         XPU_VALUE(projection->epilogue)};
    const ze_group_count_t groups = {moe_ceil_div(matrix->layout.panels, XPU_GEMM_SUB_GROUPS), p->tiles, 1};
    xpu_kernel *kernel = p->tile_rows == XPU_TALL_TILE_ROWS ? projection->tall_gemm : projection->short_gemm;
    xpu_launch(p->stream, kernel, groups, arguments, MOE_COUNT_OF(arguments));
}

xpu_results xpu_bank_multiply(const xpu_bank *bank, const moe_op_args *args, xpu_stream *stream)
{
    pass p = {.bank = bank,
              .args = args,
              .stream = stream,
              .routing = bank->routing,
              .space = carve(bank, args->num_tokens, (uintptr_t)args->workspace),
              .tile_rows = choose_tile_rows(bank, args->num_tokens)};
    p.routing.tokens = args->num_tokens;
    if (p.tile_rows) {
        p.tiles = count_tiles(bank, p.routing.tokens * p.routing.per_token, p.tile_rows);
        launch_sort(&p);
    }
    const xpu_projection *last = &bank->projections[bank->num_projections - 1];
    for (const xpu_projection *projection = bank->projections; projection <= last; projection++) {
        const void *input = projection->input.by_token ? args->input : p.space.hidden;
        float *output = projection == last ? p.space.results : p.space.hidden;
        if (p.tile_rows) {
            launch_stage(&p, projection, input);
            launch_gemm(&p, projection, output);
        } else {
            launch_gemv(&p, projection, input, output);
        }
    }
    return (xpu_results){p.space.results, last->epilogue.stride, p.space.pair_rows};
}

void xpu_bank_combine(const xpu_bank *bank, const moe_op_args *args, xpu_results results, xpu_stream *stream)
{
    const uint32_t cols = bank->projections[bank->num_projections - 1].matrix.rows;
    const xpu_input shape = {.type = bank->config->dtype, .cols = cols, .stride = cols};
    const uint32_t accumulate = (bank->config->needs & MOE_NEEDS_ACCUMULATE) != 0;
    const float *shared_weights = bank->config->kind == MOE_OP_EXPERTS ? args->shared_weights : NULL;
    const xpu_argument arguments[] = {XPU_POINTER(results.values),   XPU_POINTER(args->expert_ids),
                                      XPU_POINTER(bank->expert_map), XPU_POINTER(args->expert_weights),
                                      XPU_POINTER(shared_weights),   XPU_POINTER(results.pair_rows),
                                      XPU_POINTER(args->output),     XPU_VALUE(shape),
                                      XPU_VALUE(bank->routing),      XPU_VALUE(results.stride),
                                      XPU_VALUE(accumulate)};
    const ze_group_count_t groups = {moe_ceil_div(cols, XPU_GROUP_SIZE * XPU_ITEM_COLS), args->num_tokens, 1};
    xpu_launch(stream, bank->combine, groups, arguments, MOE_COUNT_OF(arguments));
}
