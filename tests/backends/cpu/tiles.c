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

static void many_tokens_reach_the_tiles_in_every_format(void **state)
{
    (void)state;
#define NAME(type, name, ...) name,
    static const char *const formats[] = {
        "bf16",     "f16",       "fp8-block", "mxfp8",        "mxfp4",
        "nvfp4",    "int4-g32",  "int4-g128", "int4-channel", "int8-channel",
        "int2-g32", "int3-g128", "int5-g128", "int6-g128",    MOE_EACH_BLOCK_TYPE(NAME)};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        test_layer layer;
        run_layer(&layer, formats[i], MOE_LAYER_ALLOW_INT8_INPUTS, 17);
        if (*products == 0)
            fail_msg("%s did not reach the tiles", formats[i]);
        test_layer_close(&layer);
    }
}

/* This is what keeps a token's bits the same in a small batch and in a large one. */
static void tiles_and_vectors_give_the_same_bits(void **state)
{
    (void)state;
    static const char *const formats[] = {"q4_k", "q6_k", "q8_0", "iq2_xs", "nvfp4"};
    for (size_t i = 0; i < MOE_COUNT_OF(formats) * 2; i++) {
        test_layer on_tiles, on_vectors;
        const uint32_t flags = i % 2 ? MOE_LAYER_ALLOW_INT8_INPUTS : 0;
        run_layer(&on_tiles, formats[i / 2], flags, 35);
        assert_true(*products > 0);
        /* As when Linux refuses the process its tiles. */
        setenv("TILE_MODEL_REFUSES", "1", 1);
        run_layer(&on_vectors, formats[i / 2], flags, 35);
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
                                       cmocka_unit_test(many_tokens_reach_the_tiles_in_every_format),
                                       cmocka_unit_test(tiles_and_vectors_give_the_same_bits)};
    const int failed = !tiles || !products || cmocka_run_group_tests(tests, NULL, NULL);
    cpu_session_close(&session);
    return failed;
}
