#include "timing.h"

#include "output.h"
#include "verify/call.h"
#include "verify/compare.h"
#include "verify/rotation.h"

#include <stdlib.h>

enum {
    CHECKED_TOKENS = 3, /* the first, the middle one and the last of a graph's last call */
    TILE_ROWS = 256,
    LEAST_REPLAYS = 3,
    MOST_REPLAYS = 51
};

static const double budget_microseconds = 2e4;

/* One cell's graph. The calls share their output and workspace, as the layers of a model do. */
typedef struct graph {
    const workload *load;
    uint32_t tokens;
    uint32_t num_calls;
    uint32_t num_copies;
    uint32_t num_groups; /* of experts, which the calls on one copy take in turn */
    uint32_t row_step;   /* from one call's input to the next one's; 0 unless the input decides the routing */
    batch routes;        /* of all calls */
    call memory;
    void *ids, *weights;
} graph;

moe_status workload_open(workload *self, moe_error *error)
{
    batch rows = batch_for(self->config, 2 * TILE_ROWS);
    size_t count = (size_t)rows.tokens * rows.hidden_size;
    batch_draw_input(&rows, 1);
    self->input = allocate(count, moe_dtype_bits(rows.dtype) / 8);
    moe_status status = moe_convert(rows.dtype, self->input, MOE_F32, rows.input, count, error);
    batch_free(&rows);
    MOE_TRY(status);
    self->checked = batch_for(self->config, CHECKED_TOKENS);
    batch_draw_input(&self->checked, 2);
    batch_draw_routing(&self->checked, self->config->router ? ROUTING_HIDDEN_STATES : self->routing, 0);
    self->expected = allocate((size_t)CHECKED_TOKENS * self->config->hidden_size, sizeof *self->expected);
    moe_prepare_options loading = progress_options("Loading reference");
    return reference_output(self->cpu, self->config, self->quantizing, self->weights, &self->checked, &loading,
                            self->expected, error);
}

void workload_close(workload *self)
{
    for (size_t i = 0; i < MAX_CALLS; i++)
        moe_layer_free(self->copies[i]);
    free(self->input);
    batch_free(&self->checked);
    free(self->expected);
}

/* ---- The work in a call ---- */

static void count_matrix(cell *work, const moe_format *format, uint32_t rows, uint32_t cols, double reads, double uses)
{
    work->bytes += reads * (double)moe_format_bytes(format, rows, cols);
    work->operations += uses * 2 * rows * cols;
}

static void count_expert(cell *work, const moe_expert_format *format, const moe_activation *activation, uint32_t width,
                         uint32_t intermediate, double reads, double uses)
{
    if (!(activation->flags & MOE_ACTIVATION_UNGATED))
        count_matrix(work, &format->gate, intermediate, width, reads, uses);
    count_matrix(work, &format->up, intermediate, width, reads, uses);
    count_matrix(work, &format->down, width, intermediate, reads, uses);
}

/* Marks the experts that some token of a call picks, and counts them. */
static uint32_t mark_touched(const graph *self, uint32_t index, bool *touched)
{
    batch routes = batch_window(&self->routes, index * self->tokens, self->tokens);
    uint32_t count = 0;
    for (size_t pair = 0; pair < (size_t)routes.tokens * routes.top_k; pair++) {
        count += !touched[routes.ids[pair]];
        touched[routes.ids[pair]] = true;
    }
    return count;
}

/* For each expert, the share of the calls in which some token picks it. The caller frees the result. */
static double *touched_shares(const graph *self)
{
    const moe_layer_config *config = self->load->config;
    double *shares = allocate(config->num_experts, sizeof *shares);
    if (config->router) { /* its choices stay on the device, so expect them to be uniform */
        for (uint32_t expert = 0; expert < config->num_experts; expert++)
            shares[expert] = 1 - pow(1 - (double)config->top_k / config->num_experts, self->tokens);
        return shares;
    }
    for (uint32_t i = 0; i < self->num_calls; i++) {
        bool touched[MOE_MAX_EXPERTS] = {0};
        mark_touched(self, i, touched);
        for (uint32_t expert = 0; expert < config->num_experts; expert++)
            shares[expert] += (double)touched[expert] / self->num_calls;
    }
    return shares;
}

static void count_weights(const graph *self, cell *work)
{
    const moe_layer_config *config = self->load->config;
    uint32_t hidden = config->hidden_size;
    uint32_t width = config->latent ? config->latent->size : hidden;
    double tokens = self->tokens;
    double *shares = touched_shares(self);
    for (uint32_t expert = 0; expert < config->num_experts; expert++)
        count_expert(work, &config->formats[expert % config->num_formats], &config->activation, width,
                     config->intermediate_size, shares[expert], tokens * config->top_k / config->num_experts);
    free(shares);
    if (config->shared)
        count_expert(work, &config->shared->format, &config->shared->activation, hidden,
                     config->shared->intermediate_size, 1, tokens);
    if (config->router)
        count_matrix(work, &config->router->format, config->num_experts, hidden, 1, tokens);
    if (config->latent) {
        count_matrix(work, &config->latent->in, width, hidden, 1, tokens);
        count_matrix(work, &config->latent->out, hidden, width, 1, tokens);
    }
}

/* ---- Cold weights ---- */

/* How many calls can share a copy of the layer and have no expert in common. */
static uint32_t most_groups(const graph *self)
{
    const moe_layer_config *config = self->load->config;
    if (config->router || config->shared || config->latent || config->num_formats > 1)
        return 1; /* some weights serve every call, or one expert is not as good as another */
    uint32_t widest = 1;
    for (uint32_t i = 0; i < self->num_calls; i++) {
        bool touched[MOE_MAX_EXPERTS] = {0};
        uint32_t count = mark_touched(self, i, touched);
        widest = MOE_MAX(widest, count);
    }
    return config->num_experts / widest;
}

/* Lists the experts at random, but for those of the last call, which come first. */
static void shuffle_experts(const graph *self, int32_t *order)
{
    bool touched[MOE_MAX_EXPERTS] = {0};
    uint32_t fixed = mark_touched(self, self->num_calls - 1, touched);
    uint64_t state = self->tokens;
    for (uint32_t expert = 0, front = 0, back = fixed; expert < self->routes.num_experts; expert++) {
        uint32_t place = touched[expert] ? front++ : fixed + random_below(&state, back - fixed + 1);
        if (!touched[expert])
            order[back++] = order[place];
        order[place] = (int32_t)expert;
    }
}

/* Renames each call's experts to those of its group. The last call has the checked tokens, and keeps its own. */
static void separate_calls(graph *self)
{
    int32_t order[MOE_MAX_EXPERTS] = {0};
    shuffle_experts(self, order);
    for (uint32_t i = 0; i + 1 < self->num_calls; i++) {
        batch routes = batch_window(&self->routes, i * self->tokens, self->tokens);
        uint32_t group = (self->num_calls - 1 - i) / self->num_copies % self->num_groups;
        uint32_t taken = group * (routes.num_experts / self->num_groups);
        uint32_t places[MOE_MAX_EXPERTS] = {0}; /* in `order`, from 1 */
        for (size_t pair = 0; pair < (size_t)routes.tokens * routes.top_k; pair++) {
            uint32_t *place = &places[routes.ids[pair]];
            if (*place == 0)
                *place = ++taken;
            routes.ids[pair] = order[*place - 1];
        }
    }
}

/* Returns whether the weights are cold. */
static bool keep_cold(graph *self, double call_bytes)
{
    const rotation_needs needs = {self->num_calls, most_groups(self), call_bytes,
                                  moe_plan_get_info(self->load->plan)->resident_bytes};
    const rotation planned = plan_rotation(moe_device_get_info(self->load->device), needs);
    self->num_copies = planned.copies;
    self->num_groups = planned.groups;
    if (self->num_groups > 1)
        separate_calls(self);
    return planned.cold;
}

/* Sets the floor, and the number of copies. */
static void size_up(graph *self, cell *result)
{
    const workload *load = self->load;
    count_weights(self, result);
    result->cold = keep_cold(self, result->bytes);
    result->bytes += 2.0 * self->tokens * load->config->hidden_size * moe_dtype_bits(load->config->dtype) / 8;
    double read_rate = load->rates.read_bytes_per_second;
    double operation_rate = load->rates.operations_per_second;
    if (load->quantizing & 1U << MOE_PART_EXPERTS && load->device != load->cpu)
        operation_rate *= load->config->formats->up.input_element == MOE_FP4_E2M1 ? 4 : 2; /* against bf16 */
    result->floor_microseconds = 1e6 * fmax(read_rate > 0 ? result->bytes / read_rate : NAN,
                                            operation_rate > 0 ? result->operations / operation_rate : NAN);
}

/* ---- The graph ---- */

static uint32_t num_checked(const graph *self)
{
    return MOE_MIN(self->tokens, CHECKED_TOKENS);
}

static uint32_t checked_row(const graph *self, uint32_t index)
{
    return index == 0 ? 0 : index * (self->tokens - 1) / (num_checked(self) - 1);
}

static void draw_routes(graph *self)
{
    const workload *load = self->load;
    self->routes = batch_for(load->config, self->num_calls * self->tokens);
    batch_draw_routing(&self->routes, load->routing, self->tokens);
    for (uint32_t i = 0; i < num_checked(self); i++) {
        batch from = batch_window(&load->checked, i, 1);
        batch to = batch_window(&self->routes, (self->num_calls - 1) * self->tokens + checked_row(self, i), 1);
        memcpy(to.ids, from.ids, from.top_k * sizeof *from.ids);
        memcpy(to.weights, from.weights, from.top_k * sizeof *from.weights);
    }
}

static moe_status upload_new(moe_device *device, const void *data, size_t bytes, void **memory, moe_error *error)
{
    MOE_TRY(moe_device_allocate(device, bytes, memory, error));
    return moe_device_upload(device, *memory, data, bytes, error);
}

static moe_status load_graph(graph *self, moe_error *error)
{
    const workload *load = self->load;
    uint32_t last_input = (self->num_calls - 1) * self->row_step;
    batch sizes = batch_for(load->config, last_input + self->tokens);
    batch_draw_routing(&sizes, ROUTING_HIDDEN_STATES, self->tokens); /* only token ids, if the router reads them */
    const moe_status opened = call_open(&self->memory, load->device, load->copies[0], &sizes, error);
    free(sizes.token_ids);
    MOE_TRY(opened);
    call output_only = self->memory; /* filling a large workspace would take longer than timing the cell */
    output_only.args.workspace_bytes = 0;
    MOE_TRY(call_poison(&output_only, POISON_NAN, error));
    size_t value_bytes = moe_dtype_bits(sizes.dtype) / 8;
    size_t row_bytes = sizes.hidden_size * value_bytes;
    for (size_t first = 0; first < sizes.tokens; first += TILE_ROWS) {
        size_t shift = first / TILE_ROWS % TILE_ROWS; /* one value further makes new rows at no cost */
        MOE_TRY(moe_device_upload(load->device, self->memory.input + first * row_bytes,
                                  load->input + shift * value_bytes,
                                  MOE_MIN(sizes.tokens - first, TILE_ROWS) * row_bytes, error));
    }
    for (uint32_t i = 0; i < num_checked(self); i++) {
        batch token = batch_window(&load->checked, i, 1);
        token.ids = NULL;
        token.weights = NULL;
        MOE_TRY(call_load(&self->memory, last_input + checked_row(self, i), &token, error));
    }
    if (!self->routes.ids)
        return MOE_OK;
    size_t pairs = (size_t)self->routes.tokens * self->routes.top_k;
    MOE_TRY(upload_new(load->device, self->routes.ids, pairs * sizeof(int32_t), &self->ids, error));
    return upload_new(load->device, self->routes.weights, pairs * sizeof(float), &self->weights, error);
}

static moe_status enqueue_calls(void *context, moe_error *error)
{
    const graph *self = context;
    const moe_layer_config *config = self->load->config;
    size_t row_bytes = (size_t)config->hidden_size * moe_dtype_bits(config->dtype) / 8;
    size_t pairs = (size_t)self->tokens * config->top_k;
    for (size_t i = 0; i < self->num_calls; i++) {
        moe_run_args args = self->memory.args;
        args.num_tokens = self->tokens;
        args.input = self->memory.input + i * self->row_step * row_bytes;
        if (args.token_ids)
            args.token_ids += i * self->row_step;
        if (self->ids) {
            args.expert_ids = (const int32_t *)self->ids + i * pairs;
            args.expert_weights = (const float *)self->weights + i * pairs;
        }
        MOE_TRY(moe_layer_run(self->load->copies[i % self->num_copies], &args, error));
    }
    return MOE_OK;
}

/* A wrong answer is no error here: it leaves `*right` false. */
static moe_status check_output(graph *self, cell *result, bool *right, moe_error *error)
{
    const workload *load = self->load;
    batch checked = batch_window(&load->checked, 0, num_checked(self));
    float *actual = allocate((size_t)checked.tokens * checked.hidden_size, sizeof *actual);
    moe_status status = MOE_OK;
    for (uint32_t i = 0; i < checked.tokens && status == MOE_OK; i++)
        status = call_read(&self->memory, checked_row(self, i), 1, actual + (size_t)i * checked.hidden_size, error);
    *right =
        judge_output(actual, load->expected, &checked, load->tolerance, &result->error, &result->mismatch) == MOE_OK;
    free(actual);
    return status;
}

static int compare_reals(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static moe_status replay_for_median(graph *self, moe_recording *recording, cell *result, moe_error *error)
{
    double warm_up = 0;
    MOE_TRY(moe_recording_replay(recording, &warm_up, error));
    uint32_t count = self->load->replays;
    if (count == 0)
        count = (uint32_t)fmin(fmax(budget_microseconds / warm_up, LEAST_REPLAYS), MOST_REPLAYS) | 1;
    double *times = allocate(count, sizeof *times);
    moe_status status = MOE_OK;
    for (uint32_t i = 0; i < count && status == MOE_OK; i++) {
        progress("Timing", i, count);
        status = moe_recording_replay(recording, &times[i], error);
    }
    qsort(times, count, sizeof *times, compare_reals);
    bool right = false;
    if (status == MOE_OK)
        status = check_output(self, result, &right, error);
    result->microseconds = right ? times[count / 2] / self->num_calls : NAN;
    free(times);
    return status;
}

static moe_status prepare_copies(workload *self, uint32_t count, moe_error *error)
{
    moe_prepare_options loading = progress_options("Loading copies of the layer");
    for (uint32_t i = 0; i < count; i++) {
        if (self->copies[i])
            continue;
        double start = seconds_now();
        MOE_TRY(moe_layer_prepare(self->plan, self->weights, &loading, &self->copies[i], error));
        if (i == 0)
            self->load_seconds = seconds_now() - start;
    }
    return MOE_OK;
}

moe_status time_cell(workload *self, uint32_t tokens, cell *result, moe_error *error)
{
    graph calls = {.load = self, .tokens = tokens, .num_calls = tokens < 256 ? MAX_CALLS : tokens < 4096 ? 4 : 2};
    if (self->config->router)
        calls.row_step = (uint32_t)moe_round_up(MOE_MIN(tokens, TILE_ROWS), 8); /* 8 rows keep any input aligned */
    else
        draw_routes(&calls);
    *result = (cell){.tokens = tokens};
    size_up(&calls, result);

    moe_status status = prepare_copies(self, calls.num_copies, error);
    moe_recording *recording = NULL;
    if (status == MOE_OK)
        status = load_graph(&calls, error);
    if (status == MOE_OK)
        status = moe_device_record(self->device, enqueue_calls, &calls, &recording, error);
    if (status == MOE_OK)
        status = replay_for_median(&calls, recording, result, error);
    result->workspace_bytes = calls.memory.args.workspace_bytes;
    moe_recording_free(recording);
    moe_device_free(self->device, calls.ids);
    moe_device_free(self->device, calls.weights);
    call_close(&calls.memory);
    batch_free(&calls.routes);
    return status;
}
