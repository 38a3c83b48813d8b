// From canonical bands to the layout of kernels.h. A block packs FP4_PADDING rows and columns of one role of one slot.
#include "common/cuda/bands.cuh"
#include "cutlass_fp4/kernels.h"

namespace
{

__global__ __launch_bounds__(FP4_PACK_THREADS) void pack_w4a4(const __grid_constant__ fp4_pack_args args)
{
    const moe_device_tiles &tiles = args.tiles;
    const fp4_weights &w = args.weights;
    const int32_t to_slot = await_slot(tiles);
    if (to_slot < 0)
        return;
    const uint32_t slot = blockIdx.z, role = blockIdx.y % args.num_roles, tile = blockIdx.y / args.num_roles;
    const moe_device_band &band = tiles.bands[role];
    const uint32_t top = role * (w.rows / args.num_roles) + (tiles.first_tile + tile) * FP4_PADDING;
    const uint64_t slot_rows = static_cast<uint64_t>(to_slot) * w.rows;
    const uint32_t blocks = moe_block_count(w.kind, w.cols), block_cols = moe_block_cols(w.kind);
    uint8_t *codes = static_cast<uint8_t *>(tiles.to[FP4_CODES]) + slot_rows * w.cols / 2;
    uint8_t *scales = static_cast<uint8_t *>(tiles.to[FP4_SCALES]) + slot_rows * blocks;

    constexpr uint32_t pieces = FP4_PADDING / FP4_PIECE_COLS;
    for (uint32_t i = threadIdx.x; i < FP4_PADDING * pieces; i += FP4_PACK_THREADS) {
        const uint32_t row = top + i / pieces, col = blockIdx.x * FP4_PADDING + i % pieces * FP4_PIECE_COLS;
        const uint64_t from = tile * FP4_PADDING + i / pieces;
        uint2 piece = {0, 0};
        uint8_t scale = 0;
        if (from < band.rows && col / block_cols * block_cols < args.cols) {
            const uint32_t group = col / block_cols * block_cols / args.block_cols[role];
            const float stored = in_slot(band.scales, tiles, slot)[from * band.groups + group];
            piece = __ldg(reinterpret_cast<const uint2 *>(in_slot(band.codes, tiles, slot) +
                                                          from * band.codes_stride_bytes + col / 2));
            // Tensor cores take unsigned scales, so a negative one hands its sign to the codes.
            if (stored < 0)
                piece = {piece.x ^ 0x88888888, piece.y ^ 0x88888888};
            scale = w.kind == MOE_BLOCKS_NVFP4 ? moe_fp8_e4m3_encode(fabsf(stored)) : moe_e8m0_encode(stored);
        }
        *reinterpret_cast<uint2 *>(codes + (static_cast<uint64_t>(row) * w.cols + col) / 2) = piece;
        if (col % block_cols == 0)
            scales[moe_scale_index(MOE_SCALES_128X4, w.rows, blocks, row, col / block_cols)] = scale;
    }
    if (blockIdx.x != 0)
        return;

    const uint32_t from = tile * FP4_PADDING + threadIdx.x;
    if (tiles.to[FP4_BIASES] && threadIdx.x < FP4_PADDING)
        static_cast<float *>(tiles.to[FP4_BIASES])[slot_rows + top + threadIdx.x] =
            from < band.rows ? in_slot(band.bias, tiles, slot)[from] : 0;
    if (top + threadIdx.x == 0)
        static_cast<fp4_factors *>(tiles.to[FP4_FACTORS])[to_slot] = {
            {*in_slot(tiles.bands[0].scalars, tiles, slot),
             *in_slot(tiles.bands[args.num_roles - 1].scalars, tiles, slot)},
            input_scale_of(tiles, args.num_roles, slot)};
}

} // namespace

const void *fp4_pack_kernel(void)
{
    return reinterpret_cast<const void *>(pack_w4a4);
}
