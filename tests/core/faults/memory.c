/* Usage: test_memory BACKEND [--small] [PATTERN]
 *
 * Every allocation fails in turn, and many lives in a row leave nothing behind. */
#include "life.h"
#include "support/files.h"
#include "support/heap.h"
#include "support/process.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

static moe_status live(life *self)
{
    MOE_TRY(life_prepare(self));
    return life_run(self, true);
}

static void assert_lives(life *self)
{
    if (live(self) != MOE_OK)
        fail_msg("%s", self->error.message);
}

static void live_once(const model *layer, uint32_t runtime_flags, uint32_t num_threads)
{
    life whole = life_begin(layer, runtime_flags, num_threads);
    assert_lives(&whole);
    life_end(&whole);
}

/* ---- Failures ---- */

/* The step that fails is tried again on the same runtime. Some failures, such as that of reading the processor's name,
 * are absorbed, and the output must then be right as well. */
static void fail_each_host_allocation(model_kind kind, uint32_t runtime_flags, uint32_t num_threads)
{
    model *layer = model_new(kind);
    live_once(layer, runtime_flags, num_threads); /* libraries keep some of what they first allocate */
    const size_t blocks_before = heap_live_blocks();
    size_t errors = 0;
    size_t nth = 1;
    for (bool failed = true; failed; nth++) {
        life attempt = life_begin(layer, runtime_flags, num_threads);
        heap_fail_after(nth);
        const moe_status status = live(&attempt);
        failed = heap_fail_after(0) == 0;
        if (status != MOE_OK) {
            if (!failed || status != MOE_ERROR_MEMORY || !attempt.error.message[0])
                fail_msg("allocation %zu: status %d: %s", nth, (int)status, attempt.error.message);
            errors++;
            assert_lives(&attempt);
        }
        life_end(&attempt);
        if (heap_live_blocks() > blocks_before)
            fail_msg("allocation %zu: %zu blocks leak: %s", nth, heap_live_blocks() - blocks_before,
                     attempt.error.message);
    }
    print_message("%zu allocations failed in turn, and %zu of them gave an error\n", nth - 2, errors);
    assert_true(errors >= 20);
    model_free(layer);
}

static void host_allocations_fail(void **state)
{
    (void)state;
    fail_each_host_allocation(MODEL_WHOLE, MOE_RUNTIME_NO_SELF_CHECK, 1);
}

static void host_allocations_fail_in_a_mixed_layer_on_threads(void **state)
{
    (void)state;
    fail_each_host_allocation(MODEL_MIXED, MOE_RUNTIME_NO_SELF_CHECK, 3);
}

static void host_allocations_fail_while_quantizing(void **state)
{
    (void)state;
    fail_each_host_allocation(MODEL_AT_LOAD, MOE_RUNTIME_NO_SELF_CHECK, 1);
}

static void host_allocations_fail_in_the_self_check(void **state)
{
    (void)state;
    if (subject.small && subject.backend->platform != MOE_PLATFORM_CPU) {
        print_message("hundreds of self-checks are too slow on an emulated GPU\n");
        skip();
    }
    fail_each_host_allocation(MODEL_PLAIN, 0, 1);
}

static void fail_each_device_allocation(model_kind kind)
{
    model *layer = model_new(kind);
    counted_memory memory;
    life attempt = life_begin(layer, MOE_RUNTIME_NO_SELF_CHECK, 0);
    attempt.runtime = subject.runtime;
    attempt.device = subject.device;
    attempt.prepare_options = &memory.options;
    uint32_t nth = 1;
    for (bool failed = true; failed; nth++) {
        counted_memory_open(&memory);
        memory.refused_request = nth;
        const moe_status status = life_prepare(&attempt);
        failed = memory.requests >= nth;
        assert_int_equal(status, failed ? MOE_ERROR_MEMORY : MOE_OK);
        if (failed) {
            assert_contains(attempt.error.message, "the host's allocator refused");
            assert_int_equal(memory.held_bytes, 0);
        }
        assert_lives(&attempt);
        moe_layer_free(attempt.layer);
        attempt.layer = NULL;
        assert_int_equal(memory.held_bytes, 0);
    }
    print_message("%u allocations failed in turn\n", nth - 2);
    assert_true(nth > 3);
    moe_plan_free(attempt.plan);
    model_free(layer);
}

static void device_allocations_fail(void **state)
{
    (void)state;
    fail_each_device_allocation(MODEL_WHOLE);
}

static void device_allocations_fail_in_a_mixed_layer(void **state)
{
    (void)state;
    fail_each_device_allocation(MODEL_MIXED);
}

/* GPU runtimes remember an error, and could blame it on the next call. */
static void the_device_works_after_refusing_memory(void **state)
{
    (void)state;
    model *layer = model_new(MODEL_WHOLE);
    life whole = life_begin(layer, MOE_RUNTIME_NO_SELF_CHECK, 0);
    assert_lives(&whole);
    const uint64_t bytes = subject.backend->platform == MOE_PLATFORM_CPU ? UINT64_MAX : UINT64_C(1) << 42;
    void *memory = &whole;
    assert_status(moe_device_allocate(whole.device, bytes, &memory, &error), MOE_ERROR_MEMORY);
    assert_null(memory);
    assert_lives(&whole);
    life_end(&whole);
    model_free(layer);
}

/* ---- Leaks ---- */

/* What this process holds on NVIDIA GPUs. The GPU's free memory would count other processes too. */
static unsigned long cuda_mebibytes(void)
{
    const char *const query[] = {"/usr/bin/env", "nvidia-smi", "--query-compute-apps=pid,used_memory",
                                 "--format=csv,noheader,nounits", NULL};
    process ended = process_run(query, 0);
    unsigned long total = 0;
    for (char *line = strtok(ended.out, "\n"); line; line = strtok(NULL, "\n")) {
        if (strtol(line, &line, 10) == getpid())
            total += strtoul(line + 1, NULL, 10);
    }
    process_free(&ended);
    return total;
}

typedef struct holdings {
    size_t blocks; /* of the library and its plugins */
    long balance;  /* of everything, the vendors' runtimes included */
    size_t files;
    size_t threads;
    unsigned long cuda_mebibytes;
} holdings;

static holdings take_stock(void)
{
    return (holdings){heap_live_blocks(), heap_balance(), folder_count("/proc/self/fd"),
                      folder_count("/proc/self/task"),
                      subject.backend->platform == MOE_PLATFORM_CUDA ? cuda_mebibytes() : 0};
}

static void many_lives_leak_nothing(void **state)
{
    (void)state;
    const bool emulated = subject.small && subject.backend->platform != MOE_PLATFORM_CPU;
    const uint32_t lives = emulated ? 20 : 1000;
    const uint32_t checked_every = 50; /* a self-check takes longer than all the rest of a life */
    model *layer = model_new(MODEL_WHOLE);
    holdings before = {0};
    for (uint32_t i = 0; i < lives / 10 + lives; i++) {
        if (i == lives / 10) /* caches have filled by now */
            before = take_stock();
        live_once(layer, i % checked_every ? MOE_RUNTIME_NO_SELF_CHECK : 0, 2);
    }
    const holdings after = take_stock();
    print_message("over %u lives, allocations less frees came to %ld\n", lives, after.balance - before.balance);
    assert_in_range(after.blocks, 0, before.blocks);
    assert_in_range(after.files, 1, before.files);
    assert_in_range(after.threads, 1, before.threads + 1); /* a thread that was joined may still be listed */
    /* A driver may fill a pool, but a leak would take a block for each life. */
    assert_true(emulated || after.balance - before.balance < lives / 10);
    if (before.cuda_mebibytes)
        print_message("the GPU's memory went from %lu to %lu MiB\n", before.cuda_mebibytes, after.cuda_mebibytes);
    else if (subject.backend->platform == MOE_PLATFORM_CUDA)
        print_message("the GPU's memory is not checked: nvidia-smi does not list this process\n");
    assert_in_range(after.cuda_mebibytes, 0, before.cuda_mebibytes);
    model_free(layer);
}

static int run_suite(int argc, char **argv)
{
    if (!heap_watch("/libmoe.so") || !heap_watch(subject.backend->path) || !heap_watch("/reference.so"))
        return 1;
    /* strdup and the like allocate for us. But a GPU's driver calls them too, and so does ASan, which then aborts. */
    if (subject.backend->platform == MOE_PLATFORM_CPU && !dlsym(RTLD_DEFAULT, "__asan_init") && !heap_watch("/libc.so"))
        return 1;
    if (argc > 0)
        cmocka_set_test_filter(argv[0]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_lives_leak_nothing),
        cmocka_unit_test(device_allocations_fail),
        cmocka_unit_test(device_allocations_fail_in_a_mixed_layer),
        cmocka_unit_test(the_device_works_after_refusing_memory),
        cmocka_unit_test(host_allocations_fail),
        cmocka_unit_test(host_allocations_fail_in_a_mixed_layer_on_threads),
        cmocka_unit_test(host_allocations_fail_while_quantizing),
        cmocka_unit_test(host_allocations_fail_in_the_self_check),
    };
    return cmocka_run_group_tests_name(subject.backend->name, tests, NULL, NULL);
}

int main(int argc, char **argv)
{
    return subject_main(argc, argv, "[PATTERN]", run_suite);
}
