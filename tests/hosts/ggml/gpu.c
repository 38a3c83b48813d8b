/* llama.cpp with -cmoe on an NVIDIA GPU. It needs a llama.cpp with CUDA, and obeys MOE_EXPERT_CACHE. */
#include "loading.h"
#include "session.h"
#include "support/files.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SKIPPED = 77
};

static const char MODEL[] = "model.gguf";

static void check(const model_shape *shape, enum llama_load_mode mode)
{
    static logits stock, ours;
    const struct llama_model_tensor_buft_override on_cpu[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {NULL, NULL}};
    struct llama_model_params params = llama_model_default_params();
    params.tensor_buft_overrides = on_cpu;
    params.load_mode = mode;
    struct llama_context_params context = one_thread();
    context.n_threads = context.n_threads_batch = 2;
    backend_unload();
    assert_true(write_model(MODEL, shape));
    context.op_offload = false; /* so that what we compare with is ggml's CPU */
    run_model(MODEL, params, context, &stock);
    context.op_offload = true;
    assert_string_equal(log_text(), "");
    backend_load();
    run_model(MODEL, params, context, &ours);
    print_message("%s%s: off by %.4f\n", log_text(), ggml_type_name(shape->down), logit_error(&ours, &stock));

    /* Without a cache, only the prompt is worth the link. */
    const char *size = getenv("MOE_EXPERT_CACHE");
    char used[64];
    (void)snprintf(used, sizeof used, "used the GPU for %d of them",
                   size && strcmp(size, "0") != 0 ? SUBGRAPHS : LAYERS);
    assert_int_equal(log_count("on cpu and cuda_marlin"), LAYERS);
    assert_work(SUBGRAPHS, 0);
    assert_contains(log_text(), used);
    assert_lacks(log_text(), "twice their memory");
    assert_close(&ours, &stock);
}

static void streams_prompts_through_the_gpu(void **state)
{
    (void)state;
    model_shape shape = small_shape();
    shape.experts = 128;
    shape.gate_up = shape.down = GGML_TYPE_BF16;
    check(&shape, LLAMA_LOAD_MODE_MMAP);
    shape.gate_up = GGML_TYPE_Q4_K;
    shape.down = GGML_TYPE_Q6_K;
    check(&shape, LLAMA_LOAD_MODE_MMAP);
    shape.gate_up = GGML_TYPE_IQ3_XXS;
    shape.down = GGML_TYPE_IQ4_XS;
    check(&shape, LLAMA_LOAD_MODE_NONE);
}

int main(void)
{
    llama_log_set(log_keep, NULL);
    ggml_backend_load_all();
    if (!ggml_backend_dev_by_name("CUDA0")) {
        puts("Skipped: this llama.cpp has no CUDA device");
        return SKIPPED;
    }
    const struct CMUnitTest tests[] = {scratch_test(streams_prompts_through_the_gpu)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
