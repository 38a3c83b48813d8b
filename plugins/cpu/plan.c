#include "plan.h"

#include "base/code_books.h"

#include <stdlib.h>

/* Normal values have a spread of 1.6, and the activations of a gated expert about 3.6. With all three matrices at
 * these limits, a layer's error is still within 1e-4 with 16-bit inputs, and about 2e-2 with 8-bit ones. */
static const float MOST_INPUT_SPREAD = 3;
static const float MOST_ACTIVATION_SPREAD = 6;
/* An output of 16 bits hides this much more error in its own rounding, and so does a host that allows int8 inputs. */
static const float COARSE_SLACK = 8;

/* ---- Storage ---- */

static void plan_block_storage(cpu_layout *layout)
{
    cpu_codes *codes = &layout->codes;
    codes->block = moe_block_describe(layout->element);
    codes->words = moe_panel_describe(layout->element);
    const uint32_t block_bytes = CPU_PANEL_ROWS * codes->words.words * sizeof(uint32_t);
    codes->slab_bytes = CPU_SLAB_COLS / codes->block.cols * block_bytes;
    layout->codes_bytes = moe_ceil_div(layout->cols, codes->block.cols) * block_bytes;
    layout->scale_type = codes->words.scale_type;
    layout->group_cols = codes->words.scale_cols;
}

cpu_layout cpu_plan_storage(const cpu_pack_spec *spec)
{
    const moe_format *format = &spec->format;
    cpu_layout layout = {.element = cpu_is_decoded(spec) && !moe_is_float(format->element) ? MOE_F32 : format->element,
                         .rows = spec->rows,
                         .cols = spec->cols,
                         .panels = (uint32_t)moe_ceil_div(spec->rows, CPU_PANEL_ROWS),
                         .padded_cols = (uint32_t)moe_round_up(spec->cols, CPU_PANEL_ROWS)};
    layout.group_cols = layout.padded_cols;
    layout.codes_bytes = CPU_PANEL_ROWS * moe_row_bytes(layout.element, layout.padded_cols);
    layout.codes.slab_bytes = CPU_PANEL_ROWS * (uint32_t)moe_row_bytes(layout.element, CPU_SLAB_COLS);
    if (moe_is_float(layout.element))
        return layout;
    layout.scale_type = format->scale_type;
    if (moe_is_block_type(layout.element))
        plan_block_storage(&layout);
    else if (format->block_cols < spec->cols)
        layout.group_cols = format->block_cols;
    layout.groups = (uint32_t)moe_ceil_div(layout.padded_cols, layout.group_cols);
    const uint64_t count = (uint64_t)CPU_PANEL_ROWS * layout.groups;
    layout.scales_bytes = moe_row_bytes(layout.scale_type, count);
    layout.zeros_bytes = layout.codes.block.has_mins              ? moe_row_bytes(MOE_F16, count)
                         : format->flags & MOE_FORMAT_ZERO_POINTS ? count
                                                                  : 0;
    return layout;
}

/* ---- Codes ---- */

static void set_entry(cpu_book *book, size_t index, uint32_t entry)
{
    book->entries[index] = (uint16_t)entry;
    if (index < CPU_MOST_PLANE_ENTRIES) {
        book->planes[0][index] = (uint8_t)entry;
        book->planes[1][index] = (uint8_t)(entry >> 8);
    }
}

/* The offset is the least that makes them unsigned: small bytes let 16-bit sums hold more products. */
static void set_levels(cpu_codes *codes, const int8_t levels[16])
{
    for (size_t i = 0; i < 16; i++)
        codes->offset = MOE_MAX(codes->offset, -levels[i]);
    for (size_t i = 0; i < 16; i++) {
        codes->levels[i] = (uint8_t)(levels[i] + codes->offset);
        codes->largest = MOE_MAX(codes->largest, codes->levels[i]);
    }
}

/* A book uses at most eight values, or four if its entries have eight columns. A field is the number of one. */
static void plan_book(const int8_t *values, cpu_codes *codes, cpu_book *book)
{
    const size_t cols = codes->block.entry_cols;
    const bool is_ternary = codes->block.kind == MOE_BLOCK_TERNARY;
    int8_t distinct[8] = {0};
    size_t count = 0;
    for (size_t index = 0; index < (size_t)1 << codes->block.code_bits; index++) {
        uint32_t entry = 0;
        int8_t row[8] = {0};
        memcpy(row, values + index * cols, cols);
        for (size_t col = 0; col < cols; col++) {
            size_t field = 0;
            while (field < count && distinct[field] != row[col])
                field++;
            if (field == count)
                distinct[count++] = row[col];
            entry |= (uint32_t)field << (cols == 8 ? 2 * col : col % 2 * 8 + col / 2 * 4);
        }
        set_entry(book, index, entry);
    }
    int8_t levels[16];
    for (size_t i = 0; i < 16; i++) {
        const int sign = i < 8 ? 1 : -1;
        levels[i] = (int8_t)(is_ternary ? 8 * distinct[i % 8] + sign : sign * distinct[i % 8]);
    }
    set_levels(codes, levels);
}

static void plan_codes(moe_dtype element, cpu_codes *codes, cpu_book *book)
{
    const moe_block_info *block = &codes->block;
    const int8_t *values = moe_code_book(element == MOE_FP4_E2M1 ? MOE_BLOCK_MXFP4 : element);
    const bool is_fp4 = values == moe_code_book(MOE_BLOCK_MXFP4);
    codes->book = book;
    codes->bits = block->cols ? block->code_bits : moe_type_bits(element);
    codes->level_unit = is_fp4 ? 0.5F : ldexpf(1, block->unit_shift); /* FP4's levels are its values doubled */
    if (moe_is_float(element) || element == MOE_FP8_E4M3) {
        codes->kind = CPU_CODES_FLOAT;
        for (uint8_t code = 0; element == MOE_FP8_E4M3 && code < 0x80; code++)
            set_entry(book, code, moe_bf16_encode(moe_fp8_e4m3_decode(code)));
    } else if (block->entry_cols) {
        codes->kind = CPU_CODES_BOOK;
        plan_book(values, codes, book);
    } else if (values) {
        codes->kind = CPU_CODES_TABLE;
        int8_t levels[16];
        set_levels(codes, memcpy(levels, values, sizeof levels));
    } else {
        codes->kind = element == MOE_BLOCK_TQ1_0 ? CPU_CODES_TRITS : CPU_CODES_LINEAR;
        codes->largest = (int32_t)ldexpf(1, (int)codes->bits) - 1;
        codes->offset = block->cols ? block->zero : (codes->largest + 1) / 2;
    }
}

/* ---- Inputs ---- */

/* The most columns, up to `most`, over which no weight's scale changes. */
static uint32_t uniform_cols(const cpu_layout *layout, uint32_t most)
{
    const uint32_t group_cols = layout->codes.words.field_bits ? layout->codes.block.group_cols : layout->group_cols;
    uint32_t cols = most;
    while (group_cols < layout->padded_cols && group_cols % cols != 0)
        cols /= 2;
    return cols;
}

static cpu_encoding plan_float_inputs(const moe_op_config *config, const cpu_kernels *kernels, moe_role role,
                                      const cpu_layout *layout, bool allows_int8)
{
    const bool is_exact = config->needs & MOE_NEEDS_QUANTIZED_INPUTS; /* FP8 inputs must not be rounded again */
    const bool is_bf16 = config->dtype == MOE_BF16 && !is_exact;
    const uint32_t block_cols = uniform_cols(layout, CPU_SLAB_COLS);
    if (layout->element == MOE_BF16 && is_bf16 && kernels->bf16_dot)
        return (cpu_encoding){.type = CPU_INPUT_BF16, .block_cols = block_cols};
    /* Two planes keep 16 bits, which is too few only where nothing else is rounded. */
    const bool needs_f32 = layout->element == MOE_F32 || role == MOE_ROLE_ROUTER ||
                           (config->dtype == MOE_F32 && layout->element != MOE_FP8_E4M3 && !allows_int8);
    if (!kernels->tiles || needs_f32 || block_cols < cpu_line_cols(CPU_INPUT_BF16))
        return (cpu_encoding){.type = CPU_INPUT_F32, .block_cols = 16};
    const bool are_bf16_already =
        is_bf16 && role != MOE_ROLE_DOWN && !(config->needs & (MOE_NEEDS_WEIGHT_ON_INPUT | MOE_NEEDS_FP8_INPUT_CODES));
    return (cpu_encoding){.type = allows_int8 || are_bf16_already ? CPU_INPUT_BF16 : CPU_INPUT_SPLIT_BF16,
                          .block_cols = block_cols};
}

static cpu_encoding plan_integer_inputs(const moe_op_config *config, const cpu_kernels *kernels, moe_role role,
                                        const cpu_layout *layout, bool allows_int8)
{
    const cpu_codes *codes = &layout->codes;
    const bool is_coarse = config->dtype != MOE_F32 || allows_int8;
    cpu_encoding input = {.type = allows_int8 ? CPU_INPUT_INT8 : CPU_INPUT_SPLIT16,
                          .block_cols = uniform_cols(layout, kernels->tiles && is_coarse ? CPU_SLAB_COLS : 32),
                          .code_offset = codes->offset,
                          .is_transposed = codes->kind == CPU_CODES_BOOK,
                          .most_spread = role == MOE_ROLE_DOWN ? MOST_ACTIVATION_SPREAD : MOST_INPUT_SPREAD};
    /* Tiles spend more on scaling a block than on multiplying it, so they take long blocks, which need more bits. */
    if (input.block_cols > 32)
        input.type = CPU_INPUT_SPLIT16;
    /* Two products must fit a 16-bit sum. Where no more do, one plane of words is faster than two of bytes. */
    if (!kernels->wide_dot && codes->largest > (allows_int8 ? 127 : 63)) {
        input.type = CPU_INPUT_INT16;
        input.block_cols = 16;
    }
    if (is_coarse && input.type != CPU_INPUT_INT8)
        input.most_spread *= COARSE_SLACK;
    return input;
}

void cpu_plan_kernel(const moe_op_config *config, const cpu_kernels *kernels, moe_role role, cpu_layout *layout,
                     cpu_book *book)
{
    const bool allows_int8 = (config->flags & MOE_OP_ALLOW_INT8_INPUTS) && !(config->flags & MOE_OP_KEEP_INPUTS) &&
                             !(config->needs & MOE_NEEDS_QUANTIZED_INPUTS);
    plan_codes(layout->element, &layout->codes, book);
    layout->input = layout->codes.kind == CPU_CODES_FLOAT
                        ? plan_float_inputs(config, kernels, role, layout, allows_int8)
                        : plan_integer_inputs(config, kernels, role, layout, allows_int8);
    kernels->choose(layout);
}
