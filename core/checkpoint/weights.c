/* Finds a layer's tensors, under whichever names and layout its writer chose, and makes a view of each matrix. */
#include "checkpoint/layer.h"

#include "base/numeric.h"

#include <stdlib.h>
#include <string.h>

#define SCALE_PARTS "weight_scale|weight_scale_inv|scales"

typedef struct loader {
    const moe_model *model;
    const moe_model_layer *described;
    moe_model_layer *layer;
    moe_source blank; /* with only the store and the fault */
    moe_place place;
} loader;

/* ---- One matrix ---- */

/* Exclusion lists are loose, and often miss routers, so the tensors have the last word on whether a matrix is
 * quantized. How it is quantized only the config can say. */
static const moe_scheme *stored_scheme(const loader *load, const moe_source *source, const moe_scheme *declared)
{
    const moe_stored *codes = moe_source_codes(source);
    if (!codes)
        return declared;
    if (moe_is_float(codes->type->dtype)) {
        const moe_stored *scales = moe_source_find(source, SCALE_PARTS);
        if (scales)
            moe_stored_fault(codes, source->fault, MOE_ERROR_UNSUPPORTED,
                             "is not compressed, yet has scales in %s: simulated quantization is not supported",
                             scales->name);
        return NULL;
    }
    const moe_scheme *scheme = declared ? declared : load->model->quantization.rules.usual;
    if (!scheme)
        moe_stored_fault(codes, source->fault, MOE_ERROR_FORMAT,
                         "is quantized, but config.json's quantization_config does not say how");
    return scheme;
}

static void view_bias(const moe_source *source, bool declared, moe_matrix *matrix)
{
    const moe_stored *tensor = declared ? moe_source_require(source, "bias") : moe_source_find(source, "bias");
    const moe_array bias =
        moe_source_array(source, tensor, source->rows, 1, MOE_DTYPE_NONE, MOE_PACK_NONE, MOE_ROWS_FIRST);
    /* AutoGPTQ gives every matrix a bias of zeros. */
    if (declared)
        matrix->bias = bias;
    else if (bias.data && !moe_source_is_filled(source, tensor, 0))
        moe_stored_fault(tensor, source->fault, MOE_ERROR_FORMAT, "is not zero, but config.json gives it no bias");
}

static moe_matrix *view_matrix(const loader *load, const moe_source *source, size_t slot, bool has_bias)
{
    moe_matrix *matrix = &load->layer->matrices[slot];
    *matrix = MOE_INIT(moe_matrix, .rows = source->rows, .cols = source->cols);
    const moe_scheme *scheme = stored_scheme(load, source, load->described->schemes[slot]);
    if (scheme && scheme->refusal) {
        moe_fault_set(source->fault, MOE_ERROR_UNSUPPORTED, "%s", scheme->refusal);
    } else if (scheme) {
        matrix->format = scheme->format;
        scheme->view(source, scheme->layout, matrix);
    } else {
        moe_view_codes(source, moe_source_require(source, "weight"), MOE_DTYPE_NONE, MOE_PACK_NONE, MOE_ROWS_FIRST,
                       matrix);
        matrix->format.element = matrix->codes.type;
    }
    view_bias(source, has_bias, matrix);

    const moe_stored *transform = moe_source_find(source, "pre_quant_scale|input_rotation|svdquant_lora_a");
    if (transform)
        moe_stored_fault(transform, source->fault, MOE_ERROR_UNSUPPORTED,
                         "transforms the matrix's input, which is not supported");
    return matrix;
}

typedef struct expert_shape {
    const moe_naming *naming;
    uint32_t outer; /* the width of its input and output */
    uint32_t inner;
    bool has_bias;
} expert_shape;

static bool is_fused(const moe_naming *naming)
{
    return strcmp(naming->projections[MOE_ROLE_GATE], naming->projections[MOE_ROLE_UP]) == 0;
}

static void view_projection(const loader *load, moe_source *source, const expert_shape *shape, moe_role projection,
                            size_t slot)
{
    const bool is_down = projection == MOE_ROLE_DOWN;
    const bool is_half = !is_down && is_fused(shape->naming);
    source->rows = is_down ? shape->outer : shape->inner * (is_half ? 2 : 1);
    source->cols = is_down ? shape->inner : shape->outer;
    moe_matrix *matrix = view_matrix(load, source, slot, shape->has_bias);
    if (is_half) {
        const bool interleaved = load->model->family.flags & MOE_FAMILY_INTERLEAVED;
        matrix->rows = shape->inner;
        matrix->row_step = interleaved ? 2 : 1;
        matrix->first_row = projection == MOE_ROLE_GATE ? 0 : interleaved ? 1 : shape->inner;
    }
}

/* ---- The router, by which the block is found ---- */

static bool find_router(const loader *load, moe_source *source)
{
    const char *const modules[] = {load->model->family.router, "gate", "router"};
    for (size_t i = 0; i < MOE_COUNT_OF(modules); i++) {
        moe_name_module(&load->place, modules[i], source->module);
        if (moe_source_exists(source))
            return true;
    }
    return false;
}

/* Leaves the published names in place if there is no router under any. */
static void find_block(loader *load, moe_source *router)
{
    const moe_family *family = &load->model->family;
    /* transformers 5 saves Kimi K2.5's layers as "blocks". */
    const char *const prefixes[] = {family->prefixes[0],
                                    "model.layers.",
                                    "model.language_model.layers.",
                                    "language_model.model.layers.",
                                    "language_model.model.blocks.",
                                    "language_model.layers.",
                                    "layers."};
    for (size_t i = 0; i < MOE_COUNT_OF(prefixes) * 2; i++) {
        load->place = (moe_place){family, prefixes[i / 2], load->layer->index, family->blocks[i % 2]};
        if (find_router(load, router))
            return;
    }
    load->place = (moe_place){family, family->prefixes[0], load->layer->index, family->blocks[0]};
    moe_name_module(&load->place, family->router, router->module);
}

static void view_choice_bias(const loader *load)
{
    static const char *const names[] = {"gate.e_score_correction_bias", "e_score_correction_bias",
                                        "moe_statics.e_score_correction_bias",
                                        "gate.moe_statics.e_score_correction_bias"};
    moe_source source = load->blank;
    source.rows = 1;
    source.cols = load->layer->architecture.config.num_experts;
    /* The search ends on the most common name, which is then reported as missing. */
    for (size_t i = MOE_COUNT_OF(names); i-- > 0;) {
        moe_name_module(&load->place, names[i], source.module);
        if (moe_store_has(source.store, source.module))
            break;
    }
    moe_matrix *matrix = &load->layer->matrices[MOE_ROLE_CHOICE_BIAS];
    *matrix = MOE_INIT(moe_matrix, .rows = source.rows, .cols = source.cols);
    moe_view_codes(&source, moe_store_require(source.store, source.module, source.fault), MOE_DTYPE_NONE, MOE_PACK_NONE,
                   MOE_ROWS_FIRST, matrix);
    matrix->format.element = matrix->codes.type;
}

static void view_router(loader *load)
{
    const moe_architecture *parts = &load->layer->architecture;
    moe_source source = load->blank;
    find_block(load, &source);
    source.rows = parts->config.num_experts;
    source.cols = parts->config.hidden_size;
    moe_source_require(&source, "weight|weight_packed|qweight");
    view_matrix(load, &source, MOE_ROLE_ROUTER, parts->router.flags & MOE_ROUTER_LOGIT_BIAS);
    if (parts->router.flags & MOE_ROUTER_CHOICE_BIAS)
        view_choice_bias(load);
}

/* ---- Experts ---- */

static moe_source expert_source(const loader *load, const moe_naming *naming, moe_role role, uint32_t expert)
{
    moe_source source = load->blank;
    moe_name_expert(&load->place, naming, role, expert, source.module);
    source.stack = naming->stack ? load->layer->architecture.config.num_experts : 0;
    source.expert = expert;
    return source;
}

static bool suits(const loader *load, const moe_naming *naming)
{
    return !is_fused(naming) || moe_first_projection(&load->layer->architecture) == MOE_ROLE_GATE;
}

/* Two experts are tried, so that one missing tensor is reported under its right name. */
static const moe_naming *find_expert_naming(const loader *load)
{
    const uint32_t experts[] = {0, load->layer->architecture.config.num_experts - 1};
    for (size_t i = 0; i < MOE_NUM_NAMINGS * MOE_COUNT_OF(experts); i++) {
        const moe_naming *naming = &moe_namings[i / 2];
        const moe_source source = expert_source(load, naming, MOE_ROLE_UP, experts[i % 2]);
        if (suits(load, naming) && moe_source_exists(&source))
            return naming;
    }
    return &moe_namings[load->model->family.naming];
}

static bool has_rows(const moe_source *stack, uint32_t rows)
{
    const moe_stored *codes = moe_source_codes(stack);
    return codes && codes->rank == 3 && codes->shape[1] == rows;
}

/* Qwen3-VL's stacks exist both ways round. Either matrix may be square, but never both. */
static bool stacks_are_transposed(const loader *load, const expert_shape *shape)
{
    if (!shape->naming->stack || !is_fused(shape->naming) || !(load->model->family.flags & MOE_FAMILY_TRANSPOSED))
        return false;
    const moe_source up = expert_source(load, shape->naming, MOE_ROLE_UP, 0);
    const moe_source down = expert_source(load, shape->naming, MOE_ROLE_DOWN, 0);
    return !has_rows(&up, 2 * shape->inner) || !has_rows(&down, shape->outer);
}

static void view_experts(const loader *load)
{
    moe_architecture *parts = &load->layer->architecture;
    expert_shape shape = {find_expert_naming(load), parts->latent.size ? parts->latent.size : parts->config.hidden_size,
                          parts->config.intermediate_size, parts->config.flags & MOE_LAYER_BIAS};
    if (shape.has_bias && (load->model->family.flags & MOE_FAMILY_OPTIONAL_BIAS)) {
        const moe_source first = expert_source(load, shape.naming, MOE_ROLE_UP, 0);
        shape.has_bias = moe_source_find(&first, "bias") != NULL;
        parts->config.flags &= shape.has_bias ? ~0U : ~(uint32_t)MOE_LAYER_BIAS;
    }
    const bool transposed = stacks_are_transposed(load, &shape);
    for (uint32_t expert = 0; expert < parts->config.num_experts && !load->blank.fault->status; expert++) {
        for (moe_role role = moe_first_projection(parts); role <= MOE_ROLE_DOWN; role++) {
            moe_source source = expert_source(load, shape.naming, role, expert);
            source.transposed = transposed;
            view_projection(load, &source, &shape, role, moe_slot(role, expert));
        }
    }
}

static void view_module(const loader *load, moe_role role, uint32_t rows, uint32_t cols, bool has_bias)
{
    moe_source source = load->blank;
    moe_name_module(&load->place, moe_module_of(&load->model->family, role), source.module);
    source.rows = rows;
    source.cols = cols;
    view_matrix(load, &source, role, has_bias);
}

/* NULL if there is no shared expert in the files. `source` is left on its up projection. */
static const moe_naming *find_shared_naming(const loader *load, moe_source *source)
{
    for (size_t i = 0; i < MOE_NUM_NAMINGS; i++) {
        moe_name_shared(&load->place, &moe_namings[i], MOE_ROLE_UP, source->module);
        if (suits(load, &moe_namings[i]) && moe_source_exists(source))
            return &moe_namings[i];
    }
    return NULL;
}

static void view_shared(const loader *load)
{
    const moe_architecture *parts = &load->layer->architecture;
    moe_source source = load->blank;
    const moe_naming *naming = find_shared_naming(load, &source);
    if (!parts->shared.intermediate_size) {
        /* transformers writes empty tensors for a shared expert of no width. */
        const moe_stored *stray = naming ? moe_source_codes(&source) : NULL;
        if (stray && stray->bytes)
            moe_stored_fault(stray, source.fault, MOE_ERROR_FORMAT, "is there, but config.json has no shared expert");
        return;
    }
    const expert_shape shape = {naming ? naming : moe_shared_naming(&load->model->family), parts->config.hidden_size,
                                parts->shared.intermediate_size, parts->shared.flags & MOE_SHARED_BIAS};
    for (moe_role role = moe_first_projection(parts); role <= MOE_ROLE_DOWN; role++) {
        moe_name_shared(&load->place, shape.naming, role, source.module);
        view_projection(load, &source, &shape, role, MOE_ROLE_SHARED_GATE + role);
    }
    if (parts->shared.flags & MOE_SHARED_GATED)
        view_module(load, MOE_ROLE_SHARED_WEIGHT, 1, shape.outer, false);
}

moe_model_layer *moe_model_layer_load(const moe_model *model, const moe_model_layer *described, moe_store *store,
                                      moe_fault *fault)
{
    moe_model_layer *layer = moe_allocated(fault, calloc(1, sizeof *layer));
    if (!layer)
        return NULL;
    const moe_architecture *parts = &described->architecture;
    layer->index = described->index;
    layer->architecture = *parts;
    layer->matrices = moe_allocated(fault, calloc(moe_num_slots(parts), sizeof *layer->matrices));
    if (layer->matrices) {
        loader load = {
            .model = model, .described = described, .layer = layer, .blank = {.store = store, .fault = fault}};
        view_router(&load);
        view_experts(&load);
        if (model->family.shared)
            view_shared(&load);
        if (parts->latent.size) {
            const bool has_bias = parts->latent.flags & MOE_LATENT_BIAS;
            view_module(&load, MOE_ROLE_LATENT_IN, parts->latent.size, parts->config.hidden_size, has_bias);
            view_module(&load, MOE_ROLE_LATENT_OUT, parts->config.hidden_size, parts->latent.size, has_bias);
        }
        moe_model_layer_finish(layer, model->dtype, fault);
    }
    if (!fault->status)
        return layer;
    moe_model_layer_free(layer);
    return NULL;
}
