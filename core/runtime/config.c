#include "runtime/config.h"

#include "base/block_inputs.h"
#include "base/error.h"
#include "base/sized.h"
#include "quant/dtype.h"
#include "quant/format.h"

#include <stdio.h>
#include <stdlib.h>

#define LAYER_FLAGS                                                                                                    \
    (MOE_LAYER_BIAS | MOE_LAYER_WEIGHT_ON_INPUT | MOE_LAYER_QUANTIZE | MOE_LAYER_KEEP_SHARED_APART |                   \
     MOE_LAYER_BATCH_INVARIANT | MOE_LAYER_ALLOW_INT8_INPUTS | MOE_LAYER_QUANTIZE_INPUTS | MOE_LAYER_KEEP_INPUTS |     \
     MOE_LAYER_NO_ROUTED_EXPERTS | MOE_LAYER_INPUT_CODES | MOE_LAYER_MUTABLE | MOE_LAYER_NORMALIZE_INPUT |             \
     MOE_LAYER_NORMALIZE_SUM)
#define ROUTER_FLAGS                                                                                                   \
    (MOE_ROUTER_NORMALIZE | MOE_ROUTER_LOGIT_BIAS | MOE_ROUTER_CHOICE_BIAS | MOE_ROUTER_INPUT_SCALES |                 \
     MOE_ROUTER_EXPERT_SCALES | MOE_ROUTER_CHOOSE_BY_LOGIT)

moe_status moe_check_range(const char *field, uint32_t value, uint32_t least, uint32_t most, moe_error *error)
{
    if (value >= least && value <= most)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_ARGUMENT, "%s is %u; it must be from %u to %u", field, value, least, most);
}

/* Also turns -0 into 0, so that equal settings have equal bytes. */
static moe_status settle_number(const char *owner, const char *field, float *value, int may_be_negative,
                                moe_error *error)
{
    *value += 0.0F;
    if (isfinite(*value) && (may_be_negative || *value >= 0))
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_ARGUMENT, "%s.%s is %g; it must be finite%s", owner, field, *value,
                    may_be_negative ? "" : " and not negative");
}

/* Kernels multiply by its reciprocal, and a GPU may flush a subnormal to 0. */
static moe_status settle_cap(const char *owner, const char *field, float *cap, moe_error *error)
{
    MOE_TRY(settle_number(owner, field, cap, 0, error));
    if (*cap == 0 || isnormal(*cap))
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_ARGUMENT, "%s.%s is %g; it must be 0, or a normal number", owner, field, *cap);
}

static moe_status settle_caps(moe_activation *activation, const char *name, moe_error *error)
{
    MOE_TRY(settle_cap(name, "gate_cap", &activation->gate_cap, error));
    MOE_TRY(settle_cap(name, "up_cap", &activation->up_cap, error));
    if (activation->function != MOE_SITU && (activation->gate_cap != 0 || activation->up_cap != 0))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "%s has a gate_cap of %g and an up_cap of %g, but only MOE_SITU has caps", name,
                        activation->gate_cap, activation->up_cap);
    if (activation->function == MOE_SITU &&
        (!moe_is_gated(activation) || activation->limit != 0 || activation->up_offset != 0))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: MOE_SITU is gated, and has no limit or up_offset", name);
    if (activation->flags & MOE_ACTIVATION_LIMIT_AFTER &&
        (!moe_is_gated(activation) || activation->function != MOE_SILU || activation->limit == 0))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: MOE_ACTIVATION_LIMIT_AFTER needs a gated MOE_SILU with a limit",
                        name);
    return MOE_OK;
}

static moe_status settle_activation(moe_activation *activation, const char *name, moe_error *error)
{
    MOE_TRY(moe_check_flags(name, activation->flags, MOE_ACTIVATION_UNGATED | MOE_ACTIVATION_LIMIT_AFTER,
                            activation->reserved[0], error));
    if ((uint32_t)activation->function > MOE_SITU)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s.function %d is unknown", name, (int)activation->function);
    MOE_TRY(settle_number(name, "alpha", &activation->alpha, 0, error));
    MOE_TRY(settle_number(name, "limit", &activation->limit, 0, error));
    MOE_TRY(settle_number(name, "up_offset", &activation->up_offset, 1, error));
    if (activation->alpha == 0)
        activation->alpha = 1;
    if (activation->alpha != 1 && activation->function != MOE_SILU)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s.alpha is %g, but only MOE_SILU has one", name,
                        activation->alpha);
    if (activation->up_offset != 0 && !moe_is_gated(activation))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s.up_offset is %g, but only a gated activation has one", name,
                        activation->up_offset);
    return settle_caps(activation, name, error);
}

static moe_status settle_formats(moe_expert_format *formats, const moe_activation *activation, uint32_t hidden,
                                 uint32_t width, const char *owner, moe_error *error)
{
    if (!moe_is_gated(activation))
        formats->gate = formats->up;
    moe_status status = moe_format_check(&formats->up, hidden, "up", error);
    if (status == MOE_OK)
        status = moe_format_check(&formats->gate, hidden, "gate", error);
    if (status == MOE_OK)
        status = moe_format_check(&formats->down, width, "down", error);
    return status == MOE_OK ? MOE_OK : moe_fail(error, status, "%s.%s", owner, moe_message(error));
}

static moe_status settle_groups(moe_router *router, const moe_layer_config *layer, moe_error *error)
{
    router->num_groups = MOE_MAX(router->num_groups, 1);
    router->group_top = MOE_MAX(router->group_top, 1);
    if (router->num_groups == 1) {
        router->top_groups = 1;
        router->group_top = 1;
    }
    const uint32_t ids = moe_count_ids(layer) + layer->num_identity_experts;
    if (ids % router->num_groups)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "router.num_groups is %u, which does not divide the %u experts",
                        router->num_groups, ids);
    const uint32_t size = ids / router->num_groups;
    MOE_TRY(moe_check_range("router.top_groups", router->top_groups, 1, router->num_groups, error));
    MOE_TRY(moe_check_range("router.group_top", router->group_top, 1, MOE_MIN(size, 2), error));
    if (router->top_groups * size < layer->top_k)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "top_k is %u, but router.top_groups keeps %u groups of %u experts",
                        layer->top_k, router->top_groups, size);
    return MOE_OK;
}

static moe_status check_image_tokens(const moe_router *router, moe_error *error)
{
    const uint32_t count = router->num_image_tokens;
    MOE_TRY(moe_check_range("router.num_image_tokens", count, 0, MOE_MAX_VOCAB, error));
    if (count && !(router->flags & MOE_ROUTER_CHOICE_BIAS) && !router->vocab_size)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "router: image tokens need MOE_ROUTER_CHOICE_BIAS or a vocab_size");
    return moe_check_range("router.first_image_token", router->first_image_token, 0, count ? MOE_MAX_VOCAB - count : 0,
                           error);
}

static moe_status settle_router(moe_settled *settled, moe_error *error)
{
    moe_router *router = &settled->router;
    MOE_TRY(MOE_STRUCT_READ(moe_router, router, settled->layer.router, error));
    settled->layer.router = router;
    MOE_TRY(moe_check_flags("router", router->flags, ROUTER_FLAGS, router->reserved, error));
    if ((uint32_t)router->scoring > MOE_SCORE_SQRT_SOFTPLUS)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "router.scoring %d is unknown", (int)router->scoring);
    MOE_TRY(settle_number("router", "scaling", &router->scaling, 1, error));
    MOE_TRY(settle_number("router", "norm_epsilon", &router->norm_epsilon, 0, error));
    MOE_TRY(settle_number("router", "norm_min", &router->norm_min, 0, error));
    MOE_TRY(settle_number("router", "jitter", &router->jitter, 0, error));
    MOE_TRY(settle_number("router", "logit_scaling", &router->logit_scaling, 0, error));
    MOE_TRY(settle_cap("router", "logit_cap", &router->logit_cap, error));
    MOE_TRY(moe_check_range("router.vocab_size", router->vocab_size, 0, MOE_MAX_VOCAB, error));
    MOE_TRY(check_image_tokens(router, error));
    if (router->scaling == 0)
        router->scaling = 1;
    if (router->logit_scaling == 0)
        router->logit_scaling = 1;
    MOE_TRY(settle_groups(router, &settled->layer, error));
    const int steers_choice = router->num_groups > 1 || router->flags & MOE_ROUTER_CHOICE_BIAS;
    if (router->vocab_size && (steers_choice || router->scoring == MOE_SCORE_SPARSEMIXER))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "router: with a vocab_size the token table gives the ids, so there can be no groups, choice "
                        "bias or MOE_SCORE_SPARSEMIXER");
    if (router->scoring == MOE_SCORE_SPARSEMIXER && steers_choice)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "router: MOE_SCORE_SPARSEMIXER chooses by logit alone, without groups or a choice bias");
    if (router->flags & MOE_ROUTER_CHOOSE_BY_LOGIT && (router->num_groups > 1 || !steers_choice))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "router: MOE_ROUTER_CHOOSE_BY_LOGIT needs MOE_ROUTER_CHOICE_BIAS, and no groups");
    return moe_format_check(&router->format, settled->layer.hidden_size, "router.format", error);
}

static moe_status settle_shared(moe_settled *settled, moe_error *error)
{
    moe_shared_expert *shared = &settled->shared;
    MOE_TRY(MOE_STRUCT_READ(moe_shared_expert, shared, settled->layer.shared, error));
    settled->layer.shared = shared;
    MOE_TRY(moe_check_flags("shared", shared->flags, MOE_SHARED_GATED | MOE_SHARED_BIAS, shared->reserved, error));
    MOE_TRY(moe_check_range("shared.intermediate_size", shared->intermediate_size, 1, MOE_MAX_WIDTH, error));
    MOE_TRY(settle_activation(&shared->activation, "shared.activation", error));
    return settle_formats(&shared->format, &shared->activation, settled->layer.hidden_size, shared->intermediate_size,
                          "shared.format", error);
}

static moe_status settle_latent(moe_settled *settled, moe_error *error)
{
    moe_latent *latent = &settled->latent;
    MOE_TRY(MOE_STRUCT_READ(moe_latent, latent, settled->layer.latent, error));
    settled->layer.latent = latent;
    MOE_TRY(moe_check_flags("latent", latent->flags, MOE_LATENT_BIAS, latent->reserved, error));
    MOE_TRY(moe_check_range("latent.size", latent->size, 1, MOE_MAX_WIDTH, error));
    MOE_TRY(moe_format_check(&latent->in, settled->layer.hidden_size, "latent.in", error));
    return moe_format_check(&latent->out, latent->size, "latent.out", error);
}

static moe_status settle_sizes(moe_layer_config *layer, moe_error *error)
{
    layer->tp_size = MOE_MAX(layer->tp_size, 1);
    layer->ep_size = MOE_MAX(layer->ep_size, 1);
    MOE_TRY(moe_check_range("hidden_size", layer->hidden_size, 1, MOE_MAX_WIDTH, error));
    MOE_TRY(moe_check_range("intermediate_size", layer->intermediate_size, 1, MOE_MAX_WIDTH, error));
    MOE_TRY(moe_check_range("num_experts", layer->num_experts, 1, MOE_MAX_EXPERTS, error));
    MOE_TRY(moe_check_range("num_ids", layer->num_ids, 0, MOE_MAX_EXPERTS, error));
    if (layer->num_ids && !(layer->flags & MOE_LAYER_MUTABLE))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "num_ids is %u, but only a layer with MOE_LAYER_MUTABLE has a map",
                        layer->num_ids);
    MOE_TRY(moe_check_range("num_identity_experts", layer->num_identity_experts, 0,
                            MOE_MAX_EXPERTS - layer->num_experts, error));
    if (layer->num_identity_experts && (layer->num_ids || layer->latent))
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "num_identity_experts cannot go with %s",
                        layer->latent ? "a latent width" : "num_ids");
    MOE_TRY(moe_check_range("top_k", layer->top_k, 1, MOE_MIN(moe_count_ids(layer), MOE_MAX_TOP_K), error));
    MOE_TRY(moe_check_range("tp_rank", layer->tp_rank, 0, layer->tp_size - 1, error));
    return moe_check_range("ep_rank", layer->ep_rank, 0, layer->ep_size - 1, error);
}

static moe_status settle_experts(moe_settled *settled, moe_error *error)
{
    moe_layer_config *layer = &settled->layer;
    if (!layer->formats || (layer->num_formats != 1 && layer->num_formats != layer->num_experts))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "num_formats is %u%s; there must be 1, or one for each of %u experts", layer->num_formats,
                        layer->formats ? "" : " and formats is NULL", layer->num_experts);
    settled->formats = calloc(layer->num_formats, sizeof *settled->formats);
    if (!settled->formats)
        return moe_out_of_memory(error, "the experts' formats");
    layer->formats = memcpy(settled->formats, layer->formats, layer->num_formats * sizeof *settled->formats);

    MOE_TRY(settle_activation(&layer->activation, "activation", error));
    for (uint32_t i = 0; i < layer->num_formats; i++) {
        char owner[32];
        (void)snprintf(owner, sizeof owner, "formats[%u]", i);
        MOE_TRY(settle_formats(&settled->formats[i], &layer->activation,
                               layer->latent ? layer->latent->size : layer->hidden_size, layer->intermediate_size,
                               owner, error));
    }
    return MOE_OK;
}

static int takes_codes_like(const moe_format *format, const moe_format *other)
{
    if (moe_takes_fp8_codes(other))
        return moe_takes_fp8_codes(format);
    return moe_block_inputs(other) && moe_block_inputs(format) == moe_block_inputs(other);
}

static moe_status check_input_codes(const moe_layer_config *layer, moe_error *error)
{
    if (layer->latent)
        return moe_fail(
            error, MOE_ERROR_ARGUMENT,
            "flags: with a latent width the experts do not read the input, so MOE_LAYER_INPUT_CODES is void");
    const moe_format *first = &layer->formats->up;
    for (uint32_t i = 0; i < layer->num_formats; i++) {
        if (!takes_codes_like(&layer->formats[i].gate, first) || !takes_codes_like(&layer->formats[i].up, first))
            return moe_fail(error, MOE_ERROR_ARGUMENT,
                            "formats[%u]: MOE_LAYER_INPUT_CODES needs every gate and up to declare the same inputs: "
                            "NVFP4, MXFP4, MXFP8 or FP8 by groups of 128",
                            i);
    }
    return MOE_OK;
}

static moe_status check_epsilon(const char *field, float epsilon, const char *flag, int normalizes, moe_error *error)
{
    if (normalizes ? isnormal(epsilon) && epsilon > 0 : epsilon == 0)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_ARGUMENT, "%s is %g; it must be %s %s", field, epsilon,
                    normalizes ? "positive and finite with" : "0 without", flag);
}

static moe_status check_norms(const moe_layer_config *layer, moe_error *error)
{
    const int normalizes = (layer->flags & MOE_LAYER_NORMALIZE_INPUT) != 0;
    MOE_TRY(
        check_epsilon("input_norm_epsilon", layer->input_norm_epsilon, "MOE_LAYER_NORMALIZE_INPUT", normalizes, error));
    MOE_TRY(check_epsilon("sum_norm_epsilon", layer->sum_norm_epsilon, "MOE_LAYER_NORMALIZE_SUM",
                          (layer->flags & MOE_LAYER_NORMALIZE_SUM) != 0, error));
    if (normalizes && layer->flags & MOE_LAYER_INPUT_CODES)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "flags: with MOE_LAYER_NORMALIZE_INPUT the experts do not read the input, so "
                        "MOE_LAYER_INPUT_CODES is void");
    if (normalizes && layer->shared && layer->shared->flags & MOE_SHARED_GATED)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "MOE_LAYER_NORMALIZE_INPUT cannot go with MOE_SHARED_GATED");
    return MOE_OK;
}

moe_status moe_settle_calls(moe_layer_config *layer, moe_error *error)
{
    const uint32_t flags = layer->flags;
    if (flags & MOE_LAYER_KEEP_INPUTS && flags & (MOE_LAYER_QUANTIZE_INPUTS | MOE_LAYER_ALLOW_INT8_INPUTS))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "flags: MOE_LAYER_KEEP_INPUTS contradicts MOE_LAYER_%s_INPUTS",
                        flags & MOE_LAYER_QUANTIZE_INPUTS ? "QUANTIZE" : "ALLOW_INT8");
    if (!moe_is_float(layer->dtype))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "dtype is %s; it must be bf16, f16 or f32",
                        moe_dtype_label(layer->dtype));
    layer->max_tokens = layer->max_tokens ? layer->max_tokens : MOE_MAX_TOKENS;
    return moe_check_range("max_tokens", layer->max_tokens, 1, MOE_MAX_TOKENS, error);
}

moe_status moe_settle(moe_settled *settled, const moe_layer_config *config, moe_error *error)
{
    moe_layer_config *layer = &settled->layer;
    MOE_TRY(MOE_STRUCT_READ(moe_layer_config, layer, config, error));
    MOE_TRY(moe_check_flags("moe_layer_config", layer->flags, LAYER_FLAGS, layer->reserved, error));
    MOE_TRY(moe_settle_calls(layer, error));
    MOE_TRY(settle_sizes(layer, error));
    MOE_TRY(settle_experts(settled, error));
    if (layer->flags & MOE_LAYER_INPUT_CODES)
        MOE_TRY(check_input_codes(layer, error));
    if (layer->router)
        MOE_TRY(settle_router(settled, error));
    if (layer->shared)
        MOE_TRY(settle_shared(settled, error));
    MOE_TRY(check_norms(layer, error));
    return layer->latent ? settle_latent(settled, error) : MOE_OK;
}

void moe_settled_free(moe_settled *settled)
{
    free(settled->formats);
}
