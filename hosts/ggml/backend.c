#include "backend.h"

#include "fallback.h"
#include "run.h"
#include "runtime.h"

#include <inttypes.h>

typedef struct context {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type results;
    placement placement;
    runner runner;
    fallback fallback;
    backlog backlog;
    bool has_warned;
    uint64_t subgraphs; /* computed so far */
} context;

static const char *get_name(ggml_backend_t backend)
{
    return ggml_backend_dev_name(backend->device);
}

static void free_backend(ggml_backend_t backend)
{
    context *c = backend->context;
    if (c->subgraphs || c->fallback.products)
        LOG_INFO("computed %" PRIu64 " expert subgraphs, and left %" PRIu64 " products to ggml\n", c->subgraphs,
                 c->fallback.products);
    if (c->runner.gpu_runs)
        LOG_INFO("used the GPU for %" PRIu64 " of them\n", c->runner.gpu_runs);
    runner_free(&c->runner);
    fallback_free(&c->fallback);
    backlog_clear(&c->backlog);
    free(c);
    free(backend);
}

/* With a GPU, ggml must know while it still reserves memory, since it needs room there for a copy of the weights. */
static void leave_early(context *c, const ggml_tensor *weights)
{
    weight *w = weight_of(weights);
    if (!w)
        return;
    if (!c->has_warned)
        LOG_WARNING("leaves %s and any like it to ggml: the graph uses it in a way that we do not compute\n",
                    weights->name);
    c->has_warned = true;
    w->is_left = true;
}

/* The scheduler shows each of our splits before any is computed. The graph is not changed. */
static void preview(ggml_backend_t backend, ggml_cgraph *graph)
{
    context *c = backend->context;
    placement_see_graph(&c->placement, graph);
    for (int i = 0; i < graph->n_nodes && !c->placement.is_refused; i++) {
        const ggml_tensor *node = graph->nodes[i];
        expert_subgraph subgraph;
        if (subgraph_match(graph, i, &subgraph)) {
            layer_expect(&subgraph.recipe, &c->backlog);
            i = subgraph.end - 1;
        } else if (node->op == GGML_OP_MUL_MAT_ID && !node_is_idle(node)) {
            backlog_remove(&c->backlog, node->src[0]);
            leave_early(c, node->src[0]);
        }
    }
}

#ifdef MOE_GGML_HAS_OPTIMIZE_PARAMS
static void optimize(ggml_backend_t backend, ggml_cgraph *graph, struct ggml_backend_graph_optimize_params *params)
{
    (void)params;
    preview(backend, graph);
}
#else
#define optimize preview
#endif

/* Another context of the model may have put the layer on a GPU that this one is not to use. */
static moe_status run_layer(context *c, const layer *l, const expert_subgraph *subgraph, moe_error *error)
{
    if (!l->on_gpu || c->placement.uses_gpu)
        return runner_run(&c->runner, l, subgraph, error);
    return runner_run(&c->runner, &(layer){.recipe = l->recipe, .on_cpu = l->on_cpu}, subgraph, error);
}

static enum ggml_status compute(ggml_backend_t backend, ggml_cgraph *graph)
{
    context *c = backend->context;
    placement_settle(&c->placement);
    c->fallback.repacks = !c->placement.their_gpu;
    int done = 0;
    for (int i = 0; i < graph->n_nodes && !c->placement.is_refused; i++) {
        expert_subgraph subgraph;
        const layer *l = NULL;
        if (i >= done && !node_is_idle(graph->nodes[i]) && subgraph_match(graph, i, &subgraph) &&
            !node_is_idle(subgraph.output))
            l = layer_for(&subgraph.recipe, &c->backlog, c->placement.uses_gpu);
        if (!l)
            continue;
        const enum ggml_status status = fallback_compute(&c->fallback, graph, done, i, c->runner.num_threads);
        if (status != GGML_STATUS_SUCCESS)
            return status;
        moe_error error;
        const moe_status result = run_layer(c, l, &subgraph, &error);
        if (result != MOE_OK) {
            LOG_ERROR("%s: %s\n", subgraph.output->name, error.message);
            return result == MOE_ERROR_MEMORY ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
        }
        c->subgraphs++;
        done = subgraph.end;
    }
    return fallback_compute(&c->fallback, graph, done, graph->n_nodes, c->runner.num_threads);
}

/* Work is complete when `compute` returns. */
static void pass_event(ggml_backend_t backend, ggml_backend_event_t event)
{
    (void)backend;
    (void)event;
}

/* ---- Results, where ggml has a GPU. Pinning starts one, so it waits for a graph to show that the context uses it.
 * ---- */

static const char *get_results_name(ggml_backend_buffer_type_t type)
{
    return ggml_backend_dev_name(type->device);
}

static ggml_backend_buffer_t allocate_results(ggml_backend_buffer_type_t type, size_t bytes)
{
    ggml_backend_dev_t gpu = ((context *)type->context)->placement.their_gpu;
    ggml_backend_buffer_type_t pinned = gpu ? ggml_backend_dev_host_buffer_type(gpu) : NULL;
    return ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), bytes);
}

/* Without a GPU it is the CPU backend's, and the two share one buffer. */
ggml_backend_buffer_type_t backend_buffer_type(ggml_backend_dev_t device)
{
    return runtime_get()->may_use_gpu ? &((context *)device->context)->results : ggml_backend_cpu_buffer_type();
}

/* ---- The backend's life ---- */

placement *backend_placement(ggml_backend_dev_t device)
{
    return device->context ? &((context *)device->context)->placement : NULL;
}

ggml_backend_t backend_create(ggml_backend_dev_t listed)
{
    static ggml_guid guid = {0x6d, 0x6f, 0x65, 0x9c, 0x41, 0xd7, 0x4b, 0x0e,
                             0xa3, 0x58, 0x17, 0xf2, 0xc6, 0x8d, 0x35, 0xb9};
    const struct ggml_backend_i table = {.get_name = get_name,
                                         .free = free_backend,
                                         .graph_compute = compute,
                                         .graph_optimize = optimize,
                                         .event_record = pass_event,
                                         .event_wait = pass_event};
    ggml_backend_t backend = malloc(sizeof *backend);
    context *c = malloc(sizeof *c);
    if (!backend || !c) {
        free(backend);
        free(c);
        return NULL;
    }
    *c = (context){.device = *listed,
                   .results = {.iface = weights_buffer_type, .device = listed, .context = c},
                   .runner.num_threads = GGML_DEFAULT_N_THREADS};
    c->device.context = c;
    c->results.iface.get_name = get_results_name;
    c->results.iface.alloc_buffer = allocate_results;
    c->results.iface.get_alignment = ggml_backend_cpu_buffer_type()->iface.get_alignment;
    *backend = (struct ggml_backend){.guid = &guid, .iface = table, .device = &c->device, .context = c};
    return backend;
}

void backend_set_threads(ggml_backend_t backend, int num_threads)
{
    ((context *)backend->context)->runner.num_threads = num_threads > 0 ? num_threads : GGML_DEFAULT_N_THREADS;
}
