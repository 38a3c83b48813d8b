// grouped_gemv_wna16_sm80: the matrix-vector kernel of common/cuda/gemv.h for packed weights. A unit is a strip, or one
// of its two fragments where strips would be too few to occupy the device.
#include "common/cuda/gemv.cuh"
#include "common/cuda/mma.cuh"
#include "cuda_marlin/dequantize.cuh"
#include "cuda_marlin/epilogue.cuh"

namespace
{

// A stage is the codes, a group record for each step, and the token. Instructions are what limits this kernel, so the
// records and the token come by one copy where there are lanes enough.
template <typename T, coding C, int Groups, int Fragments>
struct stream {
    static constexpr uint32_t stages = gemv_stages(C, Fragments),
                              stage_bytes = gemv_stage_bytes(C, Fragments, T::is_bf16);
    static constexpr uint32_t code_bytes = strip_code_bytes(C) / 2 * Fragments, record_bytes = strip_group_bytes(C);
    static constexpr uint32_t token_at = code_bytes + CHUNK_STEPS * record_bytes,
                              record_lanes = (token_at - code_bytes) / 16;
    static constexpr uint32_t first_token_lane = T::is_bf16 ? record_lanes : 0;

    const gemv_args &args;
    const gemv_task &task;
    uint32_t strip, fragment, strips, token_bytes;
    const uint8_t *tile, *codes;
    bool has_record, has_token;
    input_piece token, record; // `record` is the token too in the lanes that have only that
    uint32_t record_rate, record_stride;
    float sums[Fragments][4] = {};
    uint32_t exponent = 127 + 14; // f32 tokens and the sums are divided by 2^(this - 127 - 14)

    MOE_DEVICE stream(const gemv_args &a, const gemv_task &t)
        : args(a), task(t), strip(blockIdx.x * Fragments / 2), fragment(blockIdx.x * Fragments % 2),
          strips(tile_strips(&a.weights, blockIdx.z)), token_bytes(CHUNK_COLS * (unrounded() ? 4 : 2)),
          tile(a.weights.data + tile_offset(&a.weights, t.expert(), blockIdx.z)),
          codes(tile + blockIdx.x * code_bytes + t.lane * 16), has_record(t.lane + 1 <= record_lanes),
          has_token(t.lane - first_token_lane < token_bytes / 16),
          token(t.input(), a.plan.input.bytes, (t.lane - first_token_lane) * 16, token_bytes), record(token),
          record_rate(1 << GROUP_RATE_SHIFT), record_stride(token_bytes)
    {
        constexpr uint32_t pieces = record_bytes ? record_bytes / 16 : 1;
        const uint32_t group = t.lane / pieces * a.weights.chunk_groups / CHUNK_STEPS;
        if (has_record) {
            record.from =
                tile + (strips * a.weights.groups_at + (group * strips + strip) * record_bytes + t.lane % pieces * 16);
            record.chunks = a.plan.chunks;
            record_rate = a.weights.group_rate;
            record_stride = strips * record_bytes;
        }
    }

    MOE_DEVICE bool unrounded() const
    {
        return !T::is_bf16 && args.f32_input;
    }

    MOE_DEVICE void fetch(uint32_t stage, uint32_t chunk, bool with_weights, bool with_token) const
    {
        const uint32_t to = stage + task.lane * 16;
        const uint8_t *from = codes + chunk * (strips * strip_code_bytes(C));
#pragma unroll
        for (uint32_t at = 0; at < code_bytes && with_weights; at += PIECE_BYTES)
            copy_16_once(to, at, from + at);
        if ((with_weights && has_record) || (T::is_bf16 && with_token && has_token))
            record.fetch(to + code_bytes, chunk,
                         __umulhi(chunk << (32 - GROUP_RATE_SHIFT), record_rate) * record_stride);
        if (!T::is_bf16 && with_token && has_token)
            token.fetch(to + token_at, chunk, chunk * token_bytes);
    }

    // Activations may exceed the range of fp16. They are brought under 2^15, along with the sums so far.
    MOE_DEVICE void round_token(uint32_t at)
    {
        const float2 v = bit_cast<float2>(load_shared_8(at + task.lane * 8));
        const uint32_t own = __float_as_uint(fmaxf(fabsf(v.x), fabsf(v.y))) >> 23;
        const uint32_t largest = max(__reduce_max_sync(all_lanes, own), exponent);
#pragma unroll
        for (int i = 0; i < 4 * Fragments; i++)
            sums[i / 4][i % 4] *= __uint_as_float((127 + exponent - largest) << 23);
        exponent = largest;
        const float inverse = __uint_as_float((2 * 127 + 14 - exponent) << 23);
        __syncwarp();
        store_shared_4(at + task.lane * 4, T::pack(v.x * inverse, v.y * inverse));
        __syncwarp();
    }

    // All eight columns of B are the one token.
    MOE_DEVICE void multiply(uint32_t from)
    {
        if (unrounded())
            round_token(from + token_at);
        const group_offsets<Groups> groups(C, CHUNK_STEPS, record_bytes);
        dequantizer<T, C, Groups> w;
        w.template load<Fragments>(from + task.lane * 16, from + code_bytes, groups, fragment);
        uint32_t b[2 * CHUNK_STEPS];
        load_matrices(b, from + token_at + task.lane / 8 * 16);
        load_matrices(b + 4, from + token_at + task.lane / 8 * 16 + 64);
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; step++) {
#pragma unroll
            for (int f = 0; f < Fragments; f++) {
                uint32_t a[4];
                w.dequantize(a, f, step);
                mma<T>(sums[f], a, b + 2 * step);
            }
        }
    }
};

template <typename T, coding C, int Groups, int Fragments>
__global__ __maxnreg__(gemv_registers) void grouped_gemv_wna16_sm80(const __grid_constant__ gemv_args args)
{
    extern __shared__ __align__(16) uint8_t shared[];
    const packed_matrix &m = args.weights;
    const uint32_t strip = blockIdx.z * TILE_STRIPS + blockIdx.x * Fragments / 2;
    if (strip >= m.strips)
        return;
    const gemv_task task(args.plan, shared);
    stream<T, C, Groups, Fragments> s(args, task);
    // The four lanes of a row get the same sums, so each finishes the place that has its number.
    const auto own_float = [&](uint32_t section_at, uint32_t bytes, uint32_t index) {
        return __ldg(reinterpret_cast<const float *>(s.tile + s.strips * section_at + s.strip * bytes) + index);
    };
    const float factor = own_float(m.factors_at, FACTOR_BYTES, task.lane % 2);
    const float bias = task.split == 0 && has_biases(&m) ? own_float(m.biases_at, BIAS_BYTES, task.lane) : 0;
    task.start(s);
    task.finish(s);

    const bool last = args.plan.sums_pairs;
    const float scale = last ? __uint_as_float((s.exponent - 14) << 23) : task.pair.input_weight;
    const float weight = last ? task.pair.output_weight : 1;
    const float *first = s.sums[0], *second = s.sums[Fragments - 1];
    const float2 halves = task.lane / 2 % 2 ? float2{second[0], second[2]} : float2{first[0], first[2]};
    const float own = (task.lane % 2 ? halves.y : halves.x) * (factor * scale) + bias;
    const float sum = task.block_sum(own * weight, shared);
    if (task.warp != 0)
        return;

    const uint32_t place = strip * STRIP_ROWS + task.lane;
    if (last) {
        if (Fragments == 2 || task.lane / 2 % 2 == s.fragment)
            task.store_output<T>(args.epilogue.output, args.epilogue.stride, place, sum);
    } else if constexpr (Fragments == 2) {
        const float4 places = {sum, __shfl_down_sync(all_lanes, sum, 1), __shfl_down_sync(all_lanes, sum, 2),
                               __shfl_down_sync(all_lanes, sum, 3)};
        if (task.lane % 4 == 0)
            finish_places<T>(args.epilogue, task.row, place, places, 1);
    }
}

template <typename T, coding C, int Groups>
constexpr auto by_strip = grouped_gemv_wna16_sm80<T, C, Groups, 2>;
template <typename T, coding C, int Groups>
constexpr auto by_fragment = grouped_gemv_wna16_sm80<T, C, Groups, 1>;

} // namespace

const void *gemv_kernel(moe_dtype type, variant v, uint32_t fragments)
{
    void (*const kernels[2][2][VARIANT_COUNT])(gemv_args) = {
        {{FOR_EACH_VARIANT(by_fragment, bf16)}, {FOR_EACH_VARIANT(by_strip, bf16)}},
        {{FOR_EACH_VARIANT(by_fragment, fp16)}, {FOR_EACH_VARIANT(by_strip, fp16)}}};
    return reinterpret_cast<const void *>(kernels[type == MOE_F16][fragments - 1][v]);
}
