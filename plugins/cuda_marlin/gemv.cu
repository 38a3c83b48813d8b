// grouped_gemv_wna16_sm80: the matrix-vector kernel of strip_gemv.cuh for the layout of layout.h.
#include "cuda_marlin/dequantize.cuh"
#include "cuda_marlin/strip_gemv.cuh"

namespace
{

// A stage is the codes, a group record for each step, and the token. Instructions are what limits this kernel, so the
// records and the token come by one copy where there are lanes enough.
template <typename T, coding C, int Groups, int Fragments>
struct stream : strip_stream<T, Fragments> {
    using base = strip_stream<T, Fragments>;
    using base::task, base::strip, base::fragment, base::strips, base::tile, base::token_bytes;
    static constexpr uint32_t stages = gemv_stages(C, Fragments),
                              stage_bytes = gemv_stage_bytes(C, Fragments, T::is_bf16);
    static constexpr uint32_t code_bytes = strip_code_bytes(C) / 2 * Fragments, record_bytes = strip_group_bytes(C);
    static constexpr uint32_t token_at = code_bytes + CHUNK_STEPS * record_bytes,
                              record_lanes = (token_at - code_bytes) / 16;
    static constexpr uint32_t first_token_lane = T::is_bf16 ? record_lanes : 0;

    const uint8_t *codes;
    bool has_record, has_token;
    input_piece token, record; // `record` is the token too in the lanes that have only that
    uint32_t record_rate, record_stride;

    MOE_DEVICE stream(const gemv_args &a, const gemv_task &t)
        : base(a, t), codes(tile + blockIdx.x * code_bytes + t.lane * 16), has_record(t.lane + 1 <= record_lanes),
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

    MOE_DEVICE void multiply(uint32_t from)
    {
        this->round_token(from + token_at);
        const group_offsets<Groups> groups(C, CHUNK_STEPS, record_bytes);
        dequantizer<T, C, Groups> w;
        w.template load<Fragments>(from + task.lane * 16, from + code_bytes, groups, fragment);
        this->add_products(w, from + token_at);
    }
};

template <typename T, coding C, int Groups, int Fragments>
__global__ __maxnreg__(gemv_registers) void grouped_gemv_wna16_sm80(const __grid_constant__ gemv_args args)
{
    run_strip<T, Fragments, stream<T, C, Groups, Fragments>>(args);
}

template <typename T, coding C, int Groups>
constexpr auto by_strip = grouped_gemv_wna16_sm80<T, C, Groups, 2>;
template <typename T, coding C, int Groups>
constexpr auto by_fragment = grouped_gemv_wna16_sm80<T, C, Groups, 1>;

} // namespace

const void *wna16_gemv_kernel(moe_dtype type, variant v, uint32_t fragments)
{
    void (*const kernels[2][2][VARIANT_COUNT])(gemv_args) = {
        {{FOR_EACH_VARIANT(by_fragment, bf16)}, {FOR_EACH_VARIANT(by_strip, bf16)}},
        {{FOR_EACH_VARIANT(by_fragment, fp16)}, {FOR_EACH_VARIANT(by_strip, fp16)}}};
    return reinterpret_cast<const void *>(kernels[type == MOE_F16][fragments - 1][v]);
}
