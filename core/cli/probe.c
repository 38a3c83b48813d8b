#include "cache.h"
#include "verify/call.h"

static void put_choice(json_object *object, const choice *chosen, bool runs)
{
    put_text(object, "selected", runs ? chosen->backend : NULL);
    json_object_object_add(object, "verdicts", json_object_get(chosen->verdicts));
}

/* The top level of the JSON object tells of the first layer, or of the one that cannot run. */
static moe_status probe_kind(session *self, const layer_kind *kind, bool first, json_object *groups, moe_error *error)
{
    const options *parsed = self->options;
    moe_layer_config config = rank_config(&kind->first.config, parsed->tp, parsed->ep, 0);
    moe_plan_info sizes = {0};
    choice chosen;
    moe_status status = choose_backend(self, &config, &chosen, error);
    if (status == MOE_OK)
        status = plan_every_rank(self, chosen.device, &config, &sizes, error);
    if (status != MOE_OK && status != MOE_ERROR_UNSUPPORTED) {
        choice_free(&chosen);
        json_object_object_del(self->json, "selected");
        json_object_object_del(self->json, "verdicts");
        return status;
    }

    if (first || status != MOE_OK)
        put_choice(self->json, &chosen, status == MOE_OK);
    if (!first)
        say_blank();
    say("%s: %s, %s activations", layers_text(kind).text, routed_format_text(&config).text,
        moe_dtype_name(config.dtype));
    say_choice(self, &chosen);
    if (status == MOE_OK) {
        json_object *group = append_object(groups);
        put_indices(group, "layers", kind->indices, kind->count);
        put_choice(group, &chosen, true);
        say("Parts:");
        report_parts(chosen.plan, group);
        put_count(group, "resident_bytes", sizes.resident_bytes);
        put_count(group, "peak_bytes", sizes.peak_bytes);
        say("Memory: %s a layer%s, and %s while it loads", bytes_text(sizes.resident_bytes).text,
            parsed->tp * parsed->ep > 1 ? " on a rank" : "", bytes_text(sizes.peak_bytes).text);
    }
    choice_free(&chosen);
    return status;
}

static moe_status probe(session *self, moe_error *error)
{
    layer_kind *kinds = NULL;
    json_object *groups = json_object_new_array();
    moe_status status = model_kinds(self, &kinds, error);
    for (const layer_kind *kind = kinds; kind && status == MOE_OK; kind = kind->next)
        status = probe_kind(self, kind, kind == kinds, groups, error);
    if (status == MOE_OK && self->options->expert_cache)
        status = probe_cache(self, kinds, error);
    if (status == MOE_OK)
        json_object_object_add(self->json, "layer_groups", json_object_get(groups));
    json_object_put(groups);
    layer_kinds_free(kinds);
    return status;
}

const command probe_command = {
    .name = "probe",
    .summary = "say which backend would run a model, and why the others would not",
    .description = "Asks each backend, in order of priority, whether it can run the model's MoE layers. It reads only\n"
                   "the JSON files. The status is 1 if some layer cannot run, or an expert cache does not fit.",
    .model = MODEL_REQUIRED,
    .accepted = WITH(LAYER) | WITH(DTYPE) | WITH(QUANTIZE) | WITH(QUANTIZE_SHARED) | WITH(INT8_INPUTS) |
                WITH(KEEP_INPUTS) | WITH(EXPERT_CACHE) | WITH(TP) | WITH(EP) | WITH(TARGET) | WITH(BACKEND) |
                WITH(PLATFORM) | WITH(DEVICE),
    .run = probe,
};
