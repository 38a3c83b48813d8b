#include "verify/self_check/runner.h"

#include "base/error.h"
#include "base/silu_quantize.h"
#include "quant/dtype.h"
#include "runtime/source.h"

/* A workspace can be many megabytes on a GPU, so it is filled from a smaller piece. */
#define FILL_BYTES (1 << 20)

/* Here and below, the configs of the other kinds of op are zero. */
uint32_t moe_input_cols(const moe_op *op)
{
    return op->experts.hidden_size + op->route.hidden_size + op->linear.input_size + 2 * op->silu_quantize.width;
}

uint32_t moe_result_cols(const moe_op *op, moe_result result)
{
    if (result == MOE_RESULT_SCALES)
        return op->config.silu_quantize ? moe_silu_groups(&op->silu_quantize) : 0;
    if (result == MOE_RESULT_ROUTING)
        return op->route.router ? op->route.num_experts : 0;
    if (result == MOE_RESULT_GATE)
        return op->route.shared_gate;
    if (op->config.needs & (MOE_NEEDS_INPUT_NORM | MOE_NEEDS_IDENTITY_EXPERTS))
        return op->route.hidden_size;
    return op->experts.hidden_size + op->linear.output_size + op->silu_quantize.width;
}

static void lay_out(moe_runner *r)
{
    const moe_op *op = &r->op;
    const uint64_t tokens = op->config.max_tokens;
    const uint64_t pairs =
        tokens * (op->route.router || op->route.num_identity_experts ? op->route.top_k : op->experts.top_k);
    const moe_silu_quantize_config *fused = op->config.silu_quantize;
    const uint64_t bytes[MOE_NUM_RUN_ARRAYS] = {
        [MOE_RUN_INPUT] = tokens * moe_row_bytes(op->config.dtype, moe_input_cols(op)),
        [MOE_RUN_OUTPUT] =
            tokens * moe_row_bytes(fused ? MOE_FP8_E4M3 : op->config.dtype, moe_result_cols(op, MOE_RESULT_OUTPUT)),
        [MOE_RUN_IDS] = pairs * sizeof(int32_t),
        [MOE_RUN_WEIGHTS] = pairs * sizeof(float),
        [MOE_RUN_SHARED_WEIGHTS] = op->route.shared_gate || op->experts.num_shared ? tokens * sizeof(float) : 0,
        [MOE_RUN_OUTPUT_SCALES] = fused ? moe_silu_scale_bytes(fused, op->config.max_tokens) : 0,
        [MOE_RUN_TOKEN_IDS] = moe_op_reads_token_ids(op) ? tokens * sizeof(int32_t) : 0};
    for (int array = 0; array < MOE_NUM_RUN_ARRAYS; array++)
        r->offsets[array + 1] = r->offsets[array] + moe_round_up(bytes[array], MOE_MEMORY_ALIGNMENT);
}

static uint64_t block_bytes(const moe_runner *r)
{
    return r->offsets[MOE_NUM_RUN_ARRAYS];
}

static void *array_in(const moe_runner *r, void *block, moe_run_array array)
{
    return r->offsets[array + 1] > r->offsets[array] ? (char *)block + r->offsets[array] : NULL;
}

void *moe_runner_array(const moe_runner *runner, moe_run_array array)
{
    return array_in(runner, runner->before, array);
}

/* The workspace starts as NaN, and the runs share it. */
static moe_status make_blocks(moe_runner *r, moe_error *error)
{
    const uint64_t bytes = block_bytes(r);
    const uint64_t workspace_bytes = moe_op_measure(&r->op, r->backend, r->op.config.max_tokens).workspace_bytes;
    const uint64_t piece_bytes = MOE_MAX(bytes, MOE_MIN(workspace_bytes, FILL_BYTES));
    MOE_TRY(moe_arena_allocate(&r->arena, MOE_MEMORY_HOST, piece_bytes, &r->before, error));
    MOE_TRY(moe_arena_allocate(&r->arena, MOE_MEMORY_HOST, bytes, &r->after, error));
    MOE_TRY(moe_arena_allocate(&r->arena, MOE_MEMORY_DEVICE, bytes + workspace_bytes, &r->on_device, error));
    memset(r->before, 0xff, piece_bytes);
    for (uint64_t done = 0; done < workspace_bytes; done += piece_bytes)
        MOE_TRY(moe_device_upload(r->arena.device, (char *)r->on_device + bytes + done, r->before,
                                  MOE_MIN(piece_bytes, workspace_bytes - done), error));
    return MOE_OK;
}

moe_status moe_runner_open(moe_runner *runner, const moe_op *op, const moe_backend *backend, moe_device *device,
                           moe_sampler *sampler, moe_error *error)
{
    *runner = (moe_runner){.op = *op, .backend = backend};
    runner->op.config.device = &device->info;
    moe_op_link(&runner->op);
    moe_arena_open(&runner->arena, device, NULL);
    lay_out(runner);
    moe_error reason;
    const char *refusal = backend->plugin.probe(&runner->op.config, &reason);
    if (refusal)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s cannot do the same: %s", backend->info.name, refusal);

    moe_source source;
    sampler->op = &runner->op;
    const moe_weights weights = MOE_INIT(moe_weights, .context = sampler, .get = moe_sample_matrix);
    moe_status status = moe_source_open(&source, &runner->op, &weights, 1, error);
    if (status == MOE_OK)
        status = moe_source_prepare(&source, backend, &runner->op.config, &runner->arena, &runner->prepared, error);
    moe_source_close(&source);
    runner->is_prepared = status == MOE_OK;
    return status == MOE_OK ? make_blocks(runner, error) : status;
}

void moe_runner_close(moe_runner *runner)
{
    if (runner->is_prepared && runner->backend->plugin.release)
        runner->backend->plugin.release(runner->prepared);
    moe_arena_close(&runner->arena);
}

moe_status moe_runner_run(moe_runner *runner, uint32_t num_tokens, moe_error *error)
{
    moe_device *device = runner->arena.device;
    void *block = runner->on_device;
    runner->num_tokens = num_tokens;
    MOE_TRY(moe_device_upload(device, block, runner->before, block_bytes(runner), error));
    const moe_op_args args =
        MOE_INIT(moe_op_args, .num_tokens = num_tokens,
                 .input = array_in(runner, block, runner->in_place ? MOE_RUN_OUTPUT : MOE_RUN_INPUT),
                 .output = array_in(runner, block, MOE_RUN_OUTPUT), .expert_ids = array_in(runner, block, MOE_RUN_IDS),
                 .expert_weights = array_in(runner, block, MOE_RUN_WEIGHTS),
                 .shared_weights = array_in(runner, block, MOE_RUN_SHARED_WEIGHTS),
                 .output_scales = array_in(runner, block, MOE_RUN_OUTPUT_SCALES),
                 .token_ids = array_in(runner, block, MOE_RUN_TOKEN_IDS), .stream = moe_device_stream(device),
                 .workspace = (char *)block + block_bytes(runner));
    const moe_status status = runner->backend->plugin.run(runner->prepared, &args, error);
    if (status == MOE_OK)
        return moe_device_download(device, runner->after, block, block_bytes(runner), error);
    (void)moe_device_wait(device, NULL); /* what it did queue still uses the block */
    return status;
}

void moe_runner_go_in_place(moe_runner *runner)
{
    const uint64_t *offsets = runner->offsets;
    memcpy((char *)runner->before + offsets[MOE_RUN_OUTPUT], (char *)runner->before + offsets[MOE_RUN_INPUT],
           offsets[MOE_RUN_INPUT + 1] - offsets[MOE_RUN_INPUT]);
    runner->in_place = 1;
}

static void read_routing(const moe_runner *r, float *rows)
{
    const moe_route_config *route = &r->op.route;
    const int32_t *ids = array_in(r, r->after, MOE_RUN_IDS);
    const float *weights = array_in(r, r->after, MOE_RUN_WEIGHTS);
    memset(rows, 0, (size_t)r->num_tokens * route->num_experts * sizeof *rows);
    for (size_t pair = 0; pair < (size_t)r->num_tokens * route->top_k; pair++) {
        float *row = rows + pair / route->top_k * route->num_experts;
        if ((uint32_t)ids[pair] < route->num_experts)
            row[ids[pair]] += weights[pair];
        else if (!route->router->vocab_size || ids[pair] != -1 || weights[pair] != 0)
            row[0] = NAN;
    }
}

void moe_runner_read(const moe_runner *runner, moe_result result, float *rows)
{
    const moe_silu_quantize_config *fused = runner->op.config.silu_quantize;
    const uint32_t cols = moe_result_cols(&runner->op, result);
    const uint32_t count = runner->num_tokens * cols;
    const char *after = runner->after;
    if (result == MOE_RESULT_SCALES) {
        for (uint32_t i = 0; i < count; i++)
            rows[i] = moe_silu_load_scale(fused, after + runner->offsets[MOE_RUN_OUTPUT_SCALES],
                                          moe_silu_scale_index(fused, runner->num_tokens, i / cols, i % cols));
    } else if (result == MOE_RESULT_ROUTING) {
        read_routing(runner, rows);
    } else if (result == MOE_RESULT_GATE) {
        memcpy(rows, after + runner->offsets[MOE_RUN_SHARED_WEIGHTS], count * sizeof *rows);
    } else {
        moe_decode_floats(rows, fused ? MOE_FP8_E4M3 : runner->op.config.dtype, after + runner->offsets[MOE_RUN_OUTPUT],
                          count);
    }
}
