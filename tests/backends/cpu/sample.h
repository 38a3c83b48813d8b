/* A small layer on the cpu backend beside `reference`, for checks.c and ranges.c. */
#ifndef MOE_TESTS_CPU_SAMPLE_H
#define MOE_TESTS_CPU_SAMPLE_H

#include "checks.h"

#include "verify/call.h"
#include "verify/compare.h"
#include "verify/synthetic.h"
#include "verify/tolerance.h"

#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition, ...)                                                                                         \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return report(error, MOE_ERROR_DEVICE, __VA_ARGS__);                                                       \
    } while (0)

/* A layer, its tokens, and room for two outputs. It points into itself, so it stays where it is opened. */
typedef struct sample {
    moe_layer_config config;
    moe_expert_format formats;
    moe_weights random_weights;
    moe_weights weights;
    batch tokens;
    float *output;
    float *other;
} sample;

extern const moe_layer_config small_layer;

void sample_open(sample *s, const char *format, uint32_t tokens, moe_layer_config config);
void sample_close(sample *s);
size_t values_of(const sample *s);
moe_status run_on_cpu(moe_device *device, const sample *s, const batch *tokens, float *output, moe_error *error);

/* Fails past `tolerance`, and leaves the relative error in `distance`. */
moe_status measure_error(moe_device *device, const sample *s, double tolerance, double *distance, moe_error *error);

#endif
