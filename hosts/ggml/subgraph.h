/* Recognizes the nodes that llama.cpp builds for a layer's routed experts:
 *
 *     projection(x) = MUL_MAT_ID(weights, x, ids), perhaps times a scale for each expert, perhaps plus a bias
 *     pairs         = down(activation(gate(x), up(x))) * routing weights
 *     output        = VIEW(pairs, 0) + VIEW(pairs, 1) + ... */
#ifndef MOE_GGML_SUBGRAPH_H
#define MOE_GGML_SUBGRAPH_H

#include "ggml_api.h"
#include "moe/config.h"

enum {
    NUM_PROJECTIONS = MOE_ROLE_DOWN + 1
};

typedef struct projection {
    ggml_tensor *weights;      /* [experts][rows][cols]; NULL for the gate of an ungated expert */
    const ggml_tensor *scales; /* [experts], or NULL */
    const ggml_tensor *bias;   /* [experts][rows], or NULL */
    int64_t first_row;         /* not 0 for the second half of a merged gate and up */
} projection;

/* All that a layer is prepared from. It has no padding, so that memcmp compares it. */
typedef struct expert_recipe {
    projection projections[NUM_PROJECTIONS]; /* by role */
    moe_activation activation;
    uint32_t top_k;
    uint32_t keeps_inputs; /* 1 if the graph forbids 8-bit activations */
} expert_recipe;

typedef struct expert_subgraph {
    expert_recipe recipe;
    const ggml_tensor *input;   /* [tokens][1][hidden], dense */
    const ggml_tensor *ids;     /* [tokens][top_k or more], with any strides */
    const ggml_tensor *routing; /* [tokens][top_k or more][1], with any strides; NULL stands for ones */
    ggml_tensor *output;        /* [tokens][hidden], dense; it may lie over any of the three */
    int end;                    /* the index of the node after the output */
} expert_subgraph;

typedef bool product_filter(const ggml_tensor *product, const void *context);

/* Whether a node may be part of a subgraph whose MUL_MAT_ID nodes pass the filter. The scheduler asks about one node at
 * a time, which knows its sources and not its readers, so only subgraph_match can be sure. */
bool subgraph_may_hold(const ggml_tensor *node, product_filter *filter, const void *context);

/* True if the nodes from `first` on are one whole subgraph and nothing else, and only its output is read outside it. */
bool subgraph_match(const ggml_cgraph *graph, int first, expert_subgraph *found);

/* Views and the like, for which there is nothing to compute. */
bool node_is_idle(const ggml_tensor *node);

#endif
