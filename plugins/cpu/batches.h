/* Batches of tokens that meet one matrix, and how threads share the work on them.
 *
 * A pair is a token at an expert. Pairs are numbered batch after batch, and every array of a run is in that order.
 * One thread computes each sum, from start to end, so it never matters which. */
#ifndef MOE_CPU_BATCHES_H
#define MOE_CPU_BATCHES_H

#include "cpu.h"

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

/* The batch that has a pair. */
const cpu_batch *cpu_batch_of(const cpu_batches *batches, uint32_t pair);

/* About what one core takes to multiply every batch by a matrix of this layout. */
double cpu_panels_ns(const cpu_batches *batches, const cpu_layout *layout);

/* Neighbouring panels of one batch. */
typedef struct cpu_panels {
    const cpu_batch *batch; /* NULL for none */
    uint32_t first;
    uint32_t end;
} cpu_panels;

/* The work on one projection. */
typedef struct cpu_step {
    const cpu_op *op;
    const cpu_batches *batches;
    const cpu_projection *projection;
    uint32_t matrices; /* of its layout that the task multiplies */
    /* The thread will most likely go on with the first panel of `next`. */
    void (*task)(const void *context, cpu_panels panels, cpu_panels next);
    const void *context;
} cpu_step;

/* Gives the threads every panel of every batch. */
void cpu_run_step(const cpu_step *step);

#endif
