// What each ticket of a grouped GEMM stands for. Blocks draw tickets as they need work, so it is chance that decides
// who does what. But a ticket's job is a pure function of the sorted rows, and so the order of every sum is fixed.
//
// An item is one tile of an expert's weights times one tile of its rows. The items of the last wave would keep most
// blocks idle, so they are split along K, into runs of chunks:
//
//     items      |    0    |    1    |    2    |    3    |
//     tickets    |    0    |    1    | 2  | 4  | 3  | 5  |
//
// An item's last split finishes it, adding the partial sums that the others, which started earlier, have published. So
// a block waits only for lower tickets, which running blocks hold, and the blocks need not be resident together. The
// tickets of a second GEMM follow those of the first.
#pragma once

#include "common/cuda/halves.cuh"
#include "common/cuda/pipeline.h"

struct job {
    uint32_t gemm;
    uint32_t expert;
    uint32_t tile; // of the weights
    uint32_t first_row;
    uint32_t rows; // 0 if there are no more jobs
    uint32_t first_chunk;
    uint32_t end_chunk;
    uint32_t split;         // of its item
    uint32_t first_partial; // where the partial sums of its item begin
    bool finishes;          // it is the last split of its item
    bool read_once;         // no other job needs these weights
};

MOE_DEVICE job unpack_job(uint4 words)
{
    return {.gemm = words.z >> 13 & 1,
            .expert = words.x & 0xffff,
            .tile = words.x >> 16,
            .first_row = words.y,
            .rows = words.z & 0xff,
            .first_chunk = words.w & 0xffff,
            .end_chunk = words.w >> 16,
            .split = words.z >> 8 & 0x1f,
            .first_partial = words.z >> 16,
            .finishes = (words.z & 0x4000) != 0,
            .read_once = (words.z & 0x8000) != 0};
}

// Long splits end far apart. Where partial sums are small, it pays to have more splits, each shorter than the one
// before.
constexpr uint32_t taper_tokens = 32, taper_chunks = 48;

// A whole warp makes this, and all its lanes agree.
struct schedule {
    const pipeline_args &args;
    uint32_t gemm = 0, first_ticket = 0, first_cut, split_items, splits;
    bool tapers;

    MOE_DEVICE explicit schedule(const pipeline_args &a) : args(a)
    {
        plan();
    }

    MOE_DEVICE void plan()
    {
        const pipeline_gemm &g = args.gemms[gemm];
        const uint32_t items = __ldcg(&args.totals->tiles) * g.weight_tiles;
        const bool last = gemm + 1 == args.num_gemms;
        split_items = args.may_split && (last || starves_next(items)) ? items % args.blocks : 0;
        splits = best_splits(g.chunks);
        tapers = last && args.tile_tokens <= taper_tokens && splits > 1 && g.chunks / splits >= taper_chunks;
        if (tapers)
            splits = min(min(2 * splits, PIPELINE_MAX_SPLITS), 1 + args.partial_tiles / max(split_items, 1));
        first_cut = first_ticket + items - split_items;
    }

    // The next GEMM's jobs fill the last wave, unless most of them would have to wait for it.
    MOE_DEVICE bool starves_next(uint32_t items) const
    {
        return 2 * items < 3 * args.blocks && 8 * (items % args.blocks) < 5 * args.blocks;
    }

    // Tapered splits shrink evenly, to about a fifth of the first.
    MOE_DEVICE uint32_t first_chunk(uint32_t split, uint32_t chunks) const
    {
        return split * (4 * splits + (tapers ? 3 * (splits - split) : 0)) * chunks / (4 * splits * splits);
    }

    MOE_DEVICE uint32_t end_ticket() const
    {
        return first_cut + split_items * splits;
    }

    // Each lane estimates the time of one choice, in quarters of a chunk's. Blocks come free about a quarter of a job
    // apart, publishing a partial sum takes a chunk, and adding it two and a half.
    MOE_DEVICE uint32_t best_splits(uint32_t all_chunks) const
    {
        static_assert(PIPELINE_MAX_SPLITS == 32, "a lane for each");
        const uint32_t others = threadIdx.x % 32, own = others + 1;
        const uint32_t waves = (split_items * own + args.blocks - 1) / args.blocks,
                       chunks = (all_chunks + others) / own;
        const uint32_t time = (4 * waves + 1) * (chunks + (others != 0)) + 10 * others;
        const bool possible = own <= all_chunks && split_items * others <= args.partial_tiles;
        return __reduce_min_sync(all_lanes, possible ? time * 32 + others : UINT32_MAX) % 32 + 1;
    }

    // The job in four words. `expert_rows` gets all the rows of its expert. Tickets must come in rising order.
    MOE_DEVICE uint4 packed_job(uint32_t ticket, uint32_t &expert_rows)
    {
        if (ticket >= end_ticket() && gemm + 1 < args.num_gemms) {
            gemm++;
            first_ticket = end_ticket();
            plan();
        }
        if (ticket >= end_ticket())
            return {0, 0, 0, 0};
        const pipeline_gemm &g = args.gemms[gemm];
        uint32_t item = ticket - first_ticket, split = 0, first = 0, end = g.chunks, partial = 0;
        if (ticket >= first_cut) {
            split = (ticket - first_cut) / split_items;
            item -= split * split_items;
            first = first_chunk(split, g.chunks);
            end = first_chunk(split + 1, g.chunks);
            partial = gemm * args.partial_tiles + (first_ticket + item - first_cut) * (splits - 1);
        }
        // An expert's row tiles vary fastest, so that blocks that run together share their weights in the L2 cache.
        const uint4 words = __ldcg(reinterpret_cast<const uint4 *>(args.tiles + item / g.weight_tiles));
        const row_tile expert = bit_cast<row_tile>(words);
        const uint32_t row_tiles = (expert.rows + args.tile_tokens - 1) / args.tile_tokens;
        const uint32_t local = item - expert.first_tile * g.weight_tiles, tile = local % row_tiles;
        // The rows are dealt out evenly, in the units that the instructions come in.
        const uint32_t unit = args.token_unit, units = (expert.rows + unit - 1) / unit;
        const uint32_t top = tile * units / row_tiles * unit;
        const uint32_t bottom = min((tile + 1) * units / row_tiles * unit, expert.rows);
        expert_rows = expert.rows;
        return {expert.expert | local / row_tiles << 16, expert.first_row + top,
                (bottom - top) | split << 8 | gemm << 13 | (end == g.chunks) << 14 | (row_tiles == 1) << 15 |
                    partial << 16,
                first | end << 16};
    }
};
