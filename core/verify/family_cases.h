/* Cases for the arithmetic that only some families have. */
#ifndef MOE_VERIFY_FAMILY_CASES_H
#define MOE_VERIFY_FAMILY_CASES_H

#include "test_case.h"

/* The routers alone, with experts in a format that they are not about. */
void add_family_routers(case_list *list, const char *format);

/* Whole layers, on each kind of bank. */
void add_family_layers(case_list *list);

#endif
