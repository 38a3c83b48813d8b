/* What a test may set in the emulated GPU while no work is queued. The plugin exports it as `emulated_controls`. */
#ifndef EMULATED_CONTROLS_H
#define EMULATED_CONTROLS_H

#include <stdint.h>

typedef struct emulated_settings {
    uint64_t memory_bytes;
    uint64_t pinnable_bytes;
    uint64_t expert_ns; /* what the device's clock counts for an expert that crosses the link */
    /* How fast that clock runs while a kernel waits, so that a busy machine makes no kernel give up by chance. */
    double post_clock_rate;
    double collect_clock_rate;
    int64_t packs_left; /* the launch of a packer fails when this comes to 0 */
    int drops_ends;     /* a step never ends its turn */
    int cpu_is_late;    /* a step never sees that the CPU has finished */
    /* These are for the test to read. */
    _Atomic uint64_t used_bytes;
    _Atomic uint64_t most_used_bytes;
    _Atomic uint64_t pinned_bytes;
} emulated_settings;

#define EMULATED_DEFAULTS                                                                                              \
    {                                                                                                                  \
        .memory_bytes = UINT64_C(1) << 30, .pinnable_bytes = UINT64_MAX, .expert_ns = 20000, .post_clock_rate = 1e-3,  \
        .collect_clock_rate = 1e-3                                                                                     \
    }

#endif
