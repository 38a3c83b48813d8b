/* moe/cache_plugin.h describes a step. Its work takes one of two forms:
 *
 *     few tokens    post, fetch 0, pack 0, multiply hits and 0, ..., collect, the late waves, end
 *                   while the CPU computes its share
 *
 *     many tokens   post, multiply hits,   pack 0, multiply 0,   pack 1, multiply 1, ..., end
 *     and beside          fetch 0,         fetch 1,              fetch 2, ...
 */
#include "cache/step.h"

#include "base/blocks.h"
#include "base/error.h"
#include "cache/parts.h"

/* Offsets into the workspace, whose start is the backend's. */
typedef struct layout {
    uint64_t scratch, maps, wave_sources, wave_slots, kept_input, end;
} layout;

typedef struct run {
    const moe_bank *bank;
    const moe_pool *pool;
    const moe_cache_table *table;
    void *link;
    moe_op_args args;
    moe_waves waves;
    moe_cache_step step;
    void *later_input; /* for all but the first product of a run in place; else NULL */
    void *side;
} run;

static uint64_t after(uint64_t offset, uint64_t bytes)
{
    return offset + moe_round_up(bytes, MOE_MEMORY_ALIGNMENT);
}

static uint64_t input_bytes(const moe_pool *pool, uint32_t num_tokens)
{
    return num_tokens * moe_row_bytes(pool->ops->config.dtype, pool->ops->experts.hidden_size);
}

/* The lists have room for the waves of any number of tokens. */
static layout lay_out(const moe_pool *pool, uint32_t num_tokens)
{
    const moe_op *model = pool->share.kind.model;
    const uint64_t waves = moe_ceil_div(model->experts.num_experts, pool->share.wave_experts) + 1;
    const uint64_t list_bytes = waves * 2 * pool->share.wave_experts * sizeof(int32_t);
    layout at = {.scratch =
                     after(0, MOE_MAX(moe_op_measure(&pool->ops[0], model->backend, num_tokens).workspace_bytes,
                                      moe_op_measure(&pool->ops[1], model->backend, num_tokens).workspace_bytes))};
    at.maps = after(at.scratch, MOE_CACHE_SCRATCH_BYTES(model->experts.num_experts));
    at.wave_sources = after(at.maps, (1 + waves) * model->experts.num_ids * sizeof(int32_t));
    at.wave_slots = after(at.wave_sources, list_bytes);
    at.kept_input = after(at.wave_slots, list_bytes);
    at.end = after(at.kept_input, input_bytes(pool, num_tokens));
    return at;
}

uint64_t moe_bank_workspace_bytes(const moe_delegate *delegate, uint32_t num_tokens)
{
    return lay_out(((const moe_bank *)delegate)->pool, num_tokens).end;
}

static void describe_step(run *r)
{
    const moe_pool *pool = r->pool;
    const moe_experts_config *experts = &pool->share.kind.model->experts;
    const layout at = lay_out(pool, r->args.num_tokens);
    uint8_t *workspace = r->args.workspace;
    if (r->args.input == r->args.output && r->waves.joined < r->waves.count + r->waves.late)
        r->later_input = workspace + at.kept_input;
    r->step =
        MOE_INIT(moe_cache_step, .bank = r->bank->number, .ask = r->waves.ask, .dtype = pool->ops->config.dtype,
                 .num_tokens = r->args.num_tokens, .hidden_size = experts->hidden_size, .top_k = experts->top_k,
                 .num_ids = experts->num_ids, .num_experts = experts->num_experts,
                 .first_place = r->bank->row * experts->num_experts, .expert_bytes = pool->share.kind.expert_host_bytes,
                 .expert_ids = r->args.expert_ids, .expert_weights = r->args.expert_weights,
                 .expert_map = r->bank->expert_map, .input = r->args.input, .output = r->args.output,
                 .slot_of_place = pool->slot_of_place, .place_of_slot = pool->place_of_slot,
                 .first_transit = pool->share.resident_slots, .wave_experts = r->waves.experts,
                 .num_waves = r->waves.count, .joined_waves = r->waves.joined, .late_waves = r->waves.late,
                 .maps = (int32_t *)(workspace + at.maps), .wave_sources = (int32_t *)(workspace + at.wave_sources),
                 .wave_slots = (int32_t *)(workspace + at.wave_slots), .scratch = workspace + at.scratch,
                 .board = (moe_cache_board *)r->bank->cache->board.address, .stream = r->args.stream);
    if (r->waves.ask != MOE_ASK_HELP)
        return;
    const moe_mailbox *box = &pool->mailbox;
    r->step.kept_input = r->later_input;
    r->step.host_experts = moe_pinned_address(&box->pinned, box->experts);
    r->step.host_weights = moe_pinned_address(&box->pinned, box->weights);
    r->step.host_input = moe_pinned_address(&box->pinned, box->input);
    r->step.host_output = moe_pinned_address(&box->pinned, box->output);
}

static uint8_t *records_of(const run *r, uint32_t wave)
{
    const uint64_t half = r->waves.experts * r->pool->share.kind.record_bytes;
    return r->pool->records + (r->waves.beside ? wave % 2 * half : 0);
}

static moe_status fetch(const run *r, uint32_t wave, moe_error *error)
{
    const moe_fetch job = MOE_INIT(moe_fetch, .num_arrays = r->bank->num_arrays, .arrays = r->bank->arrays,
                                   .experts = r->step.wave_sources + (size_t)wave * r->waves.experts,
                                   .count = r->waves.experts, .beside = r->waves.beside, .records = records_of(r, wave),
                                   .record_bytes = r->pool->share.kind.record_bytes,
                                   .stream = r->waves.beside ? r->side : r->args.stream);
    return r->table->fetch(r->link, &job, error);
}

static moe_status pack(const run *r, uint32_t wave, moe_error *error)
{
    const moe_kind *kind = &r->pool->share.kind;
    for (const moe_packed *packed = r->pool->slots.packed; packed; packed = packed->next) {
        const moe_packer *packer = &packed->packer;
        moe_device_tiles tiles = MOE_INIT(moe_device_tiles, .num_slots = r->waves.experts, .num_tiles = packer->tiles,
                                          .band_stride_bytes = kind->record_bytes, .stream = r->args.stream,
                                          .slots = r->step.wave_slots + (size_t)wave * r->waves.experts);
        for (uint32_t i = 0; i < packer->num_roles; i++)
            tiles.bands[i] = moe_staged_view(&kind->bands[packer->roles[i]], records_of(r, wave));
        for (int i = 0; i < MOE_PACKER_ARRAYS; i++)
            tiles.to[i] = packed->arrays[i].data;
        MOE_TRY(packer->pack_on_device(packer->context, &tiles, error));
    }
    return MOE_OK;
}

static moe_status multiply(const run *r, uint32_t map, moe_error *error)
{
    moe_op_args args = r->args;
    args.expert_map = r->step.maps + (size_t)map * r->step.num_ids;
    if (map && r->later_input)
        args.input = r->later_input;
    return r->pool->ops->backend->plugin.run(r->pool->prepared[map || r->bank->adds], &args, error);
}

/* The next wave sets out once the one before this has left its records. */
static moe_status await_wave(const run *r, uint32_t wave, moe_error *error)
{
    MOE_TRY(r->table->follow(r->link, r->args.stream, r->side, error));
    if (wave + 1 == r->waves.count)
        return MOE_OK;
    if (wave > 0)
        MOE_TRY(r->table->follow(r->link, r->side, r->args.stream, error));
    return fetch(r, wave + 1, error);
}

static moe_status queue_waves(const run *r, moe_error *error)
{
    if (r->waves.beside) {
        MOE_TRY(r->table->follow(r->link, r->side, r->args.stream, error));
        MOE_TRY(fetch(r, 0, error));
    }
    if (!r->waves.joined)
        MOE_TRY(multiply(r, 0, error));
    for (uint32_t wave = 0; wave < r->waves.count + r->waves.late; wave++) {
        if (wave == r->waves.count)
            MOE_TRY(r->table->collect(r->link, &r->step, error));
        MOE_TRY(r->waves.beside ? await_wave(r, wave, error) : fetch(r, wave, error));
        MOE_TRY(pack(r, wave, error));
        if (wave + 1 >= r->waves.joined)
            MOE_TRY(multiply(r, wave + 1 == r->waves.joined ? 0 : wave + 1, error));
    }
    return MOE_OK;
}

static moe_status queue_step(run *r, moe_error *error)
{
    if (r->later_input && !r->step.kept_input)
        MOE_TRY(moe_device_copy(r->bank->cache->device, r->later_input, r->args.input,
                                input_bytes(r->pool, r->args.num_tokens), r->args.stream, error));
    if (r->waves.beside)
        MOE_TRY(r->table->side_stream(r->link, r->args.stream, &r->side, error));
    MOE_TRY(r->table->post(r->link, &r->step, error));
    const moe_status status = queue_waves(r, error);
    if (status == MOE_OK)
        return r->table->end(r->link, &r->step, error);

    /* The turn must end all the same, and only after any fetch that is under way. */
    moe_error ignored;
    r->step.num_waves = 0;
    if (r->waves.beside)
        (void)r->table->follow(r->link, r->args.stream, r->side, &ignored);
    (void)r->table->end(r->link, &r->step, &ignored);
    return status;
}

moe_status moe_cache_check_turns(const moe_cache *cache, moe_error *error)
{
    if (__atomic_load_n(&((moe_cache_board *)cache->board.memory)->jammed, __ATOMIC_RELAXED))
        return moe_fail(
            error, MOE_ERROR_DEVICE,
            "an earlier run gave up waiting for another to leave the expert cache, so outputs since then may "
            "be wrong; make a new cache");
    return MOE_OK;
}

moe_status moe_bank_run(const moe_delegate *delegate, const moe_op_args *args, moe_error *error)
{
    const moe_bank *bank = (const moe_bank *)delegate;
    moe_cache *cache = bank->cache;
    if (moe_cache_is_inherited(cache))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a layer with an expert cache cannot run in a forked child");
    MOE_TRY(moe_cache_check_turns(cache, error));
    run r = {.bank = bank,
             .pool = bank->pool,
             .table = cache->table,
             .link = cache->link,
             .args = *args,
             .waves = moe_pool_waves(bank->pool, args->num_tokens, args->input != NULL)};
    describe_step(&r);
    /* Less one for the host's own thread, as with the runtime's count. */
    atomic_store_explicit(&cache->cpu_threads, args->num_threads - (args->num_threads > 2), memory_order_relaxed);
    pthread_mutex_lock(&cache->queue_lock);
    const moe_status status = queue_step(&r, error);
    pthread_mutex_unlock(&cache->queue_lock);
    return status;
}
