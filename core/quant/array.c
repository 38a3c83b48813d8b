#include "quant/array.h"

#include "base/numeric.h"
#include "quant/dtype.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored words are read as they lie");

/* Transposes go through a tile of one cache line a row. Writing straight to rows whose stride is a power of two would
 * make them evict each other. */
#define TILE_BYTES 64
#define TILE_WORDS (TILE_BYTES / 4)

/* How many columns of words ahead a transpose prefetches. Each is on a page of its own, where the hardware does not. */
#define LOOK_AHEAD 16

typedef uint32_t quad __attribute__((vector_size(16)));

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

static int is_dense(moe_packing packing)
{
    return packing == MOE_PACK_COLS_32_DENSE || packing == MOE_PACK_ROWS_32_DENSE;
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
    if ((uint32_t)array->packing > MOE_PACK_ROWS_32_PLANES)
        return "the packing is unknown";
    if (moe_is_block_type(array->type))
        return array->packing == MOE_PACK_NONE && array->col_stride_bytes == moe_dtype_block_bytes(array->type)
                   ? NULL
                   : "blocks have no packing, and col_stride_bytes must be their size";
    if (array->packing == MOE_PACK_NONE && bits < 8)
        return "values of fewer than 8 bits have no address of their own, so they need a packing";
    if (moe_has_planes(array->packing) && 32 % bits == 0)
        return "planes are for values of 3, 5 or 6 bits";
    if (is_dense(array->packing) && bits % 4 == 0)
        return "dense packings are for values of 2, 3, 5 or 6 bits";
    if (array->packing != MOE_PACK_NONE && bits > 8)
        return "only values of up to 8 bits can be packed";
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
                    .word_rows = moe_packs_rows(array->packing) ? fields : 1,
                    .word_cols = moe_packs_rows(array->packing) ? 1 : fields,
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

uint64_t moe_array_field_bit(const moe_array *array, uint32_t index)
{
    const uint32_t bits = moe_dtype_bits(array->type), word_bits = 8 * moe_array_word_bytes(array);
    const uint32_t fields = word_bits / bits;
    return is_dense(array->packing) ? (uint64_t)index * bits
                                    : (uint64_t)index / fields * word_bits + (uint64_t)(index % fields * bits);
}

uint32_t moe_array_words(const moe_array *array, uint32_t count)
{
    const uint32_t bits = moe_dtype_bits(array->type);
    if (moe_has_planes(array->packing))
        return (uint32_t)moe_ceil_div(count, 32) * bits;
    return count ? (uint32_t)((moe_array_field_bit(array, count - 1) + bits - 1) / 8 / moe_array_word_bytes(array)) + 1
                 : 0;
}

static int64_t first_word(const moe_array *array, uint32_t index)
{
    if (moe_has_planes(array->packing))
        return moe_array_words(array, index / 32 * 32);
    return (int64_t)(moe_array_field_bit(array, index) / 8 / moe_array_word_bytes(array));
}

uint64_t moe_array_extent(const moe_array *array, uint32_t first_row, uint32_t last_row, uint32_t cols, int64_t *offset)
{
    const moe_block_info block = moe_block_describe(array->type);
    const int by_rows = moe_packs_rows(array->packing);
    const int64_t top = (by_rows ? first_word(array, first_row) : first_row) * array->row_stride_bytes;
    const int64_t bottom = (by_rows ? moe_array_words(array, last_row + 1) - 1 : last_row) * array->row_stride_bytes;
    const int64_t last_col = block.cols ? (cols - 1) / block.cols
                             : by_rows  ? cols - 1
                                        : moe_array_words(array, cols) - 1;
    const int64_t across = last_col * array->col_stride_bytes;
    *offset = MOE_MIN(top, bottom) + MOE_MIN(across, 0);
    return (uint64_t)(MOE_MAX(top, bottom) + MOE_MAX(across, 0) - *offset) +
           (block.cols ? block.bytes : moe_array_word_bytes(array));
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

/* A whole row has a constant size, which makes it a few moves. */
static void store_tile_row(uint8_t *to, const void *row, size_t bytes)
{
    if (bytes == TILE_BYTES)
        memcpy(to, row, TILE_BYTES);
    else
        memcpy(to, row, bytes);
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
            for (size_t r = 0; first + w + LOOK_AHEAD < words && r < num_rows; r += TILE_BYTES / size / 2)
                __builtin_prefetch(starts[r] + offset + LOOK_AHEAD * stride);
            for (uint32_t r = 0; r < num_rows; r++)
                memcpy(&tile[r][w * size], starts[r] + offset, size);
        }
        for (uint32_t r = 0; r < num_rows; r++)
            store_tile_row(moe_row(to, r) + first * size, tile[r], count * size);
    }
}

/* Where each of a list of rows of 32-bit words starts. Fours that are neighbours in memory are read at once. */
typedef struct word_rows {
    const uint8_t *starts[MOE_REGION_ROWS];
    int neighbours[MOE_REGION_ROWS / 4];
    uint32_t count;
} word_rows;

/* Repeats the last row until there are whole fours. */
static void find_neighbours(word_rows *rows)
{
    for (uint32_t r = rows->count; r % 4; r++)
        rows->starts[r] = rows->starts[r - 1];
    for (uint32_t r = 0; r < rows->count; r += 4) {
        const uint8_t *const *at = rows->starts + r;
        rows->neighbours[r / 4] = at[1] - at[0] == 4 && at[2] - at[0] == 8 && at[3] - at[0] == 12;
    }
}

/* One column of the four rows from `first` on. */
static inline quad load_quad(const word_rows *rows, uint32_t first, int64_t offset)
{
    const uint8_t *const *at = rows->starts + first;
    if (!rows->neighbours[first / 4])
        return (quad){load_word(at[0] + offset), load_word(at[1] + offset), load_word(at[2] + offset),
                      load_word(at[3] + offset)};
    quad words;
    memcpy(&words, at[0] + offset, sizeof words);
    return words;
}

/* Stores four columns of four rows, which are `stride` words apart. */
static inline void store_columns(quad a, quad b, quad c, quad d, uint32_t *to, size_t stride)
{
    const quad pairs[4] = {
        {a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]}, {a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
    for (size_t i = 0; i < 4; i += 2) {
        const quad left = pairs[i], right = pairs[i + 1];
        memcpy(to + i * stride, &(quad){left[0], left[1], right[0], right[1]}, sizeof(quad));
        memcpy(to + (i + 1) * stride, &(quad){left[2], left[3], right[2], right[3]}, sizeof(quad));
    }
}

/* Transposes a multiple of four 32-bit words of each row. */
static void transpose_quads(const word_rows *rows, int64_t stride, size_t words, moe_rows to)
{
    uint32_t tile[MOE_REGION_ROWS][TILE_WORDS];
    for (size_t first = 0; first < words; first += TILE_WORDS) {
        const size_t count = MOE_MIN(words - first, TILE_WORDS);
        for (size_t w = 0; w < count; w += 4) {
            const int64_t offset = (int64_t)(first + w) * stride;
            for (uint32_t r = 0; r < rows->count; r += 4) {
                if (first + w + LOOK_AHEAD < words)
                    __builtin_prefetch(rows->starts[r] + offset + (LOOK_AHEAD + r / 4 % 4) * stride);
                store_columns(load_quad(rows, r, offset), load_quad(rows, r, offset + stride),
                              load_quad(rows, r, offset + 2 * stride), load_quad(rows, r, offset + 3 * stride),
                              &tile[r][w], TILE_WORDS);
            }
        }
        for (uint32_t r = 0; r < rows->count; r++)
            store_tile_row(moe_row(to, r) + first * 4, tile[r], count * 4);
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
    size_t words = region->cols / from->word_cols;
    word_rows rows = {.count = region->num_rows};
    const uint8_t **starts = rows.starts;
    for (uint32_t r = 0; r < region->num_rows; r++)
        starts[r] = word_at(from, region->rows[r], region->first_col);

    if (from->col_stride == from->word_bytes) {
        for (uint32_t r = 0; r < region->num_rows; r++)
            memcpy(moe_row(to, r), starts[r], words * from->word_bytes);
    } else if (from->word_bytes == 4) {
        words -= words % 4;
        find_neighbours(&rows);
        transpose_quads(&rows, from->col_stride, words, to);
    } else if (from->word_bytes == 2) {
        transpose_words(starts, region->num_rows, from->col_stride, words, 2, to);
    } else {
        transpose_words(starts, region->num_rows, from->col_stride, words, 1, to);
    }
    for (uint32_t r = 0; from->awq && r < region->num_rows; r++)
        undo_awq_order(moe_row(to, r), words);
    return (uint32_t)words * from->word_cols;
}

/* Transposes 8 x 8 nibbles, in each of four words, by swapping ever smaller off-diagonal blocks. */
static inline void transpose_nibbles(quad square[8])
{
    static const uint32_t masks[] = {[1] = 0x0f0f0f0f, [2] = 0x00ff00ff, [4] = 0x0000ffff};
#pragma GCC unroll 3
    for (uint32_t step = 4; step; step /= 2) {
#pragma GCC unroll 8
        for (uint32_t i = 0; i < 8; i++) {
            if (i & step)
                continue;
            const quad difference = (square[i] >> step * 4 ^ square[i + step]) & masks[step];
            square[i] ^= difference << step * 4;
            square[i + step] ^= difference;
        }
    }
}

/* Gives each nibble of four rows of words a row of its own in `tile`, for up to four words of that row. */
static inline void spread_nibbles(const word_rows *rows, uint32_t first, int64_t offset, int64_t stride, size_t words,
                                  uint32_t addend, uint32_t *tile)
{
    quad squares[4][8];
    for (size_t w = 0; w < 4; w++) {
        for (int64_t c = 0; c < 8; c++)
            squares[w][c] = load_quad(rows, first, offset + c * stride) + addend;
        offset += w + 1 < words ? 8 * stride : 0;
        transpose_nibbles(squares[w]);
    }
    for (size_t field = 0; field < 8; field++)
        store_columns(squares[0][field], squares[1][field], squares[2][field], squares[3][field],
                      tile + field * TILE_WORDS, (size_t)8 * TILE_WORDS);
}

/* For words that hold eight rows, as AWQ's do. Rows that share a word share the work. Returns the columns done. */
static uint32_t copy_row_nibbles(const layout *from, const moe_region *region, uint32_t addend, moe_rows to)
{
    word_rows rows = {0};
    uint32_t places[MOE_REGION_ROWS] = {0}; /* 8 x the row of words, plus the field */
    for (uint32_t r = 0; r < region->num_rows; r++) {
        if (r == 0 || region->rows[r] / 8 != region->rows[r - 1] / 8)
            rows.starts[rows.count++] = word_at(from, region->rows[r], region->first_col);
        places[r] = 8 * (rows.count - 1) + field_at(from, region->rows[r], 0);
    }
    find_neighbours(&rows);

    const size_t words = region->cols / 8;
    uint32_t tile[4 * 8][TILE_WORDS];
    for (size_t first = 0; first < words; first += TILE_WORDS) {
        const size_t count = MOE_MIN(words - first, TILE_WORDS);
        for (uint32_t four = 0, r = 0; four < rows.count; four += 4) {
            for (size_t w = 0; w < count; w += 4)
                spread_nibbles(&rows, four, (int64_t)(first + w) * 8 * from->col_stride, from->col_stride, count - w,
                               addend, &tile[0][w]);
            for (; r < region->num_rows && places[r] < 8 * (four + 4); r++)
                store_tile_row(moe_row(to, r) + first * 4, tile[places[r] - 8 * four], count * 4);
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
