// From a thread's sums to memory. A thread has places 4g to 4g + 3 of a strip (see layout.h), for one row at a time.
#pragma once

#include "common/cuda/halves.cuh"
#include "cuda_marlin/kernels.h"

MOE_DEVICE float4 load_biases(const packed_matrix &m, uint32_t expert, uint32_t strip, uint32_t g)
{
    if (!has_biases(&m))
        return {0, 0, 0, 0};
    const uint32_t tile = strip / TILE_STRIPS;
    const uint8_t *biases = m.data + tile_offset(&m, expert, tile) + tile_strips(&m, tile) * m.biases_at;
    return __ldg(reinterpret_cast<const float4 *>(biases + strip % TILE_STRIPS * BIAS_BYTES) + g);
}

// Any epilogue, given the values after their scales and biases. `place` counts from the top of the matrix.
template <typename T>
MOE_DEVICE void finish_places(const epilogue &e, uint32_t row, uint32_t place, float4 v, float weight)
{
    const uint64_t first = static_cast<uint64_t>(row) * e.stride;
    if (e.kind == EPILOGUE_GLU) {
        const float2 out = e.glu.is_situ ? float2{situ(e.glu, v.x, v.y), situ(e.glu, v.z, v.w)}
                                         : float2{glu_gate(e.glu, v.x) * glu_up(e.glu, v.y),
                                                  glu_gate(e.glu, v.z) * glu_up(e.glu, v.w)};
        if (e.f32)
            static_cast<float2 *>(e.output)[(first + place / 2) / 2] = out;
        else
            static_cast<uint32_t *>(e.output)[(first + place / 2) / 2] = T::pack(out.x, out.y);
        return;
    }
    if (e.kind == EPILOGUE_RELU2)
        v = {square_relu(e.glu, v.x), square_relu(e.glu, v.y), square_relu(e.glu, v.z), square_relu(e.glu, v.w)};
    if (e.f32)
        static_cast<float4 *>(e.output)[(first + place) / 4] = v;
    else
        static_cast<uint2 *>(e.output)[(first + place) / 4] = {T::pack(v.x * weight, v.y * weight),
                                                               T::pack(v.z * weight, v.w * weight)};
}

MOE_DEVICE float4 scale_places(float4 sums, float2 factors, float scale, float4 biases)
{
    const float low = factors.x * scale, high = factors.y * scale;
    return {sums.x * low + biases.x, sums.y * high + biases.y, sums.z * low + biases.z, sums.w * high + biases.w};
}
