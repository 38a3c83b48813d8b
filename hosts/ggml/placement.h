/* Which GPU one of llama.cpp's contexts may use for its experts: what --device, --main-gpu and --no-op-offload say.
 *
 * ggml tells a backend none of these, but its scheduler shows them. The graph's tensors lie on the context's GPUs, and
 * only a scheduler that offloads asks whether a backend would like to take a node from the CPU. */
#ifndef MOE_GGML_PLACEMENT_H
#define MOE_GGML_PLACEMENT_H

#include "ggml_api.h"

/* It starts as zeros. */
typedef struct placement {
    ggml_backend_dev_t their_gpu; /* the first in the context's graphs; NULL while they have shown none */
    bool offloads;                /* ggml sends large batches of host weights there */
    bool uses_gpu;                /* and so do we, or keep experts there */
    bool is_refused;              /* we should and cannot, so all experts are left to ggml */

    const ggml_tensor *last_asked;
    bool knows_offloading; /* the scheduler has had a chance to show it */
    bool has_new_graph;
} placement;

/* For each node that the scheduler asks about. True if we must claim to support it, to be asked the next question. */
bool placement_hear_question(placement *p, const ggml_tensor *node);

/* That question, which the caller answers with no. */
void placement_hear_offer(placement *p);

/* For each of our splits, before it is allocated. It opens the GPU, if that is to be used. */
void placement_see_graph(placement *p, const ggml_cgraph *graph);

/* Before the first run. It refuses an expert cache if no GPU has appeared. */
void placement_settle(placement *p);

/* Whether ggml would run the product on its GPU if we did not take it. */
bool placement_would_offload(const placement *p, const ggml_tensor *product);

#endif
