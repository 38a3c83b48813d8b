/* Times llama.cpp on request, so that llama_speed.py can have several settings take turns.
 *
 *     time_llama write MODEL LAYERS
 *     time_llama time MODEL THREADS [no-repack] [cpu-moe] [n-cpu-moe=N] [no-mmap] [moe-cache-mib=N] [cpu-share=X]
 *
 * The second prints "ready" once it is warm. Then it answers each line "TOKENS SEQUENCES STEPS" with the tokens a
 * second of so many steps, in each of which every sequence grows by so many tokens. */
#include "random_model.h"

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_TOKENS = 2048, /* in a batch */
    MOST_SEQUENCES = 8,
    MOST_LAYERS = 200,
    WARM_UP_TOKENS = 16
};

static const model_shape QWEN3_30B = {.hidden = 2048,
                                      .heads = 32,
                                      .kv_heads = 4,
                                      .head_size = 128,
                                      .experts = 128,
                                      .top_k = 8,
                                      .width = 768,
                                      .vocabulary = 151936,
                                      .dense = GGML_TYPE_Q4_K,
                                      .gate_up = GGML_TYPE_Q4_K,
                                      .down = GGML_TYPE_Q4_K};

static void print_log(enum ggml_log_level level, const char *text, void *context)
{
    (void)context;
    if (level == GGML_LOG_LEVEL_INFO || level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR)
        (void)fputs(text, stderr);
}

/* Negative if llama.cpp fails. */
static double tokens_per_second(struct llama_context *context, long tokens, long sequences, long steps)
{
    static uint32_t token;
    llama_memory_clear(llama_get_memory(context), false);
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    bool succeeds = true;
    const int64_t start = ggml_time_us();
    for (llama_pos first = 0; first < steps * tokens && succeeds; first += (llama_pos)tokens) {
        llama_batch_ext_clear(batch);
        for (llama_seq_id sequence = 0; sequence < sequences; sequence++) {
            for (llama_pos at = first; at < first + tokens; at++) {
                token = (token + 7919) % QWEN3_30B.vocabulary;
                const int32_t index = llama_batch_ext_add_token(batch, sequence, (llama_token)token);
                llama_batch_ext_set_pos(batch, index, &at);
                llama_batch_ext_set_output_logits(batch, index, at == first + tokens - 1);
            }
        }
        succeeds = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
        llama_synchronize(context);
    }
    const double seconds = (double)(ggml_time_us() - start) / 1e6;
    llama_batch_ext_free(batch);
    return succeeds ? (double)(tokens * sequences * steps) / seconds : -1;
}

static const char *after(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* The experts of the first `layers`, as -ncmoe has it. */
static const char *first_experts(long layers)
{
    static char pattern[1024];
    size_t length = (size_t)snprintf(pattern, sizeof pattern, "blk\\.(none");
    for (long layer = 0; layer < layers && layer < MOST_LAYERS; layer++)
        length += (size_t)snprintf(pattern + length, sizeof pattern - length, "|%ld", layer);
    (void)snprintf(pattern + length, sizeof pattern - length, ")\\.ffn_.*_exps");
    return pattern;
}

static bool read_option(const char *option, struct llama_model_params *model, struct llama_context_params *context)
{
    static struct llama_model_tensor_buft_override experts[2] = {{.pattern = "_exps"}};
    experts[0].buft = ggml_backend_cpu_buffer_type();
    const char *layers = after(option, "n-cpu-moe=");
    if (layers)
        experts[0].pattern = first_experts(strtol(layers, NULL, 10));
    if (strcmp(option, "no-repack") == 0)
        model->use_extra_bufts = false;
    else if (strcmp(option, "cpu-moe") == 0 || layers)
        model->tensor_buft_overrides = experts;
    else if (strcmp(option, "no-mmap") == 0)
        model->load_mode = LLAMA_LOAD_MODE_NONE;
    else if (after(option, "moe-cache-mib="))
        context->moe_cache_size = strtoull(after(option, "moe-cache-mib="), NULL, 10) << 20;
    else if (after(option, "cpu-share="))
        context->moe_cache_cpu_share = strtof(after(option, "cpu-share="), NULL);
    else
        return false;
    return true;
}

static int serve(const char *path, int threads, char **options)
{
    struct llama_model_params model_params = llama_model_default_params();
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = MOST_TOKENS;
    params.n_seq_max = params.n_outputs_max = MOST_SEQUENCES;
    params.kv_unified = true;
    params.n_threads = params.n_threads_batch = threads;
    for (; *options; options++) {
        if (!read_option(*options, &model_params, &params)) {
            (void)fprintf(stderr, "unknown option: %s\n", *options);
            return 2;
        }
    }
    llama_log_set(print_log, NULL);
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(path, model_params);
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    double rate = context ? tokens_per_second(context, WARM_UP_TOKENS, 1, 1) : -1;
    if (rate > 0)
        puts("ready");
    for (char line[64], *rest; rate > 0 && fflush(stdout) == 0 && (rest = fgets(line, sizeof line, stdin));) {
        const long tokens = strtol(rest, &rest, 10), sequences = strtol(rest, &rest, 10);
        rate = tokens_per_second(context, tokens, sequences, strtol(rest, NULL, 10));
        if (rate > 0)
            printf("%.1f\n", rate);
    }
    llama_free(context);
    llama_model_free(model);
    return rate > 0 ? 0 : 1;
}

int main(int argc, char **argv)
{
    const int number = argc >= 4 ? (int)strtol(argv[3], NULL, 10) : 0;
    if (number > 0 && strcmp(argv[1], "time") == 0)
        return serve(argv[2], number, argv + 4);
    if (number <= 0 || number > MOST_LAYERS || strcmp(argv[1], "write") != 0) {
        (void)fputs("Usage: time_llama write MODEL LAYERS, or time_llama time MODEL THREADS [OPTION...]\n", stderr);
        return 2;
    }
    model_shape shape = QWEN3_30B;
    shape.layers = (uint32_t)number;
    if (write_model(argv[2], &shape))
        return 0;
    perror(argv[2]);
    return 1;
}
