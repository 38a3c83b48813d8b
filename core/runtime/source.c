#include "runtime/source.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/numeric.h"
#include "base/threads.h"
#include "runtime/download.h"
#include "runtime/router_weights.h"

#include <stdio.h>
#include <stdlib.h>

#define PROJECTIONS 3
#define PROGRESS_STEPS 256

void moe_progress_add(moe_progress *progress, uint64_t bytes)
{
    if (!progress || !progress->options->progress)
        return;
    pthread_mutex_lock(&progress->lock);
    progress->done += MOE_MIN(bytes, progress->limit - progress->done);
    const uint64_t fresh = progress->done - progress->reported;
    if (fresh > progress->total / PROGRESS_STEPS || (fresh && progress->done == progress->total)) {
        progress->reported = progress->done;
        progress->options->progress(progress->options->context, progress->done, progress->total);
    }
    pthread_mutex_unlock(&progress->lock);
}

/* For views that bring no name. */
static const char *name_matrix(const moe_fetched *matrix, char *text, size_t size)
{
    static const char *const names[MOE_NUM_ROLES] = {"gate",
                                                     "up",
                                                     "down",
                                                     "the shared expert's gate projection",
                                                     "the shared expert's up projection",
                                                     "the shared expert's down projection",
                                                     "the shared expert's weighting vector",
                                                     "the router's matrix",
                                                     "the router's choice bias",
                                                     "the latent input projection",
                                                     "the latent output projection",
                                                     "the linear op's matrix",
                                                     "the router's input scales",
                                                     "the router's expert scales",
                                                     "the input norm's weight",
                                                     "the router's bias for image tokens",
                                                     "the router's token table",
                                                     "the weight of the sum's norm"};
    if (matrix->role > MOE_ROLE_DOWN)
        return names[matrix->role];
    (void)snprintf(text, size, "the %s projection of expert %u", names[matrix->role], matrix->expert);
    return text;
}

/* `slot` is read only for the roles of routed experts. */
static moe_fetched *matrix_at(const moe_source *source, moe_role role, uint32_t slot)
{
    const size_t before = role <= MOE_ROLE_DOWN ? slot - source->routed.first : source->routed.count;
    return &source->matrices[before * PROJECTIONS + role];
}

static moe_status fetch(const moe_source *source, const moe_weights *weights, moe_role role, uint32_t expert,
                        uint32_t slot, moe_error *error)
{
    if (!moe_op_need(source->op, role).expected.rows)
        return MOE_OK;
    moe_fetched *matrix = matrix_at(source, role, slot);
    *matrix = (moe_fetched){.role = role, .expert = expert, .view = {.struct_size = sizeof(moe_matrix)}};
    error->message[0] = '\0';
    const moe_status status = weights->get(weights->context, role, expert, &matrix->view, error);
    char name[64];
    if (status != MOE_OK && !error->message[0])
        return moe_fail(error, status, "the host could not supply %s", name_matrix(matrix, name, sizeof name));
    /* A host that assigns a whole struct overwrites the size, which is what marks the entry as used. */
    matrix->view.struct_size = sizeof(moe_matrix);
    return status;
}

moe_status moe_source_fetch(moe_source *source, const moe_op *op, const moe_weights *weights, uint32_t slot,
                            uint32_t num_threads, moe_error *error)
{
    const int whole = slot == MOE_ALL_SLOTS;
    const moe_slice routed = whole ? (moe_slice){0, op->experts.num_experts} : (moe_slice){slot, 1};
    const size_t count = (size_t)routed.count * PROJECTIONS + MOE_NUM_ROLES;
    *source = (moe_source){.op = op,
                           .num_threads = num_threads,
                           .routed = routed,
                           .whole = whole,
                           .matrices = calloc(count, sizeof(moe_fetched))};
    if (!source->matrices)
        return moe_out_of_memory(error, "the views of a layer's weights");
    source->num_matrices = count;

    for (uint32_t expert = 0, left = op->routed.count ? routed.count : 0; left; expert++) {
        const uint32_t found = (uint32_t)moe_op_slot_of(op, expert);
        if (found - routed.first >= routed.count)
            continue;
        for (int role = 0; role < PROJECTIONS; role++)
            MOE_TRY(fetch(source, weights, (moe_role)role, expert, found, error));
        left--;
    }
    for (int role = PROJECTIONS; whole && role < MOE_NUM_ROLES; role++)
        MOE_TRY(fetch(source, weights, (moe_role)role, 0, 0, error));
    return MOE_OK;
}

static moe_status open_matrix(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    (void)worker;
    const moe_source *source = context;
    moe_fetched *matrix = &source->matrices[index];
    if (!matrix->view.struct_size || matrix->role == MOE_ROLE_TOKEN_TABLE)
        return MOE_OK;
    char name[64];
    const moe_need need = moe_op_need(source->op, matrix->role);
    return moe_stored_open(&matrix->stored, &matrix->view, &need.expected,
                           matrix->view.name ? NULL : name_matrix(matrix, name, sizeof name), error);
}

static moe_status survey_matrix(void *context, uint64_t index, uint32_t worker, moe_error *error)
{
    (void)worker;
    const moe_source *source = context;
    moe_fetched *matrix = &source->matrices[index];
    if (!matrix->stored.quantizes)
        return MOE_OK;
    moe_need need = moe_op_need(source->op, matrix->role);
    /* If down has an activation order, it decides which rows of gate and up this rank reads. */
    if (source->op->stored.down.flags & MOE_FORMAT_GROUP_MAP)
        need.rows = (moe_slice){0, need.expected.rows};
    return moe_stored_survey(&matrix->stored, need.rows, need.cols, error);
}

moe_status moe_source_download(moe_source *source, moe_device *device, const moe_stored *only, moe_error *error)
{
    for (moe_fetched *matrix = source->matrices; matrix < source->matrices + source->num_matrices; matrix++) {
        if (matrix->stored.view.flags & MOE_MATRIX_ON_DEVICE && (!only || only == &matrix->stored))
            MOE_TRY(moe_download_arrays(device, &matrix->stored.view, &matrix->downloads[1], error));
    }
    return MOE_OK;
}

/* Starting threads takes longer than checking views does, unless that sorts columns. */
static moe_status open_all(moe_source *source, moe_device *device, void *stream, moe_error *error)
{
    int waited = 0;
    int sorts = 0;
    for (moe_fetched *matrix = source->matrices; matrix < source->matrices + source->num_matrices; matrix++) {
        moe_matrix *view = &matrix->view;
        sorts |= view->group_map != NULL;
        if (!device || device->info.platform == MOE_PLATFORM_CPU)
            view->flags &= ~(uint32_t)MOE_MATRIX_ON_DEVICE;
        if (!(view->flags & MOE_MATRIX_ON_DEVICE))
            continue;
        if (!waited++)
            MOE_TRY(moe_device_wait_for(device, stream, error));
        if (view->group_map && view->cols == moe_op_need(source->op, matrix->role).expected.cols)
            MOE_TRY(moe_download_group_map(device, view, &matrix->downloads[0], error));
    }
    return moe_parallel_for(sorts ? source->num_threads : 1, source->num_matrices, open_matrix, source, error);
}

static int derives_matrices(const moe_op *op)
{
    return op->router.vocab_size || op->router.flags & MOE_ROUTER_INPUT_SCALES;
}

static moe_status derive_matrices(const moe_source *source, moe_device *device, moe_error *error)
{
    const moe_op *op = source->op;
    moe_fetched *router = matrix_at(source, MOE_ROLE_ROUTER, 0), *table = matrix_at(source, MOE_ROLE_TOKEN_TABLE, 0);
    if (op->router.flags & MOE_ROUTER_INPUT_SCALES)
        MOE_TRY(moe_fold_router_scales(&router->stored, &matrix_at(source, MOE_ROLE_ROUTER_SCALES, 0)->stored,
                                       &router->derived, error));
    if (!op->router.vocab_size)
        return MOE_OK;
    moe_matrix view = table->view;
    view.name = view.name ? view.name : name_matrix(table, NULL, 0);
    return moe_open_token_table(&table->stored, &view, &op->route, device, &table->derived, error);
}

moe_status moe_source_check(moe_source *source, moe_device *device, void *stream, moe_error *error)
{
    MOE_TRY(open_all(source, device, stream, error));
    const moe_op *op = source->op;
    int quantizes = 0;
    source->on_device = device && device->table.gather && op->config.device == &device->info && !derives_matrices(op) &&
                        !(op->config.needs & MOE_NEEDS_LOW_BIT_INTEGERS) && /* which no device gathers */

                        moe_op_measure(op, op->backend, 1).flags & MOE_SIZES_PACKS_ON_DEVICE;
    for (const moe_fetched *matrix = source->matrices; matrix < source->matrices + source->num_matrices; matrix++) {
        quantizes |= matrix->stored.quantizes;
        if (matrix->view.struct_size && (quantizes || !(matrix->view.flags & MOE_MATRIX_ON_DEVICE)))
            source->on_device = 0;
    }
    if (!source->on_device)
        MOE_TRY(moe_source_download(source, device, NULL, error));
    if (quantizes)
        MOE_TRY(moe_parallel_for(source->num_threads, source->num_matrices, survey_matrix, source, error));
    return derives_matrices(op) ? derive_matrices(source, device, error) : MOE_OK;
}

moe_status moe_source_open(moe_source *source, const moe_op *op, const moe_weights *weights, uint32_t num_threads,
                           moe_error *error)
{
    MOE_TRY(moe_source_fetch(source, op, weights, MOE_ALL_SLOTS, num_threads, error));
    return moe_source_check(source, NULL, NULL, error);
}

moe_status moe_source_finish(const moe_source *source, moe_status status, moe_error *error)
{
    moe_finished_files files = {0};
    for (const moe_fetched *matrix = source->matrices; matrix < source->matrices + source->num_matrices; matrix++)
        MOE_TRY(moe_finish_reading(&matrix->view, &files, error));
    return status;
}

void moe_source_drop_staging(moe_source *source)
{
    if (source->temporaries.device)
        moe_arena_close(&source->temporaries);
    source->temporaries.device = NULL;
    source->staging = NULL;
}

void moe_source_close(moe_source *source)
{
    moe_source_drop_staging(source);
    for (moe_fetched *matrix = source->matrices; matrix < source->matrices + source->num_matrices; matrix++) {
        moe_stored_close(&matrix->stored);
        free(matrix->downloads[0]);
        free(matrix->downloads[1]);
        free(matrix->derived);
    }
    free(source->matrices);
}

/* The rows of gate and up are taken in the group order of down's columns. That leaves the result as it is, and down
 * with plain groups that can be cut anywhere. */
static moe_window bank_window(const moe_source *source, moe_role role, uint32_t expert)
{
    const moe_op *op = source->op;
    const moe_experts_config *bank = &op->experts;
    const int shared = expert >= bank->num_experts;
    const moe_slice slice = shared ? op->pieces[expert - bank->num_experts] : op->routed;
    const moe_role first_role = shared ? MOE_ROLE_SHARED_GATE : MOE_ROLE_GATE;
    const moe_stored *stored = &matrix_at(source, (moe_role)(first_role + role), expert)->stored;
    const moe_stored *down = &matrix_at(source, (moe_role)(first_role + MOE_ROLE_DOWN), expert)->stored;
    const moe_slice hidden = {0, slice.count ? bank->hidden_size : 0};

    if (role == MOE_ROLE_DOWN)
        return (moe_window){.stored = slice.count ? stored : NULL,
                            .format = &bank->format.down,
                            .rows = bank->hidden_size,
                            .cols = bank->intermediate_size,
                            .stored_rows = hidden,
                            .stored_cols = slice,
                            .adds_bias = op->adds_bias && expert <= bank->num_experts};
    return (moe_window){.stored = slice.count ? stored : NULL,
                        .format = role == MOE_ROLE_GATE ? &bank->format.gate : &bank->format.up,
                        .rows = bank->intermediate_size,
                        .cols = bank->hidden_size,
                        .stored_rows = slice,
                        .stored_cols = hidden,
                        .row_order = down->order,
                        .col_order = stored->order,
                        .adds_bias = 1};
}

/* The one matrix of a role, whole. NULL if the op has none. */
static const moe_fetched *single_matrix(const moe_source *source, moe_role role)
{
    const moe_op *op = source->op;
    if (op->config.kind == MOE_OP_LINEAR && role == MOE_ROLE_UP)
        return matrix_at(source, moe_op_linear_role(op), 0);
    if (op->part.kind == MOE_PART_SUM_NORM)
        return role == MOE_ROLE_INPUT_NORM ? matrix_at(source, MOE_ROLE_SUM_NORM, 0) : NULL;
    if (op->config.kind != MOE_OP_ROUTE || (uint32_t)role >= MOE_NUM_ROLES || !moe_op_need(op, role).expected.rows)
        return NULL;
    return matrix_at(source, role, 0);
}

moe_slice moe_source_slots(const moe_source *source)
{
    return source->whole ? (moe_slice){0, moe_op_slots(source->op)} : source->routed;
}

moe_status moe_source_window(const moe_source *source, moe_role role, uint32_t expert, moe_window *window,
                             moe_error *error)
{
    const moe_op *op = source->op;
    const moe_experts_config *bank = &op->experts;
    const moe_slice slots = moe_source_slots(source);
    if (op->config.experts && expert - slots.first < slots.count && (uint32_t)role <= MOE_ROLE_DOWN &&
        (role != MOE_ROLE_GATE || moe_is_gated(&bank->activation))) {
        *window = bank_window(source, role, expert);
        return MOE_OK;
    }
    const moe_fetched *matrix = expert == 0 ? single_matrix(source, role) : NULL;
    if (!matrix)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "a plugin asked for role %d of expert %u, which is no part of %s",
                        (int)role, expert, moe_op_name(op));
    *window = moe_window_whole(&matrix->stored);
    window->adds_bias = op->adds_bias;
    if (op->part.kind == MOE_PART_SUM_NORM && !op->adds_bias) /* nothing but padding, which is zeros */
        *window = (moe_window){.format = window->format, .rows = window->rows, .cols = window->cols};
    return MOE_OK;
}

moe_status moe_source_prepare(moe_source *source, const moe_backend *backend, const moe_op_config *config,
                              moe_arena *arena, void **prepared, moe_error *error)
{
    source->arena = arena;
    moe_set_message(error, "%s could not prepare %s, and gave no reason", backend->info.name, moe_op_name(source->op));
    const moe_status status = backend->plugin.prepare(config, source, prepared, error);
    moe_source_drop_staging(source);
    return status;
}
