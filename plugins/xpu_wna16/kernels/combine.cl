/* combine: the weighted sum of a token's pairs, in their order and in f32, rounded once. */
#include "common.h"

/* `pair_rows` is NULL if each pair has the row of its own number, and `shared_weights` if they are all 1. */
KERNEL(XPU_GROUP_SIZE, XPU_LANES)
void combine(global const float *results, global const int *ids, global const int *map, global const float *weights,
             global const float *shared_weights, global const uint *pair_rows, global void *output, xpu_input shape,
             xpu_routing routing, uint results_stride, uint accumulate)
{
    const uint first = get_global_id(0) * XPU_ITEM_COLS, token = get_group_id(1);
    if (first >= shape.cols)
        return;
    float8 sum = accumulate ? load_columns(output, shape, token, 0, first) : 0;
    for (uint choice = 0; choice < routing.per_token; choice++) {
        if (pair_expert(routing, ids, map, token, choice) < 0)
            continue;
        float weight = 1;
        if (choice < routing.top_k && !routing.weight_on_input)
            weight = weights[token * routing.top_k + choice];
        else if (choice >= routing.top_k && shared_weights)
            weight = shared_weights[token];
        const uint pair = token * routing.per_token + choice, row = pair_rows ? pair_rows[pair] : pair;
        sum = fma(load_aligned(results, XPU_F32, (ulong)row * results_stride + first), weight, sum);
    }
    store_columns(output, shape, token, first, sum);
}
