/* The block types, against what the gguf package makes of the same bytes; and the rules for their views. */
#include "base/code_books.h"
#include "model.h"
#include "support/files.h"

#include <inttypes.h>
#include <stdio.h>

/* As in tests/fixtures/make_blocks.py. So many meet every entry of the largest book. */
#define BLOCKS 1024

static uint64_t digest_of(moe_dtype type)
{
    const size_t cols = moe_dtype_block_cols(type), bytes = moe_dtype_block_bytes(type);
    uint64_t state = 0, digest = 0;
    for (uint64_t b = 0; b < BLOCKS; b++) {
        uint8_t block[MOE_MAX_BLOCK_COLS] = {0};
        float values[MOE_MAX_BLOCK_COLS] = {0};
        for (size_t i = 0; i < bytes; i++) {
            state = state * UINT64_C(6364136223846793005) + 1;
            block[i] = (uint8_t)(state >> 56);
        }
        if (type == MOE_BLOCK_MXFP4 && block[0] == 0xff) /* which is refused */
            block[0] = 0;
        moe_block_values(type, block, cols, values);
        for (uint64_t c = 0; c < cols; c++)
            digest += (isfinite(values[c]) ? moe_f32_bits(values[c] + 0.0F) : 1) * (2 * (b * cols + c) + 1);
    }
    return digest;
}

static void decodes_every_type_bit_for_bit(void **state)
{
    (void)state;
    char *expected = file_read(MOE_SOURCE_DIR "/tests/fixtures/quantize/blocks.txt", NULL);
    char found[4096] = "";
    for (unsigned id = 0; id < MOE_BLOCK_BASE; id++) {
        const moe_dtype type = (moe_dtype)(MOE_BLOCK_BASE + id);
        if (!moe_dtype_block_cols(type))
            continue;
        assert_int_equal(named(moe_dtype_name(type)).element, type);
        (void)snprintf(found + strlen(found), sizeof found - strlen(found), "%u %u %u %016" PRIx64 "\n", id,
                       moe_dtype_block_cols(type), moe_dtype_block_bytes(type), digest_of(type));
    }
    assert_string_equal(found, expected);
    free(expected);
}

#define BLOCK_TYPE(name, ...) MOE_BLOCK_##name,
static const moe_dtype types[] = {MOE_EACH_BLOCK_TYPE(BLOCK_TYPE)};

static void padding_means_zeros(void **state)
{
    (void)state;
    for (size_t i = 0; i < MOE_COUNT_OF(types); i++) {
        const uint8_t block[MOE_MAX_BLOCK_COLS] = {0};
        float values[MOE_MAX_BLOCK_COLS] = {1};
        moe_block_values(types[i], block, moe_dtype_block_cols(types[i]), values);
        for (size_t c = 0; c < MOE_MAX_BLOCK_COLS; c++)
            assert_true(values[c] == 0);
    }
}

static moe_status get_view(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *cause)
{
    (void)role, (void)expert, (void)cause;
    *matrix = *(const moe_matrix *)context;
    return MOE_OK;
}

/* Prepares a linear op of `format`, and returns the error's message. */
static const char *refusal_of(moe_format format, moe_matrix view, uint32_t flags)
{
    static moe_error failure;
    const moe_linear_layer_config config =
        MOE_INIT(moe_linear_layer_config, .flags = flags, .dtype = MOE_F32, .input_size = view.cols,
                 .output_size = view.rows, .format = format);
    const moe_weights weights = MOE_INIT(moe_weights, .context = &view, .get = get_view);
    moe_plan *plan = NULL;
    moe_layer *layer = NULL;
    moe_status status = moe_plan_create_linear(device, &config, "reference", &plan, &failure);
    if (status == MOE_OK)
        status = moe_layer_prepare(plan, &weights, NULL, &layer, &failure);
    moe_layer_free(layer);
    moe_plan_free(plan);
    return status == MOE_OK ? "accepted" : failure.message;
}

static void refuses_bad_views(void **state)
{
    (void)state;
    const moe_format q4_1 = named("q4_1");
    uint8_t bytes[2][128] = {0};
    const moe_matrix good = MOE_INIT(moe_matrix, .rows = 2, .cols = 64, .format = q4_1, .name = "it",
                                     .codes = {bytes, sizeof bytes[0], 20, MOE_BLOCK_Q4_1, MOE_PACK_NONE});
    assert_string_equal(refusal_of(q4_1, good, 0), "accepted");
    moe_matrix view = good;
    view.cols = 48;
    assert_contains(refusal_of(q4_1, view, 0), "has 48 columns, but q4_1 needs whole blocks of 32");
    view = good;
    view.codes.col_stride_bytes = 1;
    assert_contains(refusal_of(q4_1, view, 0), "col_stride_bytes must be their size");
    assert_contains(refusal_of(named("q5_1"), good, 0), "it: is q4_1, but the config says q5_1");
    assert_contains(refusal_of((moe_format){.element = MOE_BLOCK_Q4_1, .block_cols = 32}, good, 0), "their own scales");
    view = MOE_INIT(moe_matrix, .rows = 2, .cols = 64, .format = named("bf16"),
                    .codes = {bytes, sizeof bytes[0], 2, MOE_BF16, MOE_PACK_NONE});
    assert_contains(refusal_of(q4_1, view, MOE_LAYER_QUANTIZE), "cannot be quantized to q4_1");
    for (size_t unit = 0; unit < 2; unit++) {
        bytes[1][21 + 2 * unit] = 0x7c;
        assert_contains(refusal_of(q4_1, good, 0), "it: block 1 of row 1 has a scale that is not finite");
        bytes[1][21 + 2 * unit] = 0;
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(decodes_every_type_bit_for_bit),
                                       cmocka_unit_test(padding_means_zeros), UNIT_TEST(refuses_bad_views)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
