/* The part of the device table that the core cannot supply: the instruction set's name, and the two ceilings. */
#include "cpu.h"
#include "memory.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    /* Each thread's share is a few milliseconds, in pieces small enough that all end together. */
    FMA_PIECE_ROUNDS = 1 << 12,
    FMA_THREAD_PIECES = 256,
    READ_PIECE_BYTES = 1 << 18,
    CACHES_READ = 8 /* so that little of what is read is still in the cache */
};

static const int64_t TRYING_NS = 250000000; /* for each ceiling */
static const uint64_t LEAST_READ_BYTES = 256 << 20;
static const uint64_t MOST_READ_BYTES = 1 << 30;

typedef struct ceiling {
    const cpu_kernels *kernels;
    uint8_t *memory;
} ceiling;

static moe_status open_device(moe_device_info *info, void **device, moe_error *error)
{
    moe_error ignored; /* probes report it */
    const cpu_kernels *kernels = cpu_choose_kernels(&ignored);
    if (kernels) {
        const size_t room = sizeof info->name - sizeof ", " - strlen(kernels->name);
        const size_t length = strnlen(info->name, room);
        snprintf(info->name + length, sizeof info->name - length, ", %s", kernels->name);
    }
    *device = malloc(sizeof *info);
    if (!*device)
        return cpu_host->fail(error, MOE_ERROR_MEMORY, "cpu: no memory to open the device");
    memcpy(*device, info, sizeof *info);
    return MOE_OK;
}

static void fill_pieces(const void *context, uint64_t first, uint64_t end)
{
    memset(((const ceiling *)context)->memory + first * READ_PIECE_BYTES, 1, (end - first) * READ_PIECE_BYTES);
}

static void read_pieces(const void *context, uint64_t first, uint64_t end)
{
    const ceiling *test = context;
    float sink = 0;
    for (uint64_t piece = first; piece < end; piece++)
        test->kernels->read_memory(test->memory + piece * READ_PIECE_BYTES, READ_PIECE_BYTES, &sink);
}

static void multiply_pieces(const void *context, uint64_t first, uint64_t end)
{
    float sink = 0;
    ((const ceiling *)context)->kernels->multiply_add((uint32_t)(end - first) * FMA_PIECE_ROUNDS, &sink);
}

/* Pieces a second: the best of several tries, since other programs can only slow one down. */
static double best_rate(uint32_t threads, const cpu_job *job)
{
    double best = 0;
    for (const int64_t end = cpu_now_ns() + TRYING_NS; best == 0 || cpu_now_ns() < end;) {
        const int64_t start = cpu_now_ns();
        cpu_parallel_for(threads, job);
        best = fmax(best, 1e9 * (double)job->count / (double)(cpu_now_ns() - start));
    }
    return best;
}

static moe_status measure_device(void *device, moe_device_rates *rates, moe_error *error)
{
    const moe_device_info *info = device;
    const uint32_t threads = MOE_MAX(info->compute_units, 1);
    const cpu_kernels *kernels = cpu_choose_kernels(error);
    if (!kernels)
        return MOE_ERROR_UNSUPPORTED;
    const uint64_t bytes = moe_round_up(
        MOE_MIN(MOE_MAX(CACHES_READ * info->cache_bytes, LEAST_READ_BYTES), MOST_READ_BYTES), CPU_HUGE_PAGE_BYTES);
    uint8_t *memory = aligned_alloc(CPU_HUGE_PAGE_BYTES, bytes);
    if (!memory)
        return cpu_host->fail(error, MOE_ERROR_MEMORY, "cpu: no memory for the %llu bytes that measure the read rate",
                              (unsigned long long)bytes);
    cpu_ask_for_huge_pages(memory, bytes);
    cpu_job job = {.task = fill_pieces,
                   .context = &(ceiling){kernels, memory},
                   .count = bytes / READ_PIECE_BYTES,
                   .nanoseconds = CPU_LONG_JOB_NS};
    cpu_parallel_for(threads, &job);
    job.task = read_pieces;
    rates->read_bytes_per_second = best_rate(threads, &job) * READ_PIECE_BYTES;
    free(memory);

    float sink = 0;
    job.task = multiply_pieces;
    job.count = (uint64_t)threads * FMA_THREAD_PIECES;
    rates->operations_per_second = best_rate(threads, &job) * (double)kernels->multiply_add(FMA_PIECE_ROUNDS, &sink);
    return MOE_OK;
}

const moe_device_table cpu_device_table = {
    .struct_size = sizeof cpu_device_table,
    .open = open_device,
    .close = free,
    .measure = measure_device,
};
