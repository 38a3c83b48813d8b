// Quantizes the experts' inputs, a block for each row.
#include "cuda_fp8/quantize.cuh"

namespace
{

// Eight values from `col` on, and zeros past the row's end.
template <typename T>
MOE_DEVICE void load_8(float *v, const fp8_quantize_args &args, uint64_t row, uint32_t col)
{
    const uint16_t *from = static_cast<const uint16_t *>(args.input) + row * args.cols + col;
    if (args.cols % 8 == 0 && col < args.cols) {
        const uint4 words = *reinterpret_cast<const uint4 *>(from);
        const uint32_t pairs[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
        for (int i = 0; i < 8; i++)
            v[i] = i % 2 ? T::unpack(pairs[i / 2]).y : T::unpack(pairs[i / 2]).x;
        return;
    }
#pragma unroll
    for (uint32_t i = 0; i < 8; i++)
        v[i] = col + i < args.cols ? from_half<T>(from[i]) : 0;
}

// f32 rows are the GEMM's own, and come in whole chunks.
template <>
MOE_DEVICE void load_8<float>(float *v, const fp8_quantize_args &args, uint64_t row, uint32_t col)
{
    const auto *from = reinterpret_cast<const float4 *>(static_cast<const float *>(args.input) + row * args.cols + col);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const float4 part = col < args.cols ? from[i] : float4{0, 0, 0, 0};
        memcpy(v + 4 * i, &part, sizeof part);
    }
}

template <typename T>
__global__ __launch_bounds__(FP8_QUANTIZE_THREADS) void quantize_rows(const __grid_constant__ fp8_quantize_args args)
{
    constexpr uint32_t step = 8 * FP8_QUANTIZE_THREADS;
    const fp8_rows &out = args.output;
    const uint32_t row = blockIdx.x;
    // Tokens are quantized while the sort runs, which has waited for them already.
    if (args.totals)
        wait_for_previous_kernel();
    let_next_kernel_start();
    if (args.totals && row >= args.totals->rows)
        return;
    const uint32_t from = args.input_row ? args.input_row[row] : row;
    const bool by_group = out.group_shift < 31;
    float v[8], scale = 0;
    if (out.stored_scale) {
        scale = out.stored_scale[args.expert[row]];
    } else if (!by_group) {
        for (uint32_t col = 8 * threadIdx.x; col < args.cols; col += step) {
            load_8<T>(v, args, from, col);
            scale = largest_of_8(v, scale);
        }
        scale = scale_for(out, block_largest(scale));
    }

    // Whole warps go round, for the shuffles.
    for (uint32_t col = 8 * threadIdx.x; col / 256 * 256 < out.stride; col += step) {
        load_8<T>(v, args, from, col);
        if (by_group)
            scale = scale_for(out, largest_across(largest_of_8(v, 0), 1U << (out.group_shift - 3)));
        if (col >= out.stride)
            break;
        *reinterpret_cast<uint2 *>(out.codes + row * out.stride + col) = encode_8(v, 1 / scale);
        if (col >> out.group_shift << out.group_shift == col)
            out.scales[row * out.groups + (col >> out.group_shift)] = scale;
    }
    if (row == 0)
        wait_for_previous_kernel();
}

// Pads the host's codes to whole chunks, and puts their scales in rows. It runs beside the sort, as quantize_rows does.
__global__ __launch_bounds__(FP8_QUANTIZE_THREADS) void copy_codes(const __grid_constant__ fp8_codes_args args)
{
    let_next_kernel_start();
    const fp8_rows &out = args.output;
    const uint32_t row = blockIdx.x, token = args.first_token + row;
    const uint8_t *from = args.codes + static_cast<uint64_t>(token) * args.cols;
    uint8_t *to = out.codes + row * out.stride;
    const uint32_t whole = args.cols % 16 == 0 ? args.cols : 0;
    for (uint32_t col = 16 * threadIdx.x; col < whole; col += 16 * FP8_QUANTIZE_THREADS)
        *reinterpret_cast<uint4 *>(to + col) = *reinterpret_cast<const uint4 *>(from + col);
    for (uint32_t col = whole + threadIdx.x; col < out.stride; col += FP8_QUANTIZE_THREADS)
        to[col] = col < args.cols ? from[col] : 0;
    for (uint32_t group = threadIdx.x; group < out.groups; group += FP8_QUANTIZE_THREADS)
        out.scales[row * out.groups + group] =
            args.global_scale * moe_fp8_code_scale(args.scales, args.layout, args.run_tokens, args.cols, token, group);
    if (row == 0)
        wait_for_previous_kernel();
}

} // namespace

const void *fp8_codes_kernel(void)
{
    return reinterpret_cast<const void *>(copy_codes);
}

const void *fp8_quantize_kernel(moe_dtype input_type)
{
    if (input_type == MOE_F32)
        return reinterpret_cast<const void *>(quantize_rows<float>);
    return reinterpret_cast<const void *>(input_type == MOE_BF16 ? quantize_rows<bf16> : quantize_rows<fp16>);
}
