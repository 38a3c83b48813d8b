#include "session.h"

#include "loading.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

model_shape small_shape(void)
{
    return (model_shape){.layers = LAYERS,
                         .hidden = 256,
                         .heads = 8,
                         .kv_heads = 1,
                         .head_size = 128,
                         .experts = 8,
                         .top_k = 4,
                         .width = 256,
                         .vocabulary = VOCABULARY,
                         .dense = GGML_TYPE_F32,
                         .gate_up = GGML_TYPE_Q4_K,
                         .down = GGML_TYPE_Q6_K};
}

struct llama_model *load_model(const char *path, struct llama_model_params params)
{
    struct llama_model *model = llama_model_load_from_file(path, params);
    assert_non_null(model);
    return model;
}

struct llama_context_params one_thread(void)
{
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 512;
    params.n_threads = params.n_threads_batch = 1;
    return params;
}

struct llama_context *open_context(struct llama_model *model, struct llama_context_params params)
{
    struct llama_context *context = llama_init_from_model(model, params);
    assert_non_null(context);
    return context;
}

bool generate(struct llama_context *context, logits *result)
{
    llama_memory_clear(llama_get_memory(context), true);
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    bool succeeds = true;
    for (llama_pos first = 0, end = PROMPT_TOKENS; first < TOKENS && succeeds; first = end++) {
        llama_batch_ext_clear(batch);
        for (llama_pos at = first; at < end; at++) {
            const int32_t index = llama_batch_ext_add_token(batch, 0, at * 7 % VOCABULARY);
            llama_batch_ext_set_pos(batch, index, &at);
            llama_batch_ext_set_output_logits(batch, index, true);
        }
        succeeds = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
        if (succeeds)
            memcpy(result->of[first], llama_get_logits(context), (size_t)(end - first) * sizeof result->of[0]);
    }
    llama_batch_ext_free(batch);
    return succeeds;
}

void run_model(const char *path, struct llama_model_params model, struct llama_context_params context, logits *result)
{
    log_clear();
    struct llama_model *loaded = load_model(path, model);
    struct llama_context *opened = open_context(loaded, context);
    assert_true(generate(opened, result));
    llama_free(opened);
    llama_model_free(loaded);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double logit_error(const logits *actual, const logits *expected)
{
    double errors[TOKENS];
    for (int i = 0; i < TOKENS; i++) {
        errors[i] = relative_error(actual->of[i], expected->of[i], VOCABULARY);
        assert_true(isfinite(errors[i]));
    }
    /* Too few tokens are decoded to move the quartile of all. */
    qsort(errors + PROMPT_TOKENS, STEPS, sizeof *errors, compare);
    qsort(errors, PROMPT_TOKENS, sizeof *errors, compare);
    return fmax(errors[PROMPT_TOKENS * 3 / 4 - 1], errors[PROMPT_TOKENS + STEPS * 3 / 4 - 1]);
}

void assert_close(const logits *actual, const logits *expected)
{
    const double error = logit_error(actual, expected);
    if (!(error <= LOGIT_TOLERANCE))
        fail_msg("the logits are off by %g", error);
}
