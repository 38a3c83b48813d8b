/* Makes a view of each matrix of a layer, in whichever layout its writer chose. */
#ifndef MOE_CHECKPOINT_WEIGHTS_H
#define MOE_CHECKPOINT_WEIGHTS_H

#include "checkpoint/layer.h"

/* A new layer that has views of the tensors, and the formats that those turn out to have. NULL with a fault. */
moe_model_layer *moe_model_layer_load(const moe_model *model, const moe_model_layer *described, moe_store *store,
                                      moe_fault *fault);

#endif
