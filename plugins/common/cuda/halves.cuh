// bf16 and fp16 behind one interface. A pair of values travels as a uint32_t, the first in the low half.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/cuda/ptx.cuh"

template <typename To, typename From>
MOE_DEVICE To bit_cast(From from)
{
    static_assert(sizeof(To) == sizeof(From), "sizes differ");
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

struct bf16 {
    static constexpr bool is_bf16 = true;
    using pair = __nv_bfloat162;

    static MOE_DEVICE uint32_t pack(float low, float high)
    {
        return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
    static MOE_DEVICE float2 unpack(uint32_t both)
    {
        return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000)};
    }
    static MOE_DEVICE pair repeat(uint32_t both, int half)
    {
        return half ? __high2bfloat162(bit_cast<pair>(both)) : __low2bfloat162(bit_cast<pair>(both));
    }
};

struct fp16 {
    static constexpr bool is_bf16 = false;
    using pair = __half2;

    static MOE_DEVICE uint32_t pack(float low, float high)
    {
        return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
    static MOE_DEVICE float2 unpack(uint32_t both)
    {
        return __half22float2(bit_cast<pair>(both));
    }
    static MOE_DEVICE pair repeat(uint32_t both, int half)
    {
        return half ? __high2half2(bit_cast<pair>(both)) : __low2half2(bit_cast<pair>(both));
    }
};

template <typename T>
MOE_DEVICE uint16_t to_half(float value)
{
    return static_cast<uint16_t>(T::pack(value, 0));
}

template <typename T>
MOE_DEVICE float from_half(uint16_t bits)
{
    return T::unpack(bits).x;
}
