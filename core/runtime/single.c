/* The ops of moe/ops.h. Each becomes a plan with one part, under a layer config that says what a run must check. */
#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "quant/dtype.h"
#include "quant/format.h"
#include "runtime/plan.h"

#include <float.h>
#include <stdlib.h>

#define LINEAR_FLAGS                                                                                                   \
    (MOE_LAYER_BIAS | MOE_LAYER_QUANTIZE | MOE_LAYER_BATCH_INVARIANT | MOE_LAYER_ALLOW_INT8_INPUTS |                   \
     MOE_LAYER_QUANTIZE_INPUTS | MOE_LAYER_KEEP_INPUTS | MOE_LAYER_MUTABLE)

/* Starts the plan's one op, once its layer config has the flags, the dtype, the input's width and max_tokens. */
static moe_status start_op(moe_plan *plan, moe_part_kind part, moe_op_kind kind, const char *backend, moe_error *error)
{
    MOE_TRY(moe_settle_calls(&plan->config.layer, error));
    plan->ops.list = calloc(1, sizeof(moe_op));
    if (!plan->ops.list)
        return moe_out_of_memory(error, "a plan's op");
    plan->ops.count = 1;
    *plan->ops.list = moe_op_start(&plan->config.layer, &plan->device->info, part, kind);
    plan->ops.list->bound = backend != NULL;
    return MOE_OK;
}

static moe_status describe_linear(moe_plan *plan, const void *given, const char *backend, moe_error *error)
{
    moe_linear_layer_config config;
    MOE_TRY(MOE_STRUCT_READ(moe_linear_layer_config, &config, given, error));
    MOE_TRY(moe_check_flags("moe_linear_layer_config", config.flags, LINEAR_FLAGS, 0, error));
    MOE_TRY(moe_check_range("input_size", config.input_size, 1, MOE_MAX_WIDTH, error));
    MOE_TRY(moe_check_range("output_size", config.output_size, 1, MOE_MAX_WIDTH, error));
    MOE_TRY(moe_format_check(&config.format, config.input_size, "format", error));
    plan->config.layer = MOE_INIT(moe_layer_config, .flags = config.flags, .dtype = config.dtype,
                                  .hidden_size = config.input_size, .max_tokens = config.max_tokens);
    MOE_TRY(start_op(plan, MOE_PART_LINEAR, MOE_OP_LINEAR, backend, error));
    moe_op_set_matrix(plan->ops.list, &config.format, config.output_size, config.input_size,
                      (config.flags & MOE_LAYER_BIAS) != 0);
    moe_op_finish(plan->ops.list, &plan->config.layer);
    return MOE_OK;
}

static moe_status settle_scales(moe_silu_quantize_config *config, moe_error *error)
{
    if (config->scale_type != MOE_F32 && config->scale_type != MOE_E8M0)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "scale_type is %s; it must be f32 or e8m0",
                        moe_dtype_label(config->scale_type));
    if ((uint32_t)config->scale_layout > MOE_SCALES_PACKED)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "scale_layout %d is %s", (int)config->scale_layout,
                        (uint32_t)config->scale_layout > MOE_SCALES_8X4 ? "unknown"
                                                                        : "swizzled, which is for blocks of 16 or 32");
    if (config->scale_layout == MOE_SCALES_PACKED && config->scale_type != MOE_E8M0)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "scale_type is f32, but MOE_SCALES_PACKED holds e8m0");
    if (config->max_scale == 0)
        config->max_scale = FLT_MAX;
    if (!(config->max_scale >= FLT_MIN && config->max_scale <= FLT_MAX))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "max_scale is %g; it must be 0, or finite and at least %g",
                        config->max_scale, FLT_MIN);
    if (config->scale_type == MOE_E8M0)
        config->flags |= MOE_SILU_POWER_OF_TWO_SCALES;
    if (config->flags & MOE_SILU_POWER_OF_TWO_SCALES)
        config->max_scale = ldexpf(1, ilogbf(config->max_scale));
    return MOE_OK;
}

static moe_status describe_silu_quantize(moe_plan *plan, const void *given, const char *backend, moe_error *error)
{
    moe_silu_quantize_config config;
    MOE_TRY(MOE_STRUCT_READ(moe_silu_quantize_config, &config, given, error));
    MOE_TRY(moe_check_flags("moe_silu_quantize_config", config.flags, MOE_SILU_POWER_OF_TWO_SCALES, 0, error));
    if (config.dtype != MOE_BF16 && config.dtype != MOE_F16)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "dtype is %s; it must be bf16 or f16",
                        moe_dtype_label(config.dtype));
    MOE_TRY(moe_check_range("width", config.width, 1, MOE_MAX_WIDTH, error));
    if (config.group_size != 64 && config.group_size != 128)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "group_size is %u; it must be 64 or 128", config.group_size);
    MOE_TRY(settle_scales(&config, error));
    plan->config.layer = MOE_INIT(moe_layer_config, .dtype = config.dtype, .hidden_size = 2 * config.width,
                                  .max_tokens = config.max_tokens);
    MOE_TRY(start_op(plan, MOE_PART_SILU_QUANTIZE, MOE_OP_SILU_QUANTIZE, backend, error));
    config.max_tokens = plan->config.layer.max_tokens;
    plan->ops.list->silu_quantize = config;
    moe_op_finish(plan->ops.list, &plan->config.layer);
    return MOE_OK;
}

moe_status moe_plan_create_linear(moe_device *device, const moe_linear_layer_config *config, const char *backend,
                                  moe_plan **plan, moe_error *error)
{
    return moe_plan_make(device, describe_linear, config, backend, plan, error);
}

moe_status moe_plan_create_silu_quantize(moe_device *device, const moe_silu_quantize_config *config,
                                         const char *backend, moe_plan **plan, moe_error *error)
{
    return moe_plan_make(device, describe_silu_quantize, config, backend, plan, error);
}
