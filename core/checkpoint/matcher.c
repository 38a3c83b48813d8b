#include "checkpoint/matcher.h"

#include "checkpoint/pattern_scope.h"
#include "checkpoint/rule_list.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_STEPS = 128,        /* the first allowance of a regular expression on a name; most take no more */
    BACKTRACKING_COST = 2,    /* the first allowance is seldom used up, and the later ones nearly always are */
    MAX_MATCH_KIB = 64 << 10, /* of backtracking state */
};

struct moe_matcher {
    const moe_rules *rules;
    uint32_t layer;
    moe_namer *name;
    const void *context;
    const char *file;
    moe_fault *fault;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    uint64_t steps;                                              /* so far */
    moe_remembered alike[MOE_NUMBER_LENGTHS][MOE_ROLE_DOWN + 1]; /* by the digits of an expert's number */

    /* The matrix in hand. */
    moe_role role;
    uint32_t expert;
    moe_aliases aliases; /* none until they are needed */
};

moe_matcher *moe_matcher_open(const moe_rules *rules, uint32_t layer, moe_namer *name, const void *context,
                              const char *file, moe_fault *fault)
{
    moe_matcher *matcher = moe_allocated(fault, malloc(sizeof *matcher));
    if (!matcher)
        return NULL;
    *matcher = (moe_matcher){
        .rules = rules,
        .layer = layer,
        .name = name,
        .context = context,
        .file = file,
        .fault = fault,
        .match = moe_allocated(fault, pcre2_match_data_create(1, NULL)),
        .limits = moe_allocated(fault, pcre2_match_context_create(NULL)),
    };
    if (fault->status) {
        moe_matcher_close(matcher);
        return NULL;
    }
    pcre2_set_heap_limit(matcher->limits, MAX_MATCH_KIB);
    return matcher;
}

void moe_matcher_close(moe_matcher *matcher)
{
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->limits);
    free(matcher);
}

/* ---- One pattern on one name ---- */

/* Steps are counted and not timed, so that a file which one machine accepts, every machine does, under any load. */
static bool may_spend(moe_matcher *matcher, const moe_rule *rule, uint32_t steps, const char *name)
{
    matcher->steps += (uint64_t)steps * rule->cost;
    if (matcher->steps > MOE_MAX_LAYER_STEPS)
        moe_fault_set(matcher->fault, MOE_ERROR_UNSUPPORTED,
                      "%s: the patterns pass the limit of %d steps of matching for a layer, when \"%.200s\" meets %s",
                      matcher->file, MOE_MAX_LAYER_STEPS, rule->text, name);
    return !matcher->fault->status;
}

/* A match cannot be interrupted, so it gets a small allowance first and then larger ones. */
static bool regex_matches(moe_matcher *matcher, const moe_rule *rule, const char *name)
{
    int result = PCRE2_ERROR_MATCHLIMIT;
    for (uint32_t steps = LEAST_STEPS;
         result == PCRE2_ERROR_MATCHLIMIT && steps <= MOE_MAX_MATCH_STEPS &&
         may_spend(matcher, rule, steps == LEAST_STEPS ? steps : steps * BACKTRACKING_COST, name);
         steps *= 2) {
        pcre2_set_match_limit(matcher->limits, steps);
        result =
            pcre2_match(rule->regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, matcher->match, matcher->limits);
    }
    if (result == PCRE2_ERROR_NOMEMORY) {
        moe_allocated(matcher->fault, NULL);
    } else if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
        moe_fault_set(matcher->fault, MOE_ERROR_UNSUPPORTED,
                      "%s: the pattern \"%.200s\" passes the limit on backtracking when it meets %s", matcher->file,
                      rule->text, name);
    }
    return result >= 0;
}

static bool pattern_matches(moe_matcher *matcher, const moe_rule *rule, const char *name)
{
    if (rule->regex)
        return regex_matches(matcher, rule, name);
    if (!may_spend(matcher, rule, LEAST_STEPS, name))
        return false;
    return rule->syntax == MOE_MATCH_GLOB ? fnmatch(rule->text, name, FNM_NOESCAPE) == 0
                                          : strstr(name, rule->text) != NULL;
}

/* ---- Names ---- */

/* The better of `best` and the first rule that names the `length` bytes at `text`. */
static const moe_rule *look_up(const moe_rules *rules, const char *text, size_t length, const moe_rule *best)
{
    size_t low = 0;
    for (size_t high = rules->num_names; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (strncmp(rules->list[middle].text, text, length) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == rules->num_names)
        return best;
    const moe_rule *rule = &rules->list[low];
    const bool same = strncmp(rule->text, text, length) == 0 && rule->text[length] == '\0';
    return same && (!best || rule->rank < best->rank) ? rule : best;
}

static const moe_rule *match_names(const moe_rules *rules, const char *name, const moe_rule *best)
{
    const size_t length = strlen(name);
    if (!rules->match_components)
        return look_up(rules, name, length, best);
    for (size_t start = 0; start < length; start += strcspn(name + start, ".") + 1)
        for (size_t end = start + 1; end <= length; end++)
            if (end == length || name[end] == '.')
                best = look_up(rules, name + start, end - start, best);
    return best;
}

/* ---- The matrix in hand. Each step takes the best rule so far, which may be NULL, and gives the new best. ---- */

static const moe_aliases *aliases_of(moe_matcher *matcher)
{
    if (matcher->aliases.count == 0)
        matcher->name(matcher->context, matcher->role, matcher->expert, &matcher->aliases);
    return &matcher->aliases;
}

static const moe_rule *try_names(moe_matcher *matcher, const moe_rule *best)
{
    for (uint32_t i = 0; matcher->rules->num_names && i < aliases_of(matcher)->count; i++)
        best = match_names(matcher->rules, matcher->aliases.names[i], best);
    return best;
}

static size_t start_of_group(const moe_rules *rules, uint64_t group)
{
    size_t low = rules->num_names;
    for (size_t high = rules->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (moe_rule_group(rules->list[middle].layer, rules->list[middle].reach) < group)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const moe_rule *try_group(moe_matcher *matcher, uint32_t layer, uint32_t reach, const moe_rule *best)
{
    const moe_rules *rules = matcher->rules;
    for (size_t p = start_of_group(rules, moe_rule_group(layer, reach)); p < rules->count; p++) {
        const moe_rule *rule = &rules->list[p];
        if (rule->layer != layer || rule->reach != reach || (best && best->rank < rule->rank) || matcher->fault->status)
            break;
        for (uint32_t i = 0; i < aliases_of(matcher)->count; i++)
            if (pattern_matches(matcher, rule, matcher->aliases.names[i]))
                return rule;
    }
    return best;
}

static const moe_rule *try_patterns(moe_matcher *matcher, uint32_t reach, const moe_rule *best)
{
    return try_group(matcher, MOE_ANY_NUMBER, reach, try_group(matcher, matcher->layer, reach, best));
}

static const moe_rule *try_remembered(moe_matcher *matcher, uint32_t reach, moe_remembered *memory,
                                      const moe_rule *best)
{
    /* What is remembered still counts, so that the limit does not depend on which layers were asked for before. */
    if (memory->is_known && matcher->steps + memory->steps <= MOE_MAX_LAYER_STEPS) {
        matcher->steps += memory->steps;
    } else {
        const uint64_t before = matcher->steps;
        memory->rule = try_patterns(matcher, reach, NULL);
        memory->is_known = !matcher->fault->status;
        memory->steps = (uint32_t)(matcher->steps - before);
    }
    return memory->rule && (!best || memory->rule->rank < best->rank) ? memory->rule : best;
}

static int extra_digits(uint32_t number)
{
    return (number >= 10) + (number >= 100) + (number >= 1000);
}

static const moe_rule *rule_of_expert(moe_matcher *matcher)
{
    const moe_rules *rules = matcher->rules;
    const bool names_experts = rules->names_experts[matcher->layer] || rules->names_experts[MOE_MAX_LAYERS];
    moe_remembered *alike = &matcher->alike[extra_digits(matcher->expert)][matcher->role];
    if (!alike->is_known)
        *alike = (moe_remembered){
            .is_known = true,
            .rule = try_patterns(matcher, MOE_REACH_ALIKE, names_experts ? NULL : try_names(matcher, NULL))};

    const moe_rule *best = names_experts ? try_names(matcher, alike->rule) : alike->rule;
    best = try_patterns(matcher, MOE_REACH_EACH, try_patterns(matcher, matcher->expert, best));
    if (!rules->memory)
        return best;
    moe_remembered *memory = &rules->memory->of[extra_digits(matcher->layer)][matcher->expert][matcher->role];
    return try_remembered(matcher, MOE_REACH_EACH_ONCE, memory, best);
}

static const moe_rule *rule_of_single(moe_matcher *matcher)
{
    const moe_rule *best = try_names(matcher, NULL);
    for (uint32_t reach = MOE_REACH_ALIKE; reach <= MOE_REACH_EACH_ONCE; reach++)
        best = try_patterns(matcher, reach, best);
    return best;
}

const moe_scheme *moe_matcher_find(moe_matcher *matcher, moe_role role, uint32_t expert)
{
    matcher->role = role;
    matcher->expert = expert;
    matcher->aliases.count = 0;
    const moe_rule *best = role <= MOE_ROLE_DOWN ? rule_of_expert(matcher) : rule_of_single(matcher);
    return best ? best->scheme : matcher->rules->otherwise;
}
