/* The emulator itself: its MFMA layouts, and that it stops the mistakes that it claims to. */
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

static void assert_only_result(const mfma_registers *registers, place at, float value)
{
    for (uint32_t i = 0; i < 64 * 4; i++)
        assert_true(registers->d[i / 4][i % 4] == (i / 4 == at.lane && i % 4 == at.reg ? value : 0));
}

/* Where AMD's matrix instruction calculator puts A[i][k], B[k][j] and D[i][j] of v_mfma_f32_16x16x16_bf16. */
static void the_16_bit_layout_is_amds(void **state)
{
    (void)state;
    static const place cases[][3] = {
        {{0, 0, 0}, {0, 0, 0}, {0, 0, 0}},      /* i, j, k = 0, 0, 0 */
        {{17, 0, 16}, {18, 0, 16}, {2, 1, 0}},  /* 1, 2, 5 */
        {{38, 1, 0}, {45, 1, 0}, {29, 2, 0}},   /* 6, 13, 10 */
        {{63, 1, 16}, {51, 1, 16}, {51, 3, 0}}, /* 15, 3, 15 */
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        const place a = cases[i][0], b = cases[i][1];
        mfma_registers registers = {0};
        registers.a[a.lane][a.reg] = (uint32_t)moe_bf16_encode(3) << a.bit;
        registers.b[b.lane][b.reg] = (uint32_t)moe_bf16_encode(5) << b.bit;
        registers.b[b.lane ^ 16][b.reg] = registers.b[b.lane][b.reg ^ 1] = 0x3f803f80; /* other k */
        mfma_16bit(&registers, MOE_BF16, 16);
        assert_only_result(&registers, cases[i][2], 15);
    }
}

/* A[6][77] = 3 * 2^2 and B[77][13] = -0.5 * 2^-1: value 13 of the third block. */
static void a_scale_belongs_to_its_lanes_block(void **state)
{
    (void)state;
    mfma_registers registers = {0};
    memset(registers.a_scale, 127, sizeof registers.a_scale);
    memset(registers.b_scale, 127, sizeof registers.b_scale);
    registers.a[38][1] = 0x5U << 20;
    registers.b[45][1] = 0x9U << 20;
    registers.a_scale[38] = 129;
    registers.b_scale[45] = 126;
    mfma_scaled_fp4(&registers);
    assert_only_result(&registers, (place){29, 2, 0}, -3);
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
        cmocka_unit_test(the_16_bit_layout_is_amds),
        cmocka_unit_test(a_scale_belongs_to_its_lanes_block),
        cmocka_unit_test(only_the_devices_own_code_loads),
        cmocka_unit_test(launches_are_held_to_the_metadata),
        cmocka_unit_test(kernels_reach_only_live_device_memory),
    };
    return cmocka_run_group_tests(tests, load_module, unload_module);
}
