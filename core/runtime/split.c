#include "runtime/split.h"

#include "base/numeric.h"

/* Matrix units take 16 columns a step, and kernels are at their best with multiples of 64. */
#define LEAST_UNIT 16
#define BEST_UNIT 64

moe_slice moe_split_evenly(uint32_t count, uint32_t rank, uint32_t ranks)
{
    const uint32_t each = count / ranks;
    const uint32_t extra = count % ranks;
    return (moe_slice){rank * each + MOE_MIN(rank, extra), each + (rank < extra)};
}

static moe_slice split_in_units(uint32_t width, uint32_t unit, uint32_t rank, uint32_t ranks)
{
    const moe_slice units = moe_split_evenly((uint32_t)moe_ceil_div(width, unit), rank, ranks);
    const uint64_t first = MOE_MIN((uint64_t)units.first * unit, width);
    const uint64_t end = MOE_MIN((uint64_t)(units.first + units.count) * unit, width);
    return (moe_slice){(uint32_t)first, (uint32_t)(end - first)};
}

moe_slice moe_split_width(uint32_t width, uint32_t group, uint32_t rank, uint32_t ranks)
{
    if (group && moe_ceil_div(width, group) >= ranks)
        return split_in_units(width, group, rank, ranks);

    /* All ranks wait for the widest, so a larger unit is taken only if rank 0 is no wider for it. */
    const uint32_t widest = split_in_units(width, LEAST_UNIT, 0, ranks).count;
    uint32_t unit = BEST_UNIT;
    while (unit > LEAST_UNIT && split_in_units(width, unit, 0, ranks).count > widest)
        unit /= 2;
    return split_in_units(width, unit, rank, ranks);
}

uint32_t moe_split_block(moe_slice slice, uint32_t group)
{
    if (!group)
        return 0;
    if (slice.first % group + slice.count <= group)
        return MOE_WHOLE;
    /* The greatest common divisor of the group and the start. */
    uint32_t block = group;
    for (uint32_t rest = slice.first % group; rest;) {
        const uint32_t next = block % rest;
        block = rest;
        rest = next;
    }
    return block;
}

moe_slice moe_split_piece(moe_slice rest, uint32_t group, uint32_t width, uint32_t block)
{
    const uint32_t most = MOE_MIN(rest.count, width);
    const uint32_t to_boundary = group ? group - rest.first % group : most;
    if (most <= to_boundary)
        return (moe_slice){rest.first, most};
    if (block == MOE_WHOLE || rest.first % block)
        return (moe_slice){rest.first, to_boundary};
    /* Stopping at the end of a block lets the next piece start at one. */
    return (moe_slice){rest.first, most == rest.count ? most : most / block * block};
}
