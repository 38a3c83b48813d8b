/* The route op on CUDA, for bf16 and fp16 inputs: see route.cu for its kernels. */
#ifndef MOE_CUDA_ROUTE_H
#define MOE_CUDA_ROUTE_H

#include "common/cuda/launch.h"
#include "common/cuda/route_kernels.h"
#include "common/route/extras.h"

typedef struct cuda_route {
    const moe_op_config *config;
    router_matrix matrix;
    const float *biases; /* of the logits, and then for the choice */
    route_extras extras;
    bool pdl;
} cuda_route;

const char *cuda_route_probe(const moe_op_config *config, moe_error *reason);
void cuda_route_measure(const moe_op_config *config, uint32_t num_tokens, moe_op_sizes *sizes);
moe_status cuda_route_prepare(const moe_op_config *config, moe_source *source, cuda_route *route, moe_error *error);
moe_status cuda_route_run(const cuda_route *route, const moe_op_args *args, moe_error *error);

#endif
