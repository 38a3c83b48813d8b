#include "draw.h"

#include "support/test.h"

#include <stdio.h>

enum {
    /* In narrower matrices a token's rounding errors have too few terms to average out over. */
    LEAST_WIDTH = 24,
    /* Added where inputs are quantized. An activation at a tie between two FP8 codes may take either, 12% apart, and
     * among a few dozen it can be most of a token's result. */
    QUANTIZED_WIDTH = 256,
    /* Multiply-adds in a case, which the reference does in double. */
    MOST_WORK = 1 << 26,
    MOST_SMALL_WORK = 1 << 23
};

typedef struct dice {
    uint64_t state;
    case_list formats;
    bool small;
} dice;

static uint32_t between(dice *d, uint32_t least, uint32_t most)
{
    return least + random_below(&d->state, most - least + 1);
}

static bool one_in(dice *d, uint32_t odds)
{
    return random_below(&d->state, odds) == 0;
}

/* Every order of magnitude is as likely as another. */
static uint32_t up_to(dice *d, uint32_t most)
{
    return (uint32_t)MOE_MIN(powf((float)most + 1, random_unit(&d->state)), most);
}

/* Mostly what models have, and else beside a tile's edge or anywhere. */
static uint32_t draw_width(dice *d)
{
    const uint32_t most = one_in(d, 10) && !d->small ? 2304 : 384;
    const uint32_t unit = 16U << between(d, 0, 3);
    const uint32_t whole = (uint32_t)moe_round_up(between(d, LEAST_WIDTH, most), unit);
    if (!one_in(d, 3))
        return whole;
    return one_in(d, 2) ? whole + 2 * between(d, 0, 1) - 1 : between(d, LEAST_WIDTH, most);
}

static const test_case *draw_format(dice *d)
{
    return &d->formats.cases[random_below(&d->state, (uint32_t)d->formats.count)];
}

static moe_activation draw_activation(dice *d)
{
    moe_activation activation = {0};
    if (one_in(d, 2))
        return activation;
    activation.function = (moe_function)between(d, MOE_SILU, MOE_RELU2);
    if (one_in(d, 3))
        activation.flags = MOE_ACTIVATION_UNGATED;
    else if (one_in(d, 3))
        activation.up_offset = 1;
    if (activation.function == MOE_SILU && one_in(d, 2))
        activation.alpha = 1.702F;
    if (one_in(d, 3))
        activation.limit = 0.5F + 2 * random_unit(&d->state);
    return activation;
}

static moe_router draw_router(dice *d, const test_case *entry)
{
    moe_router router = MOE_INIT(moe_router, .format.element = one_in(d, 3) ? MOE_F32 : MOE_BF16);
    router.scoring = one_in(d, 2) ? MOE_SCORE_SIGMOID : MOE_SCORE_SOFTMAX;
    router.flags = between(d, 0, MOE_ROUTER_NORMALIZE | MOE_ROUTER_LOGIT_BIAS | MOE_ROUTER_CHOICE_BIAS);
    router.scaling = one_in(d, 3) ? 2.5F : 0;
    const uint32_t groups = between(d, 2, 8);
    const uint32_t size = entry->experts / groups;
    if (entry->experts % groups == 0 && size >= 2) {
        router.num_groups = groups;
        router.top_groups = between(d, (uint32_t)moe_ceil_div(entry->top_k, size), groups);
        router.group_top = between(d, 1, 2);
    }
    return router;
}

static void draw_routing(dice *d, test_case *entry)
{
    static const routing given[] = {ROUTING_UNIFORM,  ROUTING_SKEWED,       ROUTING_LAST_EXPERTS,
                                    ROUTING_REPEATED, ROUTING_SOME_SKIPPED, ROUTING_SOME_SKIPPED};
    entry->experts = up_to(d, one_in(d, 8) && !d->small ? 300 : 32);
    entry->top_k = up_to(d, MOE_MIN(entry->experts, 10));
    entry->routing = given[between(d, 0, MOE_COUNT_OF(given) - 1)];
    if (!one_in(d, 3))
        return;
    entry->router = draw_router(d, entry);
    entry->routing = one_in(d, 3) ? ROUTING_LOGITS : ROUTING_HIDDEN_STATES;
}

static void draw_shared(dice *d, test_case *entry)
{
    const bool alike = !one_in(d, 3);
    entry->shared = MOE_INIT(moe_shared_expert, .activation = entry->activation, .format = entry->format);
    entry->shared.intermediate_size = one_in(d, 2) ? entry->intermediate * between(d, 1, 2) : draw_width(d);
    entry->shared.flags = entry->layer_flags & MOE_LAYER_BIAS ? MOE_SHARED_BIAS : 0;
    entry->shared.flags |= one_in(d, 2) ? MOE_SHARED_GATED : 0;
    if (!alike && one_in(d, 2))
        entry->shared.activation = draw_activation(d);
    else if (!alike)
        entry->shared.format.gate = entry->shared.format.up = entry->shared.format.down =
            (moe_format){.element = MOE_BF16};
}

static void draw_flags(dice *d, test_case *entry)
{
    static const uint32_t independent[] = {MOE_LAYER_BIAS, MOE_LAYER_WEIGHT_ON_INPUT, MOE_LAYER_KEEP_SHARED_APART,
                                           MOE_LAYER_BATCH_INVARIANT};
    for (size_t i = 0; i < MOE_COUNT_OF(independent); i++)
        entry->layer_flags |= one_in(d, 4) ? independent[i] : 0;
    if (one_in(d, 4))
        entry->layer_flags |= one_in(d, 2) ? MOE_LAYER_KEEP_INPUTS : MOE_LAYER_QUANTIZE_INPUTS;
}

/* Three counts in ascending order, the last as large as the work allows. */
static void draw_tokens(dice *d, test_case *entry)
{
    const uint64_t token_work =
        UINT64_C(3) * entry->hidden * (entry->intermediate * entry->top_k + entry->shared.intermediate_size);
    const uint64_t affordable = (d->small ? MOST_SMALL_WORK : MOST_WORK) / token_work;
    const uint32_t most = (uint32_t)MOE_MIN(MOE_MAX(affordable, 8), 1100);
    entry->tokens[2] = between(d, 4, most);
    entry->tokens[1] = 1 + up_to(d, entry->tokens[2] - 2);
    entry->tokens[0] = up_to(d, MOE_MIN(entry->tokens[1] - 1, 8));
}

test_case draw_case(uint64_t seed, case_list formats, bool small)
{
    static const moe_dtype dtypes[] = {MOE_BF16, MOE_BF16, MOE_F16, MOE_F16, MOE_F32};
    dice *d = &(dice){seed, formats, small};
    const test_case *format = draw_format(d);
    test_case entry = {.format = format->format, .weights.seed = seed};
    snprintf(entry.name, sizeof entry.name, "%llu%s", (unsigned long long)seed, strrchr(format->name, '/'));
    /* One draw to a statement, since C leaves the order within an initializer open. */
    entry.dtype = dtypes[between(d, 0, MOE_COUNT_OF(dtypes) - 1)];
    entry.hidden = draw_width(d);
    entry.intermediate = draw_width(d);
    entry.activation = draw_activation(d);
    entry.tp = one_in(d, 3) ? between(d, 2, 8) : 1;
    entry.ep = one_in(d, 3) ? between(d, 1, 8 / entry.tp) : 1;
    draw_flags(d, &entry);
    draw_routing(d, &entry);
    if (one_in(d, 10))
        entry.format.down = draw_format(d)->format.down;
    if (one_in(d, 10))
        entry.odd_format = draw_format(d)->format;
    if (entry.format.down.input_element || entry.odd_format.down.input_element)
        entry.intermediate += QUANTIZED_WIDTH;
    if (one_in(d, 3))
        draw_shared(d, &entry);
    if (one_in(d, 10))
        entry.latent = MOE_INIT(moe_latent, .size = draw_width(d), .in.element = MOE_BF16, .out.element = MOE_BF16);
    if (entry.format.up.input_element && entry.latent.size)
        entry.latent.size += QUANTIZED_WIDTH;
    /* Replays take other tokens for each count, which leaves no bits to compare between counts. */
    if (entry.tp * entry.ep == 1 && !(entry.layer_flags & MOE_LAYER_BATCH_INVARIANT) && one_in(d, 8))
        entry.flags = CASE_REPLAY;
    draw_tokens(d, &entry);
    return entry;
}

void print_case(const test_case *entry)
{
    char down[128];
    char odd[128] = "alike";
    if (entry->odd_format.up.element)
        moe_format_describe(&entry->odd_format.up, odd, sizeof odd);
    print_message("%s: %s, %u x %u, top-%u of %u, routing %d, tp %u, ep %u, layer flags %#x, case flags %#x, function "
                  "%d with flags %#x and limit %g, shared %u, latent %u, down %s, odd experts %s, tokens %u %u %u\n",
                  entry->name, moe_dtype_name(entry->dtype), entry->hidden, entry->intermediate, entry->top_k,
                  entry->experts, (int)entry->routing, entry->tp, entry->ep, entry->layer_flags, entry->flags,
                  (int)entry->activation.function, entry->activation.flags, entry->activation.limit,
                  entry->shared.intermediate_size, entry->latent.size,
                  moe_format_describe(&entry->format.down, down, sizeof down), odd, entry->tokens[0], entry->tokens[1],
                  entry->tokens[2]);
}
