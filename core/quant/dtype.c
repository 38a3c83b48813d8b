/* Element types: their names and widths, and conversion between the floating-point ones. */
#include "quant/dtype.h"

#include "base/error.h"
#include "base/numeric.h"

#define BLOCK_NAME(name, text, ...) [MOE_BLOCK_##name] = (text),

static const char *const names[] = {[MOE_DTYPE_NONE] = "none",   [MOE_F32] = "f32",
                                    [MOE_F16] = "f16",           [MOE_BF16] = "bf16",
                                    [MOE_INT4] = "int4",         [MOE_INT8] = "int8",
                                    [MOE_FP8_E4M3] = "fp8_e4m3", [MOE_FP4_E2M1] = "fp4_e2m1",
                                    [MOE_E8M0] = "e8m0",         [MOE_UINT4] = "uint4",
                                    [MOE_UINT8] = "uint8",       [MOE_INT32] = "int32",
                                    [MOE_INT64] = "int64",       [MOE_INT2] = "int2",
                                    [MOE_INT3] = "int3",         [MOE_INT5] = "int5",
                                    [MOE_INT6] = "int6",         [MOE_UINT2] = "uint2",
                                    [MOE_UINT3] = "uint3",       [MOE_UINT5] = "uint5",
                                    [MOE_UINT6] = "uint6",       MOE_EACH_BLOCK_TYPE(BLOCK_NAME)};

const char *moe_dtype_label(moe_dtype type)
{
    return (size_t)type < MOE_COUNT_OF(names) && names[type] ? names[type] : "unknown";
}

const char *moe_dtype_name(moe_dtype type)
{
    return type == MOE_DTYPE_NONE ? "unknown" : moe_dtype_label(type);
}

uint32_t moe_dtype_bits(moe_dtype type)
{
    return moe_type_bits(type);
}

uint32_t moe_dtype_block_cols(moe_dtype type)
{
    return moe_block_describe(type).cols;
}

uint32_t moe_dtype_block_bytes(moe_dtype type)
{
    return moe_block_describe(type).bytes;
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

static void pack_nibbles(uint8_t *restrict to, const uint8_t *restrict from, size_t count)
{
    for (size_t i = 0; i < count / 2; i++)
        to[i] = (uint8_t)(from[2 * i] | from[2 * i + 1] << 4);
    if (count % 2)
        to[count / 2] = from[count - 1];
}

void moe_pack_codes(uint8_t *restrict to, const uint8_t *restrict from, size_t count, uint32_t bits)
{
    if (bits == 4) {
        pack_nibbles(to, from, count);
        return;
    }
    uint32_t pending = 0, filled = 0;
    for (size_t i = 0; i < count; i++) {
        pending |= (uint32_t)from[i] << filled;
        filled += bits;
        if (filled >= 8) {
            *to++ = (uint8_t)pending;
            pending >>= 8;
            filled -= 8;
        }
    }
    if (filled)
        *to = (uint8_t)pending;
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
