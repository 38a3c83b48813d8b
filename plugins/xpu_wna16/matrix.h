/* One projection of an expert, packed into panels. kernels/interface.h draws the layout. */
#ifndef XPU_MATRIX_H
#define XPU_MATRIX_H

#include "host.h"
#include "kernels/interface.h"

#include <stdbool.h>

typedef struct xpu_matrix {
    /* What it is. */
    moe_format format; /* codes are kept; f32, f16 and bf16 are read as values and kept as f16 */
    moe_role role;
    bool with_gate; /* the role is MOE_ROLE_UP, and the first half of each panel holds the gate's rows */
    bool has_bias;
    uint32_t rows;
    uint32_t cols;
    uint32_t lanes;

    /* From xpu_matrix_plan. */
    moe_dtype element; /* of the packed codes */
    uint32_t bits;
    uint32_t parts;       /* packed columns for each column: 2 where a value is the sum of two f16, else 1 */
    uint32_t group_cols;  /* at most `cols`, and just that where no scale applies to sums */
    uint32_t group_steps; /* a group is padded to whole steps */
    bool has_columns;     /* packed columns are not simply the input's, so a table maps them */
    xpu_layout layout;

    /* From xpu_matrix_load, in device memory. */
    uint32_t *words;
    int32_t *columns; /* [slots][packed columns]; NULL without has_columns */
} xpu_matrix;

void xpu_matrix_plan(xpu_matrix *matrix);

/* The results that a row of the input gives, padding included. */
uint32_t xpu_matrix_output_stride(const xpu_matrix *matrix);

/* A tile is a panel. */
moe_packer xpu_matrix_packer(const xpu_matrix *matrix);

moe_status xpu_matrix_load(xpu_matrix *matrix, moe_source *source, moe_error *error);

#endif
