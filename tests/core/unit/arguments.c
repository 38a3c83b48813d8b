/* What hosts pass in: struct sizes, configs, views, callbacks and buffers. */
#include "model.h"

#include <pthread.h>

static moe_status plan_status(const void *config)
{
    moe_plan *plan = NULL;
    const moe_status status = moe_plan_create(device, config, "reference", &plan, &error);
    assert_int_equal(plan != NULL, status == MOE_OK);
    moe_plan_free(plan);
    return status;
}

static model *full_model(void)
{
    model *m = new_model(named("int4-g32"), 64, 64);
    add_router(m);
    add_shared(m, named("bf16"), 32, MOE_SHARED_GATED);
    return m;
}

TEST(structs_may_be_shorter_or_longer)
{
    struct {
        moe_layer_config config;
        uint64_t later;
    } longer = {full_model()->config, 0};
    longer.config.struct_size = sizeof longer;
    assert_ok(plan_status(&longer));
    longer.later = 1;
    assert_fails(plan_status(&longer), MOE_ERROR_UNSUPPORTED, "sets a field past");

    longer.config.struct_size = offsetof(moe_layer_config, router);
    assert_null(moe_plan_part(make_plan(&longer.config, "reference"), 1));
    longer.config.struct_size = 0;
    assert_fails(plan_status(&longer), MOE_ERROR_ARGUMENT, "moe_layer_config.struct_size is 0");
    assert_fails(plan_status(NULL), MOE_ERROR_ARGUMENT, "is NULL");
}

#define assert_invalid(change, status, words)                                                                          \
    do {                                                                                                               \
        model *m = full_model();                                                                                       \
        (change);                                                                                                      \
        assert_fails(plan_status(&m->config), status, words);                                                          \
    } while (0)

TEST(invalid_configs_name_the_field)
{
    assert_invalid(m->config.hidden_size = 0, MOE_ERROR_ARGUMENT, "hidden_size is 0; it must be from 1 to 262144");
    assert_invalid(m->config.num_experts = 4097, MOE_ERROR_ARGUMENT, "num_experts is 4097");
    assert_invalid(m->config.top_k = 5, MOE_ERROR_ARGUMENT, "top_k is 5; it must be from 1 to 4");
    assert_invalid(m->config.tp_rank = 1, MOE_ERROR_ARGUMENT, "tp_rank is 1");
    assert_invalid(m->config.dtype = MOE_INT8, MOE_ERROR_ARGUMENT, "dtype is int8");
    assert_invalid(m->config.num_formats = 2, MOE_ERROR_ARGUMENT, "num_formats is 2");
    assert_invalid(m->config.flags = 1 << 20, MOE_ERROR_UNSUPPORTED, "flag 0x100000 is unknown");
    assert_invalid(m->config.activation.limit = NAN, MOE_ERROR_ARGUMENT, "activation.limit is nan");
    assert_invalid(m->formats[0].down.block_cols = 0, MOE_ERROR_ARGUMENT, "formats[0].down: the block is 1 x 0");
    assert_invalid(m->formats[0].up.reserved[2] = 1, MOE_ERROR_UNSUPPORTED, "formats[0].up: a reserved field");
    assert_invalid(m->shared.format.up.block_cols = 8, MOE_ERROR_ARGUMENT, "shared.format.up: bf16 elements have no");
    assert_invalid(m->shared.struct_size = 0, MOE_ERROR_ARGUMENT, "moe_shared_expert.struct_size");
    assert_invalid(m->router.num_groups = 3, MOE_ERROR_ARGUMENT, "does not divide the 4 experts");
    assert_invalid((m->router.num_groups = 4, m->router.top_groups = 1), MOE_ERROR_ARGUMENT, "keeps 1 groups of 1");
    assert_invalid(m->router.scoring = (moe_scoring)7, MOE_ERROR_UNSUPPORTED, "router.scoring 7");
    assert_invalid(m->config.activation.up_cap = 2, MOE_ERROR_ARGUMENT, "only MOE_SITU has caps");
    assert_invalid(m->config.activation = ((moe_activation){.function = MOE_SITU, .limit = 7}), MOE_ERROR_ARGUMENT,
                   "has no limit");
    assert_invalid(m->config.activation.flags = MOE_ACTIVATION_LIMIT_AFTER, MOE_ERROR_ARGUMENT, "with a limit");
    assert_invalid(m->router.logit_cap = 1e-40F, MOE_ERROR_ARGUMENT, "it must be 0, or a normal number");
    assert_invalid(m->router.flags = MOE_ROUTER_CHOOSE_BY_LOGIT, MOE_ERROR_ARGUMENT, "needs MOE_ROUTER_CHOICE_BIAS");
    assert_invalid(m->config.flags = MOE_LAYER_NORMALIZE_SUM, MOE_ERROR_ARGUMENT, "sum_norm_epsilon is 0");
    assert_invalid(m->config.num_identity_experts = 4093, MOE_ERROR_ARGUMENT, "it must be from 0 to 4092");
}

#define assert_bad_view(change, words)                                                                                 \
    do {                                                                                                               \
        model *m = full_model();                                                                                       \
        moe_matrix *view = &matrix_of(m, MOE_ROLE_DOWN, 2)->view;                                                      \
        moe_layer *layer = NULL;                                                                                       \
        (change);                                                                                                      \
        assert_fails(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer), MOE_ERROR_ARGUMENT, words); \
        assert_contains(error.message, "the down projection of expert 2: ");                                           \
    } while (0)

TEST(views_must_agree_with_the_config)
{
    assert_bad_view(view->cols = 32, "has 64 rows and 32 columns, but the config says 64 and 64");
    assert_bad_view(view->format.block_cols = 16, "is int4-g16, but the config says int4-g32");
    assert_bad_view(view->format.flags = MOE_FORMAT_ZERO_POINTS, "is int4-g32 asymmetric, but");
    assert_bad_view(view->format.input_element = MOE_INT8, "they differ in the input's quantization");
    assert_bad_view(view->zeros = view->codes, "has zero points, but the config calls for none");
    assert_bad_view(view->bias = view->scales, "has biases, but");
    assert_bad_view(view->group_map = view, "has a group map, but");
    assert_bad_view(view->scales.data = NULL, "has no scales");
    assert_bad_view(view->codes.type = MOE_FP4_E2M1, "cannot be stored as fp4_e2m1");
    assert_bad_view(view->codes.type = MOE_UINT4, "they need a packing");
    assert_bad_view(view->first_row = UINT32_MAX, "reach past");
}

typedef struct host_state {
    uint64_t done, total, reports, bytes;
    int live;
} host_state;

static void note_progress(void *context, uint64_t done, uint64_t total)
{
    host_state *state = context;
    state->reports += done > state->done;
    state->done = done;
    state->total = total;
}

static void *host_allocate(void *context, uint64_t bytes)
{
    host_state *state = context;
    state->bytes += bytes;
    state->live++;
    return aligned_alloc(256, moe_round_up(bytes, 256));
}

static void host_free(void *context, void *memory)
{
    ((host_state *)context)->live--;
    free(memory);
}

TEST(a_layer_uses_the_hosts_memory_and_outlives_its_plan)
{
    model *m = full_model();
    host_state seen = {0};
    const moe_prepare_options options = MOE_INIT(moe_prepare_options, .context = &seen, .progress = note_progress,
                                                 .allocate = host_allocate, .free = host_free);
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    assert_ok(moe_plan_create(device, &m->config, "reference", &plan, &error));
    assert_ok(moe_layer_prepare(plan, &m->weights, &options, &layer, &error));
    assert_int_equal(seen.bytes, moe_plan_get_info(plan)->resident_bytes);
    assert_true(seen.reports > 10 && seen.done == seen.total);

    const moe_run_args args = {.num_tokens = 2, .input = m->input};
    const float *before = run_layer(layer, &m->config, args);
    moe_plan_free(plan);
    memset(m->formats, 0xff, sizeof m->formats);
    memset(&m->router, 0xff, sizeof m->router);
    assert_memory_equal(run_layer(layer, &m->config, args), before, sizeof(float) * 2 * 64);
    moe_layer_free(layer);
    assert_int_equal(seen.live, 0);
}

#define assert_bad_run(change, words)                                                                                  \
    do {                                                                                                               \
        moe_run_args args = good;                                                                                      \
        (change);                                                                                                      \
        assert_fails(moe_layer_run(layer, &args, &error), MOE_ERROR_ARGUMENT, words);                                  \
    } while (0)

TEST(a_run_checks_its_buffers)
{
    model *m = new_model(named("bf16"), 8, 8);
    m->config.max_tokens = 4;
    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    const uint64_t bytes = moe_layer_workspace_bytes(layer, 4);
    const moe_run_args good =
        MOE_INIT(moe_run_args, .num_tokens = 4, .input = m->input, .output = scratch(256), .expert_ids = m->ids,
                 .expert_weights = m->routing_weights, .workspace = scratch(bytes), .workspace_bytes = bytes);
    assert_ok(moe_layer_run(layer, &good, NULL));
    assert_ok(moe_layer_run(layer, &MOE_INIT(moe_run_args, .num_tokens = 0), &error));
    assert_bad_run(args.num_tokens = 5, "max_tokens is 4");
    assert_bad_run(args.input = NULL, "input is NULL");
    assert_bad_run(args.input = m->input + 1, "aligned to 16 bytes");
    assert_bad_run(args.output = m->input + 4, "overlap");
    assert_bad_run(args.output = args.workspace, "the workspace overlaps");
    assert_bad_run(args.workspace_bytes--, "4 tokens need");
    assert_bad_run(args.expert_weights = NULL, "expert_weights is NULL");
    assert_bad_run((args.expert_ids = NULL, args.expert_weights = NULL), "the layer has no router");
}

typedef struct sharer {
    const model *m;
    const moe_layer *layer;
    moe_run_args args;
    moe_status status;
} sharer;

static void *plan_and_run(void *context)
{
    sharer *s = context;
    moe_plan *plan = NULL;
    s->status = moe_plan_create(device, &s->m->config, "first", &plan, NULL);
    if (s->status == MOE_OK)
        s->status = moe_layer_run(s->layer, &s->args, NULL);
    moe_plan_free(plan);
    return NULL;
}

TEST(threads_share_a_runtime_and_a_layer)
{
    open_puppets(0);
    model *m = full_model();
    moe_layer *layer = NULL;
    assert_ok(try_prepare(make_plan(&m->config, "reference"), &m->weights, &layer));
    const size_t output_bytes = sizeof(float) * MODEL_TOKENS * 64;
    moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = MODEL_TOKENS, .input = m->input,
                                 .workspace_bytes = moe_layer_workspace_bytes(layer, MODEL_TOKENS));
    const float *expected = run_layer(layer, &m->config, args);

    pthread_t threads[8];
    sharer sharers[8];
    for (size_t i = 0; i < MOE_COUNT_OF(threads); i++) {
        args.output = scratch(output_bytes);
        args.workspace = scratch(args.workspace_bytes);
        sharers[i] = (sharer){m, layer, args, MOE_OK};
        assert_int_equal(pthread_create(&threads[i], NULL, plan_and_run, &sharers[i]), 0);
    }
    for (size_t i = 0; i < MOE_COUNT_OF(threads); i++) {
        assert_int_equal(pthread_join(threads[i], NULL), 0);
        assert_ok(sharers[i].status);
        assert_memory_equal(sharers[i].args.output, expected, output_bytes);
    }
}

static moe_status ask_amiss(const moe_op_config *config, moe_source *source, void **op, moe_error *cause)
{
    float values[64];
    *op = NULL;
    assert_fails(host->read_values(source, MOE_ROLE_UP, 4, 0, 1, values, &error), MOE_ERROR_ARGUMENT, "expert 4");
    assert_fails(host->read_bias(source, MOE_ROLE_ROUTER, 0, values, &error), MOE_ERROR_ARGUMENT, "role 7");
    moe_band band = MOE_INIT(moe_band, .rows = 1, .reserved = 1);
    assert_fails(host->read_band(source, MOE_ROLE_UP, 0, &band, &error), MOE_ERROR_UNSUPPORTED, "a reserved field");
    band = MOE_INIT(moe_band, .first_row = config->experts->intermediate_size, .rows = 1);
    return host->read_band(source, MOE_ROLE_UP, 0, &band, cause);
}

TEST(a_plugin_cannot_read_outside_its_op)
{
    puppets[0].prepare = ask_amiss;
    open_puppets(MOE_RUNTIME_NO_SELF_CHECK);
    model *m = full_model();
    moe_layer *layer = NULL;
    assert_fails(try_prepare(make_plan(&m->config, "first"), &m->weights, &layer), MOE_ERROR_ARGUMENT,
                 "1 rows from row 64 of a matrix of 64");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(structs_may_be_shorter_or_longer),
        UNIT_TEST(invalid_configs_name_the_field),
        UNIT_TEST(views_must_agree_with_the_config),
        UNIT_TEST(a_layer_uses_the_hosts_memory_and_outlives_its_plan),
        UNIT_TEST(a_run_checks_its_buffers),
        UNIT_TEST(threads_share_a_runtime_and_a_layer),
        UNIT_TEST(a_plugin_cannot_read_outside_its_op),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
