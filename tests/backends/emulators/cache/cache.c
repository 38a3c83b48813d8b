/* The cache table, with blocks of one lane. */
#include "base/try.h"
#include "common/cache/fetch_wide.h"
#include "common/cache/state.h"
#include "gpu.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

/* A stream's clock moves only while it fetches or waits. */
static THREAD_LOCAL double now_ns, clock_rate;
/* While this is set, the host's words read as 0, which is the number of no report. */
static THREAD_LOCAL bool is_cut_off;

static void pause_briefly(void)
{
    const uint64_t start = wall_ns();
    sched_yield();
    now_ns += clock_rate * (double)(wall_ns() - start);
}

static uint32_t device_claim(uint32_t *word, uint32_t value) /* NOLINT(readability-non-const-parameter) */
{
    uint32_t earlier = 0;
    __atomic_compare_exchange_n(word, &earlier, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    return earlier;
}

static uint32_t block_add(uint32_t *counter, uint32_t value)
{
    return (*counter += value) - value;
}

#define CACHE_FUNCTION static
#define block_lane() 0U
#define block_lanes() 1U
#define block_sync() (void)0
#define let_next_start() (void)0
#define clock_ns() ((uint64_t)now_ns)
#define device_add(counter, value) __atomic_fetch_add(counter, value, __ATOMIC_RELAXED)
#define device_count(counter, value) device_add(counter, value)
#define device_add_release(counter, value) __atomic_fetch_add(counter, value, __ATOMIC_RELEASE)
#define device_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define host_acquire(word) (is_cut_off ? 0 : device_acquire(word))
#define host_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define device_read(from) (*(from))
#define host_read(from) (*(from))

#include "common/cache/step.h"

enum {
    COLLECT_BLOCKS = 2,
    MOST_PINS = 256
};

typedef struct link_state {
    cache_state state;
    stream *side;
} link_state;

typedef struct step_args {
    moe_cache_step step;
    cache_state *state;
} step_args;

static pthread_mutex_t pins_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    const uint8_t *memory;
    uint64_t bytes;
} pins[MOST_PINS];

static moe_status free_bytes(void *device, uint64_t *bytes, moe_error *error)
{
    (void)device;
    (void)error;
    *bytes = emulated_controls.memory_bytes - emulated_controls.used_bytes;
    return MOE_OK;
}

/* Replaces the entry for `old`, which is NULL for a free one. */
static void set_pin(const void *old, const void *memory, uint64_t bytes)
{
    pthread_mutex_lock(&pins_lock);
    size_t i = 0;
    while (pins[i].memory != old) {
        if (++i == MOST_PINS)
            abort();
    }
    emulated_controls.pinned_bytes += bytes - pins[i].bytes;
    pins[i].memory = memory;
    pins[i].bytes = bytes;
    pthread_mutex_unlock(&pins_lock);
}

/* A real device would fault. */
static void require_pinned(const uint8_t *memory, uint64_t bytes)
{
    pthread_mutex_lock(&pins_lock);
    for (size_t i = 0; memory < pins[i].memory || memory + bytes > pins[i].memory + pins[i].bytes;) {
        if (++i == MOST_PINS)
            abort();
    }
    pthread_mutex_unlock(&pins_lock);
}

static moe_status pin(void *device, void *memory, uint64_t bytes, void **address, moe_error *error)
{
    (void)device;
    if (emulated_controls.pinned_bytes + bytes > emulated_controls.pinnable_bytes)
        return emulated_host->fail(error, MOE_ERROR_MEMORY, "the emulated driver pins no more");
    set_pin(NULL, memory, bytes);
    *address = memory;
    return MOE_OK;
}

static void unpin(void *device, void *memory)
{
    (void)device;
    set_pin(memory, NULL, 0);
}

static moe_status open_link(void *device, void **opened, moe_error *error)
{
    (void)device;
    link_state *link = *opened = calloc(1, sizeof *link);
    if (!link)
        return emulated_host->fail(error, MOE_ERROR_MEMORY, "out of host memory");
    link->side = stream_open();
    return MOE_OK;
}

static void close_link(void *link)
{
    stream_close(((link_state *)link)->side);
    free(link);
}

static moe_status count(void *link, moe_cache_info *info, moe_error *error)
{
    (void)error;
    cache_read_counts(&((link_state *)link)->state, info);
    return MOE_OK;
}

/* A graph runs its launches in the order that they were captured, on one stream. */
static moe_status side_stream(void *link, void *main, void **side, moe_error *error)
{
    (void)error;
    *side = stream_is_capturing(main) ? main : ((link_state *)link)->side;
    stream_follow(main, *side);
    return MOE_OK;
}

static moe_status follow(void *link, void *follower, void *leader, moe_error *error)
{
    (void)link;
    (void)error;
    stream_follow(follower, leader);
    return MOE_OK;
}

static void copy_tile(fetch_tile tile, piece *copy)
{
    if (!tile.bytes)
        return;
    require_pinned(tile.from, tile.bytes);
    memcpy(copy, tile.from, tile.bytes);
}

static void fetch_kernel(const void *argument)
{
    const fetch_job *job = argument;
    for (uint32_t record = 0; record < job->count && job->experts[record] >= 0; record++) {
        now_ns += (double)emulated_controls.expert_ns;
        for (uint32_t index = 0; index < job->tiles; index++) {
            const uint32_t expert = (uint32_t)job->experts[record];
            const fetch_tile tile = fetch_locate(job, expert, index);
            piece copy[FETCH_WIDE_TILE_BYTES / sizeof(piece)];
            copy_tile(tile, memset(copy, 0, FETCH_TILE_BYTES));
            for (uint32_t which = 1; fetch_is_wide(tile.array) && which <= 2; which++)
                copy_tile(fetch_locate_units(&tile, expert, which), copy + fetch_units_at(which) / sizeof(piece));
            for (uint32_t lane = 0; lane < MOE_PANEL_ROWS; lane++)
                (fetch_is_wide(tile.array) ? fetch_write_wide : fetch_write)(&tile, copy, lane,
                                                                             job->records + record * job->record_bytes);
        }
    }
}

static moe_status fetch(void *link, const moe_fetch *asked, moe_error *error)
{
    (void)link;
    (void)error;
    const fetch_job job = fetch_describe(asked);
    stream_launch(asked->stream, fetch_kernel, &job, sizeof job);
    return MOE_OK;
}

static void post_kernel(const void *argument)
{
    const step_args *args = argument;
    cache_local local;
    uint32_t pairs[MOE_MAX_EXPERTS], routes[MOE_MAX_EXPERTS];
    clock_rate = emulated_controls.post_clock_rate;
    cache_clear(&args->step, &local, pairs, routes);
    cache_post(&args->step, args->state, &local, pairs, routes);
}

static void collect_kernel(const void *argument)
{
    const step_args *args = argument;
    clock_rate = emulated_controls.collect_clock_rate;
    is_cut_off = emulated_controls.cpu_is_late;
    for (uint32_t block = 0; block < COLLECT_BLOCKS; block++)
        cache_collect(&args->step, args->state, &(cache_local){0}, block, COLLECT_BLOCKS);
    is_cut_off = false;
}

static void end_kernel(const void *argument)
{
    const step_args *args = argument;
    if (!emulated_controls.drops_ends)
        cache_end(&args->step, args->state);
}

static moe_status launch_step(link_state *link, const moe_cache_step *step, kernel *run, moe_error *error)
{
    (void)error;
    stream_launch(step->stream, run, &(step_args){*step, &link->state}, sizeof(step_args));
    return MOE_OK;
}

static moe_status post(void *link, const moe_cache_step *step, moe_error *error)
{
    return launch_step(link, step, post_kernel, error);
}

static moe_status collect(void *link, const moe_cache_step *step, moe_error *error)
{
    return launch_step(link, step, collect_kernel, error);
}

static moe_status end(void *link, const moe_cache_step *step, moe_error *error)
{
    return launch_step(link, step, end_kernel, error);
}

const moe_cache_table emulated_cache = {
    .struct_size = sizeof(moe_cache_table),
    .free_bytes = free_bytes,
    .pin = pin,
    .unpin = unpin,
    .open = open_link,
    .close = close_link,
    .count = count,
    .side_stream = side_stream,
    .follow = follow,
    .fetch = fetch,
    .post = post,
    .collect = collect,
    .end = end,
};
