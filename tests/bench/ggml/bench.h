/* The cpu backend beside ggml's mul_mat_id, on the same weights, inputs, routing and threads. */
#ifndef MOE_BENCH_GGML_H
#define MOE_BENCH_GGML_H

#include "moe/moe.h"

#include <stdbool.h>

enum {
    BLOCK_COLS = 32,
    MATRICES = 3 /* gate, up and down, numbered as their roles are */
};

typedef struct shape {
    const char *name;
    uint32_t experts;
    uint32_t top_k;
    uint32_t hidden;
    uint32_t width;
} shape;

/* One of ggml's types. Each has a scale for every 32 columns. */
typedef struct block_format {
    const char *name;
    moe_dtype element;
    moe_dtype scale_type;
} block_format;

/* Every matrix is a window on one pool of random blocks. Each contestant makes its own full copy. */
typedef struct weights {
    shape shape;
    block_format format;
    uint32_t code_bytes; /* these two are of one block */
    uint32_t scale_bytes;
    uint64_t matrix_blocks;
    uint8_t *codes;
    uint8_t *scales;
} weights;

weights weights_create(shape dimensions, block_format format);
void weights_free(weights *pool);
uint64_t weights_first_block(moe_role role, uint32_t expert);
uint64_t weights_expert_bytes(const weights *pool);

typedef struct batch {
    uint32_t tokens;
    float *input;
    int32_t *ids;
    float *routing_weights;
} batch;

/* `begin` does all that need not be repeated for a batch of the same size. `run` returns the seconds that it took. */
typedef struct ours ours;
ours *ours_create(moe_device *device, weights *pool, bool int8_inputs);
void ours_begin(ours *layer, uint32_t tokens);
double ours_run(ours *layer, const batch *work, float *output);
double ours_prepare_seconds(const ours *layer);
double ours_resident_ratio(const ours *layer);
void ours_free(ours *layer);

typedef struct peer peer;
peer *peer_create(const weights *pool, uint32_t threads);
void peer_begin(peer *layer, uint32_t tokens);
double peer_run(peer *layer, const batch *work, float *output);
const char *peer_buffer_name(const peer *layer);
void peer_free(peer *layer);

/* These end the program on failure. */
void require(bool condition, const char *message);
void *zeroed(size_t bytes);

uint64_t next_random(void);
double now_seconds(void);

#endif
