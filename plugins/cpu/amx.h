/* Whether this process may use AMX's int8 and bf16 instructions. */
#ifndef MOE_CPU_AMX_H
#define MOE_CPU_AMX_H

#include <stdbool.h>

/* Whether the CPU has them and Linux can save the tiles. It changes nothing. */
bool cpu_has_amx(void);

/* Asks Linux to, for the whole process. It refuses if some thread's alternate signal stack is too small for them. */
bool cpu_request_amx(void);

#endif
