/* The small floating-point types, the names of formats, and messages. */
#include "model.h"

static float decode_f16(uint32_t code)
{
    return moe_f16_decode((uint16_t)code);
}

static uint32_t encode_f16(float value)
{
    return moe_f16_encode(value);
}

static float decode_fp8(uint32_t code)
{
    return moe_fp8_e4m3_decode((uint8_t)code);
}

static uint32_t encode_fp8(float value)
{
    return moe_fp8_e4m3_encode(value);
}

static float decode_fp4(uint32_t code)
{
    return moe_fp4_e2m1_decode((uint8_t)code);
}

static uint32_t encode_fp4(float value)
{
    return moe_fp4_e2m1_encode(value);
}

TEST(every_code_has_its_value_and_ties_go_to_even)
{
    static const struct {
        float (*decode)(uint32_t);
        uint32_t (*encode)(float);
        int mantissa_bits, bias;
        uint32_t last, sign;
    } types[] = {{decode_f16, encode_f16, 10, 15, 0x7bff, 0x8000},
                 {decode_fp8, encode_fp8, 3, 7, 0x7e, 0x80},
                 {decode_fp4, encode_fp4, 1, 1, 7, 8}};
    for (size_t t = 0; t < MOE_COUNT_OF(types); t++) {
        const int bits = types[t].mantissa_bits;
        for (uint32_t code = 0; code <= types[t].last; code++) {
            const int exponent = (int)(code >> bits);
            const uint32_t mantissa = (code & ((1U << bits) - 1)) + (exponent ? 1U << bits : 0);
            const float value = ldexpf((float)mantissa, MOE_MAX(exponent, 1) - types[t].bias - bits);
            assert_near(types[t].decode(code), value, 0);
            assert_near(types[t].decode(code | types[t].sign), -value, 0);
            assert_int_equal(types[t].encode(-value), code | types[t].sign);
            if (code == types[t].last)
                continue;
            const float middle = (value + types[t].decode(code + 1)) / 2;
            assert_int_equal(types[t].encode(middle), code + code % 2);
            assert_int_equal(types[t].encode(nextafterf(middle, 0)), code);
            assert_int_equal(types[t].encode(nextafterf(middle, INFINITY)), code + 1);
        }
    }
}

TEST(the_ends_of_each_range)
{
    assert_int_equal(moe_f16_encode(65519), 0x7bff);
    assert_int_equal(moe_f16_encode(65520), 0x7c00);
    assert_true(isinf(moe_f16_decode(0xfc00)) && isnan(moe_f16_decode(moe_f16_encode(NAN))));
    assert_int_equal(moe_fp8_e4m3_encode(-INFINITY), 0xfe);
    assert_true(isnan(moe_fp8_e4m3_decode(0xff)) && moe_fp8_e4m3_encode(NAN) == 0x7f);
    assert_int_equal(moe_fp4_e2m1_encode(1e30F), 7);
    assert_near(moe_e8m0_decode(0), 0x1p-127, 0);
    assert_near(moe_e8m0_decode(254), 0x1p127, 0);
    assert_true(isnan(moe_e8m0_decode(255)));
    assert_true(isnan(moe_bf16_decode(moe_bf16_encode(moe_f32_from_bits(0x7f800001)))));
}

TEST(convert_rounds_whole_arrays)
{
    float wide[1001];
    uint16_t narrow[1001];
    for (size_t i = 0; i < MOE_COUNT_OF(wide); i++)
        wide[i] = i % 2 ? 257 : 259; /* both are ties in bf16 */
    assert_ok(moe_convert(MOE_BF16, narrow, MOE_F32, wide, MOE_COUNT_OF(wide), &error));
    assert_ok(moe_convert(MOE_F32, wide, MOE_BF16, narrow, MOE_COUNT_OF(wide), &error));
    for (size_t i = 0; i < MOE_COUNT_OF(wide); i++)
        assert_near(wide[i], i % 2 ? 256 : 260, 0);
    assert_fails(moe_convert(MOE_INT8, narrow, MOE_F32, wide, 1, &error), MOE_ERROR_ARGUMENT, "f32 to int8");
}

TEST(formats_have_names_and_sizes)
{
    static const struct {
        const char *name;
        uint64_t bytes; /* of 129 x 256 */
    } formats[] = {{"int4-g128", 129 * 132},
                   {"int4-g32", 129 * 144},
                   {"int4-channel", 129 * 130},
                   {"int8-channel", 129 * 258},
                   {"fp8-block", 129 * 256 + 16},
                   {"mxfp8", 129 * 264},
                   {"mxfp4", 129 * 136},
                   {"nvfp4", 129 * 144},
                   {"bf16", 129 * 512},
                   {"f16", 129 * 512},
                   {"f32", 129 * 1024}};
    char text[100];
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        const moe_format format = named(formats[i].name);
        assert_string_equal(moe_format_describe(&format, text, sizeof text), formats[i].name);
        assert_int_equal(moe_format_bytes(&format, 129, 256), formats[i].bytes);
    }
    moe_format format = int4(64, MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GROUP_MAP);
    assert_string_equal(moe_format_describe(&format, text, sizeof text),
                        "int4-g64 asymmetric, activation order, f32 scales");
    assert_string_equal(moe_format_describe(&format, text, 5), "int4");
    assert_fails(moe_format_from_name("int3", &format, &error), MOE_ERROR_ARGUMENT, "the formats are int4-g128, ");
}

TEST(messages_are_one_line_of_valid_text)
{
    moe_format format;
    assert_fails(moe_format_from_name("a\n\x1b[2J\xc2\x9b\xff\xc3\xa9", &format, &error), MOE_ERROR_ARGUMENT,
                 "\"a\\x0a\\x1b[2J\\xc2\\x9b\\xff\xc3\xa9\"");
    assert_int_equal(moe_format_from_name("", &format, NULL), MOE_ERROR_ARGUMENT);

    char *text = memset(scratch(5000), '\n', 4999);
    assert_int_equal(host->fail(&error, MOE_ERROR_IO, "%s", text), MOE_ERROR_IO);
    assert_in_range(strlen(error.message), sizeof error.message - 10, sizeof error.message - 1);
    assert_contains(error.message, "\\x0a...");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(every_code_has_its_value_and_ties_go_to_even),
        UNIT_TEST(the_ends_of_each_range),
        UNIT_TEST(convert_rounds_whole_arrays),
        UNIT_TEST(formats_have_names_and_sizes),
        UNIT_TEST(messages_are_one_line_of_valid_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
