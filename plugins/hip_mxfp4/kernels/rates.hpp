// The two kernels behind moe_device_measure.
#pragma once

#include "kernels/wave.hpp"

DEVICE void read_memory(const rocm_rate_params &params)
{
    const u64 loads = u64{params.rounds} * ROCM_RATE_UNROLL;
    const u32x4 *from = static_cast<const u32x4 *>(params.memory) + group_x() * loads * ROCM_THREADS + thread_index();
    u32x4 seen = {};
    for (u64 done = 0; done < loads; done += ROCM_RATE_UNROLL) {
        UNROLL
        for (u32 i = 0; i < ROCM_RATE_UNROLL; i++)
            seen |= load_streaming(from + (done + i) * ROCM_THREADS);
    }
    if (seen[0] == 1 && seen[1] == 2 && seen[2] == 3 && seen[3] == 4)
        store(params.sink, 0.0F);
}

DEVICE void keep_multiplying(const rocm_rate_params &params)
{
    const u32 near_one = 0x3f803f80 + thread_index() % 128;
    const Operand operand = make_operand(u32x4{near_one, near_one + 1, near_one + 2, near_one + 3});
    Sums sums[ROCM_RATE_UNROLL];
    UNROLL
    for (u32 i = 0; i < ROCM_RATE_UNROLL; i++)
        sums[i] = Sums{} + static_cast<float>(i); // unlike, or the compiler would keep only one
    for (u32 round = 0; round < params.rounds; round++) {
        UNROLL
        for (Sums &sum : sums)
            sum = multiply_add<MOE_BF16>(operand, operand, sum);
    }
    UNROLL
    for (const Sums &sum : sums) {
        if (sum[0] < 0)
            store(params.sink, sum[0]);
    }
}
