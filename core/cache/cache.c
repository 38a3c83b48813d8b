/* The functions of moe/cache.h, and the lives of a cache and its banks. */
#include "base/error.h"
#include "base/sized.h"
#include "cache/copy.h"
#include "cache/size.h"
#include "cache/step.h"
#include "cache/worker.h"

#include <stdlib.h>

static moe_status read_config(moe_cache_config *config, const moe_device *device, const moe_cache_config *theirs,
                              moe_error *error)
{
    if (!device)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "an expert cache needs a device, and `device` is NULL");
    MOE_TRY(MOE_STRUCT_READ(moe_cache_config, config, theirs, error));
    return moe_check_flags("moe_cache_config", config->flags, MOE_CACHE_GRADUAL, config->reserved, error);
}

/* Plugins are promised an `error` that is not NULL, so the functions here work with one of their own. */
static moe_status pass_on(moe_status status, const moe_error *cause, moe_error *error)
{
    return status == MOE_OK ? MOE_OK : moe_fail(error, status, "%.*s", (int)sizeof cause->message, cause->message);
}

/* The host's own thread keeps a core busy while the device works, launching or waiting. */
static moe_status open_cpu(moe_runtime *runtime, moe_device **cpu, moe_error *error)
{
    MOE_TRY(moe_device_open(runtime, MOE_PLATFORM_CPU, 0, cpu, error));
    (*cpu)->info.compute_units -= (*cpu)->info.compute_units > 2;
    return MOE_OK;
}

moe_status moe_cache_estimate(moe_device *device, const moe_cache_config *their_config, moe_cache_info *info,
                              moe_error *error)
{
    moe_cache_config config;
    moe_device *cpu = NULL;
    MOE_TRY(read_config(&config, device, their_config, error));
    MOE_TRY(open_cpu(device->runtime, &cpu, error));
    moe_budget budget;
    moe_error cause = {""};
    const moe_status status = moe_budget_make(&budget, device, cpu, &config, &cause);
    moe_budget_free(&budget);
    moe_device_close(cpu);
    return status == MOE_OK ? MOE_STRUCT_WRITE(moe_cache_info, info, &budget.info, error)
                            : pass_on(status, &cause, error);
}

/* ---- The cache ---- */

static moe_status add_pool(moe_cache *cache, const moe_share *share, moe_error *error)
{
    moe_pool *pool = NULL;
    moe_status status = moe_pool_open(share, cache->device, cache->cpu, &pool, error);
    for (uint32_t i = 0; status == MOE_OK && !cache->is_gradual && i < share->num_banks; i++)
        status = moe_pinned_open(&pool->berths[i].weights, cache->device, share->kind.bank_host_bytes, error);
    if (status == MOE_OK) {
        pool->next = cache->pools;
        cache->pools = pool;
    } else if (pool) {
        moe_pool_close(pool);
    }
    return status;
}

static moe_status take_memory(moe_cache *cache, const moe_budget *budget, moe_error *error)
{
    MOE_TRY(cache->table->open(cache->device->handle, &cache->link, error));
    MOE_TRY(moe_pinned_open(&cache->board, cache->device, sizeof(moe_cache_board), error));
    for (uint32_t i = 0; i < budget->num_shares; i++)
        MOE_TRY(add_pool(cache, &budget->shares[i], error));
    return moe_worker_start(cache, error);
}

static moe_status fill_cache(moe_cache *cache, const moe_cache_config *config, moe_error *error)
{
    MOE_TRY(open_cpu(cache->device->runtime, &cache->cpu, error));
    moe_budget budget;
    moe_status status = moe_budget_make(&budget, cache->device, cache->cpu, config, error);
    cache->info = budget.info;
    cache->is_empty = budget.is_empty;
    cache->holds_all = !budget.is_empty && !budget.num_shares;
    if (status == MOE_OK && !cache->holds_all) {
        status = take_memory(cache, &budget, error);
        if (status == MOE_ERROR_MEMORY)
            moe_set_message(error, "an expert cache of size %s needs %s of GPU memory and %s of pinned host memory: %s",
                            config->size, moe_size_write(budget.info.device_bytes).text,
                            moe_size_write(budget.info.host_bytes).text, error->message);
    }
    moe_budget_free(&budget);
    return status;
}

moe_status moe_cache_create(moe_device *device, const moe_cache_config *their_config, moe_cache **cache,
                            moe_error *error)
{
    if (!cache)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_cache_create: `cache` is NULL");
    *cache = NULL;
    moe_cache_config config;
    MOE_TRY(read_config(&config, device, their_config, error));
    MOE_TRY(moe_device_require(device, "make an expert cache", error));
    moe_cache *made = calloc(1, sizeof *made);
    if (!made)
        return moe_out_of_memory(error, "an expert cache");
    atomic_init(&made->references, 1);
    made->process = getpid();
    made->device = device;
    made->table = device->table.cache;
    made->is_gradual = config.flags & MOE_CACHE_GRADUAL;
    pthread_mutex_init(&made->lock, NULL);
    pthread_mutex_init(&made->queue_lock, NULL);

    moe_error cause = {""};
    const moe_status status = fill_cache(made, &config, &cause);
    if (status == MOE_OK)
        *cache = made;
    else
        moe_cache_free(made);
    return pass_on(status, &cause, error);
}

void moe_cache_free(moe_cache *cache)
{
    if (!cache || moe_cache_is_inherited(cache) || atomic_fetch_sub(&cache->references, 1) != 1)
        return;
    moe_worker_stop(cache);
    while (cache->pools) {
        moe_pool *pool = cache->pools;
        cache->pools = pool->next;
        moe_pool_close(pool);
    }
    moe_pinned_close(&cache->board, cache->device);
    if (cache->link)
        cache->table->close(cache->link);
    moe_device_close(cache->cpu);
    pthread_mutex_destroy(&cache->lock);
    pthread_mutex_destroy(&cache->queue_lock);
    free((void *)cache->banks);
    free(cache);
}

static moe_status check_cache(const moe_cache *cache, const char *function, moe_error *error)
{
    if (!cache || moe_cache_is_inherited(cache))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the cache %s", function,
                        cache ? "belongs to the process that forked this one" : "is NULL");
    return MOE_OK;
}

moe_status moe_cache_get_info(moe_cache *cache, moe_cache_info *info, moe_error *error)
{
    MOE_TRY(check_cache(cache, __func__, error));
    pthread_mutex_lock(&cache->queue_lock);
    moe_cache_info ours = cache->info;
    pthread_mutex_unlock(&cache->queue_lock);
    moe_error cause = {""};
    if (cache->link) {
        MOE_TRY(moe_cache_check_turns(cache, error));
        MOE_TRY(pass_on(cache->table->count(cache->link, &ours, &cause), &cause, error));
    }
    return MOE_STRUCT_WRITE(moe_cache_info, info, &ours, error);
}

/* ---- Its banks ---- */

/* Of the pools for a bank, the one with the most room. */
static moe_pool *find_pool(const moe_cache *cache, const moe_op *op)
{
    moe_pool *found = NULL;
    for (moe_pool *pool = cache->pools; pool; pool = pool->next) {
        if (moe_kind_includes(&pool->share.kind, op) && (!found || pool->free_berths > found->free_berths))
            found = pool;
    }
    return found;
}

/* Counts a bank that was not listed as it comes, or with a `sign` of -1 as it goes. */
static void count_unlisted(moe_cache *cache, const moe_kind *kind, uint64_t sign)
{
    const uint64_t experts = sign * kind->model->experts.num_experts;
    pthread_mutex_lock(&cache->queue_lock);
    cache->info.experts += experts;
    cache->info.expert_bytes += experts * kind->slot_bytes;
    cache->info.host_bytes += sign * kind->bank_host_bytes;
    pthread_mutex_unlock(&cache->queue_lock);
}

static moe_status add_unlisted_pool(moe_cache *cache, moe_plan *plan, const moe_op *op, moe_error *error)
{
    moe_share share = {.plan = plan};
    MOE_TRY(moe_kind_describe(&share.kind, op, cache->cpu, error));
    moe_share_divide(&share, 0);
    MOE_TRY(add_pool(cache, &share, error));
    pthread_mutex_lock(&cache->queue_lock);
    moe_share_count(&share, &cache->info);
    pthread_mutex_unlock(&cache->queue_lock);
    return MOE_OK;
}

/* With the cache's lock held. */
static moe_status find_berth(moe_cache *cache, moe_bank *bank, moe_plan *plan, const moe_op *op, moe_error *error)
{
    if (cache->is_empty && !find_pool(cache, op))
        MOE_TRY(add_unlisted_pool(cache, plan, op, error));
    moe_pool *pool = find_pool(cache, op);
    if (!pool || (!pool->free_berths && !cache->is_empty))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the expert cache was made for %s",
                        pool ? "fewer layers like this one; list a plan for each"
                             : "layers with other sizes, formats or options than this one; list its plan too");
    moe_bank **grown = (moe_bank **)realloc((void *)cache->banks, (cache->num_banks + 1) * sizeof(moe_bank *));
    if (!grown)
        return moe_out_of_memory(error, "the list of an expert cache's layers");
    cache->banks = grown;
    bank->number = cache->num_banks++;
    cache->banks[bank->number] = bank;
    bank->pool = pool;
    bank->berth = &bank->own_berth;
    if (pool->free_berths) {
        pool->free_berths--;
        for (bank->berth = pool->berths; bank->berth->is_taken;)
            bank->berth++;
        bank->row = pool->share.resident_slots ? (uint32_t)(bank->berth - pool->berths) : 0;
    } else {
        count_unlisted(cache, &pool->share.kind, 1);
    }
    bank->berth->is_taken = true;
    return MOE_OK;
}

static void release_bank(moe_delegate *delegate)
{
    moe_bank *bank = (moe_bank *)delegate;
    moe_cache *cache = bank->cache;
    if (moe_cache_is_inherited(cache))
        return;
    pthread_mutex_lock(&cache->lock);
    cache->banks[bank->number] = NULL;
    moe_policy_forget(&bank->pool->policy, bank->row);
    bank->berth->is_taken = false;
    if (bank->berth == &bank->own_berth)
        count_unlisted(cache, &bank->pool->share.kind, UINT64_MAX);
    else
        bank->pool->free_berths++;
    pthread_mutex_unlock(&cache->lock);
    moe_copy_close(bank);
    moe_pinned_close(&bank->own_berth.weights, cache->device);
    free(bank);
    moe_cache_free(cache);
}

/* The policy finds out from the next report that needs them. */
static moe_status evict_experts(moe_delegate *delegate, moe_slice experts, moe_error *error)
{
    const moe_bank *bank = (const moe_bank *)delegate;
    MOE_TRY(check_cache(bank->cache, "changing a layer", error));
    /* The worker may still be reading them, for a step that has stopped waiting. */
    pthread_mutex_lock(&bank->cache->lock);
    pthread_mutex_unlock(&bank->cache->lock);
    return moe_pool_evict(bank->pool, bank->row * bank->host_op.experts.num_experts + experts.first, experts.count,
                          error);
}

static moe_status adopt_bank(void *context, moe_layer *layer, moe_step *step, moe_error *error)
{
    moe_cache *cache = context;
    const moe_op *op = step->op;
    if (!moe_is_cached(op))
        return MOE_OK;
    moe_bank *bank = calloc(1, sizeof *bank);
    if (!bank)
        return moe_out_of_memory(error, "a layer");
    *bank = (moe_bank){.delegate = {.load = moe_copy_load,
                                    .workspace_bytes = moe_bank_workspace_bytes,
                                    .run = moe_bank_run,
                                    .evict = evict_experts,
                                    .release = release_bank},
                       .cache = cache,
                       .adds = (op->config.needs & MOE_NEEDS_ACCUMULATE) != 0};
    pthread_mutex_lock(&cache->lock);
    const moe_status status = find_berth(cache, bank, layer->plan, op, error);
    pthread_mutex_unlock(&cache->lock);
    if (status != MOE_OK) {
        free(bank);
        return status;
    }
    atomic_fetch_add(&cache->references, 1);
    moe_copy_open(bank, op);
    step->delegate = &bank->delegate;

    MOE_TRY(moe_slots_map(&(moe_source){.op = op, .arena = &layer->arena, .slots = &step->slots}, &bank->expert_map,
                          error));
    /* The berth may have been another layer's. */
    MOE_TRY(evict_experts(step->delegate, (moe_slice){0, op->experts.num_experts}, error));
    if (bank->berth->weights.memory)
        return MOE_OK;
    return moe_pinned_open(&bank->berth->weights, cache->device, bank->pool->share.kind.bank_host_bytes, error);
}

moe_status moe_cache_prepare(moe_cache *cache, const moe_plan *plan, const moe_weights *weights,
                             const moe_prepare_options *options, moe_layer **layer, moe_error *error)
{
    if (layer)
        *layer = NULL;
    MOE_TRY(check_cache(cache, __func__, error));
    if (!plan || plan->device != cache->device)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_cache_prepare: the plan is %s",
                        plan ? "for another device than the cache" : "NULL");
    if (cache->holds_all || plan->info.refusal)
        return moe_layer_prepare(plan, weights, options, layer, error);
    moe_plan *cached = NULL;
    MOE_TRY(moe_cached_plan(plan, &cached, error));
    const moe_status status = moe_layer_make(cached, weights, options, (moe_adopter){adopt_bank, cache}, layer, error);
    moe_plan_free(cached);
    return status;
}
