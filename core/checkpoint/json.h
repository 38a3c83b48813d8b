/* JSON values that know where they came from, so that every complaint names the file and the field. A null is an
 * absent value, 128.0 is 128, and names are compared in any letter case. */
#ifndef MOE_CHECKPOINT_JSON_H
#define MOE_CHECKPOINT_JSON_H

#include "checkpoint/fault.h"

#include <json-c/json.h>

typedef struct moe_json {
    json_object *value; /* borrowed; NULL if absent */
    moe_fault *fault;
    const char *file;
    char field[200]; /* such as "quantization_config.ignore[3]" */
} moe_json;

/* Members of an absent object are absent. `key` may list alternatives, as "dtype|torch_dtype": the first that is
 * present counts. */
moe_json moe_json_get(moe_json object, const char *key);

/* An absent list is empty. */
size_t moe_json_length(moe_json list);
moe_json moe_json_at(moe_json list, size_t index);

/* A value for all layers, or a layer's own from a list. */
moe_json moe_json_for_layer(moe_json json, uint32_t layer);

/* Visits the values of a list, and of the lists in it. Any other value that is present is visited itself. */
void moe_json_each(moe_json json, void (*visit)(moe_json value, void *context), void *context);

/* Walks an object in file order:
 *
 *     for (moe_json_member member = {0}; moe_json_next(object, &member);) */
typedef struct moe_json_member {
    struct lh_entry *entry;
    const char *key;
    moe_json value;
} moe_json_member;

bool moe_json_next(moe_json object, moe_json_member *member);

/* The same without passing over nulls, for an object whose keys have a meaning of their own. */
bool moe_json_next_key(moe_json object, moe_json_member *member);

/* Shares another object's member with this one. */
void moe_json_add(moe_json object, const moe_json_member *member);

static inline bool moe_json_has_type(moe_json json, json_type type)
{
    return json_object_is_type(json.value, type);
}

/* Each gives `fallback` for an absent value, and for a wrong one after a fault. */
int64_t moe_json_integer(moe_json json, int64_t least, int64_t most, int64_t fallback);
float moe_json_number(moe_json json, float fallback); /* finite and not negative */
bool moe_json_flag(moe_json json, bool fallback);
const char *moe_json_text(moe_json json, const char *fallback);

/* Passes the value on, with a fault if it is absent. */
moe_json moe_json_required(moe_json json);

/* A required number above 0. */
float moe_json_positive(moe_json json);

/* A required count, from 1 to `most`. */
uint32_t moe_json_count(moe_json json, uint32_t most);

/* Whether `name` is among `names`, which are separated by '|'. */
bool moe_name_in(const char *name, const char *names);

/* Whether a value is a text among `names`. */
bool moe_json_is(moe_json json, const char *names);

/* Whether a value is positive infinity, which is how a config says "no limit". */
bool moe_json_is_infinite(moe_json json);

/* Whether a setting is in use: anything but null, false, "", [] and an object of nulls. */
bool moe_json_is_set(moe_json json);

/* Faults that read "FILE: FIELD is VALUE: cause". The first is for nonsense, the second for what we cannot compute. */
void moe_json_invalid(moe_json json, const char *format, ...) MOE_PRINTF(2);
void moe_json_refuse(moe_json json, const char *cause);

/* A fault if two settings for one thing are both present, and differ. */
void moe_json_agree(moe_json one, moe_json other);

/* Refuses a value that is present and not among `names`. */
void moe_json_expect(moe_json json, const char *names);

/* Refuses a setting that is in use. `what` is a plural, such as "rotations". */
void moe_json_forbid(moe_json json, const char *what);

#endif
