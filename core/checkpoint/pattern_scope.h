/* What a rule's text alone tells about the names that it can match. A large model has 70,000 expert matrices and
 * hundreds of rules; this is how nearly all of those pairs go untried. */
#ifndef MOE_CHECKPOINT_PATTERN_SCOPE_H
#define MOE_CHECKPOINT_PATTERN_SCOPE_H

#include <stdbool.h>
#include <stdint.h>

#define MOE_ANY_LAYER UINT32_MAX

/* Both fields err on the side of more matching. */
typedef struct moe_pattern_scope {
    uint32_t layer;           /* the only layer that it can match in, or MOE_ANY_LAYER */
    bool tells_experts_apart; /* it may treat two experts differently, though their numbers are equally long */
} moe_pattern_scope;

/* Serves names, substrings and globs too: what is special in a regular expression alone never occurs in a name. */
moe_pattern_scope moe_pattern_scope_of(const char *text, bool is_regex);

#endif
