// output[token] = the weighted sum of the token's rows, in fp32 and in the order of its pairs.
#include "common/cuda/halves.cuh"
#include "common/cuda/rows.h"

namespace
{

template <typename T>
MOE_DEVICE void add_scaled(float *sums, uint4 values, float weight)
{
    const uint32_t words[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float2 two = T::unpack(words[i]);
        sums[2 * i] += weight * two.x;
        sums[2 * i + 1] += weight * two.y;
    }
}

template <typename T>
MOE_DEVICE void store_sums(const combine_args &args, uint32_t col, float *sums)
{
    uint16_t *to = static_cast<uint16_t *>(args.output) + static_cast<uint64_t>(blockIdx.x) * args.cols + col;
    if (args.cols % COMBINE_COLS == 0) {
        auto *whole = reinterpret_cast<uint4 *>(to);
        if (args.accumulate)
            add_scaled<T>(sums, __ldcg(whole), 1);
        *whole = {T::pack(sums[0], sums[1]), T::pack(sums[2], sums[3]), T::pack(sums[4], sums[5]),
                  T::pack(sums[6], sums[7])};
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < COMBINE_COLS; i++)
        if (col + i < args.cols)
            to[i] = to_half<T>(sums[i] + (args.accumulate ? from_half<T>(__ldcg(to + i)) : 0));
}

MOE_DEVICE void add_bias(float *sums, const combine_args &args, int32_t row, uint32_t col)
{
    const uint64_t expert = __ldcg(args.row_expert + row);
    const auto *bias = reinterpret_cast<const float4 *>(args.biases + expert * args.row_stride + col);
    const float4 halves[2] = {__ldg(bias), __ldg(bias + 1)};
    const float weight = __ldcg(args.bias_weight + row);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        sums[4 * i] += weight * halves[i].x;
        sums[4 * i + 1] += weight * halves[i].y;
        sums[4 * i + 2] += weight * halves[i].z;
        sums[4 * i + 3] += weight * halves[i].w;
    }
}

template <typename T, typename Row = T, bool Biased = false>
__global__ __launch_bounds__(COMBINE_THREADS) void combine_rows(const __grid_constant__ combine_args args)
{
    constexpr uint32_t batch = 8;
    const uint32_t col = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * COMBINE_COLS;
    const int32_t *row_of_pair = args.row_of_pair + blockIdx.x * args.pairs;
    const uint16_t *from = static_cast<const uint16_t *>(args.rows) + col;
    float sums[COMBINE_COLS] = {};
    let_next_kernel_start();

    for (uint32_t first = 0; first < args.pairs; first += batch) {
        // No GEMM lets the next kernel start before the sort has ended, so these loads need not wait.
        int32_t rows[batch];
        float weights[batch];
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            rows[i] = first + i < args.pairs && col < args.cols ? __ldcg(row_of_pair + first + i) : -1;
        wait_for_previous_kernel();

        // These are read once, and should not push out the last rows of the GEMM, which the L2 cache still has.
        uint4 values[batch];
#pragma unroll
        for (uint32_t i = 0; i < batch; i++) {
            const auto *row = reinterpret_cast<const uint4 *>(from + static_cast<int64_t>(rows[i]) * args.row_stride);
            values[i] = rows[i] >= 0 ? __ldcs(row) : uint4{0, 0, 0, 0};
            weights[i] = rows[i] >= 0 && args.row_weight ? __ldcg(args.row_weight + rows[i]) : 1;
        }
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            add_scaled<Row>(sums, values[i], weights[i]);
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            if (Biased && rows[i] >= 0)
                add_bias(sums, args, rows[i], col);
    }
    if (col < args.cols)
        store_sums<T>(args, col, sums);
}

} // namespace

const void *combine_kernel(moe_dtype type)
{
    return reinterpret_cast<const void *>(type == MOE_BF16 ? combine_rows<bf16> : combine_rows<fp16>);
}

const void *combine_bf16_kernel(moe_dtype type, int biased)
{
    if (biased)
        return reinterpret_cast<const void *>(type == MOE_BF16 ? combine_rows<bf16, bf16, true>
                                                               : combine_rows<fp16, bf16, true>);
    return reinterpret_cast<const void *>(type == MOE_BF16 ? combine_rows<bf16> : combine_rows<fp16, bf16>);
}
