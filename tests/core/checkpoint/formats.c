/* Each producer's settings, resolved to a moe_format from the JSON files alone. */
#include "model.h"

#define WHOLE MOE_WHOLE
#define ZEROS MOE_FORMAT_ZERO_POINTS
#define MAP MOE_FORMAT_GROUP_MAP
#define GLOBAL MOE_FORMAT_GLOBAL_SCALE
#define STATIC MOE_FORMAT_STATIC_INPUT
#define E4M3 MOE_FP8_E4M3
#define E2M1 MOE_FP4_E2M1
#define WEIGHTS(type, scale, rows, cols, with)                                                                         \
    .element = (type), .scale_type = (scale), .block_rows = (rows), .block_cols = (cols), .flags = (with)
#define INPUT(type, scale, rows, cols)                                                                                 \
    .input_element = (type), .input_scale_type = (scale), .input_block_rows = (rows), .input_block_cols = (cols)

typedef struct format_case {
    const char *quantization;
    moe_format format;
} format_case;

static void check_cases(const format_case *cases, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const moe_layer_config config = config_of(LARGE, cases[i].quantization);
        const moe_expert_format expected = {cases[i].format, cases[i].format, cases[i].format};
        char text[200];
        if (config.num_formats != 1 || memcmp(config.formats, &expected, sizeof expected) != 0)
            fail_msg("%s gave %s", cases[i].quantization, moe_format_describe(&config.formats->up, text, sizeof text));
        assert_memory_equal(&config.shared->format, &expected, sizeof expected);
        assert_int_equal(config.router->format.element, MOE_BF16);
    }
}

#define PACKED(weights) COMPRESSED("pack-quantized", "'type':'int'," weights)

static void a_null_group_size_is_resolved_by_the_strategy(void **state)
{
    (void)state;
    static const format_case cases[] = {
        {PACKED("'num_bits':4,'strategy':'channel','group_size':null"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, WHOLE, 0)}},
        {PACKED("'num_bits':8,'strategy':'channel','group_size':null"), {WEIGHTS(MOE_INT8, MOE_BF16, 1, WHOLE, 0)}},
        {PACKED("'num_bits':4,'strategy':'channel','group_size':-1"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, WHOLE, 0)}},
        {PACKED("'num_bits':4,'group_size':-1"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, WHOLE, 0)}},
        {PACKED("'num_bits':4,'group_size':null"), {WEIGHTS(MOE_INT4, MOE_BF16, WHOLE, WHOLE, 0)}},
        {PACKED("'num_bits':4,'group_size':64"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, 64, 0)}},
    };
    check_cases(cases, MOE_COUNT_OF(cases));
}

#define FP8_ARGS "'type':'float','num_bits':8,"
#define FP4_ARGS "'type':'float','num_bits':4,"
#define AND_INPUT "},'input_activations':{"

static void compressed_tensors(void **state)
{
    (void)state;
    static const format_case cases[] = {
        {PACKED("'num_bits':4,'group_size':64,'symmetric':false,'actorder':'group'"),
         {WEIGHTS(MOE_INT4, MOE_BF16, 1, 64, ZEROS | MAP)}},
        {PACKED("'num_bits':4,'group_size':64,'actorder':true"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, 64, MAP)}},
        {PACKED("'num_bits':4,'group_size':64,'actorder':'weight'"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, 64, 0)}},
        {COMPRESSED("float-quantized", FP8_ARGS "'strategy':'block','block_structure':'64x128'" AND_INPUT FP8_ARGS
                                                "'dynamic':true,'group_size':128"),
         {WEIGHTS(E4M3, MOE_BF16, 64, 128, 0), INPUT(E4M3, MOE_F32, 1, 128)}},
        {COMPRESSED("float-quantized", FP8_ARGS "'strategy':'tensor'" AND_INPUT FP8_ARGS "'dynamic':false"),
         {WEIGHTS(E4M3, MOE_BF16, WHOLE, WHOLE, STATIC), INPUT(E4M3, MOE_F32, WHOLE, WHOLE)}},
        {COMPRESSED("int-quantized",
                    "'strategy':'channel'" AND_INPUT "'strategy':'token','dynamic':true,'symmetric':false"),
         {WEIGHTS(MOE_INT8, MOE_BF16, 1, WHOLE, 0)}},
        {COMPRESSED("nvfp4-pack-quantized", FP4_ARGS "'strategy':'tensor_group','group_size':16" AND_INPUT FP4_ARGS
                                                     "'strategy':'tensor_group','group_size':16,'dynamic':'local'"),
         {WEIGHTS(E2M1, E4M3, 1, 16, GLOBAL | STATIC), INPUT(E2M1, E4M3, 1, 16)}},
        {COMPRESSED("mxfp4-pack-quantized", FP4_ARGS "'group_size':32"), {WEIGHTS(E2M1, MOE_E8M0, 1, 32, 0)}},
        {COMPRESSED("mxfp8-quantized", FP8_ARGS "'group_size':32"), {WEIGHTS(E4M3, MOE_E8M0, 1, 32, 0)}},
        {COMPRESSED("float-quantized", FP8_ARGS "'group_size':32"), {WEIGHTS(E4M3, MOE_BF16, 1, 32, 0)}},
    };
    check_cases(cases, MOE_COUNT_OF(cases));
}

static void gptq_awq_and_auto_round(void **state)
{
    (void)state;
    static const format_case cases[] = {
        {GPTQ ",'sym':true,'desc_act':false", {WEIGHTS(MOE_INT4, MOE_F16, 1, 32, 0)}},
        {GPTQ ",'sym':false,'desc_act':true", {WEIGHTS(MOE_INT4, MOE_F16, 1, 32, ZEROS | MAP)}},
        {GPTQ ",'desc_act':true,'static_groups':true", {WEIGHTS(MOE_INT4, MOE_F16, 1, 32, 0)}},
        {GPTQ ",'desc_act':true,'bits':8,'group_size':-1", {WEIGHTS(MOE_INT8, MOE_F16, 1, WHOLE, 0)}},
        {"'quant_method':'awq','w_bit':4,'q_group_size':64,'version':'GEMM'",
         {WEIGHTS(MOE_INT4, MOE_F16, 1, 64, ZEROS)}},
        {AUTO_ROUND ",'packing_format':'auto_round:auto_awq','sym':false", {WEIGHTS(MOE_INT4, MOE_F16, 1, 32, ZEROS)}},
    };
    check_cases(cases, MOE_COUNT_OF(cases));
}

static void fp8_modelopt_and_quark(void **state)
{
    (void)state;
    static const format_case cases[] = {
        {FP8_BLOCK, {WEIGHTS(E4M3, MOE_F32, 128, 128, 0), INPUT(E4M3, MOE_F32, 1, 128)}},
        {FP8_BLOCK ",'scale_fmt':'ue8m0'", {WEIGHTS(E4M3, MOE_E8M0, 128, 128, 0), INPUT(E4M3, MOE_E8M0, 1, 128)}},
        {"'quant_method':'fp8','activation_scheme':'static'",
         {WEIGHTS(E4M3, MOE_F32, WHOLE, WHOLE, STATIC), INPUT(E4M3, MOE_F32, WHOLE, WHOLE)}},
        {"'quant_method':'mxfp8'", {WEIGHTS(E4M3, MOE_E8M0, 1, 32, 0), INPUT(E4M3, MOE_E8M0, 1, 32)}},
        {NVFP4, {WEIGHTS(E2M1, E4M3, 1, 16, GLOBAL | STATIC), INPUT(E2M1, E4M3, 1, 16)}},
        {NVFP4 ",'quant_algo':'W4A16_NVFP4'", {WEIGHTS(E2M1, E4M3, 1, 16, GLOBAL)}},
        {NVFP4 ",'quant_algo':'FP8_PB_WO'", {WEIGHTS(E4M3, MOE_F32, 128, 128, 0)}},
        {QUARK(QUARK_MXFP4_SPEC), {WEIGHTS(E2M1, MOE_E8M0, 1, 32, 0)}},
        {QUARK("{'dtype':'uint4','qscheme':'per_group','group_size':64}"), {WEIGHTS(MOE_INT4, MOE_BF16, 1, 64, ZEROS)}},
        {QUARK("[{'dtype':'fp4','qscheme':'per_group','group_size':16},{'dtype':'fp8_e4m3','qscheme':'per_tensor','is_"
               "scale_quant':true}]"),
         {WEIGHTS(E2M1, E4M3, 1, 16, GLOBAL)}},
    };
    check_cases(cases, MOE_COUNT_OF(cases));
}

static void a_side_file_serves_where_the_config_says_nothing(void **state)
{
    (void)state;
    json_write("quantize_config.json", "{'bits':8,'group_size':64,'sym':false}");
    assert_int_equal(config_of(TINY, NULL).formats->up.element, MOE_INT8);
    /* config.json's own keys win, and the side file gives the rest. */
    const moe_format merged = config_of(TINY, GPTQ).formats->up;
    assert_true(merged.element == MOE_INT4 && merged.flags == ZEROS);
    assert_int_equal(remove("quantize_config.json"), 0);

    json_write("hf_quant_config.json", "{'quantization':{'quant_algo':'NVFP4','exclude_modules':['*shared*']}}");
    const moe_layer_config config = config_of(LARGE, NULL);
    assert_true(config.formats->up.element == E2M1 && config.shared->format.up.element == MOE_BF16);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_null_group_size_is_resolved_by_the_strategy),
        scratch_test(compressed_tensors),
        scratch_test(gptq_awq_and_auto_round),
        scratch_test(fp8_modelopt_and_quark),
        scratch_test(a_side_file_serves_where_the_config_says_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
