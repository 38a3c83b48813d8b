/* One case of the conformance suite. */
#ifndef MOE_VERIFY_TEST_CASE_H
#define MOE_VERIFY_TEST_CASE_H

#include "batch.h"
#include "storage.h"
#include "synthetic.h"

enum {
    CASE_LARGE = 1 << 0,       /* slow under a sanitizer or an emulator */
    CASE_REPLAY = 1 << 1,      /* run as a graph, and again with other tokens and routing */
    CASE_FUSED = 1 << 2,       /* the shared expert is meant to fuse; without this flag it must not */
    CASE_NAN_ROWS = 1 << 3,    /* some tokens' logits, or else inputs, are NaN, and the others must not notice */
    CASE_NO_TOKENS = 1 << 4,   /* also run 0 tokens with NULL pointers */
    CASE_LINEAR = 1 << 5,      /* the linear op instead of a layer, from `hidden` to `intermediate` */
    CASE_EVERY_GATE = 1 << 6,  /* for the fused op: a token's first gate has its number for bits */
    CASE_AS_DECLARED = 1 << 7, /* w4a4 and w4a8 formats come without MOE_LAYER_QUANTIZE_INPUTS */
    CASE_IN_PLACE = 1 << 8,    /* the output is the input */
    CASE_WORKSPACES = 1 << 9,  /* run again from workspaces whose contents a kernel could take for its own */
    CASE_OWN_ROUTER = 1 << 10, /* it is about the router rather than the other parts */
    /* What the case is not about. A backend that refuses the case is offered others in their place. */
    CASE_ANY_DTYPE = 1 << 11,
    CASE_ANY_SIZE = 1 << 12,
    CASE_ANY_FORMAT = 1 << 13,
    CASE_MAX_RUNS = 48,
    CASE_MAX_RANKS = 8
};

/* What happens to a layer between the replays of its recorded runs, in this order. */
enum {
    UPDATE_MAP = 1 << 0,
    UPDATE_EXPERTS = 1 << 1,
    UPDATE_ROUTER = 1 << 2,
    UPDATE_SLOTS = 1 << 3, /* they are copied between two ranks of expert parallelism */
    UPDATE_BAD_INPUT = 1 << 4,
    UPDATE_WEIGHTS = 1 << 5,
    UPDATE_AFTER_SLEEP = 1 << 6, /* the host discards the contents of its memory, and sets the weights again */
    UPDATE_IMMUTABLE = 1 << 7    /* the layer is not mutable, and must refuse */
};

/* One layer, and the batches that it runs. Zero in any field is a default. */
typedef struct test_case {
    char name[80];
    uint32_t flags; /* CASE_* */
    moe_dtype dtype;
    uint32_t experts, top_k, hidden, intermediate;
    uint32_t tokens[CASE_MAX_RUNS]; /* a run for each, ascending, up to the first 0 */
    routing routing;
    moe_expert_format format;
    moe_expert_format odd_format; /* of the odd experts, if they differ */
    moe_activation activation;
    uint32_t layer_flags;
    moe_scale_layout scale_layout; /* with MOE_LAYER_INPUT_CODES */
    uint32_t tp, ep;
    moe_router router; /* these three count if their struct_size is set */
    moe_shared_expert shared;
    moe_latent latent;
    moe_silu_quantize_config fused; /* if its struct_size is set, this op runs instead of a layer */
    synthetic_options weights;
    float input_gain; /* multiplies the input; 0 means 1 */
    uint32_t updates; /* UPDATE_* */
    uint32_t num_ids;
    uint32_t identity_experts;
    const storage *storage; /* if it is set, the weights come from device memory, laid out so */
} test_case;

typedef struct case_list {
    test_case *cases; /* the caller frees it */
    size_t count;
} case_list;

#endif
