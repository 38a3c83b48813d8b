/* The one copy of a bank's experts, in pinned host memory, and how the device is to read it. */
#ifndef MOE_CACHE_COPY_H
#define MOE_CACHE_COPY_H

#include "cache/parts.h"

/* Opens the delegate's arena on the bank's berth, and sets its op. */
void moe_copy_open(moe_bank *bank, const moe_op *op);
void moe_copy_close(moe_bank *bank);

/* As moe_delegate.load. */
moe_status moe_copy_load(moe_delegate *delegate, moe_source *source, moe_error *error);

#endif
