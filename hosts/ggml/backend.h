/* The ggml backend, of which each of llama.cpp's contexts has one. */
#ifndef MOE_GGML_BACKEND_H
#define MOE_GGML_BACKEND_H

#include "ggml_api.h"

/* NULL if memory ran out. */
ggml_backend_t backend_create(ggml_backend_dev_t device);

void backend_set_threads(ggml_backend_t backend, int num_threads);

#endif
