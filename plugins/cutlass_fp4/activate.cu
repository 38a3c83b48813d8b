// From the sums of gate and up to the quantized input of down: global scales, biases, the activation, and blocks.
// Padding needs no care, since its sums and biases are 0, and so is every function there.
#include "cutlass_fp4/activation.cuh"
#include "cutlass_fp4/quantize.cuh"

namespace
{

MOE_DEVICE void load_sums(uint4 *halves, const uint16_t *from)
{
    halves[0] = __ldg(reinterpret_cast<const uint4 *>(from));
    halves[1] = __ldg(reinterpret_cast<const uint4 *>(from) + 1);
}

MOE_DEVICE void finish_sums(float *v, const uint4 *halves, float factor, const float *biases)
{
    unpack_piece<bf16>(v, halves);
#pragma unroll
    for (int i = 0; i < FP4_PIECE_COLS; i += 4) {
        const float4 bias = biases ? __ldg(reinterpret_cast<const float4 *>(biases + i)) : float4{0, 0, 0, 0};
        v[i] = fmaf(v[i], factor, bias.x);
        v[i + 1] = fmaf(v[i + 1], factor, bias.y);
        v[i + 2] = fmaf(v[i + 2], factor, bias.z);
        v[i + 3] = fmaf(v[i + 3], factor, bias.w);
    }
}

template <moe_block_kind Kind>
__global__
__launch_bounds__(FP4_ACTIVATE_THREADS) void activate_and_quantize(const __grid_constant__ fp4_activate_args args)
{
    const uint32_t row_pieces = args.cols / FP4_PIECE_COLS, pieces = args.totals->rows * row_pieces;
    const uint32_t own = blockIdx.x * blockDim.x + threadIdx.x;
    if (own / 32 * 32 >= pieces)
        return;
    const uint32_t item = min(own, pieces - 1); // the rest of the last warp stays for the shuffle
    const uint32_t row = item / row_pieces, index = item % row_pieces, col = index * FP4_PIECE_COLS;
    const uint64_t stride = args.gated ? 2 * args.cols : args.cols;
    uint4 first[2], second[2];
    load_sums(first, args.sums + row * stride + col);
    if (args.gated)
        load_sums(second, args.sums + row * stride + args.cols + col);

    const fp4_row about = args.rows[row];
    const float *biases = args.biases ? args.biases + args.expert[row] * stride + col : nullptr;
    float v[FP4_PIECE_COLS];
    finish_sums(v, first, about.gate, biases);
    if (!args.glu.is_situ)
        apply_function(v, args.function, args.glu);
    if (args.gated) {
        float up[FP4_PIECE_COLS];
        finish_sums(up, second, about.up, biases ? biases + args.cols : nullptr);
#pragma unroll
        for (int i = 0; i < FP4_PIECE_COLS; i++)
            v[i] = args.glu.is_situ ? situ(args.glu, v[i], up[i]) : v[i] * glu_up(args.glu, up[i]);
    }
    const piece<Kind> made = quantize_piece<Kind>(v, largest_in_block<Kind>(v), about.activation_scale);
    if (own >= pieces)
        return;
    reinterpret_cast<piece_codes<Kind> *>(args.codes)[item] = codes_of(made);
    if (col % moe_block_cols(Kind) == 0)
        args.scales[moe_scale_index(MOE_SCALES_128X4, 0, moe_block_count(Kind, args.cols), about.scale_row,
                                    col / moe_block_cols(Kind))] = made.scale;
}

} // namespace

const void *fp4_activate_kernel(moe_block_kind kind)
{
    return FP4_INSTANCE(activate_and_quantize, kind);
}
