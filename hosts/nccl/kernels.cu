#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels.h"

namespace
{

constexpr uint32_t warp_size = 32;
constexpr uint32_t warps = ROWS_THREADS / warp_size;

// Places are a running count over the tokens, not an atomic one, so that the same call sends the same bytes.
__global__ __launch_bounds__(ROWS_THREADS) void place_tokens(const __grid_constant__ rows_job job)
{
    __shared__ uint32_t warp_counts[warps];
    const uint32_t rank = blockIdx.x, warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
    uint32_t count = 0;
    for (uint32_t first = 0; first < job.num_tokens; first += ROWS_THREADS) {
        const uint32_t token = first + threadIdx.x;
        const bool wanted = token < job.num_tokens && rows_rank_wants(&job, rank, token);
        const uint32_t lanes = __ballot_sync(~0U, wanted);
        if (lane == 0)
            warp_counts[warp] = __popc(lanes);
        __syncthreads();
        uint32_t place = count + __popc(lanes & ((1U << lane) - 1));
        for (uint32_t other = 0; other < warps; other++) {
            place += other < warp ? warp_counts[other] : 0;
            count += warp_counts[other];
        }
        if (token < job.num_tokens)
            job.places[static_cast<uint64_t>(token) * job.shape.ranks + rank] = wanted ? int32_t(place) : -1;
        __syncthreads();
    }
    if (threadIdx.x == 0)
        job.counts[rank] = count;
}

struct token_rows {
    uint32_t count;
    uint32_t rows[ROWS_MAX_RANKS];
};

__device__ const token_rows &find_rows(const rows_job &job)
{
    __shared__ token_rows found;
    if (threadIdx.x == 0)
        found.count = rows_of_token(&job, blockIdx.x, found.rows);
    __syncthreads();
    return found;
}

template <typename Unit>
__device__ void copy_to_rows(const token_rows &found, void *to, const void *from, uint64_t row_bytes)
{
    const uint64_t units = row_bytes / sizeof(Unit);
    for (uint32_t unit = threadIdx.x; unit < units; unit += ROWS_THREADS) {
        const Unit value = static_cast<const Unit *>(from)[blockIdx.x * units + unit];
        for (uint32_t i = 0; i < found.count; i++)
            static_cast<Unit *>(to)[found.rows[i] * units + unit] = value;
    }
}

template <typename Unit>
__global__ __launch_bounds__(ROWS_THREADS) void copy_tokens(const __grid_constant__ rows_job job)
{
    const token_rows &found = find_rows(job);
    copy_to_rows<Unit>(found, job.sent.values, job.tokens.values, rows_value_bytes(&job.shape));
    copy_to_rows<int32_t>(found, job.sent.ids, job.tokens.ids, job.shape.top_k * sizeof(int32_t));
    copy_to_rows<float>(found, job.sent.weights, job.tokens.weights, job.shape.top_k * sizeof(float));
}

template <typename T, uint32_t Count>
struct alignas(sizeof(T) * Count) packet {
    T values[Count];
};

template <typename T, uint32_t Count>
__global__ __launch_bounds__(ROWS_THREADS) void add_results(const __grid_constant__ rows_job job)
{
    using unit = packet<T, Count>;
    const token_rows &found = find_rows(job);
    const uint64_t units = job.shape.hidden_size / Count;
    unit *output = static_cast<unit *>(job.output) + blockIdx.x * units;
    for (uint32_t at = threadIdx.x; at < units; at += ROWS_THREADS) {
        unit total = output[at];
        float sums[Count];
        for (uint32_t col = 0; col < Count; col++)
            sums[col] = static_cast<float>(total.values[col]);
        for (uint32_t i = 0; i < found.count; i++) {
            const unit result = static_cast<const unit *>(job.sent.values)[found.rows[i] * units + at];
            for (uint32_t col = 0; col < Count; col++)
                sums[col] += static_cast<float>(result.values[col]);
        }
        for (uint32_t col = 0; col < Count; col++)
            total.values[col] = static_cast<T>(sums[col]);
        output[at] = total;
    }
}

bool has_aligned_rows(const rows_shape *shape)
{
    return rows_value_bytes(shape) % sizeof(uint4) == 0;
}

template <typename T>
const void *add_kernel(const rows_shape *shape)
{
    return reinterpret_cast<const void *>(has_aligned_rows(shape) ? add_results<T, sizeof(uint4) / sizeof(T)>
                                                                  : add_results<T, 1>);
}

} // namespace

const void *rows_place_kernel(void)
{
    return reinterpret_cast<const void *>(place_tokens);
}

const void *rows_copy_kernel(const rows_shape *shape)
{
    return reinterpret_cast<const void *>(has_aligned_rows(shape) ? copy_tokens<uint4> : copy_tokens<uint16_t>);
}

const void *rows_add_kernel(const rows_shape *shape)
{
    if (shape->dtype == MOE_F32)
        return add_kernel<float>(shape);
    return shape->dtype == MOE_BF16 ? add_kernel<__nv_bfloat16>(shape) : add_kernel<__half>(shape);
}
