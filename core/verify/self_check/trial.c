/* The reference is slow, so it sees only a few inputs, each with each of a few experts. A backend's tokens take those
 * inputs in a random order, and each has routing of its own. What is expected of a token is then a weighted sum of the
 * reference's rows. */
#include "verify/self_check/trial.h"

#include "base/error.h"
#include "verify/self_check/runner.h"
#include "verify/tolerance.h"

/* The reference takes no longer for this many than for one. */
#define INPUTS 16
#define EXPERTS MOE_DISTINCT_EXPERTS

/* The first tokens use all of their pairs, on experts from all over the bank. The others use about this many, at random
 * places and on the last three experts, and skip the rest. So a large top-k costs little, and yet fills tiles. */
#define FULL_TOKENS 2
#define LIVE_PAIRS_IN_8_TOKENS 14

/* Backends choose kernels by the rows that an expert gets, here about 2, 12, 28 and 150: a matrix-vector product,
 * a narrow tile, a middling one, and the widest. */
static const uint32_t batch_tokens[] = {3, 20, 48, MOE_TRIAL_TOKENS};

/* The first of them run again in place, on a backend that says it can. */
#define BATCHES_IN_PLACE 2

typedef struct trial {
    const moe_op *op;
    const moe_backend *reference;
    moe_device cpu;
    moe_arena arena;
    moe_sampler sampler;
    int quantizes_inputs;               /* the backend does, so the reference must */
    float *inputs;                      /* [INPUTS][columns] */
    float weights[EXPERTS][INPUTS];     /* routing weights, which are not mere factors if they multiply the input */
    uint8_t input_of[MOE_TRIAL_TOKENS]; /* for each of the backend's tokens */
    float *by_input[MOE_NUM_RESULTS];   /* [INPUTS][columns]: the reference's results; a bank's shared expert's */
    float *by_pair;                     /* [EXPERTS][INPUTS][columns]: a routed expert's weighted output */
    float *expected[MOE_NUM_RESULTS];   /* [tokens][columns] */
    float *actual[MOE_NUM_RESULTS];
} trial;

static moe_status new_floats(trial *t, size_t count, float **floats, moe_error *error)
{
    void *memory = NULL;
    const moe_status status =
        count ? moe_arena_allocate(&t->arena, MOE_MEMORY_HOST, count * sizeof(float), &memory, error) : MOE_OK;
    *floats = memory;
    return status;
}

/* The size of inputs, such that the usual limits of an activation are reached. */
static float input_size(const moe_op *op)
{
    return op->experts.activation.limit > 2 || op->experts.activation.gate_cap > 2 ? 16 : 2;
}

static moe_status set_up(trial *t, moe_error *error)
{
    const size_t values = (size_t)INPUTS * moe_input_cols(t->op);
    MOE_TRY(new_floats(t, values, &t->inputs, error));
    MOE_TRY(new_floats(t, (size_t)EXPERTS * INPUTS * t->op->experts.hidden_size, &t->by_pair, error));
    for (int result = 0; result < MOE_NUM_RESULTS; result++) {
        const size_t cols = moe_result_cols(t->op, (moe_result)result);
        MOE_TRY(new_floats(t, INPUTS * cols, &t->by_input[result], error));
        MOE_TRY(new_floats(t, t->op->config.max_tokens * cols, &t->expected[result], error));
        MOE_TRY(new_floats(t, t->op->config.max_tokens * cols, &t->actual[result], error));
    }
    for (size_t i = 0; i < values; i++)
        t->inputs[i] = moe_sample_value(&t->sampler) * input_size(t->op);
    for (uint32_t i = 0; i < EXPERTS * INPUTS; i++)
        t->weights[i / INPUTS][i % INPUTS] = 0.75F + moe_sample_value(&t->sampler) / 2;
    /* The first tokens all differ, and no later one has its neighbour's input. */
    for (uint32_t token = 0; token < MOE_TRIAL_TOKENS; token++)
        t->input_of[token] =
            (uint8_t)(token < INPUTS
                          ? token
                          : (t->input_of[token - 1] + 1 + moe_sample_below(&t->sampler, INPUTS - 1)) % INPUTS);
    return MOE_OK;
}

/* For identity experts. The ids lie at either end of theirs, inside and outside, and some tokens pick none. */
static void store_pairs(const trial *t, const moe_runner *r, size_t token, size_t input)
{
    const moe_route_config *route = &t->op->route;
    const size_t first = route->num_experts - route->num_identity_experts;
    const size_t ids[] = {first - 1, first, route->num_experts, route->num_experts - 1, first - 2};
    for (size_t pair = 0, at = token * route->top_k; pair < route->top_k; pair++, at++) {
        ((int32_t *)moe_runner_array(r, MOE_RUN_IDS))[at] = (int32_t)ids[input * (pair + 1) % MOE_COUNT_OF(ids)];
        ((float *)moe_runner_array(r, MOE_RUN_WEIGHTS))[at] = t->weights[pair % EXPERTS][input];
    }
}

static void store_input(const trial *t, const moe_runner *r, size_t token, size_t input)
{
    const size_t cols = moe_input_cols(t->op);
    void *rows = moe_runner_array(r, MOE_RUN_INPUT);
    for (size_t col = 0; col < cols; col++)
        moe_store_float(r->op.config.dtype, rows, token * cols + col, t->inputs[input * cols + col]);
    if (moe_op_reads_token_ids(t->op))
        ((int32_t *)moe_runner_array(r, MOE_RUN_TOKEN_IDS))[token] = (int32_t)input;
    if (t->op->route.num_identity_experts)
        store_pairs(t, r, token, input);
}

/* ---- The reference ---- */

/* The op with only those needs that change its numbers. It is in f32, so that its results carry no rounding of their
 * own, unless rounding is what it specifies. */
static moe_op exact_op(const trial *t, uint32_t tokens)
{
    moe_op op = *t->op;
    op.config.needs &= ~(uint64_t)(MOE_NEEDS_ACCUMULATE | MOE_NEEDS_EXPERT_MAP | MOE_NEEDS_MUTABLE |
                                   MOE_NEEDS_INPUT_CODES | MOE_NEEDS_FP8_INPUT_CODES);
    if (t->quantizes_inputs)
        op.config.needs |= MOE_NEEDS_QUANTIZED_INPUTS;
    op.config.max_tokens = tokens;
    op.expert_map = NULL;
    if (op.config.silu_quantize)
        op.silu_quantize.max_tokens = tokens;
    else
        op.config.dtype = MOE_F32;
    return op;
}

/* Token i has input i % INPUTS and, in a bank of routed experts, the one expert i / INPUTS. */
static moe_status run_reference(trial *t, const moe_op *op, float *const results[MOE_NUM_RESULTS], moe_error *error)
{
    moe_runner r;
    moe_status status = moe_runner_open(&r, op, t->reference, &t->cpu, &t->sampler, error);
    for (uint32_t token = 0; status == MOE_OK && token < op->config.max_tokens; token++) {
        store_input(t, &r, token, token % INPUTS);
        if (op->experts.num_experts) {
            ((int32_t *)moe_runner_array(&r, MOE_RUN_IDS))[token] = (int32_t)(token / INPUTS);
            ((float *)moe_runner_array(&r, MOE_RUN_WEIGHTS))[token] = t->weights[token / INPUTS][token % INPUTS];
        } else if (op->experts.num_shared) {
            ((float *)moe_runner_array(&r, MOE_RUN_SHARED_WEIGHTS))[token] = 1;
        }
    }
    if (status == MOE_OK)
        status = moe_runner_run(&r, op->config.max_tokens, error);
    for (int result = 0; status == MOE_OK && result < MOE_NUM_RESULTS; result++) {
        if (results[result])
            moe_runner_read(&r, (moe_result)result, results[result]);
    }
    moe_runner_close(&r);
    return status;
}

static moe_status consult_reference(trial *t, moe_error *error)
{
    if (t->op->experts.num_experts) {
        moe_op routed = exact_op(t, EXPERTS * INPUTS);
        routed.config.needs &= ~(uint64_t)MOE_NEEDS_SHARED;
        routed.experts.num_experts = routed.experts.num_ids = EXPERTS;
        routed.experts.top_k = 1;
        routed.experts.num_shared = routed.shared_width = 0;
        MOE_TRY(run_reference(t, &routed, (float *[MOE_NUM_RESULTS]){[MOE_RESULT_OUTPUT] = t->by_pair}, error));
        if (!t->op->experts.num_shared)
            return MOE_OK;
    }
    moe_op rest = exact_op(t, INPUTS);
    rest.experts.num_experts = rest.experts.num_ids = rest.experts.top_k = rest.routed.count = 0;
    return run_reference(t, &rest, t->by_input, error);
}

/* ---- The backend's tokens, and what is expected of them ---- */

static void add_row(float *sum, float factor, const float *row, size_t cols)
{
    for (size_t col = 0; col < cols; col++)
        sum[col] += factor * row[col];
}

/* The first id that picks a slot, or with -1 the first that the map skips. */
static int32_t id_of(const moe_experts_config *bank, int32_t slot)
{
    int32_t id = 0;
    while (bank->expert_map && bank->expert_map[id] != slot)
        id++;
    return bank->expert_map ? id : slot;
}

/* -1 if the pair is to be skipped, as the first one after the full tokens' is. */
static int32_t draw_slot(trial *t, uint32_t token, uint32_t pair)
{
    const moe_experts_config *bank = &t->op->experts;
    if (token < FULL_TOKENS)
        return (int32_t)((token * bank->top_k + pair) % bank->num_experts);
    if ((token == FULL_TOKENS && pair == 0) || moe_sample_below(&t->sampler, 8 * bank->top_k) >= LIVE_PAIRS_IN_8_TOKENS)
        return -1;
    return (int32_t)(bank->num_experts - 1 - moe_sample_below(&t->sampler, EXPERTS));
}

static void draw_pair(trial *t, const moe_runner *r, uint32_t token, uint32_t pair, float *expected)
{
    const moe_experts_config *bank = &t->op->experts;
    int32_t *id = (int32_t *)moe_runner_array(r, MOE_RUN_IDS) + (size_t)token * bank->top_k + pair;
    float *weight = (float *)moe_runner_array(r, MOE_RUN_WEIGHTS) + (size_t)token * bank->top_k + pair;
    const int32_t slot = draw_slot(t, token, pair);
    if (slot < 0) {
        const int32_t skipped[] = {-1, (int32_t)bank->num_ids, id_of(bank, -1)};
        *id = skipped[moe_sample_below(&t->sampler, MOE_COUNT_OF(skipped))];
        *weight = 1;
        return;
    }
    const size_t expert = (size_t)slot % EXPERTS, input = t->input_of[token];
    const float factor = t->op->config.needs & MOE_NEEDS_WEIGHT_ON_INPUT ? 1 : 1 + moe_sample_value(&t->sampler) / 4;
    *id = id_of(bank, slot);
    *weight = factor * t->weights[expert][input];
    add_row(expected, factor, t->by_pair + (expert * INPUTS + input) * bank->hidden_size, bank->hidden_size);
}

static void draw_token(trial *t, const moe_runner *r, uint32_t token)
{
    const moe_op *op = t->op;
    const size_t input = t->input_of[token];
    float factor = 1;
    store_input(t, r, token, input);
    if (op->experts.num_shared) {
        factor = 0.5F + moe_sample_value(&t->sampler) / 4;
        ((float *)moe_runner_array(r, MOE_RUN_SHARED_WEIGHTS))[token] = factor;
    }
    for (int result = 0; result < MOE_NUM_RESULTS; result++) {
        const size_t cols = moe_result_cols(op, (moe_result)result);
        if (cols)
            add_row(t->expected[result] + token * cols, factor, t->by_input[result] + input * cols, cols);
    }
    const size_t cols = moe_result_cols(op, MOE_RESULT_OUTPUT);
    for (size_t i = token * cols; op->config.needs & MOE_NEEDS_ACCUMULATE && i < (token + 1) * cols; i++) {
        const float earlier = moe_sample_value(&t->sampler) * input_size(op);
        moe_store_float(op->config.dtype, moe_runner_array(r, MOE_RUN_OUTPUT), i, earlier);
        t->expected[MOE_RESULT_OUTPUT][i] += earlier;
    }
    for (uint32_t pair = 0; pair < op->experts.top_k; pair++)
        draw_pair(t, r, token, pair, t->expected[MOE_RESULT_OUTPUT] + token * cols);
}

/* ---- The backend ---- */

static moe_status require_agreement(const trial *t, const moe_runner *r, moe_error *error)
{
    static const char *const complaints[MOE_NUM_RESULTS] = {[MOE_RESULT_SCALES] = "its scales differ",
                                                            [MOE_RESULT_ROUTING] = "its routing differs",
                                                            [MOE_RESULT_GATE] = "its shared gate differs",
                                                            [MOE_RESULT_OUTPUT] = "its output differs"};
    const moe_op *op = t->op;
    const double tolerance = moe_tolerance(op->config.dtype, moe_has_quantized_weights(&op->stored),
                                           t->quantizes_inputs || op->config.flags & MOE_OP_ALLOW_INT8_INPUTS);
    for (int result = 0; result < MOE_NUM_RESULTS; result++) {
        const uint32_t cols = moe_result_cols(op, (moe_result)result);
        if (!cols)
            continue;
        moe_runner_read(r, (moe_result)result, t->actual[result]);
        const moe_distance found = moe_measure_distance(t->actual[result], t->expected[result], r->num_tokens, cols);
        if (moe_judge_distance(found, tolerance, error) != MOE_OK)
            return moe_fail(error, MOE_ERROR_DEVICE, "for %u tokens%s, %s from the reference's by a %s", r->num_tokens,
                            r->in_place ? " in place" : "", complaints[result], error->message);
    }
    return MOE_OK;
}

static moe_status run_batches(const trial *t, moe_runner *r, size_t count, moe_error *error)
{
    const uint32_t most_tokens = t->op->config.max_tokens;
    for (size_t i = 0; i < count && (i == 0 || batch_tokens[i - 1] < most_tokens); i++) {
        MOE_TRY(moe_runner_run(r, MOE_MIN(batch_tokens[i], most_tokens), error));
        MOE_TRY(require_agreement(t, r, error));
    }
    return MOE_OK;
}

static moe_status try_backend(trial *t, const moe_backend *backend, moe_device *device, moe_error *error)
{
    const uint32_t most_tokens = t->op->config.max_tokens;
    moe_runner r;
    moe_status status = moe_runner_open(&r, t->op, backend, device, &t->sampler, error);
    for (uint32_t token = 0; status == MOE_OK && token < most_tokens; token++)
        draw_token(t, &r, token);
    if (status == MOE_OK)
        status = run_batches(t, &r, MOE_COUNT_OF(batch_tokens), error);
    if (status == MOE_OK && t->op->config.experts && !(t->op->config.needs & MOE_NEEDS_ACCUMULATE) &&
        moe_op_measure(t->op, backend, most_tokens).flags & MOE_SIZES_IN_PLACE) {
        moe_runner_go_in_place(&r);
        status = run_batches(t, &r, BATCHES_IN_PLACE, error);
    }
    moe_runner_close(&r);
    return status;
}

moe_status moe_trial(const moe_op *op, moe_device *device, const moe_backend *backend, const moe_backend *reference,
                     moe_error *error)
{
    trial t = {.op = op,
               .reference = reference,
               .cpu = {.runtime = device->runtime,
                       .info = MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CPU, .compute_units = 1),
                       .table = moe_cpu_table},
               .sampler = {.arena = &t.arena, .state = 1},
               .quantizes_inputs = moe_op_measure(op, backend, 1).quantizes_inputs != 0};
    moe_arena_open(&t.arena, &t.cpu, NULL);
    moe_status status = set_up(&t, error);
    if (status == MOE_OK)
        status = consult_reference(&t, error);
    if (status == MOE_OK)
        status = try_backend(&t, backend, device, error);
    moe_arena_close(&t.arena);
    return status;
}
