#include "checkpoint/gguf/keys.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>

const uint8_t moe_gguf_value_bytes[MOE_GGUF_NUM_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

const moe_gguf_key *moe_gguf_find_key(const moe_gguf_keys *keys, const char *name, moe_fault *fault)
{
    const moe_gguf_key *found = NULL;
    const size_t bytes = strlen(name);
    for (size_t i = 0; i < keys->count && !fault->status; i++) {
        const moe_gguf_key *key = &keys->list[i];
        if (key->name.bytes != bytes || memcmp(key->name.data, name, bytes) != 0)
            continue;
        if (found)
            moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s is there twice", keys->path, name);
        found = key;
    }
    return fault->status ? NULL : found;
}

static double decode_number(uint32_t type, const char *data)
{
    union {
        uint64_t bits;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } value = {0};
    memcpy(&value, data, moe_gguf_value_bytes[type]);
    switch (type) {
    case MOE_GGUF_I8:
        return value.i8;
    case MOE_GGUF_I16:
        return value.i16;
    case MOE_GGUF_I32:
        return value.i32;
    case MOE_GGUF_I64:
        return (double)value.i64;
    case MOE_GGUF_F32:
        return value.f32;
    case MOE_GGUF_F64:
        return value.f64;
    default:
        return (double)value.bits;
    }
}

/* 0 with a fault. */
static double read_number(const moe_gguf_keys *keys, const moe_gguf_key *key, uint32_t index, moe_fault *fault)
{
    if (key->type == MOE_GGUF_TEXT)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %.*s is a text; it must be a number", keys->path,
                      moe_gguf_shown(key->name), key->name.data);
    if (key->is_array && index >= key->count)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %.*s has %" PRIu64 " items, and none for layer %u", keys->path,
                      moe_gguf_shown(key->name), key->name.data, key->count, index);
    return fault->status
               ? 0
               : decode_number(key->type,
                               key->data + (key->is_array ? index * (size_t)moe_gguf_value_bytes[key->type] : 0));
}

float moe_gguf_number(const moe_gguf_keys *keys, const char *name, uint32_t index, float fallback, moe_fault *fault)
{
    const moe_gguf_key *key = moe_gguf_find_key(keys, name, fault);
    const double value = key ? read_number(keys, key, index, fault) : fallback;
    if (value == 0 || (value >= FLT_MIN && value <= FLT_MAX))
        return (float)value;
    moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s is %g; it must be 0, or positive and within the normal range of f32",
                  keys->path, name, value);
    return fallback;
}

uint32_t moe_gguf_count(const moe_gguf_keys *keys, const char *name, uint32_t index, uint32_t least, uint32_t most,
                        uint32_t fallback, moe_fault *fault)
{
    const moe_gguf_key *key = moe_gguf_find_key(keys, name, fault);
    const double value = key ? read_number(keys, key, index, fault) : fallback;
    if (!fault->status && value >= least && value <= most && value == floor(value))
        return (uint32_t)value;
    if (!key)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the key %s is missing", keys->path, name);
    else if (least == most)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s is %.15g; it must be %u", keys->path, name, value, least);
    else
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s is %.15g; it must be a whole number from %u to %u", keys->path,
                      name, value, least, most);
    return least;
}

void moe_gguf_text(const moe_gguf_keys *keys, const char *name, char *text, size_t size, moe_fault *fault)
{
    const moe_gguf_key *key = moe_gguf_find_key(keys, name, fault);
    text[0] = '\0';
    if (!key || key->type != MOE_GGUF_TEXT || key->is_array)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the key %s is %s", keys->path, name,
                      key ? "not a text" : "missing");
    else
        (void)snprintf(text, size, "%.*s", (int)MOE_MIN(key->count, size), key->data);
}
