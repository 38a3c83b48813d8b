/* A pattern can tell expert 12 from expert 13 only by a digit of its own. And a digit that directly follows "layers."
 * or a letter (as in "w1") can never meet an expert's number, which always follows "experts.". The same holds with
 * layers and experts exchanged. */
#include "checkpoint/pattern_scope.h"

#include <stdlib.h>
#include <string.h>

static const char digits[] = "0123456789";

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static bool is_letter(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Syntax that can hide a digit, refer back to one, or change what the rest of the text means. */
static bool is_opaque(const char *text)
{
    for (const char *at = text; *at; at++) {
        if (at[0] == '\\' && (!at[1] || !strchr(".-_dDwWsSbBAZz", at[1])))
            return true;
        if (at[0] == '(' && (at[1] == '*' || (at[1] == '?' && !(at[2] && strchr(":=!", at[2])))))
            return true;
        if (starts_with(at, "[:") || starts_with(at, "[]") || starts_with(at, "[^]") || starts_with(at, "[!]"))
            return true;
    }
    return false;
}

/* Skips what can match only digits, such as "12", "[0-3]" or "(?:1|2\d)". */
static const char *skip_number(const char *text)
{
    const char *balanced = text;
    for (int depth = 0;;) {
        const size_t in_class = *text == '[' ? strspn(text + 1, "0123456789-") : 0;
        if (is_digit(*text) || (*text == '|' && depth > 0)) {
            text++;
        } else if (starts_with(text, "\\d")) {
            text += 2;
        } else if (in_class && text[1] != '-' && text[in_class] != '-' && text[in_class + 1] == ']') {
            text += in_class + 2;
        } else if (*text == '(') {
            text += starts_with(text, "(?:") ? 3 : 1;
            depth++;
        } else if (*text == ')' && depth > 0) {
            text++;
            depth--;
        } else {
            return balanced;
        }
        if (depth == 0)
            balanced = text;
    }
}

/* The number at `text`, if it is a plain one that certainly ends where it seems to. */
static uint32_t plain_number(const char *text, bool is_regex)
{
    const size_t length = strspn(text, digits);
    const char *after = text + length;
    bool ends = after[0] == '.';
    if (is_regex && starts_with(after, "\\."))
        ends = !after[2] || !strchr("?*{", after[2]);
    else if (is_regex) /* a bare dot might be another digit, but then no letter could follow it */
        ends = ends && is_letter(after[1]) && (!after[2] || !strchr("?*{", after[2]));
    return ends && length > 0 && length < 9 ? (uint32_t)strtoul(text, NULL, 10) : MOE_ANY_NUMBER;
}

/* Skips a class in brackets, and notes whether it holds some digits without the others. */
static const char *skip_class(const char *text, bool *has_digits)
{
    for (text++; *text && *text != ']'; text++) {
        if (starts_with(text, "0-9") && text[-1] != '-')
            text += 2;
        else if (is_digit(*text))
            *has_digits = true;
    }
    return text + (*text == ']');
}

/* What the digits of a pattern do, as seen from one word that a number follows. */
typedef struct word_scan {
    uint32_t only;     /* the number that must follow the word, or MOE_ANY_NUMBER */
    bool other_digits; /* some digit may meet another number than that one */
} word_scan;

static word_scan scan_for(const char *word, const char *text, bool is_regex)
{
    word_scan scan = {MOE_ANY_NUMBER, false};
    int depth = 0;
    bool has_alternatives = false;
    while (*text) {
        const char *after = starts_with(text, word) ? text + strlen(word) : "";
        if (starts_with(after, ".") || starts_with(after, "\\.")) {
            text = strchr(after, '.') + 1;
            if (depth == 0 && scan.only == MOE_ANY_NUMBER)
                scan.only = plain_number(text, is_regex);
            text = skip_number(text);
        } else if (is_letter(*text)) {
            text = skip_number(text + 1);
        } else if (*text == '[') {
            text = skip_class(text, &scan.other_digits);
        } else if (*text == '{') {
            text += 1 + strspn(text + 1, "0123456789,");
        } else {
            depth += (*text == '(') - (*text == ')');
            has_alternatives |= *text == '|' && depth == 0;
            scan.other_digits |= is_digit(*text);
            text += *text == '\\' ? 2 : 1;
        }
    }
    if (has_alternatives)
        scan.only = MOE_ANY_NUMBER;
    return scan;
}

moe_pattern_scope moe_pattern_scope_of(const char *text, bool is_regex)
{
    if (is_opaque(text))
        return (moe_pattern_scope){{MOE_ANY_NUMBER, true}, {MOE_ANY_NUMBER, true}};
    const word_scan layers = scan_for("layers", text, is_regex);
    const word_scan experts = scan_for("experts", text, is_regex);
    return (moe_pattern_scope){{layers.only, experts.other_digits}, {experts.only, layers.other_digits}};
}
