/* Canonical rows from integers of 2, 3, 5 or 6 bits, whose fields may straddle bytes and words. */
#include "quant/low_bits.h"

#include "base/error.h"
#include "quant/dtype.h"

#include <stdlib.h>

/* No array here has fields of more than a byte. */
static uint32_t field_bits(moe_dtype type)
{
    const uint32_t bits = moe_type_bits(type);
    return bits >= 2 && bits < 8 ? bits : 8;
}

/* One row of an array, or one column if its words hold rows. */
typedef struct line {
    const uint8_t *start;
    int64_t step; /* from word to word */
    uint32_t word_bits;
} line;

static uint32_t word_of(line from, uint64_t index)
{
    const uint8_t *at = from.start + (int64_t)index * from.step;
    return from.word_bits == 8 ? *at : moe_load_u32(at);
}

static uint32_t bits_of(line from, uint64_t first, uint32_t count)
{
    const uint64_t index = first / from.word_bits;
    const uint32_t shift = (uint32_t)(first % from.word_bits);
    const uint32_t rest = shift + count > from.word_bits ? word_of(from, index + 1) << (from.word_bits - shift) : 0;
    return (word_of(from, index) >> shift | rest) & ((1U << count) - 1);
}

/* The definition: a field as it is stored or, with `plus_one`, as GPTQ v1 means it. */
static uint32_t read_field(const moe_array *array, uint32_t row, uint32_t col, int plus_one)
{
    const int by_rows = moe_packs_rows(array->packing);
    const line from = {(const uint8_t *)array->data +
                           (by_rows ? col * array->col_stride_bytes : row * array->row_stride_bytes),
                       by_rows ? array->row_stride_bytes : array->col_stride_bytes, 8 * moe_array_word_bytes(array)};
    const uint32_t bits = field_bits(array->type), mask = (1U << bits) - 1, index = by_rows ? row : col;
    if (moe_has_planes(array->packing)) {
        const uint32_t low = moe_low_plane_bits(bits), place = index % 32;
        const uint64_t start = (uint64_t)(index - place) * bits;
        const uint32_t high = bits_of(from, start + (32 * low + place * (bits - low)), bits - low);
        return ((bits_of(from, start + (uint64_t)place * low, low) | high << low) + (plus_one != 0)) & mask;
    }
    const uint64_t first = moe_array_field_bit(array, index);
    if (plus_one && from.word_bits % bits == 0)
        return (word_of(from, first / from.word_bits) + UINT32_MAX / mask) >> first % from.word_bits & mask;
    return (bits_of(from, first, bits) + (plus_one != 0)) & mask;
}

/* The canonical code for a stored field. It is too large for the element if the value does not fit. */
static uint32_t to_code(moe_dtype stored, moe_dtype element, uint32_t field)
{
    const uint32_t top = 1U << (field_bits(stored) - 1);
    return (moe_integer_bits(stored) ? field ^ top : field) - top + moe_zero_code(element);
}

static moe_status too_large(const moe_stored *stored, const char *what, uint32_t row, moe_error *error)
{
    const int zero = moe_zero_code(stored->format.element);
    return moe_fail(error, MOE_ERROR_FORMAT, "%s: row %u has a %s outside %d to %d, the range of %s", stored->name, row,
                    what, -zero, zero - 1, moe_dtype_name(stored->format.element));
}

/* Whether the codes have a faster way than the definition: they are unsigned, and columns share 32 bits. */
static int lies_in_words(const moe_stored *stored)
{
    const moe_array *array = &stored->view.codes;
    return array->type == moe_unsigned_type(stored->format.element) && moe_array_word_bytes(array) == 4 &&
           !moe_packs_rows(array->packing);
}

/* Gives each field of a row of words a byte, for up to 31 more than `count`. It may read as many past the words. */
static void spread_words(const moe_array *array, const uint8_t *restrict words, uint32_t count, uint8_t *restrict bytes)
{
    const uint32_t bits = field_bits(array->type), low = moe_low_plane_bits(bits), high = bits - low;
    if (moe_has_planes(array->packing)) {
        for (size_t c = 0; c < count; c++) {
            const uint8_t *planes = words + c / 32 * 4 * bits;
            bytes[c] = (uint8_t)(moe_code_at(planes, low, c % 32) | moe_code_at(planes + (size_t)4 * low, high, c % 32)
                                                                        << low);
        }
        return;
    }
    /* Eight fields of a dense row are whole bytes. */
    const int is_dense = array->packing == MOE_PACK_COLS_32_DENSE;
    const uint32_t fields = is_dense ? 8 : 32 / bits;
    for (size_t c = 0; c < count; c += fields, words += is_dense ? bits : 4) {
        uint64_t run = 0;
        memcpy(&run, words, sizeof run);
        for (size_t i = 0; i < fields; i++, run >>= bits)
            bytes[c + i] = (uint8_t)(run & ((1U << bits) - 1));
    }
}

/* Brings the rows' words together, as the transposes of array.c do quickly, and takes them apart. */
static moe_status unpack_words(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error)
{
    enum {
        SLACK = 32
    };
    const moe_array *array = &stored->view.codes;
    const uint32_t bits = field_bits(array->type),
                   cols = stored->order ? stored->view.cols : region->first_col + region->cols;
    moe_region source = moe_stored_locate(stored, region);
    source.first_col = 0;
    source.cols = moe_array_words(array, cols);
    const size_t stride = source.cols * sizeof(uint32_t);
    const moe_rows words = {calloc(source.num_rows * stride + cols + region->cols + (size_t)2 * SLACK, 1), stride};
    if (!words.data)
        return moe_out_of_memory(error, "a band of codes");
    uint8_t *bytes = moe_row(words, source.num_rows) + SLACK, *ordered = bytes + cols + SLACK;
    moe_array_copy(
        &(moe_array){array->data, array->row_stride_bytes, array->col_stride_bytes, MOE_INT32, MOE_PACK_NONE}, &source,
        0, words);

    const int is_stream = array->packing == MOE_PACK_COLS_32_DENSE || bits == 2;
    for (uint32_t r = 0; r < source.num_rows; r++) {
        if (is_stream && !stored->order && (region->first_col | region->cols) % 8 == 0) {
            memcpy(moe_row(to, r), moe_row(words, r) + (size_t)region->first_col / 8 * bits,
                   (size_t)region->cols / 8 * bits);
            continue;
        }
        spread_words(array, moe_row(words, r), cols, bytes);
        for (uint32_t c = 0; stored->order && c < region->cols; c++)
            ordered[c] = bytes[stored->order[region->first_col + c]];
        moe_pack_codes(moe_row(to, r), stored->order ? ordered : bytes + region->first_col, region->cols, bits);
    }
    free(words.data);
    return MOE_OK;
}

moe_status moe_unpack_low_bit_codes(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error)
{
    if (lies_in_words(stored))
        return unpack_words(stored, region, to, error);
    const moe_array *array = &stored->view.codes;
    const moe_dtype element = stored->format.element;
    const moe_region source = moe_stored_locate(stored, region);
    uint8_t *bytes = malloc(region->cols);
    if (!bytes)
        return moe_out_of_memory(error, "a band of codes");
    moe_status status = MOE_OK;
    for (uint32_t r = 0; r < source.num_rows && status == MOE_OK; r++) {
        uint32_t seen = 0;
        for (uint32_t i = 0; i < region->cols; i++) {
            const uint32_t col = stored->order ? (uint32_t)stored->order[region->first_col + i] : region->first_col + i;
            const uint32_t code = to_code(array->type, element, read_field(array, source.rows[r], col, 0));
            bytes[i] = (uint8_t)code;
            seen |= code;
        }
        if (seen >> moe_integer_bits(element))
            status = too_large(stored, "code", region->rows[r], error);
        moe_pack_codes(moe_row(to, r), bytes, region->cols, moe_integer_bits(element));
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
