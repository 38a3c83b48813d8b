/* Where the backend runs experts, by ggml's GPUs, llama.cpp's options and the environment. Each case is a process. */
#include "loading.h"
#include "mock_gpu.h"
#include "session.h"
#include "support/files.h"
#include "support/process.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    FEW_EXPERTS = 16,
    MANY_EXPERTS = 256 /* with one thread, the CPU then gets a seventh of a prompt's, which half of the tokens pick */
};

static const char MODEL[] = "model.gguf", ADAPTER[] = "adapter.gguf";

/* ---- A case ---- */

/* Generates with the adapter on, if there is to be one, and then without. */
static void run_steps(struct llama_model_params model_params, struct llama_context_params params, bool adapts,
                      logits results[2])
{
    struct llama_model *model = load_model(MODEL, model_params);
    struct llama_adapter_lora *adapter = adapts ? llama_adapter_lora_init(model, ADAPTER) : NULL;
    struct llama_context *context = open_context(model, params);
    for (size_t on = adapts + 1; on-- > 0;) {
        assert_int_equal(llama_set_adapters_lora(context, &adapter, on, &(float){4}), 0);
        assert_true(generate(context, &results[on]));
    }
    llama_free(context);
    llama_model_free(model);
}

/* `gpus` are names with commas between, and `flags` stand for llama.cpp's, beside -cmoe. Prints the log of a run with
 * the backend, what ggml's GPUs did, and "close" if the logits are. */
static int run_case(char *gpus, const char *flags)
{
    static logits stock[2], ours[2];
    llama_log_set(log_keep, NULL);
    llama_backend_init();
    ggml_backend_dev_t devices[3] = {NULL};
    for (size_t i = 0; gpus && *gpus; i++)
        devices[i] = mock_gpu_add(strsep(&gpus, ","));
    const struct llama_model_tensor_buft_override overrides[] = {
        {"_exps", ggml_backend_cpu_buffer_type()},
        {strstr(flags, "-ot") ? "token_embd" : NULL, devices[0] ? ggml_backend_dev_buffer_type(devices[0]) : NULL},
        {NULL, NULL}};
    struct llama_model_params model = llama_model_default_params();
    model.tensor_buft_overrides = overrides;
    ggml_backend_dev_t reversed[] = {devices[1], devices[0], NULL};
    model.devices = strstr(flags, "--device none") ? &devices[2] : strstr(flags, "--device 1,0") ? reversed : NULL;
    if (strstr(flags, "-mg 1")) {
        model.split_mode = LLAMA_SPLIT_MODE_NONE;
        model.main_gpu = 1;
    }
    if (strstr(flags, "-ngl 0"))
        model.n_gpu_layers = 0;
    struct llama_context_params context = one_thread();
    context.op_offload = !strstr(flags, "--no-op-offload");
    const bool adapts = strstr(flags, "--lora");

    run_steps(model, context, adapts, stock);
    backend_load();
    mock_gpu_work = (mock_gpu_counts){0};
    run_steps(model, context, adapts, ours);
    const bool is_close = logit_error(&ours[0], &stock[0]) <= LOGIT_TOLERANCE &&
                          (!adapts || logit_error(&ours[1], &stock[1]) <= LOGIT_TOLERANCE);
    printf("%stheirs: %d products\npinned: %d buffers\n%s\n", log_text(), mock_gpu_work.products,
           mock_gpu_work.pinned_buffers, is_close ? "close" : "far");
    return 0;
}

/* ---- The tests ---- */

typedef struct setting {
    const char *gpus, *flags, *device, *cache;
    bool is_gpt_oss, is_large;
} setting;

static const char *or_empty(const char *text)
{
    return text ? text : "";
}

/* The log, until the next call. Our own emulated GPU is CUDA0. */
#define run(...) run_with((setting){__VA_ARGS__})
static const char *run_with(setting s)
{
    static process ended;
    model_shape shape = small_shape();
    shape.experts = s.is_large ? MANY_EXPERTS : FEW_EXPERTS;
    shape.top_k = s.is_large ? shape.top_k : 1;
    shape.is_gpt_oss = s.is_gpt_oss;
    shape.heads = 2;
    assert_true(write_model(MODEL, &shape) && write_adapter(ADAPTER, &shape));
    assert_int_equal(setenv("MOE_GGML_DEVICE", or_empty(s.device), 1) |
                         setenv("MOE_EXPERT_CACHE", or_empty(s.cache), 1) |
                         setenv("MOE_PLUGIN_PATH", MOE_EMULATED_GPU, 1),
                     0);
    process_free(&ended);
    ended = process_run((const char *[]){"/proc/self/exe", or_empty(s.gpus), or_empty(s.flags), NULL}, 0);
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

static void assert_gpu_runs(const char *log, int count)
{
    char line[64];
    (void)snprintf(line, sizeof line, "used the GPU for %d of them", count);
    assert_contains(log, "on cpu and emulated");
    assert_contains(log, work_line(SUBGRAPHS, 0));
    assert_contains(log, line);
    assert_contains(log, "theirs: 0 products");
}

static void assert_on_cpu(const char *log)
{
    assert_contains(log, work_line(SUBGRAPHS, 0));
    assert_lacks(log, "emulated");
    assert_contains(log, "theirs: 0 products");
}

static void leaves_experts_to_a_gpu_that_it_cannot_use(void **state)
{
    (void)state;
    const char *log = run(.gpus = "Vulkan0");
    assert_left(log, "leaves all experts to ggml: ggml runs long prompts on Vulkan0");
    assert_contains(log, "theirs: 6 products");
    log = run(.gpus = "CUDA99,CUDA0");
    assert_left(log, "leaves all experts to ggml: ggml runs long prompts on CUDA99");
    assert_contains(log, "theirs: 6 products");
    assert_on_cpu(run(.gpus = "Vulkan0", .device = "cpu", .cache = "0GiB"));
}

static void refuses_settings_that_it_cannot_follow(void **state)
{
    (void)state;
    assert_left(run(.device = "CUDA1"), "MOE_GGML_DEVICE is \"CUDA1\", which is neither cpu nor a GPU");
    assert_left(run(.cache = "8GiB"), "MOE_EXPERT_CACHE is \"8GiB\", but there is no GPU");
    assert_left(run("CUDA0", "--device none", .cache = "8GiB"), "MOE_EXPERT_CACHE is set, but the model uses no GPU");
    assert_left(run("CUDA0", .flags = "-ot"), "the graph does not show whether ggml offloads ops to CUDA0");
}

static void streams_the_prompt_and_decodes_on_the_cpu(void **state)
{
    (void)state;
    const char *log = run(.gpus = "CUDA0", .is_large = true);
    assert_contains(log, "keeps 0 of 512 experts on CUDA0");
    assert_gpu_runs(log, LAYERS);
    assert_gpu_runs(run("CUDA0", .is_gpt_oss = true), LAYERS);
}

/* We cannot open the first GPU, so each of these fails unless it finds the second. */
static void uses_the_gpu_that_llama_cpp_does(void **state)
{
    (void)state;
    assert_gpu_runs(run("CUDA99,CUDA0", .flags = "--device 1,0"), LAYERS);
    assert_gpu_runs(run("CUDA99,CUDA0", .flags = "-mg 1"), LAYERS);
    assert_gpu_runs(run("CUDA99,CUDA0", .flags = "--device 1,0 -ngl 0"), LAYERS);
    assert_gpu_runs(run("CUDA99,CUDA0", .device = "cuda0"), LAYERS);
}

static void keeps_off_the_gpu_if_llama_cpp_does(void **state)
{
    (void)state;
    const char *log = run("CUDA0", .flags = "--device none");
    assert_on_cpu(log);
    assert_contains(log, "pinned: 0 buffers");
    log = run("CUDA0", .flags = "--no-op-offload");
    assert_on_cpu(log);
    assert_contains(log, "keeps the experts off CUDA0");
}

static void keeps_experts_on_the_gpu_if_asked_to(void **state)
{
    (void)state;
    const char *log = run("CUDA0", .cache = "75%", .is_large = true);
    assert_lacks(log, "keeps 0 of");
    assert_gpu_runs(log, SUBGRAPHS);
    log = run("CUDA0", "--no-op-offload", .cache = "100%");
    assert_contains(log, "keeps 32 of 32");
    assert_gpu_runs(log, SUBGRAPHS);
    assert_left(run("CUDA0", .cache = "lots"), "leaves the experts to ggml: MOE_EXPERT_CACHE is lots: ");
}

/* ggml's GPU has the first layer's prompt, and its CPU the steps. The late layer must not take a cache of its own. */
static void takes_a_layer_when_its_adapter_goes_off(void **state)
{
    (void)state;
    const char *log = run("CUDA0", "--lora", .cache = "100%");
    assert_contains(log, work_line(2 * SUBGRAPHS - (1 + STEPS), 3 * STEPS));
    assert_contains(log, "theirs: 3 products");
    assert_contains(log, "keeps 16 of 16");
    assert_contains(log, "keeps 0 of 16");
}

int main(int argc, char **argv)
{
    if (argc == 3)
        return run_case(argv[1], argv[2]);
    const struct CMUnitTest tests[] = {
        scratch_test(leaves_experts_to_a_gpu_that_it_cannot_use),
        scratch_test(streams_the_prompt_and_decodes_on_the_cpu),
        scratch_test(uses_the_gpu_that_llama_cpp_does),
        scratch_test(keeps_off_the_gpu_if_llama_cpp_does),
        scratch_test(keeps_experts_on_the_gpu_if_asked_to),
        scratch_test(takes_a_layer_when_its_adapter_goes_off),
        scratch_test(refuses_settings_that_it_cannot_follow),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
