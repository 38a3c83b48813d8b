/* cuda_fp8: what has FP8 activations on NVIDIA GPUs. */
#include "cuda_fp8/experts.h"
#include "cuda_fp8/silu.h"

typedef struct fp8_op {
    moe_op_kind kind;
    union {
        silu_op silu;
        fp8_experts experts;
    } as;
} fp8_op;

/* The families of sm_100 and sm_110 have no FP8 mma.sync, so ptxas widens the operands to fp16. On a Hopper, that code
 * takes up to a third longer than cuda_marlin, which is also more precise. */
static const char *probe_experts(const moe_op_config *config, moe_error *reason)
{
    const uint32_t major = cuda_arch(config->device) / 10;
    const bool asked_for =
        config->flags & MOE_OP_FORCED || config->needs & (MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_FP8_INPUT_CODES);
    const char *refusal = fp8_experts_probe(config, reason);
    if (refusal || asked_for || (major != 10 && major != 11))
        return refusal;
    return cuda_host->refuse(reason,
                             "%s has no FP8 mma.sync, so it leaves experts to cuda_marlin unless it is forced or the "
                             "host asks for FP8 inputs",
                             config->device->arch);
}

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    switch (config->kind) {
    case MOE_OP_SILU_QUANTIZE:
        return silu_probe(config, reason);
    case MOE_OP_EXPERTS:
        return probe_experts(config, reason);
    case MOE_OP_ROUTE:
        return "it has no router; cuda_marlin has";
    case MOE_OP_LINEAR:
        return "it has no linear op; cuda_marlin has";
    default:
        return cuda_host->refuse(reason, "op kind %d is unknown to it", (int)config->kind);
    }
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    if (config->kind == MOE_OP_EXPERTS) /* the fused op has no weights and no workspace */
        fp8_experts_measure(config, num_tokens, sizes);
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    const moe_status status = cuda_host->allocate(source, MOE_MEMORY_HOST, sizeof(fp8_op), prepared, error);
    if (status != MOE_OK)
        return status;
    fp8_op *op = *prepared;
    op->kind = config->kind;
    return op->kind == MOE_OP_EXPERTS ? fp8_experts_prepare(config, source, &op->as.experts, error)
                                      : silu_prepare(config, &op->as.silu, error);
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    const fp8_op *op = prepared;
    return op->kind == MOE_OP_EXPERTS ? fp8_experts_run(&op->as.experts, args, error)
                                      : silu_run(&op->as.silu, args, error);
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof(moe_plugin),
        .platform = MOE_PLATFORM_CUDA,
        .name = "cuda_fp8",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_SHARED | MOE_NEEDS_EXPERT_MAP |
                      MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_LIMIT_AFTER |
                      MOE_NEEDS_BATCH_INVARIANCE | MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_MUTABLE | MOE_NEEDS_POOL |
                      MOE_NEEDS_FP8_INPUT_CODES,
        .probe = probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
        .devices = &cuda_devices,
    };
    if (!moe_host_has_slots(host))
        return NULL;
    cuda_host = host;
    return &plugin;
}
