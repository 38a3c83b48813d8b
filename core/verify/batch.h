/* Tokens and their routing, in host memory. */
#ifndef MOE_VERIFY_BATCH_H
#define MOE_VERIFY_BATCH_H

#include "base/block_inputs.h"
#include "basics.h"
#include "moe/checkpoint.h"
#include "moe/ops.h"

typedef enum routing {
    /* The batch has ids and weights. */
    ROUTING_UNIFORM = 0,
    ROUTING_SKEWED,       /* the expert of rank r is picked in proportion to 1 / r */
    ROUTING_LAST_EXPERTS, /* every token picks the last top_k, and the others stay empty */
    ROUTING_LADDER,       /* with top-1: experts get 7, 8, 9, 15, 16, 17, 23 tokens and so on */
    ROUTING_REPEATED,     /* every pair of a token names the same expert */
    ROUTING_SOME_SKIPPED, /* ids out of range, with NaN weights; some tokens have no others */
    ROUTING_ALL_SKIPPED,
    /* It has logits. */
    ROUTING_LOGITS,
    ROUTING_TIED_LOGITS,
    ROUTING_NEGATIVE_LOGITS,
    ROUTING_EXTREME_LOGITS, /* far beyond the range of exp, or minus infinity */
    /* It has neither. */
    ROUTING_HIDDEN_STATES
} routing;

typedef struct batch {
    uint32_t tokens;
    uint32_t hidden_size;
    uint32_t top_k;
    uint32_t num_experts; /* or ids, where the config has num_ids or identity experts */
    uint32_t vocab_size;  /* within which token ids are drawn; 0 if the layer reads none */
    moe_dtype dtype;
    float *input; /* values that `dtype` holds exactly */
    int32_t *ids;
    float *weights;
    float *logits;
    int32_t *token_ids; /* drawn with the routing */
    uint32_t sum_size;  /* of the rows that moe_layer_sum writes */
    float *sums;        /* the ranks' total of those, from which a call starts; see call_add_sums */
    bool in_place;      /* a call puts the input where the output goes */
    /* If either is set, a call quantizes the input as a host would, and is loaded whole. */
    moe_block_kind codes;
    moe_dtype fp8_scales; /* for FP8 by groups of 128: MOE_F32, or MOE_E8M0 for powers of two */
    moe_scale_layout scale_layout;
    /* For the single ops. The fused op's output is read as rows of decoded codes, each followed by its scales. */
    uint32_t output_size; /* 0 means hidden_size */
    const moe_silu_quantize_config *fused;
} batch;

static inline uint32_t batch_output_size(const batch *tokens)
{
    return tokens->output_size ? tokens->output_size : tokens->hidden_size;
}

/* A batch for a layer, with no arrays yet. */
batch batch_for(const moe_layer_config *config, uint32_t tokens);

/* These allocate the arrays that they fill. */
void batch_draw_input(batch *tokens, uint64_t seed);
void batch_draw_routing(batch *tokens, routing kind, uint64_t seed);

/* Reads the tensor "token_ids", F32 [tokens, 1], if the layer reads token ids. Only one with a table needs it. */
moe_status batch_read_token_ids(batch *tokens, const moe_router *router, const moe_tensor_file *file, const char *path,
                                moe_error *error);

/* A view of some tokens, which is not to be freed. */
batch batch_window(const batch *whole, uint32_t first, uint32_t count);

void batch_free(batch *tokens);

#endif
