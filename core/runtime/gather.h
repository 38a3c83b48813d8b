/* Describes, for the device, how to read a band of a window whose arrays are in its memory. */
#ifndef MOE_RUNTIME_GATHER_H
#define MOE_RUNTIME_GATHER_H

#include "quant/window.h"

/* A list of gathers and the tables that they point to, written on the host and then uploaded as one block. */
typedef struct moe_gathers {
    uint8_t *host;
    const uint8_t *device;
    uint32_t count;     /* of gathers, from the block's start */
    uint64_t table_end; /* where the next table goes; it starts past the room for gathers */
} moe_gathers;

/* Adds at most MOE_BAND_GATHERS, which fill `band` from the window's row `first_row` on. */
void moe_gather_band(moe_gathers *gathers, const moe_window *window, uint32_t first_row, const moe_device_band *band,
                     uint32_t tag);

#endif
