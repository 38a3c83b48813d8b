/* A bank of experts: output[t] = the sum over the token's pairs of weight * down * activation(gate * x, up * x). */
#include "reference.h"

/* Tokens are summed this many at a time, which bounds the workspace. All are read before any is written. */
#define BLOCK_TOKENS 64

/* Tokens that have picked one expert. */
typedef struct picks {
    uint32_t count;
    uint32_t tokens[LANES];
    double input_weights[LANES];
    double output_weights[LANES];
} picks;

/* A block of tokens on its way through the bank. */
typedef struct block {
    const reference_op *op;
    const moe_op_args *args;
    uint32_t first_token;
    uint32_t num_tokens;
    lanes *vectors; /* [hidden]: an expert's input, and then its output */
    lanes *gate;    /* [intermediate] */
    lanes *up;
    double *sums; /* [tokens][hidden] */
} block;

static int is_gated(const moe_experts_config *bank)
{
    return !(bank->activation.flags & MOE_ACTIVATION_UNGATED);
}

/* The matrices are in the order of their roles. */
static uint64_t plan_experts(const moe_op_config *config, matrix_slots matrices[OP_MATRICES])
{
    const moe_experts_config *bank = config->experts;
    const uint32_t hidden = bank->hidden_size;
    const uint32_t width = bank->intermediate_size;
    if (is_gated(bank))
        matrices[MOE_ROLE_GATE] = (matrix_slots){MOE_ROLE_GATE, &bank->format.gate, width, hidden, {0}};
    matrices[MOE_ROLE_UP] = (matrix_slots){MOE_ROLE_UP, &bank->format.up, width, hidden, {0}};
    matrices[MOE_ROLE_DOWN] = (matrix_slots){MOE_ROLE_DOWN, &bank->format.down, hidden, width, {0}};
    return (hidden + 2 * (uint64_t)width) * sizeof(lanes) + (uint64_t)BLOCK_TOKENS * hidden * sizeof(double);
}

static double apply_function(const moe_activation *activation, double v)
{
    switch (activation->function) {
    case MOE_GELU:
        return v / 2 * erfc(-v * M_SQRT1_2);
    case MOE_GELU_TANH:
        return v / 2 * (1 + tanh(sqrt(2 / M_PI) * (v + 0.044715 * v * v * v)));
    case MOE_RELU2:
        return v < 0 ? 0 : v * v;
    default:
        return v / (1 + exp(-activation->alpha * v));
    }
}

/* Unlike fmin, it lets a NaN through. */
static double at_most(double value, double limit)
{
    return limit != 0 && value > limit ? limit : value;
}

static double soft_cap(double value, double cap)
{
    return cap != 0 ? cap * tanh(value / cap) : value;
}

static double activate(const moe_activation *activation, double gate, double up)
{
    const double limit = activation->limit;
    if (activation->flags & MOE_ACTIVATION_UNGATED)
        return apply_function(activation, at_most(up, limit));
    if (activation->function == MOE_SITU)
        return soft_cap(gate, activation->gate_cap) / (1 + exp(-gate)) * soft_cap(up, activation->up_cap);
    const double clamped_up = -at_most(-at_most(up, limit), limit);
    if (activation->flags & MOE_ACTIVATION_LIMIT_AFTER)
        return at_most(apply_function(activation, gate), limit) * (clamped_up + activation->up_offset);
    return apply_function(activation, at_most(gate, limit)) * (clamped_up + activation->up_offset);
}

static void load_tokens(const block *b, const matrix *m, const picks *picked)
{
    const moe_op_config *config = b->op->config;
    if (b->args->input_codes) {
        for (uint32_t lane = 0; lane < picked->count; lane++)
            decode_input(b->args, m, picked->tokens[lane], b->vectors, lane);
        return;
    }
    for (uint32_t lane = 0; lane < picked->count; lane++) {
        for (uint64_t i = 0; i < m->cols; i++)
            b->vectors[i][lane] =
                moe_load_float(config->dtype, b->args->input, (uint64_t)picked->tokens[lane] * m->cols + i);
    }
    quantize_inputs(config, m, b->vectors, picked->count);
}

/* Gate and up may declare their inputs differently, so each starts from the tokens. */
static void project_tokens(const block *b, const matrix *m, const picks *picked, lanes *outputs)
{
    const moe_op_config *config = b->op->config;
    const double input_scale = b->args->input_codes ? b->args->input_global_scale : m->input_scale;
    matrix unbiased = *m;
    unbiased.bias = NULL;
    load_tokens(b, m, picked);
    matrix_multiply(&unbiased, *b->vectors, picked->count, *outputs, config->device->compute_units);
    for (uint32_t row = 0; row < m->rows; row++) {
        for (uint32_t lane = 0; lane < picked->count; lane++)
            outputs[row][lane] =
                round_sum(config, m, input_scale, outputs[row][lane]) * picked->input_weights[lane] + m->bias[row];
    }
}

/* Gate and up have one input, so they quantize it once, with the scale that clips less. */
static void share_input_scales(matrix *gate, matrix *up)
{
    if (gate->format && up->format && gate->format->flags & up->format->flags & MOE_FORMAT_STATIC_INPUT)
        gate->input_scale = up->input_scale = fmaxf(gate->input_scale, up->input_scale);
}

static void run_expert(const block *b, uint32_t expert, const picks *picked)
{
    const moe_op_config *config = b->op->config;
    const moe_experts_config *bank = config->experts;
    const uint64_t hidden = bank->hidden_size;
    const uint32_t threads = config->device->compute_units;
    matrix matrices[OP_MATRICES];
    for (int role = 0; role < OP_MATRICES; role++)
        matrices[role] = matrix_in_slot(&b->op->matrices[role], expert);
    share_input_scales(&matrices[MOE_ROLE_GATE], &matrices[MOE_ROLE_UP]);

    if (is_gated(bank))
        project_tokens(b, &matrices[MOE_ROLE_GATE], picked, b->gate);
    project_tokens(b, &matrices[MOE_ROLE_UP], picked, b->up);
    for (uint32_t i = 0; i < bank->intermediate_size; i++) {
        for (uint32_t lane = 0; lane < picked->count; lane++)
            b->up[i][lane] = activate(&bank->activation, is_gated(bank) ? b->gate[i][lane] : 0, b->up[i][lane]);
    }
    quantize_inputs(config, &matrices[MOE_ROLE_DOWN], b->up, picked->count);
    matrix_multiply(&matrices[MOE_ROLE_DOWN], *b->up, picked->count, *b->vectors, threads);
    for (uint32_t lane = 0; lane < picked->count; lane++) {
        double *sums = b->sums + (picked->tokens[lane] - b->first_token) * hidden;
        for (uint64_t i = 0; i < hidden; i++)
            sums[i] += picked->output_weights[lane] * b->vectors[i][lane];
    }
}

static void add_pick(const block *b, uint32_t expert, picks *picked, uint32_t token, double weight, int on_input)
{
    picked->tokens[picked->count] = token;
    picked->input_weights[picked->count] = on_input ? weight : 1;
    picked->output_weights[picked->count] = on_input ? 1 : weight;
    if (++picked->count == LANES) {
        run_expert(b, expert, picked);
        picked->count = 0;
    }
}

/* The bank's expert for an id, or -1. */
static int64_t expert_of(const reference_op *op, int32_t id)
{
    if (id < 0 || (uint32_t)id >= op->config->experts->num_ids)
        return -1;
    return op->expert_map ? op->expert_map[id] : id;
}

static void add_expert(const block *b, uint32_t expert)
{
    const moe_experts_config *bank = b->op->config->experts;
    const moe_op_args *args = b->args;
    const int on_input = (b->op->config->needs & MOE_NEEDS_WEIGHT_ON_INPUT) != 0;
    picks picked = {0};

    for (uint32_t token = b->first_token; token < b->first_token + b->num_tokens; token++) {
        if (expert >= bank->num_experts)
            add_pick(b, expert, &picked, token, args->shared_weights ? args->shared_weights[token] : 1, 0);
        for (uint64_t pair = (uint64_t)token * bank->top_k; pair < (token + 1ULL) * bank->top_k; pair++) {
            if (expert_of(b->op, args->expert_ids[pair]) == expert)
                add_pick(b, expert, &picked, token, args->expert_weights[pair], on_input);
        }
    }
    if (picked.count)
        run_expert(b, expert, &picked);
}

static void run_experts(const reference_op *op, const moe_op_args *args)
{
    const moe_op_config *config = op->config;
    const moe_experts_config *bank = config->experts;
    const int accumulate = (config->needs & MOE_NEEDS_ACCUMULATE) != 0;
    block b = {.op = op, .args = args, .vectors = args->workspace};
    b.gate = b.vectors + bank->hidden_size;
    b.up = b.gate + bank->intermediate_size;
    b.sums = (double *)(b.up + bank->intermediate_size);

    for (; b.first_token < args->num_tokens; b.first_token += BLOCK_TOKENS) {
        b.num_tokens = MOE_MIN(args->num_tokens - b.first_token, BLOCK_TOKENS);
        const uint64_t first = (uint64_t)b.first_token * bank->hidden_size;
        const uint64_t count = (uint64_t)b.num_tokens * bank->hidden_size;
        for (uint64_t i = 0; i < count; i++)
            b.sums[i] = accumulate ? moe_load_float(config->dtype, args->output, first + i) : 0;
        for (uint32_t expert = 0; expert < bank->num_experts + bank->num_shared; expert++)
            add_expert(&b, expert);
        for (uint64_t i = 0; i < count; i++)
            moe_store_float(config->dtype, args->output, first + i, (float)b.sums[i]);
    }
}

const op_kind experts_kind = {plan_experts, run_experts};
