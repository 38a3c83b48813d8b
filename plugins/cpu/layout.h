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
 *                  other floats 1 column
 *     scales   [groups][32 rows], in the format's scale type
 *     zeros    [groups][32 rows], a byte each
 *
 * base/block_panels.h has the other integers and the block types, in the same three arrays.
 *
 * A batch's encoded inputs, its records, are four arrays:
 *
 *     lines    [columns / line_cols][tokens][planes], each a cache line of values
 *     factors  [columns / block_cols][tokens], only for integer inputs
 *     headers  [tokens]
 *     outliers [tokens][padded columns / CPU_COLS_PER_OUTLIER], only for integer inputs */
#ifndef MOE_CPU_LAYOUT_H
#define MOE_CPU_LAYOUT_H

#include "base/block_panels.h"

#include <stdbool.h>

enum {
    CPU_PANEL_ROWS = 32,   /* columns are padded to the same multiple, so a panel's outputs are whole input blocks */
    CPU_BATCH_TOKENS = 96, /* the most that meet a panel at once: their sums take 12 KB of the first-level cache */
    CPU_SLAB_COLS = 256,   /* of a panel are unpacked at a time: the largest block of a block type, and 8 KB as bytes */
    CPU_LINE_BYTES = 64
};

/* ---- Inputs ---- */

typedef enum cpu_input_type {
    CPU_INPUT_F32,
    CPU_INPUT_BF16,       /* rounded to the nearest */
    CPU_INPUT_SPLIT_BF16, /* two planes: the same, and then what that left over */
    CPU_INPUT_INT8,
    CPU_INPUT_SPLIT16, /* two planes of signed bytes, low and then high: low + 256 * high */
    /* 16-bit integers, for weights whose byte products would saturate. Each four are in the order 0, 2, 1, 3, as the
     * even and the odd bytes of a quad are unpacked. */
    CPU_INPUT_INT16
} cpu_input_type;

enum {
    CPU_SPAN_COLS = 1024,    /* a row is encoded at most this many columns at a time, on the stack */
    CPU_COLS_PER_OUTLIER = 8 /* at most one value in so many of a span is an outlier */
};

/* Of a block of one token's inputs, whose integers share a scale. */
typedef struct cpu_factors {
    float scale;
    int32_t correction; /* -code_offset times the sum of the integers, which undoes the offset of unsigned weights */
    float sum;          /* of the values that the integers stand for, which meets the weights' minimum */
} cpu_factors;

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
    /* So many columns' products are summed before any scale is applied: 16 or 32, and with AMX up to a slab's. */
    uint32_t block_cols;
    int32_t code_offset;
    bool is_transposed; /* each 16 columns are a 4 x 4 matrix, transposed, as a book's entries unpack */
    float most_spread;  /* for integers: see take_outliers in kernels/encode.h */
} cpu_encoding;

static inline bool cpu_is_float_input(cpu_input_type type)
{
    return type <= CPU_INPUT_SPLIT_BF16;
}

static inline uint32_t cpu_planes(cpu_input_type type)
{
    return type == CPU_INPUT_SPLIT_BF16 || type == CPU_INPUT_SPLIT16 ? 2 : 1;
}

static inline uint32_t cpu_line_cols(cpu_input_type type)
{
    return type == CPU_INPUT_F32 ? 16 : type == CPU_INPUT_INT8 || type == CPU_INPUT_SPLIT16 ? 64 : 32;
}

/* Where column `col` of the first token is, in a batch of `tokens`. Its planes and the other tokens' follow. */
static inline size_t cpu_values_offset(cpu_input_type type, size_t col, size_t tokens)
{
    const size_t line_cols = cpu_line_cols(type);
    return col / line_cols * tokens * cpu_planes(type) * CPU_LINE_BYTES +
           col % line_cols * (CPU_LINE_BYTES / line_cols);
}

/* One batch's. */
typedef struct cpu_records {
    uint8_t *lines;
    cpu_factors *factors;
    cpu_row_header *headers;
    cpu_outlier *outliers;
    size_t outliers_stride;
    size_t tokens;
} cpu_records;

/* ---- Weights ---- */

/* How codes become weights. All but floats become a byte each, the weight's level plus the code offset. */
typedef enum cpu_code_kind {
    CPU_CODES_FLOAT,
    CPU_CODES_LINEAR, /* that byte is the code */
    CPU_CODES_TRITS,  /* the same, from base-3 digits */
    CPU_CODES_TABLE,  /* it is levels[code] */
    CPU_CODES_BOOK    /* it is levels[a field of a book's entry + 8 * its sign] */
} cpu_code_kind;

enum {
    CPU_MOST_ENTRIES = 2048,
    /* A larger book takes more permutes to search than its entries take loads. */
    CPU_MOST_PLANE_ENTRIES = 1024
};

/* 16 bits for each entry of a book: eight fields of 2 bits, or nibbles in the order 0, 2, 1, 3. For FP8 they are each
 * magnitude as a bf16. */
typedef struct cpu_book {
    uint16_t entries[CPU_MOST_ENTRIES];
    uint8_t planes[2][CPU_MOST_PLANE_ENTRIES]; /* their low bytes, and their high bytes */
} cpu_book;

typedef struct cpu_codes {
    cpu_code_kind kind;
    uint32_t bits;    /* of a code, or of the number of an entry */
    int32_t offset;   /* what a weight of 0 becomes: byte dot products take unsigned weights */
    int32_t largest;  /* of those bytes */
    float level_unit; /* what a level of 1 is worth, a power of two */
    uint8_t levels[16];
    moe_block_info block; /* these two are zeros but for a block type */
    moe_panel_info words;
    uint32_t slab_bytes;
    const cpu_book *book;
} cpu_codes;

/* What all the experts' matrices of one role have in common. */
typedef struct cpu_layout {
    moe_dtype element;
    moe_dtype scale_type;
    uint32_t rows;
    uint32_t cols;
    uint32_t panels;
    uint32_t padded_cols;
    uint32_t group_cols;  /* that share an entry of the scales; padded_cols if a row has one or none */
    uint32_t groups;      /* in a padded row; 0 without scales */
    uint64_t codes_bytes; /* these three are of one panel, and 0 for what the format lacks */
    uint64_t scales_bytes;
    uint64_t zeros_bytes;
    cpu_codes codes;
    cpu_encoding input;
    int32_t own_kernel; /* in kernels/dots.h: the one for these codes, or -1, and the one for them as bytes */
    int32_t bytes_kernel;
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

/* One panel of a matrix. */
typedef struct cpu_panel {
    const uint8_t *codes;
    const uint8_t *scales;
    const uint8_t *zeros;
    const float *bias;
    float global_scale;
    const uint8_t *following; /* the codes that this thread will read next, which are worth fetching; or NULL */
} cpu_panel;

static inline bool cpu_has_float_inputs(const cpu_layout *layout)
{
    return cpu_is_float_input(layout->input.type);
}

static inline cpu_records cpu_place_records(const cpu_layout *layout, uint8_t *memory, size_t tokens)
{
    const cpu_input_type type = layout->input.type;
    const size_t blocks = cpu_is_float_input(type) ? 0 : moe_ceil_div(layout->padded_cols, layout->input.block_cols);
    cpu_records records = {
        .lines = memory, .outliers_stride = layout->padded_cols / CPU_COLS_PER_OUTLIER, .tokens = tokens};
    records.factors =
        (cpu_factors *)(memory +
                        cpu_values_offset(type, moe_round_up(layout->padded_cols, cpu_line_cols(type)), tokens));
    records.headers = (cpu_row_header *)(records.factors + blocks * tokens);
    records.outliers = (cpu_outlier *)(records.headers + tokens);
    return records;
}

#endif
