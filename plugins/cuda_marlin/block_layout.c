/* Works out the layout of block_layout.h for a format. */
#include "base/code_books.h"
#include "cuda_marlin/bank.h"
#include "cuda_marlin/block_book_data.h"

#include <stdlib.h>
#include <string.h>

enum {
    LANES = 32,
    LEVEL_BIAS = 64 /* of a table's bytes; twice as much if they need all eight bits */
};

/* Units stay under 2^15. With these and block_scale_gain, a scale stays under 2^7, so that no weight overflows fp16. */
static const float unit_gain = 0x1p-8F, e4m3_gain = 0x1p-2F;

/* Appends a plane to a fragment, and returns where it starts. */
static uint32_t add_plane(block_layout *l, uint32_t lane_bits)
{
    const uint32_t start = l->fragment_bytes;
    l->fragment_bytes += LANES * lane_bits / 8;
    return start;
}

static void lay_out_bits(block_layout *l, uint32_t bits)
{
    l->form = bits == 8 ? FORM_BYTES : FORM_BITS;
    l->fills_bytes = bits == 8;
    l->has_fours = (bits & 4) != 0;
    add_plane(l, 32 * (bits & 12));
    l->twos_at = add_plane(l, 32 * (bits & 2));
    l->twos_mask = bits & 2 ? 0x03030303U << (bits & 4) : 0;
    l->ones_at = add_plane(l, 32 * (bits & 1));
    l->ones_mask = bits & 1 ? 0x01010101U << (bits - 1) : 0;
}

/* A nibble is the number of a level, with the sign above it. */
static void find_book(block_layout *l, moe_dtype element, bool ternary)
{
    size_t i = 0;
    while (books[i].type != (ternary ? MOE_BLOCK_IQ1_S : element))
        i++;
    l->book = books[i].first_word;
    uint8_t table[16] = {0};
    for (uint32_t sign_bit = l->sign_mask % 16, nibble = 0; nibble < 2 * sign_bit; nibble++) {
        const int level = (int)books[i].levels[nibble % sign_bit], sign = nibble & sign_bit ? -1 : 1;
        table[nibble] = (uint8_t)(LEVEL_BIAS + (ternary ? 8 * level + sign : sign * level));
    }
    memcpy(l->table, table, sizeof table);
}

static void lay_out_table(block_layout *l, const int8_t *book)
{
    int8_t levels[16];
    memcpy(levels, book, sizeof levels);
    l->form = FORM_TABLE;
    add_plane(l, 32 * 4);
    for (uint32_t i = 0; i < 16; i++)
        l->fills_bytes |= abs(levels[i]) >= LEVEL_BIAS;
    for (uint32_t i = 0; i < 16; i++)
        l->table[i / 4] |= (uint32_t)((LEVEL_BIAS << l->fills_bytes) + levels[i]) << i % 4 * 8;
}

static void lay_out_book(block_layout *l, moe_dtype element, moe_block_info info)
{
    const bool ternary = info.kind == MOE_BLOCK_TERNARY;
    l->form = FORM_BOOK;
    l->short_entries = info.entry_cols == 4;
    const uint32_t entries = CHUNK_STEPS * 8 / info.entry_cols;
    add_plane(l, 8 * entries);
    l->high_bits = info.code_bits - 8;
    l->high_lane_bits = entries * (l->high_bits + ternary);
    l->high_at = add_plane(l, l->high_lane_bits);
    l->signs_at = ternary ? 0 : add_plane(l, 32);
    l->sign_mask = l->short_entries ? 0x88888888 : 0x44444444;
    find_book(l, element, ternary);
}

/* Returns the byte that stands for a level of 0. */
static uint32_t lay_out_codes(block_layout *l, moe_dtype element, moe_block_info info)
{
    if (element == MOE_BLOCK_TQ1_0) {
        l->form = FORM_TRITS;
        add_plane(l, 32 + 24);
    } else if (info.kind == MOE_BLOCK_LINEAR) {
        lay_out_bits(l, info.code_bits);
    } else if (info.kind == MOE_BLOCK_TABLE) {
        lay_out_table(l, moe_code_book(element));
    } else {
        lay_out_book(l, element, info);
    }
    return info.kind == MOE_BLOCK_LINEAR ? (uint32_t)info.zero : (uint32_t)LEVEL_BIAS << l->fills_bytes;
}

/* A field is the top of the mantissa of a number from 1 to 2. With no bits it is `base`. */
static field_layout integer_fields(uint32_t bits, int32_t base, int32_t step, float gain)
{
    const float span = (float)(step * (1 << bits));
    return (field_layout){.bits = bits,
                          .shift = 9,
                          .mask = ((1U << bits) - 1) << (23 - bits),
                          .fill = moe_f32_bits(1),
                          .factor = span * gain,
                          .addend = ((float)base - span) * gain};
}

static field_layout f16_fields(float gain)
{
    return (field_layout){.bits = 16, .shift = 3, .mask = 0x8fffe000, .factor = 0x1p112F * gain};
}

static uint32_t field_bits(uint32_t bits)
{
    return (uint32_t)moe_round_up(bits, 4);
}

/* These two return the gain of the scales. `level_gain` is that of a byte less the centre, which offsets must share. */
static float lay_out_block_scales(block_layout *l, moe_dtype element, moe_block_info info, float level_gain)
{
    l->groups = CHUNK_COLS / info.group_cols;
    l->has_mins = info.has_mins;
    if (element == MOE_BLOCK_NVFP4) {
        l->scales = (field_layout){.bits = 8, .shift = 4, .mask = 0x07f00000, .factor = 0x1p120F * e4m3_gain};
        return 2 * e4m3_gain; /* its levels are doubled */
    }
    const float shift = ldexpf(1, -info.unit_shift);
    if (info.cols == MOE_PART_COLS) {
        l->scales = f16_fields(unit_gain);
        l->mins = info.has_mins ? f16_fields(unit_gain * level_gain) : l->mins;
        return unit_gain * shift;
    }
    const float gain = block_scale_gain();
    l->unit_bytes = info.has_mins ? 4 : 2;
    l->scales = integer_fields(field_bits(info.scale_bits), info.scale_base, info.scale_step, gain);
    l->mins = integer_fields(field_bits(info.min_bits), 0, 1, gain * level_gain);
    return gain * shift;
}

static float lay_out_integer_scales(block_layout *l, const projection *p, float level_gain)
{
    l->has_mins = l->has_zero_points = (p->format.flags & MOE_FORMAT_ZERO_POINTS) != 0;
    l->groups = p->group_cols == STEP_COLS ? 4 : 2;
    if (p->group_cols >= CHUNK_COLS) {
        l->unit_bytes = l->has_mins ? 4 : 2;
        l->scales = integer_fields(0, 1, 0, unit_gain);
        l->mins = integer_fields(0, 1, 0, level_gain);
    } else {
        l->scales = f16_fields(unit_gain);
        l->mins = integer_fields(l->has_mins ? field_bits(moe_integer_bits(p->format.element)) : 0, 0, 1, level_gain);
    }
    return unit_gain;
}

block_layout describe_blocks(const projection *p)
{
    const moe_dtype element = p->format.element, dtype = p->config->dtype;
    const uint32_t integer_bits = moe_integer_bits(element);
    moe_block_info info = moe_block_describe(element);
    if (integer_bits) {
        info.code_bits = integer_bits;
        info.zero = p->format.flags & MOE_FORMAT_ZERO_POINTS ? 0 : 1 << (integer_bits - 1);
    }
    block_layout l = {0};
    const uint32_t zero = lay_out_codes(&l, element, info);
    const float level_gain = block_level_gain(dtype == MOE_BF16);
    l.gain = level_gain * (info.group_cols ? lay_out_block_scales(&l, element, info, level_gain)
                                           : lay_out_integer_scales(&l, p, level_gain));

    const uint32_t centre = l.has_mins ? (1U << info.code_bits) / 2 : zero;
    l.centre_offset = (float)(centre - zero) * level_gain;
    l.minus_centre =
        moe_half_encode(dtype, -(float)(dtype == MOE_BF16 ? centre : 1024 + centre) * level_gain) * 0x10001U;
    l.scales.at = 2 * l.fragment_bytes;
    l.mins.at = l.scales.at + STRIP_ROWS * l.groups * l.scales.bits / 8;
    l.record_bytes = l.mins.at + STRIP_ROWS * l.groups * l.mins.bits / 8;
    return l;
}
