/* The process's one moe_runtime, and whether it is to take experts from this llama.cpp at all. */
#ifndef MOE_GGML_RUNTIME_H
#define MOE_GGML_RUNTIME_H

#include "ggml_api.h"
#include "moe/moe.h"

/* ggml's activations are f32, and may be too large for f16. */
#define GPU_DTYPE MOE_BF16

/* The OpenMP that ggml's CPU backend uses. All are NULL if it uses none. */
typedef struct openmp {
    int (*get_team_size)(void);
    void (*set_team_size)(int size);
    void (*parallel)(void (*task)(void *context), void *context, unsigned threads, unsigned flags);
} openmp;

typedef struct runtime {
    moe_runtime *library;
    moe_device *cpu;              /* NULL if all experts are left to ggml */
    bool may_use_gpu;             /* ggml has one, and MOE_GGML_DEVICE is not cpu */
    ggml_backend_dev_t named_gpu; /* by MOE_GGML_DEVICE; or NULL */
    char *cache_size;             /* as moe_cache_config takes it; NULL if no GPU may be used */
    bool keeps_experts_on_gpu;    /* the size is not 0 */
    openmp openmp;
    /* These two are for contexts that runtime_open_gpu has succeeded for. */
    moe_device *gpu;              /* that the experts stream through */
    ggml_backend_dev_t their_gpu; /* the same one, as ggml knows it */
} runtime;

/* The first call opens it, and it stays open. It must come after ggml's other backends are registered. It touches no
 * GPU. */
const runtime *runtime_get(void);

/* A process's experts stream through one GPU, so this fails for any but the first. */
moe_status runtime_open_gpu(ggml_backend_dev_t their_gpu, moe_error *error);

/* Memory that is pinned for that GPU. */
ggml_backend_buffer_type_t runtime_host_buffer_type(void);

/* The element of a format, or MOE_DTYPE_NONE if we have none for the type. */
moe_dtype runtime_element(enum ggml_type type);

/* A plan on a backend that is worth taking experts from ggml for. */
moe_status runtime_plan(moe_device *device, const moe_layer_config *config, moe_plan **plan, moe_error *error);

/* Whether there are such plans for experts of this type, on the CPU and, if one may be used, on a typical GPU. */
bool runtime_takes(enum ggml_type type);

#endif
