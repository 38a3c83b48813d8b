/* Bad input gives status 1 and a message with the file, the field and the cause, and changes no file. */
#include "command.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define assert_refused(options, ...) assert_refused_with(options, (const char *[]){__VA_ARGS__, NULL})

static void assert_refused_with(const char *options, const char *const *parts)
{
    file_write("out", "earlier", 7);
    size_t files = folder_count(".");
    const process *ended = moe(1, "run model --input in --output out --json %s", options);
    for (; *parts; parts++)
        assert_contains(ended->err, *parts);
    assert_string_equal(ended->out, "");
    char *output = file_read("out", NULL);
    assert_string_equal(output, "earlier");
    free(output);
    assert_int_equal(folder_count("."), files);
}

static void a_missing_model(void **state)
{
    (void)state;
    assert_contains(moe(1, "inspect nowhere")->err, "nowhere");
    copy_model();
    assert_int_equal(unlink("model/config.json"), 0);
    assert_refused("", "config.json");
}

static void a_broken_config(void **state)
{
    (void)state;
    copy_model();
    file_replace("model/config.json", "\"hidden_size\": 256", "\"hidden_size\": \"wide\"");
    assert_refused("", "config.json", "hidden_size");
    assert_int_equal(truncate("model/config.json", 100), 0);
    assert_refused("", "config.json", "JSON");
}

static void a_missing_shard(void **state)
{
    (void)state;
    use_fixture("qwen3-moe-sharded");
    copy_model();
    assert_int_equal(unlink("model/model-00002-of-00003.safetensors"), 0);
    assert_refused("", "model-00002-of-00003.safetensors", "shard is missing");
}

static void a_missing_tensor(void **state)
{
    (void)state;
    copy_model();
    file_replace("model/model.safetensors", "experts.2.up_proj.weight_scale", "experts.2.up_proj.weight_SCALE");
    assert_refused("", "model.safetensors", "model.layers.0.mlp.experts.2.up_proj.weight_scale");
}

static void a_truncated_file(void **state)
{
    (void)state;
    copy_model();
    assert_int_equal(truncate("model/model.safetensors", 100000), 0);
    assert_refused("", "model.safetensors", "truncated");
    assert_int_equal(truncate("model/model.safetensors", 50), 0);
    assert_refused("", "model.safetensors", "truncated");
}

static void a_git_lfs_pointer(void **state)
{
    (void)state;
    static const char pointer[] = "version https://git-lfs.github.com/spec/v1\n"
                                  "oid sha256:0000000000000000000000000000000000000000000000000000000000000000\n"
                                  "size 210000\n";
    copy_model();
    file_write("model/model.safetensors", pointer, strlen(pointer));
    assert_refused("", "model.safetensors", "Git LFS pointer");
}

static void a_shape_that_disagrees(void **state)
{
    (void)state;
    copy_model();
    file_replace("model/config.json", "\"moe_intermediate_size\": 128", "\"moe_intermediate_size\": 384");
    assert_refused("", "model.safetensors", "model.layers.0.mlp.experts.0.", "128", "384");
}

static void a_dense_model(void **state)
{
    (void)state;
    static const char config[] = "{\"model_type\": \"llama\", \"hidden_size\": 64, \"intermediate_size\": 128, "
                                 "\"num_hidden_layers\": 2}";
    copy_model();
    file_write("model/config.json", config, strlen(config));
    assert_refused("", "config.json", "llama", "dense");
}

static void a_dense_or_missing_layer(void **state)
{
    (void)state;
    use_fixture("deepseek-v3");
    assert_refused("--layer 0", "config.json", "layer 0", "dense");
    assert_refused("--layer 77", "config.json", "77");
}

static void an_unknown_backend(void **state)
{
    (void)state;
    assert_refused("--backend ../cpu.so", "../cpu.so", "reference");
    setenv("MOE_BACKEND", "warp_drive", 1);
    assert_refused("", "MOE_BACKEND", "warp_drive", "reference");
}

/* It is an error to ask for it, and otherwise it is only listed. */
static void assert_not_a_plugin(const char *folder, const char *name, const char *cause)
{
    char text[64];
    setenv("MOE_PLUGIN_PATH", folder, 1);
    json_object *backend = find_item(moe_json(0, "backends"), "backends", "name", name);
    assert_false(flag_of(backend, "available"));
    assert_contains(text_of(backend, "reason"), cause);
    moe(0, "run model --input in --output out");
    setenv("MOE_BACKEND", name, 1);
    snprintf(text, sizeof text, "%s.so", name);
    assert_refused("", text, cause);
    unsetenv("MOE_BACKEND");
}

static void a_library_that_is_no_plugin(void **state)
{
    (void)state;
    assert_not_a_plugin(PLUGIN_FOLDER("stranger"), "stranger", "moe_plugin_v1");
    assert_int_equal(mkdir("plugins", 0700), 0);
    file_copy("model/config.json", "plugins/text.so");
    char *folder = realpath("plugins", NULL);
    assert_not_a_plugin(folder, "text", "ELF");
    free(folder);
}

static void a_wrong_input_file(void **state)
{
    (void)state;
    assert_refused("--input absent", "absent", "No such file");
    assert_refused("--input model/model.safetensors", "model.safetensors", "hidden_states");
    assert_refused("--input model/config.json", "config.json");
    file_copy(FIXTURE("deepseek-v3/io.safetensors"), "narrow");
    assert_refused("--input narrow", "narrow: hidden_states has 40 columns, but the model's hidden size is 256");
}

static void an_output_that_cannot_be_written(void **state)
{
    (void)state;
    assert_refused("--output absent/out", "absent/out", "No such file");
    assert_int_equal(mkdir("folder", 0700), 0);
    assert_refused("--output folder", "folder", "not a regular file");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(a_missing_model),
        command_test(a_broken_config),
        command_test(a_missing_shard),
        command_test(a_missing_tensor),
        command_test(a_truncated_file),
        command_test(a_git_lfs_pointer),
        command_test(a_shape_that_disagrees),
        command_test(a_dense_model),
        command_test(a_dense_or_missing_layer),
        command_test(an_unknown_backend),
        command_test(a_library_that_is_no_plugin),
        command_test(a_wrong_input_file),
        command_test(an_output_that_cannot_be_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
