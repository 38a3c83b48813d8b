// grouped_gemm_w8a8_sm89: FP8 tokens times FP8 weights, for sorted rows.
//
// A tile is 256 weight rows x 128 columns, times 128 tokens on Hopper's wgmma or 64 on mma.sync. The tokens are the A
// operand, so a thread has few of them and needs only their scales.
#include "cuda_fp8/kernels.h"

#if MOE_FP8_PRODUCTS
#include "cuda_fp8/epilogue.cuh"
#endif

namespace
{

template <int Groups, bool ByRow>
__global__ __launch_bounds__(PIPELINE_THREADS,
                             1) void grouped_gemm_w8a8_sm89(const __grid_constant__ fp8_gemm_args args)
{
#if MOE_FP8_PRODUCTS
    fp8_ring r(args.pipeline);
    r.start();

    const uint32_t warp = uniform(threadIdx.x / 32);
    if (warp < PIPELINE_WARPS) {
        take_registers<232>();
        job j;
        for (job_list jobs; r.next_job(jobs, j);) {
            if (tile_place::warpgroup_first_token(warp) >= j.rows) {
                pass_job(r, j);
                jobs.mark_stored();
                continue;
            }
            uint32_t thread = threadIdx.x;
            pin(thread); // what is derived from it must not hold registers between jobs
            tile_sums sums = {{thread / 32, thread % 32}};
            sums.multiply<Groups, ByRow>(r, j);
            j = jobs.current();
            tile_results{sums, args, args.operands[j.gemm], sums.sums}.finish(j);
            __syncwarp();
            jobs.mark_stored();
        }
    } else {
        give_up_registers<40>();
        feed_ring<tile_tokens, weight_loader, scale_loader<Groups>>(r, args, warp);
    }
#endif
}

} // namespace

const void *fp8_gemm_kernel(uint32_t groups, int scales_by_row)
{
    void (*const kernels[2][2])(fp8_gemm_args) = {{grouped_gemm_w8a8_sm89<1, false>, grouped_gemm_w8a8_sm89<1, true>},
                                                  {grouped_gemm_w8a8_sm89<2, false>, grouped_gemm_w8a8_sm89<2, true>}};
    return reinterpret_cast<const void *>(kernels[groups - 1][scales_by_row != 0]);
}
