/* A checkpoint's layers, with the changes that the options ask for. */
#ifndef MOE_CLI_MODEL_H
#define MOE_CLI_MODEL_H

#include "session.h"

/* The config points into the struct, so do not move it. */
typedef struct model_layer {
    uint32_t index;
    moe_layer_config config;
    moe_weights weights; /* after model_load */
    moe_expert_format *formats;
    moe_shared_expert shared;
} model_layer;

/* The layer of --layer, or else the first MoE layer, with its weights. Free it even if this fails. */
moe_status model_load(session *self, model_layer *layer, moe_error *error);
void model_layer_free(model_layer *layer);

/* Layers whose configs are equal. */
typedef struct layer_kind {
    struct layer_kind *next;
    model_layer first;
    uint32_t count;
    uint32_t *indices;
} layer_kind;

/* Every MoE layer, or that of --layer, from the JSON files alone. Free the list even if this fails. */
moe_status model_kinds(session *self, layer_kind **kinds, moe_error *error);
void layer_kinds_free(layer_kind *kinds);

typedef struct long_text {
    char text[512];
} long_text;

/* Such as "Layers 0-2, 5". */
long_text layers_text(const layer_kind *kind);

/* Such as "int4-g128", or "gate and up int4-g128, down bf16". */
long_text expert_format_text(const moe_expert_format *format, const moe_activation *activation);

/* The same for a layer's routed experts, or "mixed" if they differ. */
long_text routed_format_text(const moe_layer_config *config);

/* Whether the formats of the matrices that an expert has are the same. */
bool same_expert_format(const moe_expert_format *one, const moe_expert_format *other, const moe_activation *activation);

/* Says which backend runs each part of a layer, and lists them in `object`. */
void report_parts(const moe_plan *plan, json_object *object);

/* The largest sizes among the --tp x --ep ranks. The first refusal is an error. `refusal` is not set. */
moe_status plan_every_rank(session *self, moe_device *device, const moe_layer_config *config, moe_plan_info *largest,
                           moe_error *error);

#endif
