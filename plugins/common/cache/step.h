/* The device's side of an expert cache's step: `post`, `collect` and `end` of moe/cache_plugin.h, for a block of any
 * number of lanes. It is C and CUDA alike, so the emulated GPU of the tests runs the very same code. The includer first
 * defines CACHE_FUNCTION, and:
 *
 *     block_lane(), block_lanes(), block_sync()
 *     block_add(counter, value)          in the block's own memory; returns what was there
 *     device_add(counter, value)         the same in device memory; also device_add_release, and device_count for 64
 * bits device_acquire(word), device_claim(word, value)      the second sets a word that is 0, and returns what was
 * there host_acquire(word), host_release(word, value) device_read(pointer), host_read(pointer)             of a word or
 * a piece, past any cache that may be stale clock_ns(), pause_briefly(), let_next_start() */
#ifndef MOE_CACHE_STEP_H
#define MOE_CACHE_STEP_H

#include "common/cache/fetch.h"
#include "common/cache/state.h"

/* The core's thread looks at the board every millisecond even when it is idle. */
#define ORDER_PATIENCE_NS UINT64_C(3000000)
#define MOST_PATIENCE_US 1000000U
/* A step that holds the turn is running, and none takes this long. */
#define TURN_PATIENCE_NS UINT64_C(10000000000)

/* A route says where an expert is multiplied: the number of its wave plus 1, or 0 for a hit, and then its slot. */
#define ROUTE_UNUSED UINT32_MAX
#define ROUTE_MISSED (UINT32_MAX - 1)
#define ROUTE_SLOT_BITS 16
#define ROUTE_SLOT_MASK 0xffffU

enum {
    VERDICT_DONE = 1,
    VERDICT_LATE = 2
};

/* In the block's own memory. */
typedef struct cache_local {
    uint32_t uses, misses, listed, placed;
    uint32_t report, has_report, may_ask, moves, patience_us, verdict, is_first;
    uint32_t timed_bank, timed_experts;
    uint64_t timed_ns;
} cache_local;

#define FOR_LANES(i, count) for (uint32_t i = block_lane(); (i) < (count); (i) += block_lanes())

CACHE_FUNCTION int32_t expert_of(const moe_cache_step *step, int32_t id)
{
    if ((uint32_t)id >= step->num_ids)
        return -1;
    return step->expert_map ? device_read(step->expert_map + id) : id;
}

CACHE_FUNCTION uint32_t tokens_bytes(const moe_cache_step *step)
{
    return step->num_tokens * step->hidden_size * (step->dtype == MOE_F32 ? 4 : 2);
}

CACHE_FUNCTION int has_reached(uint32_t counter, uint32_t number)
{
    return (int32_t)(counter - number) >= 0;
}

/* ---- post ---- */

CACHE_FUNCTION void take_turn(const moe_cache_step *step, cache_state *state)
{
    const uint32_t turn = device_add(&state->turns_taken, 1);
    for (const uint64_t start = clock_ns(); !has_reached(device_acquire(&state->turns_ended), turn); pause_briefly()) {
        if (clock_ns() - start > TURN_PATIENCE_NS) {
            host_release(&step->board->jammed, 1);
            device_add_release(&state->turns_ended, 1);
            return;
        }
    }
}

/* Reading the board takes a round trip over the link, so it is read only when what is known does not suffice. */
CACHE_FUNCTION void reserve_report(const moe_cache_step *step, cache_state *state, cache_local *local)
{
    const uint32_t posted = device_read(&state->posted), asked = device_read(&state->asked);
    uint32_t finished = device_read(&state->finished);
    local->timed_bank = device_read(&state->timed_bank);
    local->timed_experts = device_read(&state->timed_experts);
    local->timed_ns = device_read(&state->timed_ns);
    if (posted - finished >= MOE_CACHE_REPORTS || !has_reached(finished, asked))
        state->finished = finished = host_acquire(&step->board->finished);
    local->report = posted + 1;
    local->has_report = posted - finished < MOE_CACHE_REPORTS;
    local->may_ask = local->has_report && has_reached(finished, asked);
    if (local->may_ask)
        state->asked = finished; /* or it would seem to lie ahead, 2^31 reports later */
}

CACHE_FUNCTION void look_up(const moe_cache_step *step, cache_local *local, const uint32_t *pairs, uint32_t *routes)
{
    FOR_LANES (expert, step->num_experts) {
        if (!pairs[expert])
            continue;
        const int32_t slot = step->slot_of_place ? device_read(step->slot_of_place + step->first_place + expert) : -1;
        routes[expert] = slot < 0 ? ROUTE_MISSED : (uint32_t)slot;
        block_add(&local->uses, 1);
        block_add(&local->misses, slot < 0);
    }
    FOR_LANES (i, (step->num_waves + step->late_waves) * step->wave_experts)
        step->wave_sources[i] = step->wave_slots[i] = -1;
}

/* Either destination may be NULL. */
CACHE_FUNCTION void copy_input(const moe_cache_step *step, void *one, void *other)
{
    const uint32_t bytes = tokens_bytes(step), whole = bytes / sizeof(piece);
    FOR_LANES (i, whole) {
        const piece value = device_read((const piece *)step->input + i);
        if (one)
            ((piece *)one)[i] = value;
        if (other)
            ((piece *)other)[i] = value;
    }
    FOR_LANES (i, bytes % sizeof(piece)) {
        const uint64_t at = whole * sizeof(piece) + i;
        if (one)
            ((uint8_t *)one)[at] = ((const uint8_t *)step->input)[at];
        if (other)
            ((uint8_t *)other)[at] = ((const uint8_t *)step->input)[at];
    }
}

CACHE_FUNCTION moe_cache_report *report_of(const moe_cache_step *step, const cache_local *local)
{
    return &step->board->reports[local->report % MOE_CACHE_REPORTS];
}

CACHE_FUNCTION void write_report(const moe_cache_step *step, cache_local *local, const uint32_t *pairs,
                                 const uint32_t *routes, moe_cache_ask ask)
{
    FOR_LANES (expert, local->has_report ? step->num_experts : 0) {
        const moe_cache_use use = {(uint16_t)expert,
                                   (int16_t)(routes[expert] == ROUTE_MISSED ? -1 : (int)routes[expert]), pairs[expert]};
        if (use.pairs)
            report_of(step, local)->uses[block_add(&local->listed, 1)] = use;
    }
    FOR_LANES (pair, ask == MOE_ASK_HELP ? step->num_tokens * step->top_k : 0) {
        step->host_experts[pair] = expert_of(step, device_read(step->expert_ids + pair));
        step->host_weights[pair] = device_read(step->expert_weights + pair);
    }
    if (ask == MOE_ASK_HELP || (local->misses && step->kept_input))
        copy_input(step, ask == MOE_ASK_HELP ? step->host_input : NULL, step->kept_input);
}

CACHE_FUNCTION void send_report(const moe_cache_step *step, cache_state *state, const cache_local *local,
                                moe_cache_ask ask)
{
    moe_cache_report *report = report_of(step, local);
    report->bank = step->bank;
    report->num_tokens = step->num_tokens;
    report->ask = ask;
    report->num_uses = local->uses;
    report->timed_bank = local->timed_bank;
    report->timed_experts = local->timed_experts;
    report->timed_ns = local->timed_ns;
    state->timed_experts = 0;
    state->posted = local->report;
    if (ask != MOE_ASK_NOTHING)
        state->asked = local->report;
    host_release(&step->board->posted, local->report);
}

CACHE_FUNCTION void await_order(const moe_cache_step *step, cache_state *state, cache_local *local)
{
    moe_cache_board *board = step->board;
    for (const uint64_t start = clock_ns(); host_acquire(&board->ordered) != local->report; pause_briefly()) {
        if (clock_ns() - start > ORDER_PATIENCE_NS) {
            host_release(&board->abandoned, local->report);
            return;
        }
    }
    const uint32_t moves = host_read(&board->num_moves), patience_us = host_read(&board->patience_us);
    local->moves = moves;
    local->patience_us = MOE_MIN(patience_us, MOST_PATIENCE_US);
    if (!patience_us)
        state->finished = local->report;
}

/* Gives a miss a position among the waves, and returns its route. A slot of -1 stands for one in transit. */
CACHE_FUNCTION uint32_t place_miss(const moe_cache_step *step, const cache_local *local, uint32_t expert,
                                   uint32_t position, int32_t slot)
{
    const uint32_t each = step->joined_waves ? step->wave_experts : (local->misses - 1) / step->num_waves + 1;
    const uint32_t wave = position / each, index = position % each;
    if (slot < 0)
        slot = (int32_t)(step->first_transit + (wave < step->joined_waves ? wave * step->wave_experts : 0) + index);
    if (wave < step->num_waves || !local->patience_us) {
        step->wave_sources[wave * step->wave_experts + index] = (int32_t)expert;
        step->wave_slots[wave * step->wave_experts + index] = slot;
    }
    return (wave + 1) << ROUTE_SLOT_BITS | (uint32_t)slot;
}

CACHE_FUNCTION void evict(const moe_cache_step *step, int32_t slot)
{
    const int32_t owner = device_read(step->place_of_slot + slot);
    if (owner >= 0 && device_read(step->slot_of_place + owner) == slot)
        step->slot_of_place[owner] = -1;
}

/* What the CPU has taken on is placed in the late waves, but not yet listed there. */
CACHE_FUNCTION void place_misses(const moe_cache_step *step, cache_local *local, uint32_t *routes)
{
    FOR_LANES (i, local->moves) {
        const uint32_t move = host_read((const uint32_t *)&step->board->moves[i]);
        const uint32_t expert = move & 0xffff;
        const int32_t slot = (int16_t)(move >> 16);
        if (slot >= 0)
            evict(step, slot);
        routes[expert] = place_miss(step, local, expert, i, slot);
    }
    block_sync();
    const uint32_t first = local->patience_us ? step->num_waves * step->wave_experts : local->moves;
    FOR_LANES (expert, step->num_experts) {
        if (routes[expert] == ROUTE_MISSED)
            routes[expert] = place_miss(step, local, expert, first + block_add(&local->placed, 1), -1);
        scratch_routes(step)[expert] = routes[expert];
    }
    block_sync();
}

/* Writes the maps from `first` on. Those from `end` on are left empty. */
CACHE_FUNCTION void write_maps(const moe_cache_step *step, const uint32_t *routes, uint32_t first, uint32_t end)
{
    FOR_LANES (id, step->num_ids) {
        const int32_t expert = expert_of(step, (int32_t)id);
        const uint32_t route = expert < 0 ? ROUTE_UNUSED : routes[expert];
        const uint32_t own = route >> ROUTE_SLOT_BITS <= step->joined_waves ? 0 : route >> ROUTE_SLOT_BITS;
        for (uint32_t map = first; map <= step->num_waves + step->late_waves; map++)
            step->maps[map * step->num_ids + id] = map == own && map < end ? (int32_t)(route & ROUTE_SLOT_MASK) : -1;
    }
}

CACHE_FUNCTION void note_step(const moe_cache_step *step, cache_state *state, const cache_local *local)
{
    const uint32_t for_cpu = local->patience_us ? local->misses - local->moves : 0;
    const cache_scratch scratch = {clock_ns(), local->report, local->patience_us, local->moves, for_cpu, 0};
    *(cache_scratch *)step->scratch = scratch;
    device_count(&state->hits, local->uses - local->misses);
    if (local->misses > for_cpu) {
        device_count(&state->fetched, local->misses - for_cpu);
        device_count(&state->fetched_bytes, (local->misses - for_cpu) * step->expert_bytes);
    }
}

/* It touches only the block's own memory, so it may run before the step's input is ready. `pairs` and `routes` have an
 * entry for each expert. */
CACHE_FUNCTION void cache_clear(const moe_cache_step *step, cache_local *local, uint32_t *pairs, uint32_t *routes)
{
    if (block_lane() == 0)
        memset(local, 0, sizeof *local);
    FOR_LANES (expert, step->num_experts) {
        pairs[expert] = 0;
        routes[expert] = ROUTE_UNUSED;
    }
    block_sync();
}

/* The last lane speaks for the block, since it has the least else to do. */
CACHE_FUNCTION void cache_post(const moe_cache_step *step, cache_state *state, cache_local *local, uint32_t *pairs,
                               uint32_t *routes)
{
    const int speaks = block_lane() + 1 == block_lanes();
    if (speaks)
        take_turn(step, state);
    FOR_LANES (pair, step->num_tokens * step->top_k) {
        const int32_t expert = expert_of(step, device_read(step->expert_ids + pair));
        if (expert >= 0)
            block_add(pairs + expert, 1);
    }
    block_sync();
    let_next_start(); /* no sooner, or waiting kernels could keep the step that has the turn off the device */
    if (speaks)
        reserve_report(step, state, local);
    look_up(step, local, pairs, routes);
    block_sync();

    const moe_cache_ask ask = local->misses && local->may_ask ? step->ask : MOE_ASK_NOTHING;
    write_report(step, local, pairs, routes, ask);
    block_sync();
    if (speaks && local->has_report)
        send_report(step, state, local, ask);
    if (speaks && ask != MOE_ASK_NOTHING)
        await_order(step, state, local);
    if (local->misses) {
        block_sync();
        place_misses(step, local, routes);
    }
    write_maps(step, routes, 0, 1 + step->num_waves + (local->patience_us ? 0 : step->late_waves));
    if (block_lane() == 0)
        note_step(step, state, local);
}

/* ---- collect ---- */

/* Each block waits by its own clock, and the first to stop decides for all. */
CACHE_FUNCTION void await_output(const moe_cache_step *step, cache_local *local, uint32_t patience_us)
{
    cache_scratch *scratch = (cache_scratch *)step->scratch;
    const uint32_t report = device_read(&scratch->report);
    uint32_t own = VERDICT_DONE;
    for (const uint64_t start = clock_ns(); own == VERDICT_DONE && host_acquire(&step->board->finished) != report;) {
        pause_briefly();
        if (clock_ns() - start > patience_us * UINT64_C(1000))
            own = VERDICT_LATE;
    }
    const uint32_t earlier = device_claim(&scratch->verdict, own);
    local->report = report;
    local->verdict = earlier ? earlier : own;
    local->is_first = !earlier;
}

CACHE_FUNCTION uint32_t add_words(moe_dtype type, uint32_t a, uint32_t b)
{
    if (type == MOE_F32)
        return moe_f32_bits(moe_f32_from_bits(a) + moe_f32_from_bits(b));
    const float low = moe_half_decode(type, (uint16_t)a) + moe_half_decode(type, (uint16_t)b);
    const float high = moe_half_decode(type, (uint16_t)(a >> 16)) + moe_half_decode(type, (uint16_t)(b >> 16));
    return moe_half_encode(type, low) | (uint32_t)moe_half_encode(type, high) << 16;
}

CACHE_FUNCTION void add_output(const moe_cache_step *step, uint32_t block, uint32_t blocks)
{
    const uint32_t whole = tokens_bytes(step) / sizeof(piece), count = step->num_tokens * step->hidden_size;
    for (uint32_t i = block * block_lanes() + block_lane(); i < whole; i += blocks * block_lanes()) {
        const piece theirs = host_read((const piece *)step->host_output + i);
        piece sum = device_read((const piece *)step->output + i);
        for (int word = 0; word < 4; word++)
            sum.words[word] = add_words(step->dtype, sum.words[word], theirs.words[word]);
        ((piece *)step->output)[i] = sum;
    }
    for (uint32_t i = whole * (step->dtype == MOE_F32 ? 4 : 8) + block_lane(); !block && i < count; i += block_lanes())
        moe_store_float(step->dtype, step->output, i,
                        moe_load_float(step->dtype, step->output, i) +
                            moe_load_float(step->dtype, step->host_output, i));
}

CACHE_FUNCTION void fill_late_waves(const moe_cache_step *step)
{
    const uint32_t *routes = scratch_routes(step);
    FOR_LANES (expert, step->num_experts) {
        const uint32_t route = routes[expert], wave = (route >> ROUTE_SLOT_BITS) - 1, slot = route & ROUTE_SLOT_MASK;
        if (wave - step->num_waves < step->late_waves) {
            step->wave_sources[wave * step->wave_experts + slot - step->first_transit] = (int32_t)expert;
            step->wave_slots[wave * step->wave_experts + slot - step->first_transit] = (int32_t)slot;
        }
    }
    write_maps(step, routes, 1 + step->num_waves, 1 + step->num_waves + step->late_waves);
}

CACHE_FUNCTION void note_verdict(const moe_cache_step *step, cache_state *state, const cache_local *local)
{
    const uint64_t experts = device_read(&((const cache_scratch *)step->scratch)->for_cpu);
    const int is_late = local->verdict == VERDICT_LATE;
    device_count(is_late ? &state->fetched : &state->computed, experts);
    device_count(is_late ? &state->fetched_bytes : &state->computed_bytes, experts * step->expert_bytes);
    if (is_late)
        device_count(&state->late, experts);
    else
        state->finished = local->report;
}

CACHE_FUNCTION void cache_collect(const moe_cache_step *step, cache_state *state, cache_local *local, uint32_t block,
                                  uint32_t blocks)
{
    const cache_scratch *scratch = (const cache_scratch *)step->scratch;
    const uint32_t patience_us = device_read(&scratch->patience_us), moves = device_read(&scratch->moves);
    if (moves && block == 0 && block_lane() + 1 == block_lanes()) {
        state->timed_bank = step->bank;
        state->timed_experts = moves;
        state->timed_ns = clock_ns() - device_read(&scratch->posted_ns);
    }
    if (!patience_us)
        return;
    if (block_lane() == 0)
        await_output(step, local, patience_us);
    block_sync();
    if (local->verdict == VERDICT_DONE)
        add_output(step, block, blocks);
    else if (local->is_first)
        fill_late_waves(step);
    if (local->is_first && block_lane() == 0)
        note_verdict(step, state, local);
}

/* ---- end ---- */

CACHE_FUNCTION void cache_end(const moe_cache_step *step, cache_state *state)
{
    FOR_LANES (i, step->num_waves * step->wave_experts) {
        const int32_t expert = device_read(step->wave_sources + i), slot = device_read(step->wave_slots + i);
        if ((uint32_t)slot < step->first_transit) {
            step->slot_of_place[step->first_place + (uint32_t)expert] = slot;
            step->place_of_slot[slot] = (int32_t)step->first_place + expert;
        }
    }
    block_sync();
    if (block_lane() == 0)
        device_add_release(&state->turns_ended, 1);
}

#endif
