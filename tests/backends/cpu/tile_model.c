/* Stands in for plugins/cpu/amx.c, beside the kernels that are built over tile_model.h. */
#include "cpu/amx.h"

#include <stdlib.h>

bool cpu_has_amx(void)
{
    return true;
}

bool cpu_request_amx(void)
{
    return !getenv("TILE_MODEL_REFUSES");
}
