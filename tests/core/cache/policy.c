/* The policy alone, against a table that stands for the device's. */
#include "cache/policy.h"
#include "support/test.h"
#include "verify/basics.h"

enum {
    BANKS = 8,
    EXPERTS = 64,
    TOP_K = 4,
    SLOTS = BANKS * EXPERTS / 4
};

static moe_costs costs;

static struct {
    moe_policy policy;
    int16_t slots[BANKS][EXPERTS];
    uint64_t last_used[BANKS][EXPERTS]; /* for LRU */
    uint64_t clock, random;
    double steps, hits, fetched, lru_hits, microseconds, fixed_microseconds;
} sim;

static int set_up(void **state)
{
    (void)state;
    costs = (moe_costs){.link = {15, 55}, .cpu = {10, 28}, .capacity = TOP_K};
    memset(&sim, 0, sizeof sim);
    memset(sim.slots, 0xff, sizeof sim.slots);
    return !moe_policy_open(&sim.policy, BANKS, EXPERTS, SLOTS);
}

static int tear_down(void **state)
{
    (void)state;
    moe_policy_close(&sim.policy);
    return 0;
}

static double time_of(uint32_t fetched, uint32_t computed)
{
    return fmax(moe_cost_of(costs.link, fetched), moe_cost_of(costs.cpu, computed));
}

static bool is_among_most_recent(uint64_t used)
{
    uint32_t later = 0;
    for (uint32_t i = 0; i < BANKS * EXPERTS; i++)
        later += sim.last_used[i / EXPERTS][i % EXPERTS] > used;
    return used && later < SLOTS;
}

static void carry_out(uint32_t bank, const moe_cache_use *move, const moe_cache_use *uses)
{
    assert_int_equal(sim.slots[bank][move->expert], -1);
    if (move->slot < 0)
        return;
    for (uint32_t k = 0; k < TOP_K; k++)
        assert_int_not_equal(sim.slots[bank][uses[k].expert], move->slot);
    for (uint32_t i = 0; i < BANKS * EXPERTS; i++) {
        if (sim.slots[i / EXPERTS][i % EXPERTS] == move->slot)
            sim.slots[i / EXPERTS][i % EXPERTS] = -1;
    }
    sim.slots[bank][move->expert] = move->slot;
}

/* A token picks among `favorites` experts from `first` on with the odds given, and otherwise among all. */
static void step(uint32_t bank, uint32_t first, uint32_t favorites, float odds, bool obeys)
{
    moe_cache_use uses[TOP_K], moves[TOP_K];
    uint32_t misses = 0, fixed_misses = 0;
    for (uint64_t k = 0, picked = 0; k < TOP_K;) {
        const uint32_t expert =
            (first + random_below(&sim.random, random_unit(&sim.random) < odds ? favorites : EXPERTS)) % EXPERTS;
        if (picked >> expert & 1)
            continue;
        picked |= UINT64_C(1) << expert;
        uses[k++] = (moe_cache_use){(uint16_t)expert, sim.slots[bank][expert], 1};
        misses += sim.slots[bank][expert] < 0;
        fixed_misses += expert >= SLOTS / BANKS;
        sim.lru_hits += is_among_most_recent(sim.last_used[bank][expert]);
    }
    for (uint32_t k = 0; k < TOP_K; k++)
        sim.last_used[bank][uses[k].expert] = ++sim.clock;
    double work = 0;
    moe_policy_observe(&sim.policy, bank, 1, uses, TOP_K);
    const uint32_t count = moe_policy_order(&sim.policy, &costs, moves, &work);
    assert_true(fabs(work - (misses - count)) < 1e-9);
    for (uint32_t i = 0; obeys && i < count; i++)
        carry_out(bank, &moves[i], uses);
    sim.steps++;
    sim.fetched += count;
    sim.hits += TOP_K - misses;
    sim.microseconds += time_of(count, misses - count);
    sim.fixed_microseconds += time_of(0, fixed_misses);
}

static void run_tokens(uint32_t tokens, uint32_t banks, uint32_t first, uint32_t favorites, float odds)
{
    sim.steps = sim.hits = sim.fetched = sim.lru_hits = sim.microseconds = sim.fixed_microseconds = 0;
    for (uint32_t i = 0; i < tokens * banks; i++)
        step(i % banks, first, favorites, odds, true);
}

static double hit_rate(void)
{
    return sim.hits / sim.steps / TOP_K;
}

static void uniform_routing_is_no_slower_than_a_fixed_split(void **state)
{
    (void)state;
    run_tokens(50, BANKS, 0, 1, 0);
    run_tokens(1000, BANKS, 0, 1, 0);
    assert_true(fabs(hit_rate() - 0.25) < 0.02);
    assert_true(sim.microseconds <= sim.fixed_microseconds);
}

static void it_follows_a_change_of_subject_and_beats_lru(void **state)
{
    (void)state;
    run_tokens(100, BANKS, 0, 14, 0.8F);
    for (uint32_t first = 20; first < 60; first += 20) {
        run_tokens(300, BANKS, first, 14, 0.8F);
        assert_true(hit_rate() > 0.7 && sim.hits > sim.lru_hits);
    }
}

static void favorites_do_not_make_it_pay_for_misses_that_are_chance(void **state)
{
    (void)state;
    run_tokens(200, BANKS, 0, 8, 0.9F);
    run_tokens(1000, BANKS, 0, 8, 0.9F);
    assert_true(hit_rate() > 0.85 && sim.fetched < 0.1 * (sim.steps * TOP_K - sim.hits));
}

static void experts_come_to_stay_though_the_cpus_time_seems_to_be_all_start(void **state)
{
    (void)state;
    run_tokens(100, BANKS, 0, 16, 1);
    costs.cpu = (moe_cost){.start = 40, .each = 0.001};
    run_tokens(50, BANKS, 30, TOP_K, 1);
    run_tokens(10, BANKS, 30, TOP_K, 1);
    assert_true(hit_rate() == 1);
}

static void banks_that_fall_idle_give_up_their_slots(void **state)
{
    (void)state;
    run_tokens(100, BANKS, 0, 16, 1);
    run_tokens(2000, 2, 0, 1, 0);
    run_tokens(200, 2, 0, 1, 0);
    assert_true(hit_rate() > 0.95);
}

static void it_recovers_from_orders_that_the_device_missed(void **state)
{
    (void)state;
    for (uint32_t i = 0; i < 200 * BANKS; i++)
        step(i % BANKS, i / 400 * 9, 14, 0.8F, i % 3 != 0);
    run_tokens(200, BANKS, 40, 14, 1);
    run_tokens(50, BANKS, 40, 14, 1);
    assert_true(hit_rate() > 0.99);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(uniform_routing_is_no_slower_than_a_fixed_split, set_up, tear_down),
        cmocka_unit_test_setup_teardown(it_follows_a_change_of_subject_and_beats_lru, set_up, tear_down),
        cmocka_unit_test_setup_teardown(favorites_do_not_make_it_pay_for_misses_that_are_chance, set_up, tear_down),
        cmocka_unit_test_setup_teardown(experts_come_to_stay_though_the_cpus_time_seems_to_be_all_start, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(banks_that_fall_idle_give_up_their_slots, set_up, tear_down),
        cmocka_unit_test_setup_teardown(it_recovers_from_orders_that_the_device_missed, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
