/* Queues a cached bank's run. */
#ifndef MOE_CACHE_STEP_H
#define MOE_CACHE_STEP_H

#include "moe/cache.h"
#include "runtime/layer.h"

/* Fails once a run has gone ahead out of turn. */
moe_status moe_cache_check_turns(const moe_cache *cache, moe_error *error);

/* The entries of moe_delegate. */
uint64_t moe_bank_workspace_bytes(const moe_delegate *delegate, uint32_t num_tokens);
moe_status moe_bank_run(const moe_delegate *delegate, const moe_op_args *args, moe_error *error);

#endif
