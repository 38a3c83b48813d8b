/* Which kernels take a batch, and how they cut it up: a small model of the work and the device. */
#include "base/numeric.h"
#include "cuda_marlin/bank.h"

bool prefers_wide(const bank *b, uint32_t tokens)
{
    /* Past this, many experts would need a second narrow tile, and so a second pass over their weights. */
    const double most_narrow_rows = 24;
    return !b->hopper || b->config->needs & MOE_NEEDS_BATCH_INVARIANCE ||
           routing_expert_rows(&b->routing, tokens) > most_narrow_rows;
}

tiling choose_tiling(const bank *b, bool wide, uint32_t tokens)
{
    const uint32_t unit = gemm_token_unit(b->hopper, wide);
    return (tiling){.blocks = b->config->device->compute_units * (wide ? 1 : 2),
                    .tile_tokens = MOE_MIN((uint32_t)moe_round_up(tokens, unit), gemm_max_tokens(b->hopper, wide)),
                    .token_unit = unit};
}

/* About 64 KB of weights in flight for each multiprocessor keep memory busy, and more only lengthens its queues. Memory
 * serves the short chunks of 4-bit weights a little faster in bursts. */
void choose_stages(const bank *b, coding c, bool wide, pipeline_args *pipeline)
{
    const uint64_t reserved = 1024, shared_bytes = b->config->device->shared_memory_bytes;
    const uint64_t room = (wide ? shared_bytes : (shared_bytes - reserved) / 2) - PIPELINE_JOBS_BYTES;
    const bool short_chunks = code_bits(c) == 4;
    const uint32_t wanted = wide ? (short_chunks ? PIPELINE_MAX_STAGES : 4) : (short_chunks ? 6 : 3);
    pipeline->stages = (uint32_t)MOE_MIN(room / pipeline->stage_bytes, wanted);
    pipeline->burst = !wide && pipeline->stages == 6 ? 4 : 1;
}

bool prefers_gemv(const bank *b, uint32_t tokens)
{
    const projection *p = &b->last;
    const uint32_t fragments = choose_gemv_fragments(b, tokens);
    const double slowness = p->coding == CODING_FP4 ? 0.92 : 0.88;
    return !b->gathers && (!b->num_first || b->fused) &&
           batch_prefers_gemv(b->config, tokens, b->first[0].packed.expert_bytes + p->packed.expert_bytes,
                              gemv_warp_bytes(p->coding, fragments, b->config->dtype), slowness);
}

uint32_t choose_gemv_fragments(const bank *b, uint32_t tokens)
{
    return b->last.packed.strips * tokens < b->config->device->compute_units ? 1 : 2;
}
