/* Most changes to the bytes of JSON only break its syntax, so most of ours are made to its values instead. */
#include "input.h"

#include "base/numeric.h"

#include <json.h>
#include <json_visit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t most);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_bytes, const uint8_t *second, size_t second_bytes,
                                 uint8_t *out, size_t most, unsigned seed);

static size_t below(size_t bound)
{
    return (size_t)random() % bound;
}

#define ONE_OF(list) ((list)[below(MOE_COUNT_OF(list))])

/* ---- New values ---- */

static const char *random_word(void)
{
    static char words[2048][64];
    static size_t count;
    if (count == 0) {
        FILE *file = getenv("MOE_FUZZ_WORDS") ? fopen(getenv("MOE_FUZZ_WORDS"), "r") : NULL;
        require(file);
        while (count < MOE_COUNT_OF(words) && fscanf(file, "%63s", words[count]) == 1)
            count++;
        require(fclose(file) == 0 && count > 0);
    }
    return words[below(count)];
}

/* The result lasts until the next call. */
static const char *changed_text(const char *old)
{
    static const char *const pieces[] = {"re:",       "-:",       ".*",  "*",   "\\.", "(1|2)", "[0-3]",
                                         "+",         "(.*)*",    "$",   "../", "./",  "/",     "\033",
                                         "layers.1.", "experts.", "\\d", "1.",  "x16", "?"};
    static char text[512];
    const int cut = (int)below(strnlen(old, 200) + 1);
    const char *last_dot = strrchr(old, '.');
    switch (below(4)) {
    case 0:
        snprintf(text, sizeof text, "%.*s%s%.200s", cut, old, ONE_OF(pieces), old + cut);
        break;
    case 1:
        snprintf(text, sizeof text, "%s%.200s", ONE_OF(pieces), old);
        break;
    case 2:
        snprintf(text, sizeof text, "%.*s%s", last_dot ? (int)(last_dot - old) + 1 : 0, old, random_word());
        break;
    default:
        snprintf(text, sizeof text, "%s", old);
        text[LLVMFuzzerMutate((uint8_t *)text, strlen(text), sizeof text - 1)] = '\0';
    }
    return text;
}

static json_object *copy_of(json_object *value)
{
    json_object *copy = NULL;
    json_object_deep_copy(value, &copy, NULL);
    return copy;
}

static json_object *changed_value(json_object *old)
{
    static const char *const literals[] = {"null",       "true",
                                           "false",      "[]",
                                           "{}",         "\"\"",
                                           "-1",         "0",
                                           "1",          "2",
                                           "3",          "4",
                                           "8",          "16",
                                           "32",         "64",
                                           "128",        "1024",
                                           "4096",       "4097",
                                           "0.5",        "NaN",
                                           "Infinity",   "1e-46",
                                           "3e38",       "1e39",
                                           "[1,1]",      "[0]",
                                           "[32,16]",    "262144",
                                           "262145",     "2147483648",
                                           "4294967296", "4503599627370496"};
    const int64_t number = json_object_get_int64(old) % (INT64_C(1) << 60);
    const int64_t near[] = {number + 1, number - 1, number * 2, number / 2};
    const size_t choice = below(8);
    if (choice < 4 && json_object_is_type(old, json_type_int))
        return json_object_new_int64(near[choice]);
    if (choice < 4 && json_object_is_type(old, json_type_string))
        return json_object_new_string(changed_text(json_object_get_string(old)));
    if (choice == 4) {
        json_object *list = json_object_new_array();
        json_object_array_add(list, copy_of(old));
        return list;
    }
    return choice % 2 ? json_object_new_string(random_word()) : json_tokener_parse(ONE_OF(literals));
}

/* ---- Places in a tree ---- */

typedef struct place {
    json_object *parent; /* NULL if there is no place */
    json_object *value;
    char key[256]; /* in an object */
    size_t index;  /* in a list */
    size_t seen;
    const char *wanted_key; /* NULL for any */
} place;

static int consider(json_object *value, int flags, json_object *parent, const char *key, size_t *index, void *context)
{
    place *found = context;
    const bool suits = !found->wanted_key || (key && strcmp(key, found->wanted_key) == 0);
    if (parent && flags != JSON_C_VISIT_SECOND && suits && below(++found->seen) == 0) {
        found->parent = parent;
        found->value = value;
        found->index = index ? *index : 0;
        snprintf(found->key, sizeof found->key, "%s", key ? key : "");
    }
    return JSON_C_VISIT_RETURN_CONTINUE;
}

static place random_place(json_object *root, const char *wanted_key)
{
    place found = {.wanted_key = wanted_key};
    json_c_visit(root, 0, consider, &found);
    return found;
}

static void put(const place *at, const char *key, json_object *value)
{
    if (json_object_is_type(at->parent, json_type_object))
        json_object_object_add(at->parent, key, value);
    else
        json_object_array_put_idx(at->parent, key == at->key ? at->index : json_object_array_length(at->parent), value);
}

static void drop(const place *at)
{
    if (json_object_is_type(at->parent, json_type_object))
        json_object_object_del(at->parent, at->key);
    else
        json_object_array_del_idx(at->parent, at->index, 1);
}

static void change(json_object *root)
{
    /* Most of a config is of no concern to the reader, and most of the reader is about quantization. */
    json_object *quantization = json_object_object_get(root, "quantization_config");
    const place at = random_place(quantization && below(2) ? quantization : root, NULL);
    if (!at.parent)
        return;
    switch (below(8)) {
    case 0:
        drop(&at);
        break;
    case 1:
        put(&at, random_word(), changed_value(NULL));
        break;
    case 2:
        put(&at, changed_text(at.key), copy_of(at.value));
        if (below(2))
            drop(&at);
        break;
    case 3:
        put(&at, at.key, copy_of(random_place(root, below(2) && at.key[0] ? at.key : NULL).value));
        break;
    default:
        put(&at, at.key, changed_value(at.value));
    }
}

/* Gives a header's tensors the offsets that their shapes need, so that a new shape gets past the first checks. */
static void lay_out(json_object *header)
{
    uint64_t offset = 0;
    json_object_object_foreach(header, name, entry)
    {
        (void)name;
        json_object *shape = json_object_object_get(entry, "shape");
        const char *dtype = json_object_get_string(json_object_object_get(entry, "dtype"));
        if (!dtype || !json_object_is_type(shape, json_type_array))
            continue;
        uint64_t bits = strtoul(dtype + strcspn(dtype, "0123456789"), NULL, 10);
        for (size_t i = 0; i < json_object_array_length(shape); i++)
            bits *= (uint64_t)json_object_get_int64(json_object_array_get_idx(shape, i));
        json_object *offsets = json_object_new_array();
        json_object_array_add(offsets, json_object_new_uint64(offset));
        json_object_array_add(offsets, json_object_new_uint64(offset += bits / 8));
        json_object_object_add(entry, "data_offsets", offsets);
    }
}

/* ---- Inputs ---- */

/* One of an input's sections as an object, or NULL. */
static json_object *parse_section(const uint8_t *data, size_t bytes, section *chosen)
{
    const input parts = input_split(data, bytes);
    if (parts.count == 0)
        return NULL;
    *chosen = parts.sections[below(parts.count)];
    char *text = strndup(chosen->text, chosen->bytes);
    json_object *root = json_tokener_parse(text);
    free(text);
    if (json_object_is_type(root, json_type_object))
        return root;
    json_object_put(root);
    return NULL;
}

/* Writes the tree over its section, and releases it. Returns the input's length, or 0 if there is no room. */
static size_t replace_section(uint8_t *data, size_t bytes, size_t most, const section *old, json_object *root)
{
    if (below(4))
        lay_out(root);
    size_t length = 0;
    const char *text = json_object_to_json_string_length(root, JSON_C_TO_STRING_PLAIN, &length);
    const size_t start = (size_t)((const uint8_t *)old->text - data);
    const size_t total = bytes - old->bytes + length;
    if (total <= most) {
        memmove(data + start + length, data + start + old->bytes, bytes - start - old->bytes);
        memcpy(data + start, text, length);
    }
    json_object_put(root);
    return total <= most ? total : 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t most, unsigned seed)
{
    srandom(seed);
    section chosen;
    json_object *root = below(6) ? parse_section(data, bytes, &chosen) : NULL;
    if (!root)
        return LLVMFuzzerMutate(data, bytes, most);
    change(root);
    return replace_section(data, bytes, most, &chosen, root);
}

/* Grafts a member of the second input into the first: in the place of its namesake, or else anywhere. */
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_bytes, const uint8_t *second, size_t second_bytes,
                                 uint8_t *out, size_t most, unsigned seed)
{
    if (first_bytes > most)
        return 0;
    srandom(seed);
    memcpy(out, first, first_bytes);
    section chosen;
    json_object *donor = parse_section(second, second_bytes, &chosen);
    json_object *root = donor ? parse_section(out, first_bytes, &chosen) : NULL;
    if (root) {
        const place from = random_place(donor, below(8) ? NULL : "quantization_config");
        place to = random_place(root, from.key);
        if (!to.parent)
            to = random_place(root, NULL);
        if (to.parent)
            put(&to, from.key, copy_of(from.value));
    }
    json_object_put(donor);
    return root ? replace_section(out, first_bytes, most, &chosen, root) : 0;
}
