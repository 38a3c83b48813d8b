/* What "right" means: the output of `reference`, and the distance from it. */
#ifndef MOE_VERIFY_COMPARE_H
#define MOE_VERIFY_COMPARE_H

#include "batch.h"
#include "tolerance.h"

/* The kinds of part whose backends quantize their inputs, as bits: 1 << MOE_PART_EXPERTS and so on. A fused shared
 * expert counts as MOE_PART_SHARED too. */
uint32_t quantizing_parts(const moe_plan *plan);

/* The whole layer's output from `reference`, in f32 so that the expected values carry no rounding of their own. If
 * the batch has ids, only the experts that they name are prepared. The parts in `quantizing` quantize their inputs,
 * and the layer is then split over config->tp_size ranks, since that decides which values share a scale. */
moe_status reference_output(moe_device *cpu, const moe_layer_config *config, uint32_t quantizing,
                            const moe_weights *weights, const batch *tokens, const moe_prepare_options *options,
                            float *output, moe_error *error);

/* The largest relative L2 error that a layer may have, against a reference with the same `quantizing`. */
double tolerance_for(const moe_layer_config *config, uint32_t quantizing);

/* Holds a batch's output to the comparison of tolerance.h. Raises `*largest` to the error. */
moe_status judge_output(const float *actual, const float *expected, const batch *tokens, double tolerance,
                        double *largest, moe_error *error);

/* Fails unless two outputs of a batch have the same bits. `when` ends the message "row 3 has other bits ...". */
moe_status judge_bits(const float *one, const float *other, const batch *tokens, const char *when, moe_error *error);

#endif
