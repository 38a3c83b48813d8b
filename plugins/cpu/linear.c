/* The linear op: the experts' steps with one matrix, whose sums go straight to the output. */
#include "linear.h"

#include "inputs.h"
#include "memory.h"

enum {
    PASS_BATCHES = 16, /* bounds the workspace, and leaves each thread many panels */
    PASS_TOKENS = PASS_BATCHES * CPU_BATCH_TOKENS
};

typedef struct linear_pass {
    cpu_inputs inputs;
    moe_dtype output_type;
    void *output;
    uint32_t first_token;
} linear_pass;

static void place_arrays(const moe_op_config *config, uint32_t cols, uint32_t num_tokens, cpu_arena *arena,
                         linear_pass *run)
{
    const uint64_t bytes = MOE_MIN(num_tokens, (uint32_t)PASS_TOKENS) * cpu_pair_bytes(cols);
    run->inputs.records = cpu_take(arena, bytes);
    run->inputs.floats = cpu_take(arena, config->needs & MOE_NEEDS_QUANTIZED_INPUTS ? bytes : 0);
}

uint64_t cpu_linear_workspace_bytes(const moe_op_config *config, uint32_t cols, uint32_t num_tokens)
{
    linear_pass run;
    cpu_arena arena = cpu_workspace_arena(NULL);
    place_arrays(config, cols, num_tokens, &arena, &run);
    return arena.used;
}

static void write_panel(const linear_pass *run, const cpu_batch *batch, uint32_t panel, const uint8_t *following)
{
    const cpu_op *op = run->inputs.op;
    const cpu_layout *layout = &op->up.layout;
    const uint32_t first_row = panel * CPU_PANEL_ROWS;
    const uint32_t rows = MOE_MIN(layout->rows - first_row, (uint32_t)CPU_PANEL_ROWS);
    _Alignas(CPU_LINE_BYTES) float sums[CPU_BATCH_TOKENS][CPU_PANEL_ROWS];
    cpu_multiply(&run->inputs, batch, panel, following, sums[0]);
    for (uint32_t t = 0; t < batch->tokens; t++) {
        const uint64_t index = (uint64_t)(run->first_token + batch->first_pair + t) * layout->rows + first_row;
        if (op->config->needs & MOE_NEEDS_ACCUMULATE) {
            float before[CPU_PANEL_ROWS];
            cpu_load_values(op, run->output_type, run->output, index, rows, before);
            op->kernels->add_scaled(sums[t], 1, before, 0, CPU_PANEL_ROWS);
        }
        cpu_store_values(op, run->output_type, run->output, index, rows, sums[t]);
    }
}

static void write_panels(const void *context, cpu_panels panels, cpu_panels next)
{
    const linear_pass *run = context;
    for (uint32_t panel = panels.first; panel < panels.end; panel++)
        write_panel(run, panels.batch, panel, cpu_codes_after(&run->inputs, panels, panel, next));
}

void cpu_run_linear(const cpu_op *op, const void *input, uint32_t num_tokens, moe_dtype output_type, void *output,
                    void *workspace)
{
    const cpu_layout *layout = &op->up.layout;
    const uint64_t row_bytes = (uint64_t)layout->cols * cpu_host->dtype_bits(op->config->dtype) / 8;
    cpu_arena arena = cpu_workspace_arena(workspace);
    cpu_batch list[PASS_BATCHES];
    cpu_batches batches;
    linear_pass run = {.inputs = {.op = op,
                                  .projection = &op->up,
                                  .batches = &batches,
                                  .type = op->config->dtype,
                                  .stride = layout->cols},
                       .output_type = output_type,
                       .output = output};
    place_arrays(op->config, layout->cols, num_tokens, &arena, &run);
    for (; run.first_token < num_tokens; run.first_token += PASS_TOKENS) {
        batches = (cpu_batches){.list = list};
        cpu_add_batches(&batches, 0, MOE_MIN(num_tokens - run.first_token, (uint32_t)PASS_TOKENS));
        run.inputs.rows = (const uint8_t *)input + run.first_token * row_bytes;
        cpu_encode_inputs(&run.inputs);
        cpu_run_step(&(cpu_step){.op = op,
                                 .batches = &batches,
                                 .projection = &op->up,
                                 .matrices = 1,
                                 .task = write_panels,
                                 .context = &run});
    }
}

static cpu_pack_spec matrix_of(const moe_op_config *config)
{
    const moe_linear_config *linear = config->linear;
    return (cpu_pack_spec){.role = MOE_ROLE_UP,
                           .rows = linear->output_size,
                           .cols = linear->input_size,
                           .format = linear->format,
                           .bias = config->needs & MOE_NEEDS_BIAS};
}

static void measure_linear(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const cpu_pack_spec spec = matrix_of(config);
    sizes->slot_bytes = cpu_slot_bytes(&spec);
    sizes->workspace_bytes = cpu_linear_workspace_bytes(config, spec.cols, num_tokens);
}

static moe_status prepare_linear(cpu_op *op, moe_source *source, moe_error *error)
{
    const cpu_pack_spec spec = matrix_of(op->config);
    return cpu_load(op->config, op->kernels, &spec, source, &op->up, error);
}

static void run_linear(const cpu_op *op, const moe_op_args *args)
{
    cpu_run_linear(op, args->input, args->num_tokens, op->config->dtype, args->output, args->workspace);
}

const cpu_op_table cpu_linear_op = {measure_linear, prepare_linear, run_linear};
