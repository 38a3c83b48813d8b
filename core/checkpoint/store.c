#include "checkpoint/store.h"

#include "checkpoint/json_text.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct shard {
    dev_t device;
    ino_t inode;
    moe_safetensors *file;
} shard;

struct moe_store {
    const char *folder;
    char *index_path; /* NULL without an index; all files are then mapped from the start */
    json_object *index;
    json_object *weight_map;    /* part of the index */
    const moe_stored **tensors; /* without an index: those of all shards, sorted by name */
    size_t num_tensors;
    const char *last_name; /* with an index: the shard that was last asked for, which the next tensor mostly shares */
    const moe_safetensors *last_file;
    size_t num_shards;
    shard shards[MOE_MAX_SHARDS];
};

static void check_shard_count(const moe_store *store, size_t count, moe_fault *fault)
{
    if (count > MOE_MAX_SHARDS)
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: the limit is %d safetensors files", store->folder,
                      MOE_MAX_SHARDS);
}

/* A file is known by its identity, so that no number of spellings of its name can have it mapped twice. */
static const moe_safetensors *open_path(moe_store *store, const char *path, moe_fault *fault)
{
    struct stat facts;
    if (stat(path, &facts) != 0) {
        if (errno == ENOENT && store->index)
            moe_fault_set(fault, MOE_ERROR_IO, "%s: this shard is missing, though %s lists it", path,
                          store->index_path);
        else
            moe_fault_system(fault, path, "open");
        return NULL;
    }
    for (size_t i = store->num_shards; i-- > 0;)
        if (store->shards[i].inode == facts.st_ino && store->shards[i].device == facts.st_dev)
            return store->shards[i].file;

    check_shard_count(store, store->num_shards + 1, fault);
    moe_safetensors *file = moe_safetensors_open(path, fault);
    if (file)
        store->shards[store->num_shards++] = (shard){facts.st_dev, facts.st_ino, file};
    return file;
}

static const moe_safetensors *open_shard(moe_store *store, const char *name, moe_fault *fault)
{
    char *path = moe_join_path(store->folder, name, fault);
    const moe_safetensors *file = path ? open_path(store, path, fault) : NULL;
    free(path);
    return file;
}

static void read_index(moe_store *store, const char *name, moe_fault *fault)
{
    store->index_path = moe_join_path(store->folder, name, fault);
    const moe_json index = moe_json_read(store->index_path, fault);
    store->index = index.value;
    const moe_json map = moe_json_required(moe_json_get(index, "weight_map"));
    store->weight_map = map.value;
    if (!moe_json_has_type(map, json_type_object))
        moe_json_invalid(map, "it must be an object");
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
    check_shard_count(store, (size_t)files.count, fault);
    if (indexes.count == 1)
        read_index(store, indexes.entries[0]->d_name, fault);
    else if (files.count == 0)
        moe_fault_set(fault, MOE_ERROR_IO,
                      "%s: the weights are missing: there is no model.safetensors or model.safetensors.index.json "
                      "(PyTorch .bin and GGUF files are not read)",
                      store->folder);
    else
        for (int i = 0; i < files.count && !fault->status; i++)
            open_shard(store, files.entries[i]->d_name, fault);
    moe_listing_free(&indexes);
    moe_listing_free(&files);
}

static int by_name(const void *left, const void *right)
{
    return strcmp((*(const moe_stored *const *)left)->name, (*(const moe_stored *const *)right)->name);
}

/* One table, so that a search takes no longer for there being many files. */
static void gather_tensors(moe_store *store, moe_fault *fault)
{
    size_t count = 0;
    for (size_t i = 0; i < store->num_shards; i++)
        count += store->shards[i].file->count;
    store->tensors = moe_allocated(fault, calloc(count + 1, sizeof(const moe_stored *)));
    if (!store->tensors)
        return;
    for (size_t i = 0; i < store->num_shards; i++)
        for (size_t t = 0; t < store->shards[i].file->count; t++)
            store->tensors[store->num_tensors++] = &store->shards[i].file->tensors[t];
    if (store->num_shards > 1)
        qsort(store->tensors, count, sizeof(const moe_stored *), by_name);
}

static void open_by_usual_names(moe_store *store, const char *variant, moe_fault *fault)
{
    char single[NAME_MAX + 1];
    char index[NAME_MAX + 1];
    const char *dot = variant ? "." : "";
    (void)snprintf(single, sizeof single, "model%s%s.safetensors", dot, variant ? variant : "");
    (void)snprintf(index, sizeof index, "model.safetensors.index%s%s.json", dot, variant ? variant : "");
    if (folder_has(store, single, fault))
        open_shard(store, single, fault);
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
        open_shard(store, choice.file, fault);
    if (!fault->status && !store->index)
        gather_tensors(store, fault);
    if (!fault->status)
        return store;
    moe_store_close(store);
    return NULL;
}

void moe_store_close(moe_store *store)
{
    if (!store)
        return;
    for (size_t i = 0; i < store->num_shards; i++)
        moe_safetensors_close(store->shards[i].file);
    free(store->tensors);
    json_object_put(store->index);
    free(store->index_path);
    free(store);
}

static const moe_stored **search(const moe_store *store, const char *name)
{
    const moe_stored *key = &(const moe_stored){.name = (char *)name};
    return bsearch(&key, store->tensors, store->num_tensors, sizeof(const moe_stored *), by_name);
}

bool moe_store_has(const moe_store *store, const char *name)
{
    return store->index ? json_object_object_get(store->weight_map, name) != NULL : search(store, name) != NULL;
}

static const moe_stored *find_by_index(moe_store *store, const char *name, moe_fault *fault)
{
    json_object *entry = json_object_object_get(store->weight_map, name);
    if (!entry)
        return NULL;
    const char *file_name = json_object_is_type(entry, json_type_string) ? json_object_get_string(entry) : "";
    if (!file_name[0] || moe_leaves_folder(file_name)) {
        moe_fault_set(fault, MOE_ERROR_FORMAT,
                      "%s: weight_map.%s is \"%s\": it must name a file, and not one outside the model's folder",
                      store->index_path, name, file_name);
        return NULL;
    }
    if (!store->last_file || strcmp(file_name, store->last_name) != 0) {
        store->last_name = file_name;
        store->last_file = open_shard(store, file_name, fault);
    }
    const moe_safetensors *file = store->last_file;
    const moe_stored *tensor = file ? moe_safetensors_find(file, name) : NULL;
    if (file && !tensor)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: tensor %s is missing, though %s puts it there", file->path, name,
                      store->index_path);
    return tensor;
}

const moe_stored *moe_store_find(moe_store *store, const char *name, moe_fault *fault)
{
    if (fault->status)
        return NULL;
    if (store->index)
        return find_by_index(store, name, fault);

    const moe_stored **found = search(store, name);
    if (!found)
        return NULL;
    if (found > store->tensors && by_name(found - 1, found) == 0)
        found--;
    if (found + 1 < store->tensors + store->num_tensors && by_name(found, found + 1) == 0)
        moe_stored_fault(found[0], fault, MOE_ERROR_FORMAT, "is also in %s, and no index says which counts",
                         found[1]->file);
    return fault->status ? NULL : *found;
}

const moe_stored *moe_store_require(moe_store *store, const char *name, moe_fault *fault)
{
    const moe_stored *tensor = moe_store_find(store, name, fault);
    if (!tensor) {
        const bool one_file = store->num_shards == 1;
        const char *place = store->index ? store->index_path : one_file ? store->shards[0].file->path : store->folder;
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: tensor %s is missing", place, name);
    }
    return tensor;
}
