#include "base/team/lanes.h"

#include "base/numeric.h"

enum {
    /* A claim is this part of what is left in the lane, so that a thread which falls behind holds little back. */
    CLAIMS_PER_LANE = 4
};

static uint64_t word_of(uint32_t first, uint32_t end)
{
    return (uint64_t)end << 32 | first;
}

static cpu_units units_of(uint64_t word)
{
    return (cpu_units){(uint32_t)word, (uint32_t)(word >> 32)};
}

static uint32_t left_in(uint64_t word)
{
    return units_of(word).end - units_of(word).first;
}

void cpu_fill_lanes(cpu_lanes *lanes, uint32_t count, uint32_t units, uint32_t most_claimed)
{
    const uint32_t fillings = atomic_load_explicit(&lanes->fillings, memory_order_relaxed);
    atomic_store_explicit(&lanes->fillings, fillings + 1, memory_order_relaxed);
    atomic_store_explicit(&lanes->count, count, memory_order_relaxed);
    atomic_store_explicit(&lanes->most_claimed, most_claimed, memory_order_relaxed);
    for (uint32_t i = 0; i < count; i++) /* all at once, since other cores have them */
        __builtin_prefetch(&lanes->of[i], 1);
    for (uint32_t i = 0; i < count; i++) {
        const uint64_t word =
            word_of((uint32_t)cpu_lane_start(i, count, units), (uint32_t)cpu_lane_start(i + 1, count, units));
        atomic_store_explicit(&lanes->of[i].units, word, memory_order_release);
    }
    atomic_store(&lanes->fillings, fillings + 2);
}

static uint32_t claim_size(const cpu_lanes *lanes, uint32_t left)
{
    const uint32_t most = atomic_load_explicit(&lanes->most_claimed, memory_order_relaxed);
    return MOE_MAX(MOE_MIN(left / CLAIMS_PER_LANE, most), 1);
}

/* The first after `own` among equals, so that threads which run dry together go different ways. */
static uint32_t fullest_lane(const cpu_lanes *lanes, uint32_t own, uint64_t *word)
{
    const uint32_t count = atomic_load_explicit(&lanes->count, memory_order_relaxed);
    uint32_t fullest = own;
    *word = 0;
    for (uint32_t i = 0, lane = own; i < count; i++) {
        lane = lane + 1 < count ? lane + 1 : 0;
        const uint64_t seen = atomic_load_explicit(&lanes->of[lane].units, memory_order_relaxed);
        if (left_in(seen) > left_in(*word)) {
            fullest = lane;
            *word = seen;
        }
    }
    return fullest;
}

/* Moves what the thread does not start on at once to its own lane, where others can still take it. It keeps it all if
 * that lane is out of use, may yet be filled, or has been by a thread that shares it. */
static void put_back(cpu_lanes *lanes, uint32_t own, cpu_units *taken)
{
    const uint32_t kept_end = taken->first + claim_size(lanes, taken->end - taken->first);
    if (kept_end == taken->end || atomic_load(&lanes->fillings) % 2 || own >= atomic_load(&lanes->count))
        return;
    uint64_t word = atomic_load(&lanes->of[own].units);
    if (!left_in(word) && atomic_compare_exchange_strong(&lanes->of[own].units, &word, word_of(kept_end, taken->end)))
        taken->end = kept_end;
}

bool cpu_claim_units(cpu_lanes *lanes, uint32_t lane, cpu_units *claimed)
{
    uint64_t word = atomic_load_explicit(&lanes->of[lane].units, memory_order_relaxed);
    while (left_in(word)) {
        const cpu_units left = units_of(word);
        *claimed = (cpu_units){left.first, left.first + claim_size(lanes, left_in(word))};
        if (atomic_compare_exchange_weak(&lanes->of[lane].units, &word, word_of(claimed->end, left.end)))
            return true;
    }
    for (uint32_t other; other = fullest_lane(lanes, lane, &word), left_in(word);) {
        const cpu_units left = units_of(word);
        *claimed = (cpu_units){left.first + left_in(word) / 2, left.end};
        if (atomic_compare_exchange_strong(&lanes->of[other].units, &word, word_of(left.first, claimed->first))) {
            put_back(lanes, lane, claimed);
            return true;
        }
    }
    return false;
}
