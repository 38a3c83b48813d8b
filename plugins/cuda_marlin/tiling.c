/* Which kernels take a batch, and how they cut it up: a small model of the work and the device. */
#include "base/numeric.h"
#include "cuda_marlin/bank.h"

/* The shared memory for the stages of a block. */
static uint64_t ring_room(const bank *b, bool prefill)
{
    const uint64_t reserved = 1024, shared_bytes = b->config->device->shared_memory_bytes;
    return (prefill ? shared_bytes : (shared_bytes - reserved) / 2) - PIPELINE_JOBS_BYTES;
}

/* In 99 KiB, two blocks do not each have two stages of 16-bit weights. */
static bool decode_fits(const bank *b)
{
    for (uint32_t i = 0; i <= b->num_first; i++) {
        const projection *p = i < b->num_first ? &b->first[i] : &b->last;
        const uint64_t stage = gemm_stage_bytes(p->coding, &p->packed, gemm_max_tokens(b->hopper, false));
        if (2 * stage > ring_room(b, false))
            return false;
    }
    return true;
}

bool prefers_prefill(const bank *b, uint32_t tokens)
{
    /* Past this, many experts would need a second decode tile, and so a second pass over their weights. */
    const double most_decode_rows = 0.75 * gemm_max_tokens(b->hopper, false);
    return !b->pdl || !decode_fits(b) || b->config->needs & MOE_NEEDS_BATCH_INVARIANCE ||
           routing_expert_rows(&b->routing, tokens) > most_decode_rows;
}

/* A small linear op has too few tiles of weights for the device, and split-K costs in proportion to a tile's tokens. On
 * an H200, dealing the tokens out to a few tiles is up to a quarter faster for such a matrix, and slower for a larger
 * one. */
static uint32_t wanted_tile_tokens(const bank *b, uint32_t tokens)
{
    const uint32_t few_tiles = 3, least_tokens = 48, small_weights = 16 << 20;
    const bool small = !b->num_first && (uint64_t)b->last.rows * b->last.cols <= small_weights;
    return small && tokens > least_tokens ? MOE_MAX(tokens / few_tiles, least_tokens) : tokens;
}

tiling choose_tiling(const bank *b, bool prefill, uint32_t tokens)
{
    uint32_t unit = 0;
    for (uint32_t i = 0; i <= b->num_first; i++) {
        const uint32_t step =
            gemm_token_step(i < b->num_first ? b->first[i].coding : b->last.coding, b->hopper, prefill);
        unit = MOE_MAX(unit, step);
    }
    const uint32_t wanted = (uint32_t)moe_round_up(wanted_tile_tokens(b, tokens), unit);
    return (tiling){.blocks = b->config->device->compute_units * (prefill ? 1 : 2),
                    .tile_tokens = MOE_MIN(wanted, gemm_max_tokens(b->hopper, prefill)),
                    .token_unit = unit};
}

/* About 64 KB of weights in flight for each multiprocessor keep memory busy, and more only lengthens its queues. Memory
 * serves the short chunks of 4-bit weights a little faster in bursts. */
void choose_stages(const bank *b, const projection *p, bool prefill, pipeline_args *pipeline)
{
    const bool short_chunks =
        p->packed.groups_at / p->packed.chunks < STRIP_ROWS * CHUNK_COLS * 6 / 8; /* under 6 bits */
    const uint32_t prefill_stages = short_chunks ? PIPELINE_MAX_STAGES : 4, decode_stages = short_chunks ? 6 : 3;
    const uint32_t wanted = prefill ? prefill_stages : decode_stages, burst_stages = 4;
    pipeline->stages = (uint32_t)MOE_MIN(ring_room(b, prefill) / pipeline->stage_bytes, wanted);
    pipeline->burst = !prefill && short_chunks && pipeline->stages == wanted ? burst_stages : 1;
}

bool prefers_gemv(const bank *b, uint32_t tokens)
{
    const projection *p = &b->last;
    const uint32_t fragments = choose_gemv_fragments(b, tokens);
    /* Fitted to where the two paths cross on an H100. FP4 takes more instructions to dequantize. */
    const double fp4_slowness = 0.92, other_slowness = 0.88;
    const double slowness = p->coding == CODING_FP4 ? fp4_slowness : other_slowness;
    return !b->gathers && (!b->num_first || b->fused) &&
           batch_prefers_gemv(b->config, tokens, b->first[0].packed.expert_bytes + p->packed.expert_bytes,
                              gemv_warp_bytes(p->coding, &p->packed, fragments, b->config->dtype), slowness);
}

uint32_t choose_gemv_fragments(const bank *b, uint32_t tokens)
{
    return b->last.packed.strips * tokens < b->config->device->compute_units ? 1 : 2;
}

/* The most strips that a multiprocessor gets. */
static uint32_t strip_share(const bank *b)
{
    return (uint32_t)moe_ceil_div(b->last.packed.strips, b->config->device->compute_units);
}

/* Each block reads all the tokens. On an H200, the sorted path is faster once a multiprocessor reads more than this of
 * them, and the matrix-vector kernel is faster for one token. */
bool prefers_linear(const bank *b, uint32_t tokens)
{
    const uint64_t most_token_bytes = 512 << 10;
    return !b->num_first && !b->gathers && !is_block_coding(b->last.coding) &&
           !(b->config->needs & MOE_NEEDS_BATCH_INVARIANCE) && tokens > 1 && tokens <= GEMV_MAX_TOKENS &&
           2ULL * strip_share(b) * tokens * b->last.cols <= most_token_bytes;
}

/* Blocks that share a multiprocessor should all run at once. With over eight tokens, adding up the warps' sums then
 * costs more than further warps gain. */
uint32_t choose_linear_warps(const bank *b, uint32_t tokens, uint32_t warp_bytes)
{
    const uint32_t few_warps = 4, mma_tokens = 8, reserved_bytes = 1024;
    const uint32_t share = MOE_MIN(strip_share(b), LINEAR_MAX_WARPS / few_warps);
    const uint32_t wanted = share > 1 && tokens > mma_tokens ? few_warps : LINEAR_MAX_WARPS / share;
    const uint64_t fitting = (b->config->device->shared_memory_bytes / share - reserved_bytes) / warp_bytes;
    return (uint32_t)MOE_MAX(MOE_MIN(wanted, fitting), 1);
}
