/* The linear op, which is one matrix. */
#include "reference.h"

static matrix_slots plan_linear(const moe_linear_config *linear)
{
    return matrix_plan(MOE_ROLE_UP, &linear->format, linear->output_size, linear->input_size);
}

static void measure_linear(const moe_op_config *config, moe_op_sizes *sizes)
{
    const moe_linear_config *linear = config->linear;
    const matrix_slots slots = plan_linear(linear);
    sizes->slot_bytes = moe_packer_bytes(&slots.packer);
    sizes->workspace_bytes = ((uint64_t)linear->input_size + linear->output_size) * sizeof(lanes);
}

static moe_status prepare_linear(reference_op *op, moe_source *source, moe_error *error)
{
    op->matrices[MOE_ROLE_UP] = plan_linear(op->config->linear);
    return matrix_load(&op->matrices[MOE_ROLE_UP], source, error);
}

static void run_linear(const reference_op *op, const moe_op_args *args)
{
    const moe_op_config *config = op->config;
    const matrix m = matrix_in_slot(&op->matrices[MOE_ROLE_UP], 0);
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

const op_kind linear_kind = {measure_linear, prepare_linear, run_linear};
