#include "family_cases.h"

#include "case_list.h"

#define DEEPSEEK_V4(more_flags, ...)                                                                                   \
    ROUTER(.scoring = MOE_SCORE_SQRT_SOFTPLUS, .flags = MOE_ROUTER_NORMALIZE | (more_flags), .scaling = 1.5F,          \
           .norm_epsilon = 1e-20F, __VA_ARGS__)
#define BY_TOKEN .router = DEEPSEEK_V4(0, .vocab_size = 50)
#define IMAGE_TOKENS .router = DEEPSEEK_V4(MOE_ROUTER_CHOICE_BIAS, .first_image_token = 1, .num_image_tokens = 2)

#define GEMMA_FLAGS (MOE_ROUTER_NORMALIZE | MOE_ROUTER_INPUT_SCALES | MOE_ROUTER_EXPERT_SCALES)
#define NORM(more_flags) .layer_flags = MOE_LAYER_NORMALIZE_INPUT | (more_flags), .input_gain = 7
#define GEMMA_4(more_flags) NORM(more_flags), .router = ROUTER(.flags = GEMMA_FLAGS, .logit_scaling = 0.7F)

#define LONGCAT .identity_experts = 3, .router = ROUTER(.flags = MOE_ROUTER_CHOICE_BIAS, .scaling = 6)
#define SUM_NORM .layer_flags = MOE_LAYER_NORMALIZE_SUM
#define LATENT .latent = MOE_INIT(moe_latent, .size = 128, .in.element = MOE_BF16, .out.element = MOE_BF16)

#define FROM_HIDDEN .routing = ROUTING_HIDDEN_STATES
#define NARROW .hidden = 64, .intermediate = 32

/* On CUDA, the first two counts take one launch, the third small blocks, and the last large ones. */
#define EACH_LAUNCH .tokens = {1, 19, 43, 270}

/* What else the route op computes. */
static void add_lesser_routers(case_list *list, const char *format)
{
    const moe_router capped = ROUTER(.scoring = MOE_SCORE_SIGMOID,
                                     .flags = MOE_ROUTER_CHOICE_BIAS | MOE_ROUTER_LOGIT_BIAS, .logit_cap = 1.5F);
    ADD("router/laguna-cap", .experts = 24, .top_k = 3, NARROW, .router = capped, FROM_HIDDEN, EACH_LAUNCH);
    ADD("router/laguna-cap-spares-logits", .experts = 24, NARROW, .router = capped, .routing = ROUTING_LOGITS);
    ADD("router/kolibri-by-logit", .experts = 40, .top_k = 6, NARROW, FROM_HIDDEN, EACH_LAUNCH,
        .router = ROUTER(.scoring = MOE_SCORE_SIGMOID, .flags = MOE_ROUTER_CHOICE_BIAS | MOE_ROUTER_CHOOSE_BY_LOGIT));
    ADD("router/longcat", .experts = 5, .top_k = 3, NARROW, LONGCAT, FROM_HIDDEN, EACH_LAUNCH);
    ADD("router/longcat-skipped-ids-odd-size", .hidden = 1027, .intermediate = 32, .dtype = MOE_F16, LONGCAT,
        .routing = ROUTING_SOME_SKIPPED);
    ADD("router/longcat-top-40-logits", .experts = 40, .top_k = 40, .identity_experts = 30, NARROW, .router = ROUTER(),
        .routing = ROUTING_LOGITS, .tokens = {9});
    ADD("router/longcat-f32", .dtype = MOE_F32, NARROW, LONGCAT);
    ADD("router/sum-norm", .hidden = 203, .intermediate = 32, SUM_NORM, .routing = ROUTING_SOME_SKIPPED);
}

void add_family_routers(case_list *list, const char *format)
{
    add_lesser_routers(list, format);
    const moe_router biased = DEEPSEEK_V4(MOE_ROUTER_CHOICE_BIAS, );
    ADD("router/deepseek-v4-hidden", .experts = 256, .top_k = 6, NARROW, .router = biased, FROM_HIDDEN);
    ADD("router/deepseek-v4-ties", .experts = 24, .top_k = 6, NARROW, .router = DEEPSEEK_V4(0, ),
        .routing = ROUTING_TIED_LOGITS);
    ADD("router/deepseek-v4-negative", .experts = 24, .top_k = 6, NARROW, .router = biased,
        .routing = ROUTING_NEGATIVE_LOGITS);
    ADD("router/deepseek-v4-extreme", .experts = 32, NARROW, .router = DEEPSEEK_V4(0, ),
        .routing = ROUTING_EXTREME_LOGITS);
    ADD("router/deepseek-v4-nan", .experts = 24, NARROW, .router = biased, .routing = ROUTING_LOGITS,
        .flags = CASE_NAN_ROWS);
    ADD("router/deepseek-v4-groups-unnormalized", .experts = 24, .top_k = 3, NARROW, FROM_HIDDEN,
        .router = ROUTER(.scoring = MOE_SCORE_SQRT_SOFTPLUS, .num_groups = 6, .top_groups = 2, .group_top = 2));

    ADD("router/deepseek-v4-image-tokens", .experts = 40, .top_k = 6, NARROW, IMAGE_TOKENS, FROM_HIDDEN, EACH_LAUNCH);
    ADD("router/deepseek-v4-image-tokens-groups", .experts = 24, .top_k = 3, NARROW, .routing = ROUTING_LOGITS,
        .router = ROUTER(.scoring = MOE_SCORE_SIGMOID, .flags = MOE_ROUTER_CHOICE_BIAS, .num_groups = 6,
                         .top_groups = 2, .group_top = 2, .num_image_tokens = 1));
    ADD("router/deepseek-v4-by-token", .experts = 40, .top_k = 6, NARROW, BY_TOKEN, FROM_HIDDEN, EACH_LAUNCH);
    ADD("router/deepseek-v4-by-token-with-images", .experts = 40, .top_k = 6, NARROW, FROM_HIDDEN, EACH_LAUNCH,
        .router = DEEPSEEK_V4(0, .vocab_size = 12, .first_image_token = 3, .num_image_tokens = 5));
    ADD("router/deepseek-v4-by-token-logits", .experts = 9, NARROW, BY_TOKEN, .routing = ROUTING_LOGITS);
    ADD("router/deepseek-v4-by-token-overridden", NARROW, BY_TOKEN);
    ADD("router/deepseek-v4-by-token-softmax-top-40", .experts = 48, .top_k = 40, NARROW, FROM_HIDDEN,
        .tokens = {9, 33}, .router = ROUTER(.flags = MOE_ROUTER_EXPERT_SCALES, .vocab_size = 1000));
    ADD("router/deepseek-v4-by-token-gate-graph", NARROW, BY_TOKEN, FROM_HIDDEN, .tokens = {3, 40},
        .flags = CASE_REPLAY | CASE_FUSED, .shared = SHARED(32, format, .flags = MOE_SHARED_GATED));

    ADD("router/gemma4-hidden", .experts = 40, .top_k = 4, NARROW, GEMMA_4(0), FROM_HIDDEN, EACH_LAUNCH);
    ADD("router/gemma4-long-hidden", .experts = 5, .hidden = 4224, .intermediate = 32, GEMMA_4(0), FROM_HIDDEN,
        .tokens = {1, 9, 33});
    ADD("router/gemma4-odd-sizes", .experts = 7, .hidden = 203, .dtype = MOE_F16, GEMMA_4(0), FROM_HIDDEN);
    ADD("router/gemma4-f32", .dtype = MOE_F32, GEMMA_4(0), FROM_HIDDEN);
    ADD("router/gemma4-logits", .experts = 9, NARROW, GEMMA_4(0), .routing = ROUTING_LOGITS);
    ADD("router/gemma4-overridden", NARROW, GEMMA_4(0));
    ADD("router/gemma4-nan", .experts = 9, NARROW, GEMMA_4(0), FROM_HIDDEN, .flags = CASE_NAN_ROWS);
    ADD("router/gemma4-workspace", .experts = 24, .top_k = 3, .hidden = 256, .intermediate = 32, GEMMA_4(0),
        FROM_HIDDEN, .tokens = {1, 4, 17}, .flags = CASE_WORKSPACES);
    ADD("router/gemma4-quantized-matrix-bias", .experts = 9, NORM(0), FROM_HIDDEN,
        .router = MOE_INIT(moe_router, .flags = GEMMA_FLAGS | MOE_ROUTER_LOGIT_BIAS, .logit_scaling = 0.5F,
                           .format = find_format("int8-g64-ordered")));
    ADD("router/gemma4-norm-alone", .hidden = 203, NORM(0));
    /* The inputs are so small that the epsilon decides their size. */
    ADD("router/gemma4-norm-epsilon", .layer_flags = MOE_LAYER_NORMALIZE_INPUT, .input_gain = 5e-4F, .router = ROUTER(),
        FROM_HIDDEN);
    ADD("router/gemma4-scales-without-norm", .experts = 9, FROM_HIDDEN,
        .router = ROUTER(.scoring = MOE_SCORE_SIGMOID, .flags = GEMMA_FLAGS, .logit_scaling = 2.5F));

    /* More tokens than a backend routes at once. */
    ADD("router/gemma4-by-token-many-batches", .experts = 3, .top_k = 1, .hidden = 64, .intermediate = 64, NORM(0),
        BY_TOKEN, FROM_HIDDEN, .tokens = {16400}, .flags = CASE_LARGE);
}

static void add_layers(case_list *list, const char *format)
{
    static const storage on_device = {.name = "transposed", .flags = STORAGE_TRANSPOSED};
    const uint32_t updates = UPDATE_ROUTER | UPDATE_EXPERTS | UPDATE_AFTER_SLEEP;
    const moe_activation gelu = {.function = MOE_GELU_TANH}, clamped = {.limit = 10};
    ADD("family/gemma4", GEMMA_4(0), FROM_HIDDEN, .activation = gelu, .hidden = 256, .intermediate = 192);
    ADD("family/gemma4-in-place-graph", GEMMA_4(0), FROM_HIDDEN, .activation = gelu, .tokens = {1, 40},
        .flags = CASE_IN_PLACE | CASE_REPLAY);
    ADD("family/gemma4-tp2-ep2", GEMMA_4(0), FROM_HIDDEN, .activation = gelu, .tp = 2, .ep = 2, .intermediate = 256);
    ADD("family/gemma4-batch-invariant", GEMMA_4(MOE_LAYER_BATCH_INVARIANT), FROM_HIDDEN, .activation = gelu);
    ADD("family/gemma4-mutable-on-device", GEMMA_4(0), FROM_HIDDEN, .activation = gelu, .tokens = {2, 40}, .num_ids = 6,
        .updates = updates | UPDATE_MAP, .storage = &on_device);
    ADD("family/norm-before-shared-and-latent", NORM(0), .flags = CASE_IN_PLACE, .shared = SHARED(96, format, ),
        .latent = MOE_INIT(moe_latent, .size = 64, .in.element = MOE_BF16, .out.element = MOE_BF16));
    ADD("family/deepseek-v4-tp2-ep2", BY_TOKEN, FROM_HIDDEN, .activation = clamped, .tp = 2, .ep = 2,
        .intermediate = 256, .shared = SHARED(256, "bf16", .activation = clamped), .weights.inner_gain = 5);
    ADD("family/deepseek-v4-image-tokens-mutable", IMAGE_TOKENS, FROM_HIDDEN, .tokens = {2, 40}, .updates = updates);
    ADD("family/deepseek-v4-mutable-on-device", BY_TOKEN, FROM_HIDDEN, .tokens = {2, 40}, .num_ids = 6,
        .updates = updates | UPDATE_MAP, .storage = &on_device);
}

/* The gains take a good share of the sums past the caps and limits. */
static void add_activations(case_list *list, const char *format)
{
    const moe_activation situ = {.function = MOE_SITU, .gate_cap = 2, .up_cap = 3};
    const moe_activation step = {.flags = MOE_ACTIVATION_LIMIT_AFTER, .limit = 0.5F};
    ADD("family/situ", .activation = situ, .weights.inner_gain = 4, .tokens = {1, 5, 43, 150});
    ADD("family/situ-gate-alone-f16", .activation = {.function = MOE_SITU, .gate_cap = 0.25F}, .dtype = MOE_F16);
    ADD("family/step", .activation = step, .tokens = {1, 5, 43, 150});
}

static void add_blocks(case_list *list, const char *format)
{
    const moe_activation situ = {.function = MOE_SITU, .gate_cap = 4, .up_cap = 25};
    ADD("family/kimi-k3-graph", SUM_NORM, LATENT, .hidden = 192, .activation = situ, .router = ROUTER(), FROM_HIDDEN,
        .shared = SHARED(96, "bf16", .activation = situ), .tokens = {1, 40}, .flags = CASE_IN_PLACE | CASE_REPLAY);
    ADD("family/kimi-k3-tp2-ep2-gated", SUM_NORM, LATENT, .hidden = 192, .activation = situ, .router = ROUTER(),
        FROM_HIDDEN, .shared = SHARED(96, "bf16", .flags = MOE_SHARED_GATED), .tp = 2, .ep = 2, .intermediate = 256,
        .flags = CASE_IN_PLACE);
    ADD("family/output-norm-ep3", SUM_NORM, .shared = SHARED(96, "f16", ), .ep = 3);
    ADD("family/output-norm-mutable", SUM_NORM, .tokens = {2, 40}, .updates = UPDATE_WEIGHTS | UPDATE_AFTER_SLEEP);
    ADD("family/longcat-in-place-graph", LONGCAT, FROM_HIDDEN, .tokens = {1, 40}, .flags = CASE_IN_PLACE | CASE_REPLAY);
    ADD("family/longcat-tp2-ep2", LONGCAT, FROM_HIDDEN, .tp = 2, .ep = 2, .intermediate = 256);
}

void add_family_layers(case_list *list)
{
    static const char *const formats[] = {"int4-g32", "mxfp4", "w8a8-block", "w4a8-mx"};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        add_layers(list, formats[i]);
        add_activations(list, formats[i]);
    }
    add_blocks(list, "mxfp4");
    add_activations(list, "int4-g32-ordered");
}
