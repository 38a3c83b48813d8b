// grouped_gemm_w8a8_sm90: FP8 tokens times FP8 weights on wgmma, for sorted rows. Hopper only.
//
// A tile is 128 tokens x 256 weight rows x 128 columns. The tokens are the A operand, 64 to a warpgroup, so a thread
// has two tokens and needs only their two scales, and four lanes have all of a group to requantize.
#include "cuda_fp8/epilogue.cuh"

namespace
{

template <int Groups, bool ByRow>
__global__ __launch_bounds__(PIPELINE_THREADS,
                             1) void grouped_gemm_w8a8_sm90(const __grid_constant__ fp8_gemm_args args)
{
#if MOE_HOPPER
    fp8_ring r(args.pipeline);
    r.start();

    const uint32_t warp = uniform(threadIdx.x / 32);
    if (warp < PIPELINE_WARPS) {
        take_registers<232>();
        job j;
        for (job_list jobs; r.next_job(jobs, j);) {
            if (warp / 4 * FP8_WARPGROUP_TOKENS >= j.rows) {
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
        feed_ring<FP8_TILE_TOKENS, weight_loader, scale_loader<Groups>>(r, args, warp);
    }
#endif
}

} // namespace

const void *fp8_gemm_kernel(uint32_t groups, int scales_by_row)
{
    void (*const kernels[2][2])(fp8_gemm_args) = {{grouped_gemm_w8a8_sm90<1, false>, grouped_gemm_w8a8_sm90<1, true>},
                                                  {grouped_gemm_w8a8_sm90<2, false>, grouped_gemm_w8a8_sm90<2, true>}};
    return reinterpret_cast<const void *>(kernels[groups - 1][scales_by_row != 0]);
}
