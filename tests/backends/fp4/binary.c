/* The machine code in the built plugin, as cuobjdump shows it. */
#include "base/numeric.h"
#include "support/process.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>

static const char plugin[] = MOE_BINARY_DIR "/lib/moe/cutlass_fp4.so";

static process dump(const char *arch, const char *what, const char *function)
{
    const char *const argv[] = {CUOBJDUMP, plugin, "--gpu-architecture", arch, what, function ? "--function" : NULL,
                                function,  NULL};
    const process ended = process_run(argv, 0);
    assert_int_equal(ended.status, 0);
    return ended;
}

static size_t count_of(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

/* The name of an instruction gives its operands and how many scales it takes for 64 columns. */
static void every_gemm_has_its_block_scaled_product(void **state)
{
    (void)state;
    static const char *const gemms[][3] = {
        {"sm_100", "sm100_nvfp4_few", "UTCOMMA.4X "},
        {"sm_100", "sm100_nvfp4_many", "UTCOMMA.2CTA.4X "},
        {"sm_100", "sm100_mxfp4_few", "UTCOMMA "},
        {"sm_100", "sm100_mxfp4_many", "UTCOMMA.2CTA "},
        {"sm_100", "sm100_mxfp8_few", "UTCQMMA "},
        {"sm_100", "sm100_mxfp8_many", "UTCQMMA.2CTA "},
        {"sm_120", "sm120_nvfp4_few", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X "},
        {"sm_120", "sm120_mxfp4_few", "OMMA.SF.16864.F32.E2M1.E2M1.E8 "},
        {"sm_120", "sm120_mxfp8_few", "QMMA.SF.16832.F32.E2M1.E4M3.E8 "},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(gemms); i++) {
        char name[64];
        snprintf(name, sizeof name, "fp4_kernel_%s", gemms[i][1]);
        process code = dump(gemms[i][0], "--dump-sass", name);
        const size_t products = count_of(code.out, gemms[i][2]);
        print_message("%s: %zu of %s\n", name, products, gemms[i][2]);
        assert_int_not_equal(products, 0);
        assert_int_equal(products, count_of(code.out, "MMA"));
        process_free(&code);
    }
}

/* A spill would show as a stack frame. gather_arrays and fetch_experts only bring weights to the GPU, and keep arrays
 * there on purpose. */
static void assert_no_frames(const char *usage)
{
    for (const char *at = usage; (at = strstr(at, " Function ")); at++) {
        char name[256];
        assert_int_equal(sscanf(at, " Function %255s", name), 1);
        const char *stack = strstr(at, " STACK:");
        assert_non_null(stack);
        if (stack != strstr(at, " STACK:0 ") && !strstr(name, "gather_arrays") && !strstr(name, "fetch_experts"))
            fail_msg("%s has a stack frame", name);
    }
}

/* Each kernel is there as machine code, so nothing is left for run time. */
static void every_kernel_is_built_and_none_of_a_run_spills(void **state)
{
    (void)state;
    static const char *const archs[] = {"sm_90a", "sm_100", "sm_120"};
    static const size_t gemms[] = {3, 6, 3};
    for (size_t i = 0; i < MOE_COUNT_OF(archs); i++) {
        process usage = dump(archs[i], "--dump-resource-usage", NULL);
        assert_int_equal(count_of(usage.out, "gather_and_quantize"), 6);
        assert_int_equal(count_of(usage.out, "gather_codes"), 3);
        assert_int_equal(count_of(usage.out, "activate_and_quantize"), 3);
        assert_int_equal(count_of(usage.out, "grouped_gemv_w4a4"), 12);
        assert_int_equal(count_of(usage.out, "combine_rows"), 5);
        assert_int_equal(count_of(usage.out, i ? "fp4_kernel_" : "grouped_gemm_w4a4_sm90I"), gemms[i]);
        assert_no_frames(usage.out);
        process_free(&usage);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_gemm_has_its_block_scaled_product),
        cmocka_unit_test(every_kernel_is_built_and_none_of_a_run_spills),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
