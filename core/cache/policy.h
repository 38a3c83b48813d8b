/* Which experts stay in a pool, and which misses cross the link. It is arithmetic alone: no device, thread or clock. */
#ifndef MOE_CACHE_POLICY_H
#define MOE_CACHE_POLICY_H

#include "moe/cache_plugin.h"

#include <stdbool.h>

/* An expert's place is bank * num_experts + expert. */
typedef struct moe_policy {
    uint32_t num_banks;
    uint32_t num_experts;
    uint32_t num_slots;
    uint32_t free_slots;
    uint32_t next_free; /* no slot before it is free */
    uint64_t steps;
    float covariance; /* of scores and the picks that followed them, summed over recent steps */
    float variance;   /* of those scores */
    float miss_score; /* what a miss has lately had, on average */
    struct moe_policy_bank *banks;
    struct moe_policy_place *places;
    int32_t *place_of_slot;
    uint64_t *used_in; /* [num_experts]: the last step that needed an expert of this number */
    struct moe_policy_miss *misses;
    uint32_t num_misses; /* of the last step */
    uint32_t bank;
} moe_policy;

/* What a step's misses would take on one side, in any one unit of time. */
typedef struct moe_cost {
    double start; /* once, if the side has any work */
    double each;
} moe_cost;

typedef struct moe_costs {
    moe_cost link;     /* by the expert */
    moe_cost cpu;      /* by the unit of moe_cpu_work; all 0 if the CPU takes no part */
    uint32_t capacity; /* the most experts that may cross the link */
} moe_costs;

static inline double moe_cost_of(moe_cost cost, double work)
{
    return work > 0 ? cost.start + work * cost.each : 0;
}

/* The CPU's work for an expert. Its weights are read once, and each further pair adds only arithmetic. */
static inline double moe_cpu_work(uint32_t pairs)
{
    const double further_pair = 0.2;
    return 1 + further_pair * (pairs - 1);
}

/* False if memory is short. Close it in any case. */
bool moe_policy_open(moe_policy *policy, uint32_t num_banks, uint32_t num_experts, uint32_t num_slots);
void moe_policy_close(moe_policy *policy);

/* Learns from a step. Where a use's slot is not what the policy believed, the use is right. */
void moe_policy_observe(moe_policy *policy, uint32_t bank, uint32_t num_tokens, const moe_cache_use *uses,
                        uint32_t num_uses);

/* Lists those of the last step's misses that are to cross the link, and returns how many. It leaves in `cpu_work` what
 * the others add up to. No slot that the step uses is given away. */
uint32_t moe_policy_order(moe_policy *policy, const moe_costs *costs, moe_cache_use *moves, double *cpu_work);

/* Frees a bank's slots, and forgets its history. */
void moe_policy_forget(moe_policy *policy, uint32_t bank);

#endif
