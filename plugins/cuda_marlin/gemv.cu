// grouped_gemv: a layer in two launches, for so few tokens that hardly any share an expert. There is no sort, since
// each warp reads its own slot, and no separate sum, since a block of the second launch has all of a token's slots.
//
// Tile:       one strip x one token. The block's warps divide the columns, and add their sums in a fixed order.
// Pipeline:   each warp streams its chunks through stages of its own, with no barrier. The second launch fills its
//             stages with weights while the first still runs.
#include "common/cuda/mma.cuh"
#include "common/cuda/routing.cuh"
#include "cuda_marlin/decode.cuh"
#include "cuda_marlin/epilogue.cuh"

namespace
{

// A stage is the codes, then the token's 128 bytes, then the group records.
template <typename T, coding C>
struct stream {
    static constexpr uint32_t stages = gemv_stages(C), code_bytes = strip_code_bytes(C);
    static constexpr uint32_t record_bytes = strip_group_bytes(C), token_lanes = PIPELINE_TOKEN_BYTES / 16;

    const gemv_args &args;
    uint32_t lane, base, stage_bytes, strips;
    const uint8_t *codes, *records, *token; // each at this lane's first piece

    MOE_DEVICE stream(const gemv_args &a, uint32_t own_stages, const uint8_t *tile, uint32_t input_row)
        : args(a), lane(threadIdx.x % 32), base(own_stages), stage_bytes(gemv_stage_bytes(C, a.weights.chunk_groups)),
          strips(tile_strips(&a.weights, blockIdx.x / TILE_STRIPS))
    {
        constexpr uint32_t pieces = record_bytes ? record_bytes / 16 : 1;
        const uint32_t strip = blockIdx.x % TILE_STRIPS;
        codes = tile + strip * code_bytes + lane * 16;
        records =
            tile + strips * a.weights.groups_at + (lane / pieces * strips + strip) * record_bytes + lane % pieces * 16;
        token = static_cast<const uint8_t *>(a.input.data) + input_row * a.input.stride_bytes + lane * 16;
    }

    MOE_DEVICE void fetch_weights(uint32_t stage, uint32_t chunk) const
    {
        const uint32_t to = base + stage * stage_bytes + lane * 16;
#pragma unroll
        for (uint32_t at = 0; at < code_bytes; at += PIECE_BYTES)
            copy_16(to + at, codes + chunk * strips * code_bytes + at);
        if (record_bytes && lane * 16 < args.weights.chunk_groups * record_bytes)
            copy_16(to + code_bytes + PIPELINE_TOKEN_BYTES,
                    records + first_group(&args.weights, chunk) * strips * record_bytes);
    }

    MOE_DEVICE void fetch_token(uint32_t stage, uint32_t chunk) const
    {
        const bool inside = chunk * PIPELINE_TOKEN_BYTES + lane * 16 < args.input.bytes;
        if (lane < token_lanes)
            copy_16_or_zero(base + stage * stage_bytes + code_bytes + lane * 16,
                            inside ? token + chunk * PIPELINE_TOKEN_BYTES : args.input.data, inside ? 16 : 0);
    }

    // All eight columns of B are the one token.
    MOE_DEVICE void multiply(float (&sums)[2][4], uint32_t stage) const
    {
        const uint32_t from = base + stage * stage_bytes;
        const step_groups groups(C, args.weights.chunk_groups, record_bytes);
        decoder<T, C> w;
        w.load(from + lane * 16, from + code_bytes + PIPELINE_TOKEN_BYTES, groups);
        uint32_t b[2 * CHUNK_STEPS];
        load_matrices(b, from + code_bytes + lane / 8 * 16);
        load_matrices(b + 4, from + code_bytes + lane / 8 * 16 + 64);
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; step++) {
#pragma unroll
            for (int f = 0; f < 2; f++) {
                uint32_t a[4];
                w.decode(a, f, step);
                mma<T>(sums[f], a, b + 2 * step);
            }
        }
    }

    MOE_DEVICE void start(uint32_t begin, uint32_t end) const
    {
        if (args.sum_slots) {
            for (uint32_t stage = 0; stage < stages && begin + stage < end; stage++)
                fetch_weights(stage, begin + stage);
            wait_for_previous_kernel();
        }
#pragma unroll
        for (uint32_t stage = 0; stage < stages; stage++) {
            if (begin + stage < end) {
                if (!args.sum_slots)
                    fetch_weights(stage, begin + stage);
                fetch_token(stage, begin + stage);
            }
            commit_copies();
        }
    }

    MOE_DEVICE float4 finish(uint32_t begin, uint32_t end) const
    {
        float sums[2][4] = {};
#pragma unroll 1
        for (uint32_t chunk = begin, stage = 0; chunk < end; chunk++, stage = stage + 1 == stages ? 0 : stage + 1) {
            wait_for_copies<stages - 1>();
            __syncwarp();
            multiply(sums, stage);
            __syncwarp();
            if (chunk + stages < end) {
                fetch_weights(stage, chunk + stages);
                fetch_token(stage, chunk + stages);
            }
            commit_copies();
        }
        return {sums[0][0], sums[0][2], sums[1][0], sums[1][2]};
    }
};

// One warp's part of one slot, scaled and weighted, in the lanes with t = 0.
template <typename T, coding C>
MOE_DEVICE float4 multiply_part(const gemv_args &args, uint32_t own_stages, const choice &c, uint32_t row,
                                uint32_t input_row, uint32_t part)
{
    const packed_matrix &m = args.weights;
    const uint8_t *tile = m.data + tile_offset(&m, c.expert, blockIdx.x / TILE_STRIPS);
    const stream<T, C> s(args, own_stages, tile, input_row);
    const uint32_t begin = part * m.chunks / args.parts, end = (part + 1) * m.chunks / args.parts;
    const float2 factors = __ldg(
        reinterpret_cast<const float2 *>(tile + s.strips * m.factors_at + blockIdx.x % TILE_STRIPS * FACTOR_BYTES));
    const float4 biases = part == 0 ? load_biases(m, c.expert, blockIdx.x, s.lane / 4) : float4{0, 0, 0, 0};
    s.start(begin, end);
    const float *row_scale = args.epilogue.row_scale;
    const float scale = !args.sum_slots ? c.input_weight : row_scale ? __ldcg(row_scale + row) : 1;
    const float weight = args.sum_slots ? c.output_weight : 1;
    const float4 v = scale_places(s.finish(begin, end), factors, scale, biases);
    return {v.x * weight, v.y * weight, v.z * weight, v.w * weight};
}

template <typename T, coding C>
__global__ __launch_bounds__(32 * GEMV_MAX_WARPS) void grouped_gemv(const __grid_constant__ gemv_args args)
{
    extern __shared__ __align__(16) uint8_t shared[];
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const uint32_t slots = args.routing.top_k + args.routing.num_shared;
    const uint32_t token = blockIdx.z, slot = args.sum_slots ? warp / args.parts : blockIdx.y;
    const uint32_t row = token * slots + slot, part = warp % args.parts;
    const uint32_t warp_bytes = gemv_warp_bytes(C, args.weights.chunk_groups);
    if (!args.sum_slots)
        wait_for_previous_kernel();
    let_next_kernel_start();

    const choice c = read_slot(args.routing, token, slot);
    float4 v = {0, 0, 0, 0};
    if (c.expert >= 0)
        v = multiply_part<T, C>(args, shared_address(shared) + warp * warp_bytes, c, row, args.sum_slots ? row : token,
                                part);
    if (lane % 4 == 0)
        reinterpret_cast<float4 *>(shared + warp * warp_bytes)[lane / 4] = v;
    __syncthreads();
    if (warp != 0)
        return;

    float sum = 0;
    for (uint32_t other = 0; other < warps; other++)
        sum += reinterpret_cast<const float *>(shared + other * warp_bytes)[lane];
    const epilogue &e = args.epilogue;
    const uint32_t place = blockIdx.x * STRIP_ROWS + lane;
    if (args.sum_slots) {
        wait_for_previous_kernel(); // in case every slot was skipped
        uint16_t *to = static_cast<uint16_t *>(e.output) + token * e.stride + place;
        if (place < e.stride)
            *to = to_half<T>(sum + (args.accumulate ? from_half<T>(__ldcg(to)) : 0));
        return;
    }
    v = {sum, __shfl_down_sync(all_lanes, sum, 1), __shfl_down_sync(all_lanes, sum, 2),
         __shfl_down_sync(all_lanes, sum, 3)};
    if (lane % 4 == 0)
        finish_places<T>(e, row, place, v, 1);
}

} // namespace

const void *gemv_kernel(moe_dtype type, coding c)
{
    void (*const kernels[2][CODING_COUNT])(gemv_args) = {{FOR_EACH_CODING(grouped_gemv, bf16)},
                                                         {FOR_EACH_CODING(grouped_gemv, fp16)}};
    return reinterpret_cast<const void *>(kernels[type == MOE_F16][c]);
}
