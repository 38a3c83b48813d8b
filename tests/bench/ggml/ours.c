/* Our side, through the public API. */
#include "bench.h"

#include <stdlib.h>

struct ours {
    moe_layer *layer;
    void *workspace;
    uint64_t workspace_bytes;
    double prepare_seconds;
    double resident_ratio;
};

static moe_status get_matrix(void *context, moe_role role, uint32_t expert, moe_matrix *matrix, moe_error *error)
{
    (void)error;
    const weights *pool = context;
    matrix->rows = role == MOE_ROLE_DOWN ? pool->shape.hidden : pool->shape.width;
    matrix->cols = role == MOE_ROLE_DOWN ? pool->shape.width : pool->shape.hidden;
    matrix->format = pool->format;
    matrix->codes = (moe_array){.data = weights_matrix(pool, role, expert),
                                .row_stride_bytes = (int64_t)(pool->matrix_bytes / matrix->rows),
                                .col_stride_bytes = pool->block_bytes,
                                .type = pool->format.element};
    return MOE_OK;
}

ours *ours_create(moe_device *device, weights *pool, bool int8_inputs)
{
    const moe_expert_format formats = {pool->format, pool->format, pool->format};
    const moe_layer_config config =
        MOE_INIT(moe_layer_config, .flags = int8_inputs ? MOE_LAYER_ALLOW_INT8_INPUTS : 0, .dtype = MOE_F32,
                 .hidden_size = pool->shape.hidden, .intermediate_size = pool->shape.width,
                 .num_experts = pool->shape.experts, .top_k = pool->shape.top_k, .num_formats = 1, .formats = &formats);
    const moe_weights source = MOE_INIT(moe_weights, .context = pool, .get = get_matrix);
    moe_error error;
    moe_plan *plan = NULL;
    require(moe_plan_create(device, &config, "cpu", &plan, &error) == MOE_OK, error.message);

    ours *layer = zeroed(sizeof *layer);
    const double start = now_seconds();
    require(moe_layer_prepare(plan, &source, NULL, &layer->layer, &error) == MOE_OK, error.message);
    layer->prepare_seconds = now_seconds() - start;
    const moe_plan_info *info = moe_plan_get_info(plan);
    layer->resident_ratio = (double)info->resident_bytes / (double)info->stored_bytes;
    moe_plan_free(plan);
    return layer;
}

void ours_begin(ours *layer, uint32_t tokens)
{
    free(layer->workspace);
    layer->workspace_bytes = moe_layer_workspace_bytes(layer->layer, tokens);
    layer->workspace = zeroed(layer->workspace_bytes);
}

double ours_run(ours *layer, const batch *work, float *output)
{
    const moe_run_args args = MOE_INIT(moe_run_args, .num_tokens = work->tokens, .input = work->input, .output = output,
                                       .expert_ids = work->ids, .expert_weights = work->routing_weights,
                                       .workspace = layer->workspace, .workspace_bytes = layer->workspace_bytes);
    moe_error error;
    const double start = now_seconds();
    require(moe_layer_run(layer->layer, &args, &error) == MOE_OK, error.message);
    return now_seconds() - start;
}

double ours_prepare_seconds(const ours *layer)
{
    return layer->prepare_seconds;
}

double ours_resident_ratio(const ours *layer)
{
    return layer->resident_ratio;
}

void ours_free(ours *layer)
{
    if (!layer)
        return;
    moe_layer_free(layer->layer);
    free(layer->workspace);
    free(layer);
}
