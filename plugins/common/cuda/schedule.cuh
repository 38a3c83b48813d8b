// Which block of a grouped GEMM does what. The schedule is a pure function of the sorted rows, so every warp works it
// out for itself, and the order of every sum is fixed.
//
// An item is one tile of an expert's weights times one tile of its rows. Whole waves of items go round the blocks. The
// items left over would keep most blocks idle, so their chunks are dealt out evenly instead, ahead of the whole waves:
//
//     items    |      0      |      1      |      2      |
//     blocks   |    0    |    1    |    2    |     3     |
//
// The block with the end of an item finishes it, adding the partial sums that the blocks before it have published. A
// block publishes before it waits, and waits only for lower blocks, so the blocks need not be resident together.
#pragma once

#include "common/cuda/halves.cuh"
#include "common/cuda/pipeline.h"

struct job {
    uint32_t expert;
    uint32_t tile; // of the weights
    uint32_t first_row;
    uint32_t rows;
    uint32_t first_chunk;
    uint32_t end_chunk;
    uint32_t first_contributor; // if the job ends an item that it does not begin: the lowest block with a part of it
    bool read_once;             // no other job needs these weights
};

struct schedule {
    uint32_t weight_tiles, chunks;
    uint32_t split_items, split_blocks;
    uint32_t begin, end; // this block's chunks of the split items
    uint32_t split_jobs, jobs;

    MOE_DEVICE explicit schedule(const pipeline_args &args)
        : weight_tiles(args.weight_tiles), chunks(args.chunks), begin(0), end(0), split_jobs(0)
    {
        const uint32_t items = __ldcg(&args.totals->tiles) * weight_tiles, left_over = items % gridDim.x;
        split_items = args.max_parts > 1 && left_over < args.split_below ? left_over : 0;
        split_blocks = min(gridDim.x, split_items * args.max_parts);
        if (blockIdx.x < split_blocks) {
            begin = block_begin(blockIdx.x);
            end = block_begin(blockIdx.x + 1);
            split_jobs = (end - 1) / chunks - begin / chunks + 1;
        }
        jobs = split_jobs + (items - split_items + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    }

    MOE_DEVICE uint32_t block_begin(uint32_t block) const
    {
        return block * split_items * chunks / split_blocks;
    }

    // A job in four words, which is what a lane keeps of it.
    MOE_DEVICE uint4 packed_job(const pipeline_args &args, uint32_t index) const
    {
        uint32_t item = split_items + (index - split_jobs) * gridDim.x + blockIdx.x, first = 0, last = chunks;
        uint32_t contributor = 0;
        if (index < split_jobs) {
            item = (end - 1) / chunks - index;
            first = max(begin, item * chunks) - item * chunks;
            last = min(end - item * chunks, chunks);
            contributor = ((item * chunks + 1) * split_blocks - 1) / (split_items * chunks);
        }
        // An expert's row tiles vary fastest, so that blocks that run together share their weights in the L2 cache.
        const uint4 words = __ldcg(reinterpret_cast<const uint4 *>(args.tiles + item / weight_tiles));
        const row_tile expert = bit_cast<row_tile>(words);
        const uint32_t row_tiles = (expert.rows + args.tile_tokens - 1) / args.tile_tokens;
        const uint32_t local = item - expert.first_tile * weight_tiles, part = local % row_tiles;
        // The rows are dealt out evenly, in the units that the instructions come in.
        const uint32_t unit = args.token_unit, units = (expert.rows + unit - 1) / unit;
        const uint32_t top = part * units / row_tiles * unit;
        const uint32_t bottom = min((part + 1) * units / row_tiles * unit, expert.rows);
        return {expert.expert | local / row_tiles << 16, expert.first_row + top,
                (bottom - top) | (row_tiles == 1) << 15 | contributor << 16, first | last << 16};
    }
};

MOE_DEVICE job unpack_job(uint4 words)
{
    return {words.x & 0xffff, words.x >> 16, words.y,       words.z & 0x7fff,
            words.w & 0xffff, words.w >> 16, words.z >> 16, (words.z & 0x8000) != 0};
}

// Unlike a shuffle's, this result is one that the compiler knows to be the same in every lane.
MOE_DEVICE uint32_t from_lane(uint32_t value, uint32_t lane)
{
    return __reduce_or_sync(all_lanes, (threadIdx.x - lane) % 32 == 0 ? value : 0);
}

// A block's jobs in order. The lanes work out 32 at a time, one each, and keep nothing else of the schedule, since the
// sums need the registers.
struct job_list {
    uint4 own;
    uint32_t index = 0, jobs = 1;

    MOE_DEVICE bool next(const pipeline_args &args, job &j)
    {
        if (index % 32 == 0 && index < jobs) {
            const schedule s(args);
            jobs = from_lane(s.jobs, 0);
            if (jobs != 0)
                own = s.packed_job(args, min(index + threadIdx.x % 32, jobs - 1));
        }
        if (index >= jobs)
            return false;
        index++;
        j = current();
        return true;
    }

    // Asking again costs a few instructions, which is less than the registers to remember.
    MOE_DEVICE job current() const
    {
        return unpack_job({from_lane(own.x, index - 1), from_lane(own.y, index - 1), from_lane(own.z, index - 1),
                           from_lane(own.w, index - 1)});
    }
};
