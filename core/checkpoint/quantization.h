/* A model's quantization: where it is declared, and which format reads it. */
#ifndef MOE_CHECKPOINT_QUANTIZATION_H
#define MOE_CHECKPOINT_QUANTIZATION_H

#include "checkpoint/rules.h"

typedef struct moe_quantization {
    const char *method; /* static; NULL if nothing is quantized */
    char *file;         /* the file that declares it */
    moe_rules rules;
} moe_quantization;

/* `declared` is config.json's quantization_config, which may be absent: some producers write only a file beside it.
 * The two types are as in moe_declaration. */
void moe_quantization_read(moe_quantization *quantization, moe_json declared, const char *folder, moe_dtype dtype,
                           moe_dtype expert_type);
void moe_quantization_free(moe_quantization *quantization);

#endif
