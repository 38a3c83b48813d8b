/* The experts op:  [sort] -> gate and up with the activation -> down -> weighted sum.
 * The linear op is its second half, for a bank of one shared expert. */
#include "op.h"

static bool has_gate_up(const rocm_op *op)
{
    return op->config->kind == MOE_OP_EXPERTS;
}

static uint32_t count_experts(const rocm_op *op)
{
    return op->config->experts->num_experts + op->config->experts->num_shared;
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
    const rocm_gemm gate_up = {.role = MOE_ROLE_UP,
                               .rows = bank->intermediate_size,
                               .cols = bank->hidden_size,
                               .input_type = config->dtype,
                               .gated = !(bank->activation.flags & MOE_ACTIVATION_UNGATED),
                               .has_bias = config->needs & MOE_NEEDS_BIAS};
    const rocm_gemm down = {.role = MOE_ROLE_DOWN,
                            .rows = bank->hidden_size,
                            .cols = bank->intermediate_size,
                            .input_type = activated_type(config),
                            .input_padded = true,
                            .has_bias = gate_up.has_bias};
    op->gate_up = rocm_gemm_describe(gate_up, config, &bank->format.gate, &bank->format.up);
    op->last = rocm_gemm_describe(down, config, &bank->format.down, &bank->format.down);
}

static void describe_linear(rocm_op *op)
{
    const moe_linear_config *linear = op->config->linear;
    const rocm_gemm matrix = {.role = MOE_ROLE_UP,
                              .rows = linear->output_size,
                              .cols = linear->input_size,
                              .input_type = op->config->dtype,
                              .has_bias = op->config->needs & MOE_NEEDS_BIAS};
    op->routing = (rocm_routing){.per_token = 1};
    op->last = rocm_gemm_describe(matrix, op->config, &linear->format, &linear->format);
}

/* ---- The workspace ---- */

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

static uint64_t carve(uint64_t *used, uint64_t bytes)
{
    const uint64_t offset = *used;
    *used += moe_round_up(bytes, 256);
    return offset;
}

static layout lay_out(const rocm_op *op, uint32_t tokens)
{
    const uint64_t pairs = (uint64_t)tokens * op->routing.per_token;
    uint64_t staging = pairs * rocm_gemm_staging_bytes(&op->last);
    layout at = {0};
    if (has_gate_up(op)) {
        at.num_tiles = carve(&at.bytes, sizeof(uint32_t));
        at.tiles = carve(&at.bytes, (count_experts(op) + pairs / ROCM_DECODE_TILE) * sizeof(rocm_tile));
        at.order = carve(&at.bytes, pairs * sizeof(uint32_t));
        at.activated =
            carve(&at.bytes, pairs * rocm_row_bytes(op->last.input_type, rocm_gemm_output_cols(&op->gate_up)));
        staging = MOE_MAX(staging, tokens * rocm_gemm_staging_bytes(&op->gate_up));
    }
    at.staging = carve(&at.bytes, staging);
    at.partials = carve(&at.bytes, pairs * rocm_row_bytes(partial_type(op), rocm_gemm_output_cols(&op->last)));
    return at;
}

static uint64_t workspace_bytes(const rocm_op *op, uint32_t tokens)
{
    return lay_out(op, tokens).bytes;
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

    schedule.tile_pairs = rocm_gemm_share_tile(has_gate_up(op) ? &op->gate_up : &op->last, &op->last, routing);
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
        const rocm_grid grid = {1, 1, (count_experts(op) + 2) * sizeof(uint32_t)};
        MOE_TRY(rocm_launch(&queue, rocm_sort_pairs, grid, &schedule, error));
    }

    rocm_rows rows = rocm_rows_from(args->input, dtype, has_gate_up(op) ? op->gate_up.cols : op->last.cols, first);
    if (has_gate_up(op)) {
        rocm_gemm_params gate_up = {
            .schedule = schedule,
            .input = rows,
            .output = {workspace + at.activated, NULL, rocm_gemm_output_cols(&op->gate_up), op->last.input_type},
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
        .output = {workspace + at.partials, NULL, rocm_gemm_output_cols(&op->last), partial_type(op)},
        .pairs_per_row = 1};
    MOE_TRY(rocm_gemm_run(&queue, &op->last, down, workspace + at.staging, error));

    const rocm_sum_params sum = {.routing = schedule.routing,
                                 .partials = down.output,
                                 .output = rocm_rows_from(args->output, dtype, op->last.rows, first),
                                 .accumulate = (op->config->needs & MOE_NEEDS_ACCUMULATE) != 0};
    const rocm_grid grid = {tokens, moe_ceil_div(op->last.rows, ROCM_THREADS * ROCM_SUM_COLS), 0};
    return rocm_launch(&queue, rocm_combine_pairs, grid, &sum, error);
}

const rocm_op_kind rocm_experts_op = {describe_experts, workspace_bytes, run};
const rocm_op_kind rocm_linear_op = {describe_linear, workspace_bytes, run};
