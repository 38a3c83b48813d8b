/* FP8 activations: which kernels take them, and that MI300's own kind of FP8 changes no value. */
#include "moe/ops.h"
#include "rig.h"
#include "verify/case_list.h"

#include <stdio.h>
#include <stdlib.h>

#define QUANTIZE "quantize_rows_fp8 "

static bool is_radeon(void)
{
    return strcmp(emulator_arch(), "gfx1201") == 0;
}

/* ---- Exactness ---- */

enum {
    COLS = 128,
    ROWS = 256,
    EXPONENTS = 24 /* of bf16, from below the least code to above the largest */
};

/* Row r has code r in one column, or 0 for a NaN, and -0 in all others. */
static uint8_t codes[ROWS][COLS];

static moe_status get_codes(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *failure)
{
    (void)role, (void)expert, (void)failure;
    static const float one = 1;
    memset(codes, 0x80, sizeof codes);
    for (uint32_t row = 0; row < ROWS; row++)
        codes[row][row % COLS] = row % 128 == 127 ? 0 : row;
    matrix->rows = ROWS;
    matrix->cols = COLS;
    matrix->format = *(const moe_format *)context;
    matrix->codes = (moe_array){codes, COLS, 1, MOE_FP8_E4M3, MOE_PACK_NONE};
    matrix->scales = (moe_array){&one, 0, 0, MOE_F32, MOE_PACK_NONE};
    matrix->input_scale = 1;
    return MOE_OK;
}

/* With scales of 1, an output is the product of two codes, which bf16 holds. The inputs are every bf16 in the range. */
static void check_products(const moe_layer *layer, uint32_t count, const char *kernel)
{
    const moe_layer_config shape = MOE_INIT(moe_layer_config, .dtype = MOE_BF16, .hidden_size = COLS, .top_k = 1);
    batch tokens = batch_for(&shape, count);
    batch_draw_input(&tokens, 1);
    tokens.output_size = ROWS;
    for (uint32_t token = 0; token < count; token++) {
        const uint32_t sign_and_exponent = token / EXPONENTS % 2 << 8 | (127 - 13 + token % EXPONENTS);
        for (uint32_t col = 0; col < COLS; col++)
            tokens.input[token * COLS + col] = moe_bf16_decode(sign_and_exponent << 7 | (col + token / 24) % 128);
    }
    float *output = allocate((size_t)count * ROWS, sizeof *output);
    assert_ok(call_once(gpu, layer, &tokens, POISON_NAN, output, &error));
    assert_contains(emulator_take_log(), kernel);
    for (uint32_t i = 0; i < count * ROWS; i++) {
        const float input = moe_fp8_e4m3_decode(moe_fp8_e4m3_encode(tokens.input[i / ROWS * COLS + i % COLS]));
        const float expected = input * moe_fp8_e4m3_decode(codes[i % ROWS][i % COLS]);
        if (output[i] != expected)
            fail_msg("token %u, code %#x: %a, not %a", i / ROWS, i % ROWS, output[i], expected);
    }
    free(output);
    batch_free(&tokens);
}

static void every_code_and_every_rounding_is_the_checkpoints(void **state)
{
    (void)state;
    moe_linear_layer_config config =
        MOE_INIT(moe_linear_layer_config, .flags = MOE_LAYER_QUANTIZE_INPUTS, .dtype = MOE_BF16, .input_size = COLS,
                 .output_size = ROWS, .format = find_format("w8a8-static"));
    const moe_weights weights = MOE_INIT(moe_weights, .context = &config.format, .get = get_codes);
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    assert_ok(moe_plan_create_linear(gpu, &config, "hip_mxfp4", &plan, &error));
    assert_ok(moe_layer_prepare(plan, &weights, NULL, &layer, &error));
    check_products(layer, 2 * EXPONENTS, "gemm_fp8_fp8_from_bf16_m16");
    check_products(layer, 6 * EXPONENTS, QUANTIZE "grouped_gemm_fp8_fp8_m64");
    moe_layer_free(layer);
    moe_plan_free(plan);
}

/* ---- Kernels ---- */

/* Neither width is a whole number of steps. */
static const char *check_quantized(moe_format format, moe_dtype dtype, uint32_t tokens)
{
    const moe_expert_format formats = {format, format, format};
    const moe_layer_config config = layer_config(dtype, &formats, 2, 2, 288, 160);
    assert_int_equal(reported_quantizing(&config), 1U << MOE_PART_EXPERTS);
    return check_layer(&config, tokens, ROUTING_UNIFORM);
}

static void expect(const char *ran, const char *first, const char *weights, const char *up, const char *down)
{
    const bool staged = !strstr(up, "from");
    char expected[256];
    snprintf(expected, sizeof expected, "%s%sgrouped_gemm_%s_fp8_%s %sgrouped_gemm_%s_fp8_%s combine_pairs ", first,
             staged ? QUANTIZE : "", weights, up, staged ? QUANTIZE : "", weights, down);
    assert_string_equal(ran, expected);
}

static void check_kernels(moe_format format, const char *weights, bool in_registers)
{
    if (in_registers) {
        expect(check_quantized(format, MOE_BF16, 3), "", weights, "from_bf16_m16", "from_f32_m16");
        expect(check_quantized(format, MOE_F16, 3), "", weights, "from_f16_m16", "from_f32_m16");
    } else {
        expect(check_quantized(format, MOE_BF16, 3), "", weights, "m16", "m16");
    }
    expect(check_quantized(format, MOE_BF16, 67), "sort_pairs ", weights, "m64", "m64");
}

static void decode_quantizes_in_registers_where_a_step_decides_the_scale(void **state)
{
    (void)state;
    check_kernels(find_format("w8a8-block"), "fp8", !is_radeon());
    check_kernels(find_format("w8a8-static"), "fp8", true);
    check_kernels(find_format("w8a8-channel"), "fp8", false);
    if (is_radeon())
        check_kernels(find_format("w8a8-block-a64"), "fp8", true);
}

static void powers_of_two_go_into_the_block_scaled_mfma(void **state)
{
    (void)state;
    check_kernels(find_format("w8a8-block-e8m0"), is_gfx950() ? "mxfp8" : "fp8", !is_radeon());
    if (!is_gfx950())
        return;
    check_kernels(find_format("w8a8-mx"), "mxfp8", false);
    moe_format format = find_format("w4a8-mx");
    check_kernels(format, "mxfp4", false);
    format.input_block_cols = 128; /* as in DeepSeek V4 */
    check_kernels(format, "mxfp4", true);
}

static void otherwise_inputs_keep_16_bits(void **state)
{
    (void)state;
    const moe_expert_format declared = same_formats("w8a8-block"), undeclared = same_formats("fp8-block");
    moe_expert_format too_fine = declared;
    too_fine.down.input_block_cols = 32;
    const moe_expert_format *const formats[] = {&declared, &undeclared, &too_fine};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        moe_layer_config config = layer_config(MOE_BF16, formats[i], 2, 1, 128, 128);
        config.flags = i == 0 ? MOE_LAYER_KEEP_INPUTS : 0;
        assert_int_equal(reported_quantizing(&config), 0);
        assert_string_equal(check_layer(&config, 3, ROUTING_UNIFORM),
                            "grouped_gemm_fp8_bf16_m16 grouped_gemm_fp8_bf16_m16 combine_pairs ");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_and_every_rounding_is_the_checkpoints),
        cmocka_unit_test(decode_quantizes_in_registers_where_a_step_decides_the_scale),
        cmocka_unit_test(powers_of_two_go_into_the_block_scaled_mfma),
        cmocka_unit_test(otherwise_inputs_keep_16_bits),
    };
    return cmocka_run_group_tests(tests, rig_open, rig_close);
}
