/* What hip_mxfp4 accepts. */
#ifndef MOE_HIP_PROBE_H
#define MOE_HIP_PROBE_H

#include "moe/plugin.h"

const char *rocm_probe(const moe_op_config *config, moe_error *reason);

#endif
