/* How the matrix-vector launches divide a layer. The two functions that gemv.c calls are this file's own. */
#include "common/cuda/batch.h"
#include "support/test.h"

enum {
    RESERVED_BYTES = 1024, /* of shared memory, for each block */
    INT4_WARP_BYTES = 5632,
    FP8_WARP_BYTES = 5376
};

static const moe_device_info h100 = {.compute_units = 132, .shared_memory_bytes = 227 << 10};
static const moe_device_info small = {.compute_units = 28, .shared_memory_bytes = 99 << 10};

static cuda_shape launched;

void cuda_launch(cuda_queue *queue, const void *kernel, cuda_shape shape, const void *argument)
{
    (void)queue, (void)kernel, (void)argument;
    launched = shape;
}

routing routing_describe(const moe_op_config *config)
{
    (void)config;
    fail_msg("only batch_prefers_gemv needs this");
    return (routing){0};
}

static gemv_plan launch(const moe_device_info *device, uint32_t tokens, uint32_t pairs, gemv_plan plan)
{
    const moe_op_config config = {.device = device};
    batch b = {.config = &config, .routing = {.tokens = tokens, .top_k = pairs}, .rows = tokens * pairs};
    launched = (cuda_shape){0};
    batch_gemv(&b, NULL, &plan);
    assert_int_not_equal(launched.threads, 0);
    return plan;
}

static void check_plan(const moe_device_info *device, uint32_t tokens, uint32_t pairs, gemv_plan plan)
{
    plan = launch(device, tokens, pairs, plan);
    assert_in_range(plan.chunks, (plan.splits - 1) * plan.split_chunks + 1, plan.splits * plan.split_chunks);
    assert_int_equal(launched.threads, 32 * plan.splits * (plan.sums_pairs ? pairs : 1));
    assert_in_range(launched.threads, 32, 32 * GEMV_MAX_WARPS);
    assert_in_range(launched.shared_bytes, launched.threads / 32 * plan.warp_bytes,
                    device->shared_memory_bytes - GEMV_STATIC_BYTES);
}

static void every_warp_has_chunks_and_every_block_fits(void **state)
{
    (void)state;
    for (uint32_t chunks = 1; chunks <= 4096; chunks += 1 + chunks / 8)
        for (uint32_t tiles = 1; tiles <= 1024; tiles += 1 + tiles / 4)
            for (uint32_t pairs = 1; pairs <= 11; pairs++)
                for (uint32_t i = 0; i < 16; i++) {
                    const gemv_plan plan = {.tiles = tiles,
                                            .tile_units = 8,
                                            .chunks = chunks,
                                            .stages = i & 1 ? 2 : 4,
                                            .warp_bytes = i & 1 ? FP8_WARP_BYTES : INT4_WARP_BYTES,
                                            .sums_pairs = i / 2 % 2};
                    check_plan(i & 4 ? &h100 : &small, i & 8 ? 1 : 7, pairs, plan);
                }
}

/* Gate and up of deepseek-v3-tp8 in FP8, at one token. */
static void a_multiprocessor_takes_two_first_blocks_and_has_room_for_a_second(void **state)
{
    (void)state;
    launch(&h100, 1, 8,
           (gemv_plan){.tiles = 2, .tile_units = 16, .chunks = 56, .stages = 2, .warp_bytes = FP8_WARP_BYTES});
    assert_int_equal(launched.blocks[0] * launched.blocks[1] * launched.blocks[2], 256);
    assert_in_range(2 * launched.threads / 32, 16, GEMV_MAX_WARPS - 8);
    const uint32_t block_bytes = launched.shared_bytes + RESERVED_BYTES,
                   all_bytes = h100.shared_memory_bytes + RESERVED_BYTES;
    assert_in_range(all_bytes, 2 * block_bytes + 8 * FP8_WARP_BYTES + RESERVED_BYTES, 3 * block_bytes - 1);
}

/* Down of deepseek-v3-tp8 in int4. */
static void many_second_blocks_fill_fewer_stages_early(void **state)
{
    (void)state;
    gemv_plan plan = {
        .tiles = 28, .tile_units = 8, .chunks = 4, .stages = 4, .warp_bytes = INT4_WARP_BYTES, .sums_pairs = 1};
    assert_int_equal(launch(&h100, 1, 8, plan).early_stages, 4);
    assert_int_equal(launch(&h100, 4, 8, plan).early_stages, 2);
    plan.sums_pairs = 0;
    assert_int_equal(launch(&h100, 1, 8, plan).early_stages, 0);
}

static void few_pairs_share_their_rows_among_more_warps(void **state)
{
    (void)state;
    const gemv_plan down = {
        .tiles = 20, .tile_units = 8, .chunks = 16, .stages = 4, .warp_bytes = INT4_WARP_BYTES, .sums_pairs = 1};
    for (uint32_t pairs = 1; pairs <= 2; pairs++) {
        launch(&h100, 1, pairs, down);
        assert_int_equal(launched.threads / 32, 8);
    }
    assert_int_equal(launch(&h100, 4, 1, down).splits, 6);
    assert_int_equal(launch(&h100, 1, 10, down).splits, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_warp_has_chunks_and_every_block_fits),
        cmocka_unit_test(a_multiprocessor_takes_two_first_blocks_and_has_room_for_a_second),
        cmocka_unit_test(many_second_blocks_fill_fewer_stages_early),
        cmocka_unit_test(few_pairs_share_their_rows_among_more_warps)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
