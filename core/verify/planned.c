#include "planned.h"

#include "call.h"
#include "compare.h"
#include "single.h"

#include <stdlib.h>
#include <string.h>

static const float norm_epsilon = 1e-6F;

/* 10,000 times the median magnitude of the other channels. */
static const float outlier_size = 6900;

moe_layer_config config_of(const test_case *entry, moe_expert_format *formats)
{
    for (uint32_t expert = 0; expert < entry->experts; expert++)
        formats[expert] = expert % 2 && entry->odd_format.up.element ? entry->odd_format : entry->format;
    return MOE_INIT(moe_layer_config, .flags = entry->layer_flags, .dtype = entry->dtype, .hidden_size = entry->hidden,
                    .intermediate_size = entry->intermediate, .num_experts = entry->experts, .top_k = entry->top_k,
                    .tp_size = entry->tp, .num_ids = entry->num_ids, .activation = entry->activation,
                    .formats = formats, .num_formats = entry->odd_format.up.element ? entry->experts : 1,
                    .router = entry->router.struct_size ? &entry->router : NULL,
                    .shared = entry->shared.struct_size ? &entry->shared : NULL,
                    .latent = entry->latent.struct_size ? &entry->latent : NULL,
                    .input_norm_epsilon = entry->layer_flags & MOE_LAYER_NORMALIZE_INPUT ? norm_epsilon : 0,
                    .sum_norm_epsilon = entry->layer_flags & MOE_LAYER_NORMALIZE_SUM ? norm_epsilon : 0,
                    .num_identity_experts = entry->identity_experts);
}

const char *refusal_of(const moe_plan *plan, uint32_t part, const char *backend)
{
    const moe_verdict *verdict = NULL;
    for (uint32_t i = 0; (verdict = moe_plan_verdict(plan, part, i)); i++) {
        if (strcmp(verdict->backend, backend) == 0)
            return verdict->refusal;
    }
    return NULL;
}

moe_status planned_skip(const planned_case *self, const char *reason, moe_error *error)
{
    self->result->outcome = OUTCOME_SKIPPED;
    return report(error, MOE_ERROR_UNSUPPORTED, "%s", reason);
}

/* A case counts only if the backend takes all that the case is about, and in the way that it is about. */
static moe_status check_plan(const planned_case *self, const moe_plan *plan, const char *backend, moe_error *error)
{
    const moe_part *part = NULL;
    for (uint32_t i = 0; (part = moe_plan_part(plan, i)); i++) {
        bool is_route_op =
            part->kind == MOE_PART_ROUTER || part->kind == MOE_PART_SUM_NORM || part->kind == MOE_PART_IDENTITY_EXPERTS;
        bool any_will_do = is_route_op != ((self->entry->flags & CASE_OWN_ROUTER) != 0);
        if (part->backend && (any_will_do || strcmp(part->backend, backend) == 0))
            continue;
        const char *refusal = refusal_of(plan, i, backend);
        if (!refusal)
            return report(error, MOE_ERROR_DEVICE, "%s did not refuse part %u, yet was not given it", backend, i);
        return planned_skip(self, refusal, error);
    }
    bool fused = moe_plan_get_info(plan)->shared_expert_fused;
    bool should_fuse = self->entry->flags & CASE_FUSED;
    if (fused && !should_fuse)
        return report(error, MOE_ERROR_DEVICE, "the shared expert was fused, and must not be");
    return should_fuse && !fused ? planned_skip(self, "the shared expert is not fused", error) : MOE_OK;
}

/* Naming a backend binds the routed experts to it. One that only routes gets the router by its priority instead. */
static moe_status plan_layer(const planned_case *self, const moe_layer_config *config, const char *backend,
                             moe_plan **plan, moe_error *error)
{
    MOE_TRY(moe_plan_create(self->device, config, backend, plan, error));
    if (!(self->entry->flags & CASE_OWN_ROUTER) || !refusal_of(*plan, 0, backend))
        return MOE_OK;
    moe_plan *unbound = NULL;
    MOE_TRY(moe_plan_create(self->device, config, NULL, &unbound, error));
    const moe_part *router = moe_plan_part(unbound, 1);
    bool routes = !moe_plan_get_info(unbound)->refusal && strcmp(router->backend, backend) == 0;
    moe_plan_free(routes ? *plan : unbound);
    *plan = routes ? unbound : *plan;
    return MOE_OK;
}

moe_status planned_open(planned_case *self, const char *backend, moe_error *error)
{
    const test_case *entry = self->entry;
    self->formats = allocate(entry->experts, sizeof *self->formats);
    self->config = config_of(entry, self->formats);
    self->num_ranks = entry->tp * entry->ep;
    while (self->num_runs < CASE_MAX_RUNS && entry->tokens[self->num_runs])
        self->num_runs++;
    for (uint32_t rank = 0; rank < self->num_ranks; rank++) {
        moe_layer_config config = rank_config(&self->config, entry->tp, entry->ep, rank);
        MOE_TRY(is_single_op(entry) ? single_plan(entry, self->device, backend, &self->plans[rank], error)
                                    : plan_layer(self, &config, backend, &self->plans[rank], error));
        MOE_TRY(check_plan(self, self->plans[rank], backend, error));
        self->quantizing |= quantizing_parts(self->plans[rank]);
    }
    /* Every rounding of the fused op is specified. */
    self->result->tolerance = entry->fused.struct_size ? 0 : tolerance_for(&self->config, self->quantizing);
    return MOE_OK;
}

void planned_close(planned_case *self)
{
    for (uint32_t rank = 0; rank < self->num_ranks; rank++)
        moe_plan_free(self->plans[rank]);
    free(self->formats);
}

/* Groups differ eightfold in size, so that a scale from the wrong place shows. */
static void vary_groups(batch *tokens, uint64_t state)
{
    for (size_t token = 0; token < tokens->tokens; token++) {
        float size = 1;
        for (uint32_t col = 0; col < tokens->hidden_size; col++) {
            if (col % MOE_FP8_CODE_GROUP == 0)
                size = ldexpf(2, -(int)random_below(&state, 4));
            tokens->input[token * tokens->hidden_size + col] *= size;
        }
    }
}

/* The last of the vocabulary comes first, so that a run of one token has an output. */
static void add_edge_token_ids(batch *tokens)
{
    const int32_t edges[] = {(int32_t)tokens->vocab_size - 1, 0, (int32_t)tokens->vocab_size, -1, INT32_MAX, INT32_MIN};
    for (size_t i = 0; i < MOE_COUNT_OF(edges) && 3 * i < tokens->tokens; i++)
        tokens->token_ids[3 * i] = edges[i];
}

batch planned_draw(const planned_case *self, uint32_t count)
{
    const test_case *entry = self->entry;
    batch tokens = batch_for(&self->config, count);
    tokens.scale_layout = entry->scale_layout;
    tokens.in_place = entry->flags & CASE_IN_PLACE;
    if (is_single_op(entry)) {
        single_draw_input(entry, &tokens);
        return tokens;
    }
    batch_draw_input(&tokens, entry->weights.seed);
    batch_draw_routing(&tokens, entry->routing, entry->weights.seed);
    if (tokens.token_ids)
        add_edge_token_ids(&tokens);
    if (tokens.fp8_scales)
        vary_groups(&tokens, entry->weights.seed);
    size_t values = (size_t)count * tokens.hidden_size;
    for (size_t i = 0; entry->input_gain != 0 && i < values; i++)
        tokens.input[i] *= entry->input_gain;
    for (size_t i = 0; entry->weights.flags & SYNTHETIC_OUTLIERS && i < values; i++) {
        if (is_outlier_channel((uint32_t)(i % tokens.hidden_size)))
            tokens.input[i] = copysignf(outlier_size, tokens.input[i]) + 100 * tokens.input[i];
    }
    round_to(tokens.dtype, tokens.input, values);
    return tokens;
}

moe_status planned_expect(const planned_case *self, const moe_weights *weights, const batch *tokens, float *output,
                          moe_error *error)
{
    if (is_single_op(self->entry))
        return single_reference_output(self->entry, self->cpu, self->quantizing, weights, tokens, output, error);
    return reference_output(self->cpu, &self->config, self->quantizing, weights, tokens, NULL, output, error);
}
