#include "checkpoint/gguf/model.h"

#include "base/blocks.h"
#include "checkpoint/gguf/architectures.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_TAKEN = 64 /* tensors of a layer, counting some twice */
};

/* llama.cpp divides by no less than this, the least normal f16. */
static const float least_sum_of_scores = 0x1p-14F;

typedef struct reader {
    const moe_gguf *gguf;
    const char *type;
    uint32_t index; /* of the layer */
    moe_fault *fault;
    const moe_gguf_architecture *architecture;
    moe_model_layer *layer;
    const moe_gguf_tensor *taken[MOST_TAKEN];
    size_t num_taken;
} reader;

/* ---- Keys, which start with the architecture's name, and tensors, which start with the layer's ---- */

typedef struct short_name {
    char text[MOE_GGUF_NAME_BYTES];
} short_name;

static short_name key_name(const reader *r, const char *key)
{
    short_name name;
    (void)snprintf(name.text, sizeof name.text, "%s.%s", r->type, key);
    return name;
}

static uint32_t count_of(const reader *r, const char *key, uint32_t least, uint32_t most, uint32_t fallback)
{
    return moe_gguf_count(&r->gguf->keys, key_name(r, key).text, r->index, least, most, fallback, r->fault);
}

static float number_of(const reader *r, const char *key, float fallback)
{
    return moe_gguf_number(&r->gguf->keys, key_name(r, key).text, r->index, fallback, r->fault);
}

static short_name tensor_name(const reader *r, const char *module, const char *suffix)
{
    short_name name;
    (void)snprintf(name.text, sizeof name.text, "blk.%u.%s%s", r->index, module, suffix);
    return name;
}

static const moe_gguf_tensor *find(const reader *r, const char *module, const char *suffix)
{
    const short_name name = tensor_name(r, module, suffix);
    const size_t at = moe_gguf_search(r->gguf, name.text);
    return at < r->gguf->num_tensors && strcmp(r->gguf->tensors[at].name, name.text) == 0 ? &r->gguf->tensors[at]
                                                                                          : NULL;
}

static const moe_gguf_tensor *require(const reader *r, const char *module, const char *suffix)
{
    const moe_gguf_tensor *tensor = find(r, module, suffix);
    if (!tensor)
        moe_fault_set(r->fault, MOE_ERROR_FORMAT, "%s: the tensor %s is missing", r->gguf->keys.path,
                      tensor_name(r, module, suffix).text);
    return r->fault->status ? NULL : tensor;
}

/* A size that only a tensor's shape gives. */
static uint32_t size_of(const reader *r, const char *module, int axis, uint32_t most)
{
    const moe_gguf_tensor *tensor = require(r, module, ".weight");
    if (tensor && (tensor->shape[axis] < 1 || tensor->shape[axis] > most))
        moe_fault_set(r->fault, MOE_ERROR_UNSUPPORTED, "%s: %s: dimension %d is %" PRIu64 "; it must be from 1 to %u",
                      tensor->file->path, tensor->name, axis, tensor->shape[axis], most);
    return tensor && !r->fault->status ? (uint32_t)tensor->shape[axis] : 1;
}

typedef enum contents {
    WEIGHTS,
    FLOATS,
    IDS
} contents;

static void check_type(const reader *r, const moe_gguf_tensor *tensor, contents kind)
{
    static const char *const others[] = {[9] = " (Q8_1)", [15] = " (Q8_K)", [24] = " (I8)",   [25] = " (I16)",
                                         [28] = " (F64)", [41] = " (Q1_0)", [42] = " (Q2_0)", [43] = " (F8_E4M3)"};
    const moe_dtype type = tensor->type;
    const uint32_t number = tensor->type_number;
    const bool fits = kind == IDS ? type == MOE_INT32 || type == MOE_INT64
                                  : moe_is_float(type) || (kind == WEIGHTS && moe_is_block_type(type));
    if (!type)
        moe_fault_set(r->fault, MOE_ERROR_UNSUPPORTED, "%s: %s: has type %u%s, which is not read", tensor->file->path,
                      tensor->name, number, number < MOE_COUNT_OF(others) && others[number] ? others[number] : "");
    else if (!fits)
        moe_fault_set(r->fault, MOE_ERROR_FORMAT, "%s: %s: is %s; it must hold %s", tensor->file->path, tensor->name,
                      moe_dtype_name(type),
                      kind == IDS      ? "integers"
                      : kind == FLOATS ? "floats"
                                       : "floats or blocks");
}

/* A tensor of this shape, columns first. NULL with a fault. */
static const moe_gguf_tensor *take(reader *r, const char *module, const char *suffix, contents kind,
                                   const uint32_t shape[3])
{
    const moe_gguf_tensor *t = require(r, module, suffix);
    if (!t)
        return NULL;
    check_type(r, t, kind);
    if (t->shape[0] != shape[0] || t->shape[1] != shape[1] || t->shape[2] != shape[2] || t->shape[3] != 1)
        moe_fault_set(
            r->fault, MOE_ERROR_FORMAT,
            "%s: %s: has the shape [%" PRIu64 ", %" PRIu64 ", %" PRIu64 ", %" PRIu64 "], but the keys and the other "
            "tensors call for [%u, %u, %u, 1]",
            t->file->path, t->name, t->shape[0], t->shape[1], t->shape[2], t->shape[3], shape[0], shape[1], shape[2]);
    r->taken[r->num_taken++] = t;
    return r->fault->status ? NULL : t;
}

/* ---- Matrices ---- */

/* One or more matrices in a tensor, and which of their rows a role has. */
typedef struct stack {
    const char *module;
    uint32_t count;
    uint32_t rows;
    uint32_t cols;
    uint32_t halves; /* 2 if gate's rows come first, and then up's; else 0 */
    bool has_bias;
    bool scale_is_taken;
} stack;

/* Matrix `index` of a tensor. */
static moe_array array_of(const moe_gguf_tensor *t, uint32_t index)
{
    const uint64_t row_bytes = moe_row_bytes(t->type, t->shape[0]);
    return (moe_array){.data = t->file->data + t->offset + index * t->shape[1] * row_bytes,
                       .row_stride_bytes = (int64_t)row_bytes,
                       .col_stride_bytes = (int64_t)moe_row_bytes(t->type, 1),
                       .type = t->type};
}

/* Row `index` of a tensor of floats, as a column. */
static moe_array column_of(const moe_gguf_tensor *t, uint32_t index)
{
    const moe_array all = array_of(t, 0);
    return (moe_array){(const char *)all.data + index * all.row_stride_bytes, all.col_stride_bytes, 0, t->type,
                       MOE_PACK_NONE};
}

static moe_matrix *set_matrix(const reader *r, moe_role role, uint32_t expert, const moe_gguf_tensor *t)
{
    const size_t at = moe_matrix_index(role, expert);
    r->layer->files[at] = t->file;
    r->layer->matrices[at] = MOE_INIT(moe_matrix, .rows = (uint32_t)t->shape[1], .cols = (uint32_t)t->shape[0],
                                      .format.element = role == MOE_ROLE_TOKEN_TABLE ? MOE_DTYPE_NONE : t->type,
                                      .codes = array_of(t, expert), .name = t->name);
    return &r->layer->matrices[at];
}

static void read_stack(reader *r, moe_role role, stack s)
{
    const uint32_t rows = s.rows * MOE_MAX(s.halves, 1);
    const moe_gguf_tensor *weight = take(r, s.module, ".weight", WEIGHTS, (uint32_t[]){s.cols, rows, s.count});
    const moe_gguf_tensor *bias =
        s.has_bias ? take(r, s.module, ".bias", FLOATS, (uint32_t[]){rows, s.count, 1}) : NULL;
    const bool is_scaled = !s.scale_is_taken && find(r, s.module, ".scale");
    const moe_gguf_tensor *scale = is_scaled ? take(r, s.module, ".scale", FLOATS, (uint32_t[]){s.count, 1, 1}) : NULL;
    if (weight && scale && !moe_is_block_type(weight->type))
        moe_fault_set(r->fault, MOE_ERROR_UNSUPPORTED, "%s: %s: only a block type can have a scale, and %s is %s",
                      scale->file->path, scale->name, weight->name, moe_dtype_name(weight->type));
    for (uint32_t expert = 0; weight && expert < s.count && !r->fault->status; expert++) {
        moe_matrix *matrix = set_matrix(r, role, expert, weight);
        matrix->rows = s.rows;
        matrix->first_row = s.halves && (role == MOE_ROLE_UP || role == MOE_ROLE_SHARED_UP) ? s.rows : 0;
        if (bias)
            matrix->bias = column_of(bias, expert);
        if (scale) {
            matrix->format.flags = MOE_FORMAT_GLOBAL_SCALE;
            matrix->global_scale = moe_load_float(scale->type, array_of(scale, 0).data, expert);
        }
    }
    if (scale)
        moe_confirm_file(scale->file, r->fault);
}

static void read_vector(reader *r, moe_role role, const char *module, const char *suffix, uint32_t cols)
{
    const moe_gguf_tensor *tensor = take(r, module, suffix, FLOATS, (uint32_t[]){cols, 1, 1});
    if (tensor)
        set_matrix(r, role, 0, tensor);
}

/* ---- The parts of a layer ---- */

static moe_activation read_activation(const reader *r, const char *clamp_key, float usual_limit)
{
    moe_activation activation = r->architecture->activation;
    if (activation.function == MOE_SITU) {
        activation.gate_cap = number_of(r, "activation.situ_beta", 1);
        activation.up_cap = number_of(r, "activation.situ_linear_beta", 0);
    } else if (activation.function == MOE_SILU && activation.limit == 0) {
        activation.limit = number_of(r, clamp_key, usual_limit);
        const bool comes_after = activation.limit != 0 && !(r->architecture->flags & MOE_GGUF_CLAMPS_GATE);
        activation.flags = comes_after ? MOE_ACTIVATION_LIMIT_AFTER : 0;
    }
    return activation;
}

static float read_epsilon(const reader *r)
{
    static const char key[] = "attention.layer_norm_rms_epsilon";
    const float epsilon = number_of(r, key, 0);
    if (!isnormal(epsilon))
        moe_fault_set(r->fault, MOE_ERROR_FORMAT, "%s: %s must be there, and positive", r->gguf->keys.path,
                      key_name(r, key).text);
    return epsilon;
}

/* Nemotron and Kimi each have their own names for it. */
static void read_latent(reader *r, moe_latent *latent, moe_layer_config *config)
{
    const bool is_kimis = find(r, "ffn_routed_down", ".weight");
    const char *in = is_kimis ? "ffn_routed_down" : "ffn_latent_down",
               *out = is_kimis ? "ffn_routed_up" : "ffn_latent_up";
    if (!find(r, in, ".weight"))
        return;
    const bool has_bias = find(r, in, ".bias");
    latent->size = size_of(r, in, 1, MOE_MAX_WIDTH);
    latent->flags = has_bias ? MOE_LATENT_BIAS : 0;
    read_stack(r, MOE_ROLE_LATENT_IN, (stack){in, 1, latent->size, config->hidden_size, .has_bias = has_bias});
    read_stack(r, MOE_ROLE_LATENT_OUT, (stack){out, 1, config->hidden_size, latent->size, .has_bias = has_bias});
    if (find(r, "ffn_routed_norm", ".weight")) {
        config->flags |= MOE_LAYER_NORMALIZE_SUM;
        config->sum_norm_epsilon = read_epsilon(r);
        read_vector(r, MOE_ROLE_SUM_NORM, "ffn_routed_norm", ".weight", latent->size);
    }
}

/* Gemma 4's router weighs each expert. In NVFP4 the converter has folded that into the matrices' own scales. */
static bool scales_weights(const reader *r)
{
    const moe_gguf_tensor *down = find(r, "ffn_down_exps", ".weight");
    return r->architecture->flags & MOE_GGUF_LIKE_GEMMA4 && down && down->type != MOE_BLOCK_NVFP4 &&
           find(r, "ffn_down_exps", ".scale");
}

static void read_experts(reader *r, moe_layer_config *config, uint32_t inputs)
{
    const uint32_t width = size_of(r, "ffn_down_exps", 0, MOE_MAX_WIDTH), count = config->num_experts;
    const bool has_bias = find(r, "ffn_down_exps", ".bias"), is_fused = find(r, "ffn_gate_up_exps", ".weight");
    config->intermediate_size = width;
    config->flags |= has_bias ? MOE_LAYER_BIAS : 0;
    config->activation = read_activation(r, "swiglu_clamp_exp", 0);
    for (moe_role role = moe_first_projection(&r->layer->architecture); role <= MOE_ROLE_UP; role++) {
        const char *module = is_fused ? "ffn_gate_up_exps" : role == MOE_ROLE_GATE ? "ffn_gate_exps" : "ffn_up_exps";
        read_stack(r, role, (stack){module, count, width, inputs, is_fused ? 2 : 0, has_bias, false});
    }
    read_stack(r, MOE_ROLE_DOWN, (stack){"ffn_down_exps", count, inputs, width, 0, has_bias, scales_weights(r)});
}

/* A gate of zeros weighs the shared expert by one half. */
static void halve_both(const reader *r, moe_architecture *parts)
{
    static const float zero = 0;
    parts->router.scaling = (parts->router.scaling != 0 ? parts->router.scaling : 1) / 2;
    parts->shared.flags |= MOE_SHARED_GATED;
    r->layer->files[MOE_ROLE_SHARED_WEIGHT] = r->gguf->parts;
    r->layer->matrices[MOE_ROLE_SHARED_WEIGHT] =
        MOE_INIT(moe_matrix, .rows = 1, .cols = parts->config.hidden_size, .format.element = MOE_F32,
                 .codes = {.data = &zero, .type = MOE_F32});
}

static void read_shared(reader *r, moe_shared_expert *shared, const moe_layer_config *config)
{
    if (!find(r, "ffn_down_shexp", ".weight"))
        return;
    const uint32_t width = size_of(r, "ffn_down_shexp", 0, MOE_MAX_WIDTH), hidden = config->hidden_size;
    const bool has_bias = find(r, "ffn_down_shexp", ".bias");
    const bool is_fused = r->architecture->flags & MOE_GGUF_FUSED_SHARED && !find(r, "ffn_gate_shexp", ".weight");
    shared->intermediate_size = width;
    shared->flags = has_bias ? MOE_SHARED_BIAS : 0;
    shared->activation = read_activation(
        r, "swiglu_clamp_shexp", r->architecture->flags & MOE_GGUF_CLAMPS_SHARED ? config->activation.limit : 0);
    for (moe_role role = MOE_ROLE_SHARED_GATE + moe_first_projection(&r->layer->architecture);
         role <= MOE_ROLE_SHARED_UP; role++) {
        const char *module = role == MOE_ROLE_SHARED_UP || is_fused ? "ffn_up_shexp" : "ffn_gate_shexp";
        read_stack(r, role, (stack){module, 1, width, hidden, is_fused ? 2 : 0, has_bias, false});
    }
    read_stack(r, MOE_ROLE_SHARED_DOWN, (stack){"ffn_down_shexp", 1, hidden, width, .has_bias = has_bias});
    if (r->architecture->flags & MOE_GGUF_AVERAGES_SHARED) {
        halve_both(r, &r->layer->architecture);
    } else if (find(r, "ffn_gate_inp_shexp", ".weight") && !(config->flags & MOE_LAYER_NORMALIZE_INPUT)) {
        shared->flags |= MOE_SHARED_GATED;
        read_stack(r, MOE_ROLE_SHARED_WEIGHT, (stack){"ffn_gate_inp_shexp", 1, 1, hidden, .has_bias = false});
    }
}

static void read_scoring(const reader *r, moe_router *router, uint32_t top_k)
{
    /* By expert_gating_func. The third is a softmax of the chosen logits, which is the first, normalized. */
    static const moe_scoring scorings[] = {
        [1] = MOE_SCORE_SOFTMAX, MOE_SCORE_SIGMOID, MOE_SCORE_SOFTMAX, MOE_SCORE_SQRT_SOFTPLUS};
    const uint32_t flags = r->architecture->flags;
    const uint32_t function = count_of(r, "expert_gating_func", 0, MOE_COUNT_OF(scorings) - 1, 0);
    const bool is_sigmoid = flags & MOE_GGUF_SIGMOID_IF_BIASED && router->flags & MOE_ROUTER_CHOICE_BIAS;
    router->scoring = function ? scorings[function] : is_sigmoid ? MOE_SCORE_SIGMOID : r->architecture->scoring;
    router->scaling = number_of(r, "expert_weights_scale", 0);
    const bool normalizes =
        count_of(r, "expert_weights_norm", 0, 1, (flags & MOE_GGUF_NORMALIZES) != 0) || function == 3;
    if (!normalizes || (flags & MOE_GGUF_LONE_EXPERT_RAW && top_k == 1))
        return;
    router->flags |= MOE_ROUTER_NORMALIZE;
    router->norm_epsilon = r->architecture->norm_epsilon;
    if (router->norm_epsilon == 0 && router->scoring != MOE_SCORE_SOFTMAX) /* whose sum is never as small */
        router->norm_min = least_sum_of_scores;
}

static void read_groups(const reader *r, moe_router *router, const moe_layer_config *config)
{
    const uint32_t groups = count_of(r, "expert_group_count", 0, MOE_MAX(config->num_experts / 2, 1), 0);
    if (groups <= 1)
        return;
    if (config->num_experts % groups)
        moe_fault_set(r->fault, MOE_ERROR_FORMAT, "%s: %s is %u, which does not divide the %u experts",
                      r->gguf->keys.path, key_name(r, "expert_group_count").text, groups, config->num_experts);
    const uint32_t least = (uint32_t)moe_ceil_div(config->top_k, config->num_experts / groups);
    router->num_groups = groups;
    router->top_groups = count_of(r, "expert_group_used_count", least, groups, 0);
    router->group_top = 2;
}

static void read_token_table(reader *r, moe_router *router, uint32_t top_k)
{
    router->vocab_size = size_of(r, "ffn_gate_tid2eid", 1, MOE_MAX_VOCAB);
    const moe_gguf_tensor *table =
        take(r, "ffn_gate_tid2eid", ".weight", IDS, (uint32_t[]){top_k, router->vocab_size, 1});
    if (table)
        set_matrix(r, MOE_ROLE_TOKEN_TABLE, 0, table);
}

static void read_choice(reader *r, moe_router *router, const moe_layer_config *config)
{
    const moe_gguf_architecture *architecture = r->architecture;
    /* The converter gives Hunyuan 3's no suffix. */
    const char *suffix = find(r, "exp_probs_b", "") ? "" : ".bias";
    const bool by_logit = architecture->flags & MOE_GGUF_CHOOSES_BY_LOGIT;
    if (find(r, "ffn_gate_tid2eid", ".weight")) {
        read_token_table(r, router, config->top_k);
    } else if (by_logit || find(r, "exp_probs_b", suffix)) {
        router->flags |= MOE_ROUTER_CHOICE_BIAS | (by_logit ? MOE_ROUTER_CHOOSE_BY_LOGIT : 0);
        read_vector(r, MOE_ROLE_CHOICE_BIAS, "exp_probs_b", suffix, config->num_experts);
    }
    if (!by_logit && !router->vocab_size)
        read_groups(r, router, config);
    if (architecture->num_image_tokens && (router->vocab_size || router->flags & MOE_ROUTER_CHOICE_BIAS) &&
        find(r, "exp_probs_b_vl", ".bias")) {
        router->first_image_token = architecture->first_image_token;
        router->num_image_tokens = architecture->num_image_tokens;
        read_vector(r, MOE_ROLE_IMAGE_BIAS, "exp_probs_b_vl", ".bias", config->num_experts);
    }
}

static void read_gemma4(reader *r, moe_router *router, moe_layer_config *config)
{
    config->flags |= MOE_LAYER_NORMALIZE_INPUT;
    config->input_norm_epsilon = read_epsilon(r);
    router->logit_scaling = (float)(1 / sqrt(config->hidden_size));
    router->flags |= MOE_ROUTER_INPUT_SCALES | (scales_weights(r) ? MOE_ROUTER_EXPERT_SCALES : 0);
    read_vector(r, MOE_ROLE_INPUT_NORM, "pre_ffw_norm_2", ".weight", config->hidden_size);
    read_vector(r, MOE_ROLE_ROUTER_SCALES, "ffn_gate_inp", ".scale", config->hidden_size);
    if (scales_weights(r))
        read_vector(r, MOE_ROLE_EXPERT_SCALES, "ffn_down_exps", ".scale", config->num_experts);
}

static void read_router(reader *r, moe_router *router, moe_layer_config *config)
{
    const bool has_bias = find(r, "ffn_gate_inp", ".bias"), is_gemma4 = r->architecture->flags & MOE_GGUF_LIKE_GEMMA4;
    router->flags = has_bias ? MOE_ROUTER_LOGIT_BIAS : 0;
    read_stack(r, MOE_ROLE_ROUTER,
               (stack){"ffn_gate_inp", 1, config->num_experts, config->hidden_size, 0, has_bias, is_gemma4});
    read_choice(r, router, config);
    read_scoring(r, router, config->top_k);
    if (is_gemma4)
        read_gemma4(r, router, config);
}

/* A tensor of the block that nothing has taken would change its result. An input's scale only allows less precision. */
static void refuse_the_rest(const reader *r)
{
    const short_name prefix = tensor_name(r, "", "");
    const size_t length = strlen(prefix.text);
    for (size_t at = moe_gguf_search(r->gguf, prefix.text); at < r->gguf->num_tensors && !r->fault->status; at++) {
        const moe_gguf_tensor *t = &r->gguf->tensors[at];
        if (strncmp(t->name, prefix.text, length) != 0)
            return;
        const char *name = t->name + length;
        bool is_left = fnmatch("@(ffn_*exps|ffn_*_shexp|ffn_gate_inp*|ffn_latent_*|ffn_routed_*|exp_probs_b*)?(.*)",
                               name, FNM_EXTMATCH) == 0 &&
                       fnmatch("*.input_scale", name, 0) != 0;
        for (size_t i = 0; i < r->num_taken; i++)
            is_left &= r->taken[i] != t;
        if (is_left)
            moe_fault_set(r->fault, MOE_ERROR_UNSUPPORTED,
                          "%s: %s: an MoE layer of %s with this tensor is not supported", t->file->path, t->name,
                          r->type);
    }
}

static void read_parts(reader *r, moe_architecture *parts)
{
    moe_layer_config *config = &parts->config;
    read_router(r, &parts->router, config);
    read_latent(r, &parts->latent, config);
    read_experts(r, config, parts->latent.size ? parts->latent.size : config->hidden_size);
    read_shared(r, &parts->shared, config);
    refuse_the_rest(r);
}

moe_model_layer *moe_gguf_read_layer(const moe_gguf *gguf, const moe_model *model, uint32_t index, moe_fault *fault)
{
    moe_model_layer *layer = moe_allocated(fault, calloc(1, sizeof *layer));
    if (!layer)
        return NULL;
    reader r = {gguf, model->type, index, fault, moe_gguf_architecture_find(model->type), .layer = layer};
    layer->index = index;
    layer->architecture = (moe_architecture){.config.struct_size = sizeof(moe_layer_config),
                                             .router.struct_size = sizeof(moe_router),
                                             .shared.struct_size = sizeof(moe_shared_expert),
                                             .latent.struct_size = sizeof(moe_latent)};
    moe_layer_config *config = &layer->architecture.config;
    config->flags = r.architecture->flags & MOE_GGUF_WEIGHT_ON_INPUT ? MOE_LAYER_WEIGHT_ON_INPUT : 0;
    config->hidden_size = count_of(&r, "embedding_length", 1, MOE_MAX_WIDTH, 0);
    config->num_experts = count_of(&r, "expert_count", 1, MOE_MAX_EXPERTS, 0);
    config->top_k = count_of(&r, "expert_used_count", 1, MOE_MIN(config->num_experts, MOE_MAX_TOP_K), 0);
    const size_t count = moe_num_matrices(&layer->architecture);
    layer->matrices = moe_allocated(fault, calloc(count, sizeof *layer->matrices));
    layer->files = moe_allocated(fault, calloc(count, sizeof(const moe_mapping *)));
    if (layer->matrices && layer->files)
        read_parts(&r, &layer->architecture);
    if (!fault->status)
        moe_model_layer_finish(layer, model->dtype, fault);
    moe_confirm_file(gguf->parts, fault);
    if (!fault->status)
        return layer;
    moe_model_layer_free(layer);
    return NULL;
}

/* ---- The model ---- */

static void read_outline(reader *r, moe_model *model)
{
    const uint32_t blocks = count_of(r, "block_count", 1, MOE_MAX_LAYERS, 0);
    model->outline.num_layers = blocks - count_of(r, "nextn_predict_layers", 0, blocks, 0);
    for (r->index = 0; r->index < model->outline.num_layers; r->index++) {
        const moe_gguf_tensor *down = find(r, "ffn_down_exps", ".weight");
        model->outline.is_moe[r->index] = down || find(r, "ffn_gate_inp", ".weight");
        if (down && !moe_is_float(down->type))
            model->quantization.method = "gguf";
    }
    if (!memchr(model->outline.is_moe, true, model->outline.num_layers))
        moe_fault_set(r->fault, MOE_ERROR_UNSUPPORTED,
                      "%s: this %s has no MoE layer to run: all its %u layers are dense", r->gguf->keys.path, r->type,
                      model->outline.num_layers);
}

void moe_gguf_read_model(const moe_gguf *gguf, moe_model *model, moe_fault *fault)
{
    static const char rotation[] = "prism.hadamard.version";
    const char *path = gguf->keys.path;
    reader r = {.gguf = gguf, .type = model->type, .fault = fault};
    moe_gguf_text(&gguf->keys, "general.architecture", model->type, sizeof model->type, fault);
    if (!moe_gguf_architecture_find(model->type))
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: general.architecture is \"%s\", which %s", path, model->type,
                      count_of(&r, "expert_count", 0, UINT32_MAX, 0) ? "is not an MoE architecture that is supported"
                                                                     : "has no experts");
    if (moe_gguf_find_key(&gguf->keys, rotation, fault))
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: %s: weights whose inputs are rotated are not supported", path,
                      rotation);
    model->dtype = MOE_BF16; /* a file does not say */
    read_outline(&r, model);
    moe_confirm_file(gguf->parts, fault);
}
