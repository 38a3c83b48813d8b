/* The device's side of an all-to-all. A token becomes one row for each rank that has one of its experts. The rows
 * that a rank sends lie in the order of their destinations, and for each in the order of the tokens. */
#ifndef MOE_NCCL_ROWS_H
#define MOE_NCCL_ROWS_H

#include "moe/device.h"
#include "moe/matrix.h"

MOE_BEGIN_DECLS

enum {
    ROWS_MAX_RANKS = 1024
};

typedef struct rows_shape {
    int32_t device;
    moe_dtype dtype;
    uint32_t hidden_size;
    uint32_t top_k;
    uint32_t num_experts;
    uint32_t tp_size;
    uint32_t ranks;
} rows_shape;

/* Rows with their routing, as a layer takes them. */
typedef struct rows_batch {
    void *values;   /* [rows][hidden] */
    int32_t *ids;   /* [rows][top_k] */
    float *weights; /* [rows][top_k] */
} rows_batch;

typedef struct rows_job {
    rows_shape shape;
    uint32_t num_tokens;
    void *stream;
    rows_batch tokens;
    rows_batch sent;  /* the results come back into sent.values */
    int32_t *places;  /* [tokens][ranks]: the token's place among the rows for that rank, or -1 */
    uint32_t *counts; /* [ranks]: the rows for each */
    void *output;
} rows_job;

MOE_INLINE uint32_t rows_value_bytes(const rows_shape *shape)
{
    return shape->hidden_size * (shape->dtype == MOE_F32 ? 4 : 2);
}

MOE_INLINE uint32_t rows_most_copies(const rows_shape *shape)
{
    const uint32_t copies = shape->top_k * shape->tp_size;
    return copies < shape->ranks ? copies : shape->ranks;
}

/* Whether a rank has one of a token's experts. As in the core, earlier ranks take the remainder. */
MOE_INLINE int rows_rank_wants(const rows_job *job, uint32_t rank, uint32_t token)
{
    const rows_shape *shape = &job->shape;
    const uint32_t ep_size = shape->ranks / shape->tp_size, ep_rank = rank / shape->tp_size;
    const uint32_t each = shape->num_experts / ep_size, extra = shape->num_experts % ep_size;
    const uint32_t first = ep_rank * each + (ep_rank < extra ? ep_rank : extra);
    int wants = 0;
    for (uint32_t pair = 0; pair < shape->top_k; pair++)
        wants |= (uint32_t)job->tokens.ids[(uint64_t)token * shape->top_k + pair] - first < each + (ep_rank < extra);
    return wants;
}

/* Lists a token's rows in `sent`, by rank, and returns their number. */
MOE_INLINE uint32_t rows_of_token(const rows_job *job, uint32_t token, uint32_t *rows)
{
    uint32_t count = 0;
    for (uint32_t rank = 0, first = 0; rank < job->shape.ranks; first += job->counts[rank++]) {
        const int32_t place = job->places[(uint64_t)token * job->shape.ranks + rank];
        if (place >= 0)
            rows[count++] = first + (uint32_t)place;
    }
    return count;
}

moe_status rows_check_device(const moe_device_info *device, moe_error *error);

/* Loads the kernels. Left to their first launch, that could wait for an exchange while it holds up the other ranks of
 * the process. */
moe_status rows_load(const rows_shape *shape, moe_error *error);

/* Fails if the stream cannot be waited for, as while it is captured. */
moe_status rows_check_stream(const rows_job *job, moe_error *error);

/* Queues the filling of `places`, `counts` and `sent`. */
moe_status rows_pack(const rows_job *job, moe_error *error);

/* Waits for the stream, and copies to host memory. */
moe_status rows_read(const rows_job *job, void *to, const void *from, uint64_t bytes, moe_error *error);

/* Queues the adding of each token's rows of sent.values to its output, in f32 and in the order of the ranks. */
moe_status rows_add(const rows_job *job, moe_error *error);

MOE_END_DECLS

#endif
