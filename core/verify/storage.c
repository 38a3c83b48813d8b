#include "storage.h"

#include "base/blocks.h"

#include <stdlib.h>
#include <string.h>

/* One array, which lives until the weights are closed. */
typedef struct block {
    struct block *next;
    uint8_t *host;
    void *on_device;
    size_t bytes;
} block;

typedef struct store {
    const moe_weights *source;
    const storage *layout;
    moe_device *device;
    block *blocks;
} store;

/* One stored matrix: a role's own, or gate and up together. */
typedef struct joint {
    store *owner;
    moe_matrix halves[2];
    uint32_t count;
    bool on_device;
} joint;

typedef enum field {
    CODES,
    SCALES,
    ZEROS,
    BIAS
} field;

static const moe_array *array_of(const moe_matrix *matrix, field which)
{
    const moe_array *arrays[] = {&matrix->codes, &matrix->scales, &matrix->zeros, &matrix->bias};
    return arrays[which];
}

/* ---- Elements ---- */

static uint32_t read_element(const moe_array *array, uint32_t row, uint32_t col)
{
    const uint8_t *start = (const uint8_t *)array->data + row * array->row_stride_bytes;
    if (array->packing == MOE_PACK_COLS_8)
        return start[col / 2 * array->col_stride_bytes] >> col % 2 * 4 & 0xf;
    if (array->packing == MOE_PACK_COLS_32_DENSE)
        return moe_code_at(start, moe_dtype_bits(array->type), col);
    if (moe_is_block_type(array->type)) /* whose elements are bytes here */
        return start[col];
    uint32_t bits = 0;
    memcpy(&bits, start + col * array->col_stride_bytes, moe_dtype_bits(array->type) / 8);
    return bits;
}

static bool is_unsigned(moe_dtype type)
{
    return type == MOE_UINT4 || type == MOE_UINT8 || (type >= MOE_UINT2 && type <= MOE_UINT6);
}

/* Sources have unsigned integers, f32 scales and bf16 biases. */
static uint32_t convert_element(moe_dtype to, moe_dtype from, uint32_t bits)
{
    if (to == from)
        return bits;
    if (is_unsigned(from)) {
        uint32_t value = bits - (1U << (moe_dtype_bits(from) - 1)) + (to == MOE_UINT8 ? 128 : 0);
        return value & (to == MOE_INT4 ? 0xf : 0xff);
    }
    float value = moe_load_float(from, &bits, 0);
    if (to == MOE_E8M0)
        return isnan(value) ? 0xff : moe_e8m0_encode(value);
    if (to == MOE_FP8_E4M3)
        return moe_fp8_e4m3_encode(value);
    return to == MOE_F32 ? moe_f32_bits(value) : moe_half_encode(to, value);
}

static moe_dtype stored_type(const storage *layout, const moe_matrix *matrix, field which)
{
    moe_dtype type = array_of(matrix, which)->type;
    bool wide = layout->flags & STORAGE_WIDE;
    if (which == SCALES || which == BIAS)
        return wide ? MOE_F32 : which == SCALES ? matrix->format.scale_type : type;
    if (is_unsigned(type) && wide)
        type = MOE_UINT8;
    if (layout->flags & STORAGE_SIGNED && (type == MOE_UINT4 || type == MOE_UINT8))
        return type == MOE_UINT4 ? MOE_INT4 : MOE_INT8;
    return type;
}

static moe_packing stored_packing(const storage *layout, field which, uint32_t bits)
{
    moe_packing wanted = which == CODES ? layout->codes : which == ZEROS ? layout->zeros : MOE_PACK_NONE;
    if (bits == 4)
        return wanted ? wanted : MOE_PACK_COLS_8;
    if (bits < 8)
        return wanted ? wanted : MOE_PACK_COLS_32_DENSE;
    if (bits > 8)
        return MOE_PACK_NONE;
    return wanted == MOE_PACK_COLS_32_AWQ   ? MOE_PACK_COLS_32
           : wanted == MOE_PACK_ROWS_32_AWQ ? MOE_PACK_ROWS_32
                                            : wanted;
}

/* ---- Arrays ---- */

/* How the elements of an array share words, and the words fill memory. */
typedef struct grid {
    moe_array array; /* without its data */
    uint32_t bits, word_bytes;
    bool packs_rows;
    size_t bytes;
} grid;

/* Along the packed axis, the first bit of an element, counted through the words. */
static size_t first_bit(const grid *shape, uint32_t index)
{
    if (shape->array.packing >= MOE_PACK_COLS_32_DENSE)
        return (size_t)index * shape->bits;
    uint32_t fields = shape->word_bytes * 8 / shape->bits, place = index % fields;
    if (shape->array.packing >= MOE_PACK_COLS_32_AWQ)
        place = place / 2 + place % 2 * 4;
    return (size_t)(index / fields) * shape->word_bytes * 8 + (size_t)place * shape->bits;
}

static grid grid_for(const storage *layout, field which, moe_dtype type, uint32_t rows, uint32_t cols)
{
    grid result = {.bits = moe_is_block_type(type) ? 8 : moe_dtype_bits(type)};
    moe_packing packing = result.array.packing = stored_packing(layout, which, result.bits);
    result.word_bytes = packing == MOE_PACK_NONE ? result.bits / 8 : packing == MOE_PACK_COLS_8 ? 1 : 4;
    result.packs_rows =
        packing == MOE_PACK_ROWS_32 || packing == MOE_PACK_ROWS_32_AWQ || packing == MOE_PACK_ROWS_32_DENSE;
    size_t end_bit = first_bit(&result, (result.packs_rows ? rows : cols) - 1) + result.bits;
    size_t words = moe_ceil_div(end_bit, (uint64_t)result.word_bytes * 8);

    bool transposed = layout->flags & STORAGE_TRANSPOSED;
    size_t down = result.packs_rows ? words : rows, across = result.packs_rows ? cols : words;
    size_t line_bytes = (transposed ? down : across) * result.word_bytes;
    size_t stride = layout->flags & STORAGE_UNALIGNED ? line_bytes | 1 : line_bytes;
    result.array = (moe_array){.row_stride_bytes = (int64_t)(transposed ? result.word_bytes : stride),
                               .col_stride_bytes = (int64_t)(transposed ? stride : result.word_bytes),
                               .type = type,
                               .packing = packing};
    result.bytes = ((transposed ? across : down) - 1) * stride + line_bytes;
    return result;
}

/* Adds to the element's word. So a difference below 0 borrows from the next field, as GPTQ's do, unless
 * the fields do not fill a word. */
static void add_element(const grid *shape, uint8_t *data, uint32_t row, uint32_t col, uint32_t bits)
{
    const moe_array *array = &shape->array;
    uint32_t word_bits = shape->word_bytes * 8;
    size_t bit = first_bit(shape, shape->packs_rows ? row : col);
    int64_t step = shape->packs_rows ? array->row_stride_bytes : array->col_stride_bytes;
    uint8_t *address = data + (shape->packs_rows ? col * array->col_stride_bytes : row * array->row_stride_bytes) +
                       (int64_t)(bit / word_bits) * step;
    uint64_t addend = (uint64_t)(word_bits % shape->bits ? bits % (1U << shape->bits) : bits) << bit % word_bits;
    for (size_t done = 0; done < bit % word_bits + shape->bits; done += word_bits, address += step) {
        uint32_t word = 0;
        memcpy(&word, address, shape->word_bytes);
        word += (uint32_t)(addend >> done);
        memcpy(address, &word, shape->word_bytes);
    }
}

/* Zeroed. It ends where its allocation does, so that a sanitizer sees a read past the end. */
static uint8_t *block_new(store *self, size_t bytes)
{
    size_t offset = self->layout->flags & STORAGE_UNALIGNED ? 1 : 0;
    block *made = allocate(1, sizeof *made);
    *made = (block){.next = self->blocks, .host = allocate(offset + bytes, 1), .bytes = offset + bytes};
    self->blocks = made;
    return made->host + offset;
}

/* Says where a view finds the newest block, whose contents start at `data`. */
static moe_status block_place(const joint *matrix, const uint8_t *data, const void **place, moe_error *error)
{
    const store *self = matrix->owner;
    block *newest = self->blocks;
    *place = data;
    if (!matrix->on_device)
        return MOE_OK;
    MOE_TRY(moe_device_allocate(self->device, newest->bytes, &newest->on_device, error));
    *place = (uint8_t *)newest->on_device + (data - newest->host);
    return moe_device_upload(self->device, newest->on_device, newest->host, newest->bytes, error);
}

static moe_status store_array(const joint *matrix, field which, moe_array *array, moe_error *error)
{
    const storage *layout = matrix->owner->layout;
    const moe_matrix *first = matrix->halves;
    if (!array_of(first, which)->data)
        return MOE_OK;
    bool by_block = which == SCALES || which == ZEROS, interleaved = layout->flags & STORAGE_INTERLEAVED;
    uint32_t block_rows = by_block ? first->format.block_rows : 1;
    uint32_t rows = (uint32_t)moe_ceil_div((uint64_t)matrix->count * first->rows, block_rows);
    uint32_t cols = by_block ? moe_format_groups(&first->format, first->cols) : which == CODES ? first->cols : 1;
    uint32_t block_bytes = moe_dtype_block_bytes(array_of(first, which)->type);
    if (block_bytes)
        cols = (uint32_t)moe_row_bytes(first->format.element, cols);
    uint32_t less = which == ZEROS && layout->flags & STORAGE_ZEROS_MINUS_ONE;
    grid shape = grid_for(layout, which, stored_type(layout, first, which), rows, cols);
    uint8_t *data = block_new(matrix->owner, shape.bytes);
    for (uint32_t row = 0; row < rows; row++) {
        uint32_t joint_row = row * block_rows;
        uint32_t half = interleaved ? joint_row % matrix->count : joint_row / first->rows;
        uint32_t own_row = interleaved ? joint_row / matrix->count : joint_row % first->rows;
        const moe_array *from = array_of(&matrix->halves[half], which);
        for (uint32_t col = 0; col < cols; col++) {
            uint32_t bits =
                convert_element(shape.array.type, from->type, read_element(from, own_row / block_rows, col));
            add_element(&shape, data, row, col, bits - less);
        }
    }
    *array = shape.array;
    if (block_bytes)
        array->col_stride_bytes = block_bytes;
    return block_place(matrix, data, &array->data, error);
}

/* ---- Matrices ---- */

static moe_status get_stored(void *context, moe_role role, uint32_t expert, moe_matrix *view, moe_error *error)
{
    store *self = context;
    uint32_t flags = self->layout->flags;
    bool inner = role <= MOE_ROLE_UP || role == MOE_ROLE_SHARED_GATE || role == MOE_ROLE_SHARED_UP;
    bool joined = inner && flags & (STORAGE_STACKED | STORAGE_INTERLEAVED);
    bool stays = flags & STORAGE_PARTLY_ON_HOST && role == MOE_ROLE_DOWN && expert % 2;
    uint32_t half = joined && (role == MOE_ROLE_UP || role == MOE_ROLE_SHARED_UP);
    joint matrix = {self, {*view, *view}, joined ? 2 : 1, self->device && !stays};
    for (uint32_t i = 0; i < matrix.count; i++)
        MOE_TRY(
            self->source->get(self->source->context, (moe_role)(role - half + i), expert, &matrix.halves[i], error));

    *view = matrix.halves[half];
    view->first_row = flags & STORAGE_INTERLEAVED ? half : half * view->rows;
    view->row_step = flags & STORAGE_INTERLEAVED ? matrix.count : 1;
    if (matrix.on_device)
        view->flags |= MOE_MATRIX_ON_DEVICE;
    if (view->zeros.data && flags & STORAGE_ZEROS_MINUS_ONE)
        view->flags |= MOE_MATRIX_ZEROS_MINUS_ONE;
    MOE_TRY(store_array(&matrix, CODES, &view->codes, error));
    MOE_TRY(store_array(&matrix, SCALES, &view->scales, error));
    MOE_TRY(store_array(&matrix, ZEROS, &view->zeros, error));
    MOE_TRY(store_array(&matrix, BIAS, &view->bias, error));
    if (!view->group_map)
        return MOE_OK;
    size_t bytes = view->cols * sizeof(int32_t);
    return block_place(&matrix, memcpy(block_new(self, bytes), view->group_map, bytes), &view->group_map, error);
}

moe_weights storage_open(const moe_weights *source, const storage *layout, moe_device *device)
{
    store *self = allocate(1, sizeof *self);
    *self = (store){.source = source, .layout = layout, .device = device};
    return MOE_INIT(moe_weights, .context = self, .get = get_stored);
}

void storage_close(moe_weights *weights)
{
    store *self = weights->context;
    while (self->blocks) {
        block *first = self->blocks;
        self->blocks = first->next;
        if (first->on_device) {
            moe_device_upload(self->device, first->on_device, memset(first->host, 0xff, first->bytes), first->bytes,
                              NULL);
            moe_device_free(self->device, first->on_device);
        }
        free(first->host);
        free(first);
    }
    free(self);
}
