/* What the emulated libamdhip64 offers to tests, beside HIP's own functions. */
#ifndef MOE_EMULATOR_H
#define MOE_EMULATOR_H

#include "moe/base.h"

MOE_BEGIN_DECLS

/* The names of the kernels executed since the last call, each without its architecture and followed by a
 * space. Valid until the next call. */
MOE_API const char *emulator_take_log(void);

/* Allocations, modules, streams, events and graphs that have not been freed. */
MOE_API uint64_t emulator_live_objects(void);

/* Makes the nth next call that can fail on hardware do so; 0 cancels. Returns what was left of the last request. */
MOE_API uint32_t emulator_fail_call(uint32_t nth);

/* MOE_EMULATE_ARCH, or else "gfx942". */
MOE_API const char *emulator_arch(void);

/* Whether this version of ROCm knows targets such as gfx11-generic. */
int emulator_loads_generic_code(void);

MOE_END_DECLS

#endif
