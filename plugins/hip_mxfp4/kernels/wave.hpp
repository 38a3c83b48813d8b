// Small tools that all kernels use: positions, reductions over a wave, and rows of activations.
#pragma once

#include "gcn.hpp"

template <class T>
DEVICE T lesser(T a, T b)
{
    return b < a ? b : a;
}

template <class T>
DEVICE T greater(T a, T b)
{
    return b > a ? b : a;
}

DEVICE u32 lane_index()
{
    return thread_index() % ROCM_LANES;
}

DEVICE u32 wave_index()
{
    return uniform(thread_index() / ROCM_LANES);
}

// In a matrix instruction, lane l serves row or column l % 16 of an operand, and slice l / 16 of its depth.
DEVICE u32 lane_column()
{
    return lane_index() % ROCM_FRAGMENT_ROWS;
}

DEVICE u32 lane_slice()
{
    return lane_index() / ROCM_FRAGMENT_ROWS;
}

// ---- Products of 16-bit values. Each slice of the wave brings eight of the depth. ----

struct Operand {
    u32x4 of[operand_slices];
};

// The slice that Operand::of[i] comes from.
DEVICE u32 operand_slice(u32 i)
{
    return operand_slices == 1 ? lane_slice() : i;
}

// From each lane's own eight values. On RDNA 3 an exchange costs less than decoding every weight in both halves.
DEVICE Operand make_operand(u32x4 own)
{
#if GCN_RDNA == 3
    const u32x4 other = {swap_lanes<16>(own[0]), swap_lanes<16>(own[1]), swap_lanes<16>(own[2]),
                         swap_lanes<16>(own[3])};
    return {{lane_slice() ? other : own, lane_slice() ? own : other}};
#else
    return {{own}};
#endif
}

template <moe_dtype Type>
DEVICE Sums multiply_add(const Operand &a, const Operand &b, Sums c)
{
#if GCN_RDNA
    return wmma_16x16x16<Type>(a.of, b.of, c);
#elif GCN_CDNA4
    return mfma_16x16x32<Type>(a.of[0], b.of[0], c);
#else
    c = mfma_16x16x16<Type>(u32x2{a.of[0][0], a.of[0][1]}, u32x2{b.of[0][0], b.of[0][1]}, c);
    return mfma_16x16x16<Type>(u32x2{a.of[0][2], a.of[0][3]}, u32x2{b.of[0][2], b.of[0][3]}, c);
#endif
}

// The first of the rows of a panel that a lane has the sums of.
DEVICE u32 first_sum_row(u32 fragment)
{
    return fragment * ROCM_FRAGMENT_ROWS + lane_slice() * 4 * sum_quads;
}

DEVICE f32x4 quad_of(Sums sums, u32 quad)
{
    return f32x4{sums[4 * quad], sums[4 * quad + 1], sums[4 * quad + 2], sums[4 * quad + 3]};
}

// ---- Reductions, on data-parallel primitives rather than through LDS. Every lane gets the result. ----

constexpr u32 dpp_swap_neighbours = 0xb1; // quad_perm:[1,0,3,2]
constexpr u32 dpp_swap_pairs = 0x4e;      // quad_perm:[2,3,0,1]
constexpr u32 dpp_mirror_8 = 0x141;       // row_half_mirror
constexpr u32 dpp_mirror_16 = 0x140;      // row_mirror

template <class T, class Combine>
DEVICE T reduce_quad(T value, Combine combine)
{
    value = combine(value, bit_cast<T>(dpp<dpp_swap_neighbours>(bit_cast<u32>(value))));
    return combine(value, bit_cast<T>(dpp<dpp_swap_pairs>(bit_cast<u32>(value))));
}

template <class T, class Combine>
DEVICE T reduce_wave(T value, Combine combine)
{
    value = reduce_quad(value, combine);
    value = combine(value, bit_cast<T>(dpp<dpp_mirror_8>(bit_cast<u32>(value))));
    value = combine(value, bit_cast<T>(dpp<dpp_mirror_16>(bit_cast<u32>(value))));
    T result = bit_cast<T>(read_lane(bit_cast<u32>(value), 0));
    UNROLL
    for (u32 lane = 16; lane < ROCM_LANES; lane += 16)
        result = combine(result, bit_cast<T>(read_lane(bit_cast<u32>(value), lane)));
    return result;
}

template <class T>
DEVICE T wave_max(T value)
{
    return reduce_wave(value, [](T a, T b) { return greater(a, b); });
}

DEVICE float wave_sum(float value)
{
    return reduce_wave(value, [](float a, float b) { return a + b; });
}

// ---- Functions ----

DEVICE float exponential(float value)
{
    return fast_exp2(value * 1.44269504F);
}

DEVICE float sigmoid(float value)
{
    return fast_reciprocal(1.0F + exponential(-value));
}

// ---- Rows of activations. The type is the same in all lanes, so testing it costs a scalar branch. ----

DEVICE float widen(moe_dtype type, u16 code)
{
    return type == MOE_F16 ? widen_f16(code) : bit_cast<float>(u32{code} << 16);
}

DEVICE u16 narrow(moe_dtype type, float value)
{
    return type == MOE_F16 ? narrow_f16(value) : narrow_bf16(value);
}

// For finite values. Without an instruction for it, ties go away from zero, which takes a third of the work.
template <moe_dtype Type>
DEVICE u32 narrow_pair(f32x2 values)
{
    if constexpr (Type == MOE_F16 || GCN_CDNA4)
        return convert_pair<Type>(values);
    const u32x2 rounded = bit_cast<u32x2>(values) + 0x8000;
    return permute_bytes(rounded[1], rounded[0], 0x07060302);
}

DEVICE f32x4 widen4(moe_dtype type, u32x2 codes)
{
    return f32x4{widen(type, codes[0]), widen(type, codes[0] >> 16), widen(type, codes[1]),
                 widen(type, codes[1] >> 16)};
}

struct Eight {
    f32x4 low;
    f32x4 high;
};

DEVICE Eight widen8(moe_dtype type, u32x4 codes)
{
    return {widen4(type, u32x2{codes[0], codes[1]}), widen4(type, u32x2{codes[2], codes[3]})};
}

DEVICE u32x2 narrow4(moe_dtype type, f32x4 values)
{
    return u32x2{narrow(type, values[0]) | u32{narrow(type, values[1])} << 16,
                 narrow(type, values[2]) | u32{narrow(type, values[3])} << 16};
}

// The address of an element in rows of `Element`, as a pointer to the unit in which it is moved.
template <class Element, class Unit = Element>
DEVICE Unit *element_at(const rocm_rows &rows, u32 row, u32 col)
{
    return reinterpret_cast<Unit *>(static_cast<Element *>(rows.data) + u64{row} * rows.cols + col);
}

// `type` is that of the rows; a caller that knows it at compile time saves the branch.
DEVICE f32x4 load4(moe_dtype type, const rocm_rows &rows, u32 row, u32 col)
{
    if (type == MOE_F32)
        return load(element_at<float, f32x4>(rows, row, col));
    return widen4(type, load(element_at<u16, u32x2>(rows, row, col)));
}

DEVICE void store4(const rocm_rows &rows, u32 row, u32 col, f32x4 values)
{
    if (rows.type == MOE_F32)
        store(element_at<float, f32x4>(rows, row, col), values);
    else if (rows.type == MOE_BF16)
        store(element_at<u16, u32x2>(rows, row, col), narrow4(MOE_BF16, values));
    else
        store(element_at<u16, u32x2>(rows, row, col), narrow4(MOE_F16, values));
}
