#include "checkpoint/adjustments.h"

#include "base/numeric.h"

#include <float.h>

void moe_adjust_deepseek_v2(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index, (void)layer;
    const moe_json normalize = moe_json_get(fields->config, "norm_topk_prob");
    if (moe_json_flag(normalize, false))
        moe_json_refuse(normalize, "DeepSeek V2's own code and transformers disagree on what this means");
}

/* For publishers whose code leaves a single weight as it is. */
static void normalize_only_several(moe_architecture *layer)
{
    if (layer->config.top_k == 1)
        layer->router.flags &= ~(uint32_t)MOE_ROUTER_NORMALIZE;
}

void moe_adjust_deepseek_vl2(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    if (moe_json_is(moe_field(fields, "topk_method"), "noaux_tc"))
        layer->router.flags |= MOE_ROUTER_CHOICE_BIAS;
    normalize_only_several(layer);
}

void moe_adjust_gpt_oss(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const moe_json limit = moe_json_get(fields->config, "swiglu_limit");
    if (moe_json_is_infinite(limit) || moe_json_number(limit, 7) != 7)
        moe_json_refuse(limit, "transformers clamps at 7 whatever this says, and OpenAI's own code follows it");
    layer->config.activation = (moe_activation){.function = MOE_SILU, .alpha = 1.702F, .limit = 7, .up_offset = 1};
    layer->config.flags |= MOE_LAYER_BIAS;
}

void moe_adjust_minimax_m3(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->config.activation.alpha = moe_json_positive(moe_field(fields, "swiglu_alpha"));
    layer->config.activation.up_offset = 1;
    layer->shared.activation = layer->config.activation;
}

void moe_adjust_hy_v4(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)fields, (void)index;
    layer->shared.activation.limit = 0;
}

void moe_adjust_llama4(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)fields, (void)index;
    layer->config.flags |= MOE_LAYER_WEIGHT_ON_INPUT;
}

void moe_adjust_phi(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->router.jitter = moe_json_number(moe_json_required(moe_field(fields, "router_jitter_noise")), 0);
    if (layer->config.top_k != 2)
        moe_json_refuse(moe_field(fields, "num_experts_per_tok"),
                        "transformers picks 2 experts in this family, whatever this says");
}

void moe_adjust_ernie(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->router.norm_min = moe_json_number(moe_json_required(moe_field(fields, "moe_norm_min")), 0);
}

void moe_adjust_hunyuan(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    moe_json_forbid(moe_json_get(fields->config, "group_limited_greedy"), "groups of experts in this family");
    const uint32_t width = moe_json_count(moe_field(fields, "intermediate_size"), MOE_MAX_WIDTH);
    const moe_json count = moe_json_for_layer(moe_field(fields, "num_shared_expert"), index);
    const bool has_shared = moe_json_flag(moe_field(fields, "use_mixed_mlp_moe"), true);
    layer->shared.intermediate_size =
        has_shared * width * (uint32_t)moe_json_integer(count, 0, MOE_MAX_WIDTH / width, 1);
}

void moe_adjust_cohere(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const moe_json strategy = moe_field(fields, "shared_expert_combination_strategy");
    if (layer->router.scoring == MOE_SCORE_SOFTMAX)
        layer->router.flags |= MOE_ROUTER_NORMALIZE;
    if (!layer->shared.intermediate_size)
        return;
    moe_json_expect(moe_json_required(strategy), "sum|average");
    if (moe_json_is(strategy, "average")) {
        layer->router.scaling = 0.5F;
        layer->shared.flags |= MOE_SHARED_GATED;
        layer->halves_shared = true;
    }
}

void moe_adjust_dbrx(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const moe_json norm = moe_field(fields, "ffn_config.moe_normalize_expert_weights");
    if (moe_json_number(norm, 1) != 1)
        moe_json_refuse(norm, "routing weights can only be normalized by their sum");
    layer->router.flags |= norm.value ? MOE_ROUTER_NORMALIZE : 0;
}

void moe_adjust_laguna(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->router.logit_cap = moe_json_number(moe_field(fields, "moe_router_logit_softcapping"), 0);
    moe_json_forbid(moe_json_get(fields->config, "moe_apply_router_weight_on_input"),
                    "routing weights on the input, in this family,");
}

static void limit_after(moe_json limits, uint32_t index, moe_activation *activation)
{
    activation->limit = moe_json_is_set(limits) ? moe_json_number(moe_json_at(limits, index), 0) : 0;
    if (activation->limit == 0)
        return;
    activation->flags |= MOE_ACTIVATION_LIMIT_AFTER;
    if (activation->function != MOE_SILU)
        moe_json_refuse(limits, "a clamp can follow only SiLU, which is not this model's hidden_act");
}

void moe_adjust_step(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    limit_after(moe_field(fields, "swiglu_limits"), index, &layer->config.activation);
    limit_after(moe_field(fields, "swiglu_limits_shared"), index, &layer->shared.activation);
}

static float epsilon_of(const moe_fields *fields)
{
    const moe_json epsilon = moe_field(fields, "rms_norm_eps");
    return epsilon.value ? moe_json_positive(epsilon) : 1e-6F;
}

static void normalize_sum(const moe_fields *fields, moe_architecture *layer)
{
    layer->config.flags |= MOE_LAYER_NORMALIZE_SUM;
    layer->config.sum_norm_epsilon = epsilon_of(fields);
}

/* Kimi K3's text model has Kimi Linear's type. transformers does not know what it adds, so that is as vLLM has it. */
void moe_adjust_kimi(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const moe_json config = fields->config;
    moe_activation *activation = &layer->config.activation;
    if (activation->function == MOE_SITU) {
        const float beta = moe_json_number(moe_json_get(config, "activation_situ_beta"), 0);
        const moe_json linear_beta = moe_json_get(config, "activation_situ_linear_beta");
        activation->gate_cap = beta != 0 ? beta : 1;
        activation->up_cap = linear_beta.value ? moe_json_positive(linear_beta) : 0;
        layer->shared.activation = *activation;
    }
    layer->latent.size =
        (uint32_t)moe_json_integer(moe_json_get(config, "routed_expert_hidden_size"), 1, MOE_MAX_WIDTH, 0);
    if (layer->latent.size && moe_json_flag(moe_json_get(config, "latent_moe_use_norm"), false))
        normalize_sum(fields, layer);
    const moe_json grouped = moe_json_get(config, "use_grouped_topk");
    if (layer->router.top_groups < layer->router.num_groups && !moe_json_flag(grouped, true))
        moe_json_refuse(grouped, "transformers keeps the best groups whatever this says, and vLLM follows it");
}

void moe_adjust_axk1(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    normalize_sum(fields, layer);
}

void moe_adjust_inkling(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    moe_layer_config *config = &layer->config;
    /* As it is published, intermediate_size is the experts' width, and the dense layers' has a key of its own. */
    if (moe_json_get(fields->config, "dense_intermediate_size").value &&
        moe_field_is_default(fields, "moe_intermediate_size"))
        config->intermediate_size = moe_json_count(moe_json_get(fields->config, "intermediate_size"), MOE_MAX_WIDTH);
    static const char *const assumed[] = {"shared_expert_sink", "norm_after_topk", "use_gate_bias", "use_global_scale"};
    for (size_t i = 0; i < MOE_COUNT_OF(assumed); i++) {
        if (!moe_json_flag(moe_json_get(fields->config, assumed[i]), true))
            moe_json_refuse(moe_json_get(fields->config, assumed[i]),
                            "transformers takes this as true, whatever it says");
    }
    moe_json_expect(moe_json_get(fields->config, "gate_activation"), "sigmoid");
    layer->fixed_experts =
        moe_json_count(moe_field(fields, "n_shared_experts"),
                       MOE_MIN(MOE_MAX_TOP_K - config->top_k, MOE_MAX_EXPERTS - config->num_experts));
    config->num_experts += layer->fixed_experts;
    config->top_k += layer->fixed_experts;
    layer->router.norm_min = FLT_MIN; /* the family's own code normalizes logarithms, and never divides 0 by 0 */
}

void moe_adjust_inkling2(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->config.activation = (moe_activation){.function = MOE_SITU,
                                                .gate_cap = moe_json_positive(moe_field(fields, "mlp_gate_softcap")),
                                                .up_cap = moe_json_positive(moe_field(fields, "mlp_up_softcap"))};
}

void moe_adjust_longcat(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const uint32_t most = MOE_MAX_EXPERTS - layer->config.num_experts;
    layer->config.num_identity_experts = (uint32_t)moe_json_integer(moe_field(fields, "zero_expert_num"), 0, most, 0);
    moe_json_expect(moe_json_get(fields->config, "zero_expert_type"), "identity");
    moe_json_forbid(moe_json_get(fields->config, "norm_topk_prob"), "normalized weights, in this family,");
    moe_json_forbid(moe_json_get(fields->config, "router_bias"), "biases on the logits, in this family,");
}

void moe_adjust_axk2(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    if (layer->router.top_groups < layer->router.num_groups)
        moe_json_refuse(moe_field(fields, "n_group"), "this family may still pick from a group that it has dropped");
}

static void forbid_routers_by_modality(const moe_fields *fields)
{
    moe_json_forbid(moe_json_get(fields->config, "multi_gate"), "separate routers for text, images and audio");
    const moe_json kind = moe_json_get(fields->config, "router_type");
    if (moe_json_is(kind, "MultiRouter"))
        moe_json_forbid(kind, "separate routers for text, images and audio");
}

void moe_adjust_ling3(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    forbid_routers_by_modality(fields);
    moe_adjust_step(fields, index, layer);
}

void moe_adjust_ling(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    forbid_routers_by_modality(fields);
    const bool is_biased = layer->router.flags & MOE_ROUTER_CHOICE_BIAS;
    if (is_biased != (layer->router.scoring == MOE_SCORE_SIGMOID))
        moe_json_refuse(moe_field(fields, "moe_router_enable_expert_bias"),
                        "this family has a bias exactly if its score_function is sigmoid");
    if (!is_biased && layer->router.num_groups)
        layer->router.group_top = 1;
}

void moe_adjust_llada2(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    const moe_json normalize = moe_json_get(fields->config, "norm_topk_prob");
    if (!moe_json_flag(normalize, true))
        moe_json_refuse(normalize, "this family's own code normalizes, whatever this says");
    const moe_json capacity = moe_json_get(fields->config, "expert_capacity");
    if (capacity.value)
        moe_json_refuse(capacity, "each block of tokens first chooses the experts that its tokens may pick");
    normalize_only_several(layer);
}

void moe_adjust_deepseek_v4(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    enum {
        FIRST_IMAGE_TOKEN = 129257, /* in the family's tokenizer */
        NUM_IMAGE_TOKENS = 5
    };
    const moe_json kinds = moe_field(fields, "mlp_layer_types");
    const moe_json normalize = moe_json_get(fields->config, "norm_topk_prob");
    if (!moe_json_flag(normalize, true))
        moe_json_refuse(normalize, "transformers normalizes whatever this says, and vLLM follows it");
    if (moe_json_integer(moe_json_get(fields->config, "vision_n_layers"), 0, INT32_MAX, 0)) {
        layer->router.first_image_token = FIRST_IMAGE_TOKEN;
        layer->router.num_image_tokens = NUM_IMAGE_TOKENS;
    }
    if (kinds.value ? moe_json_is(moe_json_at(kinds, index), "hash_moe")
                    : index < moe_json_integer(moe_field(fields, "num_hash_layers"), 0, INT32_MAX, 3)) {
        layer->router.flags &= ~(uint32_t)MOE_ROUTER_CHOICE_BIAS;
        layer->router.vocab_size = moe_json_count(moe_field(fields, "vocab_size"), MOE_MAX_VOCAB);
    }
}

/* SGLang's FP8 exports of V4 first came under this type, and without the scaling, which differs between the models. */
void moe_adjust_deepseek_ref(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    enum {
        FLASH_HIDDEN_SIZE = 4096, /* the family's defaults are V4-Flash's */
        PRO_HIDDEN_SIZE = 7168
    };
    const float pro_scaling = 2.5F;
    const moe_json scaling = moe_json_get(fields->config, "routed_scaling_factor");
    if (!scaling.value && layer->config.hidden_size == PRO_HIDDEN_SIZE)
        layer->router.scaling = pro_scaling;
    else if (layer->config.hidden_size != FLASH_HIDDEN_SIZE)
        moe_json_required(scaling);
    moe_adjust_deepseek_v4(fields, index, layer);
}

void moe_adjust_deepseek_v41(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    enum {
        IMAGE_TOKEN = 129264 /* in the family's tokenizer */
    };
    /* vLLM and SGLang flatten the config, and so save the tower's size under V4's key. */
    if (!moe_json_is_set(moe_json_get(fields->root, "vision_config")) &&
        !moe_json_integer(moe_json_get(fields->root, "vision_n_layers"), 0, INT32_MAX, 0))
        return;
    layer->router.first_image_token =
        (uint32_t)moe_json_integer(moe_json_get(fields->root, "image_token_id"), 0, MOE_MAX_VOCAB - 1, IMAGE_TOKEN);
    layer->router.num_image_tokens = 1;
}

void moe_adjust_gemma4(const moe_fields *fields, uint32_t index, moe_architecture *layer)
{
    (void)index;
    layer->config.flags |= MOE_LAYER_NORMALIZE_INPUT;
    layer->config.input_norm_epsilon = epsilon_of(fields);
    layer->router.logit_scaling = (float)(1 / sqrt(layer->config.hidden_size));
}
