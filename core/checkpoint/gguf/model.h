/* The MoE layers of a GGUF model. Its keys and tensors mean what they mean to llama.cpp. */
#ifndef MOE_CHECKPOINT_GGUF_MODEL_H
#define MOE_CHECKPOINT_GGUF_MODEL_H

#include "checkpoint/gguf/file.h"
#include "checkpoint/layer.h"

/* Fills in the type, the outline, the dtype and the method of a model that arrives all zero. */
void moe_gguf_read_model(const moe_gguf *gguf, moe_model *model, moe_fault *fault);

/* With its matrices. NULL with a fault. */
moe_model_layer *moe_gguf_read_layer(const moe_gguf *gguf, const moe_model *model, uint32_t index, moe_fault *fault);

#endif
