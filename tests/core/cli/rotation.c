/* How moe bench keeps weights out of the cache. */
#include "verify/rotation.h"
#include "support/test.h"

/* qwen3-30b in int4 at 4 tokens. */
static const rotation_needs four_tokens = {.calls = 16, .most_groups = 4, .call_bytes = 71e6, .copy_bytes = 311 << 20};

static rotation plan_on(moe_platform platform, uint64_t memory_bytes, rotation_needs needs)
{
    return plan_rotation(
        &(moe_device_info){.platform = platform, .memory_bytes = memory_bytes, .cache_bytes = 50 << 20}, needs);
}

static void assert_rotation(rotation r, uint32_t copies, uint32_t groups, bool cold)
{
    assert_int_equal(r.copies, copies);
    assert_int_equal(r.groups, groups);
    assert_int_equal(r.cold, cold);
}

static void a_gpu_reads_more_between_two_uses_than_a_cpu(void **state)
{
    (void)state;
    assert_rotation(plan_on(MOE_PLATFORM_CPU, 80ULL << 30, four_tokens), 2, 2, true);
    assert_rotation(plan_on(MOE_PLATFORM_CUDA, 80ULL << 30, four_tokens), 4, 4, true);
}

static void a_small_gpu_gets_only_the_copies_that_twice_its_cache_needs(void **state)
{
    (void)state;
    rotation_needs needs = four_tokens;
    assert_rotation(plan_on(MOE_PLATFORM_CUDA, 2ULL << 30, needs), 2, 4, true);
    needs.most_groups = 1;
    assert_rotation(plan_on(MOE_PLATFORM_CUDA, 2ULL << 30, needs), 4, 1, true);
}

static void a_graph_that_reads_less_than_the_cache_is_not_cold(void **state)
{
    (void)state;
    rotation_needs needs = four_tokens;
    needs.call_bytes = 1e6;
    assert_rotation(plan_on(MOE_PLATFORM_CUDA, 80ULL << 30, needs), 4, 4, false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_gpu_reads_more_between_two_uses_than_a_cpu),
                                       cmocka_unit_test(a_small_gpu_gets_only_the_copies_that_twice_its_cache_needs),
                                       cmocka_unit_test(a_graph_that_reads_less_than_the_cache_is_not_cold)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
