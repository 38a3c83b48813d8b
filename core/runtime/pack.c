#include "runtime/pack.h"

#include "base/error.h"
#include "base/numeric.h"
#include "base/threads.h"

#include <stdlib.h>

/* A task packs about this much of one slot. One that uploads is larger, so that its waits do not count. */
#define DIRECT_TASK_BYTES (UINT64_C(1) << 19)
#define UPLOAD_TASK_BYTES (UINT64_C(4) << 20)

typedef struct job {
    const moe_packed *packed;
    moe_source *source;
    moe_slice slots;
    int direct; /* tiles are packed where they are to stay */
    uint32_t task_tiles;
    uint32_t slot_tasks;
    uint32_t workers;
    uint64_t worker_tasks;
    /* A worker's buffer has its scratch and then, unless `direct`, a task's share of each array. */
    uint64_t offsets[MOE_PACKER_ARRAYS];
    uint64_t buffer_bytes;
    uint8_t **buffers;
} job;

static uint64_t tile_start(const moe_packed_array *array, uint64_t tile)
{
    return MOE_MIN(tile * array->tile_bytes, array->slot_bytes);
}

static uint8_t *slot_start(const moe_slot_array *array, uint32_t slot)
{
    return (uint8_t *)array->data + slot * array->slot_bytes;
}

static moe_status pack_tiles(const job *j, uint32_t slot, uint32_t first, uint32_t end, uint8_t *buffer,
                             moe_error *error)
{
    const moe_packer *packer = &j->packed->packer;
    for (uint32_t index = first; index < end; index++) {
        moe_tile tile = MOE_INIT(moe_tile, .expert = slot, .index = index, .source = j->source, .scratch = buffer);
        for (int i = 0; i < MOE_PACKER_ARRAYS; i++) {
            const moe_packed_array *array = &packer->arrays[i];
            const uint64_t start = tile_start(array, index), bytes = tile_start(array, index + 1) - start;
            if (bytes)
                tile.to[i] = memset(j->direct ? slot_start(&j->packed->arrays[i], slot) + start
                                              : buffer + j->offsets[i] + (start - tile_start(array, first)),
                                    0, bytes);
        }
        MOE_TRY(packer->pack(packer->context, &tile, error));
    }
    for (int i = 0; i < MOE_PACKER_ARRAYS && !j->direct && !j->source->dry_run; i++) {
        const uint64_t start = tile_start(&packer->arrays[i], first);
        const uint64_t bytes = tile_start(&packer->arrays[i], end) - start;
        if (bytes)
            MOE_TRY(moe_device_upload(j->source->arena->device, slot_start(&j->packed->arrays[i], slot) + start,
                                      buffer + j->offsets[i], bytes, error));
    }
    return MOE_OK;
}

static moe_status pack_task(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    const job *j = context;
    /* Tasks that run together write far apart. Threads that fault on the same huge page would each clear one. */
    if (j->direct)
        index = index % j->workers * j->worker_tasks + index / j->workers;
    if (index / j->slot_tasks >= j->slots.count)
        return MOE_OK;
    if (!j->buffers[worker]) {
        if (posix_memalign((void **)&j->buffers[worker], MOE_MEMORY_ALIGNMENT, MOE_MAX(j->buffer_bytes, 1)) != 0)
            return moe_out_of_memory(error, "packing weights");
        memset(j->buffers[worker], 0, j->packed->packer.scratch_bytes);
    }
    const uint32_t first = (uint32_t)(index % j->slot_tasks) * j->task_tiles;
    return pack_tiles(j, j->slots.first + (uint32_t)(index / j->slot_tasks), first,
                      MOE_MIN(first + j->task_tiles, j->packed->packer.tiles), j->buffers[worker], error);
}

moe_status moe_pack_on_host(const moe_packed *packed, moe_source *source, moe_error *error)
{
    const moe_packer *packer = &packed->packer;
    job j = {.packed = packed,
             .source = source,
             .slots = moe_source_slots(source),
             .direct = source->arena->device->info.platform == MOE_PLATFORM_CPU && !source->dry_run,
             .buffer_bytes = moe_round_up(packer->scratch_bytes, MOE_MEMORY_ALIGNMENT)};
    const uint64_t wanted = moe_ceil_div(moe_packer_bytes(packer), j.direct ? DIRECT_TASK_BYTES : UPLOAD_TASK_BYTES);
    j.task_tiles = (uint32_t)moe_ceil_div(packer->tiles, MOE_MAX(wanted, 1));
    j.slot_tasks = (uint32_t)moe_ceil_div(packer->tiles, j.task_tiles);
    for (int i = 0; i < MOE_PACKER_ARRAYS && !j.direct; i++) {
        j.offsets[i] = j.buffer_bytes;
        j.buffer_bytes += moe_round_up(tile_start(&packer->arrays[i], j.task_tiles), MOE_MEMORY_ALIGNMENT);
    }

    const uint64_t tasks = (uint64_t)j.slots.count * j.slot_tasks;
    j.workers = (uint32_t)MOE_MIN(source->num_threads, tasks);
    j.worker_tasks = moe_ceil_div(tasks, j.workers);
    j.buffers = (uint8_t **)calloc(j.workers, sizeof *j.buffers);
    if (!j.buffers)
        return moe_out_of_memory(error, "packing weights");
    const moe_status status = moe_parallel_for(j.workers, j.workers * j.worker_tasks, pack_task, &j, error);
    for (uint32_t worker = 0; worker < j.workers; worker++)
        free(j.buffers[worker]);
    free((void *)j.buffers);
    return status;
}
