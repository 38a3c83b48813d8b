/* One MoE layer of a model: first as its JSON files describe it, then as its tensors hold it. */
#ifndef MOE_CHECKPOINT_LAYER_H
#define MOE_CHECKPOINT_LAYER_H

#include "checkpoint/architecture.h"
#include "checkpoint/names.h"
#include "checkpoint/quantization.h"

/* What all layers have in common. */
typedef struct moe_model {
    char type[64];
    moe_family family;
    moe_fields fields; /* with no fault */
    moe_outline outline;
    moe_dtype dtype;
    moe_quantization quantization;
    bool has_unknown_wrapper;
    char prefix[MOE_NAME_BYTES]; /* that wrapper's, to which the family then points */
    bool is_unsettled;           /* the tensors had something to decide, and could not be read */
} moe_model;

/* Its config points into it, so it stays where it was allocated. */
typedef struct moe_model_layer {
    uint32_t index;
    moe_architecture architecture;
    moe_expert_format *formats;
    /* By moe_matrix_index. A layer has schemes until it is loaded, and then matrices and the files of their codes. */
    const moe_scheme **schemes;
    moe_matrix *matrices;
    const moe_mapping **files;
    float *choice_bias; /* with fixed experts, for which no tensor has one */
} moe_model_layer;

/* From the JSON files alone. NULL with a fault. */
moe_model_layer *moe_model_layer_describe(const moe_model *model, uint32_t index, moe_fault *fault);

/* Accepts NULL. */
void moe_model_layer_free(moe_model_layer *layer);

/* Completes the config with the formats of the layer's matrices or, if it has none yet, of its schemes. */
void moe_model_layer_finish(moe_model_layer *layer, moe_dtype dtype, moe_fault *fault);

#endif
