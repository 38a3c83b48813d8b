/* Reads the real code objects: what the compiler made of the kernels is all that we can know of their speed.
 * It prints the figures that docs/rocm.md gives. */
#include "base/numeric.h"
#include "metadata.h"
#include "support/files.h"
#include "support/process.h"
#include "support/test.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct architecture {
    const char *name;
    uint32_t version;
    uint32_t gemms;
    uint32_t lanes;
    uint32_t lds_bytes;    /* of a compute unit, or of a workgroup processor */
    uint32_t values_16bit; /* that a lane has decoded for one matrix instruction */
    uint32_t values_fp8;
    uint32_t index; /* in most_per_weight */
    code_metadata metadata;
    process listing;
} architecture;

/* The instructions of a main loop. */
typedef struct loop {
    uint32_t mfma; /* or WMMA */
    uint32_t scaled_mfma;
    uint32_t vector; /* other vector arithmetic */
    uint32_t conversions;
    uint32_t wide_loads;
    uint32_t narrow_loads;
    uint32_t full_waits; /* for all loads in flight */
    uint32_t barriers;
    uint32_t total;
} loop;

enum {
    SIMDS = 4,
    REGISTERS_PER_SIMD = 512, /* for each lane; RDNA has twice as many or more, but this many suffice */
    EXIT_SKIPPED = 77
};

/* The first that a kernel's name starts with, after "grouped_gemm_", is its own. */
typedef struct decoder {
    const char *name;
    uint32_t bits;
    uint32_t input_bits;
    uint32_t scale_loads;      /* of less than 128 bits, for a panel in a step */
    double most_per_weight[5]; /* vector instructions in the decode loop */
} decoder;

static const decoder decoders[] = {
    {"mxfp4_mxfp4", 4, 4, 1, {0, 0, 1.5}},       {"mxfp4_fp8", 4, 8, 1, {0, 0, 3.5}},
    {"mxfp8_fp8", 8, 8, 1, {0, 0, 3.5}},         {"fp8_fp8", 8, 8, 0, {0, 3.75, 3.75, 0, 4.25}},
    {"mxfp4", 4, 16, 1, {2.5, 2.5, 1, 4, 2.5}},  {"nvfp4", 4, 16, 1, {3, 3, 2.75, 4.5, 3}},
    {"int4", 4, 16, 2, {4, 4, 2.75, 5.75, 4.5}}, {"int8", 8, 16, 2, {4, 4, 2.75, 5.5, 4.25}},
    {"fp8", 8, 16, 2, {6, 3.25, 2, 7.5, 3.25}},  {"", 16, 16, 0, {2.5, 2.5, 1, 1.75, 0.5}},
};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_gemm(const kernel_metadata *kernel)
{
    return starts_with(kernel->name, "grouped_gemm_");
}

static loop count_instructions(const char *from, const char *to)
{
    loop counts = {0};
    for (const char *line = strchr(from, '\t'); line && line < to; line = strchr(line, '\t')) {
        line++;
        const bool mfma = starts_with(line, "v_mfma") || starts_with(line, "v_wmma");
        const bool wide = starts_with(line, "global_load_dwordx4") || starts_with(line, "global_load_b128");
        counts.mfma += mfma;
        counts.scaled_mfma += starts_with(line, "v_mfma_scale_f32_16x16x128");
        counts.vector += starts_with(line, "v_") && !mfma;
        counts.conversions += starts_with(line, "v_cvt_scalef32_pk_");
        counts.wide_loads += wide;
        counts.narrow_loads += starts_with(line, "global_load") && !wide;
        counts.full_waits += starts_with(line, "s_waitcnt vmcnt(0)") || starts_with(line, "s_wait_loadcnt 0x0") ||
                             starts_with(line, "s_wait_loadcnt_dscnt 0x0");
        counts.barriers += starts_with(line, "s_barrier") && !starts_with(line, "s_barrier_signal");
        counts.total++;
    }
    return counts;
}

/* The next symbol that is not a branch target such as <L12>, or else the listing's end. */
static const char *next_kernel(const char *from)
{
    const char *symbol = strchr(from + 1, '<');
    while (symbol && symbol[1] == 'L')
        symbol = strchr(symbol + 1, '<');
    return symbol ? symbol : from + strlen(from);
}

/* The shortest backward branch over a matrix instruction and a load. */
static loop main_loop(const architecture *arch, const char *kernel)
{
    char label[80];
    snprintf(label, sizeof label, "<%s>:", kernel);
    const char *start = strstr(arch->listing.out, label);
    assert_non_null(start);
    const char *end = next_kernel(start);
    loop found = {0};
    for (const char *branch = start; (branch = strstr(branch + 1, "branch")) && branch < end;) {
        const char *target = strchr(branch, ' ') + 1;
        snprintf(label, sizeof label, "<%.*s>:", (int)strcspn(target, " \n"), target);
        const char *head = memmem(start, branch - start, label, strlen(label));
        const loop candidate = head ? count_instructions(head, branch) : (loop){0};
        if (candidate.mfma && candidate.wide_loads && (!found.mfma || candidate.total < found.total))
            found = candidate;
    }
    if (!found.mfma)
        fail_msg("%s has no loop with a matrix instruction on %s", kernel, arch->name);
    return found;
}

static uint32_t waves_per_simd(const architecture *arch, const kernel_metadata *kernel)
{
    const uint32_t by_registers = MOE_MIN(REGISTERS_PER_SIMD / moe_round_up(kernel->vector_registers, 8), 8);
    const uint32_t by_lds =
        kernel->lds_bytes ? arch->lds_bytes / kernel->lds_bytes * kernel->max_threads / arch->lanes / SIMDS : 8;
    return MOE_MIN(by_registers, by_lds);
}

static void kernels_fit_two_waves_without_scratch(void **state)
{
    const architecture *arch = *state;
    assert_contains(arch->metadata.target, arch->name);
    assert_int_equal(arch->metadata.version, arch->version);
    assert_null(strstr(arch->listing.out, "\tflat_"));
    uint32_t gemms = 0;
    for (uint32_t i = 0; i < arch->metadata.num_kernels; i++) {
        const kernel_metadata *kernel = &arch->metadata.kernels[i];
        if (kernel->scratch_bytes || kernel->spills || waves_per_simd(arch, kernel) < 2)
            fail_msg("%s has %u bytes of scratch, %u spills and %u waves a SIMD", kernel->name, kernel->scratch_bytes,
                     kernel->spills, waves_per_simd(arch, kernel));
        assert_int_equal(kernel->wave_lanes, arch->lanes);
        assert_int_equal(kernel->hidden_arguments, 0);
        gemms += is_gemm(kernel);
    }
    assert_int_equal(gemms, arch->gemms);
}

/* In one step, of 128 bits each. */
static uint32_t input_loads(const architecture *arch, const char *name, const decoder *kind, uint32_t pairs)
{
    if (pairs > 16)
        return pairs * (arch->lanes / 16) * (kind->input_bits / 4) / 256;
    if (strstr(name, "from_"))
        return strstr(name, "from_f32") ? 8 : 4;
    return kind->input_bits / 4 * (strcmp(arch->name, "gfx11") == 0 ? 2 : 1);
}

static void check_loop(const architecture *arch, const kernel_metadata *kernel)
{
    const char *name = kernel->name + strlen("grouped_gemm_");
    const loop counts = main_loop(arch, kernel->name);
    const decoder *kind = decoders;
    while (!starts_with(name, kind->name))
        kind++;
    const uint32_t pairs = strtoul(strrchr(name, 'm') + 1, NULL, 10);
    const bool decode = pairs == 16, codes = kind->input_bits < 16, in_registers = strstr(name, "from_");
    /* What one lane does in one trip round the loop. */
    const uint32_t weights = counts.mfma / (pairs / 16) * (codes ? arch->values_fp8 : arch->values_16bit);
    const double per_weight = (double)(counts.vector + counts.mfma) / weights;
    print_message("%-46s %3u registers; a weight: %.2f vector and matrix, %.2f in all\n", kernel->name,
                  kernel->vector_registers, per_weight, (double)counts.total / weights);

    /* Everything is loaded 128 bits at a time but the scales. Those of FP8 by step are 32 f32 for a panel. */
    const uint32_t inputs = input_loads(arch, name, kind, pairs), steps = decode ? 2 : 1;
    const uint32_t wide_scales = starts_with(name, "fp8_fp8") ? weights / 64 * 128 / arch->lanes : 0;
    const uint32_t input_scales = !codes || in_registers ? 0 : decode ? steps : inputs;
    assert_int_equal(counts.wide_loads, weights * kind->bits / 128 + steps * inputs + wide_scales);
    assert_int_equal(counts.narrow_loads, weights / 64 * kind->scale_loads + input_scales);
    assert_int_equal(counts.barriers, !decode);
    assert_int_equal(counts.scaled_mfma, codes && starts_with(name, "mx") ? counts.mfma : 0);
    if (kind->input_bits == 4) /* a lane quantizes one block of activations for its two of weights */
        assert_int_equal(counts.conversions, decode ? weights / 4 : 0);
    else if (!codes && starts_with(name, "mxfp4"))
        assert_int_equal(counts.conversions, strcmp(arch->name, "gfx950") == 0 ? weights / 2 : 0);
    if (decode) {
        assert_int_equal(counts.full_waits, 0);
        assert_true(per_weight <= kind->most_per_weight[arch->index]);
    }
}

static void gemm_loops_are_lean(void **state)
{
    const architecture *arch = *state;
    for (uint32_t i = 0; i < arch->metadata.num_kernels; i++) {
        if (is_gemm(&arch->metadata.kernels[i]))
            check_loop(arch, &arch->metadata.kernels[i]);
    }
}

/* The register that an operand such as v7 or v[4:7] starts at, and the last one. */
static void read_registers(const char *operand, unsigned long range[2])
{
    char *end = NULL;
    range[0] = range[1] = strtoul(operand + 1 + (operand[1] == '['), &end, 10);
    if (*end == ':')
        range[1] = strtoul(end + 1, NULL, 10);
}

/* A compiler may drop the selector of a scale's byte, so the kernels must need none. If one was needed, it either shows
 * in the code, or else it was dropped and two fragments in a row take their scales from one unchanged register. */
static void scaled_mfmas_select_no_byte(void **state)
{
    const architecture *arch = *state;
    char last_weights[16] = "";
    unsigned long last_scale[2] = {ULONG_MAX, ULONG_MAX};
    uint32_t seen = 0;
    for (const char *at = strchr(arch->listing.out, '\t'); at; at = strchr(at + 1, '\t')) {
        char line[256], result[16], weights[16], scale[16];
        unsigned long range[2];
        snprintf(line, sizeof line, "%.*s", (int)strcspn(at + 1, "/\n"), at + 1);
        if (sscanf(line, "v_mfma_scale_%*s %*s %15s %*s %*s %15s", weights, scale) == 2) {
            read_registers(scale, range);
            if (strstr(line, "[1,") || strstr(line, ",1,") ||
                (range[0] == last_scale[0] && strcmp(weights, last_weights) != 0))
                fail_msg("this depends on the selector: %s", line);
            memcpy(last_weights, weights, sizeof weights);
            memcpy(last_scale, range, sizeof range);
            seen++;
        } else if (sscanf(line, "%*s %15s", result) == 1 && result[0] == 'v') {
            read_registers(result, range);
            if (range[0] <= last_scale[0] && last_scale[0] <= range[1])
                last_scale[0] = ULONG_MAX;
        }
    }
    assert_int_equal(seen > 0, strcmp(arch->name, "gfx950") == 0);
}

static architecture *current;

static int read_code_object(void **state)
{
    char path[512];
    snprintf(path, sizeof path, MOE_BINARY_DIR "/plugins/hip_mxfp4/%s.hsaco", current->name);
    char *image = file_read(path, NULL);
    assert_true(read_code_metadata(image, &current->metadata));
    free(image);
    current->listing = process_run((const char *[]){OBJDUMP, "-d", "--symbolize-operands", path, NULL}, 0);
    *state = current;
    return current->listing.status;
}

int main(void)
{
    static architecture archs[] = {
        {"gfx90a", 4, 36, 64, 64 << 10, 4, 0, .index = 0},   {"gfx942", 5, 41, 64, 64 << 10, 4, 8, .index = 1},
        {"gfx950", 5, 56, 64, 160 << 10, 8, 32, .index = 2}, {"gfx11", 6, 36, 32, 128 << 10, 8, 0, .index = 3},
        {"gfx12", 6, 41, 32, 128 << 10, 8, 8, .index = 4},
    };
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_fit_two_waves_without_scratch),
        cmocka_unit_test(gemm_loops_are_lean),
        cmocka_unit_test(scaled_mfmas_select_no_byte),
    };
    if (access(OBJDUMP, X_OK) != 0) {
        puts("there is no llvm-objdump beside the HIP compiler; on Debian, install llvm-22");
        return EXIT_SKIPPED;
    }
    int failed = 0;
    for (current = archs; current < archs + MOE_COUNT_OF(archs); current++) {
        failed += cmocka_run_group_tests_name(current->name, tests, read_code_object, NULL);
        process_free(&current->listing);
    }
    return failed;
}
