#include "run.h"

#include "runtime.h"

enum {
    ALIGNMENT_BYTES = 256,   /* of each array in an arena */
    PIECE_VALUES = 4096,     /* that a thread converts at a time */
    MOST_HELPED_TOKENS = 256 /* up to which an expert cache gives the CPU a share by itself */
};

/* The tokens at each expert, for each thread, at which the CPU takes as long to compute an expert as the link to bring
 * it. This is 4-bit weights on cores of 120 GOP/s beside a link of 50 GB/s. Most CPUs do better against their link, and
 * to give the CPU too little costs less than to give it too much. */
static const double EVEN_TOKENS_PER_THREAD = 0.7;

typedef struct expert_range {
    int32_t first, end;
} expert_range;

static uint64_t aligned(uint64_t bytes)
{
    return GGML_PAD(bytes, (uint64_t)ALIGNMENT_BYTES);
}

static moe_status reserve(arena *a, moe_device *device, uint64_t bytes, moe_error *error)
{
    if (bytes <= a->bytes)
        return MOE_OK;
    moe_device_free(device, a->memory);
    *a = (arena){0};
    void *memory;
    const moe_status status = moe_device_allocate(device, bytes, &memory, error);
    if (status == MOE_OK)
        *a = (arena){memory, bytes};
    return status;
}

/* ggml's ids are a view of each token's whole ranking. Those outside the range are skipped. */
static void gather_routing(const expert_subgraph *subgraph, expert_range experts, int32_t *ids, float *weights)
{
    const expert_recipe *recipe = &subgraph->recipe;
    const ggml_tensor *their_ids = subgraph->ids, *routing = subgraph->routing;
    const ggml_tensor *scales = layer_folds_scales(recipe) ? recipe->projections[MOE_ROLE_DOWN].scales : NULL;
    for (size_t token = 0; token < (size_t)subgraph->output->ne[1]; token++) {
        for (size_t rank = 0; rank < recipe->top_k; rank++, ids++, weights++) {
            *ids = *(const int32_t *)((char *)their_ids->data + token * their_ids->nb[1] + rank * their_ids->nb[0]);
            *weights =
                routing ? *(const float *)((char *)routing->data + token * routing->nb[2] + rank * routing->nb[1]) : 1;
            if (*ids < experts.first || *ids >= experts.end)
                *ids = -1;
            else if (scales)
                *weights *= ((const float *)scales->data)[*ids];
        }
    }
}

/* The cpu backend runs on the caller's OpenMP threads if a team of the default size is waiting for work. ggml names a
 * size for each of its regions and leaves the default alone, so for the run we make its size the default. */
static moe_status run_on_their_threads(const runner *r, const moe_layer *l, moe_run_args *args, moe_error *error)
{
    const openmp *o = &runtime_get()->openmp;
    const int usual = o->parallel ? o->get_team_size() : 0;
    if (usual)
        o->set_team_size(r->num_threads);
    args->num_threads = (uint32_t)r->num_threads;
    const moe_status status = moe_layer_run(l, args, error);
    if (usual)
        o->set_team_size(usual);
    return status;
}

static moe_status run_on_cpu(runner *r, const layer *l, const expert_subgraph *subgraph, expert_range experts,
                             moe_error *error)
{
    const uint32_t tokens = (uint32_t)subgraph->output->ne[1];
    const uint64_t pairs_bytes = aligned((uint64_t)tokens * l->recipe.top_k * sizeof(float));
    const uint64_t rows_bytes = ggml_nbytes(subgraph->output);
    const uint64_t workspace_bytes = moe_layer_workspace_bytes(l->on_cpu, tokens);
    /* ggml's allocator takes the input to be dead when the output is written, so the two may overlap in any way. */
    const uintptr_t input = (uintptr_t)subgraph->input->data, output = (uintptr_t)subgraph->output->data;
    const bool overlaps = input != output && input < output + rows_bytes && output < input + rows_bytes;
    const uint64_t copy_bytes = overlaps ? aligned(rows_bytes) : 0;
    const moe_status status =
        reserve(&r->on_cpu, runtime_get()->cpu, 2 * pairs_bytes + copy_bytes + workspace_bytes, error);
    if (status != MOE_OK)
        return status;

    int32_t *ids = (int32_t *)r->on_cpu.memory;
    float *weights = (float *)(r->on_cpu.memory + pairs_bytes);
    char *copy = r->on_cpu.memory + 2 * pairs_bytes;
    gather_routing(subgraph, experts, ids, weights);
    moe_run_args args =
        MOE_INIT(moe_run_args, .num_tokens = tokens,
                 .input = overlaps ? memcpy(copy, subgraph->input->data, rows_bytes) : subgraph->input->data,
                 .output = subgraph->output->data, .expert_ids = ids, .expert_weights = weights,
                 .workspace = copy + copy_bytes, .workspace_bytes = workspace_bytes);
    return run_on_their_threads(r, l->on_cpu, &args, error);
}

/* ---- The GPU ---- */

typedef struct conversion {
    enum {
        NARROW,
        WIDEN,
        WIDEN_AND_ADD
    } kind;
    float *wide;
    uint16_t *narrow;
    uint64_t count;
    _Atomic uint64_t next;
} conversion;

static void convert_pieces(void *context)
{
    conversion *c = context;
    for (uint64_t first; (first = atomic_fetch_add(&c->next, PIECE_VALUES)) < c->count;) {
        const uint64_t count = MIN(c->count - first, (uint64_t)PIECE_VALUES);
        float *wide = c->wide + first, terms[PIECE_VALUES];
        if (c->kind == NARROW)
            (void)moe_convert(GPU_DTYPE, c->narrow + first, MOE_F32, wide, count, NULL);
        else
            (void)moe_convert(MOE_F32, c->kind == WIDEN ? wide : terms, GPU_DTYPE, c->narrow + first, count, NULL);
        for (uint64_t i = 0; c->kind == WIDEN_AND_ADD && i < count; i++)
            wide[i] += terms[i];
    }
}

/* OpenMP's threads would go on spinning while a cache's workers compute their share of a smaller batch. */
static void convert(const runner *r, const expert_subgraph *subgraph, conversion *c)
{
    const openmp *o = &runtime_get()->openmp;
    if (o->parallel && subgraph->output->ne[1] > MOST_HELPED_TOKENS)
        o->parallel(convert_pieces, c, (unsigned)r->num_threads, 0);
    else
        convert_pieces(c);
}

static moe_status reserve_pinned(runner *r, uint64_t bytes, moe_error *error)
{
    if (r->pinned && bytes <= r->pinned->size)
        return MOE_OK;
    ggml_backend_buffer_free(r->pinned);
    r->pinned = ggml_backend_buft_alloc_buffer(runtime_host_buffer_type(), bytes);
    if (r->pinned)
        return MOE_OK;
    *error = (moe_error){"out of pinned host memory"};
    return MOE_ERROR_MEMORY;
}

/* Queues the run. It is in place, on rows that are followed by the ids, the weights and the workspace. */
static moe_status start_on_gpu(runner *r, const layer *l, const expert_subgraph *subgraph, expert_range experts,
                               moe_error *error)
{
    moe_device *gpu = runtime_get()->gpu;
    const uint32_t tokens = (uint32_t)subgraph->output->ne[1];
    const uint64_t values = (uint64_t)ggml_nelements(subgraph->output), rows_bytes = aligned(values * sizeof(uint16_t));
    const uint64_t pairs_bytes = aligned((uint64_t)tokens * l->recipe.top_k * sizeof(float));
    const uint64_t sent_bytes = rows_bytes + 2 * pairs_bytes;
    const uint64_t workspace_bytes = moe_layer_workspace_bytes(l->on_gpu, tokens);
    moe_status status = reserve(&r->on_gpu, gpu, sent_bytes + workspace_bytes, error);
    if (status == MOE_OK)
        status = reserve_pinned(r, sent_bytes, error);
    if (status != MOE_OK)
        return status;

    char *here = ggml_backend_buffer_get_base(r->pinned), *there = r->on_gpu.memory;
    convert(r, subgraph,
            &(conversion){.kind = NARROW, .wide = subgraph->input->data, .narrow = (uint16_t *)here, .count = values});
    gather_routing(subgraph, experts, (int32_t *)(here + rows_bytes), (float *)(here + rows_bytes + pairs_bytes));
    status = moe_device_upload(gpu, there, here, sent_bytes, error);
    moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = tokens, .input = there, .output = there,
                                 .expert_ids = (int32_t *)(there + rows_bytes),
                                 .expert_weights = (float *)(there + rows_bytes + pairs_bytes),
                                 .stream = moe_device_stream(gpu), .workspace = there + sent_bytes,
                                 .workspace_bytes = workspace_bytes, .num_threads = (uint32_t)r->num_threads);
    return status == MOE_OK ? moe_layer_run(l->on_gpu, &args, error) : status;
}

static moe_status finish_on_gpu(runner *r, const expert_subgraph *subgraph, bool adds, moe_error *error)
{
    const uint64_t values = (uint64_t)ggml_nelements(subgraph->output);
    uint16_t *rows = ggml_backend_buffer_get_base(r->pinned);
    const moe_status status =
        moe_device_download(runtime_get()->gpu, rows, r->on_gpu.memory, values * sizeof *rows, error);
    if (status == MOE_OK)
        convert(
            r, subgraph,
            &(conversion){
                .kind = adds ? WIDEN_AND_ADD : WIDEN, .wide = subgraph->output->data, .narrow = rows, .count = values});
    r->gpu_runs++;
    return status;
}

/* The link and the CPU each take a share of a large batch's experts, and should finish together. */
static int32_t count_for_gpu(const runner *r, const layer *l, int64_t tokens, int32_t experts)
{
    if (!l->on_gpu || !l->on_cpu)
        return l->on_gpu ? experts : 0;
    const double load = (double)(tokens * l->recipe.top_k) / experts, even = EVEN_TOKENS_PER_THREAD * r->num_threads;
    if (load < even)
        return 0;
    return tokens <= MOST_HELPED_TOKENS ? experts : (int32_t)ceil(experts * load / (load + even));
}

moe_status runner_run(runner *r, const layer *l, const expert_subgraph *subgraph, moe_error *error)
{
    const int32_t experts = (int32_t)l->recipe.projections[MOE_ROLE_DOWN].weights->ne[2];
    int32_t cut = count_for_gpu(r, l, subgraph->output->ne[1], experts);
    moe_status status = cut ? start_on_gpu(r, l, subgraph, (expert_range){0, cut}, error) : MOE_OK;
    if (status == MOE_ERROR_MEMORY && l->on_cpu) {
        if (!r->has_warned)
            LOG_WARNING("runs a large batch on the CPU alone: %s\n", error->message);
        r->has_warned = true;
        status = MOE_OK;
        cut = 0;
    }
    if (status == MOE_OK && cut < experts)
        status = run_on_cpu(r, l, subgraph, (expert_range){cut, experts}, error);
    return status == MOE_OK && cut ? finish_on_gpu(r, subgraph, cut < experts, error) : status;
}

void runner_free(runner *r)
{
    if (r->on_cpu.memory)
        moe_device_free(runtime_get()->cpu, r->on_cpu.memory);
    if (r->on_gpu.memory) {
        (void)moe_device_wait(runtime_get()->gpu, NULL); /* a run that failed may have left work queued */
        moe_device_free(runtime_get()->gpu, r->on_gpu.memory);
    }
    ggml_backend_buffer_free(r->pinned);
}
