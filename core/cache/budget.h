/* Divides a cache's size among pools, before any memory is taken. */
#ifndef MOE_CACHE_BUDGET_H
#define MOE_CACHE_BUDGET_H

#include "cache/kind.h"

/* One pool. There is one for each kind of bank, or several if a kind has more slots than an op may have experts. */
typedef struct moe_share {
    moe_plan *plan; /* a reference, for the kind's model */
    moe_kind kind;
    uint32_t num_banks;
    uint32_t resident_slots;
    uint32_t transit_slots;
    uint32_t wave_experts; /* there are records for two such waves, and at least as many slots in transit */
} moe_share;

typedef struct moe_budget {
    moe_share *shares; /* none if every expert is resident */
    uint32_t num_shares;
    bool is_empty; /* the size is 0 */
    moe_cache_info info;
} moe_budget;

/* The plan by which a cache prepares a layer, in which no shared expert is fused. The caller frees it. */
moe_status moe_cached_plan(const moe_plan *plan, moe_plan **cached, moe_error *error);

/* `config` is of full size. Free the budget even if this fails. */
moe_status moe_budget_make(moe_budget *budget, moe_device *device, moe_device *cpu, const moe_cache_config *config,
                           moe_error *error);
void moe_budget_free(moe_budget *budget);

/* Sets a share's slots, so that it takes at most `bytes` of the device if it can. */
void moe_share_divide(moe_share *share, uint64_t bytes);

/* Adds a share's sizes. */
void moe_share_count(const moe_share *share, moe_cache_info *info);

#endif
