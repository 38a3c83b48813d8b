#include "checkpoint/families.h"

#include "base/numeric.h"
#include "checkpoint/adjustments.h"

#define FIELDS(...) .fields = "{" #__VA_ARGS__ "}"
#define ADJUST(name) .adjust = moe_adjust_##name

/* clang-format off */
#define NORMALIZED .routing = {MOE_SCORE_SOFTMAX, MOE_ROUTER_NORMALIZE, 0}
#define BIASED_SIGMOID(epsilon) .routing = {MOE_SCORE_SIGMOID, MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS, epsilon}
#define LIKE_DEEPSEEK_V3 BIASED_SIGMOID(1e-20F), .shared = "shared_experts"
#define LIKE_QWEN2 .shared = "shared_expert", .flags = MOE_FAMILY_SHARED_GATED
#define LIKE_MIXTRAL .blocks = {"block_sparse_moe", "mlp"}, .naming = MOE_NAMING_NUMBERED
#define LIKE_GRANITE NORMALIZED, .blocks = {"block_sparse_moe"}, .naming = MOE_NAMING_GRANITE, .router = "router.layer"
#define LIKE_DEEPSEEK_V4 .routing = {MOE_SCORE_SQRT_SOFTPLUS, MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS, 1e-20F},   \
    .prefixes = {"layers.", "model.layers."}, .blocks = {"ffn", "mlp"}, .naming = MOE_NAMING_NUMBERED,                  \
    .shared = "shared_experts"
#define FP4_EXPERTS .flags = (MOE_FAMILY_GATE_BIAS_CHOOSES | MOE_FAMILY_FP4_EXPERTS)
#define LIKE_GEMMA4 ADJUST(gemma4), .blocks = {""}, .naming = MOE_NAMING_STACKED, .router = "router.proj",              \
    .routing = {MOE_SCORE_SOFTMAX, MOE_ROUTER_NORMALIZE | MOE_ROUTER_INPUT_SCALES | MOE_ROUTER_EXPERT_SCALES, 0}
#define MAY_BE_WRAPPED .prefixes = {"model.language_model.layers.", "model.layers."}

#define DEEPSEEK_V2 ADJUST(deepseek_v2), .shared = "shared_experts",                                                    \
    FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "moe_intermediate_size": 1407, "hidden_act": "silu",           \
           "n_routed_experts|num_experts": 64, "num_experts_per_tok": null, "n_shared_experts": 2, "mlp_bias": false,   \
           "routed_scaling_factor": 1, "topk_method": "greedy", "n_group": null, "topk_group": null,                    \
           "first_k_dense_replace": 0, "?moe_layer_freq": 1)
#define DEEPSEEK_V3 LIKE_DEEPSEEK_V3,                                                                                   \
    FIELDS("num_hidden_layers": 61, "hidden_size": 7168, "moe_intermediate_size": 2048, "hidden_act": "silu",           \
           "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,                  \
           "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,                         \
           "first_k_dense_replace": 3, "?moe_layer_freq": 1, "?mlp_layer_types": null, "?mlp_bias": false)
#define DEEPSEEK_V4 LIKE_DEEPSEEK_V4,                                                                                   \
    FIELDS("num_hidden_layers": 43, "hidden_size": 4096, "moe_intermediate_size|intermediate_size": 2048,               \
           "hidden_act": "silu", "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 6,                   \
           "?n_shared_experts": 1, "routed_scaling_factor": 1.5, "swiglu_limit": 10, "mlp_bias": false,                 \
           "mlp_layer_types": null, "num_hash_layers": 3, "vocab_size": 129280)
#define MINIMAX_M3 BIASED_SIGMOID(0), ADJUST(minimax_m3), LIKE_MIXTRAL, .shared = "shared_experts",                     \
    FIELDS("num_hidden_layers": 60, "hidden_size": 6144, "intermediate_size": 3072, "swiglu_alpha": 1.702,              \
           "swiglu_limit": 7, "num_local_experts|num_experts": 128, "num_experts_per_tok": 4,                           \
           "shared_intermediate_size": 3072, "routed_scaling_factor": 2, "mlp_layer_types": null,                       \
           "moe_layer_freq": null)
#define LIKE_KIMI LIKE_DEEPSEEK_V3, ADJUST(kimi), LIKE_MIXTRAL, .flags = MOE_FAMILY_SITU,                               \
    .latent = {"routed_expert_down_proj", "routed_expert_up_proj"}, .sum_norm = "routed_expert_norm.weight"
#define LING(...) .routing = {MOE_SCORE_SOFTMAX, 0, 1e-20F}, ADJUST(ling), .shared = "shared_experts",                  \
    FIELDS("num_hidden_layers": null, "hidden_size": null, "moe_intermediate_size": null, "hidden_act": "silu",         \
           "num_experts": null, "num_experts_per_tok": null, "num_shared_experts": null,                                \
           "moe_shared_expert_intermediate_size": null, "routed_scaling_factor": 1, "n_group": null,                    \
           "topk_group": null, "norm_topk_prob": true, "first_k_dense_replace": 0, __VA_ARGS__)
#define LIKE_INKLING .prefixes = {"model.llm.layers.", "model.language_model.layers."}, .naming = MOE_NAMING_INKLING,   \
    .flags = MOE_FAMILY_GATE_BIAS_CHOOSES
#define LIKE_KOLIBRI .shared = "shared_experts",                                                                        \
    .routing = {MOE_SCORE_SIGMOID, MOE_ROUTER_CHOICE_BIAS | MOE_ROUTER_CHOOSE_BY_LOGIT, 0}

/* A row that does not say otherwise has a softmax router whose weights are not normalized, SiLU, and the names
 * "model.layers.", "mlp", "gate" and MOE_NAMING_USUAL. test_against_transformers.py checks each field. */
static const moe_family families[] = {
    /* Qwen */
    {.model_types = "qwen2_moe", LIKE_QWEN2,
     FIELDS("num_hidden_layers": 24, "hidden_size": 2048, "moe_intermediate_size": 1408, "hidden_act": "silu",
            "num_experts": 60, "num_experts_per_tok": 4, "shared_expert_intermediate_size": 5632,
            "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null)},
    {.model_types = "qwen3_moe",
     FIELDS("num_hidden_layers": 24, "hidden_size": 2048, "moe_intermediate_size": 768, "hidden_act": "silu",
            "num_experts|num_local_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
            "decoder_sparse_step": 1, "mlp_only_layers": null)},
    {.model_types = "qwen3_next", LIKE_QWEN2,
     FIELDS("num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts": 512, "num_experts_per_tok": 10, "shared_expert_intermediate_size": 512,
            "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": null)},
    {.model_types = "qwen3_vl_moe|qwen3_vl_moe_text", NORMALIZED, MAY_BE_WRAPPED, .naming = MOE_NAMING_STACKED,
     .flags = MOE_FAMILY_TRANSPOSED,
     FIELDS("num_hidden_layers": 24, "hidden_size": 2048, "moe_intermediate_size": 1408, "hidden_act": "silu",
            "num_experts|num_local_experts": 60, "num_experts_per_tok": 4, "decoder_sparse_step": 1,
            "mlp_only_layers": null)},
    {.model_types = "qwen3_omni_moe|qwen3_omni_moe_thinker|qwen3_omni_moe_text", .prefixes = {"thinker.model.layers.", "model.layers."},
     FIELDS("num_hidden_layers": 28, "hidden_size": 2048, "moe_intermediate_size": 768, "hidden_act": "silu",
            "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true, "decoder_sparse_step": 1,
            "mlp_only_layers": null)},
    {.model_types = "qwen3_5_moe|qwen3_5_moe_text", NORMALIZED, LIKE_QWEN2, MAY_BE_WRAPPED,
     FIELDS("num_hidden_layers": 40, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts": 256, "num_experts_per_tok": 8, "shared_expert_intermediate_size": 512)},
    {.model_types = "qwen4_exp|qwen4_exp_text|qwen4_moe|qwen4_moe_text", LIKE_QWEN2, MAY_BE_WRAPPED,
     FIELDS("num_hidden_layers": 40, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts": 512, "num_experts_per_tok": 10, "shared_expert_intermediate_size": 512,
            "norm_topk_prob": true)},

    /* Other softmax routers */
    {.model_types = "olmoe",
     FIELDS("num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 2048, "hidden_act": "silu",
            "num_experts|num_local_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": false)},
    {.model_types = "flex_olmo",
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "hidden_act": "silu",
            "num_experts|num_local_experts": 7, "num_experts_per_tok": 5, "norm_topk_prob": false)},
    {.model_types = "mellum",
     FIELDS("num_hidden_layers": 28, "hidden_size": 2304, "moe_intermediate_size": 896, "hidden_act": "silu",
            "num_experts|num_local_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": true,
            "mlp_layer_types": null)},
    {.model_types = "mixtral|minimax", NORMALIZED, LIKE_MIXTRAL,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "hidden_act": "silu",
            "num_local_experts|num_experts": 8, "num_experts_per_tok": 2)},
    {.model_types = "mistral4", .routing = {MOE_SCORE_SOFTMAX, 0, 1e-20F}, .shared = "shared_experts",
     FIELDS("num_hidden_layers": 36, "hidden_size": 4096, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 128, "num_experts_per_tok": 4, "n_shared_experts": 1,
            "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "first_k_dense_replace": 0)},
    {.model_types = "phimoe", .routing = {MOE_SCORE_SPARSEMIXER, 0, 0}, ADJUST(phi), LIKE_MIXTRAL,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 6400, "hidden_act": "silu",
            "num_local_experts": 16, "num_experts_per_tok": 2, "router_jitter_noise": 0.01)},
    {.model_types = "granitemoe", LIKE_GRANITE,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "hidden_act": "silu",
            "num_local_experts": 8, "num_experts_per_tok": 2)},
    {.model_types = "granitemoeshared|granitemoe_swa", LIKE_GRANITE, .shared = "shared_mlp", .flags = MOE_FAMILY_SHARED_BESIDE,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "hidden_act": "silu",
            "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 0)},
    {.model_types = "granitemoehybrid", LIKE_GRANITE, .shared = "shared_mlp", .flags = MOE_FAMILY_SHARED_BESIDE,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "hidden_act": "silu",
            "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024)},
    {.model_types = "jetmoe", NORMALIZED, .naming = MOE_NAMING_GRANITE, .router = "router.layer", .flags = MOE_FAMILY_BLOCK_BIAS,
     FIELDS("num_hidden_layers": 12, "hidden_size": 2048, "intermediate_size": 5632, "activation_function": "silu",
            "num_local_experts": 8, "num_experts_per_tok": 2)},
    {.model_types = "jamba", .blocks = {"feed_forward"}, .router = "router",
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "hidden_act": "silu",
            "num_experts|num_local_experts": 16, "num_experts_per_tok": 2, "expert_layer_period": 2,
            "expert_layer_offset": 1)},
    {.model_types = "dbrx", ADJUST(dbrx), .prefixes = {"transformer.blocks."}, .blocks = {"ffn"}, .naming = MOE_NAMING_DBRX,
     .router = "router.layer", .flags = MOE_FAMILY_FLAT_STACKS,
     FIELDS("n_layers|num_hidden_layers": 24, "d_model|hidden_size": 2048, "ffn_config.ffn_hidden_size": 3584,
            "ffn_config.ffn_act_fn.name": "silu", "ffn_config.moe_num_experts": 4, "ffn_config.moe_top_k": 1,
            "ffn_config.moe_normalize_expert_weights": 1)},
    {.model_types = "aria|aria_text", NORMALIZED, .prefixes = {"language_model.model.layers.", "model.layers."},
     .naming = MOE_NAMING_ARIA, .router = "router", .shared = "shared_experts",
     .flags = MOE_FAMILY_TRANSPOSED | MOE_FAMILY_ROUTED_SILU,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 4096, "hidden_act": "silu",
            "moe_num_experts": 8, "moe_topk": 2, "moe_num_shared_experts": 2, "mlp_bias": false)},
    {.model_types = "cohere2_moe", ADJUST(cohere), .shared = "shared_experts",
     FIELDS("num_hidden_layers": 40, "hidden_size": 8192, "intermediate_size": 22528, "hidden_act": "silu",
            "num_experts": 8, "num_experts_per_tok": 2, "num_shared_experts": 0, "expert_selection_fn": "softmax",
            "shared_expert_combination_strategy": "average", "norm_topk_prob": true, "mlp_layer_types": null,
            "first_k_dense_replace": 0)},
    {.model_types = "gpt_oss", .routing = {MOE_SCORE_SOFTMAX, MOE_ROUTER_NORMALIZE | MOE_ROUTER_LOGIT_BIAS, 0}, ADJUST(gpt_oss),
     .naming = MOE_NAMING_STACKED, .router = "router", .flags = MOE_FAMILY_TRANSPOSED | MOE_FAMILY_INTERLEAVED,
     FIELDS("num_hidden_layers": 36, "hidden_size": 2880, "intermediate_size": 2880,
            "num_local_experts|num_experts": 128, "num_experts_per_tok": 4)},
    {.model_types = "ernie4_5_moe", .routing = {MOE_SCORE_SOFTMAX, MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS, 0}, ADJUST(ernie),
     .shared = "shared_experts",
     FIELDS("num_hidden_layers": 28, "hidden_size": 2560, "moe_intermediate_size": 1536, "hidden_act": "silu",
            "moe_num_experts|num_experts": 64, "moe_k|num_experts_per_tok": 6, "moe_num_shared_experts": 2,
            "moe_norm_min": 1e-12, "use_bias": false, "moe_layer_start_index": 1, "moe_layer_end_index": -1,
            "moe_layer_interval": 1)},
    {.model_types = "longcat_flash|longcat_flash_ngram", .routing = {MOE_SCORE_SOFTMAX, MOE_ROUTER_CHOICE_BIAS, 0},
     ADJUST(longcat), .router = "router.classifier",
     FIELDS("num_layers": 28, "hidden_size": 6144, "expert_ffn_hidden_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 512, "moe_topk|num_experts_per_tok": 12, "zero_expert_num": 256,
            "routed_scaling_factor": 6)},
    {.model_types = "hunyuan_v1_moe", NORMALIZED, ADJUST(hunyuan), .router = "gate.wg", .shared = "shared_mlp",
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "hidden_act": "silu",
            "num_experts|num_local_experts": 1, "moe_topk|num_experts_per_tok": 1, "?moe_intermediate_size": null,
            "?num_shared_expert": 1, "?use_mixed_mlp_moe": true, "?mlp_bias": false, "?moe_layer_num_skipped": 0)},
    {.model_types = "deepseek_v2|unlimited_language", DEEPSEEK_V2},
    {.model_types = "unlimited-ocr|unlimited_ocr", DEEPSEEK_V2, .flags = MOE_FAMILY_ANY_TEXT_MODEL,
     .prefixes = {"model.layers.", "language.model.layers."}},
    {.model_types = "deepseek_ocr2|deepseek_ocr2_text", ADJUST(deepseek_v2), .shared = "shared_experts",
     .prefixes = {"model.layers.", "model.language_model.layers."},
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "moe_intermediate_size": 1407, "hidden_act": "silu",
            "n_routed_experts|num_experts": 64, "num_experts_per_tok": null, "n_shared_experts": 2, "mlp_bias": false,
            "routed_scaling_factor": 1, "topk_method": "greedy", "n_group": null, "topk_group": null,
            "mlp_layer_types": null, "?first_k_dense_replace": 0)},

    /* DeepSeek V3's block */
    {.model_types = "deepseek_v3|kimi_k2", DEEPSEEK_V3},
    {.model_types = "kimi_k25|kimi_vl", DEEPSEEK_V3, .flags = MOE_FAMILY_ANY_TEXT_MODEL,
     .prefixes = {"language_model.model.layers.", "model.language_model.layers."}},
    {.model_types = "deepseek_v32", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 61, "hidden_size": 7168, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_experts|num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "mlp_layer_types": null, "first_k_dense_replace": 3, "?moe_layer_freq": 1, "?mlp_bias": false)},
    {.model_types = "glm4_moe|glm4v_moe|glm4v_moe_text", LIKE_DEEPSEEK_V3, .prefixes = {"model.layers.", "model.language_model.layers."},
     FIELDS("num_hidden_layers": 46, "hidden_size": 4096, "moe_intermediate_size": 1408, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "first_k_dense_replace": 1)},
    {.model_types = "glm4_moe_lite", LIKE_DEEPSEEK_V3, .dense_layers = 1,
     FIELDS("num_hidden_layers": 47, "hidden_size": 2048, "moe_intermediate_size": 1536, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1,
            "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "mlp_layer_types": null, "?first_k_dense_replace": 1)},
    {.model_types = "glm_moe_dsa", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 78, "hidden_size": 6144, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_experts|num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "mlp_layer_types": null, "first_k_dense_replace": 3, "?moe_layer_freq": 1, "?mlp_bias": false)},
    {.model_types = "glm5_next|glm5_next_text", LIKE_DEEPSEEK_V3, MAY_BE_WRAPPED, .dense_layers = 3, .flags = MOE_FAMILY_ROUTED_SILU,
     FIELDS("num_hidden_layers": 45, "hidden_size": 4096, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 288, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "swiglu_limit": 10,
            "mlp_layer_types": null, "?first_k_dense_replace": 3)},
    {.model_types = "hy_v4", LIKE_DEEPSEEK_V3, ADJUST(hy_v4), .dense_layers = 1, .flags = MOE_FAMILY_ROUTED_SILU,
     FIELDS("num_hidden_layers": 34, "hidden_size": 2816, "moe_intermediate_size": 768, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.827, "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "swiglu_limit": 10,
            "mlp_layer_types": null, "?first_k_dense_replace": 1)},
    {.model_types = "kimi_linear", LIKE_KIMI,
     FIELDS("num_hidden_layers": 27, "hidden_size": 2304, "moe_intermediate_size": 1024, "hidden_act": "silu",
            "num_local_experts|num_experts": 256, "num_experts_per_tok|num_experts_per_token": 8,
            "n_shared_experts|num_shared_experts": 1, "routed_scaling_factor": 2.446, "n_group|num_expert_group": 1,
            "topk_group": 1, "norm_topk_prob|moe_renormalize": true, "mlp_layer_types": null,
            "first_k_dense_replace": 1, "rms_norm_eps": 1e-6)},
    {.model_types = "axk1", LIKE_DEEPSEEK_V3, ADJUST(axk1), .sum_norm = "post_mlp_layernorm.weight",
     FIELDS("num_hidden_layers": 61, "hidden_size": 7168, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 192, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
            "first_k_dense_replace": 1, "?moe_layer_freq": 1, "?mlp_layer_types": null, "rms_norm_eps": 1e-6)},
    {.model_types = "axk2", LIKE_DEEPSEEK_V3, ADJUST(axk2),
     FIELDS("num_hidden_layers": 48, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.5, "n_group": null, "topk_group": null, "norm_topk_prob": true,
            "mlp_layer_types": null, "first_k_dense_replace": 1, "moe_layer_freq": 1)},
    {.model_types = "dots1", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 62, "hidden_size": 4608, "moe_intermediate_size": 1408, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": null, "num_experts_per_tok": null, "n_shared_experts": null,
            "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": false,
            "first_k_dense_replace": 0)},
    {.model_types = "exaone_moe", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "moe_intermediate_size": 1024, "hidden_act": "silu",
            "num_experts": 64, "num_experts_per_tok": 8, "num_shared_experts": 1, "routed_scaling_factor": 2.5,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "mlp_layer_types": null,
            "first_k_dense_replace": 1)},
    {.model_types = "solar_open", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 48, "hidden_size": 4096, "moe_intermediate_size": 1280, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 128, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "?first_k_dense_replace": 0)},
    {.model_types = "mimo_v2_flash|mimo_v2", BIASED_SIGMOID(1e-20F), .dense_layers = 1,
     FIELDS("num_hidden_layers": 48, "hidden_size": 4096, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 8, "routed_scaling_factor": 1,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "mlp_layer_types": null, "?moe_layer_freq": null)},
    {.model_types = "nemotron_h", LIKE_DEEPSEEK_V3, .prefixes = {"backbone.layers.", "model.layers."}, .blocks = {"mixer"},
     .latent = {"fc1_latent_proj", "fc2_latent_proj"},
     FIELDS("?num_hidden_layers": null, "hidden_size": 4096, "moe_intermediate_size": 7688, "mlp_hidden_act": "relu2",
            "n_routed_experts|num_local_experts": 8, "num_experts_per_tok": 2, "moe_latent_size": null,
            "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "mlp_bias": false, "layers_block_type|layer_types": null,
            "hybrid_override_pattern": "ME*-")},

    /* Other sigmoid routers */
    {.model_types = "minimax_m2", BIASED_SIGMOID(0), LIKE_MIXTRAL,
     FIELDS("num_hidden_layers": 62, "hidden_size": 3072, "intermediate_size": 1536, "hidden_act": "silu",
            "num_local_experts|num_experts": 256, "num_experts_per_tok": 8, "?use_routing_bias": true)},
    {.model_types = "minimax_m3_vl|minimax_m3_vl_text", MINIMAX_M3,
     .prefixes = {"language_model.model.layers.", "model.language_model.layers."}},
    {.model_types = "minimax_m3|minimax_m3_text", MINIMAX_M3},
    {.model_types = "step3p5|step3p7", BIASED_SIGMOID(0), ADJUST(step), .dense_layers = 3,
     .prefixes = {"model.layers.", "model.language_model.layers."}, .blocks = {"moe", "mlp"}, .naming = MOE_NAMING_STEP,
     .shared = "share_expert", .flags = MOE_FAMILY_SHARED_BESIDE,
     FIELDS("num_hidden_layers": 45, "hidden_size": 4096, "moe_intermediate_size": 1280,
            "n_routed_experts|moe_num_experts": 288, "num_experts_per_tok|moe_top_k": 8,
            "share_expert_dim|share_expert_dims": 1280, "moe_router_scaling_factor": 1, "mlp_bias": false,
            "swiglu_limits": null, "swiglu_limits_shared": null, "mlp_layer_types": null, "moe_layers_enum": null)},
    {.model_types = "inkling_mm_model|inkling_text|inkling_model", LIKE_INKLING, ADJUST(inkling),
     .routing = {MOE_SCORE_SIGMOID, MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS | MOE_ROUTER_EXPERT_SCALES, 0},
     FIELDS("num_hidden_layers": 66, "hidden_size": 6144, "moe_intermediate_size": 3072, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 6, "n_shared_experts": 2,
            "route_scale": 8, "mlp_layer_types": null, "dense_mlp_idx": 0)},
    {.model_types = "laguna", BIASED_SIGMOID(0), ADJUST(laguna), .dense_layers = 1, .shared = "shared_expert",
     FIELDS("num_hidden_layers": 40, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts": 256, "num_experts_per_tok": 8, "shared_expert_intermediate_size": 512,
            "moe_routed_scaling_factor": 1, "moe_router_logit_softcapping": 0, "mlp_layer_types": null,
            "?mlp_only_layers": null)},
    {.model_types = "hy_v3", BIASED_SIGMOID(1e-20F), .dense_layers = 1, .router = "router.gate", .shared = "shared_mlp",
     FIELDS("num_hidden_layers": 80, "hidden_size": 4096, "moe_intermediate_size": 1536, "hidden_act": "silu",
            "num_experts|num_local_experts": 192, "num_experts_per_tok": 8, "num_shared_experts": 1,
            "router_scaling_factor": 2.826, "mlp_bias": false, "mlp_layer_types": null, "?first_k_dense_replace": 1)},
    {.model_types = "afmoe", LIKE_DEEPSEEK_V3, .router = "router.gate",
     FIELDS("num_hidden_layers": 32, "hidden_size": 2048, "moe_intermediate_size": 1408, "hidden_act": "silu",
            "num_experts": 64, "num_experts_per_tok": 6, "num_shared_experts": 2, "route_scale": 1,
            "num_dense_layers": 1)},
    {.model_types = "lfm2_moe", BIASED_SIGMOID(1e-6F), .blocks = {"feed_forward"}, .naming = MOE_NAMING_NUMBERED,
     FIELDS("num_hidden_layers": 32, "hidden_size": 2048, "moe_intermediate_size": 1792, "num_experts": 32,
            "num_experts_per_tok": 4, "use_expert_bias": true, "routed_scaling_factor": 1, "norm_topk_prob": true,
            "num_dense_layers": 2)},
    {.model_types = "llama4|llama4_text", .routing = {MOE_SCORE_SIGMOID, 0, 0}, ADJUST(llama4),
     .prefixes = {"language_model.model.layers.", "model.layers."}, .blocks = {"feed_forward"},
     .naming = MOE_NAMING_STACKED, .router = "router", .shared = "shared_expert", .flags = MOE_FAMILY_TRANSPOSED,
     FIELDS("num_hidden_layers": 48, "hidden_size": 5120, "intermediate_size": 8192, "hidden_act": "silu",
            "num_local_experts": 16, "num_experts_per_tok": 1, "moe_layers": null, "interleave_moe_layer_step": 1)},

    /* DeepSeek V4 and Gemma 4 */
    {.model_types = "deepseek_v4", DEEPSEEK_V4, FP4_EXPERTS, ADJUST(deepseek_v4)},
    {.model_types = "deepseek_ref", DEEPSEEK_V4, .flags = MOE_FAMILY_GATE_BIAS_CHOOSES, ADJUST(deepseek_ref)},
    {.model_types = "gemma4|gemma4_text", LIKE_GEMMA4, MAY_BE_WRAPPED,
     FIELDS("num_hidden_layers": 30, "hidden_size": 2304, "moe_intermediate_size": null, "enable_moe_block": false,
            "hidden_activation": "gelu_pytorch_tanh", "num_experts": null, "top_k_experts": null, "rms_norm_eps": 1e-6)},
    {.model_types = "diffusion_gemma|diffusion_gemma_text", LIKE_GEMMA4,
     .prefixes = {"model.decoder.layers.", "model.encoder.language_model.layers."},
     FIELDS("num_hidden_layers": 30, "hidden_size": 2304, "moe_intermediate_size": null,
            "hidden_activation": "gelu_pytorch_tanh", "num_experts": null, "top_k_experts": null, "rms_norm_eps": 1e-6)},

    /* These came after transformers 5.17, and are read as 5.27 reads them. */
    {.model_types = "bailing_hybrid|bailing_moe_v3_vl", LIKE_DEEPSEEK_V3, ADJUST(ling3),
     FIELDS("num_hidden_layers": 42, "hidden_size": 2560, "moe_intermediate_size": 768, "hidden_act": "silu",
            "num_local_experts|num_experts": 512, "num_experts_per_tok|num_experts_per_token": 8,
            "n_shared_experts|num_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group|num_expert_group": 8,
            "topk_group": 4, "norm_topk_prob|moe_renormalize": true, "mlp_layer_types": null,
            "first_k_dense_replace": 2, "swiglu_limits|expert_swiglu_limit_list": null,
            "swiglu_limits_shared|share_expert_swiglu_limit_list": null)},
    {.model_types = "beam", BIASED_SIGMOID(1e-20F), .dense_layers = 3,
     FIELDS("num_hidden_layers": 52, "hidden_size": 5120, "moe_intermediate_size": 2560, "hidden_act": "silu",
            "num_experts": 256, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
            "norm_topk_prob": true, "mlp_layer_types": null)},
    {.model_types = "dots3_note|dots3_note_text", LIKE_DEEPSEEK_V3, .prefixes = {"model.layers.", "model.language_model.layers."},
     FIELDS("num_hidden_layers": 46, "hidden_size": 5120, "moe_intermediate_size": 1536, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "shared_experts_intermediate_size|moe_shared_expert_intermediate_size": 1536, "routed_scaling_factor": 1,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "mlp_bias": false, "mlp_layer_types": null,
            "first_k_dense_replace": 1, "moe_layer_freq": 1)},
    {.model_types = "flint", .routing = {MOE_SCORE_SIGMOID, 0, 0}, .shared = "shared_expert",
     FIELDS("num_hidden_layers": 49, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts": 256, "num_experts_per_tok": 6, "shared_expert_intermediate_size": 1024,
            "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": [0, 1])},
    {.model_types = "hy_v4_vl|hy_v4_vl_text", LIKE_DEEPSEEK_V3, ADJUST(hy_v4), .dense_layers = 1,
     .prefixes = {"model.layers.", "model.language_model.layers."}, .flags = MOE_FAMILY_ROUTED_SILU,
     FIELDS("num_hidden_layers": 78, "hidden_size": 6144, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
            "routed_scaling_factor": 2.827, "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "swiglu_limit": 10,
            "mlp_layer_types": null)},
    {.model_types = "inkling2|inkling2_text|inkling2_model", LIKE_INKLING, BIASED_SIGMOID(1e-20F), ADJUST(inkling2),
     FIELDS("num_hidden_layers": 48, "hidden_size": 4608, "moe_intermediate_size|intermediate_size": 2304,
            "n_routed_experts|num_local_experts": 384, "num_experts_per_tok": 8, "route_scale|routed_scaling_factor": 8,
            "mlp_gate_softcap": 4, "mlp_up_softcap": 25)},
    {.model_types = "inkling2_loop|inkling2_loop_text", LIKE_INKLING, BIASED_SIGMOID(1e-20F), ADJUST(inkling2),
     FIELDS("num_hidden_layers": 24, "hidden_size": 2304, "moe_intermediate_size|intermediate_size": 1152,
            "n_routed_experts|num_local_experts": 128, "num_experts_per_tok": 8, "route_scale|routed_scaling_factor": 8,
            "mlp_gate_softcap": 4, "mlp_up_softcap": 25)},
    {.model_types = "kolibri1", LIKE_KOLIBRI,
     FIELDS("num_hidden_layers": 50, "hidden_size": 2560, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts|num_local_experts": 384, "num_experts_per_tok": 6, "shared_expert_intermediate_size": 512,
            "norm_topk_prob": false)},
    {.model_types = "kolibri1_1", LIKE_KOLIBRI,
     FIELDS("num_hidden_layers": 50, "hidden_size": 2560, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts|num_local_experts": 384, "num_experts_per_tok": 6, "shared_expert_intermediate_size": 512,
            "norm_topk_prob": false, "mlp_only_layers": [0, 1])},
    {.model_types = "lara_mini", .shared = "shared_expert",
     FIELDS("num_hidden_layers": 34, "hidden_size": 1024, "moe_intermediate_size": 512, "hidden_act": "silu",
            "num_experts": 128, "num_experts_per_tok": 4, "shared_expert_intermediate_size": 512, "norm_topk_prob": true)},
    {.model_types = "minicpm5_moe", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 28, "hidden_size": 2048, "moe_intermediate_size": 512, "hidden_act": "silu",
            "n_routed_experts|num_local_experts": 160, "num_experts_per_tok": 16, "n_shared_experts": 1,
            "routed_scaling_factor": 3.66, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
            "mlp_layer_types": null, "first_k_dense_replace": 1)},
    {.model_types = "mistral_large4|mistral_large4_text", .routing = {MOE_SCORE_SOFTMAX, MOE_ROUTER_NORMALIZE, 1e-20F},
     .prefixes = {"layers.", "model.language_model.layers."}, .blocks = {"", "mlp"}, .naming = MOE_NAMING_NUMBERED,
     .shared = "shared_experts",
     FIELDS("num_hidden_layers": 72, "hidden_size": 6144, "moe_intermediate_size": 6144, "hidden_act": "silu",
            "n_routed_experts|num_local_experts|num_experts": 128, "num_experts_per_tok": 4, "n_shared_experts": 1,
            "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "mlp_layer_types": null,
            "first_k_dense_replace": 1)},
    {.model_types = "param2moe", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 21, "hidden_size": 2048, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_experts|num_local_experts": 64, "num_experts_per_tok": 6,
            "n_shared_experts|num_shared_experts": 2, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "first_k_dense_replace": 1)},
    {.model_types = "sarvam_mla", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "moe_intermediate_size": 2048, "hidden_act": "silu",
            "n_routed_experts|num_experts|num_local_experts": 128, "num_experts_per_tok": 8,
            "n_shared_experts|num_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "first_k_dense_replace": 1)},
    {.model_types = "sarvam_moe", LIKE_DEEPSEEK_V3,
     FIELDS("num_hidden_layers": 19, "hidden_size": 4096, "moe_intermediate_size": 1024, "hidden_act": "silu",
            "n_routed_experts|num_experts|num_local_experts": 128, "num_experts_per_tok": 6,
            "n_shared_experts|num_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1,
            "norm_topk_prob": true, "first_k_dense_replace": 1)},
    {.model_types = "unlimited_ocr_text", ADJUST(deepseek_v2), .shared = "shared_experts",
     FIELDS("num_hidden_layers": 12, "hidden_size": 1280, "moe_intermediate_size": 896, "hidden_act": "silu",
            "n_routed_experts|num_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "mlp_bias": false,
            "routed_scaling_factor": 1, "topk_method": "greedy", "n_group": 1, "topk_group": 1,
            "mlp_layer_types": null, "first_k_dense_replace": 1)},

    /* transformers does not have these. Kimi K3, DeepSeek V4.1 and Ling are read as vLLM reads them, and the rest as
     * their publishers' code does. The full-size DeepSeek-VL2 leaves its number of layers to the default. */
    {.model_types = "deepseek_vl_v2|deepseek_ocr", .own_text = "deepseek_v2", .flags = MOE_FAMILY_ANY_TEXT_MODEL,
     .routing = {MOE_SCORE_SOFTMAX, 0, 1e-20F}, ADJUST(deepseek_vl2), .shared = "shared_experts",
     .prefixes = {"model.layers.", "language.model.layers."},
     FIELDS("num_hidden_layers": 30, "hidden_size": 4096, "moe_intermediate_size": 1407, "hidden_act": "silu",
            "n_routed_experts|num_experts": null, "num_experts_per_tok": null, "n_shared_experts": null,
            "mlp_bias": false, "routed_scaling_factor": 1, "scoring_func": "softmax", "topk_method": "greedy",
            "n_group": null, "topk_group": null, "norm_topk_prob": false, "first_k_dense_replace": 0,
            "moe_layer_freq": 1)},
    {.model_types = "kimi_k3|kimi_k31", LIKE_KIMI, .prefixes = {"language_model.model.layers.", "language_model.layers."},
     FIELDS("num_hidden_layers": 32, "hidden_size": 4096, "moe_intermediate_size": null, "hidden_act": "silu",
            "num_experts|num_local_experts": null, "num_experts_per_tok|num_experts_per_token": null,
            "n_shared_experts|num_shared_experts": 0, "routed_scaling_factor": 1, "n_group|num_expert_group": 1,
            "topk_group": 1, "norm_topk_prob|moe_renormalize": true, "first_k_dense_replace": 0, "moe_layer_freq": 1,
            "rms_norm_eps": 1e-6)},
    {.model_types = "deepseek_v41|deepseek_v41_text", LIKE_DEEPSEEK_V4, FP4_EXPERTS, ADJUST(deepseek_v41),
     FIELDS("num_hidden_layers": null, "hidden_size": null, "moe_intermediate_size": null, "hidden_act": "silu",
            "n_routed_experts": null, "num_experts_per_tok": null, "n_shared_experts": null, "norm_topk_prob": true,
            "routed_scaling_factor": 1, "swiglu_limit": null)},
    {.model_types = "bailing_moe", LING("score_function": "softmax", "moe_router_enable_expert_bias": false)},
    {.model_types = "bailing_moe_v2", LING("score_function": "sigmoid", "moe_router_enable_expert_bias": true)},
    {.model_types = "llada2_moe", LIKE_DEEPSEEK_V3, ADJUST(llada2),
     FIELDS("num_hidden_layers": null, "hidden_size": null, "moe_intermediate_size": null, "hidden_act": "silu",
            "num_experts": null, "num_experts_per_tok": null, "num_shared_experts": null,
            "routed_scaling_factor": null, "n_group": null, "topk_group": null, "first_k_dense_replace": 0)},
};

static const moe_refused_family refusals[] = {
    {"ergo|muse_spark|muse_spark_text", "each of its experts ends in a norm, before the routing weight", NULL},
    {"ernie4_5_vl_moe|ernie4_5_vl_moe_text|ernie4_5_moe_vl", "each layer is two blocks, for text and for images", NULL},
    {"zaya", "its router is an MLP that carries a state from layer to layer", NULL},
    {"doge", "it routes by product keys, among experts of rank one", "is_moe"},
    {"nllb-moe|switch_transformers", "it is an encoder and a decoder, whose experts drop tokens past a capacity", NULL},
    {"openai_privacy_filter", "it is an encoder, and only decoders are read", NULL},
    {"vitpose|vitpose_backbone", "it is a vision model, whose expert is chosen by data set and not by a router", NULL},
};
/* clang-format on */

bool moe_family_find(const char *model_type, moe_family *family)
{
    for (size_t i = 0; i < MOE_COUNT_OF(families); i++) {
        if (!moe_name_in(model_type, families[i].model_types))
            continue;
        *family = families[i];
        family->prefixes[0] = family->prefixes[0] ? family->prefixes[0] : "model.layers.";
        family->prefixes[1] = family->prefixes[1] ? family->prefixes[1] : family->prefixes[0];
        family->blocks[0] = family->blocks[0] ? family->blocks[0] : "mlp";
        family->blocks[1] = family->blocks[1] ? family->blocks[1] : family->blocks[0];
        family->router = family->router ? family->router : "gate";
        return true;
    }
    return false;
}

const moe_refused_family *moe_refused_family_find(const char *model_type)
{
    for (size_t i = 0; i < MOE_COUNT_OF(refusals); i++)
        if (moe_name_in(model_type, refusals[i].model_types))
            return &refusals[i];
    return NULL;
}
