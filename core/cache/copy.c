/* The copy is the slots of the CPU's backend, which lie in the public layout of panels. For a format that no backend
 * lays out so, it is the very records that the device's packers read, and only the link can serve a miss. */
#include "cache/copy.h"

#include "base/blocks.h"
#include "base/error.h"

static void *take_from_berth(void *context, uint64_t bytes)
{
    moe_bank *bank = context;
    const moe_pinned *weights = &bank->berth->weights;
    if (bytes > weights->bytes - bank->used_bytes)
        return NULL;
    void *memory = weights->memory + bank->used_bytes;
    bank->used_bytes += moe_round_up(bytes, MOE_MEMORY_ALIGNMENT);
    return memory;
}

static void leave_in_berth(void *context, void *memory)
{
    (void)context;
    (void)memory;
}

void moe_copy_open(moe_bank *bank, const moe_op *op)
{
    moe_kind_host_op(&bank->pool->share.kind, op, bank->cache->cpu, &bank->host_op);
    bank->fetched_op = bank->host_op;
    bank->fetched_op.expert_map = op->expert_map;
    bank->delegate.op = &bank->fetched_op;
    const moe_prepare_options options = {.context = bank, .allocate = take_from_berth, .free = leave_in_berth};
    moe_arena_open(&bank->delegate.arena, bank->cache->cpu, &options);
}

void moe_copy_close(moe_bank *bank)
{
    if (bank->host_prepared && bank->host_op.backend->plugin.release)
        bank->host_op.backend->plugin.release(bank->host_prepared);
    moe_arena_close(&bank->delegate.arena);
}

static void add_array(moe_bank *bank, const moe_slot_array *from, moe_fetch_array array)
{
    array.from = moe_pinned_address(&bank->berth->weights, from->data);
    array.from_bytes = from->slot_bytes;
    if (array.kind != MOE_FETCH_PLAIN)
        array.row_bytes = (uint32_t)(from->slot_bytes / moe_round_up(array.rows, MOE_PANEL_ROWS));
    bank->arrays[bank->num_arrays++] = array;
}

static moe_fetch_array plain(uint64_t offset, uint64_t bytes)
{
    return (moe_fetch_array){.kind = MOE_FETCH_PLAIN, .to_offset = offset, .to_bytes = bytes};
}

/* ---- Records ---- */

static moe_status pack_record(const void *context, const moe_tile *tile, moe_error *error)
{
    const moe_kind *kind = context;
    for (int role = 0; role < MOE_PROJECTIONS; role++) {
        const moe_staged_band *band = &kind->bands[role];
        moe_window window;
        if (!band->rows)
            continue;
        MOE_TRY(moe_source_window(tile->source, (moe_role)role, tile->expert, &window, error));
        MOE_TRY(moe_stage_rows(&window, 0, moe_staged_view(band, tile->to[0]), error));
        moe_progress_add(tile->source->progress, moe_format_bytes(window.format, window.rows, window.cols));
    }
    return MOE_OK;
}

static moe_status load_records(moe_bank *bank, moe_source *source, moe_error *error)
{
    const moe_kind *kind = &bank->pool->share.kind;
    const moe_packer packer = MOE_INIT(moe_packer, .tiles = 1, .arrays = {{kind->record_bytes, kind->record_bytes}},
                                       .context = kind, .pack = pack_record);
    void *arrays[MOE_PACKER_ARRAYS];
    source->arena = &bank->delegate.arena;
    MOE_TRY(moe_slots_load(source, &packer, arrays, error));
    add_array(bank, &source->slots->packed->arrays[0], plain(0, kind->record_bytes));
    return MOE_OK;
}

/* ---- Panels ---- */

static moe_fetch_array in_panels(moe_fetch_kind kind, moe_dtype type, const moe_staged_band *band, uint64_t offset,
                                 uint64_t row_bytes, uint32_t unit_bytes)
{
    return (moe_fetch_array){.kind = kind,
                             .type = type,
                             .to_offset = offset,
                             .to_bytes = row_bytes,
                             .rows = band->rows,
                             .unit_bytes = unit_bytes};
}

static moe_fetch_kind kind_of_codes(moe_dtype element)
{
    if (moe_is_block_type(element))
        return MOE_FETCH_BLOCKS;
    if (moe_is_low_bit(element))
        return MOE_FETCH_BITS;
    return moe_dtype_bits(element) == 4 ? MOE_FETCH_NIBBLES : MOE_FETCH_CODES;
}

static void add_matrix(moe_bank *bank, const moe_slot_array *from, moe_role role)
{
    const moe_experts_config *experts = &bank->host_op.experts;
    const moe_format *const formats[] = {&experts->format.gate, &experts->format.up, &experts->format.down};
    const moe_dtype element = formats[role]->element, scale_type = formats[role]->scale_type;
    const moe_staged_band *band = &bank->pool->share.kind.bands[role];
    add_array(bank, &from[MOE_PANEL_CODES],
              in_panels(kind_of_codes(element), element, band, band->codes, band->codes_stride_bytes,
                        element == MOE_FP8_E4M3 ? 1
                        : element == MOE_F16    ? 2
                                                : 4));
    for (int i = MOE_PANEL_SCALES; moe_is_block_type(element) && i <= MOE_PANEL_ZEROS && from[i].data; i++)
        add_array(bank, &from[i], in_panels(MOE_FETCH_UNITS, element, band, 0, 0, 0));
    if (band->scales != MOE_STAGED_NONE)
        add_array(bank, &from[MOE_PANEL_SCALES],
                  in_panels(MOE_FETCH_SCALES, scale_type, band, band->scales, band->groups * sizeof(float),
                            moe_dtype_bits(scale_type) / 8));
    if (band->zeros != MOE_STAGED_NONE)
        add_array(bank, &from[MOE_PANEL_ZEROS],
                  in_panels(MOE_FETCH_ZEROS, MOE_UINT8, band, band->zeros, band->groups, 1));
    if (band->bias != MOE_STAGED_NONE)
        add_array(bank, &from[MOE_PANEL_BIAS], plain(band->bias, band->rows * sizeof(float)));
    if (band->order != MOE_STAGED_NONE)
        add_array(bank, &from[MOE_PANEL_ORDER], plain(band->order, experts->hidden_size * sizeof(int32_t)));
    add_array(bank, &from[MOE_PANEL_SCALARS], plain(band->scalars, 2 * sizeof(float)));
}

static moe_status load_panels(moe_bank *bank, moe_source *source, moe_error *error)
{
    const moe_kind *kind = &bank->pool->share.kind;
    void *prepared = NULL;
    MOE_TRY(moe_source_prepare(source, kind->keeper, &bank->host_op.config, &bank->delegate.arena, &prepared, error));
    bank->host_prepared = prepared;
    for (int role = 0; role < MOE_PROJECTIONS; role++) {
        const moe_packed *packed = source->slots->packed;
        while (packed && packed->packer.roles[0] != (moe_role)role)
            packed = packed->next;
        if (!kind->bands[role].rows)
            continue;
        if (!packed)
            return moe_fail(error, MOE_ERROR_ARGUMENT, "%s implements MOE_NEEDS_PANELS, but has no packer for role %d",
                            kind->keeper->info.name, role);
        add_matrix(bank, packed->arrays, (moe_role)role);
    }
    return MOE_OK;
}

moe_status moe_copy_load(moe_delegate *delegate, moe_source *source, moe_error *error)
{
    moe_bank *bank = (moe_bank *)delegate;
    source->op = &bank->host_op;
    return (bank->host_op.backend ? load_panels : load_records)(bank, source, error);
}
