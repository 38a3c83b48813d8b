/* The one matrix descriptor. Every weight format, however it is stored, means
 *
 *     value[row][col] = (decode(code) - zero) * scale * global_scale
 *
 * Since 1.1, the elements may also be of one of GGUF's block types, whose blocks hold their own scales. Their value is
 * what GGUF defines, times global_scale.
 *
 * A moe_format says what the numbers are; it is known from a config file, and it is all that a probe sees.
 * A moe_matrix adds where they lie in memory. Rows are outputs and columns are inputs. */
#ifndef MOE_MATRIX_H
#define MOE_MATRIX_H

#include "moe/base.h"

MOE_BEGIN_DECLS

typedef enum moe_dtype {
    MOE_DTYPE_NONE = 0,
    MOE_F32 = 1,
    MOE_F16 = 2,
    MOE_BF16 = 3,
    MOE_INT4 = 4, /* in a moe_array: two's complement */
    MOE_INT8 = 5,
    MOE_FP8_E4M3 = 6, /* the "FN" kind: no infinities, largest value 448 */
    MOE_FP4_E2M1 = 7,
    MOE_E8M0 = 8,   /* scales only: 2^(byte - 127) */
    MOE_UINT4 = 9,  /* moe_array only: an int4 value plus 8 */
    MOE_UINT8 = 10, /* moe_array only: an int8 value plus 128 */
    MOE_INT32 = 11, /* since 1.1; these two are for a moe_array of ids only */
    MOE_INT64 = 12,
    /* The rest are since 1.1. These integers are like MOE_INT4 and MOE_UINT4. */
    MOE_INT2 = 13,
    MOE_INT3 = 14,
    MOE_INT5 = 15,
    MOE_INT6 = 16,
    MOE_UINT2 = 17,
    MOE_UINT3 = 18,
    MOE_UINT5 = 19,
    MOE_UINT6 = 20,
    /* The block types. Each is MOE_BLOCK_BASE plus its number in GGUF. */
    MOE_BLOCK_Q4_0 = 258,
    MOE_BLOCK_Q4_1 = 259,
    MOE_BLOCK_Q5_0 = 262,
    MOE_BLOCK_Q5_1 = 263,
    MOE_BLOCK_Q8_0 = 264,
    MOE_BLOCK_Q2_K = 266,
    MOE_BLOCK_Q3_K = 267,
    MOE_BLOCK_Q4_K = 268,
    MOE_BLOCK_Q5_K = 269,
    MOE_BLOCK_Q6_K = 270,
    MOE_BLOCK_IQ2_XXS = 272,
    MOE_BLOCK_IQ2_XS = 273,
    MOE_BLOCK_IQ3_XXS = 274,
    MOE_BLOCK_IQ1_S = 275,
    MOE_BLOCK_IQ4_NL = 276,
    MOE_BLOCK_IQ3_S = 277,
    MOE_BLOCK_IQ2_S = 278,
    MOE_BLOCK_IQ4_XS = 279,
    MOE_BLOCK_IQ1_M = 285,
    MOE_BLOCK_TQ1_0 = 290,
    MOE_BLOCK_TQ2_0 = 291,
    MOE_BLOCK_MXFP4 = 295,
    MOE_BLOCK_NVFP4 = 296
} moe_dtype;

#define MOE_BLOCK_BASE 256

/* "bf16", "int4", "fp8_e4m3" and so on; "unknown" for any other value. The text is static. */
MOE_API const char *moe_dtype_name(moe_dtype type);

/* The width of one element; 0 for MOE_DTYPE_NONE, block types and unknown values. */
MOE_API uint32_t moe_dtype_bits(moe_dtype type);

/* The columns and the bytes of one block; 0 for a value that is not a block type. Since 1.1. */
MOE_API uint32_t moe_dtype_block_cols(moe_dtype type);
MOE_API uint32_t moe_dtype_block_bytes(moe_dtype type);

/* Converts `count` elements between MOE_F32, MOE_F16 and MOE_BF16 in host memory, to the nearest, ties to even. */
MOE_API moe_status moe_convert(moe_dtype to_type, void *to, moe_dtype from_type, const void *from, uint64_t count,
                               moe_error *error);

/* A block side that spans the matrix: per-channel is 1 x MOE_WHOLE and per-tensor is MOE_WHOLE x MOE_WHOLE.
 * `index / side` and `(count - 1) / side + 1` are right for it too, so it needs no special case. */
#define MOE_WHOLE UINT32_C(0x40000000)

enum {
    MOE_FORMAT_ZERO_POINTS = 1 << 0,  /* a zero point beside each scale; integer elements only */
    MOE_FORMAT_GROUP_MAP = 1 << 1,    /* activation order: a table assigns columns to groups */
    MOE_FORMAT_GLOBAL_SCALE = 1 << 2, /* a second scale, for the whole matrix */
    MOE_FORMAT_STATIC_INPUT = 1 << 3  /* the input's scale (its global scale, if it has blocks) is stored */
};

/* A value of fixed size with no padding: copy it freely, and compare it with memcmp. */
typedef struct moe_format {
    moe_dtype element;    /* MOE_F32 to MOE_FP4_E2M1, MOE_INT2 to MOE_INT6, or a block type */
    moe_dtype scale_type; /* holds every scale exactly; MOE_DTYPE_NONE for f32, f16, bf16 and block types */
    uint32_t block_rows;  /* the block that shares a scale: never 0 with scales, and 0 without */
    uint32_t block_cols;
    uint32_t flags; /* MOE_FORMAT_* */
    /* How the checkpoint declares this matrix's input to be quantized; all 0 if it stays as it is. A backend may
     * compute more precisely than this, never less. */
    moe_dtype input_element;
    moe_dtype input_scale_type;
    uint32_t input_block_rows; /* 1 for scales by token, MOE_WHOLE for one scale in all */
    uint32_t input_block_cols;
    uint32_t reserved[3]; /* 0 */
} moe_format;

/* Looks up "int4-g128", "int4-g32", "int4-channel", "int8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4",
 * "bf16", "f16" or "f32"; and since 1.1 "int2-g32", "int3-g128", "int5-g128", "int6-g128" and the name of any block
 * type, such as "q4_k" or "gguf-mxfp4". Integer formats come with bf16 scales. The error lists the names. */
MOE_API moe_status moe_format_from_name(const char *name, moe_format *format, moe_error *error);

/* Describes any format for people, such as "int4-g128 asymmetric". Writes at most `size` bytes; returns `text`. */
MOE_API const char *moe_format_describe(const moe_format *format, char *text, size_t size);

/* The bytes of the codes, scales and zero points of a rows x cols matrix, packed tightly. */
MOE_API uint64_t moe_format_bytes(const moe_format *format, uint32_t rows, uint32_t cols);

/* How neighbouring elements share a little-endian word. A word fills from its low bits, with as many whole elements as
 * fit. */
typedef enum moe_packing {
    MOE_PACK_NONE = 0,        /* each element has its own address */
    MOE_PACK_COLS_8 = 1,      /* consecutive columns share a byte */
    MOE_PACK_COLS_32 = 2,     /* consecutive columns share 32 bits */
    MOE_PACK_ROWS_32 = 3,     /* consecutive rows share 32 bits */
    MOE_PACK_COLS_32_AWQ = 4, /* as MOE_PACK_COLS_32, the nibbles holding columns 0, 2, 4, 6, 1, 3, 5, 7 */
    MOE_PACK_ROWS_32_AWQ = 5, /* the same for rows */
    /* Since 1.1, for integers of 2, 3, 5 or 6 bits. No bit is left over: an element may go on in the next word. */
    MOE_PACK_COLS_32_DENSE = 6,
    MOE_PACK_ROWS_32_DENSE = 7,
    /* Since 1.1, for integers of 3, 5 or 6 bits, as GPTQModel's gptq_p has them. Each 32 elements are a plane of their
     * low 2 or 4 bits, and then a plane of their other bits. */
    MOE_PACK_COLS_32_PLANES = 8,
    MOE_PACK_ROWS_32_PLANES = 9
} moe_packing;

/* A borrowed two-dimensional array at any alignment, in host memory unless its matrix says otherwise. A value of fixed
 * size. */
typedef struct moe_array {
    const void *data;         /* NULL if absent */
    int64_t row_stride_bytes; /* from one row to the next; on a packed axis, from one word to the next */
    int64_t col_stride_bytes; /* the same for columns; a stride of 0 repeats a value */
    moe_dtype type;
    moe_packing packing;
} moe_array;

enum {
    /* GPTQ v1: 1 is to be added to every field of a zero-point word by one 32-bit addition, carries and all.
     * Fields of 3, 5 or 6 bits each wrap around on their own. */
    MOE_MATRIX_ZEROS_MINUS_ONE = 1 << 0,
    /* Since 1.1. The arrays and the group map are in the memory of the layer's device. A backend that can pack there
     * does so, if all of a bank is there and stored in the config's format; otherwise they pass through the host. */
    MOE_MATRIX_ON_DEVICE = 1 << 1
};

/* A borrowed view of one stored matrix. */
typedef struct moe_matrix {
    uint32_t struct_size;
    uint32_t flags; /* MOE_MATRIX_* */
    uint32_t rows;
    uint32_t cols;
    moe_format format;
    /* [rows][cols]. Any integer elements may also be stored as MOE_INT8. A row of a block type is whole blocks, one
     * after the other: it has no packing, and col_stride_bytes is the size of a block. */
    moe_array codes;
    moe_array scales; /* [row blocks][column blocks], in any type whose values format.scale_type holds */
    moe_array zeros;  /* shaped like the scales, in an integer type; with MOE_FORMAT_ZERO_POINTS */
    moe_array bias;   /* [rows][1], in f32, f16 or bf16; where the layer config has biases */
    /* With MOE_FORMAT_GROUP_MAP: each column's group, as int32 at any alignment. Every group but the last has
     * exactly format.block_cols columns. NULL means plain order. */
    const void *group_map;
    float global_scale; /* multiplies; read only with MOE_FORMAT_GLOBAL_SCALE */
    float input_scale;  /* multiplies; read only with MOE_FORMAT_STATIC_INPUT */
    /* The view starts at this row of the arrays, which lets it name one half of a fused gate and up matrix
     * wherever words and blocks fall. Its row r is their row first_row + r * row_step. */
    uint32_t first_row;
    uint32_t row_step; /* 0 means 1 */
    const char *name;  /* for error messages; may be NULL */
} moe_matrix;

MOE_END_DECLS

#endif
