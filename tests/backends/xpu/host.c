/* The plugin's use of Level Zero: devices, a host's own context and lists, threads, and a driver that fails. */
#include "layers.h"

#include <level_zero/ze_api.h>
#include <pthread.h>
#include <stdlib.h>

#define assert_ze(call) assert_int_equal(call, ZE_RESULT_SUCCESS)

static void devices_are_described(void **state)
{
    (void)state;
    static const char *const archs[NUM_GPUS] = {"pvc", "dg2", "bmg", "mtl", "xe-xmx16"};
    for (int i = 0; i < NUM_GPUS; i++) {
        const moe_device_info *info = moe_device_get_info(gpus[i]);
        assert_string_equal(info->arch, archs[i]);
        assert_contains(info->name, "Emulated");
        assert_int_equal(info->index, i);
        assert_int_equal(info->compute_units, 8);
        assert_int_equal(info->memory_bytes, UINT64_C(16) << 30);
        assert_non_null(info->native_context);
    }
    moe_device *beyond = NULL;
    assert_int_equal(moe_device_open(runtime, MOE_PLATFORM_XPU, NUM_GPUS, &beyond, &error), MOE_ERROR_DEVICE);
    assert_contains(error.message, "there is no Intel GPU 5: Level Zero lists 5");
    void *memory = NULL;
    assert_int_equal(moe_device_allocate(gpus[PVC], UINT64_C(1) << 40, &memory, &error), MOE_ERROR_MEMORY);
    assert_contains(error.message, "1099511627776 bytes");
}

/* The emulator would let a NULL handle through to a crash. */
static void the_validation_layer_is_on(void **state)
{
    (void)state;
    assert_int_equal(zeCommandListAppendBarrier(NULL, NULL, 0, NULL), ZE_RESULT_ERROR_INVALID_NULL_HANDLE);
}

/* ---- A host's own objects ---- */

typedef struct host_queue {
    ze_command_list_handle_t list;
    ze_event_pool_handle_t pool;
    ze_event_handle_t done;
} host_queue;

static host_queue queue_open(ze_context_handle_t context, ze_device_handle_t device)
{
    const ze_command_queue_desc_t list = {
        .stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, .ordinal = 1, .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    const ze_event_pool_desc_t pool = {
        .stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE, .count = 1};
    const ze_event_desc_t event = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC, .signal = ZE_EVENT_SCOPE_FLAG_HOST};
    host_queue queue;
    assert_ze(zeCommandListCreateImmediate(context, device, &list, &queue.list));
    assert_ze(zeEventPoolCreate(context, &pool, 0, NULL, &queue.pool));
    assert_ze(zeEventCreate(queue.pool, &event, &queue.done));
    return queue;
}

static void queue_finish_and_close(host_queue queue)
{
    assert_ze(zeCommandListAppendBarrier(queue.list, queue.done, 0, NULL));
    assert_ze(zeEventHostSynchronize(queue.done, UINT64_MAX));
    assert_ze(zeEventDestroy(queue.done));
    assert_ze(zeEventPoolDestroy(queue.pool));
    assert_ze(zeCommandListDestroy(queue.list));
}

static void *host_allocate(const moe_device_info *info, size_t bytes)
{
    const ze_device_mem_alloc_desc_t plain = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void *memory = NULL;
    assert_ze(zeMemAllocDevice(info->native_context, &plain, bytes, 16, info->native_device, &memory));
    return memory;
}

/* The host's list does not keep order, and the host adds no barrier: its copies in and out still enclose the run. */
static void run_on_a_hosts_list(const sample *layer, uint32_t count)
{
    const moe_device_info *info = moe_device_get_info(layer->device);
    batch tokens = sample_batch(layer, count, ROUTING_UNIFORM, 7);
    const size_t values = (size_t)count * tokens.hidden_size;
    const size_t pairs = (size_t)count * tokens.top_k;
    uint16_t *input = allocate(values, sizeof *input);
    uint16_t *output = allocate(values, sizeof *output);
    assert_ok(moe_convert(MOE_BF16, input, MOE_F32, tokens.input, values, &error));

    const void *from[] = {input, tokens.ids, tokens.weights};
    const size_t bytes[] = {2 * values, 4 * pairs, 4 * pairs, 2 * values,
                            moe_layer_workspace_bytes(layer->layer, count)};
    void *arrays[MOE_COUNT_OF(bytes)];
    for (size_t i = 0; i < MOE_COUNT_OF(bytes); i++)
        arrays[i] = host_allocate(info, bytes[i]);
    const host_queue queue = queue_open(info->native_context, info->native_device);
    for (size_t i = 0; i < MOE_COUNT_OF(from); i++)
        assert_ze(zeCommandListAppendMemoryCopy(queue.list, arrays[i], from[i], bytes[i], NULL, 0, NULL));
    const moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = count, .input = arrays[0], .expert_ids = arrays[1],
                                       .expert_weights = arrays[2], .output = arrays[3], .workspace = arrays[4],
                                       .workspace_bytes = bytes[4], .stream = queue.list);
    assert_ok(moe_layer_run(layer->layer, &args, &error));
    assert_ze(zeCommandListAppendMemoryCopy(queue.list, output, args.output, bytes[3], NULL, 0, NULL));
    queue_finish_and_close(queue);

    float *widened = allocate(values, sizeof *widened);
    assert_ok(moe_convert(MOE_F32, widened, MOE_BF16, output, values, &error));
    sample_judge(layer, &tokens, widened);
    for (size_t i = 0; i < MOE_COUNT_OF(bytes); i++)
        assert_ze(zeMemFree(info->native_context, arrays[i]));
    free(widened);
    free(output);
    free(input);
    batch_free(&tokens);
}

static void a_host_brings_its_context(void **state)
{
    (void)state;
    uint32_t count = 1;
    ze_driver_handle_t driver = NULL;
    ze_device_handle_t devices[NUM_GPUS];
    ze_context_handle_t context = NULL;
    assert_ze(zeDriverGet(&count, &driver));
    count = NUM_GPUS;
    assert_ze(zeDeviceGet(driver, &count, devices));
    assert_ze(zeContextCreate(driver, &(ze_context_desc_t){.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC}, &context));

    moe_device *device = NULL;
    assert_ok(moe_device_open_native(runtime, MOE_PLATFORM_XPU, context, devices[DG2], &device, &error));
    assert_ptr_equal(moe_device_get_info(device)->native_context, context);
    assert_int_equal(moe_device_get_info(device)->index, DG2);
    sample ours, theirs; /* the same kernels on the same GPU, in two contexts */
    sample_open(&ours, gpus[DG2], small_config());
    sample_open(&theirs, device, small_config());
    run_on_a_hosts_list(&theirs, 1);
    run_on_a_hosts_list(&theirs, 20);
    run_on_a_hosts_list(&ours, 20);
    sample_close(&ours);
    sample_close(&theirs);
    moe_device_close(device);
    assert_ze(zeContextDestroy(context)); /* still the host's, and empty */
}

/* Nothing runs until the host waits, so without a wait for its list the first run would see the new weights. */
static void an_update_waits_for_the_hosts_list(void **state)
{
    (void)state;
    moe_layer_config config = small_config();
    const moe_shared_expert apart = MOE_INIT(moe_shared_expert, .intermediate_size = 32, .format = *config.formats);
    config.flags = MOE_LAYER_MUTABLE | MOE_LAYER_KEEP_SHARED_APART;
    config.shared = &apart;
    sample layer;
    sample_open(&layer, gpus[PVC], config);
    layer.config.flags = 0; /* for the reference */
    const moe_device_info *info = moe_device_get_info(layer.device);
    const host_queue queue = queue_open(info->native_context, info->native_device);
    moe_weights after = synthetic_open(&layer.config, (synthetic_options){.seed = 2});
    batch tokens = sample_batch(&layer, 3, ROUTING_UNIFORM, 1);
    call run;
    assert_ok(call_open(&run, layer.device, layer.layer, &tokens, &error));
    run.args.stream = queue.list;
    assert_ok(call_enqueue(&run, &error));
    assert_ok(moe_layer_set_weights(layer.layer, &after, queue.list, &error));
    float output[3 * 64];
    assert_ok(call_read(&run, 0, 3, output, &error));
    sample_judge(&layer, &tokens, output);

    /* Two banks read the input, so a run in place starts with a copy of it, on the same list. */
    run.args.output = (void *)run.args.input;
    assert_ok(call_enqueue(&run, &error));
    queue_finish_and_close(queue);
    uint16_t codes[MOE_COUNT_OF(output)];
    assert_ok(moe_device_download(layer.device, codes, run.args.output, sizeof codes, &error));
    assert_ok(moe_convert(MOE_F32, output, MOE_BF16, codes, MOE_COUNT_OF(output), &error));
    synthetic_close(&layer.weights);
    layer.weights = after;
    sample_judge(&layer, &tokens, output);
    call_close(&run);
    batch_free(&tokens);
    sample_close(&layer);
}

static void a_null_stream_is_refused(void **state)
{
    (void)state;
    sample layer;
    sample_open(&layer, gpus[PVC], small_config());
    batch tokens = sample_batch(&layer, 1, ROUTING_UNIFORM, 1);
    call run;
    assert_ok(call_open(&run, layer.device, layer.layer, &tokens, &error));
    run.args.stream = NULL;
    assert_int_equal(call_enqueue(&run, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "immediate command list");
    call_close(&run);
    batch_free(&tokens);
    sample_close(&layer);
}

/* ---- Threads ---- */

enum {
    THREADS = 4,
    ROUNDS = 50
};

typedef struct worker {
    pthread_t thread;
    batch tokens;
    call run;
    bool also_waits;
    moe_status status;
    moe_error error;
} worker;

static void *work(void *context)
{
    worker *self = context;
    for (int round = 0; round < ROUNDS && self->status == MOE_OK; round++) {
        self->status = call_enqueue(&self->run, &self->error);
        if (self->status == MOE_OK && self->also_waits)
            self->status = moe_device_wait(self->run.device, &self->error);
    }
    return NULL;
}

/* The emulator aborts if a launch takes another thread's argument, or two threads are in one list. */
static void share_a_layer(bool own_lists)
{
    sample layer;
    sample_open(&layer, gpus[PVC], small_config());
    const moe_device_info *info = moe_device_get_info(layer.device);
    worker workers[THREADS];
    host_queue queues[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){.tokens = sample_batch(&layer, 3 + i, ROUTING_UNIFORM, i), .also_waits = !own_lists};
        assert_ok(call_open(&workers[i].run, layer.device, layer.layer, &workers[i].tokens, &error));
        queues[i] = queue_open(info->native_context, info->native_device);
        if (own_lists)
            workers[i].run.args.stream = queues[i].list;
    }
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    for (worker *each = workers; each < workers + THREADS; each++) {
        assert_string_equal(each->error.message, "");
        queue_finish_and_close(queues[each - workers]);
        float *output = allocate((size_t)each->tokens.tokens * each->tokens.hidden_size, sizeof *output);
        assert_ok(call_read(&each->run, 0, each->tokens.tokens, output, &error));
        sample_judge(&layer, &each->tokens, output);
        free(output);
        call_close(&each->run);
        batch_free(&each->tokens);
    }
    sample_close(&layer);
}

static void threads_share_a_layer(void **state)
{
    (void)state;
    share_a_layer(true);
}

static void threads_share_the_devices_stream(void **state)
{
    (void)state;
    share_a_layer(false);
}

/* ---- Failures ---- */

/* Each allocation and each module fails in turn. The same device then works, and closes with nothing left in it. */
static void prepare_survives_every_failure(void **state)
{
    (void)state;
    const moe_router router = MOE_INIT(moe_router, .flags = MOE_ROUTER_CHOICE_BIAS, .format.element = MOE_F32);
    sample layer = {.config = small_config()};
    layer.config.router = &router;
    layer.weights = synthetic_open(&layer.config, (synthetic_options){.seed = 1});
    unsigned failed_modules = 0;
    unsigned failed_allocations = 0;
    for (unsigned n = 1, unused = 0; !unused; n++) {
        assert_ok(moe_device_open(runtime, MOE_PLATFORM_XPU, PVC, &layer.device, &error));
        xpu_emulator_fail_after(n);
        const moe_status status =
            prepare_on(layer.device, &layer.config, NULL, &layer.weights, NULL, &layer.layer, &error);
        unused = xpu_emulator_fail_after(0);
        assert_true((status == MOE_OK) == (unused != 0));
        if (status != MOE_OK) {
            assert_contains(error.message, status == MOE_ERROR_MEMORY ? "bytes" : "could not compile the kernel");
            ++*(status == MOE_ERROR_MEMORY ? &failed_allocations : &failed_modules);
            assert_ok(prepare_on(layer.device, &layer.config, NULL, &layer.weights, NULL, &layer.layer, &error));
        }
        sample_check(&layer, 6, ROUTING_HIDDEN_STATES);
        moe_layer_free(layer.layer);
        moe_device_close(layer.device);
    }
    assert_int_equal(failed_modules, 10); /* four, and three for each of two widths of weights */
    assert_true(failed_allocations >= 5);
    synthetic_close(&layer.weights);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(devices_are_described),
                                       cmocka_unit_test(the_validation_layer_is_on),
                                       cmocka_unit_test(a_host_brings_its_context),
                                       cmocka_unit_test(a_null_stream_is_refused),
                                       cmocka_unit_test(threads_share_a_layer),
                                       cmocka_unit_test(threads_share_the_devices_stream),
                                       cmocka_unit_test(an_update_waits_for_the_hosts_list),
                                       cmocka_unit_test(prepare_survives_every_failure)};
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
