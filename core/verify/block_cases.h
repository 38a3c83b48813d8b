/* The cases of GGUF's block types, and of integers of 2, 3, 5 and 6 bits. */
#ifndef MOE_VERIFY_BLOCK_CASES_H
#define MOE_VERIFY_BLOCK_CASES_H

#include "test_case.h"

void add_block_cases(case_list *list);

#endif
