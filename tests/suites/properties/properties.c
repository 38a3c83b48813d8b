/* Usage: test_properties BACKEND [--small] [LAYERS [FIRST_SEED]]
 *
 * Draws layers from consecutive seeds until the backend has accepted enough of them. Each is a test, named for its
 * seed, so `test_properties BACKEND 1 SEED` repeats one. */
#include "draw.h"
#include "support/subject.h"
#include "verify/compare.h"

#include <stdlib.h>

enum {
    LAYERS = 200,
    SMALL_LAYERS = 24,
    MOST_DRAWS_FOR_ONE = 2000,
    NEIGHBOUR_GAIN = 64
};

/* The first rank of a case, on the subject. */
typedef struct first_rank {
    moe_expert_format *formats;
    moe_layer_config config;
    moe_plan *plan;
} first_rank;

static first_rank plan_first_rank(const test_case *entry)
{
    first_rank rank = {.formats = allocate(entry->experts, sizeof *rank.formats)};
    const moe_layer_config whole = config_of(entry, rank.formats);
    rank.config = rank_config(&whole, entry->tp, entry->ep, 0);
    rank.config.max_tokens = entry->tokens[2];
    assert_ok(moe_plan_create(subject.device, &rank.config, subject.backend->name, &rank.plan, &error));
    return rank;
}

static void free_rank(first_rank *rank)
{
    moe_plan_free(rank->plan);
    free(rank->formats);
}

static void copy_token(batch *to, size_t place, const batch *from, size_t token)
{
    memcpy(to->input + place * to->hidden_size, from->input + token * to->hidden_size, to->hidden_size * sizeof(float));
    if (to->ids) {
        memcpy(to->ids + place * to->top_k, from->ids + token * to->top_k, to->top_k * sizeof(int32_t));
        memcpy(to->weights + place * to->top_k, from->weights + token * to->top_k, to->top_k * sizeof(float));
    }
    if (to->logits)
        memcpy(to->logits + place * to->num_experts, from->logits + token * to->num_experts,
               to->num_experts * sizeof(float));
}

static batch draw_batch(const test_case *entry, const moe_layer_config *config, uint32_t count, uint64_t seed)
{
    batch tokens = batch_for(config, count);
    batch_draw_input(&tokens, seed);
    batch_draw_routing(&tokens, entry->routing, seed);
    return tokens;
}

/* Counting back from the end, so that the tokens change places with each other too. */
static size_t place_in_crowd(const batch *few, const batch *crowd, size_t token)
{
    return crowd->tokens - 1 - token * (crowd->tokens / few->tokens);
}

/* Some tokens run by themselves, and then scattered among others that are far larger, or NaN. */
static void check_neighbours(const test_case *entry, const first_rank *rank, const moe_layer *layer)
{
    const size_t hidden = rank->config.hidden_size;
    batch few = draw_batch(entry, &rank->config, entry->tokens[entry->weights.seed % 2], entry->weights.seed + 1);
    batch crowd = draw_batch(entry, &rank->config, entry->tokens[2], entry->weights.seed + 2);
    for (size_t i = 0; i < crowd.tokens * hidden; i++)
        crowd.input[i] *= i / hidden % 7 == 3 ? NAN : NEIGHBOUR_GAIN;
    for (size_t token = 0; token < few.tokens; token++)
        copy_token(&crowd, place_in_crowd(&few, &crowd, token), &few, token);

    float *alone = subject_run(layer, &few);
    float *whole = subject_run(layer, &crowd);
    float *among = allocate(few.tokens * hidden, sizeof *among);
    for (size_t token = 0; token < few.tokens; token++)
        memcpy(among + token * hidden, whole + place_in_crowd(&few, &crowd, token) * hidden, hidden * sizeof *among);
    const double tolerance =
        entry->layer_flags & MOE_LAYER_BATCH_INVARIANT ? 0 : tolerance_for(&rank->config, quantizing_parts(rank->plan));
    if (judge_output(among, alone, &few, tolerance, &(double){0}, &error) != MOE_OK)
        fail_msg("%u tokens change among %u: %s", few.tokens, crowd.tokens, error.message);
    free(among);
    free(whole);
    free(alone);
    batch_free(&crowd);
    batch_free(&few);
}

static void check_first_rank(const test_case *entry)
{
    first_rank rank = plan_first_rank(entry);
    moe_weights weights = synthetic_open(&rank.config, entry->weights);
    counted_memory memory;
    counted_memory_open(&memory);
    moe_layer *layer = NULL;
    assert_ok(moe_layer_prepare(rank.plan, &weights, &memory.options, &layer, &error));
    assert_in_range(memory.held_bytes, 1, moe_plan_get_info(rank.plan)->resident_bytes);
    assert_in_range(memory.most_bytes, 1, moe_plan_get_info(rank.plan)->peak_bytes);
    check_neighbours(entry, &rank, layer);
    moe_layer_free(layer);
    assert_int_equal(memory.held_bytes, 0);
    synthetic_close(&weights);
    free_rank(&rank);
}

static void properties_hold(void **state)
{
    const test_case *entry = *state;
    print_case(entry);
    /* This prepares and runs all that the probe accepted, and holds the sum of the ranks to the whole reference. */
    subject_conform(entry);
    check_first_rank(entry);
}

static bool is_accepted(test_case *entry)
{
    first_rank rank = plan_first_rank(entry);
    const bool accepted = !subject_refusal(rank.plan);
    if (moe_plan_get_info(rank.plan)->shared_expert_fused)
        entry->flags |= CASE_FUSED;
    free_rank(&rank);
    return accepted;
}

static int run_layers(int argc, char **argv)
{
    const size_t wanted = argc > 0 ? strtoul(argv[0], NULL, 10) : subject.small ? SMALL_LAYERS : LAYERS;
    const uint64_t first_seed = argc > 1 ? strtoull(argv[1], NULL, 10) : 1;
    const case_list formats = conformance_cases((const char *[]){"format/bf16/*"}, 1, false);
    test_case *cases = allocate(wanted, sizeof *cases);
    struct CMUnitTest *tests = allocate(wanted, sizeof *tests);
    size_t count = 0;
    uint64_t draws = 0;
    for (; count < wanted && draws < (count + 1) * MOST_DRAWS_FOR_ONE; draws++) {
        test_case *entry = &cases[count];
        *entry = draw_case(first_seed + draws, formats, subject.small);
        if (is_accepted(entry))
            tests[count++] = (struct CMUnitTest){entry->name, properties_hold, .initial_state = entry};
    }
    const int failed = _cmocka_run_group_tests(subject.backend->name, tests, count, NULL, NULL);
    print_message("%s accepted %zu of %llu layers\n", subject.backend->name, count, (unsigned long long)draws);
    free(tests);
    free(cases);
    free(formats.cases);
    return failed + (count == 0 || count < wanted);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[LAYERS [FIRST_SEED]]", run_layers);
}
