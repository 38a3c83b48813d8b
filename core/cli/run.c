#include "cache.h"
#include "verify/call.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

static const char tensor_name[] = "hidden_states";

static moe_status take_input(const char *path, const moe_tensor_file *file, moe_layer_config *config, batch *tokens,
                             moe_error *error)
{
    moe_tensor tensor = {.struct_size = sizeof tensor};
    MOE_TRY(moe_tensor_file_get(file, tensor_name, &tensor, error));
    if (tensor.cols != config->hidden_size)
        return report(error, MOE_ERROR_FORMAT, "%s: %s has %" PRIu64 " columns, but the model's hidden size is %u",
                      path, tensor_name, tensor.cols, config->hidden_size);
    if (tensor.rows > MOE_MAX_TOKENS)
        return report(error, MOE_ERROR_FORMAT, "%s: %s has %" PRIu64 " tokens, and the limit is %d", path, tensor_name,
                      tensor.rows, MOE_MAX_TOKENS);
    config->dtype = tensor.dtype;
    config->max_tokens = (uint32_t)MOE_MAX(tensor.rows, 1);
    *tokens = batch_for(config, (uint32_t)tensor.rows);
    MOE_TRY(batch_read_token_ids(tokens, config->router, file, path, error));
    tokens->input = allocate(tensor.rows * tensor.cols, sizeof *tokens->input);
    return moe_convert(MOE_F32, tokens->input, tensor.dtype, tensor.data, tensor.rows * tensor.cols, error);
}

/* The input settles the config's dtype and its most tokens. */
static moe_status read_input(const char *path, moe_layer_config *config, batch *tokens, moe_error *error)
{
    moe_tensor_file *file = NULL;
    MOE_TRY(moe_tensor_file_open(path, &file, error));
    moe_status status = take_input(path, file, config, tokens, error);
    moe_tensor_file_close(file);
    return status;
}

static bool same_file(const struct stat *one, const struct stat *other)
{
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

/* By identity, since the files of a cached model are links, and go by two names. */
static bool folder_has_file(const char *folder, const struct stat *file)
{
    DIR *entries = opendir(folder);
    bool found = false;
    struct stat facts;
    for (const struct dirent *entry; entries && !found && (entry = readdir(entries));)
        found = fstatat(dirfd(entries), entry->d_name, &facts, 0) == 0 && same_file(&facts, file);
    if (entries)
        closedir(entries);
    return found;
}

/* A new model.safetensors would hide a model's shards, and a new JSON file could change what they mean. */
static bool would_join_model(const char *path, const char *folder)
{
    char copy[PATH_MAX];
    struct stat parent;
    struct stat model;
    snprintf(copy, sizeof copy, "%s", path);
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    return (fnmatch("model*.safetensors", name, 0) == 0 || fnmatch("*.json", name, 0) == 0) &&
           stat(dirname(copy), &parent) == 0 && stat(folder, &model) == 0 && same_file(&parent, &model);
}

/* A file of activations may be written again, and keeps its other tensors. Weights and a model's files may not. */
static moe_status check_output(const session *self, moe_error *error)
{
    const char *path = self->options->output;
    const char *folder = moe_checkpoint_get_info(self->checkpoint)->folder;
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    const bool has_tensors = moe_tensor_file_open(path, &file, NULL) == MOE_OK;
    const bool has_activations = has_tensors && moe_tensor_file_get(file, tensor_name, &tensor, NULL) == MOE_OK;
    moe_tensor_file_close(file);
    struct stat facts;
    const bool is_models = !has_activations && stat(path, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_size > 0 &&
                           folder_has_file(folder, &facts);
    if (is_models || would_join_model(path, folder))
        return report(error, MOE_ERROR_ARGUMENT, "--output: %s belongs to the model in %s; name another file", path,
                      folder);
    if (has_tensors && !has_activations)
        return report(error, MOE_ERROR_ARGUMENT,
                      "--output: %s holds tensors, and none is %s: they may be a model's weights; name another file",
                      path, tensor_name);
    return MOE_OK;
}

static moe_status write_output(const char *path, const batch *tokens, const float *values, moe_error *error)
{
    size_t count = (size_t)tokens->tokens * tokens->hidden_size;
    void *data = allocate(count, moe_dtype_bits(tokens->dtype) / 8);
    moe_tensor tensor =
        MOE_INIT(moe_tensor, .dtype = tokens->dtype, .rows = tokens->tokens, .cols = tokens->hidden_size, .data = data);
    moe_status status = moe_convert(tokens->dtype, data, MOE_F32, values, count, error);
    if (status == MOE_OK)
        status = moe_tensor_file_write(path, tensor_name, &tensor, error);
    free(data);
    return status;
}

/* One rank is on the device at a time, so a layer that is too large for it can still run in shards. */
static moe_status add_ranks(session *self, moe_device *device, const model_layer *layer, const batch *tokens,
                            float *sum, moe_error *error)
{
    const options *parsed = self->options;
    uint32_t ranks = parsed->tp * parsed->ep;
    size_t count = (size_t)tokens->tokens * tokens->hidden_size;
    float *share = ranks > 1 ? allocate(count, sizeof *share) : NULL;
    moe_status status = MOE_OK;
    batch summed = *tokens;
    if (needs_sums(&layer->config, ranks))
        summed.sums = allocate((size_t)tokens->tokens * tokens->sum_size, sizeof *summed.sums);
    for (uint32_t turn = summed.sums ? 0 : ranks; turn < 2 * ranks && status == MOE_OK; turn++) {
        const uint32_t rank = turn < ranks ? turn : turn - ranks;
        char label[48] = "Loading";
        if (ranks > 1)
            snprintf(label, sizeof label, "Loading rank %u of %u", rank + 1, ranks);
        moe_prepare_options loading = progress_options(label);
        moe_layer_config config = rank_config(&layer->config, parsed->tp, parsed->ep, rank);
        moe_layer *prepared = NULL;
        moe_cache *cache = NULL;
        status = parsed->expert_cache
                     ? prepare_cached(self, device, &config, &layer->weights, &loading, &cache, &prepared, error)
                     : prepare_on(device, &config, forced_name(self), &layer->weights, &loading, &prepared, error);
        if (status == MOE_OK) {
            progress("Running", rank, ranks);
            status = turn < ranks ? call_add_sums(device, prepared, &summed, error)
                                  : call_once(device, prepared, &summed, POISON_NAN, rank == 0 ? sum : share, error);
        }
        for (size_t i = 0; share && turn > ranks && i < count; i++)
            sum[i] += share[i];
        moe_cache_info info = {.struct_size = sizeof info};
        if (status == MOE_OK && cache && turn == ranks && moe_cache_get_info(cache, &info, NULL) == MOE_OK)
            report_cache(self, &info);
        moe_layer_free(prepared);
        moe_cache_free(cache);
    }
    free(summed.sums);
    free(share);
    return status;
}

static moe_status run_layer(session *self, const model_layer *layer, const batch *tokens, moe_error *error)
{
    const options *parsed = self->options;
    moe_layer_config config = rank_config(&layer->config, parsed->tp, parsed->ep, 0);
    float *output = allocate((size_t)tokens->tokens * tokens->hidden_size, sizeof *output);
    choice chosen;
    moe_status status = choose_backend(self, &config, &chosen, error);
    if (status == MOE_OK) {
        say_choice(self, &chosen);
        status = add_ranks(self, chosen.device, layer, tokens, output, error);
    }
    if (status == MOE_OK)
        status = write_output(parsed->output, tokens, output, error);
    if (status == MOE_OK) {
        put_text(self->json, "backend", chosen.backend);
        put_count(self->json, "layer", layer->index);
        put_count(self->json, "tokens", tokens->tokens);
        json_object_object_add(self->json, "verdicts", json_object_get(chosen.verdicts));
        say("Layer %u%s: %s", layer->index, parsed->tp * parsed->ep > 1 ? ", first rank" : "",
            routed_format_text(&config).text);
        report_parts(chosen.plan, self->json);
        say("Wrote %u token%s in %s to %s", tokens->tokens, plural(tokens->tokens), moe_dtype_name(tokens->dtype),
            parsed->output);
    }
    choice_free(&chosen);
    free(output);
    return status;
}

static moe_status run(session *self, moe_error *error)
{
    MOE_TRY(check_output(self, error));
    model_layer layer;
    batch tokens = {0};
    moe_status status = model_load(self, &layer, error);
    if (status == MOE_OK)
        status = read_input(self->options->input, &layer.config, &tokens, error);
    if (status == MOE_OK)
        status = run_layer(self, &layer, &tokens, error);
    batch_free(&tokens);
    model_layer_free(&layer);
    return status;
}

const command run_command = {
    .name = "run",
    .summary = "run one MoE layer on hidden states from a file",
    .description = "Computes a whole MoE block, by default the model's first: the router, the routed experts and the\n"
                   "shared expert. With --tp or --ep it runs each rank's shard in turn, and adds them.",
    .model = MODEL_REQUIRED,
    .accepted = WITH(LAYER) | WITH(INPUT) | WITH(OUTPUT) | WITH(QUANTIZE) | WITH(QUANTIZE_SHARED) | WITH(INT8_INPUTS) |
                WITH(KEEP_INPUTS) | WITH(EXPERT_CACHE) | WITH(TP) | WITH(EP) | WITH(BACKEND) | WITH(PLATFORM) |
                WITH(DEVICE) | WITH(THREADS),
    .required = WITH(INPUT) | WITH(OUTPUT),
    .run = run,
};
