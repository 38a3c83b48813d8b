#include "probe.h"

#include "base/blocks.h"
#include "gemm.h"

enum {
    MAX_BANK_EXPERTS = 8192 /* the sort keeps a counter for each in LDS */
};

static const char *probe_format(const moe_op_config *config, const char *matrix, const moe_format *format,
                                moe_error *reason)
{
    if ((uint32_t)format->element > MOE_FP4_E2M1 && !moe_is_low_bit(format->element))
        return rocm_host->refuse(reason, "the %s matrix has elements of the unknown type %d", matrix, format->element);
    /* Others are rounded to bf16, which an f32 layer would notice. */
    const bool exact =
        format->element == MOE_BF16 || rocm_weights_of(format) == ROCM_MXFP4 || rocm_weights_of(format) == ROCM_NVFP4;
    if (config->dtype != MOE_F32 || exact)
        return NULL;
    char text[128];
    return rocm_host->refuse(reason,
                             "with f32 activations weights must be mxfp4, nvfp4 or bf16, but the %s matrix is %s",
                             matrix, rocm_host->format_describe(format, text, sizeof text));
}

static const char *probe_experts(const moe_op_config *config, moe_error *reason)
{
    const moe_experts_config *bank = config->experts;
    const moe_expert_format *format = &bank->format;
    const char *refusal = probe_format(config, "up", &format->up, reason);
    if (!refusal)
        refusal = probe_format(config, "gate", &format->gate, reason);
    if (!refusal)
        refusal = probe_format(config, "down", &format->down, reason);
    if (refusal)
        return refusal;
    if ((uint32_t)bank->activation.function > MOE_SITU)
        return rocm_host->refuse(reason, "activation function %d is unknown", bank->activation.function);
    if (bank->num_experts + bank->num_shared > MAX_BANK_EXPERTS)
        return rocm_host->refuse(reason, "a bank may have %d experts, but this has %u routed and %u shared",
                                 MAX_BANK_EXPERTS, bank->num_experts, bank->num_shared);
    return NULL;
}

const char *rocm_probe(const moe_op_config *config, moe_error *reason)
{
    if (!rocm_find_arch(config->device->arch))
        return rocm_host->refuse(reason,
                                 "needs an AMD GPU of CDNA 2 to 4 (gfx90a, gfx942, gfx950) or RDNA 3 to 4 (gfx110x, "
                                 "gfx115x, gfx120x), but the device is %s",
                                 config->device->arch);
    if (!moe_is_float(config->dtype))
        return rocm_host->refuse(reason, "activations must be bf16, f16 or f32, but are %s",
                                 rocm_host->dtype_name(config->dtype));
    if (config->needs & MOE_NEEDS_QUANTIZED_INPUTS && !rocm_quantizes_inputs(config))
        return "it quantizes only bf16 and f16 inputs: to FP8 for FP8 weights, in groups of 128 or more, on gfx942, "
               "gfx950 and RDNA 4; and for MXFP4 and MXFP8 weights on gfx950";
    switch (config->kind) {
    case MOE_OP_EXPERTS:
        return probe_experts(config, reason);
    case MOE_OP_LINEAR:
        return probe_format(config, "linear", &config->linear->format, reason);
    case MOE_OP_ROUTE:
        if (config->route->router && (uint32_t)config->route->router->scoring > MOE_SCORE_SQRT_SOFTPLUS)
            return rocm_host->refuse(reason, "scoring %d is unknown", config->route->router->scoring);
        return NULL;
    default:
        return rocm_host->refuse(reason, "op kind %d is unknown", config->kind);
    }
}
