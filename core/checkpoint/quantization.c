#include "checkpoint/quantization.h"

#include "base/numeric.h"
#include "checkpoint/formats/formats.h"
#include "checkpoint/json_text.h"

#include <stdlib.h>
#include <string.h>

typedef struct method {
    const char *name;
    const char *spellings;
    const char *side_file; /* where its producer also writes the config; may be NULL */
    void (*read)(moe_rules *rules, const moe_declaration *declared);
} method;

/* With no quantization_config, the first side file that exists counts. */
static const method methods[] = {
    {"compressed-tensors", "compressed-tensors|compressed_tensors", NULL, moe_read_compressed_tensors},
    {"modelopt", "modelopt|modelopt_fp4|modelopt_fp8|modelopt_mxfp8|modelopt_int8|modelopt_mixed",
     "hf_quant_config.json", moe_read_modelopt},
    {"gptq", "gptq|auto_gptq|gptq_marlin", "quantize_config.json", moe_read_gptq},
    {"awq", "awq|auto_awq|awq_marlin", "quant_config.json", moe_read_awq},
    {"auto-round", "auto-round|auto_round|intel/auto-round|inc", "quantization_config.json", moe_read_auto_round},
    {"fp8", "fp8|deepseek_v4_fp8", "hf_quant_config.json", moe_read_fp8},
    {"mxfp8", "mxfp8", "hf_quant_config.json", moe_read_fp8},
    {"mxfp4", "mxfp4|gpt_oss_mxfp4", NULL, moe_read_mxfp4},
    {"w8a8_fp8", "w8a8_fp8", NULL, moe_read_w8a8},
    {"fbgemm_fp8", "fbgemm_fp8", NULL, moe_read_w8a8},
    {"w8a8_int8", "w8a8_int8", NULL, moe_read_w8a8},
    {"blockwise_int8", "blockwise_int8", NULL, moe_read_w8a8},
    {"quark", "quark", NULL, moe_read_quark},
};

/* The method that a config names, or else `implied`. */
static const method *find_method(moe_json config, const method *implied)
{
    const moe_json name = moe_json_get(config, "quant_method|method");
    if (!name.value && moe_json_get(config, "quant_algo").value)
        return &methods[1];
    if (!name.value && implied)
        return implied;
    moe_error cause = {"this method is not supported (supported:"};
    for (size_t i = 0; i < MOE_COUNT_OF(methods); i++) {
        if (moe_json_is(name, methods[i].spellings))
            return &methods[i];
        moe_append(&cause, " %s%s", methods[i].name, i + 1 < MOE_COUNT_OF(methods) ? "," : ")");
    }
    moe_json_refuse(moe_json_required(name), cause.message);
    return NULL;
}

/* The side file of `known`, or if that is NULL of any method. The caller frees the path. */
static const method *find_side_file(const method *known, const char *folder, char **path, moe_fault *fault)
{
    for (size_t i = 0; i < MOE_COUNT_OF(methods); i++) {
        if (!methods[i].side_file || (known && known != &methods[i]))
            continue;
        *path = moe_join_path(folder, methods[i].side_file, fault);
        if (moe_path_exists(*path))
            return &methods[i];
        free(*path);
        *path = NULL;
    }
    return NULL;
}

/* Older GPTQ tools wrote keys such as checkpoint_format only to their own file. */
static void fill_in(moe_json config, moe_json side)
{
    for (moe_json_member member = {0}; moe_json_next(side, &member);)
        if (!json_object_object_get(config.value, member.key))
            moe_json_add(config, &member);
}

void moe_quantization_read(moe_quantization *quantization, moe_json declared, const char *folder, moe_dtype dtype,
                           moe_dtype expert_type)
{
    moe_fault *fault = declared.fault;
    const bool is_declared = moe_json_is_set(declared);
    const bool is_named = is_declared && moe_json_get(declared, "quant_method|method|quant_algo").value;
    const method *chosen = is_named ? find_method(declared, NULL) : NULL;
    char *side_path = NULL;
    const method *implied = fault->status ? NULL : find_side_file(chosen, folder, &side_path, fault);
    const moe_json side = implied ? moe_json_read(side_path, fault) : (moe_json){.fault = fault};
    if (!chosen && (implied || is_declared))
        chosen = find_method(implied ? side : declared, implied);

    if (chosen && !fault->status) {
        const bool side_first = implied && (!is_declared || chosen->read == moe_read_modelopt);
        /* Beside FP8, the side file is ModelOpt's, with keys of its own. */
        if (implied && !side_first && chosen->read != moe_read_fp8)
            fill_in(declared, side);
        const moe_json none = {.fault = fault};
        const moe_declaration declaration = {side_first ? side : declared,
                                             !side_first   ? side
                                             : is_declared ? declared
                                                           : none,
                                             dtype, expert_type};
        quantization->method = chosen->name;
        quantization->file = moe_allocated(fault, strdup(declaration.config.file));
        chosen->read(&quantization->rules, &declaration);
    }
    if (!fault->status)
        moe_rules_seal(&quantization->rules, fault);
    json_object_put(side.value);
    free(side_path);
}

void moe_quantization_free(moe_quantization *quantization)
{
    moe_rules_free(&quantization->rules);
    free(quantization->file);
}
