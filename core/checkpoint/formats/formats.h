/* The formats, a file each. A reader adds schemes and rules. */
#ifndef MOE_CHECKPOINT_FORMATS_FORMATS_H
#define MOE_CHECKPOINT_FORMATS_FORMATS_H

#include "checkpoint/formats/common.h"

void moe_read_auto_round(moe_rules *rules, const moe_declaration *declared);
void moe_read_awq(moe_rules *rules, const moe_declaration *declared);
void moe_read_compressed_tensors(moe_rules *rules, const moe_declaration *declared);
void moe_read_fp8(moe_rules *rules, const moe_declaration *declared);
void moe_read_gptq(moe_rules *rules, const moe_declaration *declared);
void moe_read_modelopt(moe_rules *rules, const moe_declaration *declared);
void moe_read_mxfp4(moe_rules *rules, const moe_declaration *declared);
void moe_read_quark(moe_rules *rules, const moe_declaration *declared);
void moe_read_w8a8(moe_rules *rules, const moe_declaration *declared);

/* ---- What one format lends to another ---- */

/* Adds ModelOpt's rules for the modules that it quantized again, in a model whose others keep the scheme `rest`. */
void moe_add_modelopt_overlay(moe_rules *rules, const moe_declaration *declared, const moe_scheme *rest);

/* Excludes the modules that AutoAWQ would, given this modules_to_not_convert. */
void moe_exclude_as_awq(moe_rules *rules, moe_json list);

/* Adds GPTQModel's `dynamic` overrides, and sets the model's own scheme. `read` gets a module's overrides, with the
 * declaration as its context. */
void moe_add_dynamic_rules(moe_rules *rules, const moe_declaration *declared, moe_scheme_reader *read);

/* Adds optimum's modules_in_block_to_quantize, which turns the model's scheme into an exception. */
void moe_add_listed_modules(moe_rules *rules, moe_json config);

/* The layouts that AutoRound borrows. */
enum {
    MOE_GPTQ_V1 = 1 << 0,       /* zero points are stored less one */
    MOE_GPTQ_DISPUTED = 1 << 1, /* one key says that they are, and another that they are not */
    MOE_GPTQ_PLANES = 1 << 2    /* fields of 3, 5 or 6 bits lie in planes */
};
void moe_view_gptq(const moe_module *module, uint32_t layout, moe_matrix *matrix);
void moe_view_awq(const moe_module *module, uint32_t layout, moe_matrix *matrix);

#endif
