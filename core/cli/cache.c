#include "cache.h"

#include "verify/call.h"

#include <inttypes.h>
#include <stdlib.h>

/* Measured on an H100 and its host: what a block of one token takes beside its bytes, with the cache's launches, and
 * the time of the misses over that of reading them at the host's rate, or at the link's if the CPU takes no part. */
static const double LAYER_SECONDS = 30e-6;
static const double MISS_SLOWNESS = 1.4;
static const double LINK_SLOWNESS = 1.2;

moe_status cache_for(const session *self, moe_device *device, const moe_plan *plan, uint32_t layers, moe_cache **cache,
                     moe_error *error)
{
    const moe_plan **plans = (const moe_plan **)allocate(layers, sizeof(moe_plan *));
    for (uint32_t i = 0; i < layers; i++)
        plans[i] = plan;
    const moe_cache_config config =
        MOE_INIT(moe_cache_config, .size = self->options->expert_cache, .plans = plans, .num_plans = layers);
    const moe_status status = moe_cache_create(device, &config, cache, error);
    free((void *)plans);
    return status;
}

moe_status prepare_cached(const session *self, moe_device *device, const moe_layer_config *config,
                          const moe_weights *weights, const moe_prepare_options *loading, moe_cache **cache,
                          moe_layer **layer, moe_error *error)
{
    moe_plan *plan = NULL;
    moe_status status = plan_or_fail(device, config, forced_name(self), &plan, error);
    if (status == MOE_OK)
        status = cache_for(self, device, plan, 1, cache, error);
    if (status == MOE_OK)
        status = moe_cache_prepare(*cache, plan, weights, loading, layer, error);
    moe_plan_free(plan);
    return status;
}

static double resident_share(const moe_cache_info *info)
{
    return info->experts ? (double)info->resident_experts / (double)info->experts : 1;
}

json_object *report_cache(session *self, const moe_cache_info *info)
{
    json_object *object = json_object_new_object();
    json_object_object_add(self->json, "expert_cache", object);
    put_count(object, "experts", info->experts);
    put_count(object, "resident_experts", info->resident_experts);
    put_count(object, "expert_bytes", info->expert_bytes);
    put_count(object, "device_bytes", info->device_bytes);
    put_count(object, "other_bytes", info->other_bytes);
    put_count(object, "host_bytes", info->host_bytes);
    say("Expert cache: %s of the GPU holds %" PRIu64 " of %" PRIu64 " experts (%.0f%%), with %s of pinned host memory",
        bytes_text(info->device_bytes).text, info->resident_experts, info->experts, 100 * resident_share(info),
        bytes_text(info->host_bytes).text);
    return object;
}

/* ---- probe ---- */

typedef struct forecast {
    moe_device *device;
    moe_plan **plans; /* one for each layer, of which equal ones are the same */
    uint32_t layers;
    double token_experts; /* that one token picks in all the layers, on this rank */
    moe_cache_info info;
    moe_device_rates gpu, host;
} forecast;

static moe_status plan_kinds(session *self, const layer_kind *kinds, forecast *model, moe_error *error)
{
    const options *parsed = self->options;
    for (const layer_kind *kind = kinds; kind; kind = kind->next) {
        const moe_layer_config config = rank_config(&kind->first.config, parsed->tp, parsed->ep, 0);
        choice chosen;
        const moe_status status = choose_backend(self, &config, &chosen, error);
        for (uint32_t i = 0; status == MOE_OK && i < kind->count; i++)
            model->plans[model->layers++] = chosen.plan;
        model->device = model->device ? model->device : chosen.device;
        model->token_experts += (double)kind->count * config.top_k / parsed->ep;
        chosen.plan = NULL;
        choice_free(&chosen);
        MOE_TRY(status);
    }
    return MOE_OK;
}

/* A rate that is unknown is 0, and then costs nothing. */
static double seconds_for(double bytes, double rate)
{
    return rate > 0 ? bytes / rate : 0;
}

static double decode_seconds(const forecast *model, double hit_rate, double miss_bytes_per_second)
{
    const double share = model->token_experts / (double)model->info.experts;
    return model->layers * LAYER_SECONDS +
           seconds_for(hit_rate * share * (double)model->info.expert_bytes, model->gpu.read_bytes_per_second) +
           seconds_for((1 - hit_rate) * share * (double)model->info.host_bytes, miss_bytes_per_second);
}

/* Routing without any locality hits as often as chance does. Trained Granite's miss rate is about the square of that
 * one's. */
static void say_speed(const forecast *model, json_object *object)
{
    const double least = resident_share(&model->info), likely = 1 - (1 - least) * (1 - least);
    const double link = model->gpu.link_bytes_per_second;
    const double prefill = link > 0 ? (1 - least) * (double)model->info.host_bytes / link : NAN;
    const double both = model->host.read_bytes_per_second / MISS_SLOWNESS;
    const double worst = decode_seconds(model, least, both), usual = decode_seconds(model, likely, both);
    const double link_only = link > 0 ? decode_seconds(model, least, link / LINK_SLOWNESS) : NAN;
    put_real(object, "host_read_bytes_per_second", model->host.read_bytes_per_second);
    put_real(object, "link_bytes_per_second", link > 0 ? link : NAN);
    put_real(object, "worst_decode_seconds", worst);
    put_real(object, "likely_decode_seconds", usual);
    put_real(object, "link_only_decode_seconds", link_only);
    put_real(object, "prefill_seconds", prefill);
    say("  Decode:  about %.3g ms a token in these layers at %.0f%% hits, and at worst %.3g ms at %.0f%%; the host "
        "reads %.3g GB/s",
        1e3 * usual, 100 * likely, 1e3 * worst, 100 * least, model->host.read_bytes_per_second / 1e9);
    if (link > 0)
        say("           at worst %.3g ms without the CPU: with FP4 inputs, batch invariance or no cpu plugin",
            1e3 * link_only);
    if (link > 0)
        say("  Prefill: at least %.3g ms for a batch of any length; the link carries %.3g GB/s", 1e3 * prefill,
            link / 1e9);
    else
        say("  Prefill: each batch takes %s over the link",
            bytes_text((uint64_t)((1 - least) * (double)model->info.host_bytes)).text);
}

static moe_status measure_host(const session *self, moe_device_rates *rates, moe_error *error)
{
    moe_device *cpu = NULL;
    moe_status status = moe_device_open(self->runtime, MOE_PLATFORM_CPU, 0, &cpu, error);
    if (status == MOE_OK)
        status = moe_device_measure(cpu, rates, error);
    moe_device_close(cpu);
    return status;
}

static moe_status say_forecast(session *self, forecast *model, moe_error *error)
{
    const moe_cache_config config =
        MOE_INIT(moe_cache_config, .size = self->options->expert_cache, .plans = (const moe_plan *const *)model->plans,
                 .num_plans = model->layers);
    MOE_TRY(moe_cache_estimate(model->device, &config, &model->info, error));
    const bool is_real = moe_device_get_info(model->device)->index >= 0;
    say_blank();
    json_object *object = report_cache(self, &model->info);
    put_flag(object, "memory_checked", is_real);
    say("  %s the MoE layers' other parts take %s. Attention, embeddings and the KV cache are not counted.",
        is_real ? "It fits:" : "A target's memory is unknown;", bytes_text(model->info.other_bytes).text);
    if (!model->info.host_bytes)
        return MOE_OK;
    /* Measuring takes memory of its own, which a small GPU may lack. */
    if (is_real)
        (void)moe_device_measure(model->device, &model->gpu, NULL);
    MOE_TRY(measure_host(self, &model->host, error));
    if (model->host.read_bytes_per_second > 0)
        say_speed(model, object);
    return MOE_OK;
}

moe_status probe_cache(session *self, const layer_kind *kinds, moe_error *error)
{
    forecast model = {
        .plans = (moe_plan **)allocate(moe_checkpoint_get_info(self->checkpoint)->num_moe_layers, sizeof(moe_plan *)),
        .info.struct_size = sizeof model.info,
        .gpu.struct_size = sizeof model.gpu,
        .host.struct_size = sizeof model.host};
    moe_status status = plan_kinds(self, kinds, &model, error);
    if (status == MOE_OK)
        status = say_forecast(self, &model, error);
    for (uint32_t i = 0; i < model.layers; i++) {
        if (i + 1 == model.layers || model.plans[i] != model.plans[i + 1])
            moe_plan_free(model.plans[i]);
    }
    free((void *)model.plans);
    return status;
}
