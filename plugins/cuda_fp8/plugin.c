/* cuda_fp8: what has FP8 activations on NVIDIA GPUs. */
#include "cuda_fp8/silu.h"

typedef struct fp8_op {
    moe_op_kind kind;
    union {
        silu_op silu;
    } as;
} fp8_op;

static const char *probe(const moe_op_config *config, moe_error *reason)
{
    switch (config->kind) {
    case MOE_OP_SILU_QUANTIZE:
        return silu_probe(config, reason);
    case MOE_OP_EXPERTS:
        if (cuda_arch(config->device) != 90)
            return cuda_host->refuse(reason, "the device is %s; its experts need sm_90 (Hopper)", config->device->arch);
        return "it has no kernels for experts";
    case MOE_OP_ROUTE:
        return "it has no router; cuda_marlin has";
    case MOE_OP_LINEAR:
        return "it has no linear op; cuda_marlin has";
    default:
        return cuda_host->refuse(reason, "op kind %d is unknown to it", (int)config->kind);
    }
}

/* The fused op has no weights and no workspace. */
static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    (void)config;
    (void)num_tokens;
    (void)sizes;
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    const moe_status status = cuda_host->allocate(source, MOE_MEMORY_HOST, sizeof(fp8_op), prepared, error);
    if (status != MOE_OK)
        return status;
    fp8_op *op = *prepared;
    op->kind = config->kind;
    return silu_prepare(config, &op->as.silu, error);
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    const fp8_op *op = prepared;
    return silu_run(&op->as.silu, args, error);
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof(moe_plugin),
        .platform = MOE_PLATFORM_CUDA,
        .name = "cuda_fp8",
        .probe = probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
        .devices = &cuda_devices,
    };
    cuda_host = host;
    return &plugin;
}
