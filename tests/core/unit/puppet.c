/* A plugin whose table comes from the test program that loads it. */
#include "moe/base.h"

const void *puppet_table(int index, const void *host);
MOE_API const void *ENTRY(const void *host);

const void *ENTRY(const void *host)
{
    return puppet_table(PUPPET, host);
}
