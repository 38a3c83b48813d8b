// The matrix-vector kernel of strip_gemv.cuh for the layout of block_layout.h.
#include "cuda_marlin/block_decode.cuh"
#include "cuda_marlin/strip_gemv.cuh"

namespace
{

// A stage is the fields, the units, the token and the codes. Each lane copies 16 bytes of the fields or the units.
// Those of Q4_K leave lanes for a 16-bit token too.
template <typename T, coding C, int Fragments>
struct stream : strip_stream<T, Fragments> {
    using base = strip_stream<T, Fragments>;
    using decoder = block_decoder<T, C, Fragments>;
    using base::sums; // two are used: that of the scaled codes, and that of the offsets times the bias
    using base::task, base::strip, base::fragment, base::strips, base::tile, base::token_bytes;
    static constexpr bool is_q4_k = C == CODING_Q4_K, one_copy = is_q4_k && T::is_bf16;
    static constexpr uint32_t stages = gemv_stages(C, Fragments), units_at = block_field_room(C),
                              token_at = units_at + 4 * STRIP_ROWS, codes_at = block_gemv_codes_at(C, T::is_bf16);
    static constexpr int num_groups = is_q4_k ? 2 : CHUNK_STEPS, group_steps = CHUNK_STEPS / num_groups;
    static constexpr uint32_t first_token_lane = one_copy ? token_at / 16 : 0;

    const block_layout &l;
    const uint32_t fragment_bytes, record_bytes, stage_bytes;
    const uint8_t *codes;
    bool has_fields, has_token;
    input_piece token;
    const uint8_t *fields; // or the units, or a token of Q4_K, which needs no padding
    uint32_t field_rate, field_stride;

    MOE_DEVICE stream(const gemv_args &a, const gemv_task &t)
        : base(a, t), l(a.weights.blocks), fragment_bytes(is_q4_k ? PIECE_BYTES : l.fragment_bytes),
          record_bytes(is_q4_k ? 2 * PIECE_BYTES + units_at : l.record_bytes),
          stage_bytes(codes_at + Fragments * fragment_bytes),
          codes(tile + (strip * record_bytes + fragment * fragment_bytes + t.lane * 16)),
          has_token(t.lane - first_token_lane < token_bytes / 16),
          token(t.input(), a.plan.input.bytes, (t.lane - first_token_lane) * 16, token_bytes), fields(token.from),
          field_rate(1 << GROUP_RATE_SHIFT), field_stride(token_bytes)
    {
        const uint32_t at = t.lane * 16, unit_bytes = STRIP_ROWS * (is_q4_k ? 4 : l.unit_bytes);
        const bool has_units = at - units_at < unit_bytes;
        has_fields = has_units || at < record_bytes - 2 * fragment_bytes;
        if (has_fields) {
            fields = tile + (has_units ? strips * a.weights.groups_at + strip * unit_bytes + at - units_at
                                       : strip * record_bytes + 2 * fragment_bytes + at);
            field_rate = has_units ? a.weights.group_rate : field_rate;
            field_stride = strips * (has_units ? unit_bytes : record_bytes);
        }
    }

    MOE_DEVICE void fetch(uint32_t stage, uint32_t chunk, bool with_weights, bool with_token) const
    {
        const uint32_t to = stage + task.lane * 16;
        const uint8_t *from = codes + chunk * (strips * record_bytes);
#pragma unroll
        for (uint32_t at = 0; at < (is_q4_k ? 1 : 2) * Fragments * PIECE_BYTES && with_weights; at += PIECE_BYTES)
            if (is_q4_k || at + task.lane * 16 < Fragments * fragment_bytes)
                copy_16_once(to, codes_at + at, from + at);
        if ((with_weights && has_fields) || (one_copy && with_token && has_token))
            copy_16(to, fields + __umulhi(chunk << (32 - GROUP_RATE_SHIFT), field_rate) * field_stride);
        if (!one_copy && with_token && has_token)
            token.fetch(to + token_at, chunk, chunk * token_bytes);
    }

    // Gives each group its sum of levels times the token, and that of minus the bias times the token. The second comes
    // first, so that the bias cancels in the tensor cores.
    template <bool Widens>
    MOE_DEVICE void sum_groups(const decoder &w, uint32_t token_from, float2 (&groups)[num_groups]) const
    {
        const uint32_t low = w.minus_bias(0, Widens), high = w.minus_bias(1, Widens), bias[4] = {low, high, low, high};
        uint32_t b[4];
#pragma unroll
        for (int first = 0; first < CHUNK_STEPS; first += group_steps) {
            if (first % 2 == 0)
                load_matrices(b, token_from + task.lane / 8 * 16 + 32 * first);
            float of_bias[4] = {}, products[Fragments][4];
#pragma unroll
            for (int step = first; step < first + group_steps; step++)
                mma<T>(of_bias, bias, b + step % 2 * 2);
#pragma unroll
            for (int f = 0; f < Fragments; f++) {
                memcpy(products[f], of_bias, sizeof of_bias);
#pragma unroll
                for (int step = first; step < first + group_steps; step++) {
                    uint32_t a[4];
                    w.biased_codes(a, f, step, Widens);
                    mma<T>(products[f], a, b + step % 2 * 2);
                }
            }
            groups[first / group_steps] = {this->own_of(products), of_bias[0]};
        }
    }

    MOE_DEVICE float own_sum() const
    {
        const decoder w(l, task.lane);
        return sums[0][0] + __fdividef(sums[0][1], T::unpack(w.minus_bias(0, w.must_widen())).x);
    }

    MOE_DEVICE void multiply(uint32_t from)
    {
        this->round_token(from + token_at);
        decoder w(l, task.lane);
        w.load_codes(from + codes_at);
        float2 groups[num_groups];
        if (w.must_widen())
            sum_groups<true>(w, from + token_at, groups);
        else
            sum_groups<false>(w, from + token_at, groups);
        w.load_scales(from - 2 * fragment_bytes, from + units_at); // only now are there registers for them
#pragma unroll
        for (int i = 0; i < num_groups; i++) {
            sums[0][0] = fmaf(w.terms[i].x, groups[i].x, sums[0][0]);
            sums[0][1] = fmaf(w.terms[i].y, groups[i].y, sums[0][1]);
        }
    }
};

template <typename T, int Fragments>
__global__ __maxnreg__(gemv_registers) void grouped_gemv_q4_k_sm80(const __grid_constant__ gemv_args args)
{
    run_strip<T, Fragments, stream<T, CODING_Q4_K, Fragments>>(args);
}

// The most with which a block can have GEMV_MAX_WARPS.
template <typename T, int Fragments>
__global__ __maxnreg__(64) void block_gemv_sm80(const __grid_constant__ gemv_args args)
{
    run_strip<T, Fragments, stream<T, CODING_BLOCKS, Fragments>>(args);
}

} // namespace

const void *block_gemv_kernel(moe_dtype type, variant v, const block_layout *, uint32_t fragments)
{
    void (*const kernels[2][2][2])(gemv_args) = {{{grouped_gemv_q4_k_sm80<bf16, 1>, block_gemv_sm80<bf16, 1>},
                                                  {grouped_gemv_q4_k_sm80<bf16, 2>, block_gemv_sm80<bf16, 2>}},
                                                 {{grouped_gemv_q4_k_sm80<fp16, 1>, block_gemv_sm80<fp16, 1>},
                                                  {grouped_gemv_q4_k_sm80<fp16, 2>, block_gemv_sm80<fp16, 2>}}};
    return reinterpret_cast<const void *>(kernels[type == MOE_F16][fragments - 1][v == VARIANT_BLOCKS]);
}
