/* The entry point, and the device that llama.cpp sees. It is an accelerator, like a BLAS: llama.cpp offers it each
 * weight that stays in host memory, and the scheduler each node. */
#include "backend.h"
#include "runtime.h"
#include "subgraph.h"
#include "weights.h"

static struct ggml_backend_reg registration;
static struct ggml_backend_device device;
static struct ggml_backend_buffer_type buffer_type;

static const char *get_name(ggml_backend_dev_t self)
{
    (void)self;
    return "MOE";
}

static const char *get_description(ggml_backend_dev_t self)
{
    (void)self;
    return "moe-runtime";
}

static void get_memory(ggml_backend_dev_t self, size_t *free_bytes, size_t *total_bytes)
{
    (void)self;
    *free_bytes = *total_bytes = 0;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t self)
{
    (void)self;
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void get_properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *properties)
{
    /* One device without `async` and `events` would end pipeline parallelism between the GPUs. */
    *properties =
        (struct ggml_backend_dev_props){.name = get_name(self),
                                        .description = get_description(self),
                                        .type = get_type(self),
                                        .caps = {.async = true, .buffer_from_host_ptr = true, .events = true}};
#ifdef MOE_GGML_HAS_MMAP_SUPPORT
    properties->caps.mmap_support = true;
#endif
}

static ggml_backend_t create_backend(ggml_backend_dev_t self, const char *parameters)
{
    (void)self;
    (void)parameters;
    return backend_create(&device);
}

static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t self)
{
    return self == &device ? &buffer_type : backend_buffer_type(self);
}

static ggml_backend_buffer_t wrap_memory(ggml_backend_dev_t self, void *memory, size_t bytes, size_t largest_tensor)
{
    (void)self;
    (void)largest_tensor;
    return weights_wrap(&buffer_type, memory, bytes);
}

static bool takes_product(const ggml_tensor *product, const void *context)
{
    /* Adapters multiply by MUL_MAT_ID too, and only their names tell them from experts. */
    static const char suffix[] = "exps.weight";
    const ggml_tensor *weights = product->src[0];
    const char *name = strstr(weights->name, suffix);
    if (!weights->buffer || weights->buffer->buft != &buffer_type || !name || name[sizeof suffix - 1] != '\0' ||
        !runtime_takes(weights->type))
        return false;
    /* ggml sends large batches to its GPU only for products that no accelerator wants. Small ones still come to us,
     * and show when the graph is again one that we compute. */
    const weight *w = context && placement_would_offload(context, product) ? weight_of(weights) : NULL;
    return !w || !(w->is_left || w->is_watched);
}

static bool supports_op(ggml_backend_dev_t self, const ggml_tensor *node)
{
    placement *p = backend_placement(self);
    if (p && p->is_refused)
        return false;
    return (p && placement_hear_question(p, node)) || (subgraph_may_hold(node, takes_product, p) && runtime_get()->cpu);
}

static bool offload_op(ggml_backend_dev_t self, const ggml_tensor *node)
{
    (void)node;
    if (backend_placement(self))
        placement_hear_offer(backend_placement(self));
    return false;
}

static bool supports_buffer_type(ggml_backend_dev_t self, ggml_backend_buffer_type_t type)
{
    (void)self;
    return ggml_backend_buft_is_host(type);
}

static ggml_backend_event_t create_event(ggml_backend_dev_t self)
{
    (void)self;
    static struct ggml_backend_event complete = {.device = &device};
    return &complete;
}

static void pass_event(ggml_backend_dev_t self, ggml_backend_event_t event)
{
    (void)self;
    (void)event;
}

/* ---- The registration ---- */

static const char *get_registered_name(ggml_backend_reg_t self)
{
    (void)self;
    return get_name(&device);
}

static size_t count_devices(ggml_backend_reg_t self)
{
    (void)self;
    return 1;
}

static ggml_backend_dev_t get_device(ggml_backend_reg_t self, size_t index)
{
    (void)self;
    return index == 0 ? &device : NULL;
}

static void *get_function(ggml_backend_reg_t self, const char *name)
{
    (void)self;
    const ggml_backend_set_n_threads_t set_threads = backend_set_threads;
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? *(void *const *)&set_threads : NULL;
}

/* ggml renumbers its ops without changing the version of its interface. */
static bool is_the_ggml_of_our_headers(void)
{
#define OP(name)                                                                                                       \
    {                                                                                                                  \
        GGML_OP_##name, #name                                                                                          \
    }
    static const struct {
        enum ggml_op op;
        const char *name;
    } ops[] = {OP(ADD),     OP(ADD_ID), OP(MUL),     OP(SQR),       OP(REPEAT),   OP(MUL_MAT_ID), OP(SCALE), OP(CONT),
               OP(RESHAPE), OP(VIEW),   OP(PERMUTE), OP(TRANSPOSE), OP(GET_ROWS), OP(CLAMP),      OP(UNARY), OP(GLU)};
#undef OP
    /* From the lowest up, so that a ggml with fewer ops differs before we ask past the end of its table. */
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
        if (strcmp(ggml_op_name(ops[i].op), ops[i].name) != 0)
            return false;
    }
    return true;
}

MOE_API ggml_backend_reg_t ggml_backend_init(void);

ggml_backend_reg_t ggml_backend_init(void)
{
    if (!is_the_ggml_of_our_headers()) {
        LOG_ERROR("libggml-moe.so was built for another ggml than this one, %s (%s); build it with "
                  "-DMOE_GGML=PATH/llama.cpp/ggml\n",
                  ggml_version(), ggml_commit());
        return NULL;
    }
    registration = (struct ggml_backend_reg){.api_version = GGML_BACKEND_API_VERSION,
                                             .iface = {.get_name = get_registered_name,
                                                       .get_device_count = count_devices,
                                                       .get_device = get_device,
                                                       .get_proc_address = get_function}};
    device = (struct ggml_backend_device){.iface = {.get_name = get_name,
                                                    .get_description = get_description,
                                                    .get_memory = get_memory,
                                                    .get_type = get_type,
                                                    .get_props = get_properties,
                                                    .init_backend = create_backend,
                                                    .get_buffer_type = get_buffer_type,
                                                    .buffer_from_host_ptr = wrap_memory,
                                                    .supports_op = supports_op,
                                                    .supports_buft = supports_buffer_type,
                                                    .offload_op = offload_op,
                                                    .event_new = create_event,
                                                    .event_free = pass_event,
                                                    .event_synchronize = pass_event},
                                          .reg = &registration};
    buffer_type = (struct ggml_backend_buffer_type){.iface = weights_buffer_type, .device = &device};
    return &registration;
}
