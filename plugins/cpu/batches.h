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

typedef void cpu_panels_task(const void *context, const cpu_batch *batch, uint32_t first_panel, uint32_t end_panel);

/* Gives the threads every panel of every batch. The task multiplies that panel of so many `matrices` of this layout. */
void cpu_for_panels(const cpu_op *op, const cpu_batches *batches, const cpu_layout *layout, uint32_t matrices,
                    cpu_panels_task *task, const void *context);

#endif
