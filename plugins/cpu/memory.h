/* Cutting one block of memory into arrays. */
#ifndef MOE_CPU_MEMORY_H
#define MOE_CPU_MEMORY_H

#include "layout.h"

#include <sys/mman.h>

enum {
    CPU_HUGE_PAGE_BYTES = 2 << 20
};

/* With a NULL base it only counts, so one function both sizes a block and divides it. */
typedef struct cpu_arena {
    uint8_t *base;
    uint64_t used;
} cpu_arena;

/* Whole cache lines; NULL for no bytes. */
static inline void *cpu_take(cpu_arena *arena, uint64_t bytes)
{
    void *memory = arena->base && bytes ? arena->base + arena->used : NULL;
    arena->used += moe_round_up(bytes, CPU_LINE_BYTES);
    return memory;
}

/* A workspace is aligned only to 16 bytes, so up to a line goes to aligning it. NULL gives an arena that counts. */
static inline cpu_arena cpu_workspace_arena(void *workspace)
{
    return (cpu_arena){.base = workspace, .used = CPU_LINE_BYTES - (uintptr_t)workspace % CPU_LINE_BYTES};
}

/* As the core does for weights: TLB misses slow a stream. A refusal does no harm. */
static inline void cpu_ask_for_huge_pages(void *memory, uint64_t bytes)
{
    const uint64_t skipped = -(uintptr_t)memory % CPU_HUGE_PAGE_BYTES;
    if (bytes >= skipped + CPU_HUGE_PAGE_BYTES)
        madvise((uint8_t *)memory + skipped, (bytes - skipped) / CPU_HUGE_PAGE_BYTES * CPU_HUGE_PAGE_BYTES,
                MADV_HUGEPAGE);
}

#endif
