/* The public functions on a model. Layers are described, and loaded, when they are first asked for. */
#include "moe/checkpoint.h"

#include "base/fork_gate.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/json_text.h"
#include "checkpoint/locate.h"
#include "checkpoint/model.h"
#include "checkpoint/plain_locale.h"
#include "checkpoint/weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct moe_checkpoint {
    moe_checkpoint_info info;
    char *folder;
    char *config_path; /* or that of the GGUF file */
    moe_gguf *gguf;    /* NULL for a Hugging Face folder */
    char variant[MOE_MAX_VARIANT_BYTES + 1];
    moe_weights_choice weights;
    json_object *root;
    moe_model model;
    uint32_t moe_layers[MOE_MAX_LAYERS];

    moe_gated_lock lock; /* for all that follows, and for what the model's rules remember */
    moe_store *store;    /* NULL while the weights are missing */
    moe_model_layer *described[MOE_MAX_LAYERS];
    moe_model_layer *loaded[MOE_MAX_LAYERS];
};

/* ---- Opening ---- */

/* A model may be opened before its weights are downloaded. Whatever else is wrong with its index is a fault now. */
static void open_weights(moe_checkpoint *checkpoint, moe_json root)
{
    const moe_json named = moe_json_get(root, "transformers_weights");
    checkpoint->weights.file = moe_json_text(named, NULL);
    if (checkpoint->weights.file && moe_leaves_folder(checkpoint->weights.file))
        moe_json_invalid(named, "it must name a file inside the model's folder");
    if (root.fault->status)
        return;
    moe_error cause;
    moe_fault trial = {.error = &cause};
    checkpoint->store = moe_store_open(checkpoint->folder, checkpoint->weights, &trial);
    if (trial.status && trial.status != MOE_ERROR_IO)
        moe_fault_set(root.fault, trial.status, "%s", cause.message);
}

static void fill_info(moe_checkpoint *checkpoint)
{
    const moe_model *model = &checkpoint->model;
    moe_checkpoint_info *info = &checkpoint->info;
    *info = MOE_INIT(moe_checkpoint_info, .dtype = model->dtype, .num_layers = model->outline.num_layers,
                     .moe_layers = checkpoint->moe_layers, .model_type = model->type,
                     .quant_method = model->quantization.method, .folder = checkpoint->folder);
    for (uint32_t layer = 0; layer < info->num_layers; layer++)
        if (model->outline.is_moe[layer])
            checkpoint->moe_layers[info->num_moe_layers++] = layer;
}

static moe_status read_options(moe_checkpoint_options *ours, const moe_checkpoint_options *theirs, moe_error *error)
{
    *ours = MOE_INIT(moe_checkpoint_options, .reserved = 0);
    if (theirs)
        MOE_TRY(MOE_STRUCT_READ(moe_checkpoint_options, ours, theirs, error));
    const char *variant = ours->variant;
    if (variant && (!variant[0] || strchr(variant, '/') || strlen(variant) > MOE_MAX_VARIANT_BYTES))
        return moe_fail(
            error, MOE_ERROR_ARGUMENT,
            "the variant is \"%.200s\"; it is part of a file's name, so it must have 1 to %d bytes and no /", variant,
            MOE_MAX_VARIANT_BYTES);
    return moe_check_flags("moe_checkpoint_options", 0, 0, ours->reserved, error);
}

static moe_json read_config(moe_checkpoint *checkpoint, const char *text, moe_fault *fault)
{
    if (!text || fault->status)
        return moe_json_read(checkpoint->config_path, fault);
    /* Messages must not blame a file that was never read. */
    free(checkpoint->config_path);
    if (asprintf(&checkpoint->config_path, "the config given for %s", checkpoint->folder) < 0)
        checkpoint->config_path = moe_allocated(fault, NULL);
    return moe_json_read_text(text, strlen(text), checkpoint->config_path, fault);
}

static void open_folder(moe_checkpoint *checkpoint, const char *path, const char *config, moe_fault *fault)
{
    moe_locate_model(path, &checkpoint->folder, &checkpoint->config_path, fault);
    if (!fault->status && !config && !moe_path_exists(checkpoint->config_path))
        moe_refuse_gguf_folder(checkpoint->folder, fault);
    const moe_json root = read_config(checkpoint, config, fault);
    checkpoint->root = root.value;
    if (!fault->status)
        moe_model_read(&checkpoint->model, root, checkpoint->folder);
    open_weights(checkpoint, root);
    if (!fault->status)
        moe_model_settle(&checkpoint->model, checkpoint->store, fault);
}

static void open_gguf(moe_checkpoint *checkpoint, const char *path, const moe_checkpoint_options *options,
                      moe_fault *fault)
{
    if (options->variant || options->config)
        moe_fault_set(fault, MOE_ERROR_ARGUMENT, "%s: a GGUF file has no variants, and takes no config", path);
    moe_locate_file(path, &checkpoint->folder, &checkpoint->config_path, fault);
    checkpoint->gguf = fault->status ? NULL : moe_gguf_open(checkpoint->config_path, fault);
    if (checkpoint->gguf)
        moe_gguf_read_model(checkpoint->gguf, &checkpoint->model, fault);
}

moe_status moe_checkpoint_open(const char *path, moe_checkpoint **checkpoint, moe_error *error)
{
    return moe_checkpoint_open_with(path, NULL, checkpoint, error);
}

moe_status moe_checkpoint_open_with(const char *path, const moe_checkpoint_options *options,
                                    moe_checkpoint **checkpoint, moe_error *error)
{
    if (checkpoint)
        *checkpoint = NULL;
    if (!path || !checkpoint)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_checkpoint_open: path and checkpoint must not be NULL");
    moe_checkpoint_options asked;
    MOE_TRY(read_options(&asked, options, error));
    moe_checkpoint *opened = calloc(1, sizeof *opened);
    if (!opened)
        return moe_out_of_memory(error, "a checkpoint");
    if (asked.variant)
        opened->weights.variant = memcpy(opened->variant, asked.variant, strlen(asked.variant) + 1);

    moe_fault fault = {.error = error};
    const locale_t hosts = moe_use_plain_locale();
    if (moe_is_gguf(path))
        open_gguf(opened, path, &asked, &fault);
    else
        open_folder(opened, path, asked.config, &fault);
    uselocale(hosts);
    if (fault.status) {
        moe_checkpoint_close(opened);
        return fault.status;
    }
    fill_info(opened);
    *checkpoint = opened;
    return MOE_OK;
}

void moe_checkpoint_close(moe_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (uint32_t layer = 0; layer < checkpoint->info.num_layers; layer++) {
        moe_model_layer_free(checkpoint->described[layer]);
        moe_model_layer_free(checkpoint->loaded[layer]);
    }
    moe_store_close(checkpoint->store);
    moe_gguf_close(checkpoint->gguf);
    moe_model_free(&checkpoint->model);
    json_object_put(checkpoint->root);
    free(checkpoint->config_path);
    free(checkpoint->folder);
    free(checkpoint);
}

const moe_checkpoint_info *moe_checkpoint_get_info(const moe_checkpoint *checkpoint)
{
    return checkpoint ? &checkpoint->info : NULL;
}

/* ---- Layers ---- */

static moe_status check_layer(const moe_checkpoint *checkpoint, uint32_t layer, moe_error *error)
{
    if (!checkpoint)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the checkpoint must not be NULL");
    const moe_checkpoint_info *info = &checkpoint->info;
    if (layer < info->num_layers && checkpoint->model.outline.is_moe[layer])
        return MOE_OK;
    if (layer < info->num_layers)
        moe_set_message(error, "%s: layer %u is dense, with no experts", checkpoint->config_path, layer);
    else
        moe_set_message(error, "%s: there is no layer %u, since %s is %u", checkpoint->config_path, layer,
                        checkpoint->gguf ? "the number of layers" : "num_hidden_layers", info->num_layers);
    const uint32_t shown = MOE_MIN(info->num_moe_layers - 1, 3);
    moe_append(error, "; %s ", info->num_moe_layers == 1 ? "the only MoE layer is" : "the MoE layers are");
    for (uint32_t i = 0; i < shown; i++)
        moe_append(error, "%u, ", info->moe_layers[i]);
    moe_append(error, "%s%u", shown + 1 < info->num_moe_layers ? "..., " : "",
               info->moe_layers[info->num_moe_layers - 1]);
    return MOE_ERROR_ARGUMENT;
}

/* The caller holds the lock. */
static moe_model_layer *describe(moe_checkpoint *checkpoint, uint32_t layer, moe_fault *fault)
{
    if (!checkpoint->described[layer]) {
        const locale_t hosts = moe_use_plain_locale();
        if (checkpoint->gguf)
            moe_guard_mappings();
        checkpoint->described[layer] = checkpoint->gguf
                                           ? moe_gguf_read_layer(checkpoint->gguf, &checkpoint->model, layer, fault)
                                           : moe_model_layer_describe(&checkpoint->model, layer, fault);
        uselocale(hosts);
    }
    return checkpoint->described[layer];
}

moe_status moe_checkpoint_config(moe_checkpoint *checkpoint, uint32_t layer, moe_layer_config *config, moe_error *error)
{
    MOE_TRY(check_layer(checkpoint, layer, error));
    moe_fault fault = {.error = error};
    moe_lock(&checkpoint->lock);
    const moe_model_layer *described = describe(checkpoint, layer, &fault);
    moe_unlock(&checkpoint->lock);
    if (!described)
        return fault.status;
    return MOE_STRUCT_WRITE_ALL(moe_layer_config, config, &described->architecture.config, error);
}

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    const moe_model_layer *layer = context;
    const uint32_t experts = role <= MOE_ROLE_DOWN ? layer->architecture.config.num_experts : 1;
    if ((uint32_t)role >= MOE_NUM_ROLES || expert >= experts ||
        !layer->matrices[moe_matrix_index(role, expert)].struct_size)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "layer %u of the checkpoint has no matrix of role %d for expert %u",
                        layer->index, (int)role, expert);
    moe_guard_mappings();
    MOE_TRY(moe_mapping_confirm(layer->files[moe_matrix_index(role, expert)], error));
    return MOE_STRUCT_WRITE_ALL(moe_matrix, matrix, &layer->matrices[moe_matrix_index(role, expert)], error);
}

static void confirm_files(const moe_model_layer *layer, moe_fault *fault)
{
    const moe_mapping *last = NULL;
    for (size_t i = 0; i < moe_num_matrices(&layer->architecture) && !fault->status; i++) {
        if (layer->files[i] && layer->files[i] != last) {
            last = layer->files[i];
            moe_confirm_file(last, fault);
        }
    }
}

/* The caller holds the lock. */
static moe_model_layer *load(moe_checkpoint *checkpoint, uint32_t layer, moe_fault *fault)
{
    moe_guard_mappings();
    moe_model_layer *described = describe(checkpoint, layer, fault);
    if (described && checkpoint->gguf) { /* whose header has told all */
        confirm_files(described, fault);
        return fault->status ? NULL : described;
    }
    if (described && !checkpoint->store)
        checkpoint->store = moe_store_open(checkpoint->folder, checkpoint->weights, fault);
    if (!fault->status)
        moe_store_read_names(checkpoint->store, fault);
    if (!fault->status && !checkpoint->loaded[layer])
        checkpoint->loaded[layer] = moe_model_layer_load(&checkpoint->model, described, checkpoint->store, fault);
    if (checkpoint->model.is_unsettled)
        moe_fault_set(fault, MOE_ERROR_IO,
                      "%s: only the tensors can tell what this config means, and some were missing when it was opened; "
                      "open it again once they are all there",
                      checkpoint->config_path);
    if (fault->status)
        return NULL;
    confirm_files(checkpoint->loaded[layer], fault);
    return fault->status ? NULL : checkpoint->loaded[layer];
}

moe_status moe_checkpoint_load(moe_checkpoint *checkpoint, uint32_t layer, moe_layer_config *config,
                               moe_weights *weights, moe_error *error)
{
    MOE_TRY(check_layer(checkpoint, layer, error));
    moe_fault fault = {.error = error};
    moe_lock(&checkpoint->lock);
    const locale_t hosts = moe_use_plain_locale();
    moe_model_layer *loaded = load(checkpoint, layer, &fault);
    uselocale(hosts);
    moe_unlock(&checkpoint->lock);
    if (!loaded)
        return fault.status;
    const moe_weights module = MOE_INIT(moe_weights, .context = loaded, .get = get_matrix);
    MOE_TRY(MOE_STRUCT_WRITE_ALL(moe_layer_config, config, &loaded->architecture.config, error));
    return MOE_STRUCT_WRITE_ALL(moe_weights, weights, &module, error);
}
