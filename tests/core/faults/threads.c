/* Usage: test_threads BACKEND [--small]
 *
 * Eight threads share more and more of a layer's life. `./dev races` runs this under ThreadSanitizer. */
#include "life.h"

#include <pthread.h>

enum {
    THREADS = 8,
    LOADING_THREADS = 3
};

typedef enum sharing {
    SHARE_NOTHING,
    SHARE_RUNTIME,
    SHARE_DEVICE,
    SHARE_PLAN,
    SHARE_LAYER
} sharing;

typedef struct worker {
    pthread_t thread;
    pthread_barrier_t *start;
    const life *shared;
    life own;
    moe_status status;
} worker;

static void *work(void *context)
{
    worker *self = context;
    life *own = &self->own;
    pthread_barrier_wait(self->start);
    self->status = life_prepare(own);
    for (int round = 0; round < (subject.small ? 2 : 20) && self->status == MOE_OK; round++)
        self->status = life_run(own, false);

    /* What is not shared is freed while others still run. */
    life unshared = {.runtime = self->shared->runtime ? NULL : own->runtime,
                     .device = self->shared->device ? NULL : own->device,
                     .plan = self->shared->plan ? NULL : own->plan,
                     .layer = self->shared->layer ? NULL : own->layer};
    life_end(&unshared);
    return NULL;
}

/* Takes the steps of a life up to `level`, so that the self-check is still to come where the plan is. */
static life open_shared(const model *layer, sharing level)
{
    /* Without a shared runtime each thread has a self-check of its own, which is slow on an emulated GPU. */
    const bool slow = subject.small && subject.backend->platform != MOE_PLATFORM_CPU && level != SHARE_DEVICE;
    life shared = life_begin(layer, slow ? MOE_RUNTIME_NO_SELF_CHECK : 0, LOADING_THREADS);
    if (level >= SHARE_RUNTIME)
        assert_ok(moe_runtime_open(&shared.runtime_options, &shared.runtime, &error));
    if (level >= SHARE_DEVICE)
        assert_ok(moe_device_open(shared.runtime, (moe_platform)subject.backend->platform, 0, &shared.device, &error));
    if (level >= SHARE_PLAN)
        assert_ok(plan_or_fail(shared.device, &layer->config, subject.backend->name, &shared.plan, &error));
    if (level >= SHARE_LAYER)
        assert_ok(moe_layer_prepare(shared.plan, &layer->weights, NULL, &shared.layer, &error));
    return shared;
}

static void share(void **state)
{
    model *layer = model_new(MODEL_WHOLE);
    life shared = open_shared(layer, *(const sharing *)*state);
    pthread_barrier_t start;
    worker workers[THREADS];
    assert_int_equal(pthread_barrier_init(&start, NULL, THREADS), 0);
    for (worker *each = workers; each < workers + THREADS; each++) {
        *each = (worker){.start = &start, .shared = &shared, .own = shared};
        assert_int_equal(pthread_create(&each->thread, NULL, work, each), 0);
    }
    for (worker *each = workers; each < workers + THREADS; each++)
        pthread_join(each->thread, NULL);
    for (worker *each = workers; each < workers + THREADS; each++) {
        if (each->status != MOE_OK)
            fail_msg("thread %d: %s", (int)(each - workers), each->own.error.message);
    }
    pthread_barrier_destroy(&start);
    life_end(&shared);
    model_free(layer);
}

static int run_suite(int argc, char **argv)
{
    (void)argc;
    (void)argv;
    const struct CMUnitTest tests[] = {
        {"threads_open_their_own_runtimes", share, .initial_state = &(sharing){SHARE_NOTHING}},
        {"threads_share_a_runtime", share, .initial_state = &(sharing){SHARE_RUNTIME}},
        {"threads_share_a_device", share, .initial_state = &(sharing){SHARE_DEVICE}},
        {"threads_share_a_plan", share, .initial_state = &(sharing){SHARE_PLAN}},
        {"threads_share_a_layer", share, .initial_state = &(sharing){SHARE_LAYER}},
    };
    return cmocka_run_group_tests_name(subject.backend->name, tests, NULL, NULL);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "", run_suite);
}
