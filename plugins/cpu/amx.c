#include "amx.h"

#if defined(__x86_64__)
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From Linux 5.16's asm/prctl.h, which older headers lack. */
enum {
    GET_SUPPORTED_STATES = 0x1021,
    REQUEST_STATE = 0x1023,
    TILE_DATA = 18
};

/* Every CPU with tiles multiplies both types. CPUID would say so, but takes a virtual machine tens of microseconds. */
bool cpu_has_amx(void)
{
    uint64_t states = 0;
    return syscall(SYS_arch_prctl, GET_SUPPORTED_STATES, &states) == 0 && (states >> TILE_DATA & 1);
}

bool cpu_request_amx(void)
{
    return syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA) == 0;
}

#else

bool cpu_has_amx(void)
{
    return false;
}

bool cpu_request_amx(void)
{
    return false;
}

#endif
