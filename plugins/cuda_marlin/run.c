/* Queues a bank's kernels. The usual sequences are
 *
 *     a few tokens    gemv (gate and up, activated) -> gemv (down, summed)
 *                     or for a linear op, one launch of its own
 *     more            sort -> gemm (gate and up, activated; then down) -> combine
 *
 * `gather` comes before a GEMM whose input needs reordering or padding. `activate` comes before the GEMM of
 * `down` if the activation is not fused, and with fp16, whose range the activations may exceed. */
#include "base/numeric.h"
#include "cuda_marlin/bank.h"

typedef struct buffers {
    uint16_t *gathered;
    float *unrounded[2]; /* what each first GEMM writes, if `activate` follows */
    float *row_scale;
    uint16_t *activated;
    uint16_t *products;
} buffers;

typedef struct run {
    const bank *b;
    batch batch;
    buffers at;
    bool prefill;
} run;

static uint32_t padded(uint32_t cols)
{
    return (uint32_t)moe_round_up(cols, STRIP_ROWS);
}

static bool activates_apart(const bank *b)
{
    return b->num_first && (!b->fused || b->config->dtype == MOE_F16);
}

/* A linear op's rows are its tokens, so its GEMM can write them where they belong, unless they have padding. */
static bool writes_output(const bank *b)
{
    return !b->num_first && b->last.rows % STRIP_ROWS == 0 && !(b->config->needs & MOE_NEEDS_ACCUMULATE);
}

/* Lays the buffers out from `next`, and returns where they end. */
static uintptr_t carve(const bank *b, uint32_t tokens, uintptr_t next, buffers *at)
{
    const uint64_t rows = (uint64_t)tokens * routing_pairs(&b->routing);
    const uint64_t width = b->num_first ? padded(b->last.cols) : 0;
    at->gathered = cuda_take(&next, b->gathers ? 2 * rows * padded(bank_input_cols(b)) : 0);
    for (uint32_t i = 0; i < b->num_first && activates_apart(b); i++)
        at->unrounded[i] = cuda_take(&next, 4 * rows * width);
    at->row_scale = cuda_take(&next, 4 * rows);
    at->activated = cuda_take(&next, 2 * rows * width);
    at->products = cuda_take(&next, writes_output(b) ? 0 : 2 * rows * padded(b->last.rows));
    return next;
}

uint64_t bank_buffer_bytes(const bank *b, uint32_t tokens)
{
    buffers unused;
    return carve(b, tokens, 0, &unused);
}

/* ---- What each multiplication reads and writes ---- */

static input_rows input_of(const run *r, const projection *p)
{
    const uint32_t bytes = (uint32_t)moe_round_up(2ULL * p->cols, 16);
    if (p->role == MOE_ROLE_DOWN || r->b->gathers)
        return (input_rows){p->role == MOE_ROLE_DOWN ? r->at.activated : r->at.gathered, 2 * padded(p->cols), bytes};
    return (input_rows){r->batch.input, bytes, bytes};
}

static epilogue first_epilogue(const run *r, uint32_t index)
{
    const bank *b = r->b;
    const epilogue_kind fused_kind = b->first[0].interleaved ? EPILOGUE_GLU : EPILOGUE_RELU2;
    epilogue e = {.f32 = activates_apart(b),
                  .row_scale = b->routing.weight_on_input ? r->batch.sorted.input_weight : NULL,
                  .stride = padded(b->last.cols),
                  .kind = b->fused ? fused_kind : EPILOGUE_NONE,
                  .glu = glu_of(&b->activation)};
    e.output = e.f32 ? (void *)r->at.unrounded[index] : r->at.activated;
    e.simple = e.kind == EPILOGUE_GLU && !e.row_scale && b->activation.function == MOE_SILU &&
               !(b->config->needs & (MOE_NEEDS_BIAS | MOE_NEEDS_CLAMPS));
    return e;
}

/* In fp16 a row is weighted before it is rounded, so that it fits wherever the sum will. */
static epilogue last_epilogue(const run *r)
{
    const bank *b = r->b;
    const bool rescaled = b->num_first && b->config->dtype == MOE_F16;
    return (epilogue){.output = writes_output(b) ? r->batch.output : r->at.products,
                      .row_scale = rescaled ? r->at.row_scale : NULL,
                      .row_weight = rescaled ? r->batch.sorted.output_weight : NULL,
                      .stride = padded(b->last.rows),
                      .simple = (rescaled || b->config->dtype == MOE_BF16) && !b->last.biased};
}

/* ---- Launches ---- */

static void launch_on_rows(run *r, const void *kernel, uint32_t cols, const void *args)
{
    const uint32_t threads = (uint32_t)MOE_MIN(moe_round_up(moe_ceil_div(cols, 8), 32), ROW_MAX_THREADS);
    cuda_launch(&r->batch.queue, kernel, (cuda_shape){{r->batch.rows}, threads, 0}, args);
    r->batch.follows_sort = false;
}

static void launch_activate(run *r)
{
    const bank *b = r->b;
    const activate_args args = {.gate = b->num_first == 2 ? r->at.unrounded[0] : NULL,
                                .up = r->at.unrounded[b->num_first - 1],
                                .output = r->at.activated,
                                .row_scale = r->at.row_scale,
                                .cols = (uint32_t)moe_round_up(b->last.cols, 8),
                                .stride = padded(b->last.cols),
                                .apply = !b->fused,
                                .function = b->activation.function,
                                .glu = glu_of(&b->activation)};
    launch_on_rows(r, activate_kernel(b->config->dtype), args.cols, &args);
}

/* Adds a GEMM to the launch that is being made up. */
static void add_gemm(run *r, gemm_args *args, const projection *p, epilogue e)
{
    const bank *b = r->b;
    pipeline_args *pipeline = &args->pipeline;
    const uint32_t index = pipeline->num_gemms++;
    pipeline_gemm *gemm = &pipeline->gemms[index];
    *gemm =
        (pipeline_gemm){.input = input_of(r, p), .weight_tiles = tile_count(&p->packed), .chunks = p->packed.chunks};
    if (p->role != MOE_ROLE_DOWN && b->gathers) {
        const gather_args gather = {r->batch.input, p->order, r->batch.sorted,
                                    r->at.gathered, p->cols,  padded(p->cols)};
        launch_on_rows(r, gather_kernel(), p->cols, &gather);
    } else if (p->role != MOE_ROLE_DOWN) {
        gemm->input_row = r->batch.sorted.token;
    }
    args->weights[index] = p->packed;
    args->epilogues[index] = e;
    const uint32_t stage_bytes = gemm_stage_bytes(p->coding, &p->packed, r->batch.tiling.tile_tokens);
    pipeline->stage_bytes = MOE_MAX(pipeline->stage_bytes, stage_bytes);
}

/* Leaves `args` empty, for the next launch. */
static void launch_gemms(run *r, gemm_args *args, const projection *p)
{
    choose_stages(r->b, p, r->prefill, &args->pipeline);
    batch_multiply(&r->batch, gemm_kernel(r->b->config->dtype, p->variant, r->prefill), &args->pipeline);
    *args = (gemm_args){0};
}

static void launch_gemv(run *r, const projection *p, epilogue e)
{
    const bank *b = r->b;
    const bool last = p == &b->last, f32_input = last && activates_apart(b);
    const uint32_t fragments = last ? choose_gemv_fragments(b, r->batch.routing.tokens) : 2;
    const input_rows unrounded = {r->at.unrounded[0], 4 * padded(p->cols), (uint32_t)moe_round_up(4ULL * p->cols, 16)};
    gemv_args args = {.plan = {.input = f32_input ? unrounded : input_of(r, p),
                               .tiles = tile_count(&p->packed),
                               .tile_units = tile_strips(&p->packed, 0) * 2 / fragments,
                               .chunks = p->packed.chunks,
                               .stages = gemv_stages(p->coding, fragments),
                               .warp_bytes = gemv_warp_bytes(p->coding, &p->packed, fragments, b->config->dtype),
                               .sums_pairs = last},
                      .weights = p->packed,
                      .epilogue = e,
                      .f32_input = f32_input};
    batch_gemv(&r->batch, gemv_kernel(p, fragments), &args.plan);
}

static void launch_linear(run *r)
{
    const bank *b = r->b;
    const projection *p = &b->last;
    const uint32_t tokens = r->batch.routing.tokens, warp_bytes = LINEAR_STAGES * linear_stage_bytes(p->coding, tokens);
    const uint32_t split_chunks = (uint32_t)moe_ceil_div(p->packed.chunks, choose_linear_warps(b, tokens, warp_bytes));
    const gemv_args args = {.plan = {.routing = r->batch.routing,
                                     .input = input_of(r, p),
                                     .chunks = p->packed.chunks,
                                     .warp_bytes = warp_bytes,
                                     .sums_pairs = 1,
                                     .splits = (uint32_t)moe_ceil_div(p->packed.chunks, split_chunks),
                                     .split_chunks = split_chunks,
                                     .early_stages = LINEAR_STAGES,
                                     .accumulate = (b->config->needs & MOE_NEEDS_ACCUMULATE) != 0,
                                     .trigger = TRIGGER_AT_END},
                            .weights = p->packed,
                            .epilogue = {.output = r->batch.output, .stride = p->rows}};
    const cuda_shape shape = {
        {tile_strips(&p->packed, 0), 1, tile_count(&p->packed)}, 32 * args.plan.splits, args.plan.splits * warp_bytes};
    cuda_launch(&r->batch.queue, linear_kernel(b->config->dtype, p->variant), shape, &args);
}

static void run_few_tokens(run *r)
{
    const bank *b = r->b;
    if (b->num_first)
        launch_gemv(r, &b->first[0], first_epilogue(r, 0));
    launch_gemv(r, &b->last, (epilogue){.output = r->batch.output, .stride = b->last.rows});
}

static void run_sorted(run *r, uintptr_t workspace)
{
    const bank *b = r->b;
    const packed_matrix *m = b->num_first ? &b->first[0].packed : &b->last.packed;
    r->prefill = prefers_prefill(b, r->batch.routing.tokens);
    r->batch.tiling = choose_tiling(b, r->prefill, r->batch.routing.tokens);
    batch_sort(&r->batch, workspace,
               (weight_tiles){m->data, m->expert_bytes, tile_strips(m, 0) * m->strip_bytes, tile_count(m)});
    gemm_args args = {0};
    for (uint32_t i = 0; i < b->num_first; i++) {
        add_gemm(r, &args, &b->first[i], first_epilogue(r, i));
        if (activates_apart(b) || b->first[i].variant != b->last.variant)
            launch_gemms(r, &args, &b->first[i]);
    }
    if (activates_apart(b))
        launch_activate(r);
    const epilogue last = last_epilogue(r);
    add_gemm(r, &args, &b->last, last);
    launch_gemms(r, &args, &b->last);
    if (!writes_output(b))
        batch_combine(&r->batch, last.output, last.stride, last.row_weight != NULL);
}

moe_status bank_run(const bank *b, const moe_op_args *args, moe_error *error)
{
    run r = {.b = b, .batch = batch_begin(b->config, &b->routing, args, b->pdl)};
    uintptr_t workspace = 0;
    while (batch_next(&r.batch, args, b->batch_limit, &workspace)) {
        workspace = carve(b, r.batch.routing.tokens, workspace, &r.at);
        if (prefers_linear(b, r.batch.routing.tokens))
            launch_linear(&r);
        else if (prefers_gemv(b, r.batch.routing.tokens))
            run_few_tokens(&r);
        else
            run_sorted(&r, workspace);
    }
    return cuda_end(&r.batch.queue, "launching the kernels of cuda_marlin", error);
}
