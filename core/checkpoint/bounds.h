/* What a checkpoint may bring. Each limit is above what published models need, and docs/limits.md lists them. */
#ifndef MOE_CHECKPOINT_BOUNDS_H
#define MOE_CHECKPOINT_BOUNDS_H

enum {
    MOE_MAX_LAYERS = 1024,
    MOE_MAX_JSON_BYTES = 128 << 20,
    MOE_MAX_JSON_VALUES = 1200000,
    MOE_MAX_JSON_CONTAINERS = 200000, /* json-c takes nearly a kilobyte for each object */
    MOE_MAX_JSON_DEPTH = 32,
    MOE_MAX_HEADER_BYTES = 100 << 20,
    MOE_MAX_TENSORS = 1000000, /* in one header */
    MOE_MAX_SHARDS = 4096,
    MOE_MAX_VARIANT_BYTES = 200, /* so that the files of a variant have legal names */
    MOE_NAME_BYTES = 256,        /* of a module; the layer's number lies in the first half */
    MOE_MAX_RANK = 8,
    MOE_MAX_RULES = 200000, /* also the most entries of any list or object that is gone through */
    MOE_MAX_PATTERN_BYTES = 65536,
    MOE_MAX_COMPILED_BYTES = 64 << 20, /* of all regular expressions together */
    MOE_MAX_MATCH_STEPS = 1 << 19,     /* of one regular expression on one name */
    MOE_MAX_LAYER_STEPS = 1 << 26,     /* of all patterns on the names of one layer */
    MOE_GGUF_MAX_PARTS = 1024,
    MOE_GGUF_MAX_KEYS = 4096,       /* of one part */
    MOE_GGUF_MAX_TENSORS = 1 << 17, /* of all parts */
    MOE_GGUF_NAME_BYTES = 128       /* of a tensor, with its 0 */
};

#endif
