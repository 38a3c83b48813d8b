/* Reads what a config.json and the files beside it say of a whole model. */
#ifndef MOE_CHECKPOINT_MODEL_H
#define MOE_CHECKPOINT_MODEL_H

#include "checkpoint/layer.h"

/* `model` arrives all zero, and stays where it is. `root` and `folder` must outlive it. Free it even after a fault. */
void moe_model_read(moe_model *model, moe_json root, const char *folder);
void moe_model_free(moe_model *model);

/* Lets the tensors decide what the config leaves open: which of two readings is meant, and where an unknown wrapper
 * keeps its text model. It looks at them only then. `store` is NULL if there are no weights. */
void moe_model_settle(moe_model *model, moe_store *store, moe_fault *fault);

#endif
