/* The cases of the conformance suite. */
#ifndef MOE_VERIFY_CASES_H
#define MOE_VERIFY_CASES_H

#include "test_case.h"

/* The cases whose names match one of the globs, or all if there are none. */
case_list conformance_cases(const char *const *globs, size_t num_globs, bool only_small);

#endif
