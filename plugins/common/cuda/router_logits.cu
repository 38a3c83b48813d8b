// router_logits: the router's product for many tokens, as a tiled GEMM with split-K. Each split writes its own fp32
// sums, which choose_experts adds in order. The matrix's planes follow each other along K.
#include "common/cuda/mma.cuh"
#include "common/cuda/router_input.cuh"

namespace
{

constexpr uint32_t row_bytes = 2 * LOGITS_CHUNK_COLS, row_pieces = row_bytes / 16;
constexpr uint32_t tokens_at = LOGITS_TILE_ROWS * row_bytes, stage_bytes = LOGITS_SHARED_BYTES / LOGITS_STAGES;
constexpr uint32_t pass_rows = LOGITS_THREADS / row_pieces; // that the block copies at once
constexpr uint32_t warp_tokens = LOGITS_TILE_TOKENS / (LOGITS_THREADS / 32);

// The swizzle spreads the eight rows of an ldmatrix over the banks.
MOE_DEVICE uint32_t piece_at(uint32_t row, uint32_t piece)
{
    return row * row_bytes + (piece ^ row % 8) * 16;
}

template <typename T>
struct tile {
    const logits_args &args;
    const uint32_t first_row = args.first_row + blockIdx.x * LOGITS_TILE_ROWS;
    const uint32_t first_token = blockIdx.y * LOGITS_TILE_TOKENS;
    const uint32_t plane_chunks = (args.matrix.stride + LOGITS_CHUNK_COLS - 1) / LOGITS_CHUNK_COLS;
    const uint32_t lane = threadIdx.x % 32, own_token = threadIdx.x / 32 * warp_tokens;
    const uint32_t copied_row = threadIdx.x / row_pieces, copied_at = piece_at(copied_row, threadIdx.x % row_pieces);
    float sums[warp_tokens / 16][LOGITS_TILE_ROWS / 8][4] = {};

    MOE_DEVICE uint32_t copied_col(uint32_t chunk) const
    {
        return chunk % plane_chunks * LOGITS_CHUNK_COLS + threadIdx.x % row_pieces * 8;
    }

    MOE_DEVICE void fetch_weights(uint32_t stage, uint32_t chunk) const
    {
        const router_matrix &m = args.matrix;
        const uint32_t col = copied_col(chunk), bytes = col < m.stride ? 16 : 0;
        const uint64_t row = chunk / plane_chunks * m.rows + first_row + copied_row;
        const uint16_t *from = m.data + row * m.stride + (bytes ? col : 0);
#pragma unroll
        for (uint32_t i = 0; i < LOGITS_TILE_ROWS; i += pass_rows)
            copy_16_or_zero(stage + copied_at + i * row_bytes, from + i * m.stride, bytes);
    }

    // The rows past the last token keep what they had. That reaches only sums which are never stored.
    MOE_DEVICE void fetch_tokens(uint32_t stage, uint32_t chunk) const
    {
        const uint32_t col = copied_col(chunk), token = first_token + copied_row, to = stage + tokens_at + copied_at;
        if (args.cols % 8 != 0) {
#pragma unroll 1
            for (uint32_t i = 0; i < LOGITS_TILE_TOKENS && token + i < args.tokens; i += pass_rows)
                store_shared_16(to + i * row_bytes, load_token<false>(args, token + i, col));
            return;
        }
        const uint32_t bytes = col < args.cols ? 16 : 0;
        const uint16_t *from = args.input + uint64_t{token} * args.cols + (bytes ? col : 0);
#pragma unroll
        for (uint32_t i = 0; i < LOGITS_TILE_TOKENS; i += pass_rows)
            copy_16_or_zero_if(token + i < args.tokens, to + i * row_bytes, from + i * args.cols, bytes);
    }

    MOE_DEVICE void multiply(uint32_t stage)
    {
#pragma unroll
        for (uint32_t piece = 0; piece < row_pieces; piece += 2) {
            uint32_t a[warp_tokens / 16][4], b[LOGITS_TILE_ROWS / 4];
#pragma unroll
            for (uint32_t m = 0; m < warp_tokens / 16; m++)
                load_matrices(a[m], stage + tokens_at + piece_at(own_token + 16 * m + lane % 16, piece + lane / 16));
#pragma unroll
            for (uint32_t row = 0; row < LOGITS_TILE_ROWS; row += 16)
                load_matrices(b + row / 4, stage + piece_at(row + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2));
#pragma unroll
            for (uint32_t n = 0; n < LOGITS_TILE_ROWS / 8; n++) {
#pragma unroll
                for (uint32_t m = 0; m < warp_tokens / 16; m++)
                    mma<T>(sums[m][n], a[m], b + 2 * n);
            }
        }
    }

    MOE_DEVICE void store() const
    {
#pragma unroll
        for (uint32_t i = 0; i < warp_tokens / 8; i++) {
            const uint32_t token = first_token + own_token + 8 * i + lane / 4;
            float *to = args.sums + (uint64_t{token} * gridDim.z + blockIdx.z) * args.matrix.rows + first_row;
#pragma unroll
            for (uint32_t n = 0; n < LOGITS_TILE_ROWS / 8; n++) {
                const float *own = sums[i / 2][n] + i % 2 * 2;
                if (token < args.tokens)
                    reinterpret_cast<float2 *>(to)[4 * n + lane % 4] = {own[0], own[1]};
            }
        }
    }
};

template <typename T>
__global__ __launch_bounds__(LOGITS_THREADS, 2) void router_logits(const __grid_constant__ logits_args args)
{
    extern __shared__ __align__(128) uint8_t shared[];
    tile<T> t = {args};
    const uint32_t chunks = args.matrix.planes * t.plane_chunks, base = shared_address(shared);
    const uint32_t begin = chunks * blockIdx.z / gridDim.z, count = chunks * (blockIdx.z + 1) / gridDim.z - begin;
    const auto stage = [&](uint32_t i) { return base + i % LOGITS_STAGES * stage_bytes; };

    // The weights are cold, and need not wait for the input.
#pragma unroll 1
    for (uint32_t i = 0; i < min(count, LOGITS_STAGES - 1); i++)
        t.fetch_weights(stage(i), begin + i);
    wait_and_let_next_start();
#pragma unroll 1
    for (uint32_t i = 0; i < LOGITS_STAGES - 1; i++) {
        if (i < count)
            t.fetch_tokens(stage(i), begin + i);
        commit_copies();
    }
#pragma unroll 1
    for (uint32_t i = 0, next = LOGITS_STAGES - 1; i < count; i++, next++) {
        wait_for_copies<LOGITS_STAGES - 2>();
        __syncthreads();
        if (next < count) {
            t.fetch_weights(stage(next), begin + next);
            t.fetch_tokens(stage(next), begin + next);
        }
        commit_copies();
        if (t.first_token + t.own_token < args.tokens)
            t.multiply(stage(i));
    }
    t.store();
}

} // namespace

const void *logits_kernel(moe_dtype type)
{
    return reinterpret_cast<const void *>(type == MOE_BF16 ? router_logits<bf16> : router_logits<fp16>);
}
