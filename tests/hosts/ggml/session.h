/* A small random model in a real llama.cpp. */
#ifndef MOE_TESTS_GGML_SESSION_H
#define MOE_TESTS_GGML_SESSION_H

#include "random_model.h"

#include <llama.h>

enum {
    LAYERS = 2,
    VOCABULARY = 64,
    PROMPT_TOKENS = 260, /* enough for the CPU and a GPU to share its experts */
    STEPS = 4,
    TOKENS = PROMPT_TOKENS + STEPS,
    SUBGRAPHS = LAYERS * (1 + STEPS) /* of one call of generate */
};

typedef struct logits {
    float of[TOKENS][VOCABULARY];
} logits;

/* Qwen3-MoE in the types of Q4_K_M. */
model_shape small_shape(void);

struct llama_model *load_model(const char *path, struct llama_model_params params);
struct llama_context_params one_thread(void);
struct llama_context *open_context(struct llama_model *model, struct llama_context_params params);

/* A prompt, and then single tokens. False if llama.cpp fails. */
bool generate(struct llama_context *context, logits *result);

/* All three, and then frees what they made. */
void run_model(const char *path, struct llama_model_params model, struct llama_context_params context, logits *result);

/* The upper quartile of the tokens' relative errors. Rounding may send a few tokens to other experts. */
double logit_error(const logits *actual, const logits *expected);

/* Both sides round to 8 bits, and so do ggml's later products of each side's results. */
#define LOGIT_TOLERANCE 0.05
void assert_close(const logits *actual, const logits *expected);

#endif
