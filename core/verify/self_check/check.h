/* The self-check. A kernel can launch on a new GPU and compute nonsense, which only numbers reveal. So before a
 * backend is trusted with an op, it runs a small random one of the same kind beside the reference. */
#ifndef MOE_VERIFY_CHECK_H
#define MOE_VERIFY_CHECK_H

#include "runtime/runtime.h"

/* The runtime remembers the outcome. */
moe_backend_check moe_self_check;

#endif
