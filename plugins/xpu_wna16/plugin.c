/* xpu_wna16: integer and floating-point weights on Intel GPUs. The entry point, the probe, and the ops' lifecycle. */
#include "base/blocks.h"
#include "device.h"
#include "router.h"

#define SAME(name) ((int)XPU_##name == (int)MOE_##name)
_Static_assert(SAME(F32) && SAME(F16) && SAME(BF16) && SAME(SILU) && SAME(GELU) && SAME(GELU_TANH) && SAME(RELU2) &&
                   SAME(SITU) && SAME(SCORE_SOFTMAX) && SAME(SCORE_SIGMOID) && SAME(SCORE_SPARSEMIXER) &&
                   SAME(SCORE_SQRT_SOFTPLUS),
               "the kernels' copies of the core's values differ");

const moe_host *xpu_host;

typedef struct xpu_op {
    const moe_op_config *config;
    xpu_library *library;
    xpu_bank bank;
    xpu_route route;
} xpu_op;

/* ---- Probing ---- */

static const char *probe_format(const moe_format *format, const char *matrix, moe_error *reason)
{
    const bool byte_scales = format->scale_type == MOE_E8M0 || format->scale_type == MOE_FP8_E4M3;
    if (moe_integer_bits(format->element) || moe_is_float(format->element) || format->element == MOE_FP8_E4M3 ||
        (format->element == MOE_FP4_E2M1 && byte_scales && format->block_cols % XPU_FRAGMENT_COLS == 0))
        return NULL;
    char text[128];
    return xpu_host->refuse(reason,
                            "the %s weights are \"%s\", but must be integers, FP8, NVFP4, MXFP4, bf16, f16 or f32",
                            matrix, xpu_host->format_describe(format, text, sizeof text));
}

static const char *probe_experts(const moe_experts_config *experts, moe_error *reason)
{
    if ((uint32_t)experts->activation.function > MOE_SITU)
        return xpu_host->refuse(reason, "activation function %d is unknown", (int)experts->activation.function);
    if (experts->num_experts + experts->num_shared > XPU_MAX_BANK_EXPERTS)
        return xpu_host->refuse(reason,
                                "%u experts and %u pieces of a shared one are more than the %d that a bank can hold; "
                                "keep the shared expert apart",
                                experts->num_experts, experts->num_shared, XPU_MAX_BANK_EXPERTS);
    const char *refusal = probe_format(&experts->format.up, "up", reason);
    if (!refusal)
        refusal = probe_format(&experts->format.gate, "gate", reason);
    return refusal ? refusal : probe_format(&experts->format.down, "down", reason);
}

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    if (!moe_is_float(config->dtype))
        return xpu_host->refuse(reason, "activations are %s, but must be bf16, f16 or f32",
                                xpu_host->dtype_name(config->dtype));
    switch (config->kind) {
    case MOE_OP_EXPERTS:
        return probe_experts(config->experts, reason);
    case MOE_OP_LINEAR:
        return probe_format(&config->linear->format, "projection's", reason);
    case MOE_OP_ROUTE:
        if (config->route->router && (uint32_t)config->route->router->scoring > MOE_SCORE_SQRT_SOFTPLUS)
            return xpu_host->refuse(reason, "scoring %d is unknown", (int)config->route->router->scoring);
        return NULL;
    default:
        return xpu_host->refuse(reason, "op kind %d is unknown", (int)config->kind);
    }
}

/* ---- Ops ---- */

static bool has_bank(const moe_op_config *config)
{
    return config->kind != MOE_OP_ROUTE || config->route->router;
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    sizes->flags = MOE_SIZES_IN_PLACE; /* only a pass's last kernel writes the output, and that reads no input */
    if (config->kind == MOE_OP_ROUTE) {
        const moe_packer vectors = xpu_route_packer(config->route);
        sizes->slot_bytes = moe_packer_bytes(&vectors) + route_extras_bytes(config) + route_bias_bytes(config);
    }
    if (has_bank(config)) {
        xpu_bank bank;
        xpu_bank_plan(&bank, config);
        xpu_bank_measure(&bank, num_tokens, sizes);
    }
}

static void release(void *prepared)
{
    xpu_op *op = prepared;
    xpu_library_release(op->library);
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    MOE_TRY(xpu_host->allocate(source, MOE_MEMORY_HOST, sizeof(xpu_op), prepared, error));
    xpu_op *op = *prepared;
    op->config = config;
    moe_status status = xpu_library_acquire(config->device, &op->library, error);
    if (status == MOE_OK && has_bank(config)) {
        xpu_bank_plan(&op->bank, config);
        status = xpu_bank_prepare(&op->bank, op->library, source, error);
    }
    if (status == MOE_OK && config->kind == MOE_OP_ROUTE)
        status = xpu_route_prepare(&op->route, config, op->library, source, error);
    if (status != MOE_OK)
        release(op);
    return status;
}

static void *skip(const void *array, uint64_t bytes)
{
    return array ? (char *)array + bytes : NULL;
}

/* Moves the arguments on to the tokens after those that they name. */
static void advance(const moe_op_config *config, moe_op_args *args)
{
    const moe_experts_config *experts = config->experts;
    const moe_route_config *route = config->route;
    const uint64_t tokens = args->num_tokens;
    const uint64_t value_bytes = xpu_host->dtype_bits(config->dtype) / 8;
    const uint32_t inputs = experts ? experts->hidden_size : route ? route->hidden_size : config->linear->input_size;
    const uint32_t outputs = experts || route ? inputs : config->linear->output_size;
    const uint32_t top_k = experts ? experts->top_k : route ? route->top_k : 0;
    args->input = skip(args->input, tokens * inputs * value_bytes);
    args->output = skip(args->output, tokens * outputs * value_bytes);
    args->expert_ids = skip(args->expert_ids, tokens * top_k * sizeof(int32_t));
    args->expert_weights = skip(args->expert_weights, tokens * top_k * sizeof(float));
    args->shared_weights = skip(args->shared_weights, tokens * sizeof(float));
    args->token_ids = skip(args->token_ids, tokens * sizeof(int32_t));
    args->logits = skip(args->logits, route ? tokens * route->num_experts * sizeof(float) : 0);
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    const xpu_op *op = prepared;
    xpu_stream stream = xpu_stream_begin(args->stream, error);
    const uint32_t pass_tokens = has_bank(op->config) ? op->bank.routing.tokens : args->num_tokens;
    moe_op_args pass = *args;
    for (uint32_t done = 0; done < args->num_tokens; done += pass.num_tokens) {
        pass.num_tokens = MOE_MIN(args->num_tokens - done, pass_tokens);
        if (op->config->kind == MOE_OP_ROUTE)
            xpu_route_run(&op->route, &op->bank, &pass, &stream);
        else
            xpu_bank_combine(&op->bank, &pass, xpu_bank_multiply(&op->bank, &pass, &stream), &stream);
        advance(op->config, &pass);
    }
    return xpu_stream_end(&stream);
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof(moe_plugin),
        .platform = MOE_PLATFORM_XPU,
        .name = "xpu_wna16",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_SHARED |
                      MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_LIMIT_AFTER |
                      MOE_NEEDS_BATCH_INVARIANCE | MOE_NEEDS_MUTABLE | MOE_NEEDS_LOW_BIT_INTEGERS | ROUTE_EXTRA_NEEDS,
        .probe = probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
        .release = release,
        .devices = &xpu_device_table};
    if (host->struct_size < offsetof(moe_host, expert_map) + sizeof host->expert_map)
        return NULL;
    if (!xpu_host)
        xpu_host = host;
    return &plugin;
}
