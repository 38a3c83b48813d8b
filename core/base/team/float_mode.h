/* A thread's floating-point mode. Every thread of a job takes the same, whatever the host has set, or a result's bits
 * would depend on who computed them. */
#ifndef MOE_BASE_TEAM_FLOAT_MODE_H
#define MOE_BASE_TEAM_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__SSE2__)
#include <xmmintrin.h>

/* MXCSR. Both round to the nearest and mask every exception; the second adds FTZ and DAZ. */
#define CPU_FLOATS_STANDARD 0x1f80U
#define CPU_FLOATS_FLUSHING 0x9fc0U

/* Returns the mode that it replaces. */
static inline uint64_t cpu_set_float_mode(uint64_t mode)
{
    const uint64_t before = _mm_getcsr();
    _mm_setcsr((unsigned)mode);
    return before;
}

#elif defined(__aarch64__)

/* FPCR, without and with FZ. */
#define CPU_FLOATS_STANDARD 0U
#define CPU_FLOATS_FLUSHING (1U << 24)

static inline uint64_t cpu_set_float_mode(uint64_t mode)
{
    uint64_t before = 0;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}

#else

#define CPU_FLOATS_STANDARD 0U
#define CPU_FLOATS_FLUSHING 1U

static inline uint64_t cpu_set_float_mode(uint64_t mode)
{
    return mode;
}

#endif

#endif
