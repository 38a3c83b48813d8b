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

/* The public handle is a moe_safetensors under another name. */

moe_status moe_tensor_file_open(const char *path, moe_tensor_file **file, moe_error *error)
{
    if (file)
        *file = NULL;
    if (!path || !file)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_tensor_file_open: path and file must not be NULL");
    moe_fault fault = {.error = error};
    *file = (moe_tensor_file *)moe_safetensors_open(path, &fault);
    return fault.status;
}

void moe_tensor_file_close(moe_tensor_file *file)
{
    moe_safetensors_close((moe_safetensors *)file);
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
    const moe_stored *stored = moe_safetensors_find((const moe_safetensors *)file, name);
    if (!stored)
        return no_such_tensor((const moe_safetensors *)file, name, error);
    if (stored->rank != 2 || !moe_is_float(stored->type->dtype)) {
        moe_fault fault = {.error = error};
        moe_stored_fault(stored, &fault, MOE_ERROR_FORMAT, "must have two dimensions, and be F32, F16 or BF16");
        return fault.status;
    }
    const moe_tensor found = MOE_INIT(moe_tensor, .dtype = stored->type->dtype, .rows = stored->shape[0],
                                      .cols = stored->shape[1], .data = stored->data);
    return MOE_STRUCT_WRITE(moe_tensor, tensor, &found, error);
}

/* The caller frees the result. */
static char *make_header(const char *name, const moe_tensor *tensor, uint64_t bytes, moe_fault *fault)
{
    char *quoted = moe_json_quote(name, fault);
    char *header = NULL;
    if (!quoted ||
        asprintf(&header,
                 "{%s:{\"dtype\":\"%s\",\"shape\":[%" PRIu64 ",%" PRIu64 "],\"data_offsets\":[0,%" PRIu64 "]}}", quoted,
                 moe_safetensors_type_name(tensor->dtype), tensor->rows, tensor->cols, bytes) < 0)
        header = NULL;
    free(quoted);
    return moe_allocated(fault, header);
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

static bool write_contents(int file, const char *header, const void *data, uint64_t bytes)
{
    /* Spaces pad the header, so that readers which map the file find the data aligned. */
    const size_t length = strlen(header);
    const uint64_t padded = moe_round_up(length, 8);
    const uint64_t prefix = htole64(padded);
    return write_all(file, &prefix, sizeof prefix) && write_all(file, header, length) &&
           write_all(file, "       ", padded - length) && write_all(file, data, bytes) && fsync(file) == 0;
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

static void replace_file(const char *path, const char *header, const void *data, uint64_t bytes, moe_fault *fault)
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
    if (!write_contents(file, header, data, bytes))
        moe_fault_system(fault, path, "write");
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
    char *header = make_header(name, &ours, bytes, &fault);
    if (header)
        replace_file(path, header, ours.data, bytes, &fault);
    free(header);
    return fault.status;
}
