/* The host code against the HIP API: devices, streams, and failures. It runs on the ROCm 5 and ROCm 7 emulators. */
#include "rig.h"

#include <hip/hip_runtime_api.h>
#include <stdlib.h>

static moe_expert_format format;

/* Every op that the plugin has: a router, routed experts, a shared expert apart, and latent projections. */
static moe_layer_config whole_block(void)
{
    static moe_router router;
    static moe_shared_expert shared;
    static moe_latent latent;
    format = expert_format("mxfp4");
    const moe_expert_format dense = expert_format("bf16");
    router = MOE_INIT(moe_router, .flags = MOE_ROUTER_CHOICE_BIAS, .format = dense.up);
    shared = MOE_INIT(moe_shared_expert, .flags = MOE_SHARED_GATED, .intermediate_size = 32, .format = dense);
    latent = MOE_INIT(moe_latent, .size = 64, .in = dense.up, .out = format.up);
    moe_layer_config config = layer_config(MOE_BF16, &format, 2, 1, 64, 64);
    config.router = &router;
    config.shared = &shared;
    config.latent = &latent;
    return config;
}

static void the_device_is_described(void **state)
{
    (void)state;
    const moe_device_info *info = moe_device_get_info(gpu);
    assert_contains(info->name, "emulated");
    assert_int_equal(info->compute_units, 8);
    assert_int_equal(info->memory_bytes, UINT64_C(8) << 30);
    assert_int_equal(info->shared_memory_bytes, is_gfx950() ? 160 << 10 : 64 << 10);
    assert_int_equal(info->cache_bytes, strcmp(info->arch, "gfx90a") == 0 ? 4 << 20 : 256 << 20);
}

static void a_missing_device_is_named(void **state)
{
    (void)state;
    moe_device *device = NULL;
    assert_int_equal(moe_device_open(runtime, MOE_PLATFORM_ROCM, 2, &device, &error), MOE_ERROR_DEVICE);
    assert_contains(error.message, "no ROCm device 2: the HIP runtime finds 2");
}

static void running_out_of_memory_is_an_error(void **state)
{
    (void)state;
    void *memory = NULL;
    assert_int_equal(moe_device_allocate(gpu, UINT64_C(1) << 40, &memory, &error), MOE_ERROR_MEMORY);
    assert_contains(error.message, "no room for 1099511627776 more bytes");
}

/* The emulated ROCm 5, like the real one, knows no generic target. */
static void an_old_rocm_on_a_radeon_is_named(void **state)
{
    (void)state;
    const bool old = strcmp(emulator_arch(), "gfx90a") == 0;
    moe_device *radeon = NULL;
    moe_layer *layer = NULL;
    setenv("MOE_EMULATE_ARCH", "gfx1100", 1);
    const moe_layer_config config = whole_block();
    moe_weights weights = synthetic_open(&config, (synthetic_options){.seed = 1});
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_ROCM, 1, &radeon, &error));
    const moe_status status = prepare_on(radeon, &config, "hip_mxfp4", &weights, NULL, &layer, &error);
    setenv("MOE_EMULATE_ARCH", moe_device_get_info(gpu)->arch, 1);
    assert_int_equal(status, old ? MOE_ERROR_DEVICE : MOE_OK);
    if (old)
        assert_contains(error.message, "Radeon GPUs need ROCm 6.4 or later");
    moe_layer_free(layer);
    moe_device_close(radeon);
    synthetic_close(&weights);
}

/* On gfx90a the MFMA would take every one of these inputs for zero. */
static void subnormal_f16_inputs_count(void **state)
{
    (void)state;
    const moe_router router = MOE_INIT(moe_router, .format.element = MOE_F16);
    format = expert_format("mxfp4");
    moe_layer_config config = layer_config(MOE_F16, &format, 4, 2, 160, 64);
    config.router = &router;
    moe_weights weights = synthetic_open(&config, (synthetic_options){.seed = 1, .inner_gain = 1e5F});
    batch tokens = draw_batch(&config, 30, ROUTING_HIDDEN_STATES);
    for (uint32_t i = 0; i < tokens.tokens * tokens.hidden_size; i++) {
        tokens.input[i] = moe_f16_decode(moe_f16_encode(tokens.input[i] * 1e-5F));
        assert_true(fabsf(tokens.input[i]) < 0x1p-14F);
    }
    float *output = run_on_gpu(&config, &weights, &tokens);
    assert_right(&config, &weights, &tokens, output);
    free(output);
    batch_free(&tokens);
    synthetic_close(&weights);
}

/* The emulator faults if memory, modules or streams of two devices meet. */
static void the_second_device_works_and_the_current_one_is_kept(void **state)
{
    (void)state;
    const moe_layer_config config = whole_block();
    moe_device *first = gpu;
    assert_ok(moe_device_open(runtime, MOE_PLATFORM_ROCM, 1, &gpu, &error));
    assert_contains(check_layer(&config, 3, ROUTING_HIDDEN_STATES), "select_experts");
    moe_device_close(gpu);
    gpu = first;
    int current = -1;
    assert_int_equal(hipGetDevice(&current), hipSuccess);
    assert_int_equal(current, 0);
}

/* Capture fails if a run allocates, copies, waits or uses another stream. */
static void a_run_only_queues_work_on_the_hosts_stream(void **state)
{
    (void)state;
    const moe_layer_config config = whole_block();
    moe_weights weights = synthetic_open(&config, (synthetic_options){.seed = 1});
    batch tokens = draw_batch(&config, 3, ROUTING_HIDDEN_STATES);
    moe_layer *layer = NULL;
    call run;
    assert_ok(prepare_on(gpu, &config, "hip_mxfp4", &weights, NULL, &layer, &error));
    assert_ok(call_open(&run, gpu, layer, &tokens, &error));

    hipStream_t stream = NULL;
    hipGraph_t graph = NULL;
    hipGraphExec_t executable = NULL;
    assert_int_equal(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), hipSuccess);
    assert_int_equal(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), hipSuccess);
    emulator_take_log();
    run.args.stream = stream;
    assert_ok(moe_layer_run(layer, &run.args, &error));
    assert_int_equal(hipStreamEndCapture(stream, &graph), hipSuccess);
    assert_string_equal(emulator_take_log(), "");
    assert_int_equal(hipGraphInstantiate(&executable, graph, NULL, NULL, 0), hipSuccess);
    assert_int_equal(hipGraphLaunch(executable, stream), hipSuccess);
    assert_int_equal(hipStreamSynchronize(stream), hipSuccess);

    float output[3 * 64];
    assert_ok(call_read(&run, 0, 3, output, &error));
    assert_right(&config, &weights, &tokens, output);
    hipGraphExecDestroy(executable);
    hipGraphDestroy(graph);
    hipStreamDestroy(stream);
    call_close(&run);
    moe_layer_free(layer);
    batch_free(&tokens);
    synthetic_close(&weights);
}

/* The emulator leaves a run queued until its stream is waited for, so without that wait it would see the new weights.
 */
static void an_update_waits_for_the_hosts_stream(void **state)
{
    (void)state;
    moe_layer_config config = whole_block();
    config.flags = MOE_LAYER_MUTABLE;
    moe_weights before = synthetic_open(&config, (synthetic_options){.seed = 1});
    moe_weights after = synthetic_open(&config, (synthetic_options){.seed = 2});
    batch tokens = draw_batch(&config, 3, ROUTING_HIDDEN_STATES);
    moe_layer *layer = NULL;
    call run;
    hipStream_t stream = NULL;
    assert_ok(prepare_on(gpu, &config, "hip_mxfp4", &before, NULL, &layer, &error));
    config.flags = 0; /* for the reference */
    assert_ok(call_open(&run, gpu, layer, &tokens, &error));
    assert_int_equal(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking), hipSuccess);
    run.args.stream = stream;
    emulator_take_log();
    assert_ok(moe_layer_run(layer, &run.args, &error));
    assert_string_equal(emulator_take_log(), "");
    assert_ok(moe_layer_set_weights(layer, &after, stream, &error));

    float output[3 * 64];
    assert_ok(call_read(&run, 0, 3, output, &error));
    assert_right(&config, &before, &tokens, output);
    /* With a latent width, a run in place starts with a copy of the input, on the same stream. */
    run.args.output = (void *)run.args.input;
    assert_ok(moe_layer_run(layer, &run.args, &error));
    assert_int_equal(hipStreamDestroy(stream), hipSuccess);
    uint16_t codes[MOE_COUNT_OF(output)];
    assert_ok(moe_device_download(gpu, codes, run.args.output, sizeof codes, &error));
    assert_ok(moe_convert(MOE_F32, output, MOE_BF16, codes, MOE_COUNT_OF(output), &error));
    assert_right(&config, &after, &tokens, output);
    call_close(&run);
    moe_layer_free(layer);
    batch_free(&tokens);
    synthetic_close(&after);
    synthetic_close(&before);
}

static moe_status open_prepare_and_replay(const moe_layer_config *config, const moe_weights *weights,
                                          const batch *tokens)
{
    moe_device *device = NULL;
    moe_layer *layer = NULL;
    moe_recording *recording = NULL;
    MOE_TRY(moe_device_open(runtime, MOE_PLATFORM_ROCM, 0, &device, &error));
    moe_status status = prepare_on(device, config, "hip_mxfp4", weights, NULL, &layer, &error);
    if (status == MOE_OK) {
        call run;
        status = call_open(&run, device, layer, tokens, &error);
        if (status == MOE_OK)
            status = moe_device_record(device, call_enqueue, &run, &recording, &error);
        if (status == MOE_OK)
            status = moe_recording_replay(recording, NULL, &error);
        moe_recording_free(recording);
        call_close(&run);
    }
    moe_layer_free(layer);
    moe_device_close(device);
    return status;
}

static void any_failed_call_is_reported_and_leaks_nothing(void **state)
{
    (void)state;
    const moe_layer_config config = whole_block();
    moe_weights weights = synthetic_open(&config, (synthetic_options){.seed = 1});
    batch tokens = draw_batch(&config, 3, ROUTING_HIDDEN_STATES);
    const uint64_t before = emulator_live_objects();
    uint32_t nth = 1;
    for (bool failed = true; failed; nth++) {
        error.message[0] = 0;
        emulator_fail_call(nth);
        const moe_status status = open_prepare_and_replay(&config, &weights, &tokens);
        failed = emulator_fail_call(0) == 0;
        assert_int_equal(status != MOE_OK, failed);
        assert_int_equal(error.message[0] != 0, failed);
        assert_int_equal(emulator_live_objects(), before);
    }
    assert_true(nth > 40);
    batch_free(&tokens);
    synthetic_close(&weights);
}

static void rates_come_from_their_kernels(void **state)
{
    (void)state;
    moe_device_rates rates = MOE_INIT(moe_device_rates, .reserved = 0);
    emulator_take_log();
    assert_ok(moe_device_measure(gpu, &rates, &error));
    assert_contains(emulator_take_log(), "rate_read rate_multiply");
    assert_true(isnormal(rates.read_bytes_per_second) && isnormal(rates.operations_per_second));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_device_is_described),
        cmocka_unit_test(a_missing_device_is_named),
        cmocka_unit_test(running_out_of_memory_is_an_error),
        cmocka_unit_test(an_old_rocm_on_a_radeon_is_named),
        cmocka_unit_test(subnormal_f16_inputs_count),
        cmocka_unit_test(the_second_device_works_and_the_current_one_is_kept),
        cmocka_unit_test(a_run_only_queues_work_on_the_hosts_stream),
        cmocka_unit_test(an_update_waits_for_the_hosts_stream),
        cmocka_unit_test(any_failed_call_is_reported_and_leaks_nothing),
        cmocka_unit_test(rates_come_from_their_kernels),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
