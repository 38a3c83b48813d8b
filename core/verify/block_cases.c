/* Their groups are "blocks" and "low-bit". A matrix of a block type has whole blocks, so they have sizes of their own.
 */
#include "block_cases.h"

#include "base/blocks.h"
#include "case_list.h"

#include <stdio.h>

#define BLOCK_NAME(name, text, ...) (text),
static const char *const block_types[] = {MOE_EACH_BLOCK_TYPE(BLOCK_NAME)};

static const storage plain = {.name = "plain"};
static const storage stacked = {.name = "stacked", .flags = STORAGE_STACKED | STORAGE_UNALIGNED};

#define ONE_BLOCK .hidden = 256, .intermediate = 256
#define BIASED .layer_flags = MOE_LAYER_BIAS

static void add_type(case_list *list, const char *format)
{
    const moe_format type = find_format(format), global = {.element = type.element, .flags = MOE_FORMAT_GLOBAL_SCALE};
    const uint32_t block = moe_dtype_block_cols(type.element);
    ADD("blocks/bf16", .dtype = MOE_BF16, .experts = 3, .hidden = 512, .intermediate = 256, .tokens = {1, 5, 27});
    ADD("blocks/f16", .dtype = MOE_F16, .experts = 3, .hidden = 256, .intermediate = 512, .tokens = {1, 5, 27});
    ADD("blocks/f32", .dtype = MOE_F32, .experts = 2, ONE_BLOCK, .tokens = {1, 9});
    ADD("blocks/prefill", .experts = 2, .hidden = 256, .intermediate = 256, .tokens = {60, 150}, .flags = CASE_LARGE);
    ADD("blocks/linear-odd-rows", .hidden = 3 * block, .intermediate = 141, .flags = CASE_LINEAR, BIASED);
    ADD("blocks/global-scale-on-device", .experts = 2, .hidden = block, .intermediate = block, .tokens = {2, 20},
        .format = {global, global, global}, .storage = &stacked);
    if (block < MOE_MAX_BLOCK_COLS)
        ADD("blocks/odd-sizes", .experts = 3, .hidden = 5 * block, .intermediate = 3 * block, .tokens = {2, 27},
            BIASED);
}

/* As in the usual mixes, where down is finer, or has small blocks because its rows are short. */
static void add_mixtures(case_list *list)
{
    const char *format = "several";
    ADD("blocks/q4_k_m", .format = mixed_formats("q4_k", "q4_k", "q6_k"), ONE_BLOCK, .tokens = {1, 5, 43, 100});
    ADD("blocks/short-down", .format = mixed_formats("q4_k", "q4_k", "q5_0"), .hidden = 256, .intermediate = 160);
    ADD("blocks/three-types", .format = mixed_formats("iq2_xs", "q3_k", "iq4_nl"), .hidden = 256, .intermediate = 96);
    ADD("blocks/two-books", .format = mixed_formats("iq1_m", "iq1_m", "iq3_xxs"), ONE_BLOCK, .dtype = MOE_F16);
    ADD("blocks/float-down", .format = mixed_formats("q5_k", "q5_k", "f16"), .hidden = 256, .intermediate = 45);
    ADD("blocks/float-up", .format = mixed_formats("f32", "f32", "q8_0"), .hidden = 75, .intermediate = 64);
    ADD("blocks/by-expert", .format = same_formats("q4_0"), .odd_format = same_formats("int4-g32"));
    ADD("blocks/shared-apart", .format = same_formats("q4_k"), ONE_BLOCK, .shared = SHARED(96, "q8_0", ));
    ADD("blocks/router", .format = same_formats("q4_0"), .experts = 9, .routing = ROUTING_HIDDEN_STATES,
        .router = MOE_INIT(moe_router, .format = find_format("q8_0")));
    ADD("blocks/latent", .format = same_formats("q5_1"),
        .latent = MOE_INIT(moe_latent, .size = 64, .in = find_format("q8_0"), .out = find_format("iq4_nl")));
}

/* `width` is whole blocks. */
static void add_features(case_list *list, const char *group, const char *format, uint32_t width)
{
#define ADD_FEATURE(what, ...) add_case(list, format, (test_case){__VA_ARGS__}, "%s/" what, group)
#define SIZED .hidden = width, .intermediate = width
    ADD_FEATURE("rows-1-to-33", .experts = 2, SIZED, .tokens = {1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 25, 32, 33});
    ADD_FEATURE("rows-47-to-289", .experts = 2, SIZED, .tokens = {47, 49, 64, 65, 97, 129, 145, 289},
                .flags = CASE_LARGE);
    ADD_FEATURE("long-rows", .experts = 2, .hidden = 2304, .intermediate = width, .tokens = {1, 4, 17},
                .flags = CASE_LARGE);
    ADD_FEATURE("skipped-ids-graph", .experts = 6, .top_k = 3, SIZED, .routing = ROUTING_SOME_SKIPPED,
                .tokens = {3, 30}, .flags = CASE_REPLAY | CASE_IN_PLACE);
    ADD_FEATURE("nan-inputs", SIZED, .tokens = {4, 20}, .flags = CASE_NAN_ROWS);
    ADD_FEATURE("gpt-oss", SIZED, BIASED, .activation = {.alpha = 1.702F, .limit = 7, .up_offset = 1},
                .weights = {.inner_gain = 5, .down_gain = 0.1F});
    ADD_FEATURE("gelu-weight-on-input", SIZED, .activation.function = MOE_GELU,
                .layer_flags = MOE_LAYER_WEIGHT_ON_INPUT);
    ADD_FEATURE("ungated", SIZED, .activation = {.function = MOE_RELU2, .flags = MOE_ACTIVATION_UNGATED});
    ADD_FEATURE("batch-invariant", SIZED, .tokens = {1, 9, 40}, .layer_flags = MOE_LAYER_BATCH_INVARIANT);
    ADD_FEATURE("shared-padded", .experts = 2, .hidden = width, .intermediate = 2 * width, .tokens = {1, 20},
                .flags = CASE_FUSED, .shared = SHARED(3 * width, format, .flags = MOE_SHARED_GATED), .storage = &plain);
    ADD_FEATURE("tp2-ep2", .tp = 2, .ep = 2, .hidden = width, .intermediate = 3 * width, .tokens = {2, 20}, BIASED);
    ADD_FEATURE("tp4-narrow", .tp = 4, .experts = 2, SIZED, .tokens = {2, 20}, .storage = &plain);
    ADD_FEATURE("mutable", .ep = 2, SIZED, .tokens = {2, 20},
                .updates = UPDATE_EXPERTS | UPDATE_SLOTS | UPDATE_AFTER_SLEEP);
#undef SIZED
#undef ADD_FEATURE
}

static void add_low_bits(case_list *list, uint32_t bits)
{
    static const storage gptq = {"gptq", STORAGE_TRANSPOSED | STORAGE_ZEROS_MINUS_ONE, MOE_PACK_COLS_32_DENSE,
                                 MOE_PACK_ROWS_32_DENSE};
    static const storage words = {"words", STORAGE_STACKED | STORAGE_UNALIGNED, MOE_PACK_COLS_32, MOE_PACK_ROWS_32};
    static const storage wide = {.name = "wide", .flags = STORAGE_SIGNED | STORAGE_WIDE};
    static const char *const variants[] = {"g16-asym", "g32", "g64-asym-ordered", "g128-f16-scales", "channel"};
    char format[32];
    for (size_t i = 0; i < MOE_COUNT_OF(variants); i++) {
        (void)snprintf(format, sizeof format, "int%u-%s", bits, variants[i]);
        ADD("low-bit/bf16", .dtype = MOE_BF16, .experts = 3, .hidden = 384, .intermediate = 256, .tokens = {1, 5, 27});
        ADD("low-bit/f16-odd-sizes", .dtype = MOE_F16, .experts = 3, .hidden = 203, .intermediate = 141,
            .tokens = {2, 27});
    }
    (void)snprintf(format, sizeof format, "int%u-g16-asym", bits);
    ADD("low-bit/f32", .dtype = MOE_F32, .tokens = {1, 9});
    ADD("low-bit/prefill", .experts = 2, .hidden = 288, .intermediate = 136, .tokens = {60, 150}, .flags = CASE_LARGE);
    ADD("low-bit/linear", .flags = CASE_LINEAR, .hidden = 200, .intermediate = 141, BIASED);
    ADD("low-bit/quantized-at-load", .layer_flags = MOE_LAYER_QUANTIZE, .weights.flags = SYNTHETIC_UNQUANTIZED);
    const storage *const layouts[] = {&gptq, &words, &wide};
    for (size_t i = 0; i < MOE_COUNT_OF(layouts); i++) {
        const test_case entry = {
            .experts = 2, .tp = 2, .hidden = 203, .intermediate = 141, .tokens = {2, 20}, .storage = layouts[i]};
        add_case(list, format, entry, "low-bit/%s-tp2", layouts[i]->name);
    }
}

void add_block_cases(case_list *list)
{
    for (size_t i = 0; i < MOE_COUNT_OF(block_types); i++)
        add_type(list, block_types[i]);
    add_mixtures(list);
    add_features(list, "blocks", "q4_k", 256);
    add_features(list, "blocks", "iq2_xs", 256);
    add_features(list, "blocks", "q5_0", 96);
    add_features(list, "low-bit", "int3-g32", 96);
    for (uint32_t bits = 2; bits <= 6; bits++) {
        if (bits != 4)
            add_low_bits(list, bits);
    }
}
