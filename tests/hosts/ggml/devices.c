/* Where the backend runs experts, by ggml's GPUs and the environment. It decides once, so each case is a process. */
#include "loading.h"
#include "session.h"
#include "support/files.h"
#include "support/process.h"
#include "support/test.h"

#include <ggml-backend-impl.h>
#include <stdio.h>
#include <stdlib.h>

/* With one thread, the CPU then gets a seventh of a prompt's experts, which half of the tokens pick. */
enum {
    MANY_EXPERTS = 256
};

static const char MODEL[] = "model.gguf";
static const char *gpu_name;

/* ---- A GPU of ggml's that takes no op, and is given no layer ---- */

static const char *get_name(ggml_backend_dev_t device)
{
    (void)device;
    return gpu_name;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device)
{
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static bool offloads(ggml_backend_dev_t device, const struct ggml_tensor *op)
{
    (void)device;
    (void)op;
    return false;
}

/* Prints the log of a run with the backend, and "close" if the logits are. */
static int run_case(void)
{
    static struct ggml_backend_device gpu = {
        .iface = {.get_name = get_name, .get_description = get_name, .get_type = get_type, .offload_op = offloads}};
    static ggml_backend_dev_t no_devices[1];
    static logits stock, ours;
    llama_log_set(log_keep, NULL);
    llama_backend_init();
    if (*gpu_name)
        ggml_backend_device_register(&gpu);
    struct llama_model_params params = llama_model_default_params();
    params.devices = no_devices;
    run_model(MODEL, params, one_thread(), &stock);
    backend_load();
    run_model(MODEL, params, one_thread(), &ours);
    printf("%s%s\n", log_text(), logit_error(&ours, &stock) <= LOGIT_TOLERANCE ? "close" : "far");
    return 0;
}

/* The log, until the next call. */
static const char *run(const char *gpu, const char *device, const char *cache)
{
    static process ended;
    model_shape shape = small_shape();
    shape.experts = MANY_EXPERTS;
    assert_true(write_model(MODEL, &shape));
    assert_int_equal(setenv("MOE_GGML_DEVICE", device, 1) | setenv("MOE_EXPERT_CACHE", cache, 1), 0);
    process_free(&ended);
    ended = process_run((const char *[]){"/proc/self/exe", gpu, NULL}, 0);
    if (ended.status != 0)
        fail_msg("it ended with %d:\n%s%s", ended.status, ended.out, ended.err);
    assert_contains(ended.out, "close\n");
    return ended.out;
}

static void assert_left(const char *log, const char *reason)
{
    assert_contains(log, reason);
    assert_lacks(log, "runs the experts");
}

static void leaves_experts_to_a_gpu_that_it_cannot_use(void **state)
{
    (void)state;
    assert_left(run("Vulkan0", "", ""), "leaves all experts to ggml: ggml runs long prompts on Vulkan0");
    assert_left(run("CUDA99", "", ""), "leaves all experts to ggml: ggml runs long prompts on CUDA99");
    assert_contains(run("Vulkan0", "cpu", "0GiB"), work_line(SUBGRAPHS, 0));
}

static void refuses_settings_that_it_cannot_follow(void **state)
{
    (void)state;
    assert_left(run("", "CUDA1", ""), "MOE_GGML_DEVICE is \"CUDA1\", which is neither cpu nor a GPU");
    assert_left(run("", "", "8GiB"), "MOE_EXPERT_CACHE is \"8GiB\", but there is no GPU");
}

static const char *run_emulated(const char *cache)
{
    assert_int_equal(setenv("MOE_PLUGIN_PATH", MOE_EMULATED_GPU, 1), 0);
    const char *log = run("CUDA0", "", cache);
    assert_int_equal(unsetenv("MOE_PLUGIN_PATH"), 0);
    return log;
}

static void assert_gpu_runs(const char *log, int count)
{
    char line[64];
    (void)snprintf(line, sizeof line, "used the GPU for %d of them", count);
    assert_contains(log, "on cpu and emulated");
    assert_contains(log, work_line(SUBGRAPHS, 0));
    assert_contains(log, line);
}

static void streams_the_prompt_and_decodes_on_the_cpu(void **state)
{
    (void)state;
    const char *log = run_emulated("");
    assert_contains(log, "keeps 0 of 512 experts on CUDA0");
    assert_gpu_runs(log, LAYERS);
}

static void keeps_experts_on_the_gpu_if_asked_to(void **state)
{
    (void)state;
    const char *log = run_emulated("75%");
    assert_lacks(log, "keeps 0 of");
    assert_gpu_runs(log, SUBGRAPHS);
    log = run_emulated("100%");
    assert_contains(log, "keeps 512 of 512");
    assert_gpu_runs(log, SUBGRAPHS);
    assert_left(run_emulated("lots"), "leaves the experts to ggml: MOE_EXPERT_CACHE is lots: ");
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        gpu_name = argv[1];
        return run_case();
    }
    const struct CMUnitTest tests[] = {
        scratch_test(leaves_experts_to_a_gpu_that_it_cannot_use),
        scratch_test(streams_the_prompt_and_decodes_on_the_cpu),
        scratch_test(keeps_experts_on_the_gpu_if_asked_to),
        scratch_test(refuses_settings_that_it_cannot_follow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
