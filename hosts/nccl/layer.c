/* Prepares a rank's share of a layer, and runs the all-reduce. */
#include "layer.h"

#include "base/numeric.h"
#include "base/sized.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    SUMS_ALIGNMENT = 256, /* keeps the rest of a workspace as well aligned as it came */
    PASS_STEP = 8         /* rows of 16-bit values, so that every pass starts aligned to 16 bytes */
};

/* ncclBfloat16, a name that older releases of nccl.h, such as 2.21, give to C++ alone. */
static const ncclDataType_t nccl_bf16 = (ncclDataType_t)9;

typedef struct request {
    moe_device *device;
    moe_layer_config config;
    moe_weights weights;
    moe_nccl_options options;
    moe_prepare_options prepare;
} request;

static moe_status check_communicator(const request *r, moe_error *error)
{
    const moe_layer_config *config = &r->config;
    ncclComm_t communicator = r->options.communicator;
    if (!communicator)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_nccl_options.communicator is NULL");
    int ranks = 0, rank = 0, device = 0;
    MOE_TRY(nccl_check(ncclCommCount(communicator, &ranks), "ncclCommCount", error));
    MOE_TRY(nccl_check(ncclCommUserRank(communicator, &rank), "ncclCommUserRank", error));
    MOE_TRY(nccl_check(ncclCommCuDevice(communicator, &device), "ncclCommCuDevice", error));
    if ((uint64_t)config->tp_size * config->ep_size != (uint64_t)ranks)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "tp_size is %u and ep_size %u, but the communicator has %d ranks",
                        config->tp_size, config->ep_size, ranks);
    if (config->tp_rank != (uint32_t)rank % config->tp_size || config->ep_rank != (uint32_t)rank / config->tp_size)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "tp_rank is %u and ep_rank %u, but rank %d of the communicator must have %u and %u",
                        config->tp_rank, config->ep_rank, rank, (uint32_t)rank % config->tp_size,
                        (uint32_t)rank / config->tp_size);
    const int index = moe_device_get_info(r->device)->index;
    if (device != index)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the communicator is on device %d, and the layer on device %d",
                        device, index);
    return MOE_OK;
}

static moe_status check_exchange(const request *r, moe_error *error)
{
    const uint32_t ranks = r->config.tp_size * r->config.ep_size;
    if (r->options.exchange == MOE_NCCL_ALL_REDUCE) {
        if (r->config.flags & MOE_LAYER_BATCH_INVARIANT && ranks > 2)
            return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                            "MOE_LAYER_BATCH_INVARIANT: the order in which NCCL adds %u ranks depends on the batch; "
                            "MOE_NCCL_ALL_TO_ALL has a fixed one",
                            ranks);
        return MOE_OK;
    }
    if (r->options.exchange != MOE_NCCL_ALL_TO_ALL)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "moe_nccl_options.exchange %d is unknown",
                        (int)r->options.exchange);
    if (r->config.flags & MOE_LAYER_INPUT_CODES)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                        "MOE_LAYER_INPUT_CODES: an all-to-all sends tokens in the layer's dtype, not as codes");
    if (r->config.flags & MOE_LAYER_NORMALIZE_SUM)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                        "MOE_LAYER_NORMALIZE_SUM: an all-to-all returns outputs, not the sums that the norm needs; "
                        "use MOE_NCCL_ALL_REDUCE");
    if (ranks > ROWS_MAX_RANKS)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED, "the communicator has %u ranks; an all-to-all takes %d at most",
                        ranks, ROWS_MAX_RANKS);
    if (!r->config.max_tokens || r->config.max_tokens > MOE_MAX_TOKENS / ranks)
        return moe_fail(error, MOE_ERROR_ARGUMENT,
                        "max_tokens is %u; it sizes the buffers of an all-to-all, and must be from 1 to %u",
                        r->config.max_tokens, MOE_MAX_TOKENS / ranks);
    return MOE_OK;
}

static moe_status read_request(request *r, const moe_layer_config *config, const moe_weights *weights,
                               const moe_nccl_options *options, moe_error *error)
{
    MOE_TRY(MOE_STRUCT_READ(moe_layer_config, &r->config, config, error));
    MOE_TRY(MOE_STRUCT_READ(moe_weights, &r->weights, weights, error));
    MOE_TRY(MOE_STRUCT_READ(moe_nccl_options, &r->options, options, error));
    r->prepare.struct_size = sizeof r->prepare;
    if (r->options.prepare)
        MOE_TRY(MOE_STRUCT_READ(moe_prepare_options, &r->prepare, r->options.prepare, error));
    if (r->config.flags & MOE_LAYER_MUTABLE)
        return moe_fail(error, MOE_ERROR_UNSUPPORTED,
                        "MOE_LAYER_MUTABLE: libmoe_nccl has no calls that change a layer");
    r->config.tp_size = MOE_MAX(r->config.tp_size, 1);
    r->config.ep_size = MOE_MAX(r->config.ep_size, 1);
    MOE_TRY(rows_check_device(moe_device_get_info(r->device), error));
    MOE_TRY(check_communicator(r, error));
    return check_exchange(r, error);
}

static moe_status prepare(const request *r, moe_layer **layer, moe_error *error)
{
    moe_plan *plan = NULL;
    MOE_TRY(moe_plan_create(r->device, &r->config, r->options.backend, &plan, error));
    const moe_status status = moe_layer_prepare(plan, &r->weights, &r->prepare, layer, error);
    moe_plan_free(plan);
    return status;
}

/* The core adds the latent output's bias on the first rank, which most tokens never visit. Their own rank adds it. */
static moe_status get_without_latent_bias(void *context, moe_role role, uint32_t expert, moe_matrix *matrix,
                                          moe_error *error)
{
    static const float zero = 0;
    const moe_weights *weights = context;
    const moe_status status = weights->get(weights->context, role, expert, matrix, error);
    if (role == MOE_ROLE_LATENT_OUT && matrix->bias.data)
        matrix->bias = (moe_array){.data = &zero, .type = MOE_F32};
    return status;
}

static moe_status prepare_all_to_all(request *r, moe_nccl_layer *layer, moe_error *error)
{
    request home = *r;
    home.config.flags |= MOE_LAYER_NO_ROUTED_EXPERTS;
    home.config.tp_rank = home.config.ep_rank = 0;
    home.config.tp_size = home.config.ep_size = 1;
    home.prepare.progress = NULL; /* one count from 0 to its total serves the host better than two */
    MOE_TRY(prepare(&home, &layer->home, error));
    MOE_TRY(rows_load(&layer->shape, error));

    /* One pass takes as many rows as a rank can send, and so as many as arrive when the load is even. */
    layer->max_tokens = r->config.max_tokens;
    layer->pass_rows = (uint32_t)moe_round_up((uint64_t)layer->max_tokens * rows_most_copies(&layer->shape), PASS_STEP);
    request routed = *r;
    routed.config.router = NULL;
    routed.config.shared = NULL;
    routed.config.num_identity_experts = 0;
    routed.config.max_tokens = layer->pass_rows;
    routed.weights.context = &r->weights;
    routed.weights.get = get_without_latent_bias;
    return prepare(&routed, &layer->shard, error);
}

moe_status moe_nccl_layer_prepare(moe_device *device, const moe_layer_config *config, const moe_weights *weights,
                                  const moe_nccl_options *options, moe_nccl_layer **layer, moe_error *error)
{
    if (layer)
        *layer = NULL;
    if (!device || !layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_nccl_layer_prepare: `device` or `layer` is NULL");
    request r = {.device = device};
    MOE_TRY(read_request(&r, config, weights, options, error));
    moe_nccl_layer *made = calloc(1, sizeof *made);
    if (!made)
        return moe_out_of_memory(error, "a layer");
    made->communicator = r.options.communicator;
    if (r.config.flags & MOE_LAYER_NORMALIZE_SUM)
        made->sum_size = r.config.latent ? r.config.latent->size : r.config.hidden_size;
    made->shape = (rows_shape){.device = moe_device_get_info(device)->index,
                               .dtype = r.config.dtype,
                               .hidden_size = r.config.hidden_size,
                               .top_k = r.config.top_k,
                               .num_experts = r.config.num_experts,
                               .tp_size = r.config.tp_size,
                               .ranks = r.config.tp_size * r.config.ep_size};

    const moe_status status = r.options.exchange == MOE_NCCL_ALL_TO_ALL ? prepare_all_to_all(&r, made, error)
                                                                        : prepare(&r, &made->shard, error);
    if (status == MOE_OK)
        *layer = made;
    else
        moe_nccl_layer_free(made);
    return status;
}

void moe_nccl_layer_free(moe_nccl_layer *layer)
{
    if (!layer)
        return;
    moe_layer_free(layer->shard);
    moe_layer_free(layer->home);
    free(layer);
}

/* They lie at the start of an all-reduce's workspace. */
static uint64_t sums_bytes(const moe_nccl_layer *layer, uint32_t num_tokens)
{
    return moe_round_up((uint64_t)num_tokens * layer->sum_size * moe_dtype_bits(layer->shape.dtype) / 8,
                        SUMS_ALIGNMENT);
}

uint64_t moe_nccl_layer_workspace_bytes(const moe_nccl_layer *layer, uint32_t num_tokens)
{
    if (!layer)
        return 0;
    return layer->home ? all_to_all_workspace_bytes(layer, num_tokens)
                       : sums_bytes(layer, num_tokens) + moe_layer_workspace_bytes(layer->shard, num_tokens);
}

static moe_status add_ranks(const moe_nccl_layer *layer, void *rows, size_t count, void *stream, moe_error *error)
{
    const moe_dtype dtype = layer->shape.dtype;
    const ncclDataType_t type = dtype == MOE_BF16 ? nccl_bf16 : dtype == MOE_F16 ? ncclFloat16 : ncclFloat32;
    return nccl_check(ncclAllReduce(rows, rows, count, type, ncclSum, layer->communicator, stream),
                      "adding the ranks' outputs", error);
}

/* Runs the layer as far as its norm, and leaves in `run` what the rest needs. */
static moe_status add_sums(const moe_nccl_layer *layer, moe_run_args *run, moe_error *error)
{
    const uint64_t needed = moe_nccl_layer_workspace_bytes(layer, run->num_tokens);
    if (!run->workspace || run->workspace_bytes < needed)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "the workspace has %" PRIu64 " bytes, but %u tokens need %" PRIu64,
                        run->workspace ? run->workspace_bytes : 0, run->num_tokens, needed);
    void *sums = run->workspace;
    run->workspace = (char *)sums + sums_bytes(layer, run->num_tokens);
    run->workspace_bytes -= sums_bytes(layer, run->num_tokens);
    moe_run_args first_half = *run;
    first_half.output = NULL;
    MOE_TRY(moe_layer_sum(layer->shard, &first_half, sums, error));
    run->sums = sums;
    return add_ranks(layer, sums, (size_t)run->num_tokens * layer->sum_size, run->stream, error);
}

static moe_status all_reduce_run(const moe_nccl_layer *layer, moe_run_args *run, moe_error *error)
{
    if (!run->num_tokens)
        return MOE_OK;
    if (layer->sum_size)
        MOE_TRY(add_sums(layer, run, error));
    MOE_TRY(moe_layer_run(layer->shard, run, error));
    return add_ranks(layer, run->output, (size_t)run->num_tokens * layer->shape.hidden_size, run->stream, error);
}

moe_status moe_nccl_layer_run(const moe_nccl_layer *layer, const moe_run_args *args, moe_error *error)
{
    moe_run_args run;
    moe_error spare;
    if (!layer)
        return moe_fail(error, MOE_ERROR_ARGUMENT, "moe_nccl_layer_run: the layer is NULL");
    MOE_TRY(MOE_STRUCT_READ(moe_run_args, &run, args, error));
    return layer->home ? all_to_all_run(layer, &run, error ? error : &spare) : all_reduce_run(layer, &run, error);
}
