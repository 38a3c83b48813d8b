/* Fills slots with a packer that works on the device. */
#ifndef MOE_RUNTIME_PACK_ON_DEVICE_H
#define MOE_RUNTIME_PACK_ON_DEVICE_H

#include "runtime/pack.h"

/* As moe_pack_on_host. */
moe_status moe_pack_on_device(const moe_packed *packed, moe_source *source, moe_error *error);

#endif
