#include "random_model.h"

#include <fcntl.h>
#include <gguf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    POOL_VALUES = 32768, /* all weights of a type are drawn from so many */
    PIECE_BLOCKS = 16384,
    LEAST_SHARED_BYTES = 1 << 30, /* of a file that several threads write */
    TENSORS_PER_LAYER = 24,
    ADAPTER_RANK = 32
};

static const float DEVIATION = 1.0F / 16;

static uint32_t next_random(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 33);
}

/* ggml takes seconds to prepare its search of these types' code books. */
static bool has_code_book(enum ggml_type type)
{
    return strncmp(ggml_type_name(type), "iq", 2) == 0 && ggml_type_name(type)[2] < '4';
}

/* Any bytes are a block of such a type. This keeps those whose values have the size that we want. */
static void draw_blocks(enum ggml_type type, unsigned char *blocks, float *values, uint64_t *seed)
{
    const int64_t cols = ggml_blck_size(type);
    for (int64_t done = 0; done < POOL_VALUES;) {
        for (size_t i = 0; i < ggml_type_size(type); i++)
            blocks[i] = (unsigned char)next_random(seed);
        ggml_get_type_traits(type)->to_float(blocks, values, cols);
        float variance = 0;
        for (int64_t i = 0; i < cols; i++)
            variance += values[i] * values[i] / (float)cols;
        if (variance > 0.5F * DEVIATION * DEVIATION && variance < 2 * DEVIATION * DEVIATION) {
            blocks += ggml_type_size(type);
            done += cols;
        }
    }
}

static const char *pool_of(enum ggml_type type)
{
    static char pools[GGML_TYPE_COUNT][POOL_VALUES * sizeof(float)];
    static bool is_made[GGML_TYPE_COUNT];
    static float values[POOL_VALUES];
    if (!is_made[type]) {
        uint64_t seed = 1;
        for (size_t i = 0; i < POOL_VALUES; i++) {
            float sum = 0; /* of three uniform values, which has a deviation of 1 */
            for (int term = 0; term < 3; term++)
                sum += (float)next_random(&seed) * 0x1p-30F - 1;
            values[i] = sum * DEVIATION;
        }
        if (has_code_book(type))
            draw_blocks(type, (unsigned char *)pools[type], values, &seed);
        else
            ggml_quantize_chunk(type, values, pools[type], 0, 1, POOL_VALUES, NULL);
        is_made[type] = true;
    }
    return pools[type];
}

void random_weights(enum ggml_type type, void *data, size_t bytes, uint64_t *seed)
{
    const char *pool = pool_of(type);
    const size_t block = ggml_type_size(type), blocks = POOL_VALUES / (size_t)ggml_blck_size(type);
    for (size_t at = 0; at < bytes; at += block)
        memcpy((char *)data + at, pool + next_random(seed) % blocks * block, block);
}

typedef struct writer {
    struct gguf_context *file;
    struct ggml_context *tensors;
    const char *architecture;
} writer;

static writer begin(const model_shape *shape)
{
    const struct ggml_init_params params = {
        .mem_size = (shape->layers + 1) * TENSORS_PER_LAYER * ggml_tensor_overhead(), .no_alloc = true};
    const writer w = {gguf_init_empty(), ggml_init(params), shape->is_gpt_oss ? "gpt-oss" : "qwen3moe"};
    gguf_set_val_str(w.file, "general.architecture", w.architecture);
    return w;
}

static void set(const writer *w, const char *name, uint32_t value)
{
    char key[96];
    (void)snprintf(key, sizeof key, "%s.%s", w->architecture, name);
    gguf_set_val_u32(w->file, key, value);
}

/* A negative layer is none. */
static void add(const writer *w, int layer, const char *name, enum ggml_type type, int64_t cols, int64_t rows,
                int64_t experts)
{
    struct ggml_tensor *tensor = ggml_new_tensor_3d(w->tensors, type, cols, rows, experts);
    pool_of(type); /* while there is one thread */
    gguf_add_tensor(w->file,
                    layer < 0 ? ggml_set_name(tensor, name) : ggml_format_name(tensor, "blk.%d.%s", layer, name));
}

static bool write_tensor(int file, off_t offset, const struct ggml_tensor *tensor, uint64_t seed)
{
    const size_t most = PIECE_BLOCKS * ggml_type_size(tensor->type);
    const bool is_factor = strstr(tensor->name, "norm") || strstr(tensor->name, ".scale");
    float *piece = malloc(most);
    bool is_written = piece != NULL;
    for (size_t left = ggml_nbytes(tensor), bytes; left && is_written; left -= bytes, offset += (off_t)bytes) {
        bytes = left < most ? left : most;
        random_weights(tensor->type, piece, bytes, &seed);
        for (size_t i = 0; is_factor && i < bytes / sizeof *piece; i++)
            piece[i] = 1 + 4 * piece[i];
        is_written = pwrite(file, piece, bytes, offset) == (ssize_t)bytes;
    }
    free(piece);
    return is_written;
}

static bool finish(const writer *w, const char *path, uint64_t expert_seed)
{
    const int file = gguf_write_to_file(w->file, path, true) ? open(path, O_WRONLY) : -1;
    const size_t start = gguf_get_meta_size(w->file);
    const int64_t count = gguf_get_n_tensors(w->file);
    const size_t bytes = gguf_get_tensor_offset(w->file, count - 1) + gguf_get_tensor_size(w->file, count - 1);
    bool is_written = file >= 0 && ftruncate(file, (off_t)GGML_PAD(start + bytes, GGUF_DEFAULT_ALIGNMENT)) == 0;
#pragma omp parallel for schedule(dynamic) reduction(&& : is_written) if (bytes > LEAST_SHARED_BYTES)
    for (int64_t i = 0; i < count; i++) {
        const struct ggml_tensor *t = ggml_get_tensor(w->tensors, gguf_get_tensor_name(w->file, i));
        const uint64_t seed = (uint64_t)i << 32 | (strstr(t->name, "exps") ? expert_seed : 0);
        is_written = is_written && write_tensor(file, (off_t)(start + gguf_get_tensor_offset(w->file, i)), t, seed);
    }
    gguf_free(w->file);
    ggml_free(w->tensors);
    return file >= 0 && close(file) == 0 && is_written;
}

static void add_layer(const writer *w, const model_shape *s, int i)
{
    const enum ggml_type f32 = GGML_TYPE_F32;
    add(w, i, "attn_norm.weight", f32, s->hidden, 1, 1);
    add(w, i, "attn_q.weight", s->dense, s->hidden, s->heads * s->head_size, 1);
    add(w, i, "attn_k.weight", s->dense, s->hidden, s->kv_heads * s->head_size, 1);
    add(w, i, "attn_v.weight", s->dense, s->hidden, s->kv_heads * s->head_size, 1);
    add(w, i, "attn_output.weight", s->dense, s->heads * s->head_size, s->hidden, 1);
    add(w, i, "ffn_gate_inp.weight", f32, s->hidden, s->experts, 1);
    add(w, i, "ffn_gate_exps.weight", s->gate_up, s->hidden, s->width, s->experts);
    add(w, i, "ffn_up_exps.weight", s->gate_up, s->hidden, s->width, s->experts);
    add(w, i, "ffn_down_exps.weight", s->down, s->width, s->hidden, s->experts);
    if (s->has_scales) {
        add(w, i, "ffn_gate_exps.scale", f32, s->experts, 1, 1);
        add(w, i, "ffn_up_exps.scale", f32, s->experts, 1, 1);
        add(w, i, "ffn_down_exps.scale", f32, s->experts, 1, 1);
    }
    if (s->is_gpt_oss) {
        add(w, i, "post_attention_norm.weight", f32, s->hidden, 1, 1);
        add(w, i, "attn_sinks.weight", f32, s->heads, 1, 1);
        add(w, i, "attn_output.bias", f32, s->hidden, 1, 1);
        add(w, i, "ffn_gate_inp.bias", f32, s->experts, 1, 1);
        add(w, i, "ffn_gate_exps.bias", f32, s->width, s->experts, 1);
        add(w, i, "ffn_up_exps.bias", f32, s->width, s->experts, 1);
        add(w, i, "ffn_down_exps.bias", f32, s->hidden, s->experts, 1);
    } else {
        add(w, i, "ffn_norm.weight", f32, s->hidden, 1, 1);
        add(w, i, "attn_q_norm.weight", f32, s->head_size, 1, 1);
        add(w, i, "attn_k_norm.weight", f32, s->head_size, 1, 1);
    }
}

bool write_model(const char *path, const model_shape *s)
{
    const writer w = begin(s);
    gguf_set_val_str(w.file, "tokenizer.ggml.model", "none");
    gguf_set_val_f32(w.file,
                     s->is_gpt_oss ? "gpt-oss.attention.layer_norm_rms_epsilon"
                                   : "qwen3moe.attention.layer_norm_rms_epsilon",
                     1e-6F);
    set(&w, "vocab_size", s->vocabulary);
    set(&w, "context_length", 32768);
    set(&w, "block_count", s->layers);
    set(&w, "embedding_length", s->hidden);
    set(&w, "attention.head_count", s->heads);
    set(&w, "attention.head_count_kv", s->kv_heads);
    set(&w, "attention.key_length", s->head_size);
    set(&w, "attention.value_length", s->head_size);
    set(&w, "expert_count", s->experts);
    set(&w, "expert_used_count", s->top_k);
    set(&w, "expert_feed_forward_length", s->width);
    if (s->is_gpt_oss)
        set(&w, "attention.sliding_window", 128);
    add(&w, -1, "token_embd.weight", s->dense, s->hidden, s->vocabulary, 1);
    add(&w, -1, "output_norm.weight", GGML_TYPE_F32, s->hidden, 1, 1);
    add(&w, -1, "output.weight", s->dense, s->hidden, s->vocabulary, 1);
    for (int i = 0; i < (int)s->layers; i++)
        add_layer(&w, s, i);
    return finish(&w, path, s->expert_seed);
}

bool write_adapter(const char *path, const model_shape *s)
{
    const writer w = begin(s);
    gguf_set_val_str(w.file, "general.type", "adapter");
    gguf_set_val_str(w.file, "adapter.type", "lora");
    add(&w, 0, "ffn_up_exps.weight.lora_a", GGML_TYPE_F32, s->hidden, ADAPTER_RANK, s->experts);
    add(&w, 0, "ffn_up_exps.weight.lora_b", GGML_TYPE_F32, ADAPTER_RANK, s->width, s->experts);
    return finish(&w, path, 7);
}
