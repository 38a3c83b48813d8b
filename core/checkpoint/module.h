/* The tensors of one stored matrix, and the steps by which a format turns them into a moe_matrix. Each step checks a
 * tensor's type and shape against the config. A "part" is the end of a tensor's name, such as "weight_scale". */
#ifndef MOE_CHECKPOINT_MODULE_H
#define MOE_CHECKPOINT_MODULE_H

#include "checkpoint/store.h"

/* What writers call the scales of FP8, FP4 and plain int8 weights. Despite its name, weight_scale_inv multiplies. */
#define MOE_SCALE_PARTS "weight_scale|weight_scale_inv|scale|qscale_weight"

typedef struct moe_module {
    moe_store *store;
    moe_fault *fault;
    char name[MOE_NAME_BYTES]; /* such as "model.layers.3.mlp.experts.7.up_proj" */
    uint32_t rows;             /* as stored: a fused gate and up matrix has those of both */
    uint32_t cols;
    uint32_t stack;  /* how many experts lie along each tensor's first axis; 0 if there is no such axis */
    uint32_t expert; /* the index on that axis */
    bool transposed; /* the last two axes of every tensor are swapped */
    bool is_flat;    /* the experts' axis is merged with the next */
    bool is_fused;   /* it holds gate and up, which may have a scale each */
    bool is_up;
} moe_module;

typedef enum moe_order {
    MOE_ROWS_FIRST = 0, /* [outputs, inputs] */
    MOE_COLS_FIRST = 1
} moe_order;

/* `parts` may list alternatives, as "weight_scale|weight_scale_inv". The first gives NULL if none is there; for the
 * second that is a fault. Functions that take a tensor accept such a NULL, and do nothing. */
const moe_file_tensor *moe_module_find(const moe_module *module, const char *parts);
const moe_file_tensor *moe_module_require(const moe_module *module, const char *parts);

/* The tensor of codes under any format's name for it, or NULL. */
const moe_file_tensor *moe_module_codes(const moe_module *module);

/* Views a tensor as rows x cols elements. A `type` of MOE_DTYPE_NONE takes f32, f16 or bf16, as stored. */
moe_array moe_module_array(const moe_module *module, const moe_file_tensor *tensor, uint32_t rows, uint32_t cols,
                           moe_dtype type, moe_packing packing, moe_order order);

/* These fill in `matrix`, whose format they first read and then correct by what is stored. */
void moe_view_codes(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing,
                    moe_order order, moe_matrix *matrix);
void moe_view_scales(const moe_module *module, const moe_file_tensor *tensor, moe_order order, moe_matrix *matrix);

/* A format without zero points gains them, unless every stored one is the midpoint. */
void moe_view_zeros(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing,
                    moe_order order, moe_matrix *matrix);

/* A format without a group map gains one, unless the stored one is in plain order. */
void moe_view_group_map(const moe_module *module, const moe_file_tensor *tensor, moe_matrix *matrix);

/* Elements of 8 bits, or FP4 in pairs, in "weight", with their scales in `scale_parts`. */
void moe_view_scaled_weight(const moe_module *module, const char *scale_parts, moe_matrix *matrix);

/* Each reads its one value if the format has such a scale. compressed-tensors' names, which end in "global_scale",
 * hold its reciprocal. */
void moe_view_global_scale(const moe_module *module, const char *parts, moe_matrix *matrix);
void moe_view_input_scale(const moe_module *module, const char *parts, moe_matrix *matrix);

/* Leaves the input unquantized after all, which is the more precise computation. */
void moe_keep_input(moe_format *format);

/* This expert's share of a tensor, which must have passed moe_module_array. */
moe_bytes moe_module_share(const moe_module *module, const moe_file_tensor *tensor);

/* Whether every byte of this expert's share of a tensor is `byte`. The tensor must have passed moe_module_array. */
bool moe_module_is_filled(const moe_module *module, const moe_file_tensor *tensor, uint8_t byte);

/* What share of those bytes, which `zeros` views, are as they would be with every zero point at the midpoint, or at one
 * less. */
double moe_share_of_midpoints(const moe_module *module, const moe_file_tensor *tensor, const moe_array *zeros,
                              bool less_one);

/* Whether a tensor has the shape of the matrix, rows first, with its columns in such words. */
bool moe_module_has_words(const moe_module *module, const moe_file_tensor *tensor, moe_dtype type, moe_packing packing);

#endif
