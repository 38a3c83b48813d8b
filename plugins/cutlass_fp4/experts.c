#include "cutlass_fp4/experts.h"

#include "base/try.h"
#include "cutlass_fp4/few_tokens.h"

/* Up to here an expert's time is that of reading its weights, and a wider tile only multiplies more padding. */
static const double few_rows = 128;

/* Staging scales costs a wait for the whole grid, and writes whole tiles. It pays where both of these are reached. */
static const uint32_t staged_rows = 512;
static const double staged_expert_rows = 32;

/* ---- Probe ---- */

static const char *probe_format(const char *name, const moe_format *format, moe_error *reason)
{
    const moe_block_kind kind = moe_block_inputs(format);
    if (format->element == MOE_FP4_E2M1 && kind && format->scale_type == format->input_scale_type &&
        format->block_cols % moe_block_cols(kind) == 0)
        return NULL;
    char text[128];
    return cuda_host->refuse(reason,
                             "%s is %s; it takes NVFP4 weights that declare NVFP4 inputs, and MXFP4 weights that "
                             "declare MXFP4 or MXFP8 inputs",
                             name, cuda_host->format_describe(format, text, sizeof text));
}

static const char *probe_device(const moe_op_config *config, moe_error *reason)
{
    const uint32_t arch = cuda_arch(config->device);
    if (arch == 90 && !(config->flags & MOE_OP_FORCED))
        return "sm_90 has no FP4 tensor cores, and cuda_marlin is faster there; force this backend to get the numbers "
               "of FP4 activations";
    if (fp4_gemm_for(arch, MOE_BLOCKS_NVFP4, FP4_FEW_ROWS).kernel)
        return NULL;
    if (fp4_family(arch))
        return cuda_host->refuse(reason, "the device is %s, which MOE_CUDA_GENCODE left out of this build",
                                 config->device->arch);
    return cuda_host->refuse(
        reason,
        "the device is %s; it needs a Blackwell of the family of sm_100 or of sm_120, or sm_90 if it "
        "is forced",
        config->device->arch);
}

const char *fp4_experts_probe(const moe_op_config *config, moe_error *reason)
{
    const moe_experts_config *e = config->experts;
    const moe_format *gate = &e->format.gate, *up = &e->format.up;
    const char *refusal = probe_format("up", up, reason);
    if (!refusal)
        refusal = probe_format("gate", gate, reason);
    if (!refusal)
        refusal = probe_format("down", &e->format.down, reason);
    if (!refusal)
        refusal = probe_device(config, reason);
    if (!refusal)
        refusal = cuda_probe_halves(config, reason);
    if (refusal)
        return refusal;
    if (moe_block_inputs(gate) != moe_block_inputs(up) || (gate->flags ^ up->flags) & MOE_FORMAT_STATIC_INPUT)
        return "gate and up declare different inputs; it quantizes their input once";
    if ((uint32_t)e->activation.function > MOE_SITU)
        return cuda_host->refuse(reason, "activation function %d is unknown to it", (int)e->activation.function);
    return routing_probe(e, reason);
}

/* ---- Sizes ---- */

static fp4_matrix describe_matrix(const moe_op_config *config, const moe_format *format, moe_role first_role,
                                  uint32_t num_roles, uint32_t rows, uint32_t cols)
{
    fp4_matrix m = {.config = config,
                    .weights = {.rows = num_roles * (uint32_t)moe_round_up(rows, FP4_PADDING),
                                .cols = (uint32_t)moe_round_up(cols, FP4_PADDING),
                                .kind = moe_block_inputs(format)},
                    .first_role = first_role,
                    .num_roles = num_roles,
                    .rows = rows,
                    .cols = cols};
    for (fp4_tile tile = 0; tile < FP4_TILES; tile++)
        m.gemms[tile] = fp4_gemm_for(cuda_arch(config->device), m.weights.kind, tile);
    return m;
}

static uint64_t row_bytes(const fp4_weights *w)
{
    return moe_block_row_bytes(w->kind, w->cols) + moe_block_count(w->kind, w->cols) + sizeof(uint16_t) * w->rows;
}

/* They must all be resident at once. An expert cache has kernels that stay on some multiprocessors meanwhile: one that
 * fetches, and those of other streams that wait for this run to end. */
static uint32_t most_gather_blocks(const moe_op_config *config, uint32_t all)
{
    return config->needs & MOE_NEEDS_POOL ? all - all / 4 : all;
}

fp4_experts fp4_experts_describe(const moe_op_config *config)
{
    const moe_experts_config *c = config->experts;
    const bool gated = !(c->activation.flags & MOE_ACTIVATION_UNGATED);
    fp4_experts e = {
        .config = config,
        .routing = routing_describe(config),
        .first = describe_matrix(config, &c->format.up, gated ? MOE_ROLE_GATE : MOE_ROLE_UP, gated ? 2 : 1,
                                 c->intermediate_size, c->hidden_size),
        .down = describe_matrix(config, &c->format.down, MOE_ROLE_DOWN, 1, c->hidden_size, c->intermediate_size)};
    e.batch_limit =
        batch_limit(config, routing_pairs(&e.routing) * (row_bytes(&e.first.weights) + row_bytes(&e.down.weights)));
    /* So that the blocks of `gather` can all be resident. */
    const uint32_t blocks = most_gather_blocks(config, config->device->compute_units);
    e.batch_limit = MOE_MIN(e.batch_limit, blocks * (FP4_GATHER_THREADS / MOE_MAX(c->top_k, 1)));
    return e;
}

typedef struct buffers {
    uint32_t num_groups;
    fp4_product first, down;
    fp4_row *rows;
    float *sum_weight;
    fp4_staging staging;
    void *for_gemms;
    float *activations; /* of the matrix-vector kernel */
} buffers;

static uint64_t scale_rows(uint64_t rows, uint64_t groups)
{
    return rows + groups * (FP4_PADDING - 1);
}

static fp4_operand take_operand(uint64_t groups, uintptr_t *next)
{
    fp4_operand operand;
    operand.codes = (const uint8_t **)cuda_take(next, groups * sizeof *operand.codes);
    operand.strides = cuda_take(next, groups * sizeof *operand.strides);
    operand.scales = (const uint8_t **)cuda_take(next, groups * sizeof *operand.scales);
    operand.scale_tiles = cuda_take(next, groups * sizeof *operand.scale_tiles);
    return operand;
}

static fp4_product take_product(const fp4_weights *w, uint64_t rows, uint64_t groups, uintptr_t *next)
{
    fp4_product p = {.weights = *w};
    p.codes = cuda_take(next, rows * moe_block_row_bytes(w->kind, w->cols));
    p.scales = cuda_take(next, scale_rows(rows, groups) * moe_block_count(w->kind, w->cols));
    p.sums = cuda_take(next, rows * w->rows * sizeof *p.sums);
    p.groups.shapes = cuda_take(next, groups * sizeof *p.groups.shapes);
    p.groups.weights = take_operand(groups, next);
    p.groups.rows = take_operand(groups, next);
    p.groups.sums = (uint16_t **)cuda_take(next, groups * sizeof *p.groups.sums);
    p.groups.sum_strides = cuda_take(next, groups * sizeof *p.groups.sum_strides);
    return p;
}

static fp4_staging take_staging(const fp4_experts *e, uint64_t rows, uint64_t groups, uintptr_t *next)
{
    const uint64_t counts = (uint64_t)e->config->device->compute_units * e->routing.num_experts;
    fp4_staging staging;
    staging.scales = cuda_take(next, rows * fp4_staged_bytes(e->first.weights.kind, e->first.weights.cols));
    staging.source = cuda_take(next, scale_rows(rows, groups) * sizeof *staging.source);
    staging.tile_rows = cuda_take(next, scale_rows(rows, groups) / FP4_PADDING * sizeof *staging.tile_rows);
    staging.counts = cuda_take(next, counts * sizeof *staging.counts);
    return staging;
}

static fp4_gemm_args gemm_args(const fp4_experts *e, const buffers *at, const fp4_product *product)
{
    return (fp4_gemm_args){.groups = product->groups,
                           .num_groups = (int32_t)at->num_groups,
                           .device = e->config->device->index,
                           .multiprocessors = (int32_t)e->config->device->compute_units,
                           .workspace = at->for_gemms};
}

/* Lays the buffers out from `next`, and returns where they end. */
static uintptr_t carve(const fp4_experts *e, uint32_t tokens, uintptr_t next, buffers *at)
{
    const uint64_t rows = (uint64_t)tokens * routing_pairs(&e->routing);
    /* A pool has more slots than a run can reach. */
    const uint32_t reachable = MOE_MIN(e->routing.num_experts, e->routing.num_ids) + e->routing.num_shared;
    *at = (buffers){.num_groups = (uint32_t)MOE_MIN(rows, reachable)};
    at->first = take_product(&e->first.weights, rows, at->num_groups, &next);
    at->down = take_product(&e->down.weights, rows, at->num_groups, &next);
    at->rows = cuda_take(&next, rows * sizeof *at->rows);
    at->sum_weight = cuda_take(&next, rows * sizeof *at->sum_weight);
    at->staging = take_staging(e, rows, at->num_groups, &next);
    const fp4_gemm_args args = gemm_args(e, at, &at->first);
    uint64_t for_gemms = 0;
    for (fp4_tile tile = 0; tile < FP4_TILES; tile++) {
        for_gemms = MOE_MAX(for_gemms, e->first.gemms[tile].workspace_bytes(&args));
        for_gemms = MOE_MAX(for_gemms, e->down.gemms[tile].workspace_bytes(&args));
    }
    at->for_gemms = cuda_take(&next, for_gemms);
    at->activations = cuda_take(&next, sizeof(float) * MOE_MIN(rows, FP4_GEMV_MAX_ROWS) * e->down.weights.cols);
    return next;
}

static moe_status pack_tiles(const void *context, const moe_device_tiles *tiles, moe_error *error)
{
    const fp4_matrix *m = context;
    const moe_expert_format *f = &m->config->experts->format;
    const fp4_pack_args args = {
        .tiles = *tiles,
        .weights = m->weights,
        .num_roles = m->num_roles,
        .cols = m->cols,
        .block_cols = {m->first_role == MOE_ROLE_DOWN ? f->down.block_cols : f->gate.block_cols, f->up.block_cols}};
    return cuda_pack(m->config, fp4_pack_kernel(), m->weights.cols / FP4_PADDING, tiles->num_tiles * m->num_roles,
                     FP4_PACK_THREADS, &args.tiles, error);
}

static moe_packer describe_packer(const fp4_matrix *m)
{
    const fp4_weights *w = &m->weights;
    const uint64_t rows = w->rows;
    return MOE_INIT(
        moe_packer, .tiles = w->rows / m->num_roles / FP4_PADDING,
        .arrays = {[FP4_CODES] = {.slot_bytes = rows * w->cols / 2},
                   [FP4_SCALES] = {.slot_bytes = rows * moe_block_count(w->kind, w->cols)},
                   [FP4_BIASES] = {.slot_bytes = m->config->needs & MOE_NEEDS_BIAS ? sizeof(float) * rows : 0},
                   [FP4_FACTORS] = {.slot_bytes = sizeof(fp4_factors)}},
        .context = m, .pack_on_device = pack_tiles, .tile_rows = FP4_PADDING, .num_roles = m->num_roles,
        .roles = {m->first_role, MOE_ROLE_UP});
}

void fp4_experts_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const fp4_experts e = fp4_experts_describe(config);
    const moe_packer first = describe_packer(&e.first), down = describe_packer(&e.down);
    const uint32_t tokens = MOE_MIN(num_tokens, e.batch_limit);
    buffers unused;
    sizes->quantizes_inputs = 1;
    sizes->slot_bytes = moe_packer_bytes(&first) + moe_packer_bytes(&down);
    sizes->flags = MOE_SIZES_IN_PLACE | MOE_SIZES_PACKS_ON_DEVICE;
    sizes->workspace_bytes = batch_workspace_bytes(config, tokens) + carve(&e, tokens, 0, &unused);
}

/* ---- Prepare ---- */

static const void *sum_kernel(const fp4_experts *e)
{
    return combine_bf16_kernel(e->config->dtype, (e->config->needs & MOE_NEEDS_BIAS) != 0);
}

static moe_status load_gemms(const fp4_matrix *m, cuda_queue *queue, moe_error *error)
{
    const fp4_shape shape = {(int32_t)m->weights.rows, 1, (int32_t)m->weights.cols};
    for (const fp4_gemm *gemm = m->gemms; gemm < m->gemms + FP4_TILES; gemm++) {
        if (!gemm->can_implement(&(fp4_gemm_args){.num_groups = 1}, &shape))
            return cuda_host->fail(error, MOE_ERROR_UNSUPPORTED, "CUTLASS refuses a matrix of %d x %d", shape.m,
                                   shape.k);
        cuda_load(queue, gemm->kernel, gemm->shared_bytes);
    }
    return MOE_OK;
}

/* Loading divides a multiprocessor's cache in favour of shared memory. These kernels need it for loads in flight. */
static void load_streaming(cuda_queue *queue, const void *kernel, uint32_t shared_bytes)
{
    cuda_load(queue, kernel, shared_bytes);
    CUDA_TRY(queue, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                         cudaSharedmemCarveoutDefault));
}

static moe_status load_kernels(const fp4_experts *e, moe_error *error)
{
    cuda_queue queue = cuda_begin(e->config->device->index, NULL, false);
    load_streaming(&queue, fp4_gather_kernel(e->first.weights.kind, e->config->dtype), 8 * SORT_MAX_EXPERTS);
    load_streaming(&queue, fp4_gather_codes_kernel(e->first.weights.kind), 8 * SORT_MAX_EXPERTS);
    load_streaming(&queue, fp4_activate_kernel(e->down.weights.kind), 0);
    load_streaming(&queue, combine_bf16_kernel(e->config->dtype, false), 0);
    load_streaming(&queue, sum_kernel(e), 0);
    fp4_load_gemv(e, &queue);
    moe_status status = load_gemms(&e->first, &queue, error);
    if (status == MOE_OK)
        status = load_gemms(&e->down, &queue, error);
    const moe_status loaded = cuda_end(&queue, "loading the kernels of cutlass_fp4", error);
    return loaded == MOE_OK ? status : loaded;
}

static moe_status load_matrix(fp4_matrix *m, moe_source *source, moe_error *error)
{
    const moe_packer packer = describe_packer(m);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(cuda_host->load_slots(source, &packer, arrays, error));
    m->weights.codes = arrays[FP4_CODES];
    m->weights.scales = arrays[FP4_SCALES];
    m->weights.factors = arrays[FP4_FACTORS];
    m->biases = arrays[FP4_BIASES];
    return MOE_OK;
}

moe_status fp4_experts_prepare(const moe_op_config *config, moe_source *source, fp4_experts *e, moe_error *error)
{
    *e = fp4_experts_describe(config);
    MOE_TRY(routing_prepare(config, source, &e->routing, error));
    MOE_TRY(load_kernels(e, error));
    MOE_TRY(load_matrix(&e->first, source, error));
    return load_matrix(&e->down, source, error);
}

/* ---- Run ---- */

/* The blocks of a cooperative launch must all be resident, and the host's stream may have only a partition of the GPU.
 * Returns the tokens of each, or 0 if the launch is to be an ordinary one. */
static uint32_t staged_block_tokens(const fp4_experts *e, batch *b)
{
    const routing *r = &b->routing;
    if (b->rows < staged_rows || routing_expert_rows(r, r->tokens) < staged_expert_rows)
        return 0;
    const uint32_t blocks = most_gather_blocks(e->config, cuda_stream_multiprocessors(&b->queue, e->config->device));
    const uint64_t tokens = moe_ceil_div(r->tokens, blocks);
    return tokens * r->top_k <= FP4_GATHER_THREADS ? (uint32_t)tokens : 0;
}

static void gather(const fp4_experts *e, batch *b, const buffers *at, const moe_op_args *run)
{
    const routing *r = &b->routing;
    const moe_block_kind kind = e->first.weights.kind;
    const uint32_t staged_tokens = staged_block_tokens(e, b);
    const uint32_t spread_tokens = (uint32_t)moe_ceil_div(r->tokens, e->config->device->compute_units);
    const bool stages = staged_tokens != 0;
    fp4_gather_args args = {.routing = *r,
                            .sorted = b->sorted,
                            .rows = at->rows,
                            .sum_weight = at->sum_weight,
                            .staging = stages ? at->staging : (fp4_staging){0},
                            .first = at->first,
                            .down = at->down,
                            .input = b->input,
                            .input_cols = e->first.cols,
                            .block_tokens = stages ? staged_tokens : spread_tokens,
                            .num_groups = at->num_groups};
    if (run->input_codes) {
        const uint64_t skipped = (uint64_t)b->first_token * moe_block_row_bytes(kind, e->first.cols);
        args.given = (fp4_codes){.codes = (const uint8_t *)run->input_codes + skipped,
                                 .scales = run->input_scales,
                                 .layout = run->input_scale_layout,
                                 .global_scale = run->input_global_scale,
                                 .first_token = b->first_token,
                                 .run_tokens = run->num_tokens};
    }
    const void *kernel = run->input_codes ? fp4_gather_codes_kernel(kind) : fp4_gather_kernel(kind, e->config->dtype);
    const cuda_shape shape = {
        {(uint32_t)moe_ceil_div(r->tokens, args.block_tokens)}, FP4_GATHER_THREADS, 8 * routing_experts(r)};
    const cudaLaunchAttribute cooperative = {.id = cudaLaunchAttributeCooperative, .val.cooperative = 1};
    cuda_launch_with(&b->queue, kernel, shape, stages ? &cooperative : NULL, &args);
}

static void multiply(const fp4_experts *e, batch *b, const buffers *at, const fp4_matrix *m, const fp4_product *product)
{
    const bool few = !(e->config->needs & MOE_NEEDS_BATCH_INVARIANCE) &&
                     routing_expert_rows(&b->routing, b->routing.tokens) <= few_rows;
    const fp4_gemm_args args = gemm_args(e, at, product);
    fp4_gemm_launch(&b->queue, &m->gemms[few ? FP4_FEW_ROWS : FP4_MANY_ROWS], &args);
}

static void activate(const fp4_experts *e, batch *b, const buffers *at)
{
    const moe_activation *activation = &e->config->experts->activation;
    const fp4_activate_args args = {.sums = at->first.sums,
                                    .codes = at->down.codes,
                                    .scales = at->down.scales,
                                    .totals = b->sorted.totals,
                                    .expert = b->sorted.expert,
                                    .rows = at->rows,
                                    .biases = e->first.biases,
                                    .cols = e->down.weights.cols,
                                    .gated = e->first.num_roles == 2,
                                    .function = activation->function,
                                    .glu = glu_of(activation)};
    const uint64_t pieces = (uint64_t)b->rows * (args.cols / FP4_PIECE_COLS);
    const cuda_shape shape = {{(uint32_t)moe_ceil_div(pieces, FP4_ACTIVATE_THREADS)}, FP4_ACTIVATE_THREADS, 0};
    cuda_launch(&b->queue, fp4_activate_kernel(e->down.weights.kind), shape, &args);
}

moe_status fp4_experts_run(const fp4_experts *e, const moe_op_args *args, moe_error *error)
{
    batch b = batch_begin(e->config, &e->routing, args, false);
    uintptr_t workspace = 0;
    while (batch_next(&b, args, e->batch_limit, &workspace)) {
        buffers at;
        carve(e, b.routing.tokens, workspace, &at);
        if (!args->input_codes && fp4_prefers_gemv(e, b.routing.tokens)) {
            fp4_run_few_tokens(e, &b, at.activations, at.down.sums);
            continue;
        }
        gather(e, &b, &at, args);
        multiply(e, &b, &at, &e->first, &at.first);
        activate(e, &b, &at);
        multiply(e, &b, &at, &e->down, &at.down);
        batch_combine_with(&b, sum_kernel(e),
                           (combine_args){.rows = at.down.sums,
                                          .row_weight = at.sum_weight,
                                          .row_stride = e->down.weights.rows,
                                          .biases = e->down.biases,
                                          .bias_weight = b.sorted.output_weight,
                                          .row_expert = b.sorted.expert});
    }
    return cuda_end(&b.queue, "launching the kernels of cutlass_fp4", error);
}
