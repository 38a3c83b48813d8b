/* What goes wrong is an error that says why, or else leaves the results right. Nothing hangs. */
#include "rig.h"

#include "support/process.h"

#include <dirent.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define assert_refused(config, status, words) check_refused(config, status, words, true)

static void check_refused(moe_cache_config config, moe_status status, const char *words, bool by_estimate)
{
    moe_cache_info info = {.struct_size = sizeof info};
    assert_status(moe_cache_estimate(subject.device, &config, &info, &error), by_estimate ? status : MOE_OK);
    assert_status(moe_cache_create(subject.device, &config, &rig.cache, &error), status);
    assert_contains(error.message, words);
    assert_null(rig.cache);
}

static moe_cache_info estimate(const char *size)
{
    const moe_cache_config config = rig_cache_config(size);
    moe_cache_info info = {.struct_size = sizeof info};
    assert_ok(moe_cache_estimate(subject.device, &config, &info, &error));
    return info;
}

static void plan_large_layers(void)
{
    rig_start(usual_format());
    rig.config.num_experts = 128;
    rig.config.hidden_size = 1024;
    rig.config.intermediate_size = 512;
    assert_true(rig_plan());
}

TEST(a_size_that_makes_no_sense_names_the_forms_that_do)
{
    static const char *const sizes[] = {"",        "8",     "lots", "-1GiB", "101%", "8 gigs",
                                        "1.2.3GB", "1e3MB", "%",    "nan%",  NULL};
    plan_large_layers();
    for (size_t i = 0; i < MOE_COUNT_OF(sizes); i++)
        assert_refused(rig_cache_config(sizes[i]), MOE_ERROR_ARGUMENT, "such as 8GiB or 500MB, a share");
    assert_in_range(estimate("64MiB").device_bytes, 62 << 20, 64 << 20);
    assert_int_equal(estimate("0.0625 gib").device_bytes, estimate("64MiB").device_bytes);
    assert_in_range(estimate("100MB").device_bytes, 98000000, 100000000);
    const moe_cache_info half = estimate("50%");
    assert_in_range(half.device_bytes, half.expert_bytes / 2 - (2 << 20), half.expert_bytes / 2);
    assert_int_equal(estimate("0").resident_experts, 0);
    assert_int_equal(estimate("100%").resident_experts, half.experts);
}

TEST(what_cannot_be_cached_is_refused)
{
    plan_large_layers();
    assert_refused(MOE_INIT(moe_cache_config, .size = "1GiB"), MOE_ERROR_ARGUMENT, "lists no plans");
    assert_refused(MOE_INIT(moe_cache_config, .size = "1GiB", .num_plans = 1), MOE_ERROR_ARGUMENT, "plans[0] is NULL");
    moe_cache_config config = rig_cache_config("25%");
    assert_status(moe_cache_create(subject.cpu, &config, &rig.cache, &error), MOE_ERROR_UNSUPPORTED);
    assert_contains(error.message, "for a GPU");

    rig_start(usual_format());
    rig_open("50%");
    moe_plan *other = NULL;
    moe_layer *layer = NULL;
    rig.config.top_k = 3;
    assert_ok(moe_plan_create(subject.device, &rig.config, subject.backend->name, &other, &error));
    assert_status(moe_cache_prepare(rig.cache, other, &rig.weights[0], NULL, &layer, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "list its plan too");
    moe_plan_free(other);
}

TEST(too_little_memory_shows_before_loading)
{
    plan_large_layers();
    moe_cache_config config = rig_cache_config("64MiB");
    config.reserve_bytes = UINT64_C(1) << 40;
    assert_refused(config, MOE_ERROR_MEMORY, "MiB of GPU memory, and the rest of the model 1 TiB, but only");

    enum {
        MANY = 1 << 17 /* layers, of some ten terabytes in all */
    };
    const moe_plan **plans = (const moe_plan **)allocate(MANY, sizeof(moe_plan *));
    for (size_t i = 0; i < MANY; i++)
        plans[i] = rig.plan;
    assert_refused(MOE_INIT(moe_cache_config, .size = "64MiB", .plans = plans, .num_plans = MANY), MOE_ERROR_MEMORY,
                   "TiB of host memory, but only");
    free((void *)plans);
}

TEST(too_little_pinned_memory_shows_before_loading)
{
    require_emulator();
    rig_start(usual_format());
    assert_true(rig_plan());
    const uint64_t used = emulator->used_bytes;
    rig_load("50%");
    const uint64_t needed = emulator->pinned_bytes;
    rig_start(usual_format());
    assert_true(rig_plan());
    emulator->pinnable_bytes = needed - 1;
    check_refused(rig_cache_config("50%"), MOE_ERROR_MEMORY, "KiB of pinned host memory: ", false);
    assert_contains(error.message, "pins no more");
    assert_true(emulator->used_bytes <= used && emulator->pinned_bytes == 0);
}

TEST(auto_takes_what_is_free_and_loading_takes_no_more)
{
    require_emulator();
    rig_start(usual_format());
    rig.config.hidden_size = 512;
    assert_true(rig_plan());
    const uint64_t all = estimate("100%").expert_bytes, before = emulator->used_bytes;
    emulator->memory_bytes = before + moe_device_get_info(subject.device)->memory_bytes / 10 + all;
    moe_cache_config config = rig_cache_config("auto");
    config.reserve_bytes = all / 2;
    assert_ok(moe_cache_create(subject.device, &config, &rig.cache, &error));
    emulator->most_used_bytes = 0;
    const uint64_t taken = emulator->used_bytes - before;
    for (uint32_t i = 0; i < rig.layers; i++)
        assert_ok(moe_cache_prepare(rig.cache, rig.plan, &rig.weights[i], NULL, &rig.cached[i], &error));
    assert_int_equal(emulator->most_used_bytes, 0);
    assert_in_range(rig_info().device_bytes, all / 2 - all / RIG_EXPERTS, all / 2);
    assert_in_range(taken, rig_info().device_bytes, rig_info().device_bytes + 1024); /* and the tables */
}

/* ---- A worker that does not answer ---- */

static atomic_int stalled_threads;
static atomic_bool stalls;

static void stall(int number)
{
    (void)number;
    stalled_threads++;
    while (stalls)
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    stalled_threads--;
}

/* Workers block all signals but a few, and a profiler's is one of those. */
void stall_workers(void)
{
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = stall}, NULL);
    stalls = true;
    DIR *tasks = opendir("/proc/self/task");
    assert_non_null(tasks);
    for (const struct dirent *task; (task = readdir(tasks));) {
        char path[sizeof task->d_name + 32], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "re");
        if (file && fgets(name, sizeof name, file) && strcmp(name, "moe-worker\n") == 0)
            syscall(SYS_tgkill, getpid(), strtol(task->d_name, NULL, 10), SIGPROF);
        if (file)
            fclose(file);
    }
    closedir(tasks);
}

void release_workers(void)
{
    stalls = false;
    while (stalled_threads)
        usleep(100);
}

TEST(the_link_stands_in_for_a_stalled_worker)
{
    rig_start(usual_format());
    rig_open("60%");
    if (emulator)
        emulator->post_clock_rate = emulator->collect_clock_rate = 1;
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    usleep(30000);
    stall_workers();
    usleep(30000);
    const moe_cache_info before = rig_info();
    for (uint32_t step = 0; step < 80; step++) /* more than the board holds */
        rig_check(step % 2, step == 40 ? PREFILL_TOKENS : 1 + step % 7, ROUTING_UNIFORM, step % 3 == 0);
    const moe_cache_info during = rig_info();
    release_workers();
    assert_int_equal(during.computed_misses, before.computed_misses);
    assert_true(during.fetched_misses > before.fetched_misses + 80);
    for (uint32_t step = 0; rig_info().computed_misses == before.computed_misses && rig_cpu_helps(); step++) {
        assert_true(step < 500);
        rig_check(step % 2, 1, ROUTING_UNIFORM, false);
    }
}

TEST(the_link_stands_in_for_a_cpu_that_is_late)
{
    require_emulator();
    rig_start(usual_format());
    rig.config.hidden_size = 2048; /* so that the CPU may still be at work when the link steps in */
    rig_open("60%");
    emulator->cpu_is_late = 1;
    emulator->collect_clock_rate = 1e9;
    emulator->expert_ns = 10000000;
    for (uint32_t step = 0; rig_info().late_misses < 20; step++) {
        assert_true(step < 2000);
        rig_check(step % 2, 1 + step % 3, ROUTING_UNIFORM, step % 2);
    }
    assert_int_equal(rig_info().computed_misses, 0);
}

/* ---- A step that is cut short ---- */

TEST(a_launch_that_fails_leaves_the_cache_right)
{
    require_emulator();
    rig_start(usual_format());
    rig_open("60%");
    for (uint32_t attempt = 0; attempt < 12; attempt++) {
        batch tokens = rig_draw(attempt % 4 ? 3 : PREFILL_TOKENS, ROUTING_UNIFORM);
        call failing;
        emulator->packs_left = 1 + attempt % 5;
        assert_ok(call_open(&failing, subject.device, rig.cached[attempt % 2], &tokens, &error));
        assert_status(call_enqueue(&failing, &error), MOE_ERROR_DEVICE);
        assert_ok(moe_device_wait(subject.device, &error));
        call_close(&failing);
        rig_compare(attempt % 2, &tokens);
        batch_free(&tokens);
    }
    assert_true(rig_info().hits > 0);
}

TEST(a_turn_that_never_ends_is_given_up_and_reported)
{
    require_emulator();
    rig_start(usual_format());
    rig_open("0");
    emulator->drops_ends = 1;
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    emulator->drops_ends = 0;
    emulator->post_clock_rate = 1e5;
    rig_check(0, PREFILL_TOKENS, ROUTING_UNIFORM, false);
    batch tokens = rig_draw(1, ROUTING_UNIFORM);
    float output[128];
    assert_status(call_once(subject.device, rig.cached[0], &tokens, POISON_NAN, output, &error), MOE_ERROR_DEVICE);
    assert_contains(error.message, "gave up waiting");
    assert_status(moe_cache_get_info(rig.cache, &(moe_cache_info){.struct_size = sizeof(moe_cache_info)}, &error),
                  MOE_ERROR_DEVICE);
    batch_free(&tokens);
}

static int status_of(pid_t child)
{
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

TEST(a_fork_in_mid_step_harms_neither_process)
{
    rig_start(usual_format());
    rig_open("60%");
    batch tokens = rig_draw(3, ROUTING_UNIFORM);
    call queued;
    assert_ok(call_open(&queued, subject.device, rig.cached[0], &tokens, &error));
    for (int step = 0; step < 200; step++)
        assert_ok(call_enqueue(&queued, &error));
    const pid_t child = fork();
    if (child == 0) {
        alarm(20);
        const bool is_refused = call_enqueue(&queued, &error) == MOE_ERROR_ARGUMENT && strstr(error.message, "forked");
        moe_layer_free(rig.cached[0]);
        moe_layer_free(rig.cached[1]);
        moe_cache_free(rig.cache);
        _exit(!is_refused);
    }
    assert_int_equal(status_of(child), 0);
    assert_ok(moe_device_wait(subject.device, &error));
    call_close(&queued);
    rig_compare(0, &tokens);
    batch_free(&tokens);
}

/* Only the next test runs it, in a process of its own, which it ends with many steps under way. */
TEST(leave_in_mid_step)
{
    const char *how = getenv("CACHE_TEST_LEAVE");
    rig_start(usual_format());
    rig_open("0");
    batch tokens = rig_draw(3, ROUTING_UNIFORM);
    static call queued;
    assert_ok(call_open(&queued, subject.device, rig.cached[0], &tokens, &error));
    batch_free(&tokens);
    for (int step = 0; step < 60; step++)
        assert_ok(call_enqueue(&queued, &error));
    alarm(20);
    if (how && strcmp(how, "interrupt") == 0 && signal(SIGINT, SIG_DFL) != SIG_ERR)
        kill(getpid(), SIGINT);
    exit(42);
}

TEST(an_exit_or_an_interrupt_in_mid_step_ends_the_process)
{
    for (int interrupts = 0; interrupts < 2; interrupts++) {
        setenv("CACHE_TEST_LEAVE", interrupts ? "interrupt" : "exit", 1);
        process ended =
            process_run((const char *[]){"/proc/self/exe", subject.backend->name, "leave_in_mid_step", NULL}, 0);
        unsetenv("CACHE_TEST_LEAVE");
        assert_int_equal(ended.status, interrupts ? 128 + SIGINT : 42);
        process_free(&ended);
    }
    rig_start(usual_format());
    rig_open("0");
    rig_check(0, 3, ROUTING_UNIFORM, false);
}

int test_faults(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_size_that_makes_no_sense_names_the_forms_that_do),
        RIG_TEST(what_cannot_be_cached_is_refused),
        RIG_TEST(too_little_memory_shows_before_loading),
        RIG_TEST(too_little_pinned_memory_shows_before_loading),
        RIG_TEST(auto_takes_what_is_free_and_loading_takes_no_more),
        RIG_TEST(the_link_stands_in_for_a_stalled_worker),
        RIG_TEST(the_link_stands_in_for_a_cpu_that_is_late),
        RIG_TEST(a_launch_that_fails_leaves_the_cache_right),
        RIG_TEST(a_turn_that_never_ends_is_given_up_and_reported),
        RIG_TEST(a_fork_in_mid_step_harms_neither_process),
        RIG_TEST(an_exit_or_an_interrupt_in_mid_step_ends_the_process),
    };
    const struct CMUnitTest leaving[] = {RIG_TEST(leave_in_mid_step)};
    return getenv("CACHE_TEST_LEAVE") ? cmocka_run_group_tests(leaving, NULL, NULL)
                                      : cmocka_run_group_tests_name("faults", tests, NULL, NULL);
}
