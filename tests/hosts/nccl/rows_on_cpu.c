/* rows.h in host memory. */
#include "base/numeric.h"
#include "rows.h"

moe_status rows_check_device(const moe_device_info *device, moe_error *error)
{
    (void)error;
    return device->platform == MOE_PLATFORM_CPU ? MOE_OK : MOE_ERROR_UNSUPPORTED;
}

moe_status rows_load(const rows_shape *shape, moe_error *error)
{
    (void)shape;
    (void)error;
    return MOE_OK;
}

moe_status rows_check_stream(const rows_job *job, moe_error *error)
{
    (void)job;
    (void)error;
    return MOE_OK;
}

static void copy_row(void *to, size_t row, const void *from, size_t token, size_t bytes)
{
    memcpy((char *)to + row * bytes, (const char *)from + token * bytes, bytes);
}

moe_status rows_pack(const rows_job *job, moe_error *error)
{
    (void)error;
    const rows_shape *shape = &job->shape;
    memset(job->counts, 0, shape->ranks * sizeof *job->counts);
    for (uint32_t i = 0; i < job->num_tokens * shape->ranks; i++) {
        const uint32_t rank = i % shape->ranks;
        job->places[i] = rows_rank_wants(job, rank, i / shape->ranks) ? (int32_t)job->counts[rank]++ : -1;
    }
    for (uint32_t token = 0; token < job->num_tokens; token++) {
        uint32_t rows[ROWS_MAX_RANKS];
        for (uint32_t count = rows_of_token(job, token, rows), i = 0; i < count; i++) {
            copy_row(job->sent.values, rows[i], job->tokens.values, token, rows_value_bytes(shape));
            copy_row(job->sent.ids, rows[i], job->tokens.ids, token, shape->top_k * sizeof(int32_t));
            copy_row(job->sent.weights, rows[i], job->tokens.weights, token, shape->top_k * sizeof(float));
        }
    }
    return MOE_OK;
}

moe_status rows_read(const rows_job *job, void *to, const void *from, uint64_t bytes, moe_error *error)
{
    (void)job;
    (void)error;
    memcpy(to, from, bytes);
    return MOE_OK;
}

moe_status rows_add(const rows_job *job, moe_error *error)
{
    (void)error;
    const size_t hidden = job->shape.hidden_size;
    for (uint32_t token = 0; token < job->num_tokens; token++) {
        uint32_t rows[ROWS_MAX_RANKS];
        const uint32_t count = rows_of_token(job, token, rows);
        for (size_t col = 0; col < hidden; col++) {
            float sum = moe_load_float(job->shape.dtype, job->output, token * hidden + col);
            for (uint32_t i = 0; i < count; i++)
                sum += moe_load_float(job->shape.dtype, job->sent.values, rows[i] * hidden + col);
            moe_store_float(job->shape.dtype, job->output, token * hidden + col, sum);
        }
    }
    return MOE_OK;
}
