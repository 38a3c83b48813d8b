/* Seeded random weights for any layer config, scaled so that inputs of variance 1 give outputs of about that size.
 *
 * A role's matrices are overlapping windows on one pool of random codes and one of scales. So a layer of any size
 * takes a few megabytes and milliseconds, and yet no two of its rows or experts are alike. */
#ifndef MOE_VERIFY_SYNTHETIC_H
#define MOE_VERIFY_SYNTHETIC_H

#include "basics.h"

enum {
    SYNTHETIC_SAME_MAPS = 1 << 0,        /* gate and up have the same activation order */
    SYNTHETIC_NEGATIVE_SCALES = 1 << 1,  /* half of the scales, as AutoRound writes them */
    SYNTHETIC_TINY_SCALES = 1 << 2,      /* near 1e-23, in every third expert */
    SYNTHETIC_SUBNORMAL = 1 << 3,        /* FP8 codes and FP8 scales lie around the smallest normal number */
    SYNTHETIC_UNQUANTIZED = 1 << 4,      /* experts come in bf16 whatever the config says, for MOE_LAYER_QUANTIZE */
    SYNTHETIC_OWN_INPUT_SCALES = 1 << 5, /* static ones differ from matrix to matrix */
    SYNTHETIC_EVEN_ROUTING = 1 << 6,     /* the router's biases are too small to favour any expert */
    SYNTHETIC_OUTLIERS = 1 << 7 /* with SYNTHETIC_UNQUANTIZED: gate and up are 100 times smaller in outlier channels */
};

/* Trained models have a few channels whose activations dwarf the rest. These four lie at different places in a group.
 */
static inline bool is_outlier_channel(uint32_t channel)
{
    return channel == 5 || channel == 638 || channel == 1184 || channel == 2047;
}

typedef struct synthetic_options {
    uint64_t seed;
    uint32_t flags;   /* SYNTHETIC_* */
    float inner_gain; /* multiplies the gate and up matrices; 0 means 1 */
    float down_gain;  /* the same for down */
} synthetic_options;

/* The config must be valid by the time that a matrix is asked for, and must outlive the weights.
 * MOE_ROLE_LINEAR gives the up matrix of the first expert. */
moe_weights synthetic_open(const moe_layer_config *config, synthetic_options options);
void synthetic_close(moe_weights *weights);

#endif
