/* What follows from an op's fields. cut.c and single.c fill them in. */
#include "runtime/op.h"

#include "base/blocks.h"
#include "base/fp8_inputs.h"
#include "quant/format.h"

moe_op moe_op_start(const moe_layer_config *layer, const moe_device_info *device, moe_part_kind part, moe_op_kind kind)
{
    moe_op op = {.part = MOE_INIT(moe_part, .kind = part),
                 .adds_bias = 1,
                 .may_quantize = (layer->flags & MOE_LAYER_QUANTIZE) != 0,
                 .bound = part == MOE_PART_EXPERTS};
    op.config =
        MOE_INIT(moe_op_config, .kind = kind, .dtype = layer->dtype, .max_tokens = layer->max_tokens,
                 .needs = layer->flags & MOE_LAYER_BATCH_INVARIANT ? MOE_NEEDS_BATCH_INVARIANCE : 0, .device = device);
    if (layer->flags & MOE_LAYER_MUTABLE)
        op.config.needs |= MOE_NEEDS_MUTABLE;
    if (kind != MOE_OP_ROUTE && layer->flags & MOE_LAYER_ALLOW_INT8_INPUTS)
        op.config.flags = MOE_OP_ALLOW_INT8_INPUTS;
    if (kind != MOE_OP_ROUTE && layer->flags & MOE_LAYER_KEEP_INPUTS)
        op.config.flags = MOE_OP_KEEP_INPUTS;
    return op;
}

static uint64_t needs_of(const moe_format *format)
{
    return (moe_is_block_type(format->element) ? MOE_NEEDS_BLOCK_TYPES : 0) |
           (moe_is_low_bit(format->element) ? MOE_NEEDS_LOW_BIT_INTEGERS : 0);
}

void moe_op_finish(moe_op *op, const moe_layer_config *layer)
{
    const moe_expert_format *bank = &op->experts.format;
    op->config.needs |= needs_of(&bank->gate) | needs_of(&bank->up) | needs_of(&bank->down) |
                        needs_of(&op->linear.format) | needs_of(&op->router.format);
    if (layer->flags & MOE_LAYER_QUANTIZE_INPUTS && moe_op_declares_inputs(op))
        op->config.needs |= MOE_NEEDS_QUANTIZED_INPUTS;
    if (layer->flags & MOE_LAYER_INPUT_CODES && op->part.kind == MOE_PART_EXPERTS)
        op->config.needs |= moe_takes_fp8_codes(&op->stored.up) ? MOE_NEEDS_FP8_INPUT_CODES : MOE_NEEDS_INPUT_CODES;
    moe_op_link(op);
}

void moe_op_set_matrix(moe_op *op, const moe_format *format, uint32_t rows, uint32_t cols, int bias)
{
    op->stored.up = *format;
    op->linear = MOE_INIT(moe_linear_config, .input_size = cols, .output_size = rows,
                          .format = moe_format_settle(*format, cols));
    if (bias)
        op->config.needs |= MOE_NEEDS_BIAS;
    if (op->linear.format.flags & MOE_FORMAT_GROUP_MAP)
        op->config.needs |= MOE_NEEDS_COLUMN_ORDER;
}

moe_role moe_op_linear_role(const moe_op *op)
{
    if (op->part.kind == MOE_PART_LINEAR)
        return MOE_ROLE_LINEAR;
    return op->part.kind == MOE_PART_LATENT_IN ? MOE_ROLE_LATENT_IN : MOE_ROLE_LATENT_OUT;
}

void moe_op_link(moe_op *op)
{
    moe_op_config *config = &op->config;
    config->experts = config->kind == MOE_OP_EXPERTS ? &op->experts : NULL;
    config->route = config->kind == MOE_OP_ROUTE ? &op->route : NULL;
    config->linear = config->kind == MOE_OP_LINEAR ? &op->linear : NULL;
    config->silu_quantize = config->kind == MOE_OP_SILU_QUANTIZE ? &op->silu_quantize : NULL;
    op->experts.expert_map = op->expert_map;
    op->route.router = op->router.struct_size ? &op->router : NULL;
}

const char *moe_op_name(const moe_op *op)
{
    static const char *const names[] = {[MOE_PART_EXPERTS] = "the routed experts",
                                        [MOE_PART_SHARED] = "the shared expert",
                                        [MOE_PART_ROUTER] = "the router",
                                        [MOE_PART_LATENT_IN] = "the latent input projection",
                                        [MOE_PART_LATENT_OUT] = "the latent output projection",
                                        [MOE_PART_LINEAR] = "the linear op",
                                        [MOE_PART_SILU_QUANTIZE] = "SiLU-mul-quantize",
                                        [MOE_PART_SUM_NORM] = "the norm of the sum",
                                        [MOE_PART_IDENTITY_EXPERTS] = "the identity experts"};
    return names[op->part.kind];
}

moe_op_sizes moe_op_measure(const moe_op *op, const moe_backend *backend, uint32_t num_tokens)
{
    moe_op_sizes sizes = {.struct_size = sizeof sizes};
    backend->plugin.measure(&op->config, num_tokens, &sizes);
    return sizes;
}

uint32_t moe_op_slots(const moe_op *op)
{
    return op->config.kind == MOE_OP_EXPERTS ? op->experts.num_experts + op->experts.num_shared : 1;
}

uint64_t moe_op_map_bytes(const moe_op *op)
{
    return op->expert_map ? op->experts.num_ids * sizeof *op->expert_map : 0;
}

int32_t moe_op_slot_of(const moe_op *op, uint32_t expert)
{
    if (!op->routed.count)
        return -1;
    return op->expert_map ? op->expert_map[expert] : (int32_t)expert;
}

int moe_op_declares_inputs(const moe_op *op)
{
    const moe_expert_format *bank = &op->experts.format;
    return bank->gate.input_element || bank->up.input_element || bank->down.input_element ||
           op->linear.format.input_element;
}

static moe_need whole(const moe_op *op, uint32_t rows, uint32_t cols, const moe_format *format, int bias)
{
    return (moe_need){{rows, cols, format, bias, op->may_quantize}, {0, rows}, {0, cols}};
}

static moe_slice shared_slice(const moe_op *op)
{
    if (!op->experts.num_shared)
        return (moe_slice){0, 0};
    const moe_slice last = op->pieces[op->experts.num_shared - 1];
    return (moe_slice){op->pieces[0].first, last.first + last.count - op->pieces[0].first};
}

static moe_need bank_need(const moe_op *op, moe_role role)
{
    const int shared = role >= MOE_ROLE_SHARED_GATE;
    const moe_role projection = shared ? (moe_role)(role - MOE_ROLE_SHARED_GATE) : role;
    const moe_slice slice = shared ? shared_slice(op) : op->routed;
    const uint32_t width = shared ? op->shared_width : op->routed_width;
    const uint32_t hidden = op->experts.hidden_size;
    const int bias = (op->config.needs & MOE_NEEDS_BIAS) != 0;
    if (projection > MOE_ROLE_DOWN || !slice.count ||
        (projection == MOE_ROLE_GATE && !moe_is_gated(&op->experts.activation)))
        return (moe_need){0};

    if (projection == MOE_ROLE_DOWN) {
        moe_need need = whole(op, hidden, width, &op->stored.down, bias);
        need.cols = slice;
        return need;
    }
    moe_need need = whole(op, width, hidden, projection == MOE_ROLE_GATE ? &op->stored.gate : &op->stored.up, bias);
    need.rows = slice;
    return need;
}

static moe_need route_need(const moe_op *op, moe_role role)
{
    const moe_route_config *route = &op->route;
    const uint32_t flags = op->router.flags;
    const moe_role norm = op->part.kind == MOE_PART_SUM_NORM ? MOE_ROLE_SUM_NORM : MOE_ROLE_INPUT_NORM;
    if ((role == MOE_ROLE_SHARED_WEIGHT && route->shared_gate) ||
        (role == MOE_ROLE_ROUTER_SCALES && flags & MOE_ROUTER_INPUT_SCALES) ||
        (role == norm && op->config.needs & MOE_NEEDS_INPUT_NORM))
        return whole(op, 1, route->hidden_size, NULL, 0);
    if (role == MOE_ROLE_ROUTER && route->router)
        return whole(op, route->num_experts, route->hidden_size, &op->stored.up, (flags & MOE_ROUTER_LOGIT_BIAS) != 0);
    if ((role == MOE_ROLE_CHOICE_BIAS && flags & MOE_ROUTER_CHOICE_BIAS) ||
        (role == MOE_ROLE_EXPERT_SCALES && flags & MOE_ROUTER_EXPERT_SCALES) ||
        (role == MOE_ROLE_IMAGE_BIAS && op->router.num_image_tokens))
        return whole(op, 1, route->num_experts, NULL, 0);
    if (role == MOE_ROLE_TOKEN_TABLE && op->router.vocab_size)
        return whole(op, op->router.vocab_size, route->top_k, NULL, 0);
    return (moe_need){0};
}

moe_need moe_op_need(const moe_op *op, moe_role role)
{
    if (op->config.kind == MOE_OP_EXPERTS)
        return bank_need(op, role);
    if (op->config.kind == MOE_OP_ROUTE)
        return route_need(op, role);
    if (op->config.kind != MOE_OP_LINEAR || role != moe_op_linear_role(op))
        return (moe_need){0};
    return whole(op, op->linear.output_size, op->linear.input_size, &op->stored.up,
                 (op->config.needs & MOE_NEEDS_BIAS) != 0);
}

uint64_t moe_op_stored_bytes(const moe_op *op)
{
    uint64_t bytes = 0;
    for (int role = 0; role < MOE_NUM_ROLES; role++) {
        const moe_need need = moe_op_need(op, (moe_role)role);
        const uint64_t copies = role <= MOE_ROLE_DOWN ? op->experts.num_experts : 1;
        bytes += copies * moe_format_bytes(need.expected.format, need.rows.count, need.cols.count);
    }
    return bytes;
}
