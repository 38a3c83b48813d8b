#include "checkpoint/families.h"

#include "base/numeric.h"

#include <string.h>

#define EXPERT_COUNT_KEYS "num_experts|num_local_experts|n_routed_experts|moe_num_experts"

const moe_naming moe_namings[MOE_NUM_NAMINGS] = {
    [MOE_NAMING_USUAL] = {{"gate_proj", "up_proj", "down_proj"}, NULL},
    [MOE_NAMING_NUMBERED] = {{"w1", "w3", "w2"}, NULL},
    [MOE_NAMING_FUSED] = {{"gate_up_proj", "gate_up_proj", "down_proj"}, NULL},
    [MOE_NAMING_STACKED] = {{"gate_up_proj", "gate_up_proj", "down_proj"}, ".experts."},
    [MOE_NAMING_STACKED_APART] = {{"gate_proj", "up_proj", "down_proj"}, ".experts."},
    [MOE_NAMING_GRANITE] = {{"input_linear", "input_linear", "output_linear"}, "."},
};

/* ---- Fields ---- */

/* Hunyuan may give a list, with a value for each layer. */
static moe_json layer_field(moe_json config, const char *key, uint32_t layer)
{
    const moe_json field = moe_json_get(config, key);
    return moe_json_has_type(field, json_type_array) ? moe_json_at(field, layer) : field;
}

static uint32_t optional_count(moe_json field, uint32_t most, uint32_t fallback)
{
    return (uint32_t)moe_json_integer(field, 0, most, fallback);
}

static uint32_t period(moe_json config, const char *key)
{
    return (uint32_t)moe_json_integer(moe_json_get(config, key), 1, INT32_MAX, 1);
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

/* ---- Which layers have experts ---- */

/* Keeps every `step`th layer, counting from 1. */
static void keep_periodic(bool *is_moe, uint32_t num_layers, uint32_t step)
{
    for (uint32_t layer = 0; layer < num_layers; layer++)
        is_moe[layer] = (layer + 1) % step == 0;
}

static void mark_listed(moe_json list, bool *is_moe, uint32_t num_layers, bool value)
{
    for (size_t i = 0; i < moe_json_length(list); i++) {
        /* Models that were cut down often keep the whole list. */
        const uint32_t layer = optional_count(moe_json_at(list, i), INT32_MAX, num_layers);
        if (layer < num_layers)
            is_moe[layer] = value;
    }
}

static void keep_kind(moe_json kinds, const char *kind, bool *is_moe, uint32_t num_layers)
{
    for (uint32_t layer = 0; layer < num_layers; layer++)
        is_moe[layer] = moe_name_in(moe_json_text(moe_json_required(moe_json_at(kinds, layer)), ""), kind);
}

static void qwen_layers(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers)
{
    (void)family;
    keep_periodic(is_moe, num_layers, period(config, "decoder_sparse_step"));
    mark_listed(moe_json_get(config, "mlp_only_layers"), is_moe, num_layers, false);
}

static void deepseek_layers(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers)
{
    const moe_json kinds = moe_json_get(config, "mlp_layer_types");
    if (kinds.value) {
        keep_kind(kinds, "sparse", is_moe, num_layers);
        return;
    }
    const uint32_t dense =
        optional_count(moe_json_get(config, "first_k_dense_replace"), INT32_MAX, family->defaults.dense_layers);
    const uint32_t step = period(config, "moe_layer_freq");
    for (uint32_t layer = 0; layer < num_layers; layer++)
        is_moe[layer] = layer >= dense && layer % step == 0;
}

static void llama4_layers(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers)
{
    (void)family;
    const moe_json listed = moe_json_get(config, "moe_layers");
    keep_periodic(is_moe, num_layers, listed.value ? UINT32_MAX : period(config, "interleave_moe_layer_step"));
    mark_listed(listed, is_moe, num_layers, true);
}

static void nemotron_layers(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers)
{
    (void)family;
    const moe_json kinds = moe_json_required(moe_json_get(config, "layers_block_type|hybrid_override_pattern"));
    if (!moe_json_has_type(kinds, json_type_string)) {
        keep_kind(kinds, "moe", is_moe, num_layers);
        return;
    }
    const char *pattern = moe_json_text(kinds, "");
    if (strlen(pattern) < num_layers)
        moe_json_invalid(kinds, "it must have a letter for each of the %u layers", num_layers);
    for (uint32_t layer = 0; layer < num_layers && pattern[layer]; layer++)
        is_moe[layer] = pattern[layer] == 'E' || pattern[layer] == 'e';
}

static void ernie_layers(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers)
{
    const uint32_t first =
        optional_count(moe_json_get(config, "moe_layer_start_index"), INT32_MAX, family->defaults.dense_layers);
    const int64_t last = moe_json_integer(moe_json_get(config, "moe_layer_end_index"), -1, INT32_MAX, -1);
    keep_periodic(is_moe, num_layers, period(config, "moe_layer_interval"));
    for (uint32_t layer = 0; layer < num_layers; layer++)
        is_moe[layer] = is_moe[layer] && layer >= first && (last < 0 || layer <= last);
}

static void hunyuan_layers(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers)
{
    (void)family;
    const uint32_t dense = optional_count(moe_json_get(config, "moe_layer_num_skipped"), INT32_MAX, 0);
    for (uint32_t layer = 0; layer < num_layers; layer++)
        is_moe[layer] = layer >= dense;
}

/* ---- Routers and shared experts ---- */

static void read_normalization(moe_json config, const moe_family *family, moe_router *router)
{
    if (moe_json_flag(moe_json_get(config, "norm_topk_prob"), family->defaults.normalize))
        router->flags |= MOE_ROUTER_NORMALIZE;
}

static void read_scaling(moe_json config, const moe_family *family, moe_router *router)
{
    const moe_json factor = moe_json_get(config, "routed_scaling_factor");
    router->scaling = moe_json_number(factor, family->defaults.scaling);
    if (router->scaling == 0)
        moe_json_invalid(factor, "it must be positive");
}

static void read_groups(moe_json config, const moe_family *family, uint32_t group_top, moe_architecture *layer)
{
    const moe_json count = moe_json_get(config, "n_group");
    const moe_json kept = moe_json_get(config, "topk_group");
    const uint32_t groups = optional_count(count, MOE_MAX_EXPERTS, family->defaults.groups);
    const uint32_t experts = layer->config.num_experts;
    if (groups <= 1)
        return;
    const uint32_t top_groups = optional_count(kept, groups, family->defaults.top_groups);
    if (experts % groups != 0 || experts / groups < group_top)
        moe_json_invalid(count, "%u experts do not make %u equal groups of %u or more", experts, groups, group_top);
    else if (top_groups > groups || top_groups * (experts / groups) < layer->config.top_k)
        moe_json_invalid(kept, "%u of the %u groups cannot supply the top %u experts", top_groups, groups,
                         layer->config.top_k);
    layer->router.num_groups = groups;
    layer->router.top_groups = top_groups;
    layer->router.group_top = group_top;
}

/* A shared expert as wide as `count` experts of `width`. */
static void read_shared_multiple(moe_json count, const moe_family *family, uint32_t width, moe_architecture *layer)
{
    layer->shared.intermediate_size =
        width * optional_count(count, MOE_MAX_WIDTH / width, family->defaults.shared_experts);
}

static void read_shared_width(moe_json config, const char *key, moe_architecture *layer)
{
    layer->shared.intermediate_size = optional_count(moe_json_required(moe_json_get(config, key)), MOE_MAX_WIDTH, 0);
}

static void read_biases(moe_json config, const char *key, moe_architecture *layer)
{
    if (moe_json_flag(moe_json_get(config, key), false)) {
        layer->config.flags |= MOE_LAYER_BIAS;
        layer->shared.flags |= MOE_SHARED_BIAS;
        layer->latent.flags |= MOE_LATENT_BIAS;
    }
}

/* DeepSeek V3's router. */
static void read_biased_sigmoid(moe_json config, const moe_family *family, moe_architecture *layer)
{
    moe_json_expect(moe_json_get(config, "scoring_func"), "sigmoid");
    moe_json_expect(moe_json_get(config, "topk_method"), "noaux_tc");
    layer->router.scoring = MOE_SCORE_SIGMOID;
    layer->router.flags |= MOE_ROUTER_CHOICE_BIAS;
    layer->router.norm_epsilon = 1e-20F;
    read_normalization(config, family, &layer->router);
    read_scaling(config, family, &layer->router);
    read_groups(config, family, 2, layer);
}

/* ---- A reader for each kind of layer ---- */

static void read_qwen_shared(moe_json config, const moe_family *family, moe_architecture *layer)
{
    if (family->shared) {
        read_shared_width(config, "shared_expert_intermediate_size", layer);
        layer->shared.flags |= MOE_SHARED_GATED;
    }
}

static void qwen(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    read_normalization(config, family, &layer->router);
    read_qwen_shared(config, family, layer);
}

/* Softmax over the chosen experts, whatever norm_topk_prob may say. */
static void normalized(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->router.flags |= MOE_ROUTER_NORMALIZE;
    read_qwen_shared(config, family, layer);
}

static void granite(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->router.flags |= MOE_ROUTER_NORMALIZE;
    if (family->shared)
        read_shared_width(config, "shared_intermediate_size", layer);
}

static void deepseek_v2(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const moe_json method = moe_json_get(config, "topk_method");
    const moe_json normalize = moe_json_get(config, "norm_topk_prob");
    moe_json_expect(moe_json_get(config, "scoring_func"), "softmax");
    moe_json_expect(method, "greedy|group_limited_greedy");
    if (moe_json_flag(normalize, false))
        moe_json_refuse(normalize, "DeepSeek V2's own code and transformers disagree on what this means");
    read_scaling(config, family, &layer->router);
    if (moe_json_is(method, "group_limited_greedy"))
        read_groups(config, family, 1, layer);
    read_shared_multiple(moe_json_get(config, "n_shared_experts"), family, layer->config.intermediate_size, layer);
    read_biases(config, "mlp_bias", layer);
}

static void deepseek_v3(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    read_biased_sigmoid(config, family, layer);
    read_shared_multiple(moe_json_get(config, "n_shared_experts"), family, layer->config.intermediate_size, layer);
    read_biases(config, "mlp_bias", layer);
}

static void minimax(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)family;
    (void)index;
    moe_json_expect(moe_json_get(config, "scoring_func"), "sigmoid");
    layer->router.scoring = MOE_SCORE_SIGMOID;
    layer->router.flags |= MOE_ROUTER_NORMALIZE;
    if (moe_json_flag(moe_json_get(config, "use_routing_bias"), true))
        layer->router.flags |= MOE_ROUTER_CHOICE_BIAS;
}

static void gpt_oss(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)family;
    (void)index;
    const moe_json declared = moe_json_get(config, "swiglu_limit");
    const float limit = moe_json_is_infinite(declared) ? 0 : moe_json_number(declared, 7);
    layer->config.activation = (moe_activation){.function = MOE_SILU, .alpha = 1.702F, .limit = limit, .up_offset = 1};
    layer->config.flags |= MOE_LAYER_BIAS;
    layer->router.flags |= MOE_ROUTER_NORMALIZE | MOE_ROUTER_LOGIT_BIAS;
}

static void llama4(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)config;
    (void)family;
    (void)index;
    layer->router.scoring = MOE_SCORE_SIGMOID;
    layer->config.flags |= MOE_LAYER_WEIGHT_ON_INPUT;
    layer->shared.intermediate_size = layer->config.intermediate_size;
}

static void nemotron(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->config.activation = (moe_activation){
        .function = read_function(moe_json_get(config, "mlp_hidden_act"), MOE_RELU2), .flags = MOE_ACTIVATION_UNGATED};
    read_biased_sigmoid(config, family, layer);
    read_shared_width(config, "moe_shared_expert_intermediate_size", layer);
    layer->latent.size = optional_count(moe_json_get(config, "moe_latent_size"), MOE_MAX_WIDTH, 0);
    read_biases(config, "mlp_bias", layer);
}

static void phi(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)family;
    (void)index;
    layer->router.scoring = MOE_SCORE_SPARSEMIXER;
    layer->router.jitter = moe_json_number(moe_json_get(config, "router_jitter_noise"), 0.01F);
}

static void ernie(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    (void)index;
    moe_json_expect(moe_json_get(config, "moe_gate_act"), "softmax");
    layer->router.flags |= MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS;
    layer->router.norm_min = moe_json_number(moe_json_get(config, "moe_norm_min"), 1e-12F);
    read_shared_multiple(moe_json_get(config, "moe_num_shared_experts"), family, layer->config.intermediate_size,
                         layer);
    read_biases(config, "use_bias", layer);
}

static void hunyuan(moe_json config, const moe_family *family, uint32_t index, moe_architecture *layer)
{
    moe_json_forbid(moe_json_get(config, "group_limited_greedy"), "groups of experts in this family");
    layer->router.flags |= MOE_ROUTER_NORMALIZE;
    if (moe_json_flag(moe_json_get(config, "use_mixed_mlp_moe"), true))
        read_shared_multiple(layer_field(config, "num_shared_expert", index), family,
                             moe_json_count(moe_json_get(config, "intermediate_size"), MOE_MAX_WIDTH), layer);
    read_biases(config, "mlp_bias", layer);
}

/* ---- The table ---- */

/* A field that a row leaves out is "model.layers.", "mlp", "gate", "moe_intermediate_size" and experts with the usual
 * names. Defaults are: normalize, dense layers, shared experts, groups, top groups, scaling. */
/* clang-format off */
static const moe_family families[] = {
    {.model_types = "qwen2_moe", .read = qwen, .find_layers = qwen_layers, .shared = "shared_expert"},
    {.model_types = "qwen3_moe", .read = qwen, .find_layers = qwen_layers},
    {.model_types = "qwen3_next", .read = qwen, .find_layers = qwen_layers, .shared = "shared_expert",
     .defaults = {.normalize = true}},
    {.model_types = "qwen3_vl_moe|qwen3_vl_moe_text", .read = normalized, .find_layers = qwen_layers,
     .prefixes = {"model.language_model.layers.", "model.layers."}, .naming = MOE_NAMING_STACKED, .flags = MOE_FAMILY_TRANSPOSED},
    {.model_types = "qwen3_5_moe|qwen3_5_moe_text", .read = normalized, .shared = "shared_expert",
     .prefixes = {"model.language_model.layers.", "model.layers."}},
    {.model_types = "olmoe", .read = qwen, .width = "intermediate_size"},
    {.model_types = "mixtral", .read = normalized, .width = "intermediate_size", .blocks = {"block_sparse_moe", "mlp"},
     .naming = MOE_NAMING_NUMBERED},
    {.model_types = "phimoe", .read = phi, .width = "intermediate_size", .blocks = {"block_sparse_moe", "mlp"},
     .naming = MOE_NAMING_NUMBERED},
    {.model_types = "minimax_m2", .read = minimax, .width = "intermediate_size", .blocks = {"block_sparse_moe", "mlp"},
     .naming = MOE_NAMING_NUMBERED},
    {.model_types = "granitemoe", .read = granite, .width = "intermediate_size", .blocks = {"block_sparse_moe"},
     .naming = MOE_NAMING_GRANITE, .router = "router.layer"},
    {.model_types = "granitemoeshared|granitemoehybrid", .read = granite, .width = "intermediate_size",
     .blocks = {"block_sparse_moe"}, .naming = MOE_NAMING_GRANITE, .router = "router.layer", .shared = "shared_mlp",
     .flags = MOE_FAMILY_SHARED_BESIDE},
    {.model_types = "deepseek_v2", .read = deepseek_v2, .find_layers = deepseek_layers, .shared = "shared_experts",
     .flags = MOE_FAMILY_OPTIONAL_BIAS, .defaults = {false, 0, 2, 1, 1, 1}},
    {.model_types = "deepseek_v3|deepseek_v32|kimi_k2", .read = deepseek_v3, .find_layers = deepseek_layers,
     .shared = "shared_experts", .flags = MOE_FAMILY_OPTIONAL_BIAS, .defaults = {true, 3, 1, 8, 4, 2.5F}},
    {.model_types = "kimi_k25", .read = deepseek_v3, .find_layers = deepseek_layers, .shared = "shared_experts",
     .prefixes = {"language_model.model.layers.", "model.language_model.layers."}, .defaults = {true, 3, 1, 8, 4, 2.5F}},
    {.model_types = "glm4_moe", .read = deepseek_v3, .find_layers = deepseek_layers, .shared = "shared_experts",
     .defaults = {true, 1, 1, 1, 1, 1}},
    {.model_types = "glm4_moe_lite", .read = deepseek_v3, .find_layers = deepseek_layers, .shared = "shared_experts",
     .defaults = {true, 1, 1, 1, 1, 1.8F}},
    {.model_types = "glm_moe_dsa", .read = deepseek_v3, .find_layers = deepseek_layers, .shared = "shared_experts",
     .flags = MOE_FAMILY_OPTIONAL_BIAS, .defaults = {true, 3, 1, 1, 1, 2.5F}},
    {.model_types = "gpt_oss", .read = gpt_oss, .width = "intermediate_size", .naming = MOE_NAMING_STACKED,
     .router = "router", .flags = MOE_FAMILY_TRANSPOSED | MOE_FAMILY_INTERLEAVED},
    {.model_types = "llama4|llama4_text", .read = llama4, .width = "intermediate_size", .find_layers = llama4_layers,
     .prefixes = {"language_model.model.layers.", "model.layers."}, .blocks = {"feed_forward"}, .naming = MOE_NAMING_STACKED,
     .router = "router", .shared = "shared_expert", .flags = MOE_FAMILY_TRANSPOSED},
    {.model_types = "nemotron_h", .read = nemotron, .find_layers = nemotron_layers, .prefixes = {"backbone.layers.", "model.layers."},
     .blocks = {"mixer"}, .shared = "shared_experts", .flags = MOE_FAMILY_OPTIONAL_BIAS,
     .defaults = {true, 0, 1, 1, 1, 1}},
    {.model_types = "ernie4_5_moe", .read = ernie, .find_layers = ernie_layers, .shared = "shared_experts",
     .flags = MOE_FAMILY_OPTIONAL_BIAS, .defaults = {.dense_layers = 1, .shared_experts = 2}},
    {.model_types = "hunyuan_v1_moe", .read = hunyuan, .width = "moe_intermediate_size|intermediate_size",
     .find_layers = hunyuan_layers, .router = "gate.wg", .shared = "shared_mlp", .defaults = {.shared_experts = 1}},
};
/* clang-format on */

static void refuse_family(moe_json model_type, bool has_experts)
{
    moe_error cause = {""};
    moe_append(&cause, "%s (supported:",
               has_experts ? "this family of MoE models is not supported"
                           : "this is a dense model, or one of an unknown family: the config names no experts");
    for (size_t i = 0; i < MOE_COUNT_OF(families); i++)
        moe_append(&cause, "%s%s", i ? "|" : " ", families[i].model_types);
    moe_append(&cause, ")");
    moe_json_refuse(model_type, cause.message);
}

void moe_family_find(moe_json model_type, moe_json config, moe_family *family)
{
    const moe_json experts = moe_json_get(config, EXPERT_COUNT_KEYS);
    const char *name = moe_json_text(moe_json_required(model_type), "");
    for (size_t i = 0; i < MOE_COUNT_OF(families); i++) {
        if (!moe_name_in(name, families[i].model_types))
            continue;
        if (experts.value && !moe_json_is_set(experts))
            moe_json_refuse(experts, "this is a dense model, with no MoE layer");
        *family = families[i];
        family->prefixes[0] = family->prefixes[0] ? family->prefixes[0] : "model.layers.";
        family->prefixes[1] = family->prefixes[1] ? family->prefixes[1] : family->prefixes[0];
        family->blocks[0] = family->blocks[0] ? family->blocks[0] : "mlp";
        family->blocks[1] = family->blocks[1] ? family->blocks[1] : family->blocks[0];
        family->router = family->router ? family->router : "gate";
        family->width = family->width ? family->width : "moe_intermediate_size";
        return;
    }
    refuse_family(model_type, moe_json_is_set(experts));
}

void moe_family_read_layer(const moe_family *family, moe_json config, uint32_t layer, moe_architecture *architecture)
{
    *architecture = (moe_architecture){MOE_INIT(moe_layer_config, .flags = 0), MOE_INIT(moe_router, .flags = 0),
                                       MOE_INIT(moe_shared_expert, .flags = 0), MOE_INIT(moe_latent, .flags = 0)};
    moe_layer_config *sizes = &architecture->config;
    const moe_json top_k = layer_field(config, "num_experts_per_tok|moe_topk|moe_k|experts_per_token", layer);
    sizes->hidden_size = moe_json_count(moe_json_get(config, "hidden_size"), MOE_MAX_WIDTH);
    sizes->intermediate_size = moe_json_count(layer_field(config, family->width, layer), MOE_MAX_WIDTH);
    sizes->num_experts = moe_json_count(layer_field(config, EXPERT_COUNT_KEYS, layer), MOE_MAX_EXPERTS);
    sizes->top_k = moe_json_count(top_k, MOE_MAX_TOP_K);
    if (sizes->top_k > sizes->num_experts)
        moe_json_invalid(top_k, "there are only %u experts", sizes->num_experts);
    sizes->activation.function = read_function(moe_json_get(config, "hidden_act"), MOE_SILU);
    family->read(config, family, layer, architecture);
    architecture->shared.activation = sizes->activation;
}
