#include "runtime/download.h"

#include "base/error.h"
#include "base/numeric.h"
#include "quant/array.h"

#include <stdlib.h>

moe_status moe_download_group_map(moe_device *device, moe_matrix *view, void **copy, moe_error *error)
{
    const uint64_t bytes = view->cols * sizeof(int32_t);
    *copy = malloc(bytes);
    if (!*copy)
        return moe_out_of_memory(error, "a copy of a group map");
    MOE_TRY(moe_device_download(device, *copy, view->group_map, bytes, error));
    view->group_map = *copy;
    return MOE_OK;
}

moe_status moe_download_arrays(moe_device *device, moe_matrix *view, void **copy, moe_error *error)
{
    const uint32_t last_row = view->first_row + (view->rows - 1) * view->row_step;
    const uint32_t groups = moe_format_groups(&view->format, view->cols);
    struct {
        moe_array *array;
        uint32_t block_rows;
        uint32_t cols;
        int64_t offset;
        uint64_t bytes;
    } parts[] = {{.array = &view->codes, .block_rows = 1, .cols = view->cols},
                 {.array = &view->scales, .block_rows = view->format.block_rows, .cols = groups},
                 {.array = &view->zeros, .block_rows = view->format.block_rows, .cols = groups},
                 {.array = &view->bias, .block_rows = 1, .cols = 1}};
    uint64_t total = 0;
    for (size_t i = 0; i < MOE_COUNT_OF(parts); i++) {
        if (parts[i].array->data)
            parts[i].bytes = moe_array_extent(parts[i].array, view->first_row / parts[i].block_rows,
                                              last_row / parts[i].block_rows, parts[i].cols, &parts[i].offset);
        total += parts[i].bytes;
    }
    char *next = *copy = malloc(total);
    if (!next)
        return moe_out_of_memory(error, "a copy of weights that are on the device");
    for (size_t i = 0; i < MOE_COUNT_OF(parts); i++) {
        if (!parts[i].bytes)
            continue;
        const char *from = (const char *)parts[i].array->data + parts[i].offset;
        MOE_TRY(moe_device_download(device, next, from, parts[i].bytes, error));
        parts[i].array->data = (const void *)((uintptr_t)next - (uintptr_t)parts[i].offset);
        next += parts[i].bytes;
    }
    view->flags &= ~(uint32_t)MOE_MATRIX_ON_DEVICE;
    return MOE_OK;
}
