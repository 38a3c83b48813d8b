/* Tensors are found by their layer, expert and projection, and a text model inside any wrapper. */
#include "model.h"

/* In `pattern`, P stands for the projection and E for the expert. Each matrix is filled with `fill` + its place. */
static void layer_add(const char *block, const char *pattern, int fill)
{
    static const char *const projections[] = {"gate_proj", "up_proj", "down_proj"};
    char name[128];
    snprintf(name, sizeof name, "%sgate.weight", block);
    tensor_add(name, "BF16", "2,64", 0);
    for (int i = 0; i < 6; i++) {
        char *end = stpcpy(name, block);
        for (const char *letter = pattern; *letter; letter++) {
            if (*letter == 'P')
                end = stpcpy(end, projections[i % 3]);
            else
                *end++ = (char)(*letter == 'E' ? '0' + i / 3 : *letter);
        }
        *end = '\0';
        tensor_add(name, "BF16", i % 3 == MOE_ROLE_DOWN ? "64,32" : "32,64", fill + i);
    }
}

static void assert_filled_from(int fill)
{
    const loaded_layer layer = layer_load(".");
    for (uint32_t i = 0; i < 6; i++)
        assert_int_equal(*(const uint8_t *)matrix_of(&layer, (moe_role)(i % 3), i / 3).codes.data, fill + (int)i);
}

static void parts_in_any_order_and_among_others(void **state)
{
    (void)state;
    static const char *const patterns[] = {"experts.P.E.weight",        "experts.E.P.linear.weight",
                                           "experts.mlp.E.P.weight",    "local_experts.E.P.weight",
                                           "experts.expert_E.P.weight", "experts.P.experts.E.base_layer.weight"};
    config_write(TINY, NULL);
    for (size_t i = 0; i < MOE_COUNT_OF(patterns); i++) {
        layer_add(BLOCK, patterns[i], 1);
        tensors_write("model.safetensors");
        assert_filled_from(1);
    }
    layer_add(BLOCK, patterns[0], 1);
    tensor_add(BLOCK "experts.up_proj.1.weight", NULL, NULL, 0);
    tensors_write("model.safetensors");
    assert_fails(".", MOE_ERROR_FORMAT, BLOCK "experts.up_proj.1.weight is missing");
}

static void two_tensors_for_one_matrix(void **state)
{
    (void)state;
    static const char *const seconds[] = {BLOCK "experts.1.up_proj.lora_A.weight", BLOCK "experts.down_proj",
                                          BLOCK "gate.lora_A.weight"};
    config_write(TINY, NULL);
    for (size_t i = 0; i < MOE_COUNT_OF(seconds); i++) {
        plain_layer_add();
        tensor_add(seconds[i], "BF16", "2,64,32", 0);
        tensors_write("model.safetensors");
        assert_fails(".", MOE_ERROR_FORMAT, seconds[i], "could be the same matrix");
    }
}

static void a_text_model_inside_any_wrapper(void **state)
{
    (void)state;
    static const char *const wrappers[] = {
        "'model_type':'new_vl','text_config':{" TINY "}",
        "'model_type':'new_vl','llm_config':{" TINY "},'vision_config':{'model_type':'vit'}",
        "'model_type':'new_omni','talker_config':{" LARGE "},'thinker_config':{'text_config':{" TINY "}}",
        "'model_type':'new_ocr','reader':{'decoder':{" TINY "}}",
    };
    layer_add("a_talker.model.layers.0.mlp.", "experts.E.P.weight", 20);
    layer_add("brain.lm.layers.0.mlp.", "experts.E.P.weight", 1);
    layer_add("mtp.layers.0.mlp.", "experts.E.P.weight", 40);
    tensors_write("model.safetensors");
    for (size_t i = 0; i < MOE_COUNT_OF(wrappers); i++) {
        config_write(wrappers[i], NULL);
        assert_filled_from(1);
    }
    assert_string_equal(moe_checkpoint_get_info(model_open("."))->model_type, "new_ocr");

    /* A quantizer's rules have the wrapper's prefix. */
    config_write(wrappers[0], INT4_G32 ",'ignore':['brain.lm.layers.0.mlp.experts.1.up_proj']");
    const moe_layer_config config = layer_config(model_open("."), 0);
    assert_true(expert_format(&config, 0)->up.element == MOE_INT4 && expert_format(&config, 1)->up.element == MOE_BF16);

    layer_add("left.layers.0.mlp.", "experts.E.P.weight", 1);
    layer_add("right.layers.0.mlp.", "experts.E.P.weight", 1);
    tensors_write("model.safetensors");
    assert_fails(".", MOE_ERROR_FORMAT, "left.layers.0.mlp.gate.weight", "right.layers.0.mlp.gate.weight");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(parts_in_any_order_and_among_others),
        scratch_test(two_tensors_for_one_matrix),
        scratch_test(a_text_model_inside_any_wrapper),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
