// Reading a token's pairs.
#pragma once

#include "common/cuda/ptx.cuh"
#include "common/cuda/rows.h"

// The bank's expert for an id, or -1 to skip it.
MOE_DEVICE int32_t expert_of_id(const routing &r, int32_t id)
{
    if (static_cast<uint32_t>(id) >= r.num_ids)
        return -1;
    return r.expert_map ? __ldg(r.expert_map + id) : id;
}

struct choice {
    int32_t expert; // -1 to skip
    float input_weight;
    float output_weight;
};

MOE_DEVICE choice routed_choice(const routing &r, int32_t id, float weight)
{
    return {expert_of_id(r, id), r.weight_on_input ? weight : 1, r.weight_on_input ? 1 : weight};
}

MOE_DEVICE choice read_pair(const routing &r, uint32_t token, uint32_t pair)
{
    if (pair >= r.top_k)
        return {static_cast<int32_t>(r.num_experts + pair - r.top_k), 1,
                r.shared_weights ? __ldcg(r.shared_weights + token) : 1};
    const uint32_t index = token * r.top_k + pair;
    return routed_choice(r, __ldcg(r.ids + index), __ldcg(r.weights + index));
}
