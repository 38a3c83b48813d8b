#include "weights.h"

#include "pages.h"

#include <pthread.h>
#include <sys/mman.h>

enum {
    ALIGNMENT_BYTES = 32 /* GGUF's, and what ggml's CPU backend asks of a mapping */
};

/* Repacked weights cannot be paged back to the file. The rest is for other weights, the KV cache and the system. */
static const double MOST_SHARE_OF_MEMORY = 0.9;

typedef struct store {
    void *memory;
    bool is_allocated; /* by us, where llama.cpp does not map the model */
    model_file *files;
    weight *weights;
    uint64_t mapped_bytes;
    bool has_warned;
} store;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t mapped_bytes; /* of all stores' tensors that are not yet repacked */

void weights_lock(void)
{
    pthread_mutex_lock(&lock);
}

void weights_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static void free_repacked(repacked *copy)
{
    if (copy)
        copy->free(copy);
}

static void free_buffer(ggml_backend_buffer_t buffer)
{
    store *s = buffer->context;
    while (s->weights) {
        weight *w = s->weights;
        s->weights = w->next;
        free_repacked(w->layer);
        free_repacked(w->twin);
        free(w);
    }
    mapped_bytes -= s->mapped_bytes;
    model_files_close(s->files);
    if (s->is_allocated)
        munmap(s->memory, buffer->size);
    free(s);
}

static void *get_base(ggml_backend_buffer_t buffer)
{
    return ((store *)buffer->context)->memory;
}

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor)
{
    store *s = buffer->context;
    if (tensor->view_src)
        return GGML_STATUS_SUCCESS;
    weight *w = calloc(1, sizeof *w);
    if (!w)
        return GGML_STATUS_ALLOC_FAILED;
    w->next = s->weights;
    w->tensor = tensor;
    s->weights = w;
    if (!s->is_allocated) {
        s->mapped_bytes += ggml_nbytes(tensor);
        mapped_bytes += ggml_nbytes(tensor);
    }
    return GGML_STATUS_SUCCESS;
}

/* Not through tensor->extra, since ggml's tiled kernels pass over a tensor that has one. */
weight *weight_of(const ggml_tensor *tensor)
{
    const bool is_ours = tensor->buffer && tensor->buffer->iface.init_tensor == init_tensor;
    weight *w = is_ours ? ((store *)tensor->buffer->context)->weights : NULL;
    while (w && w->tensor != tensor)
        w = w->next;
    return w;
}

static void note_write(const ggml_tensor *tensor)
{
    weight *w = weight_of(tensor->view_src ? tensor->view_src : tensor);
    if (w && w->owner != OWNER_NONE)
        w->is_rewritten = true;
}

static void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor, const void *data, size_t offset, size_t bytes)
{
    (void)buffer;
    note_write(tensor);
    memcpy((char *)tensor->data + offset, data, bytes);
}

static void memset_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor, uint8_t value, size_t offset, size_t bytes)
{
    (void)buffer;
    note_write(tensor);
    memset((char *)tensor->data + offset, value, bytes);
}

static void get_tensor(ggml_backend_buffer_t buffer, const ggml_tensor *tensor, void *data, size_t offset, size_t bytes)
{
    (void)buffer;
    memcpy(data, (const char *)tensor->data + offset, bytes);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value)
{
    for (const weight *w = ((store *)buffer->context)->weights; w; w = w->next)
        memset_tensor(buffer, w->tensor, value, 0, ggml_nbytes(w->tensor));
}

static ggml_backend_buffer_t make_buffer(ggml_backend_buffer_type_t type, const store *contents, size_t bytes)
{
    const struct ggml_backend_buffer_i table = {.free_buffer = free_buffer,
                                                .get_base = get_base,
                                                .init_tensor = init_tensor,
                                                .memset_tensor = memset_tensor,
                                                .set_tensor = set_tensor,
                                                .get_tensor = get_tensor,
                                                .clear = clear};
    store *s = malloc(sizeof *s);
    if (!s)
        return NULL;
    *s = *contents;
    return ggml_backend_buffer_init(type, table, s, bytes);
}

ggml_backend_buffer_t weights_wrap(ggml_backend_buffer_type_t type, void *memory, size_t bytes)
{
    return make_buffer(type, &(store){.memory = memory}, bytes);
}

static ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        LOG_ERROR("out of memory for %zu bytes of experts\n", bytes);
        return NULL;
    }
    (void)madvise(memory, bytes, MADV_HUGEPAGE);
    const store contents = {.memory = memory, .is_allocated = true, .files = model_files_open()};
    ggml_backend_buffer_t buffer = make_buffer(type, &contents, bytes);
    if (!buffer) {
        model_files_close(contents.files);
        munmap(memory, bytes);
    }
    return buffer;
}

static const char *get_name(ggml_backend_buffer_type_t type)
{
    (void)type;
    return "MOE";
}

static size_t get_alignment(ggml_backend_buffer_type_t type)
{
    (void)type;
    return ALIGNMENT_BYTES;
}

static bool is_host(ggml_backend_buffer_type_t type)
{
    (void)type;
    return true;
}

const struct ggml_backend_buffer_type_i weights_buffer_type = {
    .get_name = get_name, .alloc_buffer = allocate_buffer, .get_alignment = get_alignment, .is_host = is_host};

repacked *weight_hold_twin(weight *w)
{
    uint32_t holds = w->twin_holds;
    while (holds && !atomic_compare_exchange_weak(&w->twin_holds, &holds, holds + 1))
        continue;
    return holds ? w->twin : NULL;
}

void weight_let_go_twin(weight *w)
{
    if (--w->twin_holds == 0)
        free_repacked(atomic_exchange(&w->twin, NULL));
}

void weight_forget_twin(weight *w)
{
    if (w->twin_holds)
        weight_let_go_twin(w);
}

void weight_release(ggml_tensor *tensor)
{
    store *s = tensor->buffer->context;
    weight *w = weight_of(tensor);
    if (w->is_released) {
        pages_drop_again(tensor);
        return;
    }
    w->is_released = s->is_allocated ? pages_move_to_file(s->files, tensor) : pages_drop(tensor);
    if (w->is_released && !s->is_allocated) {
        s->mapped_bytes -= ggml_nbytes(tensor);
        mapped_bytes -= ggml_nbytes(tensor);
    }
    if (!w->is_released && !s->has_warned) {
        s->has_warned = true;
        LOG_WARNING("the file that holds %s was not found, so its experts take twice their memory\n", tensor->name);
    }
}

bool weights_fit_in_memory(const ggml_tensor *one_of_them)
{
    return !mapped_bytes || pages_are_locked(one_of_them) ||
           (double)mapped_bytes <= MOST_SHARE_OF_MEMORY * (double)pages_memory_bytes();
}
