// The router's kernels: router_logits and then choose_experts, or for a few tokens, route_fused alone. An input
// norm takes no launch: the matrix multiplies the input as it is, and the block that chooses for a token scales the
// sums and writes the normalized row. In route_fused it does so while it waits for them.
//
// Logits are fp32. The matrix is small, so operands go straight from memory to the tensor cores. A lane loads 8
// neighbouring columns of a row at once; that shuffles the columns, but alike for A and B, so the sums are the same.
#include "common/cuda/choose.cuh"
#include "common/cuda/input_norm.cuh"
#include "common/cuda/mma.cuh"

namespace
{

template <bool Aligned>
MOE_DEVICE uint4 load_token(const logits_args &args, uint32_t token, uint32_t col)
{
    const uint16_t *from = args.input + static_cast<uint64_t>(min(token, args.tokens - 1)) * args.cols + col;
    if constexpr (Aligned)
        return col < args.cols ? *reinterpret_cast<const uint4 *>(from) : uint4{0, 0, 0, 0};
    uint32_t pairs[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        pairs[i / 2] |= col + i < args.cols ? from[i] << i % 2 * 16 : 0;
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Rows g and g + 8 of a fragment.
struct step_weights {
    uint4 low, high;

    MOE_DEVICE void load(const uint16_t *top, uint32_t stride)
    {
        low = __ldg(reinterpret_cast<const uint4 *>(top));
        high = __ldg(reinterpret_cast<const uint4 *>(top + 8 * stride));
    }

    template <typename T>
    MOE_DEVICE void multiply(float *sums, uint4 x) const
    {
        const uint32_t a[8] = {low.x, high.x, low.y, high.y, low.z, high.z, low.w, high.w}, b[4] = {x.x, x.y, x.z, x.w};
        mma<T>(sums, a, b);
        mma<T>(sums, a + 4, b + 2);
    }
};

// Adds the steps from column `begin` on, `col_step` apart. Few tokens leave only latency to count, so the loads
// of several steps go out together.
template <typename T, bool Aligned, int Fragments, int Octets>
MOE_DEVICE void multiply_steps(float (&sums)[Fragments][Octets][4], const logits_args &args, uint32_t row,
                               uint32_t token, uint32_t begin, uint32_t col_step)
{
    constexpr uint32_t batch = Aligned && Fragments == 1 ? 4 : 1;
    const router_matrix &m = args.matrix;
    const uint32_t end = m.stride;
    for (uint32_t plane = 0; plane < m.planes; plane++) {
        const uint16_t *top = m.data + static_cast<uint64_t>(plane * m.rows + row) * m.stride;
#pragma unroll 1
        for (uint32_t first = begin; first < end; first += batch * col_step) {
            step_weights w[batch][Fragments];
            uint4 x[batch][Octets];
#pragma unroll
            for (uint32_t i = 0, col = first; i < batch; i++, col += col_step) {
#pragma unroll
                for (int f = 0; f < Fragments; f++)
                    w[i][f].load(top + 16 * f * m.stride + (col < end ? col : first), m.stride);
#pragma unroll
                for (int n = 0; n < Octets; n++)
                    x[i][n] = load_token<Aligned>(args, token + 8 * n, col < end ? col : args.cols);
            }
#pragma unroll
            for (uint32_t i = 0; i < batch * Fragments * Octets; i++) {
                const uint32_t step = i / Octets / Fragments, f = i / Octets % Fragments, n = i % Octets;
                w[step][f].template multiply<T>(sums[f][n], x[step][n]);
            }
        }
    }
}

// The same, from the start of a kernel. The weights are cold, and need not wait for the input.
template <typename T, bool Extended = false, int Fragments, int Octets>
MOE_DEVICE void join_and_multiply(float (&sums)[Fragments][Octets][4], const logits_args &args, uint32_t row,
                                  uint32_t token, uint32_t begin, uint32_t col_step)
{
    const router_matrix &m = args.matrix;
    const uint16_t *top = m.data + static_cast<uint64_t>(row) * m.stride;
    for (uint32_t plane = 0; plane < (Extended ? m.planes : 1); plane++, top += uint64_t{m.rows} * m.stride) {
        for (uint32_t col = begin; col < m.stride && Fragments == 1; col += col_step)
            asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(top + col),
                         "l"(top + col + 8 * m.stride));
    }
    wait_and_let_next_start();
    if (args.cols % 8 == 0)
        multiply_steps<T, true>(sums, args, row, token, begin, col_step);
    else
        multiply_steps<T, false>(sums, args, row, token, begin, col_step);
}

// Unless it is told that one small block is enough, ptxas saves registers by sending the loads one at a time.
template <typename T, int Rows, int Tokens>
__global__ __launch_bounds__(32 * LOGITS_WARPS,
                             Rows == LOGITS_SMALL_ROWS) void router_logits(const __grid_constant__ logits_args args)
{
    constexpr int fragments = Rows / 16, octets = Tokens / 8;
    __shared__ float4 warp_sums[LOGITS_WARPS][octets][32];
    const router_matrix &m = args.matrix;
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    const uint32_t row = args.first_row + blockIdx.y * Rows + g, token = blockIdx.x * Tokens;
    float sums[fragments][octets][4] = {};
    join_and_multiply<T>(sums, args, row, token + g, warp * LOGITS_STEP_COLS + 8 * t, LOGITS_WARPS * LOGITS_STEP_COLS);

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
                args.sums[own * m.rows + row + 16 * f + value % 4 / 2 * 8] = sum;
        }
        __syncthreads();
    }
}

// `values` may be NULL.
MOE_DEVICE void prefetch_floats(const float *values, uint32_t count)
{
    constexpr uint32_t sector_floats = 8;
#pragma unroll 1
    for (uint32_t i = sector_floats * threadIdx.x; values && i < count; i += sector_floats * blockDim.x)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(values + i));
}

// What an extended kernel's block does for its token before it needs the sums.
template <typename T>
MOE_DEVICE token_traits prepare_token(const choose_args &args, uint32_t token, uint8_t *scratch)
{
    if (args.token_table)
        look_up_token(args, token, scratch);
    const moe_router &router = args.router;
    const bool is_image =
        args.image_bias && args.token_ids &&
        static_cast<uint32_t>(args.token_ids[token]) - router.first_image_token < router.num_image_tokens;
    return {(args.norm.input ? normalize_token<T>(args.norm, token) : 1) * router.logit_scaling, is_image};
}

template <typename T, bool Extended>
__global__ __launch_bounds__(CHOOSE_MAX_THREADS) void choose_experts(const __grid_constant__ choose_args args)
{
    uint8_t *shared = dynamic_shared_memory();
    wait_and_let_next_start();
    const token_traits traits = Extended ? prepare_token<T>(args, blockIdx.x, shared) : token_traits{};
    choose_for_token<Extended>(args, blockIdx.x, args.sums + blockIdx.x * args.sums_stride, traits, args.biases,
                               shared);
}

// In route_fused, a block that multiplies hands its sums to one that chooses in packets: those of rows g and g + 8, and
// a state. No launch before it could clear the workspace, so neither side trusts a packet until it has written it:
//
//     the receiver   writes WANTED, waits for SENT, and writes RECEIVED
//     the sender     writes SENT, and waits for another state. If that is WANTED it was too early, and sends again.
//
// Receivers ask long before the sums are ready, and the senders' wait is hidden by the choice.
enum packet_state : uint32_t {
    WANTED,
    SENT,
    RECEIVED
};

MOE_DEVICE uint4 *packets_of(const fused_route_args &args, uint32_t token, uint32_t split)
{
    return static_cast<uint4 *>(args.packets) + (token * args.splits + split) * args.row_blocks * 8;
}

template <typename T, bool Extended>
MOE_DEVICE void send_sums(const fused_route_args &args)
{
    __shared__ float2 warp_sums[2][FUSED_WARPS][32];
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    const uint32_t block = blockIdx.x - args.logits.tokens;
    const uint32_t split = block % args.splits, row_block = block / args.splits % args.row_blocks;
    const uint32_t first_token = block / args.splits / args.row_blocks * LOGITS_SMALL_TOKENS;
    float sums[1][1][4] = {};
    join_and_multiply<T, Extended>(sums, args.logits, args.logits.first_row + row_block * LOGITS_SMALL_ROWS + g,
                                   first_token + g, (split * FUSED_WARPS + warp) * LOGITS_STEP_COLS + 8 * t,
                                   args.splits * FUSED_WARPS * LOGITS_STEP_COLS);
    warp_sums[0][warp][lane] = {sums[0][0][0], sums[0][0][2]};
    warp_sums[1][warp][lane] = {sums[0][0][1], sums[0][0][3]};
    __syncthreads();
    const uint32_t token = first_token + 2 * t + warp;
    if (warp >= 2 || token >= args.logits.tokens)
        return;
    float2 sum = {0, 0};
    for (const auto &of_warp : warp_sums[warp])
        sum = {sum.x + of_warp[lane].x, sum.y + of_warp[lane].y};
    uint4 *place = packets_of(args, token, split) + row_block * 8 + g;
    const uint4 packet = {__float_as_uint(sum.x), __float_as_uint(sum.y), SENT, 0};
    store_whole(place, packet);
    uint32_t state = SENT;
    while (state == SENT)
        state = load_whole(place).z;
    if (state == WANTED)
        store_whole(place, packet);
}

// Waits for one packet of each split, and adds them in order.
MOE_DEVICE float2 receive_sums(const fused_route_args &args, uint32_t token, uint32_t index)
{
    uint4 *places[FUSED_MAX_SPLITS], packets[FUSED_MAX_SPLITS];
#pragma unroll
    for (uint32_t split = 0; split < FUSED_MAX_SPLITS; split++)
        places[split] = packets_of(args, token, min(split, args.splits - 1)) + index;
    for (uint32_t differences = 1; differences != 0;) {
#pragma unroll
        for (uint32_t split = 0; split < FUSED_MAX_SPLITS; split++)
            packets[split] = load_whole(places[split]);
        differences = 0;
#pragma unroll
        for (const uint4 &packet : packets)
            differences |= packet.z ^ SENT;
    }
    float2 sum = {0, 0};
#pragma unroll
    for (uint32_t split = 0; split < FUSED_MAX_SPLITS; split++) {
        if (split < args.splits) {
            sum = {sum.x + __uint_as_float(packets[split].x), sum.y + __uint_as_float(packets[split].y)};
            store_whole(places[split], {0, 0, RECEIVED, 0});
        }
    }
    return sum;
}

// On Hopper two blocks fit a multiprocessor. For the other architectures ptxas would spill with so few.
#if __CUDA_ARCH__ == 900
constexpr int fused_route_registers = 56;
#else
constexpr int fused_route_registers = 72;
#endif

// The receivers come first, so no sender waits for a block that has yet to start. They are too few to keep the senders
// from the GPU: route.c allows one for two multiprocessors.
template <typename T, bool Extended>
__global__ __maxnreg__(fused_route_registers) void route_fused(const __grid_constant__ fused_route_args args)
{
    const uint32_t token = blockIdx.x, rows = args.logits.matrix.rows;
    if (token >= args.logits.tokens)
        return send_sums<T, Extended>(args);

    float *sums = reinterpret_cast<float *>(dynamic_shared_memory()), *biases = sums + rows;
    uint8_t *scratch = reinterpret_cast<uint8_t *>(biases + 2 * rows);
    if constexpr (Extended) {
        prefetch_floats(args.choose.norm.weight, args.choose.norm.cols);
        prefetch_floats(args.choose.expert_scales, args.choose.experts);
    }
    for (uint32_t i = threadIdx.x; i < 2 * args.choose.experts; i += blockDim.x)
        biases[i] = __ldg(args.choose.biases + i);
    wait_and_let_next_start();
    for (uint32_t i = threadIdx.x; i < args.row_blocks * 8; i += blockDim.x) {
        for (uint32_t split = 0; split < args.splits; split++)
            store_whole(packets_of(args, token, split) + i, {0, 0, WANTED, 0});
    }
    const token_traits traits = Extended ? prepare_token<T>(args.choose, token, scratch) : token_traits{};
    for (uint32_t i = threadIdx.x; i < args.row_blocks * 8; i += blockDim.x) {
        const float2 sum = receive_sums(args, token, i);
        const uint32_t row = args.logits.first_row + i / 8 * LOGITS_SMALL_ROWS + i % 8;
        sums[row] = sum.x;
        sums[row + 8] = sum.y;
    }
    __syncthreads();
    choose_for_token<Extended>(args.choose, token, sums, traits, biases, scratch);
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

const void *choose_kernel(moe_dtype type, int extended)
{
    if (!extended) // it reads no input, so one serves both types
        return reinterpret_cast<const void *>(choose_experts<bf16, false>);
    return reinterpret_cast<const void *>(type == MOE_BF16 ? choose_experts<bf16, true> : choose_experts<fp16, true>);
}

const void *fused_route_kernel(moe_dtype type, int extended)
{
    if (!extended)
        return reinterpret_cast<const void *>(type == MOE_BF16 ? route_fused<bf16, false> : route_fused<fp16, false>);
    return reinterpret_cast<const void *>(type == MOE_BF16 ? route_fused<bf16, true> : route_fused<fp16, true>);
}
