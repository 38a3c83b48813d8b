/* Usage: test_cpu_threads [SCENE]
 *
 * The CPU backends in other people's processes. Each scene changes its process for good, so each is played by a new
 * one. */
#include "base/team/host_team.h"
#include "base/team/team.h"
#include "layer.h"
#include "support/process.h"
#include "support/test.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    SKIPPED = 77,
    PATIENCE_SECONDS = 100, /* after which a scene has hung */
    MOST_BUSY = 64
};

/* Large enough that `reference` shares its products too. */
static const moe_layer_config wide = {.hidden_size = 2048, .intermediate_size = 512, .num_experts = 8, .top_k = 8};
static moe_error error;

static _Noreturn void skip_scene(const char *reason)
{
    printf("%s\n", reason);
    (void)fflush(stdout);
    _exit(SKIPPED);
}

/* With the self-check, as a host would. The layer is left for the end of the process to free. */
static moe_device *open_layer(test_layer *layer, const char *backend, uint32_t threads)
{
    const moe_runtime_options options = MOE_INIT(moe_runtime_options, .num_threads = threads);
    moe_runtime *runtime = NULL;
    moe_device *device = NULL;
    assert_int_equal(moe_runtime_open(&options, &runtime, &error), MOE_OK);
    assert_int_equal(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, &device, &error), MOE_OK);
    test_layer_open(layer, "int4-g128", wide, 1, 1);
    test_layer_prepare(layer, device, backend);
    return device;
}

/* Those with this name, or all; and of them, those that may run on several CPUs. */
static size_t count_threads(const char *name, size_t *unbound)
{
    glob_t paths = {0};
    size_t count = 0;
    assert_int_equal(glob("/proc/self/task/*/comm", 0, NULL, &paths), 0);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        char found[32] = "";
        FILE *file = fopen(paths.gl_pathv[i], "re");
        const bool matches = file && fgets(found, sizeof found, file) && (!name || strstr(found, name));
        if (file)
            (void)fclose(file);
        cpu_set_t cpus;
        const pid_t id = (pid_t)strtol(paths.gl_pathv[i] + strlen("/proc/self/task/"), NULL, 10);
        if (matches && unbound && sched_getaffinity(id, sizeof cpus, &cpus) == 0)
            *unbound += CPU_COUNT(&cpus) > 1;
        count += matches;
    }
    globfree(&paths);
    return count;
}

static uint32_t count_cpus(void)
{
    cpu_set_t cpus;
    assert_int_equal(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    return (uint32_t)CPU_COUNT(&cpus);
}

static void assert_child_succeeds(pid_t child)
{
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void run_beside_one_thread(const test_layer *layer, const char *backend)
{
    test_layer alone;
    open_layer(&alone, backend, 1);
    test_layer_run(&alone);
    test_layer_run(layer);
    assert_true(test_layer_distance(layer, &alone) == 0);
}

static void fork_and_run(const test_layer *layer, const char *backend)
{
    const pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS / 4);
        run_beside_one_thread(layer, backend);
        _exit(count_threads(CPU_WORKER_NAME, NULL) == 0);
    }
    assert_child_succeeds(child);
}

static void a_forked_child_runs_on_threads(void)
{
    test_layer fast, slow;
    open_layer(&fast, "cpu", 3);
    fork_and_run(&fast, "cpu");
    open_layer(&slow, "reference", 3);
    test_layer_run(&fast);
    test_layer_run(&slow);
    fork_and_run(&fast, "cpu");
    fork_and_run(&slow, "reference");
}

static void *do_nothing(void *context)
{
    return context;
}

static void refuse_threads(void)
{
    pthread_attr_t attributes;
    pthread_t thread;
    assert_int_equal(pthread_attr_init(&attributes), 0);
    assert_int_equal(pthread_attr_setstacksize(&attributes, (size_t)1 << 60), 0);
    assert_int_equal(pthread_setattr_default_np(&attributes), 0);
    assert_int_not_equal(pthread_create(&thread, NULL, do_nothing, NULL), 0);
}

static void no_thread_can_start(void)
{
    refuse_threads();
    static const char *const backends[] = {"cpu", "reference"};
    for (size_t i = 0; i < MOE_COUNT_OF(backends); i++) {
        test_layer layer;
        open_layer(&layer, backends[i], 4);
        run_beside_one_thread(&layer, backends[i]);
    }
    assert_int_equal(count_threads(NULL, NULL), 1);
}

static void no_openmp_is_loaded_and_idle_workers_end(void)
{
    test_layer layer;
    open_layer(&layer, "cpu", 3);
    test_layer_run(&layer);
    assert_null(dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD));
    assert_int_equal(count_threads(CPU_WORKER_NAME, NULL), 2);
    while (count_threads(NULL, NULL) > 1)
        usleep(50000);
    run_beside_one_thread(&layer, "cpu");
    assert_int_equal(count_threads(CPU_WORKER_NAME, NULL), 2);
}

static double time_runs(const test_layer *layer)
{
    const int64_t start = cpu_now_ns();
    int runs = 0;
    for (; cpu_now_ns() - start < 100000000; runs++)
        test_layer_run(layer);
    return (double)(cpu_now_ns() - start) / runs;
}

static void busy_processes_cost_little(void)
{
    test_layer shared, alone;
    const uint32_t threads = moe_device_get_info(open_layer(&shared, "cpu", 0))->compute_units;
    open_layer(&alone, "cpu", 1);
    if (threads < 2 || threads > MOST_BUSY)
        skip_scene("there is one CPU, or there are too many to keep busy");
    pid_t busy[MOST_BUSY];
    for (uint32_t i = 0; i < threads; i++) {
        busy[i] = fork();
        assert_true(busy[i] >= 0);
        if (busy[i] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            alarm(PATIENCE_SECONDS);
            for (;;) {
            }
        }
    }
    double shared_rate = 0, alone_rate = 0;
    for (int round = 0; round < 10; round++) {
        shared_rate += 1 / time_runs(&shared);
        alone_rate += 1 / time_runs(&alone);
    }
    for (uint32_t i = 0; i < threads; i++) {
        kill(busy[i], SIGKILL);
        waitpid(busy[i], NULL, 0);
    }
    printf("%u threads take %.2f times as long as one\n", threads, alone_rate / shared_rate);
    assert_true(alone_rate / shared_rate <= 1.5);
}

typedef struct stall {
    pthread_t caller;
    atomic_bool has_begun;
} stall;

/* A worker that begins loses its core for long. The caller gives it time to begin. */
static void stall_worker(const void *context, uint64_t first, uint64_t end)
{
    stall *s = (stall *)context;
    const bool is_caller = pthread_equal(pthread_self(), s->caller);
    if (!is_caller && !atomic_exchange(&s->has_begun, true))
        usleep(100000);
    for (int tries = 0; is_caller && end - first == 1 && !s->has_begun && tries < 100; tries++)
        usleep(100);
}

static void note_whole(const void *context, uint64_t first, uint64_t end)
{
    if (end - first == 2)
        *(bool *)context = true;
}

/* A job that is shared is never done in one call. */
static bool is_done_alone(double nanoseconds)
{
    bool is_whole = false;
    cpu_parallel_for(2, &(cpu_job){.task = note_whole, .context = &is_whole, .count = 2, .nanoseconds = nanoseconds});
    return is_whole;
}

/* It tries until it sees that, since the scheduler may let a rest pass unseen. */
static void a_caller_that_has_waited_long_works_alone(void)
{
    const double short_ns = 100000;
    assert_false(is_done_alone(short_ns));
    do {
        stall s = {.caller = pthread_self()};
        cpu_parallel_for(2, &(cpu_job){.task = stall_worker, .context = &s, .count = 2, .nanoseconds = short_ns});
    } while (!is_done_alone(short_ns));
    assert_false(is_done_alone(CPU_LONG_JOB_NS));
}

/* ---- Beside the host's OpenMP ---- */

static void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
static int (*thread_num)(void);
static int (*level)(void);

static void load_openmp(void)
{
    void *runtime = dlopen("libgomp.so.1", RTLD_NOW);
    if (!runtime)
        skip_scene("libgomp is not installed");
    *(void **)&parallel = dlsym(runtime, "GOMP_parallel");
    *(void **)&level = dlsym(runtime, "omp_get_level");
    *(void **)&thread_num = dlsym(runtime, "omp_get_thread_num");
}

static void binding_leaves_us_every_cpu(void)
{
    const uint32_t cpus = count_cpus();
    test_layer layer;
    /* What the quota allows is found in a child, so that here the binding comes first. */
    const pid_t child = fork();
    if (child == 0) {
        const uint32_t found = moe_device_get_info(open_layer(&layer, "cpu", 0))->compute_units;
        _exit((int)MOE_MIN(found, MOST_BUSY));
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    const uint32_t threads = WEXITSTATUS(status);
    if (threads < 2 || threads == MOST_BUSY)
        skip_scene("there is one CPU, or there are too many to count");
    setenv("OMP_PROC_BIND", "true", 1);
    load_openmp();
    assert_true(count_cpus() < cpus);
    assert_int_equal(moe_device_get_info(open_layer(&layer, "cpu", 0))->compute_units, threads);
    test_layer_run(&layer);
    size_t unbound = 0;
    assert_int_equal(count_threads(CPU_WORKER_NAME, &unbound), threads - 1);
    assert_int_equal(unbound, threads - 1);
}

static void empty_region(void *context)
{
    (void)context;
}

static void note_member(const void *context, uint64_t first, uint64_t end)
{
    (void)first;
    (void)end;
    usleep(200);
    if (thread_num() > 0)
        *(atomic_bool *)context = true;
}

static bool job_meets_a_member(void)
{
    atomic_bool met = false;
    cpu_parallel_for(2, &(cpu_job){note_member, &met, 16, CPU_LONG_JOB_NS, false});
    return met;
}

static void meet_in_two_jobs(const void *met)
{
    const bool first = job_meets_a_member();
    *(bool *)met = job_meets_a_member() && first && level() == 1;
}

static void load_spinning_openmp(void)
{
    if (count_cpus() < 2)
        skip_scene("on one CPU, OpenMP's threads do not spin");
    setenv("OMP_NUM_THREADS", "2", 1);
    setenv("OMP_WAIT_POLICY", "active", 1);
    load_openmp();
}

static void spinning_openmp_threads_are_used(void)
{
    load_spinning_openmp();
    do
        parallel(empty_region, NULL, 0, 0);
    while (!job_meets_a_member());
    for (bool met = false; !met;)
        cpu_job_series(2, CPU_LONG_JOB_NS, meet_in_two_jobs, &met);

    test_layer layer;
    open_layer(&layer, "cpu", 3);
    run_beside_one_thread(&layer, "cpu");
    fork_and_run(&layer, "cpu");
}

/* The pause is only told to it, so that no clock decides. */
static void a_team_is_kept_through_a_pause_unless_released(void)
{
    load_spinning_openmp();
    const int64_t minute_ns = 60000000000;
    int64_t now = 0;
    cpu_host_team team = {0};
    do
        parallel(empty_region, NULL, 0, 0);
    while (!cpu_host_team_size(&team, now += minute_ns));
    refuse_threads(); /* so another look would fail */
    assert_int_equal(cpu_host_team_size(&team, now += minute_ns), 2);
    assert_int_equal(team.release_threads(1, team.initial_device()), 0);
    while (count_threads(NULL, NULL) > 1)
        usleep(1000);
    assert_int_equal(cpu_host_team_size(&team, now + minute_ns), 0);
}

static void *spin(void *context)
{
    for (;;) {
    }
    return context;
}

/* A busy thread that is not OpenMP's looks like a team at first. */
static void load_openmp_beside_a_busy_thread(void)
{
    setenv("OMP_NUM_THREADS", "2", 1);
    load_openmp();
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, spin, NULL), 0);
}

static void no_openmp_thread_is_left_behind(void)
{
    load_openmp_beside_a_busy_thread();
    assert_false(job_meets_a_member());
    const pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS / 4);
        parallel(empty_region, NULL, 0, 0); /* would wait for ever for the parent's team */
        _exit(0);
    }
    assert_child_succeeds(child);
}

/* These stand in front of the runtime's, once that is global. */
MOE_API int omp_pause_resource(int kind, int device);
MOE_API int omp_pause_resource_all(int kind);
MOE_API int omp_get_initial_device(void);

enum {
    INITIAL_DEVICE = 2 /* as with two offload devices */
};
static unsigned paused_devices;

int omp_get_initial_device(void)
{
    return INITIAL_DEVICE;
}

int omp_pause_resource(int kind, int device)
{
    (void)kind;
    paused_devices |= 1U << device;
    return 0;
}

int omp_pause_resource_all(int kind)
{
    for (int device = 0; device <= INITIAL_DEVICE; device++)
        omp_pause_resource(kind, device);
    return 0;
}

static void no_offload_device_is_paused(void)
{
    load_openmp_beside_a_busy_thread();
    assert_non_null(dlopen("libgomp.so.1", RTLD_NOW | RTLD_GLOBAL));
    assert_false(job_meets_a_member());
    assert_int_equal(paused_devices, 1U << INITIAL_DEVICE);
}

static void openmp_is_not_asked_for_threads_that_cannot_start(void)
{
    load_openmp_beside_a_busy_thread();
    refuse_threads();
    assert_false(job_meets_a_member());
}

typedef struct scene {
    const char *name;
    void (*play)(void);
} scene;

#define SCENE(function)                                                                                                \
    {                                                                                                                  \
#function, function                                                                                            \
    }

static const scene scenes[] = {SCENE(a_forked_child_runs_on_threads),
                               SCENE(no_thread_can_start),
                               SCENE(no_openmp_is_loaded_and_idle_workers_end),
                               SCENE(a_caller_that_has_waited_long_works_alone),
                               SCENE(binding_leaves_us_every_cpu),
                               SCENE(spinning_openmp_threads_are_used),
                               SCENE(a_team_is_kept_through_a_pause_unless_released),
                               SCENE(no_openmp_thread_is_left_behind),
                               SCENE(no_offload_device_is_paused),
                               SCENE(openmp_is_not_asked_for_threads_that_cannot_start)};

/* It depends on the clock and on the machine's load, so it is played only by name. */
static const scene timed_scene = SCENE(busy_processes_cost_little);

static void play(const scene *chosen)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* outside a test, a failure would otherwise say nothing */
    setlinebuf(stdout);
    alarm(PATIENCE_SECONDS);
    chosen->play();
    _exit(0);
}

static void play_in_new_process(void **state)
{
    process ended = process_run((const char *[]){"/proc/self/exe", ((const scene *)*state)->name, NULL}, 0);
    print_message("%s%s", ended.out, ended.err);
    const int status = ended.status;
    process_free(&ended);
    if (status == SKIPPED)
        skip();
    assert_int_equal(status, 0);
}

int main(int argc, char **argv)
{
    struct CMUnitTest tests[MOE_COUNT_OF(scenes)];
    for (size_t i = 0; i < MOE_COUNT_OF(scenes); i++) {
        tests[i] = (struct CMUnitTest){scenes[i].name, play_in_new_process, .initial_state = (void *)&scenes[i]};
        if (argc == 2 && strcmp(argv[1], scenes[i].name) == 0)
            play(&scenes[i]);
    }
    if (argc == 2 && strcmp(argv[1], timed_scene.name) == 0)
        play(&timed_scene);
    unsetenv("OMP_WAIT_POLICY");
    return argc == 1 ? cmocka_run_group_tests(tests, NULL, NULL) : EXIT_FAILURE;
}
