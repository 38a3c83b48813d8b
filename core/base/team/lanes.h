/* How threads divide a job's units among themselves.
 *
 * Each thread has a lane, a range of neighbouring units, and works through it from the front. So what it reads is one
 * stream, and its claims stay in its own cache. Then it takes the back half of the fullest lane, until all are empty.
 * A lane needs no thread of its own, and several threads may share one. */
#ifndef MOE_BASE_TEAM_LANES_H
#define MOE_BASE_TEAM_LANES_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    CPU_APART_BYTES = 128, /* x86 fetches cache lines in pairs */
    CPU_MOST_LANES = 64    /* a thread that has run dry reads them all */
};

typedef struct cpu_units {
    uint32_t first;
    uint32_t end;
} cpu_units;

/* It starts as zeros. A claim is one exchange of a lane's word, and is good for whichever job that then belongs to. */
typedef struct cpu_lanes {
    struct {
        _Alignas(CPU_APART_BYTES) _Atomic uint64_t units;
    } of[CPU_MOST_LANES];
    _Alignas(CPU_APART_BYTES) _Atomic uint32_t fillings; /* odd while the lanes are being filled */
    _Atomic uint32_t count;
    _Atomic uint32_t most_claimed; /* units at once */
} cpu_lanes;

/* Call it when the units of the filling before are all done. What was written before it is visible to whoever claims
 * one. */
void cpu_fill_lanes(cpu_lanes *lanes, uint32_t count, uint32_t units, uint32_t most_claimed);

/* Where a lane starts, if there are so many of them and of units. */
static inline uint64_t cpu_lane_start(uint32_t lane, uint32_t count, uint64_t units)
{
    return (units * lane + count - 1) / count;
}

/* For a thread whose lane this is. False if no unit is left. */
bool cpu_claim_units(cpu_lanes *lanes, uint32_t lane, cpu_units *claimed);

#endif
