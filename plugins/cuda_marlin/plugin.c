/* cuda_marlin: 16-bit activations times integers, block types, FP8, FP4 or 16-bit weights, on the tensor cores of sm_80
 * and later. */
#include "common/cuda/route.h"
#include "cuda_marlin/bank.h"

typedef struct marlin_op {
    moe_op_kind kind;
    union {
        bank bank;
        cuda_route route;
    } as;
} marlin_op;

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    const char *refusal = cuda_probe_ampere(config, reason);
    if (!refusal)
        refusal = cuda_probe_halves(config, reason);
    if (refusal)
        return refusal;
    switch (config->kind) {
    case MOE_OP_EXPERTS:
    case MOE_OP_LINEAR:
        return bank_probe(config, reason);
    case MOE_OP_ROUTE:
        return cuda_route_probe(config, reason);
    default:
        return cuda_host->refuse(reason, "op kind %d is unknown to it", (int)config->kind);
    }
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    if (config->kind == MOE_OP_ROUTE)
        cuda_route_measure(config, num_tokens, sizes);
    else
        bank_measure(config, num_tokens, sizes);
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    const moe_status status = cuda_host->allocate(source, MOE_MEMORY_HOST, sizeof(marlin_op), prepared, error);
    if (status != MOE_OK)
        return status;
    marlin_op *op = *prepared;
    op->kind = config->kind;
    return op->kind == MOE_OP_ROUTE ? cuda_route_prepare(config, source, &op->as.route, error)
                                    : bank_prepare(config, source, &op->as.bank, error);
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    const marlin_op *op = prepared;
    return op->kind == MOE_OP_ROUTE ? cuda_route_run(&op->as.route, args, error) : bank_run(&op->as.bank, args, error);
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof(moe_plugin),
        .platform = MOE_PLATFORM_CUDA,
        .name = "cuda_marlin",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_SHARED |
                      MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_LIMIT_AFTER |
                      MOE_NEEDS_BATCH_INVARIANCE | MOE_NEEDS_MUTABLE | MOE_NEEDS_POOL | MOE_NEEDS_BLOCK_TYPES |
                      MOE_NEEDS_LOW_BIT_INTEGERS | ROUTE_EXTRA_NEEDS,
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
