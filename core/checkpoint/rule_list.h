/* The list inside a moe_rules, which rules.c builds and matcher.c searches. */
#ifndef MOE_CHECKPOINT_RULE_LIST_H
#define MOE_CHECKPOINT_RULE_LIST_H

#include "checkpoint/rules.h"
#include "moe/config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* How seldom a pattern need be tried. A lower value is the number of the only expert that it can match. */
enum {
    MOE_REACH_NONE = MOE_MAX_EXPERTS, /* never: it names an expert that no model has */
    MOE_REACH_ALIKE,                  /* on one expert for each length of number */
    MOE_REACH_EACH,                   /* on each expert */
    MOE_REACH_EACH_ONCE               /* on each expert, but in one layer for each length of number */
};

enum {
    MOE_NUMBER_LENGTHS = 4 /* layers and experts have up to so many digits */
};

typedef struct moe_rule {
    char *text;
    pcre2_code *regex;
    const moe_scheme *scheme;
    uint32_t rank; /* the lowest wins */
    uint32_t cost; /* what one step of matching it counts as: 1, or more if a step can be long */
    moe_syntax syntax;
    uint32_t layer; /* the only one that it can match in, or MOE_ANY_NUMBER */
    uint32_t reach; /* MOE_REACH_* */
} moe_rule;

/* The first rule of MOE_REACH_EACH_ONCE that a matrix was found to match. */
typedef struct moe_remembered {
    bool is_known;
    uint32_t steps;       /* that it took to find out */
    const moe_rule *rule; /* NULL for none */
} moe_remembered;

typedef struct moe_rule_memory {
    moe_remembered of[MOE_NUMBER_LENGTHS][MOE_MAX_EXPERTS][MOE_ROLE_DOWN + 1]; /* first by the layer's digits */
} moe_rule_memory;

/* Patterns are sorted by this, and then by rank. */
static inline uint64_t moe_rule_group(uint32_t layer, uint32_t reach)
{
    return (uint64_t)layer << 32 | reach;
}

#endif
