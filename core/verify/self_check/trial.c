/* One self-check: the same small op, weights and tokens on a backend and on the reference. */
#include "base/error.h"
#include "base/silu_quantize.h"
#include "quant/dtype.h"
#include "runtime/source.h"
#include "verify/self_check/check.h"

/* Relative L2 errors. Rounding to bf16 twice gives about 0.003; int8 inputs add about 0.005 at each of two products. */
#define TOLERANCE 1e-2
#define INT8_TOLERANCE 3e-2
/* An activation that is 0.1% off takes the next FP8 code, 9% away, once in 90 times: about 0.009. */
#define FP8_TOLERANCE 2e-2
/* A backend may quantize declared FP4 inputs for many rows alone, and E2M1 is this coarse. Nonsense is 1 or more. */
#define FP4_TOLERANCE 0.35

/* The reference is slow, so it runs only these tokens, and a backend's batches repeat them. */
#define DISTINCT_TOKENS 8

/* Backends choose kernels by the rows that an expert gets, here about 2, 12, 28 and 150: a matrix-vector product,
 * a narrow tile, a middling one, and the widest. */
#define FEW_TOKENS 20
static const uint32_t batch_tokens[] = {3, FEW_TOKENS, 48, MOE_TRIAL_TOKENS};

/* The arrays of a run, by their place in a moe_op_args. */
enum {
    INPUT,
    OUTPUT,
    IDS,
    WEIGHTS,
    SHARED_WEIGHTS,
    OUTPUT_SCALES,
    NUM_ARRAYS
};

/* One block of memory with all the arrays, so that one copy moves them. */
typedef struct trial {
    const moe_op *op;
    int quantizes_inputs; /* the backend does, so the reference must */
    moe_source source;
    moe_arena host;
    uint64_t token_bytes[NUM_ARRAYS];
    uint64_t offsets[NUM_ARRAYS];
    uint64_t bytes;
    uint32_t input_size;
    uint32_t output_size;
    uint32_t top_k;
    void *before;   /* the block as a run finds it */
    void *expected; /* as the reference leaves it */
    void *actual;
} trial;

static void *array_in(const trial *t, void *block, int array)
{
    return t->token_bytes[array] ? (char *)block + t->offsets[array] : NULL;
}

static void lay_out(trial *t)
{
    /* The configs of the other kinds of op are zero. */
    const moe_op *op = t->op;
    t->input_size =
        op->experts.hidden_size + op->route.hidden_size + op->linear.input_size + 2 * op->silu_quantize.width;
    t->output_size = op->experts.hidden_size + op->linear.output_size;
    t->top_k = op->route.router ? op->route.top_k : op->experts.top_k;
    t->token_bytes[INPUT] = moe_row_bytes(op->config.dtype, t->input_size);
    t->token_bytes[OUTPUT] = moe_row_bytes(op->config.dtype, t->output_size);
    t->token_bytes[IDS] = t->top_k * sizeof(int32_t);
    t->token_bytes[WEIGHTS] = t->top_k * sizeof(float);
    t->token_bytes[SHARED_WEIGHTS] = op->route.shared_gate || op->experts.num_shared ? sizeof(float) : 0;
    if (op->config.silu_quantize) {
        t->token_bytes[OUTPUT] = op->silu_quantize.width;
        t->token_bytes[OUTPUT_SCALES] = moe_silu_scale_bytes(&op->silu_quantize, MOE_TRIAL_TOKENS) / MOE_TRIAL_TOKENS;
    }
    for (int array = 0; array < NUM_ARRAYS; array++) {
        t->offsets[array] = t->bytes;
        t->bytes += moe_round_up(t->token_bytes[array] * MOE_TRIAL_TOKENS, MOE_MEMORY_ALIGNMENT);
    }
}

static void sample_routing(const trial *t, moe_sampler *sampler)
{
    const uint32_t num_ids = t->op->experts.num_ids;
    int32_t *ids = array_in(t, t->before, IDS);
    float *weights = array_in(t, t->before, WEIGHTS);
    float *shared_weights = array_in(t, t->before, SHARED_WEIGHTS);
    for (uint32_t slot = 0; slot < DISTINCT_TOKENS * t->top_k; slot++) {
        ids[slot] = (int32_t)(slot % num_ids);
        weights[slot] = 0.75F + moe_sample_value(sampler) / 2;
    }
    if (ids) {
        ids[(size_t)(DISTINCT_TOKENS - 1) * t->top_k] = -1;
        ids[(size_t)(DISTINCT_TOKENS - 2) * t->top_k] = (int32_t)num_ids;
    }
    for (uint32_t token = 0; shared_weights && token < DISTINCT_TOKENS; token++)
        shared_weights[token] = 0.5F + moe_sample_value(sampler) / 4;
}

/* What a run is to write starts as NaN, or as -1 for ids. */
static void sample_tokens(const trial *t, moe_sampler *sampler)
{
    const moe_op *op = t->op;
    const moe_dtype dtype = op->config.dtype;
    const float size = op->experts.activation.limit > 2 ? 16 : 2; /* so that the usual limits are reached */
    memset(t->before, 0xff, t->bytes);
    for (uint32_t i = 0; i < DISTINCT_TOKENS * t->input_size; i++)
        moe_store_float(dtype, array_in(t, t->before, INPUT), i, moe_sample_value(sampler) * size);
    for (uint32_t i = 0; op->config.needs & MOE_NEEDS_ACCUMULATE && i < DISTINCT_TOKENS * t->output_size; i++)
        moe_store_float(dtype, array_in(t, t->before, OUTPUT), i, moe_sample_value(sampler) * size);
    if (op->config.kind == MOE_OP_EXPERTS)
        sample_routing(t, sampler);

    for (int array = 0; array < NUM_ARRAYS; array++) {
        char *first = (char *)t->before + t->offsets[array];
        const uint64_t bytes = DISTINCT_TOKENS * t->token_bytes[array];
        for (uint64_t copy = 1; copy < MOE_TRIAL_TOKENS / DISTINCT_TOKENS; copy++)
            memcpy(first + copy * bytes, first, bytes);
    }
}

/* ---- Comparing ---- */

typedef struct distance {
    double error;
    double norm;
} distance;

static void compare(distance *d, double actual, double expected)
{
    d->error += (actual - expected) * (actual - expected);
    d->norm += expected * expected;
}

/* Slots are matched by id, since rounding may swap two that are nearly level. A wrong id counts as a weight of 0. */
static void compare_routing(const trial *t, uint64_t token, distance *d)
{
    const uint64_t expected_first = token % DISTINCT_TOKENS * t->top_k;
    const int32_t *expected_ids = (int32_t *)array_in(t, t->expected, IDS) + expected_first;
    const float *expected_weights = (float *)array_in(t, t->expected, WEIGHTS) + expected_first;
    const int32_t *ids = (int32_t *)array_in(t, t->actual, IDS) + token * t->top_k;
    const float *weights = (float *)array_in(t, t->actual, WEIGHTS) + token * t->top_k;
    for (uint32_t wanted = 0; wanted < t->top_k; wanted++) {
        double weight = 0;
        for (uint32_t slot = 0; slot < t->top_k; slot++)
            weight += ids[slot] == expected_ids[wanted] ? weights[slot] : 0;
        compare(d, weight, expected_weights[wanted]);
    }
}

static distance compare_array(const trial *t, int array, moe_dtype type, uint64_t size, uint32_t num_tokens)
{
    distance d = {0, 0};
    const char *actual = array_in(t, t->actual, array);
    const char *expected = array_in(t, t->expected, array);
    for (uint64_t token = 0; token < num_tokens; token++) {
        for (uint64_t i = 0; i < size; i++)
            compare(&d, moe_load_float(type, actual, token * size + i),
                    moe_load_float(type, expected, token % DISTINCT_TOKENS * size + i));
    }
    return d;
}

/* Scales and codes are compared apart, or a scale that was not rounded as asked would pass with codes to match. */
static void compare_quantized(const trial *t, uint32_t token, uint32_t num_tokens, distance *scales, distance *codes)
{
    const moe_silu_quantize_config *config = &t->op->silu_quantize;
    const uint32_t expected_tokens = MOE_MIN(DISTINCT_TOKENS, config->max_tokens);
    const uint32_t expected_token = token % DISTINCT_TOKENS;
    for (uint32_t group = 0; group < moe_silu_groups(config); group++) {
        const uint64_t index = moe_silu_scale_index(config, num_tokens, token, group);
        const uint64_t expected_index = moe_silu_scale_index(config, expected_tokens, expected_token, group);
        compare(scales, moe_silu_load_scale(config, (char *)t->actual + t->offsets[OUTPUT_SCALES], index),
                moe_silu_load_scale(config, (char *)t->expected + t->offsets[OUTPUT_SCALES], expected_index));
    }
    const uint8_t *actual = (uint8_t *)t->actual + t->offsets[OUTPUT] + (uint64_t)token * config->width;
    const uint8_t *expected = (uint8_t *)t->expected + t->offsets[OUTPUT] + (uint64_t)expected_token * config->width;
    for (uint32_t i = 0; i < config->width; i++)
        compare(codes, moe_fp8_e4m3_decode(actual[i]), moe_fp8_e4m3_decode(expected[i]));
}

static double tolerance_of(const trial *t, uint32_t num_tokens)
{
    const moe_op *op = t->op;
    const moe_expert_format *bank = &op->experts.format;
    const int declares_fp4 = bank->up.input_element == MOE_FP4_E2M1 || bank->down.input_element == MOE_FP4_E2M1 ||
                             op->linear.format.input_element == MOE_FP4_E2M1;
    if (declares_fp4 && !t->quantizes_inputs && !(op->config.flags & MOE_OP_KEEP_INPUTS) && num_tokens > FEW_TOKENS)
        return FP4_TOLERANCE;
    if (op->config.flags & MOE_OP_ALLOW_INT8_INPUTS)
        return INT8_TOLERANCE;
    return t->quantizes_inputs ? FP8_TOLERANCE : TOLERANCE;
}

static moe_status require_close(const trial *t, distance d, const char *what, uint32_t num_tokens, moe_error *error)
{
    const double tolerance = tolerance_of(t, num_tokens);
    if (d.error <= tolerance * tolerance * d.norm) /* false for a NaN */
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_DEVICE,
                    "for %u tokens, %s from the reference's by a relative error of %.3g, and the tolerance is %g",
                    num_tokens, what, fabs(sqrt(d.error / d.norm)), tolerance);
}

static moe_status require_agreement(const trial *t, uint32_t num_tokens, moe_error *error)
{
    const moe_op *op = t->op;
    distance routing = {0, 0};
    for (uint32_t token = 0; op->route.router && token < num_tokens; token++)
        compare_routing(t, token, &routing);
    const distance gate = compare_array(t, SHARED_WEIGHTS, MOE_F32, op->route.shared_gate, num_tokens);
    distance output = compare_array(t, OUTPUT, op->config.dtype, t->output_size, num_tokens);
    distance scales = {0, 0};
    for (uint32_t token = 0; op->config.silu_quantize && token < num_tokens; token++)
        compare_quantized(t, token, num_tokens, &scales, &output);
    MOE_TRY(require_close(t, scales, "its scales differ", num_tokens, error));
    MOE_TRY(require_close(t, routing, "its routing differs", num_tokens, error));
    MOE_TRY(require_close(t, gate, "its shared gate differs", num_tokens, error));
    return require_close(t, output, "its output differs", num_tokens, error);
}

/* ---- Running ---- */

/* A backend with the op prepared on a device. */
typedef struct runner {
    const moe_backend *backend;
    moe_op_config config;
    moe_arena arena;
    void *prepared;
    void *block; /* the arrays, and then the workspace */
} runner;

/* The workspace starts as NaN. It can be megabytes on a GPU, so the runs share it. */
static moe_status make_block(trial *t, runner *r, uint32_t most_tokens, moe_error *error)
{
    moe_op_sizes sizes = {.struct_size = sizeof sizes};
    r->backend->plugin.measure(&r->config, most_tokens, &sizes);
    const uint64_t piece_bytes = MOE_MIN(sizes.workspace_bytes, 1 << 20);
    void *piece = NULL;
    MOE_TRY(moe_arena_allocate(&t->host, MOE_MEMORY_DEVICE, piece_bytes, &piece, error));
    MOE_TRY(moe_arena_allocate(&r->arena, MOE_MEMORY_DEVICE, t->bytes + sizes.workspace_bytes, &r->block, error));
    memset(piece, 0xff, piece_bytes);
    for (uint64_t done = 0; done < sizes.workspace_bytes; done += piece_bytes)
        MOE_TRY(moe_device_upload(r->arena.device, (char *)r->block + t->bytes + done, piece,
                                  MOE_MIN(piece_bytes, sizes.workspace_bytes - done), error));
    return MOE_OK;
}

static moe_status run_tokens(trial *t, runner *r, uint32_t num_tokens, void *result, moe_error *error)
{
    moe_device *device = r->arena.device;
    void *block = r->block;
    MOE_TRY(moe_device_upload(device, block, t->before, t->bytes, error));
    const moe_op_args args = MOE_INIT(
        moe_op_args, .num_tokens = num_tokens, .input = array_in(t, block, INPUT), .output = array_in(t, block, OUTPUT),
        .expert_ids = array_in(t, block, IDS), .expert_weights = array_in(t, block, WEIGHTS),
        .shared_weights = array_in(t, block, SHARED_WEIGHTS), .output_scales = array_in(t, block, OUTPUT_SCALES),
        .stream = moe_device_stream(device), .workspace = (char *)block + t->bytes);
    const moe_status status = r->backend->plugin.run(r->prepared, &args, error);
    if (status == MOE_OK)
        return moe_device_download(device, result, block, t->bytes, error);
    (void)moe_device_wait(device, NULL); /* what it did queue still uses the block */
    return status;
}

static moe_status run_reference(trial *t, runner *r, moe_error *error)
{
    const uint32_t num_tokens = MOE_MIN(DISTINCT_TOKENS, r->config.max_tokens);
    MOE_TRY(make_block(t, r, num_tokens, error));
    return run_tokens(t, r, num_tokens, t->expected, error);
}

static moe_status run_candidate(trial *t, runner *r, moe_error *error)
{
    MOE_TRY(make_block(t, r, r->config.max_tokens, error));
    uint32_t num_tokens = 0;
    for (size_t i = 0; num_tokens < r->config.max_tokens; i++) {
        num_tokens = MOE_MIN(batch_tokens[i], r->config.max_tokens);
        MOE_TRY(run_tokens(t, r, num_tokens, t->actual, error));
        MOE_TRY(require_agreement(t, num_tokens, error));
    }
    return MOE_OK;
}

static moe_status with_backend(trial *t, const moe_backend *backend, moe_device *device, uint64_t further_needs,
                               moe_status (*action)(trial *, runner *, moe_error *), moe_error *error)
{
    runner r = {.backend = backend, .config = t->op->config};
    r.config.device = &device->info;
    r.config.needs |= further_needs;
    moe_error reason;
    const char *refusal = further_needs ? backend->plugin.probe(&r.config, &reason) : NULL;
    if (refusal)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s cannot do the same: %s", backend->info.name, refusal);
    moe_arena_open(&r.arena, device, NULL);
    moe_status status = moe_source_prepare(&t->source, backend, &r.config, &r.arena, &r.prepared, error);
    if (status == MOE_OK) {
        status = action(t, &r, error);
        if (backend->plugin.release)
            backend->plugin.release(r.prepared);
    }
    moe_arena_close(&r.arena);
    return status;
}

static moe_status set_up(trial *t, moe_error *error)
{
    moe_sampler sampler = {t->op, &t->host, 1};
    const moe_weights weights = MOE_INIT(moe_weights, .context = &sampler, .get = moe_sample_matrix);
    MOE_TRY(moe_source_open(&t->source, t->op, &weights, 1, error));
    lay_out(t);
    MOE_TRY(moe_arena_allocate(&t->host, MOE_MEMORY_HOST, t->bytes, &t->before, error));
    MOE_TRY(moe_arena_allocate(&t->host, MOE_MEMORY_HOST, t->bytes, &t->expected, error));
    MOE_TRY(moe_arena_allocate(&t->host, MOE_MEMORY_HOST, t->bytes, &t->actual, error));
    sample_tokens(t, &sampler);
    return MOE_OK;
}

moe_status moe_trial(const moe_op *op, moe_device *device, const moe_backend *backend, const moe_backend *reference,
                     moe_error *error)
{
    moe_device cpu = {.runtime = device->runtime,
                      .info = MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CPU, .compute_units = 1),
                      .table = moe_cpu_table};
    trial t = {.op = op, .quantizes_inputs = moe_op_measure(op, backend, 1).quantizes_inputs != 0};
    moe_arena_open(&t.host, &cpu, NULL);
    moe_status status = set_up(&t, error);
    if (status == MOE_OK)
        status = with_backend(&t, reference, &cpu, t.quantizes_inputs ? MOE_NEEDS_QUANTIZED_INPUTS : 0, run_reference,
                              error);
    if (status == MOE_OK)
        status = with_backend(&t, backend, device, 0, run_candidate, error);
    moe_source_close(&t.source);
    moe_arena_close(&t.host);
    return status;
}
