/* Each step asks for a field by all the names that families have for it. A family that lists none of them gets an
 * absent value, and the step then changes nothing. A null switch is off, and a null count of something optional is 0.
 */
#include "checkpoint/architecture.h"

#include <stdlib.h>
#include <string.h>

#define EXPERTS "num_experts|num_local_experts|n_routed_experts|moe_num_experts|ffn_config.moe_num_experts"
#define TOP_K_SPELLINGS                                                                                                \
    "num_experts_per_tok|num_experts_per_token|experts_per_token|moe_topk|moe_top_k|moe_k|top_k_experts"
#define TOP_K TOP_K_SPELLINGS "|ffn_config.moe_top_k"
#define WIDTH "moe_intermediate_size|intermediate_size|expert_ffn_hidden_size|ffn_config.ffn_hidden_size"
#define SHARED_COUNT "n_shared_experts|num_shared_experts|moe_num_shared_experts"
#define SHARED_WIDTH                                                                                                   \
    "shared_expert_intermediate_size|shared_intermediate_size|moe_shared_expert_intermediate_size|share_expert_dim|"   \
    "shared_experts_intermediate_size"
#define SCALING                                                                                                        \
    "routed_scaling_factor|route_scale|router_scaling_factor|moe_routed_scaling_factor|moe_router_scaling_factor"

static uint32_t optional_count(moe_json field, uint32_t most, uint32_t fallback)
{
    return (uint32_t)moe_json_integer(field, 0, most, fallback);
}

/* As written, another family's key for the number of experts is better than this one's default. */
static moe_json experts_field(const moe_fields *fields)
{
    const moe_json foreign = moe_json_get(fields->config, EXPERTS);
    const bool takes_foreign = fields->reading == MOE_AS_WRITTEN && moe_field_is_default(fields, EXPERTS);
    return takes_foreign && foreign.value ? foreign : moe_size_field(fields, EXPERTS);
}

/* ---- Which layers have experts ---- */

static uint32_t period(const moe_fields *fields, const char *keys)
{
    return (uint32_t)moe_json_integer(moe_field(fields, keys), 1, INT32_MAX, 1);
}

/* Models that were cut down often keep their whole lists, so a layer that is not there is no fault. */
static void mark(moe_outline *outline, unsigned long layer, bool is_moe)
{
    if (layer < outline->num_layers)
        outline->is_moe[layer] = is_moe;
}

/* `list` may also be a text with commas. */
static void mark_listed(moe_json list, moe_outline *outline, bool is_moe)
{
    if (!moe_json_has_type(list, json_type_string)) {
        for (size_t i = 0; i < moe_json_length(list); i++)
            mark(outline, optional_count(moe_json_at(list, i), INT32_MAX, MOE_MAX_LAYERS), is_moe);
        return;
    }
    for (const char *rest = moe_json_text(list, ""); *(rest += strspn(rest, ", ")) && !list.fault->status;) {
        char *end = NULL;
        mark(outline, strtoul(rest, &end, 10), is_moe);
        if (end == rest)
            moe_json_invalid(list, "it must hold the numbers of layers, with commas between them");
        rest = end;
    }
}

static void mark_by_kind(moe_json kinds, moe_outline *outline)
{
    if (!moe_json_has_type(kinds, json_type_string)) {
        for (uint32_t layer = 0; layer < outline->num_layers; layer++) {
            const moe_json kind = moe_json_required(moe_json_at(kinds, layer));
            outline->is_moe[layer] = moe_json_has_type(kind, json_type_string)
                                         ? moe_json_is(kind, "sparse|moe|hash_moe")
                                         : moe_json_flag(kind, false);
        }
        return;
    }
    const char *pattern = moe_json_text(kinds, "");
    if (strlen(pattern) < outline->num_layers)
        moe_json_invalid(kinds, "it must have a letter for each of the %u layers", outline->num_layers);
    for (uint32_t layer = 0; layer < outline->num_layers && pattern[layer]; layer++)
        outline->is_moe[layer] = pattern[layer] == 'E' || pattern[layer] == 'e';
}

static void mark_by_rule(const moe_family *family, const moe_fields *fields, moe_outline *outline)
{
    const uint32_t first = optional_count(
        moe_field(fields,
                  "first_k_dense_replace|num_dense_layers|moe_layer_start_index|moe_layer_num_skipped|dense_mlp_idx"),
        INT32_MAX, family->dense_layers);
    const int64_t last = moe_json_integer(moe_field(fields, "moe_layer_end_index"), -1, INT32_MAX, -1);
    const uint32_t from_one = period(fields, "decoder_sparse_step|moe_layer_interval|interleave_moe_layer_step");
    const uint32_t from_offset = period(fields, "moe_layer_freq|expert_layer_period");
    const uint32_t offset = optional_count(moe_field(fields, "expert_layer_offset"), INT32_MAX, 0);
    for (uint32_t layer = 0; layer < outline->num_layers; layer++)
        outline->is_moe[layer] = layer >= first && (last < 0 || layer <= last) && (layer + 1) % from_one == 0 &&
                                 layer % from_offset == offset;
    mark_listed(moe_field(fields, "mlp_only_layers"), outline, false);
}

/* A list with an entry for each layer, or a text with a letter for each; else absent. */
static moe_json layer_kinds(const moe_fields *fields)
{
    const moe_json kinds = moe_size_field(fields, "mlp_layer_types|layers_block_type");
    const moe_json switches = moe_field(fields, "moe_layer_freq");
    if (kinds.value)
        return kinds;
    return moe_json_has_type(switches, json_type_array) ? switches : moe_field(fields, "hybrid_override_pattern");
}

static uint32_t count_layers(const moe_fields *fields, moe_json kinds)
{
    /* Nemotron-H has only the list of its layers. */
    const moe_json count = moe_size_field(fields, "num_hidden_layers|n_layers|num_layers");
    if (count.value || !kinds.value || moe_has_field(fields, "num_hidden_layers"))
        return moe_json_count(count, MOE_MAX_LAYERS);
    const size_t listed =
        moe_json_has_type(kinds, json_type_string) ? strlen(moe_json_text(kinds, "")) : moe_json_length(kinds);
    if (listed <= MOE_MAX_LAYERS)
        return (uint32_t)listed;
    moe_json_invalid(kinds, "the limit is %d layers", MOE_MAX_LAYERS);
    return 0;
}

void moe_read_outline(const moe_family *family, const moe_fields *fields, moe_outline *outline)
{
    const moe_json experts = experts_field(fields);
    const moe_json enabled = moe_field(fields, "enable_moe_block");
    if (moe_has_field(fields, "enable_moe_block") && !moe_json_flag(enabled, false))
        moe_json_refuse(enabled, "this is a dense model, with no MoE layer");
    if (experts.value && !moe_json_is_set(experts))
        moe_json_refuse(experts, "this is a dense model, with no MoE layer");
    moe_forbid_overrides(fields);

    const moe_json kinds = layer_kinds(fields);
    const moe_json listed = moe_field(fields, "moe_layers|moe_layers_enum");
    memset(outline, 0, sizeof *outline);
    outline->num_layers = count_layers(fields, kinds);
    if (kinds.value)
        mark_by_kind(kinds, outline);
    else if (listed.value)
        mark_listed(listed, outline, true);
    else
        mark_by_rule(family, fields, outline);
    if (!memchr(outline->is_moe, true, outline->num_layers))
        moe_fault_set(fields->config.fault, MOE_ERROR_UNSUPPORTED,
                      "%s: all %u layers are dense: there is no MoE layer to run", fields->config.file,
                      outline->num_layers);
}

/* ---- One layer ---- */

static void read_sizes(const moe_fields *fields, uint32_t layer, moe_layer_config *config)
{
    const moe_json top_k = moe_json_for_layer(moe_field(fields, TOP_K), layer);
    config->hidden_size = moe_json_count(moe_size_field(fields, "hidden_size|d_model"), MOE_MAX_WIDTH);
    config->intermediate_size = moe_json_count(moe_json_for_layer(moe_size_field(fields, WIDTH), layer), MOE_MAX_WIDTH);
    config->num_experts = moe_json_count(moe_json_for_layer(experts_field(fields), layer), MOE_MAX_EXPERTS);
    config->top_k = moe_json_count(top_k, MOE_MAX_TOP_K);
    if (config->top_k > config->num_experts)
        moe_json_invalid(top_k, "there are only %u experts", config->num_experts);

    /* No tensor shows the top-k, so nothing could tell which of two keys is meant. */
    for (moe_json_member member = {0}; moe_json_next(fields->config, &member);) {
        if (!moe_name_in(member.key, TOP_K_SPELLINGS))
            continue;
        const moe_json other = moe_json_for_layer(member.value, layer);
        if (moe_json_count(other, MOE_MAX_TOP_K) != config->top_k)
            moe_json_invalid(other, "transformers goes by %s, which is %u%s", top_k.field, config->top_k,
                             moe_field_is_default(fields, TOP_K) ? " by default" : "");
    }
}

static moe_function read_function(moe_json name, moe_function fallback)
{
    moe_json_expect(name, "silu|swish|gelu|gelu_new|gelu_pytorch_tanh|gelu_fast|relu2");
    if (moe_json_is(name, "silu|swish"))
        return MOE_SILU;
    if (moe_json_is(name, "gelu"))
        return MOE_GELU;
    if (moe_json_is(name, "relu2"))
        return MOE_RELU2;
    return name.value ? MOE_GELU_TANH : fallback;
}

static void read_activations(const moe_family *family, const moe_fields *fields, moe_architecture *layer)
{
    const moe_json name =
        moe_field(fields, "hidden_act|hidden_activation|mlp_hidden_act|activation_function|ffn_config.ffn_act_fn.name");
    const moe_json limit = moe_field(fields, "swiglu_limit");
    const bool is_gated = !moe_has_field(fields, "mlp_hidden_act");
    const bool is_situ = family->flags & MOE_FAMILY_SITU && moe_json_is(name, "situ");
    moe_activation activation = {.function = is_situ ? MOE_SITU : read_function(name, is_gated ? MOE_SILU : MOE_RELU2),
                                 .flags = is_gated ? 0 : MOE_ACTIVATION_UNGATED};
    if (moe_has_field(fields, "swiglu_limit") && !moe_json_is_infinite(limit))
        activation.limit = moe_json_positive(limit);
    layer->config.activation = layer->shared.activation = activation;
    if (family->flags & MOE_FAMILY_ROUTED_SILU)
        layer->config.activation.function = MOE_SILU;
}

static void read_groups(const moe_fields *fields, moe_architecture *layer)
{
    const moe_json count = moe_field(fields, "n_group");
    const moe_json kept = moe_field(fields, "topk_group");
    const moe_json method = moe_field(fields, "topk_method");
    const uint32_t groups = optional_count(count, MOE_MAX_EXPERTS, 0);
    const uint32_t experts = layer->config.num_experts;
    /* Only DeepSeek V2 and VL2 have that field, and their own methods rank a group by its best score alone. VL2 may
     * also have V3's router. */
    const bool is_like_v3 = moe_has_field(fields, "scoring_func") && moe_json_is(method, "noaux_tc");
    const uint32_t group_top = moe_has_field(fields, "topk_method") && !is_like_v3 ? 1 : 2;
    if (!is_like_v3)
        moe_json_expect(method, "greedy|group_limited_greedy");
    if (groups <= 1 || (group_top == 1 && !moe_json_is(method, "group_limited_greedy")))
        return;
    const uint32_t top_groups = moe_json_count(kept, MOE_MAX_EXPERTS);
    if (experts % groups != 0 || experts / groups < group_top)
        moe_json_invalid(count, "%u experts do not make %u equal groups of %u or more", experts, groups, group_top);
    else if (top_groups > groups || top_groups * (experts / groups) < layer->config.top_k)
        moe_json_invalid(kept, "%u of the %u groups cannot supply the top %u experts", top_groups, groups,
                         layer->config.top_k);
    layer->router.num_groups = groups;
    layer->router.top_groups = top_groups;
    layer->router.group_top = group_top;
}

static void read_switch(const moe_fields *fields, const char *keys, uint32_t flag, uint32_t *flags)
{
    const moe_json value = moe_field(fields, keys);
    if (value.value || moe_has_field(fields, keys))
        *flags = moe_json_flag(value, false) ? *flags | flag : *flags & ~flag;
}

static void read_router(const moe_family *family, const moe_fields *fields, moe_architecture *layer)
{
    moe_router *router = &layer->router;
    const moe_json scoring = moe_field(fields, "expert_selection_fn|score_function|scoring_func");
    moe_json_expect(scoring, "softmax|sigmoid");
    router->scoring = moe_json_is(scoring, "sigmoid") ? MOE_SCORE_SIGMOID : family->routing.scoring;
    router->flags = family->routing.flags;
    router->norm_epsilon = family->routing.norm_epsilon;
    read_switch(fields, "norm_topk_prob", MOE_ROUTER_NORMALIZE, &router->flags);
    read_switch(fields, "use_expert_bias|use_routing_bias|moe_router_enable_expert_bias", MOE_ROUTER_CHOICE_BIAS,
                &router->flags);
    const moe_json scaling = moe_field(fields, SCALING);
    if (scaling.value)
        router->scaling = moe_json_positive(scaling);
    read_groups(fields, layer);

    /* transformers ignores these keys. One that asks for another router means a model that it gets wrong. */
    moe_json_expect(moe_json_get(fields->config, "scoring_func|score_func|score_function|moe_gate_act|"
                                                 "moe_router_activation_func|moe_router_activation"),
                    router->scoring == MOE_SCORE_SQRT_SOFTPLUS ? "sqrtsoftplus"
                    : router->scoring == MOE_SCORE_SIGMOID     ? "sigmoid"
                                                               : "softmax");
    if (router->scoring != MOE_SCORE_SOFTMAX && (router->flags & MOE_ROUTER_CHOICE_BIAS))
        moe_json_expect(moe_json_get(fields->config, "topk_method"), "noaux_tc");
    const moe_json normalize = moe_json_get(fields->config, "route_norm|norm_expert_weight");
    if (router->flags & MOE_ROUTER_NORMALIZE && !moe_json_flag(normalize, true))
        moe_json_refuse(normalize, "transformers normalizes whatever this says, and vLLM follows it");
}

static void read_shared(const moe_family *family, const moe_fields *fields, moe_architecture *layer)
{
    const bool has_count = moe_has_field(fields, SHARED_COUNT);
    const uint32_t usual = moe_has_field(fields, SHARED_WIDTH) && !has_count ? 0 : layer->config.intermediate_size;
    const uint32_t width = optional_count(moe_size_field(fields, SHARED_WIDTH), MOE_MAX_WIDTH, usual);
    if (!family->shared || width == 0)
        return;
    layer->shared.intermediate_size =
        width * optional_count(moe_size_field(fields, SHARED_COUNT), MOE_MAX_WIDTH / width, !has_count);
    layer->shared.flags |= family->flags & MOE_FAMILY_SHARED_GATED ? MOE_SHARED_GATED : 0;
}

void moe_read_architecture(const moe_family *family, const moe_fields *fields, uint32_t layer,
                           moe_architecture *architecture)
{
    *architecture = (moe_architecture){MOE_INIT(moe_layer_config, .flags = 0),
                                       MOE_INIT(moe_router, .flags = 0),
                                       MOE_INIT(moe_shared_expert, .flags = 0),
                                       MOE_INIT(moe_latent, .flags = 0),
                                       0,
                                       0};
    read_sizes(fields, layer, &architecture->config);
    read_activations(family, fields, architecture);
    read_router(family, fields, architecture);
    read_shared(family, fields, architecture);
    architecture->latent.size = optional_count(moe_field(fields, "moe_latent_size"), MOE_MAX_WIDTH, 0);
    /* transformers gives these biases to all but the routed experts. If those have them too, their tensors say so. */
    if (moe_json_flag(moe_field(fields, "mlp_bias|use_bias"), false)) {
        architecture->shared.flags |= MOE_SHARED_BIAS;
        architecture->latent.flags |= MOE_LATENT_BIAS;
    }
    if (family->flags & MOE_FAMILY_BLOCK_BIAS)
        architecture->config.flags |= MOE_LAYER_BIAS;
    if (family->adjust)
        family->adjust(fields, layer, architecture);
}
