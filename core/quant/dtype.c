/* Element types: their names and widths, and conversion between the floating-point ones. */
#include "quant/dtype.h"

#include "base/error.h"
#include "base/numeric.h"

static const struct {
    const char *name;
    uint32_t bits;
} dtypes[] = {
    [MOE_DTYPE_NONE] = {"none", 0},   [MOE_F32] = {"f32", 32},          [MOE_F16] = {"f16", 16},
    [MOE_BF16] = {"bf16", 16},        [MOE_INT4] = {"int4", 4},         [MOE_INT8] = {"int8", 8},
    [MOE_FP8_E4M3] = {"fp8_e4m3", 8}, [MOE_FP4_E2M1] = {"fp4_e2m1", 4}, [MOE_E8M0] = {"e8m0", 8},
    [MOE_UINT4] = {"uint4", 4},       [MOE_UINT8] = {"uint8", 8},       [MOE_INT32] = {"int32", 32},
    [MOE_INT64] = {"int64", 64},
};

const char *moe_dtype_name(moe_dtype type)
{
    return type != MOE_DTYPE_NONE && (size_t)type < MOE_COUNT_OF(dtypes) ? dtypes[type].name : "unknown";
}

const char *moe_dtype_label(moe_dtype type)
{
    return (size_t)type < MOE_COUNT_OF(dtypes) ? dtypes[type].name : "unknown";
}

uint32_t moe_dtype_bits(moe_dtype type)
{
    return (size_t)type < MOE_COUNT_OF(dtypes) ? dtypes[type].bits : 0;
}

/* In these two, each type has a loop of its own so that the compiler vectorizes it. */
void moe_decode_floats(float *restrict to, moe_dtype type, const void *restrict from, size_t count)
{
    const uint8_t *bytes = from;
    switch (type) {
    case MOE_BF16:
        for (size_t i = 0; i < count; i++)
            to[i] = moe_load_float(MOE_BF16, from, i);
        break;
    case MOE_F16:
        for (size_t i = 0; i < count; i++)
            to[i] = moe_load_float(MOE_F16, from, i);
        break;
    case MOE_FP8_E4M3:
        for (size_t i = 0; i < count; i++)
            to[i] = moe_fp8_e4m3_decode(bytes[i]);
        break;
    case MOE_E8M0:
        for (size_t i = 0; i < count; i++)
            to[i] = moe_e8m0_decode(bytes[i]);
        break;
    default:
        memcpy(to, from, count * sizeof *to);
    }
}

void moe_encode_floats(moe_dtype type, void *restrict to, const float *restrict from, size_t count)
{
    uint8_t *bytes = to;
    switch (type) {
    case MOE_BF16:
        for (size_t i = 0; i < count; i++)
            moe_store_float(MOE_BF16, to, i, from[i]);
        break;
    case MOE_F16:
        for (size_t i = 0; i < count; i++)
            moe_store_float(MOE_F16, to, i, from[i]);
        break;
    case MOE_FP8_E4M3:
        for (size_t i = 0; i < count; i++)
            bytes[i] = moe_fp8_e4m3_encode(from[i]);
        break;
    default:
        memcpy(to, from, count * sizeof *from);
    }
}

void moe_pack_nibbles(uint8_t *restrict to, const uint8_t *restrict from, size_t count)
{
    for (size_t i = 0; i < count / 2; i++)
        to[i] = (uint8_t)(from[2 * i] | from[2 * i + 1] << 4);
    if (count % 2)
        to[count / 2] = from[count - 1];
}

moe_status moe_convert(moe_dtype to_type, void *to, moe_dtype from_type, const void *from, uint64_t count,
                       moe_error *error)
{
    if (!moe_is_float(to_type) || !moe_is_float(from_type))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot convert %s to %s: both must be f32, f16 or bf16",
                        moe_dtype_label(from_type), moe_dtype_label(to_type));
    if (count && (!to || !from))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "cannot convert %s a NULL array", to ? "from" : "into");

    float wide[512];
    for (uint64_t done = 0; done < count; done += MOE_COUNT_OF(wide)) {
        const size_t step = MOE_MIN(count - done, MOE_COUNT_OF(wide));
        moe_decode_floats(wide, from_type, (const char *)from + moe_row_bytes(from_type, done), step);
        moe_encode_floats(to_type, (char *)to + moe_row_bytes(to_type, done), wide, step);
    }
    return MOE_OK;
}
