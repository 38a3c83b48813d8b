// Router logits in fp32. The matrix is small, so operands go straight from memory to the tensor cores. A lane loads 8
// neighbouring columns of a row at once; that shuffles the columns, but alike for A and B, so the sums are the same.
#include "common/cuda/mma.cuh"
#include "common/cuda/route_kernels.h"

namespace
{

MOE_DEVICE uint4 load_token(const logits_args &args, uint32_t token, uint32_t col)
{
    const uint16_t *from = args.input + static_cast<uint64_t>(min(token, args.tokens - 1)) * args.cols + col;
    if (args.cols % 8 == 0)
        return col < args.cols ? *reinterpret_cast<const uint4 *>(from) : uint4{0, 0, 0, 0};
    uint32_t pairs[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        pairs[i / 2] |= col + i < args.cols ? from[i] << i % 2 * 16 : 0;
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <typename T, int Rows, int Tokens>
__global__ __launch_bounds__(32 * LOGITS_WARPS) void router_logits(const __grid_constant__ logits_args args)
{
    constexpr int fragments = Rows / 16, octets = Tokens / 8;
    __shared__ float4 warp_sums[LOGITS_WARPS][octets][32];
    const router_matrix &m = args.matrix;
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    const uint32_t row = args.first_row + blockIdx.y * Rows + g, token = blockIdx.x * Tokens;
    const uint32_t first_col = (blockIdx.z * LOGITS_WARPS + warp) * LOGITS_STEP_COLS + 8 * t;
    const uint32_t col_step = gridDim.z * LOGITS_WARPS * LOGITS_STEP_COLS;
    const uint16_t *top = m.data + static_cast<uint64_t>(row) * m.stride;
    if (Rows == LOGITS_SMALL_ROWS) // the weights are cold, and need not wait for the input
        for (uint32_t col = first_col; col < m.stride; col += col_step)
            asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(top + col),
                         "l"(top + 8 * m.stride + col));
    join_chain();

    float sums[fragments][octets][4] = {};
    for (uint32_t plane = 0; plane < m.planes; plane++, top += static_cast<uint64_t>(m.rows) * m.stride) {
#pragma unroll 2
        for (uint32_t col = first_col; col < m.stride; col += col_step) {
            uint4 x[octets];
#pragma unroll
            for (int n = 0; n < octets; n++)
                x[n] = load_token(args, token + 8 * n + g, col);
#pragma unroll
            for (int f = 0; f < fragments; f++) {
                const uint4 low = __ldg(reinterpret_cast<const uint4 *>(top + 16 * f * m.stride + col));
                const uint4 high = __ldg(reinterpret_cast<const uint4 *>(top + (16 * f + 8) * m.stride + col));
                const uint32_t a[8] = {low.x, high.x, low.y, high.y, low.z, high.z, low.w, high.w};
#pragma unroll
                for (int n = 0; n < octets; n++) {
                    const uint32_t b[4] = {x[n].x, x[n].y, x[n].z, x[n].w};
                    mma<T>(sums[f][n], a, b);
                    mma<T>(sums[f][n], a + 4, b + 2);
                }
            }
        }
    }

#pragma unroll
    for (int f = 0; f < fragments; f++) {
#pragma unroll
        for (int n = 0; n < octets; n++)
            warp_sums[warp][n][lane] = {sums[f][n][0], sums[f][n][1], sums[f][n][2], sums[f][n][3]};
        __syncthreads();
        for (uint32_t value = warp; value < 4 * octets; value += LOGITS_WARPS) {
            float sum = 0;
            for (const auto &of_warp : warp_sums)
                sum += reinterpret_cast<const float *>(&of_warp[value / 4][lane])[value % 4];
            const uint64_t own = token + value / 4 * 8 + 2 * t + value % 2;
            if (own < args.tokens)
                args.sums[(blockIdx.z * args.tokens + own) * m.rows + row + 16 * f + value % 4 / 2 * 8] = sum;
        }
        __syncthreads();
    }
}

template <typename T>
const void *logits_kernel_of(bool large)
{
    return reinterpret_cast<const void *>(large ? router_logits<T, LOGITS_LARGE_ROWS, LOGITS_LARGE_TOKENS>
                                                : router_logits<T, LOGITS_SMALL_ROWS, LOGITS_SMALL_TOKENS>);
}

} // namespace

const void *logits_kernel(moe_dtype type, int large)
{
    return type == MOE_BF16 ? logits_kernel_of<bf16>(large) : logits_kernel_of<fp16>(large);
}
