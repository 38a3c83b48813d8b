#include "quant/array.h"

#include "common/numeric.h"
#include "quant/dtype.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored words are read as they lie");

/* Transposes go through a tile of one cache line a row. Writing straight to rows whose stride is a power of two would
 * make them evict each other. */
#define TILE_BYTES 64
#define TILE_WORDS (TILE_BYTES / 4)

/* How many words ahead a transpose prefetches. */
#define LOOK_AHEAD 16

typedef struct layout {
    const uint8_t *data;
    int64_t row_stride;
    int64_t col_stride;
    uint32_t bits;
    uint32_t word_bytes;
    uint32_t word_rows; /* the rows and the columns that share a word; at least one of them is 1 */
    uint32_t word_cols;
    int awq;
} layout;

static int packs_rows(moe_packing packing)
{
    return packing == MOE_PACK_ROWS_32 || packing == MOE_PACK_ROWS_32_AWQ;
}

static int has_awq_order(moe_packing packing)
{
    return packing == MOE_PACK_COLS_32_AWQ || packing == MOE_PACK_ROWS_32_AWQ;
}

uint32_t moe_array_word_bytes(const moe_array *array)
{
    if (array->packing == MOE_PACK_NONE)
        return moe_dtype_bits(array->type) / 8;
    return array->packing == MOE_PACK_COLS_8 ? 1 : 4;
}

const char *moe_array_flaw(const moe_array *array)
{
    const uint32_t bits = moe_dtype_bits(array->type);
    if ((uint32_t)array->packing > MOE_PACK_ROWS_32_AWQ)
        return "the packing is unknown";
    if (array->packing == MOE_PACK_NONE && bits == 4)
        return "4-bit values have no address of their own, so they need a packing";
    if (array->packing != MOE_PACK_NONE && bits > 8)
        return "only 4-bit and 8-bit values can be packed";
    if (has_awq_order(array->packing) && bits != 4)
        return "AWQ order is for 4-bit values";
    return NULL;
}

static layout layout_of(const moe_array *array)
{
    const uint32_t bits = moe_dtype_bits(array->type);
    const uint32_t word_bytes = moe_array_word_bytes(array);
    const uint32_t fields = word_bytes * 8 / bits;
    return (layout){.data = array->data,
                    .row_stride = array->row_stride_bytes,
                    .col_stride = array->col_stride_bytes,
                    .bits = bits,
                    .word_bytes = word_bytes,
                    .word_rows = packs_rows(array->packing) ? fields : 1,
                    .word_cols = packs_rows(array->packing) ? 1 : fields,
                    .awq = has_awq_order(array->packing)};
}

/* The word that holds an element. */
static const uint8_t *word_at(const layout *from, uint32_t row, uint32_t col)
{
    return from->data + (int64_t)(row / from->word_rows) * from->row_stride +
           (int64_t)(col / from->word_cols) * from->col_stride;
}

/* Which of that word's fields it is. */
static uint32_t field_at(const layout *from, uint32_t row, uint32_t col)
{
    const uint32_t index = row % from->word_rows + col % from->word_cols;
    return from->awq ? index / 2 + index % 2 * 4 : index;
}

static uint32_t load_word(const uint8_t *address)
{
    uint32_t word = 0;
    memcpy(&word, address, sizeof word);
    return word;
}

/* The definition, one element at a time, from column `done` of the region on. The others are faster ways to the same
 * bytes, and leave it their ragged ends. */
static void copy_fields(const layout *from, const moe_region *region, uint32_t done, uint32_t addend, moe_rows to)
{
    for (uint32_t r = 0; r < region->num_rows; r++) {
        uint8_t *row = moe_row(to, r);
        for (uint32_t c = done; c < region->cols; c++) {
            uint32_t word = 0;
            memcpy(&word, word_at(from, region->rows[r], region->first_col + c), from->word_bytes);
            word = (word + addend) >> (field_at(from, region->rows[r], region->first_col + c) * from->bits);
            if (from->bits > 4)
                memcpy(row + (size_t)c * from->bits / 8, &word, from->bits / 8);
            else
                row[c / 2] = (uint8_t)(c % 2 ? row[c / 2] | (word & 0xf) << 4 : word & 0xf);
        }
    }
}

/* Always inlined, so that `size` is a constant and each memcpy is one move. */
static inline __attribute__((always_inline)) void
transpose_words(const uint8_t *const *starts, uint32_t num_rows, int64_t stride, size_t words, size_t size, moe_rows to)
{
    uint8_t tile[MOE_REGION_ROWS][TILE_BYTES];
    for (size_t first = 0; first < words; first += TILE_BYTES / size) {
        const size_t count = MOE_MIN(words - first, TILE_BYTES / size);
        for (size_t w = 0; w < count; w++) {
            const int64_t offset = (int64_t)(first + w) * stride;
            /* Each column is on a page of its own, where the hardware does not look ahead. */
            for (size_t r = 0; first + w + LOOK_AHEAD < words && r < num_rows; r += TILE_BYTES / size / 2)
                __builtin_prefetch(starts[r] + offset + LOOK_AHEAD * stride);
            for (uint32_t r = 0; r < num_rows; r++)
                memcpy(&tile[r][w * size], starts[r] + offset, size);
        }
        for (uint32_t r = 0; r < num_rows; r++) {
            if (count * size == TILE_BYTES)
                memcpy(moe_row(to, r) + first * size, tile[r], TILE_BYTES);
            else
                memcpy(moe_row(to, r) + first * size, tile[r], count * size);
        }
    }
}

/* Swaps the bits under `mask` with those `shift` places above them. */
static uint32_t swap_bits(uint32_t word, uint32_t mask, uint32_t shift)
{
    const uint32_t difference = (word ^ word >> shift) & mask;
    return word ^ difference ^ difference << shift;
}

static void undo_awq_order(uint8_t *row, size_t words)
{
    for (size_t w = 0; w < words; w++) {
        const uint32_t word = swap_bits(swap_bits(load_word(row + w * 4), 0x0000ff00, 8), 0x00f000f0, 4);
        memcpy(row + w * 4, &word, sizeof word);
    }
}

/* For words that belong to one row each: a memcpy if they are neighbours, else a transpose, as GPTQ needs.
 * Returns the columns done. */
static uint32_t copy_words(const layout *from, const moe_region *region, moe_rows to)
{
    const size_t words = region->cols / from->word_cols;
    const uint8_t *starts[MOE_REGION_ROWS] = {0};
    for (uint32_t r = 0; r < region->num_rows; r++)
        starts[r] = word_at(from, region->rows[r], region->first_col);

    if (from->col_stride == from->word_bytes) {
        for (uint32_t r = 0; r < region->num_rows; r++)
            memcpy(moe_row(to, r), starts[r], words * from->word_bytes);
    } else if (from->word_bytes == 4) {
        transpose_words(starts, region->num_rows, from->col_stride, words, 4, to);
    } else if (from->word_bytes == 2) {
        transpose_words(starts, region->num_rows, from->col_stride, words, 2, to);
    } else {
        transpose_words(starts, region->num_rows, from->col_stride, words, 1, to);
    }
    for (uint32_t r = 0; from->awq && r < region->num_rows; r++)
        undo_awq_order(moe_row(to, r), words);
    return (uint32_t)words * from->word_cols;
}

/* Transposes the 8 x 8 nibbles of square[0..7][w] for every w, by swapping ever smaller off-diagonal blocks. */
static void transpose_nibbles(uint32_t square[8][TILE_WORDS])
{
    static const uint32_t masks[] = {[1] = 0x0f0f0f0f, [2] = 0x00ff00ff, [4] = 0x0000ffff};
    for (uint32_t step = 4; step; step /= 2) {
        for (uint32_t i = 0; i < 8; i++) {
            if (i & step)
                continue;
            uint32_t *restrict low = square[i];
            uint32_t *restrict high = square[i + step];
            for (uint32_t w = 0; w < TILE_WORDS; w++) {
                const uint32_t difference = (low[w] >> step * 4 ^ high[w]) & masks[step];
                low[w] ^= difference << step * 4;
                high[w] ^= difference;
            }
        }
    }
}

/* For words that hold eight rows, as AWQ's do. Rows that share a word share the work. Returns the columns done. */
static uint32_t copy_row_nibbles(const layout *from, const moe_region *region, uint32_t addend, moe_rows to)
{
    const size_t words = region->cols / 8;
    uint32_t square[8][TILE_WORDS] = {{0}};
    uint32_t fields[MOE_REGION_ROWS] = {0};
    for (uint32_t r = 0; r < region->num_rows; r++)
        fields[r] = field_at(from, region->rows[r], 0);

    for (size_t first = 0; first < words; first += TILE_WORDS) {
        const size_t count = MOE_MIN(words - first, TILE_WORDS);
        for (uint32_t r = 0; r < region->num_rows; r++) {
            if (r == 0 || region->rows[r] / 8 != region->rows[r - 1] / 8) {
                const uint8_t *start = word_at(from, region->rows[r], region->first_col + (uint32_t)first * 8);
                for (size_t c = 0; c < count * 8; c++)
                    square[c % 8][c / 8] = load_word(start + (int64_t)c * from->col_stride) + addend;
                transpose_nibbles(square);
            }
            memcpy(moe_row(to, r) + first * 4, square[fields[r]], count * 4);
        }
    }
    return (uint32_t)words * 8;
}

void moe_array_copy(const moe_array *array, const moe_region *region, uint32_t addend, moe_rows to)
{
    const layout from = layout_of(array);
    uint32_t done = 0;
    if (from.word_rows == 8)
        done = copy_row_nibbles(&from, region, addend, to);
    else if (from.word_rows == 1 && region->first_col % from.word_cols == 0 && !addend)
        done = copy_words(&from, region, to);
    copy_fields(&from, region, done, addend, to);
}
