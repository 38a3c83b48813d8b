/* Canonical rows from a matrix that is stored in the config's format. */
#include "base/error.h"
#include "base/numeric.h"
#include "quant/dtype.h"
#include "quant/low_bits.h"

#include <stdlib.h>

/* Flipping the top bit turns two's complement into the canonical offset form. */
static void offset_integers(moe_dtype type, uint8_t *row, uint32_t count)
{
    if (!moe_is_integer(type))
        return;
    const size_t whole_bytes = type == MOE_INT4 ? count / 2 : count;
    const uint8_t top_bits = type == MOE_INT4 ? 0x88 : 0x80;
    for (size_t i = 0; i < whole_bytes; i++)
        row[i] ^= top_bits;
    if (type == MOE_INT4 && count % 2)
        row[whole_bytes] ^= 0x08;
}

/* Gives each field a byte, as a canonical code of `element`. Returns 0 if an int8 is too large for an int4. */
static int spread_to_bytes(moe_dtype type, moe_dtype element, uint8_t *restrict row, uint32_t count,
                           uint8_t *restrict bytes)
{
    offset_integers(type, row, count);
    if (moe_dtype_bits(type) == 4) {
        for (size_t i = 0; i < count / 2; i++) {
            bytes[2 * i] = row[i] & 0xf;
            bytes[2 * i + 1] = row[i] >> 4;
        }
        if (count % 2)
            bytes[count - 1] = row[count / 2];
        return 1;
    }
    const uint8_t excess = element == MOE_INT4 ? 128 - 8 : 0;
    uint8_t seen = 0;
    for (size_t i = 0; i < count; i++) {
        bytes[i] = (uint8_t)(row[i] - excess);
        seen |= bytes[i];
    }
    return element != MOE_INT4 || seen < 16;
}

static void gather_codes(const uint8_t *restrict bytes, const int32_t *restrict order, uint32_t count, uint32_t bits,
                         uint8_t *restrict to)
{
    if (bits == 8) {
        for (size_t i = 0; i < count; i++)
            to[i] = bytes[order[i]];
        return;
    }
    for (size_t i = 0; i < count / 2; i++)
        to[i] = (uint8_t)(bytes[order[2 * i]] | bytes[order[2 * i + 1]] << 4);
    if (count % 2)
        to[count / 2] = bytes[order[count - 1]];
}

static moe_status too_large(const moe_stored *stored, const char *what, uint32_t row, moe_error *error)
{
    return moe_fail(error, MOE_ERROR_FORMAT, "%s: row %u has a %s outside -8 to 7, the range of int4", stored->name,
                    row, what);
}

/* For codes that change places or width on the way. */
static moe_status rearrange_codes(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error)
{
    const moe_array *codes = &stored->view.codes;
    const moe_dtype element = stored->format.element;
    moe_region source = moe_stored_locate(stored, region);
    if (stored->order) {
        source.first_col = 0;
        source.cols = stored->view.cols;
    }
    const size_t stride = moe_row_bytes(codes->type, source.cols);
    const moe_rows fields = {malloc(source.num_rows * stride + source.cols), stride};
    if (!fields.data)
        return moe_out_of_memory(error, "a band of codes");
    uint8_t *bytes = moe_row(fields, source.num_rows);
    moe_array_copy(codes, &source, 0, fields);

    moe_status status = MOE_OK;
    for (uint32_t r = 0; r < source.num_rows && status == MOE_OK; r++) {
        if (!spread_to_bytes(codes->type, element, moe_row(fields, r), source.cols, bytes))
            status = too_large(stored, "code", region->rows[r], error);
        else if (stored->order)
            gather_codes(bytes, stored->order + region->first_col, region->cols, moe_dtype_bits(element),
                         moe_row(to, r));
        else
            moe_pack_codes(moe_row(to, r), bytes, region->cols, 4);
    }
    free(fields.data);
    return status;
}

static int has_finite_units(moe_dtype type, const uint8_t *block)
{
    const uint32_t unit = moe_block_unit_code(type, block), infinity = type == MOE_BLOCK_MXFP4 ? 0xff : 0x7c00;
    return (unit & infinity) != infinity && (moe_block_min_unit_code(type, block) & 0x7c00) != 0x7c00;
}

/* The region is whole blocks. */
static moe_status copy_blocks(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error)
{
    const moe_array *codes = &stored->view.codes;
    const moe_region source = moe_stored_locate(stored, region);
    const size_t block_bytes = moe_dtype_block_bytes(codes->type), bytes = moe_row_bytes(codes->type, region->cols);
    const size_t start = moe_row_bytes(codes->type, region->first_col);
    for (uint32_t r = 0; r < source.num_rows; r++) {
        const uint8_t *row = memcpy(
            moe_row(to, r), (const uint8_t *)codes->data + source.rows[r] * codes->row_stride_bytes + start, bytes);
        for (size_t at = 0; at < bytes; at += block_bytes) {
            if (!has_finite_units(codes->type, row + at))
                return moe_fail(error, MOE_ERROR_FORMAT, "%s: block %zu of row %u has a scale that is not finite",
                                stored->name, (start + at) / block_bytes, region->rows[r]);
        }
    }
    return MOE_OK;
}

static moe_status unpack_codes(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error)
{
    const moe_array *codes = &stored->view.codes;
    if (moe_is_block_type(codes->type))
        return copy_blocks(stored, region, to, error);
    if (moe_is_low_bit(stored->format.element))
        return moe_unpack_low_bit_codes(stored, region, to, error);
    if (stored->order || moe_dtype_bits(codes->type) != moe_dtype_bits(stored->format.element))
        return rearrange_codes(stored, region, to, error);

    const moe_region source = moe_stored_locate(stored, region);
    moe_array_copy(codes, &source, 0, to);
    for (uint32_t r = 0; r < region->num_rows; r++)
        offset_integers(codes->type, moe_row(to, r), region->cols);
    return MOE_OK;
}

/* The blocks that a region touches, in terms of the arrays of scales and zero points. */
static moe_region locate_blocks(const moe_stored *stored, const moe_region *region)
{
    const moe_slice groups = moe_groups_touched(&stored->format, region->first_col, region->cols);
    moe_region blocks = moe_stored_locate(stored, region);
    for (uint32_t r = 0; r < blocks.num_rows; r++)
        blocks.rows[r] /= stored->format.block_rows;
    blocks.first_col = groups.first;
    blocks.cols = groups.count;
    return blocks;
}

static moe_status check_scales(const moe_stored *stored, const moe_region *blocks, const float *scales,
                               moe_error *error)
{
    const size_t count = (size_t)blocks->num_rows * blocks->cols;
    const moe_dtype declared = stored->format.scale_type;
    uint32_t suspect = stored->view.scales.type != declared && declared != MOE_F32;
    for (size_t i = 0; i < count; i++)
        suspect |= (moe_f32_bits(scales[i]) & 0x7fffffff) >= 0x7f800000;

    for (size_t i = 0; suspect && i < count; i++) {
        if (isfinite(scales[i]) && moe_round_to(declared, scales[i]) == scales[i])
            continue;
        return moe_fail(error, MOE_ERROR_FORMAT, "%s: scale [%u][%zu] is %.9g; it must be a finite %s value",
                        stored->name, blocks->rows[i / blocks->cols], blocks->first_col + i % blocks->cols, scales[i],
                        moe_dtype_name(declared));
    }
    return MOE_OK;
}

static moe_status unpack_scales(const moe_stored *stored, const moe_region *blocks, uint8_t *scratch, float *scales,
                                moe_error *error)
{
    const moe_array *array = &stored->view.scales;
    moe_array_copy(array, blocks, 0, (moe_rows){scratch, moe_row_bytes(array->type, blocks->cols)});
    moe_decode_floats(scales, array->type, scratch, (size_t)blocks->num_rows * blocks->cols);
    return check_scales(stored, blocks, scales, error);
}

static moe_status unpack_zeros(const moe_stored *stored, const moe_region *blocks, uint8_t *scratch, uint8_t *zeros,
                               moe_error *error)
{
    const moe_array *array = &stored->view.zeros;
    if (!array->data) {
        memset(zeros, moe_zero_code(stored->format.element), (size_t)blocks->num_rows * blocks->cols);
        return MOE_OK;
    }
    if (moe_is_low_bit(stored->format.element))
        return moe_unpack_low_bit_zeros(stored, blocks, zeros, error);
    const uint32_t ones = moe_dtype_bits(array->type) == 4 ? 0x11111111 : 0x01010101;
    const moe_rows fields = {scratch, moe_row_bytes(array->type, blocks->cols)};
    moe_array_copy(array, blocks, stored->view.flags & MOE_MATRIX_ZEROS_MINUS_ONE ? ones : 0, fields);
    for (uint32_t r = 0; r < blocks->num_rows; r++) {
        uint8_t *row = zeros + (size_t)r * blocks->cols;
        if (!spread_to_bytes(array->type, stored->format.element, moe_row(fields, r), blocks->cols, row))
            return too_large(stored, "zero point", blocks->rows[r], error);
    }
    return MOE_OK;
}

moe_status moe_unpack(const moe_stored *stored, const moe_region *region, moe_canonical to, moe_error *error)
{
    if (to.codes.data)
        MOE_TRY(unpack_codes(stored, region, to.codes, error));
    if (!to.scales && !to.zeros)
        return MOE_OK;

    const moe_region blocks = locate_blocks(stored, region);
    void *scratch = malloc((size_t)MOE_REGION_ROWS * blocks.cols * sizeof(float));
    if (!scratch)
        return moe_out_of_memory(error, "a band of scales");
    moe_status status = to.scales ? unpack_scales(stored, &blocks, scratch, to.scales, error) : MOE_OK;
    if (status == MOE_OK && to.zeros)
        status = unpack_zeros(stored, &blocks, scratch, to.zeros, error);
    free(scratch);
    return status;
}
