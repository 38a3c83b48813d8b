/* The experts op:  [sort] -> gate and up with the activation -> down -> weighted sum.
 * The linear op is its second half, for a bank of one shared expert. */
#include "op.h"
#include "pack.h"

static bool has_gate_up(const rocm_op *op)
{
    return op->config->kind == MOE_OP_EXPERTS;
}

/* Never f16, whose range an activation can pass although the layer's output fits it. One that is to be
 * quantized is not rounded first. */
static moe_dtype activated_type(const moe_op_config *config)
{
    const bool quantized = config->experts->format.down.input_element && rocm_quantizes_inputs(config);
    return config->dtype == MOE_F32 || quantized ? MOE_F32 : MOE_BF16;
}

/* Where the host insists on declared inputs, rounding an expert's output could decide the codes of the next op's. */
static moe_dtype partial_type(const rocm_op *op)
{
    const bool exact = op->config->needs & MOE_NEEDS_QUANTIZED_INPUTS;
    return op->config->dtype == MOE_BF16 && has_gate_up(op) && !exact ? MOE_BF16 : MOE_F32;
}

static void describe_experts(rocm_op *op)
{
    const moe_op_config *config = op->config;
    const moe_experts_config *bank = config->experts;
    op->routing = (rocm_routing){.per_token = bank->top_k + bank->num_shared,
                                 .top_k = bank->top_k,
                                 .num_experts = bank->num_experts,
                                 .num_ids = bank->num_ids,
                                 .weight_on_input = (config->needs & MOE_NEEDS_WEIGHT_ON_INPUT) != 0};
    const rocm_gemm gate_up = {.experts = bank->num_experts + bank->num_shared,
                               .rows = bank->intermediate_size,
                               .cols = bank->hidden_size,
                               .input_type = config->dtype,
                               .gated = !(bank->activation.flags & MOE_ACTIVATION_UNGATED),
                               .has_bias = config->needs & MOE_NEEDS_BIAS};
    const rocm_gemm down = {.experts = gate_up.experts,
                            .rows = bank->hidden_size,
                            .cols = bank->intermediate_size,
                            .input_type = activated_type(config),
                            .input_padded = true,
                            .has_bias = gate_up.has_bias};
    op->gate_up = rocm_gemm_describe(gate_up, config, &bank->format.gate, &bank->format.up);
    op->down = rocm_gemm_describe(down, config, &bank->format.down, &bank->format.down);
}

static void describe_linear(rocm_op *op)
{
    const moe_linear_config *linear = op->config->linear;
    const rocm_gemm down = {.experts = 1,
                            .rows = linear->output_size,
                            .cols = linear->input_size,
                            .input_type = op->config->dtype,
                            .has_bias = op->config->needs & MOE_NEEDS_BIAS};
    op->routing = (rocm_routing){.per_token = 1};
    op->down = rocm_gemm_describe(down, op->config, &linear->format, &linear->format);
}

/* ---- Memory ---- */

/* Offsets into the workspace. The two GEMMs take turns with the staging. */
typedef struct layout {
    uint64_t num_tiles;
    uint64_t tiles;
    uint64_t order;
    uint64_t staging;
    uint64_t activated;
    uint64_t partials;
    uint64_t bytes;
} layout;

static layout lay_out(const rocm_op *op, uint32_t tokens)
{
    const uint64_t pairs = (uint64_t)tokens * op->routing.per_token;
    uint64_t staging = pairs * rocm_gemm_staging_bytes(&op->down);
    layout at = {0};
    if (has_gate_up(op)) {
        at.num_tiles = rocm_carve(&at.bytes, sizeof(uint32_t));
        at.tiles = rocm_carve(&at.bytes, (op->gate_up.experts + pairs / ROCM_DECODE_TILE) * sizeof(rocm_tile));
        at.order = rocm_carve(&at.bytes, pairs * sizeof(uint32_t));
        at.activated =
            rocm_carve(&at.bytes, pairs * rocm_row_bytes(op->down.input_type, rocm_gemm_output_cols(&op->gate_up)));
        staging = MOE_MAX(staging, tokens * rocm_gemm_staging_bytes(&op->gate_up));
    }
    at.staging = rocm_carve(&at.bytes, staging);
    at.partials = rocm_carve(&at.bytes, pairs * rocm_row_bytes(partial_type(op), rocm_gemm_output_cols(&op->down)));
    return at;
}

static uint64_t map_bytes(const rocm_op *op)
{
    return has_gate_up(op) && op->config->experts->expert_map ? op->routing.num_ids * sizeof(int32_t) : 0;
}

static void measure(const rocm_op *op, uint32_t tokens, moe_op_sizes *sizes)
{
    sizes->resident_bytes = rocm_packed_bytes(&op->gate_up) + rocm_packed_bytes(&op->down) + map_bytes(op);
    sizes->quantizes_inputs = rocm_quantizes_inputs(op->config);
    sizes->workspace_bytes = lay_out(op, tokens).bytes;
}

static moe_status load_experts(rocm_op *op, const rocm_arch *arch, moe_source *source, moe_error *error)
{
    if (map_bytes(op)) {
        void *map = NULL;
        MOE_TRY(rocm_host->allocate(source, MOE_MEMORY_DEVICE, map_bytes(op), &map, error));
        MOE_TRY(rocm_host->upload(source, map, op->config->experts->expert_map, map_bytes(op), error));
        op->routing.map = map;
    }
    const rocm_weights gate_up = {.source = source,
                                  .roles = {op->gate_up.gated ? MOE_ROLE_GATE : MOE_ROLE_UP, MOE_ROLE_UP}};
    const rocm_weights down = {.source = source, .roles = {MOE_ROLE_DOWN, MOE_ROLE_DOWN}};
    MOE_TRY(rocm_pack(&op->gate_up, arch, &gate_up, error));
    return rocm_pack(&op->down, arch, &down, error);
}

static moe_status load_linear(rocm_op *op, const rocm_arch *arch, moe_source *source, moe_error *error)
{
    const rocm_weights weights = {.source = source, .roles = {MOE_ROLE_UP, MOE_ROLE_UP}};
    return rocm_pack(&op->down, arch, &weights, error);
}

/* ---- Running ---- */

static rocm_schedule plan_schedule(const rocm_op *op, const moe_op_args *args, uint32_t first, uint32_t tokens)
{
    rocm_schedule schedule = {.routing = op->routing};
    rocm_routing *routing = &schedule.routing;
    routing->tokens = tokens;
    if (routing->top_k) {
        routing->ids = args->expert_ids + (uint64_t)first * routing->top_k;
        routing->weights = args->expert_weights + (uint64_t)first * routing->top_k;
    }
    if (has_gate_up(op) && args->shared_weights)
        routing->shared_weights = args->shared_weights + first;

    schedule.tile_pairs = rocm_gemm_share_tile(has_gate_up(op) ? &op->gate_up : &op->down, &op->down, routing);
    if (routing->top_k) {
        const bool few = tokens * routing->per_token <= ROCM_LANES && schedule.tile_pairs == ROCM_DECODE_TILE;
        schedule.kind = few ? ROCM_SCHEDULE_BALLOT : ROCM_SCHEDULE_SORTED;
    }
    return schedule;
}

static moe_status run(const rocm_op *op, const moe_op_args *args, uint32_t first, uint32_t tokens, moe_error *error)
{
    const rocm_queue queue = {op->module, args->stream};
    const moe_dtype dtype = op->config->dtype;
    const layout at = lay_out(op, tokens);
    char *workspace = args->workspace;

    rocm_schedule schedule = plan_schedule(op, args, first, tokens);
    if (schedule.kind == ROCM_SCHEDULE_SORTED) {
        schedule.order = (uint32_t *)(workspace + at.order);
        schedule.tiles = (rocm_tile *)(workspace + at.tiles);
        schedule.num_tiles = (uint32_t *)(workspace + at.num_tiles);
        const rocm_grid grid = {1, 1, (op->gate_up.experts + 2) * sizeof(uint32_t)};
        MOE_TRY(rocm_launch(&queue, rocm_sort_pairs, grid, &schedule, error));
    }

    rocm_rows rows = rocm_rows_from(args->input, dtype, has_gate_up(op) ? op->gate_up.cols : op->down.cols, first);
    if (has_gate_up(op)) {
        rocm_gemm_params gate_up = {
            .schedule = schedule,
            .input = rows,
            .output = {workspace + at.activated, NULL, rocm_gemm_output_cols(&op->gate_up), op->down.input_type},
            .activation = op->config->experts->activation,
            .activate = 1,
            .pairs_per_row = op->routing.per_token};
        if (gate_up.activation.limit == 0)
            gate_up.activation.limit = INFINITY;
        MOE_TRY(rocm_gemm_run(&queue, &op->gate_up, gate_up, workspace + at.staging, error));
        rows = gate_up.output;
    }

    const rocm_gemm_params down = {
        .schedule = schedule,
        .input = rows,
        .output = {workspace + at.partials, NULL, rocm_gemm_output_cols(&op->down), partial_type(op)},
        .pairs_per_row = 1};
    MOE_TRY(rocm_gemm_run(&queue, &op->down, down, workspace + at.staging, error));

    const rocm_sum_params sum = {.routing = schedule.routing,
                                 .partials = down.output,
                                 .output = rocm_rows_from(args->output, dtype, op->down.rows, first),
                                 .accumulate = (op->config->needs & MOE_NEEDS_ACCUMULATE) != 0};
    const rocm_grid grid = {tokens, moe_ceil_div(op->down.rows, ROCM_THREADS * ROCM_SUM_COLS), 0};
    return rocm_launch(&queue, rocm_sum_pairs, grid, &sum, error);
}

const rocm_op_kind rocm_experts_op = {describe_experts, measure, load_experts, run};
const rocm_op_kind rocm_linear_op = {describe_linear, measure, load_linear, run};
