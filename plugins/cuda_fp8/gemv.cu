// grouped_gemv_w8a8_sm89: the matrix-vector kernel of common/cuda/gemv.h for FP8 weights. A unit is 8 rows of each half
// of a tile.
//
// Each warp quantizes its own chunks of the token, four values a lane. Codes are multiplied as fp16, which holds them
// exactly. A lane takes 16 neighbouring columns of each 64; that shuffles them, but alike for A and B.
#include "common/cuda/gemv.cuh"
#include "common/cuda/mma.cuh"
#include "cuda_fp8/quantize.cuh"

namespace
{

#if MOE_FP8_PRODUCTS
MOE_DEVICE uint2 widen_codes(uint32_t word)
{
    uint2 words;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(words.x), "=r"(words.y)
        : "r"(word));
    return words;
}

// A stage is the codes, then each lane's scale, then the token. The second launch's token is f32.
template <typename T, bool Second>
struct stream {
    static constexpr uint32_t stages = FP8_GEMV_STAGES, half_bytes = FP8_GEMV_CODE_BYTES / 2;
    static constexpr uint32_t token_at = FP8_GEMV_CODE_BYTES + FP8_GEMV_SCALE_BYTES, stage_bytes = FP8_GEMV_STAGE_BYTES;
    static constexpr uint32_t token_bytes = FP8_CHUNK_COLS * (Second ? 4 : 2);

    const fp8_gemv_args &args;
    const gemv_task &task;
    uint32_t g, t;
    const uint8_t *codes; // this lane's first piece
    uint32_t scale_at;    // from there
    input_piece token;
    float of_row; // g of half t % 2: its scale in the lanes that finish it, with t < 2, and its bias in the others
    float token_scale = 0; // unless it has one for each group
    float sum = 0;

    MOE_DEVICE stream(const fp8_gemv_args &a, const gemv_task &own)
        : args(a), task(own), g(own.lane / 4), t(own.lane % 4),
          token(own.input(), a.plan.input.bytes, own.lane * 16, token_bytes)
    {
        const uint32_t group = t / 2 * (a.groups - 1);
        const uint32_t codes_at = blockIdx.x * half_bytes + own.lane * 16;
        codes = a.weights +
                static_cast<uint64_t>(own.expert() * a.plan.tiles + blockIdx.z) * a.plan.chunks * a.chunk_bytes +
                codes_at;
        const uint32_t half_group = 2 * group + t % 2;
        scale_at =
            FP8_CODE_BYTES + 4 * (a.scales_by_row ? half_group * FP8_HALF_ROWS + output() : half_group) - codes_at;
        pin(codes);
        pin(token.from);
        const uint32_t at =
            (own.expert() * a.plan.tiles + blockIdx.z) * PIPELINE_TILE_ROWS + t % 2 * FP8_HALF_ROWS + output();
        const float *values = t < 2 ? a.row_scales : own.split == 0 ? a.biases : nullptr;
        of_row = values ? __ldg(values + at) : t < 2;
    }

    MOE_DEVICE uint32_t output() const
    {
        return fp8_source_row(8 * blockIdx.x + g);
    }

    // Where a stage has a row's piece. Two rows are read at once, and must not meet in a bank.
    static MOE_DEVICE uint32_t place(uint32_t row, uint32_t piece)
    {
        return row * FP8_CHUNK_COLS + (piece ^ row % 2 * 4) * 16;
    }

    MOE_DEVICE void fetch(uint32_t stage, uint32_t chunk, bool with_weights, bool with_token) const
    {
        const uint8_t *from = codes + chunk * args.chunk_bytes;
#pragma unroll
        for (uint32_t i = 0; i < 4 && with_weights; i++)
            copy_16_once(stage + place(task.lane / 8, task.lane % 8), i * 512,
                         from + i / 2 * (FP8_CODE_BYTES / 2) + i % 2 * 512);
        if (with_weights)
            copy_4(stage + FP8_GEMV_CODE_BYTES + task.lane * 4, from + scale_at);
        if (with_token && task.lane * 16 < token_bytes)
            token.fetch(stage + token_at + task.lane * 16, chunk, chunk * token_bytes);
    }

    static MOE_DEVICE float4 unpack_4(uint2 words)
    {
        const float2 low = T::unpack(words.x), high = T::unpack(words.y);
        return {low.x, low.y, high.x, high.y};
    }

    static MOE_DEVICE uint32_t largest_of(float4 v)
    {
        return __float_as_uint(fmaxf(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))), 0));
    }

    // The whole block calls this: the warps of a row share what each finds in its own columns.
    MOE_DEVICE void find_token_scale()
    {
        __shared__ uint32_t of_warps[GEMV_MAX_WARPS];
        const uint32_t end = min(task.end * token_bytes, args.plan.input.bytes);
        uint32_t largest = 0;
#pragma unroll 4
        for (uint32_t at = task.begin * token_bytes + task.lane * 16; at < end; at += 512) {
            const uint4 v = __ldcg(reinterpret_cast<const uint4 *>(task.input() + at));
            largest = max(largest, Second ? largest_of(bit_cast<float4>(v))
                                          : max(largest_of(unpack_4({v.x, v.y})), largest_of(unpack_4({v.z, v.w}))));
        }
        largest = __reduce_max_sync(all_lanes, largest);
        if (task.lane == 0)
            of_warps[task.warp] = largest;
        __syncthreads();
        largest = task.lane < args.plan.splits ? of_warps[task.warp - task.split + task.lane] : 0;
        token_scale = scale_for(args.rule, __uint_as_float(__reduce_max_sync(all_lanes, largest)));
    }

    // Replaces the token with its codes, and returns the scale of this lane's 64 columns.
    MOE_DEVICE float quantize_token(uint32_t at) const
    {
        float4 v;
        if constexpr (Second)
            load_shared_16(reinterpret_cast<uint32_t *>(&v), at + 16 * task.lane);
        else
            v = unpack_4(load_shared_8(at + 8 * task.lane));
        float scale = token_scale;
        if (args.rule.group_shift < 31) {
            const bool late = args.rule.group_shift == 6 && task.lane >= 16;
            uint32_t own = largest_of(v);
            pin(own); // or the lanes would part to find it
            const uint32_t of_early = __reduce_max_sync(all_lanes, late ? 0 : own);
            const uint32_t of_late = __reduce_max_sync(all_lanes, late ? own : 0);
            scale = scale_for(args.rule, __uint_as_float(late ? of_late : of_early));
        }
        const float inverse = 1 / scale;
        __syncwarp();
        store_shared_8(at + 8 * task.lane, widen_codes(encode_2(v.x * inverse, v.y * inverse) |
                                                       encode_2(v.z * inverse, v.w * inverse) << 16));
        __syncwarp();
        return scale;
    }

    // All eight columns of B are the one token. Lanes with t < 2 keep the sums of the early 64 columns, and the others
    // of the late.
    MOE_DEVICE void multiply(uint32_t from)
    {
        const float scale = __shfl_sync(all_lanes, quantize_token(from + token_at), 8 * t);
        const float weight_scale = __uint_as_float(load_shared_4(from + FP8_GEMV_CODE_BYTES + task.lane * 4));
        float parts[2][4] = {};
#pragma unroll
        for (uint32_t part = 0; part < 2; part++) {
            uint32_t words[2][4], b[8];
#pragma unroll
            for (uint32_t i = 0; i < 2; i++) {
                load_shared_16(words[i], from + i * half_bytes + place(g, (t + 4 * part) ^ g));
                load_shared_16(b + 4 * i, from + token_at + 128 * part + 32 * t + 16 * i);
            }
#pragma unroll
            for (uint32_t step = 0; step < 4; step++) {
                const uint2 low = widen_codes(words[0][step]), high = widen_codes(words[1][step]);
                const uint32_t a[4] = {low.x, high.x, low.y, high.y};
                mma<fp16>(parts[part], a, b + 2 * step);
            }
        }
        const float2 halves = t < 2 ? float2{parts[0][0], parts[0][2]} : float2{parts[1][0], parts[1][2]};
        sum += (t % 2 ? halves.y : halves.x) * weight_scale * scale;
    }

    // With the routing weights and the bias.
    MOE_DEVICE float total() const
    {
        const float both = (sum + __shfl_xor_sync(all_lanes, sum, 2)) * of_row,
                    bias = __shfl_xor_sync(all_lanes, of_row, 2);
        return Second ? (both + bias) * task.pair.output_weight : both * task.pair.input_weight + bias;
    }
};
#endif

// This fits gemv_registers unasked. Given that limit, ptxas would spill.
template <typename T, bool Second>
__global__ __launch_bounds__(32 *
                             GEMV_MAX_WARPS) void grouped_gemv_w8a8_sm89(const __grid_constant__ fp8_gemv_args args)
{
#if MOE_FP8_PRODUCTS
    extern __shared__ __align__(16) uint8_t shared[];
    const bool gated = args.epilogue == FP8_GATED;
    const uint32_t top = blockIdx.z * (gated ? FP8_HALF_ROWS : PIPELINE_TILE_ROWS);
    if (top + fp8_source_row(8 * blockIdx.x) >= args.cols)
        return;
    const gemv_task task(args.plan, shared);
    stream<T, Second> s(args, task);
    task.start(s);
    if (args.rule.stored_scale)
        s.token_scale = args.rule.stored_scale[task.expert()];
    else if (args.rule.group_shift == 31)
        s.find_token_scale();
    task.finish(s);
    const float sum = task.block_sum(s.total(), shared);
    if (task.warp != 0)
        return;

    const float up = __shfl_down_sync(all_lanes, sum, 1);
    const uint32_t col = top + s.t * FP8_HALF_ROWS + s.output();
    if (s.t >= (gated ? 1 : 2) || col >= args.cols)
        return;
    if (Second)
        return task.store_output<T>(args.output, args.cols, col, sum);
    const float v = args.epilogue == FP8_RELU2 ? square_relu(args.glu, sum) : glu_gate(args.glu, sum);
    static_cast<float *>(args.output)[task.row * args.cols + col] = gated ? gated_activation(args.glu, sum, up) : v;
#endif
}

template <typename T>
const void *kernel_of(bool second)
{
    return reinterpret_cast<const void *>(second ? grouped_gemv_w8a8_sm89<T, true> : grouped_gemv_w8a8_sm89<T, false>);
}

} // namespace

const void *fp8_gemv_kernel(moe_dtype type, int second)
{
    return type == MOE_F16 ? kernel_of<fp16>(second) : kernel_of<bf16>(second);
}
