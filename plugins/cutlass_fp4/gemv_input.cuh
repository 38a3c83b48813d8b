// The matrix-vector kernel's input: which rows a block has, and their values after quantization.
#pragma once

#include "common/cuda/routing.cuh"
#include "cutlass_fp4/gemv.h"
#include "cutlass_fp4/quantize.cuh"

// A code times its scale is exact in this type, and so the products are those of the block-scaled tensor cores.
template <moe_block_kind Kind>
using operand_type = std::conditional_t<Kind == MOE_BLOCKS_NVFP4, fp16, bf16>;

MOE_DEVICE uint32_t token_of_row(const fp4_gemv_args &args, uint32_t row)
{
    return row * args.per_pair >> 16;
}

MOE_DEVICE choice read_row(const fp4_gemv_args &args, uint32_t row)
{
    const uint32_t token = token_of_row(args, row);
    return read_pair(args.routing, token, row - token * (args.routing.top_k + args.routing.num_shared));
}

// Up to FP4_GEMV_GROUP_ROWS rows of one expert.
struct row_group {
    int32_t expert; // -1 if there is nothing to do
    uint32_t count, first;
    const uint32_t *rows; // in shared memory, if there are several
    bool is_last;

    MOE_DEVICE uint32_t row(uint32_t index) const
    {
        return count == 1 ? first : rows[min(index, count - 1)];
    }
};

// The block's expert has its rows in groups, in their order. This finds the group after `done` rows. The whole block
// calls it, and lends it 4 bytes of shared memory for each row of the batch.
MOE_DEVICE row_group find_group(const fp4_gemv_args &args, uint32_t done, int32_t *experts)
{
    __shared__ uint32_t members[FP4_GEMV_GROUP_ROWS], left;
    const uint32_t rows = args.routing.tokens * (args.routing.top_k + args.routing.num_shared), lane = threadIdx.x;
    for (uint32_t row = threadIdx.x; row < rows; row += blockDim.x)
        experts[row] = read_row(args, row).expert;
    __syncthreads();
    const int32_t expert = args.split.by == FP4_BY_EXPERT ? static_cast<int32_t>(blockIdx.y) : experts[blockIdx.y];
    if (lane < 32) {
        uint32_t found = 0;
        for (uint32_t row = lane; row < rows + lane; row += 32) {
            const bool same = row < rows && experts[row] == expert;
            const uint32_t joining = __ballot_sync(all_lanes, same);
            const uint32_t index = found + __popc(joining & ((1U << lane) - 1)) - done;
            if (same && index < FP4_GEMV_GROUP_ROWS)
                members[index] = row;
            found += __popc(joining);
        }
        if (lane == 0)
            left = found - done;
    }
    __syncthreads();
    const bool is_own = left != 0 && (done != 0 || args.split.by == FP4_BY_EXPERT || members[0] == blockIdx.y);
    return {is_own ? expert : -1, min(left, uint32_t{FP4_GEMV_GROUP_ROWS}), members[0], members,
            left <= FP4_GEMV_GROUP_ROWS};
}

// What the code of `value` stands for, without making the code. Adding a number whose last bit is worth the step
// between codes at this size rounds as the conversion would.
template <moe_block_kind Kind>
MOE_DEVICE float nearest_code(float value)
{
    constexpr bool is_fp8 = Kind == MOE_BLOCKS_MXFP8;
    constexpr float largest = is_fp8 ? MOE_FP8_E4M3_MAX : MOE_FP4_E2M1_MAX, least_normal = is_fp8 ? 0x1p-6F : 1;
    constexpr float shift = is_fp8 ? 0x1.8p20F : 0x1.8p22F;
    asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(largest));
    const float power = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), least_normal);
    return fmaf(power, -shift, fmaf(power, shift, value));
}

// Columns `col` to `col` + 15 of a row's input, or zeros.
template <bool Down>
struct input_piece {
    static constexpr uint32_t load_cols = Down ? 4 : 8;
    uint4 loaded[FP4_PIECE_COLS / load_cols];

    MOE_DEVICE input_piece(const fp4_gemv_args &args, uint32_t row, uint32_t col, bool wanted)
    {
        const uint32_t start = Down ? row * args.weights.cols : token_of_row(args, row) * args.hidden_size;
        const uint4 *from = static_cast<const uint4 *>(args.input) + (start + col) / load_cols;
#pragma unroll
        for (uint32_t i = 0; i < FP4_PIECE_COLS / load_cols; i++)
            loaded[i] =
                wanted && (Down || col + i * load_cols < args.hidden_size) ? __ldcg(from + i) : uint4{0, 0, 0, 0};
    }

    MOE_DEVICE void unpack(float *v, const fp4_gemv_args &args) const
    {
        if (Down)
            memcpy(v, loaded, sizeof loaded);
        else if (args.is_bf16)
            unpack_piece<bf16>(v, loaded);
        else
            unpack_piece<fp16>(v, loaded);
    }
};

// A chunk of a row takes 256 bytes of its team's shared memory: 16 for each word of codes that a lane has, with columns
// i and i + 4 side by side as the weights are decoded. Odd rows of a group swap halves, so that no two meet in a bank.
constexpr uint32_t input_chunk_bytes = 2 * FP4_GEMV_CHUNK_COLS;

MOE_DEVICE uint32_t input_place(uint32_t member, uint32_t t, uint32_t word)
{
    return (word ^ member % 2) * 64 + t * 16;
}

// Quantizes piece `index` of a chunk of a group's `member`, and stores code times scale. Whole warps must call it.
template <moe_block_kind Kind>
MOE_DEVICE void store_quantized(uint32_t chunk_at, uint32_t member, uint32_t index, const float *v, float global_scale)
{
    using T = operand_type<Kind>;
    const block_scale scale = scale_of_block<Kind>(largest_in_block<Kind>(v), global_scale);
    const auto factor =
        bit_cast<typename T::pair>(T::pack(scale_value<Kind>(scale.code), scale_value<Kind>(scale.code)));
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t codes = T::pack(nearest_code<Kind>(v[8 * half + i] * scale.inverse),
                                           nearest_code<Kind>(v[8 * half + i + 4] * scale.inverse));
            pairs[i] = bit_cast<uint32_t>(__hmul2(bit_cast<typename T::pair>(codes), factor));
        }
        store_shared_16(chunk_at + input_place(member, index / 2, index % 2 * 2 + half),
                        {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
}
