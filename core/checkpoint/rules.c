#include "checkpoint/rules.h"

#include "base/numeric.h"
#include "checkpoint/pattern_scope.h"
#include "checkpoint/rule_list.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* One step of PCRE2's may pass over every alternative of a group, and through any number of items that take no letter,
 * such as "\B" and "$". So many bytes of the first, or of the second, take about as long as a usual step. */
enum {
    BYTES_PER_STEP = 256,
    EMPTY_ITEMS_PER_STEP = 4
};

static uint32_t cost_of_a_step(const char *text, size_t compiled_bytes)
{
    size_t empty_items = 0;
    for (const char *at = text; *at; at++) {
        const bool is_escape = at[0] == '\\' && at[1];
        empty_items += is_escape ? strchr("bBAZzGK", at[1]) != NULL : strchr("^$", at[0]) != NULL;
        at += is_escape;
    }
    return (uint32_t)(1 + compiled_bytes / BYTES_PER_STEP + empty_items / EMPTY_ITEMS_PER_STEP);
}

static void compile(moe_rules *rules, moe_json origin, const char *text, moe_rule *rule)
{
    /* PCRE2's own search would start its count of steps anew at each letter. */
    char *search = NULL;
    if (rule->syntax == MOE_MATCH_REGEX_SEARCH && asprintf(&search, ".*?(?:%s)", text) < 0) {
        moe_allocated(origin.fault, NULL);
        return;
    }
    int code = 0;
    PCRE2_SIZE offset = 0;
    rule->regex = pcre2_compile((PCRE2_SPTR)(search ? search : text), PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &code,
                                &offset, NULL);
    free(search);
    if (!rule->regex && code != PCRE2_ERROR_HEAP_FAILED) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(code, cause, sizeof cause);
        moe_json_invalid(origin, "\"%.200s\" is not a regular expression: %s", text, (const char *)cause);
    }
    if (!moe_allocated(origin.fault, rule->regex))
        return;
    size_t bytes = 0;
    pcre2_pattern_info(rule->regex, PCRE2_INFO_SIZE, &bytes);
    rule->cost = cost_of_a_step(text, bytes);
    rules->compiled_bytes += bytes;
    if (rules->compiled_bytes > MOE_MAX_COMPILED_BYTES)
        moe_fault_set(origin.fault, MOE_ERROR_UNSUPPORTED,
                      "%s: %s: the limit for all regular expressions, once compiled, is %d bytes", origin.file,
                      origin.field, MOE_MAX_COMPILED_BYTES);
}

static uint32_t reach_of(const moe_pattern_scope *scope)
{
    if (scope->expert.only != MOE_ANY_NUMBER)
        return MOE_MIN(scope->expert.only, MOE_REACH_NONE);
    if (!scope->expert.tells_apart)
        return MOE_REACH_ALIKE;
    return scope->layer.tells_apart || scope->layer.only != MOE_ANY_NUMBER ? MOE_REACH_EACH : MOE_REACH_EACH_ONCE;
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
    if (strnlen(text, MOE_MAX_PATTERN_BYTES + 1) > MOE_MAX_PATTERN_BYTES)
        moe_fault_set(origin.fault, MOE_ERROR_UNSUPPORTED, "%s: %s: the limit for a pattern is %d bytes", origin.file,
                      origin.field, MOE_MAX_PATTERN_BYTES);
    if (origin.fault->status || !make_room(rules, origin.fault))
        return;
    const bool is_regex = syntax == MOE_MATCH_REGEX || syntax == MOE_MATCH_REGEX_SEARCH;
    /* "model.layers.1." names a whole layer. ModelOpt 0.47 also writes names that end in a dot, a NUL and a marker. */
    size_t length = strlen(text);
    if (syntax == MOE_MATCH_NAME && rules->match_components && length > 0 && text[length - 1] == '.')
        length--;
    const moe_pattern_scope scope = moe_pattern_scope_of(text, is_regex);
    moe_rule *rule = &rules->list[rules->count];
    *rule = (moe_rule){
        .text = moe_allocated(origin.fault, strndup(text, length)),
        .scheme = scheme,
        .rank = (uint32_t)rules->count++,
        .cost = (uint32_t)(1 + length / BYTES_PER_STEP),
        .syntax = syntax,
        .layer = scope.layer.only,
        .reach = reach_of(&scope),
    };
    if (is_regex)
        compile(rules, origin, text, rule);
    if (syntax == MOE_MATCH_NAME && rule->reach != MOE_REACH_ALIKE)
        rules->names_experts[MOE_MIN(rule->layer, MOE_MAX_LAYERS)] = true;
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
    const uint64_t groups[] = {moe_rule_group(a->layer, a->reach), moe_rule_group(b->layer, b->reach)};
    int order = (a->syntax != MOE_MATCH_NAME) - (b->syntax != MOE_MATCH_NAME);
    if (order == 0)
        order =
            a->syntax == MOE_MATCH_NAME ? strcmp(a->text, b->text) : (groups[0] > groups[1]) - (groups[0] < groups[1]);
    return order ? order : (a->rank > b->rank) - (a->rank < b->rank);
}

void moe_rules_seal(moe_rules *rules, moe_fault *fault)
{
    if (rules->count == 0)
        return;
    qsort(rules->list, rules->count, sizeof *rules->list, compare_rules);
    /* Patterns of that reach come last. */
    if (rules->count > rules->num_names && rules->list[rules->count - 1].reach == MOE_REACH_EACH_ONCE)
        rules->memory = moe_allocated(fault, calloc(1, sizeof *rules->memory));
}

void moe_rules_free(moe_rules *rules)
{
    for (size_t i = 0; i < rules->count; i++) {
        free(rules->list[i].text);
        pcre2_code_free(rules->list[i].regex);
    }
    free(rules->list);
    free(rules->memory);
    while (rules->schemes) {
        moe_scheme *first = rules->schemes;
        rules->schemes = first->next;
        free(first->refusal);
        free(first);
    }
}
