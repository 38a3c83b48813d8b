/* The parallel loop of the CPU plugins, with many callers at once. `./dev races` runs this under ThreadSanitizer. */
#include "base/team/team.h"
#include "base/team/float_mode.h"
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
        callers[i].threads = 2 + i % 3;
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

int main(void)
{
    alarm(120);
    const struct CMUnitTest tests[] = {cmocka_unit_test(workers_wake_and_take_the_jobs_float_mode),
                                       cmocka_unit_test(every_item_is_done_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
