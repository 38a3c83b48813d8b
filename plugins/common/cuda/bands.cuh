// For the kernels that pack canonical bands into slots.
#pragma once

#include "common/cuda/ptx.cuh"
#include "moe/plugin.h"

// The slot that the block's band is packed into; negative if the block has nothing to do. A packer calls it first.
MOE_DEVICE int32_t await_slot(const moe_device_tiles &tiles)
{
    wait_and_let_next_start();
    return tiles.slots ? __ldcg(tiles.slots + blockIdx.z) : static_cast<int32_t>(blockIdx.z);
}

// An array of the first slot's band, as it is in a later slot's.
template <typename V>
MOE_DEVICE const V *in_slot(const V *array, const moe_device_tiles &tiles, uint32_t slot)
{
    return reinterpret_cast<const V *>(reinterpret_cast<uintptr_t>(array) + slot * tiles.band_stride_bytes);
}

// The inputs of gate and up are quantized once, with the larger of their stored scales.
MOE_DEVICE float input_scale_of(const moe_device_tiles &tiles, uint32_t num_roles, uint32_t slot)
{
    return fmaxf(in_slot(tiles.bands[0].scalars, tiles, slot)[1],
                 in_slot(tiles.bands[num_roles - 1].scalars, tiles, slot)[1]);
}
