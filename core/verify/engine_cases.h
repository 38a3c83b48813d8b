/* The cases for what an inference engine asks of a layer: changes to it, weights that are on the device already, runs
 * in place, FP8 input, and a workspace that others have used. */
#ifndef MOE_VERIFY_ENGINE_CASES_H
#define MOE_VERIFY_ENGINE_CASES_H

#include "test_case.h"

void add_engine_cases(case_list *list);

#endif
