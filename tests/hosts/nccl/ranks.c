/* Usage: test_nccl_* BACKEND
 *
 * Holds a layer that is split over ranks to `reference` on one. */
#include "team.h"
#include "verify/compare.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_EXPERTS = 16
};

typedef struct split {
    uint32_t tp, ep;
} split;

/* A layer with its tokens and their right output. It points into itself. */
typedef struct sample {
    test_case entry;
    moe_expert_format formats[MAX_EXPERTS];
    moe_layer_config config;
    moe_weights weights;
    batch tokens;
    float *expected;
} sample;

static double largest_error;

static test_case plain_case(const char *name, uint32_t experts, uint32_t top_k, uint32_t tokens, routing kind)
{
    test_case entry = {.dtype = MOE_BF16,
                       .experts = experts,
                       .top_k = top_k,
                       .hidden = 64,
                       .intermediate = 128,
                       .tokens = {tokens},
                       .routing = kind,
                       .format = format_named("int4-g32")};
    snprintf(entry.name, sizeof entry.name, "%s", name);
    return entry;
}

static void sample_open(sample *s, test_case entry)
{
    s->entry = entry;
    s->config = config_of(&s->entry, s->formats);
    s->config.max_tokens = entry.tokens[0];
    s->weights = synthetic_open(&s->config, entry.weights);
    s->tokens = batch_for(&s->config, entry.tokens[0]);
    batch_draw_input(&s->tokens, 1);
    batch_draw_routing(&s->tokens, entry.routing, 1);
    s->expected = allocate((size_t)entry.tokens[0] * entry.hidden, sizeof *s->expected);
    assert_ok(reference_output(subject.cpu, &s->config, 0, &s->weights, &s->tokens, NULL, s->expected, &error));
}

static void sample_close(sample *s)
{
    free(s->expected);
    batch_free(&s->tokens);
    synthetic_close(&s->weights);
}

static void prepare_all(team *t, const sample *s, split cut, moe_nccl_exchange exchange)
{
    for (uint32_t rank = 0; rank < t->ranks; rank++) {
        const moe_layer_config config = rank_config(&s->config, cut.tp, cut.ep, rank);
        assert_ok(member_prepare(&t->members[rank], &config, &s->weights, exchange));
    }
}

static void judge(const member *m, const sample *s)
{
    const float *expected = s->expected + (m->tokens.input - s->tokens.input);
    const double tolerance = tolerance_for(&s->config, 0);
    if (m->status != MOE_OK)
        fail_msg("%s: %s", s->entry.name, m->error.message);
    if (judge_output(m->output, expected, &m->tokens, tolerance, &largest_error, &error) != MOE_OK)
        fail_msg("%s: %s", s->entry.name, error.message);
}

static void run_and_judge(team *t, const sample *s)
{
    team_run(t);
    for (uint32_t rank = 0; rank < t->ranks; rank++)
        judge(&t->members[rank], s);
}

static void check_sample(team *t, const sample *s, split cut)
{
    const uint32_t tokens = s->tokens.tokens;
    prepare_all(t, s, cut, MOE_NCCL_ALL_REDUCE);
    for (uint32_t rank = 0; rank < t->ranks; rank++)
        member_load(&t->members[rank], s->tokens);
    run_and_judge(t, s);

    if (s->config.flags & MOE_LAYER_NORMALIZE_SUM) {
        const moe_layer_config config = rank_config(&s->config, cut.tp, cut.ep, 0);
        assert_status(member_prepare(&t->members[0], &config, &s->weights, MOE_NCCL_ALL_TO_ALL), MOE_ERROR_UNSUPPORTED);
        return;
    }
    /* Ranks have different tokens and different numbers of them. Then rank 0 has none, and then none has any. */
    prepare_all(t, s, cut, MOE_NCCL_ALL_TO_ALL);
    for (uint32_t round = 0; round < 3; round++) {
        for (uint32_t rank = 0; rank < t->ranks; rank++) {
            const uint32_t count = round == 0 ? tokens - rank : round == 1 ? rank : 0;
            member_load(&t->members[rank], batch_window(&s->tokens, rank, count));
        }
        run_and_judge(t, s);
    }
}

static size_t list_cases(test_case *cases)
{
    const moe_format bf16 = {.element = MOE_BF16};
    const moe_router router = MOE_INIT(moe_router, .format = bf16);
    test_case *next = cases;
    *next++ = plain_case("more tokens than a block has threads", 16, 4, 300, ROUTING_UNIFORM);
    *next++ = plain_case("all to one rank, in several passes", 8, 1, 13, ROUTING_LAST_EXPERTS);
    *next++ = plain_case("ids out of range", 7, 3, 21, ROUTING_SOME_SKIPPED);
    *next++ = plain_case("repeated ids", 6, 2, 9, ROUTING_REPEATED);
    *next++ = plain_case("ranks without an expert", 2, 2, 9, ROUTING_UNIFORM);

    *next = plain_case("unaligned f16 rows with biases, in passes", 5, 1, 11, ROUTING_LAST_EXPERTS);
    next->dtype = MOE_F16;
    next->hidden = 67;
    next++->layer_flags = MOE_LAYER_BIAS;

    *next = plain_case("logits, and a shared expert that fuses", 8, 2, 19, ROUTING_LOGITS);
    next->router = router;
    next->shared = MOE_INIT(moe_shared_expert, .intermediate_size = 256, .format = next->format);
    next++;

    *next = plain_case("the router, and a gated shared expert", 9, 3, 19, ROUTING_HIDDEN_STATES);
    next->dtype = MOE_F16;
    next->router = router;
    next++->shared =
        MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED, .intermediate_size = 96, .format = {bf16, bf16, bf16});

    *next = plain_case("a latent width with biases", 8, 2, 19, ROUTING_UNIFORM);
    next++->latent = MOE_INIT(moe_latent, .flags = MOE_LATENT_BIAS, .size = 32, .in = bf16, .out = bf16);

    *next = plain_case("a norm on the latent sum", 8, 2, 19, ROUTING_UNIFORM);
    next->layer_flags = MOE_LAYER_NORMALIZE_SUM;
    next++->latent = MOE_INIT(moe_latent, .size = 32, .in = bf16, .out = bf16);

    *next = plain_case("identity experts", 6, 3, 19, ROUTING_HIDDEN_STATES);
    next->router = router;
    next++->identity_experts = 3;

    if (subject.backend->platform == MOE_PLATFORM_CPU) {
        *next = plain_case("f32", 8, 3, 17, ROUTING_SKEWED);
        next++->dtype = MOE_F32;
    }
    return (size_t)(next - cases);
}

static void open_or_skip(team *t, uint32_t ranks)
{
    if (team_open(t, ranks))
        return;
    print_message("Skipped: %s\n", error.message);
    skip();
}

static void ranks_agree_with_one(void **state)
{
    const split *cut = *state;
    test_case cases[16];
    const size_t count = list_cases(cases);
    team t;
    open_or_skip(&t, cut->tp * cut->ep);
    largest_error = 0;
    for (size_t i = 0; i < count; i++) {
        sample s;
        sample_open(&s, cases[i]);
        check_sample(&t, &s, *cut);
        sample_close(&s);
    }
    print_message("%zu layers by both exchanges; the largest error is %.1e\n", count, largest_error);
    team_close(&t);
}

static void need_stand_in(void)
{
    if (!network_is_real)
        return;
    print_message("Skipped: only the stand-in for NCCL can show this\n");
    skip();
}

static void a_token_goes_once_to_each_rank_that_needs_it(void **state)
{
    (void)state;
    need_stand_in();
    team t;
    sample s;
    open_or_skip(&t, 4);
    sample_open(&s, plain_case("traffic", 8, 3, 4, ROUTING_UNIFORM));
    /* Each rank has two experts. Rank 0's tokens need ranks {0}, {1}, {1, 3} and none. */
    memcpy(s.tokens.ids, (const int32_t[]){0, 1, 0, 2, 3, 2, 6, 3, 7, -1, 8, -1}, 12 * sizeof(int32_t));
    prepare_all(&t, &s, (split){1, 4}, MOE_NCCL_ALL_TO_ALL);
    for (uint32_t rank = 0; rank < t.ranks; rank++)
        member_load(&t.members[rank], batch_window(&s.tokens, 0, rank ? 0 : 4));
    team_run(&t);

    const uint64_t counts = 3 * sizeof(uint32_t), values = 64 * sizeof(uint16_t), routing_bytes = 3 * sizeof(int64_t);
    const uint64_t expected[] = {3 * (values + routing_bytes), 2 * values, 0, values};
    for (uint32_t rank = 0; rank < t.ranks; rank++) {
        assert_int_equal(t.members[rank].status, MOE_OK);
        assert_int_equal(network_bytes_sent(t.members[rank].communicator), counts + expected[rank]);
    }
    team_close(&t);
    sample_close(&s);
}

static uint32_t experts_read; /* as bits */

static moe_status get_and_note(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    const moe_weights *weights = context;
    experts_read |= role <= MOE_ROLE_DOWN ? 1U << expert : 0;
    return weights->get(weights->context, role, expert, matrix, cause);
}

static void a_rank_loads_only_its_shard(void **state)
{
    (void)state;
    team t;
    sample s;
    open_or_skip(&t, 4);
    sample_open(&s, plain_case("shard", 7, 2, 4, ROUTING_UNIFORM));
    const moe_weights noting = MOE_INIT(moe_weights, .context = &s.weights, .get = get_and_note);
    for (uint32_t i = 0; i < 2 * t.ranks; i++) {
        const uint32_t rank = i / 2;
        const moe_layer_config config = rank_config(&s.config, 2, 2, rank);
        experts_read = 0;
        assert_ok(member_prepare(&t.members[rank], &config, &noting, (moe_nccl_exchange)(i % 2)));
        assert_int_equal(experts_read, rank < 2 ? 0x0f : 0x70);
    }
    team_close(&t);
    sample_close(&s);
}

static void refuse_config(member *m, const sample *s, moe_layer_config config, int exchange, const char *words)
{
    assert_int_not_equal(member_prepare(m, &config, &s->weights, (moe_nccl_exchange)exchange), MOE_OK);
    assert_contains(error.message, words);
    assert_null(m->layer);
}

static void configs_that_do_not_fit_are_refused(void **state)
{
    (void)state;
    team t;
    sample s;
    open_or_skip(&t, 4);
    sample_open(&s, plain_case("refusals", 8, 2, 4, ROUTING_UNIFORM));
    member *m = &t.members[1];
    moe_layer_config config = rank_config(&s.config, 2, 2, 1);
    refuse_config(m, &s, rank_config(&s.config, 1, 2, 1), MOE_NCCL_ALL_REDUCE, "the communicator has 4 ranks");
    refuse_config(m, &s, rank_config(&s.config, 2, 2, 2), MOE_NCCL_ALL_REDUCE, "must have 1 and 0");
    refuse_config(m, &s, config, 2, "exchange 2 is unknown");
    refuse_config(&(member){.device = m->device}, &s, config, MOE_NCCL_ALL_REDUCE, "communicator is NULL");
    config.flags = MOE_LAYER_BATCH_INVARIANT;
    refuse_config(m, &s, config, MOE_NCCL_ALL_REDUCE, "depends on the batch");
    config.flags = MOE_LAYER_INPUT_CODES;
    refuse_config(m, &s, config, MOE_NCCL_ALL_TO_ALL, "not as codes");
    config.flags = 0;
    config.max_tokens = 0;
    refuse_config(m, &s, config, MOE_NCCL_ALL_TO_ALL, "max_tokens is 0");
    config.max_tokens = 4;
    config.top_k = 9;
    refuse_config(m, &s, config, MOE_NCCL_ALL_TO_ALL, "top_k is 9");
    team_close(&t);
    sample_close(&s);
}

static void refuse_run(const member *m, moe_run_args args, const char *words)
{
    assert_status(moe_nccl_layer_run(m->layer, &args, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, words);
}

static void bad_runs_are_refused_and_spoil_nothing(void **state)
{
    (void)state;
    team t;
    sample s;
    open_or_skip(&t, 1);
    sample_open(&s, plain_case("bad runs", 8, 2, 4, ROUTING_UNIFORM));
    prepare_all(&t, &s, (split){1, 1}, MOE_NCCL_ALL_TO_ALL);
    member *m = &t.members[0];
    member_load(m, s.tokens);
    moe_run_args bad[] = {m->args, m->args, m->args, m->args, m->args, m->args};
    bad[0].workspace_bytes--;
    refuse_run(m, bad[0], "but 4 tokens need");
    bad[1].workspace = NULL;
    refuse_run(m, bad[1], "moe_run_args.workspace is");
    bad[2].output = m->args.workspace;
    refuse_run(m, bad[2], "the workspace overlaps");
    bad[3].output = NULL;
    refuse_run(m, bad[3], "output is NULL");
    bad[4].expert_ids = NULL;
    refuse_run(m, bad[4], "has no router");
    bad[5].num_tokens++;
    refuse_run(m, bad[5], "max_tokens is 4");
    run_and_judge(&t, &s);
    team_close(&t);
    sample_close(&s);
}

static void a_rank_takes_no_more_than_it_has_room_for(void **state)
{
    (void)state;
    need_stand_in();
    team t;
    sample s;
    open_or_skip(&t, 2);
    sample_open(&s, plain_case("room", 8, 1, 20, ROUTING_LAST_EXPERTS));
    prepare_all(&t, &s, (split){1, 2}, MOE_NCCL_ALL_TO_ALL);
    moe_layer_config smaller = rank_config(&s.config, 1, 2, 1);
    smaller.max_tokens = 2;
    assert_ok(member_prepare(&t.members[1], &smaller, &s.weights, MOE_NCCL_ALL_TO_ALL));
    member_load(&t.members[0], s.tokens);
    member_load(&t.members[1], batch_window(&s.tokens, 0, 1));
    team_run(&t);
    assert_contains(t.members[1].error.message, "rank 0 sends 20 tokens, but max_tokens is 2 here");
    assert_int_equal(t.members[0].status, MOE_ERROR_DEVICE);
    assert_contains(t.members[0].error.message, "sending tokens to their experts: another rank is gone");
    team_close(&t);
    sample_close(&s);
}

static void only_the_all_reduce_can_be_captured(void **state)
{
    (void)state;
    if (!network_is_real) {
        print_message("Skipped: the stand-in for NCCL waits for the stream\n");
        skip();
    }
    team t;
    sample s;
    moe_recording *graph = NULL;
    open_or_skip(&t, 1);
    sample_open(&s, plain_case("graph", 8, 2, 9, ROUTING_UNIFORM));
    member *m = &t.members[0];
    prepare_all(&t, &s, (split){1, 1}, MOE_NCCL_ALL_TO_ALL);
    member_load(m, s.tokens);
    assert_status(moe_device_record(m->device, member_enqueue, m, &graph, &error), MOE_ERROR_UNSUPPORTED);
    assert_contains(error.message, "cannot be captured");

    prepare_all(&t, &s, (split){1, 1}, MOE_NCCL_ALL_REDUCE);
    member_load(m, s.tokens);
    assert_ok(moe_device_record(m->device, member_enqueue, m, &graph, &error));
    assert_ok(moe_recording_replay(graph, NULL, &error));
    assert_ok(call_read(&m->buffers, 0, s.tokens.tokens, m->output, &error));
    judge(m, &s);
    moe_recording_free(graph);
    team_close(&t);
    sample_close(&s);
}

#define SPLIT_TEST(tp, ep)                                                                                             \
    {                                                                                                                  \
        .name = "tp" #tp "_ep" #ep "_agrees_with_one_rank", .test_func = ranks_agree_with_one,                         \
        .initial_state = &(split){tp, ep},                                                                             \
    }

static int test_all(int argc, char **argv)
{
    (void)argc;
    (void)argv;
    const struct CMUnitTest tests[] = {SPLIT_TEST(1, 1),
                                       SPLIT_TEST(2, 1),
                                       SPLIT_TEST(1, 2),
                                       SPLIT_TEST(1, 3),
                                       SPLIT_TEST(4, 1),
                                       SPLIT_TEST(1, 4),
                                       SPLIT_TEST(2, 2),
                                       cmocka_unit_test(a_token_goes_once_to_each_rank_that_needs_it),
                                       cmocka_unit_test(a_rank_loads_only_its_shard),
                                       cmocka_unit_test(configs_that_do_not_fit_are_refused),
                                       cmocka_unit_test(bad_runs_are_refused_and_spoil_nothing),
                                       cmocka_unit_test(a_rank_takes_no_more_than_it_has_room_for),
                                       cmocka_unit_test(only_the_all_reduce_can_be_captured)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "", test_all);
}
