/* The CPU, targets, and a GPU platform played by a puppet in host memory. */
#include "model.h"

#include <pthread.h>

static int allocations_left;
static int live;
static int stream_token;

static moe_status open_gpu(moe_device_info *info, void **handle, moe_error *cause)
{
    if (info->index > 1)
        return host->fail(cause, MOE_ERROR_DEVICE, "there are 2 devices");
    memcpy(info->arch, "gfx942", sizeof "gfx942");
    *handle = &stream_token;
    return MOE_OK;
}

static void close_gpu(void *handle)
{
    assert_ptr_equal(handle, &stream_token);
}

static pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER;

static moe_status allocate_gpu(void *handle, uint64_t bytes, void **memory, moe_error *cause)
{
    (void)handle;
    pthread_mutex_lock(&gpu_lock);
    const int granted = allocations_left-- != 0 && posix_memalign(memory, 256, bytes) == 0;
    live += granted;
    pthread_mutex_unlock(&gpu_lock);
    return granted ? MOE_OK : host->fail(cause, MOE_ERROR_MEMORY, "the card is full");
}

static void free_gpu(void *handle, void *memory)
{
    (void)handle;
    live--;
    free(memory);
}

static void *gpu_stream(void *handle)
{
    return handle;
}

static moe_status copy(void *handle, void *to, const void *from, uint64_t bytes, moe_error *cause)
{
    assert_true(handle && cause);
    memcpy(to, from, bytes);
    return MOE_OK;
}

static moe_status wait_gpu(void *handle, moe_error *cause)
{
    assert_true(handle && cause);
    return MOE_OK;
}

/* A self-check runs four batches, and two of them again in place. */
enum {
    RUNS_IN_A_CHECK = 6
};

static int runs;

static moe_status run_on_stream(const void *op, const moe_op_args *args, moe_error *cause)
{
    assert_ptr_equal(args->stream, &stream_token);
    runs++;
    return reference->run(op, args, cause);
}

static void open_puppet_gpu(void)
{
    static const moe_device_table table = {.struct_size = sizeof table,
                                           .open = open_gpu,
                                           .close = close_gpu,
                                           .allocate = allocate_gpu,
                                           .free = free_gpu,
                                           .stream = gpu_stream,
                                           .upload = copy,
                                           .download = copy,
                                           .wait = wait_gpu};
    puppets[0].platform = MOE_PLATFORM_ROCM;
    puppets[0].name = "hip_mxfp4";
    puppets[0].devices = &table;
    puppets[0].run = run_on_stream;
    allocations_left = -1;
    runs = 0;
    open_puppets(0);
}

TEST(each_device_is_checked_on_its_own_stream)
{
    open_puppet_gpu();
    const model *m = new_model(named("mxfp4"), 32, 32);
    const uint32_t indices[] = {0, 1, 0};
    for (size_t i = 0; i < MOE_COUNT_OF(indices); i++) {
        moe_device *gpu = NULL;
        moe_plan *plan = NULL;
        assert_ok(moe_device_open(runtime, MOE_PLATFORM_ROCM, indices[i], &gpu, &error));
        assert_ok(moe_plan_create(gpu, &m->config, NULL, &plan, &error));
        assert_string_equal(moe_plan_part(plan, 0)->backend, "hip_mxfp4");
        assert_int_equal(runs, (i ? 2 : 1) * RUNS_IN_A_CHECK);
        assert_ok(moe_device_wait(gpu, NULL));
        moe_plan_free(plan);
        moe_device_close(gpu);
    }
    moe_device *missing = device;
    assert_fails(moe_device_open(runtime, MOE_PLATFORM_ROCM, 2, &missing, &error), MOE_ERROR_DEVICE, "2 devices");
    assert_null(missing);
}

/* The tiles of an Intel GPU all have index 0. */
TEST(devices_with_one_index_are_checked_apart)
{
    open_puppet_gpu();
    puppets[0].platform = MOE_PLATFORM_XPU;
    puppets[0].name = "xpu_wna16";
    open_puppets(0);
    model *m = new_model(named("mxfp4"), 32, 32);
    char context, tiles[2];
    for (int i = 0; i < 2; i++) {
        moe_device *tile = NULL;
        moe_plan *plan = NULL;
        assert_ok(moe_device_open_native(runtime, MOE_PLATFORM_XPU, &context, &tiles[i], &tile, &error));
        assert_int_equal(moe_device_get_info(tile)->index, 0);
        assert_ok(moe_plan_create(tile, &m->config, NULL, &plan, &error));
        assert_int_equal(runs, (i + 1) * RUNS_IN_A_CHECK);
        moe_plan_free(plan);
        moe_device_close(tile);
    }
}

TEST(no_tokens_launch_nothing)
{
    open_puppet_gpu();
    model *m = new_model(named("mxfp4"), 32, 32);
    add_router(m);
    moe_device *gpu = NULL;
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_ROCM, 0, &gpu, &error));
    assert_ok(moe_plan_create(gpu, &m->config, NULL, &plan, &error));
    assert_ok(moe_layer_prepare(plan, &m->weights, NULL, &layer, &error));
    assert_true(runs > 0);
    runs = 0;
    assert_ok(moe_layer_run(layer, &MOE_INIT(moe_run_args, .num_tokens = 0), &error));
    assert_int_equal(runs, 0);
    moe_layer_free(layer);
    moe_plan_free(plan);
    moe_device_close(gpu);
}

TEST(any_device_allocation_may_fail)
{
    open_puppet_gpu();
    model *m = new_model(named("mxfp4"), 32, 32);
    moe_device *gpu = NULL;
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_ROCM, 0, &gpu, &error));
    moe_status status = MOE_ERROR_MEMORY;
    int failures = 0;
    for (; status != MOE_OK; failures++) {
        moe_plan *plan = NULL;
        moe_layer *layer = NULL;
        allocations_left = failures;
        status = moe_plan_create(gpu, &m->config, NULL, &plan, &error);
        if (status == MOE_OK)
            status = moe_layer_prepare(plan, &m->weights, NULL, &layer, &error);
        if (status != MOE_OK)
            assert_fails(status, MOE_ERROR_MEMORY, "the card is full");
        moe_plan_free(plan);
        moe_layer_free(layer);
        assert_int_equal(live, 0);
    }
    assert_true(failures > 12);
    moe_device_close(gpu);
}

TEST(a_target_can_be_planned_for_and_nothing_else)
{
    open_puppet_gpu();
    model *m = new_model(named("mxfp4"), 32, 32);
    moe_device *target = NULL;
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    void *memory = NULL;
    assert_ok(moe_device_open_target(runtime, "gfx950", &target, &error));
    assert_ok(moe_plan_create(target, &m->config, NULL, &plan, &error));
    assert_string_equal(moe_plan_part(plan, 0)->backend, "hip_mxfp4");
    assert_int_equal(runs, 0);
    assert_fails(moe_layer_prepare(plan, &m->weights, NULL, &layer, &error), MOE_ERROR_ARGUMENT, "gfx950 is a target");
    assert_fails(moe_device_allocate(target, 1, &memory, &error), MOE_ERROR_ARGUMENT, "gfx950 is a target");
    moe_plan_free(plan);
    moe_device_close(target);
}

TEST(targets_describe_typical_devices)
{
    static const struct {
        const char *asked, *arch;
        moe_platform platform;
        uint32_t shared_kib;
    } targets[] = {{"sm_90", "sm_90", MOE_PLATFORM_CUDA, 227},   {"SM_90a", "sm_90", MOE_PLATFORM_CUDA, 227},
                   {"sm_121", "sm_121", MOE_PLATFORM_CUDA, 99},  {"sm_61", "sm_61", MOE_PLATFORM_CUDA, 48},
                   {"sm_87", "sm_87", MOE_PLATFORM_CUDA, 163},   {"sm_70", "sm_70", MOE_PLATFORM_CUDA, 96},
                   {"sm_103", "sm_103", MOE_PLATFORM_CUDA, 227}, {"gfx1151", "gfx1151", MOE_PLATFORM_ROCM, 64},
                   {"gfx90a", "gfx90a", MOE_PLATFORM_ROCM, 64},  {"acm-g10", "dg2", MOE_PLATFORM_XPU, 64}};
    moe_device *target = NULL;
    for (size_t i = 0; i < MOE_COUNT_OF(targets); i++) {
        assert_ok(moe_device_open_target(runtime, targets[i].asked, &target, &error));
        const moe_device_info *info = moe_device_get_info(target);
        assert_string_equal(info->arch, targets[i].arch);
        assert_int_equal(info->platform, targets[i].platform);
        assert_int_equal(info->shared_memory_bytes, targets[i].shared_kib * 1024);
        assert_true(info->index == -1 && info->compute_units > 0);
        moe_device_close(target);
    }
    assert_fails(moe_device_open_target(runtime, "sm_", &target, &error), MOE_ERROR_ARGUMENT, "the targets are cpu, ");
}

static moe_status measure_threads(void *handle, moe_device_rates *rates, moe_error *cause)
{
    (void)cause;
    rates->operations_per_second = ((const moe_device_info *)handle)->compute_units;
    rates->read_bytes_per_second = 1;
    return MOE_OK;
}

static moe_status count_call(void *context, moe_error *cause)
{
    assert_non_null(cause);
    ++*(int *)context;
    return MOE_OK;
}

TEST(the_cpu_is_built_in_and_a_plugin_may_measure_it)
{
    puppets[0].devices = &MOE_INIT(moe_device_table, .measure = measure_threads);
    open_puppets(0);
    moe_device_rates rates = {.struct_size = sizeof rates};
    assert_ok(moe_device_measure(device, &rates, &error));
    assert_near(rates.operations_per_second, 3, 0);
    rates = (moe_device_rates){.struct_size = offsetof(moe_device_rates, operations_per_second),
                               .operations_per_second = -1};
    assert_ok(moe_device_measure(device, &rates, &error));
    assert_true(rates.read_bytes_per_second == 1 && rates.operations_per_second == -1);

    int calls = 0;
    double microseconds = -1;
    moe_recording *recording = NULL;
    assert_ok(moe_device_record(device, count_call, &calls, &recording, &error));
    assert_int_equal(calls, 0);
    assert_ok(moe_recording_replay(recording, NULL, NULL));
    assert_ok(moe_recording_replay(recording, &microseconds, &error));
    assert_true(calls == 2 && microseconds >= 0);
    moe_recording_free(recording);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(each_device_is_checked_on_its_own_stream),
        UNIT_TEST(devices_with_one_index_are_checked_apart),
        UNIT_TEST(no_tokens_launch_nothing),
        UNIT_TEST(any_device_allocation_may_fail),
        UNIT_TEST(a_target_can_be_planned_for_and_nothing_else),
        UNIT_TEST(targets_describe_typical_devices),
        UNIT_TEST(the_cpu_is_built_in_and_a_plugin_may_measure_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
