// An expert cache's kernels: the primitives that common/cache asks for, and the order in which the kernels may overlap.
#include "common/cuda/cache_kernels.h"
#include "common/cuda/ptx.cuh"

namespace
{

#define CACHE_FUNCTION MOE_DEVICE

MOE_DEVICE uint32_t block_lane()
{
    return threadIdx.x;
}

MOE_DEVICE uint32_t block_lanes()
{
    return blockDim.x;
}

MOE_DEVICE void block_sync()
{
    __syncthreads();
}

MOE_DEVICE uint32_t block_add(uint32_t *counter, uint32_t value)
{
    return atomicAdd(counter, value);
}

MOE_DEVICE uint32_t device_add(uint32_t *counter, uint32_t value)
{
    return atomicAdd(counter, value);
}

MOE_DEVICE void device_add_release(uint32_t *counter, uint32_t value)
{
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

MOE_DEVICE void device_count(uint64_t *counter, uint64_t value)
{
    atomicAdd(reinterpret_cast<unsigned long long *>(counter), value);
}

MOE_DEVICE uint32_t device_acquire(const uint32_t *word)
{
    uint32_t value = 0;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

MOE_DEVICE uint32_t device_claim(uint32_t *word, uint32_t value)
{
    asm volatile("atom.acq_rel.gpu.global.cas.b32 %0, [%1], 0, %0;" : "+r"(value) : "l"(word) : "memory");
    return value;
}

MOE_DEVICE uint32_t host_acquire(const uint32_t *word)
{
    uint32_t value = 0;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

MOE_DEVICE void host_release(uint32_t *word, uint32_t value)
{
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

MOE_DEVICE piece to_piece(uint4 words)
{
    return {{words.x, words.y, words.z, words.w}};
}

template <typename V>
MOE_DEVICE V device_read(const V *from)
{
    return __ldcg(from);
}

MOE_DEVICE piece device_read(const piece *from)
{
    return to_piece(__ldcg(reinterpret_cast<const uint4 *>(from)));
}

MOE_DEVICE uint32_t host_read(const uint32_t *from)
{
    return __ldcv(from);
}

MOE_DEVICE piece host_read(const piece *from)
{
    return to_piece(__ldcv(reinterpret_cast<const uint4 *>(from)));
}

MOE_DEVICE uint64_t clock_ns()
{
    uint64_t now = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Each look at a flag takes a microsecond anyway.
MOE_DEVICE void pause_briefly()
{
}

MOE_DEVICE void let_next_start()
{
    let_next_kernel_start();
}

#include "common/cache/step.h"

// It does not wait for the reads, so all of a tile's are in flight together. They are asynchronous copies since, with
// loads into registers, 12 blocks brought 36 GB/s to an H100 rather than 46. Up to `room` is filled with zeros.
MOE_DEVICE void start_copy(const fetch_tile &tile, uint32_t room, piece *copy, uint32_t lane)
{
    if ((reinterpret_cast<uintptr_t>(tile.from) | tile.bytes) % sizeof(piece)) {
        for (uint32_t i = lane; i < tile.bytes / 4; i += 32)
            copy[i / 4].words[i % 4] = __ldcs(reinterpret_cast<const uint32_t *>(tile.from) + i);
        return;
    }
    for (uint32_t at = lane * sizeof(piece); at < max(tile.bytes, room); at += 32 * sizeof(piece)) {
        if (at < tile.bytes)
            asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(copy) + at),
                         "l"(tile.from + at)
                         : "memory");
        else
            copy[at / sizeof(piece)] = {};
    }
}

template <bool HasWideTiles>
MOE_DEVICE void move_tile(const fetch_tile &tile, uint32_t expert, piece *copy, uint32_t lane, uint8_t *record)
{
    const bool is_wide = HasWideTiles && fetch_is_wide(tile.array);
    start_copy(tile, FETCH_TILE_BYTES, copy, lane);
    for (uint32_t which = 1; is_wide && which <= 2; which++)
        start_copy(fetch_locate_units(&tile, expert, which), 0, copy + fetch_units_at(which) / sizeof(piece), lane);
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    if (is_wide)
        fetch_write_wide(&tile, copy, lane, record);
    else
        fetch_write(&tile, copy, lane, record);
    __syncwarp();
}

// The packers that follow read nothing before they wait, so they may start at once. On a side stream they may not, as
// they would hold the multiprocessors that the other stream's GEMMs need.
template <bool HasWideTiles>
__global__ __launch_bounds__(FETCH_WARPS * 32) void fetch_experts(const __grid_constant__ fetch_job job)
{
    extern __shared__ piece copies[];
    constexpr uint32_t tile_bytes = HasWideTiles ? uint32_t{FETCH_WIDE_TILE_BYTES} : uint32_t{FETCH_TILE_BYTES};
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    piece *const copy = copies + warp * (tile_bytes / sizeof(piece));
    if (!job.beside)
        let_next_kernel_start();
    wait_for_previous_kernel();
    uint32_t index = warp * gridDim.x + blockIdx.x;
    for (uint32_t record = 0; record < job.count; record++, index -= job.tiles) {
        const int32_t expert = __ldcg(job.experts + record);
        if (expert < 0)
            return;
        for (; index < job.tiles; index += gridDim.x * warps)
            move_tile<HasWideTiles>(fetch_locate(&job, expert, index), expert, copy, lane,
                                    job.records + record * job.record_bytes);
    }
}

__global__ __launch_bounds__(STEP_MAX_THREADS) void post_step(const __grid_constant__ cache_step_args args)
{
    extern __shared__ uint32_t of_experts[];
    __shared__ cache_local local;
    cache_clear(&args.step, &local, of_experts, of_experts + args.step.num_experts);
    wait_for_previous_kernel();
    cache_post(&args.step, args.state, &local, of_experts, of_experts + args.step.num_experts);
}

__global__ __launch_bounds__(STEP_MAX_THREADS) void collect_step(const __grid_constant__ cache_step_args args)
{
    __shared__ cache_local local;
    wait_and_let_next_start();
    cache_collect(&args.step, args.state, &local, blockIdx.x, gridDim.x);
}

__global__ __launch_bounds__(STEP_MAX_THREADS) void end_step(const __grid_constant__ cache_step_args args)
{
    wait_and_let_next_start();
    cache_end(&args.step, args.state);
}

} // namespace

const void *cache_fetch_kernel(int has_wide_tiles)
{
    return reinterpret_cast<const void *>(has_wide_tiles ? fetch_experts<true> : fetch_experts<false>);
}

const void *cache_post_kernel(void)
{
    return reinterpret_cast<const void *>(post_step);
}

const void *cache_collect_kernel(void)
{
    return reinterpret_cast<const void *>(collect_step);
}

const void *cache_end_kernel(void)
{
    return reinterpret_cast<const void *>(end_step);
}
