/* rows.h on CUDA. */
#include "base/error.h"
#include "common/cuda/launch.h"
#include "kernels.h"

static moe_status report(moe_error *error, moe_status status, const char *format, ...) MOE_PRINTF(3);

static moe_status report(moe_error *error, moe_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    moe_set_message_list(error, format, arguments);
    va_end(arguments);
    return status;
}

/* The plugins' launcher words its errors through the core's table, which only a plugin is given. */
__attribute__((constructor)) static void lend_host_table(void)
{
    static const moe_host table = {.struct_size = sizeof table, .fail = report};
    cuda_host = &table;
}

static cuda_queue begin(const rows_job *job)
{
    return cuda_begin(job->shape.device, job->stream, false);
}

static void launch(cuda_queue *queue, const void *kernel, uint32_t blocks, const rows_job *job)
{
    if (blocks)
        cuda_launch(queue, kernel, (cuda_shape){.blocks = {blocks}, .threads = ROWS_THREADS}, job);
}

moe_status rows_check_device(const moe_device_info *device, moe_error *error)
{
    if (device->platform == MOE_PLATFORM_CUDA)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_UNSUPPORTED, "the device is a %s device; NCCL needs a cuda device",
                    moe_platform_name(device->platform));
}

moe_status rows_load(const rows_shape *shape, moe_error *error)
{
    cuda_queue queue = cuda_begin(shape->device, NULL, false);
    cuda_load(&queue, rows_place_kernel(), 0);
    cuda_load(&queue, rows_copy_kernel(shape), 0);
    cuda_load(&queue, rows_add_kernel(shape), 0);
    return cuda_end(&queue, "loading the kernels of the all-to-all", error);
}

moe_status rows_check_stream(const rows_job *job, moe_error *error)
{
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cuda_queue queue = begin(job);
    CUDA_TRY(&queue, cudaStreamIsCapturing(queue.stream, &capture));
    MOE_TRY(cuda_end(&queue, "looking at the stream", error));
    if (capture == cudaStreamCaptureStatusNone)
        return MOE_OK;
    return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                    "MOE_NCCL_ALL_TO_ALL waits for the stream, so it cannot be captured; MOE_NCCL_ALL_REDUCE can");
}

moe_status rows_pack(const rows_job *job, moe_error *error)
{
    cuda_queue queue = begin(job);
    launch(&queue, rows_place_kernel(), job->shape.ranks, job);
    launch(&queue, rows_copy_kernel(&job->shape), job->num_tokens, job);
    return cuda_end(&queue, "sorting the tokens by rank", error);
}

moe_status rows_read(const rows_job *job, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    cuda_queue queue = begin(job);
    CUDA_TRY(&queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue.stream));
    CUDA_TRY(&queue, cudaStreamSynchronize(queue.stream));
    return cuda_end(&queue, "reading the counts of tokens", error);
}

moe_status rows_add(const rows_job *job, moe_error *error)
{
    cuda_queue queue = begin(job);
    launch(&queue, rows_add_kernel(&job->shape), job->num_tokens, job);
    return cuda_end(&queue, "adding the experts' results", error);
}
