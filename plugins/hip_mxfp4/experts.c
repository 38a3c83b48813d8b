/* The experts op:  [sort] -> gate and up with the activation -> down -> weighted sum.
 * The linear op is a bank of one shared expert with one matrix. */
#include "op.h"

static void add_gemm(rocm_op *op, rocm_gemm gemm)
{
    gemm.has_bias = op->config->needs & MOE_NEEDS_BIAS;
    op->gemms[op->num_gemms++] = rocm_gemm_describe(gemm, op->config);
}

static void describe_experts(rocm_op *op)
{
    const moe_op_config *config = op->config;
    const moe_experts_config *bank = config->experts;
    const moe_expert_format *format = &bank->format;
    op->routing = (rocm_routing){.per_token = bank->top_k + bank->num_shared,
                                 .top_k = bank->top_k,
                                 .num_experts = bank->num_experts,
                                 .num_ids = bank->num_ids,
                                 .weight_on_input = (config->needs & MOE_NEEDS_WEIGHT_ON_INPUT) != 0};
    /* Gate and up share panels only if they read the same columns in the same way. */
    const bool gated = !(bank->activation.flags & MOE_ACTIVATION_UNGATED);
    const bool alike =
        !(format->up.flags & MOE_FORMAT_GROUP_MAP) && memcmp(&format->gate, &format->up, sizeof format->up) == 0;
    /* The activation is never in f16, whose range it can pass, and is not rounded if it is to be quantized. */
    const bool quantized = format->down.input_element && rocm_quantizes_inputs(config);
    const moe_dtype activated = config->dtype == MOE_F32 || quantized ? MOE_F32 : MOE_BF16;
    /* Where the host insists on declared inputs, rounding an expert's output could decide the codes of the next op's.
     */
    const bool rounds = config->dtype == MOE_BF16 && !(config->needs & MOE_NEEDS_QUANTIZED_INPUTS);
    const uint32_t width = bank->intermediate_size;
    const uint32_t hidden = bank->hidden_size;
    if (gated && !alike)
        add_gemm(op, (rocm_gemm){MOE_ROLE_GATE, &format->gate, width, hidden, config->dtype, MOE_F32,
                                 .epilogue = ROCM_EPILOGUE_GATE});
    add_gemm(op, (rocm_gemm){MOE_ROLE_UP, &format->up, width, hidden, config->dtype, activated,
                             .epilogue = ROCM_EPILOGUE_ACTIVATE, .gated = gated && alike});
    add_gemm(op, (rocm_gemm){MOE_ROLE_DOWN, &format->down, hidden, width, activated,
                             .output_type = rounds ? MOE_BF16 : MOE_F32});
}

static void describe_linear(rocm_op *op)
{
    const moe_linear_config *linear = op->config->linear;
    op->routing = (rocm_routing){.per_token = 1};
    add_gemm(op, (rocm_gemm){MOE_ROLE_UP, &linear->format, linear->output_size, linear->input_size, op->config->dtype,
                             .output_type = MOE_F32});
}

/* ---- The workspace ---- */

/* Offsets into the workspace. The GEMMs take turns with the staging. */
typedef struct layout {
    uint64_t num_tiles;
    uint64_t tiles;
    uint64_t order;
    uint64_t staging;
    uint64_t outputs[3];
    uint64_t bytes;
} layout;

static uint64_t carve(uint64_t *used, uint64_t bytes)
{
    const uint64_t offset = *used;
    *used += moe_round_up(bytes, 256);
    return offset;
}

static uint32_t count_experts(const rocm_op *op)
{
    return op->routing.num_experts + op->routing.per_token - op->routing.top_k;
}

static layout lay_out(const rocm_op *op, uint32_t tokens)
{
    const uint64_t pairs = (uint64_t)tokens * op->routing.per_token;
    uint64_t staging = 0;
    layout at = {0};
    if (op->routing.top_k) {
        at.num_tiles = carve(&at.bytes, sizeof(uint32_t));
        at.tiles = carve(&at.bytes, (count_experts(op) + pairs / ROCM_DECODE_TILE) * sizeof(rocm_tile));
        at.order = carve(&at.bytes, pairs * sizeof(uint32_t));
    }
    for (uint32_t i = 0; i < op->num_gemms; i++) {
        const rocm_gemm *gemm = &op->gemms[i];
        at.outputs[i] = carve(&at.bytes, pairs * rocm_row_bytes(gemm->output_type, rocm_gemm_output_cols(gemm)));
        staging = MOE_MAX(staging, rocm_gemm_staging_bytes(gemm, tokens, op->routing.per_token));
    }
    at.staging = carve(&at.bytes, staging);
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
    if (op->config->experts && args->shared_weights)
        routing->shared_weights = args->shared_weights + first;

    schedule.tile_pairs = rocm_choose_tile(op->gemms, op->num_gemms, routing);
    if (routing->top_k) {
        const bool few = tokens * routing->per_token <= ROCM_BALLOT_PAIRS && schedule.tile_pairs == ROCM_DECODE_TILE;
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

    rocm_gemm_params params = {.schedule = schedule,
                               .input = rocm_rows_from(args->input, dtype, op->gemms->cols, first)};
    if (op->config->experts)
        params.activation = op->config->experts->activation;
    if (params.activation.limit == 0)
        params.activation.limit = INFINITY;
    for (uint32_t i = 0; i < op->num_gemms; i++) {
        const rocm_gemm *gemm = &op->gemms[i];
        params.output = (rocm_rows){workspace + at.outputs[i], NULL, rocm_gemm_output_cols(gemm), gemm->output_type};
        MOE_TRY(rocm_gemm_run(&queue, gemm, params, workspace + at.staging, error));
        *(gemm->role == MOE_ROLE_GATE ? &params.gates : &params.input) = params.output;
    }

    const uint32_t cols = op->gemms[op->num_gemms - 1].rows;
    const rocm_sum_params sum = {.routing = schedule.routing,
                                 .partials = params.output,
                                 .output = rocm_rows_from(args->output, dtype, cols, first),
                                 .accumulate = (op->config->needs & MOE_NEEDS_ACCUMULATE) != 0};
    const rocm_grid grid = {tokens, moe_ceil_div(cols, ROCM_THREADS * ROCM_SUM_COLS), 0};
    return rocm_launch(&queue, rocm_combine_pairs, grid, &sum, error);
}

const rocm_op_kind rocm_experts_op = {describe_experts, workspace_bytes, run};
const rocm_op_kind rocm_linear_op = {describe_linear, workspace_bytes, run};
