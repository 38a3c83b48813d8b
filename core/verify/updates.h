/* The cases in which a layer is changed, or takes its weights from device memory. */
#ifndef MOE_VERIFY_UPDATES_H
#define MOE_VERIFY_UPDATES_H

#include "planned.h"

/* Records each of the case's runs once, and replays it after every update. The output must be close to that of
 * `reference`, and have the same bits as that of a layer which is freshly prepared from host memory. */
moe_status check_updates(const planned_case *planned, moe_error *error);

#endif
