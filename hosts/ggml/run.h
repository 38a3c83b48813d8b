/* Runs a layer on a subgraph's tensors. */
#ifndef MOE_GGML_RUN_H
#define MOE_GGML_RUN_H

#include "layer.h"

/* Memory that grows to the largest run. */
typedef struct arena {
    char *memory;
    uint64_t bytes;
} arena;

/* What one of llama.cpp's contexts needs for its runs. It starts as zeros. */
typedef struct runner {
    int num_threads;
    arena on_cpu, on_gpu;
    ggml_backend_buffer_t pinned; /* what crosses the link */
    bool has_warned;
    uint64_t gpu_runs; /* so far */
} runner;

moe_status runner_run(runner *r, const layer *l, const expert_subgraph *subgraph, moe_error *error);
void runner_free(runner *r);

#endif
