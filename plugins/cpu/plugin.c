/* The `cpu` backend: its entry point, and what it accepts. docs/cpu.md has the design. */
#include "base/block_inputs.h"
#include "base/silu_quantize.h"
#include "cpu.h"

static const cpu_op_table *table_of(moe_op_kind kind)
{
    switch (kind) {
    case MOE_OP_EXPERTS:
        return &cpu_experts_op;
    case MOE_OP_ROUTE:
        return &cpu_route_op;
    case MOE_OP_LINEAR:
        return &cpu_linear_op;
    case MOE_OP_SILU_QUANTIZE:
        return &cpu_silu_quantize_op;
    }
    return NULL;
}

static const char *probe_format(const moe_op_config *config, const moe_format *format, moe_error *reason)
{
    const moe_dtype scale = format->scale_type;
    const bool has_blocks = moe_is_block_type(format->element);
    if ((format->element < MOE_F32 || format->element > MOE_FP4_E2M1) && !has_blocks &&
        !moe_is_low_bit(format->element))
        return cpu_host->refuse(reason, "weights of type %d are unknown", (int)format->element);
    if (!moe_is_float(format->element) && !has_blocks && !moe_is_float(scale) && scale != MOE_E8M0 &&
        scale != MOE_FP8_E4M3)
        return cpu_host->refuse(reason, "scales must be f32, f16, bf16, fp8_e4m3 or e8m0, not %s",
                                cpu_host->dtype_name(scale));
    char text[128];
    if (cpu_rounds_inputs(config, format) && !moe_declares_fp8_inputs(format))
        return cpu_host->refuse(reason,
                                "inputs can be quantized only to fp8_e4m3 under a single scale, not as %s declares",
                                cpu_host->format_describe(format, text, sizeof text));
    return NULL;
}

static const char *probe_experts(const moe_op_config *config, moe_error *reason)
{
    const moe_experts_config *bank = config->experts;
    if ((uint32_t)bank->activation.function > MOE_SITU)
        return cpu_host->refuse(reason, "activation function %d is unknown", (int)bank->activation.function);
    if (config->needs & MOE_NEEDS_QUANTIZED_INPUTS &&
        (moe_rounds_sums(&bank->format.gate) || moe_rounds_sums(&bank->format.up)))
        return "it does not quantize the inputs of FP4 experts to NVFP4, MXFP4 or MXFP8";
    const char *refusal = probe_format(config, &bank->format.gate, reason);
    if (!refusal)
        refusal = probe_format(config, &bank->format.up, reason);
    return refusal ? refusal : probe_format(config, &bank->format.down, reason);
}

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    if (!table_of(config->kind))
        return cpu_host->refuse(reason, "ops of kind %d are unknown", (int)config->kind);
    if (!moe_is_float(config->dtype))
        return cpu_host->refuse(reason, "inputs must be f32, f16 or bf16, not %s", cpu_host->dtype_name(config->dtype));
    if (!cpu_choose_kernels(reason))
        return reason->message;
    if (config->kind == MOE_OP_EXPERTS)
        return probe_experts(config, reason);
    if (config->kind == MOE_OP_LINEAR)
        return probe_format(config, &config->linear->format, reason);
    if (config->kind == MOE_OP_SILU_QUANTIZE)
        return moe_silu_probe(cpu_host, config->silu_quantize, reason);
    const moe_router *router = config->route->router;
    if (router && (uint32_t)router->scoring > MOE_SCORE_SQRT_SOFTPLUS)
        return cpu_host->refuse(reason, "scoring %d is unknown", (int)router->scoring);
    return NULL;
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    table_of(config->kind)->measure(config, num_tokens, sizes);
    sizes->quantizes_inputs = (config->needs & MOE_NEEDS_QUANTIZED_INPUTS) != 0;
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    const cpu_kernels *kernels = cpu_start_kernels(error);
    if (!kernels)
        return MOE_ERROR_UNSUPPORTED;
    const moe_status status = cpu_host->allocate(source, MOE_MEMORY_HOST, sizeof(cpu_op), prepared, error);
    if (status != MOE_OK)
        return status;
    cpu_op *op = *prepared;
    *op = (cpu_op){.config = config, .kernels = kernels, .threads = config->device->compute_units};
    return table_of(config->kind)->prepare(op, source, error);
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    (void)error;
    const cpu_op *op = prepared;
    cpu_op with_fewer;
    if (args->num_threads && args->num_threads < op->threads) {
        with_fewer = *op;
        with_fewer.threads = args->num_threads;
        op = &with_fewer;
    }
    table_of(op->config->kind)->run(op, args);
    return MOE_OK;
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof plugin,
        .platform = MOE_PLATFORM_CPU,
        .name = "cpu",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_SHARED |
                      MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_LIMIT_AFTER |
                      MOE_NEEDS_BATCH_INVARIANCE | MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_MUTABLE | MOE_NEEDS_PANELS |
                      MOE_NEEDS_FP8_INPUT_CODES | MOE_NEEDS_BLOCK_TYPES | MOE_NEEDS_LOW_BIT_INTEGERS |
                      ROUTE_EXTRA_NEEDS,
        .probe = probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
        .devices = &cpu_device_table,
    };
    if (!moe_host_has_slots(host))
        return NULL;
    /* The table is always the same one, and another runtime's threads may be reading this. */
    if (cpu_host != host)
        cpu_host = host;
    return &plugin;
}
