/* Checks a run's arguments, and runs a layer's ops one after another on the host's stream. */
#include "base/block_inputs.h"
#include "base/error.h"
#include "base/silu_quantize.h"
#include "base/sized.h"
#include "quant/dtype.h"
#include "runtime/layer.h"

#include <inttypes.h>

#define ARRAY_ALIGNMENT 16

/* Offsets into the workspace. The ops share its start, one at a time; what passes between them follows. */
typedef struct workspace_layout {
    uint64_t ids;
    uint64_t weights;
    uint64_t shared_weights;
    uint64_t latent_input; /* and later the normalized latent sum */
    uint64_t sums;         /* of the experts, where they do not go straight to the output */
    uint64_t input_copy;   /* or the normalized input */
    uint64_t end;
} workspace_layout;

static uint64_t after(uint64_t offset, uint64_t bytes)
{
    return offset + moe_round_up(bytes, MOE_MEMORY_ALIGNMENT);
}

static uint64_t sums_bytes(const moe_layer_config *config, uint32_t num_tokens)
{
    return num_tokens * moe_row_bytes(config->dtype, moe_routed_size(config));
}

static workspace_layout lay_out(const moe_layer *layer, uint32_t num_tokens)
{
    const moe_layer_config *config = &layer->plan->config.layer;
    const uint64_t tokens = num_tokens;
    const uint64_t pairs = config->router ? tokens * config->top_k : 0;
    const uint64_t latent = config->latent ? sums_bytes(config, num_tokens) : 0;
    const uint64_t sums = config->flags & MOE_LAYER_NORMALIZE_SUM ? sums_bytes(config, num_tokens) : latent;
    uint64_t for_ops = 0;
    for (uint32_t i = 0; i < layer->num_steps; i++) {
        const moe_step *step = &layer->steps[i];
        const uint64_t bytes = step->delegate ? step->delegate->workspace_bytes(step->delegate, num_tokens)
                                              : moe_op_measure(step->op, step->op->backend, num_tokens).workspace_bytes;
        for_ops = MOE_MAX(for_ops, bytes);
    }
    workspace_layout layout = {.ids = after(0, for_ops)};
    layout.weights = after(layout.ids, pairs * sizeof(int32_t));
    layout.shared_weights = after(layout.weights, pairs * sizeof(float));
    layout.latent_input = after(layout.shared_weights, layer->steps[0].op->route.shared_gate * tokens * sizeof(float));
    layout.sums = after(layout.latent_input, latent);
    layout.input_copy = after(layout.sums, sums);
    const int keeps_input = layer->copies_input || config->flags & MOE_LAYER_NORMALIZE_INPUT;
    layout.end = after(layout.input_copy, keeps_input ? moe_row_bytes(config->dtype, tokens * config->hidden_size) : 0);
    return layout;
}

uint64_t moe_layer_workspace_bytes(const moe_layer *layer, uint32_t num_tokens)
{
    return layer && num_tokens ? lay_out(layer, MOE_MIN(num_tokens, layer->plan->config.layer.max_tokens)).end : 0;
}

static moe_status check_array(const char *field, const void *array, size_t alignment, moe_error *error)
{
    if (!array)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_run_args.%s is NULL", field);
    if ((uintptr_t)array & (alignment - 1))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_run_args.%s is %p; it must be aligned to %zu bytes", field,
                        array, alignment);
    return MOE_OK;
}

static int overlap(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes)
{
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static moe_status check_routing(const moe_layer_config *config, const moe_run_args *args, moe_error *error)
{
    if (!config->num_experts && (args->expert_ids || args->expert_weights || args->logits))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_run_args has routing, but this op has no experts");
    if (!config->num_experts || args->sums)
        return MOE_OK;
    if (args->expert_ids) {
        MOE_TRY(check_array("expert_ids", args->expert_ids, sizeof(int32_t), error));
        return check_array("expert_weights", args->expert_weights, sizeof(float), error);
    }
    if (!config->router)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_run_args.expert_ids is NULL, and the layer has no router");
    if (config->router->vocab_size && !args->token_ids)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_run_args.token_ids is NULL, but this layer routes by token id");
    if (args->token_ids)
        MOE_TRY(check_array("token_ids", args->token_ids, sizeof(int32_t), error));
    return args->logits ? check_array("logits", args->logits, sizeof(float), error) : MOE_OK;
}

static uint64_t output_row_bytes(const moe_plan *plan)
{
    const moe_op_config *first = &plan->ops.list->config;
    if (first->silu_quantize)
        return first->silu_quantize->width;
    return moe_row_bytes(first->dtype, first->linear ? first->linear->output_size : plan->config.layer.hidden_size);
}

static moe_status check_scales(const moe_plan *plan, const moe_run_args *args, uint64_t input_bytes,
                               uint64_t output_bytes, moe_error *error)
{
    const moe_silu_quantize_config *fused = plan->ops.list->config.silu_quantize;
    if (!fused && args->output_scales)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_run_args.output_scales is set, but this output has no scales");
    if (!fused)
        return MOE_OK;
    const uint64_t bytes = moe_silu_scale_bytes(fused, args->num_tokens);
    MOE_TRY(check_array("output_scales", args->output_scales, ARRAY_ALIGNMENT, error));
    if (overlap(args->output_scales, bytes, args->input, input_bytes) ||
        overlap(args->output_scales, bytes, args->output, output_bytes))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "output_scales overlaps the input or the output");
    return MOE_OK;
}

static moe_status check_codes(const moe_plan *plan, const moe_run_args *args, uint64_t needed, moe_error *error)
{
    const moe_layer_config *config = &plan->config.layer;
    const moe_scale_layout layout = args->input_scale_layout;
    const uint32_t tokens = args->num_tokens;
    if (!(config->flags & MOE_LAYER_INPUT_CODES))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_run_args has input_codes or input_scales, but the layer lacks MOE_LAYER_INPUT_CODES");
    MOE_TRY(check_array("input_codes", args->input_codes, ARRAY_ALIGNMENT, error));
    MOE_TRY(check_array("input_scales", args->input_scales, ARRAY_ALIGNMENT, error));
    if ((uint32_t)layout > MOE_SCALES_8X4)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "moe_run_args.input_scale_layout %d is unknown", (int)layout);
    if (!isfinite(args->input_global_scale) || args->input_global_scale < 0)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_run_args.input_global_scale is %g; it must be finite and not negative",
                        args->input_global_scale);

    const int fp8 = moe_takes_fp8_codes(&config->formats->up);
    if (fp8 && layout > MOE_SCALES_PACKED)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_run_args.input_scale_layout %d is swizzled, which is for blocks of 16 or 32", (int)layout);
    const moe_block_kind kind = moe_block_inputs(&config->formats->up);
    const uint32_t cols = config->hidden_size;
    const uint32_t groups = fp8 ? (uint32_t)moe_ceil_div(cols, MOE_FP8_CODE_GROUP) : moe_block_count(kind, cols);
    const uint64_t scale_bytes = fp8 && layout != MOE_SCALES_PACKED ? sizeof(float) : 1;
    const void *const arrays[] = {args->input_codes, args->input_scales};
    const uint64_t bytes[] = {(uint64_t)tokens * (fp8 ? cols : moe_block_row_bytes(kind, cols)),
                              scale_bytes * moe_scale_tokens(layout, tokens) * moe_scale_groups(layout, groups)};
    for (size_t i = 0; i < MOE_COUNT_OF(arrays); i++) {
        if ((args->output && overlap(arrays[i], bytes[i], args->output, tokens * output_row_bytes(plan))) ||
            (needed && overlap(arrays[i], bytes[i], args->workspace, needed)))
            return moe_fail(error, MOE_ERROR_ARGUMENT, "%s overlaps the output or the workspace",
                            i ? "input_scales" : "input_codes");
    }
    return MOE_OK;
}

/* Codes stand in for the input with the routed experts alone. */
static int reads_input(const moe_plan *plan, const moe_run_args *args)
{
    const moe_shared_expert *shared = plan->config.layer.shared;
    return !args->input_codes || (!args->expert_ids && !args->logits) || plan->config.layer.num_identity_experts ||
           (shared && (shared->flags & MOE_SHARED_GATED || !plan->ops.fused));
}

static moe_status check_buffers(const moe_plan *plan, const moe_run_args *args, uint64_t needed, moe_error *error)
{
    const moe_layer_config *config = &plan->config.layer;
    const uint64_t input_bytes = args->input ? args->num_tokens * moe_row_bytes(config->dtype, config->hidden_size) : 0;
    const uint64_t output_bytes = args->output ? args->num_tokens * output_row_bytes(plan) : 0;
    if (args->input_codes || args->input_scales)
        MOE_TRY(check_codes(plan, args, needed, error));
    if (reads_input(plan, args))
        MOE_TRY(check_array("input", args->input, ARRAY_ALIGNMENT, error));
    if (overlap(args->input, input_bytes, args->output, output_bytes) &&
        (args->input != args->output || !config->num_experts))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the input and the output overlap; %s",
                        config->num_experts ? "to run in place, they must start at the same address"
                                            : "a single op cannot run in place");
    MOE_TRY(check_scales(plan, args, input_bytes, output_bytes, error));
    if (!needed)
        return MOE_OK;
    if (args->workspace_bytes < needed)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "workspace_bytes is %" PRIu64 ", but %u tokens need %" PRIu64,
                        args->workspace_bytes, args->num_tokens, needed);
    MOE_TRY(check_array("workspace", args->workspace, ARRAY_ALIGNMENT, error));
    if (overlap(args->workspace, needed, args->input, input_bytes) ||
        overlap(args->workspace, needed, args->output, output_bytes))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the workspace overlaps the input or the output");
    return MOE_OK;
}

static moe_status check_sums(const moe_layer *layer, const moe_run_args *args, const void *sums, uint64_t needed,
                             moe_error *error)
{
    const moe_layer_config *config = &layer->plan->config.layer;
    if (!(config->flags & MOE_LAYER_NORMALIZE_SUM))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "only a layer with MOE_LAYER_NORMALIZE_SUM gives or takes sums");
    MOE_TRY(check_array("sums", sums, ARRAY_ALIGNMENT, error));
    const uint64_t bytes = sums_bytes(config, args->num_tokens),
                   rows = args->num_tokens * output_row_bytes(layer->plan);
    if ((args->input && overlap(sums, bytes, args->input, rows)) ||
        (args->output && overlap(sums, bytes, args->output, rows)) || overlap(sums, bytes, args->workspace, needed))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the sums overlap the input, the output or the workspace");
    return MOE_OK;
}

/* Wires a step to the host's arrays and the workspace. Returns 0 if it has nothing to do in this run. */
static int wire(const moe_layer *layer, const moe_op *op, const moe_run_args *run, const workspace_layout *layout,
                void *sums, moe_op_args *args)
{
    char *workspace = run->workspace;
    const int routes = !run->expert_ids && !run->sums;
    const int takes_pairs = op->experts.top_k || op->route.num_identity_experts;
    const int normalizes_sum = (layer->plan->config.layer.flags & MOE_LAYER_NORMALIZE_SUM) != 0;
    const int gated = layer->steps[0].op->route.shared_gate != 0;
    const int latent = layer->plan->config.layer.latent != NULL;
    void *normalized =
        layer->plan->config.layer.flags & MOE_LAYER_NORMALIZE_INPUT ? workspace + layout->input_copy : NULL;
    *args = MOE_INIT(moe_op_args, .num_tokens = run->num_tokens, .input = run->input, .output = run->output,
                     .stream = run->stream, .workspace = workspace, .output_scales = run->output_scales,
                     .num_threads = run->num_threads);

    if (gated && (op->part.kind == MOE_PART_ROUTER || op->experts.num_shared))
        args->shared_weights = (float *)(workspace + layout->shared_weights);
    if (routes && (op->part.kind == MOE_PART_ROUTER || takes_pairs)) {
        args->expert_ids = (int32_t *)(workspace + layout->ids);
        args->expert_weights = (float *)(workspace + layout->weights);
    } else if (takes_pairs) {
        args->expert_ids = (int32_t *)run->expert_ids;
        args->expert_weights = (float *)run->expert_weights;
    }

    if (op->part.kind == MOE_PART_ROUTER) {
        args->output = normalized;
        args->logits = routes ? run->logits : NULL;
        args->token_ids = routes && moe_op_reads_token_ids(op) ? run->token_ids : NULL;
        return routes || gated || normalized;
    }
    if (normalized)
        args->input = normalized;
    if (normalizes_sum && !latent)
        args->output = sums;
    if (op->part.kind == MOE_PART_SUM_NORM) {
        args->input = run->sums ? run->sums : sums;
        args->output = latent ? workspace + layout->latent_input : run->output;
    } else if (op->part.kind == MOE_PART_LATENT_IN) {
        args->output = workspace + layout->latent_input;
    } else if (op->part.kind == MOE_PART_LATENT_OUT) {
        args->input = normalizes_sum ? workspace + layout->latent_input : sums;
    } else if (op->part.kind == MOE_PART_EXPERTS && latent) {
        args->input = workspace + layout->latent_input;
        args->output = sums;
    } else if (op->part.kind == MOE_PART_EXPERTS && run->input_codes) {
        args->input = NULL;
        args->input_codes = run->input_codes;
        args->input_scales = run->input_scales;
        args->input_scale_layout = run->input_scale_layout;
        args->input_global_scale = run->input_global_scale != 0 ? run->input_global_scale : 1;
    }
    return 1;
}

/* Checks all but the output's presence, for a run of one token or more. */
static moe_status check_run(const moe_layer *layer, const moe_run_args *run, workspace_layout *layout, moe_error *error)
{
    const moe_layer_config *config = &layer->plan->config.layer;
    MOE_TRY(moe_check_flags("moe_run_args", 0, 0, run->reserved, error));
    if (run->num_tokens > config->max_tokens)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "num_tokens is %u, but the layer's max_tokens is %u",
                        run->num_tokens, config->max_tokens);
    *layout = lay_out(layer, run->num_tokens);
    MOE_TRY(check_routing(config, run, error));
    return check_buffers(layer->plan, run, layout->end, error);
}

static moe_status run_step(const moe_step *s, const moe_op_args *args, moe_error *error)
{
    moe_error spare; /* plugins are promised one */
    spare.message[0] = '\0';
    if (s->delegate)
        return s->delegate->run(s->delegate, args, error ? error : &spare);
    return s->op->backend->plugin.run(s->prepared, args, error ? error : &spare);
}

static moe_status copy_input(const moe_layer *layer, moe_run_args *run, const workspace_layout *layout,
                             moe_error *error)
{
    const moe_layer_config *config = &layer->plan->config.layer;
    const uint64_t bytes = run->num_tokens * moe_row_bytes(config->dtype, config->hidden_size);
    void *copy = (char *)run->workspace + layout->input_copy;
    moe_error spare;
    run->input = copy;
    return moe_device_copy(layer->plan->device, copy, run->output, bytes, run->stream, error ? error : &spare);
}

static moe_status run_steps(const moe_layer *layer, uint32_t first, uint32_t end, const moe_run_args *run,
                            const workspace_layout *layout, void *sums, moe_error *error)
{
    for (const moe_step *next = layer->steps + first; next < layer->steps + end; next++) {
        moe_op_args op_args;
        if (wire(layer, next->op, run, layout, sums, &op_args))
            MOE_TRY(run_step(next, &op_args, error));
    }
    return MOE_OK;
}

static uint32_t sum_norm_step(const moe_layer *layer)
{
    uint32_t step = 0;
    while (layer->steps[step].op->part.kind != MOE_PART_SUM_NORM)
        step++;
    return step;
}

/* A shared expert that follows the norm may need the router's step again, for its gate or its normalized input. */
static moe_status run_from_sums(const moe_layer *layer, const moe_run_args *run, const workspace_layout *layout,
                                moe_error *error)
{
    const moe_layer_config *config = &layer->plan->config.layer;
    if (config->latent && config->shared && layer->steps[0].op->part.kind == MOE_PART_ROUTER)
        MOE_TRY(run_steps(layer, 0, 1, run, layout, NULL, error));
    return run_steps(layer, sum_norm_step(layer), layer->num_steps, run, layout, NULL, error);
}

static int is_split(const moe_layer_config *config)
{
    return config->tp_size > 1 || config->ep_size > 1 || config->flags & MOE_LAYER_NO_ROUTED_EXPERTS;
}

moe_status moe_layer_run(const moe_layer *layer, const moe_run_args *args, moe_error *error)
{
    moe_run_args run;
    if (!layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_layer_run: the layer is NULL");
    MOE_TRY(MOE_STRUCT_READ(moe_run_args, &run, args, error));
    if (!run.num_tokens)
        return MOE_OK;
    workspace_layout layout = {0};
    MOE_TRY(check_run(layer, &run, &layout, error));
    MOE_TRY(check_array("output", run.output, ARRAY_ALIGNMENT, error));
    if (run.sums)
        MOE_TRY(check_sums(layer, &run, run.sums, layout.end, error));
    else if (layer->plan->config.layer.flags & MOE_LAYER_NORMALIZE_SUM && is_split(&layer->plan->config.layer))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_run_args.sums is NULL, but this layer is split over ranks and normalizes their sum: add "
                        "up what moe_layer_sum gives on each");
    if (run.input == run.output && layer->copies_input)
        MOE_TRY(copy_input(layer, &run, &layout, error));
    if (run.sums)
        return run_from_sums(layer, &run, &layout, error);
    void *sums = layout.input_copy > layout.sums ? (char *)run.workspace + layout.sums : NULL;
    return run_steps(layer, 0, layer->num_steps, &run, &layout, sums, error);
}

moe_status moe_layer_sum(const moe_layer *layer, const moe_run_args *args, void *sums, moe_error *error)
{
    moe_run_args run;
    if (!layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_layer_sum: the layer is NULL");
    MOE_TRY(MOE_STRUCT_READ(moe_run_args, &run, args, error));
    if (!run.num_tokens)
        return MOE_OK;
    if (run.output || run.sums)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_layer_sum: moe_run_args.output and sums must be NULL");
    workspace_layout layout = {0};
    MOE_TRY(check_run(layer, &run, &layout, error));
    MOE_TRY(check_sums(layer, &run, sums, layout.end, error));
    return run_steps(layer, 0, sum_norm_step(layer), &run, &layout, sums, error);
}

moe_status moe_layer_route(const moe_layer *layer, const moe_run_args *args, int32_t *expert_ids, float *expert_weights,
                           moe_error *error)
{
    moe_run_args run;
    if (!layer || !layer->plan->config.layer.router)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_layer_route: the layer %s",
                        layer ? "has no router" : "is NULL");
    MOE_TRY(MOE_STRUCT_READ(moe_run_args, &run, args, error));
    if (!run.num_tokens)
        return MOE_OK;
    if (run.output || run.expert_ids || run.sums)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_layer_route: moe_run_args.output and expert_ids must be NULL, as must sums");
    if (!expert_ids || !expert_weights || ((uintptr_t)expert_ids | (uintptr_t)expert_weights) % sizeof(float))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_layer_route: the ids and weights must be set and aligned to 4 bytes");
    workspace_layout layout = {0};
    MOE_TRY(check_run(layer, &run, &layout, error));

    const moe_step *router = &layer->steps[0];
    moe_op_args op_args;
    wire(layer, router->op, &run, &layout, NULL, &op_args);
    op_args.output = NULL;
    op_args.expert_ids = expert_ids;
    op_args.expert_weights = expert_weights;
    return run_step(router, &op_args, error);
}
