#include "checkpoint/safetensors.h"

#include "base/numeric.h"
#include "checkpoint/json_text.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Sizes pass through a double, which counts exactly up to here. */
#define LARGEST_SIZE (INT64_C(1) << 52)

static const moe_tensor_type types[] = {
    {"BF16", 16, MOE_BF16},
    {"F16", 16, MOE_F16},
    {"F32", 32, MOE_F32},
    {"F8_E4M3", 8, MOE_FP8_E4M3},
    {"F8_E8M0", 8, MOE_E8M0},
    {"I8", 8, MOE_INT8},
    {"U8", 8, MOE_UINT8},
    {"I32", 32, MOE_INT32},
    {"U32", 32, MOE_DTYPE_NONE},
    {"I64", 64, MOE_INT64},
    {"U64", 64, MOE_DTYPE_NONE},
    {"I16", 16, MOE_DTYPE_NONE},
    {"U16", 16, MOE_DTYPE_NONE},
    {"F64", 64, MOE_DTYPE_NONE},
    {"C64", 64, MOE_DTYPE_NONE},
    {"BOOL", 8, MOE_DTYPE_NONE},
    {"F4", 4, MOE_DTYPE_NONE},
    {"F8_E5M2", 8, MOE_DTYPE_NONE},
    {"F6_E2M3", 6, MOE_DTYPE_NONE},
    {"F6_E3M2", 6, MOE_DTYPE_NONE},
    {"F8_E4M3FNUZ", 8, MOE_DTYPE_NONE},
    {"F8_E5M2FNUZ", 8, MOE_DTYPE_NONE},
};

/* The format allows both of these, so they matter only if a layer needs that tensor. */
static const moe_tensor_type unknown_type = {"an unknown dtype", 0, MOE_DTYPE_NONE};
static const moe_tensor_type too_many_axes = {"past the limit of 8 dimensions", 0, MOE_DTYPE_NONE};

static const moe_tensor_type *find_type(const char *name)
{
    for (size_t i = 0; i < MOE_COUNT_OF(types); i++)
        if (strcmp(types[i].name, name) == 0)
            return &types[i];
    return &unknown_type;
}

const char *moe_safetensors_type_name(moe_dtype dtype)
{
    for (size_t i = 0; i < MOE_COUNT_OF(types); i++)
        if (types[i].dtype == dtype)
            return types[i].name;
    return unknown_type.name;
}

void moe_tensor_fault(const moe_file_tensor *tensor, moe_fault *fault, moe_status status, const char *format, ...)
{
    moe_error shape = {""};
    for (uint32_t i = 0; i < tensor->rank; i++)
        moe_append(&shape, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    moe_error cause;
    va_list arguments;
    va_start(arguments, format);
    moe_set_message_list(&cause, format, arguments);
    va_end(arguments);
    moe_fault_set(fault, status, "%s: tensor %.500s (%s, shape [%s]) %s", tensor->file->path, tensor->name,
                  tensor->type->name, shape.message, cause.message);
}

static uint64_t size_at(moe_json list, size_t index)
{
    return (uint64_t)moe_json_integer(moe_json_required(moe_json_at(list, index)), 0, LARGEST_SIZE, 0);
}

static void read_tensor(moe_json entry, const moe_bytes *data, moe_file_tensor *tensor)
{
    const moe_json shape = moe_json_required(moe_json_get(entry, "shape"));
    const moe_json offsets = moe_json_required(moe_json_get(entry, "data_offsets"));
    tensor->type = find_type(moe_json_text(moe_json_required(moe_json_get(entry, "dtype")), ""));
    tensor->rank = (uint32_t)MOE_MIN(moe_json_length(shape), MOE_MAX_RANK);

    uint64_t bits = tensor->type->bits;
    for (size_t i = 0; i < moe_json_length(shape); i++) {
        const uint64_t length = size_at(shape, i);
        if (i < MOE_MAX_RANK)
            tensor->shape[i] = length;
        if (__builtin_mul_overflow(bits, length, &bits))
            moe_json_invalid(shape, "the size overflows");
    }
    const uint64_t begin = size_at(offsets, 0);
    const uint64_t end = size_at(offsets, 1);
    if (moe_json_length(offsets) != 2 || begin > end)
        moe_json_invalid(offsets, "it must be a beginning and an end");
    else if (tensor->type->bits && bits != (end - begin) * 8)
        moe_json_invalid(offsets, "the dtype and shape need %" PRIu64 " bytes", bits / 8);
    else if (end > data->bytes)
        moe_json_invalid(offsets, "the file is truncated, with only %zu bytes of data", data->bytes);
    if (!entry.fault->status) {
        tensor->data = data->data + begin;
        tensor->bytes = end - begin;
    }
    if (moe_json_length(shape) > MOE_MAX_RANK)
        tensor->type = &too_many_axes;
}

/* ---- The table of tensors ---- */

static int by_place(const void *left, const void *right)
{
    const moe_file_tensor *a = left;
    const moe_file_tensor *b = right;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const moe_file_tensor *)left)->name, ((const moe_file_tensor *)right)->name);
}

/* The format leaves no byte unused. Spare ones mean a damaged file, such as a download that was resumed at the wrong
 * place or had its line ends converted, and every weight after them would be wrong. */
static void check_coverage(const moe_safetensors *file, const moe_bytes *data, moe_fault *fault)
{
    const char *end = data->data;
    for (size_t i = 0; i < file->count && !fault->status; i++) {
        const moe_file_tensor *tensor = &file->tensors[i];
        if (tensor->data < end)
            moe_tensor_fault(tensor, fault, MOE_ERROR_FORMAT, "overlaps %s", tensor[-1].name);
        else if (tensor->data > end)
            moe_tensor_fault(tensor, fault, MOE_ERROR_FORMAT, "follows %td bytes that belong to no tensor",
                             tensor->data - end);
        end = tensor->data + tensor->bytes;
    }
    if (end != data->data + data->bytes)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the file is damaged: its last %td bytes belong to no tensor",
                      file->path, data->data + data->bytes - end);
}

static void sort_tensors(moe_safetensors *file, const moe_bytes *data, moe_fault *fault)
{
    moe_file_tensor *tensors = file->tensors;
    qsort(tensors, file->count, sizeof *tensors, by_place);
    check_coverage(file, data, fault);
    qsort(tensors, file->count, sizeof *tensors, by_name);
    for (size_t i = 1; i < file->count && !fault->status; i++)
        if (by_name(&tensors[i], &tensors[i - 1]) == 0)
            moe_tensor_fault(&tensors[i], fault, MOE_ERROR_FORMAT, "appears twice");
}

/* ---- The header. It is parsed a member at a time: as one json-c tree it would take 1.5 kB for each tensor. ---- */

typedef struct header_reader {
    const char *text;
    size_t bytes;
    size_t offset;
    size_t capacity; /* in tensors */
    moe_bytes data;
    moe_safetensors *file;
    moe_fault *fault;
} header_reader;

static void skip_space(header_reader *header)
{
    while (header->offset < header->bytes && header->text[header->offset] &&
           strchr(" \t\r\n", header->text[header->offset]))
        header->offset++;
}

static bool take(header_reader *header, char mark)
{
    skip_space(header);
    const bool found = header->offset < header->bytes && header->text[header->offset] == mark;
    header->offset += found;
    return found;
}

static void malformed(header_reader *header)
{
    moe_fault_set(header->fault, MOE_ERROR_FORMAT, "%s: the safetensors header is not a JSON object (byte %zu)",
                  header->file->path, header->offset);
}

static json_object *take_value(header_reader *header)
{
    return moe_json_parse(header->text, header->bytes, &header->offset, header->file->path, header->fault);
}

static void read_member(header_reader *header)
{
    moe_safetensors *file = header->file;
    json_object *key = take_value(header);
    if (!json_object_is_type(key, json_type_string) || !take(header, ':') || file->count == header->capacity)
        malformed(header);
    moe_json entry = {.value = take_value(header), .fault = header->fault, .file = file->path};
    const char *name = header->fault->status ? "" : json_object_get_string(key);
    /* Cut off there, it would pass for another tensor. */
    if (strlen(name) != (size_t)json_object_get_string_len(key))
        moe_fault_set(header->fault, MOE_ERROR_FORMAT, "%s: the name of a tensor has a NUL after \"%.200s\"",
                      file->path, name);
    if (!header->fault->status && strcmp(name, MOE_METADATA_KEY) != 0) {
        moe_file_tensor *tensor = &file->tensors[file->count++];
        tensor->name = moe_allocated(header->fault, strdup(name));
        tensor->file = &file->mapping;
        memcpy(entry.field, name, strnlen(name, sizeof entry.field - 1));
        read_tensor(entry, &header->data, tensor);
    }
    json_object_put(entry.value);
    json_object_put(key);
}

static void read_members(header_reader *header)
{
    if (!take(header, '{'))
        malformed(header);
    if (!take(header, '}')) {
        do
            read_member(header);
        while (!header->fault->status && take(header, ','));
        if (!take(header, '}'))
            malformed(header);
    }
    skip_space(header);
    if (header->offset != header->bytes)
        malformed(header);
}

/* The length of the header, which follows the eight bytes that hold it. */
static uint64_t header_bytes(const moe_safetensors *file, moe_fault *fault)
{
    const moe_mapping *mapping = &file->mapping;
    uint64_t bytes = 0;
    if (mapping->bytes <= sizeof bytes) {
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the file is truncated: %zu bytes cannot hold a safetensors header",
                      file->path, mapping->bytes);
        return 0;
    }
    memcpy(&bytes, mapping->data, sizeof bytes);
    bytes = le64toh(bytes);
    if (mapping->data[sizeof bytes] != '{')
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: is not a safetensors file: it has no JSON header", file->path);
    else if (bytes > MOE_MAX_HEADER_BYTES)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the header claims %" PRIu64 " bytes; the limit is %d", file->path,
                      bytes, MOE_MAX_HEADER_BYTES);
    else if (bytes > mapping->bytes - sizeof bytes)
        moe_fault_set(fault, MOE_ERROR_FORMAT, "%s: the file is truncated: its header has %" PRIu64 " bytes, of %zu",
                      file->path, bytes, mapping->bytes);
    return bytes;
}

static void read_header(moe_safetensors *file, moe_fault *fault)
{
    header_reader header = {.bytes = header_bytes(file, fault), .file = file, .fault = fault};
    if (fault->status)
        return;
    header.text = file->mapping.data + sizeof(uint64_t);
    header.data = (moe_bytes){header.text + header.bytes, file->mapping.bytes - sizeof(uint64_t) - header.bytes};
    file->header = (moe_bytes){header.text, header.bytes};

    const moe_json_size size = moe_json_measure(header.text, header.bytes);
    if (size.members > MOE_MAX_TENSORS)
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: has %zu tensors; the limit is %d", file->path, size.members,
                      MOE_MAX_TENSORS);
    if (size.largest_member > MOE_MAX_JSON_CONTAINERS)
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s: one header entry has %zu values; the limit is %d", file->path,
                      size.largest_member, MOE_MAX_JSON_CONTAINERS);
    if (fault->status)
        return;
    header.capacity = size.members;
    file->tensors = moe_allocated(fault, calloc(size.members + 1, sizeof *file->tensors));
    if (file->tensors)
        read_members(&header);
    if (!fault->status)
        sort_tensors(file, &header.data, fault);
}

/* ---- Files ---- */

moe_safetensors *moe_safetensors_open(const char *path, moe_fault *fault)
{
    moe_safetensors *file = fault->status ? NULL : moe_allocated(fault, calloc(1, sizeof *file));
    if (!file)
        return NULL;
    file->path = moe_allocated(fault, strdup(path));
    moe_map_file(file->path, &file->mapping, fault);
    if (!fault->status) {
        read_header(file, fault);
        moe_confirm_file(&file->mapping, fault);
    }
    if (!fault->status)
        return file;
    moe_safetensors_close(file);
    return NULL;
}

void moe_safetensors_close(moe_safetensors *file)
{
    if (!file)
        return;
    for (size_t i = 0; i < file->count; i++)
        free(file->tensors[i].name);
    free(file->tensors);
    moe_mapping_close(&file->mapping);
    free(file->path);
    free(file);
}

const moe_file_tensor *moe_safetensors_find(const moe_safetensors *file, const char *name)
{
    const moe_file_tensor key = {.name = (char *)name};
    return bsearch(&key, file->tensors, file->count, sizeof key, by_name);
}
