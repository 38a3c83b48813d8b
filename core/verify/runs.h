/* The cases in which a layer stays as it was prepared. */
#ifndef MOE_VERIFY_RUNS_H
#define MOE_VERIFY_RUNS_H

#include "planned.h"

/* Runs each of the case's token counts, and holds the outputs to `reference`. */
moe_status check_runs(const planned_case *planned, moe_error *error);

#endif
