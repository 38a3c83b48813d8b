#include "cache/budget.h"

#include "base/error.h"
#include "base/numeric.h"
#include "cache/pinned.h"
#include "cache/size.h"

#include <stdlib.h>

enum {
    /* A prefill brings a bank over in waves. Each adds a pass over the output, and only the last one's arithmetic is
     * not hidden behind the link, so few are best; but two waves take records and slots away from the resident experts.
     */
    FEWEST_WAVES = 8,
    MOST_WAVES = 16,
    SLOTS_PER_WAVE_EXPERT = 32, /* so that experts in transit take an eighth of a small pool */
    AUTO_MARGIN = 10            /* "auto" leaves one part in so many of the device for activations and the like */
};

moe_status moe_cached_plan(const moe_plan *plan, moe_plan **cached, moe_error *error)
{
    if (!plan->ops.fused) {
        *cached = moe_plan_retain(plan);
        return MOE_OK;
    }
    const moe_op *bank = plan->ops.list;
    moe_layer_config config = plan->config.layer;
    config.flags |= MOE_LAYER_KEEP_SHARED_APART;
    MOE_TRY(moe_plan_create(plan->device, &config, bank->config.flags & MOE_OP_FORCED ? bank->part.backend : NULL,
                            cached, error));
    if (!(*cached)->info.refusal)
        return MOE_OK;
    moe_set_message(error, "with an expert cache, %s", (*cached)->info.refusal);
    moe_plan_free(*cached);
    *cached = NULL;
    return MOE_ERROR_UNSUPPORTED;
}

static uint64_t transit_bytes(const moe_share *share)
{
    return share->transit_slots * share->kind.slot_bytes + 2ULL * share->wave_experts * share->kind.record_bytes;
}

void moe_share_divide(moe_share *share, uint64_t bytes)
{
    const moe_op *model = share->kind.model;
    const uint32_t experts = model->experts.num_experts, top_k = MOE_MIN(model->experts.top_k, experts);
    const uint64_t affordable = bytes / share->kind.slot_bytes / SLOTS_PER_WAVE_EXPERT;
    const uint64_t least = MOE_MAX(moe_ceil_div(experts, MOST_WAVES), moe_ceil_div(top_k, 2));
    share->wave_experts = (uint32_t)MOE_MAX(MOE_MIN(affordable, moe_ceil_div(experts, FEWEST_WAVES)), least);
    share->transit_slots = 2 * share->wave_experts;
    /* A sum has the same order in every batch only if all its experts are there at once. */
    if (share->kind.is_invariant)
        share->transit_slots =
            (uint32_t)MOE_MAX(share->transit_slots, MOE_MIN((uint64_t)model->config.max_tokens * top_k, experts));
    const uint64_t fitting = (bytes - MOE_MIN(transit_bytes(share), bytes)) / share->kind.slot_bytes;
    const uint64_t most = MOE_MIN((uint64_t)share->num_banks * experts, MOE_MAX_EXPERTS - share->transit_slots);
    share->resident_slots = (uint32_t)MOE_MIN(fitting, most);
}

void moe_share_count(const moe_share *share, moe_cache_info *info)
{
    info->resident_experts += share->resident_slots;
    info->device_bytes += share->resident_slots * share->kind.slot_bytes + transit_bytes(share);
    info->host_bytes += share->num_banks * share->kind.bank_host_bytes;
}

static moe_status add_share(moe_budget *budget, moe_share share, moe_error *error)
{
    moe_share *grown = realloc(budget->shares, (budget->num_shares + 1) * sizeof *grown);
    if (!grown)
        return moe_out_of_memory(error, "the pools of an expert cache");
    budget->shares = grown;
    moe_plan_retain(share.plan);
    budget->shares[budget->num_shares++] = share;
    return MOE_OK;
}

static moe_status add_banks(moe_budget *budget, moe_plan *plan, moe_device *cpu, moe_error *error)
{
    for (const moe_op *bank = plan->ops.list; bank < plan->ops.list + plan->ops.count; bank++) {
        if (!moe_is_cached(bank))
            continue;
        uint32_t index = 0;
        while (index < budget->num_shares && !moe_kind_includes(&budget->shares[index].kind, bank))
            index++;
        if (index == budget->num_shares) {
            moe_share share = {.plan = plan};
            MOE_TRY(moe_kind_describe(&share.kind, bank, cpu, error));
            MOE_TRY(add_share(budget, share, error));
        }
        budget->shares[index].num_banks++;
    }
    return MOE_OK;
}

static uint64_t share_bytes(const moe_share *share)
{
    return (uint64_t)share->num_banks * share->kind.model->experts.num_experts * share->kind.slot_bytes;
}

/* Every kind keeps the same share of its experts. */
static moe_status divide(moe_budget *budget, const moe_cache_config *config, moe_device *cpu, double resident,
                         moe_error *error)
{
    for (uint32_t i = 0; i < config->num_plans; i++) {
        moe_plan *cached = NULL;
        MOE_TRY(moe_cached_plan(config->plans[i], &cached, error));
        const moe_status status = add_banks(budget, cached, cpu, error);
        moe_plan_free(cached);
        MOE_TRY(status);
    }
    for (uint32_t i = 0; i < budget->num_shares; i++) {
        moe_share rest = budget->shares[i];
        const double slots = resident * rest.num_banks * rest.kind.model->experts.num_experts;
        const uint32_t pools = (uint32_t)fmin(fmax(ceil(slots / MOE_MAX_EXPERTS), 1), rest.num_banks);
        budget->shares[i].num_banks /= pools;
        rest.num_banks -= budget->shares[i].num_banks;
        if (rest.num_banks)
            MOE_TRY(add_share(budget, rest, error));
        moe_share_divide(&budget->shares[i], (uint64_t)(resident * (double)share_bytes(&budget->shares[i])));
        moe_share_count(&budget->shares[i], &budget->info);
    }
    return MOE_OK;
}

static moe_status count_plans(moe_cache_info *info, const moe_device *device, const moe_cache_config *config,
                              moe_error *error)
{
    for (uint32_t i = 0; i < config->num_plans; i++) {
        const moe_plan *plan = config->plans ? config->plans[i] : NULL;
        if (!plan || plan->device != device)
            return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_cache_config.plans[%u] is %s", i,
                            plan ? "for another device" : "NULL");
        if (plan->info.refusal)
            return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s", plan->info.refusal);
        info->other_bytes += plan->info.resident_bytes;
        for (const moe_op *bank = plan->ops.list; bank < plan->ops.list + plan->ops.count; bank++) {
            if (!moe_is_cached(bank))
                continue;
            const moe_op_sizes sizes = moe_op_measure(bank, bank->backend, 1);
            const uint64_t bytes = sizes.slot_bytes ? bank->part.num_experts * sizes.slot_bytes : sizes.resident_bytes;
            info->experts += bank->part.num_experts;
            info->expert_bytes += bytes;
            info->other_bytes -= bytes;
        }
    }
    return MOE_OK;
}

static moe_status check_device(const moe_device *device, const moe_size *size, moe_error *error)
{
    if (device->info.platform == MOE_PLATFORM_CPU)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "an expert cache is for a GPU, and this device is the CPU");
    if (moe_device_is_real(device) && (!device->table.cache || !device->table.copy || !device->table.wait_for))
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "the plugin that opens %s devices has no expert cache",
                        moe_platform_name(device->info.platform));
    if (!moe_device_is_real(device) && size->form == MOE_SIZE_AUTO)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "an expert cache of size auto takes what the GPU has free, which a target cannot tell; give a "
                        "size such as 8GiB");
    return MOE_OK;
}

static moe_status check_memory(const moe_cache_info *info, const moe_cache_config *config, uint64_t free_bytes,
                               moe_error *error)
{
    const uint64_t rest = info->other_bytes + MOE_MIN(config->reserve_bytes, UINT64_MAX / 2);
    if (info->device_bytes + rest > free_bytes)
        return moe_fail(
            error, MOE_ERROR_MEMORY,
            "an expert cache of size %s needs %s of GPU memory, and the rest of the model %s, but only %s is "
            "free",
            config->size, moe_size_write(info->device_bytes).text, moe_size_write(rest).text,
            moe_size_write(free_bytes).text);
    return config->flags & MOE_CACHE_GRADUAL ? MOE_OK : moe_pinned_check(info->host_bytes, error);
}

moe_status moe_budget_make(moe_budget *budget, moe_device *device, moe_device *cpu, const moe_cache_config *config,
                           moe_error *error)
{
    moe_cache_info *info = &budget->info;
    *budget = (moe_budget){.info = {.struct_size = sizeof *info}};
    moe_size size;
    MOE_TRY(moe_size_read(config->size, &size, error));
    MOE_TRY(check_device(device, &size, error));
    budget->is_empty = size.form != MOE_SIZE_AUTO && size.value == 0;
    if (!budget->is_empty && !config->num_plans)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_cache_config lists no plans, which only a size of 0 allows");
    MOE_TRY(count_plans(info, device, config, error));

    uint64_t free_bytes = 0;
    if (moe_device_is_real(device))
        MOE_TRY(device->table.cache->free_bytes(device->handle, &free_bytes, error));
    if (size.form == MOE_SIZE_AUTO)
        size.value = fmax((double)free_bytes - (double)info->other_bytes - (double)config->reserve_bytes -
                              (double)device->info.memory_bytes / AUTO_MARGIN,
                          0);
    const double resident = size.form == MOE_SIZE_SHARE ? size.value : size.value / fmax((double)info->expert_bytes, 1);
    if (resident < 1) {
        MOE_TRY(divide(budget, config, cpu, resident, error));
    } else {
        info->resident_experts = info->experts;
        info->device_bytes = info->expert_bytes;
    }
    return moe_device_is_real(device) ? check_memory(info, config, free_bytes, error) : MOE_OK;
}

void moe_budget_free(moe_budget *budget)
{
    for (uint32_t i = 0; i < budget->num_shares; i++)
        moe_plan_free(budget->shares[i].plan);
    free(budget->shares);
}
