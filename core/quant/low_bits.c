/* Canonical rows from integers of 2, 3, 5 or 6 bits, whose fields may straddle bytes and words. */
#include "quant/low_bits.h"

#include "base/error.h"
#include "quant/dtype.h"

#include <stdlib.h>

static uint32_t load_word(const moe_array *array, int64_t offset)
{
    uint32_t word = 0;
    memcpy(&word, (const uint8_t *)array->data + offset, moe_array_word_bytes(array));
    return word;
}

/* The field as it is stored; with `plus_one`, as GPTQ v1 means it. */
static uint32_t read_field(const moe_array *array, uint32_t row, uint32_t col, int plus_one)
{
    const uint32_t bits = moe_type_bits(array->type), mask = (1U << bits) - 1;
    const int by_rows = moe_packs_rows(array->packing);
    const uint64_t place = moe_array_field_bit(array, by_rows ? row : col);
    const uint32_t word_bits = 8 * moe_array_word_bytes(array), shift = (uint32_t)(place % word_bits);
    const int64_t step = by_rows ? array->row_stride_bytes : array->col_stride_bytes;
    const int64_t offset =
        (by_rows ? col * array->col_stride_bytes : row * array->row_stride_bytes) + (int64_t)(place / word_bits) * step;
    const uint32_t word = load_word(array, offset);
    if (plus_one && word_bits % bits == 0)
        return (word + UINT32_MAX / mask) >> shift & mask;
    const uint32_t rest = shift + bits > word_bits ? load_word(array, offset + step) << (word_bits - shift) : 0;
    return ((word >> shift | rest) + (plus_one != 0)) & mask;
}

/* The canonical code for a stored field. It is too large for the element if the value does not fit. */
static uint32_t to_code(moe_dtype stored, moe_dtype element, uint32_t field)
{
    const uint32_t top = 1U << (moe_type_bits(stored) - 1);
    return (moe_integer_bits(stored) ? field ^ top : field) - top + moe_zero_code(element);
}

static moe_status too_large(const moe_stored *stored, const char *what, uint32_t row, moe_error *error)
{
    const int zero = moe_zero_code(stored->format.element);
    return moe_fail(error, MOE_ERROR_FORMAT, "%s: row %u has a %s outside %d to %d, the range of %s", stored->name, row,
                    what, -zero, zero - 1, moe_dtype_name(stored->format.element));
}

/* Where the stored words are the canonical row already, copies those that are whole. Returns the columns done. */
static uint32_t copy_words(const moe_stored *stored, const moe_region *source, moe_rows to)
{
    moe_array words = stored->view.codes;
    const uint32_t bits = moe_type_bits(words.type);
    const int is_stream = words.packing == MOE_PACK_COLS_32_DENSE || (words.packing == MOE_PACK_COLS_32 && bits == 2);
    if (!is_stream || words.type != moe_unsigned_type(stored->format.element) || stored->order ||
        source->first_col % 32 || source->cols < 32)
        return 0;
    words.type = MOE_INT32;
    words.packing = MOE_PACK_NONE;
    moe_region region = *source;
    region.first_col = source->first_col / 32 * bits;
    region.cols = source->cols / 32 * bits;
    moe_array_copy(&words, &region, 0, to);
    return source->cols / 32 * 32;
}

moe_status moe_unpack_low_bit_codes(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error)
{
    const moe_array *array = &stored->view.codes;
    const moe_dtype element = stored->format.element;
    const uint32_t bits = moe_integer_bits(element);
    const moe_region source = moe_stored_locate(stored, region);
    const uint32_t done = copy_words(stored, &source, to), count = region->cols - done;
    if (!count)
        return MOE_OK;
    uint8_t *bytes = malloc(count);
    if (!bytes)
        return moe_out_of_memory(error, "a band of codes");
    moe_status status = MOE_OK;
    for (uint32_t r = 0; r < source.num_rows && status == MOE_OK; r++) {
        uint32_t seen = 0;
        for (uint32_t i = 0; i < count; i++) {
            const uint32_t place = region->first_col + done + i;
            const uint32_t col = stored->order ? (uint32_t)stored->order[place] : place;
            const uint32_t code = to_code(array->type, element, read_field(array, source.rows[r], col, 0));
            bytes[i] = (uint8_t)code;
            seen |= code;
        }
        if (seen >> bits)
            status = too_large(stored, "code", region->rows[r], error);
        moe_pack_codes(moe_row(to, r) + moe_row_bytes(element, done), bytes, count, bits);
    }
    free(bytes);
    return status;
}

moe_status moe_unpack_low_bit_zeros(const moe_stored *stored, const moe_region *blocks, uint8_t *zeros,
                                    moe_error *error)
{
    const moe_array *array = &stored->view.zeros;
    const moe_dtype element = stored->format.element;
    const int plus_one = (stored->view.flags & MOE_MATRIX_ZEROS_MINUS_ONE) != 0;
    for (uint32_t r = 0; r < blocks->num_rows; r++) {
        for (uint32_t g = 0; g < blocks->cols; g++) {
            const uint32_t field = read_field(array, blocks->rows[r], blocks->first_col + g, plus_one);
            const uint32_t code = to_code(array->type, element, field);
            if (code >> moe_integer_bits(element))
                return too_large(stored, "zero point", blocks->rows[r], error);
            *zeros++ = (uint8_t)code;
        }
    }
    return MOE_OK;
}
