/* The fields of a text model's config, as its family defines them.
 *
 * A family lists its fields as a JSON object. Each key is one that transformers reads, with its aliases after bars, and
 * its value is what transformers assumes if the key is absent. A key that starts with '?' is one that transformers
 * ignores, but that the publisher's own code follows. */
#ifndef MOE_CHECKPOINT_FIELDS_H
#define MOE_CHECKPOINT_FIELDS_H

#include "checkpoint/json.h"

/* A few configs can be read in two ways. The tensors then tell which is meant. */
typedef enum moe_reading {
    MOE_AS_TRANSFORMERS, /* an alias wins over its key, and '?' keys are ignored */
    MOE_AS_WRITTEN       /* a key wins over its aliases, and '?' keys count */
} moe_reading;

typedef struct moe_fields {
    moe_json config;
    moe_json root;       /* the whole of config.json, which may be the same */
    json_object *listed; /* the family's object */
    moe_reading reading;
} moe_fields;

/* `keys` are what the families call one thing, such as "n_shared_experts|num_shared_experts". A key may be a path, with
 * dots. The result is absent if this family has no such field, or if the config sets it to null. Aliases that disagree
 * are a fault. */
moe_json moe_field(const moe_fields *fields, const char *keys);

/* The same for a size that tensors show. Among aliases that disagree, the reading chooses. */
moe_json moe_size_field(const moe_fields *fields, const char *keys);

/* Whether transformers reads such a field in this family. */
bool moe_has_field(const moe_fields *fields, const char *keys);

/* Whether the config leaves out such a field under all of its aliases, so that the default counts. */
bool moe_field_is_default(const moe_fields *fields, const char *keys);

/* Refuses a per_layer_config that overrides one of the fields. */
void moe_forbid_overrides(const moe_fields *fields);

#endif
