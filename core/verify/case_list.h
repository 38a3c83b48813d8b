/* What the lists of cases are written with: the formats by name, and the defaults. */
#ifndef MOE_VERIFY_CASE_LIST_H
#define MOE_VERIFY_CASE_LIST_H

#include "test_case.h"

typedef struct case_format {
    const char *name;
    moe_format format;
} case_format;

extern const case_format case_formats[];
extern const size_t num_case_formats;

/* These take names from that table, those of block types, and those of block_cases.c. */
moe_format find_format(const char *name);
moe_expert_format mixed_formats(const char *gate, const char *up, const char *down);
moe_expert_format same_formats(const char *name);

uint32_t or_else(uint32_t value, uint32_t fallback);

/* Settles the defaults, and names the case after `what` and its format. A list without room only counts it. */
void add_case(case_list *list, const char *format, test_case entry, const char *what, ...)
    __attribute__((format(printf, 4, 5)));

/* Lets another format stand in for this one, in the cases from `first` on that have it alone. */
void allow_any_format(case_list *list, size_t first, const char *format);

/* For a function that has a `list` and a `format`. */
#define ADD(what, ...) add_case(list, format, (test_case){__VA_ARGS__}, "%s", what)

#define SHARED(width, name, ...)                                                                                       \
    MOE_INIT(moe_shared_expert, .intermediate_size = (width), .format = same_formats(name), __VA_ARGS__)
#define ROUTER(...) MOE_INIT(moe_router, .format.element = MOE_BF16, __VA_ARGS__)

#endif
