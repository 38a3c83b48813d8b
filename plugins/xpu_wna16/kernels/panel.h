/* What gemv and gemm share: reading a panel, and the epilogue. They are built for a type of codes, WEIGHTS, and a
 * width of sub-groups, LANES. A float2 holds the values of a lane's two rows. */
#ifndef XPU_KERNELS_PANEL_H
#define XPU_KERNELS_PANEL_H

#include "common.h"
#include "common/soft_cap.h"

enum {
    BITS = WEIGHTS == XPU_F16 ? 16 : ((WEIGHTS == XPU_INT8) | (WEIGHTS == XPU_FP8_E4M3)) ? 8 : 4,
    IS_INTEGER = (WEIGHTS == XPU_INT4) | (WEIGHTS == XPU_INT8),
    IS_FP8 = WEIGHTS == XPU_FP8_E4M3,
    IS_FP4 = WEIGHTS == XPU_FP4_E2M1,
    HAS_GROUPS = IS_INTEGER | IS_FP8, /* whose scales apply to sums */
    CODE_MASK = BITS == 4 ? 0xf : 0xff,
    WORD_COLS = 32 / BITS,
    STEP_WORDS = BITS * 2 * LANES
};

INLINE global const uint *find_panel(global const uint *matrix, xpu_layout layout, uint expert, uint panel)
{
    return matrix + ((ulong)expert * layout.panels + panel) * layout.panel_words;
}

INLINE float2 read_floats(global const uint *panel, uint plane)
{
    return as_float2(intel_sub_group_block_read2(panel + plane * LANES));
}

/* The planes of a step's group. One read without a branch serves every format: the codes follow the scales, so what it
 * takes past a group's end is still in the panel. Xe has no integer division, hence the reciprocal. */
INLINE uint3 read_group(global const uint *panel, xpu_layout layout, uint step)
{
    const uint group = mul_hi(2 * step, layout.group_reciprocal);
    global const uint *planes = panel + XPU_SCALES_PLANE * LANES + group * layout.group_words;
    return (uint3)(intel_sub_group_block_read2(planes), intel_sub_group_block_read(planes + layout.zeros_at));
}

INLINE float2 group_scales(xpu_layout layout, uint3 group)
{
    const uint low = layout.scale_type == XPU_F32 ? group.x : group.x << 16;
    const uint high = layout.scale_type == XPU_F32 ? group.y : group.x & 0xffff0000;
    const half2 halves = as_half2(group.x);
    return (float2)(layout.scale_type == XPU_F16 ? halves.x : as_float(low),
                    layout.scale_type == XPU_F16 ? halves.y : as_float(high));
}

INLINE float2 group_zeros(xpu_layout layout, uint3 group)
{
    const uint zeros = layout.zeros_at ? group.z : (CODE_MASK + 1) / 2 * 0x10001;
    return (float2)(zeros & 0xffff, zeros >> 16);
}

INLINE uint read_fp4_scales(global const uint *panel, uint step)
{
    return IS_FP4 ? intel_sub_group_block_read(panel + (XPU_SCALES_PLANE + step) * LANES) : 0;
}

/* Of a lane's two rows, for half a step. */
INLINE half2 fp4_scales(uint scales, uint fragment)
{
    return as_half2((scales >> xpu_fp4_scale_shift(fragment, 0) & 0x00ff00ff) << XPU_FP4_SCALE_PLACE);
}

/* The floating-point codes of an even column and the next, as f16; FP8 and FP4 still lack their gain. */
INLINE half2 widen_pair(uint word, uint col)
{
    const uint on_top = word << (16 - BITS - xpu_code_shift(BITS, col));
    const uint magnitudes = IS_FP4 ? on_top >> 3 & 0x0e000e00 : on_top >> 1 & 0x3f803f80;
    return as_half2(BITS == 16 ? word : (on_top & 0x80008000) | magnitudes);
}

/* ---- The epilogue ---- */

/* Comparisons, unlike min and max, let a NaN through. */
INLINE float activate(xpu_epilogue epilogue, float v)
{
    if (epilogue.function == XPU_SITU)
        return soft_cap(v, epilogue.alpha) * sigmoid(v);
    if (epilogue.function == XPU_SILU_THEN_LIMIT)
        v *= sigmoid(epilogue.alpha * v);
    v = v > epilogue.limit ? epilogue.limit : v;
    if (epilogue.function == XPU_SILU_THEN_LIMIT)
        return v;
    if (epilogue.function == XPU_RELU2)
        return v < 0 ? 0 : v * v;
    if (epilogue.function == XPU_GELU)
        return 0.5f * v * (1 + erf(v * M_SQRT1_2_F));
    /* (1 + tanh(u)) / 2 is sigmoid(2 u). */
    const float slope = epilogue.function == XPU_GELU_TANH ? 1.5957691216f + 0.0713548163f * v * v : epilogue.alpha;
    return v * sigmoid(slope * v);
}

INLINE float clamp_up(xpu_epilogue epilogue, float up)
{
    if (epilogue.function == XPU_SITU)
        return soft_cap(up, epilogue.up_offset);
    up = up > epilogue.limit ? epilogue.limit : up;
    return (up < -epilogue.limit ? -epilogue.limit : up) + epilogue.up_offset;
}

/* Finishes and stores the products of a lane's two rows. `to` is the place of the first result. */
INLINE void finish_pair(xpu_epilogue epilogue, float2 products, global float *to)
{
    const uint results = epilogue.kind == XPU_GATE_IN_PANEL ? 1 : 2;
    for (uint i = 0; i < results; i++, to += LANES, products = products.yx) {
        const float2 pair = epilogue.kind == XPU_GATE_IN_OUTPUT ? (float2)(*to, products.x) : products;
        float result = epilogue.kind == XPU_STORE ? pair.x : activate(epilogue, pair.x);
        if (epilogue.kind >= XPU_GATE_IN_PANEL)
            result *= clamp_up(epilogue, pair.y);
        *to = result;
    }
}

INLINE global float *find_output(global float *output, xpu_epilogue epilogue, uint row, uint panel)
{
    const uint results = epilogue.kind == XPU_GATE_IN_PANEL ? LANES : 2 * LANES;
    return output + (ulong)row * epilogue.stride + panel * results;
}

#endif
