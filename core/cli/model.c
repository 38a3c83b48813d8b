#include "model.h"

#include "verify/call.h"

#include <stdlib.h>

/* ---- What the options change ---- */

static bool same_format(const moe_format *one, const moe_format *other)
{
    return memcmp(one, other, sizeof *one) == 0;
}

bool same_expert_format(const moe_expert_format *one, const moe_expert_format *other, const moe_activation *activation)
{
    return same_format(&one->up, &other->up) && same_format(&one->down, &other->down) &&
           (activation->flags & MOE_ACTIVATION_UNGATED || same_format(&one->gate, &other->gate));
}

/* Returns whether any matrix was unquantized. */
static bool quantize_expert(moe_expert_format *format, const moe_expert_format *target)
{
    moe_format *matrices[] = {&format->gate, &format->up, &format->down};
    const moe_format *targets[] = {&target->gate, &target->up, &target->down};
    bool any = false;
    for (size_t i = 0; i < MOE_COUNT_OF(matrices); i++) {
        if (moe_is_float(matrices[i]->element)) {
            *matrices[i] = *targets[i];
            any = true;
        }
    }
    return any;
}

/* A name says nothing of the inputs' quantization or the scales' type, which checkpoints choose freely. */
static bool goes_by_name(const moe_format *format, const moe_format *named)
{
    return format->element == named->element && format->block_rows == named->block_rows &&
           format->block_cols == named->block_cols;
}

/* Returns whether there was anything for the quantizing options to do. */
static bool quantize_layer(const session *self, model_layer *layer)
{
    moe_layer_config *config = &layer->config;
    const moe_format *format = &self->options->quantize.format;
    const moe_expert_format target = {*format, *format, *format};
    bool any = false;
    layer->formats = allocate(config->num_formats, sizeof *layer->formats);
    for (uint32_t i = 0; i < config->num_formats; i++) {
        layer->formats[i] = config->formats[i];
        if (given(self, WITH(QUANTIZE)))
            any |= quantize_expert(&layer->formats[i], &target);
    }
    config->formats = layer->formats;
    config->flags |= MOE_LAYER_QUANTIZE;
    if (config->shared) {
        bool like_routed = given(self, WITH(QUANTIZE_SHARED)) || goes_by_name(&layer->formats[0].up, format);
        layer->shared = *config->shared;
        config->shared = &layer->shared;
        any |= quantize_expert(&layer->shared.format, like_routed ? &layer->formats[0] : &target);
    }
    return any;
}

/* Sets `*quantized` if the layer gave the quantizing options something to do. */
static void apply_options(const session *self, model_layer *layer, bool *quantized)
{
    if (given(self, WITH(DTYPE)))
        layer->config.dtype = self->options->dtype;
    if (given(self, WITH(INT8_INPUTS)))
        layer->config.flags |= MOE_LAYER_ALLOW_INT8_INPUTS;
    if (given(self, WITH(KEEP_INPUTS)))
        layer->config.flags |= MOE_LAYER_KEEP_INPUTS;
    if (given(self, WITH(QUANTIZE) | WITH(QUANTIZE_SHARED)))
        *quantized |= quantize_layer(self, layer);
}

/* An option that would do nothing is an error, lest the user believe that it did something. */
static moe_status check_quantized(const session *self, const moe_layer_config *config, bool quantized, moe_error *error)
{
    const char *model = self->options->model;
    if (given(self, WITH(QUANTIZE_SHARED)) && !config->shared)
        return report(error, MOE_ERROR_ARGUMENT, "--quantize-shared: %s has no shared expert", model);
    if (given(self, WITH(QUANTIZE)) && !quantized)
        return report(error, MOE_ERROR_ARGUMENT, "--quantize: the experts of %s are already quantized, as %s", model,
                      routed_format_text(config).text);
    if (given(self, WITH(QUANTIZE_SHARED)) && !quantized)
        return report(error, MOE_ERROR_ARGUMENT,
                      "--quantize-shared: the shared expert of %s is already quantized, as %s", model,
                      expert_format_text(&config->shared->format, &config->shared->activation).text);
    return MOE_OK;
}

/* ---- Layers ---- */

static model_layer empty_layer(uint32_t index)
{
    return (model_layer){
        .index = index, .config.struct_size = sizeof(moe_layer_config), .weights.struct_size = sizeof(moe_weights)};
}

moe_status model_load(session *self, model_layer *layer, moe_error *error)
{
    const moe_checkpoint_info *info = moe_checkpoint_get_info(self->checkpoint);
    *layer = empty_layer(given(self, WITH(LAYER)) ? self->options->layer : info->moe_layers[0]);
    MOE_TRY(moe_checkpoint_load(self->checkpoint, layer->index, &layer->config, &layer->weights, error));
    bool quantized = false;
    apply_options(self, layer, &quantized);
    return check_quantized(self, &layer->config, quantized, error);
}

void model_layer_free(model_layer *layer)
{
    free(layer->formats);
}

static bool same_bytes(const void *one, const void *other, size_t bytes)
{
    return one == other || (one && other && memcmp(one, other, bytes) == 0);
}

static bool same_config(const moe_layer_config *one, const moe_layer_config *other)
{
    return same_bytes(one, other, offsetof(moe_layer_config, formats)) &&
           same_bytes(one->formats, other->formats, one->num_formats * sizeof *one->formats) &&
           same_bytes(one->router, other->router, sizeof *one->router) &&
           same_bytes(one->shared, other->shared, sizeof *one->shared) &&
           same_bytes(one->latent, other->latent, sizeof *one->latent);
}

moe_status model_kinds(session *self, layer_kind **kinds, moe_error *error)
{
    const moe_checkpoint_info *info = moe_checkpoint_get_info(self->checkpoint);
    bool one_layer = given(self, WITH(LAYER));
    const uint32_t *indices = one_layer ? &self->options->layer : info->moe_layers;
    uint32_t count = one_layer ? 1 : info->num_moe_layers;
    bool quantized = false;
    *kinds = NULL;
    for (uint32_t i = 0; i < count; i++) {
        layer_kind *fresh = allocate(1, sizeof *fresh);
        fresh->first = empty_layer(indices[i]);
        moe_status status = moe_checkpoint_config(self->checkpoint, indices[i], &fresh->first.config, error);
        if (status != MOE_OK) {
            free(fresh);
            return status;
        }
        apply_options(self, &fresh->first, &quantized);
        layer_kind **place = kinds;
        while (*place && !same_config(&(*place)->first.config, &fresh->first.config))
            place = &(*place)->next;
        if (*place) {
            layer_kinds_free(fresh);
        } else {
            fresh->indices = allocate(count - i, sizeof *fresh->indices);
            *place = fresh;
        }
        (*place)->indices[(*place)->count++] = indices[i];
    }
    return *kinds ? check_quantized(self, &(*kinds)->first.config, quantized, error) : MOE_OK;
}

void layer_kinds_free(layer_kind *kinds)
{
    while (kinds) {
        layer_kind *next = kinds->next;
        model_layer_free(&kinds->first);
        free(kinds->indices);
        free(kinds);
        kinds = next;
    }
}

/* ---- Descriptions ---- */

long_text layers_text(const layer_kind *kind)
{
    long_text result;
    size_t length = (size_t)sprintf(result.text, "Layer%s ", plural(kind->count));
    for (uint32_t first = 0, last = 0; first < kind->count; first = ++last) {
        if (length + 32 > sizeof result.text) {
            sprintf(result.text + length, ", ...");
            break;
        }
        while (last + 1 < kind->count && kind->indices[last + 1] == kind->indices[last] + 1)
            last++;
        length += (size_t)sprintf(result.text + length, "%s%u", first ? ", " : "", kind->indices[first]);
        if (last > first)
            length += (size_t)sprintf(result.text + length, "-%u", kind->indices[last]);
    }
    return result;
}

long_text expert_format_text(const moe_expert_format *format, const moe_activation *activation)
{
    bool gated = !(activation->flags & MOE_ACTIVATION_UNGATED);
    char gate[160];
    char up[160];
    char down[160];
    moe_format_describe(gated ? &format->gate : &format->up, gate, sizeof gate);
    moe_format_describe(&format->up, up, sizeof up);
    moe_format_describe(&format->down, down, sizeof down);
    long_text result;
    if (strcmp(gate, up) != 0)
        snprintf(result.text, sizeof result.text, "gate %s; up %s; down %s", gate, up, down);
    else if (strcmp(up, down) != 0)
        snprintf(result.text, sizeof result.text, "%sup %s; down %s", gated ? "gate and " : "", up, down);
    else
        snprintf(result.text, sizeof result.text, "%s", up);
    return result;
}

long_text routed_format_text(const moe_layer_config *config)
{
    for (uint32_t i = 1; i < config->num_formats; i++) {
        if (!same_expert_format(&config->formats[0], &config->formats[i], &config->activation))
            return (long_text){"mixed"};
    }
    return expert_format_text(&config->formats[0], &config->activation);
}

void report_parts(const moe_plan *plan, json_object *object)
{
    static const char *const keys[] = {"experts",         "shared_expert", "router",
                                       "latent_in",       "latent_out",    [MOE_PART_SUM_NORM] = "sum_norm",
                                       "identity_experts"};
    static const char *const names[] = {"routed experts", "shared expert", "router",
                                        "latent in",      "latent out",    [MOE_PART_SUM_NORM] = "norm of the sum",
                                        "identities"};
    bool fused = moe_plan_get_info(plan)->shared_expert_fused;
    put_flag(object, "shared_expert_fused", fused);
    json_object *list = put_list(object, "parts");
    const moe_part *part = NULL;
    for (uint32_t i = 0; (part = moe_plan_part(plan, i)); i++) {
        json_object *entry = append_object(list);
        put_text(entry, "kind", keys[part->kind]);
        put_text(entry, "backend", part->backend);
        if (part->kind == MOE_PART_EXPERTS)
            say("  %-15s %s (%u of width %u)", names[part->kind], part->backend, part->num_experts,
                part->intermediate_size);
        else
            say("  %-15s %s", names[part->kind], part->backend);
    }
    if (fused)
        say("  %-15s fused with the routed experts", names[MOE_PART_SHARED]);
}

moe_status plan_every_rank(session *self, moe_device *device, const moe_layer_config *config, moe_plan_info *largest,
                           moe_error *error)
{
    const options *parsed = self->options;
    *largest = (moe_plan_info){0};
    for (uint32_t rank = 0; rank < parsed->tp * parsed->ep; rank++) {
        moe_layer_config shard = rank_config(config, parsed->tp, parsed->ep, rank);
        moe_plan *plan = NULL;
        MOE_TRY(plan_or_fail(device, &shard, forced_name(self), &plan, error));
        const moe_plan_info *info = moe_plan_get_info(plan);
        largest->shared_expert_fused |= info->shared_expert_fused;
        largest->stored_bytes = MOE_MAX(largest->stored_bytes, info->stored_bytes);
        largest->resident_bytes = MOE_MAX(largest->resident_bytes, info->resident_bytes);
        largest->peak_bytes = MOE_MAX(largest->peak_bytes, info->peak_bytes);
        moe_plan_free(plan);
    }
    return MOE_OK;
}
