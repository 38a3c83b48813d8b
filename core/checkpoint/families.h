/* The model families: what each one's config.json means, and what it calls its modules. */
#ifndef MOE_CHECKPOINT_FAMILIES_H
#define MOE_CHECKPOINT_FAMILIES_H

#include "checkpoint/json.h"
#include "moe/config.h"

/* A layer, apart from its formats. A shared expert or latent of size 0 is absent. */
typedef struct moe_architecture {
    moe_layer_config config;
    moe_router router;
    moe_shared_expert shared;
    moe_latent latent;
} moe_architecture;

/* One way to name and store the three matrices of an expert. If the first two names are equal, they are fused. */
typedef struct moe_naming {
    const char *projections[3]; /* by moe_role */
    const char *stack;          /* what comes between the block and a stack's name; NULL if experts lie one by one */
} moe_naming;

typedef enum moe_naming_kind {
    MOE_NAMING_USUAL,
    MOE_NAMING_NUMBERED,
    MOE_NAMING_FUSED,
    MOE_NAMING_STACKED,
    MOE_NAMING_STACKED_APART,
    MOE_NAMING_GRANITE,
    MOE_NUM_NAMINGS
} moe_naming_kind;

extern const moe_naming moe_namings[MOE_NUM_NAMINGS];

enum {
    MOE_FAMILY_TRANSPOSED = 1 << 0,    /* stacks are [experts, inputs, outputs], unless their shapes say otherwise */
    MOE_FAMILY_INTERLEAVED = 1 << 1,   /* a fused matrix has gate rows at even places, not in its first half */
    MOE_FAMILY_SHARED_BESIDE = 1 << 2, /* the shared expert is a module of the layer, not of the block */
    MOE_FAMILY_OPTIONAL_BIAS = 1 << 3  /* some writers drop the routed experts' biases that the config asks for */
};

/* What transformers assumes for a key that is absent. */
typedef struct moe_family_defaults {
    bool normalize;
    uint32_t dense_layers;
    uint32_t shared_experts;
    uint32_t groups;
    uint32_t top_groups;
    float scaling;
} moe_family_defaults;

typedef struct moe_family moe_family;

/* Names come as [0] published and [1] as transformers holds them in memory; NULL in [1] means the same as in [0]. */
struct moe_family {
    const char *model_types; /* separated by '|' */
    const char *prefixes[2]; /* up to the layer's number */
    const char *blocks[2];
    moe_naming_kind naming;
    uint32_t flags;    /* MOE_FAMILY_* */
    const char *width; /* the key of the experts' intermediate size */
    const char *router;
    const char *shared; /* NULL if the family has no shared expert */
    moe_family_defaults defaults;
    /* Clears the dense layers in `is_moe`, which arrives all true. NULL if there are none. */
    void (*find_layers)(moe_json config, const moe_family *family, bool *is_moe, uint32_t num_layers);
    /* Completes a layer whose common sizes have been read. */
    void (*read)(moe_json config, const moe_family *family, uint32_t layer, moe_architecture *architecture);
};

/* The published names of the shared expert's matrices. */
static inline const moe_naming *moe_shared_naming(const moe_family *family)
{
    return &moe_namings[family->naming == MOE_NAMING_GRANITE ? MOE_NAMING_GRANITE : MOE_NAMING_USUAL];
}

/* Fills in the family of a model_type, with defaults in the fields that its row leaves out. `config` is the text
 * model's. An unknown or dense model is a fault. */
void moe_family_find(moe_json model_type, moe_json config, moe_family *family);

void moe_family_read_layer(const moe_family *family, moe_json config, uint32_t layer, moe_architecture *architecture);

#endif
