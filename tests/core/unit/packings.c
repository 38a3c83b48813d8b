/* Every stored layout gives the same canonical band: first from bytes worked out by hand, then at sizes that reach the
 * fast paths and their ragged ends. */
#include "model.h"

static const float one = 1;
#define UNIT_SCALES ((moe_array){&one, 0, 0, MOE_F32, MOE_PACK_NONE})

/* Shows a view to a plugin as the up projection of a layer's only expert. */
static moe_status read_view(moe_matrix view, seen_matrix *seen)
{
    model *m = new_model(named("f32"), view.cols, view.rows);
    m->config.num_experts = m->config.top_k = 1;
    m->formats[0].up = view.format;
    matrix_of(m, MOE_ROLE_UP, 0)->view = view;
    return spy_on(&m->config, &m->weights, MOE_ROLE_UP, 0, seen);
}

static moe_matrix int4_view(uint32_t rows, uint32_t cols, moe_array codes)
{
    return MOE_INIT(moe_matrix, .rows = rows, .cols = cols, .format = int4(MOE_WHOLE, 0), .codes = codes,
                    .scales = UNIT_SCALES, .name = "tested.weight");
}

static void require_codes(moe_matrix view, const char *expected, size_t size)
{
    seen_matrix seen;
    assert_ok(read_view(view, &seen));
    assert_int_equal(seen.stride * view.rows, size);
    assert_memory_equal(seen.codes, expected, size);
}

TEST(columns_that_share_a_word)
{
    const uint32_t words[] = {0x76543210, 0xfedcba98, 0x000000a1, 0xffffff3c};
    const uint32_t awq[] = {0x75316420};
    /* compressed-tensors: two rows of two words. Ten columns, and then nine. */
    require_codes(int4_view(2, 10, (moe_array){words, 8, 4, MOE_UINT4, MOE_PACK_COLS_32}),
                  "\x10\x32\x54\x76\x98\xa1\x00\x00\x00\x3c", 10);
    require_codes(int4_view(1, 9, (moe_array){words, 8, 4, MOE_UINT4, MOE_PACK_COLS_32}), "\x10\x32\x54\x76\x08", 5);
    /* GPTQ: the same words, with the rows next to each other. */
    require_codes(int4_view(2, 10, (moe_array){words, 4, 8, MOE_UINT4, MOE_PACK_COLS_32}),
                  "\x10\x32\x54\x76\xa1\x98\xba\xdc\xfe\x3c", 10);
    /* Quark: two's complement, in AWQ's order. */
    require_codes(int4_view(1, 8, (moe_array){awq, 4, 4, MOE_INT4, MOE_PACK_COLS_32_AWQ}), "\x98\xba\xdc\xfe", 4);
    require_codes(int4_view(1, 3, (moe_array){awq, 4, 4, MOE_INT4, MOE_PACK_COLS_32_AWQ}), "\x98\x0a", 2);
    /* ModelOpt's stacks: bytes of two columns, with the rows next to each other. */
    require_codes(int4_view(2, 4, (moe_array){words, 1, 2, MOE_UINT4, MOE_PACK_COLS_8}), "\x10\x54\x32\x76", 4);
}

TEST(rows_that_share_a_word)
{
    const uint32_t words[] = {0x76543210, 0xfedcba98};
    require_codes(int4_view(8, 2, (moe_array){words, 0, 4, MOE_UINT4, MOE_PACK_ROWS_32}),
                  "\x80\x91\xa2\xb3\xc4\xd5\xe6\xf7", 8);
    /* The nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7. */
    require_codes(int4_view(8, 2, (moe_array){words, 0, 4, MOE_UINT4, MOE_PACK_ROWS_32_AWQ}),
                  "\x80\xc4\x91\xd5\xa2\xe6\xb3\xf7", 8);
    moe_matrix bytes = int4_view(3, 2, (moe_array){words, 0, 4, MOE_INT8, MOE_PACK_ROWS_32});
    bytes.format.element = MOE_INT8;
    require_codes(bytes, "\x90\x18\xb2\x3a\xd4\x5c", 6);
}

TEST(int4_stored_a_byte_each)
{
    int8_t codes[] = {-8, 7, 0, -1, 1, 2};
    const moe_matrix view = int4_view(2, 3, (moe_array){codes, 3, 1, MOE_INT8, MOE_PACK_NONE});
    require_codes(view, "\xf0\x08\x97\x0a", 4);
    codes[4] = 8;
    seen_matrix seen;
    assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "tested.weight: row 1 has a code outside -8 to 7");
}

TEST(gptq_v1_zero_points_carry_into_their_neighbours)
{
    /* Zeros of 0, 8, 8, 8, 8, 8, 8, 3, less 0x11111111 as one word: the first borrows from the second. */
    const uint32_t zeros[] = {0x38888880U - 0x11111111U};
    const uint8_t codes[8] = {0};
    for (uint32_t groups = 1; groups <= 9; groups += 8) {
        moe_matrix view = int4_view(8, groups, (moe_array){codes, 1, 0, MOE_UINT4, MOE_PACK_COLS_8});
        view.format = int4(1, MOE_FORMAT_ZERO_POINTS);
        view.flags = MOE_MATRIX_ZEROS_MINUS_ONE;
        view.zeros = (moe_array){zeros, 4, 0, MOE_UINT4, MOE_PACK_ROWS_32};
        seen_matrix seen;
        assert_ok(read_view(view, &seen));
        for (size_t i = 0; i < (size_t)8 * groups; i++)
            assert_int_equal(seen.zeros[i], "\x00\x08\x08\x08\x08\x08\x08\x03"[i / groups]);
    }
}

TEST(fp4_with_each_type_of_scale)
{
    const uint8_t codes[] = {0x71, 0xa4}; /* 0.5, 6, 2, -1 */
    const uint8_t powers[] = {126, 129};
    const uint8_t fp8[] = {0x3c, 0xc0}; /* 1.5, -2 */
    moe_matrix view = int4_view(1, 4, (moe_array){codes, 2, 1, MOE_FP4_E2M1, MOE_PACK_COLS_8});
    view.format = (moe_format){.element = MOE_FP4_E2M1, .scale_type = MOE_E8M0, .block_rows = 1, .block_cols = 2};
    view.scales = (moe_array){powers, 2, 1, MOE_E8M0, MOE_PACK_NONE};
    seen_matrix seen;
    assert_ok(read_view(view, &seen));
    assert_memory_equal(seen.values, ((float[]){0.25F, 3, 8, -4}), 4 * sizeof(float));

    view.format.scale_type = MOE_FP8_E4M3;
    view.format.flags = MOE_FORMAT_GLOBAL_SCALE | MOE_FORMAT_STATIC_INPUT;
    view.scales = (moe_array){fp8, 2, 1, MOE_FP8_E4M3, MOE_PACK_NONE};
    view.global_scale = 10;
    view.input_scale = 3;
    assert_ok(read_view(view, &seen));
    assert_memory_equal(seen.values, ((float[]){7.5F, 90, -40, 20}), 4 * sizeof(float));
    assert_memory_equal(seen.scales, ((float[]){1.5F, -2}), 2 * sizeof(float));
    assert_near(seen.global_scale, 10, 0);
    assert_near(seen.input_scale, 3, 0);
}

TEST(half_of_an_interleaved_matrix_keeps_its_blocks)
{
    const uint8_t codes[] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba};
    const float scales[] = {2, 3};
    moe_matrix view = int4_view(3, 2, (moe_array){codes, 1, 1, MOE_UINT4, MOE_PACK_COLS_8});
    view.format.block_rows = 4;
    view.scales = (moe_array){scales, 4, 0, MOE_F32, MOE_PACK_NONE};
    view.first_row = 1;
    view.row_step = 2;
    seen_matrix seen;
    assert_ok(read_view(view, &seen));
    assert_memory_equal(seen.codes, "\x32\x76\xba", 3);
    assert_memory_equal(seen.scales, ((float[]){2, 2, 3}), 3 * sizeof(float));
}

TEST(activation_order_sorts_columns_into_groups)
{
    const uint8_t codes[] = {0x21, 0x43, 0x05};
    const float scales[] = {1, 10, 100};
    int32_t groups[] = {1, 0, 2, 1, 0};
    moe_matrix view = int4_view(1, 5, (moe_array){codes, 3, 1, MOE_INT4, MOE_PACK_COLS_8});
    view.format = int4(2, MOE_FORMAT_GROUP_MAP);
    view.scales = (moe_array){scales, 0, 4, MOE_F32, MOE_PACK_NONE};
    view.group_map = groups;
    seen_matrix seen;
    assert_ok(read_view(view, &seen));
    assert_memory_equal(seen.order, ((int32_t[]){1, 4, 0, 3, 2}), sizeof groups);
    assert_memory_equal(seen.codes, "\xda\xc9\x0b", 3);
    assert_memory_equal(seen.values, ((float[]){10, 2, 300, 40, 5}), 5 * sizeof(float));

    groups[0] = 2;
    assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "tested.weight: the group map is irregular: group 2");
    groups[0] = 0;
    assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "group 0 has more than its 2 columns");
    groups[0] = -1;
    assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "column 0 in group -1; there are 3 groups");
    memcpy(groups, (int32_t[]){0, 0, 1, 1, 2}, sizeof groups);
    assert_ok(read_view(view, &seen));
    assert_null(seen.order);
}

TEST(bad_scales_are_named)
{
    const uint8_t codes[] = {0};
    const float bad[] = {NAN, INFINITY, 3};
    const uint8_t bad_power = 255;
    moe_matrix view = int4_view(1, 2, (moe_array){codes, 1, 1, MOE_INT4, MOE_PACK_COLS_8});
    seen_matrix seen;
    view.format.scale_type = MOE_E8M0;
    for (size_t i = 0; i < MOE_COUNT_OF(bad); i++) {
        view.scales.data = &bad[i];
        assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "tested.weight: scale [0][0] is ");
    }
    view.scales = (moe_array){&bad_power, 0, 0, MOE_E8M0, MOE_PACK_NONE};
    assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "must be a finite e8m0 value");
    view.scales = UNIT_SCALES;
    view.format.flags = MOE_FORMAT_GLOBAL_SCALE;
    view.global_scale = INFINITY;
    assert_fails(read_view(view, &seen), MOE_ERROR_FORMAT, "tested.weight: the global scale is inf");
}

typedef struct layout {
    moe_dtype type;
    moe_packing packing;
    int transposed;
} layout;

/* Stores an array of one int8 a value in another layout, at an odd address, as rows 3, 5, 7 and so on. */
static moe_array repack(const moe_array *from, size_t rows, size_t cols, layout to)
{
    static const size_t awq_place[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const size_t bits = moe_dtype_bits(to.type);
    const size_t word_bytes = to.packing <= MOE_PACK_COLS_8 ? 1 : 4;
    const int along_rows = to.packing == MOE_PACK_ROWS_32 || to.packing == MOE_PACK_ROWS_32_AWQ;
    const size_t word_rows = along_rows ? word_bytes * 8 / bits : 1;
    const size_t word_cols = along_rows ? 1 : word_bytes * 8 / bits;
    const size_t height = moe_ceil_div(2 * rows + 2, word_rows);
    const size_t width = moe_ceil_div(cols, word_cols);
    const size_t row_stride = word_bytes * (to.transposed ? 1 : width);
    const size_t col_stride = word_bytes * (to.transposed ? height : 1);
    const int offset = to.type >= MOE_UINT4 ? 1 << (bits - 1) : 0;
    uint8_t *data = (uint8_t *)scratch(height * width * word_bytes + 1) + 1;

    for (size_t i = 0; i < rows * cols; i++) {
        const size_t row = 3 + 2 * (i / cols);
        const size_t col = i % cols;
        const size_t index = row % word_rows + col % word_cols;
        const size_t bit = bits * (to.packing >= MOE_PACK_COLS_32_AWQ ? awq_place[index] : index);
        const unsigned field = (unsigned)(((const int8_t *)from->data)[i] + offset) & ((1U << bits) - 1);
        data[row / word_rows * row_stride + col / word_cols * col_stride + bit / 8] |= (uint8_t)(field << bit % 8);
    }
    return (moe_array){data, (int64_t)row_stride, (int64_t)col_stride, to.type, to.packing};
}

static void require_same_values(moe_format format, layout stored, uint32_t tp_size)
{
    const uint32_t rows = 83;
    const uint32_t cols = 299;
    model *m = new_model(named("f32"), rows, cols);
    m->config.num_experts = m->config.top_k = 1;
    m->config.tp_size = tp_size;
    m->config.tp_rank = tp_size - 1;
    m->formats[0].down = format;
    dense *down = matrix_of(m, MOE_ROLE_DOWN, 0);
    seen_matrix plain;
    assert_ok(spy_on(&m->config, &m->weights, MOE_ROLE_DOWN, 0, &plain));
    const size_t width = plain.bank.intermediate_size;
    for (size_t i = 0; !down->view.group_map && i < rows * width; i++)
        assert_near(plain.values[i], down->values[i / width * cols + (cols - width) + i % width], 0);

    moe_matrix *view = &down->view;
    const size_t groups = moe_format_groups(&format, cols);
    float *scales = scratch((2 * rows + 2) * groups * sizeof(float));
    for (size_t row = 0; row < rows; row++)
        memcpy(scales + (3 + 2 * row) * groups, (const float *)view->scales.data + row * groups,
               groups * sizeof(float));
    view->scales.data = scales;
    view->codes = repack(&view->codes, rows, cols, stored);
    view->zeros = repack(&view->zeros, rows, groups, stored);
    view->first_row = 3;
    view->row_step = 2;
    seen_matrix seen;
    assert_ok(spy_on(&m->config, &m->weights, MOE_ROLE_DOWN, 0, &seen));
    assert_memory_equal(seen.codes, plain.codes, rows * seen.stride);
    assert_memory_equal(seen.zeros, plain.zeros, (size_t)rows * seen.groups);
    assert_memory_equal(seen.scales, plain.scales, sizeof(float) * rows * seen.groups);
}

TEST(all_integer_layouts_agree_at_size)
{
    static const moe_dtype types[] = {MOE_UINT4, MOE_INT4, MOE_UINT8, MOE_INT8};
    size_t tried = 0;
    for (size_t t = 0; t < MOE_COUNT_OF(types); t++) {
        const int narrow = moe_dtype_bits(types[t]) == 4;
        const int last_packing = narrow ? MOE_PACK_ROWS_32_AWQ : MOE_PACK_ROWS_32;
        for (int packing = narrow; packing <= last_packing; packing++) {
            for (int variant = 0; variant < 6; variant++, tried++) {
                /* Whole; then a rank that starts inside a word; then that with activation order. */
                moe_format format = int4(variant < 2 ? 16 : 15, MOE_FORMAT_ZERO_POINTS);
                format.element = narrow || packing % 2 ? MOE_INT4 : MOE_INT8;
                format.flags |= variant >= 4 ? MOE_FORMAT_GROUP_MAP : 0;
                require_same_values(format, (layout){types[t], (moe_packing)packing, variant % 2}, variant < 2 ? 1 : 4);
            }
        }
    }
    assert_int_equal(tried, 108);
}

TEST(floats_can_be_transposed_or_reversed)
{
    static const char *const names[] = {"bf16", "f16", "f32"};
    for (size_t n = 0; n < MOE_COUNT_OF(names); n++) {
        const dense d = random_matrix(named(names[n]), 70, 90, 0);
        const moe_array codes = d.view.codes;
        moe_matrix view = d.view;
        view.rows = 90;
        view.cols = 70;
        view.codes.data = (const char *)codes.data + 69 * codes.row_stride_bytes;
        view.codes.row_stride_bytes = codes.col_stride_bytes;
        view.codes.col_stride_bytes = -codes.row_stride_bytes;
        seen_matrix seen;
        assert_ok(read_view(view, &seen));
        for (size_t i = 0; i < (size_t)70 * 90; i++)
            assert_near(seen.values[i], d.values[(69 - i % 70) * 90 + i / 70], 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(columns_that_share_a_word),
        UNIT_TEST(rows_that_share_a_word),
        UNIT_TEST(int4_stored_a_byte_each),
        UNIT_TEST(gptq_v1_zero_points_carry_into_their_neighbours),
        UNIT_TEST(fp4_with_each_type_of_scale),
        UNIT_TEST(half_of_an_interleaved_matrix_keeps_its_blocks),
        UNIT_TEST(activation_order_sorts_columns_into_groups),
        UNIT_TEST(bad_scales_are_named),
        UNIT_TEST(all_integer_layouts_agree_at_size),
        UNIT_TEST(floats_can_be_transposed_or_reversed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
