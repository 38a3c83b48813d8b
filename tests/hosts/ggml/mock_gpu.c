#include "mock_gpu.h"

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_GPUS = 2,
    LEAST_OFFLOADED_TOKENS = 32 /* as for CUDA */
};

typedef struct mock_gpu {
    const char *name;
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type memory;
} mock_gpu;

mock_gpu_counts mock_gpu_work;
static mock_gpu gpus[MOST_GPUS];
static struct ggml_backend_buffer_type pinned;

static const char *get_name(ggml_backend_dev_t device)
{
    return ((mock_gpu *)device->context)->name;
}

/* ---- Memory ---- */

static const char *get_memory_name(ggml_backend_buffer_type_t type)
{
    return type == &pinned ? "pinned" : get_name(type->device);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes)
{
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes);
    if (buffer)
        buffer->buft = type;
    mock_gpu_work.pinned_buffers += type == &pinned;
    return buffer;
}

static bool is_host(ggml_backend_buffer_type_t type)
{
    return type == &pinned;
}

static struct ggml_backend_buffer_type describe_memory(ggml_backend_dev_t device)
{
    return (struct ggml_backend_buffer_type){
        .iface = {.get_name = get_memory_name,
                  .alloc_buffer = allocate,
                  .get_alignment = ggml_backend_cpu_buffer_type()->iface.get_alignment,
                  .is_host = is_host},
        .device = device};
}

/* ---- The backend ---- */

static const char *get_backend_name(ggml_backend_t backend)
{
    return get_name(backend->device);
}

static void free_backend(ggml_backend_t backend)
{
    ggml_backend_free(backend->context);
    free(backend);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph)
{
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor *node = ggml_graph_node(graph, i);
        mock_gpu_work.products += node->op == GGML_OP_MUL_MAT_ID && !strstr(node->src[0]->name, "lora");
    }
    return ggml_backend_graph_compute(backend->context, graph);
}

static ggml_backend_t create_backend(ggml_backend_dev_t device, const char *parameters)
{
    (void)parameters;
    static ggml_guid guid = {1};
    ggml_backend_t backend = malloc(sizeof *backend);
    if (!backend)
        return NULL;
    *backend =
        (struct ggml_backend){.guid = &guid,
                              .iface = {.get_name = get_backend_name, .free = free_backend, .graph_compute = compute},
                              .device = device,
                              .context = ggml_backend_cpu_init()};
    ggml_backend_cpu_set_n_threads(backend->context, 1);
    return backend;
}

/* ---- The device ---- */

static void get_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes)
{
    (void)device;
    *free_bytes = *total_bytes = 1 << 30;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t device)
{
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void get_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties)
{
    *properties = (struct ggml_backend_dev_props){
        .name = get_name(device), .description = get_name(device), .type = get_type(device), .caps.mmap_support = true};
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t device)
{
    return &((mock_gpu *)device->context)->memory;
}

static ggml_backend_buffer_type_t get_host_buffer_type(ggml_backend_dev_t device)
{
    (void)device;
    return &pinned;
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *op)
{
    (void)device;
    (void)op;
    return true;
}

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type)
{
    return type == get_buffer_type(device);
}

static bool offloads(ggml_backend_dev_t device, const struct ggml_tensor *op)
{
    (void)device;
    const int64_t tokens = op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] : op->op == GGML_OP_GET_ROWS ? 0 : op->ne[1];
    return tokens >= LEAST_OFFLOADED_TOKENS;
}

static const char *get_registered_name(ggml_backend_reg_t registration)
{
    (void)registration;
    return "mock";
}

ggml_backend_dev_t mock_gpu_add(const char *name)
{
    static struct ggml_backend_reg registration = {.iface.get_name = get_registered_name};
    mock_gpu *gpu = &gpus[gpus[0].name != NULL];
    *gpu = (mock_gpu){.name = name,
                      .device = {.iface = {.get_name = get_name,
                                           .get_description = get_name,
                                           .get_memory = get_memory,
                                           .get_type = get_type,
                                           .get_props = get_properties,
                                           .init_backend = create_backend,
                                           .get_buffer_type = get_buffer_type,
                                           .get_host_buffer_type = get_host_buffer_type,
                                           .supports_op = supports_op,
                                           .supports_buft = supports_buffer_type,
                                           .offload_op = offloads},
                                 .reg = &registration,
                                 .context = gpu},
                      .memory = describe_memory(&gpu->device)};
    pinned = describe_memory(&gpus[0].device);
    ggml_backend_device_register(&gpu->device);
    return &gpu->device;
}
