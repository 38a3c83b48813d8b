/* The tensors of one stored matrix, and the steps by which a format turns them into a moe_matrix. Each step checks a
 * tensor's type and shape against the config. A "part" is the end of a tensor's name, such as "weight_scale". */
#ifndef MOE_CHECKPOINT_SOURCE_H
#define MOE_CHECKPOINT_SOURCE_H

#include "checkpoint/store.h"

/* Holds every name that we build: they are made of table entries and numbers, never of a file's text. */
#define MOE_NAME_BYTES 160

typedef struct moe_source {
    moe_store *store;
    moe_fault *fault;
    char module[MOE_NAME_BYTES]; /* such as "model.layers.3.mlp.experts.7.up_proj" */
    uint32_t rows;               /* as stored: a fused gate and up matrix has those of both */
    uint32_t cols;
    uint32_t stack;  /* how many experts lie along each tensor's first axis; 0 if there is no such axis */
    uint32_t expert; /* the index on that axis */
    bool transposed; /* the last two axes of every tensor are swapped */
} moe_source;

typedef enum moe_order {
    MOE_ROWS_FIRST = 0, /* [outputs, inputs] */
    MOE_COLS_FIRST = 1
} moe_order;

/* `parts` may list alternatives, as "weight_scale|weight_scale_inv". The first gives NULL if none is there; for the
 * second that is a fault. Functions that take a tensor accept such a NULL, and do nothing. */
const moe_stored *moe_source_find(const moe_source *source, const char *parts);
const moe_stored *moe_source_require(const moe_source *source, const char *parts);

/* The tensor of codes under any format's name for it, or NULL. */
const moe_stored *moe_source_codes(const moe_source *source);

/* Whether there is such a tensor. It maps nothing. */
bool moe_source_exists(const moe_source *source);

/* Views a tensor as rows x cols elements. A `type` of MOE_DTYPE_NONE takes f32, f16 or bf16, as stored. */
moe_array moe_source_array(const moe_source *source, const moe_stored *tensor, uint32_t rows, uint32_t cols,
                           moe_dtype type, moe_packing packing, moe_order order);

/* These fill in `matrix`, whose format they first read and then correct by what is stored. */
void moe_view_codes(const moe_source *source, const moe_stored *tensor, moe_dtype type, moe_packing packing,
                    moe_order order, moe_matrix *matrix);
void moe_view_scales(const moe_source *source, const moe_stored *tensor, moe_order order, moe_matrix *matrix);

/* A format without zero points gains them, unless every stored one is the midpoint. */
void moe_view_zeros(const moe_source *source, const moe_stored *tensor, moe_dtype type, moe_packing packing,
                    moe_order order, moe_matrix *matrix);

/* A format without a group map gains one, unless the stored one is in plain order. */
void moe_view_group_map(const moe_source *source, const moe_stored *tensor, moe_matrix *matrix);

/* Elements of 8 bits, or FP4 in pairs, in "weight", with their scales in `scale_parts`. */
void moe_view_scaled_weight(const moe_source *source, const char *scale_parts, moe_matrix *matrix);

/* Each reads its one value if the format has such a scale. A format that `divides` by it stores the reciprocal. */
void moe_view_global_scale(const moe_source *source, const char *parts, bool divides, moe_matrix *matrix);
void moe_view_input_scale(const moe_source *source, const char *parts, bool divides, moe_matrix *matrix);

/* Leaves the input unquantized after all, which is the more precise computation. */
void moe_keep_input(moe_format *format);

/* Whether every byte of this expert's share of a tensor is `byte`. The tensor must have passed moe_source_array. */
bool moe_source_is_filled(const moe_source *source, const moe_stored *tensor, uint8_t byte);

#endif
