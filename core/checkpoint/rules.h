/* Which quantization scheme a module has. Every producer's targets, exclusions and overrides become one ordered list
 * of rules, of which the first that matches the module's name wins. */
#ifndef MOE_CHECKPOINT_RULES_H
#define MOE_CHECKPOINT_RULES_H

#include "checkpoint/json.h"
#include "checkpoint/module.h"

/* One way to quantize and store a matrix. A NULL scheme means that the matrix is not quantized. */
typedef struct moe_scheme {
    moe_format format;
    uint32_t layout; /* what else `view` needs to know; each format has its own flags */
    void (*view)(const moe_module *module, uint32_t layout, moe_matrix *matrix);
    /* Why we cannot compute it, or NULL. That matters only if an MoE layer uses it: attention may have 7 bits. */
    char *refusal;
    struct moe_scheme *next; /* in the list that owns it */
} moe_scheme;

typedef enum moe_syntax {
    MOE_MATCH_NAME, /* the whole name, or with `match_components` any run of its dot-separated components */
    MOE_MATCH_SUBSTRING,
    MOE_MATCH_GLOB,  /* '*' crosses dots */
    MOE_MATCH_REGEX, /* anchored at the start only, as Python's re.match */
    MOE_MATCH_REGEX_SEARCH
} moe_syntax;

typedef struct moe_rules {
    const moe_scheme *otherwise; /* where no rule matches */
    const moe_scheme *usual;     /* for a matrix that is stored quantized although the rules say that it is not */
    /* Where two declarations disagree, that of the second: for a matrix whose tensors do not fit its own scheme. */
    const moe_scheme *rival;
    bool match_components;
    bool match_stacks; /* a rule for "mlp.experts" or "mlp.experts.down_proj" covers each expert */
    /* Its producer made gate_proj and up_proj of the two halves of a fused matrix, even of an interleaved one. */
    bool splits_in_halves;

    /* Private. */
    struct moe_rule *list; /* once sealed: the names in sorted order, then the patterns by their scope */
    size_t count;
    size_t capacity;
    size_t num_names;
    size_t compiled_bytes;
    bool names_experts[MOE_MAX_LAYERS + 1]; /* a name may single out experts of that layer; the last is for any */
    struct moe_rule_memory *memory;         /* NULL if no pattern needs it */
    moe_scheme *schemes;
} moe_rules;

/* Reads a scheme from `json`. Whatever `read` refuses becomes the scheme's refusal, and no fault. If `read` sets no
 * `view`, the result is NULL: not quantized. */
typedef void moe_scheme_reader(moe_json json, const void *context, moe_scheme *scheme);
const moe_scheme *moe_rules_scheme(moe_rules *rules, moe_json json, moe_scheme_reader *read, const void *context);

/* Appends a rule. `origin` is where the text came from, for messages. */
void moe_rules_add(moe_rules *rules, moe_json origin, moe_syntax syntax, const char *text, const moe_scheme *scheme);

/* Appends a regular expression if the text starts with "re:", else a glob if it has wildcards, else a name. */
void moe_rules_add_any(moe_rules *rules, moe_json origin, const char *text, const moe_scheme *scheme);

/* Appends each text of a list in that way, as not quantized. */
void moe_rules_exclude(moe_rules *rules, moe_json list);

/* Ends the adding. */
void moe_rules_seal(moe_rules *rules, moe_fault *fault);
void moe_rules_free(moe_rules *rules);

#endif
