/* The entry point, which hands each op to its kind. */
#include "base/blocks.h"
#include "base/silu_quantize.h"
#include "base/try.h"
#include "reference.h"

static const op_kind *const kinds[] = {[MOE_OP_EXPERTS] = &experts_kind,
                                       [MOE_OP_ROUTE] = &route_kind,
                                       [MOE_OP_LINEAR] = &linear_kind,
                                       [MOE_OP_SILU_QUANTIZE] = &silu_quantize_kind};

static const char *probe_format(const moe_op_config *config, const moe_format *format, moe_error *reason)
{
    if ((format->element < MOE_F32 || format->element > MOE_FP4_E2M1) && !moe_is_low_bit(format->element) &&
        !moe_is_block_type(format->element))
        return reference_host->refuse(reason, "element type %d is unknown", (int)format->element);
    return probe_inputs(config, format, reason);
}

/* Apart from ways to quantize inputs, only a core newer than this plugin can send what it refuses. */
static const char *probe(const moe_op_config *config, moe_error *reason)
{
    const moe_experts_config *bank = config->experts;
    const moe_router *router = config->route ? config->route->router : NULL;
    if ((size_t)config->kind >= MOE_COUNT_OF(kinds))
        return reference_host->refuse(reason, "op kind %d is unknown", (int)config->kind);
    if (!moe_is_float(config->dtype))
        return reference_host->refuse(reason, "activation type %d is unknown", (int)config->dtype);
    if (bank && bank->activation.function > MOE_SITU)
        return reference_host->refuse(reason, "activation function %d is unknown", (int)bank->activation.function);
    if (router && router->scoring > MOE_SCORE_SQRT_SOFTPLUS)
        return reference_host->refuse(reason, "scoring %d is unknown", (int)router->scoring);
    if (config->kind == MOE_OP_SILU_QUANTIZE)
        return moe_silu_probe(reference_host, config->silu_quantize, reason);
    if (!bank)
        return config->linear ? probe_format(config, &config->linear->format, reason) : NULL;
    const char *refusal = probe_format(config, &bank->format.gate, reason);
    if (!refusal)
        refusal = probe_format(config, &bank->format.up, reason);
    return refusal ? refusal : probe_format(config, &bank->format.down, reason);
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    (void)num_tokens;
    sizes->quantizes_inputs = (config->needs & MOE_NEEDS_QUANTIZED_INPUTS) != 0;
    sizes->flags = config->kind == MOE_OP_EXPERTS ? MOE_SIZES_IN_PLACE : 0;
    matrix_slots matrices[OP_MATRICES] = {0};
    sizes->workspace_bytes = kinds[config->kind]->plan ? kinds[config->kind]->plan(config, matrices) : 0;
    for (int i = 0; i < OP_MATRICES; i++) {
        const moe_packer packer = matrix_packer(&matrices[i]);
        sizes->slot_bytes += moe_packer_bytes(&packer);
    }
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **op, moe_error *error)
{
    MOE_TRY(reference_host->allocate(source, MOE_MEMORY_HOST, sizeof(reference_op), op, error));
    reference_op *prepared = *op;
    prepared->config = config;
    if (kinds[config->kind]->plan)
        kinds[config->kind]->plan(config, prepared->matrices);
    for (matrix_slots *slots = prepared->matrices; slots < prepared->matrices + OP_MATRICES; slots++) {
        const moe_packer packer = matrix_packer(slots);
        if (slots->rows)
            MOE_TRY(reference_host->load_slots(source, &packer, slots->arrays, error));
    }
    return config->experts ? reference_host->expert_map(source, &prepared->expert_map, error) : MOE_OK;
}

static moe_status run(const void *op, const moe_op_args *args, moe_error *error)
{
    (void)error;
    const reference_op *prepared = op;
    kinds[prepared->config->kind]->run(prepared, args);
    return MOE_OK;
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof plugin,
        .platform = MOE_PLATFORM_CPU,
        .name = "reference",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_SHARED |
                      MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_BATCH_INVARIANCE |
                      MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_INPUT_CODES | MOE_NEEDS_MUTABLE |
                      MOE_NEEDS_FP8_INPUT_CODES | MOE_NEEDS_SQRT_SOFTPLUS | MOE_NEEDS_TOKEN_TABLE |
                      MOE_NEEDS_ROUTER_SCALING | MOE_NEEDS_INPUT_NORM | MOE_NEEDS_IMAGE_BIAS | MOE_NEEDS_BLOCK_TYPES |
                      MOE_NEEDS_LOW_BIT_INTEGERS | MOE_NEEDS_LOGIT_CAP | MOE_NEEDS_CHOICE_BY_LOGIT |
                      MOE_NEEDS_IDENTITY_EXPERTS | MOE_NEEDS_LIMIT_AFTER,
        .probe = probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
    };
    /* Writing the same pointer again would race with the threads of an earlier runtime. */
    if (!moe_host_has_slots(host))
        return NULL;
    if (reference_host != host)
        reference_host = host;
    return &plugin;
}
