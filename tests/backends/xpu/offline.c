/* Every SPIR-V module, through the validator and through Intel's compiler for each GPU that would load it. */
#include "base/numeric.h"
#include "support/files.h"
#include "support/process.h"
#include "support/test.h"

#include <glob.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct module {
    const char *name;
    const char *options;
    const char *path;
} module;

#define MODULE(name, options, path) {#name, options, path},
static const module modules[] = {
#include "modules.inc"
};

typedef struct gpu {
    const char *name; /* as ocloc has it */
    unsigned xmx_lanes;
} gpu;

static const gpu gpus[] = {{"pvc", 16},  {"acm-g10", 8}, {"acm-g11", 8},  {"acm-g12", 8}, {"dg1", 0},
                           {"tgllp", 0}, {"rkl", 0},     {"adl-s", 0},    {"adl-p", 0},   {"adl-n", 0},
                           {"mtl-h", 0}, {"arl-h", 8},   {"bmg-g21", 16}, {"lnl-m", 16},  {"ptl-h", 16}};

enum {
    NUM_REQUIRED_GPUS = 2 /* one of each XMX width; any other may be too new or too old for this ocloc */
};

static void run(const char *const *argv)
{
    process ended = process_run(argv, 0);
    if (ended.status != 0)
        fail_msg("%s ended with %d:\n%s%s", argv[0], ended.status, ended.out, ended.err);
    process_free(&ended);
}

static void modules_are_valid(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(modules); i++)
        run((const char *[]){SPIRV_VAL, "--target-env", "opencl2.2", modules[i].path, NULL});
}

/* The number after `mark` in the module's name, as in grouped_gemm_int4_f16_m32_xmx16. */
static unsigned parameter(const module *kernel, const char *mark)
{
    const char *found = strstr(kernel->name, mark);
    return found ? strtoul(found + strlen(mark), NULL, 10) : 0;
}

static bool is_gemm(const module *kernel)
{
    return strstr(kernel->name, "_gemm_");
}

/* 0 for a kernel that reads no panel. */
static unsigned lanes_of(const module *kernel)
{
    return parameter(kernel, is_gemm(kernel) ? "_xmx" : "_simd");
}

static bool loads(const gpu *device, const module *kernel)
{
    const unsigned lanes = lanes_of(kernel);
    return !lanes || lanes == device->xmx_lanes || (!device->xmx_lanes && !is_gemm(kernel) && lanes == 16);
}

static char *compile_to_assembly(const gpu *device, const module *kernel)
{
    char folder[128];
    snprintf(folder, sizeof folder, "%s/", kernel->name);
    setenv("IGC_ShaderDumpEnable", "1", 1);
    setenv("IGC_DumpToCustomDir", folder, 1);
    run((const char *[]){OCLOC, "compile", "-spirv_input", "-file", kernel->path, "-device", device->name, "-options",
                         kernel->options, "-out_dir", folder, NULL});
    snprintf(folder, sizeof folder, "%s/*.asm", kernel->name);
    glob_t found;
    assert_int_equal(glob(folder, 0, NULL, &found), 0);
    if (found.gl_pathc != 1) /* the compiler tries again when its first attempt spills */
        fail_msg("%s took %zu attempts", kernel->name, found.gl_pathc);
    char *assembly = file_read(found.gl_pathv[0], NULL);
    globfree(&found);
    return assembly;
}

static unsigned count(const char *text, const char *part)
{
    unsigned found = 0;
    for (; (text = strstr(text, part)); text++)
        found++;
    return found;
}

static void check_assembly(const gpu *device, const module *kernel, const char *assembly)
{
    assert_true(count(assembly, "//.instCount") == 1); /* the header, where a spill would be, is as we know it */
    if (count(assembly, "//.spill size") || count(assembly, "//.private memory size"))
        fail_msg("%s spills, or keeps an array in memory", kernel->name);
    /* A transposed load, or its forerunner. */
    if (lanes_of(kernel) && !count(assembly, "t.a64") && !count(assembly, "a64 aligned oword block read") &&
        !count(assembly, "a64 unaligned oword block read"))
        fail_msg("%s has no block reads", kernel->name);
    /* Two fragments and two sides for each block of 8 rows, in a loop for whole tiles and in one for half tiles. */
    const unsigned expected = 4 * parameter(kernel, "_m") / 8 * 3 / 2;
    char instruction[32];
    snprintf(instruction, sizeof instruction, "dpas.8x8 (%u|", device->xmx_lanes);
    const unsigned found = count(assembly, instruction);
    if (found < expected || (found && !is_gemm(kernel)))
        fail_msg("%s has %u DPAS instructions where %u were expected", kernel->name, found, expected);
}

static void compiles_cleanly(void **state)
{
    const gpu *device = *state;
    process known = process_run((const char *[]){OCLOC, "ids", device->name, NULL}, 0);
    const bool unknown = known.status != 0;
    process_free(&known);
    if (unknown && device >= gpus + NUM_REQUIRED_GPUS) {
        print_message("this ocloc does not know %s\n", device->name);
        skip();
    }
    unsigned gemms = 0;
    for (const module *kernel = modules; kernel < modules + MOE_COUNT_OF(modules); kernel++) {
        if (!loads(device, kernel))
            continue;
        char *assembly = compile_to_assembly(device, kernel);
        check_assembly(device, kernel, assembly);
        free(assembly);
        gemms += is_gemm(kernel);
    }
    assert_int_equal(gemms, device->xmx_lanes ? 10 : 0);
}

int main(void)
{
    struct CMUnitTest tests[1 + MOE_COUNT_OF(gpus)] = {cmocka_unit_test(modules_are_valid)};
    for (size_t i = 0; i < MOE_COUNT_OF(gpus); i++)
        tests[1 + i] =
            (struct CMUnitTest){gpus[i].name, compiles_cleanly, scratch_enter, scratch_leave, (void *)&gpus[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
