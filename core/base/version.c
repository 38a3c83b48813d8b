#include "moe/base.h"

const char *moe_version(void)
{
    return MOE_VERSION_TEXT;
}
