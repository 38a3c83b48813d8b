/* The parallel loop of the CPU plugins, with many callers at once. `./dev races` runs this under ThreadSanitizer. */
#include "base/team/team.h"
#include "base/team/float_mode.h"
#include "base/team/lanes.h"
#include "support/test.h"

#include <float.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum {
    CALLERS = 20, /* more than there are teams */
    MOST_ITEMS = 500,
    ROUNDS = 300
};

typedef struct caller {
    pthread_t thread;
    uint32_t threads;
    uint32_t wrong;
    uint8_t visits[MOST_ITEMS];
} caller;

static void visit(const void *context, uint64_t first, uint64_t end)
{
    for (uint64_t i = first; i < end; i++)
        ((caller *)context)->visits[i]++;
}

static void *call_often(void *context)
{
    caller *self = context;
    for (uint32_t round = 0; round < ROUNDS; round++) {
        const uint32_t count = round * 37 % MOST_ITEMS;
        memset(self->visits, 0, sizeof self->visits);
        cpu_parallel_for(self->threads, &(cpu_job){.task = visit,
                                                   .context = self,
                                                   .count = count,
                                                   .nanoseconds = round % 2 ? CPU_LONG_JOB_NS : 100.0 * round});
        for (uint32_t i = 0; i < MOST_ITEMS; i++)
            self->wrong += self->visits[i] != (i < count);
    }
    return NULL;
}

static void every_item_is_done_once(void **state)
{
    (void)state;
    static caller callers[CALLERS];
    for (uint32_t i = 0; i < CALLERS; i++) {
        callers[i].threads = i ? 2 + i % 3 : CPU_MOST_LANES + 2;
        assert_int_equal(pthread_create(&callers[i].thread, NULL, call_often, &callers[i]), 0);
    }
    for (uint32_t i = 0; i < CALLERS; i++) {
        pthread_join(callers[i].thread, NULL);
        assert_int_equal(callers[i].wrong, 0);
    }
}

enum {
    PARTY = 4
};

typedef struct meeting {
    atomic_uint arrived;
    atomic_uint flushing;
} meeting;

static bool flushes(void)
{
    const volatile float least = FLT_MIN;
    const volatile float half = least / 2;
    return half == 0;
}

/* No item ends until all have begun, so each is on a thread of its own. */
static void meet(const void *context, uint64_t first, uint64_t end)
{
    meeting *party = (meeting *)context;
    party->flushing += flushes();
    party->arrived += (unsigned)(end - first);
    while (party->arrived < PARTY)
        usleep(100);
}

static void workers_wake_and_take_the_jobs_float_mode(void **state)
{
    (void)state;
    if (CPU_FLOATS_FLUSHING == 1) {
        print_message("this architecture has no floating-point mode that we set\n");
        skip();
    }
    for (int round = 0; round < 4; round++) {
        const bool flush = round % 2;
        const uint64_t before = cpu_set_float_mode(flush ? CPU_FLOATS_STANDARD : CPU_FLOATS_FLUSHING);
        meeting party = {0};
        cpu_parallel_for(PARTY, &(cpu_job){meet, &party, PARTY, CPU_LONG_JOB_NS, flush});
        const bool is_restored = flushes() != flush;
        cpu_set_float_mode(before);
        assert_true(is_restored);
        assert_int_equal(party.flushing, flush ? PARTY : 0);
        usleep(20000); /* the workers fall asleep */
    }
}

static void assert_claims(cpu_lanes *lanes, uint32_t lane, uint32_t first, uint32_t end)
{
    cpu_units claimed;
    assert_true(cpu_claim_units(lanes, lane, &claimed));
    assert_int_equal(claimed.first, first);
    assert_int_equal(claimed.end, end);
}

static void a_thread_goes_through_its_lane_and_then_halves_the_fullest(void **state)
{
    (void)state;
    static cpu_lanes lanes;
    cpu_fill_lanes(&lanes, 3, 36, 2);
    assert_claims(&lanes, 1, 12, 14); /* a quarter would be more than the most */
    assert_claims(&lanes, 1, 14, 16);
    assert_claims(&lanes, 1, 16, 18);
    for (uint32_t unit = 18; unit < 24; unit++)
        assert_claims(&lanes, 1, unit, unit + 1);
    assert_claims(&lanes, 2, 24, 26);
    assert_claims(&lanes, 1, 6, 7);
    assert_claims(&lanes, 1, 7, 8); /* from its own lane again */
    assert_claims(&lanes, 0, 0, 1);

    uint32_t left = 4 + 5 + 10;
    for (cpu_units claimed; cpu_claim_units(&lanes, 0, &claimed);)
        left -= claimed.end - claimed.first;
    assert_int_equal(left, 0);
}

int main(void)
{
    alarm(120);
    const struct CMUnitTest tests[] = {cmocka_unit_test(workers_wake_and_take_the_jobs_float_mode),
                                       cmocka_unit_test(a_thread_goes_through_its_lane_and_then_halves_the_fullest),
                                       cmocka_unit_test(every_item_is_done_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
