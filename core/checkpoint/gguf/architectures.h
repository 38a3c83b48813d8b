/* What each of llama.cpp's MoE architectures computes where a file's keys and tensors do not say. */
#ifndef MOE_CHECKPOINT_GGUF_ARCHITECTURES_H
#define MOE_CHECKPOINT_GGUF_ARCHITECTURES_H

#include "moe/config.h"

enum {
    MOE_GGUF_NORMALIZES = 1 << 0,        /* unless expert_weights_norm says otherwise */
    MOE_GGUF_SIGMOID_IF_BIASED = 1 << 1, /* unless expert_gating_func says otherwise */
    MOE_GGUF_WEIGHT_ON_INPUT = 1 << 2,
    MOE_GGUF_CLAMPS_GATE = 1 << 3,   /* swiglu_clamp_exp limits the gate before its function, and not after */
    MOE_GGUF_CLAMPS_SHARED = 1 << 4, /* swiglu_clamp_shexp is the same if it is absent */
    MOE_GGUF_FUSED_SHARED = 1 << 5,  /* ffn_up_shexp may have the gate's rows first */
    MOE_GGUF_AVERAGES_SHARED = 1 << 6,
    MOE_GGUF_CHOOSES_BY_LOGIT = 1 << 7,
    MOE_GGUF_LIKE_GEMMA4 = 1 << 8,    /* an input norm, scales on the router's input, and on each expert's weight */
    MOE_GGUF_LONE_EXPERT_RAW = 1 << 9 /* with a top-k of 1, nothing is normalized */
};

typedef struct moe_gguf_architecture {
    const char *names; /* separated by '|' */
    moe_scoring scoring;
    uint32_t flags; /* MOE_GGUF_* */
    moe_activation activation;
    float norm_epsilon; /* 0 if the sum of the scores has a floor instead */
    /* The tokens that choose by exp_probs_b_vl, in the family's tokenizer. No key names them. */
    uint32_t first_image_token;
    uint32_t num_image_tokens;
} moe_gguf_architecture;

/* By general.architecture. NULL if there is none. */
const moe_gguf_architecture *moe_gguf_architecture_find(const char *name);

#endif
