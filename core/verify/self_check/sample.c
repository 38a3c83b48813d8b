#include "verify/self_check/sample.h"

#include "base/error.h"
#include "base/numeric.h"
#include "quant/dtype.h"
#include "verify/random_blocks.h"

/* With a global scale, the block scales sit at this power of two, well inside FP8's normal range. */
#define BLOCK_SCALE_EXPONENT 2

static uint32_t next_bits(moe_sampler *sampler)
{
    /* Knuth's linear congruential generator, whose high bits are the good ones. */
    sampler->state = sampler->state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(sampler->state >> 32);
}

uint32_t moe_sample_below(moe_sampler *sampler, uint32_t bound)
{
    return (uint32_t)((uint64_t)next_bits(sampler) * bound >> 32);
}

float moe_sample_value(moe_sampler *sampler)
{
    return (float)((int32_t)(next_bits(sampler) >> 24) - 128) / 128;
}

static moe_status make_array(moe_sampler *sampler, moe_array *array, moe_dtype type, uint64_t rows, uint32_t cols,
                             uint8_t **data, moe_error *error)
{
    const size_t stride = moe_round_up(moe_row_bytes(type, cols), moe_is_low_bit(type) ? sizeof(uint32_t) : 1);
    void *memory = NULL;
    MOE_TRY(moe_arena_allocate(sampler->arena, MOE_MEMORY_HOST, rows * stride, &memory, error));
    *array = (moe_array){memory, (int64_t)stride, (int64_t)moe_row_bytes(type, 1), type,
                         moe_dtype_bits(type) == 4 ? MOE_PACK_COLS_8 : MOE_PACK_NONE};
    if (moe_is_low_bit(type)) {
        array->col_stride_bytes = sizeof(uint32_t);
        array->packing = MOE_PACK_COLS_32_DENSE;
    }
    *data = memory;
    return MOE_OK;
}

/* Floating-point elements and blocks have values of about `size`; any bits will do for the others. */
static moe_status sample_array(moe_sampler *sampler, moe_array *array, moe_dtype type, uint64_t rows, uint32_t cols,
                               float size, moe_error *error)
{
    uint8_t *data = NULL;
    MOE_TRY(make_array(sampler, array, type, rows, cols, &data, error));
    if (moe_is_float(type)) {
        for (uint64_t i = 0; i < rows * cols; i++)
            moe_store_float(type, data, i, moe_sample_value(sampler) * size);
        return MOE_OK;
    }
    for (uint64_t i = 0; i < rows * (uint64_t)array->row_stride_bytes; i++)
        data[i] = type == MOE_FP8_E4M3 ? moe_fp8_e4m3_encode(moe_sample_value(sampler) * 8)
                                       : (uint8_t)(next_bits(sampler) >> 24);
    if (moe_is_block_type(type))
        moe_shape_random_blocks(type, data, rows * cols / moe_dtype_block_cols(type), size / 2);
    return MOE_OK;
}

/* Scales of 1/2 to 2 times a power of two, with as much of a mantissa as every scale type holds. */
static moe_status sample_scales(moe_sampler *sampler, moe_matrix *matrix, int exponent, moe_error *error)
{
    const moe_format *format = &matrix->format;
    const uint64_t rows = moe_ceil_div(matrix->rows, format->block_rows);
    const uint32_t groups = moe_format_groups(format, matrix->cols);
    if (format->flags & MOE_FORMAT_GLOBAL_SCALE) {
        matrix->global_scale = ldexpf(1 + moe_sample_value(sampler) / 4, exponent - BLOCK_SCALE_EXPONENT);
        exponent = BLOCK_SCALE_EXPONENT;
    }
    uint8_t *data = NULL;
    MOE_TRY(make_array(sampler, &matrix->scales, MOE_F32, rows, groups, &data, error));
    for (uint64_t i = 0; i < rows * groups; i++) {
        const uint32_t bits = next_bits(sampler) >> 28;
        const float scale = ldexpf(1 + (float)(bits & 7) / 8, exponent - (int)(bits >> 3));
        moe_store_float(MOE_F32, data, i, moe_round_to(format->scale_type, scale));
    }
    if (!(format->flags & MOE_FORMAT_ZERO_POINTS))
        return MOE_OK;
    return sample_array(sampler, &matrix->zeros, format->element, rows, groups, 0, error);
}

static moe_status sample_group_map(moe_sampler *sampler, moe_matrix *matrix, moe_error *error)
{
    void *memory = NULL;
    MOE_TRY(moe_arena_allocate(sampler->arena, MOE_MEMORY_HOST, matrix->cols * sizeof(int32_t), &memory, error));
    int32_t *map = memory;
    for (uint32_t col = 0; col < matrix->cols; col++) {
        const uint32_t other = moe_sample_below(sampler, col + 1);
        map[col] = map[other];
        map[other] = (int32_t)(col / matrix->format.block_cols);
    }
    matrix->group_map = map;
    return MOE_OK;
}

static moe_status sample_ids(moe_sampler *sampler, moe_matrix *matrix, moe_error *error)
{
    uint8_t *data = NULL;
    MOE_TRY(make_array(sampler, &matrix->codes, MOE_INT32, matrix->rows, matrix->cols, &data, error));
    for (size_t i = 0; i < (size_t)matrix->rows * matrix->cols; i++)
        memcpy(data + i * sizeof(int32_t), &(uint32_t){moe_sample_below(sampler, sampler->op->route.num_experts)},
               sizeof(int32_t));
    return MOE_OK;
}

static moe_status draw_matrix(moe_sampler *sampler, moe_role role, moe_matrix *matrix, moe_error *error)
{
    const moe_expected expected = moe_op_need(sampler->op, role).expected;
    matrix->rows = expected.rows;
    matrix->cols = expected.cols;
    if (role == MOE_ROLE_TOKEN_TABLE)
        return sample_ids(sampler, matrix, error);
    matrix->format = expected.format ? *expected.format : (moe_format){.element = MOE_BF16};
    matrix->input_scale = 0x1p-4F;

    /* Weights reach about 2 / sqrt(cols), and factors 2; codes reach about 8, or half an integer's range. */
    const moe_dtype element = matrix->format.element;
    const int holds_factors =
        (role >= MOE_ROLE_ROUTER_SCALES && role <= MOE_ROLE_INPUT_NORM) || role == MOE_ROLE_SUM_NORM;
    const int exponent = holds_factors ? 1 : 1 - ilogbf((float)matrix->cols) / 2;
    MOE_TRY(sample_array(sampler, &matrix->codes, element, matrix->rows, matrix->cols, ldexpf(1, exponent), error));
    if (expected.bias)
        MOE_TRY(sample_array(sampler, &matrix->bias, MOE_BF16, matrix->rows, 1, 0.5F, error));
    if (moe_is_block_type(element))
        matrix->global_scale = 1 + moe_sample_value(sampler) / 4;
    if (!matrix->format.scale_type)
        return MOE_OK;
    MOE_TRY(sample_scales(sampler, matrix,
                          exponent - (moe_integer_bits(element) ? (int)moe_integer_bits(element) - 1 : 3), error));
    return matrix->format.flags & MOE_FORMAT_GROUP_MAP ? sample_group_map(sampler, matrix, error) : MOE_OK;
}

moe_status moe_sample_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    moe_sampler *sampler = context;
    const uint32_t slot = role <= MOE_ROLE_DOWN ? (uint32_t)moe_op_slot_of(sampler->op, expert) : 0;
    moe_matrix *drawn = &sampler->drawn[role][slot % MOE_DISTINCT_EXPERTS];
    if (!drawn->rows)
        MOE_TRY(draw_matrix(sampler, role, drawn, error));
    *matrix = *drawn;
    return MOE_OK;
}
