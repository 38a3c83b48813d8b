/* A host chooses the weights and the config. */
#include "model.h"

#include <unistd.h>

#define TINY_TEXT(more)                                                                                                \
    "{\"model_type\":\"qwen3_moe\",\"num_hidden_layers\":2,\"hidden_size\":64,\"moe_intermediate_size\":32,"           \
    "\"num_experts\":2," more "}"

static void weights_write(const char *path, int fill)
{
    router_add();
    experts_add("weight", "BF16", "32,64", "64,32", fill);
    tensors_write(path);
}

static void index_write(const char *path, const char *shard)
{
    static const char *const projections[] = {"gate", "up", "down"};
    text_buffer map;
    text_open(&map);
    for (int i = 0; i < 6; i++)
        fprintf(map.stream, ",'" BLOCK "experts.%d.%s_proj.weight':'%s'", i / 3, projections[i % 3], shard);
    fclose(map.stream);
    json_write(path, "{'weight_map':{'" BLOCK "gate.weight':'%s'%s}}", shard, map.text);
    free(map.text);
}

/* The byte that the experts are filled with, or -1 and an error. */
static int fill_of(const char *variant, moe_error *error)
{
    const moe_checkpoint_options options = MOE_INIT(moe_checkpoint_options, .variant = variant);
    moe_checkpoint *checkpoint = NULL;
    loaded_layer layer;
    int fill = -1;
    if (moe_checkpoint_open_with(".", &options, &checkpoint, error) == MOE_OK &&
        try_load(checkpoint, &layer, error) == MOE_OK)
        fill = *(const uint8_t *)matrix_of(&layer, MOE_ROLE_DOWN, 1).codes.data;
    moe_checkpoint_close(checkpoint);
    return fill;
}

static void a_variant_takes_its_own_files_or_none(void **state)
{
    (void)state;
    moe_error error;
    config_write(TINY, NULL);
    weights_write("model.safetensors", 1);
    weights_write("model.v2.safetensors", 2);
    weights_write("model.v3-00001-of-00001.safetensors", 3);
    index_write("model.safetensors.index.v3.json", "model.v3-00001-of-00001.safetensors");
    assert_int_equal(fill_of(NULL, &error), 1);
    assert_int_equal(fill_of("v2", &error), 2);
    assert_int_equal(fill_of("v3", &error), 3);
    assert_int_equal(fill_of("v4", &error), -1);
    assert_contains(error.message, "there is no model.v4.safetensors or model.safetensors.index.v4.json");
    assert_int_equal(fill_of("../v2", &error), -1);
    assert_contains(error.message, "the variant is \"../v2\"");
}

static void a_config_may_name_its_weights(void **state)
{
    (void)state;
    moe_error error;
    weights_write("model.safetensors", 1);
    weights_write("tuned.safetensors", 2);
    config_write(TINY ",'transformers_weights':'tuned.safetensors'", NULL);
    assert_int_equal(fill_of(NULL, &error), 2);
    index_write("tuned.safetensors.index.json", "tuned.safetensors");
    config_write(TINY ",'transformers_weights':'tuned.safetensors.index.json'", NULL);
    assert_int_equal(fill_of(NULL, &error), 2);
    config_write(TINY ",'transformers_weights':'../tuned.safetensors'", NULL);
    assert_fails(".", MOE_ERROR_FORMAT, "transformers_weights", "inside the model's folder");
}

static void a_text_stands_in_for_the_config(void **state)
{
    (void)state;
    moe_error error;
    config_write(TINY, NULL);
    weights_write("model.safetensors", 1);
    moe_checkpoint *checkpoint = NULL;
    moe_checkpoint_options options = MOE_INIT(moe_checkpoint_options, .config = TINY_TEXT("\"num_experts_per_tok\":2"));
    for (int has_file = 1; has_file >= 0; has_file--) {
        loaded_layer layer;
        assert_int_equal(access("config.json", F_OK) == 0, has_file);
        assert_int_equal(moe_checkpoint_open_with(".", &options, &checkpoint, &error), MOE_OK);
        assert_int_equal(try_load(checkpoint, &layer, &error), MOE_OK);
        assert_int_equal(layer.config.top_k, 2);
        moe_checkpoint_close(checkpoint);
        (void)remove("config.json");
    }
    options.config = TINY_TEXT("oops");
    assert_int_equal(moe_checkpoint_open_with(".", &options, &checkpoint, &error), MOE_ERROR_FORMAT);
    assert_contains(error.message, "the config given for");
    assert_null(checkpoint);
    options.reserved = 1;
    assert_int_not_equal(moe_checkpoint_open_with(".", &options, &checkpoint, &error), MOE_OK);
    assert_contains(error.message, "reserved");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_variant_takes_its_own_files_or_none),
        scratch_test(a_config_may_name_its_weights),
        scratch_test(a_text_stands_in_for_the_config),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
