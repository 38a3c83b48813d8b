#include "runtime/slots.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/sized.h"
#include "runtime/pack_on_device.h"

static moe_status fill(const moe_packed *packed, moe_source *source, moe_error *error)
{
    return packed->packer.pack ? moe_pack_on_host(packed, source, error) : moe_pack_on_device(packed, source, error);
}

static moe_status check_packer(const moe_packer *packer, moe_error *error)
{
    if (!packer->pack == !packer->pack_on_device || !packer->tiles)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin's packer needs tiles, and one of its two functions");
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
        if (packer->pack && packer->arrays[i].slot_bytes && !packer->arrays[i].tile_bytes)
            return moe_fail(error, MOE_ERROR_ARGUMENT, "array %d of a plugin's packer has no tile_bytes", i);
    }
    if (packer->pack_on_device && (packer->num_roles - 1 >= MOE_COUNT_OF(packer->roles) ||
                                   packer->tile_rows - 1 >= MOE_MAX_TILE_ROWS / packer->num_roles))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "a plugin's packer has %u roles of %u rows; it may have 1 or 2, and %d rows in all",
                        packer->num_roles, packer->tile_rows, MOE_MAX_TILE_ROWS);
    return MOE_OK;
}

static moe_status borrow(moe_source *source, const moe_packer *packer, void *arrays[MOE_PACKER_ARRAYS],
                         moe_error *error)
{
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
        if (packer->arrays[i].slot_bytes != source->lent->arrays[i].slot_bytes)
            return moe_fail(error, MOE_ERROR_UNSUPPORTED, "%s lays out the same experts in two ways",
                            source->op->backend->info.name);
        arrays[i] = source->lent->arrays[i].data;
    }
    source->lent = source->lent->next;
    return MOE_OK;
}

moe_status moe_slots_load(moe_source *source, const moe_packer *packer, void *arrays[MOE_PACKER_ARRAYS],
                          moe_error *error)
{
    if (source->lent)
        return borrow(source, packer, arrays, error);
    moe_packed *packed = NULL;
    MOE_TRY(moe_arena_allocate(source->arena, MOE_MEMORY_HOST, sizeof *packed, (void **)&packed, error));
    MOE_TRY(MOE_STRUCT_READ(moe_packer, &packed->packer, packer, error));
    MOE_TRY(check_packer(&packed->packer, error));
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
        moe_slot_array *array = &packed->arrays[i];
        *array = MOE_INIT(moe_slot_array, .num_slots = moe_op_slots(source->op),
                          .slot_bytes = packed->packer.arrays[i].slot_bytes);
        if (array->slot_bytes)
            MOE_TRY(moe_arena_allocate(source->arena, MOE_MEMORY_DEVICE, array->num_slots * array->slot_bytes,
                                       &array->data, error));
        arrays[i] = array->data;
    }
    if (source->slots) {
        moe_packed **end = &source->slots->packed;
        while (*end)
            end = &(*end)->next;
        *end = packed;
    }
    return source->matrices ? fill(packed, source, error) : MOE_OK;
}

moe_status moe_slots_map(moe_source *source, const int32_t **map, moe_error *error)
{
    const uint64_t bytes = moe_op_map_bytes(source->op);
    void *memory = bytes && source->slots ? source->slots->map : NULL;
    if (bytes && !memory) {
        MOE_TRY(moe_arena_allocate(source->arena, MOE_MEMORY_DEVICE, bytes, &memory, error));
        MOE_TRY(moe_device_upload(source->arena->device, memory, source->op->expert_map, bytes, error));
    }
    if (bytes && source->slots && !source->slots->map) {
        MOE_TRY(moe_arena_allocate(source->arena, MOE_MEMORY_HOST, bytes, (void **)&source->slots->host_map, error));
        memcpy(source->slots->host_map, source->op->expert_map, bytes);
        source->slots->map = memory;
    }
    *map = memory;
    return MOE_OK;
}

/* The first matrix of a role in which runs of so many rows differ in their scales; NULL if there is none. */
static const moe_stored *find_unshared(const moe_source *source, moe_role role, uint32_t rows)
{
    const moe_slice slots = moe_source_slots(source);
    for (uint32_t slot = slots.first; slot < slots.first + slots.count; slot++) {
        moe_window window;
        if (moe_source_window(source, role, slot, &window, NULL) == MOE_OK && !moe_window_shares_scales(&window, rows))
            return window.stored;
    }
    return NULL;
}

int moe_slots_share_scales(moe_source *source, moe_role role, uint32_t rows)
{
    const moe_op *op = source->op;
    /* Down's activation order becomes the order of the others' rows, and a later expert may have any. */
    const int may_reorder = op->config.needs & MOE_NEEDS_MUTABLE && op->stored.down.flags & MOE_FORMAT_GROUP_MAP;
    if ((uint32_t)role > MOE_ROLE_DOWN || !rows || may_reorder || !source->matrices ||
        find_unshared(source, role, rows))
        return 0;
    if (source->slots)
        source->slots->shared_scale_rows[role] = MOE_MAX(source->slots->shared_scale_rows[role], rows);
    return 1;
}

moe_status moe_slots_refill(const moe_slots *slots, moe_source *source, moe_error *error)
{
    for (int role = 0; role <= MOE_ROLE_DOWN; role++) {
        const uint32_t rows = slots->shared_scale_rows[role];
        const moe_stored *unshared = rows ? find_unshared(source, (moe_role)role, rows) : NULL;
        if (unshared)
            return moe_fail(error, MOE_ERROR_ARGUMENT,
                            "%s: with first_row %u and row_step %u, its blocks of scales do not line up with runs of "
                            "%u rows, as those did that the layer was prepared with",
                            unshared->name, unshared->view.first_row, unshared->view.row_step, rows);
    }
    for (const moe_packed *packed = slots->packed; packed; packed = packed->next)
        MOE_TRY(fill(packed, source, error));
    return MOE_OK;
}
