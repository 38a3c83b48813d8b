/* Wrong files give an error that names the file, the field and the cause. */
#include "model.h"

#include <sys/stat.h>
#include <unistd.h>

static void wrong_fields(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {TINY ",'hidden_size':null", NULL, "hidden_size is missing"},
        {TINY ",'hidden_size':64.5", NULL, "hidden_size is 64.5"},
        {TINY ",'hidden_size':-64", NULL, "hidden_size is -64"},
        {TINY ",'hidden_size':4294967360", NULL, "hidden_size is 4294967360"},
        {TINY ",'hidden_size':'wide'", NULL, "hidden_size is \"wide\""},
        {TINY ",'hidden_size':NaN", NULL, "hidden_size is NaN"},
        {TINY ",'hidden_size':{'a':[true,null,-Infinity],'b':1}", NULL, "is {\"a\":[true,null,-Infinity],\"b\":1}: it"},
        {TINY ",'num_experts_per_tok':3", NULL, "only 2 experts"},
        {TINY ",'norm_topk_prob':'false'", NULL, "norm_topk_prob"},
        {TINY ",'decoder_sparse_step':0", NULL, "decoder_sparse_step is 0"},
        {TINY ",'model_type':null", NULL, "model_type is missing"},
        {LARGE ",'n_group':7", NULL, "n_group is 7"},
        {LARGE ",'n_group':128,'topk_group':2", NULL, "topk_group is 2"},
        {LARGE ",'routed_scaling_factor':Infinity", NULL, "routed_scaling_factor is Infinity"},
        {LARGE ",'model_type':'deepseek_v32','mlp_layer_types':['sparse']", NULL, "mlp_layer_types[1] is missing"},
        {TINY ",'moe_topk':2", NULL, "moe_topk is 2: transformers goes by num_experts_per_tok, which is 1"},
        {TINY ",'model_type':'ernie4_5_moe','moe_k':2", NULL, "moe_k is 2: num_experts_per_tok is 1, and no tensor"},
        {TINY ",'model_type':'kimi_linear','norm_topk_prob':true,'moe_renormalize':false", NULL, "no tensor can tell"},
        {TINY, "'bits':4", "quant_method is missing"},
        {TINY, GPTQ ",'group_size':0", "group_size is 0"},
        {TINY, COMPRESSED("pack-quantized", "'strategy':'group','group_size':null"), "group_size is missing"},
        {TINY, FP8_BLOCK ",'weight_block_size':[128]", "weight_block_size is [128]"},
        {TINY, INT4_G32 ",'ignore':['lm_head','re:(']", "ignore[1]"},
        {TINY, INT4_G32 ",'ignore':[7]", "ignore[0] is 7"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        config_write(cases[i][0], cases[i][1]);
        assert_fails(".", MOE_ERROR_FORMAT, "config.json: ", cases[i][2]);
    }
}

static void a_config_that_is_not_one(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "empty"},
        {"{" TINY, "truncated"},
        {"{\n\n'a' 1}", "line 3"},
        {"[1]", "one JSON object"},
        {"{" TINY "}{}", "nothing else"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
    };
    assert_fails("nowhere", MOE_ERROR_IO, "nowhere", "No such file");
    assert_fails(".", MOE_ERROR_IO, "config.json", "No such file");
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        json_write("config.json", "%s", cases[i][0]);
        assert_fails(".", MOE_ERROR_FORMAT, "config.json: ", cases[i][1]);
    }
    file_write("config.json", "\xff\xfe{\0}\0", 6);
    assert_fails(".", MOE_ERROR_FORMAT, "config.json: ", "UTF-16");
    assert_true(remove("config.json") == 0 && mkfifo("config.json", 0600) == 0);
    assert_fails(".", MOE_ERROR_IO, "config.json: ", "not a regular file");
}

static void two_files_that_disagree_on_zero_points(void **state)
{
    (void)state;
    config_write(TINY, GPTQ ",'sym':false,'checkpoint_format':'gptq'");
    json_write("quantize_config.json", "{'checkpoint_format':'gptq_v2'}");
    assert_fails(".", MOE_ERROR_FORMAT, "checkpoint_format is \"gptq\"", "quantize_config.json says \"gptq_v2\"");
}

static void names_stay_text(void **state)
{
    (void)state;
    config_write(TINY, GPTQ ",'dynamic':{'\\u001b(\\n':{}}");
    assert_fails(".", MOE_ERROR_FORMAT, "\\x1b(\\x0a");
}

static void a_dense_or_missing_layer(void **state)
{
    (void)state;
    config_write(LARGE, NULL);
    moe_checkpoint *checkpoint = model_open(".");
    moe_layer_config config = {.struct_size = sizeof config};
    moe_error error;
    assert_int_equal(moe_checkpoint_config(checkpoint, 2, &config, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "layer 2 is dense");
    assert_contains(error.message, "3, 4, 5, ..., 60");
    assert_int_equal(moe_checkpoint_config(checkpoint, 61, &config, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "num_hidden_layers is 61");

    config_write(TINY ",'mlp_only_layers':[1]", NULL);
    assert_int_equal(moe_checkpoint_config(model_open("."), 1, &config, &error), MOE_ERROR_ARGUMENT);
    assert_contains(error.message, "the only MoE layer is 0");
}

static void missing_and_wrong_tensors(void **state)
{
    (void)state;
    static const char *const cases[][4] = {
        {BLOCK "gate.weight", NULL, NULL, "is missing"},
        {BLOCK "experts.0.up_proj.weight", NULL, NULL, "is missing"},
        {BLOCK "experts.1.down_proj.weight", NULL, NULL, "is missing"},
        {BLOCK "gate.weight", "BF16", "3,64", "implies the shape [2, 64]"},
        {BLOCK "experts.1.down_proj.weight", "BF16", "32,64", "shape [32, 64]) disagrees with config.json"},
        {BLOCK "gate.weight", "BF16", "2,64,1,1,1,1,1,1,3", "past the limit of 8 dimensions"},
        {BLOCK "experts.1.down_proj.weight", "F8_E4M3", "64,32", "is quantized, but"},
    };
    config_write(TINY, NULL);
    assert_fails(".", MOE_ERROR_IO, "model.safetensors", "weights are missing");
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        plain_layer_add();
        tensor_add(cases[i][0], cases[i][1], cases[i][2], 0);
        tensors_write("model.safetensors");
        assert_fails(".", MOE_ERROR_FORMAT, "model.safetensors: ", cases[i][0], cases[i][3]);
    }
}

static void quantized_tensors_that_disagree_with_the_config(void **state)
{
    (void)state;
    static const char *const cases[][4] = {
        {BLOCK "experts.1.up_proj.weight_scale", NULL, NULL, "is missing"},
        {BLOCK "experts.1.up_proj.weight_scale", "BF16", "32,1", "implies the shape [32, 2]"},
        {BLOCK "experts.1.up_proj.weight_scale", "U8", "32,2", "wrong dtype"},
        {BLOCK "experts.1.up_proj.weight_packed", "I32", "32,16", "implies the shape [32, 8]"},
        {BLOCK "experts.1.up_proj.weight_packed", "U8", "32,8", "wrong dtype"},
        {BLOCK "experts.1.up_proj.weight_shape", "I64", "2", "gives the shape [0, 0]"},
    };
    config_write(TINY, INT4_G32);
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        router_add();
        experts_add("weight_packed", "I32", "32,8", "64,4", 0);
        experts_add("weight_scale", "BF16", "32,2", "64,1", 0);
        tensor_add(cases[i][0], cases[i][1], cases[i][2], 0);
        tensors_write("model.safetensors");
        assert_fails(".", MOE_ERROR_FORMAT, cases[i][0], cases[i][3]);
    }
}

static void a_file_cut_anywhere(void **state)
{
    (void)state;
    config_write(TINY, NULL);
    plain_layer_add();
    tensors_write("model.safetensors");
    struct stat facts;
    assert_int_equal(stat("model.safetensors", &facts), 0);
    for (off_t bytes = facts.st_size - 1; bytes >= 0; bytes -= bytes < 20 ? 1 : bytes / 8) {
        assert_int_equal(truncate("model.safetensors", bytes), 0);
        assert_fails(".", MOE_ERROR_FORMAT, "model.safetensors: ", "truncated");
    }
    json_write("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
    assert_fails(".", MOE_ERROR_FORMAT, "model.safetensors: ", "Git LFS pointer");
    json_write("model.safetensors", "<html>Access denied</html>");
    assert_fails(".", MOE_ERROR_FORMAT, "model.safetensors: ", "not a safetensors file");
}

#define ENTRY(name, shape, offsets) "'" name "':{'dtype':'U8','shape':[" shape "],'data_offsets':[" offsets "]}"

static void hostile_headers(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"{" ENTRY("t", "4", "0,8") "}", "need 4 bytes"},
        {"{" ENTRY("t", "4", "8,4") "}", "a beginning and an end"},
        {"{" ENTRY("t", "4", "-4,0") "}", "t.data_offsets[0] is -4"},
        {"{" ENTRY("t", "4", "18446744073709551612,0") "}", "t.data_offsets[0]"},
        {"{" ENTRY("t", "4", "0") "}", "t.data_offsets[1] is missing"},
        {"{" ENTRY("t", "4294967296,4294967296", "0,0") "}", "overflows"},
        {"{" ENTRY("t", "4", "4,8") "}", "follows 4 bytes that belong to no tensor"},
        {"{" ENTRY("t", "7", "0,7") "}", "its last 1 bytes belong to no tensor"},
        {"{" ENTRY("t\\u0000u", "8", "0,8") "}", "a NUL after \"t\""},
        {"{" ENTRY("t", "4", "0,4") "," ENTRY("u", "4", "2,6") "}", "overlaps t"},
        {"{" ENTRY("t", "4", "0,4") "," ENTRY("t", "4", "4,8") "}", "appears twice"},
        {"{'t':null}", "t.shape is missing"},
        {"{'t':[]}", "must be an object"},
        {"{7:{}}", "not a JSON object"},
        {"{" ENTRY("t", "4", "0,4") "} x", "not a JSON object"},
        {"{" ENTRY("t", "4", "0,4") ",}", "invalid JSON"},
    };
    config_write(TINY, NULL);
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        header_write("model.safetensors", cases[i][0], 8);
        assert_fails(".", MOE_ERROR_FORMAT, "model.safetensors: ", cases[i][1]);
    }
}

static void index_write(const char *shard)
{
    json_write("model/model.safetensors.index.json", "{'weight_map':{'" BLOCK "gate.weight':'%s'}}", shard);
}

static void an_index_that_misleads(void **state)
{
    (void)state;
    assert_int_equal(mkdir("model", 0700), 0);
    json_write("model/config.json", "{" TINY "}");
    plain_layer_add();
    tensors_write("outside.safetensors");
    char *absolute = realpath("outside.safetensors", NULL);
    const char *const escapes[] = {"../outside.safetensors", "./../outside.safetensors", absolute};
    for (size_t i = 0; i < MOE_COUNT_OF(escapes); i++) {
        index_write(escapes[i]);
        assert_fails("model", MOE_ERROR_FORMAT, "model.safetensors.index.json: ", escapes[i], "outside the model's");
    }
    free(absolute);

    index_write("part..1.safetensors");
    assert_fails("model", MOE_ERROR_IO, "part..1.safetensors: this shard is missing");
    tensors_write("model/part..1.safetensors");
    assert_fails("model", MOE_ERROR_FORMAT, "part..1.safetensors: tensor " BLOCK "gate.weight is missing");
    router_add();
    tensors_write("model/part..1.safetensors");
    assert_fails("model", MOE_ERROR_FORMAT, "index.json: tensor " BLOCK "experts.0.gate_proj.weight is missing");
    json_write("model/model.safetensors.index.json", "{'weight_map':[]}");
    /* What `moe run` would stumble on, `moe inspect` sees too. */
    moe_checkpoint *checkpoint = NULL;
    assert_int_equal(moe_checkpoint_open("model", &checkpoint, NULL), MOE_ERROR_FORMAT);
    assert_fails("model", MOE_ERROR_FORMAT, "index.json: weight_map is []");
    json_write("model/model.safetensors.index.json", "version https://git-lfs.github.com/spec/v1\n");
    assert_int_equal(layer_config(model_open("model"), 0).num_experts, 2);
    assert_fails("model", MOE_ERROR_IO, "index.json: is a Git LFS pointer");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(wrong_fields),
        scratch_test(a_config_that_is_not_one),
        scratch_test(two_files_that_disagree_on_zero_points),
        scratch_test(names_stay_text),
        scratch_test(a_dense_or_missing_layer),
        scratch_test(missing_and_wrong_tensors),
        scratch_test(quantized_tensors_that_disagree_with_the_config),
        scratch_test(a_file_cut_anywhere),
        scratch_test(hostile_headers),
        scratch_test(an_index_that_misleads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
