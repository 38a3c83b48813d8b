/* What the readers of formats have in common. */
#ifndef MOE_CHECKPOINT_FORMATS_COMMON_H
#define MOE_CHECKPOINT_FORMATS_COMMON_H

#include "checkpoint/rules.h"

/* What a model's files say of its quantization. */
typedef struct moe_declaration {
    moe_json config;
    moe_json other;        /* the same from another file, which may disagree; absent if there is none */
    moe_dtype dtype;       /* the model's, which some formats use for their scales */
    moe_dtype expert_type; /* what the rest of config.json says of an FP8 model's routed experts; 0 if nothing */
} moe_declaration;

/* Sets the rival scheme, if `json` is there and makes sense. */
void moe_add_rival(moe_rules *rules, moe_json json, moe_scheme_reader *read, const void *context);

extern const moe_format moe_fp8_by_tensor;

/* A setting of one module: its own, or else the model's. */
moe_json moe_setting(moe_json overrides, moe_json model, const char *key);

/* Widths that no element has are refused. */
moe_dtype moe_read_integer_bits(moe_json bits);

/* A required group size, where -1 is a whole row. */
uint32_t moe_read_group_size(moe_json size);

/* A block as [rows, cols] or "ROWSxCOLS". */
void moe_read_block(moe_json block, uint32_t *rows, uint32_t *cols);

/* Declares that the input is quantized by token, in the weights' element and groups of columns. */
void moe_input_like_weights(moe_format *format, moe_dtype scale_type);

/* Declares the input to be quantized as the weights of `input` would be. A moe_format cannot declare an input with zero
 * points, or with stored scales for each block: such an input stays as it is, which is the more precise computation. */
void moe_input_from(moe_format *format, const moe_format *input, bool is_static);

/* Excludes the modules that transformers would, given this modules_to_not_convert. */
void moe_exclude_as_transformers(moe_rules *rules, moe_json list);

#endif
