/* The part of the device table that the core cannot supply: the instruction set's name, and the two ceilings. */
#include "cpu.h"
#include "memory.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    FMA_ROUNDS = 1 << 20, /* a few milliseconds */
    READ_PIECE_BYTES = 1 << 18
};

static const double SECONDS_EACH = 0.25;
static const uint64_t LEAST_READ_BYTES = 256 << 20;
static const uint64_t MOST_READ_BYTES = 1 << 30;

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

/* The best of several tries, since other programs can only slow one down. */
static double read_rate(const cpu_kernels *kernels, int threads, uint8_t *memory, uint64_t bytes)
{
#pragma omp parallel for schedule(static) num_threads(threads)
    for (uint64_t offset = 0; offset < bytes; offset += READ_PIECE_BYTES)
        memset(memory + offset, 1, READ_PIECE_BYTES);

    double best = 0;
    for (const double end = omp_get_wtime() + SECONDS_EACH; best == 0 || omp_get_wtime() < end;) {
        const double start = omp_get_wtime();
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
        for (uint64_t offset = 0; offset < bytes; offset += READ_PIECE_BYTES) {
            float sink = 0;
            kernels->read_memory(memory + offset, READ_PIECE_BYTES, &sink);
        }
        best = fmax(best, (double)bytes / (omp_get_wtime() - start));
    }
    return best;
}

static double operation_rate(const cpu_kernels *kernels, int threads)
{
    double best = 0;
    for (const double end = omp_get_wtime() + SECONDS_EACH; best == 0 || omp_get_wtime() < end;) {
        const double start = omp_get_wtime();
        uint64_t operations = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations)
        {
            float sink = 0;
            operations += kernels->multiply_add(FMA_ROUNDS, &sink);
        }
        best = fmax(best, (double)operations / (omp_get_wtime() - start));
    }
    return best;
}

static moe_status measure_device(void *device, moe_device_rates *rates, moe_error *error)
{
    const moe_device_info *info = device;
    const int threads = (int)MOE_MAX(info->compute_units, 1);
    const cpu_kernels *kernels = cpu_choose_kernels(error);
    if (!kernels)
        return MOE_ERROR_UNSUPPORTED;
    const uint64_t bytes =
        moe_round_up(MOE_MIN(MOE_MAX(8 * info->cache_bytes, LEAST_READ_BYTES), MOST_READ_BYTES), CPU_HUGE_PAGE_BYTES);
    uint8_t *memory = aligned_alloc(CPU_HUGE_PAGE_BYTES, bytes);
    if (!memory)
        return cpu_host->fail(error, MOE_ERROR_MEMORY, "cpu: no memory for the %llu bytes that measure the read rate",
                              (unsigned long long)bytes);
    cpu_ask_for_huge_pages(memory, bytes);
    rates->read_bytes_per_second = read_rate(kernels, threads, memory, bytes);
    free(memory);
    rates->operations_per_second = operation_rate(kernels, threads);
    return MOE_OK;
}

const moe_device_table cpu_device_table = {
    .struct_size = sizeof cpu_device_table,
    .open = open_device,
    .close = free,
    .measure = measure_device,
};
