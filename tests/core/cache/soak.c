/* Two threads, each with a stream, run changing batches through one tiny pool, in graphs and not, while a third now and
 * then stalls the workers. Every output is compared with the resident layer's. */
#include "rig.h"

#include "verify/compare.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    STREAMS = 2,
    BATCHES = 48,
    BURST = 4, /* steps that are queued before any is read */
    PREFILL_ODDS = 50
};

typedef struct soak_batch {
    batch tokens;
    call queued;
    moe_recording *graph; /* of every third */
    float *expected;
} soak_batch;

typedef struct soaker {
    pthread_t thread;
    moe_device *device;
    soak_batch batches[BATCHES];
    uint64_t random;
    uint32_t steps;
    moe_status status;
    moe_error error;
    double largest;
} soaker;

static atomic_int running;

static void open_batch(soaker *self, uint32_t index)
{
    static const uint32_t sizes[] = {1, 1, 2, 1, 3, 1, 5, 1, 9, 1, 2};
    soak_batch *each = &self->batches[index];
    const uint32_t layer = index / 2 % rig.layers;
    each->tokens = rig_draw(index < BURST    ? PREFILL_TOKENS
                            : index == BURST ? 40
                                             : sizes[index % MOE_COUNT_OF(sizes)],
                            index % 2 ? ROUTING_SKEWED : ROUTING_UNIFORM);
    each->expected = subject_run(rig.resident[layer], &each->tokens);
    assert_ok(call_open(&each->queued, self->device, rig.cached[layer], &each->tokens, &error));
    if (index % 3 == 0)
        assert_ok(moe_device_record(self->device, call_enqueue, &each->queued, &each->graph, &error));
}

static moe_status run_burst(soaker *self, float *actual)
{
    const uint32_t first = random_below(&self->random, PREFILL_ODDS)
                               ? BURST + random_below(&self->random, BATCHES - 2 * BURST + 1)
                               : random_below(&self->random, BURST);
    soak_batch *const burst = &self->batches[first];
    for (soak_batch *each = burst; each < burst + BURST; each++)
        MOE_TRY(fill_memory(self->device, each->queued.output, POISON_NAN,
                            2ULL * each->tokens.tokens * each->tokens.hidden_size, &self->error));
    for (soak_batch *each = burst; each < burst + BURST; each++)
        MOE_TRY(each->graph ? moe_recording_replay(each->graph, NULL, &self->error)
                            : call_enqueue(&each->queued, &self->error));
    for (soak_batch *each = burst; each < burst + BURST; each++) {
        MOE_TRY(moe_device_download(self->device, actual, each->queued.output,
                                    2ULL * each->tokens.tokens * each->tokens.hidden_size, &self->error));
        for (size_t i = (size_t)each->tokens.tokens * each->tokens.hidden_size; i-- > 0;)
            actual[i] = moe_load_float(MOE_BF16, actual, i);
        MOE_TRY(judge_output(actual, each->expected, &each->tokens, rig.tolerance, &self->largest, &self->error));
    }
    return MOE_OK;
}

static void *soak(void *context)
{
    soaker *self = context;
    float *actual = allocate((size_t)PREFILL_TOKENS * rig.config.hidden_size, sizeof(float));
    for (uint32_t step = 0; step < self->steps && self->status == MOE_OK; step += BURST)
        self->status = run_burst(self, actual);
    free(actual);
    running--;
    return NULL;
}

static void close_soaker(soaker *self)
{
    (void)moe_device_wait(self->device, NULL);
    for (soak_batch *each = self->batches; each < self->batches + BATCHES; each++) {
        moe_recording_free(each->graph);
        call_close(&each->queued);
        batch_free(&each->tokens);
        free(each->expected);
    }
    moe_device_close(self->device);
}

TEST(soak_with_a_tiny_pool_and_two_streams)
{
    static soaker soakers[STREAMS];
    const uint32_t steps = subject.small ? 2000 : 100000;
    rig_start(usual_format());
    rig.layers = 3;
    if (emulator) {
        rig.config.hidden_size = rig.config.intermediate_size = 16;
        emulator->post_clock_rate = emulator->collect_clock_rate = 1;
    }
    rig_open(emulator ? "50%" : "30%"); /* records of such small experts are mostly padding */
    assert_in_range(rig_info().resident_experts, 1, RIG_EXPERTS / 2);
    for (soaker *each = soakers; each < soakers + STREAMS; each++) {
        *each = (soaker){.random = ++rig.seed, .steps = steps / STREAMS};
        assert_ok(moe_device_open(subject.runtime, (moe_platform)subject.backend->platform, 0, &each->device, &error));
        for (uint32_t i = 0; i < BATCHES; i++)
            open_batch(each, i);
    }
    running = STREAMS;
    for (soaker *each = soakers; each < soakers + STREAMS; each++)
        assert_int_equal(pthread_create(&each->thread, NULL, soak, each), 0);
    while (running) {
        usleep(100000);
        stall_workers();
        usleep(15000);
        release_workers();
    }
    for (soaker *each = soakers; each < soakers + STREAMS; each++) {
        pthread_join(each->thread, NULL);
        close_soaker(each);
    }
    for (const soaker *each = soakers; each < soakers + STREAMS; each++) {
        error = each->error;
        assert_ok(each->status);
    }
    const moe_cache_info info = rig_info();
    print_message("%u steps: %llu hits, %llu computed, %llu fetched, %llu late; largest error %.2g\n", steps,
                  (unsigned long long)info.hits, (unsigned long long)info.computed_misses,
                  (unsigned long long)info.fetched_misses, (unsigned long long)info.late_misses,
                  fmax(soakers[0].largest, soakers[1].largest));
    assert_true(info.hits > steps / 10 && info.fetched_misses > steps / 10);
    assert_true((info.computed_misses > 0) == rig_cpu_helps());
}

int test_soak(void)
{
    const struct CMUnitTest tests[] = {RIG_TEST(soak_with_a_tiny_pool_and_two_streams)};
    return cmocka_run_group_tests_name("soak", tests, NULL, NULL);
}
