/* The route op, but for the router's matrix, which is a bank. */
#ifndef XPU_ROUTER_H
#define XPU_ROUTER_H

#include "bank.h"
#include "common/route/extras.h"
#include "common/route/logit_bias.h"

typedef struct xpu_route {
    const moe_op_config *config;
    xpu_router rules;
    void *vectors[MOE_PACKER_ARRAYS]; /* the choice bias and the shared gate, in device memory; each may be NULL */
    route_extras extras;
    const float *logit_bias; /* NULL unless it is kept apart */
    xpu_kernel *kernel;
} xpu_route;

moe_packer xpu_route_packer(const moe_route_config *config);

moe_status xpu_route_prepare(xpu_route *route, const moe_op_config *config, xpu_library *library, moe_source *source,
                             moe_error *error);

/* Queues one pass. `bank` gives the logits if the arguments do not. */
void xpu_route_run(const xpu_route *route, const xpu_bank *bank, const moe_op_args *args, xpu_stream *stream);

#endif
