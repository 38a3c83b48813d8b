// What the two packers share. A block packs some chunks of one strip of one slot.
#pragma once

#include "common/cuda/bands.cuh"
#include "cuda_marlin/kernels.h"

// The canonical row at a place of the strip. One past the matrix's end reads as zeros.
struct place_row {
    const uint8_t *codes, *zeros;
    const float *scales, *bias;
    bool exists;
};

struct strip_packer {
    const pack_args &args;
    const coding c;
    const uint32_t strip; // counted from the first tile's
    const uint32_t slot;  // to write; the bands are at blockIdx.z
    uint32_t strips;      // of its tile
    uint8_t *tile;

    MOE_DEVICE strip_packer(const pack_args &a, uint32_t to_slot)
        : args(a), c(a.coding), strip(blockIdx.x), slot(to_slot)
    {
        const uint32_t index = a.tiles.first_tile + strip / TILE_STRIPS;
        strips = tile_strips(&a.packed, index);
        tile = static_cast<uint8_t *>(a.tiles.to[PACKED_TILES]) + tile_offset(&a.packed, slot, index);
    }

    MOE_DEVICE const moe_device_band &band(uint32_t half) const
    {
        return args.tiles.bands[args.interleaved ? half : 0];
    }

    template <typename V>
    MOE_DEVICE const V *of_slot(const V *array) const
    {
        return in_slot(array, args.tiles, blockIdx.z);
    }

    MOE_DEVICE place_row row_at(uint32_t place) const
    {
        const moe_device_band &b = band(place % 2);
        const uint64_t row = args.interleaved ? strip * (STRIP_ROWS / 2) + place / 2 : strip * STRIP_ROWS + place;
        return {of_slot(b.codes) + row * b.codes_stride_bytes, of_slot(b.zeros) + row * b.groups,
                of_slot(b.scales) + row * b.groups, of_slot(b.bias) + row, row < b.rows};
    }

    // A section of the tile has a record of `bytes` for each strip, and then the same for the next `index`.
    MOE_DEVICE uint8_t *record(uint32_t section_at, uint32_t bytes, uint64_t index) const
    {
        return tile + strips * (section_at + index * bytes) + strip % TILE_STRIPS * bytes;
    }

    MOE_DEVICE uint32_t source_group(uint64_t col) const
    {
        return min(static_cast<uint32_t>(col) / args.block_cols, band(0).groups - 1);
    }

    // For the first warp, each lane with the row at its place.
    MOE_DEVICE void store_bias(const place_row &row) const
    {
        if (has_biases(&args.packed))
            reinterpret_cast<float *>(record(args.packed.biases_at, BIAS_BYTES, 0))[threadIdx.x] =
                row.exists ? *row.bias : 0;
    }

    MOE_DEVICE void copy_order() const
    {
        if (!args.tiles.to[PACKED_ORDER] || args.tiles.first_tile + blockIdx.x + blockIdx.y != 0)
            return;
        int32_t *to = static_cast<int32_t *>(args.tiles.to[PACKED_ORDER]) + static_cast<uint64_t>(slot) * args.cols;
        for (uint32_t col = threadIdx.x; col < args.cols; col += blockDim.x)
            to[col] = band(0).order ? of_slot(band(0).order)[col] : col;
    }
};
