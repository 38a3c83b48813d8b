#include "layer.h"

#include "moe/cache.h"
#include "pages.h"
#include "runtime.h"

#include <inttypes.h>

/* What a layer is prepared from. */
typedef struct source {
    const expert_recipe *recipe;
    moe_expert_format format;
    moe_layer_config config;
} source;

/* Where layers are prepared. It is zeros without a GPU. */
typedef struct pool {
    moe_cache *cache;
    bool keeps_experts;
} pool;

bool layer_folds_scales(const expert_recipe *recipe)
{
    const projection *down = &recipe->projections[MOE_ROLE_DOWN];
    return down->scales && !down->bias;
}

static moe_format format_of(const expert_recipe *recipe, moe_role role)
{
    const projection *p = &recipe->projections[role];
    const bool is_scaled = p->scales && !(role == MOE_ROLE_DOWN && layer_folds_scales(recipe));
    return (moe_format){.element = p->weights ? runtime_element(p->weights->type) : MOE_DTYPE_NONE,
                        .flags = is_scaled ? MOE_FORMAT_GLOBAL_SCALE : 0};
}

static void describe(source *s, const expert_recipe *recipe)
{
    const projection *p = recipe->projections;
    const ggml_tensor *down = p[MOE_ROLE_DOWN].weights;
    const bool has_bias = p[MOE_ROLE_GATE].bias || p[MOE_ROLE_UP].bias || p[MOE_ROLE_DOWN].bias;
    /* For f16 weights the flag would allow bf16 inputs, which are coarser than the f16 that ggml takes. */
    const bool keeps_inputs =
        recipe->keeps_inputs || down->type == GGML_TYPE_F16 || p[MOE_ROLE_UP].weights->type == GGML_TYPE_F16;
    s->recipe = recipe;
    s->format = (moe_expert_format){format_of(recipe, MOE_ROLE_GATE), format_of(recipe, MOE_ROLE_UP),
                                    format_of(recipe, MOE_ROLE_DOWN)};
    s->config = MOE_INIT(
        moe_layer_config, .flags = (has_bias ? MOE_LAYER_BIAS : 0) | (keeps_inputs ? 0 : MOE_LAYER_ALLOW_INT8_INPUTS),
        .dtype = MOE_F32, .hidden_size = (uint32_t)down->ne[1], .intermediate_size = (uint32_t)down->ne[0],
        .num_experts = (uint32_t)down->ne[2], .top_k = recipe->top_k, .activation = recipe->activation,
        .num_formats = 1, .formats = &s->format);
}

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    (void)error;
    static const float zero = 0;
    const source *s = context;
    const projection *p = &s->recipe->projections[role];
    const ggml_tensor *t = p->weights;
    matrix->name = t->name;
    matrix->rows = role == MOE_ROLE_DOWN ? s->config.hidden_size : s->config.intermediate_size;
    matrix->cols = (uint32_t)t->ne[0];
    matrix->format = format_of(s->recipe, role);
    matrix->codes = (moe_array){.data = (const char *)t->data + expert * t->nb[2] + (size_t)p->first_row * t->nb[1],
                                .row_stride_bytes = (int64_t)t->nb[1],
                                .col_stride_bytes = (int64_t)t->nb[0],
                                .type = matrix->format.element};
    if (matrix->format.flags & MOE_FORMAT_GLOBAL_SCALE)
        matrix->global_scale = ((const float *)p->scales->data)[expert];
    if (p->bias)
        matrix->bias = (moe_array){.data = (const float *)p->bias->data + expert * p->bias->ne[0] + p->first_row,
                                   .row_stride_bytes = sizeof(float),
                                   .type = MOE_F32};
    else if (s->config.flags & MOE_LAYER_BIAS)
        matrix->bias = (moe_array){.data = &zero, .type = MOE_F32};
    return MOE_OK;
}

static void free_layer(repacked *self)
{
    moe_layer_free(((layer *)self)->on_cpu);
    moe_layer_free(((layer *)self)->on_gpu);
    free(self);
}

/* True if llama.cpp had locked the stored bytes in memory. */
static bool unlock(const expert_recipe *recipe)
{
    const bool was_locked = pages_are_locked(recipe->projections[MOE_ROLE_DOWN].weights);
    for (int role = 0; role < NUM_PROJECTIONS && was_locked; role++) {
        if (recipe->projections[role].weights)
            pages_unlock(recipe->projections[role].weights);
    }
    return was_locked;
}

static moe_status plan_for_gpu(const expert_recipe *recipe, moe_plan **plan, moe_error *error)
{
    source s;
    describe(&s, recipe);
    s.config.dtype = GPU_DTYPE;
    s.config.flags &= ~(uint32_t)MOE_LAYER_ALLOW_INT8_INPUTS;
    return runtime_plan(runtime_get()->gpu, &s.config, plan, error);
}

/* The plan is NULL without a GPU. */
static moe_status prepare(layer *l, const pool *in, const moe_plan *gpu_plan, moe_error *error)
{
    const runtime *r = runtime_get();
    moe_cache *cache = in->cache;
    source s;
    describe(&s, &l->recipe);
    moe_plan *plan;
    moe_status status = runtime_plan(r->cpu, &s.config, &plan, error);
    if (status != MOE_OK)
        return status;
    const moe_weights weights = MOE_INIT(moe_weights, .context = &s, .get = get_matrix);
    /* The lock passes to the repacked bytes. A cache's are pinned anyway. */
    const moe_prepare_options locked =
        MOE_INIT(moe_prepare_options, .allocate = pages_allocate_locked, .free = pages_free_locked);
    const bool was_locked = unlock(&l->recipe);
    if (cache)
        status = moe_cache_prepare(cache, gpu_plan, &weights, NULL, &l->on_gpu, error);
    else
        status = moe_layer_prepare(plan, &weights, was_locked ? &locked : NULL, &l->on_cpu, error);
    if (status == MOE_OK && cache && !in->keeps_experts)
        status = moe_cache_share(l->on_gpu, plan, &l->on_cpu, error);
    if (status == MOE_OK)
        LOG_INFO("runs the experts of %s on %s%s%s\n", l->recipe.projections[MOE_ROLE_DOWN].weights->name,
                 moe_plan_part(plan, 0)->backend, cache ? " and " : "",
                 cache ? moe_plan_part(gpu_plan, 0)->backend : "");
    moe_plan_free(plan);
    return status;
}

/* Whether all of the recipe's weights are in our buffers, as they were loaded, and are all ours or all not. */
static bool is_as_loaded(const expert_recipe *recipe, bool is_ours)
{
    for (int role = 0; role < NUM_PROJECTIONS; role++) {
        const ggml_tensor *tensor = recipe->projections[role].weights;
        const weight *w = tensor ? weight_of(tensor) : NULL;
        if (tensor && (!w || (w->owner == OWNER_RUNTIME) != is_ours || w->is_rewritten))
            return false;
    }
    return true;
}

static void adopt(const expert_recipe *recipe, const pool *in, const moe_plan *gpu_plan)
{
    const ggml_tensor *down = recipe->projections[MOE_ROLE_DOWN].weights;
    moe_error error = {"out of memory"};
    layer *l = malloc(sizeof *l);
    if (l)
        *l = (layer){.base.free = free_layer, .recipe = *recipe};
    if (!l || prepare(l, in, gpu_plan, &error) != MOE_OK) {
        LOG_WARNING("leaves %s to ggml: %s\n", down->name, error.message);
        if (l)
            free_layer(&l->base);
        return;
    }
    for (int role = 0; role < NUM_PROJECTIONS; role++) {
        ggml_tensor *tensor = recipe->projections[role].weights;
        if (tensor && weight_of(tensor)->owner != OWNER_RUNTIME) { /* gate and up may be one tensor */
            weight_of(tensor)->owner = OWNER_RUNTIME;
            weight_forget_twin(weight_of(tensor));
            weight_release(tensor);
        }
    }
    weight_of(down)->layer = &l->base;
}

/* One cache serves all the layers, so it is made from all their plans. */
static moe_status adopt_into_cache(backlog *b, moe_error *error)
{
    moe_plan **plans = calloc(b->count, sizeof(moe_plan *));
    if (!plans)
        return MOE_ERROR_MEMORY;
    uint32_t count = 0;
    for (uint32_t i = 0; i < b->count; i++) {
        if (plan_for_gpu(&b->recipes[i], &plans[count], error) == MOE_OK)
            b->recipes[count++] = b->recipes[i];
        else
            LOG_WARNING("leaves %s to ggml: %s\n", b->recipes[i].projections[MOE_ROLE_DOWN].weights->name,
                        error->message);
    }
    const bool keeps_experts = runtime_get()->keeps_experts_on_gpu && !b->has_spent_cache;
    if (count && runtime_get()->keeps_experts_on_gpu && !keeps_experts)
        LOG_WARNING("keeps no experts of %" PRIu32 " more layers on the GPU: the others have all of MOE_EXPERT_CACHE\n",
                    count);
    const moe_cache_config config =
        MOE_INIT(moe_cache_config, .flags = MOE_CACHE_GRADUAL, .size = keeps_experts ? runtime_get()->cache_size : "0",
                 .plans = (const moe_plan *const *)plans, .num_plans = count);
    moe_cache *cache = NULL;
    const moe_status status = count ? moe_cache_create(runtime_get()->gpu, &config, &cache, error) : MOE_OK;
    moe_cache_info info = MOE_INIT(moe_cache_info, .reserved = 0);
    if (cache && moe_cache_get_info(cache, &info, error) == MOE_OK)
        LOG_INFO("keeps %" PRIu64 " of %" PRIu64 " experts on %s, in %" PRIu64 " MiB\n", info.resident_experts,
                 info.experts, ggml_backend_dev_name(runtime_get()->their_gpu), info.device_bytes >> 20);
    for (uint32_t i = 0; i < count; i++) {
        if (cache && is_as_loaded(&b->recipes[i], false))
            adopt(&b->recipes[i], &(pool){cache, keeps_experts}, plans[i]);
        moe_plan_free(plans[i]);
    }
    b->has_spent_cache |= cache != NULL;
    moe_cache_free(cache);
    free((void *)plans);
    return status;
}

/* Call it with the lock held. The backlog is left in any order. */
static void adopt_all(backlog *b, bool uses_gpu)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < b->count; i++) {
        weight *down = weight_of(b->recipes[i].projections[MOE_ROLE_DOWN].weights);
        if (!down->is_tried)
            b->recipes[count++] = b->recipes[i];
        down->is_tried = true;
    }
    b->count = count;
    moe_error error = {"out of memory"};
    if (count && !weights_fit_in_memory(b->recipes[0].projections[MOE_ROLE_DOWN].weights)) {
        LOG_WARNING("leaves the experts to ggml: they do not fit in memory, and must be paged from their file\n");
    } else if (count && uses_gpu) {
        if (adopt_into_cache(b, &error) != MOE_OK)
            LOG_WARNING("leaves the experts to ggml: MOE_EXPERT_CACHE is %s: %s\n", runtime_get()->cache_size,
                        error.message);
    } else {
        for (uint32_t i = 0; i < count; i++) {
            if (is_as_loaded(&b->recipes[i], false))
                adopt(&b->recipes[i], &(pool){0}, NULL);
        }
    }
}

void backlog_remove(backlog *b, const ggml_tensor *weights)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < b->count; i++) {
        const projection *p = b->recipes[i].projections;
        if (p[MOE_ROLE_GATE].weights != weights && p[MOE_ROLE_UP].weights != weights &&
            p[MOE_ROLE_DOWN].weights != weights)
            b->recipes[kept++] = b->recipes[i];
    }
    b->count = kept;
}

static void backlog_add(backlog *b, const expert_recipe *recipe)
{
    if (!is_as_loaded(recipe, false))
        return;
    backlog_remove(b, recipe->projections[MOE_ROLE_DOWN].weights);
    expert_recipe *grown = realloc(b->recipes, (b->count + 1) * sizeof *grown);
    if (grown) { /* else the layer is left to ggml */
        b->recipes = grown;
        grown[b->count++] = *recipe;
    }
}

void backlog_clear(backlog *b)
{
    free(b->recipes);
    b->recipes = NULL;
    b->count = 0;
}

static const layer *prepared_layer(const weight *down, const expert_recipe *recipe)
{
    const layer *l = (const layer *)down->layer;
    return l && memcmp(&l->recipe, recipe, sizeof *recipe) == 0 && is_as_loaded(recipe, true) ? l : NULL;
}

void layer_expect(const expert_recipe *recipe, backlog *b)
{
    const weight *down = weight_of(recipe->projections[MOE_ROLE_DOWN].weights);
    if (!down)
        return;
    const layer *l = prepared_layer(down, recipe);
    b->has_spent_cache |= l && !l->on_cpu;
    if (!down->is_tried)
        backlog_add(b, recipe);
    for (int role = 0; role < NUM_PROJECTIONS; role++) {
        weight *w = recipe->projections[role].weights ? weight_of(recipe->projections[role].weights) : NULL;
        if (w)
            w->is_left = down->is_tried && !l;
    }
}

const layer *layer_for(const expert_recipe *recipe, backlog *b, bool uses_gpu)
{
    const weight *down = weight_of(recipe->projections[MOE_ROLE_DOWN].weights);
    if (!down)
        return NULL;
    if (!down->layer) {
        weights_lock();
        if (!down->is_tried) {
            backlog_add(b, recipe);
            adopt_all(b, uses_gpu);
            backlog_clear(b);
        }
        weights_unlock();
    }
    const layer *l = prepared_layer(down, recipe);
    for (int role = 0; role < NUM_PROJECTIONS && l && down->is_watched; role++) {
        if (recipe->projections[role].weights)
            weight_of(recipe->projections[role].weights)->is_watched = false;
    }
    return l;
}
