/* The router's matrices that plugins read in another form than the host's. Each function leaves a stored matrix that
 * reads from `*values`, which the caller frees whether or not it succeeds. */
#ifndef MOE_RUNTIME_ROUTER_WEIGHTS_H
#define MOE_RUNTIME_ROUTER_WEIGHTS_H

#include "quant/stored.h"
#include "runtime/device.h"

/* Multiplies each column of the router's matrix by its scale, in f32. Both are in host memory. */
moe_status moe_fold_router_scales(moe_stored *router, const moe_stored *scales, float **values, moe_error *error);

/* Checks the table's shape and every id, and gives the ids as floats. `view` has a name. */
moe_status moe_open_token_table(moe_stored *table, const moe_matrix *view, const moe_route_config *route,
                                moe_device *device, float **values, moe_error *error);

#endif
