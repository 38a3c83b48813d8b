// What differs between the families of GPUs. The build defines GCN_CDNA and GCN_RDNA: one is the generation, from
// CDNA 2 to 4 or RDNA 3 to 4, and the other is 0. RDNA 3.5 counts as 3.
#pragma once

#include "kernels/abi.h"
#include "kernels/vectors.hpp"

#define GCN_CDNA4 (GCN_CDNA == 4)
#define GCN_FP8 (GCN_CDNA >= 3 || GCN_RDNA >= 4) // it converts and multiplies E4M3

constexpr u32 ROCM_LANES = GCN_RDNA ? 32 : 64;
constexpr u32 ROCM_WAVES = ROCM_THREADS / ROCM_LANES;
constexpr u32 ROCM_SLICES = ROCM_LANES / ROCM_FRAGMENT_ROWS;
constexpr u32 ROCM_STEP_COLS = ROCM_STEP_COLS_OF(ROCM_LANES);

// A lane's share of the 16 x 16 sums of a matrix instruction: consecutive rows of one column.
#if GCN_RDNA
using Sums = f32x8;
#else
using Sums = f32x4;
#endif
constexpr u32 sum_quads = GCN_RDNA ? 2 : 1; // runs of four

// The slices whose 16-bit operands a lane supplies. RDNA 3 wants both halves of a wave to hold the same, and all of it.
constexpr u32 operand_slices = GCN_RDNA == 3 ? 2 : 1;

// The FP8 of CDNA 3 has an exponent bias that is one larger, so it takes a checkpoint's code for exactly half its
// value. Without FP8 the codes go through the fields of an f16. Either way, a value comes out too small by this.
constexpr float fp8_gain = !GCN_FP8 ? 256 : GCN_CDNA == 3 ? 2 : 1;
