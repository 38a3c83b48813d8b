/* Typical devices, to plan for hardware that is not there. The figures are the nominal ones of the product
 * named. Shared memory is the most for one block, which from sm_80 on is 1 KiB less than a multiprocessor has. */
#include "base/error.h"
#include "base/numeric.h"
#include "runtime/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

typedef struct target {
    const char *arch;
    const char *alias;
    const char *name;
    moe_platform platform;
    uint32_t compute_units;
    uint32_t memory_gib;
    uint32_t cache_mib;
    uint32_t shared_memory_kib;
} target;

static const target targets[] = {
    {"sm_75", NULL, "NVIDIA T4", MOE_PLATFORM_CUDA, 40, 16, 4, 64},
    {"sm_80", NULL, "NVIDIA A100", MOE_PLATFORM_CUDA, 108, 80, 40, 163},
    {"sm_86", NULL, "NVIDIA GeForce RTX 3090", MOE_PLATFORM_CUDA, 82, 24, 6, 99},
    {"sm_89", NULL, "NVIDIA GeForce RTX 4090", MOE_PLATFORM_CUDA, 128, 24, 72, 99},
    {"sm_90", NULL, "NVIDIA H100 SXM", MOE_PLATFORM_CUDA, 132, 80, 50, 227},
    {"sm_100", NULL, "NVIDIA B200", MOE_PLATFORM_CUDA, 148, 180, 126, 227},
    {"sm_120", NULL, "NVIDIA GeForce RTX 5090", MOE_PLATFORM_CUDA, 170, 32, 96, 99},
    {"gfx90a", NULL, "AMD Instinct MI210", MOE_PLATFORM_ROCM, 104, 64, 8, 64},
    {"gfx942", NULL, "AMD Instinct MI300X", MOE_PLATFORM_ROCM, 304, 192, 256, 64},
    {"gfx950", NULL, "AMD Instinct MI355X", MOE_PLATFORM_ROCM, 256, 288, 256, 160},
    {"pvc", NULL, "Intel Data Center GPU Max 1100", MOE_PLATFORM_XPU, 56, 48, 108, 128},
    {"dg2", "acm-g10", "Intel Arc A770", MOE_PLATFORM_XPU, 32, 16, 16, 64},
    {"bmg", NULL, "Intel Arc B580", MOE_PLATFORM_XPU, 20, 12, 18, 128},
    /* Integrated GPUs have no memory of their own. */
    {"mtl", NULL, "Intel Meteor Lake graphics", MOE_PLATFORM_XPU, 8, 0, 0, 64},
    {"arl", NULL, "Intel Arrow Lake graphics", MOE_PLATFORM_XPU, 8, 0, 0, 64},
    {"lnl", NULL, "Intel Lunar Lake graphics", MOE_PLATFORM_XPU, 8, 0, 0, 128},
    {"ptl", NULL, "Intel Panther Lake graphics", MOE_PLATFORM_XPU, 12, 0, 0, 128},
};

static void describe(const target *typical, moe_device_info *info)
{
    *info =
        MOE_INIT(moe_device_info, .platform = typical->platform, .compute_units = typical->compute_units,
                 .memory_bytes = (uint64_t)typical->memory_gib << 30, .cache_bytes = (uint64_t)typical->cache_mib << 20,
                 .shared_memory_bytes = (uint64_t)typical->shared_memory_kib << 10);
    (void)snprintf(info->arch, sizeof info->arch, "%s", typical->arch);
    (void)snprintf(info->name, sizeof info->name, "%s", typical->name);
}

/* The NN of "sm_NN", which may end in the "a" or "f" of nvcc's specific targets; 0 for other text. */
static unsigned long compute_capability(const char *arch)
{
    if (strncasecmp(arch, "sm_", 3) != 0)
        return 0;
    const size_t digits = strspn(arch + 3, "0123456789");
    const char *rest = arch + 3 + digits;
    const int ends_well = !*rest || strcasecmp(rest, "a") == 0 || strcasecmp(rest, "f") == 0;
    return digits >= 2 && digits <= 3 && ends_well ? strtoul(arch + 3, NULL, 10) : 0;
}

/* An NVIDIA architecture without a row is like the last one before it. */
static void describe_cuda(unsigned long capability, moe_device_info *info)
{
    static const target older = {"", NULL, "", MOE_PLATFORM_CUDA, 40, 0, 0, 48};
    const target *nearest = &older;
    for (size_t i = 0; targets[i].platform == MOE_PLATFORM_CUDA && compute_capability(targets[i].arch) <= capability;
         i++)
        nearest = &targets[i];
    describe(nearest, info);
    if (compute_capability(nearest->arch) == capability)
        return;
    info->memory_bytes = 0;
    info->cache_bytes = 0;
    /* Volta and Orin have more shared memory than the architectures before them. */
    if (capability == 70 || capability == 72 || capability == 87)
        info->shared_memory_bytes = (uint64_t)(capability == 87 ? 163 : 96) << 10;
    (void)snprintf(info->arch, sizeof info->arch, "sm_%lu", capability);
    (void)snprintf(info->name, sizeof info->name, "NVIDIA GPU");
}

moe_status moe_target_describe(const moe_runtime *runtime, const char *arch, moe_device_info *info, moe_error *error)
{
    if (strcasecmp(arch, "cpu") == 0) {
        moe_cpu_describe(runtime, info);
        return MOE_OK;
    }
    if (compute_capability(arch)) {
        describe_cuda(compute_capability(arch), info);
        return MOE_OK;
    }
    for (size_t i = 0; i < MOE_COUNT_OF(targets); i++) {
        if (strcasecmp(arch, targets[i].arch) == 0 || (targets[i].alias && strcasecmp(arch, targets[i].alias) == 0)) {
            describe(&targets[i], info);
            return MOE_OK;
        }
    }
    moe_set_message(error, "unknown target \"%.100s\"; the targets are cpu", arch);
    for (size_t i = 0; i < MOE_COUNT_OF(targets); i++)
        moe_append(error, ", %s", targets[i].arch);
    moe_append(error, " and any other sm_NN");
    return MOE_ERROR_ARGUMENT;
}
