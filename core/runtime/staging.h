/* Staging: the device memory in which canonical bands wait for a packer that works on the device. */
#ifndef MOE_RUNTIME_STAGING_H
#define MOE_RUNTIME_STAGING_H

#include "quant/window.h"
#include "runtime/op.h"

/* Where the arrays of one band lie in a slot's record. An array that it lacks has MOE_STAGED_NONE. */
#define MOE_STAGED_NONE UINT64_MAX
typedef struct moe_staged_band {
    uint64_t scalars, bias, order, scales, zeros, codes;
    uint64_t codes_stride_bytes;
    uint32_t rows;
    uint32_t groups;
} moe_staged_band;

/* Lays a band out from `*end` on, and moves that past it. */
moe_staged_band moe_stage_band(const moe_format *format, uint32_t rows, uint32_t cols, int bias, uint64_t *end);

/* The band as a plugin is told of it, if its record starts at `record`. */
moe_device_band moe_staged_view(const moe_staged_band *band, const uint8_t *record);

/* Reads a window's rows from `first_row` on into a band that is in host memory. */
moe_status moe_stage_rows(const moe_window *window, uint32_t first_row, moe_device_band to, moe_error *error);

/* The most that the gathers of one slot take beside its record. */
uint64_t moe_gather_bytes(const moe_op *op);

/* Enough for any one tile and its gathers, and for as much more of so many slots as is worth staging at once. */
uint64_t moe_staging_bytes(const moe_op *op, uint32_t slots);

/* Scalars, bias, order, scales, zeros and codes. */
#define MOE_BAND_GATHERS 6

#endif
