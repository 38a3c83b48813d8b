/* Quantizing at load, against what compressed-tensors makes of the same weights. */
#include "model.h"
#include "support/files.h"

#include <stdio.h>

#define ROWS 136
#define COLS 256

static const char *const names[] = {"int4-g128", "int4-g32", "int4-channel", "int8-channel", "fp8-block", "mxfp8",
                                    "mxfp4",     "nvfp4",    "int2-g32",     "int3-g128",    "int5-g128", "int6-g128"};

static void *read_fixture(const char *name, const char *suffix, size_t bytes)
{
    char path[4096];
    (void)snprintf(path, sizeof path, MOE_SOURCE_DIR "/tests/fixtures/quantize/%s.%s", name, suffix);
    size_t size = 0;
    char *contents = file_read(path, &size);
    assert_int_equal(size, bytes);
    void *data = memcpy(scratch(bytes), contents, bytes);
    free(contents);
    return data;
}

static model *to_be_quantized(moe_format format, uint32_t hidden, uint32_t width)
{
    model *m = new_model(format, hidden, width);
    m->config.flags = MOE_LAYER_QUANTIZE;
    m->stored_in_bf16 = 1;
    return m;
}

/* The fixture is the down projection, so ranks cut its columns; or the up projection, so they cut its rows. */
static void require_library_result(const char *name, moe_role role, uint32_t tp_size)
{
    const moe_format format = named(name);
    const int down = role == MOE_ROLE_DOWN;
    const size_t stride = COLS * moe_dtype_bits(format.element) / 8;
    const size_t groups = moe_format_groups(&format, COLS);
    const uint8_t *codes = read_fixture(name, "codes", ROWS * stride);
    const float *scales = read_fixture(name, "scales", moe_ceil_div(ROWS, format.block_rows) * groups * sizeof(float));
    const float divisor = format.flags ? *(float *)read_fixture(name, "global", sizeof(float)) : 1;
    model *m = down ? to_be_quantized(format, ROWS, COLS) : to_be_quantized(format, COLS, ROWS);
    m->config.num_experts = m->config.top_k = 1;
    m->config.tp_size = tp_size;
    matrix_of(m, role, 0)->view.codes.data = read_fixture("weight", "bf16", (size_t)ROWS * COLS * 2);

    size_t done = 0;
    for (; m->config.tp_rank < tp_size; m->config.tp_rank++) {
        seen_matrix seen;
        assert_ok(spy_on(&m->config, &m->weights, role, 0, &seen));
        assert_near(seen.global_scale, 1 / divisor, 0);
        const size_t width = seen.bank.intermediate_size;
        const size_t block_cols = down ? seen.bank.format.down.block_cols : seen.bank.format.up.block_cols;
        for (size_t r = 0; r < (down ? ROWS : width); r++) {
            const size_t row = down ? r : done + r;
            const size_t first_col = down ? done : 0;
            assert_memory_equal(seen.codes + r * seen.stride, codes + row * stride + first_col * stride / COLS,
                                seen.stride);
            for (size_t g = 0; g < seen.groups; g++)
                assert_near(seen.scales[r * seen.groups + g],
                            scales[row / format.block_rows * groups + (first_col + g * block_cols) / format.block_cols],
                            0);
        }
        done += width;
    }
    assert_int_equal(done, down ? COLS : ROWS);
}

TEST(codes_and_scales_are_the_librarys)
{
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++)
        require_library_result(names[i], MOE_ROLE_UP, 1);
}

TEST(so_are_those_of_every_shard)
{
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++) {
        require_library_result(names[i], MOE_ROLE_UP, 3);
        require_library_result(names[i], MOE_ROLE_DOWN, 3);
        require_library_result(names[i], MOE_ROLE_DOWN, 8);
    }
}

TEST(a_shared_expert_that_is_quantized_fuses)
{
    /* Rounding to steps of 1/7.5 of the largest weight, in three matrices, costs about 0.12. */
    const moe_format formats[] = {int4(32, MOE_FORMAT_ZERO_POINTS | MOE_FORMAT_GROUP_MAP), named("nvfp4"),
                                  named("fp8-block")};
    for (size_t i = 0; i < MOE_COUNT_OF(formats); i++) {
        model *m = new_model(formats[i], 64, 64);
        m->config.flags = MOE_LAYER_QUANTIZE;
        add_shared(m, named("f16"), 150, 0);
        memset(m->ids, 0xff, sizeof(int32_t) * MODEL_TOKENS * 2);
        const double *exact = expected_output(m);
        m->shared.format = m->formats[0];
        assert_true(moe_plan_get_info(make_plan(&m->config, "reference"))->shared_expert_fused);
        const double *whole = sum_of_ranks(m, 1, 1);
        assert_near(relative_error(m, whole, exact), 0.11, 0.1);
        assert_near(relative_error(m, sum_of_ranks(m, 3, 1), whole), 0, 1e-5);
    }
}

static moe_status quantize_row(moe_format format, const float *row, uint32_t cols, seen_matrix *seen)
{
    model *m = to_be_quantized(format, cols, 1);
    moe_matrix *view = &matrix_of(m, MOE_ROLE_UP, 0)->view;
    view->format = named("f32");
    view->codes = (moe_array){row, 0, sizeof(float), MOE_F32, MOE_PACK_NONE};
    return spy_on(&m->config, &m->weights, MOE_ROLE_UP, 0, seen);
}

TEST(zero_points_use_the_whole_range)
{
    seen_matrix seen;
    assert_ok(quantize_row(int4(4, MOE_FORMAT_ZERO_POINTS), (float[]){-1.5F, 6, 0, 2.1F, 15, 1, 2, 3}, 8, &seen));
    assert_memory_equal(seen.scales, ((float[]){0.5F, 1}), 2 * sizeof(float));
    assert_memory_equal(seen.zeros, "\x03\x00", 2);
    assert_memory_equal(seen.codes, "\xf0\x73\x1f\x32", 4);
}

TEST(floats_are_converted)
{
    seen_matrix seen;
    assert_ok(quantize_row(named("f16"), (float[]){1, -2049}, 2, &seen));
    assert_memory_equal(seen.codes, ((uint16_t[]){0x3c00, 0xe800}), 4);
    assert_fails(quantize_row(named("f16"), (float[]){1, -70000}, 2, &seen), MOE_ERROR_FORMAT, "too large for f16");
}

TEST(what_cannot_be_quantized_is_refused)
{
    seen_matrix seen;
    for (size_t i = 0; i < MOE_COUNT_OF(names); i++) {
        assert_fails(quantize_row(named(names[i]), (float[]){1, i % 2 ? NAN : -INFINITY}, 2, &seen), MOE_ERROR_FORMAT,
                     "the up projection of expert 0: row 0 holds");
    }
    assert_fails(quantize_row(int4(2, MOE_FORMAT_STATIC_INPUT), (float[]){1, 2}, 2, &seen), MOE_ERROR_UNSUPPORTED,
                 "calibration");
    moe_format narrow_scales = int4(2, 0);
    narrow_scales.scale_type = MOE_FP8_E4M3;
    assert_fails(quantize_row(narrow_scales, (float[]){1, 7500}, 2, &seen), MOE_ERROR_FORMAT, "too large for fp8_e4m3");
    model *m = to_be_quantized(named("mxfp4"), 32, 32);
    m->config.flags = 0;
    assert_fails(spy_on(&m->config, &m->weights, MOE_ROLE_UP, 0, &seen), MOE_ERROR_ARGUMENT,
                 "is bf16, but the config says mxfp4: they differ in element; MOE_LAYER_QUANTIZE");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        UNIT_TEST(codes_and_scales_are_the_librarys),
        UNIT_TEST(so_are_those_of_every_shard),
        UNIT_TEST(a_shared_expert_that_is_quantized_fuses),
        UNIT_TEST(zero_points_use_the_whole_range),
        UNIT_TEST(floats_are_converted),
        UNIT_TEST(what_cannot_be_quantized_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
