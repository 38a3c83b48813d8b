/* The cpu backend beside ggml's mul_mat_id, on the same weights, inputs, routing and threads. */
#ifndef MOE_BENCH_GGML_H
#define MOE_BENCH_GGML_H

#include "moe/moe.h"

#include <stdbool.h>

enum {
    MATRICES = 3 /* gate, up and down, numbered as their roles are */
};

typedef struct shape {
    const char *name;
    uint32_t experts;
    uint32_t top_k;
    uint32_t hidden;
    uint32_t width;
} shape;

/* Every matrix is a window on one pool of random blocks. Each contestant makes its own full copy. */
typedef struct weights {
    shape shape;
    moe_format format; /* a block type, or bf16 */
    uint32_t block_cols;
    uint32_t block_bytes;
    uint64_t matrix_bytes;
    uint8_t *blocks;
} weights;

/* False if the shape's rows are not whole blocks. */
bool weights_create(shape dimensions, moe_format format, weights *pool);
const uint8_t *weights_matrix(const weights *pool, moe_role role, uint32_t expert);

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
/* In the plain buffer, whose kernels are tiled for many tokens; or in the repacking one, and then NULL without one. */
peer *peer_create(const weights *pool, uint32_t threads, bool repacked);
void peer_begin(peer *layer, uint32_t tokens);
double peer_run(peer *layer, const batch *work, float *output);
void peer_free(peer *layer);

/* These end the program on failure. */
void require(bool condition, const char *message);
void *zeroed(size_t bytes);

uint64_t next_random(void);
float random_normal(void);
double now_seconds(void);

#endif
