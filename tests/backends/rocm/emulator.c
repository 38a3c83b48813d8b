/* The emulator itself: its matrix layouts, and that it stops the mistakes that it claims to. */
#include "emulator.h"
#include "base/numeric.h"
#include "kernels/abi.h"
#include "matrix_cores.h"
#include "support/files.h"
#include "support/test.h"

#include <hip/hip_runtime_api.h>
#include <stdlib.h>

/* ---- Layouts ---- */

typedef struct place {
    uint32_t lane, reg, bit;
} place;

static void assert_only_result(const matrix_registers *registers, place at, float value)
{
    for (uint32_t i = 0; i < 64 * 8; i++)
        assert_true(registers->d[i / 8][i % 8] == (i / 8 == at.lane && i % 8 == at.reg ? value : 0));
}

/* Where AMD's matrix instruction calculator puts A[i][k], B[k][j] and D[i][j], for i, j, k = 1, 2, 5, for 6, 13, 10 and
 * for 11, 3, 15. */
static const struct {
    matrix_instruction instruction;
    uint32_t three, five; /* their codes */
    place places[3][3];
} layouts[] = {
    /* clang-format off */
    {{MATRIX_CDNA3, 16, MOE_BF16, MOE_BF16, false}, 0x4040, 0x40a0,
     {{{17, 0, 16}, {18, 0, 16}, {2, 1, 0}}, {{38, 1, 0}, {45, 1, 0}, {29, 2, 0}}, {{59, 1, 16}, {51, 1, 16}, {35, 3, 0}}}},
    {{MATRIX_CDNA3, 32, MOE_FP8_E4M3, MOE_FP8_E4M3, false}, 0x4c, 0x52,
     {{{1, 1, 8}, {2, 1, 8}, {2, 1, 0}}, {{22, 0, 16}, {29, 0, 16}, {29, 2, 0}}, {{27, 1, 24}, {19, 1, 24}, {35, 3, 0}}}},
    {{MATRIX_RDNA3, 16, MOE_BF16, MOE_BF16, false}, 0x4040, 0x40a0,
     {{{1, 2, 16}, {2, 2, 16}, {18, 0, 0}}, {{6, 5, 0}, {13, 5, 0}, {13, 3, 0}}, {{11, 7, 16}, {3, 7, 16}, {19, 5, 0}}}},
    {{MATRIX_RDNA4, 16, MOE_BF16, MOE_BF16, false}, 0x4040, 0x40a0,
     {{{17, 0, 16}, {18, 0, 16}, {2, 1, 0}}, {{6, 3, 0}, {13, 3, 0}, {13, 6, 0}}, {{27, 3, 16}, {19, 3, 16}, {19, 3, 0}}}},
    {{MATRIX_RDNA4, 16, MOE_FP8_E4M3, MOE_FP8_E4M3, false}, 0x44, 0x4a,
     {{{1, 1, 8}, {2, 1, 8}, {2, 1, 0}}, {{22, 0, 16}, {29, 0, 16}, {13, 6, 0}}, {{27, 1, 24}, {19, 1, 24}, {19, 3, 0}}}},
    /* clang-format on */
};

static void the_layouts_are_amds(void **state)
{
    (void)state;
    for (size_t i = 0; i < 3 * MOE_COUNT_OF(layouts); i++) {
        const matrix_instruction instruction = layouts[i / 3].instruction;
        const place *places = layouts[i / 3].places[i % 3];
        const place a = places[0], b = places[1];
        matrix_registers registers = {0};
        registers.a[a.lane][a.reg] = layouts[i / 3].three << a.bit;
        registers.b[b.lane][b.reg] = layouts[i / 3].five << b.bit;
        registers.b[b.lane][b.reg ^ 1] = 0x3f3f3f3f; /* other k */
        if (instruction.family == MATRIX_RDNA3) {
            assert_false(matrix_execute(instruction, &registers));
            memcpy(registers.a[a.lane + 16], registers.a[a.lane], sizeof *registers.a);
            memcpy(registers.b[b.lane + 16], registers.b[b.lane], sizeof *registers.b);
        } else {
            registers.b[b.lane ^ 16][b.reg] = 0x3f3f3f3f;
        }
        assert_true(matrix_execute(instruction, &registers));
        assert_only_result(&registers, places[2], 15);
    }
}

/* A[6][77] = 3 * 2^2 and B[77][13] = -0.5 * 2^-1, in the third block. By Composable Kernel's register maps that is
 * value 13 of the third slice in FP4, and value 29 of the first in FP8. */
static void a_scale_belongs_to_its_slices_block(void **state)
{
    (void)state;
    for (int fp8 = 0; fp8 < 2; fp8++) {
        matrix_registers registers = {0};
        memset(registers.a_scale, 127, sizeof registers.a_scale);
        memset(registers.b_scale, 127, sizeof registers.b_scale);
        registers.a[38][1] = 0x5U << 20;
        registers.b[fp8 ? 13 : 45][fp8 ? 7 : 1] = fp8 ? 0xb0U << 8 : 0x9U << 20;
        registers.a_scale[38] = 129;
        registers.b_scale[45] = 126;
        matrix_execute((matrix_instruction){MATRIX_CDNA4, 128, MOE_FP4_E2M1, fp8 ? MOE_FP8_E4M3 : MOE_FP4_E2M1, true},
                       &registers);
        assert_only_result(&registers, (place){29, 2, 0}, -3);
    }
}

/* ---- Launches ---- */

static hipModule_t module;

static hipError_t load_code_object(const char *path, hipModule_t *loaded)
{
    char *image = file_read(path, NULL);
    const hipError_t result = hipModuleLoadData(loaded, image);
    free(image);
    return result;
}

static hipError_t launch(const char *name, uint32_t threads, uint32_t lds_bytes, void *params, size_t bytes)
{
    hipFunction_t function = NULL;
    assert_int_equal(hipModuleGetFunction(&function, module, name), hipSuccess);
    void *extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, params, HIP_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                     HIP_LAUNCH_PARAM_END};
    return hipModuleLaunchKernel(function, 1, 1, 1, threads, 1, 1, lds_bytes, NULL, NULL, extra);
}

static int load_module(void **state)
{
    (void)state;
    setenv("MOE_EMULATE_ARCH", "gfx942", 1);
    return load_code_object(MOE_BINARY_DIR "/plugins/hip_mxfp4/gfx942.hsaco", &module);
}

static int unload_module(void **state)
{
    (void)state;
    return hipModuleUnload(module);
}

static void only_the_devices_own_code_loads(void **state)
{
    (void)state;
    hipModule_t other = NULL;
    hipFunction_t function = NULL;
    assert_int_equal(load_code_object(MOE_BINARY_DIR "/plugins/hip_mxfp4/gfx950.hsaco", &other),
                     hipErrorNoBinaryForGpu);
    assert_int_equal(hipModuleGetFunction(&function, module, "quantize_rows_mxfp4_gfx942"), hipErrorNotFound);
}

static void launches_are_held_to_the_metadata(void **state)
{
    (void)state;
    rocm_copy_params nothing = {.terms = 1};
    assert_int_equal(launch("pad_rows_gfx942", ROCM_THREADS, 0, &nothing, sizeof nothing), hipSuccess);
    assert_int_equal(launch("pad_rows_gfx942", ROCM_THREADS, 0, &nothing, sizeof nothing - 8), hipErrorInvalidValue);
    assert_int_equal(launch("pad_rows_gfx942", 2 * ROCM_THREADS, 0, &nothing, sizeof nothing), hipErrorInvalidValue);
    assert_int_equal(launch("pad_rows_gfx942", ROCM_THREADS, 65540, &nothing, sizeof nothing), hipErrorInvalidValue);
    rocm_schedule schedule = {.routing.num_experts = 8};
    assert_int_equal(launch("sort_pairs_gfx942", ROCM_SORT_THREADS, 32, &schedule, sizeof schedule),
                     hipErrorIllegalAddress);
}

static hipError_t copy_row(void *from, void *to, uint32_t cols)
{
    rocm_copy_params params = {.from = {from, NULL, cols, MOE_BF16}, .to = {to, NULL, cols, MOE_BF16}, .terms = 1};
    return launch("pad_rows_gfx942", ROCM_THREADS, 0, &params, sizeof params);
}

static void kernels_reach_only_live_device_memory(void **state)
{
    (void)state;
    _Alignas(16) char host[64] = {0};
    void *from = NULL, *to = NULL;
    assert_int_equal(hipMalloc(&from, 62), hipSuccess);
    assert_int_equal(hipMalloc(&to, 64), hipSuccess);
    assert_int_equal(copy_row(from, to, 31), hipSuccess);
    assert_int_equal(copy_row(from, to, 32), hipErrorIllegalAddress);
    assert_int_equal(copy_row(host, to, 31), hipErrorIllegalAddress);
    assert_int_equal(copy_row(from, (char *)to + 2, 8), hipErrorIllegalAddress);
    assert_int_equal(hipMemcpyAsync(to, host, 64, hipMemcpyDeviceToHost, NULL), hipErrorInvalidValue);
    assert_int_equal(hipFree(from), hipSuccess);
    assert_int_equal(copy_row(from, to, 31), hipErrorIllegalAddress);
    assert_int_equal(hipFree(to), hipSuccess);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_layouts_are_amds),
        cmocka_unit_test(a_scale_belongs_to_its_slices_block),
        cmocka_unit_test(only_the_devices_own_code_loads),
        cmocka_unit_test(launches_are_held_to_the_metadata),
        cmocka_unit_test(kernels_reach_only_live_device_memory),
    };
    return cmocka_run_group_tests(tests, load_module, unload_module);
}
