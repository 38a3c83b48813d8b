/* What we hand to the Blackwell GEMMs, as CUTLASS's host code sees it. None of this needs a GPU. */
#include "cutlass.h"
#include "cutlass_fp4/experts.h"
#include "kinds.h"
#include "support/test.h"

#include <cuda.h>

static void assert_same_scales(moe_block_kind kind, fp4_shape shape, bool of_rows)
{
    const int block_cols = (int)moe_block_cols(kind), rows = of_rows ? shape.n : shape.m;
    const uint32_t blocks = moe_block_count(kind, shape.k);
    const fp4_scale_tiles ours = fp4_scale_tiles_of(kind, rows, shape.k);
    const fp4_scale_tiles theirs = cutlass_scale_tiles(block_cols, shape, of_rows);
    assert_memory_equal(&ours, &theirs, sizeof ours);
    assert_int_equal(theirs.matrix_stride,
                     moe_scale_tokens(MOE_SCALES_128X4, rows) * moe_scale_groups(MOE_SCALES_128X4, blocks));
    for (int row = 0; row < rows; row++) {
        for (int col = row % 7; col < shape.k; col += 7)
            assert_int_equal(moe_scale_index(MOE_SCALES_128X4, rows, blocks, row, col / block_cols),
                             cutlass_scale_index(block_cols, theirs, row, col));
    }
}

static void our_128x4_layout_is_theirs(void **state)
{
    (void)state;
    static const int rows[] = {0, 1, 31, 33, 127, 128, 129, 300, 513};
    static const int cols[] = {16, 48, 64, 80, 128, 160, 203, 256, 736, 2880};
    for (size_t i = 0; i < MOE_COUNT_OF(rows) * MOE_COUNT_OF(cols); i++) {
        const int count = rows[i % MOE_COUNT_OF(rows)], k = cols[i / MOE_COUNT_OF(rows)];
        for (size_t kind = 0; kind < 2; kind++) {
            assert_same_scales(kinds[kind], (fp4_shape){count, 5, k}, false);
            assert_same_scales(kinds[kind], (fp4_shape){384, count, k}, true);
        }
    }
}

static void our_shapes_and_strides_are_theirs(void **state)
{
    (void)state;
    int mnk[3];
    cutlass_read_shape((fp4_shape){.m = 1536, .n = 7, .k = 2048}, mnk);
    assert_memory_equal(mnk, ((int[]){1536, 7, 2048}), sizeof mnk);
    assert_int_equal(cutlass_element_index(2944, 3, 5), 3 * 2944 + 5);
}

/* ---- Every instance ---- */

typedef struct instance {
    moe_device_info device;
    moe_block_kind kind;
    fp4_tile tile;
    fp4_gemm gemm;
} instance;

static void for_each_instance(void (*check)(const instance *))
{
    const moe_device_info devices[] = {MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CUDA, .arch = "sm_100",
                                                .compute_units = 148, .shared_memory_bytes = 227 << 10),
                                       MOE_INIT(moe_device_info, .platform = MOE_PLATFORM_CUDA, .arch = "sm_120",
                                                .compute_units = 170, .shared_memory_bytes = 99 << 10)};
    for (size_t i = 0; i < MOE_COUNT_OF(devices) * MOE_COUNT_OF(kinds) * FP4_TILES; i++) {
        instance each = {.device = devices[i / 6], .kind = kinds[i / 2 % 3], .tile = (fp4_tile)(i % 2)};
        each.gemm = fp4_gemm_for(cuda_arch(&each.device), each.kind, each.tile);
        assert_non_null(each.gemm.kernel);
        check(&each);
    }
}

static bool can_implement(const fp4_gemm *gemm, uint32_t m, uint32_t k)
{
    const fp4_shape shapes[] = {
        {(int)m, 0, (int)k}, {(int)m, 1, (int)k}, {(int)m, 129, (int)k}, {(int)m, 131072, (int)k}};
    return gemm->can_implement(&(fp4_gemm_args){.num_groups = MOE_COUNT_OF(shapes)}, shapes);
}

static void check_shapes(const instance *self)
{
    static const uint32_t widths[][2] = {{1, 1},       {7, 5},     {203, 141},         {2048, 768},
                                         {2880, 2880}, {7168, 96}, {MOE_MAX_WIDTH, 33}};
    const moe_format format = format_of(self->kind);
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(widths); i++) {
        const moe_experts_config bank =
            MOE_INIT(moe_experts_config, .hidden_size = widths[i / 2][0], .intermediate_size = widths[i / 2][1],
                     .num_experts = 4, .top_k = 2, .num_ids = 4, .format = {format, format, format},
                     .activation.flags = i % 2 ? MOE_ACTIVATION_UNGATED : 0);
        const fp4_experts e = fp4_experts_describe(&MOE_INIT(moe_op_config, .device = &self->device, .experts = &bank));
        assert_ptr_equal(e.first.gemms[self->tile].kernel, self->gemm.kernel);
        assert_true(can_implement(&self->gemm, e.first.weights.rows, e.first.weights.cols));
        assert_true(can_implement(&self->gemm, e.down.weights.rows, e.down.weights.cols));
    }
    /* It does look: this is what the padding is for. */
    assert_false(can_implement(&self->gemm, 128, self->kind == MOE_BLOCKS_MXFP8 ? 2880 : 208));
}

static void cutlass_can_implement_every_padded_shape(void **state)
{
    (void)state;
    for_each_instance(check_shapes);
}

/* The linker sends CUTLASS's calls for tensor maps here, in place of the driver. */
static uint32_t maps_of_type[32];

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
CUresult __wrap_fp4_encode_tensor_map(CUtensorMap *map, CUtensorMapDataType type);

CUresult __wrap_fp4_encode_tensor_map(CUtensorMap *map, CUtensorMapDataType type)
{
    assert_int_equal((uintptr_t)map % 64, 0);
    assert_in_range(type, 0, MOE_COUNT_OF(maps_of_type) - 1);
    maps_of_type[type]++;
    return CUDA_SUCCESS;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void check_launch(const instance *self)
{
    const uint32_t multiprocessors = self->device.compute_units;
    const fp4_gemm_args args = {.num_groups = 8, .multiprocessors = (int32_t)multiprocessors};
    fp4_launch launch;
    memset(maps_of_type, 0, sizeof maps_of_type);
    self->gemm.plan(&args, &launch);

    /* The kernel stays resident, whatever the sizes that it will find on the device. */
    assert_int_equal(launch.blocks[0] * launch.blocks[1] * launch.blocks[2], multiprocessors);
    assert_int_equal(launch.blocks[0] % self->gemm.cluster, 0);
    assert_in_range(self->gemm.shared_bytes, 48 << 10, self->device.shared_memory_bytes);
    /* Descriptors for each multiprocessor: one set, or from CUTLASS 4.3 on, a ring of sets. */
    assert_in_range(self->gemm.workspace_bytes(&args), 4 * sizeof(CUtensorMap) * multiprocessors, 4 << 20);

    /* Both types read FP4 as we store it, two codes to a byte; the second spreads them out for FP8's sake. */
    const bool fp8 = self->kind == MOE_BLOCKS_MXFP8;
    assert_int_equal(maps_of_type[CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B] != 0, !fp8);
    assert_int_equal(maps_of_type[CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B] != 0, fp8);
}

static void launches_fit_their_devices(void **state)
{
    (void)state;
    for_each_instance(check_launch);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(our_128x4_layout_is_theirs),
        cmocka_unit_test(our_shapes_and_strides_are_theirs),
        cmocka_unit_test(cutlass_can_implement_every_padded_shape),
        cmocka_unit_test(launches_fit_their_devices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
