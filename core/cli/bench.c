#include "cache.h"
#include "timing.h"
#include "verify/compare.h"
#include "verify/synthetic.h"

static const uint32_t default_tokens[] = {1, 4, 16, 64, 256, 1024, 4096};
static const size_t default_count_on_cpu = 4;
static const double gentle_rise = 1.2; /* a sweep does not look between two sizes whose times are this close */

typedef struct bench {
    session *session;
    json_object *results;
    const moe_device *device; /* of the last table, which `rates` belong to */
    moe_device_rates rates;
    routing routing;
    uint32_t wrong_cells;
    bool any_cached;
} bench;

/* The names of a run of rows. */
typedef struct heading {
    const char *shape;
    const char *format;
    const char *backend;
    bool fused;
} heading;

static moe_status start_table(bench *self, const choice *chosen, moe_error *error)
{
    if (self->device)
        say_blank();
    self->device = chosen->device;
    self->rates = (moe_device_rates){.struct_size = sizeof self->rates};
    say_choice(self->session, chosen);
    MOE_TRY(moe_device_measure(chosen->device, &self->rates, error));
    if (self->rates.read_bytes_per_second > 0)
        say("Ceilings: %.4g GB/s from memory, %.4g TFLOP/s", self->rates.read_bytes_per_second / 1e9,
            self->rates.operations_per_second / 1e12);
    say_blank();
    say("%-16s %-13s %6s  %-12s %11s %10s %7s %8s %8s %8s", "shape", "format", "tokens", "backend", "time (us)",
        "floor (us)", "ratio", "GB/s", "TFLOP/s", "error");
    return MOE_OK;
}

static double load_rate(const workload *load)
{
    return (double)moe_plan_get_info(load->plan)->stored_bytes / load->load_seconds;
}

static short_text figure(double value, int decimals)
{
    short_text result = {"-"};
    if (isfinite(value))
        snprintf(result.text, sizeof result.text, "%.*f", decimals, value);
    return result;
}

static void report_cell(bench *self, const workload *load, const heading *names, const cell *result)
{
    uint32_t tokens = result->tokens;
    double time = result->microseconds;
    json_object *entry = append_object(self->results);
    put_text(entry, "shape", names->shape);
    put_text(entry, "format", names->format);
    put_count(entry, "tokens", tokens);
    put_text(entry, "routing",
             load->config->router              ? "router"
             : load->routing == ROUTING_SKEWED ? "skewed"
                                               : "uniform");
    put_text(entry, "backend", names->backend);
    put_real(entry, "microseconds", time);
    put_real(entry, "floor_microseconds", result->floor_microseconds);
    put_count(entry, "bytes", (uint64_t)llround(result->bytes));
    put_count(entry, "operations", (uint64_t)llround(result->operations));
    put_count(entry, "workspace_bytes", result->workspace_bytes);
    put_real(entry, "load_bytes_per_second", load_rate(load));
    put_real(entry, "error", result->error);
    put_flag(entry, "cold", result->cold);
    put_flag(entry, "shared_expert_fused", names->fused);
    put_flag(entry, "quantizes_inputs", load->quantizing & 1U << MOE_PART_EXPERTS);
    if (isnan(time)) {
        self->wrong_cells++;
        say("%-16s %-13s %6u  %-12s WRONG: %s", names->shape, names->format, tokens, names->backend,
            result->mismatch.message);
        return;
    }
    self->any_cached |= !result->cold;
    say("%-16s %-13s %6u  %-12s %11.1f %10s %7s %8.1f %8.3f %8.2g%s", names->shape, names->format, tokens,
        names->backend, time, figure(result->floor_microseconds, 1).text,
        figure(time / result->floor_microseconds, 2).text, result->bytes / time / 1e3, result->operations / time / 1e6,
        result->error, result->cold ? "" : " *");
}

static moe_status time_rows(bench *self, workload *load, const heading *names, moe_error *error)
{
    const options *parsed = self->session->options;
    const uint32_t *tokens = parsed->num_tokens ? parsed->tokens : default_tokens;
    size_t count = parsed->num_tokens;
    if (count == 0)
        count = load->device == load->cpu ? default_count_on_cpu : MOE_COUNT_OF(default_tokens);
    for (size_t i = 0; i < count; i++) {
        cell result;
        MOE_TRY(time_cell(load, tokens[i], &result, error));
        report_cell(self, load, names, &result);
    }
    return MOE_OK;
}

/* Times every power of two and the size after it, since tiles and kernels change there, and halves each interval over
 * which the time rises steeply. So it misses a cliff only if the time falls again before the next size that it tries.
 */
static moe_status sweep_rows(bench *self, workload *load, const heading *names, moe_error *error)
{
    uint32_t most = self->session->options->sweep;
    cell last;
    cell ahead[32]; /* timed but not yet reported, the nearest on top; each halves the distance from `last` */
    cell steepest[2] = {{.microseconds = 1}, {.microseconds = 0}};
    MOE_TRY(time_cell(load, 1, &last, error));
    report_cell(self, load, names, &last);
    for (size_t depth = 0; last.tokens < most;) {
        uint32_t power = 1U << (32 - __builtin_clz(last.tokens)); /* the next one */
        const cell *next = depth ? &ahead[depth - 1] : NULL;
        if (!next) {
            MOE_TRY(time_cell(load, MOE_MIN(2 * last.tokens == power ? last.tokens + 1 : power, most), ahead, error));
            depth++;
        } else if (next->tokens > last.tokens + 1 && next->microseconds > gentle_rise * last.microseconds) {
            MOE_TRY(time_cell(load, (last.tokens + next->tokens) / 2, &ahead[depth++], error));
        } else {
            if (next->tokens == last.tokens + 1 &&
                next->microseconds / last.microseconds > steepest[1].microseconds / steepest[0].microseconds &&
                next->bytes < gentle_rise * last.bytes) {
                steepest[0] = last;
                steepest[1] = *next;
            }
            last = ahead[--depth];
            report_cell(self, load, names, &last);
        }
    }
    if (steepest[0].tokens)
        say("Steepest step, of those that add under 20%% to the bytes: %+.0f%% from %u to %u tokens",
            100 * (steepest[1].microseconds / steepest[0].microseconds - 1), steepest[0].tokens, steepest[1].tokens);
    return MOE_OK;
}

static moe_status time_layer(bench *self, const moe_layer_config *config, const moe_weights *weights, heading names,
                             moe_error *error)
{
    const options *parsed = self->session->options;
    choice chosen;
    moe_status status = choose_backend(self->session, config, &chosen, error);
    if (status == MOE_OK) {
        names.backend = chosen.backend;
        names.fused = moe_plan_get_info(chosen.plan)->shared_expert_fused;
        if (given(self->session, WITH(SHARED)) && !parsed->shared_apart && !names.fused)
            status = report(error, MOE_ERROR_UNSUPPORTED, "--shared fused: this shared expert does not fuse on %s",
                            chosen.backend);
    }
    if (status == MOE_OK && parsed->expert_cache) {
        self->device = chosen.device;
        status = bench_cache(self->session, &chosen, config, weights, names.shape, names.format, self->results, error);
        choice_free(&chosen);
        return status;
    }
    if (status == MOE_OK && chosen.device != self->device)
        status = start_table(self, &chosen, error);
    if (status == MOE_OK) {
        workload load = {.config = config,
                         .weights = weights,
                         .plan = chosen.plan,
                         .device = chosen.device,
                         .cpu = session_device(self->session, MOE_PLATFORM_CPU),
                         .rates = self->rates,
                         .routing = self->routing,
                         .replays = parsed->replays,
                         .quantizing = quantizing_parts(chosen.plan)};
        load.tolerance = tolerance_for(config, load.quantizing);
        status = workload_open(&load, error);
        if (status == MOE_OK)
            status = (parsed->sweep ? sweep_rows : time_rows)(self, &load, &names, error);
        if (status == MOE_OK && parsed->model && !parsed->num_formats)
            say("Loaded %s at %.3g GB/s", bytes_text(moe_plan_get_info(chosen.plan)->stored_bytes).text,
                load_rate(&load) / 1e9);
        workload_close(&load);
    }
    choice_free(&chosen);
    return status;
}

/* Keeps the parts of a whole block that the options ask to time. */
static moe_layer_config timed_parts(const session *self, moe_layer_config config)
{
    if (self->options->shared_apart)
        config.flags |= MOE_LAYER_KEEP_SHARED_APART;
    if (given(self, WITH(INT8_INPUTS)))
        config.flags |= MOE_LAYER_ALLOW_INT8_INPUTS;
    if (given(self, WITH(KEEP_INPUTS)))
        config.flags |= MOE_LAYER_KEEP_INPUTS;
    if (given(self, WITH(ROUTER)))
        return config;
    config.router = NULL;
    config.flags &= ~(uint32_t)(MOE_LAYER_NORMALIZE_INPUT | MOE_LAYER_NORMALIZE_SUM);
    config.input_norm_epsilon = config.sum_norm_epsilon = 0;
    config.num_identity_experts = 0;
    if (!given(self, WITH(SHARED))) {
        config.shared = NULL;
        if (config.latent)
            config.hidden_size = config.latent->size;
        config.latent = NULL;
    }
    return config;
}

/* Checkpoints in fp8-block declare FP8 inputs, with a scale for each token and block. Those in nvfp4
 * declare inputs like their weights. */
static moe_format as_published(moe_format format)
{
    const bool nvfp4 = format.element == MOE_FP4_E2M1 && format.scale_type == MOE_FP8_E4M3;
    if (nvfp4 || (format.element == MOE_FP8_E4M3 && format.block_rows > 1)) {
        format.flags |= nvfp4 ? MOE_FORMAT_STATIC_INPUT : 0;
        format.input_element = format.element;
        format.input_scale_type = format.scale_type;
        format.input_block_rows = 1;
        format.input_block_cols = format.block_cols;
    }
    return format;
}

static moe_status time_random_weights(bench *self, const moe_layer_config *block, const char *shape_name,
                                      const named_format *named, moe_error *error)
{
    const moe_format each = as_published(named->format);
    const moe_expert_format format = {each, each, each};
    moe_layer_config config = timed_parts(self->session, *block);
    moe_shared_expert shared;
    config.formats = &format;
    config.num_formats = 1;
    if (config.shared) {
        shared = *config.shared;
        shared.format = format;
        config.shared = &shared;
    }
    /* The floor counts the experts that uniform routing is expected to pick. */
    moe_weights weights = synthetic_open(&config, (synthetic_options){.flags = SYNTHETIC_EVEN_ROUTING});
    moe_status status =
        time_layer(self, &config, &weights, (heading){.shape = shape_name, .format = named->name}, error);
    synthetic_close(&weights);
    return status;
}

/* What a shape's model computes beyond a normalized softmax and SwiGLU. */
static void add_arithmetic(shape_kind kind, bool whole, moe_layer_config *block, moe_router *router,
                           moe_shared_expert *shared)
{
    if (kind == SHAPE_GATED_SHARED) {
        shared->flags = MOE_SHARED_GATED;
    } else if (kind == SHAPE_GEMMA4) {
        block->flags = MOE_LAYER_NORMALIZE_INPUT;
        block->input_norm_epsilon = 1e-6F;
        block->activation.function = MOE_GELU_TANH;
        router->flags |= MOE_ROUTER_INPUT_SCALES | MOE_ROUTER_EXPERT_SCALES;
    } else if (kind == SHAPE_GPT_OSS && whole) {
        block->flags = MOE_LAYER_BIAS;
        block->activation = (moe_activation){.alpha = 1.702F, .limit = 7, .up_offset = 1};
        router->flags |= MOE_ROUTER_LOGIT_BIAS;
        shared->flags = MOE_SHARED_BIAS;
    } else if (kind == SHAPE_DEEPSEEK_V3) {
        router->scoring = MOE_SCORE_SIGMOID;
        router->flags |= MOE_ROUTER_CHOICE_BIAS;
        router->num_groups = 8;
        router->top_groups = 4;
        router->group_top = 2;
    } else if (kind == SHAPE_DEEPSEEK_V4) {
        block->activation.limit = 10;
        router->scoring = MOE_SCORE_SQRT_SOFTPLUS;
        router->flags |= MOE_ROUTER_CHOICE_BIAS;
    }
    shared->activation = block->activation;
}

static moe_status time_shape(bench *self, const shape *sizes, moe_error *error)
{
    const options *parsed = self->session->options;
    const bool whole = given(self->session, WITH(ROUTER)), grid = given(self->session, WITH(GRID));
    const bool has_shared =
        sizes->kind == SHAPE_GATED_SHARED || sizes->kind == SHAPE_DEEPSEEK_V3 || sizes->kind == SHAPE_DEEPSEEK_V4;
    moe_router router = MOE_INIT(moe_router, .flags = MOE_ROUTER_NORMALIZE, .format.element = MOE_BF16);
    moe_shared_expert shared = MOE_INIT(moe_shared_expert, .intermediate_size = sizes->intermediate);
    moe_layer_config block =
        MOE_INIT(moe_layer_config, .dtype = parsed->dtype ? parsed->dtype : MOE_BF16, .hidden_size = sizes->hidden,
                 .intermediate_size = sizes->intermediate, .num_experts = sizes->experts, .top_k = sizes->top_k,
                 .router = &router,
                 .shared = given(self->session, WITH(SHARED)) || (whole && grid && has_shared) ? &shared : NULL);
    add_arithmetic(sizes->kind, whole, &block, &router, &shared);
    named_format fallback = {.name = "int4-g128"};
    MOE_TRY(moe_format_from_name(fallback.name, &fallback.format, error));
    for (size_t i = 0; i < MOE_MAX(parsed->num_formats, 1); i++)
        MOE_TRY(time_random_weights(self, &block, sizes->name, parsed->num_formats ? &parsed->formats[i] : &fallback,
                                    error));
    return MOE_OK;
}

static moe_status time_shapes(bench *self, moe_error *error)
{
    const options *parsed = self->session->options;
    shape fallback;
    MOE_TRY(parse_shape("qwen3-30b", &fallback, error));
    for (size_t i = 0; i < MOE_MAX(parsed->num_shapes, 1); i++)
        MOE_TRY(time_shape(self, parsed->num_shapes ? &parsed->shapes[i] : &fallback, error));
    if (!given(self->session, WITH(GRID)) || given(self->session, WITH(ROUTER)))
        return MOE_OK;
    say_blank();
    say("With skewed routing:");
    self->routing = ROUTING_SKEWED;
    return time_shape(self, &parsed->shapes[0], error);
}

static moe_status time_model_layer(bench *self, const model_layer *layer, moe_error *error)
{
    const options *parsed = self->session->options;
    moe_layer_config config = timed_parts(self->session, layer->config);
    if (given(self->session, WITH(SHARED)) && !config.shared)
        return report(error, MOE_ERROR_ARGUMENT, "--shared: %s has no shared expert", parsed->model);
    char name[48];
    snprintf(name, sizeof name, "%ux%ux%ux%u", config.num_experts, config.top_k, config.hidden_size,
             config.intermediate_size);
    for (size_t i = 0; i < parsed->num_formats; i++)
        MOE_TRY(time_random_weights(self, &layer->config, name, &parsed->formats[i], error));
    if (parsed->num_formats > 0)
        return MOE_OK;
    long_text format = routed_format_text(&config);
    return time_layer(self, &config, &layer->weights, (heading){.shape = name, .format = format.text}, error);
}

static moe_status time_model(bench *self, moe_error *error)
{
    model_layer layer;
    moe_status status = model_load(self->session, &layer, error);
    if (status == MOE_OK)
        status = time_model_layer(self, &layer, error);
    model_layer_free(&layer);
    return status;
}

static moe_status run_bench(session *current, moe_error *error)
{
    bench self = {.session = current, .results = json_object_new_array(), .routing = current->options->routing};
    moe_status status = current->checkpoint ? time_model(&self, error) : time_shapes(&self, error);
    if (self.any_cached)
        say("* Too small to drive out of the cache, so the time is that of cached weights.");
    if (json_object_array_length(self.results) > 0) {
        put_text(current->json, "device", moe_device_get_info(self.device)->name);
        if (!current->options->expert_cache) {
            put_real(current->json, "read_bytes_per_second", self.rates.read_bytes_per_second);
            put_real(current->json, "operations_per_second", self.rates.operations_per_second);
        }
        json_object_object_add(current->json, "results", json_object_get(self.results));
    }
    json_object_put(self.results);
    if (status == MOE_OK && self.wrong_cells > 0)
        return report(error, MOE_ERROR_DEVICE, "the output of %u cell%s disagrees with reference", self.wrong_cells,
                      plural(self.wrong_cells));
    return status;
}

const command bench_command = {
    .name = "bench",
    .summary = "time a layer against what the device's memory and arithmetic allow",
    .description =
        "Times the routed experts, given ids and weights: the median replay of a graph, with weights that are\n"
        "not in the cache. A time is reported only if the output agrees with reference. The layer is a\n"
        "MODEL's, by default its first, or else random. Lists are separated by commas.\n"
        "With --expert-cache it times a stack of such layers, step after step, against a resident one.\n\n"
        "Shapes:  qwen3-30b, mixtral, deepseek-v3-tp8, qwen3-next, gpt-oss-20b, qwen3.6-35b, gemma4-26b,\n"
        "         deepseek-v4-flash\n"
        "Formats: int4-g128, int4-g32, int4-channel, int8-channel, fp8-block, mxfp8, mxfp4, nvfp4, bf16,\n"
        "         int2-g32, int3-g128, int5-g128, int6-g128, and GGUF's types, such as q4_k or iq2_xs\n"
        "Tokens:  by default 1,4,16,64, and on a GPU also 256,1024,4096",
    .model = MODEL_OPTIONAL,
    .accepted = WITH(LAYER) | WITH(GRID) | WITH(SHAPE) | WITH(FORMAT) | WITH(TOKENS) | WITH(SWEEP) | WITH(DTYPE) |
                WITH(ROUTING) | WITH(SHARED) | WITH(ROUTER) | WITH(REPLAYS) | WITH(QUANTIZE) | WITH(QUANTIZE_SHARED) |
                WITH(INT8_INPUTS) | WITH(KEEP_INPUTS) | WITH(EXPERT_CACHE) | WITH(TRACE) | WITH(DEPTH) | WITH(BACKEND) |
                WITH(PLATFORM) | WITH(DEVICE) | WITH(THREADS),
    .only_with_model = WITH(LAYER) | WITH(QUANTIZE) | WITH(QUANTIZE_SHARED),
    .only_without_model = WITH(GRID) | WITH(SHAPE),
    .runtime_flags = MOE_RUNTIME_NO_SELF_CHECK, /* every cell is checked, and a wrong backend should show */
    .run = run_bench,
};
