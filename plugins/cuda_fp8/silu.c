#include "cuda_fp8/silu.h"

#include "base/silu_quantize.h"
#include "cuda_fp8/silu_kernel.h"

const char *silu_probe(const moe_op_config *config, moe_error *reason)
{
    const char *refusal = cuda_probe_ampere(config, reason);
    return refusal ? refusal : moe_silu_probe(cuda_host, config->silu_quantize, reason);
}

moe_status silu_prepare(const moe_op_config *config, silu_op *op, moe_error *error)
{
    cuda_queue queue = cuda_begin(config->device->index, NULL, false);
    *op = (silu_op){.config = config, .kernel = silu_kernel(config->silu_quantize)};
    op->pdl = cuda_load(&queue, op->kernel, 0);
    /* Loads in flight wait in the L1 cache, so this kernel wants that rather than shared memory. */
    CUDA_TRY(&queue, cudaFuncSetAttribute(op->kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                          cudaSharedmemCarveoutDefault));
    return cuda_end(&queue, "loading the SiLU-mul-quantize kernel", error);
}

moe_status silu_run(const silu_op *op, const moe_op_args *args, moe_error *error)
{
    const moe_silu_quantize_config *config = op->config->silu_quantize;
    const uint64_t scales = (uint64_t)moe_scale_tokens(config->scale_layout, args->num_tokens) *
                            moe_scale_groups(config->scale_layout, moe_silu_groups(config));
    const uint64_t blocks = moe_ceil_div(scales * config->group_size / SILU_THREAD_VALUES, SILU_THREADS);
    const silu_args argument = {args->input, args->output, args->output_scales, args->num_tokens, *config};
    cuda_queue queue = cuda_begin(op->config->device->index, args->stream, op->pdl);
    cuda_launch(&queue, op->kernel, (cuda_shape){.blocks = {(uint32_t)blocks}, .threads = SILU_THREADS}, &argument);
    return cuda_end(&queue, "launching SiLU-mul-quantize", error);
}
