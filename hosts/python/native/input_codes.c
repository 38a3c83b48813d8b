/* Checks the tensors of an input that is quantized already, and finds the layout of its scales. */
#include "native.h"

#include "base/numeric.h"

#include <inttypes.h>

#define FP8_GROUP 128

static const DLDataType bytes_type = {kDLUInt, 8, 1}, words_type = {kDLInt, 32, 1};

static bool check_codes(const signature *takes, const tensor *codes, uint32_t tokens)
{
    const bool fp4 = takes->format.input_element == MOE_FP4_E2M1;
    const DLDataType own = fp4 ? (DLDataType){kDLFloat4_e2m1fn, 4, 2} : (DLDataType){kDLFloat8_e4m3fn, 8, 1};
    if (!tensor_has_type(codes, own) && !tensor_has_type(codes, bytes_type))
        return tensor_refuse_type(codes, fp4 ? "pairs of fp4_e2m1, or uint8" : "fp8_e4m3 or uint8");
    return tensor_require_shape(codes, tokens, (int64_t)moe_ceil_div(takes->input_size, fp4 ? 2 : 1)) &&
           tensor_require_dense(codes);
}

/* The type of a scale. FP8 by groups of 128 has f32 in every layout but the packed one. */
static moe_dtype scale_type(const moe_format *format, int layout)
{
    if (format->input_block_cols != FP8_GROUP)
        return format->input_scale_type;
    return layout == MOE_SCALES_PACKED ? MOE_E8M0 : MOE_F32;
}

static bool check_scale_type(const tensor *scales, moe_dtype type, int layout)
{
    if (type == MOE_F32)
        return tensor_has_type(scales, dlpack_type(MOE_F32)) || tensor_refuse_type(scales, "f32, or packed in int32");
    const DLDataType own = {type == MOE_E8M0 ? kDLFloat8_e8m0fnu : kDLFloat8_e4m3fn, 8, 1};
    return tensor_has_type(scales, own) || tensor_has_type(scales, bytes_type) ||
           (layout == MOE_SCALES_PACKED && tensor_has_type(scales, words_type)) ||
           tensor_refuse_type(scales, type == MOE_E8M0 ? "e8m0 or uint8" : "fp8_e4m3 or uint8");
}

/* Whether a matrix has its tokens side by side, and each next column this many elements further on. */
static bool is_column_major(const tensor *scales, int64_t stride)
{
    const DLTensor *view = &scales->view;
    return view->ndim == 2 && (view->shape[0] <= 1 || tensor_stride(scales, 0) == 1) &&
           (view->shape[1] <= 1 || tensor_stride(scales, 1) == stride);
}

static bool find_layout(const tensor *scales, uint32_t tokens, uint32_t groups, int *layout)
{
    const uint32_t padded = moe_scale_tokens(MOE_SCALES_TRANSPOSED_PADDED, tokens);
    if (tensor_has_type(scales, words_type)) {
        *layout = MOE_SCALES_PACKED;
        return tensor_require_shape(scales, tokens, moe_scale_groups(MOE_SCALES_PACKED, groups) / 4) &&
               (!tokens || is_column_major(scales, padded) ||
                refuse(MOE_ERROR_ARGUMENT, "input_scales is packed in int32, so its strides must be [1, %u]", padded));
    }
    *layout = is_column_major(scales, tokens)   ? MOE_SCALES_TRANSPOSED
              : is_column_major(scales, padded) ? MOE_SCALES_TRANSPOSED_PADDED
                                                : MOE_SCALES_BY_ROW;
    return tensor_require_shape(scales, tokens, groups) &&
           (*layout != MOE_SCALES_BY_ROW || tensor_require_dense(scales));
}

static bool check_size(const tensor *scales, moe_dtype type, moe_scale_layout layout, uint32_t tokens, uint32_t groups)
{
    const int64_t bytes =
        (int64_t)moe_scale_tokens(layout, tokens) * moe_scale_groups(layout, groups) * moe_dtype_bits(type) / 8;
    if (tensor_bytes(scales) != bytes)
        return refuse(MOE_ERROR_ARGUMENT, "input_scales has %" PRId64 " bytes, but its layout has %" PRId64,
                      tensor_bytes(scales), bytes);
    return tensor_require_dense(scales);
}

bool set_input_codes(moe_run_args *args, const signature *takes, const tensor *codes, const tensor *scales, int layout)
{
    if (!(takes->flags & MOE_LAYER_INPUT_CODES))
        return refuse(MOE_ERROR_ARGUMENT, "a run takes input codes only if the layer was made with input_codes=True");
    if (!codes->name || !scales->name)
        return refuse(MOE_ERROR_ARGUMENT, "input_codes and input_scales must be given together");
    const uint32_t tokens = args->num_tokens;
    const uint32_t groups = (uint32_t)moe_ceil_div(takes->input_size, takes->format.input_block_cols);
    const bool named = layout >= 0;
    if (!check_codes(takes, codes, tokens) || (!named && !find_layout(scales, tokens, groups, &layout)))
        return false;
    const moe_dtype type = scale_type(&takes->format, layout);
    args->input_codes = codes->data;
    args->input_scales = scales->data;
    args->input_scale_layout = (moe_scale_layout)layout;
    return check_scale_type(scales, type, layout) &&
           (!named || check_size(scales, type, args->input_scale_layout, tokens, groups));
}
