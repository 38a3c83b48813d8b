/* Finds the text model in a config, however deep in a vision, audio or OCR model it lies. */
#ifndef MOE_CHECKPOINT_WRAPPERS_H
#define MOE_CHECKPOINT_WRAPPERS_H

#include "checkpoint/families.h"

enum {
    MOE_MAX_NESTING = 4
};

typedef struct moe_text_model {
    moe_json path[MOE_MAX_NESTING]; /* the configs from the whole model's down to the text model's */
    uint32_t depth;
    moe_family family;
    bool has_unknown_wrapper; /* so the table cannot say where its tensors are */
} moe_text_model;

/* A family that is unknown, refused or dense is a fault. */
void moe_find_text_model(moe_json root, moe_text_model *model);

/* A setting that any of those configs may hold. */
moe_json moe_outermost(const moe_text_model *model, const char *key);
moe_json moe_innermost(const moe_text_model *model, const char *key);

#endif
