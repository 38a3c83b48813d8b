/* Host copies of a view's device memory. Each call points the view at `*copy`, which the caller frees in any case. */
#ifndef MOE_RUNTIME_DOWNLOAD_H
#define MOE_RUNTIME_DOWNLOAD_H

#include "moe/device.h"
#include "moe/matrix.h"

moe_status moe_download_group_map(moe_device *device, moe_matrix *view, void **copy, moe_error *error);

/* For a view that has been checked. It clears MOE_MATRIX_ON_DEVICE. */
moe_status moe_download_arrays(moe_device *device, moe_matrix *view, void **copy, moe_error *error);

#endif
