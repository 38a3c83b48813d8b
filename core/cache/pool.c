#include "cache/pool.h"

#include "base/blocks.h"
#include "base/error.h"

#include <stdlib.h>

/* From this many tokens on, the link may have to take most of the misses, since the CPU's arithmetic holds it up. */
#define MANY_TOKENS 32

static moe_status fill_with_none(moe_device *device, int32_t *to, uint64_t count, moe_error *error)
{
    int32_t none[MOE_MAX_EXPERTS];
    memset(none, 0xff, sizeof none);
    for (uint64_t done = 0; done < count; done += MOE_MAX_EXPERTS)
        MOE_TRY(moe_device_upload(device, to + done, none, MOE_MIN(count - done, MOE_MAX_EXPERTS) * sizeof *to, error));
    return MOE_OK;
}

static moe_status add_table(moe_pool *pool, uint64_t count, int32_t **table, moe_error *error)
{
    MOE_TRY(moe_arena_allocate(&pool->arena, MOE_MEMORY_DEVICE, count * sizeof **table, (void **)table, error));
    return fill_with_none(pool->arena.device, *table, count, error);
}

moe_status moe_pool_evict(moe_pool *pool, uint32_t first_place, uint32_t count, moe_error *error)
{
    return pool->slot_of_place ? fill_with_none(pool->arena.device, pool->slot_of_place + first_place, count, error)
                               : MOE_OK;
}

static moe_status prepare_ops(moe_pool *pool, moe_error *error)
{
    const moe_share *share = &pool->share;
    const moe_op *model = share->kind.model;
    const size_t map_bytes = model->experts.num_ids * sizeof(int32_t);
    int32_t *map = NULL;
    MOE_TRY(moe_arena_allocate(&pool->arena, MOE_MEMORY_HOST, map_bytes, (void **)&map, error));
    memset(map, 0xff, map_bytes);
    for (int adds = 0; adds < 2; adds++) {
        moe_op *op = &pool->ops[adds];
        moe_kind_pool_op(&share->kind, share->resident_slots + share->transit_slots, adds, map, op);
        moe_source empty = {
            .op = op, .num_threads = 1, .slots = adds ? NULL : &pool->slots, .lent = pool->slots.packed};
        void *prepared = NULL;
        MOE_TRY(moe_source_prepare(&empty, model->backend, &op->config, &pool->arena, &prepared, error));
        pool->prepared[adds] = prepared;
    }
    for (const moe_packed *packed = pool->slots.packed; packed; packed = packed->next) {
        if (!packed->packer.pack_on_device)
            return moe_fail(error, MOE_ERROR_ARGUMENT, "%s implements MOE_NEEDS_POOL, but packs on the host",
                            model->backend->info.name);
    }
    return MOE_OK;
}

static moe_status open_mailbox(moe_pool *pool, const moe_device *cpu, moe_error *error)
{
    const moe_kind *kind = &pool->share.kind;
    moe_mailbox *box = &pool->mailbox;
    moe_op op;
    moe_kind_host_op(kind, kind->model, cpu, &op);
    const uint64_t tokens = op.config.max_tokens;
    const uint64_t pair_bytes = moe_round_up(tokens * op.experts.top_k * sizeof(float), MOE_MEMORY_ALIGNMENT);
    const uint64_t row_bytes =
        moe_round_up(tokens * moe_row_bytes(op.config.dtype, op.experts.hidden_size), MOE_MEMORY_ALIGNMENT);
    MOE_TRY(moe_pinned_open(&box->pinned, pool->arena.device, 2 * (pair_bytes + row_bytes), error));
    box->experts = (int32_t *)box->pinned.memory;
    box->weights = (float *)(box->pinned.memory + pair_bytes);
    box->input = box->pinned.memory + 2 * pair_bytes;
    box->output = box->pinned.memory + 2 * pair_bytes + row_bytes;
    return moe_arena_allocate(&pool->arena, MOE_MEMORY_HOST,
                              moe_op_measure(&op, kind->keeper, op.config.max_tokens).workspace_bytes, &box->workspace,
                              error);
}

moe_status moe_pool_open(const moe_share *share, moe_device *device, const moe_device *cpu, moe_pool **opened,
                         moe_error *error)
{
    moe_pool *pool = *opened = calloc(1, sizeof *pool);
    if (!pool)
        return moe_out_of_memory(error, "a pool of experts");
    const uint32_t experts = share->kind.model->experts.num_experts;
    pool->share = *share;
    moe_plan_retain(share->plan);
    moe_arena_open(&pool->arena, device, NULL);
    if (share->num_banks)
        MOE_TRY(moe_arena_allocate(&pool->arena, MOE_MEMORY_HOST, share->num_banks * sizeof(moe_berth),
                                   (void **)&pool->berths, error));
    pool->free_berths = share->num_banks;
    if (!moe_policy_open(&pool->policy, share->resident_slots ? share->num_banks : 1, experts, share->resident_slots))
        return moe_out_of_memory(error, "a pool of experts");
    MOE_TRY(prepare_ops(pool, error));
    MOE_TRY(moe_arena_allocate(&pool->arena, MOE_MEMORY_DEVICE, 2ULL * share->wave_experts * share->kind.record_bytes,
                               (void **)&pool->records, error));
    if (share->resident_slots) {
        MOE_TRY(add_table(pool, (uint64_t)share->num_banks * experts, &pool->slot_of_place, error));
        MOE_TRY(add_table(pool, share->resident_slots, &pool->place_of_slot, error));
    }
    return share->kind.cpu_helps ? open_mailbox(pool, cpu, error) : MOE_OK;
}

void moe_pool_close(moe_pool *pool)
{
    const moe_plugin *plugin = &pool->share.kind.model->backend->plugin;
    for (int i = 0; i < 2; i++) {
        if (pool->prepared[i] && plugin->release)
            plugin->release(pool->prepared[i]);
    }
    for (uint32_t i = 0; pool->berths && i < pool->share.num_banks; i++)
        moe_pinned_close(&pool->berths[i].weights, pool->arena.device);
    moe_pinned_close(&pool->mailbox.pinned, pool->arena.device);
    moe_policy_close(&pool->policy);
    moe_arena_close(&pool->arena);
    moe_plan_free(pool->share.plan);
    free(pool);
}

/* A wave that turns out empty still costs its launches, so a step has as few as it can. */
moe_waves moe_pool_waves(const moe_pool *pool, uint32_t num_tokens, bool may_help)
{
    const moe_share *share = &pool->share;
    const moe_experts_config *bank = &share->kind.model->experts;
    const uint32_t worst = (uint32_t)MOE_MIN((uint64_t)num_tokens * bank->top_k, bank->num_experts);
    const uint32_t at_once = MOE_MIN(2 * share->wave_experts, worst);
    if (may_help && share->kind.cpu_helps && num_tokens <= MOE_HELPED_TOKENS) {
        const uint32_t all = (uint32_t)moe_ceil_div(worst, at_once);
        return (moe_waves){MOE_ASK_HELP, at_once, num_tokens < MANY_TOKENS ? (all + 1) / 2 : all, 1, all, false};
    }
    const moe_cache_ask ask = share->resident_slots ? MOE_ASK_SLOTS : MOE_ASK_NOTHING;
    if (worst == at_once)
        return (moe_waves){ask, at_once, 1, 1, 0, false};
    const uint32_t all = (uint32_t)moe_ceil_div(worst, share->wave_experts);
    return (moe_waves){ask, share->wave_experts, all, share->kind.is_invariant ? all : 0, 0, true};
}
