// The router's kernels: router_logits and then choose_experts, or for a few tokens, route_fused alone. An input
// norm takes no launch: the matrix multiplies the input as it is, and the block that chooses for a token scales the
// sums and writes the normalized row. In route_fused it does so while it waits for them.
//
// Logits are fp32. In route_fused, operands go straight from memory to the tensor cores. A lane loads 8
// neighbouring columns of a row at once; that shuffles the columns, but alike for A and B, so the sums are the same.
#include "common/cuda/choose.cuh"
#include "common/cuda/input_norm.cuh"
#include "common/cuda/mma.cuh"
#include "common/cuda/router_input.cuh"

namespace
{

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
template <typename T, bool Aligned>
MOE_DEVICE void multiply_steps(float *sums, const logits_args &args, uint32_t row, uint32_t token, uint32_t begin,
                               uint32_t col_step)
{
    constexpr uint32_t batch = Aligned ? 4 : 1;
    const router_matrix &m = args.matrix;
    const uint32_t end = m.stride;
    for (uint32_t plane = 0; plane < m.planes; plane++) {
        const uint16_t *top = m.data + static_cast<uint64_t>(plane * m.rows + row) * m.stride;
#pragma unroll 1
        for (uint32_t first = begin; first < end; first += batch * col_step) {
            step_weights w[batch];
            uint4 x[batch];
#pragma unroll
            for (uint32_t i = 0, col = first; i < batch; i++, col += col_step) {
                w[i].load(top + (col < end ? col : first), m.stride);
                x[i] = load_token<Aligned>(args, token, col < end ? col : args.cols);
            }
#pragma unroll
            for (uint32_t i = 0; i < batch; i++)
                w[i].template multiply<T>(sums, x[i]);
        }
    }
}

// The same, from the start of a kernel. The weights are cold, and need not wait for the input.
template <typename T, bool Extended>
MOE_DEVICE void join_and_multiply(float *sums, const logits_args &args, uint32_t row, uint32_t token, uint32_t begin,
                                  uint32_t col_step)
{
    const router_matrix &m = args.matrix;
    const uint16_t *top = m.data + static_cast<uint64_t>(row) * m.stride;
    for (uint32_t plane = 0; plane < (Extended ? m.planes : 1); plane++, top += uint64_t{m.rows} * m.stride) {
        for (uint32_t col = begin; col < m.stride; col += col_step)
            asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(top + col),
                         "l"(top + col + 8 * m.stride));
    }
    wait_and_let_next_start();
    if (args.cols % 8 == 0)
        multiply_steps<T, true>(sums, args, row, token, begin, col_step);
    else
        multiply_steps<T, false>(sums, args, row, token, begin, col_step);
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

// Adds up a token's sums over the splits of router_logits.
MOE_DEVICE void add_splits(const choose_args &args, uint64_t token, float *sums)
{
    const float *from = args.sums + token * args.splits * args.sums_stride;
    for (uint32_t row = args.first_row + 4 * threadIdx.x; row < args.end_row; row += 4 * blockDim.x) {
        float4 sum = {0, 0, 0, 0};
#pragma unroll 8
        for (uint32_t split = 0; split < args.splits; split++) {
            const float4 part = __ldcg(reinterpret_cast<const float4 *>(from + split * args.sums_stride + row));
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        *reinterpret_cast<float4 *>(sums + row) = sum;
    }
    __syncthreads();
}

template <typename T, bool Extended>
__global__ __launch_bounds__(CHOOSE_MAX_THREADS) void choose_experts(const __grid_constant__ choose_args args)
{
    uint8_t *shared = dynamic_shared_memory();
    wait_and_let_next_start();
    const token_traits traits = Extended ? prepare_token<T>(args, blockIdx.x, shared) : token_traits{};
    float *sums = reinterpret_cast<float *>(shared + args.sums_at);
    add_splits(args, blockIdx.x, sums);
    choose_for_token<Extended, true>(args, blockIdx.x, sums, traits, args.biases, shared);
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
    const uint32_t first_token = block / args.splits / args.row_blocks * FUSED_BLOCK_TOKENS;
    float sums[4] = {};
    join_and_multiply<T, Extended>(sums, args.logits, args.logits.first_row + row_block * FUSED_BLOCK_ROWS + g,
                                   first_token + g, (split * FUSED_WARPS + warp) * FUSED_STEP_COLS + 8 * t,
                                   args.splits * FUSED_WARPS * FUSED_STEP_COLS);
    warp_sums[0][warp][lane] = {sums[0], sums[2]};
    warp_sums[1][warp][lane] = {sums[1], sums[3]};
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

// With the fewer, two blocks fit a multiprocessor. The other kernels would spill.
template <bool Extended>
constexpr int fused_route_registers = MOE_HOPPER && !Extended ? 56 : 72;

// The receivers come first, so no sender waits for a block that has yet to start. They are too few to keep the senders
// from the GPU: route.c allows one for two multiprocessors.
template <typename T, bool Extended>
__global__ __maxnreg__(fused_route_registers<Extended>) void route_fused(const __grid_constant__ fused_route_args args)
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
        const uint32_t row = args.logits.first_row + i / 8 * FUSED_BLOCK_ROWS + i % 8;
        sums[row] = sum.x;
        sums[row + 8] = sum.y;
    }
    __syncthreads();
    choose_for_token<Extended>(args.choose, token, sums, traits, biases, scratch);
}

} // namespace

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
