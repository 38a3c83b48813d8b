/* From a band's rows of codes, or of blocks, to a panel. */
#ifndef MOE_CPU_PACK_CODES_H
#define MOE_CPU_PACK_CODES_H

#include "layout.h"

/* `band` is 32 rows, `stride` bytes apart and padded with zeros. Only a block type writes `scales` and `zeros`. */
void cpu_pack_codes(const cpu_layout *layout, const uint8_t *band, size_t stride, uint8_t *codes, uint8_t *scales,
                    uint8_t *zeros);

#endif
