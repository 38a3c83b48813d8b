#include "isa.h"

#include "amx.h"
#include "base/numeric.h"
#include "host.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct candidate {
    const cpu_kernels *kernels;
    bool runs;
    bool slower; /* than a later candidate, on this CPU */
} candidate;

enum {
    MAX_CANDIDATES = 7
};

extern const cpu_kernels cpu_kernels_portable;

#if defined(__x86_64__) && !defined(CPU_PORTABLE_ALONE)
#include <cpuid.h>

extern const cpu_kernels cpu_kernels_avx2, cpu_kernels_avx_vnni, cpu_kernels_avx512, cpu_kernels_avx512_vnni,
    cpu_kernels_avx512_bf16, cpu_kernels_amx;

/* The compiler's tests also ask whether the kernel saves the wide registers, but not every compiler knows this one. */
static bool has_avx_vnni(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1U << 4);
}

static uint32_t list_vector_sets(candidate *list)
{
    /* Every CPU with AVX2 and FMA has F16C. */
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
    list[0] = (candidate){&cpu_kernels_amx, bf16 && cpu_has_amx(), false};
    /* On Sapphire Rapids, vdpbf16ps takes a third longer than the two FMAs that it replaces. */
    list[1] = (candidate){&cpu_kernels_avx512_bf16, bf16, __builtin_cpu_is("intel")};
    list[2] = (candidate){&cpu_kernels_avx512_vnni, vnni, false};
    list[3] = (candidate){&cpu_kernels_avx512, avx512, false};
    list[4] = (candidate){&cpu_kernels_avx_vnni, avx2 && has_avx_vnni(), false};
    list[5] = (candidate){&cpu_kernels_avx2, avx2, false};
    return 6;
}

#elif defined(__aarch64__) && !defined(CPU_PORTABLE_ALONE)
#include <sys/auxv.h>

extern const cpu_kernels cpu_kernels_neon, cpu_kernels_neon_dot;

static uint32_t list_vector_sets(candidate *list)
{
    list[0] = (candidate){&cpu_kernels_neon_dot, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, false};
    list[1] = (candidate){&cpu_kernels_neon, true, false};
    return 2;
}

#else

static uint32_t list_vector_sets(candidate *list)
{
    (void)list;
    return 0;
}

#endif

static const cpu_kernels *choose(bool starts, moe_error *reason)
{
    candidate list[MAX_CANDIDATES];
    uint32_t count = list_vector_sets(list);
    list[count++] = (candidate){&cpu_kernels_portable, true, false};

    const char *wanted = secure_getenv("MOE_CPU_ISA");
    char names[128] = "";
    size_t length = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!list[i].runs)
            continue;
        const char *name = list[i].kernels->name;
        if (wanted && *wanted ? strcmp(wanted, name) == 0 : !list[i].slower) {
            if (starts && list[i].kernels->tiles && !cpu_request_amx())
                continue;
            return list[i].kernels;
        }
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s", length ? ", " : "", name);
    }
    cpu_host->refuse(reason, "MOE_CPU_ISA must name an instruction set that this CPU runs: %s", names);
    return NULL;
}

const cpu_kernels *cpu_choose_kernels(moe_error *reason)
{
    return choose(false, reason);
}

const cpu_kernels *cpu_start_kernels(moe_error *reason)
{
    return choose(true, reason);
}
