/* The experts op. One thread sorts the pairs by expert, and then a team runs four steps with barriers between:
 * encode the inputs; gate, up and the activation, straight into down's records; down; each token's weighted sum. */
#include "base/try.h"
#include "batches.h"
#include "memory.h"

/* A longer run is cut into passes of this size, which still leave each expert of any model dozens of tokens. */
static const uint64_t PASS_BYTES = 256 << 20;

static const uint32_t SKIPPED = UINT32_MAX;

/* Where the result of one of a token's slots is. */
typedef struct slot {
    uint32_t batch; /* while the pairs are sorted, the expert; or SKIPPED */
    uint32_t pair;
    float weight;
} slot;

typedef struct expert_cursor {
    uint32_t batch;
    uint32_t pair; /* at first, the count of the expert's pairs */
} expert_cursor;

typedef struct pass {
    const cpu_op *op;
    const moe_op_args *args;
    uint32_t first_token;
    uint32_t tokens;
    uint32_t token_slots;
    cpu_batches batches;
    expert_cursor *cursors;
    slot *slots; /* [tokens][token_slots] */
    uint32_t *pair_tokens;
    float *multipliers;
    float *rounded; /* [pairs][padded columns], if inputs are rounded to FP8 */
    uint8_t *up_records;
    uint8_t *gate_records; /* the same, unless the gate needs its own */
    uint8_t *down_records;
    float *sums; /* [batches][panels][tokens][32]. They take the place of up's records, which are dead by then. */
} pass;

static bool is_gated(const moe_experts_config *bank)
{
    return !(bank->activation.flags & MOE_ACTIVATION_UNGATED);
}

static bool gate_reads_apart(const moe_op_config *config)
{
    const moe_format *gate = &config->experts->format.gate;
    const moe_format *up = &config->experts->format.up;
    return gate->element != up->element || gate->block_cols != up->block_cols ||
           (config->needs & (MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_QUANTIZED_INPUTS));
}

static uint64_t rounded_pair_bytes(const moe_op_config *config)
{
    const uint32_t widest = MOE_MAX(config->experts->hidden_size, config->experts->intermediate_size);
    return config->needs & MOE_NEEDS_QUANTIZED_INPUTS ? cpu_pair_bytes(widest) : 0;
}

static uint32_t most_pass_tokens(const moe_op_config *config)
{
    const moe_experts_config *bank = config->experts;
    const uint64_t pair_bytes = cpu_pair_bytes(bank->hidden_size) * (gate_reads_apart(config) ? 2 : 1) +
                                cpu_pair_bytes(bank->intermediate_size) + rounded_pair_bytes(config);
    const uint64_t fitting = PASS_BYTES / (pair_bytes * (bank->top_k + bank->num_shared));
    return (uint32_t)MOE_MAX(fitting, 1);
}

static void place_arrays(const moe_op_config *config, uint32_t tokens, cpu_arena *arena, pass *run)
{
    const moe_experts_config *bank = config->experts;
    const uint64_t experts = bank->num_experts + bank->num_shared;
    const uint64_t pairs = (uint64_t)tokens * (bank->top_k + bank->num_shared);
    run->batches.list = cpu_take(arena, sizeof(cpu_batch) * (experts + pairs / CPU_BATCH_TOKENS));
    run->cursors = cpu_take(arena, sizeof(expert_cursor) * experts);
    run->slots = cpu_take(arena, sizeof(slot) * pairs);
    run->pair_tokens = cpu_take(arena, sizeof(uint32_t) * pairs);
    run->multipliers = cpu_take(arena, config->needs & MOE_NEEDS_WEIGHT_ON_INPUT ? sizeof(float) * pairs : 0);
    run->rounded = cpu_take(arena, pairs * rounded_pair_bytes(config));
    run->up_records = cpu_take(arena, pairs * cpu_pair_bytes(bank->hidden_size));
    run->gate_records =
        gate_reads_apart(config) ? cpu_take(arena, pairs * cpu_pair_bytes(bank->hidden_size)) : run->up_records;
    run->down_records = cpu_take(arena, pairs * cpu_pair_bytes(bank->intermediate_size));
    run->sums = (float *)run->up_records;
}

static slot read_slot(const pass *run, uint64_t token, uint32_t index)
{
    const moe_experts_config *bank = run->op->config->experts;
    const moe_op_args *args = run->args;
    if (index >= bank->top_k)
        return (slot){.batch = bank->num_experts + index - bank->top_k,
                      .weight = args->shared_weights ? args->shared_weights[token] : 1};
    const uint32_t id = (uint32_t)args->expert_ids[token * bank->top_k + index];
    if (id >= bank->num_ids || (run->op->expert_map && run->op->expert_map[id] < 0))
        return (slot){.batch = SKIPPED};
    return (slot){.batch = run->op->expert_map ? (uint32_t)run->op->expert_map[id] : id,
                  .weight = args->expert_weights[token * bank->top_k + index]};
}

/* Gives a slot its expert's next pair. */
static void place_pair(pass *run, uint32_t token, slot *entry)
{
    const bool is_routed = entry->batch < run->op->config->experts->num_experts;
    expert_cursor *cursor = &run->cursors[entry->batch];
    const cpu_batch *batch = &run->batches.list[cursor->batch];
    cursor->batch += cursor->pair == batch->first_pair + batch->tokens;
    entry->batch = cursor->batch;
    entry->pair = cursor->pair++;
    run->pair_tokens[entry->pair] = token;
    if (run->multipliers) {
        run->multipliers[entry->pair] = is_routed ? entry->weight : 1;
        entry->weight = is_routed ? 1 : entry->weight;
    }
}

static void sort_pairs(pass *run)
{
    const moe_experts_config *bank = run->op->config->experts;
    const uint32_t experts = bank->num_experts + bank->num_shared;
    const uint32_t end_token = run->first_token + run->tokens;
    memset(run->cursors, 0, sizeof *run->cursors * experts);
    slot *entry = run->slots;
    for (uint32_t token = run->first_token; token < end_token; token++) {
        for (uint32_t index = 0; index < run->token_slots; index++, entry++) {
            *entry = read_slot(run, token, index);
            if (entry->batch != SKIPPED)
                run->cursors[entry->batch].pair++;
        }
    }
    run->batches.count = run->batches.pairs = 0;
    for (uint32_t expert = 0; expert < experts; expert++) {
        const uint32_t tokens = run->cursors[expert].pair;
        run->cursors[expert] = (expert_cursor){.batch = run->batches.count, .pair = run->batches.pairs};
        cpu_add_batches(&run->batches, expert, tokens);
    }
    entry = run->slots;
    for (uint32_t token = run->first_token; token < end_token; token++) {
        for (uint32_t index = 0; index < run->token_slots; index++, entry++) {
            if (entry->batch != SKIPPED)
                place_pair(run, token, entry);
        }
    }
}

static void multiply(const cpu_op *op, const cpu_projection *projection, const cpu_batch *batch, uint32_t panel,
                     const uint8_t *records, float *sums)
{
    const cpu_matrix matrix = cpu_matrix_of(projection, batch->expert);
    op->kernels->multiply(&projection->layout, &matrix, panel,
                          records + batch->first_pair * cpu_pair_bytes(projection->layout.cols), batch->tokens, sums);
}

static void activate_panel(const pass *run, const cpu_batch *batch, uint32_t panel)
{
    const cpu_op *op = run->op;
    const moe_experts_config *bank = op->config->experts;
    _Alignas(CPU_LINE_BYTES) float gate[CPU_BATCH_TOKENS * CPU_PANEL_ROWS];
    _Alignas(CPU_LINE_BYTES) float up[CPU_BATCH_TOKENS * CPU_PANEL_ROWS];
    if (is_gated(bank))
        multiply(op, &op->gate, batch, panel, run->gate_records, gate);
    multiply(op, &op->up, batch, panel, run->up_records, up);
    /* Rows of padding are 0, and every activation keeps them so. */
    op->kernels->activate(&bank->activation, is_gated(bank) ? gate : NULL, up, batch->tokens * CPU_PANEL_ROWS);

    /* An FP8 group spans panels, so its values wait for the others. */
    if (cpu_rounds_inputs(op->config, &op->down.spec.format)) {
        float *rows = run->rounded + (size_t)panel * CPU_PANEL_ROWS;
        for (size_t t = 0; t < batch->tokens; t++)
            memcpy(rows + (batch->first_pair + t) * op->down.layout.padded_cols, up + t * CPU_PANEL_ROWS,
                   sizeof(float) * CPU_PANEL_ROWS);
        return;
    }
    const cpu_encoding *encoding = &op->down.layout.input;
    uint8_t *records = run->down_records + batch->first_pair * cpu_pair_bytes(bank->intermediate_size) +
                       cpu_records_offset(encoding, panel * CPU_PANEL_ROWS, batch->tokens);
    for (size_t t = 0; t < batch->tokens; t++)
        op->kernels->encode(encoding, up + t * CPU_PANEL_ROWS, CPU_PANEL_ROWS, records + t * encoding->record_bytes,
                            (uint64_t)batch->tokens * encoding->record_bytes);
}

static float *panel_sums(const pass *run, const cpu_batch *batch, uint64_t panel)
{
    return run->sums +
           ((uint64_t)batch->first_pair * run->op->down.layout.panels + panel * batch->tokens) * CPU_PANEL_ROWS;
}

static void sum_piece(const pass *run, uint32_t token, uint32_t col)
{
    const cpu_op *op = run->op;
    const uint32_t hidden_size = op->down.layout.rows;
    const uint32_t count = MOE_MIN(hidden_size - col, (uint32_t)CPU_PIECE_COLS);
    const uint64_t index = (uint64_t)(run->first_token + token) * hidden_size + col;
    _Alignas(CPU_LINE_BYTES) float totals[CPU_PIECE_COLS] = {0};
    if (op->config->needs & MOE_NEEDS_ACCUMULATE)
        cpu_load_values(op, op->config->dtype, run->args->output, index, count, totals);
    const slot *slots = run->slots + (size_t)token * run->token_slots;
    for (const slot *entry = slots; entry < slots + run->token_slots; entry++) {
        if (entry->batch == SKIPPED)
            continue;
        const cpu_batch *batch = &run->batches.list[entry->batch];
        const float *sums =
            panel_sums(run, batch, col / CPU_PANEL_ROWS) + (size_t)(entry->pair - batch->first_pair) * CPU_PANEL_ROWS;
        op->kernels->add_scaled(totals, entry->weight, sums, (uint64_t)batch->tokens * CPU_PANEL_ROWS,
                                (uint32_t)moe_round_up(count, CPU_PANEL_ROWS));
    }
    cpu_store_values(op, op->config->dtype, run->args->output, index, count, totals);
}

static void run_pass(const pass *run)
{
    const cpu_op *op = run->op;
    const cpu_layout *down = &op->down.layout;
    const moe_op_args *args = run->args;
    const cpu_inputs inputs = {.rows = args->input_codes ? args->input_codes : args->input,
                               .type = args->input_codes ? MOE_FP8_E4M3 : op->config->dtype,
                               .args = args,
                               .stride = down->rows,
                               .tokens = run->pair_tokens,
                               .multipliers = run->multipliers,
                               .rounded = run->rounded};
    const cpu_inputs activations = {
        .rows = run->rounded, .type = MOE_F32, .stride = down->padded_cols, .rounded = run->rounded};
    const uint64_t pieces = moe_ceil_div(down->rows, CPU_PIECE_COLS);
    cpu_queue first = {.batches = &run->batches, .panels = op->up.layout.panels};
    cpu_queue second = {.batches = &run->batches, .panels = down->panels};

#pragma omp parallel num_threads(cpu_team_size(op, &run->batches, (uint64_t)3 * down->rows * down->cols))
    {
        cpu_encode_inputs(op, &op->up, &run->batches, &inputs, run->up_records);
        if (is_gated(op->config->experts) && run->gate_records != run->up_records)
            cpu_encode_inputs(op, &op->gate, &run->batches, &inputs, run->gate_records);

        cpu_claim claim;
        while (cpu_claim_panels(&first, &claim)) {
            for (uint32_t panel = claim.first_panel; panel < claim.end_panel; panel++)
                activate_panel(run, claim.batch, panel);
        }
#pragma omp barrier
        if (cpu_rounds_inputs(op->config, &op->down.spec.format))
            cpu_encode_inputs(op, &op->down, &run->batches, &activations, run->down_records);
        while (cpu_claim_panels(&second, &claim)) {
            for (uint32_t panel = claim.first_panel; panel < claim.end_panel; panel++)
                multiply(op, &op->down, claim.batch, panel, run->down_records, panel_sums(run, claim.batch, panel));
        }
#pragma omp barrier
        /* Tokens run fastest, since neighbours in a batch have their sums side by side. */
#pragma omp for schedule(static) nowait
        for (uint64_t i = 0; i < pieces * run->tokens; i++)
            sum_piece(run, (uint32_t)(i % run->tokens), (uint32_t)(i / run->tokens) * CPU_PIECE_COLS);
    }
}

static void run_experts(const cpu_op *op, const moe_op_args *args)
{
    const moe_experts_config *bank = op->config->experts;
    const uint64_t passes = moe_ceil_div(args->num_tokens, most_pass_tokens(op->config));
    const uint32_t step = (uint32_t)moe_ceil_div(args->num_tokens, passes);
    pass run = {.op = op, .args = args, .token_slots = bank->top_k + bank->num_shared};
    cpu_arena arena = cpu_workspace_arena(args->workspace);
    place_arrays(op->config, step, &arena, &run);
    for (; run.first_token < args->num_tokens; run.first_token += step) {
        run.tokens = MOE_MIN(step, args->num_tokens - run.first_token);
        sort_pairs(&run);
        run_pass(&run);
    }
}

/* Up, down and then the gate, if there is one. Returns how many. */
static uint32_t list_matrices(const moe_op_config *config, cpu_pack_spec specs[3])
{
    const moe_experts_config *bank = config->experts;
    const uint32_t hidden = bank->hidden_size;
    const uint32_t width = bank->intermediate_size;
    const bool bias = config->needs & MOE_NEEDS_BIAS;
    specs[0] = (cpu_pack_spec){MOE_ROLE_UP, width, hidden, bank->format.up, bias, false};
    specs[1] = (cpu_pack_spec){MOE_ROLE_DOWN, hidden, width, bank->format.down, bias, false};
    specs[2] = (cpu_pack_spec){MOE_ROLE_GATE, width, hidden, bank->format.gate, bias, false};
    return is_gated(bank) ? 3 : 2;
}

static void measure_experts(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes)
{
    cpu_pack_spec specs[3];
    for (uint32_t i = 0, count = list_matrices(config, specs); i < count; i++)
        sizes->slot_bytes += cpu_slot_bytes(&specs[i]);
    pass run;
    cpu_arena arena = cpu_workspace_arena(NULL);
    place_arrays(config, MOE_MIN(num_tokens, most_pass_tokens(config)), &arena, &run);
    sizes->workspace_bytes = arena.used;
    sizes->flags = MOE_SIZES_IN_PLACE; /* a pass encodes all its tokens before it writes any */
}

static moe_status prepare_experts(cpu_op *op, moe_source *source, moe_error *error)
{
    cpu_projection *const projections[3] = {&op->up, &op->down, &op->gate};
    cpu_pack_spec specs[3];
    for (uint32_t i = 0, count = list_matrices(op->config, specs); i < count; i++)
        MOE_TRY(cpu_load(op->config, op->kernels, &specs[i], source, projections[i], error));
    return cpu_host->expert_map(source, &op->expert_map, error);
}

const cpu_op_table cpu_experts_op = {measure_experts, prepare_experts, run_experts};
