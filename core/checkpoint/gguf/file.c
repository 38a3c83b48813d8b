#include "checkpoint/gguf/file.h"

#include "base/blocks.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    TENSOR_F32 = 0,
    TENSOR_F16 = 1,
    TENSOR_I32 = 26,
    TENSOR_I64 = 27,
    TENSOR_BF16 = 30,
    DEFAULT_ALIGNMENT = 32,
    LEAST_ENTRY_BYTES = 13 /* of a key or a tensor */
};

static const char magic[4] = {'G', 'G', 'U', 'F'};

bool moe_is_gguf(const char *path)
{
    struct stat facts;
    if (stat(path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return fnmatch("*.gguf", path, FNM_CASEFOLD) == 0 && !moe_path_exists(path);
    char start[sizeof magic] = "";
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const bool has_magic =
        file >= 0 && read(file, start, sizeof start) == sizeof start && !memcmp(start, magic, sizeof start);
    if (file >= 0)
        close(file);
    return has_magic || fnmatch("*.gguf", path, FNM_CASEFOLD) == 0;
}

void moe_refuse_gguf_folder(const char *folder, moe_fault *fault)
{
    DIR *list = opendir(folder);
    if (!list)
        return;
    for (const struct dirent *entry; (entry = readdir(list));)
        if (fnmatch("@(!(*-of-*)|*-00001-of-*).gguf", entry->d_name, FNM_EXTMATCH) == 0)
            moe_fault_set(fault, MOE_ERROR_IO, "%s: has no config.json; a GGUF file, such as %s, must be named itself",
                          folder, entry->d_name);
    closedir(list);
}

/* ---- One header ---- */

typedef struct cursor {
    const moe_mapping *file;
    uint64_t at;
    moe_fault *fault;
} cursor;

/* Passes over `count` items, and returns where they start. NULL with a fault. */
static const char *take(cursor *c, uint64_t count, uint64_t item_bytes, const char *what)
{
    if (c->fault->status)
        return NULL;
    if (count > (c->file->bytes - c->at) / item_bytes)
        moe_fault_set(c->fault, MOE_ERROR_FORMAT,
                      "%s: the header is cut short or damaged: %s at byte %" PRIu64
                      " would run past the file's %zu bytes",
                      c->file->path, what, c->at, c->file->bytes);
    else if (c->at + count * item_bytes > MOE_MAX_HEADER_BYTES)
        moe_fault_set(c->fault, MOE_ERROR_UNSUPPORTED,
                      "%s: %s at byte %" PRIu64 " takes the header past its limit of %d bytes", c->file->path, what,
                      c->at, MOE_MAX_HEADER_BYTES);
    if (c->fault->status)
        return NULL;
    c->at += count * item_bytes;
    return c->file->data + c->at - count * item_bytes;
}

static uint64_t take_number(cursor *c, size_t bytes, const char *what)
{
    uint64_t value = 0;
    const char *from = take(c, 1, bytes, what);
    if (from)
        memcpy(&value, from, bytes);
    return value;
}

static moe_bytes take_text(cursor *c, const char *what)
{
    const uint64_t bytes = take_number(c, sizeof bytes, what);
    const char *data = take(c, bytes, 1, what);
    return data ? (moe_bytes){data, bytes} : (moe_bytes){"", 0};
}

static void take_key(cursor *c, moe_gguf_key *key)
{
    key->name = take_text(c, "the name of a key");
    key->type = (uint32_t)take_number(c, 4, "the type of a key");
    key->is_array = key->type == MOE_GGUF_ARRAY;
    key->type = key->is_array ? (uint32_t)take_number(c, 4, "the type of an array") : key->type;
    key->count = key->is_array ? take_number(c, 8, "the length of an array") : 1;
    if (key->type >= MOE_GGUF_NUM_VALUE_TYPES || key->type == MOE_GGUF_ARRAY) {
        moe_fault_set(c->fault, MOE_ERROR_FORMAT, "%s: %.*s: %u is not a type of value that is read", c->file->path,
                      moe_gguf_shown(key->name), key->name.data, key->type);
        return;
    }
    char what[MOE_GGUF_NAME_BYTES + 16];
    (void)snprintf(what, sizeof what, "the value of %.*s", moe_gguf_shown(key->name), key->name.data);
    if (key->type == MOE_GGUF_TEXT && !key->is_array) {
        const moe_bytes text = take_text(c, what);
        key->data = text.data;
        key->count = text.bytes;
        return;
    }
    cursor least = *c;
    key->data = take(key->type == MOE_GGUF_TEXT ? &least : c, key->count, moe_gguf_value_bytes[key->type], what);
    for (uint64_t i = 0; key->type == MOE_GGUF_TEXT && i < key->count && !c->fault->status; i++)
        take_text(c, what);
}

static moe_dtype tensor_type(uint32_t number)
{
    switch (number) {
    case TENSOR_F32:
        return MOE_F32;
    case TENSOR_F16:
        return MOE_F16;
    case TENSOR_BF16:
        return MOE_BF16;
    case TENSOR_I32:
        return MOE_INT32;
    case TENSOR_I64:
        return MOE_INT64;
    default: {
        const moe_dtype block = (moe_dtype)(MOE_BLOCK_BASE + MOE_MIN(number, MOE_BLOCK_BASE));
        return moe_is_block_type(block) ? block : MOE_DTYPE_NONE;
    }
    }
}

static void measure_tensor(moe_gguf_tensor *tensor, moe_fault *fault)
{
    const char *path = tensor->file->path;
    const moe_block_info block = moe_block_describe(tensor->type);
    if (block.cols && tensor->shape[0] % block.cols)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s: has %" PRIu64 " columns, but %s needs whole blocks of %u", path,
                      tensor->name, tensor->shape[0], moe_dtype_name(tensor->type), block.cols);
    tensor->bytes = block.cols ? block.bytes : moe_type_bits(tensor->type) / 8;
    for (int axis = 0; axis < MOE_GGUF_RANK; axis++) {
        const uint64_t count = tensor->shape[axis] / (axis == 0 && block.cols ? block.cols : 1);
        if (__builtin_mul_overflow(tensor->bytes, count, &tensor->bytes))
            moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s: its shape is larger than any file", path, tensor->name);
    }
}

static void take_tensor(cursor *c, moe_gguf_tensor *tensor)
{
    const moe_bytes name = take_text(c, "the name of a tensor");
    *tensor = (moe_gguf_tensor){.shape = {1, 1, 1, 1}, .file = c->file};
    memcpy(tensor->name, name.data, MOE_MIN(name.bytes, sizeof tensor->name - 1));
    if (strlen(tensor->name) != name.bytes)
        moe_fault_set(c->fault, MOE_ERROR_FORMAT, "%s: %s: a tensor's name must have at most %d bytes, and none of 0",
                      c->file->path, tensor->name, MOE_GGUF_NAME_BYTES - 1);
    const uint64_t rank = take_number(c, 4, "the rank of a tensor");
    if (rank > MOE_GGUF_RANK)
        moe_fault_set(c->fault, MOE_ERROR_FORMAT, "%s: %s: has %" PRIu64 " dimensions; the limit is %d", c->file->path,
                      tensor->name, rank, MOE_GGUF_RANK);
    for (uint64_t axis = 0; axis < MOE_MIN(rank, MOE_GGUF_RANK); axis++)
        tensor->shape[axis] = take_number(c, 8, "the shape of a tensor");
    tensor->type_number = (uint32_t)take_number(c, 4, "the type of a tensor");
    tensor->type = tensor_type(tensor->type_number);
    tensor->offset = take_number(c, 8, "the offset of a tensor");
    measure_tensor(tensor, c->fault);
}

static int by_offset(const void *first, const void *second)
{
    const moe_gguf_tensor *a = first, *b = second;
    return a->offset != b->offset ? (a->offset > b->offset) - (a->offset < b->offset)
                                  : (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* Makes their offsets count from the start of the file. */
static void place_tensors(moe_gguf_tensor *tensors, size_t count, uint64_t header_bytes, uint32_t alignment,
                          moe_fault *fault)
{
    const uint64_t start = moe_round_up(header_bytes, alignment);
    qsort(tensors, count, sizeof *tensors, by_offset);
    for (moe_gguf_tensor *t = tensors; t < tensors + count && !fault->status; t++) {
        const moe_mapping *file = t->file;
        const uint64_t room = file->bytes - MOE_MIN(start, file->bytes);
        if (t->offset % alignment)
            moe_fault_set(fault, MOE_ERROR_FORMAT,
                          "%s: %s: its offset, %" PRIu64 ", is not a multiple of the alignment, %u", file->path,
                          t->name, t->offset, alignment);
        if (t->offset > room || t->bytes > room - t->offset)
            moe_fault_set(fault, MOE_ERROR_FORMAT,
                          "%s: the file is cut short or damaged: %s has %" PRIu64 " bytes at offset %" PRIu64
                          ", but there are only %" PRIu64 " bytes of data",
                          file->path, t->name, t->bytes, t->offset, room);
        t->offset += start;
        if (t > tensors && t[-1].offset + t[-1].bytes > t->offset)
            moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s overlaps %s", file->path, t->name, t[-1].name);
    }
}

static void take_version(cursor *c)
{
    const char *start = c->file->bytes >= sizeof magic ? take(c, 1, sizeof magic, "the magic") : NULL;
    if (!start || memcmp(start, magic, sizeof magic) != 0)
        moe_fault_set(c->fault, MOE_ERROR_FORMAT, "%s: does not start with \"GGUF\", so it is no GGUF file",
                      c->file->path);
    const uint32_t version = (uint32_t)take_number(c, 4, "the version");
    if (version && version % 0x10000 == 0)
        moe_fault_set(c->fault, MOE_ERROR_UNSUPPORTED, "%s: is big-endian; only little-endian files are read",
                      c->file->path);
    if (version != 2 && version != 3)
        moe_fault_set(c->fault, MOE_ERROR_UNSUPPORTED, "%s: has GGUF version %u; versions 2 and 3 are read",
                      c->file->path, version);
}

static size_t take_count(cursor *c, const char *what, size_t most)
{
    const uint64_t count = take_number(c, 8, "a count");
    if (count > c->file->bytes / LEAST_ENTRY_BYTES)
        moe_fault_set(c->fault, MOE_ERROR_FORMAT,
                      "%s: the header is cut short or damaged: %zu bytes cannot hold %" PRIu64 " %s", c->file->path,
                      c->file->bytes, count, what);
    if (count > most)
        moe_fault_set(c->fault, MOE_ERROR_UNSUPPORTED, "%s: has %" PRIu64 " %s; the limit leaves room for %zu",
                      c->file->path, count, what, most);
    return c->fault->status ? 0 : count;
}

/* Adds a part's tensors to the set's. Its keys go to `own`, and are the caller's to free. */
static void read_part(moe_gguf *set, const moe_mapping *file, moe_gguf_keys *own, moe_fault *fault)
{
    cursor c = {file, 0, fault};
    take_version(&c);
    const size_t count = take_count(&c, "tensors", MOE_GGUF_MAX_TENSORS - set->num_tensors);
    const size_t num_keys = take_count(&c, "keys", MOE_GGUF_MAX_KEYS);
    own->path = file->path;
    own->list = moe_allocated(fault, calloc(num_keys + 1, sizeof *own->list));
    for (; own->list && own->count < num_keys && !fault->status; own->count++)
        take_key(&c, &own->list[own->count]);
    const uint32_t alignment = moe_gguf_count(own, "general.alignment", 0, 1, UINT32_MAX, DEFAULT_ALIGNMENT, fault);
    if (alignment & (alignment - 1))
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: general.alignment is %u; it must be a power of two", file->path,
                      alignment);
    moe_gguf_tensor *all =
        fault->status ? NULL
                      : moe_allocated(fault, realloc(set->tensors, (set->num_tensors + count + 1) * sizeof *all));
    if (!all)
        return;
    set->tensors = all;
    for (size_t i = 0; i < count && !fault->status; i++)
        take_tensor(&c, &all[set->num_tensors + i]);
    if (!fault->status)
        place_tensors(all + set->num_tensors, count, c.at, alignment, fault);
    set->num_tensors += count;
}

/* ---- Split sets ---- */

/* How the name of a part ends. */
static void spell_ending(char ending[32], uint32_t index, uint32_t count)
{
    (void)snprintf(ending, 32, "-%05u-of-%05u.gguf", index + 1, count);
}

static void open_later_part(moe_gguf *set, uint32_t count, size_t stem_bytes, moe_fault *fault)
{
    const uint32_t index = set->num_parts;
    char ending[32], *path = NULL;
    spell_ending(ending, index, count);
    if (asprintf(&path, "%.*s%s", (int)stem_bytes, set->keys.path, ending) < 0) {
        moe_allocated(fault, NULL);
        return;
    }
    moe_mapping *file = &set->parts[set->num_parts++];
    if (!moe_path_exists(path))
        moe_fault_set(fault, MOE_ERROR_IO, "%s: part %u of %u is missing", path, index + 1, count);
    moe_map_file(path, file, fault);
    file->path = path;
    moe_gguf_keys own = {0};
    read_part(set, file, &own, fault);
    moe_gguf_count(&own, "split.no", 0, index, index, 0, fault);
    moe_gguf_count(&own, "split.count", 0, count, count, 0, fault);
    free(own.list);
}

static void open_later_parts(moe_gguf *set, moe_fault *fault)
{
    /* llama-gguf-split leaves a count of 0 in a file that it has merged. */
    const uint32_t count = moe_gguf_count(&set->keys, "split.count", 0, 0, MOE_GGUF_MAX_PARTS, 0, fault);
    if (count <= 1)
        return;
    const uint32_t index = moe_gguf_count(&set->keys, "split.no", 0, 0, count - 1, count, fault);
    char ending[32];
    spell_ending(ending, 0, count);
    const size_t stem_bytes = strlen(set->keys.path) - MOE_MIN(strlen(ending), strlen(set->keys.path));
    if (index != 0)
        moe_fault_set(fault, MOE_ERROR_IO, "%s: is part %u of %u; name the first, which ends in %s", set->keys.path,
                      index + 1, count, ending);
    if (strcmp(set->keys.path + stem_bytes, ending) != 0)
        moe_fault_set(fault, MOE_ERROR_IO,
                      "%s: is the first of %u parts, but the others can be found only if its name ends in %s",
                      set->keys.path, count, ending);
    while (set->num_parts < count && !fault->status)
        open_later_part(set, count, stem_bytes, fault);
    const uint32_t found = (uint32_t)set->num_tensors;
    const uint32_t declared = moe_gguf_count(&set->keys, "split.tensors.count", 0, 0, UINT32_MAX, found, fault);
    if (declared != found)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: split.tensors.count is %u, but the %u parts have %u tensors",
                      set->keys.path, declared, count, found);
}

static int by_name(const void *first, const void *second)
{
    return strcmp(((const moe_gguf_tensor *)first)->name, ((const moe_gguf_tensor *)second)->name);
}

static void sort_tensors(moe_gguf *set, moe_fault *fault)
{
    qsort(set->tensors, set->num_tensors, sizeof *set->tensors, by_name);
    for (size_t i = 1; i < set->num_tensors; i++) {
        const moe_gguf_tensor *tensor = &set->tensors[i];
        if (by_name(tensor - 1, tensor) == 0)
            moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: %s is there twice", tensor->file->path, tensor->name);
    }
}

moe_gguf *moe_gguf_open(const char *path, moe_fault *fault)
{
    moe_gguf *set = moe_allocated(fault, calloc(1, sizeof *set));
    if (!set)
        return NULL;
    /* Mappings stay where they are, so there is room for the most. */
    set->parts = moe_allocated(fault, calloc(MOE_GGUF_MAX_PARTS, sizeof *set->parts));
    const char *copy = set->parts ? moe_allocated(fault, strdup(path)) : NULL;
    if (copy) {
        set->num_parts = 1;
        moe_map_file(copy, set->parts, fault);
        set->parts->path = copy;
        read_part(set, set->parts, &set->keys, fault);
        open_later_parts(set, fault);
    }
    if (!fault->status && set->tensors)
        sort_tensors(set, fault);
    for (uint32_t i = 0; i < set->num_parts; i++) {
        if (set->parts[i].data)
            moe_confirm_file(&set->parts[i], fault);
    }
    if (!fault->status)
        return set;
    moe_gguf_close(set);
    return NULL;
}

void moe_gguf_close(moe_gguf *gguf)
{
    if (!gguf)
        return;
    for (uint32_t i = 0; i < gguf->num_parts; i++) {
        char *path = (char *)gguf->parts[i].path;
        moe_mapping_close(&gguf->parts[i]);
        free(path);
    }
    free(gguf->parts);
    free(gguf->keys.list);
    free(gguf->tensors);
    free(gguf);
}

size_t moe_gguf_search(const moe_gguf *gguf, const char *name)
{
    size_t low = 0, high = gguf->num_tensors;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (strcmp(gguf->tensors[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
