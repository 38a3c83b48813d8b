/* Usage: bench_cache_policy TRACE...
 *
 * Replays routing traces through the expert cache's policy, one token at a time, and prints its hit rate beside those
 * of a shared LRU and of the optimum, which knows the future. It needs no GPU. With several traces, it also replays
 * them one after another. The status is 1 if LRU is ever better. */
#include "cache/policy.h"
#include "cli/trace.h"
#include "verify/basics.h"

#include <stdio.h>
#include <stdlib.h>

/* In microseconds, for an expert of Qwen3-30B-A3B in int4 on an H100 and its host. */
static const moe_costs costs = {.link = {15, 55}, .cpu = {10, 28}, .capacity = 32};

typedef struct outcome {
    double hits;
    double fetched;
    double microseconds; /* that the misses add */
} outcome;

static outcome replay_policy(const trace *routing, uint32_t slots)
{
    const size_t places = (size_t)routing->layers * routing->experts;
    int16_t *slot_of = allocate(places, sizeof *slot_of); /* plus 1, as the device would keep it */
    int16_t **owners = (int16_t **)allocate(slots, sizeof *owners);
    moe_policy policy;
    outcome total = {0};
    if (!moe_policy_open(&policy, routing->layers, routing->experts, slots))
        exit(2);
    for (uint64_t step = 0; step < (uint64_t)routing->tokens * routing->layers; step++) {
        const uint32_t layer = (uint32_t)(step % routing->layers);
        int16_t *row = slot_of + (size_t)layer * routing->experts;
        moe_cache_use uses[MOE_MAX_TOP_K], moves[MOE_MAX_TOP_K];
        for (uint32_t k = 0; k < routing->top_k; k++) {
            const int32_t expert = routing->ids[step * routing->top_k + k];
            uses[k] = (moe_cache_use){(uint16_t)expert, (int16_t)(row[expert] - 1), 1};
            total.hits += row[expert] != 0;
        }
        double work = 0;
        moe_policy_observe(&policy, layer, 1, uses, routing->top_k);
        const uint32_t count = moe_policy_order(&policy, &costs, moves, &work);
        for (const moe_cache_use *move = moves; move < moves + count && move->slot >= 0; move++) {
            if (owners[move->slot])
                *owners[move->slot] = 0;
            owners[move->slot] = &row[move->expert];
            row[move->expert] = (int16_t)(move->slot + 1);
        }
        total.fetched += count;
        total.microseconds +=
            fmax(moe_cost_of(costs.link, count), count < policy.num_misses ? moe_cost_of(costs.cpu, work) : 0);
    }
    moe_policy_close(&policy);
    free(slot_of);
    free((void *)owners);
    return total;
}

/* Both keep the experts with the least keys. A step's hits are counted before it takes anything in. */
static double replay_by_key(const trace *routing, uint32_t slots, const int64_t *keys)
{
    const size_t places = (size_t)routing->layers * routing->experts;
    int64_t *key_of = allocate(places, sizeof *key_of);
    bool *is_resident = allocate(places, sizeof *is_resident);
    uint32_t *residents = allocate(slots + MOE_MAX_TOP_K, sizeof *residents), count = 0;
    double hits = 0;
    for (uint64_t step = 0; step < (uint64_t)routing->tokens * routing->layers; step++) {
        for (uint64_t pair = step * routing->top_k; pair < (step + 1) * routing->top_k; pair++) {
            const uint32_t place = (uint32_t)(step % routing->layers) * routing->experts + (uint32_t)routing->ids[pair];
            hits += is_resident[place];
            if (!is_resident[place])
                residents[count++] = place;
            is_resident[place] = true;
            key_of[place] = keys[pair];
        }
        while (count > slots) {
            uint32_t worst = 0;
            for (uint32_t i = 1; i < count; i++)
                worst = key_of[residents[i]] > key_of[residents[worst]] ? i : worst;
            is_resident[residents[worst]] = false;
            residents[worst] = residents[--count];
        }
    }
    free(key_of);
    free(is_resident);
    free(residents);
    return hits;
}

static bool compare(const char *name, const trace *routing)
{
    static const double shares[] = {0.05, 0.1, 0.25, 0.37, 0.5, 0.75, 0.9};
    const uint64_t steps = (uint64_t)routing->tokens * routing->layers, pairs = steps * routing->top_k;
    const size_t places = (size_t)routing->layers * routing->experts;
    int64_t *ages = allocate(pairs, sizeof *ages), *next_uses = allocate(pairs, sizeof *next_uses);
    int64_t *next_use_of = allocate(places, sizeof *next_use_of); /* less `pairs`, so that 0 is never */
    for (uint64_t pair = pairs; pair-- > 0;) {
        int64_t *next = &next_use_of[pair / routing->top_k % routing->layers * routing->experts + routing->ids[pair]];
        ages[pair] = -(int64_t)pair;
        next_uses[pair] = *next;
        *next = (int64_t)pair - (int64_t)pairs;
    }
    bool holds = true;
    for (size_t i = 0; i < MOE_COUNT_OF(shares); i++) {
        const uint32_t slots = (uint32_t)MOE_MIN(lround(shares[i] * (double)places), MOE_MAX_EXPERTS);
        const outcome ours = replay_policy(routing, slots);
        const double lru = replay_by_key(routing, slots, ages), percent = 100 / (double)pairs;
        printf("%-12s %7.0f%% %7.2f%% %7.2f%% %7.2f%% %7.1f%% %10.1f%s\n", name, 100 * shares[i], ours.hits * percent,
               lru * percent, replay_by_key(routing, slots, next_uses) * percent, ours.fetched * percent,
               ours.microseconds / (double)steps, ours.hits < lru ? "  below LRU" : "");
        holds &= ours.hits >= lru;
    }
    free(ages);
    free(next_uses);
    free(next_use_of);
    return holds;
}

static void append(trace *all, const trace *more)
{
    const size_t line = sizeof(int32_t) * more->layers * more->top_k;
    char *ids = allocate(all->tokens + more->tokens, line);
    if (all->ids)
        memcpy(ids, all->ids, all->tokens * line);
    memcpy(ids + all->tokens * line, more->ids, more->tokens * line);
    free(all->ids);
    *all = (trace){all->tokens + more->tokens, more->layers, more->top_k, MOE_MAX(all->experts, more->experts),
                   (int32_t *)ids};
}

int main(int count, char **arguments)
{
    trace all = {0};
    bool holds = count > 1;
    printf("%-12s %8s %8s %8s %8s %8s %10s\n", "trace", "resident", "hits", "LRU", "optimum", "fetched", "us a layer");
    for (int i = 1; i < count; i++) {
        trace routing;
        moe_error error = {"the traces must be of one model, with a top-k of at most 64"};
        if (trace_read(arguments[i], &routing, &error) != MOE_OK || routing.top_k > MOE_MAX_TOP_K ||
            (all.tokens && (all.layers != routing.layers || all.top_k != routing.top_k))) {
            (void)fprintf(stderr, "%s\n", error.message);
            exit(2);
        }
        holds &= compare(basename(arguments[i]), &routing);
        append(&all, &routing);
        free(routing.ids);
    }
    if (count > 2)
        holds &= compare("in turn", &all);
    free(all.ids);
    return !holds;
}
