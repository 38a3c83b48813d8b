/* Usage: cuda_peer LIBGGML_CUDA TYPE:TOKENS[,TOKENS]...
 *
 * Times ggml's CUDA backend on the graph that llama.cpp builds for routed experts, in the shape qwen3-30b of `moe
 * bench` and in its way: many calls in one graph, each with its own routing, on weights that are not in the cache. It
 * needs a llama.cpp built with CUDA, so the build leaves it out:
 *
 *     cc -O2 cuda_peer.c -I$LLAMA/ggml/include -L$LLAMA/build/bin -lggml -lggml-base */
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    EXPERTS = 128,
    TOP_K = 8,
    HIDDEN = 2048,
    WIDTH = 768,
    COPIES = 4,
    MOST_CALLS = 64,
    MOST_TOKENS = 4096,
    WARM_UPS = 4, /* ggml captures a CUDA graph once it has seen the same one twice */
    ROUNDS = 5,
    REPLAYS = 4 /* in a round, so that the host's work hides behind the device's */
};

typedef struct ggml_tensor tensor;

typedef struct experts {
    tensor *gate, *up, *down;
} experts;

static ggml_backend_t backend;

static struct ggml_context *new_context(void)
{
    return ggml_init((struct ggml_init_params){.mem_size = 16 << 20, .no_alloc = true});
}

/* The values do not matter to the time. */
static void fill_weights(tensor *stack)
{
    static uint8_t bytes[2 * HIDDEN * WIDTH];
    for (size_t i = 0; i < stack->nb[2]; i++)
        bytes[i] = bytes[i] ? bytes[i] : (uint8_t)random();
    for (size_t expert = 0; expert < EXPERTS; expert++)
        ggml_backend_tensor_set_async(backend, stack, bytes, expert * stack->nb[2], stack->nb[2]);
    ggml_backend_synchronize(backend);
}

static void fill_ids(tensor *ids)
{
    static int32_t chosen[MOST_TOKENS][TOP_K];
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        bool taken[EXPERTS] = {false};
        for (int k = 0; k < TOP_K;) {
            const int32_t id = chosen[token][k] = (int32_t)(random() % EXPERTS);
            k += !taken[id];
            taken[id] = true;
        }
    }
    ggml_backend_tensor_set(ids, chosen, 0, ggml_nbytes(ids));
}

/* The order of the nodes is llama.cpp's, which the backend's fusions look for. */
static void add_call(struct ggml_context *c, struct ggml_cgraph *graph, experts w, tensor *ids)
{
    const int64_t tokens = ids->ne[1];
    tensor *input = ggml_new_tensor_3d(c, GGML_TYPE_F32, HIDDEN, 1, tokens);
    tensor *inner = ggml_swiglu_split(c, ggml_mul_mat_id(c, w.gate, input, ids), ggml_mul_mat_id(c, w.up, input, ids));
    tensor *weighted =
        ggml_mul(c, ggml_mul_mat_id(c, w.down, inner, ids), ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, TOP_K, tokens));
    tensor *parts[TOP_K];
    ggml_build_forward_expand(graph, weighted);
    for (int k = 0; k < TOP_K; k++) {
        parts[k] = ggml_view_2d(c, weighted, HIDDEN, tokens, weighted->nb[2], k * weighted->nb[1]);
        ggml_build_forward_expand(graph, parts[k]);
    }
    for (int k = 1; k < TOP_K; k++) {
        parts[k] = ggml_add(c, parts[k - 1], parts[k]);
        ggml_build_forward_expand(graph, parts[k]);
    }
}

/* The fastest round. */
static double microseconds(const experts *copies, int tokens)
{
    const int calls = tokens >= MOST_TOKENS ? 2 : tokens >= 256 ? 4 : tokens >= 16 ? 16 : MOST_CALLS;
    struct ggml_context *c = new_context();
    struct ggml_cgraph *graph = ggml_new_graph(c);
    tensor *ids[MOST_CALLS];
    for (int i = 0; i < calls; i++) {
        ids[i] = ggml_new_tensor_2d(c, GGML_TYPE_I32, TOP_K, tokens);
        add_call(c, graph, copies[i % COPIES], ids[i]);
    }
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(c, backend);
    ggml_backend_buffer_clear(buffer, 0);
    for (int i = 0; i < calls; i++)
        fill_ids(ids[i]);
    for (int i = 0; i < WARM_UPS; i++)
        GGML_ASSERT(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    int64_t least = INT64_MAX;
    for (int round = 0; round < ROUNDS; round++) {
        const int64_t start = ggml_time_us();
        for (int i = 0; i < REPLAYS; i++)
            GGML_ASSERT(ggml_backend_graph_compute_async(backend, graph) == GGML_STATUS_SUCCESS);
        ggml_backend_synchronize(backend);
        const int64_t taken = ggml_time_us() - start;
        least = taken < least ? taken : least;
    }
    ggml_backend_buffer_free(buffer);
    ggml_free(c);
    return (double)least / (REPLAYS * calls);
}

static void time_type(char *argument)
{
    const char *name = strtok(argument, ":");
    enum ggml_type type = 0;
    while (type < GGML_TYPE_COUNT && strcasecmp(ggml_type_name(type) ? ggml_type_name(type) : "", name) != 0)
        type++;
    GGML_ASSERT(type < GGML_TYPE_COUNT && ggml_is_quantized(type));
    struct ggml_context *c = new_context();
    experts copies[COPIES];
    for (int i = 0; i < COPIES; i++)
        copies[i] = (experts){ggml_new_tensor_3d(c, type, HIDDEN, WIDTH, EXPERTS),
                              ggml_new_tensor_3d(c, type, HIDDEN, WIDTH, EXPERTS),
                              ggml_new_tensor_3d(c, type, WIDTH, HIDDEN, EXPERTS)};
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(c, backend);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    fill_weights(copies->gate);
    for (tensor *stack = copies->up; stack; stack = ggml_get_next_tensor(c, stack)) {
        tensor same_shape = *stack;
        memcpy(same_shape.ne, copies->gate->ne, sizeof stack->ne);
        memcpy(same_shape.nb, copies->gate->nb, sizeof stack->nb);
        ggml_backend_tensor_copy(copies->gate, &same_shape);
    }
    for (const char *item; (item = strtok(NULL, ","));) {
        const long tokens = strtol(item, NULL, 10);
        GGML_ASSERT(tokens >= 1 && tokens <= MOST_TOKENS);
        printf("%-8s %5ld tokens %9.1f us\n", name, tokens, microseconds(copies, (int)tokens));
        fflush(stdout);
    }
    ggml_backend_buffer_free(buffer);
    ggml_free(c);
}

int main(int argc, char **argv)
{
    ggml_time_init();
    ggml_backend_reg_t library = argc > 2 ? ggml_backend_load(argv[1]) : NULL;
    if (!library || !ggml_backend_reg_dev_count(library)) {
        fputs("Usage: cuda_peer LIBGGML_CUDA TYPE:TOKENS[,TOKENS]...; it needs a GPU\n", stderr);
        return 2;
    }
    backend = ggml_backend_dev_init(ggml_backend_reg_dev_get(library, 0), NULL);
    for (int i = 2; i < argc; i++)
        time_type(argv[i]);
    ggml_backend_free(backend);
    return 0;
}
