#include "rotation.h"

static const double unknown_cache_bytes = 64 << 20;

/* Twice the cache drives out what was read plainly. A GPU kernel may read with a hint that its lines are to be evicted
 * first; they then mostly replace each other, and some stay much longer. */
static const double least_caches = 2, gpu_caches = 16;

/* Groups come before further copies, which are slow to prepare. Only the least may take over a quarter of memory. */
rotation plan_rotation(const moe_device_info *device, rotation_needs needs)
{
    const double cache_bytes = device->cache_bytes ? (double)device->cache_bytes : unknown_cache_bytes;
    const double wanted = device->platform == MOE_PLATFORM_CPU ? least_caches : gpu_caches;
    for (rotation r = {.copies = 2, .groups = 1};;) {
        const uint32_t period = r.copies * r.groups;
        const double caches = (period - 1) * needs.call_bytes / cache_bytes;
        r.cold = caches >= 1;
        if (period >= needs.calls || caches >= wanted)
            return r;
        if (2 * r.groups <= needs.most_groups)
            r.groups *= 2;
        else if (caches < least_caches || needs.copy_bytes * 2 * r.copies <= device->memory_bytes / 4)
            r.copies *= 2;
        else
            return r;
    }
}
