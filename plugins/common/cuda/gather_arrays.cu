// Brings stored arrays into canonical form, as core/quant does on the host.
#include "base/numeric.h"
#include "common/cuda/gather_arrays.h"
#include "common/cuda/ptx.cuh"

namespace
{

MOE_DEVICE uint32_t bits_of(moe_dtype type)
{
    if (type == MOE_INT4 || type == MOE_UINT4 || type == MOE_FP4_E2M1)
        return 4;
    return type == MOE_F32 ? 32 : type == MOE_F16 || type == MOE_BF16 ? 16 : 8;
}

MOE_DEVICE uint32_t source_index(const moe_gather_axis &axis, uint32_t i)
{
    const uint32_t at = axis.offset + axis.step * (axis.order ? axis.order[axis.first + i] : axis.first + i);
    return axis.block == 1 ? at : at / axis.block;
}

MOE_DEVICE uint32_t load_word(const uint8_t *at, uint32_t bytes)
{
    if (bytes == 4 && reinterpret_cast<uintptr_t>(at) % 4 == 0)
        return __ldg(reinterpret_cast<const uint32_t *>(at));
    if (bytes == 2 && reinterpret_cast<uintptr_t>(at) % 2 == 0)
        return __ldg(reinterpret_cast<const uint16_t *>(at));
    uint32_t word = 0;
    for (uint32_t i = 0; i < bytes; i++)
        word |= static_cast<uint32_t>(__ldg(at + i)) << 8 * i;
    return word;
}

// One row of a stored array.
struct stored_row {
    const moe_gather &g;
    uint32_t bits, word_bytes;
    uint32_t col_shift; // a word has 2^this columns
    uint32_t row_field; // which of a word's rows this is
    bool awq;
    const uint8_t *data;
    bool flawed = false;

    MOE_DEVICE stored_row(const moe_gather &gather, uint32_t row) : g(gather), bits(bits_of(gather.from.type))
    {
        const moe_packing packing = g.from.packing;
        const bool packs_rows = packing == MOE_PACK_ROWS_32 || packing == MOE_PACK_ROWS_32_AWQ;
        word_bytes = packing == MOE_PACK_NONE ? bits / 8 : packing == MOE_PACK_COLS_8 ? 1 : 4;
        awq = packing == MOE_PACK_COLS_32_AWQ || packing == MOE_PACK_ROWS_32_AWQ;
        const uint32_t shift = __ffs(word_bytes * 8) - __ffs(bits), row_shift = packs_rows ? shift : 0;
        col_shift = shift - row_shift;
        row_field = row & ((1U << row_shift) - 1);
        data = static_cast<const uint8_t *>(g.from.data) + (row >> row_shift) * g.from.row_stride_bytes;
    }

    MOE_DEVICE const uint8_t *word_at(uint32_t col) const
    {
        return data + (col >> col_shift) * g.from.col_stride_bytes;
    }

    MOE_DEVICE uint32_t field_shift(uint32_t col) const
    {
        const uint32_t index = row_field + (col & ((1U << col_shift) - 1));
        return (awq ? index / 2 + index % 2 * 4 : index) * bits;
    }

    MOE_DEVICE uint32_t field(uint32_t col) const
    {
        return (load_word(word_at(col), word_bytes) + g.addend) >> field_shift(col) & ~0U >> (32 - bits);
    }

    // What turns a word of two's complement fields into offset ones.
    MOE_DEVICE uint32_t top_bits() const
    {
        return g.from.type == MOE_INT4 ? 0x88888888 : g.from.type == MOE_INT8 ? 0x80808080 : 0;
    }

    MOE_DEVICE uint32_t code(uint32_t col)
    {
        const uint32_t offset = field(col) ^ top_bits() >> (32 - bits);
        if (g.type != MOE_INT4 || bits == 4)
            return offset;
        flawed |= offset - (128 - 8) > 15;
        return (offset - (128 - 8)) & 15;
    }

    MOE_DEVICE float decode(uint32_t raw) const
    {
        switch (g.from.type) {
        case MOE_F32:
            return __uint_as_float(raw);
        case MOE_FP8_E4M3:
            return moe_fp8_e4m3_decode(raw);
        case MOE_E8M0:
            return moe_e8m0_decode(raw);
        default:
            return moe_half_decode(g.from.type, raw);
        }
    }
};

constexpr uint32_t piece_words = GATHER_PIECE_BYTES / 4;

// The usual layouts: whole words of columns, as they are, and AWQ's eight rows to a word. Returns whether it is one.
MOE_DEVICE bool read_whole_piece(const stored_row &from, uint32_t first_col, uint32_t (&words)[piece_words])
{
    const uint32_t word_cols = 32 / from.bits;
    const int64_t col_stride = from.g.from.col_stride_bytes;
    const uint8_t *first = from.word_at(first_col);
    const bool of_columns = (from.bits << from.col_shift) == 8 * from.word_bytes && !from.awq;
    if (reinterpret_cast<uintptr_t>(first) % 4 != 0)
        return false;
    if (of_columns && first_col % word_cols == 0 &&
        (from.word_bytes == 4 ? col_stride % 4 == 0 : col_stride == from.word_bytes)) {
        const int64_t step = from.word_bytes == 4 ? col_stride : 4;
        if (step == 4 && reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0) {
            const uint4 *quads = reinterpret_cast<const uint4 *>(first), both[2] = {__ldg(quads), __ldg(quads + 1)};
            memcpy(words, both, sizeof words);
        } else {
#pragma unroll
            for (uint32_t i = 0; i < piece_words; i++)
                words[i] = __ldg(reinterpret_cast<const uint32_t *>(first + i * step));
        }
    } else if (from.bits == 4 && from.col_shift == 0 && col_stride % 4 == 0) {
        const uint32_t shift = from.field_shift(0);
#pragma unroll
        for (uint32_t i = 0; i < 8 * piece_words; i++, first += col_stride)
            words[i / 8] = __funnelshift_r(words[i / 8], __ldg(reinterpret_cast<const uint32_t *>(first)) >> shift, 4);
    } else {
        return false;
    }
#pragma unroll
    for (uint32_t &word : words)
        word ^= from.top_bits();
    return true;
}

MOE_DEVICE uint32_t zero_code(moe_dtype element)
{
    return element == MOE_INT4 ? 8 : element == MOE_INT8 ? 128 : 0;
}

MOE_DEVICE void write_codes(stored_row &from, uint32_t stored_cols, uint32_t piece, uint8_t *row)
{
    const moe_gather &g = from.g;
    const uint32_t bits = bits_of(g.type), word_cols = 32 / bits, first = piece * piece_words * word_cols;
    uint32_t words[piece_words] = {};
    uint4 *to = reinterpret_cast<uint4 *>(row + piece * GATHER_PIECE_BYTES);
    if (first + piece_words * word_cols <= stored_cols && bits == from.bits && !g.cols.order && g.cols.step == 1 &&
        g.cols.block == 1 && !g.addend && read_whole_piece(from, source_index(g.cols, first), words)) {
        to[0] = {words[0], words[1], words[2], words[3]};
        to[1] = {words[4], words[5], words[6], words[7]};
        return;
    }
#pragma unroll 1
    for (uint32_t i = 0, col = first; i < piece_words; i++) {
        uint32_t word = 0;
#pragma unroll 2
        for (uint32_t shift = 0; shift < 32; shift += bits, col++) {
            const uint32_t padding = col < g.cols.padded ? zero_code(g.type) : 0;
            word |= (col < stored_cols ? from.code(source_index(g.cols, col)) : padding) << shift;
        }
        reinterpret_cast<uint32_t *>(to)[i] = word;
    }
}

MOE_DEVICE void write_zeros(stored_row &from, uint32_t stored_cols, uint32_t piece, uint8_t *row)
{
    const moe_gather &g = from.g;
    const uint32_t first = piece * GATHER_PIECE_VALUES;
    for (uint32_t col = first; col < min(first + GATHER_PIECE_VALUES, g.cols.padded); col++)
        row[col] = col < stored_cols ? from.code(source_index(g.cols, col)) : zero_code(g.type);
}

MOE_DEVICE void write_floats(stored_row &from, uint32_t stored_cols, uint32_t piece, uint8_t *row)
{
    const moe_gather &g = from.g;
    const bool is_scale = g.kind == MOE_GATHER_SCALES, may_not_fit = is_scale && g.type != g.from.type;
    const uint32_t first = piece * GATHER_PIECE_VALUES;
    uint32_t fields[GATHER_PIECE_VALUES];
#pragma unroll
    for (uint32_t i = 0; i < GATHER_PIECE_VALUES; i++)
        fields[i] = first + i < stored_cols ? from.field(source_index(g.cols, first + i)) : 0;
    float v[GATHER_PIECE_VALUES];
#pragma unroll
    for (uint32_t i = 0; i < GATHER_PIECE_VALUES; i++) {
        v[i] = first + i < stored_cols ? from.decode(fields[i]) : is_scale;
        from.flawed |= (is_scale && !isfinite(v[i])) || (may_not_fit && moe_round_to(g.type, v[i]) != v[i]);
    }
    float *to = reinterpret_cast<float *>(row) + first;
    if (first + GATHER_PIECE_VALUES <= g.cols.padded && reinterpret_cast<uintptr_t>(to) % sizeof(float4) == 0) {
        reinterpret_cast<float4 *>(to)[0] = {v[0], v[1], v[2], v[3]};
        reinterpret_cast<float4 *>(to)[1] = {v[4], v[5], v[6], v[7]};
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < GATHER_PIECE_VALUES; i++) {
        if (first + i < g.cols.padded)
            to[i] = v[i];
    }
}

__global__ __launch_bounds__(GATHER_THREADS) void gather_arrays(const __grid_constant__ gather_arrays_args args)
{
    const moe_gather g = args.list[blockIdx.y];
    const uint32_t across = gather_row_items(&g), down = g.rows.padded;
    // Neighbouring threads read neighbouring bytes, whichever way the array lies.
    const bool transposed = g.from.row_stride_bytes && llabs(g.from.row_stride_bytes) < llabs(g.from.col_stride_bytes);
    const uint32_t inner = transposed ? down : across;
    for (uint32_t i = blockIdx.x * GATHER_THREADS + threadIdx.x; i < across * down; i += gridDim.x * GATHER_THREADS) {
        const uint32_t row = transposed ? i % inner : i / inner, item = transposed ? i / inner : i % inner;
        const bool is_stored = row < g.rows.count;
        stored_row from(g, is_stored ? source_index(g.rows, row) : 0);
        uint8_t *to = static_cast<uint8_t *>(g.to) + row * g.to_stride_bytes;
        if (g.kind == MOE_GATHER_CODES)
            write_codes(from, is_stored ? g.cols.count : 0, item, to);
        else if (g.kind == MOE_GATHER_ZEROS)
            write_zeros(from, is_stored ? g.cols.count : 0, item, to);
        else
            write_floats(from, is_stored ? g.cols.count : 0, item, to);
        if (from.flawed)
            atomicMin(args.flawed, g.tag);
    }
}

} // namespace

const void *gather_arrays_kernel(void)
{
    return reinterpret_cast<const void *>(gather_arrays);
}
