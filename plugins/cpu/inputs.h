/* From rows of values to what a batch's kernels read, and back. */
#ifndef MOE_CPU_INPUTS_H
#define MOE_CPU_INPUTS_H

#include "batches.h"

/* Between `count` values of an array, from `index` on, and floats. The floats have room for a multiple of 32, and
 * loading fills that with zeros. */
void cpu_load_values(const cpu_op *op, moe_dtype type, const void *array, uint64_t index, uint32_t count, float *to);
void cpu_store_values(const cpu_op *op, moe_dtype type, void *array, uint64_t index, uint32_t count, const float *from);

/* The room for one pair's row, encoded or in f32. */
uint64_t cpu_pair_bytes(uint32_t cols);

/* The rows that meet one projection. */
typedef struct cpu_inputs {
    const cpu_op *op;
    const cpu_projection *projection;
    const cpu_batches *batches;
    const void *rows;
    moe_dtype type;
    uint64_t stride;          /* in values */
    const moe_op_args *codes; /* if set, its FP8 input codes stand for `rows` */
    const uint32_t *tokens;   /* each pair's row; NULL if that is the pair's own number */
    const float *multipliers; /* of each pair's row; NULL for none */
    float *floats;            /* cpu_pair_bytes for each pair, for rows that pass through FP8; may be `rows` itself */
    bool are_alike;           /* every batch is the same one row, so the first batch's records serve all */
    uint8_t *records;         /* the result; cpu_pair_bytes for each pair */
} cpu_inputs;

static inline cpu_records cpu_batch_records(const cpu_inputs *inputs, const cpu_batch *batch)
{
    const cpu_layout *layout = &inputs->projection->layout;
    const uint32_t first_pair = inputs->are_alike ? 0 : batch->first_pair;
    return cpu_place_records(layout, inputs->records + first_pair * cpu_pair_bytes(layout->cols), batch->tokens);
}

/* Encodes all the batches, as a job. */
void cpu_encode_inputs(const cpu_inputs *inputs);

/* Encodes one, within a task of another job. */
void cpu_encode_batch(const cpu_inputs *inputs, const cpu_batch *batch);

const uint8_t *cpu_panel_codes(const cpu_inputs *inputs, const cpu_batch *batch, uint32_t panel);

/* The codes that a task reads after this one of its panels, or NULL. */
const uint8_t *cpu_codes_after(const cpu_inputs *inputs, cpu_panels panels, uint32_t panel, cpu_panels next);

/* sums[token][row] = one panel of the batch's matrix * its encoded inputs + the bias. `following` is as in cpu_panel.
 */
void cpu_multiply(const cpu_inputs *inputs, const cpu_batch *batch, uint32_t panel, const uint8_t *following,
                  float *sums);

#endif
