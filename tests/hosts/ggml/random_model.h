/* Random weights of any type, and GGUF files of them that llama.cpp runs. The benchmark uses it too. */
#ifndef MOE_TESTS_GGML_RANDOM_MODEL_H
#define MOE_TESTS_GGML_RANDOM_MODEL_H

#include <ggml.h>

/* Blocks whose values have a deviation of about 1/16, which keeps a product of 256 columns near 1. */
void random_weights(enum ggml_type type, void *data, size_t bytes, uint64_t *seed);

typedef struct model_shape {
    bool is_gpt_oss; /* else Qwen3-MoE */
    uint32_t layers, hidden, heads, kv_heads, head_size, experts, top_k, width, vocabulary;
    enum ggml_type dense, gate_up, down;
    bool has_scales; /* one for each expert's matrix, as NVFP4 and Gemma 4 have */
    uint64_t expert_seed;
} model_shape;

/* These return false if the file cannot be written. */
bool write_model(const char *path, const model_shape *shape);
bool write_adapter(const char *path, const model_shape *shape); /* a LoRA of the first layer's up projection */

#endif
