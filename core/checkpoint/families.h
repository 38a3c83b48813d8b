/* The model families: what each one's config.json means, and what it calls its modules. */
#ifndef MOE_CHECKPOINT_FAMILIES_H
#define MOE_CHECKPOINT_FAMILIES_H

#include "checkpoint/fields.h"
#include "moe/config.h"

/* A layer, apart from its formats. A shared expert or latent of size 0 is absent. */
typedef struct moe_architecture {
    moe_layer_config config;
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
    /* The last so many experts are the family's shared ones, which take part in the router's normalization. Every token
     * picks them, by a choice bias that outweighs any score, and the config's num_experts and top_k count them. */
    uint32_t fixed_experts;
    uint32_t halves_shared; /* its gate has no tensor: it is a row of zeros, whose sigmoid is a half */
} moe_architecture;

/* How a family's publisher names the three matrices of an expert. Quantizers write their rules against these names. */
typedef enum moe_naming_kind {
    MOE_NAMING_USUAL,    /* experts.7.gate_proj */
    MOE_NAMING_NUMBERED, /* experts.7.w1 */
    MOE_NAMING_STACKED,  /* experts.gate_up_proj */
    MOE_NAMING_GRANITE,  /* input_linear */
    MOE_NAMING_STEP,     /* gate_proj, a stack */
    MOE_NAMING_ARIA,     /* experts.fc1 */
    MOE_NAMING_DBRX,     /* experts.mlp.w1 */
    MOE_NAMING_INKLING,  /* experts.w13_weight, whose gate rows are at even places */
    MOE_NUM_NAMINGS
} moe_naming_kind;

enum {
    MOE_FAMILY_TRANSPOSED = 1 << 0,    /* stacks are [experts, inputs, outputs], unless their shapes say otherwise */
    MOE_FAMILY_INTERLEAVED = 1 << 1,   /* a fused matrix has gate rows at even places, not in its first half */
    MOE_FAMILY_FLAT_STACKS = 1 << 2,   /* each stack is [experts * width, hidden], so that of down is transposed */
    MOE_FAMILY_SHARED_BESIDE = 1 << 3, /* the shared expert is published as a module of the layer, not of the block */
    MOE_FAMILY_SHARED_GATED = 1 << 4,
    MOE_FAMILY_ROUTED_SILU = 1 << 5, /* hidden_act is for the shared expert alone */
    /* The block adds one bias. A token's weights sum to 1, so that is the same as each down projection adding it. */
    MOE_FAMILY_BLOCK_BIAS = 1 << 6,
    MOE_FAMILY_ANY_TEXT_MODEL = 1 << 7,    /* a wrapper whose text model is this one only if it names no other */
    MOE_FAMILY_GATE_BIAS_CHOOSES = 1 << 8, /* the router's tensor "bias" is the choice bias, and not the logits' */
    MOE_FAMILY_FP4_EXPERTS = 1 << 9,       /* under quant_method fp8, unless expert_dtype says otherwise */
    MOE_FAMILY_SITU = 1 << 10              /* hidden_act may be "situ" */
};

/* What a family's router does, unless a field says otherwise. */
typedef struct moe_family_router {
    moe_scoring scoring;
    uint32_t flags; /* MOE_ROUTER_* */
    float norm_epsilon;
} moe_family_router;

/* Completes or refuses a layer whose usual fields have been read. */
typedef void moe_adjustment(const moe_fields *fields, uint32_t index, moe_architecture *layer);

/* Names come as [0] published and [1] as transformers holds them in memory. */
typedef struct moe_family {
    const char *model_types; /* separated by '|' */
    const char *fields;      /* see fields.h */
    const char *own_text; /* a wrapper has its own code for a text model of this type, which it follows; may be NULL */
    moe_family_router routing;
    uint32_t flags;         /* MOE_FAMILY_* */
    uint32_t dense_layers;  /* at the start, unless a field says otherwise */
    moe_adjustment *adjust; /* may be NULL */

    const char *prefixes[2]; /* up to the layer's number */
    const char *blocks[2];   /* "" if the router and the experts are modules of the layer itself */
    moe_naming_kind naming;
    const char *router;
    const char *shared;    /* NULL if the family has no shared expert */
    const char *latent[2]; /* the projections in and out, where there may be any */
    const char *sum_norm;  /* likewise */
} moe_family;

/* Fills in the family of a model_type, with the usual values in the members that its row leaves out. False if there is
 * none. */
bool moe_family_find(const char *model_type, moe_family *family);

/* A family that we know, and cannot compute. */
typedef struct moe_refused_family {
    const char *model_types;
    const char *cause;
    const char *switch_key; /* the field without which the model is dense; may be NULL */
} moe_refused_family;

/* NULL if there is none. */
const moe_refused_family *moe_refused_family_find(const char *model_type);

#endif
