/* moe bench. */
#include "base/numeric.h"
#include "command.h"

#define BENCH "bench --platform cpu --replays 1"

enum {
    EXPERT_BYTES = 3 * 64 * 32 * 2, /* of the shapes below, in bf16 */
    EXPERT_OPERATIONS = 6 * 64 * 32,
    TOKEN_BYTES = 2 * 64 * 2
};

static void it_times_every_cell_of_the_grid(void **state)
{
    (void)state;
    json_object *answer = moe_json(0, BENCH " --shape 8x2x64x32,3x1x75x33 --format bf16,nvfp4 --tokens 1,2,260");
    assert_int_equal(length_of(answer, "results"), 12);
    for (size_t i = 0; i < 12; i++) {
        json_object *cell = item_of(answer, "results", i);
        assert_string_equal(text_of(cell, "shape"), i < 6 ? "8x2x64x32" : "3x1x75x33");
        assert_string_equal(text_of(cell, "format"), i % 6 < 3 ? "bf16" : "nvfp4");
        assert_int_equal(number_of(cell, "tokens"), ((const int[]){1, 2, 260})[i % 3]);
        member(cell, "backend", json_type_string);
        assert_true(number_of(cell, "microseconds") > 0 && number_of(cell, "error") > 0);
        assert_false(flag_of(cell, "cold"));

        if (number_of(answer, "read_bytes_per_second") == 0) { /* only the plugin cpu can measure a CPU */
            member(cell, "floor_microseconds", json_type_null);
            continue;
        }
        double floor = 1e6 * fmax(number_of(cell, "bytes") / number_of(answer, "read_bytes_per_second"),
                                  number_of(cell, "operations") / number_of(answer, "operations_per_second"));
        assert_true(fabs(number_of(cell, "floor_microseconds") / floor - 1) < 1e-3);
    }
    assert_int_equal(number_of(item_of(answer, "results", 0), "bytes"), 2 * EXPERT_BYTES + TOKEN_BYTES);
    assert_int_equal(number_of(item_of(answer, "results", 2), "bytes"), 8 * EXPERT_BYTES + 260 * TOKEN_BYTES);
    assert_int_equal(number_of(item_of(answer, "results", 2), "operations"), 260 * 2 * EXPERT_OPERATIONS);
}

static void the_grid_has_five_formats_and_a_skewed_shape(void **state)
{
    (void)state;
    static const char *const formats[] = {"int4-g128", "int4-g32", "mxfp4", "nvfp4", "fp8-block"};
    json_object *answer = moe_json(0, BENCH " --grid --shape 32x2x64x32,2x1x32x32 --tokens 16");
    assert_int_equal(length_of(answer, "results"), 15);
    for (size_t i = 0; i < 15; i++) {
        json_object *cell = item_of(answer, "results", i);
        assert_string_equal(text_of(cell, "shape"), i / 5 == 1 ? "2x1x32x32" : "32x2x64x32");
        assert_string_equal(text_of(cell, "format"), formats[i % 5]);
        assert_string_equal(text_of(cell, "routing"), i < 10 ? "uniform" : "skewed");
        assert_true(number_of(cell, "workspace_bytes") > 0 && number_of(cell, "load_bytes_per_second") > 0);
    }
    assert_true(number_of(item_of(answer, "results", 10), "bytes") < number_of(item_of(answer, "results", 0), "bytes"));
}

static void the_grid_of_blocks_has_the_router_and_its_own_formats(void **state)
{
    (void)state;
    static const char *const formats[] = {"int4-g128", "nvfp4", "mxfp4", "fp8-block", "bf16"};
    json_object *answer = moe_json(0, BENCH " --grid --router --shape 8x2x64x32 --tokens 4");
    assert_int_equal(length_of(answer, "results"), 5);
    for (size_t i = 0; i < 5; i++) {
        assert_string_equal(text_of(item_of(answer, "results", i), "format"), formats[i]);
        assert_string_equal(text_of(item_of(answer, "results", i), "routing"), "router");
    }
}

static void a_sweep_finds_a_cliff(void **state)
{
    (void)state;
    use_fault("cliff"); /* eight times slower from 22 tokens */
    json_object *answer = moe_json(0, BENCH " --shape 2x1x8x8 --format bf16 --sweep 40 --replays 3 --backend faulty");
    uint64_t timed = 0;
    for (size_t i = 0; i < length_of(answer, "results"); i++) {
        uint64_t size = UINT64_C(1) << (int)number_of(item_of(answer, "results", i), "tokens");
        assert_true(size > timed);
        timed |= size;
    }
    static const int wanted[] = {1, 2, 3, 4, 5, 8, 9, 16, 17, 21, 22, 32, 33};
    for (size_t i = 0; i < MOE_COUNT_OF(wanted); i++)
        assert_true(timed >> wanted[i] & 1);
    assert_int_equal(timed >> 40, 1);
}

static json_object *only_cell(const char *options)
{
    return item_of(moe_json(0, BENCH " --shape 64x2x64x32 --format bf16 %s", options), "results", 0);
}

static void skewed_routing_touches_fewer_experts(void **state)
{
    (void)state;
    double uniform_bytes = number_of(only_cell("--tokens 32"), "bytes");
    assert_true(number_of(only_cell("--tokens 32 --routing skewed"), "bytes") < 0.8 * uniform_bytes);
}

static void the_shared_expert_and_the_router_count(void **state)
{
    (void)state;
    json_object *cell = only_cell("--tokens 1 --shared fused --dtype f16");
    assert_true(flag_of(cell, "shared_expert_fused"));
    assert_int_equal(number_of(cell, "bytes"), 3 * EXPERT_BYTES + TOKEN_BYTES);
    cell = only_cell("--tokens 1,5 --shared apart --router");
    assert_false(flag_of(cell, "shared_expert_fused"));
    assert_int_equal(number_of(cell, "bytes"), 3 * EXPERT_BYTES + TOKEN_BYTES + 64 * 64 * 2);
}

static void a_random_router_picks_experts_as_evenly_as_the_floor_expects(void **state)
{
    (void)state;
    static const char *const biased[] = {"deepseek-v3", "gpt-oss"};
    use_fault("minds-skew");
    for (size_t i = 0; i < MOE_COUNT_OF(biased); i++) {
        use_fixture(biased[i]);
        assert_contains(moe(1, BENCH " model --format bf16 --router --tokens 1024 --backend faulty")->err,
                        "the routing is even");
    }
}

static void a_cell_says_whether_its_inputs_were_rounded(void **state)
{
    (void)state;
    assert_false(flag_of(only_cell("--tokens 1"), "quantizes_inputs"));
    use_fault("quantizes");
    json_object *answer = moe_json(0, BENCH " --shape 4x2x128x128 --format fp8-block --tokens 1 --backend faulty");
    assert_true(flag_of(item_of(answer, "results", 0), "quantizes_inputs"));
}

static void the_time_is_that_of_one_call(void **state)
{
    (void)state;
    use_fault("slow"); /* 2 ms a call, and so 32 ms a graph */
    double microseconds = number_of(only_cell("--tokens 1 --replays 3 --backend faulty"), "microseconds");
    assert_true(microseconds >= 2000 && microseconds < 30000);
}

static void calls_that_share_a_copy_share_no_expert(void **state)
{
    (void)state;
    use_fault("minds-warmth");
    moe(0, BENCH " --shape 16x2x64x32,7x2x64x32,3x2x64x32 --tokens 1 --backend faulty");
}

static void wrong_output_has_no_time(void **state)
{
    (void)state;
    use_fault("last-row");
    member(item_of(moe_json(1, BENCH " --shape 4x2x64x32 --tokens 300"), "results", 0), "microseconds", json_type_null);
    const process *ended = moe(1, BENCH " --shape 4x2x64x32 --tokens 1,7");
    assert_contains(ended->out, "WRONG");
    assert_contains(ended->err, "the output of 2 cells disagrees with reference");
}

static void it_times_a_models_layer(void **state)
{
    (void)state;
    json_object *cell = item_of(moe_json(0, BENCH " model --tokens 2"), "results", 0);
    assert_string_equal(text_of(cell, "shape"), "4x2x256x128");
    assert_string_equal(text_of(cell, "format"), "int4-g128");
    assert_contains(moe(1, BENCH " model --shared fused")->err, "has no shared expert");
    use_fixture("nemotron-h-latent");
    assert_contains(moe(0, BENCH " model --tokens 2 --format mxfp4 --router")->out, "mxfp4");
    use_fixture("ct-int4-kimi-k2.5");
    assert_contains(moe(1, BENCH " model --shared fused")->err, "does not fuse");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(it_times_every_cell_of_the_grid),
        command_test(the_grid_has_five_formats_and_a_skewed_shape),
        command_test(the_grid_of_blocks_has_the_router_and_its_own_formats),
        command_test(a_sweep_finds_a_cliff),
        command_test(skewed_routing_touches_fewer_experts),
        command_test(the_shared_expert_and_the_router_count),
        command_test(a_random_router_picks_experts_as_evenly_as_the_floor_expects),
        command_test(a_cell_says_whether_its_inputs_were_rounded),
        command_test(the_time_is_that_of_one_call),
        command_test(calls_that_share_a_copy_share_no_expert),
        command_test(wrong_output_has_no_time),
        command_test(it_times_a_models_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
