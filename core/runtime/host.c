#include "runtime/host.h"

#include "base/error.h"
#include "base/sized.h"
#include "base/threads.h"
#include "runtime/slots.h"

MOE_PRINTF(3) static moe_status fail(moe_error *error, moe_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    moe_set_message_list(error, format, arguments);
    va_end(arguments);
    return status;
}

MOE_PRINTF(2) static const char *refuse(moe_error *reason, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    moe_set_message_list(reason, format, arguments);
    va_end(arguments);
    return moe_message(reason);
}

static moe_status allocate(moe_source *source, moe_memory where, uint64_t bytes, void **memory, moe_error *error)
{
    return moe_arena_allocate(source->arena, where, bytes, memory, error);
}

static moe_status upload(moe_source *source, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    return moe_device_upload(source->arena->device, to, from, bytes, error);
}

static moe_status readable_window(const moe_source *source, moe_role role, uint32_t expert, moe_window *window,
                                  moe_error *error)
{
    if (source->on_device)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin that reports MOE_SIZES_PACKS_ON_DEVICE read on the host");
    return moe_source_window(source, role, expert, window, error);
}

static moe_status read_band(moe_source *source, moe_role role, uint32_t expert, moe_band *band, moe_error *error)
{
    moe_window window;
    moe_band ours;
    MOE_TRY(readable_window(source, role, expert, &window, error));
    MOE_TRY(MOE_STRUCT_READ(moe_band, &ours, band, error));
    MOE_TRY(moe_check_flags("moe_band", 0, 0, ours.reserved, error));
    MOE_TRY(moe_window_band(&window, &ours, error));
    if (ours.codes)
        moe_progress_add(source->progress, moe_format_bytes(window.format, ours.rows, window.cols));
    return MOE_STRUCT_WRITE(moe_band, band, &ours, error);
}

static moe_status read_values(moe_source *source, moe_role role, uint32_t expert, uint32_t first_row, uint32_t rows,
                              float *values, moe_error *error)
{
    moe_window window;
    MOE_TRY(readable_window(source, role, expert, &window, error));
    MOE_TRY(moe_window_values(&window, first_row, rows, values, error));
    moe_progress_add(source->progress, moe_format_bytes(window.format, rows, window.cols));
    return MOE_OK;
}

static moe_status read_bias(moe_source *source, moe_role role, uint32_t expert, float *bias, moe_error *error)
{
    moe_window window;
    MOE_TRY(readable_window(source, role, expert, &window, error));
    moe_window_bias(&window, 0, window.rows, bias);
    return MOE_OK;
}

static const int32_t *column_order(moe_source *source, moe_role role, uint32_t expert)
{
    moe_window window;
    return moe_source_window(source, role, expert, &window, NULL) == MOE_OK ? window.col_order : NULL;
}

static moe_status parallel_for(moe_source *source, uint64_t count, moe_task *task, void *context, moe_error *error)
{
    return moe_parallel_for(source->num_threads, count, task, context, error);
}

static uint32_t num_workers(const moe_source *source)
{
    return source->num_threads;
}

const moe_host moe_host_table = {
    .struct_size = sizeof(moe_host),
    .fail = fail,
    .refuse = refuse,
    .dtype_name = moe_dtype_name,
    .dtype_bits = moe_dtype_bits,
    .format_describe = moe_format_describe,
    .convert = moe_convert,
    .allocate = allocate,
    .upload = upload,
    .read_band = read_band,
    .read_values = read_values,
    .read_bias = read_bias,
    .column_order = column_order,
    .parallel_for = parallel_for,
    .num_workers = num_workers,
    .load_slots = moe_slots_load,
    .expert_map = moe_slots_map,
    .rows_share_scales = moe_slots_share_scales,
};
