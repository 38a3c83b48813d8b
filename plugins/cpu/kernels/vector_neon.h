/* vector.h on aarch64, with or without the dot-product extension. */
#ifndef MOE_CPU_VECTOR_NEON_H
#define MOE_CPU_VECTOR_NEON_H

#include <arm_neon.h>

#define WIDE_DOT 1
#define SIGNED_DOT 1
#define BF16_DOT 0
#define WORD_PERMUTES 0
#define BYTE_PERMUTES 0

INLINE vf fused(vf a, vf b, vf c)
{
    return vfmaq_f32(c, a, b);
}

INLINE vi round_to_int(vf values)
{
    return vcvtnq_s32_f32(values);
}

INLINE vi larger(vi a, vi b)
{
    return vmaxq_s32(a, b);
}

INLINE int32_t largest_lane(vi values)
{
    return vmaxvq_s32(values);
}

INLINE int32_t sum_lanes(vi values)
{
    return vaddvq_s32(values);
}

INLINE uint8x8_t load_four_bytes(const void *from)
{
    return vreinterpret_u8_s32(vdup_n_s32(*(const unaligned_i32 *)from));
}

INLINE vi load_u8(const void *from)
{
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(from))));
}

INLINE vi load_u16(const void *from)
{
    return (vi)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
}

INLINE vf load_f16(const void *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE vf load_fp8(const void *from)
{
    const int16x4_t shifted = vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load_four_bytes(from)), 7));
    return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shifted, vdup_n_s16(0x4000))));
}

INLINE void store_8(void *to, vi values)
{
    const int16x4_t halves = vmovn_s32(values);
    *(unaligned_i32 *)to = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
}

INLINE void store_16(void *to, vi values)
{
    vst1_u8(to, vreinterpret_u8_s16(vmovn_s32(values)));
}

INLINE void store_f16(void *to, vf values)
{
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

INLINE vi repeat_table(const uint8_t *table)
{
    return (vi)load(table);
}

INLINE vi look_up(vi table, vi indices)
{
    return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices & 0xf);
}

INLINE vi dot_bytes(vi sums, vi weights, const int8_t *inputs, size_t index)
{
    const int8x16_t codes = (int8x16_t)weights;
#if defined(__ARM_FEATURE_DOTPROD)
    /* One load serves four calls. The lane must be a literal. */
    const int8x16_t sixteen = vld1q_s8(inputs + index / 4 * 16);
    switch (index % 4) {
    case 0:
        return vdotq_laneq_s32(sums, codes, sixteen, 0);
    case 1:
        return vdotq_laneq_s32(sums, codes, sixteen, 1);
    case 2:
        return vdotq_laneq_s32(sums, codes, sixteen, 2);
    default:
        return vdotq_laneq_s32(sums, codes, sixteen, 3);
    }
#else
    const int8x16_t four = (int8x16_t)splat_word(inputs + index * 4);
    const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(four)));
    return sums + vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(codes, four)));
#endif
}

#endif
