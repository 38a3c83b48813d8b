/* Which kernels take a batch, and how they cut it up: a small model of the work and the device. */
#include "common/numeric.h"
#include "cuda_marlin/bank.h"

bool prefers_wide(const bank *b, uint32_t tokens)
{
    /* Past this, many experts would need a second narrow tile, and so a second pass over their weights. */
    const double most_narrow_rows = 20;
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

/* 64 KB of weights in flight for each multiprocessor keep memory busy. More only lengthens the queues, in which some
 * blocks are served worse than others, and the slowest block sets the time. */
uint32_t choose_stages(const bank *b, const projection *p, bool wide, uint32_t stage_bytes)
{
    const uint64_t reserved = 1024, shared_bytes = b->config->device->shared_memory_bytes;
    const uint32_t fit = (uint32_t)((wide ? shared_bytes : (shared_bytes - reserved) / 2) / stage_bytes);
    const uint32_t wanted = (wide ? 8 : 4) * 4 / code_bits(p->coding);
    return MOE_MIN(fit, MOE_MAX(wanted, wide ? 4 : 3));
}

static uint32_t gemv_most_warps(const bank *b, const projection *p)
{
    const uint32_t bytes = gemv_warp_bytes(p->coding, p->packed.chunk_groups);
    return (uint32_t)MOE_MIN(b->config->device->shared_memory_bytes / bytes, GEMV_MAX_WARPS);
}

/* The matrix-vector kernels save about 8 us of launches. But they read an expert again for each of its tokens, and
 * stream about a tenth slower than the GEMM. */
bool prefers_gemv(const bank *b, uint32_t tokens)
{
    const routing *r = &b->routing;
    if (b->config->needs & MOE_NEEDS_BATCH_INVARIANCE || b->gathers || (b->num_first && !b->fused) ||
        routing_slots(r) > gemv_most_warps(b, &b->last) || tokens > 16)
        return false;
    const double chance = r->top_k ? MOE_MIN((double)r->top_k / r->num_ids, 1) : 0;
    const double reads = (r->num_experts * chance + r->num_shared) * tokens;
    const double distinct = r->num_experts * (1 - pow(1 - chance, tokens)) + r->num_shared;
    const double expert_bytes = (double)(b->first[0].packed.expert_bytes + b->last.packed.expert_bytes);
    const double saved_bytes = 170e3 * b->config->device->compute_units;
    return (1.1 * reads - distinct) * expert_bytes < saved_bytes;
}

/* Enough warps to fill the device, twice over for the first launch, as long as each can fill its stages. */
uint32_t choose_gemv_parts(const bank *b, const projection *p, uint32_t blocks, uint32_t rows)
{
    const uint32_t warps = b->config->device->compute_units * (p == &b->last ? 32 : 64);
    const uint32_t useful = (uint32_t)moe_ceil_div(p->packed.chunks, gemv_stages(p->coding));
    const uint32_t parts = MOE_MIN(MOE_MIN(warps / (blocks * rows), useful), gemv_most_warps(b, p) / rows);
    return MOE_MAX(parts, 1);
}
