/* What we cannot compute exactly is refused by name, from the JSON files alone. */
#include "model.h"

#define LING LARGE ",'num_experts':256"

static void quantization_that_changes_the_arithmetic(void **state)
{
    (void)state;
    /* The settings, and what the message must hold. */
    static const char *const cases[][2] = {
        {"'quant_method':'bitsandbytes'", "quant_method is \"bitsandbytes\""},
        {"'quant_method':'aqlm','num_codebooks':1", "quant_method is \"aqlm\""},
        {INT4_G32 ",'transform_config':{'config_groups':{'R1':{'type':'hadamard'}}}", "transform_config"},
        {INT4_G32 ",'transform_config':{'R1':{'type':'hadamard'}}", "transform_config"},
        {INT4_G32 ",'sparsity_config':{'format':'sparse-24-bitmask'}", "sparsity_config"},
        {INT4_G32 ",'moe_sparsity_config':{'method':'prune'}", "moe_sparsity_config"},
        {INT4_G32 ",'format':'marlin-24'", "format is \"marlin-24\""},
        {COMPRESSED("pack-quantized", "'num_bits':7"), "weights.num_bits is 7"},
        {COMPRESSED("pack-quantized", "'strategy':'attn_head'"), "strategy is \"attn_head\""},
        {COMPRESSED("float-quantized", "'type':'float','symmetric':false"), "symmetric is false"},
        {COMPRESSED("int-quantized", "},'output_activations':{'num_bits':8"), "output_activations"},
        {GPTQ ",'bits':1", "bits is 1"},
        {GPTQ ",'dynamic':{'.*down':{'bits':7}}", "dynamic..*down.bits is 7"},
        {GPTQ ",'checkpoint_format':'bitblas'", "checkpoint_format is \"bitblas\""},
        {GPTQ ",'is_marlin_format':true", "is_marlin_format"},
        {GPTQ ",'pack_dtype':'int16'", "pack_dtype is \"int16\""},
        {GPTQ ",'adapter':{'rank':64}", "adapter"},
        {GPTQ ",'rotation':'hadamard'", "rotation is \"hadamard\""},
        {AWQ ",'version':'gemv'", "version is \"gemv\""},
        {AWQ ",'bits':8", "bits is 8"},
        {AUTO_ROUND ",'data_type':'mx_fp'", "data_type is \"mx_fp\""},
        {AUTO_ROUND ",'act_bits':8", "act_bits is 8"},
        {AUTO_ROUND ",'rotation_config':{'block_size':32}", "rotation_config"},
        {FP8_BLOCK ",'fmt':'e5m2'", "fmt is \"e5m2\""},
        {FP8_BLOCK ",'expert_dtype':'int4'", "expert_dtype is \"int4\""},
        {NVFP4 ",'quant_algo':'NVFP4_AWQ'", "quant_algo is \"NVFP4_AWQ\""},
        {NVFP4 ",'pre_quant_scale':true", "pre_quant_scale"},
        {QUARK("{'dtype':'mx','qscheme':'per_group','group_size':32}"), "dtype is \"mx\""},
        {QUARK("{'dtype':'fp6_e2m3','qscheme':'per_group','group_size':32}"), "dtype is \"fp6_e2m3\""},
        {QUARK("{'dtype':'int8','qscheme':'per_channel','ch_axis':1}"), "ch_axis is 1"},
        {QUARK("[{'dtype':'fp8_e4m3'},{'dtype':'int4'}]"), "two stages"},
        {QUARK(QUARK_MXFP4_SPEC) ",'algo_config':[{'name':'gptq'},{'name':'rotation'}]", "algo_config[1].name"},
        {QUARK(QUARK_MXFP4_SPEC) ",'export':{'weight_format':'fake_quantized'}", "weight_format"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        config_write(TINY, cases[i][0]);
        assert_fails(".", MOE_ERROR_UNSUPPORTED, "config.json: quantization_config.", cases[i][1]);
    }
}

static void modelopt_groups_need_an_algorithm(void **state)
{
    (void)state;
    assert_int_equal(config_of(TINY, "'quant_method':'modelopt','quant_algo':null").formats->up.element, MOE_BF16);
    config_write(TINY, "'quant_method':'modelopt','config_groups':{'group_0':{'weights':{'num_bits':4}}}");
    assert_fails(".", MOE_ERROR_FORMAT, "quantization_config.quant_algo is missing");
}

static void settings_that_are_present_but_idle_pass(void **state)
{
    (void)state;
    const moe_layer_config config =
        config_of(TINY, INT4_G32 ",'transform_config':{'config_groups':{}},'sparsity_config':{'format':'dense'},'kv_"
                                 "cache_scheme':{'num_bits':8}");
    assert_int_equal(config.formats->up.element, MOE_INT4);
    assert_int_equal(config_of(TINY, GPTQ ",'adapter':null,'is_marlin_format':false").formats->up.element, MOE_INT4);
}

static void families_and_routers(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {TINY ",'model_type':'deepseek_v4','norm_topk_prob':false", "transformers normalizes whatever this says"},
        {LARGE ",'model_type':'afmoe','route_norm':false", "route_norm is false"},
        {LARGE ",'model_type':'hy_v3','route_norm':false", "route_norm is false"},
        {LARGE ",'model_type':'step3p5','norm_expert_weight':false", "norm_expert_weight is false"},
        {"'model_type':'muse_spark','text_config':{" LARGE "}",
         "model_type is \"muse_spark\": this family of MoE models is"},
        {LARGE ",'model_type':'bailing_hybrid','hidden_act':'gelu','swiglu_limits':[0,0,7]", "can follow only SiLU"},
        {LARGE ",'model_type':'inkling_text','shared_expert_sink':false",
         "shared_expert_sink is false: transformers takes"},
        {"'model_type':'longcat_flash','zero_expert_type':'zero'", "zero_expert_type is \"zero\""},
        {LING ",'model_type':'llada2_moe','expert_capacity':48", "expert_capacity is 48: each block of tokens"},
        {LING ",'model_type':'bailing_moe_v2','router_type':'MultiRouter'", "separate routers for text"},
        {LING ",'model_type':'bailing_hybrid','multi_gate':true", "separate routers for text"},
        {LARGE ",'model_type':'deepseek_v2','topk_method':'noaux_tc'", "topk_method is \"noaux_tc\""},
        {LARGE ",'hidden_act':'situ'", "hidden_act is \"situ\""},
        {"'model_type':'gemma4','text_config':{'num_experts':null}", "this is a dense model, with no MoE layer"},
        {"'model_type':'new_vl','llm_config':{'model_type':'new','moe_num_experts':8}",
         "llm_config.model_type is \"new\": this family of MoE models is not known"},
        {"'model_type':'pair','a':{" TINY "},'b':{" TINY "}", "both a and b are MoE models"},
        {TINY ",'model_type':'phimoe'", "num_experts_per_tok is 1: transformers picks 2"},
        {TINY ",'model_type':'gpt_oss','swiglu_limit':10", "swiglu_limit is 10: transformers clamps at 7"},
        {LARGE ",'model_type':'axk2','n_group':8,'topk_group':4", "a group that it has dropped"},
        {"'model_type':'dbrx','ffn_config':{'moe_normalize_expert_weights':2}", "normalized by their sum"},
        {TINY ",'per_layer_config':{'1':{'num_experts_per_tok':2}}", "per_layer_config.1.num_experts_per_tok is 2"},
        {"'model_type':'llama','hidden_size':64", "model_type is \"llama\": this is a dense model"},
        {TINY ",'num_experts':0", "num_experts is 0: this is a dense model"},
        {TINY ",'mlp_only_layers':[0,1]", "all 2 layers are dense"},
        {TINY ",'hidden_act':'mish'", "hidden_act is \"mish\""},
        {TINY ",'dtype':'float64'", "dtype is \"float64\""},
        {TINY ",'quantization':{'bits':4,'group_size':64}", "MLX"},
        {LARGE ",'scoring_func':'sqrtsoftplus'", "scoring_func is \"sqrtsoftplus\""},
        {LARGE ",'model_type':'deepseek_v2','norm_topk_prob':true", "norm_topk_prob is true"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        config_write(cases[i][0], NULL);
        assert_fails(".", MOE_ERROR_UNSUPPORTED, "config.json: ", cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(quantization_that_changes_the_arithmetic),
        scratch_test(modelopt_groups_need_an_algorithm),
        scratch_test(settings_that_are_present_but_idle_pass),
        scratch_test(families_and_routers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
