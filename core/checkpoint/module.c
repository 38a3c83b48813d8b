#include "checkpoint/module.h"

#include "base/blocks.h"
#include "quant/array.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define CODE_PARTS "weight|weight_packed|qweight|blocks"

/* ---- Names ---- */

typedef struct tensor_name {
    char text[MOE_NAME_BYTES + 48];
} tensor_name;

/* A stack is a parameter and not a module, so writers also join its parts with '_' and leave out "weight": beside
 * "down_proj" lie "down_proj_bias", "down_proj_weight_scale" or "down_proj_scale_inv". Spelling 0 is the usual one. */
static bool spell(const moe_module *module, const char *part, int length, int spelling, tensor_name *name)
{
    static const char weight[] = "weight";
    const int skipped = spelling == 2 ? (int)strlen(weight) : 0;
    if ((spelling > 0 && !module->stack) || strncmp(part, weight, (size_t)skipped) != 0)
        return false;
    static const char *const joints[] = {".", "_", ""};
    (void)snprintf(name->text, sizeof name->text, "%s%s%.*s", module->name, joints[spelling], length - skipped,
                   part + skipped);
    return true;
}

static bool find_name(const moe_module *module, const char *parts, tensor_name *name)
{
    while (*parts) {
        const size_t length = strcspn(parts, "|");
        for (int spelling = 0; spelling < 3; spelling++)
            if (spell(module, parts, (int)length, spelling, name) && moe_store_has(module->store, name->text))
                return true;
        parts += length + (parts[length] == '|');
    }
    return false;
}

const moe_file_tensor *moe_module_find(const moe_module *module, const char *parts)
{
    tensor_name name;
    return find_name(module, parts, &name) ? moe_store_find(module->store, name.text, module->fault) : NULL;
}

const moe_file_tensor *moe_module_require(const moe_module *module, const char *parts)
{
    tensor_name name;
    if (!find_name(module, parts, &name)) {
        const int length = (int)strcspn(parts, "|");
        const bool parameter = module->stack && strstr(module->name, ".experts.");
        spell(module, parts, length, !parameter ? 0 : strcmp(parts, "weight") == 0 ? 2 : 1, &name);
    }
    return moe_store_require(module->store, name.text, module->fault);
}

const moe_file_tensor *moe_module_codes(const moe_module *module)
{
    return moe_module_find(module, CODE_PARTS);
}

/* ---- Arrays ---- */

static bool has_type(const moe_file_tensor *tensor, const char *name)
{
    return strcmp(tensor->type->name, name) == 0;
}

static bool holds_words(const moe_file_tensor *tensor)
{
    return has_type(tensor, "I32") || has_type(tensor, "U32");
}

static void check_type(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing)
{
    const moe_dtype stored = tensor->type->dtype;
    const char *wanted = NULL;
    if (packing == MOE_PACK_COLS_8)
        wanted = stored == MOE_UINT8 || stored == MOE_INT8 ? NULL : "U8";
    else if (packing != MOE_PACK_NONE)
        wanted = holds_words(tensor) ? NULL : "I32";
    else if (type == MOE_DTYPE_NONE)
        wanted = moe_is_float(stored) ? NULL : "BF16, F16 or F32";
    else if (stored != type && !(type == MOE_E8M0 && stored == MOE_UINT8))
        wanted = moe_safetensors_type_name(type);
    if (wanted)
        moe_tensor_fault(tensor, module->fault, MOE_ERROR_FORMAT, "has the wrong dtype: the config implies %s", wanted);
}

/* Axes of length 1 do not count, since they move no byte and writers disagree on them. */
static bool has_shape(const moe_file_tensor *tensor, const uint64_t shape[3])
{
    uint32_t ours = 0;
    for (uint32_t theirs = 0;; theirs++, ours++) {
        while (theirs < tensor->rank && tensor->shape[theirs] == 1)
            theirs++;
        while (ours < 3 && shape[ours] == 1)
            ours++;
        if (theirs == tensor->rank || ours == 3)
            return theirs == tensor->rank && ours == 3;
        if (tensor->shape[theirs] != shape[ours])
            return false;
    }
}

/* One value may serve a whole stack. */
moe_bytes moe_module_share(const moe_module *module, const moe_file_tensor *tensor)
{
    if (!module->stack || tensor->bytes * 8 == tensor->type->bits)
        return (moe_bytes){tensor->data, tensor->bytes};
    const uint64_t bytes = tensor->bytes / module->stack;
    return (moe_bytes){tensor->data + module->expert * bytes, bytes};
}

/* Whether a tensor has so many values for each expert. */
static bool fits(const moe_module *module, const moe_file_tensor *tensor, uint32_t outer, uint32_t inner)
{
    const uint64_t experts = MOE_MAX(module->stack, 1);
    return has_shape(tensor, (const uint64_t[3]){experts, outer, inner}) ||
           (module->is_flat && has_shape(tensor, (const uint64_t[3]){1, experts * outer, inner})) ||
           (outer == 1 && inner == 1 && has_shape(tensor, (const uint64_t[3]){1, 1, 1}));
}

static const char *checked_data(const moe_module *module, const moe_file_tensor *tensor, uint32_t outer, uint32_t inner)
{
    if (!fits(module, tensor, outer, inner)) {
        char experts[16] = "";
        if (module->stack)
            (void)snprintf(experts, sizeof experts, "%u, ", module->stack);
        moe_tensor_fault(tensor, module->fault, MOE_ERROR_FORMAT,
                         "disagrees with config.json, which implies the shape [%s%u, %u] for a matrix of %u x %u",
                         experts, outer, inner, module->rows, module->cols);
    }
    return module->fault->status ? NULL : moe_module_share(module, tensor).data;
}

moe_array moe_module_array(const moe_module *module, const moe_file_tensor *tensor, uint32_t rows, uint32_t cols,
                           moe_dtype type, moe_packing packing, moe_order order)
{
    if (!tensor)
        return (moe_array){0};
    check_type(module, tensor, type, packing);
    if (packing != MOE_PACK_NONE) {
        uint32_t *packed = moe_packs_rows(packing) ? &rows : &cols;
        *packed = moe_array_words(&(moe_array){.type = type, .packing = packing}, *packed);
    }
    const bool cols_first = (order == MOE_COLS_FIRST) != module->transposed;
    const int64_t word_bytes = tensor->type->bits / 8;
    return (moe_array){
        .data = checked_data(module, tensor, cols_first ? cols : rows, cols_first ? rows : cols),
        .row_stride_bytes = cols_first ? word_bytes : word_bytes * cols,
        .col_stride_bytes = cols_first ? word_bytes * rows : word_bytes,
        .type = type == MOE_DTYPE_NONE ? tensor->type->dtype : type,
        .packing = packing,
    };
}

bool moe_module_is_filled(const moe_module *module, const moe_file_tensor *tensor, uint8_t byte)
{
    const moe_bytes share = moe_module_share(module, tensor);
    return (uint8_t)share.data[0] == byte && memcmp(share.data, share.data + 1, share.bytes - 1) == 0;
}

bool moe_module_has_words(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing)
{
    const uint32_t words = moe_array_words(&(moe_array){.type = type, .packing = packing}, module->cols);
    return module->transposed ? fits(module, tensor, words, module->rows) : fits(module, tensor, module->rows, words);
}

double moe_share_of_midpoints(const moe_module *module, const moe_file_tensor *tensor, const moe_array *zeros,
                              bool less_one)
{
    /* The bytes of 32 midpoints, which then repeat. */
    uint8_t run[32] = {0};
    const uint32_t bits = moe_dtype_bits(zeros->type),
                   low = moe_has_planes(zeros->packing) ? moe_low_plane_bits(bits) : bits;
    const uint32_t midpoint = (moe_integer_bits(zeros->type) ? 0 : 1U << (bits - 1)) - less_one;
    for (uint32_t bit = 0; bit < 32 * bits; bit++)
        run[bit / 8] |= (uint8_t)((midpoint >> (bit < 32 * low ? bit % low : low + bit % (bits - low)) & 1) << bit % 8);

    const moe_bytes share = moe_module_share(module, tensor);
    const size_t period = (size_t)4 * bits, first = MOE_MIN(share.bytes, period);
    if (memcmp(share.data, run, first) == 0 && memcmp(share.data, share.data + first, share.bytes - first) == 0)
        return 1;
    size_t count = 0;
    for (size_t start = 0; start < share.bytes; start += period)
        for (size_t i = 0; i < MOE_MIN(period, share.bytes - start); i++)
            count += (uint8_t)share.data[start + i] == run[i];
    return (double)count / (double)share.bytes;
}

/* ---- The parts of a matrix ---- */

void moe_view_codes(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing,
                    moe_order order, moe_matrix *matrix)
{
    matrix->codes = moe_module_array(module, tensor, module->rows, module->cols, type, packing, order);
    matrix->name = tensor ? tensor->name : NULL;
}

/* One value for the whole matrix. A fused one may have two, for gate and for up. */
static moe_array single_value(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type)
{
    const bool has_two = tensor && module->is_fused && !fits(module, tensor, 1, 1) && fits(module, tensor, 2, 1);
    moe_array array = moe_module_array(module, tensor, has_two ? 2 : 1, 1, type, MOE_PACK_NONE, MOE_ROWS_FIRST);
    if (array.data && has_two && module->is_up)
        array.data = (const char *)array.data + tensor->type->bits / 8;
    return array;
}

/* Producers declare one scale for each row and store one for the matrix, and the other way round. The shape tells. */
static void correct_block(const moe_module *module, const moe_file_tensor *scales, moe_format *format)
{
    if (format->block_cols != MOE_WHOLE || (format->block_rows != 1 && format->block_rows != MOE_WHOLE) ||
        (format->flags & MOE_FORMAT_ZERO_POINTS) || module->rows <= 2)
        return;
    if (fits(module, scales, module->rows, 1))
        format->block_rows = 1;
    else if (fits(module, scales, 1, 1) || (module->is_fused && fits(module, scales, 2, 1)))
        format->block_rows = MOE_WHOLE;
}

/* An array with an element for each block. */
static moe_array block_array(const moe_module *module, const moe_file_tensor *tensor, const moe_format *format,
                             moe_dtype type, moe_packing packing, moe_order order)
{
    return moe_module_array(module, tensor, (uint32_t)moe_ceil_div(module->rows, format->block_rows),
                            (uint32_t)moe_ceil_div(module->cols, format->block_cols), type, packing, order);
}

static bool are_powers_of_two(const moe_module *module, const moe_file_tensor *tensor)
{
    const moe_bytes share = moe_module_share(module, tensor);
    for (uint64_t i = 0; i < share.bytes * 8 / tensor->type->bits; i++) {
        const float scale = moe_load_float(tensor->type->dtype, share.data, i);
        if (!isnormal(scale) || (moe_f32_bits(scale) & 0x807fffffU) != 0)
            return false;
    }
    return true;
}

void moe_view_scales(const moe_module *module, const moe_file_tensor *tensor, moe_order order, moe_matrix *matrix)
{
    if (!tensor)
        return;
    moe_format *format = &matrix->format;
    const moe_dtype stored = tensor->type->dtype;
    const bool may_be_exponents = format->scale_type == MOE_E8M0 || format->element == MOE_FP8_E4M3;
    moe_dtype type = MOE_DTYPE_NONE;
    if (format->scale_type == MOE_FP8_E4M3)
        type = MOE_FP8_E4M3;
    else if (may_be_exponents && (stored == MOE_E8M0 || stored == MOE_UINT8))
        type = MOE_E8M0;
    correct_block(module, tensor, format);
    if (format->block_rows == MOE_WHOLE && format->block_cols == MOE_WHOLE)
        matrix->scales = single_value(module, tensor, type);
    else
        matrix->scales = block_array(module, tensor, format, type, MOE_PACK_NONE, order);
    if (!matrix->scales.data)
        return;
    /* DeepSeek V3.2 keeps its powers of two in f32. A backend may rely on E8M0, so the claim is checked. */
    if (format->scale_type != MOE_E8M0 || (type != MOE_E8M0 && !are_powers_of_two(module, tensor)))
        format->scale_type = matrix->scales.type;
}

void moe_view_zeros(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing,
                    moe_order order, moe_matrix *matrix)
{
    /* Writers of symmetric weights may leave an empty tensor here. */
    if (!tensor || (tensor->bytes == 0 && !(matrix->format.flags & MOE_FORMAT_ZERO_POINTS)))
        return;
    const moe_array zeros = block_array(module, tensor, &matrix->format, type, packing, order);
    if (!zeros.data)
        return;
    const bool less_one = matrix->flags & MOE_MATRIX_ZEROS_MINUS_ONE;
    if (!(matrix->format.flags & MOE_FORMAT_ZERO_POINTS) &&
        moe_share_of_midpoints(module, tensor, &zeros, less_one) == 1) {
        matrix->flags &= ~(uint32_t)MOE_MATRIX_ZEROS_MINUS_ONE;
        return;
    }
    matrix->format.flags |= MOE_FORMAT_ZERO_POINTS;
    matrix->zeros = zeros;
}

static int32_t group_of(const char *map, uint32_t col)
{
    int32_t group = 0;
    memcpy(&group, map + sizeof group * col, sizeof group);
    return group;
}

/* compressed-tensors leaves -1 all through a map that it never filled. */
static bool is_plain_order(const char *map, uint32_t cols, uint32_t group_size)
{
    const bool is_unfilled = group_of(map, 0) == -1;
    for (uint32_t col = 0; col < cols; col++)
        if (group_of(map, col) != (is_unfilled ? -1 : (int32_t)(col / group_size)))
            return false;
    return true;
}

void moe_view_group_map(const moe_module *module, const moe_file_tensor *tensor, moe_matrix *matrix)
{
    if (!tensor || (tensor->bytes == 0 && !(matrix->format.flags & MOE_FORMAT_GROUP_MAP)))
        return;
    if (!holds_words(tensor))
        moe_tensor_fault(tensor, module->fault, MOE_ERROR_FORMAT, "has the wrong dtype: a group map is I32");
    const char *map = checked_data(module, tensor, 1, module->cols);
    if (!map || is_plain_order(map, module->cols, matrix->format.block_cols))
        return;
    matrix->format.flags |= MOE_FORMAT_GROUP_MAP;
    matrix->group_map = map;
}

void moe_view_scaled_weight(const moe_module *module, const char *scale_parts, moe_matrix *matrix)
{
    const moe_dtype element = matrix->format.element;
    moe_view_codes(module, moe_module_require(module, element == MOE_FP4_E2M1 ? "weight|weight_packed" : "weight"),
                   moe_integer_bits(element) ? MOE_INT8 : element,
                   element == MOE_FP4_E2M1 ? MOE_PACK_COLS_8 : MOE_PACK_NONE, MOE_ROWS_FIRST, matrix);
    moe_view_scales(module, moe_module_require(module, scale_parts), MOE_ROWS_FIRST, matrix);
}

static float scalar(const moe_module *module, const moe_file_tensor *tensor)
{
    const moe_array array = single_value(module, tensor, MOE_DTYPE_NONE);
    if (!array.data)
        return 0;
    const float stored = moe_load_float(array.type, array.data, 0);
    return fnmatch("*global_scale", tensor->name, 0) == 0 ? 1 / stored : stored;
}

void moe_view_global_scale(const moe_module *module, const char *parts, moe_matrix *matrix)
{
    if (!(matrix->format.flags & MOE_FORMAT_GLOBAL_SCALE))
        return;
    const moe_file_tensor *tensor = moe_module_require(module, parts);
    matrix->global_scale = scalar(module, tensor);
    if (!isfinite(matrix->global_scale))
        moe_tensor_fault(tensor, module->fault, MOE_ERROR_FORMAT, "makes the global scale %g; it must be finite",
                         (double)matrix->global_scale);
}

void moe_view_input_scale(const moe_module *module, const char *parts, moe_matrix *matrix)
{
    if (!(matrix->format.flags & MOE_FORMAT_STATIC_INPUT))
        return;
    const float scale = scalar(module, moe_module_require(module, parts));
    /* An expert that met no token during calibration is left with a scale of zero, or with garbage. */
    if (isnormal(scale) && scale > 0)
        matrix->input_scale = scale;
    else
        moe_keep_input(&matrix->format);
}

void moe_keep_input(moe_format *format)
{
    format->flags &= ~(uint32_t)MOE_FORMAT_STATIC_INPUT;
    format->input_element = format->input_scale_type = MOE_DTYPE_NONE;
    format->input_block_rows = format->input_block_cols = 0;
}
