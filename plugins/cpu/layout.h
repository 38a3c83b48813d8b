/* How packed weights and encoded inputs lie in memory. The weights lie alike for every instruction set, so a slot
 * can be copied to a machine with another.
 *
 * A matrix is cut into panels of 32 rows. Within a panel the rows run fastest, so a vector holds one row in each lane:
 * a kernel broadcasts inputs, scales whole vectors, and never adds across lanes. Codes, scales and zero points are
 * three arrays, each panel after panel, which a kernel reads once from front to back.
 *
 *     codes    [cols / unit][32 rows][unit], where a unit is what one lane takes in one load:
 *                  int4, fp4    8 columns; byte i holds column i in its low half and column i + 4 in its high half
 *                  int8         4 columns
 *                  bf16         2 columns
 *                  the others   1 column
 *     scales   [groups][32 rows], in the format's scale type
 *     zeros    [groups][32 rows], a byte each
 *
 * Inputs are encoded a block of columns at a time, into records. A batch of tokens has three arrays:
 *
 *     records  [blocks][tokens]
 *     headers  [tokens], each a cpu_row_header
 *     outliers [tokens][padded columns / CPU_COLS_PER_OUTLIER], only for integer inputs */
#ifndef MOE_CPU_LAYOUT_H
#define MOE_CPU_LAYOUT_H

#include "moe/matrix.h"

#include <stdbool.h>

enum {
    CPU_PANEL_ROWS = 32,  /* columns are padded to the same multiple, so a panel's outputs are whole input blocks */
    CPU_BATCH_TOKENS = 96 /* the most that meet a panel at once: their sums take 12 KB of the first-level cache */
};

typedef enum cpu_input_type {
    CPU_INPUT_F32,     /* a record is 16 floats */
    CPU_INPUT_BF16,    /* a record is 32 values */
    CPU_INPUT_INT8,    /* a cpu_record with one plane of bytes */
    CPU_INPUT_SPLIT16, /* a cpu_record with two planes of signed bytes, low and then high: low + 256 * high */
    /* A cpu_record of 16-bit integers, for 8-bit weights where byte products would saturate. Each four are in the order
     * 0, 2, 1, 3, as the even and the odd bytes of a unit are unpacked. */
    CPU_INPUT_INT16
} cpu_input_type;

enum {
    CPU_FLOAT_RECORD_BYTES = 64,
    CPU_SPAN_COLS = 1024,    /* a row is encoded at most this many columns at a time, on the stack */
    CPU_COLS_PER_OUTLIER = 8 /* at most one value in so many of a span is an outlier */
};

/* A block of one token's inputs, as integers that share a scale. */
typedef struct cpu_record {
    float scale;
    int32_t correction; /* -code_offset times the sum of the integers, which undoes the offset of unsigned codes */
    int8_t values[];
} cpu_record;

/* An input so much larger than most that it would cost its block their precision. Its place in the block holds 0. */
typedef struct cpu_outlier {
    uint32_t col;
    float value;
} cpu_outlier;

/* Jobs flush subnormal numbers. A row with nothing as large as CPU_TINY is raised by CPU_TINY_GAIN, so that its
 * products are not among them. */
#define CPU_TINY 0x1p-50F
#define CPU_TINY_GAIN 0x1p64F

typedef struct cpu_row_header {
    uint32_t is_raised;
    uint32_t num_outliers;
} cpu_row_header;

/* Matrices whose encodings are equal can read the same records. */
typedef struct cpu_encoding {
    cpu_input_type type;
    uint32_t block_cols; /* 16 or 32 */
    uint32_t record_bytes;
    int32_t code_offset;
    float most_spread; /* for integers: see take_outliers in kernels/encode.h */
} cpu_encoding;

/* What all the experts' matrices of one role have in common. */
typedef struct cpu_layout {
    moe_dtype element;
    moe_dtype scale_type;
    uint32_t rows;
    uint32_t cols;
    uint32_t panels;
    uint32_t padded_cols;
    uint32_t group_cols;  /* a multiple of input.block_cols; padded_cols if a row has one scale or none */
    uint32_t groups;      /* in a padded row; 0 without scales */
    uint64_t codes_bytes; /* these three are of one panel, and 0 for what the format lacks */
    uint64_t scales_bytes;
    uint64_t zeros_bytes;
    cpu_encoding input;
} cpu_layout;

typedef struct cpu_matrix {
    const uint8_t *codes;
    const uint8_t *scales;
    const uint8_t *zeros;
    const float *bias;    /* [panels][32], or NULL */
    const int32_t *order; /* for each column, the input column that it multiplies; NULL for plain order */
    float global_scale;
    float input_scale;
} cpu_matrix;

/* Byte dot products take unsigned weights, so kernels see each as its value plus this. An FP4 value is doubled first,
 * which makes it an integer from -12 to 12. */
static inline int32_t cpu_code_offset(moe_dtype element)
{
    return element == MOE_INT4 ? 8 : element == MOE_FP4_E2M1 ? 12 : 128;
}

static inline uint32_t cpu_record_bytes(cpu_input_type type, uint32_t block_cols)
{
    if (type == CPU_INPUT_F32 || type == CPU_INPUT_BF16)
        return CPU_FLOAT_RECORD_BYTES;
    return (uint32_t)sizeof(cpu_record) + block_cols * (type == CPU_INPUT_INT8 ? 1 : 2);
}

static inline bool cpu_has_float_inputs(const cpu_layout *layout)
{
    return layout->input.type == CPU_INPUT_F32 || layout->input.type == CPU_INPUT_BF16;
}

/* Where the records of the block that starts at column `col` begin, in a batch of `tokens`. */
static inline uint64_t cpu_records_offset(const cpu_encoding *encoding, uint32_t col, uint32_t tokens)
{
    return (uint64_t)(col / encoding->block_cols) * tokens * encoding->record_bytes;
}

static inline uint64_t cpu_header_offset(const cpu_layout *layout, uint32_t tokens, uint32_t token)
{
    return cpu_records_offset(&layout->input, layout->padded_cols, tokens) + token * sizeof(cpu_row_header);
}

static inline uint64_t cpu_outliers_offset(const cpu_layout *layout, uint32_t tokens, uint32_t token)
{
    return cpu_header_offset(layout, tokens, tokens) +
           (uint64_t)token * (layout->padded_cols / CPU_COLS_PER_OUTLIER) * sizeof(cpu_outlier);
}

#endif
