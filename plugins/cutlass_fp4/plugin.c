/* cutlass_fp4: FP4 weights times FP4 or FP8 activations, on Blackwell's block-scaled tensor cores. */
#include "base/try.h"
#include "common/cuda/route.h"
#include "cutlass_fp4/experts.h"

typedef struct fp4_op {
    moe_op_kind kind;
    union {
        cuda_route route;
        fp4_experts experts;
    } as;
} fp4_op;

/* It is first in line, so it leaves routing to cuda_marlin on devices where it takes no experts by itself. */
static const char *probe_route(const moe_op_config *config, moe_error *reason)
{
    if (!fp4_family(cuda_arch(config->device)) && !(config->flags & MOE_OP_FORCED))
        return "it routes only on the families of sm_100 and sm_120, unless it is forced; cuda_marlin has the same "
               "router";
    const char *refusal = cuda_probe_ampere(config, reason);
    if (!refusal)
        refusal = cuda_probe_halves(config, reason);
    return refusal ? refusal : cuda_route_probe(config, reason);
}

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    if (config->kind == MOE_OP_EXPERTS)
        return fp4_experts_probe(config, reason);
    return config->kind == MOE_OP_ROUTE ? probe_route(config, reason) : "it has only experts and their router";
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    (config->kind == MOE_OP_EXPERTS ? fp4_experts_measure : cuda_route_measure)(config, num_tokens, sizes);
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    MOE_TRY(cuda_host->allocate(source, MOE_MEMORY_HOST, sizeof(fp4_op), prepared, error));
    fp4_op *op = *prepared;
    op->kind = config->kind;
    return op->kind == MOE_OP_EXPERTS ? fp4_experts_prepare(config, source, &op->as.experts, error)
                                      : cuda_route_prepare(config, source, &op->as.route, error);
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    const fp4_op *op = prepared;
    return op->kind == MOE_OP_EXPERTS ? fp4_experts_run(&op->as.experts, args, error)
                                      : cuda_route_run(&op->as.route, args, error);
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof(moe_plugin),
        .platform = MOE_PLATFORM_CUDA,
        .name = "cutlass_fp4",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_SHARED | MOE_NEEDS_EXPERT_MAP |
                      MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_LIMIT_AFTER |
                      MOE_NEEDS_BATCH_INVARIANCE | MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_INPUT_CODES |
                      MOE_NEEDS_MUTABLE | MOE_NEEDS_POOL | ROUTE_EXTRA_NEEDS,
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
