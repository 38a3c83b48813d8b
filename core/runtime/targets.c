/* Typical devices, to plan for hardware that is not there. A target has the two figures that plans depend on: its
 * compute units, and the most shared memory that one block can have. Its memory and its cache are unknown. */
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
    uint32_t compute_units; /* these two are 0 where we have no source */
    uint32_t shared_memory_kib;
} target;

static const target targets[] = {
    /* Shared memory is the largest carve-out in cuda_occupancy.h of CUDA 13, less the 1 KiB that a block reserves from
     * sm_80 on. Multiprocessors are what NVIDIA's sample deviceQuery prints, in listings that owners have posted: a
     * search of GitHub for 'Device 0: "NVIDIA GeForce RTX 4090"' finds such. The exceptions are the H100, which we read
     * from the device; the B200 and GB10, from table 8 of "Scaling Autonomous AI Agents and Workloads with NVIDIA DGX
     * Spark" in NVIDIA's technical blog; and the B300, from openxla/xla, xla/backends/gpu/target_config/specs. */
    {"sm_75", NULL, "NVIDIA T4", MOE_PLATFORM_CUDA, 40, 64},
    {"sm_80", NULL, "NVIDIA A100", MOE_PLATFORM_CUDA, 108, 163},
    {"sm_86", NULL, "NVIDIA GeForce RTX 3090", MOE_PLATFORM_CUDA, 82, 99},
    {"sm_89", NULL, "NVIDIA GeForce RTX 4090", MOE_PLATFORM_CUDA, 128, 99},
    {"sm_90", NULL, "NVIDIA H100 SXM", MOE_PLATFORM_CUDA, 132, 227},
    {"sm_100", NULL, "NVIDIA B200", MOE_PLATFORM_CUDA, 148, 227},
    {"sm_103", NULL, "NVIDIA B300", MOE_PLATFORM_CUDA, 148, 227},
    {"sm_120", NULL, "NVIDIA GeForce RTX 5090", MOE_PLATFORM_CUDA, 170, 99},
    {"sm_121", NULL, "NVIDIA GB10 (DGX Spark)", MOE_PLATFORM_CUDA, 48, 99},
    /* From the GPU specifications in ROCm's documentation. On RDNA, HIP counts workgroup processors, of two compute
     * units each, and a workgroup may have half of one's 128 KiB. */
    {"gfx90a", NULL, "AMD Instinct MI210", MOE_PLATFORM_ROCM, 104, 64},
    {"gfx942", NULL, "AMD Instinct MI300X", MOE_PLATFORM_ROCM, 304, 64},
    {"gfx950", NULL, "AMD Instinct MI355X", MOE_PLATFORM_ROCM, 256, 160},
    {"gfx1100", NULL, "AMD Radeon RX 7900 XTX", MOE_PLATFORM_ROCM, 48, 64},
    {"gfx1101", NULL, "AMD Radeon RX 7800 XT", MOE_PLATFORM_ROCM, 30, 64},
    {"gfx1102", NULL, "AMD Radeon RX 7600", MOE_PLATFORM_ROCM, 16, 64},
    /* These two are as the device reports them, in pull requests 8013 of ROCm/rocm-libraries and 138 of
     * warpfront/hipfire. */
    {"gfx1151", NULL, "AMD Radeon 8060S (Strix Halo)", MOE_PLATFORM_ROCM, 20, 64},
    {"gfx1201", NULL, "AMD Radeon RX 9070 XT", MOE_PLATFORM_ROCM, 32, 64},
    /* From the GPU Occupancy Calculator in oneapi-src/oneAPI-samples: execution units, over those of an Xe core. */
    {"pvc", NULL, "Intel Data Center GPU Max 1100", MOE_PLATFORM_XPU, 56, 128},
    {"dg2", "acm-g10", "Intel Arc A770", MOE_PLATFORM_XPU, 32, 64},
    {"bmg", NULL, "Intel Arc B-series", MOE_PLATFORM_XPU, 0, 0},
    {"mtl", NULL, "Intel Meteor Lake graphics", MOE_PLATFORM_XPU, 0, 0},
    {"arl", NULL, "Intel Arrow Lake graphics", MOE_PLATFORM_XPU, 0, 0},
    {"lnl", NULL, "Intel Lunar Lake graphics", MOE_PLATFORM_XPU, 0, 0},
    {"ptl", NULL, "Intel Panther Lake graphics", MOE_PLATFORM_XPU, 0, 0},
};

static void describe(const target *typical, moe_device_info *info)
{
    /* Plugins divide by the compute units. */
    *info =
        MOE_INIT(moe_device_info, .platform = typical->platform, .compute_units = MOE_MAX(typical->compute_units, 1),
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
    static const target older = {"", NULL, "", MOE_PLATFORM_CUDA, 0, 48};
    const target *nearest = &older;
    for (size_t i = 0; targets[i].platform == MOE_PLATFORM_CUDA && compute_capability(targets[i].arch) <= capability;
         i++)
        nearest = &targets[i];
    describe(nearest, info);
    if (compute_capability(nearest->arch) == capability)
        return;
    /* Volta and Orin have more shared memory than the architectures before them, by the same header. */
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
