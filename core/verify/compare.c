#include "compare.h"

#include "call.h"

#include <math.h>
#include <stdlib.h>

/* The experts that a batch uses, renumbered from 0. */
typedef struct excerpt {
    const moe_weights *whole;
    uint32_t *original; /* by new number */
    moe_expert_format *formats;
    int32_t *ids;
} excerpt;

static moe_status get_from_excerpt(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    const excerpt *part = context;
    uint32_t original = role <= MOE_ROLE_DOWN ? part->original[expert] : expert;
    return part->whole->get(part->whole->context, role, original, matrix, error);
}

/* Changes the config and the batch to match. */
static void take_excerpt(excerpt *part, moe_layer_config *config, batch *tokens)
{
    size_t pairs = (size_t)tokens->tokens * tokens->top_k;
    size_t most = MOE_MAX(config->num_experts, config->top_k);
    part->original = allocate(most, sizeof *part->original);
    part->formats = allocate(most, sizeof *part->formats);
    part->ids = allocate(pairs, sizeof *part->ids);
    uint32_t used = 0;
    for (size_t pair = 0; pair < pairs; pair++) {
        uint32_t id = (uint32_t)tokens->ids[pair];
        uint32_t number = 0;
        while (number < used && part->original[number] != id)
            number++;
        if (number == used && id < config->num_experts)
            part->original[used++] = id;
        part->ids[pair] = id < config->num_experts ? (int32_t)number : -1;
    }
    used = MOE_MAX(used, config->top_k); /* a config needs that many; the rest repeat expert 0 */
    for (uint32_t number = 0; number < used; number++)
        part->formats[number] = config->formats[part->original[number] % config->num_formats];
    config->num_experts = config->num_formats = tokens->num_experts = used;
    config->formats = part->formats;
    config->router = NULL;
    tokens->ids = part->ids;
}

uint32_t quantizing_parts(const moe_plan *plan)
{
    uint32_t parts = 0;
    const moe_part *part = NULL;
    for (uint32_t i = 0; (part = moe_plan_part(plan, i)); i++)
        parts |= part->quantizes_inputs << part->kind;
    if (parts & 1U << MOE_PART_EXPERTS && moe_plan_get_info(plan)->shared_expert_fused)
        parts |= 1U << MOE_PART_SHARED;
    return parts;
}

/* A layer in which only some parts still declare their inputs, since the flag that quantizes them binds all. */
typedef struct declarations {
    moe_weights whole;
    uint32_t quantizing;
    moe_expert_format *formats;
    moe_shared_expert shared;
    moe_latent latent;
} declarations;

static void redeclare(const declarations *self, moe_role role, moe_format *format)
{
    moe_part_kind part = role <= MOE_ROLE_DOWN ? MOE_PART_EXPERTS : MOE_PART_SHARED;
    if (role == MOE_ROLE_LATENT_IN || role == MOE_ROLE_LATENT_OUT)
        part = role == MOE_ROLE_LATENT_IN ? MOE_PART_LATENT_IN : MOE_PART_LATENT_OUT;
    if (role == MOE_ROLE_ROUTER || self->quantizing >> part & 1)
        return;
    format->flags &= ~(uint32_t)MOE_FORMAT_STATIC_INPUT;
    format->input_element = format->input_scale_type = MOE_DTYPE_NONE;
    format->input_block_rows = format->input_block_cols = 0;
}

static void redeclare_expert(const declarations *self, moe_role role, moe_expert_format *format)
{
    redeclare(self, role, &format->gate);
    redeclare(self, role, &format->up);
    redeclare(self, role, &format->down);
}

static moe_status get_redeclared(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    const declarations *self = context;
    MOE_TRY(self->whole.get(self->whole.context, role, expert, matrix, error));
    redeclare(self, role, &matrix->format);
    return MOE_OK;
}

/* Changes the config and the weights to match. */
static void keep_declarations(declarations *self, moe_layer_config *config, moe_weights *weights)
{
    self->whole = *weights;
    *weights = MOE_INIT(moe_weights, .context = self, .get = get_redeclared);
    self->formats = allocate(config->num_formats, sizeof *self->formats);
    config->formats = memcpy(self->formats, config->formats, config->num_formats * sizeof *self->formats);
    for (uint32_t i = 0; i < config->num_formats; i++)
        redeclare_expert(self, MOE_ROLE_UP, &self->formats[i]);
    if (config->shared) {
        config->shared = memcpy(&self->shared, config->shared, sizeof self->shared);
        redeclare_expert(self, MOE_ROLE_SHARED_UP, &self->shared.format);
    }
    if (config->latent) {
        config->latent = memcpy(&self->latent, config->latent, sizeof self->latent);
        redeclare(self, MOE_ROLE_LATENT_IN, &self->latent.in);
        redeclare(self, MOE_ROLE_LATENT_OUT, &self->latent.out);
    }
    config->flags = (config->flags & ~(uint32_t)MOE_LAYER_KEEP_INPUTS) | MOE_LAYER_QUANTIZE_INPUTS;
}

static moe_status add_ranks(moe_device *cpu, const moe_layer_config *config, uint32_t tp, const moe_weights *weights,
                            const batch *tokens, const moe_prepare_options *options, float *output, moe_error *error)
{
    size_t count = (size_t)tokens->tokens * tokens->hidden_size;
    float *share = allocate(count, sizeof *share);
    moe_status status = MOE_OK;
    batch summed = *tokens;
    summed.sums = needs_sums(config, tp) ? allocate((size_t)tokens->tokens * tokens->sum_size, sizeof(float)) : NULL;
    memset(output, 0, count * sizeof *output);
    for (uint32_t turn = summed.sums ? 0 : tp; turn < 2 * tp && status == MOE_OK; turn++) {
        moe_layer_config shard = rank_config(config, tp, 1, turn % tp);
        moe_layer *layer = NULL;
        status = prepare_on(cpu, &shard, "reference", weights, options, &layer, error);
        if (status == MOE_OK)
            status = turn < tp ? call_add_sums(cpu, layer, &summed, error)
                               : call_once(cpu, layer, &summed, POISON_NAN, share, error);
        moe_layer_free(layer);
        for (size_t i = 0; i < count; i++)
            output[i] += share[i];
    }
    free(summed.sums);
    free(share);
    return status;
}

moe_status reference_output(moe_device *cpu, const moe_layer_config *config, uint32_t quantizing,
                            const moe_weights *weights, const batch *tokens, const moe_prepare_options *options,
                            float *output, moe_error *error)
{
    moe_layer_config exact = *config;
    batch exact_tokens = *tokens;
    /* How a latent or normalized vector is rounded decides which codes it becomes. */
    if (!quantizing || !(config->latent || config->flags & (MOE_LAYER_NORMALIZE_INPUT | MOE_LAYER_NORMALIZE_SUM)))
        exact.dtype = exact_tokens.dtype = MOE_F32;
    exact.max_tokens = exact.num_ids = 0;
    exact.flags &= ~(uint32_t)MOE_LAYER_MUTABLE;
    exact_tokens.in_place = false;
    exact_tokens.scale_layout = MOE_SCALES_BY_ROW; /* so that the others are held to something other than themselves */
    excerpt part = {.whole = weights};
    declarations declared = {.quantizing = quantizing};
    moe_weights source = *weights;
    if (tokens->ids && !config->num_identity_experts) {
        take_excerpt(&part, &exact, &exact_tokens);
        source = MOE_INIT(moe_weights, .context = &part, .get = get_from_excerpt);
    }
    if (quantizing)
        keep_declarations(&declared, &exact, &source);
    else if (!(exact.flags & MOE_LAYER_INPUT_CODES)) /* which a shared expert reads only if it is fused */
        exact.flags |= MOE_LAYER_KEEP_SHARED_APART;  /* so that fusion is held to something other than itself */

    uint32_t tp = quantizing ? MOE_MAX(config->tp_size, 1) : 1;
    moe_status status = add_ranks(cpu, &exact, tp, &source, &exact_tokens, options, output, error);
    free(declared.formats);
    free(part.original);
    free(part.formats);
    free(part.ids);
    return status;
}

double tolerance_for(const moe_layer_config *config, uint32_t quantizing)
{
    bool quantized = config->shared && moe_has_quantized_weights(&config->shared->format);
    for (uint32_t i = 0; i < config->num_formats; i++)
        quantized |= moe_has_quantized_weights(&config->formats[i]);
    if (config->latent)
        quantized |= config->latent->in.scale_type || config->latent->out.scale_type;
    return moe_tolerance(config->dtype, quantized, quantizing || config->flags & MOE_LAYER_ALLOW_INT8_INPUTS);
}

moe_status judge_output(const float *actual, const float *expected, const batch *tokens, double tolerance,
                        double *largest, moe_error *error)
{
    moe_distance found = moe_measure_distance(actual, expected, tokens->tokens, batch_output_size(tokens));
    if (!(found.error <= *largest))
        *largest = found.error;
    return moe_judge_distance(found, tolerance, error);
}

moe_status judge_bits(const float *one, const float *other, const batch *tokens, const char *when, moe_error *error)
{
    size_t cols = batch_output_size(tokens);
    for (uint32_t token = 0; token < tokens->tokens; token++) {
        if (memcmp(one + token * cols, other + token * cols, cols * sizeof *one) != 0)
            return report(error, MOE_ERROR_DEVICE, "row %u has other bits %s", token, when);
    }
    return MOE_OK;
}
