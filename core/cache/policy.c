/* An expert's score estimates the chance that the next token picks it. It mixes two moving averages of its picks: a
 * short one for recency, and a long one for frequency. Each bank's averages move only with its own steps, so the
 * layers' scores compare fairly wherever in the model a step is. */
#include "cache/policy.h"

#include "base/numeric.h"

#include <stdlib.h>

/* What is left of each average after a token, and the short one's share of the score. These four were chosen on
 * traces of trained Granite, with tests/bench/cache_policy.c. */
static const float RECENT_DECAY = 0.7F;
static const float USUAL_DECAY = 0.97F;
static const float RECENT_SHARE = 0.1F;
/* A miss that crosses the link anyway stays if its score is this many times that of the expert it would replace. */
static const float LEAST_GAIN = 1.1F;

/* A miss is fetched at a loss of time if it should make that up within so many tokens. That holds only where the
 * past tells of the future, so the number is scaled by the trust that scores have earned: under uniform routing, 0. */
static const double PAYBACK_TOKENS = 48;
static const float TRUST_DECAY = 0.998F; /* for each step */
static const float TESTED_RANGE = 2;
static const float MISS_SCORE_RATE = 0.02F; /* at which that average follows each miss */

enum {
    NONE = -1,
    UNKNOWN = -2,
    /* A bank that has missed so many rounds of the others is out of use, as a second model's may be, and its scores no
     * longer count. */
    IDLE_ROUNDS = 256
};

typedef struct moe_policy_place {
    float recent;
    float usual;
    int32_t slot;
} place;

typedef struct moe_policy_bank {
    uint64_t last_step;
    int32_t weakest;    /* the place of its resident expert with the least score; NONE or UNKNOWN */
    float seen;         /* what the long averages would be if every token had picked their experts */
    float usual_weight; /* in a score, which makes up for a short history */
} bank_state;

typedef struct moe_policy_miss {
    float score;
    uint32_t expert;
    uint32_t pairs;
} miss;

bool moe_policy_open(moe_policy *policy, uint32_t num_banks, uint32_t num_experts, uint32_t num_slots)
{
    const size_t places = (size_t)num_banks * num_experts;
    *policy = (moe_policy){.num_banks = num_banks,
                           .num_experts = num_experts,
                           .num_slots = num_slots,
                           .free_slots = num_slots,
                           .banks = calloc(num_banks, sizeof(bank_state)),
                           .places = calloc(places, sizeof(place)),
                           .place_of_slot = calloc(num_slots + 1, sizeof(int32_t)),
                           .used_in = calloc(num_experts, sizeof(uint64_t)),
                           .misses = calloc(num_experts, sizeof(miss))};
    if (!policy->banks || !policy->places || !policy->place_of_slot || !policy->used_in || !policy->misses)
        return false;
    for (size_t i = 0; i < places; i++)
        policy->places[i].slot = NONE;
    for (uint32_t bank = 0; bank < num_banks; bank++)
        policy->banks[bank].weakest = NONE;
    memset(policy->place_of_slot, 0xff, num_slots * sizeof(int32_t));
    return true;
}

void moe_policy_close(moe_policy *policy)
{
    free(policy->banks);
    free(policy->places);
    free(policy->place_of_slot);
    free(policy->used_in);
    free(policy->misses);
}

static float score_in(const bank_state *bank, const place *at)
{
    return RECENT_SHARE * at->recent + bank->usual_weight * at->usual;
}

static void vacate(moe_policy *policy, int32_t slot)
{
    const int32_t owner = slot == NONE ? NONE : policy->place_of_slot[slot];
    if (owner == NONE)
        return;
    policy->places[owner].slot = policy->place_of_slot[slot] = NONE;
    policy->banks[(uint32_t)owner / policy->num_experts].weakest = UNKNOWN;
    policy->free_slots++;
    policy->next_free = MOE_MIN(policy->next_free, (uint32_t)slot);
}

static void settle(moe_policy *policy, uint32_t index, int32_t slot)
{
    vacate(policy, policy->places[index].slot);
    vacate(policy, slot);
    if (slot == NONE)
        return;
    policy->places[index].slot = slot;
    policy->place_of_slot[slot] = (int32_t)index;
    policy->free_slots--;
}

void moe_policy_forget(moe_policy *policy, uint32_t bank)
{
    for (uint32_t index = bank * policy->num_experts; index < (bank + 1) * policy->num_experts; index++) {
        settle(policy, index, NONE);
        policy->places[index] = (place){.slot = NONE};
    }
    policy->banks[bank] = (bank_state){.weakest = NONE};
}

/* Sets the scores as they were against what the step picked. Only scores near those of the misses count, since those
 * are the ones that decide: a few favorites would make the rest seem predictable too. */
static void test_scores(moe_policy *policy, uint32_t bank, uint32_t num_tokens, const moe_cache_use *uses,
                        uint32_t num_uses)
{
    const bank_state *state = &policy->banks[bank];
    const place *places = policy->places + (size_t)bank * policy->num_experts;
    const float most = TESTED_RANGE * policy->miss_score;
    float count = 0, scores = 0, squares = 0, picks = 0, products = 0;
    for (uint32_t expert = 0; expert < policy->num_experts; expert++) {
        const float score = score_in(state, &places[expert]), counts = score < most ? 1.0F : 0.0F;
        count += counts;
        scores += counts * score;
        squares += counts * score * score;
    }
    for (const moe_cache_use *use = uses; use < uses + num_uses; use++) {
        const float score = score_in(state, &places[use->expert]);
        const float picked = score < most ? (float)use->pairs / (float)num_tokens : 0;
        picks += picked;
        products += picked * score;
    }
    const float mean = scores / fmaxf(count, 1);
    policy->covariance = TRUST_DECAY * policy->covariance + products - mean * picks;
    policy->variance = TRUST_DECAY * policy->variance + squares - mean * scores;
}

/* The share of a difference between scores that has lately come true. */
static double trust_of(const moe_policy *policy)
{
    return policy->variance > 0 ? fmin(fmax(policy->covariance / policy->variance, 0), 1) : 0;
}

void moe_policy_observe(moe_policy *policy, uint32_t bank, uint32_t num_tokens, const moe_cache_use *uses,
                        uint32_t num_uses)
{
    /* A batch is several sequences that each move on by a token, or a prompt of which the end matters most. Either way
     * it tells more than one token does, and less than as many in a row. */
    const float tokens = sqrtf((float)num_tokens);
    const float recent_left = powf(RECENT_DECAY, tokens), usual_left = powf(USUAL_DECAY, tokens);
    const float negligible = 1e-20F; /* keeps the averages from becoming subnormal, which is slow */
    const uint32_t first = bank * policy->num_experts;
    bank_state *state = &policy->banks[bank];
    test_scores(policy, bank, num_tokens, uses, num_uses);
    for (place *at = policy->places + first; at < policy->places + first + policy->num_experts; at++) {
        at->recent = at->recent * recent_left + negligible;
        at->usual = at->usual * usual_left + negligible;
    }
    const float seen = state->seen * usual_left + (1 - usual_left);
    *state = (bank_state){++policy->steps, UNKNOWN, seen, (1 - RECENT_SHARE) / seen};
    policy->bank = bank;
    policy->num_misses = 0;
    for (const moe_cache_use *use = uses; use < uses + num_uses; use++) {
        place *at = &policy->places[first + use->expert];
        const float picked = (float)use->pairs / (float)num_tokens;
        at->recent += (1 - recent_left) * picked;
        at->usual += (1 - usual_left) * picked;
        policy->used_in[use->expert] = policy->steps;
        if (at->slot != use->slot)
            settle(policy, first + use->expert, use->slot);
        if (use->slot != NONE)
            continue;
        policy->misses[policy->num_misses++] = (miss){score_in(state, at), use->expert, use->pairs};
        policy->miss_score += MISS_SCORE_RATE * (score_in(state, at) - policy->miss_score);
    }
}

/* Of the step's own bank, it leaves out the experts that the step needs. */
static int32_t find_weakest(const moe_policy *policy, uint32_t bank)
{
    int32_t weakest = NONE;
    float least = INFINITY;
    for (uint32_t expert = 0, index = bank * policy->num_experts; expert < policy->num_experts; expert++, index++) {
        const float score = score_in(&policy->banks[bank], &policy->places[index]);
        if (policy->places[index].slot != NONE && score < least &&
            (bank != policy->bank || policy->used_in[expert] != policy->steps)) {
            weakest = (int32_t)index;
            least = score;
        }
    }
    return weakest;
}

/* The slot that is cheapest to give away, or NONE; and the score of its expert, which is 0 if nothing would be lost. */
static int32_t find_victim(moe_policy *policy, float *least)
{
    *least = 0;
    if (policy->free_slots) {
        while (policy->place_of_slot[policy->next_free] != NONE)
            policy->next_free++;
        return (int32_t)policy->next_free;
    }
    int32_t victim = NONE;
    for (uint32_t bank = 0; bank < policy->num_banks; bank++) {
        bank_state *state = &policy->banks[bank];
        const int32_t weakest = state->weakest == UNKNOWN ? find_weakest(policy, bank) : state->weakest;
        if (bank != policy->bank)
            state->weakest = weakest;
        if (weakest == NONE)
            continue;
        const bool is_idle = policy->steps - state->last_step > (uint64_t)IDLE_ROUNDS * policy->num_banks;
        const float score = is_idle ? 0 : score_in(state, &policy->places[weakest]);
        if (victim == NONE || score < *least) {
            victim = policy->places[weakest].slot;
            *least = score;
        }
    }
    return victim;
}

static int by_falling_score(const void *a, const void *b)
{
    const miss *one = a, *other = b;
    if (one->score != other->score)
        return one->score < other->score ? 1 : -1;
    return one->expert < other->expert ? -1 : 1;
}

static double step_time(const moe_costs *costs, uint32_t fetched, uint32_t misses, double cpu_work)
{
    return fmax(moe_cost_of(costs->link, fetched), fetched < misses ? moe_cost_of(costs->cpu, cpu_work) : 0);
}

/* The likeliest experts go first, since they are the ones to keep, and in a batch they have the most pairs. */
uint32_t moe_policy_order(moe_policy *policy, const moe_costs *costs, moe_cache_use *moves, double *cpu_work)
{
    const uint32_t misses = policy->num_misses;
    const double horizon = PAYBACK_TOKENS * trust_of(policy);
    qsort(policy->misses, misses, sizeof(miss), by_falling_score);
    *cpu_work = 0;
    for (uint32_t i = 0; i < misses; i++)
        *cpu_work += moe_cpu_work(policy->misses[i].pairs);
    /* Steps that all have the same work cannot tell the CPU's start from its time for each miss, and the fit may leave
     * nearly all in the start. So the start counts for no more than one miss does. */
    const double miss_cost = fmax(costs->cpu.each, moe_cost_of(costs->cpu, *cpu_work) / (*cpu_work + 1));

    uint32_t count = 0;
    for (bool may_stay = policy->num_slots > 0; count < MOE_MIN(misses, costs->capacity); count++) {
        const miss *next = &policy->misses[count];
        const double rest = *cpu_work - moe_cpu_work(next->pairs);
        const double loss = step_time(costs, count + 1, misses, rest) - step_time(costs, count, misses, *cpu_work);
        float least = 0;
        const int32_t slot = may_stay ? find_victim(policy, &least) : NONE;
        may_stay = slot != NONE && next->score > LEAST_GAIN * least;
        const bool pays = may_stay && (least == 0 || (next->score - least) * horizon * miss_cost > loss);
        if (costs->cpu.each > 0 && loss > 0 && !pays)
            break;
        if (may_stay)
            settle(policy, policy->bank * policy->num_experts + next->expert, slot);
        moves[count] = (moe_cache_use){(uint16_t)next->expert, (int16_t)(may_stay ? slot : NONE), next->pairs};
        *cpu_work = rest;
    }
    return count;
}
