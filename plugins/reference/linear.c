/* The linear op, which is one matrix. */
#include "reference.h"

static uint64_t plan_linear(const moe_op_config *config, matrix_slots matrices[OP_MATRICES])
{
    const moe_linear_config *linear = config->linear;
    matrices[0] = (matrix_slots){MOE_ROLE_UP, &linear->format, linear->output_size, linear->input_size, {0}};
    return ((uint64_t)linear->input_size + linear->output_size) * sizeof(lanes);
}

static void run_linear(const reference_op *op, const moe_op_args *args)
{
    const moe_op_config *config = op->config;
    const matrix m = matrix_in_slot(&op->matrices[0], 0);
    lanes *inputs = args->workspace;
    lanes *outputs = inputs + m.cols;

    for (uint64_t first = 0; first < args->num_tokens; first += LANES) {
        const uint32_t count = (uint32_t)MOE_MIN(args->num_tokens - first, LANES);
        for (uint32_t lane = 0; lane < count; lane++) {
            for (uint32_t col = 0; col < m.cols; col++)
                inputs[col][lane] = moe_load_float(config->dtype, args->input, (first + lane) * m.cols + col);
        }
        quantize_inputs(config, &m, inputs, count);
        matrix_multiply(&m, *inputs, count, *outputs, config->device->compute_units);
        for (uint32_t lane = 0; lane < count; lane++) {
            for (uint32_t row = 0; row < m.rows; row++) {
                const uint64_t index = (first + lane) * m.rows + row;
                const double before =
                    config->needs & MOE_NEEDS_ACCUMULATE ? moe_load_float(config->dtype, args->output, index) : 0;
                moe_store_float(config->dtype, args->output, index, (float)(before + outputs[row][lane]));
            }
        }
    }
}

const op_kind linear_kind = {plan_linear, run_linear};
