/* What the CPU can do according to the kernel, as a second opinion beside the backend's own detection. */
#ifndef MOE_TESTS_CPU_FLAGS_H
#define MOE_TESTS_CPU_FLAGS_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline bool cpuinfo_has(const char *word)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    char token[64];
    bool found = false;
    while (file && !found && fscanf(file, "%63s", token) == 1)
        found = strcmp(token, word) == 0;
    if (file)
        fclose(file);
    return found;
}

/* The x86 sets are named after their flags. */
static inline bool cpu_runs(const char *isa)
{
    if (strncmp(isa, "neon", 4) == 0)
        return cpuinfo_has(isa[4] ? "asimddp" : "asimd");
    if (strcmp(isa, "amx") == 0)
        return cpuinfo_has("amx_int8") && cpuinfo_has("amx_bf16");
    if (strcmp(isa, "avx512_bf16") == 0 && !cpuinfo_has("avx512vbmi"))
        return false;
    return strcmp(isa, "portable") == 0 || cpuinfo_has(strcmp(isa, "avx512") == 0 ? "avx512bw" : isa);
}

#endif
