/* Usage: test_cpu_tiles PLUGIN, the one that is built over the model of AMX, and first on MOE_PLUGIN_PATH.
 *
 * How the tiles are shared with the host, and which work they get. */
#include "cpu/isa.h"
#include "cpu_flags.h"
#include "layer.h"
#include "support/test.h"

#include <dlfcn.h>

static cpu_session session;
static cpu_tile_config *tiles; /* this thread's */
static size_t *products;       /* the tile products that it has computed */

static void run_layer(test_layer *self, const char *format, uint32_t flags, uint32_t tokens)
{
    const moe_layer_config config = {
        .flags = flags, .hidden_size = 512, .intermediate_size = 256, .num_experts = 1, .top_k = 1};
    test_layer_open(self, format, config, tokens, 1);
    test_layer_prepare(self, session.device, "cpu");
    *products = 0;
    test_layer_run(self);
}

static void a_run_leaves_the_hosts_configuration(void **state)
{
    (void)state;
    const cpu_tile_config configs[] = {{.palette = 1, .row_bytes = {8, 12}, .rows = {3, 5}}, {0}};
    for (size_t i = 0; i < MOE_COUNT_OF(configs); i++) {
        test_layer layer;
        *tiles = configs[i];
        run_layer(&layer, "q4_k", 0, 20);
        assert_true(*products > 0);
        assert_memory_equal(tiles, &configs[i], sizeof *tiles);
        test_layer_close(&layer);
    }
}

static void expect_tiles(const char *format, uint32_t flags, uint32_t tokens, bool expected)
{
    test_layer layer;
    run_layer(&layer, format, flags, tokens);
    if ((*products > 0) != expected)
        fail_msg("%s had %zu tile products for %u tokens", format, *products, tokens);
    test_layer_close(&layer);
}

static void tiles_take_the_work_that_they_are_faster_at(void **state)
{
    (void)state;
    static const char *const long_blocks[] = {"bf16",      "f16",          "fp8-block",    "mxfp8",
                                              "int4-g128", "int4-channel", "int8-channel", "int3-g128"};
    for (size_t i = 0; i < MOE_COUNT_OF(long_blocks); i++)
        expect_tiles(long_blocks[i], MOE_LAYER_ALLOW_INT8_INPUTS, 17, true);
#define TYPE_AND_NAME(type, name, ...) {MOE_BLOCK_##type, name},
    static const struct {
        moe_dtype type;
        const char *name;
    } types[] = {MOE_EACH_BLOCK_TYPE(TYPE_AND_NAME)};
    for (size_t i = 0; i < MOE_COUNT_OF(types); i++)
        expect_tiles(types[i].name, 0, 17, moe_block_describe(types[i].type).group_cols == 32);
    expect_tiles("q4_k", MOE_LAYER_ALLOW_INT8_INPUTS, 40, false);
    expect_tiles("int8-channel", MOE_LAYER_ALLOW_INT8_INPUTS, 2, false);
}

static void long_blocks_give_one_token_the_bits_of_many(void **state)
{
    (void)state;
    static const char *const formats[] = {"int4-g128", "int8-channel", "int5-g128", "tq1_0"};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        test_layer many, one;
        run_layer(&many, formats[i], MOE_LAYER_ALLOW_INT8_INPUTS, 21);
        assert_true(*products > 0);
        run_layer(&one, formats[i], MOE_LAYER_ALLOW_INT8_INPUTS, 1);
        assert_int_equal(*products, 0);
        assert_memory_equal(many.output, one.output, one.values * sizeof(float));
        test_layer_close(&many);
        test_layer_close(&one);
    }
}

/* This is what keeps a token's bits the same in a small batch and in a large one. */
static void tiles_and_vectors_give_the_same_bits(void **state)
{
    (void)state;
    static const char *const formats[] = {"q4_k", "q5_1", "q8_0", "iq3_xxs", "mxfp4"};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        test_layer on_tiles, on_vectors;
        run_layer(&on_tiles, formats[i], 0, 35);
        assert_true(*products > 0);
        /* As when Linux refuses the process its tiles. */
        setenv("TILE_MODEL_REFUSES", "1", 1);
        run_layer(&on_vectors, formats[i], 0, 35);
        unsetenv("TILE_MODEL_REFUSES");
        assert_int_equal(*products, 0);
        assert_memory_equal(on_tiles.output, on_vectors.output, on_tiles.values * sizeof(float));
        test_layer_close(&on_tiles);
        test_layer_close(&on_vectors);
    }
}

int main(int argc, char **argv)
{
    if (!cpu_runs("avx512_bf16")) {
        printf("Skipped: the model of AMX needs AVX-512 with BF16 and VBMI\n");
        return 77;
    }
    unsetenv("MOE_CPU_ISA");
    moe_error error;
    void *plugin = argc == 2 && cpu_session_open(&session, 1, &error) == MOE_OK ? dlopen(argv[1], RTLD_NOW) : NULL;
    tiles = plugin ? dlsym(plugin, "tile_model_config") : NULL;
    products = plugin ? dlsym(plugin, "tile_model_products") : NULL;
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_run_leaves_the_hosts_configuration),
                                       cmocka_unit_test(tiles_take_the_work_that_they_are_faster_at),
                                       cmocka_unit_test(long_blocks_give_one_token_the_bits_of_many),
                                       cmocka_unit_test(tiles_and_vectors_give_the_same_bits)};
    const int failed = !tiles || !products || cmocka_run_group_tests(tests, NULL, NULL);
    cpu_session_close(&session);
    return failed;
}
