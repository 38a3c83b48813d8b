#include "checkpoint/model.h"

#include "checkpoint/json_text.h"
#include "checkpoint/search.h"
#include "checkpoint/weights.h"
#include "checkpoint/wrappers.h"

#include <ctype.h>
#include <string.h>

static moe_dtype read_dtype(moe_json name)
{
    moe_json_expect(name, "bfloat16|float16|float32|bf16|fp16|half|fp32|float|auto|torch.bfloat16|torch.float16|"
                          "torch.float32");
    if (moe_json_is(name, "float16|fp16|half|torch.float16"))
        return MOE_F16;
    return moe_json_is(name, "float32|fp32|float|torch.float32") ? MOE_F32 : MOE_BF16;
}

/* A wrapper's name comes from the file, so it counts only if it looks like a name. */
static void read_type(const moe_text_model *text, moe_model *model)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    const char *name = moe_json_text(moe_outermost(text, "model_type"), "");
    size_t length = strspn(name, letters);
    if (length == 0 || name[length] || length >= sizeof model->type) {
        name = text->family.model_types;
        length = strcspn(name, "|");
    }
    for (size_t i = 0; i < length; i++)
        model->type[i] = (char)tolower((unsigned char)name[i]);
}

/* DeepSeek V4 has this key beside its quantization_config. */
static moe_dtype read_expert_type(const moe_text_model *text)
{
    const moe_json name = moe_outermost(text, "expert_dtype");
    if (!(text->family.flags & MOE_FAMILY_FP4_EXPERTS))
        return MOE_DTYPE_NONE;
    moe_json_expect(name, "fp4|fp8");
    return moe_json_is(name, "fp8") ? MOE_FP8_E4M3 : MOE_FP4_E2M1;
}

void moe_model_read(moe_model *model, moe_json root, const char *folder)
{
    moe_text_model text;
    moe_find_text_model(root, &text);
    if (root.fault->status)
        return;
    model->family = text.family;
    model->has_unknown_wrapper = text.has_unknown_wrapper;
    read_type(&text, model);
    const char *listed = model->family.fields;
    model->fields.listed = moe_json_read_text(listed, strlen(listed), "the table of families", root.fault).value;
    model->fields.config = text.path[text.depth - 1];
    model->fields.root = root;
    model->fields.config.fault = model->fields.root.fault = NULL;
    model->dtype = read_dtype(moe_innermost(&text, "dtype|torch_dtype"));
    moe_json_forbid(moe_json_get(root, "quantization"), "MLX's formats");
    moe_quantization_read(&model->quantization, moe_outermost(&text, "quantization_config|compression_config"), folder,
                          model->dtype, read_expert_type(&text));
}

void moe_model_free(moe_model *model)
{
    moe_quantization_free(&model->quantization);
    json_object_put(model->fields.listed);
}

/* ---- What only the tensors can settle ---- */

static moe_fields fields_as(const moe_model *model, moe_reading reading, moe_fault *fault)
{
    moe_fields fields = model->fields;
    fields.reading = reading;
    fields.config.fault = fields.root.fault = fault;
    return fields;
}

static moe_status outline_as(const moe_model *model, moe_reading reading, moe_outline *outline)
{
    moe_fault trial = {0};
    const moe_fields fields = fields_as(model, reading, &trial);
    moe_read_outline(&model->family, &fields, outline);
    return trial.status;
}

static moe_status architecture_as(const moe_model *model, moe_reading reading, uint32_t layer, moe_architecture *parts)
{
    moe_fault trial = {0};
    const moe_fields fields = fields_as(model, reading, &trial);
    moe_read_architecture(&model->family, &fields, layer, parts);
    return trial.status;
}

/* The first MoE layer that the readings describe differently, or num_layers. */
static uint32_t first_disputed_layer(const moe_model *model, const moe_outline *outline)
{
    for (uint32_t layer = 0; layer < outline->num_layers; layer++) {
        moe_architecture one;
        moe_architecture other;
        if (!outline->is_moe[layer])
            continue;
        const moe_status status = architecture_as(model, MOE_AS_TRANSFORMERS, layer, &one);
        if (status != architecture_as(model, MOE_AS_WRITTEN, layer, &other) ||
            (status == MOE_OK && memcmp(&one, &other, sizeof one) != 0))
            return layer;
    }
    return outline->num_layers;
}

static void check_routers(const moe_model *model, const moe_outline *outline, const moe_store *store, moe_fault *trial)
{
    for (uint32_t layer = 0; layer < outline->num_layers; layer++) {
        moe_place place;
        if ((moe_search_router(store, &model->family, layer, &place, trial).tensor != NULL) != outline->is_moe[layer])
            moe_fault_set(trial, MOE_ERROR_FORMAT, "the tensors have other MoE layers");
    }
}

static void check_tensors(const moe_model *model, uint32_t layer, moe_store *store, moe_fault *trial)
{
    moe_model_layer *described = moe_model_layer_describe(model, layer, trial);
    if (described)
        moe_model_layer_free(moe_model_layer_load(model, described, store, trial));
    moe_model_layer_free(described);
}

/* Whether the names could be read. */
static bool read_names(moe_store *store, moe_fault *fault)
{
    moe_fault trial = {0};
    if (store)
        moe_store_read_names(store, &trial);
    if (trial.status == MOE_ERROR_MEMORY)
        moe_allocated(fault, NULL);
    return store && !trial.status;
}

/* transformers' reading counts, unless it could not load these tensors. */
static void choose_reading(moe_model *model, moe_store *store, moe_fault *fault)
{
    moe_outline theirs;
    moe_outline written;
    const bool is_written_valid = outline_as(model, MOE_AS_WRITTEN, &written) == MOE_OK;
    model->fields.reading = outline_as(model, MOE_AS_TRANSFORMERS, &theirs) ? MOE_AS_WRITTEN : MOE_AS_TRANSFORMERS;
    if (!is_written_valid || model->fields.reading == MOE_AS_WRITTEN)
        return;
    const bool same_outline = memcmp(&theirs, &written, sizeof theirs) == 0;
    const uint32_t layer = first_disputed_layer(model, &theirs);
    if (same_outline && layer == theirs.num_layers)
        return;

    moe_fault trial = {.status = read_names(store, fault) ? MOE_OK : MOE_ERROR_IO};
    if (!trial.status && !same_outline)
        check_routers(model, &theirs, store, &trial);
    if (!trial.status && layer < theirs.num_layers)
        check_tensors(model, layer, store, &trial);
    if (trial.status == MOE_ERROR_MEMORY)
        moe_allocated(fault, NULL);
    if (trial.status == MOE_ERROR_FORMAT || trial.status == MOE_ERROR_IO)
        model->fields.reading = MOE_AS_WRITTEN;
    model->is_unsettled = model->is_unsettled || trial.status == MOE_ERROR_IO;
}

/* A quantizer's rules use the tensors' own prefix. */
static void find_prefix(moe_model *model, moe_store *store, moe_fault *fault)
{
    model->is_unsettled = !read_names(store, fault);
    for (uint32_t layer = 0; layer < MOE_MAX_LAYERS && !model->is_unsettled; layer++) {
        moe_place place;
        if (moe_search_router(store, &model->family, layer, &place, fault).tensor) {
            model->family.prefixes[0] = memcpy(model->prefix, place.prefix, sizeof place.prefix);
            return;
        }
    }
}

void moe_model_settle(moe_model *model, moe_store *store, moe_fault *fault)
{
    if (model->has_unknown_wrapper)
        find_prefix(model, store, fault);
    if (!fault->status)
        choose_reading(model, store, fault);
    const moe_fields fields = fields_as(model, model->fields.reading, fault);
    if (!fault->status)
        moe_read_outline(&model->family, &fields, &model->outline);
}
