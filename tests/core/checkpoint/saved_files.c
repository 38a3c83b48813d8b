/* Files as people have them give the same result as clean ones. */
#include "model.h"

#include <sys/stat.h>
#include <unistd.h>

static void assert_is_the_tiny_model(const char *path)
{
    const loaded_layer layer = layer_load(path);
    assert_true(layer.config.hidden_size == 64 && layer.config.num_experts == 2);
    const moe_matrix down = matrix_of(&layer, MOE_ROLE_DOWN, 1);
    assert_int_equal(*(const uint8_t *)down.codes.data, 0x3c);
}

static void tiny_model_write(const char *config_path, const char *weights_path)
{
    json_write(config_path, "{" TINY "}");
    plain_layer_add();
    tensors_write(weights_path);
}

static void spellings_of_a_config(void **state)
{
    (void)state;
    static const char *const cases[] = {
        "{" TINY ",'quantization_config':{" INT4_G32 "}}",
        "\xef\xbb\xbf{" TINY ",'quantization_config':{" INT4_G32 "}}",
        "\r\n{\r\n\t" TINY ",\r\n'quantization_config' : {" INT4_G32 "}\r\n}\r\n\r\n",
        "{" TINY ",'limit':[0.0,Infinity,-Infinity,NaN],'n':'\xc3\xa9','quantization_config':{" INT4_G32 "}}",
        "{" TINY ",'hidden_size':64.0,'num_experts':2e0,'quantization_config':{" COMPRESSED(
            "pack-quantized", "'num_bits':4.0,'group_size':32.0") "}}",
        "{" TINY ",'text_config':null,'mlp_only_layers':null,'hidden_act':null,'norm_topk_prob':null,'quantization_"
        "config':{" INT4_G32 ",'ignore':null}}",
        "{" TINY ",'model_type':'Qwen3_MoE','dtype':'BFloat16','hidden_act':'SiLU','quantization_config':{" COMPRESSED(
            "Pack-Quantized",
            "'type':'INT','num_bits':4,'strategy':'Group','group_size':32") ",'quant_method':'Compressed-Tensors'}}",
    };
    moe_format expected;
    assert_int_equal(moe_format_from_name("int4-g32", &expected, NULL), MOE_OK);
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        json_write("config.json", "%s", cases[i]);
        moe_checkpoint *checkpoint = model_open(".");
        const moe_layer_config config = layer_config(checkpoint, 1);
        assert_string_equal(moe_checkpoint_get_info(checkpoint)->model_type, "qwen3_moe");
        assert_true(config.hidden_size == 64 && config.num_experts == 2 && config.activation.function == MOE_SILU);
        assert_memory_equal(&config.formats->down, &expected, sizeof expected);
    }
}

#define FOLDER "my mod\xc3\xa8les [v1]*"

static void spellings_of_a_path(void **state)
{
    (void)state;
    assert_int_equal(mkdir(FOLDER, 0700), 0);
    tiny_model_write(FOLDER "/config.json", FOLDER "/model.safetensors");
    assert_is_the_tiny_model(FOLDER);
    assert_is_the_tiny_model(FOLDER "//");
    assert_is_the_tiny_model(FOLDER "/config.json");
    assert_fails(FOLDER "/model.safetensors", MOE_ERROR_IO, "not a model's folder or its config.json");
}

static void a_read_only_folder(void **state)
{
    (void)state;
    tiny_model_write("config.json", "model.safetensors");
    assert_true(chmod("config.json", 0444) == 0 && chmod("model.safetensors", 0444) == 0 && chmod(".", 0555) == 0);
    obey_file_modes(true);
    assert_null(fopen("new", "w"));
    assert_null(fopen("model.safetensors", "r+"));
    assert_is_the_tiny_model(".");
    obey_file_modes(false);
    assert_int_equal(chmod(".", 0700), 0);
}

static void an_infinite_clamp_is_none(void **state)
{
    (void)state;
#define CLAMPED LARGE ",'model_type':'hy_v4','swiglu_limit':"
    assert_true(config_of(CLAMPED "Infinity", NULL).activation.limit == 0);
    assert_true(config_of(CLAMPED "{'__float__':'Infinity'}", NULL).activation.limit == 0);
    assert_true(config_of(CLAMPED "10", NULL).activation.limit == 10);
}

/* All that the format's description allows, and that the usual writers do not produce. */
static void every_kind_of_tensor_may_lie_beside_the_weights(void **state)
{
    (void)state;
    plain_layer_add();
    tensor_add("odd", "U8", "3", 0);
    tensor_add("empty", "F32", "0,7", 0);
    tensor_add("scalar", "F64", "", 0);
    tensor_add("many axes", "I16", "2,1,1,1,1,1,1,1,1,3", 0);
    tensor_add("caf\xc3\xa9 \\ud83d\\ude00", "Q16_FUTURE", "5", 0);
    tensors_write("model.safetensors");
    config_write(TINY, NULL);
    assert_is_the_tiny_model(".");

    header_write("out of order",
                 "{'b':{'data_offsets':[3,7],'shape':[1,1],'dtype':'F32'},\n"
                 "'a':{'dtype':'F4','shape':[6],'data_offsets':[0,3]}}   ",
                 7);
    moe_tensor_file *file = NULL;
    moe_tensor tensor = {.struct_size = sizeof tensor};
    assert_int_equal(moe_tensor_file_open("out of order", &file, NULL), MOE_OK);
    assert_int_equal(moe_tensor_file_get(file, "b", &tensor, NULL), MOE_OK);
    moe_tensor_file_close(file);
}

#define ENTRY "models--org--name"
#define SNAPSHOT ENTRY "/snapshots/0123abc"

static void a_cache_entry_of_links(void **state)
{
    (void)state;
    static const char *const folders[] = {ENTRY, ENTRY "/blobs", ENTRY "/refs", ENTRY "/snapshots", SNAPSHOT};
    for (size_t i = 0; i < MOE_COUNT_OF(folders); i++)
        assert_int_equal(mkdir(folders[i], 0700), 0);
    tiny_model_write(ENTRY "/blobs/aa", ENTRY "/blobs/bb");
    assert_int_equal(symlink("../../blobs/aa", SNAPSHOT "/config.json"), 0);
    assert_int_equal(symlink("../../blobs/bb", SNAPSHOT "/model.safetensors"), 0);
    assert_is_the_tiny_model(SNAPSHOT);
    assert_is_the_tiny_model(SNAPSHOT "/config.json");
    assert_is_the_tiny_model(ENTRY);

    assert_int_equal(mkdir(ENTRY "/snapshots/0000old", 0700), 0);
    assert_fails(ENTRY, MOE_ERROR_IO, "2 snapshots");
    json_write(ENTRY "/refs/main", "0123abc\n");
    assert_is_the_tiny_model(ENTRY "/");

    assert_int_equal(remove(ENTRY "/blobs/bb"), 0);
    assert_fails(ENTRY, MOE_ERROR_IO, "0123abc/model.safetensors", "No such file");
}

static void a_name_on_the_hub(void **state)
{
    (void)state;
    static const char *const folders[] = {"hub", "hub/" ENTRY, "hub/" ENTRY "/snapshots", "hub/" SNAPSHOT};
    for (size_t i = 0; i < MOE_COUNT_OF(folders); i++)
        assert_int_equal(mkdir(folders[i], 0700), 0);
    tiny_model_write("hub/" SNAPSHOT "/config.json", "hub/" SNAPSHOT "/model.safetensors");
    assert_true(unsetenv("HF_HUB_CACHE") == 0 && unsetenv("HUGGINGFACE_HUB_CACHE") == 0);
    assert_int_equal(setenv("HF_HOME", ".", 1), 0);
    assert_is_the_tiny_model("org/name");
    assert_fails("org/other", MOE_ERROR_IO, "org/other: No such file", "hub/models--org--other");
    assert_int_equal(setenv("HF_HUB_CACHE", "elsewhere", 1), 0);
    assert_fails("org/name", MOE_ERROR_IO, "elsewhere/" ENTRY);

    /* A folder of that name comes first. */
    assert_true(setenv("HF_HUB_CACHE", "hub", 1) == 0 && mkdir("org", 0700) == 0 && mkdir("org/name", 0700) == 0);
    assert_fails("org/name", MOE_ERROR_IO, "org/name/config.json");
}

static void weights_under_another_name(void **state)
{
    (void)state;
    tiny_model_write("config.json", "gptq_model-4bit-128g.safetensors");
    assert_is_the_tiny_model(".");
    router_add();
    tensors_write("copy.safetensors");
    assert_fails(".", MOE_ERROR_FORMAT, "gate.weight", "is also in");
}

static void a_layer_needs_only_its_own_shards(void **state)
{
    (void)state;
    tiny_model_write("config.json", "first.safetensors");
    text_buffer map;
    text_open(&map);
    for (int i = 0; i < 12; i++) {
        static const char *const projections[] = {"gate", "up", "down"};
        const char *shard = i < 6 ? "first.safetensors" : "second.safetensors";
        if (i % 6 == 0)
            fprintf(map.stream, "'model.layers.%d.mlp.gate.weight':'%s',", i / 6, shard);
        fprintf(map.stream, "'model.layers.%d.mlp.experts.%d.%s_proj.weight':'%s',", i / 6, i / 3 % 2,
                projections[i % 3], shard);
    }
    fclose(map.stream);
    json_write("model.safetensors.index.json", "\xef\xbb\xbf{'weight_map':{%s'lm_head.weight':'third'}}", map.text);
    free(map.text);
    assert_is_the_tiny_model(".");

    /* A failure on one layer does not spoil the checkpoint for another. */
    moe_checkpoint *checkpoint = model_open(".");
    loaded_layer layer = {{.struct_size = sizeof layer.config}, {.struct_size = sizeof layer.weights}};
    moe_error error;
    assert_int_equal(moe_checkpoint_load(checkpoint, 1, &layer.config, &layer.weights, &error), MOE_ERROR_IO);
    assert_contains(error.message, "second.safetensors");
    assert_int_equal(moe_checkpoint_load(checkpoint, 0, &layer.config, &layer.weights, &error), MOE_OK);
}

static void weights_are_mapped_and_not_copied(void **state)
{
    (void)state;
    tiny_model_write("config.json", "model.safetensors");
    const loaded_layer layer = layer_load(".");
    const uintptr_t address = (uintptr_t)matrix_of(&layer, MOE_ROLE_UP, 0).codes.data;
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    char line[4096] = "";
    for (char *rest = line; fgets(line, sizeof line, maps);)
        if (strtoul(line, &rest, 16) <= address && address < strtoul(rest + 1, NULL, 16))
            break;
    fclose(maps);
    assert_contains(line, "model.safetensors");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(spellings_of_a_config),
        scratch_test(spellings_of_a_path),
        scratch_test(a_read_only_folder),
        scratch_test(an_infinite_clamp_is_none),
        scratch_test(every_kind_of_tensor_may_lie_beside_the_weights),
        scratch_test(a_cache_entry_of_links),
        scratch_test(a_name_on_the_hub),
        scratch_test(weights_under_another_name),
        scratch_test(a_layer_needs_only_its_own_shards),
        scratch_test(weights_are_mapped_and_not_copied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
