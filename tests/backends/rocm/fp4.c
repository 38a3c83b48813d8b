/* FP4 on both sides of the product: weights over the whole range of their scales, and activations where a checkpoint
 * declares them. `reference` never quantizes an activation, so this file has plain loops that do. */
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

/* Quark's rule: the scale puts a block's largest magnitude between 3.5 and 7. */
static void quantize(float *values, uint32_t count)
{
    for (float *block = values; block < values + count; block += BLOCK) {
        float largest = 0;
        for (int i = 0; i < BLOCK; i++)
            largest = fmaxf(largest, fabsf(block[i]));
        const float scale = largest > 0 ? ldexpf(1, ilogb(largest / 3.5)) : 1;
        for (int i = 0; i < BLOCK; i++)
            block[i] = moe_fp4_e2m1_decode(moe_fp4_e2m1_encode(block[i] / scale)) * scale;
    }
}

static double dot(moe_role role, uint32_t expert, uint32_t row, const float *input)
{
    double sum = 0;
    for (uint32_t col = 0, i = row * cols_of(role); col < cols_of(role); col++, i++)
        sum += (double)input[col] * moe_fp4_e2m1_decode(moe_nibble(codes[role][expert], i)) *
               moe_e8m0_decode(scales[role][expert][i / BLOCK]);
    return sum;
}

static void compute_token(const batch *tokens, size_t token, float *output)
{
    float input[HIDDEN], activated[WIDTH];
    memcpy(input, tokens->input + token * HIDDEN, sizeof input);
    if (format.up.input_element)
        quantize(input, HIDDEN);
    for (uint32_t row = 0; row < WIDTH; row++) {
        const double gate = dot(MOE_ROLE_GATE, tokens->ids[token], row, input);
        activated[row] = gate / (1 + exp(-gate)) * dot(MOE_ROLE_UP, tokens->ids[token], row, input);
    }
    round_to(MOE_BF16, activated, WIDTH);
    if (format.down.input_element)
        quantize(activated, WIDTH);
    for (uint32_t row = 0; row < HIDDEN; row++)
        output[row] = tokens->weights[token] * dot(MOE_ROLE_DOWN, tokens->ids[token], row, activated);
}

/* Returns the kernels that ran. One token is all zeros, whose blocks have no natural scale. */
static const char *check_quantized(const moe_layer_config *config, uint32_t count)
{
    batch tokens = draw_batch(config, count, ROUTING_SKEWED);
    memset(tokens.input + HIDDEN, 0, HIDDEN * sizeof(float));
    float *output = run_on_gpu(config, &weights, &tokens);
    float *expected = allocate((size_t)count * HIDDEN, sizeof *expected);
    for (size_t token = 0; token < count; token++)
        compute_token(&tokens, token, expected + token * HIDDEN);
    double largest = 0;
    assert_ok(judge_output(output, expected, &tokens, 1e-2, &largest, &error));
    print_message("%u tokens: %.4f from the quantizing loops\n", count, largest);
    free(expected);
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

static void declared_inputs_go_through_the_scaled_mfma(void **state)
{
    (void)state;
    require_gfx950();
    moe_layer_config config = draw_layer(MOE_BF16, true, true);
    assert_string_equal(check_quantized(&config, 65), "sort_pairs quantize_rows prefill_mxfp4_mxfp4_n64 "
                                                      "quantize_rows prefill_mxfp4_mxfp4_n64 sum_slots ");
    config = draw_layer(MOE_F16, true, true);
    assert_string_equal(check_quantized(&config, 259), "sort_pairs quantize_rows prefill_mxfp4_mxfp4_n128 "
                                                       "quantize_rows prefill_mxfp4_mxfp4_n128 sum_slots ");
}

static void each_projection_follows_its_own_declaration(void **state)
{
    (void)state;
    require_gfx950();
    moe_layer_config config = draw_layer(MOE_BF16, true, false);
    assert_contains(check_quantized(&config, 200), "prefill_mxfp4_mxfp4_n64 prefill_mxfp4_bf16_n64");
    config = draw_layer(MOE_BF16, false, true);
    assert_contains(check_quantized(&config, 200), "prefill_mxfp4_bf16_n64 quantize_rows prefill_mxfp4_mxfp4_n64");
}

static void a_nan_stays_in_its_token_and_is_not_hidden(void **state)
{
    (void)state;
    require_gfx950();
    const moe_layer_config config = draw_layer(MOE_BF16, true, true);
    batch tokens = draw_batch(&config, 70, ROUTING_UNIFORM);
    tokens.input[5 * HIDDEN + 40] = NAN;
    float *output = run_on_gpu(&config, &weights, &tokens);
    assert_contains(emulator_take_log(), "quantize_rows");
    for (uint32_t i = 0; i < tokens.tokens * HIDDEN; i++)
        assert_int_equal(isnan(output[i]) != 0, i / HIDDEN == 5);
    free(output);
    batch_free(&tokens);
}

static void otherwise_inputs_keep_16_bits(void **state)
{
    (void)state;
    moe_layer_config config = draw_layer(MOE_BF16, true, true);
    assert_lacks(check_layer(&config, is_gfx950() ? 64 : 200, ROUTING_UNIFORM), "quantize_rows");
    config.flags = MOE_LAYER_BATCH_INVARIANT;
    assert_lacks(check_layer(&config, 200, ROUTING_UNIFORM), "quantize_rows");
    config = draw_layer(MOE_BF16, false, false);
    assert_lacks(check_layer(&config, 200, ROUTING_UNIFORM), "quantize_rows");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scales_far_from_one_are_exact),
        cmocka_unit_test(f16_rows_follow_their_largest_real_block),
        cmocka_unit_test(declared_inputs_go_through_the_scaled_mfma),
        cmocka_unit_test(each_projection_follows_its_own_declaration),
        cmocka_unit_test(a_nan_stays_in_its_token_and_is_not_hidden),
        cmocka_unit_test(otherwise_inputs_keep_16_bits),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
