#include "model.h"

#include <stdlib.h>

static uint32_t experts_with(const moe_layer_config *config, const moe_expert_format *format, uint32_t end)
{
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < end; expert++)
        count += same_expert_format(&config->formats[expert % config->num_formats], format, &config->activation);
    return count;
}

static bool is_first_of_its_format(const moe_layer_config *config, uint32_t expert)
{
    uint32_t first = 0;
    while (!same_expert_format(&config->formats[first], &config->formats[expert], &config->activation))
        first++;
    return first == expert;
}

static bool shared_is_like_all(const moe_layer_config *config)
{
    return experts_with(config, &config->shared->format, config->num_formats) == config->num_formats;
}

static void put_summary(json_object *object, const moe_layer_config *config)
{
    const moe_format *format = &config->formats[0].up;
    put_count(object, "num_experts", config->num_experts);
    put_count(object, "top_k", config->top_k);
    put_count(object, "hidden_size", config->hidden_size);
    put_count(object, "intermediate_size", config->intermediate_size);
    put_text(object, "weight_type", moe_dtype_name(format->element));
    put_count(object, "group_size", format->block_cols == MOE_WHOLE ? 0 : format->block_cols);
    const char *shared = "none";
    if (config->shared)
        shared = shared_is_like_all(config) ? "same" : "different";
    put_text(object, "shared_expert", shared);
}

static void report_formats(const moe_layer_config *config, json_object *object)
{
    json_object *list = put_list(object, "formats");
    for (uint32_t i = 0; i < config->num_formats; i++) {
        const moe_expert_format *format = &config->formats[i];
        if (!is_first_of_its_format(config, i))
            continue;
        uint32_t count = experts_with(config, format, config->num_experts);
        long_text text = expert_format_text(format, &config->activation);
        if (count == config->num_experts)
            say("  format          %s", text.text);
        else
            say("  format          %s (%u expert%s)", text.text, count, plural(count));
        json_object *entry = append_object(list);
        put_text(entry, "format", text.text);
        put_count(entry, "num_experts", count);
    }
}

static void say_activation(const moe_layer_config *config)
{
    static const char *const functions[] = {"SiLU", "GELU", "GELU (tanh)", "squared ReLU", "SiTU"};
    const moe_activation *activation = &config->activation;
    char limit[64] = "";
    if (activation->function == MOE_SITU)
        snprintf(limit, sizeof limit, ", with caps of %g and %g", activation->gate_cap, activation->up_cap);
    if (activation->limit != 0)
        snprintf(limit, sizeof limit, ", clamped at %g%s", activation->limit,
                 activation->flags & MOE_ACTIVATION_LIMIT_AFTER ? " after the function" : "");
    say("  activation      %s%s%s%s", activation->flags & MOE_ACTIVATION_UNGATED ? "" : "gated ",
        functions[activation->function], limit, config->flags & MOE_LAYER_BIAS ? ", with biases" : "");
}

static void say_router(const moe_router *router)
{
    static const char *const scorings[] = {"softmax", "sigmoid", "sparse mixer", "sqrt-softplus"};
    char groups[48] = "";
    char scaling[48] = "";
    if (router->num_groups > 1)
        snprintf(groups, sizeof groups, ", best %u of %u groups", router->top_groups, router->num_groups);
    if (router->scaling != 0 && router->scaling != 1)
        snprintf(scaling, sizeof scaling, ", times %g", router->scaling);
    say("  router          %s%s%s%s%s%s%s%s", scorings[router->scoring],
        router->vocab_size ? ", with experts by token id" : "",
        router->flags & MOE_ROUTER_CHOICE_BIAS ? ", with a correction bias" : "",
        router->num_image_tokens ? " and another for images" : "", groups,
        router->flags & MOE_ROUTER_NORMALIZE ? ", normalized" : "",
        router->flags & MOE_ROUTER_EXPERT_SCALES ? ", with a scale for each expert" : "", scaling);
}

static void say_shared(const moe_layer_config *config, bool fused)
{
    const moe_shared_expert *shared = config->shared;
    if (!shared) {
        say("  shared expert   none");
        return;
    }
    const char *fate = "fused with the routed experts";
    if (!fused && !shared_is_like_all(config))
        fate = "runs apart, as its format differs";
    else if (!fused)
        fate = "runs apart, as its width or its arithmetic differs";
    say("  shared expert   width %u%s, %s: %s", shared->intermediate_size,
        shared->flags & MOE_SHARED_GATED ? ", gated" : "",
        expert_format_text(&shared->format, &shared->activation).text, fate);
}

static void report_kind(const layer_kind *kind, const moe_plan_info *sizes, bool split, json_object *object)
{
    const moe_layer_config *config = &kind->first.config;
    put_indices(object, "layers", kind->indices, kind->count);
    put_summary(object, config);
    put_flag(object, "shared_expert_fused", sizes->shared_expert_fused);
    put_count(object, "rank_bytes", sizes->stored_bytes);

    say_blank();
    say("%s", layers_text(kind).text);
    say("  experts         %u of width %u, top-%u, hidden size %u", config->num_experts, config->intermediate_size,
        config->top_k, config->hidden_size);
    if (config->num_identity_experts)
        say("  identities      %u more experts, which return their input", config->num_identity_experts);
    report_formats(config, object);
    say_activation(config);
    if (config->flags & MOE_LAYER_NORMALIZE_INPUT)
        say("  input           RMS norm, epsilon %g", config->input_norm_epsilon);
    if (config->router)
        say_router(config->router);
    if (config->latent)
        say("  latent width    %u", config->latent->size);
    if (config->flags & MOE_LAYER_NORMALIZE_SUM)
        say("  %-15s RMS norm, epsilon %g", config->latent ? "latent sum" : "output", config->sum_norm_epsilon);
    say_shared(config, sizes->shared_expert_fused);
    say("  weights         %s a layer%s", bytes_text(sizes->stored_bytes).text, split ? ", on a rank" : "");
}

static void report_model(session *self, const layer_kind *kinds, const moe_plan_info *sizes)
{
    const moe_checkpoint_info *info = moe_checkpoint_get_info(self->checkpoint);
    const options *parsed = self->options;
    bool split = parsed->tp * parsed->ep > 1;
    say("%s: %s, %s, %s%s; MoE in %u of %u layer%s", parsed->model, info->model_type, moe_dtype_name(info->dtype),
        info->quant_method ? "quantized by " : "not quantized", info->quant_method ? info->quant_method : "",
        info->num_moe_layers, info->num_layers, plural(info->num_layers));
    put_text(self->json, "model_type", info->model_type);
    put_text(self->json, "quant_method", info->quant_method);
    put_text(self->json, "dtype", moe_dtype_name(info->dtype));
    put_summary(self->json, &kinds->first.config);
    put_indices(self->json, "moe_layers", info->moe_layers, info->num_moe_layers);

    json_object *list = put_list(self->json, "layer_groups");
    uint64_t total_bytes = 0;
    for (const layer_kind *kind = kinds; kind; kind = kind->next, sizes++) {
        report_kind(kind, sizes, split, append_object(list));
        total_bytes += kind->count * sizes->stored_bytes;
    }
    put_count(self->json, "rank_bytes", total_bytes);
    say_blank();
    if (split)
        say("MoE weights on the fullest of %u ranks (tp %u, ep %u): %s", parsed->tp * parsed->ep, parsed->tp,
            parsed->ep, bytes_text(total_bytes).text);
    else
        say("MoE weights in all: %s", bytes_text(total_bytes).text);
}

static moe_status inspect(session *self, moe_error *error)
{
    layer_kind *kinds = NULL;
    moe_device *target = NULL;
    moe_plan_info *sizes = allocate(moe_checkpoint_get_info(self->checkpoint)->num_moe_layers, sizeof *sizes);
    moe_status status = model_kinds(self, &kinds, error);
    if (status == MOE_OK)
        status = moe_device_open_target(self->runtime, "cpu", &target, error);
    size_t count = 0;
    for (const layer_kind *kind = kinds; kind && status == MOE_OK; kind = kind->next)
        status = plan_every_rank(self, target, &kind->first.config, &sizes[count++], error);
    if (status == MOE_OK && kinds)
        report_model(self, kinds, sizes);
    moe_device_close(target);
    layer_kinds_free(kinds);
    free(sizes);
    return status;
}

const command inspect_command = {
    .name = "inspect",
    .summary = "show a model's MoE layers, their formats and their size",
    .description = "Shows each MoE layer's shape and formats, what becomes of its shared expert, and the memory that\n"
                   "the weights take on a rank. It reads only the JSON files, and touches no device.",
    .model = MODEL_REQUIRED,
    .accepted = WITH(QUANTIZE) | WITH(QUANTIZE_SHARED) | WITH(TP) | WITH(EP),
    .runtime_flags = MOE_RUNTIME_NO_ENVIRONMENT, /* what a model is does not depend on MOE_BACKEND */
    .ignores_backend_variable = true,
    .run = inspect,
};
