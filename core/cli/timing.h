/* Times one layer at one batch size: calls in a graph, each with its own routing, on weights that are not cached. */
#ifndef MOE_CLI_TIMING_H
#define MOE_CLI_TIMING_H

#include "verify/batch.h"

enum {
    MAX_CALLS = 16
};

/* A layer to time. It is routed from hidden states if its config has a router, and otherwise given ids. */
typedef struct workload {
    /* The caller sets these, and zeroes the rest. */
    const moe_layer_config *config;
    const moe_weights *weights;
    const moe_plan *plan;
    moe_device *device;
    moe_device *cpu;
    moe_device_rates rates;
    routing routing;
    uint32_t replays;    /* 0 for as many as time allows */
    uint32_t quantizing; /* as compare.h has it */
    double tolerance;

    moe_layer *copies[MAX_CALLS]; /* prepared as cells need them */
    char *input;                  /* rows in the layer's dtype, which every cell's input is cut from */
    batch checked;                /* the tokens that every cell includes, so that `reference` runs only once */
    float *expected;
    double load_seconds; /* that preparing the first copy took */
} workload;

typedef struct cell {
    uint32_t tokens;
    double microseconds;       /* the median, for one call; NaN if the output was wrong */
    double floor_microseconds; /* NaN if the device's rates are unknown */
    double bytes;
    double operations;
    double error;
    uint64_t workspace_bytes;
    bool cold; /* false if the layer is too small to be driven out of the cache */
    moe_error mismatch;
} cell;

/* Close the workload even if this fails. */
moe_status workload_open(workload *self, moe_error *error);
void workload_close(workload *self);

moe_status time_cell(workload *self, uint32_t tokens, cell *result, moe_error *error);

#endif
