// From canonical bands to the layout of kernels.h. A block packs one chunk of one tile of one slot.
#include "common/cuda/bands.cuh"
#include "cuda_fp8/kernels.h"

namespace
{

// A canonical row, by its number within the block's tile.
struct tile_row {
    const moe_device_tiles &tiles;
    const moe_device_band &band;
    uint64_t row;

    MOE_DEVICE tile_row(const fp8_pack_args &args, uint32_t half, uint32_t within)
        : tiles(args.tiles), band(args.tiles.bands[args.num_roles == 2 ? half : 0]),
          row((args.num_roles == 2 ? blockIdx.y : 2 * blockIdx.y + half) * FP8_HALF_ROWS + within)
    {
    }

    MOE_DEVICE uint4 codes(uint32_t col) const
    {
        const uint8_t *from = in_slot(band.codes, tiles, blockIdx.z) + row * band.codes_stride_bytes + col;
        return row < band.rows ? __ldg(reinterpret_cast<const uint4 *>(from)) : uint4{0, 0, 0, 0};
    }

    MOE_DEVICE float scale(uint32_t group) const
    {
        if (row >= band.rows)
            return 0;
        return in_slot(band.scales, tiles, blockIdx.z)[row * band.groups + min(group, band.groups - 1)] *
               *in_slot(band.scalars, tiles, blockIdx.z);
    }

    MOE_DEVICE float bias() const
    {
        return row < band.rows ? in_slot(band.bias, tiles, blockIdx.z)[row] : 0;
    }
};

MOE_DEVICE void pack_scales(const fp8_pack_args &args, float *to)
{
    const uint32_t rows = args.scales_by_row ? FP8_HALF_ROWS : 1;
    for (uint32_t i = threadIdx.x; i < (args.chunk_bytes - FP8_CODE_BYTES) / sizeof(float); i += FP8_PACK_THREADS) {
        const uint32_t group = i / rows / 2, half = i / rows % 2;
        const uint32_t col = blockIdx.x * FP8_CHUNK_COLS + group * FP8_CHUNK_COLS / args.groups;
        const tile_row row(args, half, i % rows);
        to[i] = group >= args.groups ? 0 : args.tiles.to[FP8_ROW_SCALES] ? 1 : row.scale(col / args.block_cols[half]);
    }
}

__global__ __launch_bounds__(FP8_PACK_THREADS) void pack_w8a8(const __grid_constant__ fp8_pack_args args)
{
    const moe_device_tiles &tiles = args.tiles;
    const int32_t slot = await_slot(tiles);
    if (slot < 0)
        return;
    const uint64_t tile = static_cast<uint64_t>(slot) * args.slot_tiles + tiles.first_tile + blockIdx.y;
    uint8_t *to = static_cast<uint8_t *>(tiles.to[FP8_WEIGHTS]) + (tile * gridDim.x + blockIdx.x) * args.chunk_bytes;
    for (uint32_t i = threadIdx.x; i < FP8_CODE_BYTES / 16; i += FP8_PACK_THREADS) {
        const uint32_t n = i / 8, piece = i % 8;
        const tile_row row(args, n / FP8_HALF_ROWS, fp8_source_row(n % FP8_HALF_ROWS));
        reinterpret_cast<uint4 *>(to)[n * 8 + (piece ^ n % 8)] = row.codes(blockIdx.x * FP8_CHUNK_COLS + piece * 16);
    }
    pack_scales(args, reinterpret_cast<float *>(to + FP8_CODE_BYTES));
    if (blockIdx.x != 0)
        return;

    const tile_row row(args, threadIdx.x / FP8_HALF_ROWS, threadIdx.x % FP8_HALF_ROWS);
    if (tiles.to[FP8_ROW_SCALES])
        static_cast<float *>(tiles.to[FP8_ROW_SCALES])[tile * PIPELINE_TILE_ROWS + threadIdx.x] = row.scale(0);
    if (tiles.to[FP8_BIASES])
        static_cast<float *>(tiles.to[FP8_BIASES])[tile * PIPELINE_TILE_ROWS + threadIdx.x] = row.bias();
    if (tiles.to[FP8_INPUT_SCALES] && tiles.first_tile + blockIdx.y + threadIdx.x == 0)
        static_cast<float *>(tiles.to[FP8_INPUT_SCALES])[slot] = input_scale_of(tiles, args.num_roles, blockIdx.z);
}

} // namespace

const void *fp8_pack_kernel(void)
{
    return reinterpret_cast<const void *>(pack_w8a8);
}
