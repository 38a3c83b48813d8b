/* A case is named GROUP/WHAT/FORMAT. Some backends take one format alone, so features come in several. */
#include "cases.h"

#include "block_cases.h"
#include "case_list.h"
#include "engine_cases.h"
#include "family_cases.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* One of each way to decode a weight, and those that every feature is tried with. */
static const char *const kernel_formats[] = {"int4-g128", "int4-g32-asym", "int8-channel", "fp8-block",
                                             "mxfp4",     "nvfp4",         "bf16",         "w8a8-block"};
static const char *const feature_formats[] = {"int4-g32", "mxfp4", "w8a8-block"};
static const char *const block_scaled_formats[] = {"w4a4-nv", "w4a4-mx", "w4a8-mx"};

static const moe_activation gpt_oss = {.alpha = 1.702F, .limit = 7, .up_offset = 1};
static const moe_activation relu2 = {.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED};

static void add_formats(case_list *list)
{
    static const moe_dtype dtypes[] = {MOE_BF16, MOE_F16, MOE_F32};
    for (size_t i = 0; i < num_case_formats; i++) {
        const char *format = case_formats[i].name;
        for (size_t type = 0; type < MOE_COUNT_OF(dtypes); type++) {
            test_case entry = {.dtype = dtypes[type], .experts = 3, .hidden = 384, .intermediate = 256};
            memcpy(entry.tokens, (uint32_t[]){1, 5, 27}, 3 * sizeof *entry.tokens);
            add_case(list, format, entry, "format/%s", moe_dtype_name(dtypes[type]));
        }
        ADD("format/odd-sizes", .experts = 3, .hidden = 203, .intermediate = 141, .tokens = {2, 27});
        ADD("prefill/plain", .experts = 2, .hidden = 288, .intermediate = 136, .tokens = {60, 140},
            .flags = CASE_LARGE);
        if (case_formats[i].format.flags & MOE_FORMAT_GROUP_MAP)
            ADD("format/same-order", .hidden = 256, .intermediate = 192, .weights.flags = SYNTHETIC_SAME_MAPS);
    }
}

static void add_mixtures(case_list *list)
{
    const char *format = "several";
    ADD("mixed/down-int8", .format = mixed_formats("int4-g32", "int4-g32", "int8-channel"));
    ADD("mixed/down-bf16", .format = mixed_formats("mxfp4", "mxfp4", "bf16"));
    ADD("mixed/group-sizes", .format = mixed_formats("int4-g128", "int4-g128", "int4-g32-asym"));
    ADD("mixed/finer-down", .format = mixed_formats("int4-g32", "int4-g32", "int4-g16"), .tokens = {2, 27, 90});
    ADD("mixed/finer-up", .format = mixed_formats("int8-g16", "int8-g16", "int8-channel"), .tokens = {2, 27, 90});
    ADD("mixed/gate-and-up", .format = mixed_formats("int4-g32", "int8-g64", "fp8-channel"));
    ADD("mixed/by-expert", .format = same_formats("int4-g32"), .odd_format = same_formats("int8-channel"), .experts = 7,
        .top_k = 3);
    ADD("mixed/by-expert-fp4", .format = same_formats("mxfp4"), .odd_format = same_formats("nvfp4"), .dtype = MOE_F16);
    ADD("mixed/by-expert-int4", .format = same_formats("int4-g32"), .odd_format = same_formats("int4-g64-asym"),
        .routing = ROUTING_SOME_SKIPPED);
}

static void add_rows(case_list *list, const char *format)
{
    /* Both experts get every token, so these are rows for each expert too. */
    ADD("rows/1-to-9", .experts = 2, .tokens = {1, 2, 3, 4, 5, 6, 7, 8, 9});
    ADD("rows/15-to-65", .experts = 2,
        .tokens = {15, 16, 17, 23, 24, 25, 31, 32, 33, 39, 40, 41, 47, 48, 49, 63, 64, 65});
    ADD("rows/79-to-145", .experts = 2, .tokens = {79, 80, 81, 95, 96, 97, 111, 112, 113, 127, 128, 129, 144, 145});
    ADD("rows/191-to-289", .experts = 2, .tokens = {191, 192, 193, 255, 256, 257, 288, 289}, .dtype = MOE_F16);
    ADD("rows/spread", .experts = 16, .top_k = 4, .tokens = {1, 2, 3, 4, 7, 8, 9, 16, 17, 32, 33, 64, 65});
    ADD("rows/ladder", .experts = 48, .top_k = 1, .routing = ROUTING_LADDER, .tokens = {3264}, .flags = CASE_LARGE);
    ADD("rows/thousands", .experts = 12, .top_k = 4, .routing = ROUTING_SKEWED, .tokens = {513, 1025},
        .flags = CASE_LARGE);
}

static void add_widths(case_list *list, const char *format)
{
    /* Each width below, at and above a power of two is a hidden size once, and an intermediate size once. */
    static const uint32_t widths[][2] = {{31, 257}, {32, 256}, {33, 255}, {63, 129}, {64, 128}, {65, 127},
                                         {127, 65}, {128, 32}, {129, 63}, {255, 33}, {256, 64}, {257, 31},
                                         {96, 160}, {288, 96}, {72, 40},  {7, 5}};
    for (size_t i = 0; i < MOE_COUNT_OF(widths); i++) {
        test_case entry = {.experts = 3, .hidden = widths[i][0], .intermediate = widths[i][1], .tokens = {3, 29}};
        add_case(list, format, entry, "width/%ux%u", entry.hidden, entry.intermediate);
    }
    ADD("width/long-hidden", .experts = 2, .hidden = 4224, .intermediate = 32, .tokens = {1, 4, 17});
    ADD("width/long-intermediate", .experts = 2, .hidden = 32, .intermediate = 4224, .tokens = {1, 4, 17});
    ADD("width/many-tiles", .experts = 3, .hidden = 640, .intermediate = 384, .tokens = {2, 70, 210},
        .flags = CASE_LARGE);
}

static void add_routings(case_list *list, const char *format)
{
    ADD("routing/no-tokens", .tokens = {1}, .flags = CASE_NO_TOKENS);
    ADD("routing/single-expert", .experts = 1, .top_k = 1);
    ADD("routing/all-on-one", .experts = 8, .top_k = 1, .routing = ROUTING_LAST_EXPERTS, .tokens = {1, 8, 150});
    ADD("routing/empty-experts", .experts = 33, .top_k = 3, .routing = ROUTING_LAST_EXPERTS);
    ADD("routing/skewed", .experts = 24, .top_k = 6, .routing = ROUTING_SKEWED);
    ADD("routing/repeated", .top_k = 4, .routing = ROUTING_REPEATED, .tokens = {1, 3, 8, 70});
    ADD("routing/repeated-long", .top_k = 4, .routing = ROUTING_REPEATED, .hidden = 2112, .intermediate = 32,
        .tokens = {48});
    ADD("routing/some-skipped", .experts = 6, .top_k = 3, .routing = ROUTING_SOME_SKIPPED, .tokens = {3, 8, 70});
    ADD("routing/all-skipped", .routing = ROUTING_ALL_SKIPPED);
    ADD("routing/512-experts", .experts = 512, .top_k = 22, .hidden = 64, .intermediate = 32, .tokens = {1, 4, 30});
    ADD("routing/top-64", .experts = 70, .top_k = MOE_MAX_TOP_K, .hidden = 64, .intermediate = 32, .tokens = {1, 9});
    ADD("routing/4096-experts", .experts = MOE_MAX_EXPERTS, .top_k = 8, .hidden = 32, .intermediate = 32,
        .flags = CASE_LARGE);
    ADD("routing/nan-inputs", .tokens = {4, 43}, .flags = CASE_NAN_ROWS);
    ADD("graph/given-ids", .experts = 8, .tokens = {1, 6, 40}, .flags = CASE_REPLAY);
    ADD("graph/skipped-ids", .experts = 8, .routing = ROUTING_SOME_SKIPPED, .tokens = {2, 20}, .flags = CASE_REPLAY);
    ADD("invariance/batch", .hidden = 512, .intermediate = 128, .tokens = {1, 2, 9, 33, 140},
        .layer_flags = MOE_LAYER_BATCH_INVARIANT);
}

static void add_arithmetic(case_list *list, const char *format)
{
    static const char *const functions[] = {"silu", "gelu", "gelu-tanh", "relu2"};
    for (moe_function function = 0; function < MOE_COUNT_OF(functions); function++) {
        test_case entry = {.activation.function = function};
        add_case(list, format, entry, "activation/%s", functions[function]);
        entry.activation.flags = MOE_ACTIVATION_UNGATED;
        add_case(list, format, entry, "activation/%s-ungated", functions[function]);
        /* Only f32 is fine enough to tell the two kinds of GELU apart. */
        add_case(list, format, (test_case){.activation.function = function, .dtype = MOE_F32}, "activation/%s-f32",
                 functions[function]);
    }
    ADD("activation/alpha", .activation.alpha = 1.702F);
    ADD("activation/up-offset", .activation.up_offset = 1, .intermediate = 45);
    ADD("activation/limit", .activation.limit = 10, .weights.inner_gain = 20);
    ADD("activation/limit-ungated", .activation = {.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED, .limit = 1});
    ADD("activation/gpt-oss", .activation = gpt_oss, .layer_flags = MOE_LAYER_BIAS, .weights.inner_gain = 5,
        .weights.down_gain = 0.1F, .hidden = 160, .intermediate = 96);
    ADD("bias/plain", .layer_flags = MOE_LAYER_BIAS, .tokens = {1, 5, 43, 150});
    ADD("bias/odd-sizes", .layer_flags = MOE_LAYER_BIAS, .hidden = 75, .intermediate = 45, .dtype = MOE_F16);
    ADD("bias/skipped-ids", .layer_flags = MOE_LAYER_BIAS, .routing = ROUTING_SOME_SKIPPED, .tokens = {3, 43});
    ADD("bias/ungated", .layer_flags = MOE_LAYER_BIAS, .activation.flags = MOE_ACTIVATION_UNGATED);
    ADD("weight-on-input/plain", .layer_flags = MOE_LAYER_WEIGHT_ON_INPUT, .tokens = {1, 5, 43, 150});
    ADD("weight-on-input/bias", .layer_flags = MOE_LAYER_WEIGHT_ON_INPUT | MOE_LAYER_BIAS);
    if (!(find_format(format).flags & MOE_FORMAT_STATIC_INPUT)) /* which takes calibration */
        ADD("quantize/at-load", .layer_flags = MOE_LAYER_QUANTIZE, .weights.flags = SYNTHETIC_UNQUANTIZED);
}

static void add_shared(case_list *list, const char *format)
{
    ADD("shared/fused", .shared = SHARED(64, format, ), .flags = CASE_FUSED, .tokens = {1, 5, 43, 150});
    ADD("shared/fused-wide", .shared = SHARED(192, format, ), .flags = CASE_FUSED);
    ADD("shared/fused-gated", .shared = SHARED(128, format, .flags = MOE_SHARED_GATED), .flags = CASE_FUSED);
    ADD("shared/fused-bias", .shared = SHARED(128, format, .flags = MOE_SHARED_BIAS), .layer_flags = MOE_LAYER_BIAS,
        .flags = CASE_FUSED);
    ADD("shared/fused-all-skipped", .shared = SHARED(64, format, ), .routing = ROUTING_ALL_SKIPPED,
        .flags = CASE_FUSED);
    ADD("shared/fused-weight-on-input", .shared = SHARED(64, format, .flags = MOE_SHARED_GATED),
        .layer_flags = MOE_LAYER_WEIGHT_ON_INPUT, .flags = CASE_FUSED);
    ADD("shared/apart", .shared = SHARED(96, format, ), .layer_flags = MOE_LAYER_KEEP_SHARED_APART,
        .tokens = {1, 5, 43, 150});
    ADD("shared/apart-bf16-gated", .shared = SHARED(72, "bf16", .flags = MOE_SHARED_GATED));
    ADD("shared/apart-other-activation", .shared = SHARED(64, format, .activation.function = MOE_RELU2));

    const moe_latent latent = MOE_INIT(moe_latent, .size = 64, .in = find_format("bf16"), .out = find_format("bf16"));
    ADD("latent/plain", .latent = latent);
    ADD("latent/quantized-bias", .hidden = 150,
        .latent = MOE_INIT(moe_latent, .flags = MOE_LATENT_BIAS, .size = 96, .in = find_format(format),
                           .out = find_format(format)));
    ADD("latent/whole-block", .latent = latent, .activation = relu2, .shared = SHARED(96, format, .activation = relu2),
        .router = ROUTER(.scoring = MOE_SCORE_SIGMOID), .routing = ROUTING_HIDDEN_STATES);
    ADD("graph/whole-block", .experts = 8, .router = ROUTER(), .routing = ROUTING_HIDDEN_STATES,
        .shared = SHARED(64, format, .flags = MOE_SHARED_GATED), .tokens = {1, 20}, .flags = CASE_FUSED | CASE_REPLAY);
    ADD("invariance/whole-block", .experts = 8, .hidden = 512, .router = ROUTER(), .routing = ROUTING_HIDDEN_STATES,
        .shared = SHARED(64, format, ), .tokens = {1, 9, 70}, .layer_flags = MOE_LAYER_BATCH_INVARIANT,
        .flags = CASE_FUSED);
}

/* Backends have other kernels for many rows, and those must have every feature too. */
static void add_prefill(case_list *list, const char *format)
{
#define ADD_PREFILL(what, extra_flags, ...)                                                                            \
    ADD("prefill/" what, .tokens = {600}, .flags = CASE_LARGE | (extra_flags), __VA_ARGS__)
    ADD_PREFILL("gpt-oss", 0, .activation = gpt_oss, .layer_flags = MOE_LAYER_BIAS, .weights.inner_gain = 5);
    ADD_PREFILL("ungated", 0, .activation = relu2, .hidden = 75, .intermediate = 141, .dtype = MOE_F16);
    ADD_PREFILL("skipped-ids", CASE_REPLAY, .routing = ROUTING_SOME_SKIPPED);
    ADD_PREFILL("nan-inputs", CASE_NAN_ROWS, .activation.function = MOE_GELU);
    ADD_PREFILL("weight-on-input", 0, .layer_flags = MOE_LAYER_WEIGHT_ON_INPUT | MOE_LAYER_BIAS);
    ADD_PREFILL("shared-apart", 0, .shared = SHARED(72, "bf16", .flags = MOE_SHARED_GATED));
    ADD_PREFILL("whole-block", CASE_FUSED, .router = ROUTER(), .routing = ROUTING_HIDDEN_STATES, .ep = 2,
                .shared = SHARED(128, format, .flags = MOE_SHARED_GATED));
    ADD_PREFILL("activation-past-f16", 0, .dtype = MOE_F16, .weights = {.inner_gain = 300, .down_gain = 0.01F});
#undef ADD_PREFILL
}

static void add_router(case_list *list, const char *format, const char *name, test_case entry)
{
    static const struct {
        const char *name;
        routing routing;
        uint32_t flags;
    } sources[] = {{"hidden", ROUTING_HIDDEN_STATES, 0},
                   {"logits", ROUTING_LOGITS, 0},
                   {"ties", ROUTING_TIED_LOGITS, 0},
                   {"negative", ROUTING_NEGATIVE_LOGITS, 0},
                   {"nan", ROUTING_LOGITS, CASE_NAN_ROWS}};
    entry.hidden = or_else(entry.hidden, 64);
    entry.intermediate = 32;
    memcpy(entry.tokens, (uint32_t[]){1, 19, 33}, 3 * sizeof *entry.tokens);
    for (size_t i = 0; i < MOE_COUNT_OF(sources); i++) {
        entry.routing = sources[i].routing;
        entry.flags = sources[i].flags;
        add_case(list, format, entry, "router/%s-%s", name, sources[i].name);
    }
}

static void add_routers(case_list *list, const char *format)
{
    const uint32_t biased = MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS;
#define ADD_ROUTER(name, count, k, ...)                                                                                \
    add_router(list, format, name, (test_case){.experts = (count), .top_k = (k), .router = ROUTER(__VA_ARGS__)})
    ADD_ROUTER("softmax", 60, 4, );
    ADD_ROUTER("softmax-normalized", 128, 8, .flags = MOE_ROUTER_NORMALIZE);
    ADD_ROUTER("logit-bias", 32, 4, .flags = MOE_ROUTER_NORMALIZE | MOE_ROUTER_LOGIT_BIAS);
    ADD_ROUTER("softmax-groups", 40, 6, .num_groups = 8, .top_groups = 3, .group_top = 1, .scaling = 16);
    ADD_ROUTER("softmax-choice-bias", 16, 3, .flags = biased, .norm_min = 0.3F);
    ADD_ROUTER("sigmoid", 16, 1, .scoring = MOE_SCORE_SIGMOID);
    ADD_ROUTER("sigmoid-groups", 24, 4, .scoring = MOE_SCORE_SIGMOID, .flags = MOE_ROUTER_NORMALIZE, .num_groups = 6,
               .top_groups = 2, .group_top = 2, .norm_epsilon = 0.5F);
    ADD_ROUTER("deepseek", 256, 8, .scoring = MOE_SCORE_SIGMOID, .flags = biased, .num_groups = 8, .top_groups = 4,
               .group_top = 2, .scaling = 2.5F, .norm_epsilon = 1e-20F);
    ADD_ROUTER("sparsemixer", 16, 2, .scoring = MOE_SCORE_SPARSEMIXER, .jitter = 0.1F);
#undef ADD_ROUTER
    ADD("router/extreme-logits", .experts = 32, .routing = ROUTING_EXTREME_LOGITS, .router = ROUTER());
    ADD("router/top-22-of-512", .experts = 512, .top_k = 22, .hidden = 64, .intermediate = 32, .tokens = {1, 9, 33},
        .routing = ROUTING_HIDDEN_STATES, .router = ROUTER(.scoring = MOE_SCORE_SIGMOID, .flags = biased));
    ADD("router/top-64-of-1100", .experts = 1100, .top_k = 64, .hidden = 32, .intermediate = 32, .tokens = {1, 33},
        .routing = ROUTING_HIDDEN_STATES, .router = ROUTER());
    ADD("router/f32-matrix-odd-sizes", .experts = 7, .hidden = 203, .dtype = MOE_F16, .tokens = {1, 5, 300},
        .routing = ROUTING_HIDDEN_STATES, .router = MOE_INIT(moe_router, .format = find_format("f32")));
    ADD("router/quantized-matrix", .experts = 9, .routing = ROUTING_HIDDEN_STATES,
        .router = MOE_INIT(moe_router, .format = find_format("int8-channel")));
    ADD("router/long-hidden", .experts = 5, .hidden = 4224, .intermediate = 32, .tokens = {1, 9, 130},
        .routing = ROUTING_HIDDEN_STATES, .router = ROUTER());
    /* With many tokens, a GPU chooses in another way. */
    ADD("router/many-tokens-ties", .experts = 70, .top_k = 6, .hidden = 32, .intermediate = 32, .tokens = {300},
        .routing = ROUTING_TIED_LOGITS, .router = ROUTER(.num_groups = 7, .top_groups = 3, .group_top = 1));
    ADD("router/overridden-by-ids", .router = ROUTER(.scaling = 2.5F));
    add_family_routers(list, format);
}

static void add_shards(case_list *list, const char *format)
{
    ADD("shard/tp2", .tp = 2, .intermediate = 128);
    ADD("shard/tp3-bias", .tp = 3, .intermediate = 160, .layer_flags = MOE_LAYER_BIAS);
    ADD("shard/tp4-cuts-groups", .tp = 4, .intermediate = 64);
    ADD("shard/ep3", .ep = 3, .experts = 8, .routing = ROUTING_SOME_SKIPPED, .tokens = {3, 43});
    ADD("shard/tp2-ep2-whole-block", .tp = 2, .ep = 2, .experts = 6, .router = ROUTER(),
        .routing = ROUTING_HIDDEN_STATES, .shared = SHARED(96, "bf16", .flags = MOE_SHARED_GATED));
}

static void add_extreme_inputs(case_list *list, const char *format)
{
#define ADD_OUTLIERS(what, more_flags, ...)                                                                            \
    ADD("range/outliers" what, .experts = 2, .hidden = 2048, .intermediate = 32,                                       \
        .weights.flags = SYNTHETIC_UNQUANTIZED | SYNTHETIC_OUTLIERS, .layer_flags = MOE_LAYER_QUANTIZE | (more_flags), \
        __VA_ARGS__)
    ADD_OUTLIERS("", 0, .tokens = {1, 4, 20});
    ADD_OUTLIERS("-f16", 0, .tokens = {1, 4, 20}, .dtype = MOE_F16);
    ADD_OUTLIERS("-f32", MOE_LAYER_KEEP_INPUTS, .tokens = {1, 4, 20}, .dtype = MOE_F32, .flags = CASE_AS_DECLARED);
    ADD_OUTLIERS("-prefill", 0, .tokens = {150}, .flags = CASE_LARGE);
#undef ADD_OUTLIERS
    /* FP8 inputs end at 1e-10. The offset keeps the activation from being the square of so small a number. */
    const float tiny = find_format(format).input_element == MOE_FP8_E4M3 ? 1e-8F : 1e-20F;
    ADD("range/tiny-inputs", .input_gain = tiny, .activation.up_offset = 1);
    ADD("range/tiny-inputs-f32", .input_gain = tiny, .activation.up_offset = 1, .dtype = MOE_F32);
    ADD("range/tiny-inputs-large-weights", .input_gain = tiny, .weights.inner_gain = 1 / tiny);
}

/* Inputs that have gone wrong in other runtimes, each in the format where it did. */
static void add_hazards(case_list *list)
{
    for (size_t i = 0; i < MOE_COUNT_OF(kernel_formats); i++) {
        const char *format = kernel_formats[i];
        ADD("range/activation-past-f16", .dtype = MOE_F16, .weights = {.inner_gain = 300, .down_gain = 0.01F},
            .tokens = {2, 43, 150});
        ADD("range/activation-past-f16-in-bf16", .weights.inner_gain = 300);
        ADD("int8-inputs/gpt-oss", .activation = gpt_oss, .layer_flags = MOE_LAYER_ALLOW_INT8_INPUTS | MOE_LAYER_BIAS,
            .hidden = 256, .intermediate = 160, .weights.inner_gain = 3);
        add_extreme_inputs(list, format);
        ADD("int8-inputs/allowed", .hidden = 256, .intermediate = 160, .layer_flags = MOE_LAYER_ALLOW_INT8_INPUTS);
    }
    add_extreme_inputs(list, "w4a4-mx");
    const char *const tiny[] = {"fp8-block", "mxfp4", "int4-g32"};
    for (size_t i = 0; i < MOE_COUNT_OF(tiny); i++) {
        const char *format = tiny[i];
        ADD("range/tiny-scales", .weights.flags = SYNTHETIC_TINY_SCALES, .top_k = 1, .tokens = {8, 43});
        ADD("range/tiny-scales-f16", .weights.flags = SYNTHETIC_TINY_SCALES, .dtype = MOE_F16, .tokens = {8, 43});
    }
    const test_case subnormal = {.weights.flags = SYNTHETIC_SUBNORMAL};
    add_case(list, "fp8-block", subnormal, "range/subnormal-codes");
    add_case(list, "nvfp4", subnormal, "range/subnormal-scales");
    add_case(list, "int4-g32", (test_case){.weights.flags = SYNTHETIC_NEGATIVE_SCALES}, "range/negative-scales");
    add_case(list, "nvfp4", (test_case){.activation = relu2}, "activation/relu2-ungated");
    add_case(list, "int4-g128", (test_case){.tp = 2, .intermediate = 640, .tokens = {1, 9}},
             "shard/tp2-of-five-groups");
    add_case(list, "int4-g32-ordered", (test_case){.tp = 2, .intermediate = 160}, "shard/tp2");
    add_case(list, "fp8-block", (test_case){.tp = 8, .intermediate = 384, .tokens = {1, 9}}, "shard/tp8-cuts-blocks");

    const test_case full = {.experts = 2, .hidden = 4096, .intermediate = 1024, .tokens = {1, 9}, .flags = CASE_LARGE};
    add_case(list, "int4-channel", full, "width/4096x1024");
    add_case(list, "int8-channel", full, "width/4096x1024");

    /* On a GPU of 132 multiprocessors, the first has tapered parts, and the second just fills one wave of warps. */
    const test_case many_long = {.experts = 112,
                                 .top_k = 28,
                                 .hidden = 32,
                                 .intermediate = 6208,
                                 .tokens = {16},
                                 .activation = relu2,
                                 .flags = CASE_LARGE};
    add_case(list, "int4-g128", many_long, "width/many-long-experts");
    const test_case wave = {
        .experts = 20, .top_k = 14, .hidden = 1280, .intermediate = 384, .tokens = {2}, .flags = CASE_LARGE};
    add_case(list, "w8a8-block", wave, "width/one-wave");
}

/* Formats named w8a8 declare FP8 inputs. Each way to scale those gets the cases in which the scales could go astray. */
static void add_fp8_inputs(case_list *list, const char *format)
{
    const uint32_t exactly = MOE_LAYER_QUANTIZE_INPUTS;
#define ADD_FP8(what, ...) ADD("fp8-inputs/" what, .hidden = 256, .intermediate = 256, __VA_ARGS__)
    ADD_FP8("required", .layer_flags = exactly, .tokens = {1, 5, 43, 150});
    ADD_FP8("kept", .layer_flags = MOE_LAYER_KEEP_INPUTS);
    ADD_FP8("bias", .layer_flags = exactly | MOE_LAYER_BIAS, .routing = ROUTING_SOME_SKIPPED, .tokens = {3, 43});
    ADD_FP8("weight-on-input", .layer_flags = exactly | MOE_LAYER_WEIGHT_ON_INPUT | MOE_LAYER_BIAS);
    ADD_FP8("ungated", .layer_flags = exactly, .activation = relu2);
    ADD_FP8("shared-fused", .layer_flags = exactly, .shared = SHARED(384, format, .flags = MOE_SHARED_GATED),
            .flags = CASE_FUSED);
    ADD_FP8("shared-apart", .layer_flags = exactly | MOE_LAYER_KEEP_SHARED_APART, .shared = SHARED(200, format, ));
    ADD_FP8("tp2", .layer_flags = exactly | MOE_LAYER_BIAS, .tp = 2);
    ADD_FP8("tp4-cuts-groups", .layer_flags = exactly, .tp = 4);
    ADD_FP8("graph", .layer_flags = exactly, .tokens = {1, 20}, .flags = CASE_REPLAY);
    ADD_FP8("nan-inputs", .layer_flags = exactly, .tokens = {4, 43}, .flags = CASE_NAN_ROWS);
    ADD_FP8("activation-past-f16", .layer_flags = exactly, .dtype = MOE_F16,
            .weights = {.inner_gain = 300, .down_gain = 0.01F});
    if (find_format(format).flags & MOE_FORMAT_STATIC_INPUT)
        ADD_FP8("scale-by-expert", .layer_flags = exactly, .weights.flags = SYNTHETIC_OWN_INPUT_SCALES);
#undef ADD_FP8
}

/* The input comes quantized from the host. Neither the tokens nor the blocks of a row fill a tile of scales. */
static void add_input_codes(case_list *list, const char *format, const char *name, moe_scale_layout layout)
{
#define ADD_CODES(what, ...)                                                                                           \
    add_case(list, format, (test_case){.layer_flags = MOE_LAYER_INPUT_CODES, .scale_layout = layout, __VA_ARGS__},     \
             "input-codes/%s-" what, name)
    ADD_CODES("plain", .hidden = 288, .tokens = {1, 7, 8, 9, 33, 127, 128, 129, 261});
    ADD_CODES("odd-sizes", .hidden = 203, .intermediate = 45, .dtype = MOE_F16, .routing = ROUTING_SOME_SKIPPED,
              .tokens = {3, 43});
    ADD_CODES("empty-experts", .experts = 33, .top_k = 3, .routing = ROUTING_LAST_EXPERTS, .tp = 2, .ep = 2,
              .weights.flags = SYNTHETIC_OWN_INPUT_SCALES);
    ADD_CODES("graph", .hidden = 160, .tokens = {1, 20}, .flags = CASE_REPLAY);
    ADD_CODES("whole-block", .router = ROUTER(), .routing = ROUTING_HIDDEN_STATES,
              .shared = SHARED(128, format, .flags = MOE_SHARED_GATED), .flags = CASE_FUSED);
    /* More rows than a GPU backend takes at once. */
    ADD_CODES("many-batches", .experts = MOE_MAX_TOP_K, .top_k = MOE_MAX_TOP_K, .hidden = 40, .intermediate = 8,
              .tokens = {2075}, .flags = CASE_LARGE);
#undef ADD_CODES
}

/* Formats named w4a4 and w4a8 multiply blocks of FP4 weights by blocks of FP4 or FP8 inputs. */
static void add_block_scaled(case_list *list, const char *format)
{
    add_rows(list, format);
    add_widths(list, format);
    if (find_format(format).input_element == MOE_FP4_E2M1) {
        add_routings(list, format);
        add_arithmetic(list, format);
        add_shared(list, format);
        add_prefill(list, format);
        add_shards(list, format);
    }
    ADD("block-inputs/declared", .flags = CASE_AS_DECLARED);
    ADD("block-inputs/kept", .flags = CASE_AS_DECLARED, .layer_flags = MOE_LAYER_KEEP_INPUTS);
    ADD("block-inputs/gpt-oss", .activation = gpt_oss, .layer_flags = MOE_LAYER_BIAS, .hidden = 160, .intermediate = 96,
        .weights.inner_gain = 5);
    ADD("block-inputs/long-prefill", .experts = 3, .hidden = 1160, .intermediate = 16, .routing = ROUTING_SOME_SKIPPED,
        .tokens = {270}, .flags = CASE_LARGE);
    ADD("block-inputs/past-f16", .dtype = MOE_F16, .weights = {.inner_gain = 300, .down_gain = 0.01F});
    if (find_format(format).flags & MOE_FORMAT_STATIC_INPUT) {
        ADD("block-inputs/scale-by-expert", .experts = 9, .top_k = 4, .weights.flags = SYNTHETIC_OWN_INPUT_SCALES);
        ADD("block-inputs/scale-by-expert-prefill", .experts = 5, .top_k = 3, .tokens = {200}, .flags = CASE_FUSED,
            .shared = SHARED(128, format, ), .weights.flags = SYNTHETIC_OWN_INPUT_SCALES);
        ADD("block-inputs/subnormal-scales", .weights = {.flags = SYNTHETIC_SUBNORMAL, .inner_gain = 0.02F});
        ADD("block-inputs/negative-scales", .weights.flags = SYNTHETIC_NEGATIVE_SCALES);
    }
    add_input_codes(list, format, "linear", MOE_SCALES_BY_ROW);
    add_input_codes(list, format, "128x4", MOE_SCALES_128X4);
    add_input_codes(list, format, "8x4", MOE_SCALES_8X4);
}

static void add_linear(case_list *list)
{
    static const uint32_t widths[] = {1, 8, 48, 64, 96, 127, 128, 129};
    for (size_t i = 0; i < 4 * MOE_COUNT_OF(widths); i++) {
        bool bias = i & 1;
        bool graph = i & 2;
        test_case entry = {.flags = CASE_LINEAR | (graph ? CASE_REPLAY : 0),
                           .layer_flags = bias ? MOE_LAYER_BIAS : 0,
                           .hidden = widths[i / 4] == 64 ? 2048 : 256,
                           .intermediate = widths[i / 4],
                           .tokens = {4, 17, 70}};
        add_case(list, "mxfp8", entry, "linear/n%u%s%s", entry.intermediate, bias ? "-bias" : "",
                 graph ? "-graph" : "");
    }
#define ADD_LINEAR(what, ...) ADD("linear/" what, .flags = CASE_LINEAR, __VA_ARGS__)
    for (size_t i = 0; i < MOE_COUNT_OF(kernel_formats); i++) {
        const char *format = kernel_formats[i];
        ADD_LINEAR("odd-sizes", .hidden = 203, .intermediate = 141, .dtype = MOE_F16, .layer_flags = MOE_LAYER_BIAS);
        /* A GPU has a kernel for 2 to 32 tokens, and writes whole strips of rows straight to the output. */
        ADD_LINEAR("few-tokens", .hidden = 1352, .intermediate = 288, .tokens = {2, 8, 9, 25, 32, 33, 150});
        ADD_LINEAR("few-tokens-f16", .hidden = 392, .intermediate = 41, .dtype = MOE_F16, .layer_flags = MOE_LAYER_BIAS,
                   .tokens = {3, 17});
    }
    const char *format = "mxfp8";
    ADD_LINEAR("rows", .intermediate = 48, .tokens = {1, 2, 3, 7, 8, 9, 15, 16, 17, 63, 64, 65, 255, 256, 257, 600});
    ADD_LINEAR("f32", .dtype = MOE_F32, .hidden = 72, .intermediate = 33);
    ADD_LINEAR("at-load", .hidden = 2048, .layer_flags = MOE_LAYER_QUANTIZE, .weights.flags = SYNTHETIC_UNQUANTIZED);
    ADD_LINEAR("invariance", .hidden = 512, .tokens = {1, 9, 140}, .layer_flags = MOE_LAYER_BATCH_INVARIANT);
    format = "w8a8-mx";
    ADD_LINEAR("inputs-declared", .intermediate = 48);
    ADD_LINEAR("inputs-required", .intermediate = 48, .layer_flags = MOE_LAYER_QUANTIZE_INPUTS);
    format = "int4-g32-ordered";
    ADD_LINEAR("activation-order", .intermediate = 48);
#undef ADD_LINEAR
}

/* Fills in what follows from the op's config. */
static void add_fused(case_list *list, const char *what, test_case entry)
{
    entry.fused.struct_size = sizeof entry.fused;
    entry.fused.scale_type = or_else(entry.fused.scale_type, MOE_F32);
    entry.fused.width = or_else(entry.fused.width, 640);
    entry.hidden = 2 * entry.fused.width;
    for (uint32_t i = 0; i < 4; i++) {
        entry.dtype = entry.fused.dtype = i & 1 ? MOE_F16 : MOE_BF16;
        entry.fused.group_size = i & 2 ? 128 : 64;
        add_case(list, moe_dtype_name(entry.dtype), entry, "silu-quantize/%s-g%u", what, entry.fused.group_size);
    }
}

static void add_silu_quantize(case_list *list)
{
#define ADD_FUSED(what, ...) add_fused(list, what, (test_case){__VA_ARGS__})
#define PACKED .scale_type = MOE_E8M0, .scale_layout = MOE_SCALES_PACKED
    ADD_FUSED("by-row", .tokens = {1, 2, 3, 4, 5, 16, 43}, .flags = CASE_NO_TOKENS);
    ADD_FUSED("by-row-e8m0", .fused.scale_type = MOE_E8M0);
    ADD_FUSED("transposed", .fused.scale_layout = MOE_SCALES_TRANSPOSED);
    ADD_FUSED("transposed-e8m0", .fused = {.scale_type = MOE_E8M0, .scale_layout = MOE_SCALES_TRANSPOSED});
    ADD_FUSED("padded-powers-of-two", .tokens = {1, 4, 6, 43},
              .fused = {.flags = MOE_SILU_POWER_OF_TWO_SCALES, .scale_layout = MOE_SCALES_TRANSPOSED_PADDED});
    ADD_FUSED("packed", .fused = {PACKED}, .tokens = {1, 4, 6, 43});
    ADD_FUSED("bound", .fused.max_scale = 0.01F);
    ADD_FUSED("bound-packed", .fused = {PACKED, .max_scale = 0.01F});
    ADD_FUSED("short-group", .fused.width = 200);
    ADD_FUSED("odd-width", .fused = {PACKED, .width = 203});
    ADD_FUSED("wide", .fused.width = 14336, .tokens = {3});
    ADD_FUSED("graph", .fused = {PACKED}, .tokens = {1, 18}, .flags = CASE_REPLAY);
    ADD_FUSED("nan-inputs", .tokens = {4, 43}, .flags = CASE_NAN_ROWS);
    ADD_FUSED("every-gate", .fused.width = 1, .tokens = {UINT16_MAX + 1}, .flags = CASE_EVERY_GATE | CASE_LARGE);
#undef PACKED
#undef ADD_FUSED
}

static void add_all(case_list *list)
{
    add_formats(list);
    add_mixtures(list);
    size_t first = list->count;
    for (size_t i = 0; i < MOE_COUNT_OF(kernel_formats); i++) {
        add_rows(list, kernel_formats[i]);
        add_widths(list, kernel_formats[i]);
    }
    for (size_t i = 0; i < MOE_COUNT_OF(feature_formats); i++) {
        add_routings(list, feature_formats[i]);
        add_arithmetic(list, feature_formats[i]);
        add_shared(list, feature_formats[i]);
        add_prefill(list, feature_formats[i]);
        add_routers(list, feature_formats[i]);
        add_shards(list, feature_formats[i]);
    }
    allow_any_format(list, first, "mxfp4");
    for (size_t i = 0; i < num_case_formats; i++) {
        if (case_formats[i].format.element == MOE_FP8_E4M3 && case_formats[i].format.input_element)
            add_fp8_inputs(list, case_formats[i].name);
    }
    for (size_t i = 0; i < MOE_COUNT_OF(block_scaled_formats); i++)
        add_block_scaled(list, block_scaled_formats[i]);
    add_block_cases(list);
    add_hazards(list);
    add_linear(list);
    add_silu_quantize(list);
    first = list->count;
    add_engine_cases(list);
    add_family_layers(list);
    allow_any_format(list, first, "mxfp4");
}

case_list conformance_cases(const char *const *globs, size_t num_globs, bool only_small)
{
    case_list counted = {0};
    add_all(&counted);
    case_list list = {.cases = allocate(counted.count, sizeof *list.cases)};
    add_all(&list);
    list.count = 0;
    for (size_t i = 0; i < counted.count; i++) {
        bool matches = num_globs == 0;
        for (size_t glob = 0; glob < num_globs; glob++)
            matches |= fnmatch(globs[glob], list.cases[i].name, 0) == 0;
        if (matches && !(only_small && list.cases[i].flags & CASE_LARGE))
            list.cases[list.count++] = list.cases[i];
    }
    return list;
}
