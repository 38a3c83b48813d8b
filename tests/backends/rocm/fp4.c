/* FP4 on both sides of the product: weights over the whole range of their scales, and activations where a checkpoint
 * declares them. */
#include "rig.h"

#include <stdlib.h>

enum {
    EXPERTS = 2,
    HIDDEN = 288, /* neither width is a whole number of steps */
    WIDTH = 160,
    BLOCK = 32,
    BLOCKS = HIDDEN * WIDTH / BLOCK
};

/* Indexed by MOE_ROLE_GATE, MOE_ROLE_UP or MOE_ROLE_DOWN, and then by expert. */
static uint8_t codes[3][EXPERTS][BLOCKS * BLOCK / 2];
static uint8_t scales[3][EXPERTS][BLOCKS];
static moe_expert_format format;

static uint32_t cols_of(moe_role role)
{
    return role == MOE_ROLE_DOWN ? WIDTH : HIDDEN;
}

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *failure)
{
    (void)context, (void)failure;
    const uint32_t cols = matrix->cols = cols_of(role);
    matrix->rows = HIDDEN * WIDTH / cols;
    matrix->format = role == MOE_ROLE_DOWN ? format.down : format.up;
    matrix->codes = (moe_array){codes[role][expert], cols / 2, 1, MOE_FP4_E2M1, MOE_PACK_COLS_8};
    matrix->scales = (moe_array){scales[role][expert], cols / BLOCK, 1, MOE_E8M0, MOE_PACK_NONE};
    return MOE_OK;
}

static const moe_weights weights = {.struct_size = sizeof weights, .get = get_matrix};

static void declare_fp4_input(moe_format *of)
{
    of->input_element = MOE_FP4_E2M1;
    of->input_scale_type = MOE_E8M0;
    of->input_block_rows = 1;
    of->input_block_cols = BLOCK;
}

/* Random weights, with FP4 inputs declared for gate and up, for down, for both or for neither. */
static moe_layer_config draw_layer(moe_dtype dtype, bool first_fp4, bool second_fp4)
{
    uint64_t seed = 7;
    for (size_t i = 0; i < sizeof codes; i++)
        ((uint8_t *)codes)[i] = random_bits(&seed);
    for (size_t i = 0; i < sizeof scales; i++)
        ((uint8_t *)scales)[i] = 119 + random_below(&seed, 4);
    format = expert_format("mxfp4");
    if (first_fp4)
        declare_fp4_input(&format.up);
    if (second_fp4)
        declare_fp4_input(&format.down);
    format.gate = format.up;
    return layer_config(dtype, &format, EXPERTS, 1, HIDDEN, WIDTH);
}

/* ---- Weights ---- */

/* Runs of rows of up are scaled far up or down, and the columns of down make up for it. */
static void scales_far_from_one_are_exact(void **state)
{
    (void)state;
    const moe_layer_config config = draw_layer(MOE_F32, false, false);
    static const int shifts[WIDTH / BLOCK] = {-100, -40, 0, 9, 20};
    for (uint32_t i = 0; i < BLOCKS; i++) {
        scales[MOE_ROLE_UP][0][i] += shifts[i / HIDDEN];
        scales[MOE_ROLE_DOWN][0][i] -= shifts[i % (WIDTH / BLOCK)];
    }
    batch tokens = draw_batch(&config, 12, ROUTING_UNIFORM);
    float *output = run_on_gpu(&config, &weights, &tokens);
    assert_right(&config, &weights, &tokens, output);
    free(output);
    batch_free(&tokens);
}

/* In each row of gate and up: an empty block with a huge scale, and a block that f16 could not hold beside the rest. */
static void f16_rows_follow_their_largest_real_block(void **state)
{
    (void)state;
    const moe_layer_config config = draw_layer(MOE_F16, false, false);
    for (uint32_t i = 0; i < 2 * EXPERTS * WIDTH; i++) {
        const uint32_t first = i * (HIDDEN / BLOCK);
        memset((uint8_t *)codes + first * BLOCK / 2, i % 2 ? 0x88 : 0, BLOCK / 2);
        ((uint8_t *)scales)[first] = 200;
        ((uint8_t *)scales)[first + 1] = 100 - i % 101;
    }
    batch tokens = draw_batch(&config, 12, ROUTING_UNIFORM);
    float *output = run_on_gpu(&config, &weights, &tokens);
    assert_right(&config, &weights, &tokens, output);
    free(output);
    batch_free(&tokens);
}

/* ---- Activations ---- */

/* Returns the kernels that ran. One token is all zeros, whose blocks have no natural scale. */
static const char *check_quantized(const moe_layer_config *config, uint32_t count)
{
    assert_int_equal(reported_quantizing(config), 1U << MOE_PART_EXPERTS);
    batch tokens = draw_batch(config, count, ROUTING_SKEWED);
    memset(tokens.input + HIDDEN, 0, HIDDEN * sizeof(float));
    float *output = run_on_gpu(config, &weights, &tokens);
    assert_right(config, &weights, &tokens, output);
    free(output);
    batch_free(&tokens);
    return emulator_take_log();
}

static void require_gfx950(void)
{
    if (!is_gfx950()) {
        print_message("%s has no block-scaled MFMA\n", emulator_arch());
        skip();
    }
}

#define W4A4 "grouped_gemm_mxfp4_mxfp4_"
#define QUANTIZE "quantize_rows_mxfp4 "

static void declared_inputs_are_quantized_at_every_size(void **state)
{
    (void)state;
    require_gfx950();
    moe_layer_config config = draw_layer(MOE_BF16, true, true);
    assert_string_equal(check_quantized(&config, 3), W4A4 "from_bf16_m16 " W4A4 "from_f32_m16 combine_pairs ");
    assert_string_equal(check_quantized(&config, 65),
                        "sort_pairs " QUANTIZE W4A4 "m64 " QUANTIZE W4A4 "m64 combine_pairs ");
    config = draw_layer(MOE_F16, true, true);
    assert_contains(check_quantized(&config, 3), W4A4 "from_f16_m16 ");
    assert_string_equal(check_quantized(&config, 259),
                        "sort_pairs " QUANTIZE W4A4 "m128 " QUANTIZE W4A4 "m128 combine_pairs ");
}

static void each_projection_follows_its_own_declaration(void **state)
{
    (void)state;
    require_gfx950();
    static const uint32_t counts[] = {30, 200}; /* alone, the two GEMMs would choose different tiles for both */
    for (size_t i = 0; i < MOE_COUNT_OF(counts); i++) {
        moe_layer_config config = draw_layer(MOE_BF16, true, false);
        assert_contains(check_quantized(&config, counts[i]), W4A4 "m64 grouped_gemm_mxfp4_bf16_m64");
        config = draw_layer(MOE_BF16, false, true);
        assert_contains(check_quantized(&config, counts[i]), "mxfp4_bf16_m64 " QUANTIZE W4A4 "m64");
    }
}

static void a_nan_stays_in_its_token_and_is_not_hidden(void **state)
{
    (void)state;
    require_gfx950();
    const moe_layer_config config = draw_layer(MOE_BF16, true, true);
    for (uint32_t count = 7; count <= 70; count *= 10) {
        batch tokens = draw_batch(&config, count, ROUTING_UNIFORM);
        tokens.input[5 * HIDDEN + 40] = NAN;
        float *output = run_on_gpu(&config, &weights, &tokens);
        assert_contains(emulator_take_log(), count == 7 ? W4A4 "from_bf16" : QUANTIZE);
        for (uint32_t i = 0; i < tokens.tokens * HIDDEN; i++)
            assert_int_equal(isnan(output[i]) != 0, i / HIDDEN == 5);
        free(output);
        batch_free(&tokens);
    }
}

static void assert_keeps_inputs(const moe_layer_config *config)
{
    assert_int_equal(reported_quantizing(config), 0);
    assert_lacks(check_layer(config, 3, ROUTING_UNIFORM), W4A4);
    assert_lacks(check_layer(config, 200, ROUTING_UNIFORM), W4A4);
}

static void otherwise_inputs_keep_16_bits(void **state)
{
    (void)state;
    moe_layer_config config = draw_layer(MOE_BF16, true, true);
    config.flags = is_gfx950() ? MOE_LAYER_KEEP_INPUTS : 0;
    assert_keeps_inputs(&config);
    config = draw_layer(MOE_BF16, false, false);
    assert_keeps_inputs(&config);
    /* One declaration cannot be followed, so none is. */
    config = draw_layer(MOE_BF16, true, true);
    format.down.input_element = MOE_INT8;
    assert_keeps_inputs(&config);
    config.flags = MOE_LAYER_QUANTIZE_INPUTS;
    moe_plan *plan = NULL;
    assert_int_equal(plan_or_fail(gpu, &config, "hip_mxfp4", &plan, &error), MOE_ERROR_UNSUPPORTED);
    assert_contains(error.message, "it quantizes only bf16 and f16 inputs");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scales_far_from_one_are_exact),
        cmocka_unit_test(f16_rows_follow_their_largest_real_block),
        cmocka_unit_test(declared_inputs_are_quantized_at_every_size),
        cmocka_unit_test(each_projection_follows_its_own_declaration),
        cmocka_unit_test(a_nan_stays_in_its_token_and_is_not_hidden),
        cmocka_unit_test(otherwise_inputs_keep_16_bits),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
