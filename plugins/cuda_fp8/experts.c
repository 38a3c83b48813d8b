#include "cuda_fp8/experts.h"

#include "base/fp8_inputs.h"

enum {
    FIRST_ARCH = 89 /* with FP8 products */
};

/* ---- Probe ---- */

static bool has_stored_scale(const moe_format *format)
{
    return (format->flags & MOE_FORMAT_STATIC_INPUT) != 0;
}

static const char *probe_format(const char *name, const moe_format *format, uint32_t cols, moe_error *reason)
{
    char text[128];
    cuda_host->format_describe(format, text, sizeof text);
    if (format->element != MOE_FP8_E4M3 || !moe_declares_fp8_inputs(format))
        return cuda_host->refuse(reason, "%s is %s; it takes FP8 weights that declare FP8 inputs", name, text);
    const uint32_t group = moe_input_group(format);
    if ((format->block_cols % 64 != 0 && format->block_cols < cols) ||
        (group != 64 && group != 128 && group != MOE_WHOLE))
        return cuda_host->refuse(reason,
                                 "%s is %s; it has no block-scaled product, so a weight scale must span a multiple of "
                                 "64 columns, and an input scale 64, 128 or a token",
                                 name, text);
    return NULL;
}

const char *fp8_experts_probe(const moe_op_config *config, moe_error *reason)
{
    const moe_experts_config *e = config->experts;
    const moe_format *gate = &e->format.gate, *up = &e->format.up;
    const bool gated = !(e->activation.flags & MOE_ACTIVATION_UNGATED);
    if (cuda_arch(config->device) < FIRST_ARCH)
        return cuda_host->refuse(reason, "the device is %s; its experts need sm_89 (Ada) or later",
                                 config->device->arch);
#ifdef FP8_NO_PRODUCTS
    return "MOE_CUDA_GENCODE left its experts out of this build; they need compute_89 or later";
#endif
    const char *refusal = probe_format("up", up, e->hidden_size, reason);
    if (!refusal)
        refusal = probe_format("gate", gate, e->hidden_size, reason);
    if (!refusal)
        refusal = probe_format("down", &e->format.down, e->intermediate_size, reason);
    if (!refusal)
        refusal = cuda_probe_halves(config, reason);
    if (refusal)
        return refusal;
    if (moe_input_group(gate) != moe_input_group(up) || gate->input_scale_type != up->input_scale_type ||
        has_stored_scale(gate) != has_stored_scale(up))
        return "gate and up declare different input scales; it quantizes their input once";
    if (!has_glu_form(e->activation.function) && (gated || e->activation.function != MOE_RELU2))
        return cuda_host->refuse(reason,
                                 "activation function %d is not in its epilogue, which has SiLU, SiTU, the tanh GELU "
                                 "and the ungated squared ReLU",
                                 (int)e->activation.function);
    return routing_probe(e, reason);
}

/* ---- Sizes ---- */

static uint32_t chunk_groups(const moe_format *format, uint32_t cols)
{
    const bool fine_weights = format->block_cols % FP8_CHUNK_COLS != 0 && format->block_cols < cols;
    return fine_weights || moe_input_group(format) < FP8_CHUNK_COLS ? 2 : 1;
}

static fp8_matrix describe_matrix(const moe_op_config *config, moe_role first, const moe_format *of_first,
                                  moe_role second, const moe_format *of_second, uint32_t rows, uint32_t cols)
{
    const bool whole_rows = moe_format_groups(of_first, cols) == 1 && moe_format_groups(of_second, cols) == 1;
    return (fp8_matrix){.config = config,
                        .roles = {first, second},
                        .formats = {of_first, of_second},
                        .rows = rows,
                        .cols = cols,
                        .tiles = (uint32_t)moe_ceil_div(rows, first == second ? PIPELINE_TILE_ROWS : FP8_HALF_ROWS),
                        .chunks = (uint32_t)moe_ceil_div(cols, FP8_CHUNK_COLS),
                        .groups = MOE_MAX(chunk_groups(of_first, cols), chunk_groups(of_second, cols)),
                        .whole_rows = whole_rows,
                        .scales_by_row = !whole_rows};
}

typedef struct buffers {
    fp8_rows input, activated;
    float *unrounded; /* the activations, if there are few tokens or a token's scale depends on all of them */
    uint16_t *products;
} buffers;

static fp8_rows take_rows(const fp8_matrix *m, uint64_t count, uintptr_t *next)
{
    const moe_format *format = m->formats[0];
    const uint32_t group = moe_input_group(format);
    fp8_rows rows = {.stored_scale = m->input_scales,
                     .stride = m->chunks * FP8_CHUNK_COLS,
                     .group_shift = group == MOE_WHOLE ? 31 : (uint32_t)__builtin_ctz(group),
                     .power_of_two = format->input_scale_type == MOE_E8M0};
    rows.groups = (uint32_t)moe_ceil_div(rows.stride, group);
    rows.codes = cuda_take(next, count * rows.stride);
    rows.scales = cuda_take(next, 4 * count * rows.groups);
    return rows;
}

static bool scales_by_token(const fp8_matrix *m)
{
    return moe_input_group(m->formats[0]) == MOE_WHOLE && !has_stored_scale(m->formats[0]);
}

/* Lays the buffers out from `next`, and returns where they end. With stored scales, each expert has its own codes. */
static uintptr_t carve(const fp8_experts *e, uint32_t tokens, uintptr_t next, buffers *at)
{
    const uint64_t rows = (uint64_t)tokens * routing_pairs(&e->routing);
    at->input = take_rows(&e->first, has_stored_scale(e->first.formats[0]) ? rows : tokens, &next);
    at->activated = take_rows(&e->down, rows, &next);
    const uint64_t few_rows = MOE_MIN(tokens, GEMV_MAX_TOKENS) * routing_pairs(&e->routing);
    at->unrounded = cuda_take(&next, 4 * (scales_by_token(&e->down) ? rows : few_rows) * at->activated.stride);
    at->products = cuda_take(&next, 2 * rows * e->down.tiles * PIPELINE_TILE_ROWS);
    return next;
}

static fp8_experts describe_experts(const moe_op_config *config)
{
    const moe_experts_config *c = config->experts;
    const moe_expert_format *f = &c->format;
    const moe_role first = c->activation.flags & MOE_ACTIVATION_UNGATED ? MOE_ROLE_UP : MOE_ROLE_GATE;
    fp8_experts e = {
        .config = config,
        .routing = routing_describe(config),
        .first = describe_matrix(config, first, &f->gate, MOE_ROLE_UP, &f->up, c->intermediate_size, c->hidden_size),
        .down = describe_matrix(config, MOE_ROLE_DOWN, &f->down, MOE_ROLE_DOWN, &f->down, c->hidden_size,
                                c->intermediate_size)};
    const uint32_t many = 4096;
    buffers unused;
    e.batch_limit = batch_limit(config, moe_ceil_div(carve(&e, many, 0, &unused), many));
    return e;
}

static uint32_t count_roles(const fp8_matrix *m)
{
    return m->roles[0] == m->roles[1] ? 1 : 2;
}

static moe_status pack_tiles(const void *context, const moe_device_tiles *tiles, moe_error *error)
{
    const fp8_matrix *m = context;
    const fp8_pack_args args = {.tiles = *tiles,
                                .slot_tiles = m->tiles,
                                .num_roles = count_roles(m),
                                .block_cols = {m->formats[0]->block_cols, m->formats[1]->block_cols},
                                .chunk_bytes = fp8_chunk_bytes(m),
                                .groups = m->groups,
                                .scales_by_row = m->scales_by_row};
    return cuda_pack(m->config, fp8_pack_kernel(), m->chunks, tiles->num_tiles, FP8_PACK_THREADS, &args.tiles, error);
}

static uint64_t weight_bytes(const fp8_matrix *m)
{
    return (uint64_t)m->tiles * m->chunks * fp8_chunk_bytes(m);
}

static moe_packer describe_packer(const fp8_matrix *m)
{
    const uint64_t row_floats = sizeof(float) * m->tiles * PIPELINE_TILE_ROWS;
    return MOE_INIT(moe_packer, .tiles = m->tiles,
                    .arrays = {[FP8_WEIGHTS] = {.slot_bytes = weight_bytes(m)},
                               [FP8_ROW_SCALES] = {.slot_bytes = m->whole_rows ? row_floats : 0},
                               [FP8_BIASES] = {.slot_bytes = m->config->needs & MOE_NEEDS_BIAS ? row_floats : 0},
                               [FP8_INPUT_SCALES] = {.slot_bytes = has_stored_scale(m->formats[0]) * sizeof(float)}},
                    .context = m, .pack_on_device = pack_tiles, .tile_rows = PIPELINE_TILE_ROWS / count_roles(m),
                    .num_roles = count_roles(m), .roles = {m->roles[0], m->roles[1]});
}

/* It counts a scale for every row, since only the weights can tell whether their blocks line up with the tiles. */
void fp8_experts_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const fp8_experts e = describe_experts(config);
    const moe_packer first = describe_packer(&e.first), down = describe_packer(&e.down);
    const uint32_t tokens = MOE_MIN(num_tokens, e.batch_limit);
    buffers unused;
    sizes->quantizes_inputs = 1;
    sizes->slot_bytes = moe_packer_bytes(&first) + moe_packer_bytes(&down);
    sizes->flags = MOE_SIZES_IN_PLACE | MOE_SIZES_PACKS_ON_DEVICE;
    sizes->workspace_bytes =
        batch_workspace_bytes(config, tokens) + batch_sort_bytes(config, tokens) + carve(&e, tokens, 0, &unused);
}

/* ---- Prepare ---- */

static const void *gemm_kernel(const fp8_matrix *m)
{
    return fp8_gemm_kernel(m->groups, m->scales_by_row);
}

static moe_status load_kernels(fp8_experts *e, moe_error *error)
{
    const uint32_t shared_bytes = (uint32_t)e->config->device->shared_memory_bytes;
    cuda_queue queue = cuda_begin(e->config->device->index, NULL, false);
    cuda_load(&queue, fp8_quantize_kernel(e->config->dtype), 0);
    cuda_load(&queue, fp8_quantize_kernel(MOE_F32), 0);
    cuda_load(&queue, fp8_codes_kernel(), 0);
    const uint32_t gemv_bytes = (uint32_t)e->config->device->shared_memory_bytes - GEMV_STATIC_BYTES;
    cuda_load(&queue, fp8_gemv_kernel(e->config->dtype, false), gemv_bytes);
    cuda_load(&queue, fp8_gemv_kernel(e->config->dtype, true), gemv_bytes);
    cuda_load(&queue, gemm_kernel(&e->first), shared_bytes);
    e->pdl = cuda_load(&queue, gemm_kernel(&e->down), shared_bytes);
    e->hopper = cuda_has_wgmma(&queue);
    struct cudaFuncAttributes loaded = {0};
    CUDA_TRY(&queue, cudaFuncGetAttributes(&loaded, gemm_kernel(&e->down)));
    const moe_status status = cuda_end(&queue, "loading the kernels of cuda_fp8", error);
    if (status == MOE_OK && loaded.ptxVersion < FIRST_ARCH)
        return cuda_host->fail(error, MOE_ERROR_DEVICE,
                               "the driver chose the kernels of cuda_fp8 from compute_%d, which has no FP8 products; "
                               "name this GPU's own in MOE_CUDA_GENCODE",
                               loaded.ptxVersion);
    return status;
}

static moe_status load_matrix(fp8_matrix *m, moe_source *source, moe_error *error)
{
    m->scales_by_row = m->scales_by_row && !(cuda_host->rows_share_scales(source, m->roles[0], FP8_HALF_ROWS) &&
                                             cuda_host->rows_share_scales(source, m->roles[1], FP8_HALF_ROWS));
    const moe_packer packer = describe_packer(m);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(cuda_host->load_slots(source, &packer, arrays, error));
    m->weights = arrays[FP8_WEIGHTS];
    m->row_scales = arrays[FP8_ROW_SCALES];
    m->biases = arrays[FP8_BIASES];
    m->input_scales = arrays[FP8_INPUT_SCALES];
    return MOE_OK;
}

moe_status fp8_experts_prepare(const moe_op_config *config, moe_source *source, fp8_experts *e, moe_error *error)
{
    *e = describe_experts(config);
    MOE_TRY(load_matrix(&e->first, source, error));
    MOE_TRY(load_matrix(&e->down, source, error));
    MOE_TRY(routing_prepare(config, source, &e->routing, error));
    return load_kernels(e, error);
}

/* ---- Run ---- */

static void quantize(batch *b, moe_dtype type, const fp8_quantize_args *args)
{
    const cuda_shape shape = {{args->totals ? b->rows : b->routing.tokens}, FP8_QUANTIZE_THREADS, 0};
    cuda_launch(&b->queue, fp8_quantize_kernel(type), shape, args);
    b->follows_sort = !args->totals;
}

/* Adds a GEMM to the launch that is being made up. The padding rows of an activation must be zeros, but nothing reads
 * those of a product, so their weights are left in memory. */
static void add_gemm(fp8_gemm_args *args, const fp8_matrix *m, const uint32_t *input_row, fp8_operands operands)
{
    const uint32_t index = args->pipeline.num_gemms++;
    const uint64_t last_rows = moe_round_up((m->rows - 1) % PIPELINE_TILE_ROWS + 1, FP8_SHUFFLED_ROWS);
    const input_rows input = {operands.input.codes, operands.input.stride, operands.input.stride};
    args->pipeline.gemms[index] = (pipeline_gemm){input, input_row, m->tiles, m->chunks};
    operands.weights = m->weights;
    operands.row_scales = m->row_scales;
    operands.biases = m->biases;
    operands.chunk_bytes = fp8_chunk_bytes(m);
    operands.last_code_bytes = m->roles[0] == MOE_ROLE_DOWN ? (uint32_t)last_rows * FP8_CHUNK_COLS : FP8_CODE_BYTES;
    args->operands[index] = operands;
}

/* Leaves `args` with no GEMM, for the next launch. */
static void launch_gemms(const fp8_experts *e, batch *b, const fp8_matrix *m, fp8_gemm_args *args)
{
    /* Where memory is the limit, more weights in flight only lengthen its queues. */
    const bool one_tile = routing_expert_rows(&b->routing, b->routing.tokens) <= b->tiling.tile_tokens;
    const uint64_t room = e->config->device->shared_memory_bytes - PIPELINE_JOBS_BYTES;
    args->pipeline.stage_bytes = fp8_stage_bytes(e->hopper);
    args->pipeline.stages = (uint32_t)MOE_MIN(room / args->pipeline.stage_bytes, FP8_MAX_STAGES - (uint32_t)one_tile);
    batch_multiply(b, gemm_kernel(m), &args->pipeline);
    args->pipeline.num_gemms = 0;
}

static fp8_epilogue first_epilogue(const moe_activation *activation)
{
    if (!(activation->flags & MOE_ACTIVATION_UNGATED))
        return FP8_GATED;
    return activation->function == MOE_RELU2 ? FP8_RELU2 : FP8_UNGATED;
}

static void stage_input(const fp8_experts *e, batch *b, const buffers *at, const moe_op_args *run)
{
    if (run->input_codes) {
        const fp8_codes_args given = {.codes = run->input_codes,
                                      .scales = run->input_scales,
                                      .layout = run->input_scale_layout,
                                      .global_scale = run->input_global_scale,
                                      .first_token = b->first_token,
                                      .run_tokens = run->num_tokens,
                                      .output = at->input,
                                      .cols = e->first.cols};
        cuda_launch(&b->queue, fp8_codes_kernel(), (cuda_shape){{b->routing.tokens}, FP8_QUANTIZE_THREADS, 0}, &given);
        return;
    }
    const bool by_expert = at->input.stored_scale != NULL;
    const fp8_quantize_args input = {.input = b->input,
                                     .totals = by_expert ? b->sorted.totals : NULL,
                                     .input_row = by_expert ? b->sorted.token : NULL,
                                     .expert = b->sorted.expert,
                                     .output = at->input,
                                     .cols = e->first.cols};
    quantize(b, e->config->dtype, &input);
}

/* Leaves its GEMM in `args` if the same launch can go on to `down`. */
static void run_first(const fp8_experts *e, batch *b, const buffers *at, fp8_gemm_args *args)
{
    const moe_activation *activation = &e->config->experts->activation;
    add_gemm(args, &e->first, at->input.stored_scale ? NULL : b->sorted.token,
             (fp8_operands){.input = at->input,
                            .row_weight = e->routing.weight_on_input ? b->sorted.input_weight : NULL,
                            .epilogue = first_epilogue(activation)});
    if (args->unrounded || gemm_kernel(&e->first) != gemm_kernel(&e->down))
        launch_gemms(e, b, &e->first, args);
    if (args->unrounded) {
        const fp8_quantize_args activated = {
            .input = at->unrounded, .totals = b->sorted.totals, .output = at->activated, .cols = at->activated.stride};
        quantize(b, MOE_F32, &activated);
    }
}

/* In fp16 a row is weighted before it is rounded, so that it fits wherever the sum will. */
static void run_sorted(const fp8_experts *e, batch *b, const buffers *at, const moe_op_args *run, uintptr_t workspace)
{
    const uint32_t tiles = e->first.tiles, tile_bytes = e->first.chunks * fp8_chunk_bytes(&e->first);
    b->tiling = (tiling){e->config->device->compute_units, fp8_tile_tokens(e->hopper), fp8_token_unit(e->hopper)};
    batch_sort(b, workspace, (weight_tiles){e->first.weights, (uint64_t)tiles * tile_bytes, tile_bytes, tiles});
    const moe_activation *activation = &e->config->experts->activation;
    fp8_gemm_args args = {.activated = at->activated,
                          .unrounded = scales_by_token(&e->down) ? at->unrounded : NULL,
                          .products = at->products,
                          .product_stride = e->down.tiles * PIPELINE_TILE_ROWS,
                          .plain_silu = activation->function == MOE_SILU && !(e->config->needs & MOE_NEEDS_CLAMPS),
                          .glu = glu_of(activation)};
    stage_input(e, b, at, run);
    run_first(e, b, at, &args);
    const fp8_operands down = {.input = at->activated,
                               .row_weight = e->config->dtype == MOE_F16 ? b->sorted.output_weight : NULL,
                               .epilogue = e->config->dtype == MOE_BF16 ? FP8_TO_BF16 : FP8_TO_FP16};
    add_gemm(&args, &e->down, NULL, down);
    launch_gemms(e, b, &e->down, &args);
    batch_combine(b, at->products, args.product_stride, down.row_weight != NULL);
}

static void multiply_vectors(batch *b, const fp8_matrix *m, fp8_gemv_args args)
{
    args.plan.tiles = m->tiles;
    args.plan.tile_units = FP8_GEMV_UNITS;
    args.plan.chunks = m->chunks;
    args.plan.stages = FP8_GEMV_STAGES;
    args.plan.warp_bytes = args.plan.stages * FP8_GEMV_STAGE_BYTES;
    args.weights = m->weights;
    args.row_scales = m->row_scales;
    args.biases = m->biases;
    args.chunk_bytes = fp8_chunk_bytes(m);
    args.groups = m->groups;
    args.scales_by_row = m->scales_by_row;
    batch_gemv(b, fp8_gemv_kernel(b->config->dtype, (int)args.plan.sums_pairs), &args.plan);
}

static void run_few_tokens(const fp8_experts *e, batch *b, const buffers *at)
{
    const moe_activation *activation = &e->config->experts->activation;
    const uint32_t hidden = e->first.cols, width = e->down.cols;
    multiply_vectors(b, &e->first,
                     (fp8_gemv_args){.plan.input = {b->input, 2 * hidden, 2 * hidden},
                                     .rule = at->input,
                                     .output = at->unrounded,
                                     .cols = width,
                                     .epilogue = first_epilogue(activation),
                                     .glu = glu_of(activation)});
    multiply_vectors(b, &e->down,
                     (fp8_gemv_args){.plan = {.input = {at->unrounded, 4 * width, 4 * width}, .sums_pairs = 1},
                                     .rule = at->activated,
                                     .output = b->output,
                                     .cols = hidden,
                                     .epilogue = FP8_TO_BF16});
}

/* The matrix-vector kernels copy their input 16 bytes at a time. */
static bool prefers_gemv(const fp8_experts *e, uint32_t tokens)
{
    const double slowness = 0.97; /* fitted to where the two paths cross on an H100 */
    return e->first.cols % 8 == 0 && e->down.cols % 4 == 0 &&
           batch_prefers_gemv(e->config, tokens, weight_bytes(&e->first) + weight_bytes(&e->down),
                              FP8_GEMV_STAGES * FP8_GEMV_STAGE_BYTES, slowness);
}

moe_status fp8_experts_run(const fp8_experts *e, const moe_op_args *args, moe_error *error)
{
    batch b = batch_begin(e->config, &e->routing, args, e->pdl);
    uintptr_t workspace = 0;
    while (batch_next(&b, args, e->batch_limit, &workspace)) {
        buffers at;
        workspace = carve(e, b.routing.tokens, workspace, &at);
        if (!args->input_codes && prefers_gemv(e, b.routing.tokens))
            run_few_tokens(e, &b, &at);
        else
            run_sorted(e, &b, &at, args, workspace);
    }
    return cuda_end(&b.queue, "launching the kernels of cuda_fp8", error);
}
