/* The example plugin with the bug that $MUTATION names. Each is a slip that a kernel's author could make. */
#define moe_plugin_v1 example_plugin
#include "examples/plugin/example.c" /* NOLINT(bugprone-suspicious-include) */
#undef moe_plugin_v1

#include "base/numeric.h"

#include <stdlib.h>

static const char *mutation = "";

static int is(const char *name)
{
    return strcmp(mutation, name) == 0;
}

static size_t input_row(size_t token, size_t tokens)
{
    if (is("input-mod-16"))
        return token % 16;
    if (is("input-mod-256"))
        return token % 256;
    if (is("input-mod-1024"))
        return token % 1024;
    return is("last-input-repeats") && tokens > 32 && token == tokens - 1 ? token - 1 : token;
}

/* UINT32_MAX skips the pair. */
static uint32_t expert_of(const moe_experts_config *c, const moe_op_args *args, size_t token, size_t k)
{
    const int32_t *ids = args->expert_ids + (is("ids-mod-32") ? token % 32 : token) * c->top_k;
    const uint32_t id = (uint32_t)ids[k];
    for (size_t earlier = 0; is("repeats-count-once") && earlier < k; earlier++) {
        if (ids[earlier] == ids[k])
            return UINT32_MAX;
    }
    if ((is("two-pairs") && k >= 2) || (is("eight-pairs") && k >= 8) ||
        (is("two-pairs-in-prefill") && k >= 2 && args->num_tokens > 64))
        return UINT32_MAX;
    if (id >= c->num_ids)
        return is("clamps-large-ids") && ids[k] > 0      ? c->num_ids - 1
               : is("clamps-negative-ids") && ids[k] < 0 ? 0
                                                         : UINT32_MAX;
    return is("expert-mod-8") ? id % 8 : is("expert-mod-256") ? id % 256 : id;
}

static void run_token(const bank *b, const moe_op_args *args, size_t token, uint32_t *rows)
{
    const moe_experts_config *c = b->config;
    const size_t hidden = c->hidden_size;
    float *y = (float *)args->output + token * hidden;
    for (size_t k = 0; k < c->top_k; k++) {
        const uint32_t expert = expert_of(c, args, token, k);
        if (expert == UINT32_MAX || (is("128-rows-an-expert") && rows[expert]++ >= 128))
            continue;
        const size_t pair = (is("weights-mod-8") ? token % 8 : token) * c->top_k + (is("first-weight") ? 0 : k);
        add_expert(b, expert, args->expert_weights[pair],
                   (const float *)args->input + input_row(token, args->num_tokens) * hidden, y, args->workspace);
    }
    for (size_t i = 0; is("rounds-to-bf16") && i < hidden; i++)
        y[i] = moe_bf16_decode(moe_bf16_encode(y[i]));
    for (size_t i = hidden / 128 * 128; is("whole-tiles-only") && i < hidden; i++)
        y[i] = 0;
    for (size_t i = 0; is("one-row-off") && token == 200 && i < hidden; i++)
        y[i] *= 1.1F;
}

static moe_status run_mutated(const void *op, const moe_op_args *args, moe_error *error)
{
    if (is(""))
        return run(op, args, error);
    if (is("believes-a-tag") &&
        memcmp(args->workspace, &(uint64_t){UINT64_C(0x7fe5ff97ffd37fa9)}, sizeof(uint64_t)) == 0)
        return MOE_OK;
    const bank *b = op;
    uint32_t rows[MOE_MAX_EXPERTS] = {0};
    if (!is("does-not-clear"))
        memset(args->output, 0, sizeof(float) * b->config->hidden_size * args->num_tokens);
    for (size_t token = 0; token < args->num_tokens; token++)
        run_token(b, args, token, rows);
    return MOE_OK;
}

static void measure_mutated(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    measure(config, num_tokens, sizes);
    if (is("says-it-runs-in-place"))
        sizes->flags = MOE_SIZES_IN_PLACE;
}

/* $NARROW makes it a backend for one format and round sizes. */
static const char *probe_narrowly(const moe_op_config *config, moe_error *reason)
{
    const moe_experts_config *c = config->experts;
    if (c && getenv("NARROW") &&
        (c->format.up.element != MOE_F16 || c->hidden_size % 256 || c->intermediate_size % 256))
        return "it takes f16 weights in tiles of 256 x 256";
    return probe(config, reason);
}

MOE_API const moe_plugin *moe_plugin_v1(const moe_host *table);

const moe_plugin *moe_plugin_v1(const moe_host *table)
{
    static moe_plugin plugin;
    const char *named = getenv("MUTATION");
    mutation = named ? named : "";
    plugin = *example_plugin(table);
    plugin.name = "mutant";
    plugin.probe = probe_narrowly;
    plugin.measure = measure_mutated;
    plugin.run = run_mutated;
    if (is("says-it-is-mutable"))
        plugin.implements |= MOE_NEEDS_MUTABLE;
    return &plugin;
}
