/* ggml's side: the graph that llama.cpp builds for routed experts, on weights in one of its buffers. */
#include "bench.h"
#include "cpu/memory.h"

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <stdlib.h>

struct peer {
    shape shape;
    ggml_backend_t backend;
    struct ggml_context *weights_context;
    ggml_backend_buffer_t weights_buffer;
    struct ggml_tensor *matrices[MATRICES];
    struct ggml_context *graph_context;
    ggml_gallocr_t allocator;
    struct ggml_cgraph *graph;
    struct ggml_tensor *input, *ids, *routing_weights, *output;
};

static struct ggml_context *new_context(void)
{
    return ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
}

static void load_weights(peer *layer, const weights *pool, bool repacked)
{
    /* llama.cpp does not ask for them, but we do, and the comparison is of kernels. */
    cpu_ask_for_huge_pages(ggml_backend_buffer_get_base(layer->weights_buffer),
                           ggml_backend_buffer_get_size(layer->weights_buffer));
    const size_t bytes = pool->matrix_bytes * pool->shape.experts;
    uint8_t *stack = repacked ? zeroed(bytes) : NULL; /* it repacks only whole tensors */
    if (stack)
        cpu_ask_for_huge_pages(stack, bytes);
    for (moe_role role = 0; role < (moe_role)MATRICES; role++) {
        uint8_t *to = stack ? stack : layer->matrices[role]->data;
        for (uint32_t expert = 0; expert < pool->shape.experts; expert++)
            memcpy(to + expert * pool->matrix_bytes, weights_matrix(pool, role, expert), pool->matrix_bytes);
        if (stack)
            ggml_backend_tensor_set(layer->matrices[role], stack, 0, bytes);
    }
    free(stack);
}

/* True if ggml can run mul_mat_id on weights in this kind of buffer. */
static bool place_weights(peer *layer, enum ggml_type type, ggml_backend_buffer_type_t buffer_type)
{
    const shape *s = &layer->shape;
    struct ggml_context *context = new_context();
    layer->matrices[MOE_ROLE_GATE] = ggml_new_tensor_3d(context, type, s->hidden, s->width, s->experts);
    layer->matrices[MOE_ROLE_UP] = ggml_new_tensor_3d(context, type, s->hidden, s->width, s->experts);
    layer->matrices[MOE_ROLE_DOWN] = ggml_new_tensor_3d(context, type, s->width, s->hidden, s->experts);
    layer->weights_context = context;
    layer->weights_buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type);
    require(layer->weights_buffer, "ggml could not allocate its weights");

    struct ggml_tensor *product = ggml_mul_mat_id(context, layer->matrices[MOE_ROLE_UP],
                                                  ggml_new_tensor_3d(context, GGML_TYPE_F32, s->hidden, 1, 1),
                                                  ggml_new_tensor_2d(context, GGML_TYPE_I32, s->top_k, 1));
    if (ggml_backend_supports_op(layer->backend, product))
        return true;
    ggml_backend_buffer_free(layer->weights_buffer);
    ggml_free(context);
    return false;
}

static void log_errors(enum ggml_log_level level, const char *text, void *context)
{
    (void)context;
    require(level != GGML_LOG_LEVEL_ERROR, text);
}

peer *peer_create(const weights *pool, uint32_t threads, bool repacked)
{
    ggml_log_set(log_errors, NULL);
    peer *layer = zeroed(sizeof *layer);
    layer->shape = pool->shape;
    layer->backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(layer->backend, (int)threads);

    const moe_dtype element = pool->format.element;
    const enum ggml_type type = element == MOE_BF16 ? GGML_TYPE_BF16 : (enum ggml_type)(element - MOE_BLOCK_BASE);
    /* As in llama.cpp, the first of the repacking buffers that takes the op wins. */
    const ggml_backend_dev_get_extra_bufts_t list_extras =
        (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(),
                                                                              "ggml_backend_dev_get_extra_bufts");
    const ggml_backend_buffer_type_t *extra = list_extras(ggml_backend_get_device(layer->backend));
    while (repacked && *extra && !place_weights(layer, type, *extra))
        extra++;
    if (repacked && !*extra) {
        ggml_backend_free(layer->backend);
        free(layer);
        return NULL;
    }
    require(repacked || place_weights(layer, type, ggml_backend_cpu_buffer_type()), "ggml cannot run this type");
    load_weights(layer, pool, repacked);
    return layer;
}

static struct ggml_tensor *as_input(struct ggml_tensor *tensor)
{
    ggml_set_input(tensor);
    return tensor;
}

void peer_begin(peer *layer, uint32_t tokens)
{
    const shape *s = &layer->shape;
    ggml_gallocr_free(layer->allocator);
    ggml_free(layer->graph_context);
    struct ggml_context *c = layer->graph_context = new_context();
    layer->input = as_input(ggml_new_tensor_3d(c, GGML_TYPE_F32, s->hidden, 1, tokens));
    layer->ids = as_input(ggml_new_tensor_2d(c, GGML_TYPE_I32, s->top_k, tokens));
    layer->routing_weights = as_input(ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, s->top_k, tokens));

    struct ggml_tensor *gate = ggml_mul_mat_id(c, layer->matrices[MOE_ROLE_GATE], layer->input, layer->ids);
    struct ggml_tensor *up = ggml_mul_mat_id(c, layer->matrices[MOE_ROLE_UP], layer->input, layer->ids);
    struct ggml_tensor *down =
        ggml_mul_mat_id(c, layer->matrices[MOE_ROLE_DOWN], ggml_swiglu_split(c, gate, up), layer->ids);
    struct ggml_tensor *weighted = ggml_mul(c, down, layer->routing_weights);
    for (uint32_t k = 0; k < s->top_k; k++) {
        struct ggml_tensor *part = ggml_view_2d(c, weighted, s->hidden, tokens, weighted->nb[2], k * weighted->nb[1]);
        layer->output = k ? ggml_add(c, layer->output, part) : part;
    }
    ggml_set_output(layer->output);

    layer->graph = ggml_new_graph(c);
    ggml_build_forward_expand(layer->graph, layer->output);
    layer->allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
    require(ggml_gallocr_alloc_graph(layer->allocator, layer->graph), "ggml could not allocate its graph");
}

double peer_run(peer *layer, const batch *work, float *output)
{
    ggml_backend_tensor_set(layer->input, work->input, 0, ggml_nbytes(layer->input));
    ggml_backend_tensor_set(layer->ids, work->ids, 0, ggml_nbytes(layer->ids));
    ggml_backend_tensor_set(layer->routing_weights, work->routing_weights, 0, ggml_nbytes(layer->routing_weights));
    const double start = now_seconds();
    require(ggml_backend_graph_compute(layer->backend, layer->graph) == GGML_STATUS_SUCCESS, "ggml's graph failed");
    const double seconds = now_seconds() - start;
    ggml_backend_tensor_get(layer->output, output, 0, ggml_nbytes(layer->output));
    return seconds;
}

void peer_free(peer *layer)
{
    if (!layer)
        return;
    ggml_gallocr_free(layer->allocator);
    ggml_free(layer->graph_context);
    ggml_backend_buffer_free(layer->weights_buffer);
    ggml_free(layer->weights_context);
    ggml_backend_free(layer->backend);
    free(layer);
}
