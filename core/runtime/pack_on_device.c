/* A batch is a run of tiles in a run of slots. Its canonical bands reach the staging memory in one of two ways: threads
 * read and upload those of host memory, a small batch each; the device gathers those of its own, in large batches. All
 * is queued on the device's own stream, so staging memory can be written again without a wait. */
#include "runtime/pack_on_device.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/threads.h"
#include "quant/dtype.h"
#include "runtime/gather.h"
#include "runtime/staging.h"

#include <stdlib.h>

/* What a thread reads and uploads at once. It stays in the thread's cache between the two. */
#define UPLOAD_BYTES (UINT64_C(1) << 20)

#define NO_FLAW UINT32_MAX

typedef struct job {
    const moe_packed *packed;
    moe_source *source;
    moe_device *device;
    moe_slice slots;
    moe_window shapes[2]; /* of the first slot, by the packer's roles */
    uint32_t *flawed;     /* these two are in the staging memory */
    uint8_t *room;
    uint64_t room_bytes;
    uint32_t batch_tiles;
    uint32_t slot_batches;
    uint64_t record_bytes; /* the most that one slot of a batch takes */
    uint8_t **buffers;     /* a record for each worker */
} job;

typedef struct batch {
    moe_slice slots;
    moe_slice tiles;
    uint32_t first_row;
    moe_staged_band bands[2];
    uint64_t record_bytes;
} batch;

static batch lay_out(const job *j, moe_slice slots, uint32_t first_tile, uint32_t most_tiles)
{
    const moe_packer *packer = &j->packed->packer;
    batch b = {.slots = slots,
               .tiles = {first_tile, MOE_MIN(most_tiles, packer->tiles - first_tile)},
               .first_row = first_tile * packer->tile_rows};
    for (uint32_t i = 0; i < packer->num_roles; i++) {
        const moe_window *shape = &j->shapes[i];
        const uint32_t left = shape->rows - MOE_MIN(b.first_row, shape->rows);
        b.bands[i] = moe_stage_band(shape->format, MOE_MIN(left, b.tiles.count * packer->tile_rows), shape->cols,
                                    (j->source->op->config.needs & MOE_NEEDS_BIAS) != 0, &b.record_bytes);
    }
    return b;
}

/* Batches of whole tiles, each within `most_bytes` a slot unless one tile is more. */
static void cut_batches(job *j, uint64_t most_bytes)
{
    const uint32_t tiles = j->packed->packer.tiles;
    const int fits = lay_out(j, j->slots, 0, tiles).record_bytes <= most_bytes;
    const uint64_t fitting = fits ? tiles : MOE_MAX(most_bytes / lay_out(j, j->slots, 0, 1).record_bytes, 1);
    j->batch_tiles = (uint32_t)moe_ceil_div(tiles, moe_ceil_div(tiles, fitting));
    j->slot_batches = (uint32_t)moe_ceil_div(tiles, j->batch_tiles);
    j->record_bytes = MOE_MAX(lay_out(j, j->slots, 0, j->batch_tiles).record_bytes, 1);
}

static moe_status pack_batch(const job *j, const batch *b, const uint8_t *records, moe_error *error)
{
    const moe_packer *packer = &j->packed->packer;
    moe_device_tiles tiles = MOE_INIT(moe_device_tiles, .num_slots = b->slots.count, .first_tile = b->tiles.first,
                                      .num_tiles = b->tiles.count, .band_stride_bytes = b->record_bytes,
                                      .stream = moe_device_stream(j->device));
    for (uint32_t i = 0; i < packer->num_roles; i++) {
        tiles.bands[i] = moe_staged_view(&b->bands[i], records);
        moe_progress_add(j->source->progress,
                         b->slots.count * moe_format_bytes(j->shapes[i].format, b->bands[i].rows, j->shapes[i].cols));
    }
    for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
        const moe_slot_array *array = &j->packed->arrays[i];
        tiles.to[i] = array->data ? (uint8_t *)array->data + b->slots.first * array->slot_bytes : NULL;
    }
    return j->source->dry_run ? MOE_OK : packer->pack_on_device(packer->context, &tiles, error);
}

/* ---- From host memory ---- */

static moe_status upload_batch(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    const job *j = context;
    const moe_packer *packer = &j->packed->packer;
    const batch b = lay_out(j, (moe_slice){j->slots.first + (uint32_t)(index / j->slot_batches), 1},
                            (uint32_t)(index % j->slot_batches) * j->batch_tiles, j->batch_tiles);
    if (!j->buffers[worker])
        j->buffers[worker] = calloc(1, j->record_bytes);
    if (!j->buffers[worker])
        return moe_out_of_memory(error, "bands of weights");
    for (uint32_t i = 0; i < packer->num_roles; i++) {
        moe_window window;
        MOE_TRY(moe_source_window(j->source, packer->roles[i], b.slots.first, &window, error));
        MOE_TRY(moe_stage_rows(&window, b.first_row, moe_staged_view(&b.bands[i], j->buffers[worker]), error));
    }
    uint8_t *record = j->room + worker * j->record_bytes;
    if (!j->source->dry_run)
        MOE_TRY(moe_device_upload(j->device, record, j->buffers[worker], b.record_bytes, error));
    return pack_batch(j, &b, record, error);
}

static moe_status upload_all(job *j, moe_error *error)
{
    cut_batches(j, MOE_MIN(UPLOAD_BYTES, j->room_bytes));
    const uint32_t workers = (uint32_t)MOE_MIN(j->source->num_threads, j->room_bytes / j->record_bytes);
    j->buffers = (uint8_t **)calloc(workers, sizeof *j->buffers);
    if (!j->buffers)
        return moe_out_of_memory(error, "bands of weights");
    const moe_status status =
        moe_parallel_for(workers, (uint64_t)j->slots.count * j->slot_batches, upload_batch, j, error);
    for (uint32_t worker = 0; worker < workers; worker++)
        free(j->buffers[worker]);
    free((void *)j->buffers);
    return status;
}

/* ---- From device memory ---- */

static moe_status gather_batch(const job *j, const batch *b, uint8_t *list, moe_error *error)
{
    const moe_packer *packer = &j->packed->packer;
    uint8_t *records = j->room + b->slots.count * moe_gather_bytes(j->source->op);
    moe_gathers gathers = {.host = list,
                           .device = j->room,
                           .table_end = sizeof(moe_gather) * MOE_BAND_GATHERS * packer->num_roles * b->slots.count};
    for (uint32_t slot = 0; slot < b->slots.count; slot++) {
        for (uint32_t i = 0; i < packer->num_roles; i++) {
            moe_window window;
            MOE_TRY(moe_source_window(j->source, packer->roles[i], b->slots.first + slot, &window, error));
            const moe_device_band band = moe_staged_view(&b->bands[i], records + slot * b->record_bytes);
            moe_gather_band(&gathers, &window, b->first_row, &band, b->slots.first + slot);
        }
    }
    MOE_TRY(moe_device_upload(j->device, j->room, list, gathers.table_end, error));
    MOE_TRY(j->device->table.gather(j->device->handle, (const moe_gather *)list, (const moe_gather *)j->room,
                                    gathers.count, j->flawed, error));
    return pack_batch(j, b, records, error);
}

/* The device tells only in which slot a value is wrong. Reading that one on the host gives the usual message. */
static moe_status explain_flaw(job *j, uint32_t slot, moe_error *error)
{
    const moe_packer *packer = &j->packed->packer;
    for (uint32_t i = 0; i < packer->num_roles; i++) {
        moe_window window;
        MOE_TRY(moe_source_window(j->source, packer->roles[i], slot, &window, error));
        if (window.stored)
            MOE_TRY(moe_source_download(j->source, j->device, window.stored, error));
    }
    j->slots = (moe_slice){slot, 1};
    MOE_TRY(upload_all(j, error));
    return moe_fail(error, MOE_ERROR_DEVICE, "the weights of slot %u of %s changed while they were read", slot,
                    moe_op_name(j->source->op));
}

static moe_status gather_all(job *j, moe_error *error)
{
    const uint64_t list_bytes = moe_gather_bytes(j->source->op);
    cut_batches(j, j->room_bytes - list_bytes);
    const uint32_t step = (uint32_t)MOE_MIN(j->room_bytes / (j->record_bytes + list_bytes), j->slots.count);
    uint8_t *list = calloc(step, list_bytes);
    if (!list)
        return moe_out_of_memory(error, "a list of gathers");
    uint32_t flawed = NO_FLAW;
    moe_status status = moe_device_upload(j->device, j->flawed, &flawed, sizeof flawed, error);
    for (uint32_t done = 0; done < j->slots.count && status == MOE_OK; done += step) {
        const moe_slice slots = {j->slots.first + done, MOE_MIN(step, j->slots.count - done)};
        for (uint32_t i = 0; i < j->slot_batches && status == MOE_OK; i++) {
            const batch b = lay_out(j, slots, i * j->batch_tiles, j->batch_tiles);
            status = gather_batch(j, &b, list, error);
        }
    }
    free(list);
    MOE_TRY(status);
    MOE_TRY(moe_device_download(j->device, &flawed, j->flawed, sizeof flawed, error));
    return flawed == NO_FLAW ? MOE_OK : explain_flaw(j, flawed, error);
}

static moe_status pack_through(job *j, void *staging, uint64_t bytes, moe_error *error)
{
    j->flawed = staging;
    j->room = (uint8_t *)staging + MOE_MEMORY_ALIGNMENT;
    j->room_bytes = bytes - MOE_MEMORY_ALIGNMENT;
    /* Even after a failure, no queued work may outlast the memory that it uses. */
    const moe_status status = j->source->on_device ? gather_all(j, error) : upload_all(j, error);
    const moe_status waited = moe_device_wait(j->device, status == MOE_OK ? error : NULL);
    return status == MOE_OK ? waited : status;
}

static moe_status pack_one_expert(job *j, uint64_t bytes, moe_error *error)
{
    moe_device *device = j->device;
    moe_status status = MOE_OK;
    pthread_mutex_lock(&device->staging_lock);
    if (device->staging_bytes < bytes) {
        moe_device_free(device, device->staging);
        status = moe_device_allocate(device, bytes, &device->staging, error);
        device->staging_bytes = status == MOE_OK ? bytes : 0;
    }
    if (status == MOE_OK)
        status = pack_through(j, device->staging, bytes, error);
    pthread_mutex_unlock(&device->staging_lock);
    return status;
}

moe_status moe_pack_on_device(const moe_packed *packed, moe_source *source, moe_error *error)
{
    job j = {.packed = packed, .source = source, .device = source->arena->device, .slots = moe_source_slots(source)};
    if (source->op->config.kind == MOE_OP_ROUTE)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin asked to pack a router on the device");
    for (uint32_t i = 0; i < packed->packer.num_roles; i++)
        MOE_TRY(moe_source_window(source, packed->packer.roles[i], j.slots.first, &j.shapes[i], error));
    const uint64_t bytes = moe_staging_bytes(source->op, j.slots.count);
    if (!source->whole)
        return pack_one_expert(&j, bytes, error);
    if (!source->temporaries.device)
        moe_arena_open(&source->temporaries, j.device, &source->arena->options);
    if (!source->staging)
        MOE_TRY(moe_arena_allocate(&source->temporaries, MOE_MEMORY_DEVICE, bytes, &source->staging, error));
    return pack_through(&j, source->staging, bytes, error);
}
