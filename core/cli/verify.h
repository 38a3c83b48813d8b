/* The result of a comparison, as moe verify and moe report give it. */
#ifndef MOE_CLI_VERIFY_H
#define MOE_CLI_VERIFY_H

#include "output.h"
#include "verify/planned.h"

/* A skipped case has no member "passed". */
void put_case(json_object *entry, const char *backend, const char *name, const case_result *result);

#endif
