/* A kernel that a strict build must refuse: it changes an accumulator while a product into it is under way. */
#include <stdint.h>

__global__ void serialized(float *values, uint64_t a, uint64_t b, int steps)
{
    float sums[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
    for (int i = 0; i < steps; i++) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "l"(a), "l"(b));
        sums[0] *= values[i];
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
    values[threadIdx.x] = sums[0] + sums[1] + sums[2] + sums[3];
}
