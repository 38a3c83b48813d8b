/* The length of an array that is indexed by moe_role. It is not public, since a later release may have more. */
#ifndef MOE_BASE_ROLES_H
#define MOE_BASE_ROLES_H

#include "moe/config.h"

#define MOE_NUM_ROLES (MOE_ROLE_SUM_NORM + 1)

#endif
