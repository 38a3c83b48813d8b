/* Cuts one rank's share of a layer into ops: banks of experts, the router and the latent projections. */
#include "base/blocks.h"
#include "base/error.h"
#include "quant/format.h"
#include "runtime/op.h"
#include "runtime/split.h"

#include <stdlib.h>

/* The width of the bank that stands in for the routed experts on a rank that has none. */
#define STAND_IN_WIDTH 16

typedef struct cutter {
    moe_ops *ops;
    const moe_layer_config *layer;
    const moe_device_info *device;
    moe_slice experts; /* this rank's */
    moe_slice shared;  /* this rank's part of the shared expert's width */
} cutter;

static int same_formats(const moe_expert_format *a, const moe_expert_format *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

static int same_activation(const moe_activation *a, const moe_activation *b)
{
    return a->function == b->function && a->flags == b->flags && a->alpha == b->alpha && a->limit == b->limit &&
           a->up_offset == b->up_offset && a->gate_cap == b->gate_cap && a->up_cap == b->up_cap;
}

static const moe_expert_format *format_of(const moe_layer_config *layer, uint32_t expert)
{
    return &layer->formats[layer->num_formats == 1 ? 0 : expert];
}

/* The answer is the same on every rank. */
static int fuses(const moe_layer_config *layer)
{
    const moe_shared_expert *shared = layer->shared;
    if (!shared || layer->latent || layer->flags & MOE_LAYER_KEEP_SHARED_APART ||
        !(shared->flags & MOE_SHARED_BIAS) != !(layer->flags & MOE_LAYER_BIAS) ||
        !same_activation(&shared->activation, &layer->activation))
        return 0;
    for (uint32_t i = 0; i < layer->num_formats; i++) {
        if (same_formats(&layer->formats[i], &shared->format))
            return 1;
    }
    return 0;
}

static moe_slice rank_width(const moe_layer_config *layer, uint32_t width, const moe_expert_format *format)
{
    const uint32_t block = moe_block_describe(format->down.element).cols;
    if (!block)
        return moe_split_width(width, format->down.block_cols, layer->tp_rank, layer->tp_size);
    /* A block cannot be cut, so with fewer blocks than ranks some ranks get none. */
    const moe_slice blocks = moe_split_evenly(width / block, layer->tp_rank, layer->tp_size);
    return (moe_slice){blocks.first * block, blocks.count * block};
}

static moe_op *add_op(const cutter *c, moe_part_kind part, moe_op_kind kind)
{
    moe_op *op = &c->ops->list[c->ops->count++];
    *op = moe_op_start(c->layer, c->device, part, kind);
    return op;
}

/* A bank with no experts yet, as wide as `slice`. */
static moe_op *add_bank(const cutter *c, moe_part_kind part, const moe_expert_format *format, moe_slice slice)
{
    const moe_layer_config *layer = c->layer;
    const int routed = part == MOE_PART_EXPERTS;
    const uint32_t hidden = routed ? moe_routed_size(layer) : layer->hidden_size;
    const moe_activation *activation = routed ? &layer->activation : &layer->shared->activation;
    /* With a latent width, the shared expert comes after the output projection; so it always adds. */
    const int accumulates = c->ops->count > 0;

    moe_op *op = add_op(c, part, MOE_OP_EXPERTS);
    op->stored = *format;
    op->routed_width = layer->intermediate_size;
    op->adds_bias = layer->tp_rank == 0;
    op->part.intermediate_size = slice.count;
    op->experts = MOE_INIT(
        moe_experts_config, .hidden_size = hidden, .intermediate_size = slice.count, .activation = *activation,
        .format = {moe_format_settle(format->gate, hidden), moe_format_settle(format->up, hidden), format->down});
    op->experts.format.down.block_cols = moe_split_block(slice, format->down.block_cols);
    op->experts.format.down.flags &= ~(uint32_t)MOE_FORMAT_GROUP_MAP;

    if (accumulates)
        op->config.needs |= MOE_NEEDS_ACCUMULATE;
    if (routed ? layer->flags & MOE_LAYER_BIAS : layer->shared->flags & MOE_SHARED_BIAS)
        op->config.needs |= MOE_NEEDS_BIAS;
    if ((op->experts.format.gate.flags | op->experts.format.up.flags) & MOE_FORMAT_GROUP_MAP)
        op->config.needs |= MOE_NEEDS_COLUMN_ORDER;
    if (activation->alpha != 1 || activation->limit != 0 || activation->up_offset != 0)
        op->config.needs |= MOE_NEEDS_CLAMPS;
    if (activation->flags & MOE_ACTIVATION_LIMIT_AFTER)
        op->config.needs |= MOE_NEEDS_LIMIT_AFTER;
    return op;
}

/* Makes a bank take ids, all of which it skips so far. */
static moe_status start_routing(const cutter *c, moe_op *bank, moe_error *error)
{
    const moe_layer_config *layer = c->layer;
    bank->experts.top_k = layer->top_k;
    bank->experts.num_ids = moe_count_ids(layer);
    bank->config.needs |= MOE_NEEDS_EXPERT_MAP;
    if (layer->flags & MOE_LAYER_WEIGHT_ON_INPUT)
        bank->config.needs |= MOE_NEEDS_WEIGHT_ON_INPUT;
    const size_t bytes = MOE_MAX(layer->num_experts, layer->num_ids) * sizeof *bank->expert_map;
    bank->expert_map = malloc(bytes);
    if (!bank->expert_map)
        return moe_out_of_memory(error, "an expert map");
    memset(bank->expert_map, 0xff, bytes);
    return MOE_OK;
}

static moe_op *find_bank(const moe_ops *ops, const moe_expert_format *format)
{
    for (uint32_t i = 0; i < ops->count; i++) {
        if (same_formats(&ops->list[i].stored, format))
            return &ops->list[i];
    }
    return NULL;
}

static moe_status add_routed(const cutter *c, moe_error *error)
{
    const moe_layer_config *layer = c->layer;
    for (uint32_t expert = c->experts.first; expert < c->experts.first + c->experts.count; expert++) {
        const moe_expert_format *format = format_of(layer, expert);
        moe_op *bank = find_bank(c->ops, format);
        if (!bank) {
            const moe_slice slice = rank_width(layer, layer->intermediate_size, format);
            if (!slice.count)
                continue;
            bank = add_bank(c, MOE_PART_EXPERTS, format, slice);
            bank->routed = slice;
            MOE_TRY(start_routing(c, bank, error));
        }
        bank->expert_map[expert] = (int32_t)bank->experts.num_experts++;
        bank->part.num_experts++;
    }
    moe_op *first = &c->ops->list[0];
    if (first->experts.num_experts == layer->num_experts && !layer->num_ids) {
        free(first->expert_map);
        first->expert_map = NULL;
        first->config.needs &= ~(uint64_t)MOE_NEEDS_EXPERT_MAP;
    }
    return MOE_OK;
}

/* Returns how many pieces the shared expert makes in a bank, and lists them if there is a list. */
static uint32_t cut_pieces(const moe_op *bank, moe_slice rest, moe_slice *pieces)
{
    uint32_t count = 0;
    for (; rest.count; count++) {
        const moe_slice piece = moe_split_piece(rest, bank->stored.down.block_cols, bank->experts.intermediate_size,
                                                bank->experts.format.down.block_cols);
        if (pieces)
            pieces[count] = piece;
        rest.first += piece.count;
        rest.count -= piece.count;
    }
    return count;
}

static moe_status add_shared(const cutter *c, moe_part_kind part, moe_error *error)
{
    const moe_shared_expert *shared = c->layer->shared;
    moe_op *bank = part == MOE_PART_EXPERTS ? find_bank(c->ops, &shared->format) : NULL;
    const int alone = !bank;
    if (alone)
        bank = add_bank(c, part, &shared->format, c->shared);

    const uint32_t count = alone ? 1 : cut_pieces(bank, c->shared, NULL);
    bank->pieces = calloc(MOE_MAX(count, 1), sizeof *bank->pieces);
    if (!bank->pieces)
        return moe_out_of_memory(error, "the shared expert's pieces");
    bank->pieces[0] = c->shared;
    if (!alone)
        cut_pieces(bank, c->shared, bank->pieces);
    bank->experts.num_shared = count;
    bank->shared_width = shared->intermediate_size;
    bank->config.needs |= MOE_NEEDS_SHARED;
    return MOE_OK;
}

/* Only a plugin can write device memory on the host's stream. So a rank with nothing to compute gets one expert of
 * zeros that no id picks, and its backend clears the output. */
static moe_status add_stand_in(const cutter *c, moe_error *error)
{
    const moe_expert_format *format = format_of(c->layer, 0);
    const uint32_t width = MOE_MAX(moe_block_describe(format->down.element).cols, STAND_IN_WIDTH);
    moe_op *bank = add_bank(c, MOE_PART_EXPERTS, format, (moe_slice){0, width});
    bank->experts.num_experts = 1;
    bank->part.intermediate_size = 0;
    return start_routing(c, bank, error);
}

static uint64_t needs_of(const moe_router *router)
{
    const int scales = router->flags & MOE_ROUTER_EXPERT_SCALES || router->logit_scaling != 1;
    return (router->scoring == MOE_SCORE_SQRT_SOFTPLUS ? MOE_NEEDS_SQRT_SOFTPLUS : 0) |
           (router->vocab_size ? MOE_NEEDS_TOKEN_TABLE : 0) | (scales ? MOE_NEEDS_ROUTER_SCALING : 0) |
           (router->num_image_tokens ? MOE_NEEDS_IMAGE_BIAS : 0) | (router->logit_cap != 0 ? MOE_NEEDS_LOGIT_CAP : 0) |
           (router->flags & MOE_ROUTER_CHOOSE_BY_LOGIT ? MOE_NEEDS_CHOICE_BY_LOGIT : 0);
}

static void add_router(const cutter *c)
{
    const moe_layer_config *layer = c->layer;
    const int shared_gate = c->shared.count && layer->shared->flags & MOE_SHARED_GATED;
    const int normalizes = (layer->flags & MOE_LAYER_NORMALIZE_INPUT) != 0;
    if (!layer->router && !shared_gate && !normalizes)
        return;
    moe_op *op = add_op(c, MOE_PART_ROUTER, MOE_OP_ROUTE);
    op->route = MOE_INIT(moe_route_config, .hidden_size = layer->hidden_size,
                         .num_experts = moe_count_ids(layer) + layer->num_identity_experts, .top_k = layer->top_k,
                         .shared_gate = (uint32_t)shared_gate, .input_norm_epsilon = layer->input_norm_epsilon);
    if (normalizes)
        op->config.needs |= MOE_NEEDS_INPUT_NORM;
    if (!layer->router)
        return;
    op->router = *layer->router;
    op->router.format = op->router.flags & MOE_ROUTER_INPUT_SCALES
                            ? (moe_format){.element = MOE_F32}
                            : moe_format_settle(layer->router->format, layer->hidden_size);
    op->stored.up = layer->router->format;
    op->config.needs |= needs_of(layer->router);
}

static int is_first_rank(const moe_layer_config *layer)
{
    return layer->tp_rank == 0 && layer->ep_rank == 0;
}

/* To a plugin it is a route op that only normalizes. Every rank is given the same total, so all but the first get a
 * weight of zeros, and their outputs still add up. */
static void add_sum_norm(const cutter *c)
{
    moe_op *op = add_op(c, MOE_PART_SUM_NORM, MOE_OP_ROUTE);
    op->route = MOE_INIT(moe_route_config, .hidden_size = moe_routed_size(c->layer), .num_experts = 1, .top_k = 1,
                         .input_norm_epsilon = c->layer->sum_norm_epsilon);
    op->config.needs |= MOE_NEEDS_INPUT_NORM;
    op->adds_bias = is_first_rank(c->layer);
}

static void add_identity_experts(const cutter *c)
{
    const moe_layer_config *layer = c->layer;
    moe_op *op = add_op(c, MOE_PART_IDENTITY_EXPERTS, MOE_OP_ROUTE);
    op->route = MOE_INIT(moe_route_config, .hidden_size = layer->hidden_size,
                         .num_experts = layer->num_experts + layer->num_identity_experts, .top_k = layer->top_k,
                         .num_identity_experts = layer->num_identity_experts);
    op->config.needs |= MOE_NEEDS_IDENTITY_EXPERTS | MOE_NEEDS_ACCUMULATE;
}

static void add_projection(const cutter *c, moe_part_kind part)
{
    const moe_layer_config *layer = c->layer;
    const int in = part == MOE_PART_LATENT_IN;
    const moe_latent *latent = layer->latent;
    moe_op *op = add_op(c, part, MOE_OP_LINEAR);
    moe_op_set_matrix(op, in ? &latent->in : &latent->out, in ? latent->size : layer->hidden_size,
                      in ? layer->hidden_size : latent->size, (latent->flags & MOE_LATENT_BIAS) != 0);
    op->adds_bias = in || is_first_rank(layer);
}

moe_status moe_ops_create(moe_ops *ops, const moe_layer_config *layer, const moe_device_info *device, moe_error *error)
{
    /* Beside the banks: the shared expert, the router, the norm, and two projections or the identity experts. */
    *ops = (moe_ops){.list = calloc(layer->num_formats + 5, sizeof(moe_op)), .fused = fuses(layer)};
    if (!ops->list)
        return moe_out_of_memory(error, "the parts of a layer");
    cutter c = {ops, layer, device, moe_split_evenly(layer->num_experts, layer->ep_rank, layer->ep_size), {0, 0}};
    if (layer->shared && layer->ep_rank == 0)
        c.shared = rank_width(layer, layer->shared->intermediate_size, &layer->shared->format);

    if (!(layer->flags & MOE_LAYER_NO_ROUTED_EXPERTS))
        MOE_TRY(add_routed(&c, error));
    if (c.shared.count && ops->fused)
        MOE_TRY(add_shared(&c, MOE_PART_EXPERTS, error));
    if (!ops->count)
        MOE_TRY(add_stand_in(&c, error));
    if (c.shared.count && !ops->fused)
        MOE_TRY(add_shared(&c, MOE_PART_SHARED, error));
    add_router(&c);
    if (layer->latent) {
        add_projection(&c, MOE_PART_LATENT_IN);
        add_projection(&c, MOE_PART_LATENT_OUT);
    }
    if (layer->flags & MOE_LAYER_NORMALIZE_SUM)
        add_sum_norm(&c);
    if (layer->num_identity_experts && is_first_rank(layer))
        add_identity_experts(&c);
    for (uint32_t i = 0; i < ops->count; i++)
        moe_op_finish(&ops->list[i], layer);
    return MOE_OK;
}

void moe_ops_free(moe_ops *ops)
{
    for (uint32_t i = 0; i < ops->count; i++) {
        moe_op *op = &ops->list[i];
        for (uint32_t v = 0; v < op->num_verdicts; v++)
            free((void *)op->verdicts[v].refusal);
        free(op->verdicts);
        free(op->expert_map);
        free(op->pieces);
    }
    free(ops->list);
}
