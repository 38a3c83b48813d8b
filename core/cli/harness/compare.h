/* What "right" means: the output of `reference`, and the distance from it. */
#ifndef MOE_HARNESS_COMPARE_H
#define MOE_HARNESS_COMPARE_H

#include "batch.h"

/* The whole layer's output from `reference`, in f32 so that the expected values carry no rounding of their own. If
 * the batch has ids, only the experts that they name are prepared. */
moe_status reference_output(moe_device *cpu, const moe_layer_config *config, const moe_weights *weights,
                            const batch *tokens, const moe_prepare_options *options, float *output, moe_error *error);

/* The largest relative L2 error that a layer may have. */
double tolerance_for(const moe_layer_config *config, const moe_device *device);

/* Fails unless the relative L2 error of a batch's output is within the tolerance, and that of each token within three
 * times as much. A NaN fails. Raises `*largest` to the error. */
moe_status judge_output(const float *actual, const float *expected, const batch *tokens, double tolerance,
                        double *largest, moe_error *error);

#endif
