/* `moe bench --expert-cache`. A cache has a history and serves many layers, so this times a stack of them, step after
 * step: one graph of all the layers, replayed with new routing each time. */
#include "cache.h"
#include "trace.h"
#include "verify/call.h"
#include "verify/compare.h"

#include <stdlib.h>

enum {
    DEFAULT_DEPTH = 12,
    PROMPT_TOKENS = 256, /* a batch of more needs nearly every expert, so a few steps say all */
    PROMPT_STEPS = 2,
    DECODE_STEPS = 128 /* for one token; a batch has fewer */
};

static const uint32_t default_tokens[] = {1, 8, 64, 2048};

typedef struct stack {
    session *session;
    moe_device *device;
    const moe_layer_config *config;
    double tolerance;
    trace recorded; /* has no tokens without --trace */
    uint32_t depth;
    moe_cache *cache;
    moe_layer **layers;
    moe_layer *resident; /* gives the time without a cache, and judges the output */
    moe_device_rates gpu, host;
    uint64_t steps; /* so far */

    /* Of the present batch size. */
    batch tokens;
    call cached_call, resident_call;
    int32_t *ids; /* [depth][tokens][top_k], in device memory */
    bool runs_resident;
} stack;

typedef struct row {
    double microseconds; /* all of these are for one layer in one step */
    double resident_microseconds;
    double fixed_split_microseconds;      /* NAN if it was not timed */
    double hits, computed, fetched, late; /* experts */
    double computed_bytes, fetched_bytes;
    double error;
} row;

static size_t layer_pairs(const stack *self)
{
    return (size_t)self->tokens.tokens * self->tokens.top_k;
}

/* The tokens of a batch are sequences that read the trace from evenly spaced starts. */
static batch draw_routing(stack *self)
{
    const trace *recorded = &self->recorded;
    const uint32_t count = self->tokens.tokens, top_k = self->tokens.top_k;
    batch drawn = batch_for(self->config, self->depth * count);
    batch_draw_routing(&drawn, self->session->options->routing, ++self->steps);
    for (uint32_t i = 0; recorded->tokens && i < drawn.tokens; i++) {
        const uint64_t token = (self->steps - 1 + (uint64_t)(i % count) * recorded->tokens / count) % recorded->tokens;
        memcpy(drawn.ids + (size_t)i * top_k, trace_ids(recorded, token, i / count % recorded->layers),
               top_k * sizeof(int32_t));
    }
    return drawn;
}

static moe_status load_routing(stack *self, moe_error *error)
{
    batch drawn = draw_routing(self);
    const moe_status status =
        moe_device_upload(self->device, self->ids, drawn.ids, self->depth * layer_pairs(self) * sizeof(int32_t), error);
    batch_free(&drawn);
    return status;
}

static moe_status enqueue_step(void *context, moe_error *error)
{
    const stack *self = context;
    moe_run_args args = self->runs_resident ? self->resident_call.args : self->cached_call.args;
    for (uint32_t i = 0; i < self->depth; i++) {
        args.expert_ids = self->ids + i * layer_pairs(self);
        MOE_TRY(moe_layer_run(self->runs_resident ? self->resident : self->layers[i], &args, error));
    }
    return MOE_OK;
}

static moe_status replay_steps(stack *self, moe_recording *graph, uint32_t steps, double *total, moe_error *error)
{
    for (uint32_t step = 0; step < steps; step++) {
        double microseconds = 0;
        MOE_TRY(load_routing(self, error));
        MOE_TRY(moe_recording_replay(graph, &microseconds, error));
        *total += microseconds;
    }
    return MOE_OK;
}

static uint32_t count_steps(const stack *self)
{
    const options *parsed = self->session->options;
    const uint32_t count = self->tokens.tokens;
    const uint32_t usual = count > PROMPT_TOKENS ? PROMPT_STEPS : (uint32_t)(DECODE_STEPS / sqrt(count));
    const uint32_t whole_trace = count == 1 ? self->recorded.tokens * 2 / 3 : 0;
    return parsed->replays ? parsed->replays : MOE_MAX(usual, whole_trace);
}

/* Half as many steps again come first, and are not timed. The routing of the last is left for the resident layer. */
static moe_status time_cached(stack *self, moe_recording *graph, row *result, moe_error *error)
{
    const uint32_t steps = count_steps(self);
    moe_cache_info before = {.struct_size = sizeof before}, after = before;
    MOE_TRY(replay_steps(self, graph, (steps + 1) / 2, &(double){0}, error));
    MOE_TRY(moe_cache_get_info(self->cache, &before, error));
    MOE_TRY(replay_steps(self, graph, steps, &result->microseconds, error));
    MOE_TRY(moe_cache_get_info(self->cache, &after, error));
    const double runs = (double)steps * self->depth;
    *result = (row){.microseconds = result->microseconds / runs,
                    .hits = (double)(after.hits - before.hits) / runs,
                    .computed = (double)(after.computed_misses - before.computed_misses) / runs,
                    .fetched = (double)(after.fetched_misses - before.fetched_misses) / runs,
                    .late = (double)(after.late_misses - before.late_misses) / runs,
                    .computed_bytes = (double)(after.computed_bytes - before.computed_bytes) / runs,
                    .fetched_bytes = (double)(after.fetched_bytes - before.fetched_bytes) / runs};
    return MOE_OK;
}

static moe_status time_resident(const stack *self, moe_recording *graph, row *result, moe_error *error)
{
    result->resident_microseconds = INFINITY;
    for (int i = 0; i <= PROMPT_STEPS; i++) {
        double microseconds = 0;
        MOE_TRY(moe_recording_replay(graph, &microseconds, error));
        result->resident_microseconds = fmin(result->resident_microseconds, microseconds / self->depth);
    }
    return MOE_OK;
}

static moe_status judge_last_layer(stack *self, row *result, moe_error *error)
{
    const size_t values = (size_t)self->tokens.tokens * self->tokens.hidden_size;
    float *actual = allocate(2 * values, sizeof *actual), *expected = actual + values;
    moe_status status = call_read(&self->cached_call, 0, self->tokens.tokens, actual, error);
    if (status == MOE_OK)
        status = call_read(&self->resident_call, 0, self->tokens.tokens, expected, error);
    if (status == MOE_OK &&
        judge_output(actual, expected, &self->tokens, self->tolerance, &result->error, error) != MOE_OK)
        status = report(error, MOE_ERROR_DEVICE, "with %u tokens, the cached layer disagrees with the resident one: %s",
                        self->tokens.tokens, error->message);
    free(actual);
    return status;
}

static moe_status time_both(stack *self, row *result, moe_error *error)
{
    MOE_TRY(call_open(&self->cached_call, self->device, self->layers[0], &self->tokens, error));
    MOE_TRY(call_open(&self->resident_call, self->device, self->resident, &self->tokens, error));
    MOE_TRY(moe_device_allocate(self->device, self->depth * layer_pairs(self) * sizeof(int32_t), (void **)&self->ids,
                                error));
    for (int resident = 0; resident < 2; resident++) {
        moe_recording *graph = NULL;
        self->runs_resident = resident;
        moe_status status = moe_device_record(self->device, enqueue_step, self, &graph, error);
        if (status == MOE_OK)
            status = resident ? time_resident(self, graph, result, error) : time_cached(self, graph, result, error);
        moe_recording_free(graph);
        MOE_TRY(status);
    }
    return judge_last_layer(self, result, error);
}

/* The first `kept` experts of each layer are taken to be on the GPU. */
static moe_status time_cpu_share(stack *self, moe_layer *const *layers, moe_run_args args, int32_t kept, row *result,
                                 moe_error *error)
{
    const uint32_t steps = count_steps(self), untimed = (steps + 1) / 2;
    moe_status status = MOE_OK;
    double seconds = 0;
    for (uint32_t step = 0; status == MOE_OK && step < untimed + steps; step++) {
        batch drawn = draw_routing(self);
        for (size_t i = 0; i < self->depth * layer_pairs(self); i++)
            drawn.ids[i] = drawn.ids[i] < kept ? -1 : drawn.ids[i];
        const double start = seconds_now();
        for (uint32_t i = 0; status == MOE_OK && i < self->depth; i++) {
            args.expert_ids = drawn.ids + i * layer_pairs(self);
            status = moe_layer_run(layers[i], &args, error);
        }
        seconds += step < untimed ? 0 : seconds_now() - start;
        batch_free(&drawn);
    }
    result->fixed_split_microseconds = 1e6 * seconds / steps / self->depth;
    return status;
}

/* The least that a fixed split of the same GPU memory takes: the CPU's part on all its threads, with no hand-over. Only
 * under uniform routing is any choice of experts as good as another. */
static moe_status time_fixed_split(stack *self, row *result, moe_error *error)
{
    result->fixed_split_microseconds = NAN;
    if (self->recorded.tokens || self->session->options->routing != ROUTING_UNIFORM ||
        self->tokens.tokens > PROMPT_TOKENS)
        return MOE_OK;
    moe_cache_info info = {.struct_size = sizeof info};
    MOE_TRY(moe_cache_get_info(self->cache, &info, error));
    const double share = (double)info.device_bytes / (double)info.expert_bytes;
    moe_device *cpu = session_device(self->session, MOE_PLATFORM_CPU);
    moe_layer_config config = *self->config;
    config.router = NULL;
    config.shared = NULL;
    moe_plan *plan = NULL;
    moe_layer **layers = (moe_layer **)allocate(self->depth, sizeof(moe_layer *));
    bool is_shared = moe_plan_create(cpu, &config, "cpu", &plan, NULL) == MOE_OK;
    for (uint32_t i = 0; is_shared && i < self->depth; i++)
        is_shared = moe_cache_share(self->layers[i], plan, &layers[i], NULL) == MOE_OK;
    call on_cpu = {0};
    moe_status status = is_shared ? call_open(&on_cpu, cpu, layers[0], &self->tokens, error) : MOE_OK;
    if (is_shared && status == MOE_OK)
        status = time_cpu_share(self, layers, on_cpu.args, (int32_t)lround(share * config.num_experts), result, error);
    call_close(&on_cpu);
    for (uint32_t i = 0; i < self->depth; i++)
        moe_layer_free(layers[i]);
    free((void *)layers);
    moe_plan_free(plan);
    return status;
}

static moe_status time_row(stack *self, uint32_t tokens, row *result, moe_error *error)
{
    if ((uint64_t)tokens * self->depth > MOE_MAX_TOKENS)
        return report(error, MOE_ERROR_ARGUMENT, "--tokens times --depth is more than %d", MOE_MAX_TOKENS);
    self->tokens = batch_for(self->config, tokens);
    batch_draw_input(&self->tokens, tokens);
    batch_draw_routing(&self->tokens, ROUTING_UNIFORM, tokens);
    moe_status status = time_both(self, result, error);
    if (status == MOE_OK)
        status = time_fixed_split(self, result, error);
    (void)moe_device_wait(self->device, NULL);
    moe_device_free(self->device, self->ids);
    self->ids = NULL;
    call_close(&self->cached_call);
    call_close(&self->resident_call);
    batch_free(&self->tokens);
    return status;
}

static void report_row(const stack *self, uint32_t tokens, const row *result, json_object *entry)
{
    const double needed = result->hits + result->computed + result->fetched;
    const double hit_rate = needed > 0 ? result->hits / needed : 1;
    const bool is_skewed = self->session->options->routing == ROUTING_SKEWED;
    put_count(entry, "tokens", tokens);
    put_count(entry, "depth", self->depth);
    put_text(entry, "routing", self->recorded.tokens ? "trace" : is_skewed ? "skewed" : "uniform");
    put_real(entry, "microseconds", result->microseconds);
    put_real(entry, "resident_microseconds", result->resident_microseconds);
    put_real(entry, "fixed_split_microseconds", result->fixed_split_microseconds);
    put_real(entry, "hit_rate", hit_rate);
    put_real(entry, "computed_bytes", result->computed_bytes);
    put_real(entry, "fetched_bytes", result->fetched_bytes);
    put_real(entry, "late_misses", result->late);
    put_real(entry, "error", result->error);
    say("%6u %11.1f %11.1f %6.1f%% %9.2f %9.2f %12.1f %10.1f %8.2g%s", tokens, result->microseconds,
        result->resident_microseconds, 100 * hit_rate, result->computed_bytes / 1e6, result->fetched_bytes / 1e6,
        (result->computed_bytes + result->fetched_bytes) / result->microseconds / 1e3,
        result->fetched_bytes / result->microseconds / 1e3, result->error,
        result->late > 0 ? "  the CPU was late" : "");
    if (!isnan(result->fixed_split_microseconds))
        say("%6s %11.1f at least, with a fixed split", "", result->fixed_split_microseconds);
}

static moe_status open_trace(stack *self, moe_error *error)
{
    const char *path = self->session->options->trace;
    if (!path)
        return MOE_OK;
    MOE_TRY(trace_read(path, &self->recorded, error));
    if (self->recorded.top_k != self->config->top_k || self->recorded.experts > self->config->num_experts)
        return report(error, MOE_ERROR_ARGUMENT, "%s picks %u of at least %u experts, but the layer picks %u of %u",
                      path, self->recorded.top_k, self->recorded.experts, self->config->top_k,
                      self->config->num_experts);
    return MOE_OK;
}

static moe_status open_stack(stack *self, const moe_plan *plan, const moe_weights *weights, moe_error *error)
{
    session *current = self->session;
    MOE_TRY(open_trace(self, error));
    self->depth = current->options->depth ? current->options->depth
                  : self->recorded.layers ? self->recorded.layers
                  : current->checkpoint   ? moe_checkpoint_get_info(current->checkpoint)->num_moe_layers
                                          : DEFAULT_DEPTH;
    self->layers = (moe_layer **)allocate(self->depth, sizeof(moe_layer *));
    MOE_TRY(moe_device_measure(self->device, &self->gpu, error));
    MOE_TRY(moe_device_measure(session_device(current, MOE_PLATFORM_CPU), &self->host, error));
    MOE_TRY(moe_layer_prepare(plan, weights, NULL, &self->resident, error));
    const double start = seconds_now();
    MOE_TRY(cache_for(current, self->device, plan, self->depth, &self->cache, error));
    for (uint32_t i = 0; i < self->depth; i++) {
        progress("Loading", i, self->depth);
        MOE_TRY(moe_cache_prepare(self->cache, plan, weights, NULL, &self->layers[i], error));
    }
    moe_cache_info info = {.struct_size = sizeof info};
    MOE_TRY(moe_cache_get_info(self->cache, &info, error));
    json_object *object = report_cache(current, &info);
    put_real(object, "host_read_bytes_per_second", self->host.read_bytes_per_second);
    put_real(object, "link_bytes_per_second", self->gpu.link_bytes_per_second);
    say("Loaded %u layers in %.3g s. The host reads %.4g GB/s, and the link carries %.3g GB/s.", self->depth,
        seconds_now() - start, self->host.read_bytes_per_second / 1e9, self->gpu.link_bytes_per_second / 1e9);
    return MOE_OK;
}

moe_status bench_cache(session *current, const choice *chosen, const moe_layer_config *config,
                       const moe_weights *weights, const char *shape_name, const char *format_name,
                       json_object *results, moe_error *error)
{
    const options *parsed = current->options;
    stack self = {.session = current,
                  .device = chosen->device,
                  .config = config,
                  .tolerance = tolerance_for(config, quantizing_parts(chosen->plan)),
                  .gpu.struct_size = sizeof self.gpu,
                  .host.struct_size = sizeof self.host};
    if (json_object_array_length(results))
        say_blank();
    say_choice(current, chosen);
    moe_status status = open_stack(&self, chosen->plan, weights, error);
    if (status == MOE_OK) {
        say_blank();
        say("%s in %s, for each layer:", shape_name, format_name);
        say("%6s %11s %11s %7s %9s %9s %12s %10s %8s", "tokens", "time (us)", "resident", "hits", "CPU (MB)",
            "link (MB)", "misses GB/s", "link GB/s", "error");
    }
    for (size_t i = 0; status == MOE_OK && i < (parsed->num_tokens ? parsed->num_tokens : MOE_COUNT_OF(default_tokens));
         i++) {
        const uint32_t tokens = (parsed->num_tokens ? parsed->tokens : default_tokens)[i];
        row result = {0};
        status = time_row(&self, tokens, &result, error);
        if (status != MOE_OK)
            break;
        json_object *entry = append_object(results);
        put_text(entry, "shape", shape_name);
        put_text(entry, "format", format_name);
        put_text(entry, "backend", chosen->backend);
        report_row(&self, tokens, &result, entry);
    }
    for (uint32_t i = 0; i < self.depth; i++)
        moe_layer_free(self.layers[i]);
    free((void *)self.layers);
    free(self.recorded.ids);
    moe_layer_free(self.resident);
    moe_cache_free(self.cache);
    return status;
}
