#include "fallback.h"

#include "pages.h"
#include "subgraph.h"
#include "weights.h"

/* A weight in one of the buffer types that ggml's CPU backend repacks into. */
typedef struct twin {
    repacked base;
    ggml_tensor tensor;
} twin;

static ggml_backend_dev_t cpu_device(void)
{
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

void *cpu_function(const char *name)
{
    return cpu_device() ? ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu_device()), name) : NULL;
}

static void free_twin(repacked *self)
{
    ggml_backend_buffer_free(((twin *)self)->tensor.buffer);
    free(self);
}

static bool serves(ggml_tensor *weights, const ggml_tensor *product)
{
    ggml_tensor trial = *product;
    trial.src[0] = weights;
    return ggml_backend_dev_supports_op(cpu_device(), &trial);
}

/* The first that takes the product, as llama.cpp chooses; or NULL. */
static ggml_backend_buffer_type_t choose_buffer_type(const ggml_tensor *product)
{
    ggml_backend_dev_get_extra_bufts_t list;
    *(void **)&list = cpu_function("ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t *type = list ? list(cpu_device()) : NULL; type && *type; type++) {
        ggml_tensor weights = *product->src[0];
        weights.buffer = ggml_backend_buft_alloc_buffer(*type, 0);
        const bool is_taken = weights.buffer && serves(&weights, product);
        ggml_backend_buffer_free(weights.buffer);
        if (is_taken)
            return *type;
    }
    return NULL;
}

static twin *make_twin(const ggml_tensor *product)
{
    const ggml_tensor *stored = product->src[0];
    ggml_backend_buffer_type_t type = choose_buffer_type(product);
    twin *t = type ? malloc(sizeof *t) : NULL;
    if (!t)
        return NULL;
    *t = (twin){.base.free = free_twin, .tensor = *stored};
    t->tensor.buffer = NULL;
    t->tensor.data = NULL;
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, stored));
    if (!buffer ||
        ggml_backend_tensor_alloc(buffer, &t->tensor, ggml_backend_buffer_get_base(buffer)) != GGML_STATUS_SUCCESS) {
        ggml_backend_buffer_free(buffer);
        free(t);
        return NULL;
    }
    ggml_backend_tensor_set(&t->tensor, stored->data, 0, ggml_nbytes(stored));
    return t;
}

/* At ggml's first product with a weight. */
static void hand_over(const fallback *f, const ggml_tensor *product, weight *w)
{
    ggml_tensor *stored = product->src[0];
    weights_lock();
    if (w->owner == OWNER_NONE) {
        w->owner = OWNER_GGML;
        /* Locked weights stay where they are, since ggml's buffer could be swapped out. */
        const bool repacks = f->repacks && weights_fit_in_memory(stored) && !pages_are_locked(stored);
        w->twin = (repacked *)(repacks ? make_twin(product) : NULL);
        w->twin_holds = w->twin != NULL;
        if (w->twin)
            weight_release(stored);
    }
    if (!atomic_exchange(&w->is_announced, true))
        LOG_INFO("ggml computes with %s%s\n", stored->name, w->twin ? ", repacked" : "");
    weights_unlock();
}

/* Computes nodes among which only the first may be a product. */
static enum ggml_status compute_piece(fallback *f, ggml_cgraph *piece)
{
    ggml_tensor *node = piece->nodes[0], *source = node->src[0];
    const bool is_product = node->op == GGML_OP_MUL_MAT_ID && !node_is_idle(node);
    weight *w = is_product ? weight_of(source) : NULL;
    f->products += is_product;
    if (w && !w->is_announced)
        hand_over(f, node, w);
    if (w && !w->is_left)
        w->is_watched = true;
    twin *t = w ? (twin *)weight_hold_twin(w) : NULL;
    if (t && !w->is_rewritten && serves(&t->tensor, node))
        node->src[0] = &t->tensor;
    const enum ggml_status status = ggml_backend_graph_compute(f->cpu, piece);
    node->src[0] = source;
    if (t)
        weight_let_go_twin(w);
    return status;
}

enum ggml_status fallback_compute(fallback *f, const ggml_cgraph *graph, int first, int end, int num_threads)
{
    while (first < end && node_is_idle(graph->nodes[first]))
        first++;
    if (first == end)
        return GGML_STATUS_SUCCESS;
    if (!f->cpu && !(f->cpu = ggml_backend_dev_init(cpu_device(), NULL)))
        return GGML_STATUS_ALLOC_FAILED;
    ggml_backend_set_n_threads_t set_threads;
    *(void **)&set_threads = cpu_function("ggml_backend_set_n_threads");
    if (set_threads)
        set_threads(f->cpu, num_threads);

    enum ggml_status status = GGML_STATUS_SUCCESS;
    while (first < end && status == GGML_STATUS_SUCCESS) {
        int next = first + 1;
        while (next < end && graph->nodes[next]->op != GGML_OP_MUL_MAT_ID)
            next++;
        ggml_cgraph piece = *graph;
        piece.nodes += first;
        piece.n_nodes = next - first;
        piece.uid = 0;
        status = compute_piece(f, &piece);
        first = next;
    }
    return status;
}

void fallback_free(fallback *f)
{
    ggml_backend_free(f->cpu);
}
