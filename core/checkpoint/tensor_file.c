/* Activations in safetensors files. */
#include "base/numeric.h"
#include "base/sized.h"
#include "checkpoint/json_text.h"
#include "checkpoint/safetensors.h"
#include "moe/checkpoint.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A caller reads a tensor when it likes, and nothing could tell it then that the file has changed. So it gets a copy.
 */
struct moe_tensor_file {
    moe_safetensors *source;
    _Atomic(void *) *copies; /* for each tensor; NULL until it is asked for */
};

moe_status moe_tensor_file_open(const char *path, moe_tensor_file **file, moe_error *error)
{
    if (file)
        *file = NULL;
    if (!path || !file)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_tensor_file_open: path and file must not be NULL");
    moe_fault fault = {.error = error};
    moe_tensor_file *opened = moe_allocated(&fault, calloc(1, sizeof *opened));
    if (opened)
        opened->source = moe_safetensors_open(path, &fault);
    if (opened && opened->source)
        opened->copies = moe_allocated(&fault, calloc(opened->source->count + 1, sizeof *opened->copies));
    if (fault.status)
        moe_tensor_file_close(opened);
    else
        *file = opened;
    return fault.status;
}

void moe_tensor_file_close(moe_tensor_file *file)
{
    if (!file)
        return;
    for (size_t i = 0; file->copies && i < file->source->count; i++)
        free(file->copies[i]);
    free(file->copies);
    moe_safetensors_close(file->source);
    free(file);
}

static moe_status copy_once(const moe_tensor_file *file, const moe_file_tensor *tensor, const void **data,
                            moe_error *error)
{
    _Atomic(void *) *place = &file->copies[tensor - file->source->tensors];
    if (!atomic_load(place)) {
        void *copy = malloc(tensor->bytes + 1);
        if (!copy)
            return moe_out_of_memory(error, "a tensor");
        moe_guard_mappings();
        memcpy(copy, tensor->data, tensor->bytes);
        const moe_status status = moe_mapping_confirm(tensor->file, error);
        void *none = NULL;
        if (status != MOE_OK || !atomic_compare_exchange_strong(place, &none, copy))
            free(copy);
        MOE_TRY(status);
    }
    *data = atomic_load(place);
    return MOE_OK;
}

static moe_status no_such_tensor(const moe_safetensors *file, const char *name, moe_error *error)
{
    const size_t shown = MOE_MIN(file->count, 5);
    moe_set_message(error, "%s: tensor %s is missing; the file holds", file->path, name);
    for (size_t i = 0; i < shown; i++)
        moe_append(error, "%s %s", i ? "," : "", file->tensors[i].name);
    moe_append(error, "%s", file->count == 0 ? " none" : file->count > shown ? " and more" : "");
    return MOE_ERROR_FORMAT;
}

moe_status moe_tensor_file_get(const moe_tensor_file *file, const char *name, moe_tensor *tensor, moe_error *error)
{
    if (!file || !name)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_tensor_file_get: file and name must not be NULL");
    const moe_file_tensor *stored = moe_safetensors_find(file->source, name);
    if (!stored)
        return no_such_tensor(file->source, name, error);
    if (stored->rank != 2 || !moe_is_float(stored->type->dtype)) {
        moe_fault fault = {.error = error};
        moe_tensor_fault(stored, &fault, MOE_ERROR_FORMAT, "must have two dimensions, and be F32, F16 or BF16");
        return fault.status;
    }
    moe_tensor found =
        MOE_INIT(moe_tensor, .dtype = stored->type->dtype, .rows = stored->shape[0], .cols = stored->shape[1]);
    MOE_TRY(copy_once(file, stored, &found.data, error));
    return MOE_STRUCT_WRITE(moe_tensor, tensor, &found, error);
}

/* ---- Writing ---- */

/* A file to be: what an old one holds beside the tensor, around that tensor. */
typedef struct contents {
    moe_safetensors *old; /* NULL if there is nothing to keep */
    char *header;
    moe_bytes before;
    moe_bytes tensor;
    moe_bytes after;
} contents;

/* NULL unless `path` is a safetensors file. One that is damaged may still hold weights, so that is a fault. */
static moe_safetensors *open_old_file(const char *path, moe_fault *fault)
{
    char start[sizeof(uint64_t) + 1] = "";
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        return NULL;
    const bool has_header = pread(file, start, sizeof start, 0) == sizeof start && start[sizeof(uint64_t)] == '{' &&
                            start[sizeof(uint64_t) - 1] == '\0';
    close(file);
    return has_header ? moe_safetensors_open(path, fault) : NULL;
}

/* Moves the tensors that lie behind the one that is replaced. */
static void shift_offsets(moe_json header, int64_t from, int64_t by)
{
    for (moe_json_member member = {0}; moe_json_next(header, &member);) {
        if (strcmp(member.key, MOE_METADATA_KEY) == 0)
            continue;
        const moe_json offsets = moe_json_get(member.value, "data_offsets");
        const bool moves = moe_json_integer(moe_json_at(offsets, 0), 0, INT64_MAX / 2, 0) >= from;
        for (size_t i = 0; moves && i < 2; i++)
            if (!json_object_int_inc(moe_json_at(offsets, i).value, by))
                moe_json_invalid(offsets, "they must be written as integers");
    }
}

static void arrange(const char *path, const char *name, const moe_tensor *tensor, contents *file, moe_fault *fault)
{
    moe_bytes old_header = {"{}", 2};
    size_t replaced_bytes = 0;
    if (file->old) {
        old_header = file->old->header;
        const moe_file_tensor *replaced = moe_safetensors_find(file->old, name);
        const char *start = old_header.data + old_header.bytes;
        const char *end = file->old->mapping.data + file->old->mapping.bytes;
        const char *place = replaced ? replaced->data : end;
        replaced_bytes = replaced ? replaced->bytes : 0;
        file->before = (moe_bytes){start, (size_t)(place - start)};
        file->after = (moe_bytes){place + replaced_bytes, (size_t)(end - place) - replaced_bytes};
    }
    char text[192];
    const int length =
        snprintf(text, sizeof text, "{\"dtype\":\"%s\",\"shape\":[%" PRIu64 ",%" PRIu64 "],\"data_offsets\":[%zu,%zu]}",
                 moe_safetensors_type_name(tensor->dtype), tensor->rows, tensor->cols, file->before.bytes,
                 file->before.bytes + file->tensor.bytes);
    const moe_json header = moe_json_read_text(old_header.data, old_header.bytes, path, fault);
    const moe_json entry = moe_json_read_text(text, (size_t)length, path, fault);
    if (!fault->status) {
        json_object_object_del(header.value, name);
        shift_offsets(header, (int64_t)(file->before.bytes + replaced_bytes),
                      (int64_t)file->tensor.bytes - (int64_t)replaced_bytes);
        moe_json_add(header, &(moe_json_member){.key = name, .value = entry});
    }
    file->header = moe_json_print(header);
    json_object_put(entry.value);
    json_object_put(header.value);
}

static bool write_all(int file, const void *data, uint64_t bytes)
{
    for (uint64_t done = 0; done < bytes;) {
        const ssize_t written = write(file, (const char *)data + done, bytes - done);
        if (written < 0 && errno != EINTR)
            return false;
        done += (uint64_t)MOE_MAX(written, 0);
    }
    return true;
}

static bool write_contents(int file, const contents *parts)
{
    /* Spaces pad the header, so that readers which map the file find the data aligned. */
    const size_t length = strlen(parts->header);
    const uint64_t padded = moe_round_up(length, 8);
    const uint64_t prefix = htole64(padded);
    return write_all(file, &prefix, sizeof prefix) && write_all(file, parts->header, length) &&
           write_all(file, "       ", padded - length) && write_all(file, parts->before.data, parts->before.bytes) &&
           write_all(file, parts->tensor.data, parts->tensor.bytes) &&
           write_all(file, parts->after.data, parts->after.bytes) && fsync(file) == 0;
}

/* mkstemp would ignore the umask, and leave a result that only its owner can read. */
static int create_draft(const char *target, char *draft, size_t size)
{
    const char *slash = strrchr(target, '/');
    const int folder_length = slash ? (int)(slash - target) + 1 : 0;
    for (unsigned attempt = 0;; attempt++) {
        (void)snprintf(draft, size, "%.*s.moe-%d-%u.part", folder_length, target, (int)getpid(), attempt);
        const int file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file >= 0 || errno != EEXIST)
            return file;
    }
}

static void replace_file(const char *path, const contents *parts, moe_fault *fault)
{
    struct stat old;
    const bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) {
        moe_fault_set(fault, MOE_ERROR_IO, "%s: cannot write: it is not a regular file", path);
        return;
    }
    /* Renaming would replace a file that its owner has protected. */
    if (exists && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) != 0) {
        moe_fault_system(fault, path, "write");
        return;
    }
    /* A link stays a link: what it points to is replaced. */
    char resolved[PATH_MAX];
    const char *target = exists ? realpath(path, resolved) : path;
    char draft[PATH_MAX + 64];
    const int file = target ? create_draft(target, draft, sizeof draft) : -1;
    if (file < 0) {
        moe_fault_system(fault, path, "write");
        return;
    }
    if (exists)
        (void)fchmod(file, old.st_mode & 0777); /* some file systems have no modes */
    if (!write_contents(file, parts))
        moe_fault_system(fault, path, "write");
    if (parts->old)
        moe_confirm_file(&parts->old->mapping, fault);
    if (close(file) != 0 || (!fault->status && rename(draft, target) != 0))
        moe_fault_system(fault, path, "write");
    if (fault->status)
        unlink(draft);
}

moe_status moe_tensor_file_write(const char *path, const char *name, const moe_tensor *tensor, moe_error *error)
{
    moe_tensor ours;
    MOE_TRY(MOE_STRUCT_READ(moe_tensor, &ours, tensor, error));
    if (!path || !name)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_tensor_file_write: path and name must not be NULL");
    if (!moe_is_utf8(name) || strcmp(name, MOE_METADATA_KEY) == 0)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the name is \"%.200s\"; it must be UTF-8, and not %s", path,
                        name, MOE_METADATA_KEY);
    if (!moe_is_float(ours.dtype))
        return moe_fail(error, MOE_ERROR_ARGUMENT, "%s: the tensor's dtype is %s; it must be f32, f16 or bf16", path,
                        moe_dtype_name(ours.dtype));
    uint64_t bytes = 0;
    if (__builtin_mul_overflow(ours.rows, ours.cols, &bytes) ||
        __builtin_mul_overflow(bytes, moe_dtype_bits(ours.dtype) / 8, &bytes) || (bytes && !ours.data))
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "%s: a tensor of %" PRIu64 " x %" PRIu64 " has no data or is too big", path, ours.rows,
                        ours.cols);

    moe_fault fault = {.error = error};
    contents file = {.old = open_old_file(path, &fault), .tensor = {ours.data, bytes}};
    arrange(path, name, &ours, &file, &fault);
    if (file.header)
        replace_file(path, &file, &fault);
    free(file.header);
    moe_safetensors_close(file.old);
    return fault.status;
}
