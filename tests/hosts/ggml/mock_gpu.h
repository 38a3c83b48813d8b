/* GPUs for ggml that are its CPU backend under other names. llama.cpp places layers on them and offloads to them. */
#ifndef MOE_TESTS_GGML_MOCK_GPU_H
#define MOE_TESTS_GGML_MOCK_GPU_H

#include <ggml-backend.h>

/* Registers one, of at most two. The name must last. */
ggml_backend_dev_t mock_gpu_add(const char *name);

typedef struct mock_gpu_counts {
    int products; /* MUL_MAT_ID nodes of experts that they computed */
    int pinned_buffers;
} mock_gpu_counts;

extern mock_gpu_counts mock_gpu_work;

#endif
