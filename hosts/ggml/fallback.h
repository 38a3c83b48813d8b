/* Has ggml's CPU backend compute nodes that the scheduler gave to us, and that turn out to be no subgraph of ours. */
#ifndef MOE_GGML_FALLBACK_H
#define MOE_GGML_FALLBACK_H

#include "ggml_api.h"

typedef struct fallback {
    ggml_backend_t cpu; /* made when first needed */
    bool repacks;       /* weights, as llama.cpp would have if we had not taken them */
    uint64_t products;  /* the MUL_MAT_ID nodes so far */
} fallback;

enum ggml_status fallback_compute(fallback *f, const ggml_cgraph *graph, int first, int end, int num_threads);
void fallback_free(fallback *f);

/* One of the optional functions of ggml's CPU backend, or NULL. */
void *cpu_function(const char *name);

#endif
