#include "batch.h"

#include <math.h>
#include <stdlib.h>

/* With image tokens and no table, it ends one past them. */
static uint32_t vocabulary_of(const moe_router *router)
{
    const uint32_t past_images = router->first_image_token + router->num_image_tokens + 1;
    return router->num_image_tokens && !router->vocab_size ? past_images : router->vocab_size;
}

batch batch_for(const moe_layer_config *config, uint32_t tokens)
{
    batch result = {.tokens = tokens,
                    .hidden_size = config->hidden_size,
                    .top_k = config->top_k,
                    .num_experts =
                        config->num_ids ? config->num_ids : config->num_experts + config->num_identity_experts,
                    .vocab_size = config->router ? vocabulary_of(config->router) : 0,
                    .sum_size = config->latent ? config->latent->size : config->hidden_size,
                    .dtype = config->dtype};
    if (config->flags & MOE_LAYER_INPUT_CODES) {
        const moe_format *format = &config->formats->up;
        if (moe_takes_fp8_codes(format))
            result.fp8_scales = format->input_scale_type;
        else
            result.codes = moe_block_inputs(format);
    }
    return result;
}

void batch_draw_input(batch *tokens, uint64_t seed)
{
    size_t count = (size_t)tokens->tokens * tokens->hidden_size;
    tokens->input = allocate(count, sizeof *tokens->input);
    for (size_t i = 0; i < count; i++)
        tokens->input[i] = random_bell(&seed);
    round_to(tokens->dtype, tokens->input, count);
}

static int32_t draw_unused(const int32_t *ids, uint32_t used, uint32_t experts, bool skewed, uint64_t *state)
{
    for (;;) {
        uint32_t id = random_below(state, experts);
        if (skewed && random_below(state, id + 1) != 0)
            continue;
        uint32_t pair = 0;
        while (pair < used && ids[pair] != (int32_t)id)
            pair++;
        if (pair == used)
            return (int32_t)id;
    }
}

static void climb_ladder(batch *tokens, uint64_t *state)
{
    uint32_t expert = 0;
    uint32_t taken = 0;
    for (uint32_t token = 0; token < tokens->tokens; token++) {
        uint32_t other = random_below(state, token + 1); /* shuffled as it grows */
        tokens->ids[token] = tokens->ids[other];
        tokens->ids[other] = (int32_t)(expert % tokens->num_experts);
        if (++taken == expert / 3 * 8 + expert % 3 + 7) {
            expert++;
            taken = 0;
        }
    }
}

static void skip_pairs(batch *tokens, bool all, uint64_t *state)
{
    const int32_t outside[] = {-1, (int32_t)tokens->num_experts, INT32_MIN, INT32_MAX, 0x10000};
    for (size_t pair = 0; pair < (size_t)tokens->tokens * tokens->top_k; pair++) {
        if (all || pair / tokens->top_k % 5 == 2 || random_below(state, 3) == 0) {
            tokens->ids[pair] = outside[random_below(state, MOE_COUNT_OF(outside))];
            tokens->weights[pair] = NAN;
        }
    }
}

static void draw_ids(batch *tokens, routing kind, uint64_t *state)
{
    uint32_t top_k = tokens->top_k;
    tokens->ids = allocate((size_t)tokens->tokens * top_k, sizeof *tokens->ids);
    tokens->weights = allocate((size_t)tokens->tokens * top_k, sizeof *tokens->weights);
    for (size_t token = 0; token < tokens->tokens; token++) {
        int32_t *ids = tokens->ids + token * top_k;
        for (uint32_t pair = 0; pair < top_k; pair++) {
            if (kind == ROUTING_LAST_EXPERTS)
                ids[pair] = (int32_t)(tokens->num_experts - 1 - (token + pair) % top_k);
            else if (kind == ROUTING_REPEATED && pair > 0)
                ids[pair] = ids[0];
            else
                ids[pair] = draw_unused(ids, pair, tokens->num_experts, kind == ROUTING_SKEWED, state);
            tokens->weights[token * top_k + pair] = (0.5F + random_unit(state)) / (float)top_k;
        }
    }
    if (kind == ROUTING_LADDER)
        climb_ladder(tokens, state);
    if (kind == ROUTING_SOME_SKIPPED || kind == ROUTING_ALL_SKIPPED)
        skip_pairs(tokens, kind == ROUTING_ALL_SKIPPED, state);
}

static float draw_logit(routing kind, uint64_t *state)
{
    switch (kind) {
    case ROUTING_TIED_LOGITS:
        return (float)random_below(state, 3) - 0.5F;
    case ROUTING_NEGATIVE_LOGITS:
        return random_bell(state) - 12;
    case ROUTING_EXTREME_LOGITS:
        return random_below(state, 4) == 0 ? -INFINITY : random_bell(state) + 200;
    default:
        return random_bell(state);
    }
}

static void draw_token_ids(batch *tokens, uint64_t *state)
{
    tokens->token_ids = allocate(tokens->tokens, sizeof *tokens->token_ids);
    for (uint32_t token = 0; token < tokens->tokens; token++)
        tokens->token_ids[token] = (int32_t)random_below(state, tokens->vocab_size);
}

void batch_draw_routing(batch *tokens, routing kind, uint64_t seed)
{
    uint64_t state = ~seed;
    if (tokens->vocab_size && kind >= ROUTING_LOGITS)
        draw_token_ids(tokens, &state);
    if (kind < ROUTING_LOGITS) {
        draw_ids(tokens, kind, &state);
    } else if (kind != ROUTING_HIDDEN_STATES) {
        size_t count = (size_t)tokens->tokens * tokens->num_experts;
        tokens->logits = allocate(count, sizeof *tokens->logits);
        for (size_t i = 0; i < count; i++)
            tokens->logits[i] = draw_logit(kind, &state);
    }
}

batch batch_window(const batch *whole, uint32_t first, uint32_t count)
{
    batch window = *whole;
    window.tokens = count;
    if (window.input)
        window.input += (size_t)first * whole->hidden_size;
    if (window.ids) {
        window.ids += (size_t)first * whole->top_k;
        window.weights += (size_t)first * whole->top_k;
    }
    if (window.logits)
        window.logits += (size_t)first * whole->num_experts;
    if (window.token_ids)
        window.token_ids += first;
    if (window.sums)
        window.sums += (size_t)first * whole->sum_size;
    return window;
}

void batch_free(batch *tokens)
{
    free(tokens->input);
    free(tokens->ids);
    free(tokens->weights);
    free(tokens->logits);
    free(tokens->token_ids);
    *tokens = (batch){0};
}
