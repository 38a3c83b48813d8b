/* What each family's config.json means. */
#include "model.h"

#define SIZES "'num_hidden_layers':6,'hidden_size':64,'intermediate_size':96,'moe_intermediate_size':32,"
#define FAMILY(type) SIZES "'model_type':'" type "','num_experts':16,'num_experts_per_tok':2"

static void which_layers_have_experts(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {FAMILY("mixtral"), "012345"},
        {FAMILY("qwen3_moe") ",'decoder_sparse_step':2,'mlp_only_layers':[3,40]", "15"},
        {FAMILY("deepseek_v3"), "345"},
        {FAMILY("deepseek_v3") ",'first_k_dense_replace':1,'moe_layer_freq':2", "24"},
        {FAMILY("glm4_moe"), "12345"},
        {FAMILY("glm_moe_dsa") ",'num_hidden_layers':3,'mlp_layer_types':['sparse','dense','sparse']", "02"},
        {FAMILY("llama4_text") ",'interleave_moe_layer_step':2", "135"},
        {FAMILY("llama4_text") ",'interleave_moe_layer_step':2,'moe_layers':[4,0]", "04"},
        {FAMILY("nemotron_h") ",'hybrid_override_pattern':'ME*-EM'", "14"},
        {FAMILY("nemotron_h") ",'num_hidden_layers':null,'layers_block_type':['mamba','moe','mlp']", "1"},
        {FAMILY("ernie4_5_moe") ",'moe_layer_start_index':2,'moe_layer_end_index':4", "234"},
        {FAMILY("ernie4_5_moe") ",'moe_layer_end_index':-1,'moe_layer_interval':3", "25"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        config_write(cases[i][0], NULL);
        const moe_checkpoint_info *info = moe_checkpoint_get_info(model_open("."));
        char layers[8] = "";
        for (uint32_t j = 0; j < MOE_MIN(info->num_moe_layers, sizeof layers - 1); j++)
            layers[j] = (char)('0' + info->moe_layers[j]);
        assert_string_equal(layers, cases[i][1]);
    }
}

static void routers_and_widths(void **state)
{
    (void)state;
    enum {
        NORM = MOE_ROUTER_NORMALIZE,
        BIASED = MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS
    };
    static const struct {
        const char *members;
        moe_scoring scoring;
        uint32_t flags, width, shared_width;
    } cases[] = {
        {FAMILY("qwen2_moe") ",'shared_expert_intermediate_size':48", MOE_SCORE_SOFTMAX, 0, 32, 48},
        {FAMILY("qwen3_moe") ",'norm_topk_prob':true", MOE_SCORE_SOFTMAX, NORM, 32, 0},
        {FAMILY("qwen3_next") ",'shared_expert_intermediate_size':48", MOE_SCORE_SOFTMAX, NORM, 32, 48},
        {FAMILY("qwen3_vl_moe_text") ",'norm_topk_prob':false", MOE_SCORE_SOFTMAX, NORM, 32, 0},
        {FAMILY("olmoe"), MOE_SCORE_SOFTMAX, 0, 96, 0},
        {FAMILY("granitemoeshared") ",'shared_intermediate_size':48", MOE_SCORE_SOFTMAX, NORM, 96, 48},
        {FAMILY("deepseek_v2"), MOE_SCORE_SOFTMAX, 0, 32, 64},
        {FAMILY("kimi_k2") ",'n_shared_experts':0", MOE_SCORE_SIGMOID, BIASED, 32, 0},
        {"'model_type':'kimi_k3','text_config':{" FAMILY("kimi_linear") "}", MOE_SCORE_SIGMOID, BIASED, 32, 0},
        {"'model_type':'kimi_vl','text_config':{" SIZES "'n_routed_experts':16}", MOE_SCORE_SIGMOID, BIASED, 32, 32},
        {"'model_type':'unlimited-ocr','language_config':{" FAMILY("unlimited_language") "}", MOE_SCORE_SOFTMAX, 0, 32,
         64},
        {FAMILY("bailing_moe") ",'num_shared_experts':1", MOE_SCORE_SOFTMAX, NORM, 32, 32},
        {FAMILY("bailing_moe_v2") ",'router_type':'topN'", MOE_SCORE_SIGMOID, BIASED, 32, 0},
        {FAMILY("minimax_m3") ",'shared_intermediate_size':48", MOE_SCORE_SIGMOID, BIASED, 96, 48},
        {"'model_type':'bailing_moe_v3_vl','text_config':{" SIZES "'num_experts':16}", MOE_SCORE_SIGMOID, BIASED, 32,
         32},
        {FAMILY("minimax_m2"), MOE_SCORE_SIGMOID, BIASED, 96, 0},
        {FAMILY("gpt_oss"), MOE_SCORE_SOFTMAX, NORM | MOE_ROUTER_LOGIT_BIAS, 96, 0},
        {FAMILY("llama4_text"), MOE_SCORE_SIGMOID, 0, 96, 96},
        {FAMILY("phimoe"), MOE_SCORE_SPARSEMIXER, 0, 96, 0},
        {FAMILY("ernie4_5_moe") ",'moe_num_shared_experts':3", MOE_SCORE_SOFTMAX, BIASED, 32, 96},
        {FAMILY("hunyuan_v1_moe") ",'use_mixed_mlp_moe':false", MOE_SCORE_SOFTMAX, NORM, 32, 0},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        const moe_layer_config config = config_of(cases[i].members, NULL);
        assert_int_equal(config.router->scoring, cases[i].scoring);
        assert_int_equal(config.router->flags, cases[i].flags);
        assert_int_equal(config.intermediate_size, cases[i].width);
        assert_int_equal(config.shared ? config.shared->intermediate_size : 0, cases[i].shared_width);
    }
}

static void groups_rank_by_the_familys_rule(void **state)
{
    (void)state;
    const moe_router *router = config_of(LARGE ",'n_group':4,'topk_group':3,'routed_scaling_factor':2.75", NULL).router;
    assert_true(router->num_groups == 4 && router->top_groups == 3 && router->group_top == 2);
    assert_true(router->scaling == 2.75F);
    router = config_of(FAMILY("deepseek_v2") ",'topk_method':'group_limited_greedy','n_group':4,'topk_group':2", NULL)
                 .router;
    assert_true(router->num_groups == 4 && router->top_groups == 2 && router->group_top == 1);
    router = config_of(FAMILY("deepseek_v2") ",'topk_method':'greedy','n_group':4,'topk_group':2", NULL).router;
    assert_int_equal(router->num_groups, 0);
}

static void activations_and_latents(void **state)
{
    (void)state;
    moe_layer_config config = config_of(FAMILY("gpt_oss") ",'swiglu_limit':7.0", NULL);
    assert_true(config.activation.limit == 7 && config.activation.alpha == 1.702F && config.activation.up_offset == 1);
    assert_int_equal(config.flags, MOE_LAYER_BIAS);
    assert_int_equal(config_of(TINY ",'hidden_act':'gelu_pytorch_tanh'", NULL).activation.function, MOE_GELU_TANH);

    config = config_of(
        FAMILY("nemotron_h") ",'hybrid_override_pattern':'EEEEEE','moe_latent_size':16,"
                             "'moe_shared_expert_intermediate_size':48,'num_experts':512,'num_experts_per_tok':22",
        NULL);
    assert_true(config.activation.function == MOE_RELU2 && config.activation.flags == MOE_ACTIVATION_UNGATED);
    assert_memory_equal(&config.shared->activation, &config.activation, sizeof config.activation);
    assert_true(config.latent->size == 16 && config.hidden_size == 64 && config.top_k == 22);
}

static void hunyuan_has_sizes_by_layer(void **state)
{
    (void)state;
    config_write("'model_type':'hunyuan_v1_moe','num_hidden_layers':2,'hidden_size':64,'intermediate_size':96,"
                 "'num_experts':[4,8],'moe_topk':[1,3],'moe_intermediate_size':[16,32],'num_shared_expert':[1,2]",
                 NULL);
    const moe_layer_config config = layer_config(model_open("."), 1);
    assert_true(config.num_experts == 8 && config.top_k == 3 && config.intermediate_size == 32);
    assert_int_equal(config.shared->intermediate_size, 192);
}

static void a_text_config_may_hold_the_quantization(void **state)
{
    (void)state;
    json_write("config.json", "{'model_type':'kimi_k25','hidden_size':1,'dtype':'float16','text_config':{" LARGE
                              ",'torch_dtype':null,'top_k':50,'quantization_config':{" INT4_G32 "}}}");
    moe_checkpoint *checkpoint = model_open(".");
    const moe_layer_config config = layer_config(checkpoint, 3);
    assert_string_equal(moe_checkpoint_get_info(checkpoint)->model_type, "kimi_k25");
    assert_string_equal(moe_checkpoint_get_info(checkpoint)->quant_method, "compressed-tensors");
    assert_true(config.hidden_size == 7168 && config.top_k == 8 && config.dtype == MOE_F16);
    assert_int_equal(config.formats->up.element, MOE_INT4);
}

static void absent_and_null_fields(void **state)
{
    (void)state;
    const moe_layer_config mixtral = config_of("'model_type':'mixtral'", NULL);
    assert_true(mixtral.top_k == 2 && mixtral.num_experts == 8 && mixtral.intermediate_size == 14336);
    assert_true(config_of(LARGE, NULL).router->flags & MOE_ROUTER_NORMALIZE);
    assert_false(config_of(LARGE ",'norm_topk_prob':null", NULL).router->flags & MOE_ROUTER_NORMALIZE);
    assert_null(config_of(LARGE ",'n_shared_experts':null", NULL).shared);
}

static void the_tensors_choose_between_two_readings(void **state)
{
    (void)state;
    static const char *const disagreements[] = {TINY ",'num_local_experts':4",
                                                TINY ",'num_experts':4,'num_local_experts':2"};
    plain_layer_add();
    tensors_write("model.safetensors");
    for (size_t i = 0; i < MOE_COUNT_OF(disagreements); i++) {
        assert_int_equal(config_of(disagreements[i], NULL).num_experts, 2);
        assert_int_equal(layer_load(".").config.num_experts, 2);
    }

    /* transformers ignores this key, but cannot do without the tensor. */
    config_write(TINY ",'model_type':'minimax_m2','intermediate_size':32,'use_routing_bias':false", NULL);
    assert_int_equal(layer_load(".").config.router->flags, MOE_ROUTER_NORMALIZE);
    plain_layer_add();
    tensor_add(BLOCK "e_score_correction_bias", "F32", "2", 0);
    tensors_write("model.safetensors");
    assert_int_equal(layer_load(".").config.router->flags, MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS);

    assert_int_equal(rename("model.safetensors", "download"), 0);
    moe_checkpoint *checkpoint = model_open(".");
    assert_int_equal(rename("download", "model.safetensors"), 0);
    moe_error error;
    loaded_layer layer;
    assert_int_equal(try_load(checkpoint, &layer, &error), MOE_ERROR_IO);
    assert_contains(error.message, "open it again");
}

/* Their publishers' configs differ from those that transformers writes. */
static void inkling_and_longcat_as_published(void **state)
{
    (void)state;
    moe_layer_config config =
        config_of("'model_type':'inkling_mm_model','text_config':{'num_hidden_layers':4,'dense_mlp_idx':2,"
                  "'intermediate_size':2048,'dense_intermediate_size':16384}",
                  NVFP4 ",'exclude_modules':['model.llm.layers.2.mlp.shared_experts']");
    assert_int_equal(config.intermediate_size, 2048);
    assert_true(config.num_experts == 256 + 2 && config.top_k == 6 + 2 && !config.shared);
    assert_int_equal(expert_format(&config, 255)->up.element, MOE_FP4_E2M1);
    assert_int_equal(expert_format(&config, 256)->up.element, MOE_BF16);

    config = config_of(
        "'architectures':['LongcatFlashForCausalLM'],'zero_expert_num':128,'zero_expert_type':'identity'", NULL);
    assert_true(config.num_experts == 512 && config.num_identity_experts == 128 && config.top_k == 12);
    assert_string_equal(moe_checkpoint_get_info(model_open("."))->model_type, "longcat_flash");
}

static void the_full_size_deepseek_vl2_has_the_router_of_v3(void **state)
{
    (void)state;
    const moe_layer_config config =
        config_of("'model_type':'deepseek_vl_v2','language_config':{'model_type':'deepseek_v2','hidden_size':2560,"
                  "'moe_intermediate_size':1536,'n_routed_experts':72,'n_shared_experts':2,'num_experts_per_tok':6,"
                  "'first_k_dense_replace':1,'n_group':1,'topk_group':1,'topk_method':'noaux_tc',"
                  "'scoring_func':'sigmoid','norm_topk_prob':true,'routed_scaling_factor':2.0}",
                  NULL);
    assert_true(config.router->scoring == MOE_SCORE_SIGMOID && config.router->scaling == 2);
    assert_int_equal(config.router->flags, MOE_ROUTER_NORMALIZE | MOE_ROUTER_CHOICE_BIAS);
    assert_int_equal(config.shared->intermediate_size, 3072);
    assert_int_equal(moe_checkpoint_get_info(model_open("."))->num_moe_layers, 29);
}

static void deepseek_v4_and_v41_as_the_engines_write_them(void **state)
{
    (void)state;
    moe_layer_config config = config_of("'model_type':'deepseek_ref','hidden_size':4096", FP8_BLOCK);
    assert_true(config.router->scaling == 1.5F && config.router->vocab_size && config.activation.limit == 10);
    assert_int_equal(config.formats->up.element, MOE_FP8_E4M3);
    assert_true(config_of("'model_type':'deepseek_ref','hidden_size':7168", NULL).router->scaling == 2.5F);
    assert_true(config_of(LARGE ",'model_type':'deepseek_ref','routed_scaling_factor':2", NULL).router->scaling == 2);
    config_write("'model_type':'deepseek_ref','hidden_size':64", NULL);
    assert_fails(".", MOE_ERROR_FORMAT, "routed_scaling_factor is missing");

    config = config_of(LARGE ",'model_type':'deepseek_v41','swiglu_limit':10,'vision_n_layers':32", NULL);
    assert_true(config.router->first_image_token == 129264 && config.router->num_image_tokens == 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(which_layers_have_experts),
        scratch_test(routers_and_widths),
        scratch_test(groups_rank_by_the_familys_rule),
        scratch_test(activations_and_latents),
        scratch_test(absent_and_null_fields),
        scratch_test(the_tensors_choose_between_two_readings),
        scratch_test(hunyuan_has_sizes_by_layer),
        scratch_test(inkling_and_longcat_as_published),
        scratch_test(the_full_size_deepseek_vl2_has_the_router_of_v3),
        scratch_test(deepseek_v4_and_v41_as_the_engines_write_them),
        scratch_test(a_text_config_may_hold_the_quantization),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
