/* How experts and their widths are divided, over ranks and into a bank. `group` is the block_cols of the stored down
 * projection, whose columns the width is; 0 if it has no scales. */
#ifndef MOE_RUNTIME_SPLIT_H
#define MOE_RUNTIME_SPLIT_H

#include "quant/stored.h"

/* A rank's share of `count` things. Earlier ranks take the remainder, so rank 0 is never empty. */
moe_slice moe_split_evenly(uint32_t count, uint32_t rank, uint32_t ranks);

/* A rank's share of a width: whole groups if each rank can have one, else multiples of 64, 32 or 16. */
moe_slice moe_split_width(uint32_t width, uint32_t group, uint32_t rank, uint32_t ranks);

/* The largest block_cols that cuts a slice into blocks that each lie within a stored group. */
uint32_t moe_split_block(moe_slice slice, uint32_t group);

/* The next piece of a shared expert to go into a bank of `width` columns in blocks of `block`. It is as long as it can
 * be while each block lies within a stored group. `rest` is what is left, and is not empty. */
moe_slice moe_split_piece(moe_slice rest, uint32_t group, uint32_t width, uint32_t block);

#endif
