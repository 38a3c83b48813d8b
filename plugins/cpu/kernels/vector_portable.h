/* vector.h for any little-endian CPU. The compiler maps it to whatever vectors the baseline has. */
#ifndef MOE_CPU_VECTOR_PORTABLE_H
#define MOE_CPU_VECTOR_PORTABLE_H

#define WIDE_DOT 0
#define SIGNED_DOT 0
#define BF16_DOT 0
#define WORD_PERMUTES 0
#define BYTE_PERMUTES 0

typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t lane_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint16_t lane_halves __attribute__((vector_size(LANES * 2), aligned(1), may_alias));

INLINE vf fused(vf a, vf b, vf c)
{
    return a * b + c;
}

/* For magnitudes below 2^22: past the aligner, the last place of a float is 1. */
INLINE vi round_to_int(vf values)
{
    const vf aligner = splat(0x1.8p23F);
    return (vi)(((vu)(values + aligner) & 0x7fffff) - 0x400000);
}

INLINE vi larger(vi a, vi b)
{
    return (vi)choose(a > b, (vf)a, (vf)b);
}

INLINE int32_t largest_lane(vi values)
{
    int32_t largest = values[0];
    for (size_t lane = 1; lane < LANES; lane++)
        largest = MOE_MAX(largest, values[lane]);
    return largest;
}

INLINE int32_t sum_lanes(vi values)
{
    int32_t sum = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        sum += values[lane];
    return sum;
}

INLINE vi load_u8(const void *from)
{
    return __builtin_convertvector(*(const lane_bytes *)from, vi);
}

INLINE vi load_u16(const void *from)
{
    return __builtin_convertvector(*(const lane_halves *)from, vi);
}

/* The conversions and the table are calls, or their loops would be copied into every unrolled kernel. */
static __attribute__((noinline)) vf widen_f16(vi codes)
{
    vf values = {0};
    for (size_t lane = 0; lane < LANES; lane++)
        values[lane] = moe_f16_decode((uint16_t)codes[lane]);
    return values;
}

INLINE vf load_f16(const void *from)
{
    return widen_f16(load_u16(from));
}

INLINE vf load_fp8(const void *from)
{
    const vi codes = load_u8(from);
    return widen_f16((codes & 0x80) << 8 | (codes & 0x7f) << 7);
}

INLINE void store_8(void *to, vi values)
{
    *(lane_bytes *)to = __builtin_convertvector(values, lane_bytes);
}

INLINE void store_16(void *to, vi values)
{
    *(lane_halves *)to = __builtin_convertvector(values, lane_halves);
}

INLINE void store_f16(void *to, vf values)
{
    for (size_t lane = 0; lane < LANES; lane++)
        moe_store_float(MOE_F16, to, lane, values[lane]);
}

INLINE vi repeat_table(const uint8_t *table)
{
    return (vi)load(table);
}

static __attribute__((noinline)) vi look_up(vi table, vi indices)
{
    uint8_t levels[VECTOR_BYTES], bytes[VECTOR_BYTES];
    store(levels, (vf)table);
    store(bytes, (vf)(indices & 0x0f0f0f0f));
    for (size_t i = 0; i < VECTOR_BYTES; i++)
        bytes[i] = levels[bytes[i]];
    return (vi)load(bytes);
}

INLINE vi dot_bytes(vi sums, vi weights, const int8_t *inputs, size_t index)
{
    const vu16 four = (vu16)splat_word(inputs + index * 4);
    const vu16 even = (vu16)((vi16)(four << 8) >> 8);
    const vu16 odd = (vu16)((vi16)four >> 8);
    return (vi)((vu16)sums + ((vu16)weights & 0xff) * even + ((vu16)weights >> 8) * odd);
}

INLINE vi dot_words(vi a, vi b)
{
    return ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

INLINE vi in_order(vi sum)
{
    return sum;
}

#endif
