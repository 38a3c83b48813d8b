/* From a config to a prepared bank. Probe, measure and prepare all start from describe_bank. */
#include "cuda_marlin/bank.h"

#include "base/blocks.h"

enum {
    CACHE_LINE_BYTES = 128
};

/* CODING_COUNT if there is none. */
static coding coding_of(const moe_format *format)
{
    const bool small_scales = format->scale_type == MOE_E8M0 || format->scale_type == MOE_FP8_E4M3;
    if (moe_is_block_type(format->element) || moe_is_low_bit(format->element))
        return format->element == MOE_BLOCK_Q4_K ? CODING_Q4_K : CODING_BLOCKS;
    switch (format->element) {
    case MOE_INT4:
        return format->flags & MOE_FORMAT_ZERO_POINTS ? CODING_INT4_ZEROS : CODING_INT4;
    case MOE_INT8:
        return CODING_INT8;
    case MOE_FP8_E4M3:
        return format->scale_type == MOE_E8M0 ? CODING_MXFP8 : CODING_FP8;
    case MOE_FP4_E2M1:
        return small_scales ? CODING_FP4 : CODING_COUNT;
    default:
        return moe_is_float(format->element) ? CODING_HALF : CODING_COUNT;
    }
}

/* A group that does not fit the chunks is stored as several smaller ones with the same scale. */
static uint32_t packed_group_cols(const moe_format *format, uint32_t cols)
{
    const uint32_t block = moe_format_unit_cols(format);
    if (block == 0 || block >= cols)
        return MOE_WHOLE;
    if (block % CHUNK_COLS == 0)
        return block;
    return block % (2 * STEP_COLS) == 0 ? 2 * STEP_COLS : STEP_COLS;
}

static const char *probe_format(const char *name, const moe_format *format, uint32_t cols, moe_error *reason)
{
    char text[128];
    cuda_host->format_describe(format, text, sizeof text);
    if (coding_of(format) == CODING_COUNT)
        return cuda_host->refuse(
            reason,
            "%s is %s with %s scales; it takes integers, block types, FP8 and floats, and FP4 with "
            "e8m0 or fp8_e4m3 scales",
            name, text, cuda_host->dtype_name(format->scale_type));
    if (format->block_cols < cols && format->block_cols % STEP_COLS != 0)
        return cuda_host->refuse(reason,
                                 "%s is %s, with groups of %u columns; a group must be a multiple of %d or a whole row",
                                 name, text, format->block_cols, STEP_COLS);
    return NULL;
}

const char *bank_probe(const moe_op_config *config, moe_error *reason)
{
    if (config->kind == MOE_OP_LINEAR)
        return probe_format("the matrix", &config->linear->format, config->linear->input_size, reason);

    const moe_experts_config *e = config->experts;
    if (e->activation.function > MOE_SITU)
        return cuda_host->refuse(reason, "activation function %d is unknown to it", (int)e->activation.function);
    const char *refusal = routing_probe(e, reason);
    if (!refusal)
        refusal = probe_format("gate", &e->format.gate, e->hidden_size, reason);
    if (!refusal)
        refusal = probe_format("up", &e->format.up, e->hidden_size, reason);
    return refusal ? refusal : probe_format("down", &e->format.down, e->intermediate_size, reason);
}

static projection describe_projection(const moe_op_config *config, moe_role role, const moe_format *format,
                                      uint32_t rows, uint32_t cols, bool interleaved)
{
    projection p = {.config = config,
                    .role = role,
                    .interleaved = interleaved,
                    .biased = (config->needs & MOE_NEEDS_BIAS) != 0,
                    .format = *format,
                    .coding = coding_of(format),
                    .rows = rows,
                    .cols = cols,
                    .group_cols = packed_group_cols(format, cols)};
    packed_matrix *m = &p.packed;
    m->strips = (uint32_t)moe_ceil_div(interleaved ? 2 * rows : rows, STRIP_ROWS);
    m->chunks = (uint32_t)moe_ceil_div(cols, CHUNK_COLS);
    m->chunk_groups = MOE_MAX(CHUNK_COLS / p.group_cols, 1);
    p.variant = variant_for(p.coding, m->chunk_groups);
    if (p.group_cols != MOE_WHOLE)
        m->group_rate = (uint32_t)moe_ceil_div((uint64_t)CHUNK_COLS << GROUP_RATE_SHIFT, p.group_cols);
    p.groups = first_group(m, m->chunks - 1) + m->chunk_groups;
    const bool blocks = is_block_coding(p.coding);
    if (blocks)
        m->blocks = describe_blocks(&p);
    m->groups_at = m->chunks * (blocks ? m->blocks.record_bytes : strip_code_bytes(p.coding));
    m->factors_at =
        m->groups_at + p.groups * (blocks ? STRIP_ROWS * m->blocks.unit_bytes : strip_group_bytes(p.coding));
    m->biases_at = m->factors_at + FACTOR_BYTES;
    m->strip_bytes = m->biases_at + (p.biased ? BIAS_BYTES : 0);
    m->expert_bytes = moe_round_up((uint64_t)m->strips * m->strip_bytes, CACHE_LINE_BYTES);
    return p;
}

/* Gate and up are one matrix if the epilogue has their activation and they are stored alike. */
static bool can_interleave(const moe_experts_config *e)
{
    const moe_format *gate = &e->format.gate, *up = &e->format.up;
    return has_glu_form(e->activation.function) && gate->element == up->element && gate->scale_type == up->scale_type &&
           gate->block_cols == up->block_cols && !((gate->flags ^ up->flags) & MOE_FORMAT_ZERO_POINTS);
}

static void describe_experts(bank *b, bool same_order)
{
    const moe_op_config *config = b->config;
    const moe_experts_config *e = config->experts;
    const uint32_t hidden = e->hidden_size, width = e->intermediate_size;
    b->activation = e->activation;
    const bool gated = !(e->activation.flags & MOE_ACTIVATION_UNGATED);
    b->fused = gated ? same_order && can_interleave(e) : e->activation.function == MOE_RELU2;
    if (gated)
        b->first[b->num_first++] = describe_projection(config, MOE_ROLE_GATE, &e->format.gate, width, hidden, b->fused);
    if (!gated || !b->fused)
        b->first[b->num_first++] = describe_projection(config, MOE_ROLE_UP, &e->format.up, width, hidden, false);
    b->last = describe_projection(config, MOE_ROLE_DOWN, &e->format.down, hidden, width, false);
}

/* `same_order` says that gate and up of each expert have their columns in one order, which only the weights can tell.
 */
static bank describe_bank(const moe_op_config *config, bool same_order)
{
    bank b = {.config = config, .routing = routing_describe(config)};
    if (config->kind == MOE_OP_LINEAR) {
        const moe_linear_config *linear = config->linear;
        b.last =
            describe_projection(config, MOE_ROLE_UP, &linear->format, linear->output_size, linear->input_size, false);
    } else {
        describe_experts(&b, same_order);
    }
    b.gathers = bank_input_cols(&b) % 8 != 0 || config->needs & MOE_NEEDS_COLUMN_ORDER;
    b.batch_limit = batch_limit(config, bank_buffer_bytes(&b, 1));
    return b;
}

/* The bank that needs the most memory, of those that the config allows. */
static bank describe_largest(const moe_op_config *config)
{
    return describe_bank(config, !(config->needs & MOE_NEEDS_COLUMN_ORDER));
}

static moe_status pack_tiles(const void *context, const moe_device_tiles *tiles, moe_error *error)
{
    const projection *p = context;
    const pack_args args = {.tiles = *tiles,
                            .packed = p->packed,
                            .coding = p->coding,
                            .dtype = p->config->dtype,
                            .element = p->format.element,
                            .scale_type = p->format.scale_type,
                            .interleaved = p->interleaved,
                            .cols = p->cols,
                            .block_cols = p->format.block_cols,
                            .group_cols = p->group_cols,
                            .groups = p->groups};
    const uint32_t strips = MOE_MIN(tiles->num_tiles * TILE_STRIPS, p->packed.strips - tiles->first_tile * TILE_STRIPS);
    const bool blocks = is_block_coding(p->coding);
    return cuda_pack(p->config, blocks ? block_pack_kernel() : pack_kernel(), strips,
                     (uint32_t)moe_ceil_div(p->packed.chunks, PACK_BLOCK_CHUNKS),
                     blocks ? BLOCK_PACK_THREADS : PACK_THREADS, &args.tiles, error);
}

static moe_packer describe_packer(const projection *p)
{
    const bool ordered = p->config->needs & MOE_NEEDS_COLUMN_ORDER && p->role != MOE_ROLE_DOWN;
    const uint32_t roles = p->interleaved ? 2 : 1;
    return MOE_INIT(moe_packer, .tiles = tile_count(&p->packed),
                    .arrays = {[PACKED_TILES] = {.slot_bytes = p->packed.expert_bytes},
                               [PACKED_ORDER] = {.slot_bytes = ordered ? sizeof(int32_t) * p->cols : 0}},
                    .context = p, .pack_on_device = pack_tiles, .tile_rows = TILE_ROWS / roles, .num_roles = roles,
                    .roles = {p->role, MOE_ROLE_UP});
}

void bank_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    const bank b = describe_largest(config);
    for (uint32_t i = 0; i <= b.num_first; i++) {
        const moe_packer packer = describe_packer(i < b.num_first ? &b.first[i] : &b.last);
        sizes->slot_bytes += moe_packer_bytes(&packer);
    }
    sizes->flags = MOE_SIZES_IN_PLACE | MOE_SIZES_PACKS_ON_DEVICE;
    const uint32_t tokens = MOE_MIN(num_tokens, b.batch_limit);
    sizes->workspace_bytes =
        batch_workspace_bytes(config, tokens) + batch_sort_bytes(config, tokens) + bank_buffer_bytes(&b, tokens);
}

static int32_t input_column(const int32_t *order, uint32_t col)
{
    return order ? order[col] : (int32_t)col;
}

static bool orders_agree(const moe_op_config *config, moe_source *source)
{
    const moe_experts_config *e = config->experts;
    if (!(config->needs & MOE_NEEDS_COLUMN_ORDER) || !e || e->activation.flags & MOE_ACTIVATION_UNGATED)
        return true;
    if (config->needs & MOE_NEEDS_MUTABLE)
        return false;
    for (uint32_t expert = 0; expert < e->num_experts + e->num_shared; expert++) {
        const int32_t *gate = cuda_host->column_order(source, MOE_ROLE_GATE, expert);
        const int32_t *up = cuda_host->column_order(source, MOE_ROLE_UP, expert);
        for (uint32_t col = 0; col < e->hidden_size; col++)
            if (input_column(gate, col) != input_column(up, col))
                return false;
    }
    return true;
}

static moe_status load_projection(projection *p, moe_source *source, moe_error *error)
{
    const moe_packer packer = describe_packer(p);
    void *arrays[MOE_PACKER_ARRAYS];
    MOE_TRY(cuda_host->load_slots(source, &packer, arrays, error));
    p->packed.data = arrays[PACKED_TILES];
    p->order = arrays[PACKED_ORDER];
    return MOE_OK;
}

static moe_status load_kernels(bank *b, moe_error *error)
{
    const moe_op_config *config = b->config;
    const uint32_t shared_bytes = (uint32_t)config->device->shared_memory_bytes;
    cuda_queue queue = cuda_begin(config->device->index, NULL, false);
    for (uint32_t i = 0; i <= b->num_first; i++) {
        const projection *p = i < b->num_first ? &b->first[i] : &b->last;
        const variant v = p->variant;
        b->pdl = cuda_load(&queue, gemm_kernel(config->dtype, v, true), shared_bytes);
        cuda_load(&queue, gemm_kernel(config->dtype, v, false), shared_bytes);
        cuda_load(&queue, gemv_kernel(p, 1), shared_bytes);
        cuda_load(&queue, gemv_kernel(p, 2), shared_bytes);
    }
    if (!b->num_first && !is_block_coding(b->last.coding))
        cuda_load(&queue, linear_kernel(config->dtype, b->last.variant), shared_bytes);
    b->hopper = cuda_has_wgmma(&queue);
    cuda_load(&queue, gather_kernel(), 0);
    cuda_load(&queue, activate_kernel(config->dtype), 0);
    return cuda_end(&queue, "loading the kernels of cuda_marlin", error);
}

moe_status bank_prepare(const moe_op_config *config, moe_source *source, bank *b, moe_error *error)
{
    *b = describe_bank(config, orders_agree(config, source));
    b->batch_limit = describe_largest(config).batch_limit; /* the workspace was sized for this */
    MOE_TRY(load_kernels(b, error));
    for (uint32_t i = 0; i <= b->num_first; i++)
        MOE_TRY(load_projection(i < b->num_first ? &b->first[i] : &b->last, source, error));
    return routing_prepare(config, source, &b->routing, error);
}
