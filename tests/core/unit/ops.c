/* The single ops: the reference against values worked out by hand, selection, and what a host can get wrong. */
#include "moe/ops.h"
#include "model.h"

#include <float.h>

static moe_silu_quantize_config fused_config(void)
{
    return MOE_INIT(moe_silu_quantize_config, .dtype = MOE_BF16, .width = 130, .group_size = 64, .scale_type = MOE_F32);
}

static const moe_layer *prepared(moe_plan *plan, const moe_weights *weights)
{
    moe_layer *layer = NULL;
    const moe_status status = try_prepare(plan, weights, &layer);
    moe_plan_free(plan);
    assert_ok(status);
    return layer;
}

static const moe_layer *fused_op(moe_silu_quantize_config config)
{
    moe_plan *plan = NULL;
    assert_ok(moe_plan_create_silu_quantize(device, &config, "reference", &plan, &error));
    assert_int_equal(moe_plan_part(plan, 0)->kind, MOE_PART_SILU_QUANTIZE);
    assert_null(moe_plan_part(plan, 1));
    return prepared(plan, NULL);
}

/* One token. Its first group holds 672, 27, -25.5 and -28.5; its second, zeros; its third, of two, 0.73 * 7 and 0. */
static moe_run_args fused_args(void)
{
    static const struct {
        size_t col;
        float gate, up;
    } pairs[] = {{0, 32, 21}, {1, 32, 0.84375F}, {2, 32, -0.796875F}, {3, 32, -0.890625F}, {128, 1, 7}, {129, -200, 1}};
    uint16_t *input = scratch(260 * sizeof *input);
    for (size_t i = 0; i < MOE_COUNT_OF(pairs); i++) {
        input[pairs[i].col] = moe_bf16_encode(pairs[i].gate);
        input[130 + pairs[i].col] = moe_bf16_encode(pairs[i].up);
    }
    return MOE_INIT(moe_run_args, .num_tokens = 1, .input = input, .output = scratch(130),
                    .output_scales = memset(scratch(64), 0xff, 64));
}

static moe_run_args run_fused(moe_silu_quantize_config config)
{
    const moe_run_args args = fused_args();
    assert_ok(moe_layer_run(fused_op(config), &args, &error));
    return args;
}

TEST(the_fused_op_rounds_as_the_separate_steps_do)
{
    const moe_run_args args = run_fused(fused_config());
    /* silu(1) is 0.7305 in bf16, and 7 times that, 5.113, is 5.125. Unrounded it would be 5.117. */
    const float scales[] = {1.5F, 1e-10F / 448, 5.125F / 448};
    assert_memory_equal(args.output_scales, scales, sizeof scales);
    const uint8_t codes[130] = {0x7e, 0x59, 0xd8, 0xda, [128] = 0x7e, 0x80}; /* 448, 18, and two ties: -16, -20 */
    assert_memory_equal(args.output, codes, sizeof codes);
}

TEST(scales_go_up_to_a_power_of_two_and_down_to_their_bound)
{
    moe_silu_quantize_config config = fused_config();
    config.flags = MOE_SILU_POWER_OF_TWO_SCALES;
    assert_memory_equal(run_fused(config).output_scales, ((float[]){2, 0x1p-42F, 0x1p-6F}), 3 * sizeof(float));
    config.max_scale = 0.75F;
    assert_near(*(float *)run_fused(config).output_scales, 0.5, 0);
    config.flags = 0;
    const moe_run_args args = run_fused(config);
    assert_near(*(float *)args.output_scales, 0.75, 0);
    assert_memory_equal(args.output, ((uint8_t[]){0x7e, 0x61}), 2); /* 896 saturates, and 36 */

    config = fused_config();
    config.scale_type = MOE_E8M0;
    config.scale_layout = MOE_SCALES_PACKED;
    assert_memory_equal(run_fused(config).output_scales, ((uint8_t[]){128, 85, 121, [16] = 0xff}), 17);
}

/* Token 2 and group 5, of 6 tokens and 7 groups. */
TEST(each_layout_places_a_scale_where_it_says)
{
    assert_int_equal(moe_scale_index(MOE_SCALES_BY_ROW, 6, 7, 2, 5), 19);
    assert_int_equal(moe_scale_index(MOE_SCALES_TRANSPOSED, 6, 7, 2, 5), 32);
    assert_int_equal(moe_scale_index(MOE_SCALES_TRANSPOSED_PADDED, 6, 7, 2, 5), 42);
    assert_int_equal(moe_scale_index(MOE_SCALES_PACKED, 6, 7, 2, 5), 41);
}

#define assert_bad_fused(change, status, words)                                                                        \
    do {                                                                                                               \
        moe_silu_quantize_config config = fused_config();                                                              \
        moe_plan *plan = NULL;                                                                                         \
        config.change;                                                                                                 \
        assert_fails(moe_plan_create_silu_quantize(device, &config, NULL, &plan, &error), status, words);              \
        assert_null(plan);                                                                                             \
    } while (0)

#define assert_bad_run(change, words)                                                                                  \
    do {                                                                                                               \
        moe_run_args args = fused_args();                                                                              \
        args.change;                                                                                                   \
        assert_fails(moe_layer_run(layer, &args, &error), MOE_ERROR_ARGUMENT, words);                                  \
    } while (0)

TEST(a_wrong_config_is_named)
{
    assert_bad_fused(dtype = MOE_F32, MOE_ERROR_ARGUMENT, "dtype is f32");
    assert_bad_fused(width = 0, MOE_ERROR_ARGUMENT, "width is 0");
    assert_bad_fused(group_size = 32, MOE_ERROR_ARGUMENT, "group_size is 32");
    assert_bad_fused(scale_type = MOE_BF16, MOE_ERROR_ARGUMENT, "scale_type is bf16");
    assert_bad_fused(scale_layout = MOE_SCALES_PACKED, MOE_ERROR_ARGUMENT, "holds e8m0");
    assert_bad_fused(max_scale = NAN, MOE_ERROR_ARGUMENT, "max_scale is nan");
    assert_bad_fused(max_scale = FLT_MIN / 2, MOE_ERROR_ARGUMENT, "max_scale");
    assert_bad_fused(flags = 2, MOE_ERROR_UNSUPPORTED, "flag 0x2");
}

TEST(a_wrong_call_is_named)
{
    const moe_layer *layer = fused_op(fused_config());
    assert_bad_run(output_scales = NULL, "output_scales is NULL");
    assert_bad_run(output_scales = (char *)args.output + 128, "output_scales overlaps");
    assert_bad_run(output = (char *)args.input + 512, "cannot run in place");
    assert_bad_run(logits = args.input, "no experts");
}

static moe_status run_with_a_wrong_scale(const void *op, const moe_op_args *args, moe_error *cause)
{
    const moe_status status = reference->run(op, args, cause);
    *(float *)args->output_scales *= 0.8F;
    return status;
}

TEST(the_fused_op_is_checked_and_only_a_named_backend_binds_it)
{
    puppets[0].run = run_with_a_wrong_scale;
    setenv("MOE_BACKEND", "first", 1);
    open_puppets(0);
    const moe_silu_quantize_config config = fused_config();
    moe_plan *plan = NULL;
    assert_ok(moe_plan_create_silu_quantize(device, &config, NULL, &plan, &error));
    assert_contains(moe_plan_verdict(plan, 0, 0)->refusal, "its scales differ");
    assert_string_equal(moe_plan_part(plan, 0)->backend, "second");
    moe_plan_free(plan);
    assert_ok(moe_plan_create_silu_quantize(device, &config, "first", &plan, &error));
    assert_contains(moe_plan_get_info(plan)->refusal, "first was asked for, but cannot run SiLU-mul-quantize");
    moe_plan_free(plan);
}

static moe_status get_linear(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    (void)cause;
    assert_true(role == MOE_ROLE_LINEAR && expert == 0);
    *matrix = ((dense *)context)->view;
    return MOE_OK;
}

TEST(the_linear_op_multiplies_and_adds_its_bias)
{
    enum {
        ROWS = 3,
        COLS = 70
    };
    dense matrix = random_matrix(named("mxfp8"), ROWS, COLS, 1);
    moe_linear_layer_config config = MOE_INIT(moe_linear_layer_config, .flags = MOE_LAYER_BIAS, .dtype = MOE_F32,
                                              .input_size = COLS, .output_size = ROWS, .format = named("mxfp8"));
    moe_plan *plan = NULL;
    assert_ok(moe_plan_create_linear(device, &config, NULL, &plan, &error));
    assert_int_equal(moe_plan_get_info(plan)->stored_bytes, ROWS * (COLS + 3));
    const moe_layer *layer = prepared(plan, &MOE_INIT(moe_weights, .context = &matrix, .get = get_linear));

    float *input = scratch(sizeof(float) * 2 * COLS);
    input[1] = 2;
    input[2 * COLS - 1] = -1;
    const float *output = run_layer(layer, &(moe_layer_config){.hidden_size = ROWS, .dtype = MOE_F32},
                                    (moe_run_args){.num_tokens = 2, .input = input});
    for (size_t row = 0; row < ROWS; row++) {
        assert_near(output[row], 2 * matrix.values[row * COLS + 1] + matrix.bias[row], 1e-5);
        assert_near(output[ROWS + row], matrix.bias[row] - matrix.values[row * COLS + COLS - 1], 1e-5);
    }
    assert_bad_run(num_tokens = 1, "this output has no scales");
    config.flags = MOE_LAYER_WEIGHT_ON_INPUT;
    assert_fails(moe_plan_create_linear(device, &config, NULL, &plan, &error), MOE_ERROR_UNSUPPORTED, "flag 0x2");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(the_fused_op_rounds_as_the_separate_steps_do),
        UNIT_TEST(scales_go_up_to_a_power_of_two_and_down_to_their_bound),
        UNIT_TEST(each_layout_places_a_scale_where_it_says),
        UNIT_TEST(a_wrong_config_is_named),
        UNIT_TEST(a_wrong_call_is_named),
        UNIT_TEST(the_fused_op_is_checked_and_only_a_named_backend_binds_it),
        UNIT_TEST(the_linear_op_multiplies_and_adds_its_bias),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
