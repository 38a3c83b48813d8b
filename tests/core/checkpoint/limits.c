/* Large real inputs are quick, and inputs past a limit are refused quickly. */
#include "model.h"

#include <sys/resource.h>
#include <unistd.h>

/* Sanitizers and debug builds are several times slower than what the docs promise. */
#if SANITIZED || !defined(__OPTIMIZE__)
#define SLOWDOWN 20
#else
#define SLOWDOWN 1
#endif

static void assert_took_less(double start, double seconds)
{
    const double taken = cpu_seconds() - start;
    if (!(taken < seconds * SLOWDOWN))
        fail_msg("took %.3f s, not less than %.3f s", taken, seconds * SLOWDOWN);
}

/* The caller frees the result: `start`, `count` entries of a number between `before` and `after`, and `end`. */
static char *numbered(const char *start, const char *before, const char *after, int count, const char *end)
{
    text_buffer buffer;
    text_open(&buffer);
    fputs(start, buffer.stream);
    for (int i = 0; i < count; i++)
        fprintf(buffer.stream, "%s%s%d%s", i ? "," : "", before, i, after);
    fputs(end, buffer.stream);
    fclose(buffer.stream);
    return buffer.text;
}

static void list_write(const char *members, const char *start, const char *before, const char *after, int count)
{
    char *quantization = numbered(start, before, after, count, "]");
    config_write(members, quantization);
    free(quantization);
}

/* Returns the limit that there was. A sanitizer cannot work under one. */
static rlim_t limit_memory(rlim_t bytes)
{
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_AS, &usual), 0);
    assert_true(SANITIZED || setrlimit(RLIMIT_AS, &(struct rlimit){bytes, usual.rlim_max}) == 0);
    return usual.rlim_cur;
}

static void assert_refused_quickly(moe_status status, const char *cause)
{
    const rlim_t usual = limit_memory(1 << 30);
    const double start = cpu_seconds();
    assert_fails(".", status, cause);
    assert_took_less(start, 1);
    print_message("%4.0f ms: %s\n", (cpu_seconds() - start) * 1e3, cause);
    limit_memory(usual);
}

static void all_layers_of_a_large_model_within_50_ms(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {INT4_G32 ",'ignore':['re:.*self_attn.*','re:.*mlp.gate$',", "'model.layers.", ".mlp.shared_experts.up_proj'"},
        {INT4_G32 ",'ignore':['re:.*layers.(0|1|2).mlp.*',", "'re:.*layers.", ".mlp.shared_experts.*'"},
        {INT4_G32 ",'ignore':['re:.*experts.(1[0-9]|2[0-4][0-9]).down_proj',", "'re:.*layers.",
         ".mlp.shared_experts.*'"},
        {NVFP4 ",'ignore':['model.layers.61*',", "'model.layers.", ".mlp.shared_experts*'"},
        {FP8_BLOCK ",'modules_to_not_convert':[", "'model.layers.", ".mlp.shared_experts'"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        list_write(LARGE, cases[i][0], cases[i][1], cases[i][2], 61);
        const double start = cpu_seconds();
        moe_checkpoint *checkpoint = model_open(".");
        for (uint32_t layer = 3; layer < 61; layer++) {
            const moe_layer_config config = layer_config(checkpoint, layer);
            assert_true(config.shared->format.up.element == MOE_BF16 && config.formats->up.element != MOE_BF16);
        }
        assert_took_less(start, 0.05);
    }
}

static void the_most_experts_with_100000_exclusions(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {INT4_G32 ",'ignore':[", "'" BLOCK "experts.", "5.up_proj'"},
        {INT4_G32 ",'ignore':[", "'re:.*layers\\\\.0\\\\.mlp\\\\.experts\\\\.", "5\\\\.up_proj$'"},
        {NVFP4 ",'ignore':[", "'*.experts.", "5.up*'"},
    };
    for (size_t i = 0; i < MOE_COUNT_OF(cases); i++) {
        /* Most of these name experts that the layer does not have. */
        list_write(TINY ",'num_experts':4096", cases[i][0], cases[i][1], cases[i][2], 100000);
        const double start = cpu_seconds();
        const moe_layer_config config = layer_config(model_open("."), 0);
        assert_took_less(start, 2);
        print_message("%4.0f ms: %s\n", (cpu_seconds() - start) * 1e3, cases[i][1]);
        assert_int_equal(expert_format(&config, 4095)->up.element, MOE_BF16);
        assert_int_not_equal(expert_format(&config, 4094)->up.element, MOE_BF16);
    }
}

/* The caller frees the result. */
static char *repeated(const char *piece, size_t count)
{
    char *text = calloc(count * strlen(piece) + 1, 1);
    assert_non_null(text);
    for (char *end = text; count > 0; count--)
        end = stpcpy(end, piece);
    return text;
}

/* `format` has the members of a quantization_config, with a %s for the repeats. */
#define repeats_write(members, format, piece, count)                                                                   \
    do {                                                                                                               \
        char *repeats = repeated(piece, count);                                                                        \
        json_write("config.json", "{" members ",'quantization_config':{" format "}}", repeats);                        \
        free(repeats);                                                                                                 \
    } while (0)

static void sizes_past_their_limits(void **state)
{
    (void)state;
    config_write(TINY ",'num_experts':4097", NULL);
    assert_refused_quickly(MOE_ERROR_FORMAT, "num_experts is 4097: it must be a whole number from 1 to 4096");
    config_write(TINY ",'num_hidden_layers':2000000000", NULL);
    assert_refused_quickly(MOE_ERROR_FORMAT, "from 1 to 1024");
    list_write(TINY, INT4_G32 ",'ignore':[", "'re:.*m", "'", 200001);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "ignore has 200001 entries; the limit is 200000");
    list_write(TINY, INT4_G32 ",'ignore':[", "'re:.*m", "'", 200000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limit is 200000 targets");
    list_write(TINY, INT4_G32 ",'ignore':[", "'re:(abcdefgh){2500}", "'", 10000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "once compiled");
    repeats_write(TINY, INT4_G32 ",'ignore':['%s']", "a", 65537);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limit for a pattern");
    repeats_write(TINY, "'x':%s", "[", 100000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limit is 32 levels");
    list_write(TINY, "'x':[", "", "", 1200001);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limits are 1200000 and 200000");
    list_write(TINY, "'x':[", "[", "]", 200001);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limits are 1200000 and 200000");
    repeats_write(TINY, "'x':[%s0]", "1,", 60 << 20);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limits are 1200000 and 200000");
    assert_int_equal(truncate("config.json", (128 << 20) + 1), 0);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "has 134217729 bytes; the limit for such a file is 134217728");
    assert_int_equal(truncate("config.json", 2L << 30), 0);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "has 2147483648 bytes; the limit");
}

/* Each override is checked, and complained of, with the settings that it inherits. */
static void a_large_setting_is_not_paid_for_by_each_override(void **state)
{
    (void)state;
    char *overrides = numbered("{", "'m", "':{}", 5000, "}");
    char *text = repeated("a", 10 << 20);
    json_write("config.json", "{" TINY ",'quantization_config':{" GPTQ ",'format':'%s','dynamic':%s}}", text,
               overrides);
    free(text);
    free(overrides);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "aaaa...: it is not supported");
}

static void patterns_cannot_take_exponential_time(void **state)
{
    (void)state;
    config_write(TINY, INT4_G32 ",'ignore':['re:(.*)*(.*)*[!#]']");
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "\"(.*)*(.*)*[!#]\" passes the limit on backtracking");
    list_write(LARGE, INT4_G32 ",'ignore':[", "'re:.*.*.*[!#]", "'", 1000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "steps of matching for a layer");
    /* Few steps, each of which is long. */
    repeats_write(LARGE, INT4_G32 ",'ignore':['re:.*.*.*%s[!#]7']", "\\\\B", 20000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "steps of matching for a layer");
    /* Many, each of which just stays within its first allowance. */
    list_write(LARGE, INT4_G32 ",'ignore':[", "'re:.*(x|[!#])", "'", 2000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "steps of matching for a layer");
    list_write(LARGE, NVFP4 ",'ignore':[", "'*?*?*?*?*?*?*?*?*[#]", "*'", 2000);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "steps of matching for a layer");

    const double start = cpu_seconds();
    const moe_layer_config config = config_of(LARGE, NVFP4 ",'ignore':['*?*?*?*?*?*?*?*?*?*?*?*?*?*?*?*?*?*?*?*?*!']");
    assert_int_equal(config.formats->up.element, MOE_FP4_E2M1);
    assert_took_less(start, 0.05);
}

/* A MiniMax with a pattern for each matrix of one layer, whose dots are not escaped. */
static void a_pattern_for_each_matrix_of_a_layer(void **state)
{
    (void)state;
    text_buffer list;
    text_open(&list);
    fputs(INT4_G32 ",'ignore':['lm_head'", list.stream);
    for (int i = 0; i < 3 * 256; i++)
        fprintf(list.stream, ",'re:.*layers.0.block_sparse_moe.experts.%d.w%d'", i / 3, i % 3 + 1);
    fputs("]", list.stream);
    fclose(list.stream);
    const double start = cpu_seconds();
    const moe_layer_config config = config_of("'model_type':'minimax_m2'", list.text);
    assert_took_less(start, 0.05);
    assert_true(config.num_experts == 256 && config.num_formats == 1 && config.formats->down.element == MOE_BF16);
    assert_int_equal(layer_config(model_open("."), 1).formats->down.element, MOE_INT4);
    free(list.text);
}

/* The refusal comes at the same pattern and name each time, and asking again gets no further. */
static void the_limit_on_matching_is_counted_and_not_timed(void **state)
{
    (void)state;
    list_write(LARGE, INT4_G32 ",'ignore':[", "'re:.*experts.[!#]", "'", 2000);
    moe_checkpoint *checkpoint = model_open(".");
    moe_error errors[2];
    for (size_t i = 0; i < MOE_COUNT_OF(errors); i++) {
        moe_layer_config config = {.struct_size = sizeof config};
        assert_int_equal(moe_checkpoint_config(checkpoint, 3, &config, &errors[i]), MOE_ERROR_UNSUPPORTED);
    }
    assert_contains(errors[0].message, "steps of matching");
    assert_string_equal(errors[0].message, errors[1].message);
}

static void headers_past_their_limits(void **state)
{
    (void)state;
    config_write(TINY, NULL);
    char *header = numbered("{", "'", "':0", 1000001, "}");
    header_write("model.safetensors", header, 0);
    free(header);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "has 1000001 tensors; the limit is 1000000");

    header = numbered("{'t':[", "", "", 200001, "]}");
    header_write("model.safetensors", header, 0);
    free(header);
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "one header entry");

    file_write("model.safetensors", "\x01\x00\x40\x06\0\0\0\0{", 9);
    assert_int_equal(truncate("model.safetensors", 200 << 20), 0);
    assert_refused_quickly(MOE_ERROR_FORMAT, "claims 104857601 bytes; the limit is 104857600");
}

static void too_many_files(void **state)
{
    (void)state;
    config_write(TINY, NULL);
    for (int i = 0; i < 4097; i++) {
        char name[32];
        snprintf(name, sizeof name, "%d.safetensors", i);
        header_write(name, "{}", 0);
    }
    assert_refused_quickly(MOE_ERROR_UNSUPPORTED, "the limit is 4096 safetensors files");
    plain_layer_add();
    tensors_write("7.safetensors");
    assert_int_equal(remove("0.safetensors"), 0);
    assert_int_equal(layer_load(".").config.num_experts, 2);
}

static void a_tight_memory_limit_is_an_error(void **state)
{
    (void)state;
    if (SANITIZED) {
        print_message("skipped: a sanitizer cannot work under this limit\n");
        skip();
    }
    list_write(TINY, "'x':[", "{'a':", "}", 190000);
    const rlim_t usual = limit_memory(100 << 20);
    moe_checkpoint *checkpoint = NULL;
    const moe_status status = moe_checkpoint_open(".", &checkpoint, NULL);
    limit_memory(usual);
    assert_int_equal(status, MOE_ERROR_MEMORY);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_tight_memory_limit_is_an_error),
        scratch_test(all_layers_of_a_large_model_within_50_ms),
        scratch_test(the_most_experts_with_100000_exclusions),
        scratch_test(sizes_past_their_limits),
        scratch_test(patterns_cannot_take_exponential_time),
        scratch_test(a_pattern_for_each_matrix_of_a_layer),
        scratch_test(the_limit_on_matching_is_counted_and_not_timed),
        scratch_test(headers_past_their_limits),
        scratch_test(too_many_files),
        scratch_test(a_large_setting_is_not_paid_for_by_each_override),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
