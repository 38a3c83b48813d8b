/* The reference backend: the definition of a right answer. It accepts every valid config, computes in double, and
 * rounds once, at the output. Each sum has a fixed order, so a token's result never depends on its batch. */
#ifndef REFERENCE_H
#define REFERENCE_H

#include "base/numeric.h"
#include "moe/plugin.h"

extern const moe_host *reference_host;

/* Vectors go through a matrix this many at a time, so that a weight is decoded once for all of them. */
#define LANES 16

/* One element of each of those vectors. */
typedef double lanes[LANES];

/* A matrix in canonical form, as read_band gives it. */
typedef struct matrix {
    const moe_format *format;
    uint32_t rows;
    uint32_t cols;
    float global_scale;
    float input_scale;
    const float *bias; /* NULL means 0 */
    const float *scales;
    const int32_t *order; /* NULL in plain order */
    const uint8_t *zeros;
    const uint8_t *codes;
} matrix;

/* One role's matrices, each in its expert's slot. */
typedef struct matrix_slots {
    moe_role role;
    const moe_format *format; /* NULL for the route op's, which are decoded to f32 */
    uint32_t rows;            /* 0 if the op has no such matrix */
    uint32_t cols;
    void *arrays[MOE_PACKER_ARRAYS];
} matrix_slots;

enum {
    OP_MATRICES = 7 /* the most that an op has */
};

typedef struct reference_op {
    const moe_op_config *config;
    matrix_slots matrices[OP_MATRICES];
    const int32_t *expert_map;
} reference_op;

/* `slots` must live as long as the op. */
moe_packer matrix_packer(const matrix_slots *slots);

matrix matrix_in_slot(const matrix_slots *slots, uint32_t expert);

/* outputs[row][lane] = bias[row] + the sum over columns of m[row][col] * inputs[col][lane], for `count` lanes. */
void matrix_multiply(const matrix *m, const double *inputs, uint32_t count, double *outputs, uint32_t threads);

/* If the op needs it, replaces `count` lanes of a matrix's inputs with the values that its format leaves of them. */
void quantize_inputs(const moe_op_config *config, const matrix *m, lanes *inputs, uint32_t count);

/* Fills a lane with the values of a token that the host has quantized. */
void decode_input(const moe_op_args *args, const matrix *m, uint32_t token, lanes *inputs, uint32_t lane);

/* A sum of gate or up, without its bias, as the rule for quantized inputs leaves it. `input_scale` is the global one.
 */
double round_sum(const moe_op_config *config, const matrix *m, double input_scale, double sum);

/* Refuses a format whose inputs the op needs quantized in a way that is not defined. */
const char *probe_inputs(const moe_op_config *config, const moe_format *format, moe_error *reason);

/* What each kind of op implements. One without weights or a workspace has only `run`. */
typedef struct op_kind {
    /* Describes the op's matrices, which arrive zeroed, and returns the bytes of its workspace. */
    uint64_t (*plan)(const moe_op_config *config, matrix_slots matrices[OP_MATRICES]);
    void (*run)(const reference_op *op, const moe_op_args *args);
} op_kind;

extern const op_kind experts_kind;
extern const op_kind route_kind;
extern const op_kind linear_kind;
extern const op_kind silu_quantize_kind;

#endif
