// The grouped GEMM of gemm.h for a GPU without block-scaled products. It reads every array that CUTLASS would, and
// trusts no stride to be the obvious one, so that it tests them. A code times its scale is exact in bf16, so the
// products are those that Blackwell adds up.
//
// It is meant to be plain rather than fast: operands go from global memory straight to registers. The order of a
// sum's terms is free, so lane 4g + t takes the 32 columns from 32t on, of every 128.
#include "common/cuda/mma.cuh"
#include "cutlass_fp4/quantize.cuh"

namespace
{

constexpr uint32_t warp_side = 32, tile_weights = 128, tile_rows = 64;
constexpr uint32_t threads = 32 * (tile_weights / warp_side) * (tile_rows / warp_side);

MOE_DEVICE uint32_t times(uint32_t pair, bf16::pair factor)
{
    return bit_cast<uint32_t>(__hmul2(bit_cast<bf16::pair>(pair), factor));
}

// A lane's 32 columns of one row.
template <moe_block_kind Kind>
struct stretch {
    static constexpr bool is_fp8 = Kind == MOE_BLOCKS_MXFP8;
    uint32_t codes[is_fp8 ? 8 : 4];
    bf16::pair scales[2]; // of each 16 columns

    MOE_DEVICE void load(const fp4_operand &from, uint32_t group, uint32_t row, uint32_t col)
    {
        const uint8_t *at = from.codes[group] + (row * from.strides[group] + col) / (is_fp8 ? 1 : 2);
#pragma unroll
        for (uint32_t i = 0; i < sizeof codes / 16; i++) {
            const uint4 words = __ldg(reinterpret_cast<const uint4 *>(at) + i);
            memcpy(codes + 4 * i, &words, sizeof words);
        }
        const fp4_scale_tiles &tiles = from.scale_tiles[group];
        const uint8_t *band = from.scales[group] + static_cast<int64_t>(row / 128) * tiles.down_stride;
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            const uint32_t block = (col + 16 * i) / moe_block_cols(Kind);
            // The copy engine reads zeros outside the tiles that it was told of.
            const bool inside =
                static_cast<int32_t>(row / 128) < tiles.down && static_cast<int32_t>(block / 4) < tiles.across;
            const uint8_t scale = inside ? __ldg(band + moe_scale_index(MOE_SCALES_128X4, 0, 0, row % 128, block)) : 0;
            scales[i] = __float2bfloat162_rn(scale_value<Kind>(scale));
        }
    }

    // Columns i and i + 4 of the eight from 8 * eighth on. Placed under bf16's exponent, a code lacks only its bias.
    MOE_DEVICE uint32_t decode(uint32_t eighth, uint32_t i) const
    {
        uint32_t placed;
        if constexpr (is_fp8) {
            const uint32_t both = __byte_perm(codes[2 * eighth], codes[2 * eighth + 1], i | (i + 4) << 8);
            placed = (both & 0x007f007f) << 4 | (both & 0x00800080) << 8;
        } else {
            const uint32_t both = codes[eighth] >> 4 * i;
            placed = (both & 0x00070007) << 6 | (both & 0x00080008) << 12;
        }
        return times(times(placed, __float2bfloat162_rn(is_fp8 ? 0x1p120F : 0x1p126F)), scales[eighth / 2]);
    }
};

// 32 weights from `m` on, by up to 32 rows from `n` on.
template <moe_block_kind Kind>
MOE_DEVICE void multiply(const fp4_groups &groups, uint32_t group, fp4_shape shape, uint32_t m, uint32_t n)
{
    const uint32_t g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, rows = shape.n;
    float sums[2][4][4] = {};
    for (int32_t k = 0; k < shape.k; k += 128) {
        stretch<Kind == MOE_BLOCKS_MXFP8 ? MOE_BLOCKS_MXFP4 : Kind> weights[4];
        stretch<Kind> inputs[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            weights[i].load(groups.weights, group, m + 8 * i + g, k + 32 * t);
            inputs[i].load(groups.rows, group, min(n + 8 * i + g, rows - 1), k + 32 * t);
        }
#pragma unroll
        for (uint32_t step = 0; step < 8; step++) {
            uint32_t a[2][4], b[4][2];
#pragma unroll
            for (uint32_t i = 0; i < 8; i++) {
                const uint32_t row = i / 2, half = i % 2;
                a[row / 2][2 * half + row % 2] = weights[row].decode(step / 2, step % 2 * 2 + half);
                b[row][half] = inputs[row].decode(step / 2, step % 2 * 2 + half);
            }
#pragma unroll
            for (uint32_t i = 0; i < 8; i++)
                mma<bf16>(sums[i / 4][i % 4], a[i / 4], b[i % 4]);
        }
    }
    uint16_t *to = groups.sums[group];
    const int64_t stride = groups.sum_strides[group];
#pragma unroll
    for (uint32_t i = 0; i < 32; i++) {
        const uint32_t row = n + i / 4 % 4 * 8 + 2 * t + i % 2, weight = m + i / 16 * 16 + i % 4 / 2 * 8 + g;
        if (row < rows)
            to[row * stride + weight] = to_half<bf16>(sums[i / 16][i / 4 % 4][i % 4]);
    }
}

// The blocks take the tiles of all groups in turn.
template <moe_block_kind Kind>
__global__ __launch_bounds__(threads) void grouped_gemm_w4a4_sm90(const __grid_constant__ fp4_gemm_args args)
{
    const uint32_t warp = threadIdx.x / 32;
    uint32_t tile = blockIdx.x;
    for (int32_t group = 0; group < args.num_groups; group++) {
        const fp4_shape shape = args.groups.shapes[group];
        const uint32_t across = (shape.n + tile_rows - 1) / tile_rows, tiles = shape.m / tile_weights * across;
        for (; tile < tiles; tile += gridDim.x) {
            const uint32_t m = tile / across * tile_weights + warp % 4 * warp_side;
            const uint32_t n = tile % across * tile_rows + warp / 4 * warp_side;
            if (static_cast<int32_t>(n) < shape.n)
                multiply<Kind>(args.groups, group, shape, m, n);
        }
        tile -= tiles;
    }
}

bool can_implement(const fp4_gemm_args *args, const fp4_shape *shapes)
{
    for (int32_t i = 0; i < args->num_groups; i++)
        if (shapes[i].m % tile_weights != 0 || shapes[i].k % 128 != 0)
            return false;
    return true;
}

uint64_t workspace_bytes(const fp4_gemm_args *)
{
    return 0;
}

void plan(const fp4_gemm_args *args, fp4_launch *launch)
{
    memcpy(launch->argument, args, sizeof *args);
    launch->blocks[0] = 2 * args->multiprocessors;
    launch->blocks[1] = launch->blocks[2] = 1;
}

} // namespace

fp4_gemm fp4_hopper_gemm(moe_block_kind kind)
{
    return {FP4_INSTANCE(grouped_gemm_w4a4_sm90, kind), threads, 0, 1, can_implement, workspace_bytes, plan};
}
