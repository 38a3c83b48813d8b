#include "common/cuda/marker.h"
#include "common/cuda/ptx.cuh"

static __global__ __launch_bounds__(MOE_HOPPER ? MARKER_WGMMA_THREADS : MARKER_PLAIN_THREADS) void marker()
{
}

const void *marker_kernel(void)
{
    return reinterpret_cast<const void *>(marker);
}
