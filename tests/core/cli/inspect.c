/* moe inspect. */
#include "command.h"

#include <unistd.h>

static void it_needs_only_json(void **state)
{
    (void)state;
    copy_model();
    assert_int_equal(unlink("model/model.safetensors"), 0);
    json_object *answer = moe_json(0, "inspect model");
    assert_int_equal(number_of(answer, "num_experts"), 4);
    assert_int_equal(number_of(answer, "top_k"), 2);
    assert_int_equal(number_of(answer, "hidden_size"), 256);
    assert_int_equal(number_of(answer, "intermediate_size"), 128);
    assert_int_equal(number_of(answer, "group_size"), 128);
    assert_string_equal(text_of(answer, "weight_type"), "int4");
    assert_string_equal(text_of(answer, "shared_expert"), "none");
    assert_string_equal(json_object_to_json_string(member(answer, "moe_layers", json_type_array)), "[ 0 ]");
}

static void it_agrees_with_every_fixture(void **state)
{
    (void)state;
    json_object *manifest = json_object_from_file(MOE_SOURCE_DIR "/tests/fixtures/manifest.json");
    assert_true(manifest && json_object_object_length(manifest) > 20);
    json_object_object_foreach(manifest, name, facts)
    {
        use_fixture(name);
        json_object *answer = moe_json(0, "inspect model");
        static const char *const keys[] = {"weight_type", "group_size", "shared_expert", NULL};
        for (const char *const *key = keys; *key; key++) {
            if (!json_object_equal(json_object_object_get(answer, *key), json_object_object_get(facts, *key)))
                fail_msg("%s: %s is %s", name, *key, json_object_to_json_string(json_object_object_get(answer, *key)));
        }
    }
    json_object_put(manifest);
}

static void equal_layers_are_folded(void **state)
{
    (void)state;
    copy_model();
    file_replace("model/config.json", "\"num_hidden_layers\": 1", "\"num_hidden_layers\": 9");
    file_replace("model/config.json", "\"mlp_only_layers\": []", "\"mlp_only_layers\": [7]");
    file_replace("model/config.json", "\"lm_head\"", "\"re:model.layers.4\", \"re:.*gate$\"");
    const char *text = moe(0, "inspect model")->out;
    assert_contains(text, "MoE in 8 of 9 layers");
    assert_contains(text, "Layers 0-3, 5-6, 8\n");
    assert_contains(strstr(text, "Layer 4\n"), "format          bf16");
    assert_int_equal(length_of(moe_json(0, "inspect model"), "layer_groups"), 2);
}

static void it_counts_a_ranks_bytes(void **state)
{
    (void)state;
    const int expert = 3 * (256 * 128 / 2 + 256 * 2); /* 4-bit codes, and a bf16 scale for each 128 */
    const int router = 4 * 256 * 2;
    assert_int_equal(number_of(moe_json(0, "inspect model"), "rank_bytes"), 4 * expert + router);
    assert_int_equal(number_of(moe_json(0, "inspect model --ep 2"), "rank_bytes"), 2 * expert + router);
    assert_int_equal(number_of(moe_json(0, "inspect model --ep 3"), "rank_bytes"), 2 * expert + router);
    /* The split cuts the down projection's one group, so both ranks hold its scales. */
    assert_int_equal(number_of(moe_json(0, "inspect model --tp 2"), "rank_bytes"), 4 * (expert / 2 + 256) + router);
}

static void it_tells_the_shared_experts_fate(void **state)
{
    (void)state;
    use_fixture("ct-int4-kimi-k2.5");
    assert_contains(moe(0, "inspect model")->out, "bf16: runs apart, as its format differs");
    assert_contains(moe(0, "inspect model --quantize-shared")->out, "int4-g32: fused with the routed experts");
    use_fixture("ct-mixed");
    const char *text = moe(0, "inspect model")->out;
    assert_contains(text, "gate and up int4-g32; down int8-channel (2 experts)");
    assert_contains(text, "int4-g32 (1 expert)");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        command_test(it_needs_only_json),
        command_test(it_agrees_with_every_fixture),
        command_test(equal_layers_are_folded),
        command_test(it_counts_a_ranks_bytes),
        command_test(it_tells_the_shared_experts_fate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
