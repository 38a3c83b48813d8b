/* The experts op. The calling thread sorts the pairs by expert, and then come four jobs: encode the inputs; gate, up
 * and the activation, which is encoded for down; down; each token's weighted sum. */
#include "base/try.h"
#include "inputs.h"
#include "memory.h"

#include <stdatomic.h>

enum {
    PIECE_COLS = 256, /* of a token's output are summed at a time, on the stack */
    /* With a batch for every so many threads, encoding one batch on one thread holds the others up less than a further
     * job would. */
    MOST_THREADS_PER_BATCH = 2
};

/* About what adding a value takes, when it comes from another core's cache. */
static const double SUM_NS = 0.5;

/* A longer run is cut into passes of this size, which still leave each expert of any model dozens of tokens. */
static const uint64_t PASS_BYTES = 256 << 20;

static const uint32_t SKIPPED = UINT32_MAX;

/* Where the result of one of a token's pairs is. */
typedef struct pair_place {
    uint32_t batch; /* while the pairs are sorted, the expert; or SKIPPED */
    uint32_t pair;
    float weight;
} pair_place;

typedef struct expert_cursor {
    uint32_t batch;
    uint32_t pair; /* at first, the count of the expert's pairs */
} expert_cursor;

typedef struct pass {
    const cpu_op *op;
    const moe_op_args *args;
    uint32_t first_token;
    uint32_t tokens;
    uint32_t token_pairs;
    cpu_batches batches;
    expert_cursor *cursors;
    pair_place *places; /* [tokens][token_pairs] */
    uint32_t *pair_tokens;
    float *multipliers;
    float *floats;                 /* a row for each pair: inputs that pass through FP8, and then the activations */
    _Atomic uint32_t *panels_done; /* of each batch's gate and up */
    cpu_inputs up;
    cpu_inputs gate; /* with the same records, unless it needs its own */
    cpu_inputs down;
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

static uint64_t floats_pair_bytes(const moe_op_config *config)
{
    const bool has_fp8 = config->needs & (MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_FP8_INPUT_CODES);
    return cpu_pair_bytes(MOE_MAX(has_fp8 ? config->experts->hidden_size : 0, config->experts->intermediate_size));
}

static uint32_t most_pass_tokens(const moe_op_config *config)
{
    const moe_experts_config *bank = config->experts;
    const uint64_t pair_bytes = cpu_pair_bytes(bank->hidden_size) * (gate_reads_apart(config) ? 2 : 1) +
                                cpu_pair_bytes(bank->intermediate_size) + floats_pair_bytes(config);
    const uint64_t fitting = PASS_BYTES / (pair_bytes * (bank->top_k + bank->num_shared));
    return (uint32_t)MOE_MAX(fitting, 1);
}

static void place_arrays(const moe_op_config *config, uint32_t tokens, cpu_arena *arena, pass *run)
{
    const moe_experts_config *bank = config->experts;
    const uint64_t experts = bank->num_experts + bank->num_shared;
    const uint64_t pairs = (uint64_t)tokens * (bank->top_k + bank->num_shared);
    const uint64_t batches = experts + pairs / CPU_BATCH_TOKENS;
    run->batches.list = cpu_take(arena, sizeof(cpu_batch) * batches);
    run->panels_done = cpu_take(arena, sizeof *run->panels_done * batches);
    run->cursors = cpu_take(arena, sizeof(expert_cursor) * experts);
    run->places = cpu_take(arena, sizeof(pair_place) * pairs);
    run->pair_tokens = cpu_take(arena, sizeof(uint32_t) * pairs);
    run->multipliers = cpu_take(arena, config->needs & MOE_NEEDS_WEIGHT_ON_INPUT ? sizeof(float) * pairs : 0);
    run->floats = cpu_take(arena, pairs * floats_pair_bytes(config));
    run->up.records = cpu_take(arena, pairs * cpu_pair_bytes(bank->hidden_size));
    run->gate.records =
        gate_reads_apart(config) ? cpu_take(arena, pairs * cpu_pair_bytes(bank->hidden_size)) : run->up.records;
    run->down.records = cpu_take(arena, pairs * cpu_pair_bytes(bank->intermediate_size));
    run->sums = (float *)run->up.records;
}

static pair_place read_pair(const pass *run, uint64_t token, uint32_t index)
{
    const moe_experts_config *bank = run->op->config->experts;
    const moe_op_args *args = run->args;
    if (index >= bank->top_k)
        return (pair_place){.batch = bank->num_experts + index - bank->top_k,
                            .weight = args->shared_weights ? args->shared_weights[token] : 1};
    const uint32_t id = (uint32_t)args->expert_ids[token * bank->top_k + index];
    if (id >= bank->num_ids || (run->op->expert_map && run->op->expert_map[id] < 0))
        return (pair_place){.batch = SKIPPED};
    return (pair_place){.batch = run->op->expert_map ? (uint32_t)run->op->expert_map[id] : id,
                        .weight = args->expert_weights[token * bank->top_k + index]};
}

/* Gives a pair the next place among its expert's. */
static void place_pair(pass *run, uint32_t token, pair_place *entry)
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
    pair_place *entry = run->places;
    for (uint32_t token = run->first_token; token < end_token; token++) {
        for (uint32_t index = 0; index < run->token_pairs; index++, entry++) {
            *entry = read_pair(run, token, index);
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
    entry = run->places;
    for (uint32_t token = run->first_token; token < end_token; token++) {
        for (uint32_t index = 0; index < run->token_pairs; index++, entry++) {
            if (entry->batch != SKIPPED)
                place_pair(run, token, entry);
        }
    }
}

/* Runs of 32 floats lie too far apart for the hardware to see them coming. */
static void prefetch_runs(const float *first, size_t stride, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(first + i * stride, 0, 2);
        __builtin_prefetch(first + i * stride + CPU_LINE_BYTES / sizeof(float), 0, 2);
    }
}

static void activate_panel(const pass *run, const cpu_batch *batch, uint32_t panel, const uint8_t *following)
{
    const cpu_op *op = run->op;
    const moe_experts_config *bank = op->config->experts;
    _Alignas(CPU_LINE_BYTES) float gate[CPU_BATCH_TOKENS * CPU_PANEL_ROWS];
    _Alignas(CPU_LINE_BYTES) float up[CPU_BATCH_TOKENS * CPU_PANEL_ROWS];
    const size_t stride = run->down.stride;
    float *rows = run->floats + batch->first_pair * stride + (size_t)panel * CPU_PANEL_ROWS;
    prefetch_runs(rows, stride, batch->tokens);
    if (is_gated(bank))
        cpu_multiply(&run->gate, batch, panel, cpu_panel_codes(&run->up, batch, panel), gate);
    cpu_multiply(&run->up, batch, panel, following, up);
    op->kernels->activate(&bank->activation, is_gated(bank) ? gate : NULL, up, batch->tokens * CPU_PANEL_ROWS);
    /* Only a whole row shows its outliers, or gives FP8 its scale, so these values wait for the other panels'. */
    for (size_t t = 0; t < batch->tokens; t++)
        memcpy(rows + t * stride, up + t * CPU_PANEL_ROWS, sizeof(float) * CPU_PANEL_ROWS);
}

/* Whether the thread that finishes a batch's activations encodes them, while they are in the cache. */
static bool encodes_at_once(const pass *run)
{
    return run->batches.count * MOST_THREADS_PER_BATCH >= run->op->threads;
}

static void activate_panels(const void *context, cpu_panels panels, cpu_panels next)
{
    const pass *run = context;
    const cpu_inputs *first = is_gated(run->op->config->experts) ? &run->gate : &run->up;
    for (uint32_t panel = panels.first; panel < panels.end; panel++)
        activate_panel(run, panels.batch, panel, cpu_codes_after(first, panels, panel, next));
    _Atomic uint32_t *done = &run->panels_done[panels.batch - run->batches.list];
    const uint32_t count = panels.end - panels.first;
    if (encodes_at_once(run) && atomic_fetch_add(done, count) + count == run->op->up.layout.panels)
        cpu_encode_batch(&run->down, panels.batch);
}

static float *panel_sums(const pass *run, const cpu_batch *batch, uint64_t panel)
{
    return run->sums +
           ((uint64_t)batch->first_pair * run->op->down.layout.panels + panel * batch->tokens) * CPU_PANEL_ROWS;
}

static void multiply_down(const void *context, cpu_panels panels, cpu_panels next)
{
    const pass *run = context;
    for (uint32_t panel = panels.first; panel < panels.end; panel++)
        cpu_multiply(&run->down, panels.batch, panel, cpu_codes_after(&run->down, panels, panel, next),
                     panel_sums(run, panels.batch, panel));
}

static const float *pair_sums(const pass *run, const pair_place *entry, uint32_t col)
{
    const cpu_batch *batch = &run->batches.list[entry->batch];
    return panel_sums(run, batch, col / CPU_PANEL_ROWS) + (size_t)(entry->pair - batch->first_pair) * CPU_PANEL_ROWS;
}

static size_t sums_stride(const pass *run, const pair_place *entry)
{
    return (size_t)run->batches.list[entry->batch].tokens * CPU_PANEL_ROWS;
}

static void sum_piece(const pass *run, uint32_t token, uint32_t col)
{
    const cpu_op *op = run->op;
    const uint32_t hidden_size = op->down.layout.rows;
    const uint32_t count = MOE_MIN(hidden_size - col, (uint32_t)PIECE_COLS);
    const uint64_t index = (uint64_t)(run->first_token + token) * hidden_size + col;
    _Alignas(CPU_LINE_BYTES) float totals[PIECE_COLS] = {0};
    if (op->config->needs & MOE_NEEDS_ACCUMULATE)
        cpu_load_values(op, op->config->dtype, run->args->output, index, count, totals);
    const pair_place *places = run->places + (size_t)token * run->token_pairs;
    const uint32_t panels = (uint32_t)moe_ceil_div(count, CPU_PANEL_ROWS);
    for (const pair_place *entry = places; entry < places + run->token_pairs; entry++) {
        const pair_place *next = entry + run->token_pairs;
        if (token + 1 < run->tokens && next->batch != SKIPPED)
            prefetch_runs(pair_sums(run, next, col), sums_stride(run, next), panels);
        if (entry->batch != SKIPPED)
            op->kernels->add_scaled(totals, entry->weight, pair_sums(run, entry, col), sums_stride(run, entry),
                                    panels * CPU_PANEL_ROWS);
    }
    cpu_store_values(op, op->config->dtype, run->args->output, index, count, totals);
}

/* Tokens run fastest, since neighbours in a batch have their sums side by side. */
static void sum_pieces(const void *context, uint64_t first, uint64_t end)
{
    const pass *run = context;
    for (uint64_t i = first; i < end; i++)
        sum_piece(run, (uint32_t)(i % run->tokens), (uint32_t)(i / run->tokens) * PIECE_COLS);
}

static void run_pass(const void *context)
{
    const pass *run = context;
    const cpu_op *op = run->op;
    const bool has_gate = is_gated(op->config->experts);
    const uint32_t hidden_size = op->down.layout.rows;
    cpu_encode_inputs(&run->up);
    if (has_gate && run->gate.records != run->up.records)
        cpu_encode_inputs(&run->gate);
    for (uint32_t i = 0; i < run->batches.count; i++)
        atomic_init(&run->panels_done[i], 0);
    cpu_run_step(&(cpu_step){op, &run->batches, &op->up, has_gate ? 2 : 1, activate_panels, run});
    if (!encodes_at_once(run))
        cpu_encode_inputs(&run->down);
    cpu_run_step(&(cpu_step){op, &run->batches, &op->down, 1, multiply_down, run});
    cpu_run_job(op, &(cpu_job){.task = sum_pieces,
                               .context = run,
                               .count = moe_ceil_div(hidden_size, PIECE_COLS) * run->tokens,
                               .nanoseconds = SUM_NS * (run->batches.pairs + run->tokens) * hidden_size,
                               .flush_subnormals = true});
}

/* All but their records, which place_arrays has set. */
static void describe_inputs(pass *run)
{
    const cpu_op *op = run->op;
    uint8_t *const gate_records = run->gate.records;
    run->up = (cpu_inputs){.op = op,
                           .projection = &op->up,
                           .batches = &run->batches,
                           .rows = run->args->input,
                           .type = op->config->dtype,
                           .stride = op->up.layout.cols,
                           .codes = run->args->input_codes ? run->args : NULL,
                           .tokens = run->pair_tokens,
                           .multipliers = run->multipliers,
                           .floats = run->floats,
                           .records = run->up.records};
    run->gate = run->up;
    run->gate.projection = &op->gate;
    run->gate.records = gate_records;
    run->down = (cpu_inputs){.op = op,
                             .projection = &op->down,
                             .batches = &run->batches,
                             .rows = run->floats,
                             .type = MOE_F32,
                             .stride = cpu_pair_bytes(op->down.layout.cols) / sizeof(float),
                             .floats = run->floats,
                             .records = run->down.records};
}

/* As when one token is decoded, which then needs no job to encode it. */
static bool are_inputs_alike(const pass *run)
{
    const uint64_t by_expert = MOE_NEEDS_COLUMN_ORDER | MOE_NEEDS_QUANTIZED_INPUTS | MOE_NEEDS_WEIGHT_ON_INPUT;
    return run->tokens == 1 && run->batches.count == run->batches.pairs && !(run->op->config->needs & by_expert);
}

static void run_experts(const cpu_op *op, const moe_op_args *args)
{
    const moe_experts_config *bank = op->config->experts;
    const uint64_t passes = moe_ceil_div(args->num_tokens, most_pass_tokens(op->config));
    const uint32_t step = (uint32_t)moe_ceil_div(args->num_tokens, passes);
    pass run = {.op = op, .args = args, .token_pairs = bank->top_k + bank->num_shared};
    cpu_arena arena = cpu_workspace_arena(args->workspace);
    place_arrays(op->config, step, &arena, &run);
    describe_inputs(&run);
    for (; run.first_token < args->num_tokens; run.first_token += step) {
        run.tokens = MOE_MIN(step, args->num_tokens - run.first_token);
        sort_pairs(&run);
        run.up.are_alike = run.gate.are_alike = are_inputs_alike(&run);
        cpu_job_series(op->threads, cpu_panels_ns(&run.batches, &op->down.layout), run_pass, &run);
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
