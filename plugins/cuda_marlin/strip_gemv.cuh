// The matrix-vector kernel of common/cuda/gemv.h for packed weights, but for how it fetches and decodes them. A unit is
// a strip, or one of its two fragments where strips would be too few to occupy the device.
#pragma once

#include "common/cuda/gemv.cuh"
#include "common/cuda/mma.cuh"
#include "cuda_marlin/epilogue.cuh"

// The base of a gemv_task's Stream.
template <typename T, int Fragments>
struct strip_stream {
    const gemv_args &args;
    const gemv_task &task;
    uint32_t strip, fragment, strips, token_bytes;
    const uint8_t *tile;
    float sums[Fragments][4] = {};
    uint32_t exponent = 127 + 14; // f32 tokens and the sums are divided by 2^(this - 127 - 14)

    MOE_DEVICE strip_stream(const gemv_args &a, const gemv_task &t)
        : args(a), task(t), strip(blockIdx.x * Fragments / 2), fragment(blockIdx.x * Fragments % 2),
          strips(tile_strips(&a.weights, blockIdx.z)), token_bytes(CHUNK_COLS * (unrounded() ? 4 : 2)),
          tile(a.weights.data + tile_offset(&a.weights, t.expert(), blockIdx.z))
    {
    }

    MOE_DEVICE bool unrounded() const
    {
        return !T::is_bf16 && args.f32_input;
    }

    // Activations may exceed the range of fp16. They are brought under 2^15, along with the sums so far.
    MOE_DEVICE void round_token(uint32_t at)
    {
        if (!unrounded())
            return;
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
    MOE_DEVICE void load_token(uint32_t (&b)[2 * CHUNK_STEPS], uint32_t token) const
    {
        load_matrices(b, token + task.lane / 8 * 16);
        load_matrices(b + 4, token + task.lane / 8 * 16 + 64);
    }

    // So the four lanes of a row get the same sums, and each finishes the place that has its number.
    MOE_DEVICE float own_of(const float (&all)[Fragments][4]) const
    {
        const float *first = all[0], *second = all[Fragments - 1];
        const float2 halves = task.lane / 2 % 2 ? float2{second[0], second[2]} : float2{first[0], first[2]};
        return task.lane % 2 ? halves.y : halves.x;
    }

    MOE_DEVICE float own_sum() const
    {
        return own_of(sums);
    }

    template <typename Decoder>
    MOE_DEVICE void add_products(const Decoder &w, uint32_t token)
    {
        uint32_t b[2 * CHUNK_STEPS];
        load_token(b, token);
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

template <typename T, int Fragments, typename Stream>
MOE_DEVICE void run_strip(const gemv_args &args)
{
    extern __shared__ __align__(16) uint8_t shared[];
    const packed_matrix &m = args.weights;
    const uint32_t strip = blockIdx.z * TILE_STRIPS + blockIdx.x * Fragments / 2;
    if (strip >= m.strips)
        return;
    const gemv_task task(args.plan, shared);
    Stream s(args, task);
    const auto own_float = [&](uint32_t section_at, uint32_t bytes, uint32_t index) {
        return __ldg(reinterpret_cast<const float *>(s.tile + s.strips * section_at + s.strip * bytes) + index);
    };
    const float factor = own_float(m.factors_at, FACTOR_BYTES, task.lane % 2);
    const float bias = task.split == 0 && has_biases(&m) ? own_float(m.biases_at, BIAS_BYTES, task.lane) : 0;
    task.start(s);
    // Two registers are kept through the loop, rather than four.
    const bool last = args.plan.sums_pairs;
    float gain = factor * (last ? task.pair.output_weight : task.pair.input_weight);
    float addend = last ? bias * task.pair.output_weight : bias;
    pin(gain);
    pin(addend);
    task.finish(s);

    const float scale = __uint_as_float((s.exponent - 14) << 23);
    const float sum = task.block_sum(s.own_sum() * (gain * scale) + addend, shared);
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
