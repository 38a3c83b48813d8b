/* What the host code and the kernels agree on: layouts, work-group sizes and arguments. Both C and OpenCL C.
 *
 * A matrix is cut into panels of 2 * L rows, L being the lanes of the device's sub-groups, and its columns into steps
 * of 32. Lane r owns rows r and r + L. A panel is one run of 32-bit words, in planes of one word for each lane:
 *
 *     factors  [2][L]               f32: multiplies the row's sum
 *     biases   [2][L]               f32
 *     scales   [groups][planes][L]  integers and FP8: two 16-bit scales in one plane, or f32 ones in two; then, if
 *                                   the format has them, two 16-bit zero points
 *              [steps][L]           FP4: a byte for each of the two rows and each 16 columns; see xpu_fp4_scale_shift
 *     codes    [steps][bits][2][L]  a word holds 32 / bits consecutive columns of one row
 *
 * So a block read gives each lane its own rows, which is how XMX wants its B operand. */
#ifndef XPU_KERNELS_INTERFACE_H
#define XPU_KERNELS_INTERFACE_H

enum {
    XPU_STEP_COLS = 32,
    XPU_FACTORS_PLANE = 0,
    XPU_BIASES_PLANE = 2,
    XPU_SCALES_PLANE = 4,
    XPU_FP4_SCALE_PLACE = 7, /* of that byte in an f16 */
    /* Moved into the fields of an f16, a code is too small by the difference of the exponents' biases. */
    XPU_FP8_GAIN = 1 << 8,
    XPU_FP4_GAIN = 1 << 14,

    XPU_BLOCK_ROWS = 8,       /* rows of activations in one XMX instruction */
    XPU_FRAGMENT_COLS = 16,   /* and their columns */
    XPU_SHORT_TILE_ROWS = 16, /* as many as 128 registers have room for, with two sets of sums */
    XPU_TALL_TILE_ROWS = 32,  /* and as 256 have */
    XPU_MAX_SPAN_STEPS = 4,   /* the columns that one sub-group of the stage kernel adds up */

    XPU_GEMM_SUB_GROUPS = 4, /* few, so that a narrow expert leaves few of them without a panel */
    XPU_GEMV_SUB_GROUPS = 8, /* split-K, so that one token's experts give every vector engine its threads */
    XPU_LANES = 16,          /* in the kernels that read no panel */
    XPU_GROUP_SIZE = 128,    /* of stage and combine */
    XPU_SORT_GROUP_SIZE = 256,
    XPU_ITEM_COLS = 8,          /* the columns that a work-item loads at once */
    XPU_MAX_BANK_EXPERTS = 8192 /* the sort keeps a counter for each in local memory */
};

/* Where in its word a column's code lies. Even columns fill the low half and odd ones the high half, so one shift and
 * one mask leave a pair of neighbours as XMX takes them. */
static inline unsigned xpu_code_shift(unsigned bits, unsigned col)
{
    const unsigned in_word = col % (32 / bits);
    return in_word / 2 * bits + in_word % 2 * 16;
}

/* An FP4 scale, relative to its row's largest, is the byte of an f16 that follows its sign: five bits of exponent and
 * three of mantissa, which hold E4M3 and E8M0 scales alike. This is the byte's place in its word. */
static inline unsigned xpu_fp4_scale_shift(unsigned fragment, unsigned side)
{
    return 8 * fragment + 16 * side;
}

/* Rows of activations and of floating-point weights are kept as f16 times a power of two, which puts their largest
 * value between 2^14 and 2^15. From that value's f32 bits, this gives the power's biased exponent; both the power and
 * its inverse are normal. Nothing overflows, and a 16-bit value stays exact unless it is below 2^-28 of the largest. */
static inline unsigned xpu_row_exponent(unsigned largest_bits)
{
    return largest_bits >> 23 > 14 ? (largest_bits >> 23) - 14 : 1;
}

/* Staged activations, in f16: blocks of 8 rows, each a run of 8 x 16 fragments. One block read is one A operand. */
static inline unsigned long xpu_staged_index(unsigned row, unsigned col, unsigned steps)
{
    const unsigned long block = (unsigned long)(row / XPU_BLOCK_ROWS) * steps * XPU_STEP_COLS;
    const unsigned in_fragment = col % XPU_FRAGMENT_COLS;
    return (block + col - in_fragment) * XPU_BLOCK_ROWS + row % XPU_BLOCK_ROWS * XPU_FRAGMENT_COLS + in_fragment;
}

/* The sums of the staged rows over each span, in f32, with the 8 rows of a block side by side. */
static inline unsigned long xpu_span_sum_index(unsigned row, unsigned span, unsigned spans)
{
    return ((unsigned long)(row / XPU_BLOCK_ROWS) * spans + span) * XPU_BLOCK_ROWS + row % XPU_BLOCK_ROWS;
}

/* The values of moe_dtype, moe_function and moe_scoring, whose headers OpenCL C cannot include. */
enum {
    XPU_F32 = 1,
    XPU_F16 = 2,
    XPU_BF16 = 3,
    XPU_INT4 = 4,
    XPU_INT8 = 5,
    XPU_FP8_E4M3 = 6,
    XPU_FP4_E2M1 = 7,
    XPU_SILU = 0,
    XPU_GELU = 1,
    XPU_GELU_TANH = 2,
    XPU_RELU2 = 3,
    XPU_SITU = 4,
    XPU_SILU_THEN_LIMIT = -1, /* ours alone: SiLU with MOE_ACTIVATION_LIMIT_AFTER */
    XPU_SCORE_SOFTMAX = 0,
    XPU_SCORE_SIGMOID = 1,
    XPU_SCORE_SPARSEMIXER = 2,
    XPU_SCORE_SQRT_SOFTPLUS = 3
};

/* The same for every expert of a packed matrix. Offsets are in words. */
typedef struct xpu_layout {
    unsigned panels;
    unsigned steps;
    unsigned panel_words;
    unsigned codes_at;
    unsigned group_reciprocal; /* a step's group is the high word of 2 * step * this */
    unsigned group_words;
    unsigned zeros_at; /* within a group; 0 if every zero point is the middle code */
    unsigned scale_type;
    unsigned span_steps; /* 1, 2 or 4: XMX sums this many steps, all of one group, before it applies a scale */
    unsigned spans;
} xpu_layout;

enum {
    XPU_STORE = 0,         /* the products as they are */
    XPU_ACTIVATE = 1,      /* the function of each */
    XPU_GATE_IN_PANEL = 2, /* a panel is L gate rows and L up rows, and gives L results */
    XPU_GATE_IN_OUTPUT = 3 /* the matrix is the up projection, and the output already holds the gate's products */
};

/* Members stay in registers all through a kernel. With three more, the INT4 gemv spills on Xe-LP. */
typedef struct xpu_epilogue {
    unsigned kind;
    unsigned stride; /* of the f32 output rows, which have room for whole panels */
    int function;
    float alpha;     /* in SiTU, the gate's cap */
    float limit;     /* infinity if there is none */
    float up_offset; /* in SiTU, up's cap */
} xpu_epilogue;

/* A pair is one token's visit to one expert: first its top_k routed ones, then every shared one. */
typedef struct xpu_routing {
    unsigned tokens;
    unsigned top_k;
    unsigned per_token;
    unsigned num_ids;
    unsigned num_experts; /* routed */
    unsigned weight_on_input;
} xpu_routing;

/* The rows that a matrix multiplies. */
typedef struct xpu_input {
    unsigned type;
    unsigned cols;
    unsigned stride;
    unsigned by_token; /* the op's own input, with a row for each token and not for each pair */
} xpu_input;

/* Sorted rows of one expert, which one work-group multiplies. first_row is a multiple of XPU_BLOCK_ROWS. */
typedef struct xpu_tile {
    unsigned expert;
    unsigned first_row;
    unsigned rows; /* 0 in the tiles that this routing leaves over */
    unsigned unused;
} xpu_tile;

typedef struct xpu_router {
    unsigned num_experts;
    unsigned top_k;
    unsigned scoring;
    unsigned num_groups;
    unsigned top_groups; /* 0 if there are no groups */
    unsigned group_top;
    unsigned normalize;
    float norm_epsilon;
    float norm_min;
    float scaling;
    float jitter;
    float logit_scaling; /* 0 if the logits are the host's, which no factor multiplies */
    float input_norm_epsilon;
    unsigned vocab_size;
    unsigned first_image_token;
    unsigned num_image_tokens;
    float logit_cap;
    unsigned chooses_by_logit;
    unsigned num_identity_experts;
} xpu_router;

#endif
