#include "checkpoint/store.h"

#include "checkpoint/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct shard {
    struct shard *next;
    dev_t device;
    ino_t inode;
    moe_safetensors *file;
} shard;

struct moe_store {
    const char *folder;
    char *index_path; /* NULL without an index; all files are then mapped from the start */
    json_object *index;
    json_object *weight_map; /* part of the index */
    shard *shards;
};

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
    for (const shard *known = store->shards; known; known = known->next)
        if (known->inode == facts.st_ino && known->device == facts.st_dev)
            return known->file;

    moe_safetensors *file = moe_safetensors_open(path, fault);
    shard *added = file ? moe_allocated(fault, malloc(sizeof *added)) : NULL;
    if (!added) {
        moe_safetensors_close(file);
        return NULL;
    }
    *added = (shard){store->shards, facts.st_dev, facts.st_ino, file};
    store->shards = added;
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

moe_store *moe_store_open(const char *folder, moe_fault *fault)
{
    static const char single[] = "model.safetensors";
    static const char index[] = "model.safetensors.index.json";
    moe_store *store = moe_allocated(fault, calloc(1, sizeof *store));
    if (!store)
        return NULL;
    store->folder = folder;
    if (folder_has(store, single, fault))
        open_shard(store, single, fault);
    else if (folder_has(store, index, fault))
        read_index(store, index, fault);
    else
        open_other_names(store, fault);
    if (!fault->status)
        return store;
    moe_store_close(store);
    return NULL;
}

void moe_store_close(moe_store *store)
{
    if (!store)
        return;
    while (store->shards) {
        shard *first = store->shards;
        store->shards = first->next;
        moe_safetensors_close(first->file);
        free(first);
    }
    json_object_put(store->index);
    free(store->index_path);
    free(store);
}

bool moe_store_has(const moe_store *store, const char *name)
{
    if (store->index)
        return json_object_object_get(store->weight_map, name) != NULL;
    for (const shard *each = store->shards; each; each = each->next)
        if (moe_safetensors_find(each->file, name))
            return true;
    return false;
}

static bool leaves_folder(const char *path)
{
    for (const char *dots = strstr(path, ".."); dots; dots = strstr(dots + 1, ".."))
        if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || dots[2] == '\0'))
            return true;
    return path[0] == '/';
}

static const moe_stored *find_by_index(moe_store *store, const char *name, moe_fault *fault)
{
    json_object *entry = json_object_object_get(store->weight_map, name);
    if (!entry)
        return NULL;
    const char *file_name = json_object_is_type(entry, json_type_string) ? json_object_get_string(entry) : "";
    if (!file_name[0] || leaves_folder(file_name)) {
        moe_fault_set(fault, MOE_ERROR_FORMAT,
                      "%s: weight_map.%s is \"%s\": it must name a file, and not one outside the model's folder",
                      store->index_path, name, file_name);
        return NULL;
    }
    const moe_safetensors *file = open_shard(store, file_name, fault);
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

    const moe_stored *found = NULL;
    for (const shard *each = store->shards; each; each = each->next) {
        const moe_stored *tensor = moe_safetensors_find(each->file, name);
        if (tensor && found) {
            moe_stored_fault(tensor, fault, MOE_ERROR_FORMAT, "is also in %s, and no index says which counts",
                             found->file);
            return NULL;
        }
        found = tensor ? tensor : found;
    }
    return found;
}

const moe_stored *moe_store_require(moe_store *store, const char *name, moe_fault *fault)
{
    const moe_stored *tensor = moe_store_find(store, name, fault);
    if (!tensor) {
        const bool one_file = store->shards && !store->shards->next;
        const char *place = store->index ? store->index_path : one_file ? store->shards->file->path : store->folder;
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: tensor %s is missing", place, name);
    }
    return tensor;
}
