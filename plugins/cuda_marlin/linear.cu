// The linear op for a few tokens, in one launch. It is the matrix-vector kernel of gemv.cu with the tokens as the
// columns of B, eight at a time, so the weights are read and decoded once for all of them. A block makes one strip.
#include "common/cuda/gemv.cuh"
#include "common/cuda/mma.cuh"
#include "cuda_marlin/dequantize.cuh"

namespace
{

constexpr int most_octets = GEMV_MAX_TOKENS / 8, fragments = 2;

// A stage is the codes, a group record for each step, and a padded row for each token.
template <typename T, coding C, int Groups>
struct stream {
    static constexpr uint32_t stages = LINEAR_STAGES;
    static constexpr uint32_t code_bytes = strip_code_bytes(C), record_bytes = strip_group_bytes(C);
    static constexpr uint32_t tokens_at = code_bytes + CHUNK_STEPS * record_bytes;

    const gemv_args &args;
    const uint32_t lane, tokens, stage_bytes, strip, strips;
    const uint8_t *const tile;
    float sums[most_octets][fragments][4] = {};

    MOE_DEVICE stream(const gemv_args &a, const gemv_task &t)
        : args(a), lane(t.lane), tokens(a.plan.routing.tokens), stage_bytes(linear_stage_bytes(C, tokens)),
          strip(blockIdx.x), strips(tile_strips(&a.weights, blockIdx.z)),
          tile(a.weights.data + tile_offset(&a.weights, 0, blockIdx.z))
    {
    }

    MOE_DEVICE void fetch_weights(uint32_t stage, uint32_t chunk) const
    {
        const packed_matrix &m = args.weights;
        const uint8_t *from = tile + (chunk * (strips * strip_code_bytes(C)) + blockIdx.x * code_bytes + lane * 16);
#pragma unroll
        for (uint32_t at = 0; at < code_bytes; at += PIECE_BYTES)
            copy_16_once(stage + lane * 16, at, from + at);
        if constexpr (record_bytes != 0) {
            constexpr uint32_t pieces = record_bytes / 16;
            const uint32_t group = first_group(&m, chunk) + lane / pieces * m.chunk_groups / CHUNK_STEPS;
            if (lane < CHUNK_STEPS * pieces)
                copy_16(stage + code_bytes + lane * 16,
                        tile + (strips * m.groups_at + (group * strips + strip) * record_bytes + lane % pieces * 16));
        }
    }

    // The rows past the last token keep what they had. That reaches only sums which are never stored.
    MOE_DEVICE void fetch(uint32_t stage, uint32_t chunk, bool with_weights, bool with_tokens) const
    {
        if (with_weights)
            fetch_weights(stage, chunk);
        const input_rows &input = args.plan.input;
        const uint32_t at = chunk * (2 * CHUNK_COLS) + lane % 8 * 16, bytes = at < input.bytes ? 16 : 0;
        const uint8_t *from = static_cast<const uint8_t *>(input.data) + (bytes ? at : 0);
        for (uint32_t token = lane / 8; with_tokens && token < tokens; token += 4)
            copy_16_or_zero(stage + tokens_at + token * LINEAR_TOKEN_BYTES + lane % 8 * 16,
                            from + token * input.stride_bytes, bytes);
    }

    MOE_DEVICE void multiply(uint32_t from)
    {
        dequantizer<T, C, Groups> w;
        w.load(from + lane * 16, from + code_bytes, group_offsets<Groups>(C, CHUNK_STEPS, record_bytes));
        uint32_t a[CHUNK_STEPS][fragments][4];
#pragma unroll
        for (int i = 0; i < CHUNK_STEPS * fragments; i++)
            w.dequantize(a[i / fragments][i % fragments], i % fragments, i / fragments);
#pragma unroll
        for (uint32_t octet = 0; octet < most_octets; octet++) {
            if (8 * octet >= tokens)
                break;
            const uint32_t row = from + tokens_at + (8 * octet + lane % 8) * LINEAR_TOKEN_BYTES + lane / 8 * 16;
            uint32_t b[2 * CHUNK_STEPS];
            load_matrices(b, row);
            load_matrices(b + 4, row + 64);
#pragma unroll
            for (int i = 0; i < CHUNK_STEPS * fragments; i++)
                mma<T>(sums[octet][i % fragments], a[i / fragments][i % fragments], b + 2 * (i / fragments));
        }
    }

    // To [token][place], in rows that are padded like the tokens'.
    MOE_DEVICE void store_sums(uint32_t to) const
    {
#pragma unroll
        for (uint32_t i = 0; i < most_octets * fragments * 2; i++) {
            const uint32_t octet = i / 2 / fragments, f = i / 2 % fragments, token = 8 * octet + lane % 4 * 2 + i % 2;
            const float *own = sums[octet][f];
            if (token < tokens)
                store_shared_8(to + token * LINEAR_TOKEN_BYTES + 4 * (lane / 4 * 4 + 2 * f),
                               {__float_as_uint(own[i % 2]), __float_as_uint(own[2 + i % 2])});
        }
    }
};

template <typename T, coding C, int Groups>
__global__ __launch_bounds__(32 * LINEAR_MAX_WARPS) void linear_wna16_sm80(const __grid_constant__ gemv_args args)
{
    extern __shared__ __align__(16) uint8_t shared[];
    const packed_matrix &m = args.weights;
    const uint32_t strip = blockIdx.z * TILE_STRIPS + blockIdx.x;
    if (strip >= m.strips)
        return;
    const gemv_task task(args.plan, shared);
    stream<T, C, Groups> s(args, task);
    const auto own_float = [&](uint32_t section_at, uint32_t bytes, uint32_t index) {
        return __ldg(reinterpret_cast<const float *>(s.tile + s.strips * section_at + s.strip * bytes) + index);
    };
    const float factor = own_float(m.factors_at, FACTOR_BYTES, task.lane % 2);
    const float bias = has_biases(&m) ? own_float(m.biases_at, BIAS_BYTES, task.lane) : 0;
    task.start(s);
    task.finish(s);
    s.store_sums(task.stages);
    __syncthreads();

    const uint32_t place = strip * STRIP_ROWS + task.lane, cols = args.epilogue.stride, warps = blockDim.x / 32;
    if (place >= cols)
        return;
    for (uint32_t token = task.warp; token < s.tokens; token += warps) {
        const uint8_t *row = shared + token * LINEAR_TOKEN_BYTES;
        float sum = 0;
#pragma unroll 4
        for (uint32_t warp = 0; warp < warps; warp++)
            sum += reinterpret_cast<const float *>(row + warp * args.plan.warp_bytes)[task.lane];
        uint16_t *to = static_cast<uint16_t *>(args.epilogue.output) + token * cols + place;
        *to = to_half<T>(sum * factor + bias + (args.plan.accumulate ? from_half<T>(__ldcg(to)) : 0));
    }
}

} // namespace

const void *linear_kernel(moe_dtype type, variant v)
{
    void (*const kernels[2][VARIANT_COUNT])(gemv_args) = {{FOR_EACH_VARIANT(linear_wna16_sm80, bf16)},
                                                          {FOR_EACH_VARIANT(linear_wna16_sm80, fp16)}};
    return reinterpret_cast<const void *>(kernels[type == MOE_F16][v]);
}
