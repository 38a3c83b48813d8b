/* Random layers. A seed gives the same one on every machine. */
#ifndef MOE_TESTS_PROPERTIES_DRAW_H
#define MOE_TESTS_PROPERTIES_DRAW_H

#include "verify/cases.h"

/* `formats` are conformance cases, of which only the weight format and the last part of the name are used. A `small`
 * layer has fewer tokens and narrower matrices. CASE_FUSED is left for the caller to set. */
test_case draw_case(uint64_t seed, case_list formats, bool small);

/* One line, with enough to see what a failure has in common with others. */
void print_case(const test_case *entry);

#endif
