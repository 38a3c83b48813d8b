/* The keys of a GGUF header, and their values. */
#ifndef MOE_CHECKPOINT_GGUF_KEYS_H
#define MOE_CHECKPOINT_GGUF_KEYS_H

#include "base/numeric.h"
#include "checkpoint/bounds.h"
#include "checkpoint/files.h"

/* The types of values, as GGUF numbers them. */
enum {
    MOE_GGUF_U8,
    MOE_GGUF_I8,
    MOE_GGUF_U16,
    MOE_GGUF_I16,
    MOE_GGUF_U32,
    MOE_GGUF_I32,
    MOE_GGUF_F32,
    MOE_GGUF_BOOL,
    MOE_GGUF_TEXT,
    MOE_GGUF_ARRAY,
    MOE_GGUF_U64,
    MOE_GGUF_I64,
    MOE_GGUF_F64,
    MOE_GGUF_NUM_VALUE_TYPES
};

/* For a text, those of its length. */
extern const uint8_t moe_gguf_value_bytes[MOE_GGUF_NUM_VALUE_TYPES];

/* Its name and values lie in a mapped file. */
typedef struct moe_gguf_key {
    moe_bytes name;
    uint32_t type; /* of the value, or of an array's items */
    bool is_array;
    uint64_t count; /* of items, or of a text's bytes */
    const char *data;
} moe_gguf_key;

typedef struct moe_gguf_keys {
    const char *path;
    moe_gguf_key *list;
    size_t count;
} moe_gguf_keys;

/* How much of a name a message shows, for "%.*s". */
static inline int moe_gguf_shown(moe_bytes text)
{
    return (int)MOE_MIN(text.bytes, MOE_GGUF_NAME_BYTES);
}

/* NULL if there is none. Two are a fault. */
const moe_gguf_key *moe_gguf_find_key(const moe_gguf_keys *keys, const char *name, moe_fault *fault);

/* A number that is finite and not negative, or a switch; of an array, item `index`. */
float moe_gguf_number(const moe_gguf_keys *keys, const char *name, uint32_t index, float fallback, moe_fault *fault);

/* The same, which must be whole and in a range. Without the key, `fallback` must be in that range too. */
uint32_t moe_gguf_count(const moe_gguf_keys *keys, const char *name, uint32_t index, uint32_t least, uint32_t most,
                        uint32_t fallback, moe_fault *fault);

/* Copies a text that must be there, as far as it fits. */
void moe_gguf_text(const moe_gguf_keys *keys, const char *name, char *text, size_t size, moe_fault *fault);

#endif
