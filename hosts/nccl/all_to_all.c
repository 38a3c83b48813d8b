/* Sends each token to the ranks of its experts, and adds up what comes back. */
#include "base/numeric.h"
#include "layer.h"

#include <inttypes.h>

enum {
    HOST_ALIGNMENT = 16, /* what moe_run_args promises */
    ARRAY_ALIGNMENT = 256
};

/* A run's arrays. All but the host's own lie in the workspace. */
typedef struct trip {
    const moe_nccl_layer *layer;
    rows_job job; /* its counts are followed by those of the rows that arrive */
    rows_batch arrived;
    void *results;
    void *inner; /* the workspace of the two layers, in turn */
    uint64_t inner_bytes;
    uint64_t bytes; /* of all this */
} trip;

static void *take(trip *t, void *workspace, uint64_t bytes)
{
    const uintptr_t start = (uintptr_t)workspace + t->bytes;
    t->bytes += moe_round_up(bytes, ARRAY_ALIGNMENT);
    return (void *)start;
}

static rows_batch take_batch(trip *t, void *workspace, uint64_t value_rows, uint64_t routing_rows)
{
    const rows_shape *shape = &t->job.shape;
    rows_batch batch = {.values = take(t, workspace, value_rows * rows_value_bytes(shape))};
    batch.ids = take(t, workspace, routing_rows * shape->top_k * sizeof *batch.ids);
    batch.weights = take(t, workspace, routing_rows * shape->top_k * sizeof *batch.weights);
    return batch;
}

static trip lay_out(const moe_nccl_layer *layer, uint32_t num_tokens, void *workspace)
{
    const rows_shape *shape = &layer->shape;
    const uint64_t tokens = MOE_MIN(num_tokens, layer->max_tokens);
    const uint64_t most_sent = tokens * rows_most_copies(shape);
    const uint64_t most_arriving = (uint64_t)layer->max_tokens * shape->ranks;
    const uint64_t home_bytes = moe_layer_workspace_bytes(layer->home, num_tokens);
    const uint64_t shard_bytes = moe_layer_workspace_bytes(layer->shard, layer->pass_rows);
    trip t = {.layer = layer, .job = {.shape = *shape, .num_tokens = num_tokens}};
    t.job.tokens = take_batch(&t, workspace, 0, tokens);
    t.job.sent = take_batch(&t, workspace, most_sent, most_sent);
    t.job.places = take(&t, workspace, tokens * shape->ranks * sizeof *t.job.places);
    t.job.counts = take(&t, workspace, sizeof *t.job.counts * 2 * shape->ranks);
    t.arrived = take_batch(&t, workspace, most_arriving, most_arriving);
    t.results = take(&t, workspace, most_arriving * rows_value_bytes(shape));
    t.inner_bytes = MOE_MAX(home_bytes, shard_bytes);
    t.inner = take(&t, workspace, t.inner_bytes);
    return t;
}

uint64_t all_to_all_workspace_bytes(const moe_nccl_layer *layer, uint32_t num_tokens)
{
    return lay_out(layer, num_tokens, NULL).bytes;
}

static moe_status check_workspace(const trip *t, const moe_run_args *run, moe_error *error)
{
    const uintptr_t start = (uintptr_t)run->workspace;
    if (run->workspace_bytes < t->bytes)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "workspace_bytes is %" PRIu64 ", but %u tokens need %" PRIu64,
                        run->workspace_bytes, run->num_tokens, t->bytes);
    if (!start || start % HOST_ALIGNMENT)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "moe_run_args.workspace is %p; it must be set and aligned to %d bytes", run->workspace,
                        HOST_ALIGNMENT);
    const uint64_t bytes = (uint64_t)run->num_tokens * rows_value_bytes(&t->job.shape);
    const uintptr_t arrays[] = {(uintptr_t)run->input, (uintptr_t)run->output};
    for (size_t i = 0; bytes && i < MOE_COUNT_OF(arrays); i++) {
        if (arrays[i] < start + t->bytes && start < arrays[i] + bytes)
            return moe_fail(error, MOE_ERROR_ARGUMENT, "the workspace overlaps the input or the output");
    }
    return MOE_OK;
}

/* Routes the tokens unless the host has, and writes the shared expert's share to the output. The core checks the
 * host's arrays here, before anything is sent. */
static moe_status run_at_home(trip *t, moe_run_args run, moe_error *error)
{
    run.workspace = t->inner;
    run.workspace_bytes = t->inner_bytes;
    if (run.num_tokens && !run.expert_ids) {
        moe_run_args routing = run;
        routing.output = NULL;
        MOE_TRY(moe_layer_route(t->layer->home, &routing, t->job.tokens.ids, t->job.tokens.weights, error));
        run.expert_ids = t->job.tokens.ids;
        run.expert_weights = t->job.tokens.weights;
    }
    t->job.tokens = (rows_batch){(void *)run.input, (int32_t *)run.expert_ids, (float *)run.expert_weights};
    t->job.output = run.output;
    return moe_layer_run(t->layer->home, &run, error);
}

/* An array whose rows go to the ranks in turn, and the array that the ranks' rows arrive in. */
typedef struct cargo {
    const void *from;
    void *to;
    size_t row_bytes;
} cargo;

static ncclResult_t post(const trip *t, cargo next, const uint32_t *leaving, const uint32_t *arriving)
{
    ncclComm_t communicator = t->layer->communicator;
    ncclResult_t result = ncclSuccess;
    for (int rank = 0; rank < (int)t->job.shape.ranks && result == ncclSuccess; rank++) {
        const size_t sent = (leaving ? leaving[rank] : 1) * next.row_bytes;
        const size_t received = (arriving ? arriving[rank] : 1) * next.row_bytes;
        if (sent)
            result = ncclSend(next.from, sent, ncclUint8, rank, communicator, t->job.stream);
        if (received && result == ncclSuccess)
            result = ncclRecv(next.to, received, ncclUint8, rank, communicator, t->job.stream);
        next.from = (const char *)next.from + sent;
        next.to = (char *)next.to + received;
    }
    return result;
}

/* Without counts, there is one row for each rank. */
static moe_status exchange(const trip *t, const cargo *arrays, size_t num_arrays, const uint32_t *leaving,
                           const uint32_t *arriving, const char *doing, moe_error *error)
{
    MOE_TRY(nccl_check(ncclGroupStart(), doing, error));
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < num_arrays && result == ncclSuccess; i++)
        result = post(t, arrays[i], leaving, arriving);
    const ncclResult_t ended = ncclGroupEnd(); /* even after a failure, or the thread would stay in the group */
    return nccl_check(result == ncclSuccess ? ended : result, doing, error);
}

/* NCCL takes sizes from the host. So this reads back the rows that leave for each rank, and those that arrive. */
static moe_status learn_counts(const trip *t, uint32_t *counts, uint32_t *num_arriving, moe_error *error)
{
    const uint32_t ranks = t->job.shape.ranks;
    const cargo own_counts = {t->job.counts, t->job.counts + ranks, sizeof *counts};
    MOE_TRY(exchange(t, &own_counts, 1, NULL, NULL, "exchanging the counts of tokens", error));
    MOE_TRY(rows_read(&t->job, counts, t->job.counts, sizeof *counts * 2 * ranks, error));
    for (uint32_t rank = 0; rank < ranks; rank++) {
        if (counts[ranks + rank] > t->layer->max_tokens)
            return moe_fail(error, MOE_ERROR_ARGUMENT,
                            "rank %u sends %u tokens, but max_tokens is %u here; it must be alike on all ranks", rank,
                            counts[ranks + rank], t->layer->max_tokens);
        *num_arriving += counts[ranks + rank];
    }
    return MOE_OK;
}

/* Passes keep the experts' workspace from having to serve the case in which every token of every rank comes here. */
static moe_status run_experts(const trip *t, uint32_t num_rows, moe_error *error)
{
    const rows_shape *shape = &t->job.shape;
    for (uint64_t first = 0; first < num_rows; first += t->layer->pass_rows) {
        const uint64_t offset = first * rows_value_bytes(shape);
        const moe_run_args pass =
            MOE_INIT(moe_run_args, .num_tokens = (uint32_t)MOE_MIN(num_rows - first, t->layer->pass_rows),
                     .input = (char *)t->arrived.values + offset, .output = (char *)t->results + offset,
                     .expert_ids = t->arrived.ids + first * shape->top_k,
                     .expert_weights = t->arrived.weights + first * shape->top_k, .stream = t->job.stream,
                     .workspace = t->inner, .workspace_bytes = t->inner_bytes);
        MOE_TRY(moe_layer_run(t->layer->shard, &pass, error));
    }
    return MOE_OK;
}

moe_status all_to_all_run(const moe_nccl_layer *layer, const moe_run_args *args, moe_error *error)
{
    trip t = lay_out(layer, args->num_tokens, args->workspace);
    t.job.stream = args->stream;
    MOE_TRY(check_workspace(&t, args, error));
    MOE_TRY(rows_check_stream(&t.job, error));
    MOE_TRY(run_at_home(&t, *args, error));
    MOE_TRY(rows_pack(&t.job, error));

    uint32_t counts[2 * ROWS_MAX_RANKS];
    const uint32_t *leaving = counts, *arriving = counts + layer->shape.ranks;
    uint32_t num_arriving = 0;
    MOE_TRY(learn_counts(&t, counts, &num_arriving, error));

    const size_t value_bytes = rows_value_bytes(&layer->shape);
    const cargo tokens[] = {{t.job.sent.values, t.arrived.values, value_bytes},
                            {t.job.sent.ids, t.arrived.ids, layer->shape.top_k * sizeof *t.arrived.ids},
                            {t.job.sent.weights, t.arrived.weights, layer->shape.top_k * sizeof *t.arrived.weights}};
    MOE_TRY(exchange(&t, tokens, MOE_COUNT_OF(tokens), leaving, arriving, "sending tokens to their experts", error));
    MOE_TRY(run_experts(&t, num_arriving, error));
    const cargo results = {t.results, t.job.sent.values, value_bytes};
    MOE_TRY(exchange(&t, &results, 1, arriving, leaving, "returning the experts' results", error));
    return rows_add(&t.job, error);
}
