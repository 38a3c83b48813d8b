/* When a batch takes the matrix-vector kernels, and how they divide it. */
#include "base/numeric.h"
#include "common/cuda/batch.h"

enum {
    ROOMY_SHARES = 2,  /* up to this many, the first launch leaves room for the second */
    FEW_TURNS = 12,    /* up to this many, blocks of the first launch are as short-lived as they can be */
    LOADING_WARPS = 8, /* a block with fewer leaves the device short of loads */
    EVEN_SHARES = 4    /* up to this many blocks on each multiprocessor, it matters that none gets more */
};

static uint32_t most_warps(const moe_op_config *config, uint32_t warp_bytes)
{
    return (uint32_t)MOE_MIN((config->device->shared_memory_bytes - GEMV_STATIC_BYTES) / warp_bytes, GEMV_MAX_WARPS);
}

/* The matrix-vector kernels save about 7 us of launches, in which a multiprocessor of an H100 reads this many bytes.
 * But they multiply an expert again for each of its tokens. */
static const double saved_bytes = 170e3;

bool batch_prefers_gemv(const moe_op_config *config, uint32_t tokens, uint64_t expert_bytes, uint32_t warp_bytes,
                        double slowness)
{
    const routing r = routing_describe(config);
    if (config->needs & MOE_NEEDS_BATCH_INVARIANCE || routing_pairs(&r) > most_warps(config, warp_bytes) ||
        tokens > GEMV_MAX_TOKENS)
        return false;
    const double chance = r.top_k ? MOE_MIN((double)r.top_k / r.num_ids, 1) : 0;
    const uint32_t experts = MOE_MIN(r.num_experts, r.num_ids); /* a pool has more slots than a run can reach */
    const double reads = (experts * chance + r.num_shared) * tokens;
    const double distinct = experts * (1 - pow(1 - chance, tokens)) + r.num_shared;
    return (slowness * reads - distinct) * (double)expert_bytes < saved_bytes * config->device->compute_units;
}

/* These two choose the warps that share a row's columns. `share` is the most blocks that a multiprocessor gets.
 *
 * The first launch has about as many as lets all blocks run at once. Where blocks must take turns, short-lived ones
 * even out the end, which matters more the fewer turns there are; they have LOADING_WARPS at least, if that fills the
 * stages.
 */
static uint32_t first_splits(const batch *b, const gemv_plan *plan, uint64_t blocks, uint32_t share)
{
    const uint32_t most = most_warps(b->config, plan->warp_bytes);
    const uint64_t fitting =
        share <= ROOMY_SHARES ? most * 3 / 4 / share : (uint64_t)most * b->config->device->compute_units / blocks;
    const uint32_t at_once = (uint32_t)MOE_MIN(fitting, plan->chunks / 2);
    const uint32_t longest = share <= FEW_TURNS ? plan->stages : 2 * plan->stages;
    const uint64_t short_lived =
        MOE_MAX(moe_ceil_div(plan->chunks, longest), MOE_MIN(plan->chunks / plan->stages, LOADING_WARPS));
    return at_once >= most / 4 ? MOE_MAX(at_once, 1) : MOE_MAX(at_once, (uint32_t)MOE_MIN(short_lived, most / 2));
}

/* A block of the second has all of a token's pairs. Small blocks start sooner, beside those of the first launch. */
static uint32_t second_splits(const batch *b, const gemv_plan *plan, uint32_t pairs, uint32_t share)
{
    const uint32_t most = most_warps(b->config, plan->warp_bytes), at_once = most / MOE_MAX(share, 2) / pairs;
    const uint32_t wanted =
        MOE_MAX(plan->chunks / (2 * plan->stages), MOE_MIN(LOADING_WARPS / pairs, plan->chunks / 2));
    const uint32_t in_turns = share > EVEN_SHARES ? (uint32_t)moe_ceil_div(plan->chunks, 3ULL * plan->stages) : 1;
    return MOE_MAX(MOE_MIN(at_once, wanted), MOE_MIN(in_turns, most / pairs));
}

void batch_gemv(batch *b, const void *kernel, gemv_plan *plan)
{
    const moe_device_info *device = b->config->device;
    const uint32_t pairs = routing_pairs(&b->routing), block_rows = plan->sums_pairs ? pairs : 1;
    cuda_shape shape = {.blocks = {plan->tile_units, b->rows / block_rows, plan->tiles}};
    const uint64_t blocks = (uint64_t)shape.blocks[0] * shape.blocks[1] * shape.blocks[2];
    const uint32_t share = (uint32_t)moe_ceil_div(blocks, device->compute_units); /* of each multiprocessor */
    const uint32_t splits =
        plan->sums_pairs ? second_splits(b, plan, pairs, share) : first_splits(b, plan, blocks, share);
    plan->split_chunks = (uint32_t)moe_ceil_div(plan->chunks, splits);
    plan->splits = (uint32_t)moe_ceil_div(plan->chunks, plan->split_chunks);
    plan->per_split = (uint32_t)moe_ceil_div(1 << 16, plan->splits);
    plan->per_pair = (uint32_t)moe_ceil_div(1 << 16, pairs);
    /* Many blocks that fill all their stages early hold up the end of the first launch. */
    plan->early_stages = !plan->sums_pairs ? 0 : share < EVEN_SHARES ? plan->stages : MOE_MIN(plan->stages, 2);
    plan->routing = b->routing;
    plan->accumulate = (b->config->needs & MOE_NEEDS_ACCUMULATE) != 0;
    plan->trigger = plan->sums_pairs ? TRIGGER_AT_END : share <= ROOMY_SHARES ? TRIGGER_AFTER_LOADS : TRIGGER_AT_START;
    shape.threads = 32 * block_rows * plan->splits;
    shape.shared_bytes = block_rows * plan->splits * plan->warp_bytes;
    /* Ask for so much that no multiprocessor takes more than its share. */
    if (plan->sums_pairs ? share <= EVEN_SHARES : share == ROOMY_SHARES)
        shape.shared_bytes = MOE_MAX(shape.shared_bytes, (uint32_t)device->shared_memory_bytes / (share + 1) + 512);
    cuda_launch(&b->queue, kernel, shape, plan);
}
