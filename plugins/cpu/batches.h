/* Batches of tokens that meet one matrix, and how threads share the work on them.
 *
 * A pair is a token at an expert. Pairs are numbered batch after batch, and every array of a run is in that order.
 * One thread computes each sum, from start to end, so it never matters which. */
#ifndef MOE_CPU_BATCHES_H
#define MOE_CPU_BATCHES_H

#include "cpu.h"

#include <stdatomic.h>

enum {
    CPU_PIECE_COLS = 256 /* a token's row is converted this many columns at a time, on the stack */
};

typedef struct cpu_batch {
    uint32_t expert;
    uint32_t first_pair;
    uint32_t tokens;
} cpu_batch;

typedef struct cpu_batches {
    cpu_batch *list;
    uint32_t count;
    uint32_t pairs;
} cpu_batches;

/* Appends `tokens` pairs of one expert, as batches of even size. */
void cpu_add_batches(cpu_batches *batches, uint32_t expert, uint32_t tokens);

/* The room for one pair's row, as records or as sums. No encoding takes more than f32 does. */
uint64_t cpu_pair_bytes(uint32_t cols);

typedef struct cpu_inputs {
    const void *rows;
    moe_dtype type;
    const moe_op_args *args;  /* has the scales, if the type is MOE_FP8_E4M3 */
    uint64_t stride;          /* in values */
    const uint32_t *tokens;   /* each pair's row; NULL if that is the pair's own number */
    const float *multipliers; /* of each pair's row; NULL for none */
    float *rounded;           /* with MOE_NEEDS_QUANTIZED_INPUTS, cpu_pair_bytes for each pair; may be `rows` itself */
} cpu_inputs;

static inline uint64_t cpu_row_start(const cpu_inputs *inputs, uint32_t pair)
{
    return (inputs->tokens ? inputs->tokens[pair] : pair) * inputs->stride;
}

/* Writes every batch's records, for its matrix of `projection`. All threads of a team call it, and it ends in a
 * barrier. */
void cpu_encode_inputs(const cpu_op *op, const cpu_projection *projection, const cpu_batches *batches,
                       const cpu_inputs *inputs, uint8_t *records);

/* Its first step where cpu_rounds_inputs holds. Returns the inputs that are then in `inputs->rounded`. */
cpu_inputs cpu_round_inputs(const cpu_op *op, const cpu_projection *projection, const cpu_batches *batches,
                            const cpu_inputs *inputs);

/* Hands out every panel of every batch. Start `next` at 0. */
typedef struct cpu_queue {
    const cpu_batches *batches;
    uint32_t panels;
    _Atomic uint64_t next;
} cpu_queue;

typedef struct cpu_claim {
    const cpu_batch *batch;
    uint32_t first_panel;
    uint32_t end_panel;
} cpu_claim;

/* False when nothing is left. */
bool cpu_claim_panels(cpu_queue *queue, cpu_claim *claim);

/* The team for multiplying the batches by `matrix_values` weights each. */
int cpu_team_size(const cpu_op *op, const cpu_batches *batches, uint64_t matrix_values);

/* Between `count` values of an array, from `index` on, and floats. The floats have room for a multiple of 32, and
 * loading fills that with zeros. */
void cpu_load_values(const cpu_op *op, moe_dtype type, const void *array, uint64_t index, uint32_t count, float *to);
void cpu_store_values(const cpu_op *op, moe_dtype type, void *array, uint64_t index, uint32_t count, const float *from);

#endif
