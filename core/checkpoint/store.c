#include "checkpoint/store.h"

#include "base/numeric.h"
#include "checkpoint/json_text.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct shard {
    char *path;
    const char *name; /* the end of the path */
    bool was_there;
    struct stat facts; /* when the store was opened */
    moe_safetensors *file;
    bool is_alias; /* another shard is the same file, and owns it */
    bool is_unconfirmed;
} shard;

typedef struct located_tensor {
    const moe_file_tensor *tensor;
    shard *home;
} located_tensor;

struct moe_store {
    const char *folder;
    char *index_path; /* NULL without an index */
    json_object *index;
    json_object *weight_map; /* part of the index */
    located_tensor *tensors; /* without an index: those of all shards, sorted by name */
    size_t num_tensors;
    moe_layer_name *layer_names; /* sorted by layer */
    size_t layer_starts[MOE_MAX_LAYERS + 1];
    size_t num_shards;
    shard *shards[MOE_MAX_SHARDS]; /* sorted by name */
};

/* ---- Shards ---- */

static size_t place_of_shard(const moe_store *store, const char *name)
{
    size_t low = 0;
    for (size_t high = store->num_shards; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (strcmp(store->shards[middle]->name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void note_shard(moe_store *store, const char *name, moe_fault *fault)
{
    const size_t place = place_of_shard(store, name);
    if (fault->status || (place < store->num_shards && strcmp(store->shards[place]->name, name) == 0))
        return;
    if (store->num_shards == MOE_MAX_SHARDS) {
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: the limit is %d safetensors files", store->folder,
                      MOE_MAX_SHARDS);
        return;
    }
    char *path = moe_join_path(store->folder, name, fault);
    shard *noted = path ? moe_allocated(fault, malloc(sizeof *noted)) : NULL;
    if (!noted) {
        free(path);
        return;
    }
    *noted = (shard){.path = path, .name = path + strlen(store->folder) + 1};
    noted->was_there = stat(path, &noted->facts) == 0;
    moe_wait_for_next_tick(&noted->facts);
    memmove(&store->shards[place + 1], &store->shards[place], (store->num_shards++ - place) * sizeof(shard *));
    store->shards[place] = noted;
}

/* A file is known by its identity, so that no number of spellings of its name can have it mapped twice. */
static moe_safetensors *mapped_already(const moe_store *store, const struct stat *facts)
{
    for (size_t i = 0; i < store->num_shards; i++)
        if (store->shards[i]->file && moe_same_contents(&store->shards[i]->file->mapping.facts, facts))
            return store->shards[i]->file;
    return NULL;
}

static void check_unchanged(const shard *wanted, const struct stat *now, moe_fault *fault)
{
    if (!fault->status && wanted->was_there && !moe_same_contents(&wanted->facts, now))
        fault->status = moe_file_changed(wanted->path, fault->error);
}

static const moe_safetensors *map_shard(const moe_store *store, shard *wanted, moe_fault *fault)
{
    if (wanted->file || fault->status)
        return wanted->file;
    struct stat facts;
    if (stat(wanted->path, &facts) != 0) {
        if (errno == ENOENT && store->index)
            moe_fault_set(fault, MOE_ERROR_IO, "%s: this shard is missing, though %s lists it", wanted->path,
                          store->index_path);
        else
            moe_fault_system(fault, wanted->path, "open");
        return NULL;
    }
    check_unchanged(wanted, &facts, fault);
    wanted->file = fault->status ? NULL : mapped_already(store, &facts);
    wanted->is_alias = wanted->file != NULL;
    if (wanted->is_alias)
        return wanted->file;
    moe_safetensors *file = moe_safetensors_open(wanted->path, fault);
    if (file)
        check_unchanged(wanted, &file->mapping.facts, fault);
    if (fault->status)
        moe_safetensors_close(file);
    else
        wanted->file = file;
    return wanted->file;
}

void moe_store_confirm(moe_store *store, moe_fault *fault)
{
    for (size_t i = 0; i < store->num_shards; i++) {
        if (store->shards[i]->is_unconfirmed)
            moe_confirm_file(&store->shards[i]->file->mapping, fault);
        store->shards[i]->is_unconfirmed = false;
    }
}

/* ---- Opening ---- */

/* NULL if an entry of the index names no file that may be read. */
static const char *shard_name(json_object *entry)
{
    const char *name = json_object_is_type(entry, json_type_string) ? json_object_get_string(entry) : "";
    return name[0] && !moe_leaves_folder(name) ? name : NULL;
}

static void read_index(moe_store *store, const char *name, moe_fault *fault)
{
    store->index_path = moe_join_path(store->folder, name, fault);
    if (store->index_path && moe_is_lfs_pointer(store->index_path))
        moe_fault_set(fault, MOE_ERROR_IO, "%s: is a Git LFS pointer, not the file itself; run \"git lfs pull\"",
                      store->index_path);
    const moe_json index = moe_json_read(store->index_path, fault);
    store->index = index.value;
    const moe_json map = moe_json_required(moe_json_get(index, "weight_map"));
    store->weight_map = map.value;
    if (!moe_json_has_type(map, json_type_object))
        moe_json_invalid(map, "it must be an object");
    if (fault->status)
        return;
    for (struct lh_entry *entry = json_object_get_object(map.value)->head; entry; entry = entry->next) {
        const char *file_name = shard_name(lh_entry_v(entry));
        if (file_name)
            note_shard(store, file_name, fault);
    }
}

static bool folder_has(const moe_store *store, const char *name, moe_fault *fault)
{
    char *path = moe_join_path(store->folder, name, fault);
    const bool exists = moe_path_exists(path);
    free(path);
    return exists;
}

/* Older quantizers name their files freely, as in "gptq_model-4bit-128g.safetensors". */
static void open_other_names(moe_store *store, moe_fault *fault)
{
    moe_listing indexes = moe_list_folder(store->folder, "*.safetensors.index.json", fault);
    moe_listing files = moe_list_folder(store->folder, "*.safetensors", fault);
    if (indexes.count == 1)
        read_index(store, indexes.entries[0]->d_name, fault);
    else if (files.count == 0)
        moe_fault_set(fault, MOE_ERROR_IO,
                      "%s: the weights are missing: there is no model.safetensors or model.safetensors.index.json "
                      "(PyTorch .bin files are not read, and a GGUF file must be named itself)",
                      store->folder);
    else
        for (int i = 0; i < files.count; i++)
            note_shard(store, files.entries[i]->d_name, fault);
    moe_listing_free(&indexes);
    moe_listing_free(&files);
}

static void open_by_usual_names(moe_store *store, const char *variant, moe_fault *fault)
{
    char single[NAME_MAX + 1];
    char index[NAME_MAX + 1];
    const char *dot = variant ? "." : "";
    (void)snprintf(single, sizeof single, "model%s%s.safetensors", dot, variant ? variant : "");
    (void)snprintf(index, sizeof index, "model.safetensors.index%s%s.json", dot, variant ? variant : "");
    if (folder_has(store, single, fault))
        note_shard(store, single, fault);
    else if (folder_has(store, index, fault))
        read_index(store, index, fault);
    else if (variant)
        moe_fault_set(fault, MOE_ERROR_IO, "%s: the weights of the variant \"%s\" are missing: there is no %s or %s",
                      store->folder, variant, single, index);
    else
        open_other_names(store, fault);
}

moe_store *moe_store_open(const char *folder, moe_weights_choice choice, moe_fault *fault)
{
    moe_store *store = moe_allocated(fault, calloc(1, sizeof *store));
    if (!store)
        return NULL;
    store->folder = folder;
    if (!choice.file)
        open_by_usual_names(store, choice.variant, fault);
    else if (fnmatch("*.json", choice.file, 0) == 0)
        read_index(store, choice.file, fault);
    else
        note_shard(store, choice.file, fault);
    if (!fault->status)
        return store;
    moe_store_close(store);
    return NULL;
}

void moe_store_close(moe_store *store)
{
    if (!store)
        return;
    for (size_t i = 0; i < store->num_shards; i++) {
        if (!store->shards[i]->is_alias)
            moe_safetensors_close(store->shards[i]->file);
        free(store->shards[i]->path);
        free(store->shards[i]);
    }
    free(store->tensors);
    free(store->layer_names);
    json_object_put(store->index);
    free(store->index_path);
    free(store);
}

/* ---- Names ---- */

static int by_name(const void *left, const void *right)
{
    return strcmp(((const located_tensor *)left)->tensor->name, ((const located_tensor *)right)->tensor->name);
}

/* One table, so that a search takes no longer for there being many files. */
static void gather_tensors(moe_store *store, moe_fault *fault)
{
    size_t count = 0;
    for (size_t i = 0; i < store->num_shards; i++) {
        const moe_safetensors *file = map_shard(store, store->shards[i], fault);
        count += file ? file->count : 0;
    }
    store->tensors = fault->status ? NULL : moe_allocated(fault, calloc(count + 1, sizeof *store->tensors));
    if (!store->tensors)
        return;
    for (size_t i = 0; i < store->num_shards; i++) {
        shard *home = store->shards[i];
        for (size_t t = 0; home->file && !home->is_alias && t < home->file->count; t++)
            store->tensors[store->num_tensors++] = (located_tensor){&home->file->tensors[t], home};
    }
    if (store->num_shards > 1)
        qsort(store->tensors, store->num_tensors, sizeof *store->tensors, by_name);
}

/* A layer's number is the first one that follows one of these words. */
static bool find_layer_number(const char *name, moe_layer_name *found)
{
    static const char *const words[] = {"layers.", "blocks.", "h."};
    for (const char *part = name; part && part - name < MOE_NAME_BYTES / 2;) {
        for (size_t i = 0; i < MOE_COUNT_OF(words); i++) {
            if (strncmp(part, words[i], strlen(words[i])) != 0)
                continue;
            const char *number = part + strlen(words[i]);
            const size_t digits = strspn(number, "0123456789");
            if (digits == 0 || digits > 4 || number[digits] != '.')
                continue;
            *found = (moe_layer_name){name, (uint32_t)strtoul(number, NULL, 10), (uint16_t)(number - name),
                                      (uint16_t)(number + digits + 1 - name)};
            return found->layer < MOE_MAX_LAYERS;
        }
        const char *dot = strchr(part, '.');
        part = dot ? dot + 1 : NULL;
    }
    return false;
}

static int by_layer(const void *left, const void *right)
{
    return (int)((const moe_layer_name *)left)->layer - (int)((const moe_layer_name *)right)->layer;
}

void moe_store_read_names(moe_store *store, moe_fault *fault)
{
    if (!store->index && !store->tensors)
        gather_tensors(store, fault);
    if (store->layer_names || fault->status)
        return;
    const size_t most = store->index ? (size_t)json_object_object_length(store->weight_map) : store->num_tensors;
    moe_layer_name *names = store->layer_names = moe_allocated(fault, calloc(most + 1, sizeof *names));
    if (!names)
        return;
    size_t count = 0;
    for (size_t i = 0; i < store->num_tensors && store->tensors[i].tensor; i++)
        count += find_layer_number(store->tensors[i].tensor->name, &names[count]);
    for (struct lh_entry *entry = store->index ? json_object_get_object(store->weight_map)->head : NULL; entry;
         entry = entry->next)
        count += lh_entry_v(entry) && find_layer_number(lh_entry_k(entry), &names[count]);
    qsort(names, count, sizeof *names, by_layer);
    for (size_t i = 0; i < count; i++)
        store->layer_starts[names[i].layer + 1]++;
    for (size_t layer = 0; layer < MOE_MAX_LAYERS; layer++)
        store->layer_starts[layer + 1] += store->layer_starts[layer];
}

const moe_layer_name *moe_store_layer_names(const moe_store *store, uint32_t layer, size_t *count)
{
    *count = store->layer_starts[layer + 1] - store->layer_starts[layer];
    return store->layer_names + store->layer_starts[layer];
}

/* ---- Tensors ---- */

static const located_tensor *search(const moe_store *store, const char *name)
{
    const located_tensor key = {.tensor = &(const moe_file_tensor){.name = (char *)name}};
    return bsearch(&key, store->tensors, store->num_tensors, sizeof key, by_name);
}

bool moe_store_has(const moe_store *store, const char *name)
{
    return store->index ? json_object_object_get(store->weight_map, name) != NULL : search(store, name) != NULL;
}

static const moe_file_tensor *find_by_index(moe_store *store, const char *name, moe_fault *fault)
{
    json_object *entry = json_object_object_get(store->weight_map, name);
    if (!entry)
        return NULL;
    const char *file_name = shard_name(entry);
    if (!file_name) {
        moe_fault_set(fault, MOE_ERROR_FORMAT,
                      "%s: weight_map.%s is \"%s\": it must name a file, and not one outside the model's folder",
                      store->index_path, name,
                      json_object_is_type(entry, json_type_string) ? json_object_get_string(entry) : "");
        return NULL;
    }
    shard *home = store->shards[place_of_shard(store, file_name)];
    const moe_safetensors *file = map_shard(store, home, fault);
    if (!file)
        return NULL;
    home->is_unconfirmed = true;
    const moe_file_tensor *tensor = moe_safetensors_find(file, name);
    if (!tensor)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: tensor %s is missing, though %s puts it there", file->path, name,
                      store->index_path);
    return tensor;
}

const moe_file_tensor *moe_store_find(moe_store *store, const char *name, moe_fault *fault)
{
    if (fault->status)
        return NULL;
    if (store->index)
        return find_by_index(store, name, fault);

    const located_tensor *found = search(store, name);
    if (!found)
        return NULL;
    found->home->is_unconfirmed = true;
    if (found > store->tensors && by_name(found - 1, found) == 0)
        found--;
    if (found + 1 < store->tensors + store->num_tensors && by_name(found, found + 1) == 0)
        moe_tensor_fault(found[0].tensor, fault, MOE_ERROR_FORMAT, "is also in %s, and no index says which counts",
                         found[1].home->path);
    return fault->status ? NULL : found->tensor;
}

const char *moe_store_place(const moe_store *store)
{
    if (store->index)
        return store->index_path;
    return store->num_shards == 1 ? store->shards[0]->path : store->folder;
}

const moe_file_tensor *moe_store_require(moe_store *store, const char *name, moe_fault *fault)
{
    const moe_file_tensor *tensor = moe_store_find(store, name, fault);
    if (!tensor)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: tensor %s is missing", moe_store_place(store), name);
    return tensor;
}
