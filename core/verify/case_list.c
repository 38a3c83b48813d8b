#include "case_list.h"

#include "base/block_inputs.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define BLOCKS(type, scale, rows, cols, ...)                                                                           \
    {                                                                                                                  \
        .element = (type), .scale_type = (scale), .block_rows = (rows), .block_cols = (cols), __VA_ARGS__              \
    }
#define INT4(cols, ...) BLOCKS(MOE_INT4, MOE_BF16, 1, cols, __VA_ARGS__)
#define INT8(cols, ...) BLOCKS(MOE_INT8, MOE_BF16, 1, cols, __VA_ARGS__)
#define FP8_INPUTS(scale, rows, cols)                                                                                  \
    .input_element = MOE_FP8_E4M3, .input_scale_type = (scale), .input_block_rows = (rows), .input_block_cols = (cols)
#define MXFP4(...) BLOCKS(MOE_FP4_E2M1, MOE_E8M0, 1, 32, __VA_ARGS__)
#define NVFP4(more_flags, ...)                                                                                         \
    BLOCKS(MOE_FP4_E2M1, MOE_FP8_E4M3, 1, 16, .flags = MOE_FORMAT_GLOBAL_SCALE | (more_flags), __VA_ARGS__)
#define FP4_INPUTS(scale, cols)                                                                                        \
    .input_element = MOE_FP4_E2M1, .input_scale_type = (scale), .input_block_rows = 1, .input_block_cols = (cols)
#define ASYMMETRIC MOE_FORMAT_ZERO_POINTS
#define ORDERED MOE_FORMAT_GROUP_MAP

const case_format case_formats[] = {
    {"int4-g16", INT4(16, )},
    {"int4-g32", INT4(32, )},
    {"int4-g64", INT4(64, )},
    {"int4-g128", INT4(128, )},
    {"int4-channel", INT4(MOE_WHOLE, )},
    {"int4-g16-asym", INT4(16, .flags = ASYMMETRIC)},
    {"int4-g32-asym", INT4(32, .flags = ASYMMETRIC)},
    {"int4-g64-asym", INT4(64, .flags = ASYMMETRIC)},
    {"int4-g128-asym", INT4(128, .flags = ASYMMETRIC)},
    {"int4-channel-asym", INT4(MOE_WHOLE, .flags = ASYMMETRIC)},
    {"int4-g32-ordered", INT4(32, .flags = ORDERED)},
    {"int4-g128-asym-ordered", INT4(128, .flags = ASYMMETRIC | ORDERED)},
    {"int4-g128-f16-scales", BLOCKS(MOE_INT4, MOE_F16, 1, 128, .flags = ASYMMETRIC)},
    {"int4-g32-f32-scales", BLOCKS(MOE_INT4, MOE_F32, 1, 32, )},
    {"int4-g256", INT4(256, )},
    {"int8-g16", INT8(16, )},
    {"int8-g32", INT8(32, )},
    {"int8-g64", INT8(64, )},
    {"int8-g128", INT8(128, )},
    {"int8-channel", INT8(MOE_WHOLE, )},
    {"int8-g16-asym", INT8(16, .flags = ASYMMETRIC)},
    {"int8-g32-asym", INT8(32, .flags = ASYMMETRIC)},
    {"int8-g64-asym", INT8(64, .flags = ASYMMETRIC)},
    {"int8-g128-asym", INT8(128, .flags = ASYMMETRIC)},
    {"int8-channel-asym", INT8(MOE_WHOLE, .flags = ASYMMETRIC)},
    {"int8-g64-ordered", INT8(64, .flags = ORDERED)},
    {"int8-tensor", BLOCKS(MOE_INT8, MOE_F32, MOE_WHOLE, MOE_WHOLE, )},
    {"fp8-tensor", BLOCKS(MOE_FP8_E4M3, MOE_F32, MOE_WHOLE, MOE_WHOLE, )},
    {"fp8-channel", BLOCKS(MOE_FP8_E4M3, MOE_BF16, 1, MOE_WHOLE, )},
    {"fp8-block", BLOCKS(MOE_FP8_E4M3, MOE_F32, 128, 128, )},
    {"fp8-block-e8m0", BLOCKS(MOE_FP8_E4M3, MOE_E8M0, 128, 128, )},
    {"mxfp8", BLOCKS(MOE_FP8_E4M3, MOE_E8M0, 1, 32, )},
    {"w8a8-block", BLOCKS(MOE_FP8_E4M3, MOE_F32, 128, 128, FP8_INPUTS(MOE_F32, 1, 128))},
    {"w8a8-block-a64", BLOCKS(MOE_FP8_E4M3, MOE_F32, 128, 128, FP8_INPUTS(MOE_F32, 1, 64))},
    {"w8a8-block-e8m0", BLOCKS(MOE_FP8_E4M3, MOE_E8M0, 128, 128, FP8_INPUTS(MOE_E8M0, 1, 128))},
    {"w8a8-block-e8m0-a64", BLOCKS(MOE_FP8_E4M3, MOE_E8M0, 128, 128, FP8_INPUTS(MOE_E8M0, 1, 64))},
    {"w8a8-channel", BLOCKS(MOE_FP8_E4M3, MOE_BF16, 1, MOE_WHOLE, FP8_INPUTS(MOE_F32, 1, MOE_WHOLE))},
    {"w8a8-tensor", BLOCKS(MOE_FP8_E4M3, MOE_F32, MOE_WHOLE, MOE_WHOLE, FP8_INPUTS(MOE_F32, MOE_WHOLE, MOE_WHOLE))},
    {"w8a8-static", BLOCKS(MOE_FP8_E4M3, MOE_F32, MOE_WHOLE, MOE_WHOLE, FP8_INPUTS(MOE_F32, MOE_WHOLE, MOE_WHOLE),
                           .flags = MOE_FORMAT_STATIC_INPUT)},
    {"w8a8-mx", BLOCKS(MOE_FP8_E4M3, MOE_E8M0, 1, 32, FP8_INPUTS(MOE_E8M0, 1, 32))},
    {"mxfp4", MXFP4()},
    {"nvfp4", NVFP4(0, )},
    {"w4a4-nv", NVFP4(MOE_FORMAT_STATIC_INPUT, FP4_INPUTS(MOE_FP8_E4M3, 16))},
    {"w4a4-nv-dynamic", NVFP4(0, FP4_INPUTS(MOE_FP8_E4M3, 16))},
    {"w4a4-mx", MXFP4(FP4_INPUTS(MOE_E8M0, 32))},
    {"w4a8-mx", MXFP4(FP8_INPUTS(MOE_E8M0, 1, 32))},
    {"bf16", {.element = MOE_BF16}},
    {"f16", {.element = MOE_F16}},
    {"f32", {.element = MOE_F32}},
};

const size_t num_case_formats = MOE_COUNT_OF(case_formats);

#define LOW_BITS(bits)                                                                                                 \
    {"int" #bits "-g16-asym", BLOCKS(MOE_INT##bits, MOE_BF16, 1, 16, .flags = ASYMMETRIC)},                            \
        {"int" #bits "-g32", BLOCKS(MOE_INT##bits, MOE_BF16, 1, 32, )},                                                \
        {"int" #bits "-g64-asym-ordered", BLOCKS(MOE_INT##bits, MOE_BF16, 1, 64, .flags = ASYMMETRIC | ORDERED)},      \
        {"int" #bits "-g128-f16-scales", BLOCKS(MOE_INT##bits, MOE_F16, 1, 128, .flags = ASYMMETRIC)},                 \
    {                                                                                                                  \
        "int" #bits "-channel", BLOCKS(MOE_INT##bits, MOE_F32, 1, MOE_WHOLE, )                                         \
    }

/* These have cases of their own, in block_cases.c. */
static const case_format low_bit_formats[] = {LOW_BITS(2), LOW_BITS(3), LOW_BITS(5), LOW_BITS(6)};

moe_format find_format(const char *name)
{
    for (size_t i = 0; i < num_case_formats + MOE_COUNT_OF(low_bit_formats); i++) {
        const case_format *entry = i < num_case_formats ? &case_formats[i] : &low_bit_formats[i - num_case_formats];
        if (strcmp(entry->name, name) == 0)
            return entry->format;
    }
    moe_format format = {0};
    (void)moe_format_from_name(name, &format, NULL);
    return format;
}

moe_expert_format mixed_formats(const char *gate, const char *up, const char *down)
{
    return (moe_expert_format){find_format(gate), find_format(up), find_format(down)};
}

moe_expert_format same_formats(const char *name)
{
    return mixed_formats(name, name, name);
}

uint32_t or_else(uint32_t value, uint32_t fallback)
{
    return value ? value : fallback;
}

void add_case(case_list *list, const char *format, test_case entry, const char *what, ...)
{
    va_list arguments;
    va_start(arguments, what);
    int length = vsnprintf(entry.name, sizeof entry.name, what, arguments);
    va_end(arguments);
    snprintf(entry.name + length, sizeof entry.name - (size_t)length, "/%s", format);

    if (!entry.format.up.element)
        entry.format = same_formats(format);
    if (moe_rounds_sums(&entry.format.up) && !(entry.flags & CASE_AS_DECLARED))
        entry.layer_flags |= MOE_LAYER_QUANTIZE_INPUTS; /* or others would only repeat their mxfp4 and nvfp4 cases */
    if (!entry.tokens[0])
        memcpy(entry.tokens, (uint32_t[]){1, 5, 43}, 3 * sizeof *entry.tokens);
    if (entry.updates & ~(uint32_t)UPDATE_IMMUTABLE)
        entry.layer_flags |= MOE_LAYER_MUTABLE;
    if (!entry.dtype)
        entry.flags |= CASE_ANY_DTYPE;
    if (!entry.hidden && !entry.intermediate)
        entry.flags |= CASE_ANY_SIZE;
    if (strncmp(entry.name, "router/", strlen("router/")) == 0)
        entry.flags |= CASE_OWN_ROUTER;
    entry.dtype = or_else(entry.dtype, MOE_BF16);
    entry.experts = or_else(entry.experts, 4);
    entry.top_k = or_else(entry.top_k, 2);
    entry.hidden = or_else(entry.hidden, 128);
    entry.intermediate = or_else(entry.intermediate, 64);
    entry.tp = or_else(entry.tp, 1);
    entry.ep = or_else(entry.ep, 1);
    for (const char *letter = entry.name; *letter; letter++) /* so that a new case changes no other's numbers */
        entry.weights.seed = entry.weights.seed * 31 + (uint8_t)*letter;
    if (list->cases)
        list->cases[list->count] = entry;
    list->count++;
}

void allow_any_format(case_list *list, size_t first, const char *format)
{
    const moe_expert_format named = same_formats(format);
    for (size_t i = first; list->cases && i < list->count; i++) {
        if (!list->cases[i].odd_format.up.element && memcmp(&list->cases[i].format, &named, sizeof named) == 0)
            list->cases[i].flags |= CASE_ANY_FORMAT;
    }
}
