/* Labels that are wrong, doubled or spelled another way, over tensors that show what is meant. */
#include "model.h"

#define MODELOPT(algorithm) "'quant_method':'modelopt','quant_algo':'" algorithm "'"
#define NVFP4_EXPERTS "'quant_algo':'MIXED_PRECISION','quantized_layers':{'" BLOCK "experts':{'quant_algo':'NVFP4'}}"

static void assert_symmetric(const loaded_layer *layer)
{
    const moe_matrix up = matrix_of(layer, MOE_ROLE_UP, 1);
    assert_true(layer->config.num_formats == 1 && up.format.flags == 0 && up.flags == 0 && !up.zeros.data);
}

#define BOTH_VERSIONS GPTQ ",'format':'gptq','checkpoint_format':'gptq_v2'"

static void a_symmetric_zero_is_the_midpoint_under_any_label(void **state)
{
    (void)state;
    static const char *const labels[] = {GPTQ, GPTQ ",'checkpoint_format':'gptq_v2'", BOTH_VERSIONS};
    for (size_t i = 0; i < 2 * MOE_COUNT_OF(labels); i++) {
        gptq_layer_add(i % 2 ? 0x77 : 0x88);
        const loaded_layer layer = load_with(labels[i / 2]);
        assert_symmetric(&layer);
    }
    for (int is_empty = 0; is_empty < 2; is_empty++) {
        gptq_layer_add(0);
        experts_add("qzeros", is_empty ? "I32" : NULL, "2,0", "1,0", 0);
        experts_add("g_idx", "I32", "0", "0", 0);
        const loaded_layer layer = load_with(GPTQ);
        assert_symmetric(&layer);
    }
    config_write(TINY, GPTQ ",'sym':false");
    assert_fails(".", MOE_ERROR_FORMAT, "qzeros", "disagrees with config.json");
}

static void other_zeros_need_a_certain_version(void **state)
{
    (void)state;
    config_write(TINY, BOTH_VERSIONS ",'sym':false");
    assert_fails(".", MOE_ERROR_FORMAT, "format is \"gptq\"", "checkpoint_format in", "says \"gptq_v2\"");

    gptq_layer_add(0x88);
    *(uint8_t *)tensor_add(BLOCK "experts.1.up_proj.qzeros", "I32", "2,4", 0x88) = 0x87;
    tensors_write("model.safetensors");
    config_write(TINY, BOTH_VERSIONS);
    assert_fails(".", MOE_ERROR_FORMAT, "experts.1.up_proj.qzeros", "both gptq and gptq_v2");
    config_write(TINY, GPTQ ",'checkpoint_format':'gptq'");
    assert_fails(".", MOE_ERROR_FORMAT, "experts.1.up_proj.qzeros", "looks like gptq_v2");
    json_write("quantize_config.json", "{'checkpoint_format':'gptq_v2'}");
    assert_fails(".", MOE_ERROR_FORMAT, "experts.1.up_proj.qzeros", "both gptq and gptq_v2");
}

static void nvfp4_layer_add(void)
{
    router_add();
    experts_add("weight", "U8", "32,32", "64,16", 0x21);
    experts_add("weight_scale", "F8_E4M3", "32,4", "64,2", 0x38);
    experts_add("weight_scale_2", "F32", "", "", 0x3c);
}

static void fp8_layer_add(const char *scale_name, const char *up_shape, const char *down_shape)
{
    router_add();
    experts_add("weight", "F8_E4M3", "32,64", "64,32", 0x38);
    experts_add(scale_name, "F32", up_shape, down_shape, 0x3c);
}

static void of_two_files_the_tensors_choose_one(void **state)
{
    (void)state;
    json_write("quantize_config.json", "{'bits':4,'group_size':32}");
    gptq_layer_add(0x77);
    assert_int_equal(load_with(GPTQ ",'group_size':16").config.formats->up.block_cols, 32);

    json_write("hf_quant_config.json", "{'quantization':{'quant_algo':'FP8'}}");
    nvfp4_layer_add();
    assert_int_equal(load_with(NVFP4).config.formats->up.element, MOE_FP4_E2M1);
}

static void fp4_experts_under_the_label_fp8(void **state)
{
    (void)state;
    static const char *const labels[] = {FP8_BLOCK "," NVFP4_EXPERTS, FP8_BLOCK ",'moe_quant_algo':'NVFP4'", FP8_BLOCK};
    for (size_t i = 0; i < MOE_COUNT_OF(labels); i++) {
        if (i == 2)
            json_write("hf_quant_config.json", "{'quantization':{" NVFP4_EXPERTS "}}");
        assert_int_equal(config_of(TINY, labels[i]).formats->up.element, MOE_FP4_E2M1);
        assert_int_equal(layer_config(model_open("."), 1).formats->up.element, i == 1 ? MOE_FP4_E2M1 : MOE_FP8_E4M3);
        nvfp4_layer_add();
        assert_int_equal(load_with(labels[i]).config.formats->up.flags, MOE_FORMAT_GLOBAL_SCALE);
    }
    fp8_layer_add("weight_scale_inv", "1,1", "1,1");
    assert_int_equal(load_with(FP8_BLOCK).config.formats->up.element, MOE_FP8_E4M3);

    assert_int_equal(remove("hf_quant_config.json"), 0);
    router_add();
    experts_add("weight", "I8", "32,32", "64,16", 0x21);
    experts_add("scale", "F8_E8M0", "32,2", "64,1", 127);
    const moe_format format = load_with(FP8_BLOCK ",'store_dtype':'mxfp4'").config.formats->up;
    assert_true(format.element == MOE_FP4_E2M1 && format.scale_type == MOE_E8M0 && format.block_cols == 32);
}

static void scales_under_other_names_and_shapes(void **state)
{
    (void)state;
    static const struct {
        const char *label, *name, *up_shape, *down_shape;
        uint32_t block_rows;
    } cases[] = {
        {MODELOPT("FP8_PB_WO"), "weight_scale_inv", "1,1", "1,1", 128},
        {MODELOPT("FP8_BLOCK_SCALES"), "weight_scale", "1,1,1,1", "1,1,1,1", 128},
        {FP8_BLOCK, "scale", "1,1", "1,1", 128},
        {MODELOPT("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", "", "", MOE_WHOLE},
        {MODELOPT("W8A16_FP8"), "weight_scale", "32", "64", 1},
        {"'quant_method':'fp8'", "weight_scale", "32,1", "64,1", 1},
        {"'quant_method':'w8a8_fp8'", "weight_scale", "32,1", "64,1", 1},
        {"'quant_method':'fbgemm_fp8','activation_scale_ub':1200", "weight_scale", "32,1", "64,1", 1},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        fp8_layer_add(cases[i].name, cases[i].up_shape, cases[i].down_shape);
        const loaded_layer layer = load_with(cases[i].label);
        assert_int_equal(layer.config.formats->down.block_rows, cases[i].block_rows);
        assert_int_equal(*(const uint8_t *)matrix_of(&layer, MOE_ROLE_DOWN, 1).scales.data, 0x3c);
    }
}

static void count_up(const char *name, const char *shape, int count)
{
    float *values = tensor_add(name, "F32", shape, 0);
    for (int i = 0; i < count; i++)
        values[i] = (float)(i + 1);
}

static void a_fused_stack_with_a_scale_for_each_half(void **state)
{
    (void)state;
    router_add();
    tensor_add(BLOCK "experts.gate_up_proj", "U8", "2,64,32", 0x21);
    tensor_add(BLOCK "experts.gate_up_proj_weight_scale", "F8_E4M3", "2,64,4", 0x38);
    count_up(BLOCK "experts.gate_up_proj_weight_scale_2", "2,2", 4);
    count_up(BLOCK "experts.gate_up_proj_input_scale", "2,2", 4);
    tensor_add(BLOCK "experts.down_proj", "BF16", "2,64,32", 0);
    loaded_layer layer = load_with(NVFP4);
    for (uint32_t i = 0; i < 4; i++) {
        const moe_matrix half = matrix_of(&layer, (moe_role)(i % 2), i / 2);
        assert_true(half.global_scale == (float)(i + 1) && half.input_scale == (float)(i + 1));
    }

    router_add();
    tensor_add(BLOCK "experts.w13_weight", "F8_E4M3", "2,64,64", 0x38);
    count_up(BLOCK "experts.w13_weight_scale", "2,2", 4);
    tensor_add(BLOCK "experts.w2_weight", "BF16", "2,64,32", 0);
    layer = load_with("'quant_method':'fp8'");
    for (uint32_t i = 0; i < 4; i++) {
        const moe_matrix half = matrix_of(&layer, (moe_role)(i % 2), i / 2);
        assert_true(moe_load_float(MOE_F32, half.scales.data, 0) == (float)(i + 1));
    }
}

static void the_engines_names_for_methods(void **state)
{
    (void)state;
    static const struct {
        const char *label;
        moe_dtype element;
        uint32_t block_rows, block_cols;
    } cases[] = {
        {GPTQ ",'quant_method':'gptq_marlin'", MOE_INT4, 1, 32},
        {AWQ ",'quant_method':'awq_marlin'", MOE_INT4, 1, 32},
        {"'quant_method':'gpt_oss_mxfp4'", MOE_FP4_E2M1, 1, 32},
        {"'quant_method':'w8a8_int8'", MOE_INT8, 1, MOE_WHOLE},
        {"'quant_method':'blockwise_int8','weight_block_size':[128,128]", MOE_INT8, 128, 128},
        {"'quant_method':'modelopt_int8','quant_algo':'INT8_PB_WO','group_size':32", MOE_INT8, 1, 32},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        const moe_format format = config_of(TINY, cases[i].label).formats->up;
        assert_int_equal(format.element, cases[i].element);
        assert_true(format.block_rows == cases[i].block_rows && format.block_cols == cases[i].block_cols);
    }
}

static void an_interleaved_matrix_that_was_cut_in_halves(void **state)
{
    (void)state;
#define GPT_OSS TINY ",'model_type':'gpt_oss','intermediate_size':32"
    router_add();
    tensor_add(BLOCK "gate.bias", "BF16", "2", 0);
    experts_add("weight_packed", "I32", "32,8", "64,4", 0);
    experts_add("weight_scale", "BF16", "32,2", "64,1", 0);
    experts_add("bias", "BF16", "32", "64", 0);
    tensors_write("model.safetensors");
    config_write(GPT_OSS, INT4_G32 ",'version':'0.18.0'");
    assert_fails(".", MOE_ERROR_UNSUPPORTED, "llm-compressor 0.12 or 0.13", "experts.0.gate_proj");
    config_write(GPT_OSS, INT4_G32 ",'version':'0.19.0'");
    assert_int_equal(layer_load(".").config.formats->up.element, MOE_INT4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_symmetric_zero_is_the_midpoint_under_any_label),
        scratch_test(other_zeros_need_a_certain_version),
        scratch_test(of_two_files_the_tensors_choose_one),
        scratch_test(fp4_experts_under_the_label_fp8),
        scratch_test(scales_under_other_names_and_shapes),
        scratch_test(a_fused_stack_with_a_scale_for_each_half),
        scratch_test(the_engines_names_for_methods),
        scratch_test(an_interleaved_matrix_that_was_cut_in_halves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
