/* A model's quantization: where it is declared, and the reader of each quant_method. */
#ifndef MOE_CHECKPOINT_QUANTIZATION_H
#define MOE_CHECKPOINT_QUANTIZATION_H

#include "checkpoint/rules.h"

typedef struct moe_quantization {
    const char *method; /* static; NULL if nothing is quantized */
    char *file;         /* the file that declares it */
    moe_dtype dtype;    /* the model's, which some formats use for their scales */
    moe_rules rules;
} moe_quantization;

/* `declared` is config.json's quantization_config, which may be absent: some producers write only a file beside it. */
void moe_quantization_read(moe_quantization *quantization, moe_json declared, const char *folder, moe_dtype dtype);
void moe_quantization_free(moe_quantization *quantization);

/* ---- The formats, a file each. They add schemes and rules. ---- */

void moe_read_auto_round(moe_quantization *quantization, moe_json config);
void moe_read_awq(moe_quantization *quantization, moe_json config);
void moe_read_compressed_tensors(moe_quantization *quantization, moe_json config);
void moe_read_fp8(moe_quantization *quantization, moe_json config);
void moe_read_gptq(moe_quantization *quantization, moe_json config);
void moe_read_modelopt(moe_quantization *quantization, moe_json config);
void moe_read_mxfp4(moe_quantization *quantization, moe_json config);
void moe_read_quark(moe_quantization *quantization, moe_json config);

/* ---- What formats have in common ---- */

extern const moe_format moe_fp8_by_tensor;

/* A setting of one module: its own, or else the model's. */
moe_json moe_setting(moe_json overrides, moe_json model, const char *key);

/* MOE_INT4 or MOE_INT8; other widths are refused. */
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

/* The same, as AutoAWQ reads that list. */
void moe_exclude_as_awq(moe_rules *rules, moe_json list);

/* Adds GPTQModel's `dynamic` overrides, and sets the model's own scheme. `read` gets a module's overrides, with the
 * model's moe_json as its context. */
void moe_add_dynamic_rules(moe_rules *rules, moe_json config, moe_scheme_reader *read);

/* Adds optimum's modules_in_block_to_quantize, which turns the model's scheme into an exception. */
void moe_add_listed_modules(moe_rules *rules, moe_json config);

/* The layouts that AutoRound borrows. */
enum {
    MOE_GPTQ_V1 = 1 << 0 /* zero points are stored less one */
};
void moe_view_gptq(const moe_source *source, uint32_t layout, moe_matrix *matrix);
void moe_view_awq(const moe_source *source, uint32_t layout, moe_matrix *matrix);

#endif
