/* ggml's headers, the private ones among them, as every backend of ggml's includes them. */
#ifndef MOE_GGML_API_H
#define MOE_GGML_API_H

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

/* llama.cpp's own log, which its verbosity flags govern. */
#define LOG_INFO(...) GGML_LOG_INFO("moe-runtime: " __VA_ARGS__)
#define LOG_WARNING(...) GGML_LOG_WARN("moe-runtime: " __VA_ARGS__)
#define LOG_ERROR(...) GGML_LOG_ERROR("moe-runtime: " __VA_ARGS__)

typedef struct ggml_tensor ggml_tensor;
typedef struct ggml_cgraph ggml_cgraph;

#endif
