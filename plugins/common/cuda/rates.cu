#include "common/cuda/rates.h"

#include "common/cuda/mma.cuh"

namespace
{

__global__ void read_memory(rates_args args)
{
    auto *pieces = static_cast<uint4 *>(args.memory) + 4ULL * RATES_THREADS * blockIdx.x + threadIdx.x;
    uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint4 piece = __ldcs(pieces + i * RATES_THREADS);
        seen ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
    }
    if (seen == 0x9e3779b9) // keeps the loads alive
        pieces->x = seen;
}

// Two values of magnitude 1 to 2. Zeros would draw less power and flatter the card.
MOE_DEVICE uint32_t noise(uint32_t seed)
{
    seed *= 0x9e3779b9;
    return ((seed ^ seed >> 15) * 0x85ebca6b & 0x807f807f) | 0x3f803f80;
}

__global__ __launch_bounds__(RATES_THREADS) void multiply(rates_args args)
{
    float sums[64] = {};
    uint32_t a[4];
    for (int i = 0; i < 4; i++)
        a[i] = noise(threadIdx.x * 4 + i);
#if MOE_HOPPER
    __shared__ __align__(1024) uint32_t b[128 * 32];
    for (uint32_t i = threadIdx.x; i < 128 * 32; i += RATES_THREADS)
        b[i] = noise(i + 1024);
    fence_async_proxy();
    __syncthreads();
    for (uint64_t round = 0; round < args.count; round++) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 8; i++)
            wgmma<bf16, 128>(sums, a, wgmma_descriptor(shared_address(b), i % 4));
        wgmma_commit();
        wgmma_wait<0>();
    }
#else
    for (uint64_t round = 0; round < args.count * 8; round++) {
#pragma unroll
        for (int j = 0; j < 16; j++) {
            uint32_t b[2] = {a[j % 4], a[j / 4]};
            mma<bf16>(sums + 4 * j, a, b);
        }
    }
#endif
    float total = 0;
    for (float sum : sums)
        total += sum;
    static_cast<float *>(args.memory)[threadIdx.x] = total;
}

} // namespace

const void *rates_read_kernel(void)
{
    return reinterpret_cast<const void *>(read_memory);
}

const void *rates_multiply_kernel(void)
{
    return reinterpret_cast<const void *>(multiply);
}
