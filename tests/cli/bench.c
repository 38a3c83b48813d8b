/* moe bench. */
#include "command.h"
#include "common/numeric.h"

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

static void the_time_is_that_of_one_call(void **state)
{
    (void)state;
    use_fault("slow"); /* 2 ms a call, and so 32 ms a graph */
    double microseconds = number_of(only_cell("--tokens 1 --replays 3 --backend faulty"), "microseconds");
    assert_true(microseconds >= 2000 && microseconds < 30000);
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
        command_test(skewed_routing_touches_fewer_experts),
        command_test(the_shared_expert_and_the_router_count),
        command_test(the_time_is_that_of_one_call),
        command_test(wrong_output_has_no_time),
        command_test(it_times_a_models_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
