/* The cases of the conformance suite. */
#ifndef MOE_VERIFY_CASES_H
#define MOE_VERIFY_CASES_H

#include "batch.h"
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
    CASE_MAX_RUNS = 48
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
} test_case;

typedef struct case_list {
    test_case *cases; /* the caller frees it */
    size_t count;
} case_list;

/* The cases whose names match one of the globs, or all if there are none. */
case_list conformance_cases(const char *const *globs, size_t num_globs, bool only_small);

#endif
