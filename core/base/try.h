/* For the core, the command and the plugins alike. */
#ifndef MOE_BASE_TRY_H
#define MOE_BASE_TRY_H

#include "moe/base.h"

/* Returns from the calling function if `call` fails. For use where there is nothing to clean up. */
#define MOE_TRY(call)                                                                                                  \
    do {                                                                                                               \
        const moe_status tried = (call);                                                                               \
        if (tried != MOE_OK)                                                                                           \
            return tried;                                                                                              \
    } while (0)

#endif
