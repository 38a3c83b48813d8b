/* What an MoE layer computes. A config holds no weights: it is enough to choose backends and size memory.
 *
 *     output[t] = sum over k < top_k of weight[t][k] * expert(id[t][k], x[t])  +  gate(x[t]) * shared(x[t])
 *     expert(e, x) = down[e] * activation(gate[e] * x, up[e] * x) */
#ifndef MOE_CONFIG_H
#define MOE_CONFIG_H

#include "moe/matrix.h"

MOE_BEGIN_DECLS

typedef enum moe_function {
    MOE_SILU = 0,      /* v * sigmoid(alpha * v) */
    MOE_GELU = 1,      /* with erf */
    MOE_GELU_TANH = 2, /* the tanh approximation */
    MOE_RELU2 = 3,     /* max(v, 0) squared */
    /* Since 1.1. Kimi K3's activation is cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap), where cap(v, c) is the
     * soft cap c * tanh(v / c), or v if c is 0. It is gated, and has no limit or up_offset. */
    MOE_SITU = 4
} moe_function;

enum {
    MOE_ACTIVATION_UNGATED = 1 << 0, /* there is no gate matrix, and the result is function(min(up, limit)) */
    /* Since 1.1, for a gated MOE_SILU with a limit. The first factor is min(function(gate), limit), as in Step. */
    MOE_ACTIVATION_LIMIT_AFTER = 1 << 1
};

/* function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). All zero is SwiGLU; gpt-oss has alpha 1.702,
 * limit 7 and up_offset 1. A value of fixed size with no padding. */
typedef struct moe_activation {
    moe_function function;
    uint32_t flags; /* MOE_ACTIVATION_* */
    float alpha;    /* MOE_SILU only; 0 means 1 */
    float limit;    /* 0 means no clamps */
    float up_offset;
    float gate_cap; /* these two are since 1.1, for MOE_SITU only */
    float up_cap;
    uint32_t reserved[1]; /* 0 */
} moe_activation;

/* The formats of one expert's matrices. A value of fixed size with no padding. */
typedef struct moe_expert_format {
    moe_format gate; /* not read with MOE_ACTIVATION_UNGATED */
    moe_format up;
    moe_format down;
} moe_expert_format;

typedef enum moe_scoring {
    MOE_SCORE_SOFTMAX = 0, /* over all experts; with MOE_ROUTER_NORMALIZE this equals top-k and then softmax */
    MOE_SCORE_SIGMOID = 1,
    /* Phi-MoE. For each choice, m is the largest logit not yet chosen. Of those not yet chosen, each z with
     * (m - z) / max(|z|, m) > 2 * jitter is dropped, and the weight is m's softmax share of the rest. */
    MOE_SCORE_SPARSEMIXER = 2,
    MOE_SCORE_SQRT_SOFTPLUS = 3 /* since 1.1; DeepSeek V4's sqrt(log(1 + exp(z))) */
} moe_scoring;

enum {
    MOE_ROUTER_NORMALIZE = 1 << 0,   /* divide the chosen scores by max(their sum + norm_epsilon, norm_min) */
    MOE_ROUTER_LOGIT_BIAS = 1 << 1,  /* the router matrix has a bias */
    MOE_ROUTER_CHOICE_BIAS = 1 << 2, /* choose by score + MOE_ROLE_CHOICE_BIAS; the weights stay unbiased */
    /* The rest are since 1.1. */
    MOE_ROUTER_INPUT_SCALES = 1 << 3,  /* MOE_ROLE_ROUTER_SCALES multiplies the router's input, element by element */
    MOE_ROUTER_EXPERT_SCALES = 1 << 4, /* MOE_ROLE_EXPERT_SCALES multiplies each weight, after any normalization */
    /* With MOE_ROUTER_CHOICE_BIAS and no groups: choose by logit + bias, rather than by score + bias. */
    MOE_ROUTER_CHOOSE_BY_LOGIT = 1 << 5
};

/* Logits and scores are computed in f32 or better. Experts are ranked by score + bias, or by logit if there is no
 * choice bias; ids are written best first. Among equals, experts or groups, the lower index wins. A NaN ranks as
 * minus infinity, so the ids that are chosen are always valid and distinct. */
typedef struct moe_router {
    uint32_t struct_size;
    moe_scoring scoring;
    uint32_t flags;      /* MOE_ROUTER_* */
    uint32_t num_groups; /* equal runs of experts; 0 or 1 means no groups */
    uint32_t top_groups; /* the groups kept; experts of the others are never chosen */
    uint32_t group_top;  /* a group ranks by the sum of this many of its best scores (with the bias): 1 or 2 */
    float scaling;       /* multiplies the weights, last of all; 0 means 1 */
    float norm_epsilon;
    float norm_min;
    float jitter;
    moe_format format; /* of the router matrix */
    /* The rest are since 1.1. */
    float logit_scaling; /* multiplies the router matrix's product, before its bias; not negative, and 0 means 1 */
    /* If it is not 0, nothing is chosen: a token's ids are the row of MOE_ROLE_TOKEN_TABLE that its entry in
     * moe_run_args.token_ids names, and their scores give the weights as usual. There may be no groups, choice bias or
     * MOE_SCORE_SPARSEMIXER. A token id outside the vocabulary gives ids of -1 and weights of 0. */
    uint32_t vocab_size;
    /* With MOE_ROUTER_CHOICE_BIAS or a vocab_size. Tokens whose entry in moe_run_args.token_ids lies in this range
     * stand for images, and choose by MOE_ROLE_IMAGE_BIAS in place of that bias or the table. Both are 0 if there are
     * none. */
    uint32_t first_image_token;
    uint32_t num_image_tokens;
    float logit_cap;   /* c, for a logit of c * tanh(z / c) in place of z, which has its bias; 0 means none */
    uint32_t reserved; /* 0 */
} moe_router;

enum {
    MOE_SHARED_GATED = 1 << 0, /* weighted by sigmoid(MOE_ROLE_SHARED_WEIGHT * x) rather than by 1 */
    MOE_SHARED_BIAS = 1 << 1   /* its matrices have biases */
};

/* An expert that every token picks. It is fused into the routed experts' bank if it computes in the same way. */
typedef struct moe_shared_expert {
    uint32_t struct_size;
    uint32_t flags; /* MOE_SHARED_* */
    uint32_t intermediate_size;
    uint32_t reserved; /* 0 */
    moe_activation activation;
    moe_expert_format format;
} moe_shared_expert;

enum {
    MOE_LATENT_BIAS = 1 << 0
};

/* The routed experts work at a narrower width, between two projections. The router and the shared expert do not. */
typedef struct moe_latent {
    uint32_t struct_size;
    uint32_t flags; /* MOE_LATENT_* */
    uint32_t size;
    uint32_t reserved; /* 0 */
    moe_format in;
    moe_format out;
} moe_latent;

enum {
    MOE_LAYER_BIAS = 1 << 0,            /* the routed experts' matrices have biases */
    MOE_LAYER_WEIGHT_ON_INPUT = 1 << 1, /* a routing weight multiplies its expert's input, not its output */
    /* Matrices that arrive in f32, f16 or bf16 where this config names a quantized format are quantized as they are
     * loaded. Without the flag, that is an error. */
    MOE_LAYER_QUANTIZE = 1 << 2,
    MOE_LAYER_KEEP_SHARED_APART = 1 << 3, /* never fuse the shared expert */
    MOE_LAYER_BATCH_INVARIANT = 1 << 4,   /* a token's output bits do not depend on the rest of its batch */
    MOE_LAYER_ALLOW_INT8_INPUTS = 1 << 5, /* a backend may round activations to int8, in small blocks, for speed */
    /* Where a format declares quantized inputs, a backend may follow it or be more precise. These two take the choice
     * away, and exclude each other. The router's input is never quantized.
     *
     * FP8 inputs are made in f32. A group's scale is max(its largest magnitude, 1e-10) / 448, rounded up to a power of
     * two if the scales are MOE_E8M0, or else the stored input_scale: for an expert's gate and up, the larger of
     * theirs. A code is value * (1 / scale), to the nearest, ties to even, saturating. A group never spans tokens,
     * ranks or the pieces of a fused shared expert. The activation is quantized without first being rounded to 16
     * bits, and routing weights multiply afterwards.
     *
     * FP4 inputs are made likewise, but for their scales. With m a block's largest magnitude:
     *   MXFP4, blocks of 32: the power of two that brings m to at least 3.5 and under 7, but no less than 2^-126.
     *   NVFP4, blocks of 16: s * g, where g is the stored input_scale or else 1, and s is m * (1 / (6 * g)) rounded
     *                        to FP8 like a code. If s is 0, so are the codes.
     * Where FP4 weights meet those inputs or MXFP8 ones, each sum of an expert's gate and up is rounded to bf16 before
     * the global scales, a routing weight and the bias apply. Block-scaled GEMMs store it so, and that rounding would
     * otherwise decide some of the activation's codes. */
    MOE_LAYER_QUANTIZE_INPUTS = 1 << 6, /* exactly as declared */
    MOE_LAYER_KEEP_INPUTS = 1 << 7,     /* in 16 bits or more, whatever is declared */
    /* Every id is skipped and no routed expert is read, which leaves the router, the shared expert and the latent
     * output's bias: what a token's own rank computes when an all-to-all takes it to its experts. */
    MOE_LAYER_NO_ROUTED_EXPERTS = 1 << 8,
    /* Runs may set moe_run_args.input_codes. Every routed gate and up must declare the same inputs, which are NVFP4,
     * MXFP4, MXFP8 or, since 1.1, FP8 by groups of 128. There must be no latent width. */
    MOE_LAYER_INPUT_CODES = 1 << 9,
    /* Since 1.1. The weights can be replaced, and slots copied between layers: see "Changing a layer" in moe/moe.h. */
    MOE_LAYER_MUTABLE = 1 << 10,
    /* Since 1.1. The layer starts with an RMS norm, in f32 or better: n = x / sqrt(mean(x^2) + input_norm_epsilon). The
     * router reads n as it is. All else reads n times MOE_ROLE_INPUT_NORM, element by element and rounded to the
     * layer's dtype, even in a run that brings its own routing. It excludes MOE_LAYER_INPUT_CODES and
     * MOE_SHARED_GATED. */
    MOE_LAYER_NORMALIZE_INPUT = 1 << 11,
    /* Since 1.1. A sum passes through a like norm, with sum_norm_epsilon and MOE_ROLE_SUM_NORM. With a latent width it
     * is the routed experts' sum, before the output projection; without, it is the layer's whole output. Ranks must add
     * their sums before it: see moe_layer_sum. */
    MOE_LAYER_NORMALIZE_SUM = 1 << 12
};

/* These never change, so arrays may be sized by them. A library that comes to take more will do so only for a host that
 * sets a new flag, and on a plugin that implements a new need. */
#define MOE_MAX_EXPERTS 4096
#define MOE_MAX_TOP_K 64
#define MOE_MAX_WIDTH 262144    /* of the hidden, latent and intermediate sizes */
#define MOE_MAX_TOKENS 16777216 /* in one run */
#define MOE_MAX_VOCAB 16777216  /* since 1.1 */

/* Sizes are those of the whole layer, even when it is split over ranks. The ranks' outputs add up to the layer's. */
typedef struct moe_layer_config {
    uint32_t struct_size;
    uint32_t flags;  /* MOE_LAYER_* */
    moe_dtype dtype; /* of the input and the output: MOE_BF16, MOE_F16 or MOE_F32 */
    uint32_t hidden_size;
    uint32_t intermediate_size;
    uint32_t num_experts;
    uint32_t top_k;
    uint32_t max_tokens; /* in one run; 0 means MOE_MAX_TOKENS */
    /* Tensor parallelism splits every expert's intermediate width, on whole quantization groups if there are enough. */
    uint32_t tp_rank;
    uint32_t tp_size; /* 0 means 1 */
    /* Expert parallelism gives each rank a run of experts. Ids stay global; those of other ranks are skipped. */
    uint32_t ep_rank;
    uint32_t ep_size; /* 0 means 1 */
    moe_activation activation;
    uint32_t num_formats; /* 1 if the experts are alike, else num_experts */
    /* Since 1.1, with MOE_LAYER_MUTABLE. If it is not 0, routing chooses among this many ids rather than among the
     * experts: it counts the router's rows and the logits, and bounds top_k. An id then picks its expert through a map,
     * which moe_layer_set_expert_map changes. At first each id picks the expert of its own number, if there is one. */
    uint32_t num_ids;
    const moe_expert_format *formats;
    const moe_router *router;        /* NULL if the host always passes ids and weights */
    const moe_shared_expert *shared; /* NULL if there is none */
    const moe_latent *latent;        /* NULL if there is none */
    float input_norm_epsilon;        /* since 1.1; positive with MOE_LAYER_NORMALIZE_INPUT, and else 0 */
    float sum_norm_epsilon;          /* since 1.1; positive with MOE_LAYER_NORMALIZE_SUM, and else 0 */
    /* Since 1.1. So many more ids follow those of the experts, and have rows in the router. Each picks an expert that
     * has no weights and returns its input, as in LongCat. The first rank computes them, even with
     * MOE_LAYER_NO_ROUTED_EXPERTS. There may be no latent width or num_ids, and MOE_MAX_EXPERTS bounds all the ids. */
    uint32_t num_identity_experts;
    uint32_t reserved; /* 0 */
} moe_layer_config;

/* The matrices of a layer, as rows x columns. H is the hidden size, W the latent size or else H, I the expert's width.
 */
typedef enum moe_role {
    MOE_ROLE_GATE = 0,          /* I x W, for each expert */
    MOE_ROLE_UP = 1,            /* I x W, for each expert */
    MOE_ROLE_DOWN = 2,          /* W x I, for each expert */
    MOE_ROLE_SHARED_GATE = 3,   /* I x H */
    MOE_ROLE_SHARED_UP = 4,     /* I x H */
    MOE_ROLE_SHARED_DOWN = 5,   /* H x I */
    MOE_ROLE_SHARED_WEIGHT = 6, /* 1 x H, in any format */
    MOE_ROLE_ROUTER = 7,        /* experts x H */
    MOE_ROLE_CHOICE_BIAS = 8,   /* 1 x experts, in f32, f16 or bf16 */
    MOE_ROLE_LATENT_IN = 9,     /* W x H */
    MOE_ROLE_LATENT_OUT = 10,   /* H x W */
    MOE_ROLE_LINEAR = 11,       /* outputs x inputs: the one matrix of the linear op in moe/ops.h */
    /* The rest are since 1.1. The vectors are in f32, f16 or bf16. */
    MOE_ROLE_ROUTER_SCALES = 12, /* 1 x H */
    MOE_ROLE_EXPERT_SCALES = 13, /* 1 x experts */
    MOE_ROLE_INPUT_NORM = 14,    /* 1 x H */
    MOE_ROLE_IMAGE_BIAS = 15,    /* 1 x experts */
    /* vocab_size x top_k. Its codes are ids, in MOE_INT32 or MOE_INT64, and its format stays zero. An id that the
     * router does not have is an error; one that a row repeats counts twice. */
    MOE_ROLE_TOKEN_TABLE = 16,
    MOE_ROLE_SUM_NORM = 17 /* 1 x W */
} moe_role;

MOE_END_DECLS

#endif
