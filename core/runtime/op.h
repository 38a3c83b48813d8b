/* An op: one part of a layer as a plugin is told of it, and where in the host's weights its matrices lie. */
#ifndef MOE_RUNTIME_OP_H
#define MOE_RUNTIME_OP_H

#include "base/roles.h"
#include "quant/stored.h"
#include "runtime/config.h"
#include "runtime/runtime.h"

/* `config` points at the other members: call moe_op_link after moving one. */
typedef struct moe_op {
    moe_part part;
    moe_op_config config;
    moe_experts_config experts;
    moe_route_config route;
    moe_linear_config linear;
    moe_silu_quantize_config silu_quantize;
    moe_router router;

    moe_expert_format stored; /* as the layer config has it, before any cut; a linear op's is `up` */
    uint32_t routed_width;    /* of the whole experts */
    uint32_t shared_width;
    moe_slice routed; /* this rank's part of the routed width; empty in a stand-in bank */
    /* These two are owned. The map has each expert's slot, and at first each id's too: it is as long as either needs.
     */
    int32_t *expert_map;
    moe_slice *pieces; /* [num_shared]: parts of the shared width */
    int adds_bias;     /* whether this rank adds what ranks must not repeat: biases, and the normalized sum */
    int may_quantize;
    int bound; /* only a forced backend may run it, if there is one */

    const moe_backend *backend; /* NULL if all refused */
    moe_verdict *verdicts;      /* owns the refusals */
    uint32_t num_verdicts;
} moe_op;

typedef struct moe_ops {
    moe_op *list; /* in the order of moe_plan_part: banks of routed experts first */
    uint32_t count;
    int fused;
} moe_ops;

/* Cuts a rank's share of a layer into ops. Whether or not it succeeds, moe_ops_free is to follow. */
moe_status moe_ops_create(moe_ops *ops, const moe_layer_config *layer, const moe_device_info *device, moe_error *error);
void moe_ops_free(moe_ops *ops);

/* An op is started with what a layer's flags and types imply, filled in, and finished where it is to stay. */
moe_op moe_op_start(const moe_layer_config *layer, const moe_device_info *device, moe_part_kind part, moe_op_kind kind);
void moe_op_finish(moe_op *op, const moe_layer_config *layer);

/* Fills in a linear op. */
void moe_op_set_matrix(moe_op *op, const moe_format *format, uint32_t rows, uint32_t cols, int bias);

/* The host's name for a linear op's matrix. */
moe_role moe_op_linear_role(const moe_op *op);

void moe_op_link(moe_op *op);

/* "the routed experts", "the router" and so on. */
const char *moe_op_name(const moe_op *op);

/* Asks an accepting backend. */
moe_op_sizes moe_op_measure(const moe_op *op, const moe_backend *backend, uint32_t num_tokens);

static inline int moe_op_reads_token_ids(const moe_op *op)
{
    return (op->config.needs & (MOE_NEEDS_TOKEN_TABLE | MOE_NEEDS_IMAGE_BIAS)) != 0;
}

uint32_t moe_op_slots(const moe_op *op);

/* Of the table from ids to slots; 0 if the op has none. */
uint64_t moe_op_map_bytes(const moe_op *op);

/* The slot of one of the layer's routed experts; -1 if the op does not hold it. */
int32_t moe_op_slot_of(const moe_op *op, uint32_t expert);

/* Whether a format of a bank or a linear op declares quantized inputs. */
int moe_op_declares_inputs(const moe_op *op);

/* A stored matrix that an op reads, and the part of it that this rank needs. */
typedef struct moe_need {
    moe_expected expected; /* has no rows if the op does not read this role */
    moe_slice rows;
    moe_slice cols;
} moe_need;

/* `role` is the host's. It stands for each routed expert of a bank alike. */
moe_need moe_op_need(const moe_op *op, moe_role role);

/* This rank's share of the op's weights, packed tightly. */
uint64_t moe_op_stored_bytes(const moe_op *op);

#endif
