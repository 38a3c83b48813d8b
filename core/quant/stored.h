/* A stored matrix that has been checked against what the config expects, and the two ways to get canonical rows
 * out of one: unpacking it, or quantizing it. */
#ifndef MOE_QUANT_STORED_H
#define MOE_QUANT_STORED_H

#include "quant/array.h"

typedef struct moe_slice {
    uint32_t first;
    uint32_t count;
} moe_slice;

/* What the config says of a matrix. */
typedef struct moe_expected {
    uint32_t rows;
    uint32_t cols;
    const moe_format *format; /* NULL if any will do */
    int bias;
    int may_quantize;
} moe_expected;

/* The least and the greatest of some weights and zero. */
typedef struct moe_range {
    float low;
    float high;
} moe_range;

typedef struct moe_stored {
    moe_matrix view;
    moe_format format; /* of the rows that it gives; not the view's if it is quantized at load */
    int quantizes;
    float global_scale;
    int32_t *order;          /* for each column in group order, its stored column; NULL if they are the same */
    moe_range *block_ranges; /* quantizing blocks that span rows: [row blocks][groups] */
    float global_divisor;    /* quantizing: the reciprocal of global_scale, as the format's library rounds it */
    char name[256];
} moe_stored;

/* Checks a view and works out its column order. `fallback_name` serves if the view has none. Whether or not it
 * succeeds, moe_stored_close is to follow. */
moe_status moe_stored_open(moe_stored *stored, const moe_matrix *view, const moe_expected *expected,
                           const char *fallback_name, moe_error *error);
void moe_stored_close(moe_stored *stored);

/* Quantizing needs figures that no single band can give. This finds them for the rows and columns that will be read,
 * and must come before the first read. It does nothing for a matrix that is stored quantized. */
moe_status moe_stored_survey(moe_stored *stored, moe_slice rows, moe_slice cols, moe_error *error);

/* The groups that a run of columns touches; none if the format has no scales. */
static inline moe_slice moe_groups_touched(const moe_format *format, uint32_t first_col, uint32_t cols)
{
    if (!format->block_cols)
        return (moe_slice){0, 0};
    const uint32_t first = first_col / format->block_cols;
    return (moe_slice){first, (first_col + cols - 1) / format->block_cols - first + 1};
}

/* A region of the view, in terms of its arrays. */
moe_region moe_stored_locate(const moe_stored *stored, const moe_region *region);

/* Where canonical rows go. Any of the three may be NULL. */
typedef struct moe_canonical {
    moe_rows codes;
    float *scales; /* [rows][groups touched] */
    uint8_t *zeros;
} moe_canonical;

/* A region has rows of the view, and columns in group order. */
moe_status moe_unpack(const moe_stored *stored, const moe_region *region, moe_canonical to, moe_error *error);
moe_status moe_quantize(const moe_stored *stored, const moe_region *region, moe_canonical to, moe_error *error);

#endif
