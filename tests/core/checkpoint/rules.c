/* Targets, exclusions and overrides: which matrices get which format. */
#include "model.h"

#include <regex.h>

static char letter(const moe_format *format)
{
    static const char letters[] = {
        [MOE_BF16] = '-', [MOE_INT4] = '4', [MOE_INT8] = '8', [MOE_FP8_E4M3] = 'F', [MOE_FP4_E2M1] = 'f'};
    return letters[format->element];
}

/* `expected` has a letter for gate, up and down of expert 0, of expert 12 and of the shared expert, in layer 3. */
static void assert_layer(const char *members, const char *quantization, const char *expected)
{
    config_write(members, quantization);
    const moe_layer_config config = layer_config(model_open("."), 3);
    const moe_expert_format *experts[] = {expert_format(&config, 0), expert_format(&config, 12),
                                          &config.shared->format};
    char found[16];
    for (size_t i = 0; i < 3; i++)
        snprintf(found + 4 * i, 5, "%c%c%c%s", letter(&experts[i]->gate), letter(&experts[i]->up),
                 letter(&experts[i]->down), i < 2 ? " " : "");
    if (strcmp(found, expected) != 0)
        fail_msg("%s gave \"%s\", not \"%s\"", quantization, found, expected);
}

#define MLP "model.layers.3.mlp."
#define GROUP(name, bits, targets)                                                                                     \
    "'" name "':{'targets':[" targets "],'weights':{'num_bits':" #bits ",'group_size':32}}"
#define GROUPS(...) INT4_G32 ",'config_groups':{" __VA_ARGS__ "}"

static void compressed_tensors_goes_by_kind_and_not_by_file_order(void **state)
{
    (void)state;
    assert_layer(LARGE, INT4_G32 ",'ignore':['re:.*shared_experts.*','re:.*mlp.gate$']", "444 444 ---");
    assert_layer(LARGE, INT4_G32 ",'ignore':['re:shared_experts','" MLP "experts','" MLP "gate']", "444 444 444");
    assert_layer(LARGE, INT4_G32 ",'ignore':['" MLP "experts.12.up_proj']", "444 4-4 444");
    assert_layer(LARGE, GROUPS(GROUP("a", 4, "'Linear'") "," GROUP("b", 8, "'re:.*down_proj'")), "448 448 448");
    assert_layer(LARGE, GROUPS(GROUP("a", 4, "'re:model.*'") "," GROUP("b", 8, "'re:.*down_proj'")), "448 448 448");
    assert_layer(LARGE, GROUPS(GROUP("a", 4, "'re:.*'") "," GROUP("b", 8, "'" MLP "experts.0.up_proj'")),
                 "484 444 444");
    assert_layer(LARGE, GROUPS(GROUP("a", 8, "'" MLP "experts.0.up_proj'")) ",'ignore':['Linear']", "--- --- ---");
    assert_layer(LARGE, GROUPS(GROUP("a", 4, "'DeepseekV3Experts'")), "444 444 ---");
}

static void a_scheme_that_no_expert_uses_is_not_refused(void **state)
{
    (void)state;
    assert_layer(LARGE, GROUPS(GROUP("a", 4, "'Linear'") "," GROUP("b", 3, "'re:.*self_attn'")), "444 444 444");
}

static void gptq_takes_the_first_override_in_file_order(void **state)
{
    (void)state;
    assert_layer(LARGE, GPTQ ",'dynamic':{'-:.*shared':{},'+:.*down':{'bits':8}}", "448 448 ---");
    assert_layer(LARGE, GPTQ ",'dynamic':{'.*down':{'bits':8},'-:.*shared':{}}", "448 448 --8");
    assert_layer(LARGE, GPTQ ",'dynamic':{'-:shared':{},'-:.*layers.4.*':{}}", "444 444 444");
    assert_layer(LARGE, GPTQ ",'modules_in_block_to_quantize':[['mlp.experts.12.up_proj'],['mlp.experts.1']]",
                 "--- -4- ---");
}

static void awq_and_auto_round(void **state)
{
    (void)state;
    assert_layer(LARGE, AWQ ",'modules_to_not_convert':['gate','shared_expert']", "444 444 ---");
    assert_layer(LARGE, AUTO_ROUND ",'block_name_to_quantize':'model.layers.30,model.layers.4'", "--- --- ---");
    assert_layer(LARGE,
                 AUTO_ROUND ",'block_name_to_quantize':['model.layers'],'extra_config':{'shared':{'bits':16},'" MLP
                            "shared_experts.up_proj':{'bits':8}}",
                 "444 444 -8-");
}

static void fp8_matches_whole_components(void **state)
{
    (void)state;
    assert_layer(LARGE, FP8_BLOCK ",'modules_to_not_convert':['gate','" MLP "gate','model.layers.30']", "FFF FFF FFF");
    assert_layer(LARGE, FP8_BLOCK ",'ignored_layers':['mlp.shared_experts','experts.1']", "FFF FFF ---");
    assert_layer(LARGE, FP8_BLOCK ",'modules_to_not_convert':['model.layers.*.mlp.experts']", "--- --- FFF");
}

static void modelopt_has_globs_and_a_list_of_layers(void **state)
{
    (void)state;
    assert_layer(LARGE, NVFP4 ",'ignore':['model.layers.3.self_attn*','*.shared_experts*','model.layers.30*']",
                 "fff fff ---");
    assert_layer(LARGE, NVFP4 ",'ignore':['model.layers.3*']", "--- --- ---");
    assert_layer(LARGE, NVFP4 ",'ignore':['" MLP "experts.\\u0000marker']", "--- --- fff");
    assert_layer(LARGE,
                 NVFP4 ",'quant_algo':'MIXED_PRECISION','quantized_layers':{'" MLP
                       "experts':{'quant_algo':'NVFP4'},'" MLP "shared_experts.up_proj':{'quant_algo':'FP8'}}",
                 "fff fff -F-");
}

#define QWEN "'model_type':'qwen3_5_moe','text_config':{" LARGE ",'shared_expert_intermediate_size':2048}"
#define QUARK_FP8 "{'weight':{'dtype':'fp8_e4m3','qscheme':'per_tensor'}}"

static void only_the_shared_experts_own_exclusion_sets_it_apart(void **state)
{
    (void)state;
    assert_layer(
        QWEN,
        QUARK(QUARK_MXFP4_SPEC) ",'exclude':['*.shared_expert_gate','mtp.*','mtp.layers.3.mlp.shared_expert.up_proj']",
        "fff fff fff");
    assert_layer(QWEN, QUARK(QUARK_MXFP4_SPEC) ",'exclude':['*.shared_expert.*']", "fff fff ---");
    assert_layer(
        QWEN,
        QUARK(QUARK_MXFP4_SPEC) ",'exclude':['re:.*shared_expert.down'],'layer_quant_config':{'*shared*':" QUARK_FP8
                                "}",
        "fff fff FF-");
    /* The published name and the text model's own. */
    assert_layer(QWEN,
                 INT4_G32 ",'ignore':['model.language_model.layers.3.mlp.shared_expert.up_proj','" MLP
                          "shared_expert.down_proj']",
                 "444 444 4--");
}

static void a_null_override_is_none(void **state)
{
    (void)state;
    assert_layer(LARGE, GROUPS(GROUP("a", 4, "'linear'") ",'b':null"), "444 444 444");
    assert_layer(LARGE, GPTQ ",'dynamic':{'.*':null,'-:.*shared':null,'.*down':{'bits':8}}", "448 448 ---");
    assert_layer(QWEN, QUARK(QUARK_MXFP4_SPEC) ",'layer_quant_config':{'*shared*':null}", "fff fff fff");
}

static void equal_specs_in_different_groups_are_equal_formats(void **state)
{
    (void)state;
    moe_layer_config config =
        config_of(LARGE, GROUPS(GROUP("a", 4, "'Linear'") "," GROUP("b", 4, "'re:.*(shared|7)'")));
    assert_int_equal(config.num_formats, 1);
    assert_memory_equal(config.formats, &config.shared->format, sizeof *config.formats);
    config = config_of(LARGE, GPTQ ",'dynamic':{'.*shared':{'group_size':64}}");
    assert_memory_not_equal(config.formats, &config.shared->format, sizeof *config.formats);
}

/* Strings random pieces of syntax together, in a way that often matches some experts and not others. */
static void random_pattern(unsigned *seed, char *pattern, size_t size)
{
    static const char *const pieces[][8] = {
        {".*", "model.", "model[.]", "(x|.*)", ".*", "y|.*", "(model.layers.4.x)?.*", ".*"},
        {"layers.3", "layers.3.", "layers.(3|4)", "layers.[0-3]", "layers.3?1?", "layers.4|.*1", "", "layers..*2"},
        {".*", ".mlp.", ".*experts.", ".*s.", ".*", ".mlp.experts.", "[a-z.]+", ".*x?"},
        {"1", "1.", "[0-9]+", "[0-9]{2}", "[2-5]", ".", "(1|20)", "s?1"},
        {"", ".up", "[.]", "[.]down_proj$", ".?.gate", "2", "[^1]", "..d"},
    };
    /* Every other pattern leaves the layer open, so that its answers are carried from one layer to the next. */
    const bool any_layer = rand_r(seed) % 2;
    snprintf(pattern, size, "%s", any_layer ? ".*" : "");
    for (size_t i = any_layer ? 2 : 0; i < MOE_COUNT_OF(pieces); i++)
        strncat(pattern, pieces[i][rand_r(seed) % 8], size - strlen(pattern) - 1);
}

/* GPTQ's overrides, of which the first that matches wins: not quantized, then 8 bits, then not quantized. */
enum {
    NUM_OVERRIDES = 3
};

static moe_dtype plain_match(const regex_t *regexes, const char *name)
{
    for (int i = 0; i < NUM_OVERRIDES; i++)
        if (regexec(&regexes[i], name, 0, NULL, 0) == 0)
            return i == 1 ? MOE_INT8 : MOE_BF16;
    return MOE_INT4;
}

/* Compares one layer with a plain match of every name, and gives whether the patterns split its experts. */
static int compare_layer(const moe_layer_config *config, uint32_t layer, const regex_t *regexes, const char *text)
{
    for (uint32_t i = 0; i < config->num_experts * 3; i++) {
        static const char *const projections[] = {"gate", "up", "down"};
        const moe_expert_format *expert = expert_format(config, i / 3);
        const moe_format *formats[] = {&expert->gate, &expert->up, &expert->down};
        char name[100];
        snprintf(name, sizeof name, "model.layers.%u.mlp.experts.%u.%s_proj", layer, i / 3, projections[i % 3]);
        if (plain_match(regexes, name) != formats[i % 3]->element)
            fail_msg("%s is wrong under %s", name, text);
    }
    return config->num_formats > 1;
}

static void skipping_names_never_changes_the_answer(void **state)
{
    (void)state;
    static const uint32_t layers[] = {3, 4, 1, 31, 20};
    unsigned seed = 1;
    int splits = 0;
    for (int round = 0; round < 100; round++) {
        char patterns[NUM_OVERRIDES][100];
        char text[500];
        regex_t regexes[NUM_OVERRIDES];
        for (int i = 0; i < NUM_OVERRIDES; i++) {
            random_pattern(&seed, patterns[i], sizeof patterns[i]);
            snprintf(text, sizeof text, "^(%s)", patterns[i]);
            assert_int_equal(regcomp(&regexes[i], text, REG_EXTENDED | REG_NOSUB), 0);
        }
        snprintf(text, sizeof text, GPTQ ",'dynamic':{'-:%s':{},'+:%s':{'bits':8},'-:%s':{}}", patterns[0], patterns[1],
                 patterns[2]);
        config_write(TINY ",'num_hidden_layers':32,'num_experts':125", text);
        moe_checkpoint *checkpoint = model_open(".");
        for (size_t i = 0; i < MOE_COUNT_OF(layers); i++) {
            const moe_layer_config config = layer_config(checkpoint, layers[i]);
            splits += compare_layer(&config, layers[i], regexes, text);
        }
        for (int i = 0; i < NUM_OVERRIDES; i++)
            regfree(&regexes[i]);
    }
    assert_true(splits > 200);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(compressed_tensors_goes_by_kind_and_not_by_file_order),
        scratch_test(a_scheme_that_no_expert_uses_is_not_refused),
        scratch_test(gptq_takes_the_first_override_in_file_order),
        scratch_test(awq_and_auto_round),
        scratch_test(fp8_matches_whole_components),
        scratch_test(modelopt_has_globs_and_a_list_of_layers),
        scratch_test(only_the_shared_experts_own_exclusion_sets_it_apart),
        scratch_test(a_null_override_is_none),
        scratch_test(equal_specs_in_different_groups_are_equal_formats),
        scratch_test(skipping_names_never_changes_the_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
