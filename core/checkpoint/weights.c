#include "checkpoint/weights.h"

#include "base/numeric.h"
#include "checkpoint/search.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct loader {
    const moe_model *model;
    const moe_model_layer *described;
    moe_model_layer *layer;
    moe_module blank; /* with only the store and the fault */
    moe_place place;
    moe_found_module *found; /* by moe_matrix_index */
} loader;

/* ---- One matrix ---- */

/* Exclusion lists are loose, and often miss routers, so the tensors have the last word on whether a matrix is
 * quantized. How it is quantized only the config can say. */
static const moe_scheme *stored_scheme(const loader *load, const moe_module *module, const moe_scheme *declared)
{
    const moe_file_tensor *codes = moe_module_codes(module);
    if (!codes)
        return declared;
    if (moe_is_float(codes->type->dtype)) {
        const moe_file_tensor *scales = moe_module_find(module, MOE_SCALE_PARTS "|scales");
        if (scales)
            moe_tensor_fault(codes, module->fault, MOE_ERROR_UNSUPPORTED,
                             "is not compressed, yet has scales in %s: simulated quantization is not supported",
                             scales->name);
        return NULL;
    }
    const moe_scheme *scheme = declared ? declared : load->model->quantization.rules.usual;
    if (!scheme)
        moe_tensor_fault(codes, module->fault, MOE_ERROR_FORMAT,
                         "is quantized, but config.json's quantization_config does not say how");
    return scheme;
}

static void view_bias(const moe_module *module, bool declared, moe_matrix *matrix)
{
    const moe_file_tensor *tensor = declared ? moe_module_require(module, "bias") : moe_module_find(module, "bias");
    const moe_array bias =
        moe_module_array(module, tensor, module->rows, 1, MOE_DTYPE_NONE, MOE_PACK_NONE, MOE_ROWS_FIRST);
    /* AutoGPTQ gives every matrix a bias of zeros. */
    if (declared)
        matrix->bias = bias;
    else if (bias.data && !moe_module_is_filled(module, tensor, 0))
        moe_tensor_fault(tensor, module->fault, MOE_ERROR_FORMAT, "is not zero, but config.json gives it no bias");
}

static void view_as(const moe_scheme *scheme, const moe_module *module, moe_matrix *matrix)
{
    *matrix = MOE_INIT(moe_matrix, .rows = module->rows, .cols = module->cols);
    if (scheme && scheme->refusal) {
        moe_fault_set(module->fault, MOE_ERROR_UNSUPPORTED, "%s", scheme->refusal);
    } else if (scheme) {
        matrix->format = scheme->format;
        scheme->view(module, scheme->layout, matrix);
    } else {
        moe_view_codes(module, moe_module_require(module, "weight"), MOE_DTYPE_NONE, MOE_PACK_NONE, MOE_ROWS_FIRST,
                       matrix);
        matrix->format.element = matrix->codes.type;
    }
}

static moe_status try_scheme(const moe_scheme *scheme, moe_module module, moe_matrix *matrix)
{
    module.fault = &(moe_fault){0};
    view_as(scheme, &module, matrix);
    return module.fault->status;
}

static moe_matrix *view_matrix(const loader *load, const moe_module *module, size_t index, bool has_bias)
{
    moe_matrix *matrix = &load->layer->matrices[index];
    const moe_scheme *scheme = stored_scheme(load, module, load->described->schemes[index]);
    const moe_scheme *rival = load->model->quantization.rules.rival;
    if (scheme && rival && try_scheme(scheme, *module, matrix) == MOE_ERROR_FORMAT &&
        try_scheme(rival, *module, matrix) == MOE_OK)
        scheme = rival;
    view_as(scheme, module, matrix);
    if (index != MOE_ROLE_ROUTER || !(load->model->family.flags & MOE_FAMILY_GATE_BIAS_CHOOSES))
        view_bias(module, has_bias, matrix);
    const moe_file_tensor *codes = moe_module_codes(module);
    load->layer->files[index] = codes ? codes->file : NULL;

    const moe_file_tensor *transform =
        moe_module_find(module, "pre_quant_scale|input_quantizer._pre_quant_scale|input_rotation|svdquant_lora_a");
    if (transform)
        moe_tensor_fault(transform, module->fault, MOE_ERROR_UNSUPPORTED,
                         "transforms the matrix's input, which is not supported");
    return matrix;
}

typedef struct expert_shape {
    uint32_t outer; /* the width of its input and output */
    uint32_t inner;
    bool has_bias;
} expert_shape;

static void view_projection(const loader *load, moe_module *module, const expert_shape *shape, moe_role projection,
                            size_t index)
{
    const bool is_down = projection == MOE_ROLE_DOWN;
    module->is_fused = load->found[index].is_fused;
    module->is_up = projection == MOE_ROLE_UP;
    module->rows = is_down ? shape->outer : shape->inner * (module->is_fused ? 2 : 1);
    module->cols = is_down ? shape->inner : shape->outer;
    moe_matrix *matrix = view_matrix(load, module, index, shape->has_bias);
    if (module->is_fused) {
        const bool interleaved = load->model->family.flags & MOE_FAMILY_INTERLEAVED ||
                                 (load->model->family.naming == MOE_NAMING_INKLING && strstr(module->name, "w13"));
        matrix->rows = shape->inner;
        matrix->row_step = interleaved ? 2 : 1;
        matrix->first_row = projection == MOE_ROLE_GATE ? 0 : interleaved ? 1 : shape->inner;
    }
}

/* ---- The roles that have one matrix ---- */

/* One that was not found gets its published name, under which it is then reported as missing. */
static moe_module single_module(const loader *load, moe_role role)
{
    moe_module module = load->blank;
    const moe_found_module *found = &load->found[role];
    if (found->tensor)
        memcpy(module.name, found->tensor, found->length);
    else
        moe_name_single(&load->place, role, module.name);
    return module;
}

static void view_single(const loader *load, moe_role role, uint32_t rows, uint32_t cols, bool has_bias)
{
    moe_module module = single_module(load, role);
    module.rows = rows;
    module.cols = cols;
    moe_module_require(&module, "weight|weight_packed|qweight");
    view_matrix(load, &module, role, has_bias);
}

static moe_module named_module(const loader *load, const char *name, uint32_t rows, uint32_t cols)
{
    moe_module module = load->blank;
    module.rows = rows;
    module.cols = cols;
    moe_name_module(&load->place, name, module.name);
    return module;
}

/* A tensor that is no module's weight. A `type` of MOE_DTYPE_NONE takes f32, f16 or bf16. */
static void view_tensor(const loader *load, moe_role role, const moe_module *module, moe_dtype type)
{
    const moe_file_tensor *tensor = moe_store_require(module->store, module->name, module->fault);
    moe_matrix *matrix = &load->layer->matrices[role];
    *matrix = MOE_INIT(moe_matrix, .rows = module->rows, .cols = module->cols);
    if (type == MOE_INT64 && tensor && tensor->type->dtype == MOE_INT32)
        type = MOE_INT32;
    moe_view_codes(module, tensor, type, MOE_PACK_NONE, MOE_ROWS_FIRST, matrix);
    matrix->format.element = type == MOE_DTYPE_NONE ? matrix->codes.type : MOE_DTYPE_NONE;
    load->layer->files[role] = tensor ? tensor->file : NULL;
}

static void view_vector(const loader *load, moe_role role, const char *name, uint32_t length)
{
    const moe_module module = named_module(load, name, 1, length);
    view_tensor(load, role, &module, MOE_DTYPE_NONE);
}

/* A vector that belongs to the block, and that some publishers put in the layer. */
static void view_vector_near(const loader *load, moe_role role, const char *name, uint32_t length)
{
    loader beside = *load;
    beside.place.block = "";
    const moe_module module = named_module(&beside, name, 1, length);
    view_vector(moe_store_has(module.store, module.name) ? &beside : load, role, name, length);
}

/* If there is none, it is the family's usual name, which is then reported as missing. */
static const char *choice_bias_name(const loader *load)
{
    static const char *const names[] = {"gate.e_score_correction_bias",
                                        "e_score_correction_bias",
                                        "experts.e_score_correction_bias",
                                        "moe_statics.e_score_correction_bias",
                                        "gate.moe_statics.e_score_correction_bias",
                                        "expert_bias",
                                        "gate.expert_bias",
                                        "router_bias",
                                        "router.e_score_correction_bias"};
    for (size_t i = MOE_COUNT_OF(names); i-- > 0;) {
        const moe_module module = named_module(load, names[i], 0, 0);
        if (moe_store_has(module.store, module.name))
            return names[i];
    }
    if (load->layer->architecture.router.flags & MOE_ROUTER_CHOOSE_BY_LOGIT)
        return "moe.router.expert_bias";
    return load->model->family.flags & MOE_FAMILY_GATE_BIAS_CHOOSES ? "gate.bias" : names[0];
}

/* Inkling stores a choice bias for its routed experts alone, and one scale for all. */
static void view_fixed_experts(const loader *load)
{
    static const float unbeatable = 1e30F;
    moe_model_layer *layer = load->layer;
    const uint32_t experts = layer->architecture.config.num_experts, routed = moe_first_fixed(&layer->architecture);
    moe_matrix *bias = &layer->matrices[MOE_ROLE_CHOICE_BIAS], *scales = &layer->matrices[MOE_ROLE_EXPERT_SCALES];
    view_vector(load, MOE_ROLE_EXPERT_SCALES, "gate.global_scale", 1);
    layer->choice_bias = moe_allocated(load->blank.fault, calloc(experts, sizeof *layer->choice_bias));
    if (load->blank.fault->status || !layer->choice_bias)
        return;
    for (uint32_t expert = 0; expert < experts; expert++)
        layer->choice_bias[expert] =
            expert < routed ? moe_load_float(bias->codes.type, bias->codes.data, expert) : unbeatable;
    bias->codes = (moe_array){.data = layer->choice_bias, .col_stride_bytes = sizeof(float), .type = MOE_F32};
    bias->format.element = MOE_F32;
    scales->codes.col_stride_bytes = 0;
    bias->cols = scales->cols = experts;
}

static void view_beside_router(const loader *load)
{
    const moe_architecture *parts = &load->layer->architecture;
    const moe_layer_config *config = &parts->config;
    const moe_router *router = &parts->router;
    const uint32_t biased = moe_first_fixed(parts) + config->num_identity_experts;
    if (router->flags & MOE_ROUTER_CHOICE_BIAS)
        view_vector_near(load, MOE_ROLE_CHOICE_BIAS, choice_bias_name(load), biased);
    if (router->num_image_tokens)
        view_vector(load, MOE_ROLE_IMAGE_BIAS, "gate.bias_vl", config->num_experts);
    if (router->flags & MOE_ROUTER_INPUT_SCALES)
        view_vector(load, MOE_ROLE_ROUTER_SCALES, "router.scale", config->hidden_size);
    if (parts->fixed_experts)
        view_fixed_experts(load);
    else if (router->flags & MOE_ROUTER_EXPERT_SCALES)
        view_vector(load, MOE_ROLE_EXPERT_SCALES, "router.per_expert_scale", config->num_experts);
    if (config->flags & MOE_LAYER_NORMALIZE_INPUT)
        view_vector(load, MOE_ROLE_INPUT_NORM, "pre_feedforward_layernorm_2.weight", config->hidden_size);
    if (router->vocab_size) {
        const moe_module table = named_module(load, "gate.tid2eid", router->vocab_size, config->top_k);
        view_tensor(load, MOE_ROLE_TOKEN_TABLE, &table, MOE_INT64);
    }
}

static void view_shared(const loader *load)
{
    const moe_architecture *parts = &load->layer->architecture;
    if (!parts->shared.intermediate_size) {
        /* transformers writes empty tensors for a shared expert of no width. */
        const char *name = load->found[MOE_ROLE_SHARED_UP].tensor;
        const moe_file_tensor *stray = name ? moe_store_find(load->blank.store, name, load->blank.fault) : NULL;
        if (stray && stray->bytes)
            moe_tensor_fault(stray, load->blank.fault, MOE_ERROR_FORMAT,
                             "is there, but config.json has no shared expert");
        return;
    }
    const expert_shape shape = {parts->config.hidden_size, parts->shared.intermediate_size,
                                parts->shared.flags & MOE_SHARED_BIAS};
    for (moe_role role = moe_first_projection(parts); role <= MOE_ROLE_DOWN; role++) {
        moe_module module = single_module(load, MOE_ROLE_SHARED_GATE + role);
        view_projection(load, &module, &shape, role, MOE_ROLE_SHARED_GATE + role);
    }
    static const float zero = 0;
    if (parts->halves_shared) {
        load->layer->matrices[MOE_ROLE_SHARED_WEIGHT] =
            MOE_INIT(moe_matrix, .rows = 1, .cols = shape.outer, .format.element = MOE_F32,
                     .codes = {.data = &zero, .type = MOE_F32});
        load->layer->files[MOE_ROLE_SHARED_WEIGHT] = load->layer->files[MOE_ROLE_SHARED_UP]; /* each matrix has one */
    } else if (parts->shared.flags & MOE_SHARED_GATED) {
        view_single(load, MOE_ROLE_SHARED_WEIGHT, 1, shape.outer, false);
    }
}

/* ---- Routed experts ---- */

/* A missing matrix is reported under the name that it would have beside another expert's. */
static void name_missing(const loader *load, moe_role role, uint32_t expert, moe_module *module)
{
    const moe_naming_kind naming = load->model->family.naming;
    const uint32_t experts = moe_first_fixed(&load->layer->architecture);
    moe_name_expert(&load->place, naming, role, expert, module->name);
    module->stack = moe_naming_has_stacks(naming) ? experts : 0;
    for (uint32_t other = 0; other < experts; other++) {
        const moe_found_module *found = &load->found[moe_matrix_index(role, other)];
        if (!found->number)
            continue;
        const int after = found->number + (int)strspn(found->tensor + found->number, "0123456789");
        (void)snprintf(module->name, sizeof module->name, "%.*s%u%.*s", found->number, found->tensor, expert,
                       found->length - after, found->tensor + after);
        module->stack = 0;
        return;
    }
}

static moe_module fixed_module(const loader *load, moe_role role, uint32_t expert)
{
    const moe_architecture *parts = &load->layer->architecture;
    load->found[moe_matrix_index(role, expert)] = load->found[MOE_ROLE_SHARED_GATE + role];
    moe_module module = single_module(load, MOE_ROLE_SHARED_GATE + role);
    module.expert = expert - moe_first_fixed(parts);
    module.stack = parts->fixed_experts;
    return module;
}

static moe_module expert_module(const loader *load, moe_role role, uint32_t expert)
{
    const moe_architecture *parts = &load->layer->architecture;
    if (expert >= moe_first_fixed(parts))
        return fixed_module(load, role, expert);
    moe_module module = load->blank;
    const moe_found_module *found = &load->found[moe_matrix_index(role, expert)];
    module.expert = expert;
    module.stack = found->number ? 0 : moe_first_fixed(parts);
    if (found->tensor)
        memcpy(module.name, found->tensor, found->length);
    else
        name_missing(load, role, expert, &module);
    module.is_flat = module.stack && (load->model->family.flags & MOE_FAMILY_FLAT_STACKS);
    /* transformers gives identity experts places in one of its stacks, and never reads those. */
    const uint32_t ids = module.stack + parts->config.num_identity_experts;
    const moe_file_tensor *codes = module.stack && ids > module.stack ? moe_module_codes(&module) : NULL;
    if (codes && codes->rank == 3 && codes->shape[0] == ids)
        module.stack = ids;
    return module;
}

static bool has_rows(const moe_module *stack, uint32_t rows)
{
    const moe_file_tensor *codes = moe_module_codes(stack);
    return codes && codes->rank == 3 && codes->shape[1] == rows;
}

/* Qwen3-VL's stacks exist both ways round. Either matrix may be square, but never both. */
static bool stacks_are_transposed(const loader *load, const expert_shape *shape)
{
    const moe_module up = expert_module(load, MOE_ROLE_UP, 0);
    const moe_module down = expert_module(load, MOE_ROLE_DOWN, 0);
    if (!up.stack || !load->found[moe_matrix_index(MOE_ROLE_UP, 0)].is_fused ||
        !(load->model->family.flags & MOE_FAMILY_TRANSPOSED))
        return false;
    return !has_rows(&up, 2 * shape->inner) || !has_rows(&down, shape->outer);
}

static void check_split(const loader *load)
{
    const moe_found_module *gate = &load->found[moe_matrix_index(MOE_ROLE_GATE, 0)];
    if (gate->tensor && !gate->is_fused && (load->model->family.flags & MOE_FAMILY_INTERLEAVED) &&
        load->model->quantization.rules.splits_in_halves)
        moe_fault_set(load->blank.fault, MOE_ERROR_UNSUPPORTED,
                      "%s: its version of compressed-tensors is that of llm-compressor 0.12 or 0.13, which put half of "
                      "the interleaved gate and up rows in %s; quantize the model again with 0.14 or later",
                      load->model->quantization.file, gate->tensor);
}

static void add_block_bias(const loader *load)
{
    static const float zero = 0;
    const moe_layer_config *config = &load->layer->architecture.config;
    moe_module module = load->blank;
    moe_name_module(&load->place, "bias", module.name);
    module.rows = config->hidden_size;
    module.cols = 1;
    const moe_array bias = moe_module_array(&module, moe_store_require(module.store, module.name, module.fault),
                                            module.rows, 1, MOE_DTYPE_NONE, MOE_PACK_NONE, MOE_ROWS_FIRST);
    for (uint32_t expert = 0; expert < config->num_experts; expert++)
        for (moe_role role = MOE_ROLE_GATE; role <= MOE_ROLE_DOWN; role++)
            load->layer->matrices[moe_matrix_index(role, expert)].bias =
                role == MOE_ROLE_DOWN ? bias : (moe_array){.data = &zero, .type = MOE_F32};
}

static void view_experts(const loader *load)
{
    moe_architecture *parts = &load->layer->architecture;
    const bool has_block_bias = load->model->family.flags & MOE_FAMILY_BLOCK_BIAS;
    const moe_module first = expert_module(load, MOE_ROLE_UP, 0);
    /* Where the config asks for biases, transformers drops the routed experts' and their publishers keep them. */
    if ((parts->shared.flags & MOE_SHARED_BIAS) && moe_module_find(&first, "bias"))
        parts->config.flags |= MOE_LAYER_BIAS;
    const expert_shape shape = {parts->latent.size ? parts->latent.size : parts->config.hidden_size,
                                parts->config.intermediate_size,
                                (parts->config.flags & MOE_LAYER_BIAS) && !has_block_bias};
    const bool transposed = stacks_are_transposed(load, &shape);
    check_split(load);
    for (uint32_t expert = 0; expert < parts->config.num_experts && !load->blank.fault->status; expert++) {
        for (moe_role role = moe_first_projection(parts); role <= MOE_ROLE_DOWN; role++) {
            moe_module module = expert_module(load, role, expert);
            module.transposed = module.is_flat ? role == MOE_ROLE_DOWN : transposed && module.stack;
            view_projection(load, &module, &shape, role, moe_matrix_index(role, expert));
        }
    }
    if (has_block_bias)
        add_block_bias(load);
}

static void view_layer(loader *load)
{
    const moe_architecture *parts = &load->layer->architecture;
    const moe_layer_config *config = &parts->config;
    load->found[MOE_ROLE_ROUTER] =
        moe_search_router(load->blank.store, &load->model->family, load->layer->index, &load->place, load->blank.fault);
    moe_search_experts(load->blank.store, &load->place, parts, load->found, load->blank.fault);
    view_single(load, MOE_ROLE_ROUTER, config->num_experts + config->num_identity_experts, config->hidden_size,
                parts->router.flags & MOE_ROUTER_LOGIT_BIAS);
    view_beside_router(load);
    view_experts(load);
    if (load->model->family.shared)
        view_shared(load);
    if (parts->latent.size) {
        const bool has_bias = parts->latent.flags & MOE_LATENT_BIAS;
        view_single(load, MOE_ROLE_LATENT_IN, parts->latent.size, config->hidden_size, has_bias);
        view_single(load, MOE_ROLE_LATENT_OUT, config->hidden_size, parts->latent.size, has_bias);
    }
    if (config->flags & MOE_LAYER_NORMALIZE_SUM)
        view_vector_near(load, MOE_ROLE_SUM_NORM, load->model->family.sum_norm,
                         parts->latent.size ? parts->latent.size : config->hidden_size);
}

moe_model_layer *moe_model_layer_load(const moe_model *model, const moe_model_layer *described, moe_store *store,
                                      moe_fault *fault)
{
    moe_model_layer *layer = moe_allocated(fault, calloc(1, sizeof *layer));
    if (!layer)
        return NULL;
    const size_t count = moe_num_matrices(&described->architecture);
    layer->index = described->index;
    layer->architecture = described->architecture;
    layer->matrices = moe_allocated(fault, calloc(count, sizeof *layer->matrices));
    layer->files = moe_allocated(fault, calloc(count, sizeof(const moe_mapping *)));
    loader load = {.model = model, .described = described, .layer = layer, .blank = {.store = store, .fault = fault}};
    load.found = moe_allocated(fault, calloc(count, sizeof *load.found));
    if (layer->matrices && layer->files && load.found) {
        view_layer(&load);
        moe_model_layer_finish(layer, model->dtype, fault);
        moe_store_confirm(store, fault);
    }
    free(load.found);
    if (!fault->status)
        return layer;
    moe_model_layer_free(layer);
    return NULL;
}
