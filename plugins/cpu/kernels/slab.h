/* A slab is up to 256 columns of a panel, made ready for the dot products in the first-level cache: a byte or a bf16
 * for each weight, and f32 scales. So each format needs only its way into a slab, and each dot product only its way
 * out. */
#ifndef MOE_CPU_SLAB_H
#define MOE_CPU_SLAB_H

#include "vector.h"

enum {
    SLAB_BLOCKS = CPU_SLAB_COLS / 16, /* at most */
    /* The hardware follows one stream in each page, and a core reads several streams faster than one. */
    STREAMS = 4
};

/* weight = scale * (byte - offset) - min */
typedef struct slab {
    const uint8_t *weights; /* [words][32 rows], a word being four bytes or two bf16 */
    int32_t offset;
    size_t col;
    size_t cols;
    size_t blocks;
    uint32_t scale_shift; /* block b has scales[b >> scale_shift] */
    vf scales[SLAB_BLOCKS][PANEL_VECTORS];
    vf mins[SLAB_BLOCKS][PANEL_VECTORS];
} slab;

/* Memory is busy only while something is asked of it, so the work on a slab is cut into steps, and each step asks for
 * its share of what lies ahead. That is one slab's worth, in a piece for each stream. */
typedef struct lookahead {
    const uint8_t *next[STREAMS];
    size_t piece_bytes; /* that are left */
    size_t step_bytes;
} lookahead;

/* Splits off the first `bytes` of each piece, for so many steps. */
INLINE lookahead take_lookahead(lookahead *all, size_t bytes, size_t steps)
{
    lookahead taken = *all;
    taken.step_bytes = (uint32_t)(bytes + steps - 1) / (uint32_t)steps;
    all->piece_bytes -= bytes;
    UNROLL
    for (size_t i = 0; i < STREAMS; i++)
        all->next[i] += bytes;
    return taken;
}

/* With `bytes` no less than a step's, and best a constant. */
INLINE void look_ahead_by(lookahead *ahead, size_t bytes)
{
    UNROLL_BY_4
    for (size_t offset = 0; offset < bytes; offset += LINE_BYTES) {
        UNROLL
        for (size_t i = 0; i < STREAMS; i++)
            __builtin_prefetch(ahead->next[i] + offset);
    }
    UNROLL
    for (size_t i = 0; i < STREAMS; i++)
        ahead->next[i] += ahead->step_bytes;
}

INLINE void look_ahead(lookahead *ahead)
{
    look_ahead_by(ahead, ahead->step_bytes);
}

/* The codes of a slab of the panel or, past its end, of the following one. Failing that, any that have been read. */
INLINE const uint8_t *slab_codes(const cpu_layout *layout, const cpu_panel *panel, size_t index)
{
    const size_t slabs = moe_ceil_div(layout->padded_cols, CPU_SLAB_COLS);
    if (index < slabs)
        return panel->codes + index * layout->codes.slab_bytes;
    return panel->following ? panel->following + (index - slabs) * layout->codes.slab_bytes : panel->codes;
}

/* Sets the slab's place and what to fetch meanwhile, and returns its codes. */
INLINE const uint8_t *place_slab(const cpu_layout *layout, const cpu_panel *panel, size_t col, slab *self,
                                 lookahead *ahead)
{
    const size_t index = col / CPU_SLAB_COLS;
    self->col = col;
    self->cols = MOE_MIN(layout->padded_cols - col, CPU_SLAB_COLS);
    self->blocks = (uint32_t)(self->cols + layout->input.block_cols - 1) / layout->input.block_cols;
    ahead->piece_bytes = layout->codes.slab_bytes / STREAMS;
    /* Each stream is in another slab, and so in another page. A slab's first piece is asked for earliest. */
    UNROLL
    for (size_t i = 0; i < STREAMS; i++)
        ahead->next[i] = slab_codes(layout, panel, index + STREAMS - i) + i * ahead->piece_bytes;
    return panel->codes + index * layout->codes.slab_bytes;
}

/* ---- Scales ---- */

INLINE void read_typed_groups(moe_dtype type, const cpu_layout *layout, const cpu_panel *panel, slab *self)
{
    const uint32_t bytes = moe_type_bits(type) / 8, block_cols = layout->input.block_cols;
    const uint32_t group_cols = layout->group_cols;
    const uint8_t *scales = panel->scales + (size_t)((uint32_t)self->col / group_cols) * CPU_PANEL_ROWS * bytes;
    for (uint32_t b = 0, blocks = (uint32_t)self->blocks, within = (uint32_t)self->col % group_cols; b < blocks; b++) {
        const uint8_t *after = load_typed_scales(type, bytes, scales, self->scales[b]);
        within += block_cols;
        scales = within == group_cols ? after : scales;
        within = within == group_cols ? 0 : within;
    }
}

/* Zero points, or the f16 minimums of a block type. */
INLINE void read_group_mins(const cpu_layout *layout, const cpu_panel *panel, slab *self)
{
    const bool is_f16 = layout->codes.block.has_mins;
    const uint32_t group_bytes = CPU_PANEL_ROWS * (is_f16 ? 2 : 1), group_cols = layout->group_cols;
    const uint8_t *zeros = panel->zeros + (size_t)((uint32_t)self->col / group_cols) * group_bytes;
    for (uint32_t b = 0, within = (uint32_t)self->col % group_cols; b < self->blocks; b++) {
        __builtin_prefetch(zeros + PREFETCH_BYTES / 2);
        UNROLL
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            self->mins[b][v] = is_f16
                                   ? load_f16(zeros + v * LANES * 2)
                                   : to_float(load_u8(zeros + v * LANES) - layout->codes.offset) * self->scales[b][v];
        within += layout->input.block_cols;
        zeros += within == group_cols ? group_bytes : 0;
        within = within == group_cols ? 0 : within;
    }
}

static void read_groups(const cpu_layout *layout, const cpu_panel *panel, slab *self)
{
    self->scale_shift = 0;
    if (layout->scale_type == MOE_BF16)
        read_typed_groups(MOE_BF16, layout, panel, self);
    else if (layout->scale_type == MOE_E8M0)
        read_typed_groups(MOE_E8M0, layout, panel, self);
    else if (layout->scale_type == MOE_F16)
        read_typed_groups(MOE_F16, layout, panel, self);
    else if (layout->scale_type == MOE_F32)
        read_typed_groups(MOE_F32, layout, panel, self);
    else
        read_typed_groups(MOE_FP8_E4M3, layout, panel, self);
    if (panel->zeros)
        read_group_mins(layout, panel, self);
}

/* Each result is unit * (base + step * field), which is exact. A field in bits 15 to 22 of the float 256 adds itself to
 * it, which saves a conversion. */
INLINE void read_sized_fields(uint32_t bits, const uint8_t *fields, size_t words, const uint8_t *units, float base,
                              float step, vf (*to)[PANEL_VECTORS])
{
    __builtin_prefetch(units + PREFETCH_BYTES / 8);
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        const vf unit = load_f16(units + v * LANES * 2), slope = unit * step, intercept = unit * (base - 256 * step);
        for (size_t word = 0; word < words; word++) {
            const vu packed = (vu)load(fields + word * WORD_BYTES + v * VECTOR_BYTES);
            UNROLL
            for (uint32_t i = 0, at = 0; at < 32; i++, at += bits) {
                const vu field = (at < 15 ? packed << (15 - at) : packed >> (at - 15)) & ((1U << bits) - 1) << 15;
                to[word * (32 / bits) + i][v] = fused((vf)(field | (vu)splat(256)), slope, intercept);
            }
        }
    }
}

/* A slab of such a type is one block. */
INLINE void read_fields(uint32_t bits, const cpu_layout *layout, const cpu_panel *panel, const uint8_t *codes,
                        slab *self)
{
    const moe_block_info *block = &layout->codes.block;
    const size_t words = layout->codes.words.mins_at, units = self->col / CPU_SLAB_COLS * CPU_PANEL_ROWS * 2;
    self->scale_shift = block->group_cols > layout->input.block_cols;
    read_sized_fields(bits, codes, words, panel->scales + units, (float)block->scale_base, (float)block->scale_step,
                      self->scales);
    if (panel->zeros)
        read_sized_fields(bits, codes + words * WORD_BYTES, words, panel->zeros + units, 0, 1, self->mins);
}

static void read_scales(const cpu_layout *layout, const cpu_panel *panel, const uint8_t *codes, slab *self)
{
    if (layout->codes.words.field_bits == 4)
        read_fields(4, layout, panel, codes, self);
    else if (layout->codes.words.field_bits == 8)
        read_fields(8, layout, panel, codes, self);
    else
        read_groups(layout, panel, self);
}

#endif
