#include "quant/format.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "quant/dtype.h"

#include <stdio.h>
#include <strings.h>

#define KNOWN_FLAGS (MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GROUP_MAP | MOE_FORMAT_GLOBAL_SCALE | MOE_FORMAT_STATIC_INPUT)

typedef struct named_format {
    const char *name;
    moe_dtype element;
    moe_dtype scale_type;
    uint32_t block_rows;
    uint32_t block_cols;
    uint32_t flags;
} named_format;

#define BLOCK_FORMAT(name, text, ...) {(text), MOE_BLOCK_##name, MOE_DTYPE_NONE, 0, 0, 0},

static const named_format named_formats[] = {{"int4-g128", MOE_INT4, MOE_BF16, 1, 128, 0},
                                             {"int4-g32", MOE_INT4, MOE_BF16, 1, 32, 0},
                                             {"int4-channel", MOE_INT4, MOE_BF16, 1, MOE_WHOLE, 0},
                                             {"int8-channel", MOE_INT8, MOE_BF16, 1, MOE_WHOLE, 0},
                                             {"fp8-block", MOE_FP8_E4M3, MOE_F32, 128, 128, 0},
                                             {"mxfp8", MOE_FP8_E4M3, MOE_E8M0, 1, 32, 0},
                                             {"mxfp4", MOE_FP4_E2M1, MOE_E8M0, 1, 32, 0},
                                             {"nvfp4", MOE_FP4_E2M1, MOE_FP8_E4M3, 1, 16, MOE_FORMAT_GLOBAL_SCALE},
                                             {"bf16", MOE_BF16, MOE_DTYPE_NONE, 0, 0, 0},
                                             {"f16", MOE_F16, MOE_DTYPE_NONE, 0, 0, 0},
                                             {"f32", MOE_F32, MOE_DTYPE_NONE, 0, 0, 0},
                                             {"int2-g32", MOE_INT2, MOE_BF16, 1, 32, 0},
                                             {"int3-g128", MOE_INT3, MOE_BF16, 1, 128, 0},
                                             {"int5-g128", MOE_INT5, MOE_BF16, 1, 128, 0},
                                             {"int6-g128", MOE_INT6, MOE_BF16, 1, 128, 0},
                                             MOE_EACH_BLOCK_TYPE(BLOCK_FORMAT)};

moe_status moe_format_from_name(const char *name, moe_format *format, moe_error *error)
{
    if (!name || !format)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_format_from_name needs a name and a format to fill in");
    for (size_t i = 0; i < MOE_COUNT_OF(named_formats); i++) {
        const named_format *named = &named_formats[i];
        if (strcasecmp(name, named->name) == 0) {
            *format = (moe_format){.element = named->element,
                                   .scale_type = named->scale_type,
                                   .block_rows = named->block_rows,
                                   .block_cols = named->block_cols,
                                   .flags = named->flags};
            return MOE_OK;
        }
    }
    moe_set_message(error, "unknown format \"%.100s\"; the formats are ", name);
    for (size_t i = 0; i < MOE_COUNT_OF(named_formats); i++)
        moe_append(error, "%s%s", i ? ", " : "", named_formats[i].name);
    return MOE_ERROR_ARGUMENT;
}

/* The name of this element and block. The MX and NV names also fix the type of the scales. */
static const named_format *find_name(const moe_format *format)
{
    for (size_t i = 0; i < MOE_COUNT_OF(named_formats); i++) {
        const named_format *named = &named_formats[i];
        const int scales_fit = named->scale_type == format->scale_type || moe_is_float(named->scale_type);
        if (named->element == format->element && named->block_rows == format->block_rows &&
            named->block_cols == format->block_cols && scales_fit && !(named->flags & ~format->flags))
            return named;
    }
    return NULL;
}

static void spell_blocks(const moe_format *format, char *text, size_t size)
{
    const char *element = moe_dtype_name(format->element);
    if (format->block_cols == MOE_WHOLE && (format->block_rows == 1 || format->block_rows == MOE_WHOLE))
        (void)snprintf(text, size, "%s-%s", element, format->block_rows == 1 ? "channel" : "tensor");
    else if (format->block_rows == 1)
        (void)snprintf(text, size, "%s-g%u", element, format->block_cols);
    else if (format->block_cols == MOE_WHOLE)
        (void)snprintf(text, size, "%s-block%uxall", element, format->block_rows);
    else
        (void)snprintf(text, size, "%s-block%ux%u", element, format->block_rows, format->block_cols);
}

const char *moe_format_describe(const moe_format *format, char *text, size_t size)
{
    if (!text || !size)
        return text;
    if (!format) {
        text[0] = '\0';
        return text;
    }
    const named_format *named = find_name(format);
    const moe_dtype usual_scales = moe_integer_bits(format->element) ? MOE_BF16 : MOE_F32;
    const uint32_t flags = format->flags & ~(named ? named->flags : 0);
    char blocks[48] = "";
    char scales[32] = "";
    char inputs[32] = "";
    if (!named)
        spell_blocks(format, blocks, sizeof blocks);
    if (format->scale_type != (named ? named->scale_type : usual_scales))
        (void)snprintf(scales, sizeof scales, ", %s scales", moe_dtype_label(format->scale_type));
    if (format->input_element != MOE_DTYPE_NONE)
        (void)snprintf(inputs, sizeof inputs, ", %s%s inputs", flags & MOE_FORMAT_STATIC_INPUT ? "static " : "",
                       moe_dtype_name(format->input_element));
    (void)snprintf(text, size, "%s%s%s%s%s%s", named ? named->name : blocks,
                   flags & MOE_FORMAT_ZERO_POINTS ? " asymmetric" : "",
                   flags & MOE_FORMAT_GROUP_MAP ? ", activation order" : "", scales,
                   flags & MOE_FORMAT_GLOBAL_SCALE ? ", global scale" : "", inputs);
    return text;
}

uint64_t moe_format_bytes(const moe_format *format, uint32_t rows, uint32_t cols)
{
    if (!format)
        return 0;
    const uint64_t row_blocks = format->block_rows ? moe_ceil_div(rows, format->block_rows) : 0;
    const uint64_t blocks = row_blocks * moe_format_groups(format, cols);
    const uint64_t zeros = format->flags & MOE_FORMAT_ZERO_POINTS ? moe_row_bytes(format->element, blocks) : 0;
    return rows * moe_row_bytes(format->element, cols) + moe_row_bytes(format->scale_type, blocks) + zeros;
}

static int is_element(moe_dtype type)
{
    return type >= MOE_F32 && type <= MOE_FP4_E2M1;
}

static moe_status check_scales(const moe_format *format, const char *name, moe_error *error)
{
    const char *element = moe_dtype_name(format->element);
    if (moe_is_float(format->element)) {
        if (format->scale_type || format->block_rows || format->block_cols ||
            format->flags & ~(uint32_t)MOE_FORMAT_STATIC_INPUT)
            return moe_fail(error, MOE_ERROR_ARGUMENT,
                            "%s: %s elements have no scales, so scale_type, block_rows, block_cols and flags must be 0",
                            name, element);
        return MOE_OK;
    }
    if (moe_is_block_type(format->element)) {
        if (format->scale_type || format->block_rows || format->block_cols ||
            format->flags & (MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GROUP_MAP))
            return moe_fail(error, MOE_ERROR_ARGUMENT,
                            "%s: %s blocks hold their own scales, so scale_type, block_rows and block_cols must be 0, "
                            "without zero points or a group map",
                            name, element);
        return MOE_OK;
    }
    if (!moe_is_scale_type(format->scale_type))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "%s: scale_type is %s; %s elements need f32, f16, bf16, fp8_e4m3 or e8m0 scales", name,
                        moe_dtype_label(format->scale_type), element);
    if (!format->block_rows || format->block_rows > MOE_WHOLE || !format->block_cols || format->block_cols > MOE_WHOLE)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "%s: the block is %u x %u; block_rows and block_cols must be from 1 to MOE_WHOLE", name,
                        format->block_rows, format->block_cols);
    if (format->flags & MOE_FORMAT_ZERO_POINTS && !moe_integer_bits(format->element))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: zero points need integer elements, not %s", name, element);
    return MOE_OK;
}

moe_status moe_format_check(const moe_format *format, uint32_t cols, const char *name, moe_error *error)
{
    const uint32_t block = moe_block_describe(format->element).cols;
    if (block && cols % block)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: has %u columns, but %s needs whole blocks of %u", name, cols,
                        moe_dtype_name(format->element), block);
    if (!is_element(format->element) && !moe_is_low_bit(format->element) && !block)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "%s: element is %s (%d); it must be f32, f16, bf16, fp8_e4m3, fp4_e2m1, "
                        "a signed integer of 2 to 6 or 8 bits, or a block type",
                        name, moe_dtype_label(format->element), (int)format->element);
    MOE_TRY(moe_check_flags(name, format->flags, KNOWN_FLAGS,
                            format->reserved[0] | format->reserved[1] | format->reserved[2], error));
    if ((format->input_element && !is_element(format->input_element)) ||
        (format->input_scale_type && !moe_is_scale_type(format->input_scale_type)))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: inputs cannot have %s elements with %s scales", name,
                        moe_dtype_label(format->input_element), moe_dtype_label(format->input_scale_type));
    return check_scales(format, name, error);
}

moe_format moe_format_settle(moe_format format, uint32_t cols)
{
    if (format.block_cols >= cols) {
        format.block_cols = MOE_WHOLE;
        format.flags &= ~(uint32_t)MOE_FORMAT_GROUP_MAP;
    }
    return format;
}

const char *moe_format_difference(const moe_format *a, const moe_format *b, uint32_t rows, uint32_t cols)
{
    if (a->element != b->element)
        return "element";
    if (a->scale_type != b->scale_type)
        return "scale_type";
    if (MOE_MIN(a->block_rows, rows) != MOE_MIN(b->block_rows, rows))
        return "block_rows";
    if (MOE_MIN(a->block_cols, cols) != MOE_MIN(b->block_cols, cols))
        return "block_cols";
    if (a->flags != b->flags)
        return "flags";
    if (a->input_element != b->input_element || a->input_scale_type != b->input_scale_type ||
        a->input_block_rows != b->input_block_rows || a->input_block_cols != b->input_block_cols)
        return "the input's quantization";
    return NULL;
}
