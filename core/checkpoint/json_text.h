/* Between JSON text and values, within the limits of bounds.h. */
#ifndef MOE_CHECKPOINT_JSON_TEXT_H
#define MOE_CHECKPOINT_JSON_TEXT_H

#include "checkpoint/json.h"

/* Reads a file that holds one object. The caller releases the result's value with json_object_put. */
moe_json moe_json_read(const char *path, moe_fault *fault);

/* The same for a text in memory. `name` stands for the file in messages, and must outlive the result. */
moe_json moe_json_read_text(const char *text, size_t bytes, const char *name, moe_fault *fault);

/* What a text would cost to parse, found without allocating. */
typedef struct moe_json_size {
    size_t values;
    size_t containers;
    size_t members;        /* of the outermost object */
    size_t largest_member; /* in values */
} moe_json_size;

moe_json_size moe_json_measure(const char *text, size_t bytes);

/* Parses the value at text[*offset] and moves past it and any space after it. The caller releases the result. */
json_object *moe_json_parse(const char *text, size_t bytes, size_t *offset, const char *file, moe_fault *fault);

/* A value as text, for the caller to free. NULL with a fault. */
char *moe_json_print(moe_json json);

#endif
