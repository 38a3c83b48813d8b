/* A layer of random weights in f32, and a batch for it, for the tests that call the library as a host would. */
#ifndef MOE_TESTS_CPU_LAYER_H
#define MOE_TESTS_CPU_LAYER_H

#include "checks.h"

/* It points into itself, so it stays where it is opened. */
typedef struct test_layer {
    moe_layer_config config;
    moe_expert_format formats;
    moe_weights weights;
    moe_layer *layer;
    moe_run_args args; /* token t picks experts t, t + 1 and so on */
    float *input;
    float *output;
    size_t values; /* in each of those two */
} test_layer;

/* All of these fail the test on an error. Between the first two, a test may change the config or the weights. */
void test_layer_open(test_layer *self, const char *format, moe_layer_config config, uint32_t tokens, uint64_t seed);
void test_layer_prepare(test_layer *self, moe_device *device, const char *backend);
void test_layer_run(const test_layer *self);
void test_layer_close(test_layer *self);

/* The relative L2 distance between two layers' outputs. */
double test_layer_distance(const test_layer *actual, const test_layer *expected);

#endif
