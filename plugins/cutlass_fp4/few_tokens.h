/* The host's side of the matrix-vector kernel. */
#ifndef MOE_FP4_FEW_TOKENS_H
#define MOE_FP4_FEW_TOKENS_H

#include "cutlass_fp4/experts.h"
#include "cutlass_fp4/gemv.h"

bool fp4_prefers_gemv(const fp4_experts *e, uint32_t tokens);

void fp4_load_gemv(const fp4_experts *e, cuda_queue *queue);

/* `activations` and `products` each have a row for every pair, as wide as down's padded columns and rows. */
void fp4_run_few_tokens(const fp4_experts *e, batch *b, float *activations, uint16_t *products);

#endif
