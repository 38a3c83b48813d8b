/* What moe_unpack does for integers of 2, 3, 5 or 6 bits. */
#ifndef MOE_QUANT_LOW_BITS_H
#define MOE_QUANT_LOW_BITS_H

#include "quant/stored.h"

moe_status moe_unpack_low_bit_codes(const moe_stored *stored, const moe_region *region, moe_rows to, moe_error *error);

/* `blocks` is in terms of the array of zero points. */
moe_status moe_unpack_low_bit_zeros(const moe_stored *stored, const moe_region *blocks, uint8_t *zeros,
                                    moe_error *error);

#endif
