/* hip_mxfp4: MXFP4 and 16-bit experts, and their routers, on the matrix cores of AMD Instinct GPUs. */
#include "device.h"
#include "op.h"
#include "probe.h"

enum {
    /* A longer run is queued in passes. That bounds the workspace and the grids, and keeps pair numbers in 32 bits. */
    MAX_PASS_PAIRS = 1 << 17
};

static rocm_op describe(const moe_op_config *config)
{
    static const rocm_op_kind *const kinds[] = {
        [MOE_OP_EXPERTS] = &rocm_experts_op, [MOE_OP_ROUTE] = &rocm_route_op, [MOE_OP_LINEAR] = &rocm_linear_op};
    rocm_op op = {.config = config, .kind = kinds[config->kind]};
    op.kind->describe(&op);
    return op;
}

static uint32_t pass_tokens(const rocm_op *op, uint32_t tokens)
{
    return MOE_MIN(tokens, MAX_PASS_PAIRS / op->routing.per_token);
}

static void measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const rocm_op op = describe(config);
    op.kind->measure(&op, pass_tokens(&op, num_tokens), sizes);
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    const rocm_arch *arch = rocm_find_arch(config->device->arch);
    void *memory = NULL;
    MOE_TRY(rocm_host->allocate(source, MOE_MEMORY_HOST, sizeof(rocm_op), &memory, error));
    rocm_op *op = memory;
    *op = describe(config);
    MOE_TRY(rocm_module_acquire(config->device->index, arch, &op->module, error));
    const moe_status status = op->kind->load(op, arch, source, error);
    if (status == MOE_OK)
        *prepared = op;
    else
        rocm_module_release(op->module);
    return status;
}

static moe_status run(const void *prepared, const moe_op_args *args, moe_error *error)
{
    const rocm_op *op = prepared;
    rocm_visit visit;
    MOE_TRY(rocm_enter(op->config->device->index, &visit, error));
    moe_status status = MOE_OK;
    for (uint32_t first = 0; first < args->num_tokens && status == MOE_OK;) {
        const uint32_t tokens = pass_tokens(op, args->num_tokens - first);
        status = op->kind->run(op, args, first, tokens, error);
        first += tokens;
    }
    return rocm_leave(&visit, status);
}

static void release(void *prepared)
{
    rocm_module_release(((rocm_op *)prepared)->module);
}

const moe_plugin *moe_plugin_v1(const moe_host *host)
{
    static const moe_plugin plugin = {
        .struct_size = sizeof plugin,
        .platform = MOE_PLATFORM_ROCM,
        .name = "hip_mxfp4",
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_SHARED | MOE_NEEDS_EXPERT_MAP |
                      MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_BATCH_INVARIANCE |
                      MOE_NEEDS_QUANTIZED_INPUTS,
        .probe = rocm_probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
        .release = release,
        .devices = &rocm_devices,
    };
    rocm_host = host;
    return &plugin;
}
