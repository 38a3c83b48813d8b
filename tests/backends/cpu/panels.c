/* The layout of block types in a panel, which the expert cache turns back into stored blocks. */
#include "base/block_panels.h"
#include "base/code_books.h"
#include "support/test.h"
#include "verify/random_blocks.h"

#include <stdlib.h>

enum {
    ROWS = MOE_PANEL_WORD_STRIDE,
    BLOCKS = 3,
    MOST_BYTES = 210
};

typedef struct panel {
    _Alignas(4) uint8_t codes[BLOCKS * MOE_PANEL_MOST_WORDS * ROWS * 4];
    uint8_t scales[BLOCKS * ROWS * 4];
    uint8_t zeros[BLOCKS * ROWS * 2];
} panel;

static void restores(moe_dtype type)
{
    const moe_block_info info = moe_block_describe(type);
    static uint8_t stored[ROWS * BLOCKS * MOST_BYTES];
    static panel packed;
    unsigned short state[3] = {1, 2, (unsigned short)type};
    for (size_t i = 0; i < sizeof stored; i++)
        stored[i] = (uint8_t)nrand48(state);
    moe_shape_random_blocks(type, stored, (size_t)ROWS * BLOCKS, 1);
    assert_in_range(moe_panel_describe(type).words, 1, MOE_PANEL_MOST_WORDS);
    for (uint32_t i = 0; i < ROWS * BLOCKS; i++)
        moe_panel_put_block(type, stored + i * info.bytes, i % ROWS, i / ROWS, packed.codes, packed.scales,
                            packed.zeros);
    for (uint32_t i = 0; i < ROWS * BLOCKS; i++) {
        uint8_t block[MOST_BYTES];
        float expected[MOE_MAX_BLOCK_COLS], actual[MOE_MAX_BLOCK_COLS];
        moe_panel_restore_block(type, packed.codes, packed.scales, packed.zeros, i % ROWS, i / ROWS, block);
        moe_block_values(type, stored + i * info.bytes, info.cols, expected);
        moe_block_values(type, block, info.cols, actual);
        assert_memory_equal(actual, expected, info.cols * sizeof(float));
        if (type != MOE_BLOCK_TQ1_0) /* 256 bytes stand for its 243 sets of digits */
            assert_memory_equal(block, stored + i * info.bytes, info.bytes);
    }
}

static void every_block_comes_back(void **state)
{
    (void)state;
#define LIST(name, ...) MOE_BLOCK_##name,
    static const moe_dtype types[] = {MOE_EACH_BLOCK_TYPE(LIST)};
    for (size_t i = 0; i < MOE_COUNT_OF(types); i++)
        restores(types[i]);
}

/* Columns 1, 5 and 9 are the first three codes of byte 1, and the third goes on in the next word. */
static void codes_are_a_stream_in_each_byte(void **state)
{
    (void)state;
    const uint8_t codes[MOE_PART_COLS] = {[1] = 5, [5] = 3, [9] = 6, [31] = 7};
    uint32_t words[3] = {0}, one_row[3 * ROWS] = {0};
    moe_panel_put_codes(codes, 3, words);
    assert_memory_equal(words, ((uint32_t[]){0x00009d00, 0x00000100, 0xe0000000}), sizeof words);
    for (size_t i = 0; i < 3; i++)
        one_row[i * ROWS + 7] = words[i];
    for (size_t col = 0; col < MOE_PART_COLS; col++)
        assert_int_equal(moe_panel_code((const uint8_t *)one_row, 3, 7, col), codes[col]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_block_comes_back),
                                       cmocka_unit_test(codes_are_a_stream_in_each_byte)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
