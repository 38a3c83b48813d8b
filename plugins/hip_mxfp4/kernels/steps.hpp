// The parameter of the decode main loop: a lane's share of one step of both sides. fetch() loads it, and multiply()
// adds its product to the sums of both fragments.
#pragma once

#include "kernels/products.hpp"
#include "kernels/quantize.hpp"

// The activations of a lane's pair.
struct PairInput {
    const rocm_gemm_params &params;
    u32 row;
    float stored_scale; // of its expert, for FP8 that has one

    template <class Element>
    DEVICE const u32x4 *chunks(u32 col) const
    {
        return element_at<Element, const u32x4>(params.input, row, 0) + col * sizeof(Element) / sizeof(u32x4);
    }
};

template <class Weights>
struct StepWeights {
    Weights weights;

    DEVICE void fetch_weights(const PairInput &input, u64 panel, u32 step)
    {
        weights.template fetch<true>(input.params.matrix, panel, weight_step(input.params, step));
    }
};

template <class Weights>
struct Step16 : StepWeights<Weights> {
    Operand activations[4];

    DEVICE void fetch(const PairInput &input, u64 panel, u32 step)
    {
        this->fetch_weights(input, panel, step);
        UNROLL
        for (u32 i = 0; i < operand_slices; i++) {
            const u32x4 *block = input.chunks<u16>(block_start(input.params.input, step, operand_slice(i)));
            UNROLL
            for (u32 piece = 0; piece < 4; piece++)
                activations[piece].of[i] = load(block + piece);
        }
    }

    DEVICE void multiply(const PairInput & /*input*/, Sums (&sums)[2]) const
    {
        UNROLL
        for (u32 piece = 0; piece < 4; piece++) {
            UNROLL
            for (u32 fragment = 0; fragment < 2; fragment++)
                sums[fragment] = multiply_add<Weights::type>(make_operand(this->weights.operand(fragment, piece)),
                                                             activations[piece], sums[fragment]);
        }
    }
};

// Activations that a kernel before this one has quantized to FP8, in rows of whole steps.
template <class Product>
struct CodeStep : StepWeights<Product> {
    u32x4 codes[2];
    u32 scales;

    DEVICE void fetch(const PairInput &input, u64 panel, u32 step)
    {
        this->fetch_weights(input, panel, step);
        UNROLL
        for (u32 piece = 0; piece < 2; piece++)
            codes[piece] = load(input.chunks<u8>(step * ROCM_STEP_COLS) + Product::input_chunk(piece));
        scales =
            load(reinterpret_cast<const u32 *>(input.params.input.scales) + u64{input.row} * input.params.steps + step);
    }

    DEVICE void multiply(const PairInput & /*input*/, Sums (&sums)[2]) const
    {
        UNROLL
        for (u32 fragment = 0; fragment < 2; fragment++)
            sums[fragment] = this->weights.multiply(fragment, codes, Product::input_scale(scales), sums[fragment]);
    }
};

// Activations that are quantized in registers. Every wave repeats that work, which hides behind the loads of the
// weights, and saves the two launches that would do it once.
template <class Product, moe_dtype From>
struct QuantizingStep : StepWeights<Product> {
    static constexpr u32 pieces = Product::input_pieces;
    static constexpr u32 piece_cols = ROCM_BLOCK_COLS / pieces;
    static constexpr u32 loads = ROCM_BLOCK_COLS / (From == MOE_F32 ? 4 : 8);

    u32x4 activations[loads];

    // Past the row's end its last columns are read again, as in block_start. They are of the same step.
    DEVICE void fetch(const PairInput &input, u64 panel, u32 step)
    {
        this->fetch_weights(input, panel, step);
        UNROLL
        for (u32 piece = 0; piece < pieces; piece++) {
            const u32 col = lesser(step * ROCM_STEP_COLS + Product::input_chunk(piece) * piece_cols,
                                   input.params.input.cols - piece_cols);
            const u32x4 *from = From == MOE_F32 ? input.chunks<float>(col) : input.chunks<u16>(col);
            UNROLL
            for (u32 i = 0; i < loads / pieces; i++)
                activations[piece * (loads / pieces) + i] = load(from + i);
        }
    }

    DEVICE Eight values(u32 quarter) const
    {
        if constexpr (From == MOE_F32)
            return {bit_cast<f32x4>(activations[2 * quarter]), bit_cast<f32x4>(activations[2 * quarter + 1])};
        else
            return widen8(From, activations[quarter]);
    }
};

#if GCN_FP8

// For a stored scale, or a group that is the step.
template <class Product, moe_dtype From>
struct Fp8Step : QuantizingStep<Product, From> {
    DEVICE void multiply(const PairInput &input, Sums (&sums)[2]) const
    {
        const Eight values[4] = {this->values(0), this->values(1), this->values(2), this->values(3)};
        u32 largest = 0;
        UNROLL
        for (const Eight &eight : values)
            largest = largest_bits(eight, largest);
        largest = greater(largest, swap_lanes<16>(largest));
#if GCN_CDNA
        largest = greater(largest, swap_lanes<32>(largest));
#endif
        const Fp8Scale scale(input.params.fp8, input.stored_scale, largest);
        u32x4 codes[2];
        UNROLL
        for (u32 piece = 0; piece < 2; piece++) {
            const u32x2 low = scale.quantize(values[2 * piece]);
            const u32x2 high = scale.quantize(values[2 * piece + 1]);
            codes[piece] = u32x4{low[0], low[1], high[0], high[1]};
        }
        UNROLL
        for (u32 fragment = 0; fragment < 2; fragment++)
            sums[fragment] =
                this->weights.multiply(fragment, codes, Product::from_factor(scale.factor()), sums[fragment]);
    }
};

#endif

#if GCN_CDNA4

// A lane holds a whole block, so it quantizes that by itself.
template <moe_dtype From>
struct Fp4Step : QuantizingStep<Mxfp4Product, From> {
    DEVICE void multiply(const PairInput & /*input*/, Sums (&sums)[2]) const
    {
        const Eight values[4] = {this->values(0), this->values(1), this->values(2), this->values(3)};
        float largest = 0;
        UNROLL
        for (const Eight &eight : values)
            largest = largest_magnitude(eight, largest);
        const u32 scale = block_scale(largest);
        u32x4 codes[1];
        UNROLL
        for (u32 quarter = 0; quarter < 4; quarter++)
            codes[0][quarter] = quantize_fp4(values[quarter], scale);
        UNROLL
        for (u32 fragment = 0; fragment < 2; fragment++)
            sums[fragment] = this->weights.multiply(fragment, codes, scale, sums[fragment]);
    }
};

#endif
