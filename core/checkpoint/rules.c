#include "checkpoint/rules.h"

#include "checkpoint/pattern_scope.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_STEPS = 128,       /* what any trial of a pattern on a name is charged; most take no more */
    MAX_MATCH_KIB = 64 << 10 /* of backtracking state */
};

typedef struct moe_rule {
    char *text;
    pcre2_code *regex;
    const moe_scheme *scheme;
    size_t rank; /* the lowest wins */
    moe_syntax syntax;
    moe_pattern_scope scope;
} moe_rule;

/* ---- Building ---- */

const moe_scheme *moe_rules_scheme(moe_rules *rules, moe_json json, moe_scheme_reader *read, const void *context)
{
    moe_fault *outer = json.fault;
    moe_scheme *scheme = outer->status ? NULL : moe_allocated(outer, calloc(1, sizeof *scheme));
    if (!scheme)
        return NULL;
    moe_error cause;
    moe_fault inner = {.error = &cause};
    json.fault = &inner;
    read(json, context, scheme);
    scheme->next = rules->schemes;
    rules->schemes = scheme;

    if (inner.status == MOE_ERROR_UNSUPPORTED)
        scheme->refusal = moe_allocated(outer, strdup(cause.message));
    else if (inner.status)
        moe_fault_set(outer, inner.status, "%s", cause.message);
    return scheme->view || scheme->refusal ? scheme : NULL;
}

static pcre2_code *compile(moe_rules *rules, moe_json origin, const char *text, bool anchored)
{
    int code = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *regex =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, anchored ? PCRE2_ANCHORED : 0, &code, &offset, NULL);
    if (!regex && code != PCRE2_ERROR_HEAP_FAILED) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(code, cause, sizeof cause);
        moe_json_invalid(origin, "\"%.200s\" is not a regular expression: %s", text, (const char *)cause);
    }
    size_t bytes = 0;
    if (regex && pcre2_pattern_info(regex, PCRE2_INFO_SIZE, &bytes) == 0)
        rules->compiled_bytes += bytes;
    if (rules->compiled_bytes > MOE_MAX_COMPILED_BYTES)
        moe_fault_set(origin.fault, MOE_ERROR_UNSUPPORTED,
                      "%s: %s: the limit for all regular expressions, once compiled, is %d bytes", origin.file,
                      origin.field, MOE_MAX_COMPILED_BYTES);
    return moe_allocated(origin.fault, regex);
}

static bool make_room(moe_rules *rules, moe_fault *fault)
{
    if (rules->count < rules->capacity)
        return true;
    const size_t capacity = rules->capacity * 2 + 64;
    moe_rule *list = moe_allocated(fault, realloc(rules->list, capacity * sizeof *list));
    if (list) {
        rules->list = list;
        rules->capacity = capacity;
    }
    return list != NULL;
}

void moe_rules_add(moe_rules *rules, moe_json origin, moe_syntax syntax, const char *text, const moe_scheme *scheme)
{
    if (rules->count == MOE_MAX_RULES)
        moe_fault_set(origin.fault, MOE_ERROR_UNSUPPORTED, "%s: %s: the limit is %d targets, exclusions and overrides",
                      origin.file, origin.field, MOE_MAX_RULES);
    if (strlen(text) > MOE_MAX_PATTERN_BYTES)
        moe_fault_set(origin.fault, MOE_ERROR_UNSUPPORTED, "%s: %s: the limit for a pattern is %d bytes", origin.file,
                      origin.field, MOE_MAX_PATTERN_BYTES);
    if (origin.fault->status || !make_room(rules, origin.fault))
        return;
    const bool is_regex = syntax == MOE_MATCH_REGEX || syntax == MOE_MATCH_REGEX_SEARCH;
    /* "model.layers.1." names a whole layer. ModelOpt 0.47 also writes names that end in a dot, a NUL and a marker. */
    size_t length = strlen(text);
    if (syntax == MOE_MATCH_NAME && rules->match_components && length > 0 && text[length - 1] == '.')
        length--;
    rules->list[rules->count] = (moe_rule){
        .text = moe_allocated(origin.fault, strndup(text, length)),
        .regex = is_regex ? compile(rules, origin, text, syntax == MOE_MATCH_REGEX) : NULL,
        .scheme = scheme,
        .rank = rules->count,
        .syntax = syntax,
        .scope = moe_pattern_scope_of(text, is_regex),
    };
    rules->count++;
    rules->num_names += syntax == MOE_MATCH_NAME;
}

void moe_rules_add_any(moe_rules *rules, moe_json origin, const char *text, const moe_scheme *scheme)
{
    if (strncmp(text, "re:", 3) == 0)
        moe_rules_add(rules, origin, MOE_MATCH_REGEX, text + 3, scheme);
    else
        moe_rules_add(rules, origin, strpbrk(text, "*?[") ? MOE_MATCH_GLOB : MOE_MATCH_NAME, text, scheme);
}

static void exclude(moe_json entry, void *rules)
{
    moe_rules_add_any(rules, entry, moe_json_text(entry, ""), NULL);
}

void moe_rules_exclude(moe_rules *rules, moe_json list)
{
    moe_json_each(list, exclude, rules);
}

static int compare_rules(const void *left, const void *right)
{
    const moe_rule *a = left;
    const moe_rule *b = right;
    int order = (a->syntax != MOE_MATCH_NAME) - (b->syntax != MOE_MATCH_NAME);
    if (order == 0 && a->syntax == MOE_MATCH_NAME)
        order = strcmp(a->text, b->text);
    return order ? order : (a->rank > b->rank) - (a->rank < b->rank);
}

void moe_rules_seal(moe_rules *rules)
{
    if (rules->count)
        qsort(rules->list, rules->count, sizeof *rules->list, compare_rules);
}

void moe_rules_free(moe_rules *rules)
{
    for (size_t i = 0; i < rules->count; i++) {
        free(rules->list[i].text);
        pcre2_code_free(rules->list[i].regex);
    }
    free(rules->list);
    while (rules->schemes) {
        moe_scheme *first = rules->schemes;
        rules->schemes = first->next;
        free(first->refusal);
        free(first);
    }
}

/* ---- Matching ---- */

struct moe_matcher {
    const moe_rules *rules;
    const char *file;
    moe_fault *fault;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    size_t steps;
    bool tells_experts_apart;
    size_t num_patterns;
    const moe_rule *patterns[]; /* those that can match in this layer, by rank */
};

moe_matcher *moe_matcher_open(const moe_rules *rules, uint32_t layer, const char *file, moe_fault *fault)
{
    const size_t most = rules->count - rules->num_names;
    moe_matcher *matcher = moe_allocated(fault, malloc(sizeof *matcher + most * sizeof(const moe_rule *)));
    if (!matcher)
        return NULL;
    *matcher = (moe_matcher){
        .rules = rules,
        .file = file,
        .fault = fault,
        .match = moe_allocated(fault, pcre2_match_data_create(1, NULL)),
        .limits = moe_allocated(fault, pcre2_match_context_create(NULL)),
    };
    if (matcher->limits)
        pcre2_set_heap_limit(matcher->limits, MAX_MATCH_KIB);
    for (size_t i = 0; i < rules->count; i++) {
        const moe_rule *rule = &rules->list[i];
        if (rule->scope.layer != layer && rule->scope.layer != MOE_ANY_LAYER)
            continue;
        matcher->tells_experts_apart |= rule->scope.tells_experts_apart;
        if (i >= rules->num_names)
            matcher->patterns[matcher->num_patterns++] = rule;
    }
    if (!fault->status)
        return matcher;
    moe_matcher_close(matcher);
    return NULL;
}

void moe_matcher_close(moe_matcher *matcher)
{
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->limits);
    free(matcher);
}

bool moe_matcher_tells_experts_apart(const moe_matcher *matcher)
{
    return matcher->tells_experts_apart;
}

static bool spend(moe_matcher *matcher, uint32_t steps, const char *name)
{
    matcher->steps += steps;
    if (matcher->steps > MOE_MAX_LAYER_STEPS)
        moe_fault_set(matcher->fault, MOE_ERROR_UNSUPPORTED,
                      "%s: at %s, the %zu patterns that apply to this layer pass the limit of %d matching steps",
                      matcher->file, name, matcher->num_patterns, MOE_MAX_LAYER_STEPS);
    return !matcher->fault->status;
}

/* PCRE2 does not tell how many steps a match took, so it gets a small allowance first and then larger ones. */
static bool regex_matches(moe_matcher *matcher, const moe_rule *rule, const char *name)
{
    int result = PCRE2_ERROR_MATCHLIMIT;
    for (uint32_t steps = LEAST_STEPS;
         result == PCRE2_ERROR_MATCHLIMIT && steps <= MOE_MAX_MATCH_STEPS && spend(matcher, steps, name); steps *= 4) {
        pcre2_set_match_limit(matcher->limits, steps);
        result =
            pcre2_match(rule->regex, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, matcher->match, matcher->limits);
    }
    if (result == PCRE2_ERROR_NOMEMORY)
        moe_allocated(matcher->fault, NULL);
    else if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        moe_fault_set(matcher->fault, MOE_ERROR_UNSUPPORTED,
                      "%s: the pattern \"%.200s\" passes the limit on backtracking when it meets %s", matcher->file,
                      rule->text, name);
    return result >= 0;
}

static bool pattern_matches(moe_matcher *matcher, const moe_rule *rule, const char *name)
{
    if (rule->regex)
        return regex_matches(matcher, rule, name);
    if (!spend(matcher, LEAST_STEPS + (uint32_t)strlen(rule->text), name))
        return false;
    return rule->syntax == MOE_MATCH_GLOB ? fnmatch(rule->text, name, FNM_NOESCAPE) == 0
                                          : strstr(name, rule->text) != NULL;
}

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

const moe_scheme *moe_matcher_find(moe_matcher *matcher, const moe_aliases *aliases)
{
    const moe_rule *best = NULL;
    for (uint32_t i = 0; i < aliases->count && matcher->rules->num_names; i++)
        best = match_names(matcher->rules, aliases->names[i], best);
    for (size_t p = 0; p < matcher->num_patterns && !matcher->fault->status; p++) {
        const moe_rule *rule = matcher->patterns[p];
        if (best && best->rank < rule->rank)
            break;
        for (uint32_t i = 0; i < aliases->count; i++)
            if (pattern_matches(matcher, rule, aliases->names[i]))
                return rule->scheme;
    }
    return best ? best->scheme : matcher->rules->otherwise;
}
