/* The weights that a layer should hold as it is changed: each comes from one of two draws, and one may have a flaw. */
#ifndef MOE_VERIFY_RECIPE_H
#define MOE_VERIFY_RECIPE_H

#include "synthetic.h"

enum {
    RECIPE_MAX_EXPERTS = 16
};

typedef enum flaw {
    FLAW_NONE,
    FLAW_SHAPE,
    FLAW_FORMAT,
    FLAW_ABSENT,    /* the host's callback fails */
    FLAW_NAN_SCALE, /* in the last row, which is the last to be read */
    FLAW_GROUP_MAP, /* the last column's group does not exist */
    NUM_FLAWS
} flaw;

/* What a flawed matrix is called, and so what an error must contain. */
#define FLAWED_NAME "the flawed matrix"

/* Both draws, and the flawed arrays made so far. */
typedef struct pantry {
    const moe_layer_config *config;
    moe_weights draws[2];
    struct flawed_array *flawed;
} pantry;

typedef struct origin {
    uint32_t draw;
    uint32_t expert;
} origin;

/* A value: copy it, and change the copy. */
typedef struct recipe {
    pantry *from;
    origin experts[RECIPE_MAX_EXPERTS];
    uint32_t router_draw; /* of all that moe_layer_set_router replaces */
    uint32_t other_draw;
    flaw flaw;
    moe_role flawed_role; /* of the last expert, if it is an expert's */
} recipe;

/* Gives the recipe that takes everything from the first draw. */
recipe pantry_open(pantry *self, const moe_layer_config *config, synthetic_options options);
void pantry_close(pantry *self);

/* Gives an expert other codes, scales and global scales than it has. */
void recipe_replace_expert(recipe *self, uint32_t expert);
void recipe_replace_all(recipe *self);

/* The recipe must outlive them. */
moe_weights recipe_weights(const recipe *self);

/* "a NaN scale" and so on; NULL if a matrix of this format cannot have the flaw. */
const char *flaw_name(flaw kind, const moe_format *format);

#endif
