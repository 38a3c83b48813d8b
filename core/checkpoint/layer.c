#include "checkpoint/layer.h"

#include "checkpoint/matcher.h"

#include <stdlib.h>
#include <string.h>

/* ---- Schemes. A producer writes its rules against the published names or against those in memory. ---- */

typedef struct resolver {
    const moe_model *model;
    moe_place places[2];
} resolver;

static char *next_alias(moe_aliases *aliases)
{
    return aliases->names[aliases->count++];
}

static void drop_repeat(moe_aliases *aliases)
{
    for (uint32_t i = 0; i + 1 < aliases->count; i++) {
        if (strcmp(aliases->names[i], aliases->names[aliases->count - 1]) == 0) {
            aliases->count--;
            return;
        }
    }
}

static void name_expert(const resolver *resolve, moe_role role, uint32_t expert, moe_aliases *aliases)
{
    const moe_naming_kind published = resolve->model->family.naming;
    const bool has_stacks = moe_naming_has_stacks(published);
    const bool match_stacks = resolve->model->quantization.rules.match_stacks;
    for (int i = 0; i < 2; i++) {
        const moe_place *place = &resolve->places[i];
        moe_name_expert(place, i == 0 && !has_stacks ? published : MOE_NAMING_USUAL, role, expert, next_alias(aliases));
        drop_repeat(aliases);
        if (has_stacks || match_stacks) {
            const moe_naming_kind stacked = i == 0 && has_stacks ? published : MOE_NAMING_STACKED;
            moe_name_expert(place, stacked, role, expert, next_alias(aliases));
            drop_repeat(aliases);
        }
        if (match_stacks) {
            moe_name_module(place, "experts", next_alias(aliases));
            drop_repeat(aliases);
        }
    }
}

static void name_single(const resolver *resolve, moe_role role, moe_aliases *aliases)
{
    for (int i = 0; i < 2; i++) {
        moe_name_single(&resolve->places[i], role, next_alias(aliases));
        drop_repeat(aliases);
    }
}

static void name_matrix(const void *resolve, moe_role role, uint32_t expert, moe_aliases *aliases)
{
    if (role <= MOE_ROLE_DOWN)
        name_expert(resolve, role, expert, aliases);
    else
        name_single(resolve, role, aliases);
}

static void resolve_schemes(moe_matcher *matcher, moe_model_layer *layer, const moe_fault *fault)
{
    const moe_architecture *architecture = &layer->architecture;
    const moe_role first = moe_first_projection(architecture);
    for (uint32_t expert = 0; expert < architecture->config.num_experts && !fault->status; expert++)
        for (moe_role role = first; role <= MOE_ROLE_DOWN; role++)
            layer->schemes[moe_matrix_index(role, expert)] =
                expert < moe_first_fixed(architecture) ? moe_matcher_find(matcher, role, expert)
                                                       : moe_matcher_find(matcher, MOE_ROLE_SHARED_GATE + role, 0);
    if (architecture->shared.intermediate_size)
        for (moe_role role = MOE_ROLE_SHARED_GATE + first; role <= MOE_ROLE_SHARED_DOWN; role++)
            layer->schemes[role] = moe_matcher_find(matcher, role, 0);
    if (architecture->shared.flags & MOE_SHARED_GATED && !architecture->halves_shared)
        layer->schemes[MOE_ROLE_SHARED_WEIGHT] = moe_matcher_find(matcher, MOE_ROLE_SHARED_WEIGHT, 0);
    layer->schemes[MOE_ROLE_ROUTER] = moe_matcher_find(matcher, MOE_ROLE_ROUTER, 0);
    if (architecture->latent.size)
        for (moe_role role = MOE_ROLE_LATENT_IN; role <= MOE_ROLE_LATENT_OUT; role++)
            layer->schemes[role] = moe_matcher_find(matcher, role, 0);
}

/* ---- Formats ---- */

static moe_format format_of(const moe_model_layer *layer, size_t index, moe_dtype dtype, moe_fault *fault)
{
    if (layer->matrices)
        return layer->matrices[index].format;
    /* Routers are nearly always left unquantized without being listed. Only their tensors can say otherwise. */
    const moe_scheme *scheme = index == MOE_ROLE_ROUTER ? NULL : layer->schemes[index];
    if (scheme && scheme->refusal)
        moe_fault_set(fault, MOE_ERROR_UNSUPPORTED, "%s", scheme->refusal);
    return scheme ? scheme->format : (moe_format){.element = dtype};
}

/* `gate` is the first of three indices. An expert without a gate has its up format there. */
static moe_expert_format expert_format(const moe_model_layer *layer, size_t gate, moe_dtype dtype, moe_fault *fault)
{
    return (moe_expert_format){format_of(layer, gate + moe_first_projection(&layer->architecture), dtype, fault),
                               format_of(layer, gate + MOE_ROLE_UP, dtype, fault),
                               format_of(layer, gate + MOE_ROLE_DOWN, dtype, fault)};
}

static bool experts_are_alike(const moe_model_layer *layer, moe_dtype dtype, moe_fault *fault)
{
    const moe_expert_format first = expert_format(layer, moe_matrix_index(MOE_ROLE_GATE, 0), dtype, fault);
    for (uint32_t expert = 1; expert < layer->architecture.config.num_experts; expert++) {
        const moe_expert_format other = expert_format(layer, moe_matrix_index(MOE_ROLE_GATE, expert), dtype, fault);
        if (memcmp(&first, &other, sizeof first) != 0)
            return false;
    }
    return true;
}

void moe_model_layer_finish(moe_model_layer *layer, moe_dtype dtype, moe_fault *fault)
{
    moe_architecture *parts = &layer->architecture;
    moe_layer_config *config = &parts->config;
    config->dtype = dtype;
    config->num_formats = experts_are_alike(layer, dtype, fault) ? 1 : config->num_experts;
    config->formats = layer->formats = moe_allocated(fault, calloc(config->num_formats, sizeof *layer->formats));
    for (uint32_t expert = 0; layer->formats && expert < config->num_formats; expert++)
        layer->formats[expert] = expert_format(layer, moe_matrix_index(MOE_ROLE_GATE, expert), dtype, fault);

    parts->router.format = format_of(layer, MOE_ROLE_ROUTER, dtype, fault);
    parts->shared.format = expert_format(layer, MOE_ROLE_SHARED_GATE, dtype, fault);
    parts->latent.in = format_of(layer, MOE_ROLE_LATENT_IN, dtype, fault);
    parts->latent.out = format_of(layer, MOE_ROLE_LATENT_OUT, dtype, fault);
    config->router = &parts->router;
    config->shared = parts->shared.intermediate_size ? &parts->shared : NULL;
    config->latent = parts->latent.size ? &parts->latent : NULL;
}

moe_model_layer *moe_model_layer_describe(const moe_model *model, uint32_t index, moe_fault *fault)
{
    moe_model_layer *layer = moe_allocated(fault, calloc(1, sizeof *layer));
    if (!layer)
        return NULL;
    const moe_family *family = &model->family;
    layer->index = index;
    moe_fields fields = model->fields;
    fields.config.fault = fields.root.fault = fault;
    moe_read_architecture(family, &fields, index, &layer->architecture);
    layer->schemes = moe_allocated(fault, calloc(moe_num_matrices(&layer->architecture), sizeof(const moe_scheme *)));

    const resolver resolve = {model, {moe_usual_place(family, index, 0), moe_usual_place(family, index, 1)}};
    moe_matcher *matcher =
        moe_matcher_open(&model->quantization.rules, index, name_matrix, &resolve, model->quantization.file, fault);
    if (matcher && layer->schemes) {
        resolve_schemes(matcher, layer, fault);
        moe_model_layer_finish(layer, model->dtype, fault);
    }
    if (matcher)
        moe_matcher_close(matcher);
    if (!fault->status)
        return layer;
    moe_model_layer_free(layer);
    return NULL;
}

void moe_model_layer_free(moe_model_layer *layer)
{
    if (!layer)
        return;
    free(layer->formats);
    free(layer->schemes);
    free(layer->matrices);
    free(layer->files);
    free(layer->choice_bias);
    free(layer);
}
