/* Banks that are alike enough to share a pool, and what follows from their config: the ops that the two backends are
 * given, and how an expert lies on each side of the link. */
#ifndef MOE_CACHE_KIND_H
#define MOE_CACHE_KIND_H

#include "moe/cache_plugin.h"
#include "runtime/plan.h"
#include "runtime/staging.h"

#include <stdbool.h>

#define MOE_PROJECTIONS 3

/* With more tokens the CPU could take too few of the misses to matter, and only the link works. */
#define MOE_HELPED_TOKENS 256

typedef struct moe_kind {
    const moe_op *model;       /* one such bank */
    const moe_backend *keeper; /* the CPU's, whose panels are the host's copy; if NULL, that is a record each */
    uint64_t keeper_needs;
    bool cpu_helps;
    bool is_invariant;
    moe_staged_band bands[MOE_PROJECTIONS]; /* in a record, by role; without a gate, its band has no rows */
    uint64_t record_bytes;                  /* of an expert as canonical bands, on its way to a packer */
    uint64_t slot_bytes;
    uint64_t expert_host_bytes;
    uint64_t bank_host_bytes;
} moe_kind;

/* Whether a cache takes this part of a layer. */
static inline bool moe_is_cached(const moe_op *op)
{
    return op->part.kind == MOE_PART_EXPERTS && op->part.num_experts;
}

bool moe_kind_includes(const moe_kind *kind, const moe_op *bank);

/* Fails if the bank's backend cannot run from a pool. `bank` has no shared expert, and must outlive the kind. */
moe_status moe_kind_describe(moe_kind *kind, const moe_op *bank, moe_device *cpu, moe_error *error);

/* A pool of so many slots, as the device's backend is told of it. It keeps `map`, and is linked where `op` is. */
void moe_kind_pool_op(const moe_kind *kind, uint32_t slots, bool adds, int32_t *map, moe_op *op);

/* The same for a bank as the keeper is told of it, whose ids are its experts. */
void moe_kind_host_op(const moe_kind *kind, const moe_op *bank, const moe_device *cpu, moe_op *op);

#endif
