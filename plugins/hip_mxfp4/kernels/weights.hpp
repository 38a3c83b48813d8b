// Weight decoders are the parameter of both GEMM main loops. Weights go from memory straight to the registers of the
// one wave that uses them. An object is a lane's share of 32 rows by a step's columns: fetch() loads it, and operand()
// dequantizes a quarter of one fragment of it into eight 16-bit values. This file has what all decoders share, and the
// one for 16-bit weights.
#pragma once

#include "kernels/wave.hpp"

// A panel's number among those of all slots.
DEVICE u64 find_panel(const rocm_matrix &matrix, u32 expert, u32 panel)
{
    return u64{expert} * matrix.panels + panel;
}

// The step of the weights that a step of the input meets.
DEVICE u32 weight_step(const rocm_gemm_params &params, u32 step)
{
    return step * params.step_ratio >> 16;
}

// The first column of block `block` of a step. Where the last step passes the row's end its weights are zero, and the
// row's last block is read again, so that nothing of another token is touched.
DEVICE u32 block_start(const rocm_rows &input, u32 step, u32 block)
{
    return lesser(step * ROCM_STEP_COLS + block * ROCM_BLOCK_COLS, input.cols - ROCM_BLOCK_COLS);
}

template <bool Streaming, class T>
DEVICE T load_weights(const T *address)
{
    return Streaming ? load_streaming(address) : load(address);
}

template <moe_dtype Type, u32 Bits>
struct Codes {
    static constexpr moe_dtype type = Type;
    static constexpr u32 prefill_panels = ROCM_PREFILL_PANELS(ROCM_LANES, Bits == 16);
    static constexpr u32 pieces = Bits / 4;

    u32x4 codes[2][pieces];

    template <bool Streaming>
    DEVICE void fetch_codes(const rocm_matrix &matrix, u64 panel, u32 step)
    {
        const u32x4 *from = static_cast<const u32x4 *>(matrix.codes) +
                            ROCM_CODES_INDEX(ROCM_LANES, pieces, panel * matrix.steps + step, 0, 0, 0);
        UNROLL
        for (u32 piece = 0; piece < pieces; piece++) {
            UNROLL
            for (u32 fragment = 0; fragment < 2; fragment++)
                codes[fragment][piece] = load_weights<Streaming>(
                    from + ROCM_CODES_INDEX(ROCM_LANES, pieces, 0, fragment, piece, lane_index()));
        }
    }
};

// Codes with scales of one byte. `Scales` has a lane's bytes for both fragments.
template <moe_dtype Type, u32 Bits, class Scales>
struct BlockCodes : Codes<Type, Bits> {
    u32 scales;

    template <bool Streaming>
    DEVICE void fetch(const rocm_matrix &matrix, u64 panel, u32 step)
    {
        this->template fetch_codes<Streaming>(matrix, panel, step);
        scales = load_weights<Streaming>(static_cast<const Scales *>(matrix.scales.data) +
                                         (panel * matrix.steps + step) * ROCM_LANES + lane_index());
    }
};

template <moe_dtype Type>
struct DenseWeights : Codes<Type, 16> {
    template <bool Streaming>
    DEVICE void fetch(const rocm_matrix &matrix, u64 panel, u32 step)
    {
        this->template fetch_codes<Streaming>(matrix, panel, step);
    }

    DEVICE u32x4 operand(u32 fragment, u32 piece) const
    {
        return this->codes[fragment][piece];
    }
};
