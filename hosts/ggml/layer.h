/* A moe_layer for a subgraph, prepared when a subgraph is first computed. The loader does not say how weights will be
 * used, and not even the scheduler says whether the program will ask to see every product, as llama-imatrix does. */
#ifndef MOE_GGML_LAYER_H
#define MOE_GGML_LAYER_H

#include "moe/moe.h"
#include "subgraph.h"
#include "weights.h"

typedef struct layer {
    repacked base;
    expert_recipe recipe;
    moe_layer *on_gpu; /* in an expert cache; NULL without a GPU */
    moe_layer
        *on_cpu; /* on the same weights; NULL if the cache keeps some on the GPU, and so shares out the work itself */
} layer;

/* The subgraphs that the scheduler has shown, and that have no layer yet. It starts as zeros. */
typedef struct backlog {
    expert_recipe *recipes;
    uint32_t count;
    bool has_spent_cache; /* on earlier layers, as when an adapter held these back */
} backlog;

/* For a subgraph that the scheduler shows. If it can be ours, it is no longer left to ggml. */
void layer_expect(const expert_recipe *recipe, backlog *b);

void backlog_remove(backlog *b, const ggml_tensor *weights);
void backlog_clear(backlog *b);

/* NULL if ggml must compute the subgraph. The result lives as long as the weights. A call that prepares a layer
 * prepares those of the backlog too, since a warm-up run may skip some. */
const layer *layer_for(const expert_recipe *recipe, backlog *b, bool uses_gpu);

/* Whether the down projection's scales are left out of the layer, for a run to multiply its routing weights by. */
bool layer_folds_scales(const expert_recipe *recipe);

#endif
