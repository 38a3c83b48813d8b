// From a panel's sums to stored rows. A lane ends with one pair's sums for one or two runs of four rows of each
// fragment, so gate and up meet in its own registers and the activation needs no exchange.
#pragma once

#include "common/soft_cap.h"
#include "kernels/wave.hpp"

// Abramowitz and Stegun 7.1.26, which is good to 1.5e-7. Written for the tail, so that it does not cancel there.
DEVICE float normal_distribution(float value)
{
    const float x = __builtin_fabsf(value) * 0.70710678F;
    const float t = fast_reciprocal(1.0F + 0.3275911F * x);
    const float series =
        t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    const float tail = 0.5F * series * exponential(-x * x);
    return value < 0 ? tail : 1.0F - tail;
}

template <class Function>
DEVICE f32x4 each(f32x4 values, Function function)
{
    return f32x4{function(values[0]), function(values[1]), function(values[2]), function(values[3])};
}

// The host passes an infinite limit where there is none. A NaN stays a NaN throughout.
DEVICE f32x4 apply_function(const moe_activation &activation, f32x4 values)
{
    if (activation.flags & MOE_ACTIVATION_LIMIT_AFTER)
        return each(values, [&](float v) { return lesser(v * sigmoid(activation.alpha * v), activation.limit); });
    values = each(values, [&](float v) { return lesser(v, activation.limit); });
    switch (activation.function) {
    case MOE_SILU:
        return each(values, [&](float v) { return v * sigmoid(activation.alpha * v); });
    case MOE_GELU:
        return each(values, [](float v) { return v * normal_distribution(v); });
    case MOE_GELU_TANH: // (1 + tanh(u)) / 2 is sigmoid(2 u)
        return each(values, [](float v) { return v * sigmoid(v * (1.59576912F + 0.0713548163F * v * v)); });
    default:
        return each(values, [](float v) { return v < 0 ? 0.0F : v * v; });
    }
}

// The routing weight, if it belongs on this GEMM's input. It commutes with the product, though not with the bias.
DEVICE float input_weight(const rocm_gemm_params &params, u32 pair)
{
    const rocm_routing &routing = params.schedule.routing;
    if (params.epilogue == ROCM_EPILOGUE_STORE || !routing.weight_on_input || pair % routing.per_token >= routing.top_k)
        return 1.0F;
    return load(routing.weights + pair / routing.per_token * routing.top_k + pair % routing.per_token);
}

class QuadEpilogue
{
  public:
    DEVICE QuadEpilogue(const rocm_gemm_params &params, u32 expert, u32 panel, u32 quad)
        : params_(params), panel_(panel), quad_(quad)
    {
        const rocm_matrix &matrix = params.matrix;
        UNROLL
        for (u32 fragment = 0; fragment < 2; fragment++) {
            const u64 row = (u64{expert} * matrix.panels + panel) * ROCM_PANEL_ROWS + first_row(fragment);
            factors_[fragment] = load(reinterpret_cast<const f32x4 *>(matrix.row_factors + row));
            bias_[fragment] = matrix.bias ? load(reinterpret_cast<const f32x4 *>(matrix.bias + row)) : f32x4{};
        }
    }

    DEVICE void write(u32 pair, f32x4 first, f32x4 second) const
    {
        const float weight = input_weight(params_, pair);
        first = product(first, 0) * weight + bias_[0];
        second = product(second, 1) * weight + bias_[1];
        const u32 col = panel_ * ROCM_PANEL_ROWS;
        if (params_.epilogue == ROCM_EPILOGUE_ACTIVATE) {
            const bool apart = params_.gates.data != nullptr;
            const bool in_panel = !apart && !(params_.activation.flags & MOE_ACTIVATION_UNGATED);
            first = activate(apart ? load4(MOE_F32, params_.gates, pair, col + first_row(0)) : first,
                             in_panel ? second : first);
            if (in_panel) {
                store4(params_.output, pair, col / 2 + first_row(0), first);
                return;
            }
            second = activate(apart ? load4(MOE_F32, params_.gates, pair, col + first_row(1)) : second, second);
        }
        store4(params_.output, pair, col + first_row(0), first);
        store4(params_.output, pair, col + first_row(1), second);
    }

  private:
    DEVICE f32x4 activate(f32x4 gate, f32x4 up) const
    {
        const moe_activation &activation = params_.activation;
        if (activation.function == MOE_SITU)
            return each(gate, [&](float v) { return soft_cap(v, activation.gate_cap) * sigmoid(v); }) *
                   each(up, [&](float v) { return soft_cap(v, activation.up_cap); });
        gate = apply_function(activation, gate);
        if (activation.flags & MOE_ACTIVATION_UNGATED)
            return gate;
        up = each(up, [&](float v) { return greater(lesser(v, activation.limit), -activation.limit); });
        return gate * (up + activation.up_offset);
    }

    DEVICE f32x4 product(f32x4 sums, u32 fragment) const
    {
        if (GCN_CDNA4 && params_.rounds_sums)
            sums = widen4(MOE_BF16, narrow4(MOE_BF16, sums));
        return sums * factors_[fragment];
    }

    DEVICE u32 first_row(u32 fragment) const
    {
        return first_sum_row(fragment) + 4 * quad_;
    }

    const rocm_gemm_params &params_;
    u32 panel_;
    u32 quad_;
    f32x4 factors_[2];
    f32x4 bias_[2];
};

class Epilogue
{
  public:
    DEVICE Epilogue(const rocm_gemm_params &params, u32 expert, u32 panel)
        : first_(params, expert, panel, 0), last_(params, expert, panel, sum_quads - 1)
    {
    }

    DEVICE void write(u32 pair, const Sums (&sums)[2]) const
    {
        first_.write(pair, quad_of(sums[0], 0), quad_of(sums[1], 0));
        if constexpr (sum_quads > 1)
            last_.write(pair, quad_of(sums[0], sum_quads - 1), quad_of(sums[1], sum_quads - 1));
    }

  private:
    QuadEpilogue first_;
    QuadEpilogue last_;
};
