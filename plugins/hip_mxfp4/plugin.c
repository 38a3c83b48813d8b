/* hip_mxfp4: quantized and 16-bit experts, and their routers, on the matrix cores of AMD GPUs. */
#include "device.h"
#include "op.h"
#include "pack.h"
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
    for (uint32_t i = 0; i < op.num_gemms; i++) {
        const moe_packer packer = rocm_packer(&op.gemms[i]);
        sizes->slot_bytes += moe_packer_bytes(&packer);
    }
    if (config->route)
        sizes->slot_bytes += route_extras_bytes(config) + route_bias_bytes(config);
    sizes->workspace_bytes = op.kind->workspace_bytes(&op, pass_tokens(&op, num_tokens));
    sizes->quantizes_inputs = rocm_quantizes_inputs(config);
    sizes->flags = MOE_SIZES_IN_PLACE; /* only a pass's last kernel writes the output, and that reads no input */
}

static moe_status prepare(const moe_op_config *config, moe_source *source, void **prepared, moe_error *error)
{
    MOE_TRY(rocm_host->allocate(source, MOE_MEMORY_HOST, sizeof(rocm_op), prepared, error));
    rocm_op *op = *prepared;
    *op = describe(config);
    MOE_TRY(rocm_host->expert_map(source, &op->routing.map, error));
    for (uint32_t i = 0; i < op->num_gemms; i++)
        MOE_TRY(rocm_load(&op->gemms[i], source, error));
    if (config->route) {
        MOE_TRY(route_extras_load(rocm_host, config, source, &op->extras, error));
        MOE_TRY(route_bias_load(rocm_host, config, source, &op->logit_bias, error));
    }
    return rocm_module_acquire(config->device->index, op->gemms->family, &op->module, error);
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
        .implements = MOE_NEEDS_BIAS | MOE_NEEDS_ACCUMULATE | MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_SHARED |
                      MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_CLAMPS | MOE_NEEDS_LIMIT_AFTER |
                      MOE_NEEDS_BATCH_INVARIANCE | MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_MUTABLE |
                      MOE_NEEDS_LOW_BIT_INTEGERS | ROUTE_EXTRA_NEEDS,
        .probe = rocm_probe,
        .measure = measure,
        .prepare = prepare,
        .run = run,
        .release = release,
        .devices = &rocm_devices,
    };
    if (host->struct_size < offsetof(moe_host, expert_map) + sizeof host->expert_map)
        return NULL;
    rocm_host = host;
    return &plugin;
}
