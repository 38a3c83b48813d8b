/* How close to `reference` an output must be. The self-check, `moe verify` and the tests all use this one table and
 * this one comparison. It is all in the header, since the library exports none of it. */
#ifndef MOE_VERIFY_TOLERANCE_H
#define MOE_VERIFY_TOLERANCE_H

#include "base/numeric.h"
#include "moe/config.h"

#include <stdio.h>

/* ---- The largest relative L2 errors ---- */

/* Sums of 14336 terms in f32 stay under 1e-5. */
#define MOE_TOLERANCE_F32 2e-5
/* Against quantized weights, f32 activations need only keep 16 bits, which costs a layer 5e-5. */
#define MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS 1e-4
/* Rounding to bf16 costs 0.0017 each time, and a layer may round its weights, its activation, each expert's output and
 * the sum. */
#define MOE_TOLERANCE_16_BIT 1e-2
/* An int8 block costs 0.005, at the input of each product. FP8 and FP4 inputs are compared with a reference that
 * quantizes too. An activation that is 0.1% off then takes the next FP8 code, 9% away, once in 90 times, which costs
 * 0.009; leaving it unquantized would cost 0.04. FP4 codes agree, as the rounded sums before them do. */
#define MOE_TOLERANCE_QUANTIZED_INPUTS 2e-2

/* One row has fewer terms to average over than the whole, so its error may be this many times larger. */
#define MOE_ROW_ALLOWANCE 3
/* A row whose terms cancel keeps their rounding errors, so it counts as at least this share of a typical row. */
#define MOE_LEAST_ROW_SHARE 0.25

static inline double moe_tolerance(moe_dtype dtype, int quantized_weights, int quantized_inputs)
{
    if (quantized_inputs)
        return MOE_TOLERANCE_QUANTIZED_INPUTS;
    if (dtype != MOE_F32)
        return MOE_TOLERANCE_16_BIT;
    return quantized_weights ? MOE_TOLERANCE_F32_QUANTIZED_WEIGHTS : MOE_TOLERANCE_F32;
}

static inline int moe_has_quantized_weights(const moe_expert_format *format)
{
    return format->gate.element > MOE_BF16 || format->up.element > MOE_BF16 || format->down.element > MOE_BF16;
}

/* ---- The comparison ---- */

typedef struct moe_distance {
    double error;     /* relative, in the L2 norm; NaN if any value is */
    double row_error; /* of the worst row */
    uint32_t row;
} moe_distance;

static inline double moe_relative(double squared_difference, double squared_size)
{
    return squared_difference == 0 ? 0 : fabs(sqrt(squared_difference / squared_size));
}

static inline moe_distance moe_measure_distance(const float *actual, const float *expected, uint32_t rows,
                                                uint32_t cols)
{
    double total_size = 0;
    for (size_t i = 0; i < (size_t)rows * cols; i++)
        total_size += (double)expected[i] * expected[i];

    moe_distance result = {0, 0, 0};
    double total_difference = 0;
    for (uint32_t row = 0; row < rows; row++) {
        double difference = 0;
        double size = 0;
        for (size_t i = (size_t)row * cols; i < (size_t)(row + 1) * cols; i++) {
            const double gap = (double)actual[i] - expected[i];
            difference += gap * gap;
            size += (double)expected[i] * expected[i];
        }
        total_difference += difference;
        const double least_size = total_size / rows * MOE_LEAST_ROW_SHARE * MOE_LEAST_ROW_SHARE;
        const double row_error = moe_relative(difference, fmax(size, least_size));
        if (!(row_error <= result.row_error) && !isnan(result.row_error)) {
            result.row_error = row_error;
            result.row = row;
        }
    }
    result.error = moe_relative(total_difference, total_size);
    return result;
}

/* A NaN fails. On failure it writes the figures into `cause`. */
static inline moe_status moe_judge_distance(moe_distance found, double tolerance, moe_error *cause)
{
    if (found.error <= tolerance && found.row_error <= MOE_ROW_ALLOWANCE * tolerance)
        return MOE_OK;
    (void)snprintf(cause->message, sizeof cause->message,
                   "relative error of %.3g (at most %g); worst row %u with %.3g (at most %g)", found.error, tolerance,
                   found.row, found.row_error, MOE_ROW_ALLOWANCE * tolerance);
    return MOE_ERROR_DEVICE;
}

#endif
