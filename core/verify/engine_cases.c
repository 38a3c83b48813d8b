#include "engine_cases.h"

#include "case_list.h"

/* Every backend takes one of these, and takes the second format beside it as another bank. */
static const struct {
    const char *name;
    const char *other;
} bank_formats[] = {
    {"int4-g32", "int8-channel"}, {"mxfp4", "bf16"}, {"w8a8-block", "w8a8-channel"}, {"w4a4-nv", "w4a4-mx"}};

/* One of each way in which a backend may pack scales, zero points and column orders. */
static const char *const packed_formats[] = {"int4-g128",
                                             "int4-g16-asym",
                                             "int4-channel-asym",
                                             "int4-g32-ordered",
                                             "int4-g128-f16-scales",
                                             "int4-g32-f32-scales",
                                             "int8-channel",
                                             "int8-g32-asym",
                                             "int8-g64-ordered",
                                             "fp8-tensor",
                                             "fp8-channel",
                                             "fp8-block",
                                             "mxfp8",
                                             "w8a8-block-e8m0",
                                             "w8a8-channel",
                                             "w8a8-static",
                                             "nvfp4",
                                             "w4a4-mx",
                                             "w4a8-mx",
                                             "bf16",
                                             "f16",
                                             "f32"};

static const storage plain = {.name = "plain"};
static const storage words = {"words", 0, MOE_PACK_COLS_32, MOE_PACK_ROWS_32}; /* compressed-tensors */
static const storage gptq = {"gptq", STORAGE_TRANSPOSED | STORAGE_ZEROS_MINUS_ONE, MOE_PACK_COLS_32, MOE_PACK_ROWS_32};
static const storage awq = {"awq", STORAGE_TRANSPOSED, MOE_PACK_ROWS_32_AWQ, MOE_PACK_ROWS_32_AWQ};
static const storage stacked = {.name = "stacked", .flags = STORAGE_STACKED};
static const storage transposed = {.name = "transposed-stacked", .flags = STORAGE_TRANSPOSED | STORAGE_STACKED};
static const storage interleaved = {.name = "interleaved", .flags = STORAGE_INTERLEAVED};
static const storage unaligned = {"unaligned", STORAGE_UNALIGNED, MOE_PACK_COLS_32, MOE_PACK_ROWS_32};
static const storage partly = {.name = "partly-on-host", .flags = STORAGE_PARTLY_ON_HOST};
static const storage stacked_awq = {"awq-stacked", STORAGE_TRANSPOSED | STORAGE_STACKED, MOE_PACK_ROWS_32_AWQ,
                                    MOE_PACK_ROWS_32_AWQ};
static const storage awq_columns = {"awq-columns", 0, MOE_PACK_COLS_32_AWQ, MOE_PACK_COLS_32_AWQ};
static const storage signed_nibbles = {.name = "signed", .flags = STORAGE_SIGNED};
static const storage wide = {.name = "wide", .flags = STORAGE_SIGNED | STORAGE_WIDE};

/* One count for the matrix-vector kernels and one for the tiled ones. */
#define FEW_AND_MORE .tokens = {2, 40}
#define OWN_SCALES .weights.flags = SYNTHETIC_OWN_INPUT_SCALES
#define WHOLE_BLOCK                                                                                                    \
    .router = ROUTER(.scoring = MOE_SCORE_SIGMOID, .flags = MOE_ROUTER_LOGIT_BIAS | MOE_ROUTER_CHOICE_BIAS),           \
    .routing = ROUTING_HIDDEN_STATES

static moe_latent latent_of(const char *format)
{
    return MOE_INIT(moe_latent, .flags = MOE_LATENT_BIAS, .size = 64, .in = find_format(format),
                    .out = find_format(format));
}

static void add_mutable(case_list *list, const char *format, const char *other)
{
    const uint32_t weights = UPDATE_EXPERTS | UPDATE_WEIGHTS;
#define ADD_MUTABLE(what, changes, ...)                                                                                \
    ADD("mutable/" what, .updates = (changes), FEW_AND_MORE, OWN_SCALES, __VA_ARGS__)
    ADD_MUTABLE("weights", weights, .hidden = 256, .intermediate = 256, .layer_flags = MOE_LAYER_BIAS);
    ADD_MUTABLE("odd-sizes", weights, .hidden = 203, .intermediate = 45, .dtype = MOE_F16);
    ADD_MUTABLE("ungated", weights, .activation.flags = MOE_ACTIVATION_UNGATED);
    ADD_MUTABLE("whole-block", weights | UPDATE_ROUTER, WHOLE_BLOCK, .flags = CASE_FUSED,
                .shared = SHARED(96, format, .flags = MOE_SHARED_GATED));
    ADD_MUTABLE("shared-apart", weights | UPDATE_ROUTER, .layer_flags = MOE_LAYER_KEEP_SHARED_APART,
                .shared = SHARED(96, format, .flags = MOE_SHARED_GATED));
    ADD_MUTABLE("after-sleep", UPDATE_AFTER_SLEEP, .num_ids = 6, WHOLE_BLOCK, .hidden = 203, .intermediate = 45,
                .flags = CASE_FUSED, .shared = SHARED(96, format, .flags = MOE_SHARED_GATED));
    ADD_MUTABLE("tp2", weights, .tp = 2, .intermediate = 96, .layer_flags = MOE_LAYER_BIAS);
    ADD_MUTABLE("two-banks", weights | UPDATE_MAP, .num_ids = 6, .odd_format = same_formats(other));
    ADD_MUTABLE("map", UPDATE_MAP | UPDATE_EXPERTS, .num_ids = 4, .routing = ROUTING_SOME_SKIPPED);
    ADD_MUTABLE("map-ep2-router", UPDATE_MAP | UPDATE_EXPERTS | UPDATE_ROUTER, .num_ids = 7, .top_k = 3, .ep = 2,
                WHOLE_BLOCK);
    ADD_MUTABLE("map-fewer-experts-than-top-k", UPDATE_MAP, .num_ids = 8, .experts = 2, .top_k = 6);
    ADD_MUTABLE("map-fewer-ids-than-experts", UPDATE_MAP, .num_ids = 3, .experts = 6, .flags = CASE_FUSED,
                .shared = SHARED(64, format, ));
    ADD_MUTABLE("copied-slots", UPDATE_SLOTS | UPDATE_EXPERTS, .ep = 2, .layer_flags = MOE_LAYER_BIAS);
    ADD_MUTABLE("copied-slots-tp2-shared", UPDATE_SLOTS, .tp = 2, .ep = 2, .flags = CASE_FUSED,
                .shared = SHARED(96, format, ));
    ADD_MUTABLE("bad-input", UPDATE_BAD_INPUT | UPDATE_WEIGHTS, .num_ids = 4, WHOLE_BLOCK,
                .layer_flags = MOE_LAYER_KEEP_SHARED_APART, .shared = SHARED(64, format, ));
    ADD_MUTABLE("bad-input-tp2-two-banks", UPDATE_BAD_INPUT, .tp = 2, .odd_format = same_formats(other));
    ADD_MUTABLE("immutable", UPDATE_IMMUTABLE, WHOLE_BLOCK);
    ADD("mutable/prefill", .updates = UPDATE_MAP | UPDATE_EXPERTS, .num_ids = 8, .experts = 2, .top_k = 4,
        .tokens = {300}, .flags = CASE_LARGE);
}

static void add_other_mutable(case_list *list)
{
    for (size_t i = 0; i < MOE_COUNT_OF(packed_formats); i++) {
        const char *format = packed_formats[i];
        ADD_MUTABLE("format", UPDATE_EXPERTS | UPDATE_SLOTS | UPDATE_AFTER_SLEEP, .ep = 2, .hidden = 160,
                    .intermediate = 136);
    }
    static const char *const linear_formats[] = {"int4-g32-ordered", "mxfp4", "mxfp8", "bf16"};
    for (size_t i = 0; i < MOE_COUNT_OF(linear_formats); i++) {
        const char *format = linear_formats[i];
        ADD_MUTABLE("linear", UPDATE_BAD_INPUT | UPDATE_WEIGHTS | UPDATE_AFTER_SLEEP, .flags = CASE_LINEAR,
                    .intermediate = 141, .layer_flags = MOE_LAYER_BIAS);
        ADD_MUTABLE("latent", UPDATE_EXPERTS | UPDATE_WEIGHTS, .latent = latent_of(format));
        ADD("on-device/linear", .storage = &transposed, .flags = CASE_LINEAR, .intermediate = 141, FEW_AND_MORE,
            .layer_flags = MOE_LAYER_BIAS, .updates = UPDATE_WEIGHTS);
        ADD("mutable/quantized-at-load", .updates = UPDATE_EXPERTS, FEW_AND_MORE, .layer_flags = MOE_LAYER_QUANTIZE,
            .weights.flags = SYNTHETIC_UNQUANTIZED);
    }
    const char *format = "int4-g32-ordered";
    ADD_MUTABLE("bad-input", UPDATE_BAD_INPUT, .tp = 2);
    format = "int4-g32";
    ADD_MUTABLE("quantized-router", UPDATE_ROUTER | UPDATE_BAD_INPUT, .routing = ROUTING_HIDDEN_STATES,
                .router = MOE_INIT(moe_router, .format = find_format("int8-channel")));
#undef ADD_MUTABLE
}

static void add_stored(case_list *list, const char *format, const storage *layout, const char *what, test_case entry)
{
    entry.storage = layout;
    entry.experts = or_else(entry.experts, 2);
    entry.hidden = or_else(entry.hidden, 256);
    entry.intermediate = or_else(entry.intermediate, 128);
    entry.tokens[0] = 2;
    entry.tokens[1] = 20;
    entry.weights.flags |= SYNTHETIC_OWN_INPUT_SCALES;
    add_case(list, format, entry, "on-device/%s%s", layout->name, what);
}

#define ADD_STORED(layout, what, ...) add_stored(list, format, layout, what, (test_case){__VA_ARGS__})
#define ODD_SIZES .hidden = 203, .intermediate = 141, .layer_flags = MOE_LAYER_BIAS

static void add_on_device(case_list *list, const char *format, const char *other)
{
    ADD_STORED(&plain, "", .experts = 5);
    ADD_STORED(&stacked, "-bias", .layer_flags = MOE_LAYER_BIAS, .intermediate = 192);
    ADD_STORED(&transposed, "", .dtype = MOE_F16);
    ADD_STORED(&interleaved, "-bias", .layer_flags = MOE_LAYER_BIAS);
    ADD_STORED(&unaligned, "-odd-sizes", ODD_SIZES);
    ADD_STORED(&wide, "", .layer_flags = MOE_LAYER_BIAS);
    ADD_STORED(&partly, "", .hidden = 128);
    ADD_STORED(&plain, "-ungated", .activation.flags = MOE_ACTIVATION_UNGATED);
    ADD_STORED(&words, "-tp4-cuts-groups", .tp = 4, .hidden = 128, .intermediate = 64, .layer_flags = MOE_LAYER_BIAS);
    ADD_STORED(&stacked, "-tp2-ep2", .tp = 2, .ep = 2, .hidden = 128, .intermediate = 384);
    ADD_STORED(&words, "-whole-block-padded", .experts = 3, .hidden = 128, WHOLE_BLOCK, .flags = CASE_FUSED,
               .layer_flags = MOE_LAYER_BIAS,
               .shared = SHARED(200, format, .flags = MOE_SHARED_GATED | MOE_SHARED_BIAS));
    ADD_STORED(&plain, "-two-banks", .experts = 3, .hidden = 128, .odd_format = same_formats(other));
    ADD_STORED(&stacked, "-updates", .hidden = 128, .experts = 4, WHOLE_BLOCK,
               .updates = UPDATE_EXPERTS | UPDATE_ROUTER | UPDATE_AFTER_SLEEP);
    ADD_STORED(&plain, "-bad-input", .hidden = 128, .intermediate = 64, .updates = UPDATE_BAD_INPUT);
}

static void add_other_on_device(case_list *list)
{
    for (size_t i = 0; i < MOE_COUNT_OF(packed_formats); i++) {
        const char *format = packed_formats[i];
        ADD_STORED(&plain, "-odd-sizes", ODD_SIZES);
    }
    static const char *const integer_formats[] = {"int4-g32-asym", "int4-g128-asym-ordered", "int8-g64-asym"};
    static const storage *const layouts[] = {&words, &gptq, &awq, &stacked_awq, &awq_columns, &signed_nibbles, &wide};
    for (size_t i = 0; i < MOE_COUNT_OF(integer_formats); i++) {
        const char *format = integer_formats[i];
        for (size_t layout = 0; layout < MOE_COUNT_OF(layouts); layout++)
            ADD_STORED(layouts[layout], "", .intermediate = 132);
        ADD_STORED(&gptq, "-tp4-cuts-groups", .tp = 4, .hidden = 128, .intermediate = 192);
        ADD_STORED(&awq, "-shared-padded", .hidden = 128, .flags = CASE_FUSED, .shared = SHARED(200, format, ));
    }
    const char *format = "int4-g32-ordered";
    ADD_STORED(&gptq, "-bad-input", .hidden = 128, .intermediate = 64, .updates = UPDATE_BAD_INPUT);
    ADD_STORED(&gptq, "-same-order", .weights.flags = SYNTHETIC_SAME_MAPS);
    format = "int4-g32";
    ADD_STORED(&stacked, "-quantized-at-load", .layer_flags = MOE_LAYER_QUANTIZE,
               .weights.flags = SYNTHETIC_UNQUANTIZED);
    ADD_STORED(&plain, "-negative-scales", .weights.flags = SYNTHETIC_NEGATIVE_SCALES);
    ADD_STORED(&plain, "-latent", .hidden = 128, .latent = latent_of("bf16"));
    format = "bf16";
    ADD_STORED(&transposed, "", .layer_flags = MOE_LAYER_BIAS);
    ADD_STORED(&unaligned, "", .hidden = 128);
}

static void add_in_place(case_list *list, const char *format, const char *other)
{
#define ADD_IN_PLACE(what, more_flags, ...) ADD("in-place/" what, .flags = CASE_IN_PLACE | (more_flags), __VA_ARGS__)
    ADD_IN_PLACE("one-bank", 0, .hidden = 384, .tokens = {1, 2, 5, 43});
    ADD_IN_PLACE("skipped-ids", 0, .routing = ROUTING_SOME_SKIPPED, .hidden = 203, .dtype = MOE_F16, .tokens = {3, 43});
    ADD_IN_PLACE("top-1", 0, .top_k = 1, .hidden = 384);
    ADD_IN_PLACE("two-banks", 0, .odd_format = same_formats(other));
    ADD_IN_PLACE("whole-block", CASE_FUSED, WHOLE_BLOCK, .shared = SHARED(128, format, .flags = MOE_SHARED_GATED));
    ADD_IN_PLACE("shared-apart", 0, .layer_flags = MOE_LAYER_KEEP_SHARED_APART, .shared = SHARED(96, format, ));
    ADD_IN_PLACE("latent", 0, .latent = latent_of("bf16"), .shared = SHARED(96, format, ));
    ADD_IN_PLACE("graph", CASE_REPLAY, .odd_format = same_formats(other), .tokens = {1, 20});
    ADD_IN_PLACE("prefill", CASE_LARGE, .hidden = 384, .tokens = {150, 600});
    ADD_IN_PLACE("prefill-shared-apart", CASE_LARGE, .layer_flags = MOE_LAYER_KEEP_SHARED_APART,
                 .shared = SHARED(96, format, ), .tokens = {600});
    /* More rows than a GPU backend takes at once. */
    ADD_IN_PLACE("many-batches", CASE_LARGE, .experts = MOE_MAX_TOP_K, .top_k = MOE_MAX_TOP_K, .hidden = 40,
                 .intermediate = 8, .tokens = {2075});
#undef ADD_IN_PLACE
}

/* Neither the tokens nor the groups of a row are a multiple of 4. In a narrow expert, one large activation at a tie
 * between two FP8 codes can move a whole row by more than it is allowed. */
static void add_fp8_codes(case_list *list, const char *format, const char *name, moe_scale_layout layout)
{
#define ADD_CODES(what, more_flags, ...)                                                                               \
    add_case(list, format,                                                                                             \
             (test_case){.layer_flags = MOE_LAYER_INPUT_CODES | (more_flags), .scale_layout = layout, __VA_ARGS__},    \
             "input-codes/%s-" what, name)
    ADD_CODES("plain", 0, .hidden = 640, .intermediate = 320, .tokens = {1, 2, 7, 8, 9, 33, 129});
    ADD_CODES("odd-sizes", MOE_LAYER_QUANTIZE_INPUTS, .hidden = 203, .intermediate = 45, .dtype = MOE_F16,
              .routing = ROUTING_SOME_SKIPPED, .tokens = {3, 43});
    ADD_CODES("tp2-ep2", MOE_LAYER_WEIGHT_ON_INPUT, .hidden = 256, .tp = 2, .ep = 2, .tokens = {3, 43});
    ADD_CODES("graph", 0, .hidden = 256, .tokens = {1, 21}, .flags = CASE_REPLAY);
    ADD_CODES("whole-block-in-place", 0, .hidden = 256, WHOLE_BLOCK, .flags = CASE_FUSED | CASE_IN_PLACE,
              .shared = SHARED(128, format, .flags = MOE_SHARED_GATED));
    ADD_CODES("mutable", 0, .hidden = 256, .intermediate = 320, .num_ids = 6, .updates = UPDATE_EXPERTS,
              .tokens = {3, 43});
    if (layout == MOE_SCALES_TRANSPOSED || layout == MOE_SCALES_PACKED)
        ADD_CODES("many-batches", 0, .experts = MOE_MAX_TOP_K, .top_k = MOE_MAX_TOP_K, .hidden = 136, .intermediate = 8,
                  .tokens = {2075}, .flags = CASE_LARGE);
#undef ADD_CODES
}

static void add_workspaces(case_list *list, const char *format)
{
    ADD("workspace/router", .flags = CASE_WORKSPACES, .experts = 24, .top_k = 3, .hidden = 256, .intermediate = 32,
        .router = ROUTER(), .routing = ROUTING_HIDDEN_STATES, .tokens = {1, 4, 17});
    ADD("workspace/router-1-to-32", .flags = CASE_WORKSPACES | CASE_FUSED | CASE_LARGE, .experts = 128, .top_k = 4,
        .hidden = 2048, .intermediate = 16, WHOLE_BLOCK, .shared = SHARED(16, format, .flags = MOE_SHARED_GATED),
        .tokens = {1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 32});
    ADD("workspace/given-ids", .flags = CASE_WORKSPACES | CASE_LARGE, .routing = ROUTING_SOME_SKIPPED, .hidden = 1024,
        .tokens = {1, 8, 33, 100});
}

void add_engine_cases(case_list *list)
{
    for (size_t i = 0; i < MOE_COUNT_OF(bank_formats); i++) {
        add_mutable(list, bank_formats[i].name, bank_formats[i].other);
        add_on_device(list, bank_formats[i].name, bank_formats[i].other);
        add_in_place(list, bank_formats[i].name, bank_formats[i].other);
        add_workspaces(list, bank_formats[i].name);
    }
    add_other_mutable(list);
    add_other_on_device(list);
    add_fp8_codes(list, "w8a8-block", "by-row", MOE_SCALES_BY_ROW);
    add_fp8_codes(list, "w8a8-block", "transposed", MOE_SCALES_TRANSPOSED);
    add_fp8_codes(list, "w8a8-block", "padded", MOE_SCALES_TRANSPOSED_PADDED);
    add_fp8_codes(list, "w8a8-block-e8m0", "padded", MOE_SCALES_TRANSPOSED_PADDED);
    add_fp8_codes(list, "w8a8-block-e8m0", "packed", MOE_SCALES_PACKED);
}
