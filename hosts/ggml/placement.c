#include "placement.h"

#include "runtime.h"

#include <stdio.h>

/* llama.cpp looks tokens up in host memory, and no GPU offers to. */
static bool is_embedding(const ggml_tensor *node)
{
    ggml_backend_buffer_t buffer = node->op == GGML_OP_GET_ROWS ? node->src[0]->buffer : NULL;
    return buffer && buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && ggml_backend_buffer_is_host(buffer);
}

/* The scheduler asks who supports a node with weights. If that is the CPU alone and it may offload, it at once asks
 * again, and offers the node to whoever now says yes. */
bool placement_hear_question(placement *p, const ggml_tensor *node)
{
    const bool is_repeated = node == p->last_asked;
    p->last_asked = node;
    p->has_new_graph = true;
    if (p->offloads || !runtime_get()->may_use_gpu || !is_embedding(node))
        return false;
    p->knows_offloading = true;
    return is_repeated;
}

void placement_hear_offer(placement *p)
{
    p->offloads = true;
}

/* The GPU that holds the tensor or that the scheduler has made it for, or NULL. Its copies are named "DEVICE#NAME#N".
 */
static ggml_backend_dev_t gpu_of(const ggml_tensor *tensor)
{
    ggml_backend_dev_t device = NULL;
    const char *mark = strchr(tensor->name, '#');
    if (tensor->buffer && !ggml_backend_buffer_is_host(tensor->buffer)) {
        device = ggml_backend_buft_get_device(tensor->buffer->buft);
    } else if (mark) {
        char name[GGML_MAX_NAME];
        (void)snprintf(name, sizeof name, "%.*s", (int)(mark - tensor->name), tensor->name);
        device = ggml_backend_dev_by_name(name);
    }
    const enum ggml_backend_dev_type type = device ? ggml_backend_dev_type(device) : GGML_BACKEND_DEVICE_TYPE_CPU;
    return type == GGML_BACKEND_DEVICE_TYPE_CPU || type == GGML_BACKEND_DEVICE_TYPE_ACCEL ? NULL : device;
}

/* ggml offloads to the first of a context's GPUs, which has the first layers. A split shares its hash set with the
 * whole graph, whose nodes lie in memory in the order that they were made in. */
static ggml_backend_dev_t find_first_gpu(const ggml_cgraph *graph)
{
    const struct ggml_hash_set *nodes = &graph->visited_hash_set;
    ggml_backend_dev_t first = NULL;
    uintptr_t first_place = UINTPTR_MAX;
    for (size_t i = 0; i < nodes->size; i++) {
        const ggml_tensor *node = ggml_bitset_get(nodes->used, i) ? nodes->keys[i] : NULL;
        for (int s = 0; node && (uintptr_t)node < first_place && s < GGML_MAX_SRC; s++) {
            ggml_backend_dev_t gpu = node->src[s] ? gpu_of(node->src[s]) : NULL;
            if (gpu) {
                first = gpu;
                first_place = (uintptr_t)node;
            }
        }
    }
    return first;
}

static void refuse(placement *p, const char *reason)
{
    LOG_WARNING("leaves all experts to ggml: %s\n", reason);
    p->is_refused = true;
}

void placement_see_graph(placement *p, const ggml_cgraph *graph)
{
    const runtime *r = runtime_get();
    const bool is_news = p->has_new_graph && r->may_use_gpu && !p->their_gpu;
    p->has_new_graph = false;
    if (!is_news || !(p->their_gpu = r->named_gpu ? r->named_gpu : find_first_gpu(graph)))
        return;
    const char *name = ggml_backend_dev_name(p->their_gpu);
    moe_error error;
    if (p->offloads || r->named_gpu || r->keeps_experts_on_gpu) {
        p->uses_gpu = runtime_open_gpu(p->their_gpu, &error) == MOE_OK;
        if (!p->uses_gpu)
            refuse(p, error.message);
    } else if (p->knows_offloading) {
        LOG_INFO("keeps the experts off %s, since ggml offloads no ops to it\n", name);
    } else {
        (void)snprintf(error.message, sizeof error.message,
                       "the graph does not show whether ggml offloads ops to %s; set MOE_GGML_DEVICE to %s or to cpu",
                       name, name);
        refuse(p, error.message);
    }
}

void placement_settle(placement *p)
{
    if (!p->is_refused && !p->uses_gpu && runtime_get()->keeps_experts_on_gpu)
        refuse(p, "MOE_EXPERT_CACHE is set, but the model uses no GPU to keep experts on; unset it");
}

bool placement_would_offload(const placement *p, const ggml_tensor *product)
{
    return p->their_gpu && p->offloads && ggml_backend_dev_offload_op(p->their_gpu, product);
}
